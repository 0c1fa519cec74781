import checkpoints
import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

from tokag_ros.evaluation.bench import random_weights
from tokag_ros.models.detectors import OwlVit
from tokag_ros.models.preprocessing import preprocess_square

CPU = torch.device("cpu")
RGB = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)


def test_owlvit_matches_stock_model_at_full_size_and_at_crop_size(tmp_path):
    torch.manual_seed(0)
    stock, processor = random_weights.build_owlvit(**checkpoints.SMALL_CONFIG, num_hidden_layers=1)
    for layer in (
        stock.box_head.dense2,
        stock.class_head.logit_scale,
        stock.class_head.logit_shift,
    ):
        layer.weight.data.normal_(std=1e-3)  # the initial weights saturate the sigmoids
    detector = OwlVit(
        random_weights.save_checkpoint(tmp_path, stock, processor), CPU, torch.float32
    )
    text = processor.tokenizer("cup", return_tensors="pt")
    for is_crop, size_px in [(False, 768), (True, OwlVit.crop_size_px)]:
        pixels = preprocess_square(RGB, size_px, processor.image_processor, CPU, torch.float32)
        with torch.no_grad():
            expected = stock.eval()(**text, pixel_values=pixels, interpolate_pos_encoding=True)
        boxes = detector.detect(RGB, "cup", is_crop)
        expected_xyxy = box_convert(expected.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1)
        assert boxes.boxes_xyxy == pytest.approx(expected_xyxy.numpy(), abs=5e-3)
        assert boxes.scores == pytest.approx(expected.logits[0, :, 0].sigmoid().numpy(), abs=5e-3)

"""The `paper` preset against the authors' procedure on stock transformers, in float32."""

import checkpoints
import numpy as np
import pytest
import skimage.data
import torch

from tokag_ros.core.request import Query
from tokag_ros.evaluation.bench.stock_models import (
    StockSegmenter,
    StockVlm,
    apply_plain_post_process,
    run_authors_procedure,
)
from tokag_ros.geometry.masks import resize_map
from tokag_ros.grounding import Grounder, Status
from tokag_ros.pipeline import tokag

COFFEE = skimage.data.coffee()
QUERY = Query("hold", "cup")
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]
VLMS = {
    "qwen3_vl": checkpoints.write_qwen3_vl,
    # As in 4B and 32B: heads wider than hidden / heads, and many query heads per key head.
    "qwen3_vl_wide_heads": lambda directory: checkpoints.write_qwen3_vl(
        directory, head_dim=32, num_attention_heads=8, num_key_value_heads=1
    ),
    "internvl": checkpoints.write_internvl,
}


def memoize_vision_tower(tower):
    """The authors' procedure encodes its image twice, and uses no attention map of `tower`."""
    tower.set_attn_implementation("sdpa")
    forward, outputs = tower.forward, {}

    def get_output(pixel_values, **options):
        if (key := pixel_values.numpy().tobytes()) not in outputs:
            outputs[key] = forward(pixel_values, **options)
        return outputs[key]

    tower.forward = get_output


def assert_matches_authors_procedure(grounder, probability):
    """Compare twice: with no draft token accepted, then with all accepted on the cached image."""
    settings = grounder.settings
    vlm = StockVlm(settings.vlm, torch.device(grounder.device), torch.float32)
    if vlm.model.config.model_type == "idefics3":
        memoize_vision_tower(vlm.model.model.vision_model)
    expected = run_authors_procedure(vlm, COFFEE, probability, QUERY, settings)
    for _ in range(2):
        result = grounder.ground(COFFEE, "hold", "cup")
        assert result.status == Status.OK
        assert result.explanation.tokens == vlm.decode_tokens(expected.tokens)
        assert result.token_index == expected.token_index
        assert np.abs(result.heatmap - expected.heatmap).max() < 1e-3
    assert result.explanation.drafted == len(expected.tokens)
    return result


def assert_checkpoints_match_authors_procedure(device, **models):
    grounder = Grounder.from_preset(
        "paper", dtype="float32", device=device, cuda_fast_path=True, max_new_tokens=8, **models
    )
    stock = StockSegmenter(models["segmenter"], torch.device(device))
    probability = stock.compute_probability_map(COFFEE, "cup")
    result = assert_matches_authors_procedure(grounder, probability)

    # The comparison is sensitive: the mask matters, and any other token gives another heatmap.
    maps = result.explanation.maps
    mask = resize_map(probability, maps.shape[1:]) > 0.15
    assert 0.1 < mask.mean() < 0.9
    for row in np.delete(maps, result.token_index, axis=0):
        other_heatmap = apply_plain_post_process(row * mask, COFFEE.shape[:2])
        assert np.abs(other_heatmap - result.heatmap).max() > 0.01
    return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", VLMS)
def test_vlm_family_matches_authors_procedure(family, device, tiny_models, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    vlm = VLMS[family](tmp_path)
    result = assert_checkpoints_match_authors_procedure(
        device, vlm=vlm, segmenter=tiny_models["segmenter"]
    )
    assert result.explanation.maps.shape[1:] == ((48, 48) if family == "internvl" else (31, 31))


@pytest.mark.parametrize("video", [False, True])
def test_sam3_matches_authors_procedure(tiny_models, tmp_path, video):
    assert_checkpoints_match_authors_procedure(
        "cpu", vlm=tiny_models["vlm"], segmenter=checkpoints.write_sam3(tmp_path, video)
    )


def test_released_smolvlm_matches_authors_procedure():
    grounder = Grounder.from_preset(
        "paper",
        vlm="HuggingFaceTB/SmolVLM-256M-Instruct",
        segmenter="facebook/detr-resnet-50",
        dtype="float32",
        device="cpu",
    )
    boxes = grounder.models.segmenter.detect(COFFEE, "cup")
    result = assert_matches_authors_procedure(grounder, boxes.compute_probability_map())
    assert result.explanation.maps.shape[1:] == (16, 16)
    assert result.explanation.tokens[-1] == "<end_of_utterance>"


@pytest.mark.parametrize("shape", [(720, 1280), (480, 640), (1001, 333), (50, 40)])
@pytest.mark.parametrize("peakedness", [1, 30])
def test_fast_blur_matches_reference_blur(shape, peakedness):
    rng = np.random.default_rng(0)
    masked = rng.random((31, 31), np.float32) ** peakedness * (rng.random((31, 31)) < 0.3)
    assert (
        np.abs(
            tokag.postprocess_heatmap(masked, shape) - apply_plain_post_process(masked, shape)
        ).max()
        < 1e-3
    )
    fast_heatmap = tokag.postprocess_heatmap(masked, shape, blur=tokag.blur_by_dct)
    assert np.abs(fast_heatmap - apply_plain_post_process(masked, shape)).max() < 1e-3

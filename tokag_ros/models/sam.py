"""SAM 2.1: instance masks from a box or a point."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tokag_ros.models.cpu import pack_int8_weights, prepack_linear_layers
from tokag_ros.models.loading import load_model, select_family, use_unmasked_attention
from tokag_ros.models.model import Model, run_on_stream, to_array, upload_array
from tokag_ros.models.preprocessing import preprocess_square
from tokag_ros.models.weights import locate_model

_INPUT_SIZE_PX = 384  # enough for one object; the training size, 1024, takes ten times as long

MaskProposals = tuple[NDArray[np.float32], NDArray[np.float32]]


class SamSegmenter(Model):
    """Each prompt gives three masks as logits [3, rows, cols] and their predicted quality [3].

    Masks span the image, and prompts are fractions of its width and height.
    """

    graphed_methods = ("_encode_pixels", "_decode_masks")

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, use_int8: bool = False
    ) -> None:
        super().__init__(image_cache_size=4)
        families = dict.fromkeys(("sam2", "sam2_video"), transformers.Sam2Model)
        model_class = select_family(name, families, "outliner")
        transformers.logging.set_verbosity_error()  # the checkpoint also holds the video tracker
        config: Any = transformers.Sam2Config.from_pretrained(locate_model(name))
        config.prompt_encoder_config.image_size = _INPUT_SIZE_PX
        config.vision_config.backbone_feature_sizes = [
            [_INPUT_SIZE_PX // stride] * 2 for stride in (4, 8, 16)
        ]
        self.model, self._processor = load_model(
            name, model_class, device, dtype, transformers.AutoImageProcessor, config=config
        )
        if use_int8:
            pack_int8_weights(self.model.vision_encoder)
        prepack_linear_layers(self.model)
        use_unmasked_attention(self.model.vision_encoder)

    def segment_box(self, rgb: NDArray[np.uint8], box_xyxy: ArrayLike) -> MaskProposals:
        return self.segment_prompts(rgb, np.reshape(box_xyxy, (1, 4)))[0]

    def segment_point(self, rgb: NDArray[np.uint8], point_xy: ArrayLike) -> MaskProposals:
        return self.segment_prompts(rgb, np.reshape(point_xy, (1, 2)))[0]

    @run_on_stream
    def segment_prompts(self, rgb: NDArray[np.uint8], prompts: ArrayLike) -> list[MaskProposals]:
        """Return `predict_masks` on the host, in one transfer."""
        masks, qualities = self.predict_masks(rgb, prompts)
        values = to_array(torch.cat([masks.flatten(2), qualities[..., None]], 2))
        return list(zip(values[..., :-1].reshape(masks.shape), values[..., -1], strict=True))

    @run_on_stream
    def predict_masks(self, rgb: NDArray[np.uint8], prompts: ArrayLike) -> tuple[Tensor, Tensor]:
        """Return logits [N, 3, rows, cols] and qualities [N, 3], on the model's device.

        `prompts` holds boxes [N, xyxy] or points [N, xy]. Each has its own pass, so one CUDA graph
        serves any number of them.
        """
        embeddings = self._image_cache.get(rgb, lambda: self._encode_image(rgb))
        prompts_px = (np.asarray(prompts) * _INPUT_SIZE_PX).astype(np.float32)
        outputs = [
            self._decode_masks(embeddings, prompt_px)
            for prompt_px in upload_array(prompts_px, self.model.device)
        ]
        masks, qualities = map(torch.stack, zip(*outputs, strict=True))
        return masks, qualities

    @run_on_stream
    def prefetch_image(self, rgb: NDArray[np.uint8]) -> None:
        """Start encoding `rgb`, without waiting for the result."""
        self._image_cache.get(rgb, lambda: self._encode_image(rgb))

    def _encode_image(self, rgb: NDArray[np.uint8]) -> list[Tensor]:
        pixels = preprocess_square(
            rgb, _INPUT_SIZE_PX, self._processor, self.model.device, self.model.dtype
        )
        return self._encode_pixels(pixels)

    def _encode_pixels(self, pixels: Tensor) -> list[Tensor]:
        embeddings: list[Tensor] = self.model.get_image_embeddings(pixels)
        return embeddings

    def _decode_masks(self, embeddings: list[Tensor], prompt_px: Tensor) -> tuple[Tensor, Tensor]:
        is_box = len(prompt_px) == 4
        output = self.model(
            image_embeddings=embeddings,
            input_boxes=prompt_px[None, None] if is_box else None,
            input_points=None if is_box else prompt_px[None, None, None],
            multimask_output=True,
        )
        return output.pred_masks[0, 0], output.iou_scores[0, 0]

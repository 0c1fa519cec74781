"""The authors' procedure on stock transformers: the reference for tests and timings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers import AutoModelForImageTextToText, GenerationConfig

from tokag_ros.arrays import FloatMap
from tokag_ros.core.request import Query
from tokag_ros.geometry.masks import resize_map
from tokag_ros.grounding import Settings
from tokag_ros.models.detectors import MAP_SEGMENTERS
from tokag_ros.models.loading import load_model, select_family
from tokag_ros.models.model import to_array
from tokag_ros.models.vlm.families import FAMILIES, get_stop_tokens


class StockVlm:
    """An unmodified model. `attention` is transformers' name: eager or sdpa."""

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, attention: str = "eager"
    ) -> None:
        self.model, self.processor = load_model(
            name, AutoModelForImageTextToText, device, dtype, attn_implementation=attention
        )
        self._family = select_family(name, FAMILIES, "vlm")(self.model, self.processor)
        stop_ids = get_stop_tokens(self.model)
        self.model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=stop_ids or None
        )

    def make_inputs(
        self, rgb: NDArray[np.uint8], size_px: int, system_prompt: str, question: str
    ) -> Any:
        image = Image.fromarray(rgb).resize((size_px, size_px))
        return self._family.make_inputs(image, self._family.render_chat(system_prompt, question))

    @torch.inference_mode()
    def generate(self, inputs: Any, max_new_tokens: int) -> list[int]:
        """Return the answer's token ids."""
        sequence = self.model.generate(**inputs, max_new_tokens=max_new_tokens)
        answer: list[int] = sequence[0, inputs["input_ids"].shape[1] :].tolist()
        return answer

    def decode_tokens(self, tokens: list[int]) -> tuple[str, ...]:
        return tuple(self.processor.tokenizer.decode([token]) for token in tokens)

    @torch.inference_mode()
    def compute_maps(self, inputs: Any, answer: list[int]) -> NDArray[np.float32]:
        """Return [tokens, rows, cols], from a second pass that returns every attention matrix."""
        ids = torch.tensor([answer], device=self.model.device)
        answer_inputs = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "mm_token_type_ids": torch.zeros_like(ids),
        }
        full_inputs = {
            name: torch.cat([value, answer_inputs[name]], dim=1) if name in answer_inputs else value
            for name, value in inputs.items()
        }
        layers = self.model(**full_inputs, output_attentions=True, use_cache=False).attentions
        head_sums = [layer[0, :, -len(answer) :].float().sum(0) for layer in layers]
        return torch.stack(head_sums).sum(0)[:, self._family.compute_grid(inputs)].cpu().numpy()


class StockSegmenter:
    """An unmodified CLIPSeg or SAM 3."""

    def __init__(self, name: str, device: torch.device) -> None:
        family = select_family(name, MAP_SEGMENTERS, "the reference's segmenter")
        self.model, self.processor = family.load_stock(name, device)

    @torch.inference_mode()
    def compute_probability_map(self, rgb: NDArray[np.uint8], text: str) -> NDArray[np.float32]:
        inputs = self.processor(text=[text], images=[Image.fromarray(rgb)], return_tensors="pt")
        output = self.model(**inputs.to(self.model.device))
        logits = output.semantic_seg if "semantic_seg" in output else output.logits
        return to_array(logits.squeeze().sigmoid())


@dataclass(frozen=True, eq=False)
class ReferenceResult:
    tokens: list[int]
    token_index: int
    heatmap: FloatMap


def make_stock_inputs(
    vlm: StockVlm, rgb: NDArray[np.uint8], query: Query, settings: Settings
) -> object:
    question = query.format_template(settings.questions[0])
    return vlm.make_inputs(rgb, settings.max_image_size, settings.system_prompt, question)


def run_authors_procedure(
    vlm: StockVlm, rgb: NDArray[np.uint8], probability: FloatMap, query: Query, settings: Settings
) -> ReferenceResult:
    """Run equations 1 to 3 of the paper, with the segmenter's `probability` map of the object."""
    inputs = make_stock_inputs(vlm, rgb, query, settings)
    tokens = vlm.generate(inputs, settings.max_new_tokens)
    maps = vlm.compute_maps(inputs, tokens)
    masked_maps = maps * (resize_map(probability, maps.shape[1:]) > 0.15)
    index = int(masked_maps.sum(axis=(1, 2)).argmax())
    heatmap = apply_plain_post_process(masked_maps[index], rgb.shape[:2])
    return ReferenceResult(tokens, index, heatmap)


def apply_plain_post_process(masked_map: FloatMap, shape: tuple[int, ...]) -> FloatMap:
    """Apply the post-processing of the paper's section A.2 at the full resolution `shape`."""
    heatmap = resize_map(masked_map, shape)
    sigma = min(shape) * 0.05
    kernel_size = 2 * int(3 * sigma) + 1
    blurred = cv2.GaussianBlur((heatmap / heatmap.max()) ** 0.75, (kernel_size, kernel_size), sigma)
    return np.asarray((blurred - blurred.min()) / (blurred.max() - blurred.min()), np.float32)

"""Builds random models for checkpoints that are not on disk, and stubs their outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import ArrayLike

from tokag_ros.arrays import FloatMap, RgbImage
from tokag_ros.evaluation.bench import random_weights
from tokag_ros.grounding import Settings
from tokag_ros.models.detections import ProbabilityMap
from tokag_ros.models.model_set import ModelSet
from tokag_ros.models.sam import MaskProposals
from tokag_ros.models.vlm.decoding import Answer
from tokag_ros.models.weights import find_local_model
from tokag_ros.pipeline import language_priors

_PART_NAMES = [
    language_priors.PartName("handle", 0.8),
    language_priors.PartName("body", 0.2),
]


def build_missing_models(
    settings: Settings, phrases: Iterable[str], directory: Path, device: torch.device
) -> dict[str, str]:
    """Save a full-size random model for each missing default, and return the paths by setting."""
    builders = {
        "vlm": lambda: _build_constant_qwen(
            [*phrases, *_iterate_strings(vars(language_priors).values())]
        ),
        "segmenter": lambda: random_weights.build_clipseg(**random_weights.CLIPSEG_RD64),
        "open_segmenter": random_weights.build_owlvit,
        "features": random_weights.build_dinov2,
        "outliner": random_weights.build_sam2,
        "matcher": random_weights.build_siglip,
    }
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    with device:
        return {
            role: random_weights.save_checkpoint(directory / role, *builders[role]())
            for role, name in settings.model_names.items()
            if name == getattr(Settings(), role) and not find_local_model(name)
        }


def make_box_map(shape: tuple[int, ...]) -> FloatMap:
    """Return a map of `shape` that is 1 in the central 200 x 200 pixels of a 640 x 480 frame."""
    offsets_y, offsets_x = (np.abs((np.arange(length) + 0.5) / length - 0.5) for length in shape)
    return np.outer(offsets_y < 100 / 480, offsets_x < 100 / 640).astype(np.float32)


def install_stub_models(models: ModelSet, random_roles: Collection[str]) -> None:
    """Wrap the models of `random_roles`, whose own outputs would end a request early."""
    stubs = {
        "vlm": ("engine", _StubVlm),
        "segmenter": ("segmenter", _StubDetector),
        "outliner": ("outliner", _StubSam),
    }
    for attribute, stub_class in (stubs[role] for role in stubs.keys() & random_roles):
        if model := getattr(models, attribute):
            setattr(models, attribute, stub_class(model))


class _StubModel:
    """Runs `model`, so that its time is measured. Subclasses replace some of its outputs."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _StubDetector(_StubModel):
    def detect_object(self, rgb: RgbImage, name: str, is_crop: bool = False) -> ProbabilityMap:
        probability = self._model.detect_object(rgb, name, is_crop).compute_probability_map()
        return ProbabilityMap(make_box_map(probability.shape))


class _StubSam(_StubModel):
    def segment_box(self, rgb: RgbImage, box_xyxy: ArrayLike) -> MaskProposals:
        logits, qualities = self._model.segment_box(rgb, box_xyxy)
        top_left, bottom_right = np.reshape(box_xyxy, (2, 2, 1))
        centers = (np.arange(logits.shape[-1]) + 0.5) / logits.shape[-1]
        in_cols, in_rows = (centers > top_left) & (centers < bottom_right)
        logits[:] = np.where(np.outer(in_rows, in_cols), 10, -10)
        return logits, np.ones_like(qualities)


class _StubVlm(_StubModel):
    def generate_answers(self, *arguments: Any, **options: Any) -> list[Answer]:
        answers = self._model.generate_answers(*arguments, **options)
        return [dataclasses.replace(answer, text="The handle") for answer in answers]

    def get_cached(self, function: Callable[..., Any], *arguments: Any) -> Any:
        output = self._model.get_cached(function, *arguments)
        return _PART_NAMES if function is language_priors.rank_part_names else output


def _iterate_strings(values: Iterable[Any]) -> Iterator[str]:
    """Yield the strings in nested `values`. The random tokenizer gets a token for each word."""
    for value in values:
        if isinstance(value, tuple):
            yield from _iterate_strings(value)
        elif isinstance(value, str):
            yield value


def _build_constant_qwen(phrases: Iterable[str]) -> tuple[object, object]:
    """Return a random Qwen3-VL with near-zero residuals, so that its answer ignores the image."""
    model, processor = random_weights.build_qwen3_vl(
        phrases, random_weights.QWEN3_VL_2B_TEXT, random_weights.QWEN3_VL_2B_VISION, torch.bfloat16
    )
    for layer in model.get_decoder().layers:
        layer.self_attn.o_proj.weight.data *= 1e-3
        layer.mlp.down_proj.weight.data *= 1e-3
    return model, processor

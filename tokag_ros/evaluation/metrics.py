"""Scores one grounding result against its ground truth.

KLD, SIM and NSS follow the definitions of the affordance grounding papers. Each takes a predicted
heatmap and a ground-truth map of the same shape [H, W], with non-negative values at any scale.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.geometry.masks import resize_mask
from tokag_ros.grounding import Result

_FOREGROUND_THRESHOLD = 0.1  # as a fraction of the ground truth's value range.
_KLD_EPSILON = 1e-12
# Resizing leaves float32 rounding noise on a constant map. A map whose range is at most this
# fraction of its maximum counts as constant.
_MAX_CONSTANT_RELATIVE_RANGE = 1e-6
_PREVIEW_SIZE_PX = 112


@dataclass(frozen=True)
class EvaluationProtocol:
    """The options of `tokag eval` that control how cases are run and scored.

    Attributes:
        grid_size: KLD, SIM and NSS are computed on maps of `grid_size` x `grid_size` pixels.
        use_part_names: Whether the query includes the case's labelled part name.
        calibration_path: The calibration for cases that have none of their own.
        target_precision: The precision for which a confidence threshold is reported.
        teach_by_click: Whether an example is taught by one point instead of its mask.
    """

    grid_size: int = 224
    use_part_names: bool = False
    calibration_path: Path | None = None
    target_precision: float = 0.85
    teach_by_click: bool = False


@dataclass(frozen=True)
class CaseRecord:
    """The metrics and outputs of one case. The field names are the JSON keys of `--records`."""

    status: str
    kld: float
    sim: float
    nss: float
    iou: float
    peak_on_part: bool
    peak_on_object: bool | None  # None if the case has no object mask.
    point_on_part: bool | None  # None if the case has no depth.
    confidence: float
    object_score: float
    pixel: list[int] | None
    position: list[float] | None
    answer: str
    token: str
    token_index: int
    cues: dict[str, float]
    preview_png: bytes = b""  # The downscaled heatmap for the gallery, or empty without a heatmap.

    def as_json(self) -> dict[str, Any]:
        """Return every field except `preview_png`."""
        return {
            name: value for name, value in dataclasses.asdict(self).items() if name != "preview_png"
        }


def score_result(
    result: Result,
    part_ground_truth: FloatArray | None,
    object_ground_truth: FloatArray | None,
    image_size: tuple[int, int],
    grid_size: int,
    has_depth: bool,
) -> CaseRecord:
    """Score `result`, which is for an image of `image_size` (width, height).

    The ground-truth maps [H, W] may have any resolution. A result is scored on its heatmap and
    pixel whatever its status; without them it counts as a uniform map and a miss. If
    `part_ground_truth` is None, any peak is a miss, and KLD, SIM and NSS are meaningless.
    """
    heatmap = result.heatmap
    prediction = (
        np.ones((grid_size, grid_size)) if heatmap is None else resize_to_grid(heatmap, grid_size)
    )
    if part_ground_truth is None:
        part_mask, target = np.zeros((1, 1), bool), prediction
    else:
        part_mask = compute_foreground_mask(part_ground_truth)
        target = resize_to_grid(part_ground_truth, grid_size)
    peak_on_object = None
    if object_ground_truth is not None:
        object_mask = compute_foreground_mask(object_ground_truth)
        peak_on_object = _is_inside_mask(result.pixel, object_mask, image_size)
    pose = result.regions[0].pose if result.regions else None
    depth_pixel_xy = pose.pixel if pose and pose.position_source == "depth" else None
    return CaseRecord(
        status=result.status.name,
        kld=compute_kld(prediction, target),
        sim=compute_sim(prediction, target),
        nss=compute_nss(prediction, target),
        iou=compute_iou(result.regions[0].mask, part_mask) if result.regions else 0.0,
        peak_on_part=_is_inside_mask(result.pixel, part_mask, image_size),
        peak_on_object=peak_on_object,
        point_on_part=_is_inside_mask(depth_pixel_xy, part_mask, image_size) if has_depth else None,
        confidence=result.confidence,
        object_score=result.object_score,
        pixel=list(result.pixel) if result.pixel else None,
        position=list(result.position) if result.position else None,
        answer=result.answer,
        token=result.token,
        token_index=result.token_index,
        cues=dict(result.regions[0].cues) if result.regions else {},
        preview_png=b"" if heatmap is None else _encode_preview(prediction),
    )


def compute_kld(prediction: FloatArray, ground_truth: FloatArray) -> float:
    """Return the Kullback-Leibler divergence KL(ground truth || prediction); lower is better."""
    predicted, target = _normalize_sum(prediction), _normalize_sum(ground_truth)
    return float(np.sum(target * np.log(target / (predicted + _KLD_EPSILON) + _KLD_EPSILON)))


def compute_sim(prediction: FloatArray, ground_truth: FloatArray) -> float:
    """Return the histogram intersection of the two maps as distributions, from 0 to 1."""
    return float(np.minimum(_normalize_sum(prediction), _normalize_sum(ground_truth)).sum())


def compute_nss(prediction: FloatArray, ground_truth: FloatArray) -> float:
    """Return the normalized scanpath saliency: the mean z-score of `prediction` on the part.

    A constant `prediction` scores 0.
    """
    values = prediction.astype(float)
    if np.ptp(values) <= _MAX_CONSTANT_RELATIVE_RANGE * values.max():
        return 0.0
    part_mean = values[compute_foreground_mask(ground_truth)].mean()
    return float((part_mean - values.mean()) / values.std())


def compute_iou(predicted_mask: Mask, target_mask: Mask) -> float:
    """Return the intersection over union, at the resolution of `target_mask`."""
    resized_mask = resize_mask(predicted_mask, target_mask.shape)
    union_count = int((resized_mask | target_mask).sum())
    return int((resized_mask & target_mask).sum()) / max(union_count, 1)


def compute_foreground_mask(ground_truth: FloatArray) -> Mask:
    """Return the mask of the pixels that reach `_FOREGROUND_THRESHOLD` after min-max scaling."""
    return ground_truth - ground_truth.min() >= _FOREGROUND_THRESHOLD * np.ptp(ground_truth)


def resize_to_grid(heatmap: FloatArray, grid_size: int) -> FloatArray:
    """Resize `heatmap` to float32 [grid_size, grid_size], bilinearly as the papers' scripts do."""
    heatmap = heatmap.astype(np.float32, copy=False)
    resized = cv2.resize(heatmap, (grid_size, grid_size), interpolation=cv2.INTER_LINEAR)
    if resized.any():
        return resized
    # A thin part can fall between the bilinear samples. Area interpolation preserves it.
    return cv2.resize(heatmap, (grid_size, grid_size), interpolation=cv2.INTER_AREA)


def _normalize_sum(heatmap: FloatArray) -> FloatArray:
    """Scale `heatmap` to sum to 1. An all-zero map becomes the uniform distribution."""
    total = heatmap.sum(dtype=float)
    return heatmap.astype(float) / total if total > 0 else np.full(heatmap.shape, 1 / heatmap.size)


def _is_inside_mask(
    pixel_xy: tuple[int, int] | None, mask: Mask, image_size: tuple[int, int]
) -> bool:
    """Return whether the centre of the image pixel `pixel_xy` is in `mask`, of any resolution."""
    if pixel_xy is None:
        return False
    column, row = ((np.add(pixel_xy, 0.5) * mask.shape[::-1]) // image_size).astype(int)
    return bool(mask[row, column])


def _encode_preview(heatmap: FloatArray) -> bytes:
    """Downscale `heatmap`, whose values are from 0 to 1, and encode it as an 8-bit PNG."""
    size = (_PREVIEW_SIZE_PX, _PREVIEW_SIZE_PX)
    preview = cv2.resize(heatmap, size, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".png", cv2.convertScaleAbs(preview, alpha=255))[1].tobytes()

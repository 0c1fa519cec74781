"""Instance crops: their geometry, duplicate suppression, and instance masks from SAM."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import FloatMap, Mask
from tokag_ros.core.observation import Box, Observation
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import (
    compute_box_xyxy,
    get_border_values,
    get_component_at,
    resize_map,
)
from tokag_ros.models.detections import (
    BoxXyxy,
    Instance,
    compute_intersection_over_min,
    compute_iou,
)
from tokag_ros.pipeline.types import InstanceCrop, StageTimer

if TYPE_CHECKING:
    from tokag_ros.models.sam import SamSegmenter


@dataclass(frozen=True)
class InstanceParameters:
    """All values were chosen by hand."""

    crop_margin: float = 0.12  # fraction of the box size that is added on each side
    max_crop_aspect_ratio: float = 1.5  # the models resize a crop to a square
    vlm_size_step_px: int = 128
    min_full_size_fraction: float = 0.9  # crop side over roi side that selects `max_image_size`
    min_duplicate_overlap: float = 0.7  # intersection over the smaller box
    proposal_weight_exponent: float = 4  # a SAM mask's weight is its quality to this power
    mask_logit_threshold: float = -0.2  # a negative SAM logit keeps thin parts, such as a handle
    mask_box_tolerance: float = 0.025  # fraction of the crop by which a mask may exceed its box
    logit_blur_sigma: float = 0.8  # cells; SAM's uncertain logits form a checkerboard


_PARAMETERS = InstanceParameters()


def get_vlm_sizes_px(settings: Settings) -> list[int]:
    """Return the VLM's input sizes in ascending order. Each has a CUDA graph of its own."""
    sizes_px = range(settings.min_image_size, settings.max_image_size, _PARAMETERS.vlm_size_step_px)
    return [*(sizes_px if settings.zoom else ()), settings.max_image_size]


def compute_crop(box_xyxy: BoxXyxy, bounds: Box) -> Box:
    """Return `box_xyxy` with a margin and a limited aspect ratio, shifted to lie in `bounds`."""
    origin, bounds_size = np.array(bounds[:2]), np.array(bounds[2:])
    top_left, bottom_right = np.reshape(box_xyxy, (2, 2))
    size = (bottom_right - top_left) * (1 + 2 * _PARAMETERS.crop_margin)
    size = np.maximum(size, size[::-1] / _PARAMETERS.max_crop_aspect_ratio)
    size = np.clip(size, 1, bounds_size).astype(int)
    corner = np.clip((top_left + bottom_right - size) / 2, origin, origin + bounds_size - size)
    return Box(*corner.astype(int).tolist(), *size.tolist())


def crop_instance(
    detection: Instance, search_region: Box, observation: Observation, settings: Settings
) -> InstanceCrop:
    """Return the crop of `detection`, whose coordinates are fractions of `search_region`."""
    box_xyxy = tuple(np.multiply(detection.box_xyxy, search_region[2:] * 2) + search_region[:2] * 2)
    crop = compute_crop(box_xyxy, observation.roi)
    # The crop is not upsampled, and gets no more tokens than it has in the paper's whole image.
    side_fraction = math.sqrt(math.prod(crop.shape) / math.prod(observation.roi.shape))
    target_px = min(math.sqrt(math.prod(crop.shape)), side_fraction * settings.max_image_size)
    if side_fraction > _PARAMETERS.min_full_size_fraction:
        target_px = settings.max_image_size
    size_px = min(get_vlm_sizes_px(settings), key=lambda size_px: abs(size_px - target_px))
    probability = resize_map(detection.compute_probability_map(), search_region.shape)
    probability = observation.paste_crop(probability, search_region)[crop.slices]
    rgb = observation.rgb[crop.slices]
    return InstanceCrop(crop, rgb, probability, detection.score, size_px, True, box_xyxy)


def is_overlapping(first: InstanceCrop, second: InstanceCrop) -> bool:
    """Return whether one of the two boxes lies mostly inside the other."""
    overlap = compute_intersection_over_min(first.box_xyxy, second.box_xyxy)
    return overlap >= _PARAMETERS.min_duplicate_overlap


def suppress_duplicates(
    instances: list[InstanceCrop], log_area_weight: float = 0.0
) -> list[InstanceCrop]:
    """Apply non-maximum suppression by `is_overlapping`, and sort by descending presence.

    A positive `log_area_weight` favours a whole object over a piece of it with a higher presence.
    """

    def compute_priority(instance: InstanceCrop) -> float:
        return instance.presence_logit + log_area_weight * math.log(math.prod(instance.crop.shape))

    kept: list[InstanceCrop] = []
    for instance in sorted(instances, key=compute_priority, reverse=True):
        if not any(is_overlapping(instance, other) for other in kept):
            kept.append(instance)
    return sorted(kept, key=lambda instance: -instance.presence_logit)


def segment_instance(sam: SamSegmenter, timer: StageTimer, instance: InstanceCrop) -> InstanceCrop:
    """Return `instance` with its instance mask, or unchanged if it has one or SAM's is empty."""
    if instance.mask is not None:
        return instance
    with timer.measure_stage("outline"):
        mask = segment_box(sam, instance.rgb, instance.crop.normalize_box(instance.box_xyxy))
    return dataclasses.replace(instance, mask=mask) if mask.any() else instance


def segment_box(sam: SamSegmenter, rgb: NDArray[np.uint8], box_xyxy: BoxXyxy) -> Mask:
    """Return the mask [H, W] of the object in `box_xyxy`, which is in fractions of `rgb`."""
    return merge_proposals(*sam.segment_box(rgb, box_xyxy), box_xyxy, rgb.shape)


def merge_proposals(
    proposals: FloatMap, qualities: FloatMap, box_xyxy: BoxXyxy, shape: tuple[int, ...]
) -> Mask:
    """Return one mask of `shape` from SAM's `proposals` [3, rows, cols] for `box_xyxy`."""
    # At this input size each proposal has errors, and they differ, so the logits are averaged.
    exponent, tolerance = _PARAMETERS.proposal_weight_exponent, _PARAMETERS.mask_box_tolerance
    weights = [
        (quality * _score_box_fit(_blur_logits(logits) > 0, box_xyxy)) ** exponent + 1e-20
        for logits, quality in zip(proposals, qualities, strict=True)
    ]
    logits = resize_map(_blur_logits(np.average(proposals, 0, weights)), shape)
    bounds = np.add(box_xyxy, (-tolerance, -tolerance, tolerance, tolerance)).clip(0, 1)
    left, top, right, bottom = np.ceil(bounds * (logits.shape[::-1] * 2)).astype(int)
    mask = np.zeros(logits.shape, bool)
    mask[top:bottom, left:right] = logits[top:bottom, left:right] > _PARAMETERS.mask_logit_threshold
    return mask


def segment_point(
    sam: SamSegmenter, rgb: NDArray[np.uint8], pixel_xy: tuple[int, int]
) -> list[Mask]:
    """Return SAM's three masks [H, W] that contain `pixel_xy`, by descending predicted quality."""
    proposals, qualities = sam.segment_point(rgb, np.add(pixel_xy, 0.5) / rgb.shape[1::-1])
    return [
        get_component_at(resize_map(_blur_logits(logits), rgb.shape) > 0, pixel_xy)
        for logits in proposals[np.argsort(-qualities)]
    ]


def _blur_logits(logits: FloatMap) -> FloatMap:
    return np.asarray(cv2.GaussianBlur(logits, (0, 0), _PARAMETERS.logit_blur_sigma), np.float32)


def _score_box_fit(mask: Mask, box_xyxy: BoxXyxy) -> float:
    """Return a score that is high if `mask` spans `box_xyxy`, and low if it touches the border."""
    mask_box_xyxy = np.divide(compute_box_xyxy(mask), mask.shape[::-1] * 2)
    border_fraction = get_border_values(mask).mean()
    return float(compute_iou(tuple(mask_box_xyxy), box_xyxy) * (1.05 - border_fraction) ** 2)

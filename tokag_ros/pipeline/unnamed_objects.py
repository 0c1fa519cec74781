"""Finds every object in view without a name, from OWL-ViT's objectness, SAM and depth."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from tokag_ros.arrays import Mask
from tokag_ros.core.observation import Observation
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import (
    compute_box_xyxy,
    get_border_values,
    select_largest_component,
)
from tokag_ros.geometry.tabletop import compute_heights_m
from tokag_ros.models.detections import Boxes, BoxXyxy, Instance, compute_ious
from tokag_ros.pipeline.instances import crop_instance
from tokag_ros.pipeline.segmentation import FrameSegmenter, Segment, compute_log_score
from tokag_ros.pipeline.types import InstanceCrop, StageTimer

if TYPE_CHECKING:
    from tokag_ros.models.detectors import OwlVit

# OWL-ViT has no objectness output. The sum of its scores for these texts serves as one.
_OBJECT_TEXTS = (
    *("an object", "a tool", "a product", "a container", "a box", "a toy", "a machine"),
    *(f"a photo of a {name}" for name in ("cup", "bowl", "bottle", "can", "jar", "bag")),
    *(f"a photo of a {name}" for name in ("food", "book", "knife")),
)


@dataclass(frozen=True)
class UnnamedObjectParameters:
    """Chosen by hand, on YCB-Video's frames 10, 35 and 60 and benchmarks/tabletop's tuning split.

    A segment's score is the log of its objectness, plus a weight times SAM's predicted quality.
    """

    min_prompt_objectness: float = 0.08
    max_prompt_count: int = 96  # each costs a pass of SAM's decoder
    prompt_nms_iou: float = 0.7
    quality_weight: float = 2.2
    min_score: float = 0.2
    min_edge_score: float = 1.2  # at the surface's edge, where depth cannot reject the background
    logits_per_score: float = 2.0  # converts a score to the unit of the presence logit
    max_overlap: float = 0.3  # intersection over the smaller mask
    min_depth_segment_iou: float = 0.45  # of a mask that OWL-ViT does not support
    inner_margin_m: float = 0.01  # inside the surface's footprint; a point nearer is at its edge
    max_border_fraction: float = 0.25  # without depth, a mask on more of the border is background
    min_roi_fraction: float = 0.5  # of a mask, inside the roi
    # These apply to a mask's pixels that have depth.
    min_height_m: float = 0.004  # a lower point is on the surface
    min_raised_fraction: float = 0.6
    max_overhang_m: float = 0.03  # of a supported point, beyond the surface's footprint
    min_supported_fraction: float = 0.25
    min_top_height_m: float = 0.008  # anything flatter may be a pattern on the surface
    min_high_fraction: float = 0.1  # above `min_top_height_m`


_PARAMETERS = UnnamedObjectParameters()


@dataclass(frozen=True, eq=False)
class UnnamedObjectDetector:
    owlvit: OwlVit
    get_segmenter: Callable[[Observation], FrameSegmenter]
    settings: Settings
    timer: StageTimer

    def detect_objects(self, observation: Observation) -> list[InstanceCrop]:
        """Return the objects in the roi with their masks, the best first.

        If depth shows a supporting surface, they are only those that stand on it.
        """
        roi, segmenter = observation.roi, self.get_segmenter(observation)
        instances = []
        for segment, score in self._select_segments(segmenter).items():
            mask = segmenter.compute_image_mask(segment)
            if mask[roi.slices].sum() > _PARAMETERS.min_roi_fraction * np.count_nonzero(mask):
                instances.append(self._crop_object(observation, mask, score))
        return instances

    def _select_segments(self, segmenter: FrameSegmenter) -> dict[Segment, float]:
        """Return the objects' segments and their descending scores, after mask NMS."""
        observation = segmenter.observation
        with self.timer.measure_stage("segmenter"):
            rgb = observation.rgb[observation.roi.slices]
            detections = cast("list[Boxes]", self.owlvit.detect_texts(rgb, _OBJECT_TEXTS))
        objectness = Boxes(detections[0].boxes_xyxy, np.sum([b.scores for b in detections], axis=0))
        geometry = _SurfaceGeometry.from_segmenter(segmenter)
        min_area_px = self.settings.min_object_area * math.prod(segmenter.rgb.shape[:2])
        scores: dict[Segment, float] = {}

        def add_if_valid(segment: Segment, score: float) -> None:
            is_valid = segment.area_px >= min_area_px and _is_object(segment.mask, geometry)
            is_valid = is_valid and not any(_is_overlapping(segment, other) for other in scores)
            if is_valid and not segmenter.is_excluded(segment, self.settings):
                scores[segment] = score

        def compute_score(segment: Segment) -> float:
            log_objectness = compute_log_score(objectness, segment.box_xyxy)
            return log_objectness + _PARAMETERS.quality_weight * segment.quality

        segments = map(segmenter.segment_box, _generate_prompts(objectness, segmenter, geometry))
        for segment in sorted(segments, key=compute_score, reverse=True):
            is_at_edge = geometry and geometry.is_at_edge(segment.mask)
            min_score = _PARAMETERS.min_edge_score if is_at_edge else _PARAMETERS.min_score
            if (score := compute_score(segment)) >= min_score:
                add_if_valid(segment, score)
        # Depth shows an object even where OWL-ViT has no box for it.
        for depth_segment, remainder in _find_remainders(segmenter, list(scores), geometry):
            segment = segmenter.segment_box(remainder.box_xyxy)
            if segment.compute_iou(depth_segment) >= _PARAMETERS.min_depth_segment_iou:
                add_if_valid(segment, _PARAMETERS.min_score)
        return scores

    def _crop_object(self, observation: Observation, mask: Mask, score: float) -> InstanceCrop:
        roi = observation.roi
        box_xyxy = np.divide(compute_box_xyxy(mask[roi.slices]), roi[2:] * 2)
        margin = _PARAMETERS.logits_per_score * (score - _PARAMETERS.min_score)
        objectness = min(math.exp(score - _PARAMETERS.quality_weight), 1.0)
        detection = Instance(tuple(box_xyxy.tolist()), objectness)
        instance = crop_instance(detection, roi, observation, self.settings)
        return dataclasses.replace(
            instance,
            mask=mask[instance.crop.slices].copy(),
            presence_logit=self.settings.min_presence + margin,
        )


@dataclass(frozen=True, eq=False)
class _SurfaceGeometry:
    """Masks in the shape of a `FrameSegmenter`'s. Each is a subset of `has_depth`."""

    has_depth: Mask
    is_raised: Mask
    is_high: Mask
    is_supported: Mask
    is_inner: Mask

    @classmethod
    def from_segmenter(cls, segmenter: FrameSegmenter) -> _SurfaceGeometry | None:
        if (tabletop := segmenter.tabletop) is None:
            return None
        heights_m = compute_heights_m(tabletop.points_m, tabletop.plane)
        is_raised = heights_m > _PARAMETERS.min_height_m
        overhangs_m = np.full(heights_m.shape, np.inf, np.float32)
        overhangs_m[is_raised] = tabletop.footprint.compute_overhangs_m(
            tabletop.points_m[is_raised]
        )
        is_supported = overhangs_m <= _PARAMETERS.max_overhang_m
        is_inner = overhangs_m <= -_PARAMETERS.inner_margin_m
        is_high = heights_m > _PARAMETERS.min_top_height_m
        grids = np.isfinite(heights_m), is_raised, is_high, is_supported, is_inner
        return cls(*map(segmenter.resample_grid, grids))

    def is_at_edge(self, mask: Mask) -> bool:
        min_count = _PARAMETERS.min_supported_fraction * np.count_nonzero(mask & self.has_depth)
        return bool(np.count_nonzero(mask & self.is_inner) < min_count)


def _generate_prompts(
    objectness: Boxes, segmenter: FrameSegmenter, geometry: _SurfaceGeometry | None
) -> list[BoxXyxy]:
    """Return OWL-ViT's boxes after NMS, without those that hold nothing on the surface."""
    prompts: list[BoxXyxy] = []
    for index in np.argsort(-objectness.scores):
        is_weak = objectness.scores[index] < _PARAMETERS.min_prompt_objectness
        if is_weak or len(prompts) == _PARAMETERS.max_prompt_count:
            break
        box_xyxy = tuple(objectness.boxes_xyxy[index].tolist())
        ious = compute_ious(np.reshape(prompts, (-1, 4)), box_xyxy)
        if ious.max(initial=0.0) < _PARAMETERS.prompt_nms_iou and (
            geometry is None or geometry.is_supported[segmenter.get_slices(box_xyxy)].any()
        ):
            prompts.append(box_xyxy)
    return prompts


def _find_remainders(
    segmenter: FrameSegmenter, segments: list[Segment], geometry: _SurfaceGeometry | None
) -> Iterator[tuple[Segment, Segment]]:
    """Yield each depth segment of which much lies outside `segments`, and that part of it."""
    if geometry is None:
        return
    is_unlisted = np.ones(segmenter.rgb.shape[:2], bool)
    for segment in segments:
        is_unlisted &= ~segment.mask
    for segment in segmenter.depth_segments[: _PARAMETERS.max_prompt_count]:
        mask = select_largest_component(segment.mask & is_unlisted)
        inner_area_px = np.count_nonzero(mask & geometry.is_inner)
        if inner_area_px >= _PARAMETERS.min_depth_segment_iou * segment.area_px:
            yield segment, Segment(mask)


def _is_overlapping(first: Segment, second: Segment) -> bool:
    min_area_px = min(first.area_px, second.area_px)
    return first.count_shared_pixels(second) > _PARAMETERS.max_overlap * min_area_px


def _is_object(mask: Mask, geometry: _SurfaceGeometry | None) -> bool:
    """Return whether `mask` stands on the surface, or without one is not the background."""
    if geometry is None:
        return bool(get_border_values(mask).mean() <= _PARAMETERS.max_border_fraction)
    count = np.count_nonzero(mask & geometry.has_depth)
    return bool(
        np.count_nonzero(mask & geometry.is_raised) > _PARAMETERS.min_raised_fraction * count
        and np.count_nonzero(mask & geometry.is_high) > _PARAMETERS.min_high_fraction * count
        and np.count_nonzero(mask & geometry.is_supported)
        > _PARAMETERS.min_supported_fraction * count
    )

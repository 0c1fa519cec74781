"""Class-agnostic object masks in the roi of a frame, from one pass of SAM's encoder."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import Mask, RgbImage
from tokag_ros.core.observation import Box, Observation
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import compute_box_xyxy, compute_window, resize_map
from tokag_ros.geometry.tabletop import TabletopSegmentation
from tokag_ros.models.detections import Boxes, BoxXyxy, compute_ious
from tokag_ros.pipeline.instances import compute_crop, merge_proposals
from tokag_ros.pipeline.types import StageTimer

if TYPE_CHECKING:
    from tokag_ros.models.sam import SamSegmenter


@dataclass(frozen=True)
class SegmentationParameters:
    """All values were chosen by hand."""

    max_side_px: int = 640  # of the masks; SAM's input is smaller still
    min_identical_iou: float = 0.8  # two prompts' masks are then one segment
    iou_exponent: float = 4.0  # discounts a detector's score by its box's IoU with a segment's


_PARAMETERS = SegmentationParameters()


@dataclass(frozen=True, eq=False)
class Segment:
    mask: Mask  # spans the roi, in the shape of `FrameSegmenter.rgb`; never empty
    quality: float = 0.0  # SAM's predicted IoU

    @functools.cached_property
    def area_px(self) -> int:
        return int(np.count_nonzero(self.mask))

    @functools.cached_property
    def box_xyxy(self) -> BoxXyxy:
        """The mask's box, in fractions of the roi."""
        return tuple(np.divide(compute_box_xyxy(self.mask), self.mask.shape[::-1] * 2).tolist())

    @functools.cached_property
    def _window(self) -> tuple[slice, slice]:
        return compute_window(self.mask)

    def count_shared_pixels(self, other: Segment) -> int:
        return int(np.count_nonzero(self.mask[self._window] & other.mask[self._window]))

    def compute_iou(self, other: Segment) -> float:
        shared_px = self.count_shared_pixels(other)
        return shared_px / (self.area_px + other.area_px - shared_px)


@dataclass(frozen=True, eq=False)
class FrameSegmenter:
    """Segments boxes in the roi of `observation`. Boxes are fractions of the roi."""

    observation: Observation
    sam: SamSegmenter | None  # without it, a segment is its box
    settings: Settings
    timer: StageTimer
    _crops: dict[Segment, Box] = field(default_factory=dict, init=False)

    @classmethod
    def with_margin(
        cls,
        observation: Observation,
        sam: SamSegmenter | None,
        settings: Settings,
        timer: StageTimer,
    ) -> FrameSegmenter:
        """Return a segmenter for the roi plus a margin, without which SAM may select background."""
        roi, (height, width) = observation.roi, observation.rgb.shape[:2]
        padded = compute_crop((*roi[:2], *np.add(roi[:2], roi[2:])), Box(0, 0, width, height))
        if padded != roi:
            observation = replace(observation, roi=padded)
        return cls(observation, sam, settings, timer)

    @functools.cached_property
    def rgb(self) -> RgbImage:
        """The roi, downscaled if it is large."""
        rgb = self.observation.rgb[self.observation.roi.slices]
        if (scale := _PARAMETERS.max_side_px / max(self.observation.roi.shape)) >= 1:
            return rgb
        size = [math.ceil(scale * side) for side in self.observation.roi[2:]]
        return np.asarray(cv2.resize(rgb, size, interpolation=cv2.INTER_AREA), np.uint8)

    @functools.cached_property
    def tabletop(self) -> TabletopSegmentation | None:
        with self.timer.measure_stage("tabletop"):
            return self.observation.segment_tabletop(self.settings)

    @functools.cached_property
    def depth_segments(self) -> list[Segment]:
        """What stands on the supporting surface, the largest first. Touching objects may be one."""
        if self.tabletop is None:
            return []
        labels = self.resample_grid(self.tabletop.labels)
        return [Segment(labels == label) for label in np.unique(labels[labels > 0])]

    def resample_grid(self, values: NDArray[Any]) -> NDArray[Any]:
        """Crop `values` [rows, cols, ...], which span the image, and resize them to `rgb`."""
        roi, (height, width) = self.observation.roi, self.rgb.shape[:2]
        scale_y, scale_x = np.divide(values.shape[:2], self.observation.rgb.shape[:2])
        rows = (roi.y + (np.arange(height) + 0.5) * roi.height / height) * scale_y
        cols = (roi.x + (np.arange(width) + 0.5) * roi.width / width) * scale_x
        return values.take(rows.astype(int), axis=0).take(cols.astype(int), axis=1)

    def get_slices(self, box_xyxy: BoxXyxy) -> tuple[slice, slice]:
        """Return the rows and columns of `rgb` in `box_xyxy`. They are never empty."""
        size = self.rgb.shape[1::-1]
        left, top = np.clip(np.multiply(box_xyxy[:2], size), 0, np.subtract(size, 1)).astype(int)
        right, bottom = np.ceil(np.multiply(box_xyxy[2:], size)).astype(int)
        return slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1))

    def segment_box(self, box_xyxy: BoxXyxy) -> Segment:
        """Return the object in `box_xyxy`."""
        mask, quality = np.zeros(self.rgb.shape[:2], bool), 0.0
        if self.sam:
            with self.timer.measure_stage("outline"):
                proposals, qualities = self.sam.segment_box(self.rgb, box_xyxy)
                mask = merge_proposals(proposals, qualities, box_xyxy, mask.shape)
            quality = float(qualities.max()) if mask.any() else 0.0
        if not mask.any():
            mask[self.get_slices(box_xyxy)] = True
        return Segment(mask, quality)

    def intern_segment(self, segment: Segment, crop: Box) -> tuple[Segment, Box]:
        """Return the first segment with nearly the same mask and its crop, or store these.

        The names of one request then share SigLIP's cached encoding of each object.
        """
        for other, other_crop in self._crops.items():
            if segment.compute_iou(other) >= _PARAMETERS.min_identical_iou:
                return other, other_crop
        self._crops[segment] = crop
        return segment, crop

    def get_box_px(self, segment: Segment) -> BoxXyxy:
        """Return the box of `segment` in image pixels."""
        roi = self.observation.roi
        return tuple((np.multiply(segment.box_xyxy, roi[2:] * 2) + roi[:2] * 2).tolist())

    def is_excluded(self, segment: Segment, settings: Settings) -> bool:
        """Return whether `workspace` or `robot_links` in `settings` excludes `segment`."""
        return settings.has_target_space and self.observation.is_excluded(
            self.compute_image_mask(segment), settings
        )

    def compute_image_mask(self, segment: Segment) -> Mask:
        """Return the mask [H, W] of `segment` in the whole image."""
        mask, roi = segment.mask, self.observation.roi
        if mask.shape == roi.shape:
            return self.observation.paste_crop(mask.copy(), roi)
        mask = resize_map(mask.astype(np.float32), roi.shape) >= 0.5
        return self.observation.paste_crop(mask, roi)


def compute_log_score(boxes: Boxes, box_xyxy: BoxXyxy) -> float:
    """Return the log of the best score among `boxes`, discounted by its IoU with `box_xyxy`."""
    weights = compute_ious(boxes.boxes_xyxy, box_xyxy) ** _PARAMETERS.iou_exponent
    return math.log((boxes.scores * weights).max() + 1e-9)

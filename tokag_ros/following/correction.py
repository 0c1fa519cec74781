"""Corrections by the segmentation model: drift while tracking, and a new view while lost."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.following.motion import (
    ImagePyramid,
    RgbdFrame,
    get_image_corners,
    get_scale,
    invert_warp,
    make_affine_about,
    make_translation,
    transform_points,
)
from tokag_ros.following.object_track import ObjectTrack
from tokag_ros.following.reacquisition import ColorHistogram
from tokag_ros.following.template import AffineTemplateTracker, TrackState
from tokag_ros.geometry.masks import dilate_mask

if TYPE_CHECKING:
    from tokag_ros.models.sam import SamSegmenter

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorrectionParameters:
    """Tuned on the clips by Qin et al. and the tumbled mug of FoundationPose++.

    A size is the square root of the object's area in the image.
    """

    min_drift_period_s: float = 1.0  # if the colors fit badly, or the object has turned
    max_drift_period_s: float = 4.0
    min_lost_period_s: float = 0.33  # doubles after each attempt
    max_lost_period_s: float = 5.3
    min_motion_sizes: float = 0.3  # a template that has not moved has not drifted
    min_visible_fraction: float = 0.65
    stable_visible_fraction: float = 0.8
    max_stable_stretch: float = 1.2
    min_initial_iou: float = 0.8  # below it, the region is not an object, but a rim for example
    drift_iou_range: tuple[float, float] = 0.55, 0.9
    # A drift's 1 - IoU / that of the first frame's shapes, which is the segmenter's own error:
    min_drift_error_ratio: float = 2.0
    min_drift_shape_iou: float = 0.7
    min_lost_shape_iou: float = 0.6
    min_color_similarity: float = 0.8
    min_color_contrast: float = 0.1  # that similarity, minus that of the surroundings
    max_scale_change: float = 1.5
    search_size_px: int = 12  # the object's size in the back-projected image
    search_radius_sizes: float = 0.7
    max_uncertainty_sizes: float = 0.75
    min_color_probability: float = 0.6
    crop_size_px: int = 384
    crop_context_ratio: float = 2.2  # the crop's side / the object's longer side
    min_mask_quality: float = 0.6
    min_mask_area_px: int = 50


PARAMETERS = CorrectionParameters()


@dataclass(eq=False)
class Correction:
    """A job from `Follower.create_correction`. Call `run`, then `Follower.apply_correction`."""

    build_template: Callable[[], AffineTemplateTracker | None]
    warp: FloatArray  # the track's, in the frame that the model segments
    template: AffineTemplateTracker | None = None

    def run(self) -> None:
        """Run the model. This does not modify the tracks, so any thread may call it."""
        try:
            self.template = self.build_template()
        except (FloatingPointError, MemoryError, RuntimeError) as error:
            _logger.warning("Tracking continues without a correction that failed: %s", error)


class MaskProposal(NamedTuple):
    """One of the segmenter's masks, compared with the template's."""

    warp: FloatArray  # aligns the template's mask with the proposal, without rotation
    mask: Mask  # in the template frame, by that warp
    iou: float  # with the template's mask at the predicted warp
    shape_iou: float  # with the template's mask at `warp`


class CorrectionScheduler:
    """Decides when the model segments the object again, and which of its masks is used."""

    def __init__(self, segmenter: SamSegmenter, frame: RgbdFrame, track: ObjectTrack) -> None:
        self._segmenter, self._track = segmenter, track
        self._initial = frame.copy_image(), copy.copy(track.template)
        self._initial_histogram = _compute_histogram(track.template)
        self._is_segmentable: bool | None = None
        self._initial_shape_iou = 0.0
        self._last_warp, self._last_time_s = track.warp, frame.time_s
        self._lost_period_s = PARAMETERS.min_lost_period_s

    def create_correction(self, frame: RgbdFrame) -> Correction | None:
        """Return a job for `frame`, which is the track's latest, if one is due."""
        if self._is_segmentable is False:
            return None
        track, template = self._track, copy.copy(self._track.template)
        elapsed_s = frame.time_s - self._last_time_s
        if track.state is TrackState.TRACKING:
            self._lost_period_s = PARAMETERS.min_lost_period_s
            if not self._is_drift_possible(template, elapsed_s):
                return None
            build = functools.partial(self._segment_tracked_view, frame.copy_image(), template)
        else:
            if min(elapsed_s, frame.time_s - track.last_tracked_s) < self._lost_period_s:
                return None
            # The initial histogram has the least drift, and the latest has the current lighting.
            histograms = self._initial_histogram, _compute_histogram(template)
            if (warp := self._locate_colors(histograms[1], frame, template)) is None:
                return None
            self._lost_period_s = min(2 * self._lost_period_s, PARAMETERS.max_lost_period_s)
            build = functools.partial(
                self._segment_new_view, frame.copy_image(), template, warp, histograms
            )
        self._last_warp, self._last_time_s = track.warp, frame.time_s
        return Correction(lambda: build() if self._check_segmentable() else None, track.warp)

    def _is_drift_possible(self, template: AffineTemplateTracker, elapsed_s: float) -> bool:
        if elapsed_s < PARAMETERS.min_drift_period_s:
            return False
        visible_fraction = template.visible_mask[template.mask].mean()
        stretch = np.linalg.cond((invert_warp(self._last_warp) @ template.warp)[:2, :2])
        if visible_fraction < PARAMETERS.min_visible_fraction or (
            visible_fraction > PARAMETERS.stable_visible_fraction
            and stretch < PARAMETERS.max_stable_stretch
            and elapsed_s < PARAMETERS.max_drift_period_s
        ):
            return False
        corners = get_image_corners(template.size)
        motion_px = np.abs(transform_points(template.warp - self._last_warp, corners)).max()
        return bool(motion_px > PARAMETERS.min_motion_sizes * self._track.size_px)

    def _locate_colors(
        self, histogram: ColorHistogram, frame: RgbdFrame, template: AffineTemplateTracker
    ) -> FloatArray | None:
        """Return the last warp, moved to the best color match near the predicted position."""
        # The last view before a loss often shows only a piece of the object.
        center_xy = self._track.center_xy
        size_px = max(self._track.size_px, self._track.initial_size_px)
        uncertainty_sizes = self._track.position_uncertainty_px / size_px
        if (
            not frame.contains_points(center_xy)
            or uncertainty_sizes > PARAMETERS.max_uncertainty_sizes
        ):
            return None
        scale, half_px = size_px / PARAMETERS.search_size_px, 3 * PARAMETERS.search_size_px
        to_frame = make_translation(center_xy - scale * half_px) @ np.diag([scale, scale, 1])
        size = (2 * half_px + 1,) * 2
        probabilities = histogram.compute_back_projection(frame.sample_image(to_frame, size))
        probabilities *= frame.compute_coverage(to_frame, size)
        probabilities = cv2.GaussianBlur(probabilities, (0, 0), PARAMETERS.search_size_px / 4)
        radius_px = (PARAMETERS.search_radius_sizes + uncertainty_sizes) * PARAMETERS.search_size_px
        is_near = cv2.circle(np.zeros(size, np.uint8), (half_px, half_px), int(radius_px), (1,), -1)
        _, probability, _, peak_xy = cv2.minMaxLoc(probabilities, is_near)
        if probability < PARAMETERS.min_color_probability:
            return None
        last_xy = template.get_center(template.warp)
        scale_change = size_px / template.get_size_px(template.warp)
        resized = make_affine_about(last_xy, scale_change * np.eye(2)) @ template.warp
        return make_translation(transform_points(to_frame, peak_xy) - last_xy) @ resized

    # The remaining methods run on the models' thread.

    def _check_segmentable(self) -> bool:
        if self._is_segmentable is None:
            frame, template = self._initial
            shape_ious = [
                proposal.shape_iou
                for proposal in self._propose_masks(frame, template, template.warp)
                if proposal.iou > PARAMETERS.min_initial_iou
            ]
            self._is_segmentable = bool(shape_ious)
            self._initial_shape_iou = max(shape_ious, default=0.0)
        return self._is_segmentable

    def _segment_tracked_view(
        self, frame: ImagePyramid, template: AffineTemplateTracker
    ) -> AffineTemplateTracker | None:
        proposals = self._propose_masks(frame, template, template.warp)
        best = max(proposals, key=lambda proposal: proposal.iou, default=None)
        min_iou, max_iou = PARAMETERS.drift_iou_range
        max_iou = min(max_iou, 1 - PARAMETERS.min_drift_error_ratio * (1 - self._initial_shape_iou))
        if (
            best
            and min_iou < best.iou < max_iou
            and best.shape_iou > PARAMETERS.min_drift_shape_iou
        ):
            return template.with_mask(frame, best.warp, best.mask)
        return None

    def _segment_new_view(
        self,
        frame: ImagePyramid,
        template: AffineTemplateTracker,
        warp: FloatArray,
        histograms: Sequence[ColorHistogram],
    ) -> AffineTemplateTracker | None:
        scored, max_scale = [], PARAMETERS.max_scale_change
        for proposal in self._propose_masks(frame, template, warp, uses_point_prompt=True):
            coverage = frame.compute_coverage(proposal.warp, template.size)
            if (
                proposal.shape_iou < PARAMETERS.min_lost_shape_iou
                or not 1 / max_scale < get_scale(proposal.warp) / get_scale(warp) < max_scale
                or not coverage[dilate_mask(proposal.mask, 2)].all()
            ):
                continue
            image = frame.sample_image(proposal.warp, template.size)
            surroundings = dilate_mask(proposal.mask, 12) & ~dilate_mask(proposal.mask, 3)
            observed = ColorHistogram(image, proposal.mask), ColorHistogram(image, surroundings)
            inside, outside = max(
                [histogram.compute_similarity(other) for other in observed]
                for histogram in histograms
            )
            if inside > max(
                PARAMETERS.min_color_similarity, outside + PARAMETERS.min_color_contrast
            ):
                scored.append((inside * proposal.shape_iou, proposal))
        if not scored:
            return None
        _, best = max(scored, key=lambda pair: pair[0])
        return template.with_mask(frame, best.warp, best.mask)

    def _propose_masks(
        self,
        frame: ImagePyramid,
        template: AffineTemplateTracker,
        warp: FloatArray,
        *,
        uses_point_prompt: bool = False,
    ) -> Iterator[MaskProposal]:
        """Segment the template's bounding box at `warp`, and optionally its center too."""
        points_xy = transform_points(warp, np.argwhere(template.mask)[:, ::-1])
        box_xy = np.array([points_xy.min(axis=0), points_xy.max(axis=0)])
        length_px = PARAMETERS.crop_context_ratio * (np.ptp(box_xy, axis=0).max() + 1)
        origin_xy = box_xy.mean(axis=0) - length_px / 2
        scale, crop_size = length_px / PARAMETERS.crop_size_px, (PARAMETERS.crop_size_px,) * 2
        to_frame = make_translation(origin_xy + scale / 2) @ np.diag([scale, scale, 1])
        rgb = frame.sample_image(to_frame, crop_size)
        outputs = [self._segmenter.segment_box(rgb, (box_xy - origin_xy) / length_px)]
        if uses_point_prompt:
            center = (template.get_center(warp) - origin_xy) / length_px
            outputs.append(self._segmenter.segment_point(rgb, center))
        for logits, quality in (pair for output in outputs for pair in zip(*output, strict=True)):
            # Low-confidence logits form a checkerboard, which the blur removes.
            logits = cv2.resize(cv2.GaussianBlur(logits, (0, 0), 0.8), crop_size)
            mask_xy = np.argwhere(logits > 0)[:, ::-1]
            if quality < PARAMETERS.min_mask_quality or len(mask_xy) < PARAMETERS.min_mask_area_px:
                continue
            aligned_warp = _align_moments(points_xy, transform_points(to_frame, mask_xy)) @ warp
            predicted, aligned = (
                ImagePyramid(logits).sample_image(invert_warp(to_frame) @ to_image, template.size)
                > 0
                for to_image in (warp, aligned_warp)
            )
            ious = (_compute_iou(mask, template.mask) for mask in (predicted, aligned))
            yield MaskProposal(aligned_warp, aligned, *ious)


def _compute_histogram(template: AffineTemplateTracker) -> ColorHistogram:
    return ColorHistogram(template.appearance.image, template.mask)


def _compute_iou(first: Mask, second: Mask) -> float:
    return np.count_nonzero(first & second) / np.count_nonzero(first | second)


def _align_moments(source_xy: FloatArray, target_xy: FloatArray) -> FloatArray:
    """Return the rotation-free warp that gives `source_xy` the target's mean and covariance."""
    source, target = (np.cov(xy.T, bias=True) + 0.1 * np.eye(2) for xy in (source_xy, target_xy))
    root = _compute_matrix_sqrt(source)
    inverse_root, warp = np.linalg.inv(root), np.eye(3)
    warp[:2, :2] = inverse_root @ _compute_matrix_sqrt(root @ target @ root) @ inverse_root
    return (
        make_translation(target_xy.mean(axis=0)) @ warp @ make_translation(-source_xy.mean(axis=0))
    )


def _compute_matrix_sqrt(matrix: FloatArray) -> FloatArray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors @ np.diag(np.sqrt(eigenvalues)) @ eigenvectors.T

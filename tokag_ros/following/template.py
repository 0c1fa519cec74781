"""Template tracking of one image region, by its colors, its contour and optical flow.

The template frame is a small image in which the region is stationary. A warp maps it to the image.
"""

from __future__ import annotations

import copy
import enum
import math
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.following.motion import (
    AffineFit,
    FlowSource,
    ImagePyramid,
    RgbdFrame,
    compute_robust_weights,
    convert_to_gray,
    get_scale,
    invert_warp,
    make_translation,
    sample_nearest,
    transform_points,
)
from tokag_ros.following.occlusion import DepthMeasurement, DepthModel
from tokag_ros.geometry.masks import dilate_mask, select_components


@dataclass(frozen=True)
class TemplateParameters:
    """Tuned on the four clips by Qin et al. and on the scenes of test/moving_scenes.py.

    Lengths are in template pixels, and learning rates are per frame.
    """

    size_px: int = 64  # square root of the region's area in the template, so cost is constant
    max_length_px: int = 160
    max_upscale: float = 1.5
    max_stretch: float = 2.0
    margin_px: int = 28
    flow_point_count: int = 60
    flow_regularization: float = 0.3
    refinement_regularization: float = 1.0
    keyframe_weight: float = 0.3
    min_keyframe_correlation: float = 0.8  # below it, the keyframe is replaced
    min_color_fraction: float = 0.25  # of the region; below it, nothing is accepted
    # To continue a track:
    tracking_color_fraction: float = 0.45
    tracking_correlation: float = 0.5
    tracking_edge_fractions: tuple[float, float] = 0.35, 0.6  # with that color fraction; without
    # To reacquire a track:
    reacquisition_color_fraction: float = 0.7  # of the unoccluded region
    reacquisition_score: float = 0.75  # correlation or edge fraction
    max_reacquisition_occlusion: float = 0.4  # fraction of the region
    min_adaptation_edge_fraction: float = 0.7  # to learn colors that do not match
    min_edge_fraction_gain: float = 0.1  # to use flow points that the contour does not support
    # The appearance and contour models:
    color_tolerance: float = 16.0  # levels of one channel
    max_exposure_gain: float = 1.3
    max_white_balance_gain: float = 1.1
    matched_learning_rate: float = 0.15
    unmatched_learning_rate: float = 0.04
    contour_point_count: int = 96
    contour_search_radius_px: int = 7
    profile_radius_px: int = 3
    half_strength_norm: float = 8.0  # of a profile's gradients
    profile_learning_rate: float = 0.08
    initial_profile_weight: float = 0.35
    likelihood_sharpness: float = 6.0
    shape_learning_rate: float = 0.1
    shape_retention: float = 0.99
    min_edge_strength: float = 0.5  # a weaker contour point is not expected to be detected
    # Tuned on occluders of the object's color in test/occlusion_scenes.py:
    min_interruption_point_count: int = 3
    interruption_margin_point_count: int = 4  # on each side, where an occluder's edge may match
    max_support_distance_ratio: float = 0.4  # to the detected contour / to an interruption
    # Chosen by hand:
    min_silhouette_step_m: float = 0.015  # in depth, outward across the contour
    silhouette_radius_px: int = 3  # allows for the misalignment of depth and color
    min_mask_coverage: float = 0.25  # of a template pixel, for it to belong to the region
    min_retry_color_fraction: float = 0.4  # to refine a failed redetection a second time
    min_keyframe_color_fraction: float = 0.9
    flow_outlier_scales_px: tuple[float, ...] = 4.0, 2.0, 1.5, 1.0  # one for each iteration
    refinement_sigmas_px: tuple[float, ...] = 3.0, 2.0, 1.5, 1.0, 1.0  # one for each iteration
    max_edge_offset_px: float = 1.5  # from the fitted contour, for an edge to count as detected


PARAMETERS = TemplateParameters()
_SEARCH_RADIUS_PX = PARAMETERS.contour_search_radius_px
_PROFILE_LENGTH = 2 * PARAMETERS.profile_radius_px + 1
_CONTOUR_OFFSETS_PX = np.arange(-_SEARCH_RADIUS_PX, _SEARCH_RADIUS_PX + 1, dtype=np.float32)
_COLOR_KERNEL = np.ones((5, 5), np.uint8)  # a color may be displaced within it
# From the inside outward. The outside is background, which changes with motion.
_PROFILE_WEIGHTS = np.linspace(1.7, 0.3, _PROFILE_LENGTH, dtype=np.float32).repeat(3)
# [offsets, profile length x channels]: indices into one contour point's flattened gradients.
_PROFILE_INDICES = 3 * np.arange(len(_CONTOUR_OFFSETS_PX))[:, None] + np.arange(3 * _PROFILE_LENGTH)


class TrackState(enum.Enum):
    TRACKING = enum.auto()  # measured in the latest frame
    OCCLUDED = enum.auto()  # not measured; expected near its predicted position
    UNCERTAIN = enum.auto()  # not measured since a gap between frames
    MISSING = enum.auto()  # its position was observed to be empty, so it may be anywhere


@dataclass(frozen=True, eq=False)
class TrackMeasurement:
    """A template's fit to one frame. Images and masks are in the template frame."""

    warp: FloatArray  # template to image
    image: FloatArray
    coverage: Mask  # inside the frame
    visible_mask: Mask  # matches the appearance model and is not occluded
    occluded_mask: Mask
    depth: DepthMeasurement | None
    color_fraction: float  # of the region, in `visible_mask`
    occluded_fraction: float
    correlation: float  # with the appearance model
    edge_fraction: float  # of the contour, detected
    contour_profiles: FloatArray
    contour_offsets_px: FloatArray
    contour_residuals_px: FloatArray
    is_on_edge: Mask  # per contour point
    is_silhouette: Mask  # per contour point: it is at a depth step

    def is_within_gate(self, state: TrackState) -> bool:
        """Whether appearance and depth support this measurement, for a track in `state`."""
        if state is TrackState.TRACKING:
            weak_edges, strong_edges = PARAMETERS.tracking_edge_fractions
            if self.edge_fraction > strong_edges:
                return self.color_fraction > PARAMETERS.min_color_fraction
            return self.color_fraction > PARAMETERS.tracking_color_fraction and (
                self.correlation > PARAMETERS.tracking_correlation
                or self.edge_fraction > weak_edges
            )
        unoccluded_fraction = 1 - self.occluded_fraction
        return (
            (self.depth is None or self.depth.is_consistent)
            and self.occluded_fraction < PARAMETERS.max_reacquisition_occlusion
            and self.color_fraction > PARAMETERS.reacquisition_color_fraction * unoccluded_fraction
            and max(self.correlation, self.edge_fraction) > PARAMETERS.reacquisition_score
        )

    @property
    def is_confident(self) -> bool:
        """Whether it would reacquire a track."""
        return self.is_within_gate(TrackState.OCCLUDED)


class AppearanceModel:
    """A running mean of the template's RGB image."""

    def __init__(self, image: FloatArray) -> None:
        self._mean = image.astype(np.float32)
        self._set_image(image)

    def match_colors(self, image: FloatArray, region: Mask) -> Mask:
        """Return where `image` has the model's colors, after fitting its exposure in `region`."""
        is_sampled = region[::4, ::4]
        ratios = (self.image[::4, ::4][is_sampled] + 8.0) / (image[::4, ::4][is_sampled] + 8.0)
        is_plausible = (np.abs(np.log(ratios)) < np.log(PARAMETERS.max_exposure_gain)).all(axis=1)
        ratios = np.sort(ratios[is_plausible], axis=0)
        if len(ratios):
            gains, max_gain = ratios[len(ratios) // 2], PARAMETERS.max_white_balance_gain
            gains = np.clip(gains, gains[1] / max_gain, gains[1] * max_gain)
            image = cv2.transform(image, np.diag(gains))
        is_within = cv2.inRange(image, self._lower_bounds, self._upper_bounds)
        return cv2.blur(is_within, (5, 5)) > 170

    def update_colors(self, image: FloatArray, matched: Mask, unoccluded: Mask) -> None:
        """Learn quickly in the interior of `matched`, and slowly in `unoccluded`."""
        interior = cv2.erode(matched.view(np.uint8), _COLOR_KERNEL)
        slow_rate, fast_rate = PARAMETERS.unmatched_learning_rate, PARAMETERS.matched_learning_rate
        cv2.accumulateWeighted(image, self._mean, slow_rate, unoccluded.view(np.uint8))
        cv2.accumulateWeighted(image, self._mean, fast_rate, interior)
        self._set_image(cv2.convertScaleAbs(self._mean))

    def _set_image(self, image: FloatArray) -> None:
        tolerance = np.full_like(image, PARAMETERS.color_tolerance)
        self.image = image
        self._lower_bounds = cv2.subtract(cv2.erode(image, _COLOR_KERNEL), tolerance)
        self._upper_bounds = cv2.add(cv2.dilate(image, _COLOR_KERNEL), tolerance)


class ContourModel:
    """Points on a mask's contour, each with the color gradients along its normal."""

    def __init__(self, mask: Mask, image: FloatArray) -> None:
        contours = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
        dense_xy, point_count = np.vstack(contours)[:, 0], PARAMETERS.contour_point_count
        points_xy = dense_xy[np.linspace(0, len(dense_xy), point_count, endpoint=False).astype(int)]
        smooth = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1.5)
        dx, dy = (
            cv2.Sobel(smooth, cv2.CV_32F, order, 1 - order)[points_xy[:, 1], points_xy[:, 0]]
            for order in (1, 0)
        )
        angles = np.arctan2(-dy, -dx)
        self.normals = np.column_stack([np.cos(angles), np.sin(angles)])
        self.points_xy = self._initial_xy = points_xy + 0.5 * self.normals
        self._deformations_px = np.zeros(point_count, np.float32)
        self._initial_profiles = self._sample_profiles(image)[:, _SEARCH_RADIUS_PX]
        self._recent_profiles = self._initial_profiles
        # A mask thresholded from a heatmap has no image edge, so its contour gets no weight.
        energies = np.square(self._initial_profiles).sum(axis=1)
        self.strengths = energies / (energies + PARAMETERS.half_strength_norm**2)
        self.is_silhouette = np.zeros(point_count, bool)  # in the last accepted frame

    @property
    def inner_points_xy(self) -> FloatArray:
        return self.points_xy - 3 * self.normals

    def match_profiles(self, image: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return similarities [points, offsets] of at most 1, and the sampled profiles."""
        profiles, weight = self._sample_profiles(image), PARAMETERS.initial_profile_weight
        expected = weight * self._initial_profiles + (1 - weight) * self._recent_profiles
        products = (profiles @ (expected / _compute_norms(expected)[:, None])[..., None])[..., 0]
        return products / _compute_norms(profiles), profiles

    def find_depth_steps(self, frame: RgbdFrame, warp: FloatArray) -> tuple[Mask, Mask]:
        """Return where the depth steps outward, and where it does not. Both are [points, offsets].

        Neither holds without readings on both sides.
        """
        radius_px = PARAMETERS.silhouette_radius_px
        lines_xy = self._compute_search_lines(radius_px).transpose(1, 2, 0)
        depth_m = frame.sample_depth_at(transform_points(warp, lines_xy))
        if depth_m is None:
            depth_m = np.full(lines_xy.shape[:2], np.nan)
        steps_m = depth_m[:, 2 * radius_px :] - depth_m[:, : -2 * radius_px]
        min_step_m = PARAMETERS.min_silhouette_step_m
        return steps_m >= min_step_m, np.abs(steps_m) < min_step_m

    def find_missing_edges(self, is_on_edge: Mask) -> Mask:
        """Return the contour points that have an edge in the model and are not `is_on_edge`."""
        return (self.strengths > PARAMETERS.min_edge_strength) & ~is_on_edge

    def find_supported_points(self, points_xy: FloatArray, is_on_edge: Mask) -> Mask:
        """Return which `points_xy` are much nearer to the detected contour than to an interruption.

        An occluder that matches the region in color and depth still interrupts the contour where it
        enters, so the other points may lie on it. Without a detected contour, all are returned.
        """
        radius = PARAMETERS.min_interruption_point_count // 2
        is_interrupted = _dilate_circular(
            ~_dilate_circular(~self.find_missing_edges(is_on_edge), radius),
            PARAMETERS.interruption_margin_point_count,
        )
        is_detected = is_on_edge & ~is_interrupted
        if not (is_interrupted.any() and is_detected.any()):
            return np.ones(len(points_xy), bool)
        distances_px = np.linalg.norm(points_xy[:, None] - self.points_xy, axis=2)
        limits_px = PARAMETERS.max_support_distance_ratio * distances_px[:, is_interrupted].min(1)
        return distances_px[:, is_detected].min(1) < limits_px

    def update_profiles(
        self, profiles: FloatArray, offsets_px: FloatArray, is_trusted: Mask
    ) -> None:
        """Learn `profiles` at the trusted points, `offsets_px` [points] along their normals."""
        positions = np.clip(offsets_px + _SEARCH_RADIUS_PX, 0, 2 * _SEARCH_RADIUS_PX - 1e-3)
        indices, fractions = positions.astype(int), (positions % 1)[:, None]
        points = np.arange(len(indices))
        observed = profiles[points, indices] * (1 - fractions)
        observed += profiles[points, indices + 1] * fractions
        rates = PARAMETERS.profile_learning_rate * is_trusted[:, None]
        recent = self._recent_profiles
        self._recent_profiles = (recent + rates * (observed - recent)).astype(np.float32)

    def update_shape(self, residuals_px: FloatArray) -> None:
        """Move the points by the residuals of the affine fit, such as those from perspective."""
        smoothed_px = (np.roll(residuals_px, 1) + residuals_px + np.roll(residuals_px, -1)) / 3
        self._deformations_px = (
            PARAMETERS.shape_retention * self._deformations_px
            + PARAMETERS.shape_learning_rate * smoothed_px
        )
        self.points_xy = self._initial_xy + self._deformations_px[:, None] * self.normals

    def _compute_search_lines(self, margin_px: int) -> FloatArray:
        """Return [x and y, points, offsets + 2 * margin_px], along each point's normal."""
        radius_px = _SEARCH_RADIUS_PX + margin_px
        distances_px = np.arange(-radius_px, radius_px + 1)
        lines = self.points_xy.T[..., None] + distances_px * self.normals.T[..., None]
        return np.asarray(lines, np.float32)

    def _sample_profiles(self, image: FloatArray) -> FloatArray:
        """Return [points, offsets, profile length x channels]."""
        x, y = self._compute_search_lines(PARAMETERS.profile_radius_px + 1)
        colors = cv2.remap(cv2.GaussianBlur(image, (3, 3), 0), x, y, cv2.INTER_LINEAR)
        gradients = np.subtract(colors[:, 2:], colors[:, :-2], dtype=np.float32) / 2
        return gradients.reshape(len(colors), -1).take(_PROFILE_INDICES, axis=1) * _PROFILE_WEIGHTS


class AffineTemplateTracker:
    """The appearance, contour and depth models of a region, and its last accepted warp."""

    _keyframe: FlowSource

    def __init__(self, frame: ImagePyramid, mask: Mask) -> None:
        self.warp, self.size = _make_template_frame(mask)
        self.depth_model: DepthModel | None = None
        coverage = self.warp_to_template(mask.astype(np.float32))
        self._initialize_models(frame, coverage >= PARAMETERS.min_mask_coverage)

    def with_mask(self, frame: ImagePyramid, warp: FloatArray, mask: Mask) -> AffineTemplateTracker:
        """Return a tracker for `mask`, in the same template frame, with `frame`'s appearance."""
        tracker = copy.copy(self)
        tracker.warp = warp
        tracker._initialize_models(frame, mask)
        if self.depth_model is not None:
            motion = warp @ invert_warp(self.warp)
            tracker.depth_model = self.depth_model.with_region(mask, motion @ self.depth_model.warp)
        return tracker

    def initialize_depth(self, frame: RgbdFrame) -> None:
        """Build the depth model from the visible pixels of the last accepted frame, if possible."""
        model = DepthModel.from_frame(frame, self.warp, self.mask & self.visible_mask)
        if model is not None:
            self.depth_model = model.with_region(self.mask, self.warp)

    def warp_to_template(self, image: FloatArray) -> FloatArray:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, self.warp[:2], self.size, flags=flags)

    def get_center(self, warp: FloatArray) -> FloatArray:
        return transform_points(warp, self._center_xy)

    def get_size_px(self, warp: FloatArray) -> float:
        """Return the square root of the region's area in the image."""
        return math.sqrt(self._area_px) * get_scale(warp)

    def has_matching_colors(self, frame: ImagePyramid, warp: FloatArray) -> bool:
        """Test a cheap necessary condition for `redetect_template` to succeed at `warp`."""
        is_matched = self.appearance.match_colors(frame.sample_image(warp, self.size), self.mask)
        return self._get_fraction(is_matched) > PARAMETERS.min_color_fraction

    def track_template(self, frame: RgbdFrame, predicted_warp: FloatArray) -> TrackMeasurement:
        """Fit the warp near `predicted_warp`, by optical flow from the last accepted frame."""
        excluded = dilate_mask(self._find_foreground(frame, predicted_warp) | self.occluded_mask, 3)
        is_used = sample_nearest(self.visible_mask & ~excluded, self._points_xy)

        def measure_warp(is_selected: Mask) -> TrackMeasurement:
            motion = self._fit_flow(self._previous, frame, predicted_warp, is_selected)
            return self._refine_warp(frame, predicted_warp @ motion, is_selected, excluded)

        supported = measure_warp(is_used & self._is_supported)
        if supported.is_confident or self._is_supported[is_used].all():
            return supported
        # Fast motion interrupts the contour too. Then all the points give a better contour fit.
        unrestricted = measure_warp(is_used)
        edge_gain = unrestricted.edge_fraction - supported.edge_fraction
        return unrestricted if edge_gain > PARAMETERS.min_edge_fraction_gain else supported

    def redetect_template(self, frame: RgbdFrame, initial_warp: FloatArray) -> TrackMeasurement:
        """Fit the warp near `initial_warp` from the models alone, against any background."""
        excluded = dilate_mask(self._find_foreground(frame, initial_warp), 3)
        is_used = ~sample_nearest(excluded, self._points_xy)
        source = frame.sample_image(initial_warp, self.size)
        cv2.copyTo(self.appearance.image, dilate_mask(self.mask, 4).view(np.uint8), source)
        motion = self._fit_flow(self._make_flow_source(source), frame, initial_warp, is_used)
        measurement = self._refine_warp(frame, initial_warp @ motion, is_used, excluded)
        min_fraction = PARAMETERS.min_retry_color_fraction
        if measurement.color_fraction > min_fraction and not measurement.is_confident:
            measurement = self._refine_warp(frame, measurement.warp, is_used, excluded)
        return measurement

    def update_models(self, measurement: TrackMeasurement) -> None:
        """Accept `measurement`. No model learns from its occluded pixels."""
        self.warp, self.visible_mask = measurement.warp, measurement.visible_mask
        self.occluded_mask = measurement.occluded_mask
        self._previous = self._make_flow_source(measurement.image)
        if measurement.depth is not None:
            self.depth_model = measurement.depth.updated_model
        is_learnable = measurement.coverage & ~dilate_mask(measurement.occluded_mask, 4)
        is_adapting = measurement.edge_fraction > PARAMETERS.min_adaptation_edge_fraction
        self.appearance.update_colors(
            measurement.image, self.visible_mask & is_learnable, is_learnable & is_adapting
        )
        contour = self._contour
        contour.is_silhouette = measurement.is_silhouette
        self._is_supported = contour.find_supported_points(self._points_xy, measurement.is_on_edge)
        is_clear = sample_nearest(is_learnable, contour.points_xy)
        is_trusted = sample_nearest(self.visible_mask, contour.inner_points_xy)
        contour.update_profiles(
            measurement.contour_profiles,
            measurement.contour_offsets_px,
            is_clear & (is_trusted | measurement.is_on_edge),
        )
        contour.update_shape(measurement.contour_residuals_px * (is_clear & measurement.is_on_edge))
        if (
            measurement.color_fraction > PARAMETERS.min_keyframe_color_fraction
            and not measurement.occluded_fraction
            and self._is_supported.all()
            and compute_correlation(self._keyframe.gray, self._previous.gray, self.mask)
            < PARAMETERS.min_keyframe_correlation
        ):
            self._keyframe = self._previous

    def _initialize_models(self, frame: ImagePyramid, mask: Mask) -> None:
        self.mask = mask
        rows, columns = np.nonzero(mask)
        self._center_xy, self._area_px = np.array([columns.mean(), rows.mean()]), len(rows)
        self._fit = AffineFit(self._center_xy, math.sqrt(self._area_px) / 2)
        stride = max(round(math.sqrt(self._area_px / PARAMETERS.flow_point_count)), 1)
        is_on_grid = (rows % stride == 0) & (columns % stride == 0)
        self._points_xy = np.column_stack([columns, rows])[is_on_grid]
        self._is_supported = np.ones(len(self._points_xy), bool)  # by the detected contour

        image = frame.sample_image(self.warp, self.size)
        self.appearance: AppearanceModel = AppearanceModel(image)
        self._contour: ContourModel = ContourModel(mask, image)
        self._previous = self._keyframe = self._make_flow_source(image)
        self.visible_mask = frame.compute_coverage(self.warp, self.size)
        self.occluded_mask = np.zeros_like(mask)

    def _make_flow_source(self, image: FloatArray) -> FlowSource:
        return FlowSource(convert_to_gray(image), self._points_xy)

    def _get_fraction(self, mask: Mask) -> float:
        return np.count_nonzero(mask & self.mask) / self._area_px

    def _find_foreground(self, frame: RgbdFrame, warp: FloatArray) -> Mask:
        if self.depth_model is None:
            return np.zeros_like(self.mask)
        return self.depth_model.find_foreground(frame, warp, self.mask.shape)

    def _fit_flow(
        self, source: FlowSource, frame: RgbdFrame, warp: FloatArray, is_used: Mask
    ) -> FloatArray:
        """Return the region's motion in the template frame, from `source` to `frame` at `warp`."""
        if not is_used.any():
            return np.eye(3)
        target = convert_to_gray(frame.sample_image(warp, self.size))
        flow = source.compute_constraints(target, is_used, max_level=2)
        jacobian = self._fit.compute_jacobian(flow.points_xy, flow.directions)
        # Initialize with the single point's translation that has the most support.
        shifts = (flow.directions * flow.displacements_px[:, None]).reshape(2, -1, 2).sum(axis=0)
        support = compute_robust_weights(shifts @ flow.directions.T - flow.displacements_px, 2.0)
        parameters = np.zeros(6)
        parameters[[2, 5]] = shifts[(support @ flow.weights).argmax()]
        for scale_px in PARAMETERS.flow_outlier_scales_px:
            residuals_px = jacobian @ parameters - flow.displacements_px
            weights = flow.weights * compute_robust_weights(residuals_px, scale_px)
            parameters = self._fit.solve_parameters(
                jacobian, flow.displacements_px, weights, PARAMETERS.flow_regularization
            )
        return self._fit.make_warp(parameters)

    def _refine_warp(
        self, frame: RgbdFrame, warp: FloatArray, is_used: Mask, excluded: Mask
    ) -> TrackMeasurement:
        """Remove the flow's drift with the contour and the keyframe, and score the result.

        `is_used` selects flow points, and `excluded` holds the pixels that may be occluded.
        """
        image, contour = frame.sample_image(warp, self.size), self._contour
        contour_xy = contour.points_xy
        similarities, profiles = contour.match_profiles(image)
        is_step, is_flat = contour.find_depth_steps(frame, warp)
        # A shadow's edge can match the silhouette's profile, but it lies on a continuous surface.
        # During fast motion, the delay between color and depth puts the true edge there too.
        motion_xy = transform_points(invert_warp(self.warp) @ warp, contour_xy) - contour_xy
        is_slow = np.abs(motion_xy).max() < _SEARCH_RADIUS_PX
        similarities[is_flat & (contour.is_silhouette & is_step.any(axis=1) & is_slow)[:, None]] = 0
        strengths = contour.strengths * frame.contains_points(transform_points(warp, contour_xy))
        contour_weights = strengths * ~sample_nearest(excluded, contour_xy)
        likelihoods = np.exp(PARAMETERS.likelihood_sharpness * (similarities - 0.5))
        flow = self._keyframe.compute_constraints(convert_to_gray(image), is_used, max_level=0)
        contour_jacobian = self._fit.compute_jacobian(contour_xy, contour.normals)
        flow_jacobian = self._fit.compute_jacobian(flow.points_xy, flow.directions)
        jacobian, parameters = np.vstack([contour_jacobian, flow_jacobian]), np.zeros(6)
        for sigma_px in PARAMETERS.refinement_sigmas_px:
            distances_px = _CONTOUR_OFFSETS_PX - (contour_jacobian @ parameters)[:, None]
            posteriors = likelihoods * np.exp(-0.5 / sigma_px**2 * distances_px**2)
            totals = posteriors.sum(axis=1) + 1e-9
            edge_offsets_px = posteriors @ _CONTOUR_OFFSETS_PX / totals
            flow_weights = flow.weights * compute_robust_weights(
                flow_jacobian @ parameters - flow.displacements_px, sigma_px
            )
            weights = [
                contour_weights * totals / (totals + 2.5 * sigma_px),
                PARAMETERS.keyframe_weight * flow_weights,
            ]
            parameters = self._fit.solve_parameters(
                jacobian,
                np.concatenate([edge_offsets_px, flow.displacements_px]),
                np.concatenate(weights),
                PARAMETERS.refinement_regularization,
            )
        offsets_px, warp = contour_jacobian @ parameters, warp @ self._fit.make_warp(parameters)
        is_near = np.abs(_CONTOUR_OFFSETS_PX - offsets_px[:, None]) <= PARAMETERS.max_edge_offset_px
        is_on_edge = (similarities * is_near).max(axis=1) > 0.6 * contour.strengths + 0.05
        is_on_edge &= strengths > 0

        image = frame.sample_image(warp, self.size)
        coverage = frame.compute_coverage(warp, self.size)
        color_match = self.appearance.match_colors(image, self.mask & ~excluded) & coverage
        depth = None
        if self.depth_model and self._get_fraction(color_match) > PARAMETERS.min_color_fraction:
            depth = self.depth_model.measure_occlusion(frame, warp, color_match, self.occluded_mask)
        is_edge_missing = contour.find_missing_edges(is_on_edge) & (strengths > 0)
        occluded_mask = self._find_occlusion(color_match, depth, is_edge_missing)
        is_on_edge &= ~sample_nearest(occluded_mask, contour.inner_points_xy)
        visible_mask = color_match & ~occluded_mask
        compared = dilate_mask(self.mask, 2) & coverage
        if depth is not None:
            compared &= ~dilate_mask(depth.occluded_mask, 3)
        return TrackMeasurement(
            warp,
            image,
            coverage,
            visible_mask,
            occluded_mask,
            depth,
            color_fraction=self._get_fraction(visible_mask),
            occluded_fraction=0.0 if depth is None else self._get_fraction(depth.occluded_mask),
            correlation=compute_correlation(image, self.appearance.image, compared),
            edge_fraction=float(
                strengths @ is_on_edge / max(contour.strengths.sum(), len(is_on_edge) / 2)
            ),
            contour_profiles=profiles,
            contour_offsets_px=offsets_px,
            contour_residuals_px=edge_offsets_px - offsets_px,
            is_on_edge=is_on_edge,
            is_silhouette=(is_step & is_near).any(axis=1),
        )

    def _find_occlusion(
        self, color_match: Mask, depth: DepthMeasurement | None, is_edge_missing: Mask
    ) -> Mask:
        """Return the occluded pixels of the region.

        Where depth is missing, an area of other colors is an occluder if it interrupts the
        contour, or if it was occluded in the previous frame.
        """
        candidates = self.mask & ~color_match
        occluded = np.zeros_like(candidates)
        if depth is not None:
            candidates &= ~depth.valid_mask
            occluded = depth.occluded_mask
        opened = cv2.morphologyEx(
            candidates.view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)
        )
        if not opened.any():
            return occluded
        seeds = self.occluded_mask.copy()
        is_interrupted = is_edge_missing & np.roll(is_edge_missing, 1)
        columns, rows = np.rint(self._contour.inner_points_xy[is_interrupted]).astype(int).T
        seeds[rows.clip(0, seeds.shape[0] - 1), columns.clip(0, seeds.shape[1] - 1)] = True
        return occluded | select_components(opened.view(bool), seeds)


def _make_template_frame(mask: Mask) -> tuple[FloatArray, tuple[int, int]]:
    """Return the warp and size of a frame in which the region is rounder and of a standard size."""
    points_xy = np.argwhere(mask)[:, ::-1]
    variances, axes = np.linalg.eigh(np.cov(points_xy.T, bias=True) + np.eye(2))
    stretch = min(math.sqrt(variances[1] / variances[0]), PARAMETERS.max_stretch)
    whitening = axes @ np.diag([stretch**0.5, stretch**-0.5]) @ axes.T
    points_xy = points_xy @ whitening
    low_xy, high_xy = points_xy.min(axis=0), points_xy.max(axis=0)
    scale = min(
        PARAMETERS.size_px / math.sqrt(len(points_xy)),
        PARAMETERS.max_length_px / ((high_xy - low_xy).max() + 1),
        PARAMETERS.max_upscale,
    )
    to_template = make_translation(PARAMETERS.margin_px - scale * low_xy)
    to_template[:2, :2] = scale * whitening
    width, height = np.ceil(scale * (high_xy - low_xy)).astype(int) + 2 * PARAMETERS.margin_px
    return invert_warp(to_template), (int(width), int(height))


def _dilate_circular(mask: Mask, radius: int) -> Mask:
    """Dilate `mask` [N] by `radius` elements, with its last element adjacent to its first."""
    indices = np.arange(len(mask)) + np.arange(-radius, radius + 1)[:, None]
    return np.asarray(mask.take(indices, mode="wrap").any(axis=0))


def _compute_norms(profiles: FloatArray) -> FloatArray:
    energies = np.einsum("...k,...k->...", profiles, profiles)
    return np.sqrt(energies + PARAMETERS.half_strength_norm**2)


def compute_correlation(first: FloatArray, second: FloatArray, region: Mask) -> float:
    """Return the normalized cross-correlation in `region`; 0 if either image is uniform there."""
    mask = region.view(np.uint8)
    first_mean, first_std = cv2.meanStdDev(first, mask=mask)
    second_mean, second_std = cv2.meanStdDev(second, mask=mask)
    product = sum(cv2.mean(cv2.multiply(first, second, dtype=cv2.CV_32F), mask))
    covariance = product - float((first_mean * second_mean).sum())
    return covariance / float(np.linalg.norm(first_std) * np.linalg.norm(second_std) + 10)

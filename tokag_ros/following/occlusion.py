"""Occlusion from depth: a template's surface model, and which measured pixels lie in front of it.

All maps are on a grid with one cell per `_CELL_SIZE_PX` x `_CELL_SIZE_PX` template pixels.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.following.motion import RgbdFrame, get_scale, invert_warp, sample_nearest
from tokag_ros.geometry.masks import (
    close_mask,
    dilate_mask,
    find_nearest_values,
    select_components,
)

_CELL_SIZE_PX = 2
_CELL_TO_TEMPLATE = np.diag([_CELL_SIZE_PX, _CELL_SIZE_PX, 1.0])
_KERNEL = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class OcclusionParameters:
    """Tuned on seeds 0 to 999 of test/occlusion_scenes.py and on the 7-Scenes kitchen."""

    min_margin_m: float = 0.009  # below the thickness of a gripper finger that touches the surface
    noise_multiple: float = 5.0  # margin / median absolute depth residual
    max_margin_per_m2: float = 0.015  # the margin's limit grows with range^2, as stereo noise does
    mismatch_margin_ratio: float = 0.7  # of the margin, where the color also differs
    hysteresis_ratio: float = 0.5  # of the margin, for the cells that continue an occluder
    # The whole surface may move this far along the optical axis, beyond what its scale predicts:
    range_tolerance_m: float = 0.02
    range_tolerance_ratio: float = 0.02  # of the range
    max_tolerance_ratio: float = 0.2  # of the range, reached when the warp has deformed strongly
    deformation_per_px: float = 0.0015  # of translation: a new viewpoint makes scale less exact
    min_crossing_cell_count: int = 6  # outside the region, for an occluder to count as entering it
    crossing_color_tolerance: int = 20  # levels of one channel
    min_inlier_fraction: float = 0.3  # of the color-matched cells with depth
    learning_rate: float = 0.5
    min_cell_count: int = 6
    min_occluder_cell_count: int = 25  # a smaller component is an artifact of a depth edge
    max_sample_count: int = 120
    plane_hypothesis_count: int = 24
    # Chosen by hand:
    point_margin_ratio: float = 1.5  # of the margin, to test a single point
    max_crossing_distance_cells: int = 6
    majority_occlusion: float = 0.5  # of the region; beyond it, the consensus is the occluder
    occluded_sample_weight: float = 0.1  # in the motion fit, if occluded in the previous frame


PARAMETERS = OcclusionParameters()
# Fixed RANSAC samples in [0, 1), so that results are reproducible.
_PLANE_SAMPLES = np.random.default_rng(0).random((PARAMETERS.plane_hypothesis_count, 3))


@dataclass(frozen=True, eq=False)
class DepthMeasurement:
    """One frame's depth, compared with a `DepthModel`."""

    updated_model: DepthModel  # replaces the model if the frame is accepted
    occluded_mask: Mask  # in template pixels
    valid_mask: Mask  # in template pixels
    is_consistent: bool  # the surface was found at a range that its scale allows


@dataclass(frozen=True, eq=False)
class DepthModel:
    """The depth of a template's surface when it was last measured. Immutable."""

    surface_m: FloatArray  # [rows, columns], finite everywhere
    mask: Mask
    warp: FloatArray  # template to image, at that time
    # The last validated pose's range, or the median depth, and its position in template pixels:
    target_range_m: float
    target_xy: FloatArray
    has_validated_target: bool = False
    margin_m: float = PARAMETERS.min_margin_m

    @classmethod
    def from_frame(cls, frame: RgbdFrame, warp: FloatArray, mask: Mask) -> DepthModel | None:
        """Return the model of the template pixels in `mask`, or None if too few have depth."""
        cell_mask = _sample_cells(mask)
        depth_m = frame.sample_depth(warp @ _CELL_TO_TEMPLATE, cell_mask.shape[::-1])
        if depth_m is None:
            return None
        is_known = cell_mask & np.isfinite(depth_m)
        if np.count_nonzero(is_known) < PARAMETERS.min_cell_count:
            return None
        surface_m = cv2.medianBlur(find_nearest_values(depth_m, is_known)[1], 3)
        center_xy = np.argwhere(is_known).mean(axis=0)[::-1] * _CELL_SIZE_PX
        return cls(surface_m, cell_mask, warp, float(np.median(depth_m[is_known])), center_xy)

    @property
    def point_margin_m(self) -> float:
        return PARAMETERS.point_margin_ratio * self.margin_m

    @property
    def hysteresis_margin_m(self) -> float:
        return PARAMETERS.hysteresis_ratio * self.margin_m

    @property
    def _stationary_tolerance_m(self) -> float:
        """How far the surface may move along the optical axis while its warp is unchanged."""
        return PARAMETERS.range_tolerance_m + PARAMETERS.range_tolerance_ratio * self.target_range_m

    def with_region(self, mask: Mask, warp: FloatArray) -> DepthModel:
        """Return the model for a corrected mask of the same, unmoved surface."""
        return dataclasses.replace(self, mask=_sample_cells(mask), warp=warp)

    def with_target(self, range_m: float, target_xy: FloatArray) -> DepthModel:
        return dataclasses.replace(
            self, target_range_m=range_m, target_xy=target_xy, has_validated_target=True
        )

    def predict_range(self, warp: FloatArray) -> float:
        """Return the target's range in meters that the scale of `warp` implies."""
        return self.target_range_m * get_scale(self.warp) / get_scale(warp)

    def is_in_front(self, range_m: float, template_xy: FloatArray, occluded_mask: Mask) -> bool:
        """Whether a point is nearer than both the target and the surface around `template_xy`.

        Next to `occluded_mask` the margin is smaller, as the point may be on the occluder's edge.
        """
        margin_m = self.point_margin_m
        if sample_nearest(dilate_mask(occluded_mask, 2 * _CELL_SIZE_PX), template_xy):
            margin_m = self.hysteresis_margin_m
        local_m = sample_nearest(cv2.erode(self.surface_m, _KERNEL), template_xy / _CELL_SIZE_PX)
        return range_m < min(float(local_m), self.target_range_m) - margin_m

    def find_foreground(self, frame: RgbdFrame, warp: FloatArray, shape: tuple[int, ...]) -> Mask:
        """Return the template pixels, of `shape`, that no motion of the surface could explain.

        This is a coarse test for an approximate `warp`, to keep an occluder out of the warp's fit.
        """
        depth_m = frame.sample_depth(warp @ _CELL_TO_TEMPLATE, self.mask.shape[::-1])
        if depth_m is None:
            return np.zeros(shape, bool)
        limit_m = cv2.erode(self.surface_m, _KERNEL, iterations=2) + self._get_offset_range(warp)[0]
        return _expand_cells((depth_m < limit_m) & dilate_mask(self.mask, 1), shape)

    def is_new_view(self, frame: RgbdFrame, warp: FloatArray, occluded_mask: Mask) -> bool:
        """Whether the depth at `warp` can be another side of the surface, with nothing in front.

        Another side may be locally nearer than the model; those pixels are in `occluded_mask`.
        Unlike a finger, those do not continue beyond the region's contour in depth and color.
        """
        depth_m = frame.sample_depth(warp @ _CELL_TO_TEMPLATE, self.mask.shape[::-1])
        if depth_m is None or not (is_valid := np.isfinite(depth_m) & self.mask).any():
            return False
        range_ratio = float(np.median(depth_m[is_valid])) / self.predict_range(warp)
        if abs(range_ratio - 1) > PARAMETERS.max_tolerance_ratio:
            return False
        is_nearer = _sample_cells(occluded_mask) & is_valid
        if not is_nearer.any():
            return True
        cell_indices = np.arange(depth_m.size).reshape(depth_m.shape)
        distances, nearest_indices = find_nearest_values(cell_indices, is_nearer)
        is_crossing = distances < PARAMETERS.max_crossing_distance_cells
        is_crossing &= ~dilate_mask(self.mask, 2)
        is_crossing &= np.abs(depth_m - depth_m.take(nearest_indices)) < self.margin_m
        colors = frame.sample_image(warp @ _CELL_TO_TEMPLATE, self.mask.shape[::-1])
        differences = cv2.absdiff(colors, colors.reshape(-1, 3).take(nearest_indices, axis=0))
        is_crossing &= differences.max(axis=2) < PARAMETERS.crossing_color_tolerance
        return bool(np.count_nonzero(is_crossing) < PARAMETERS.min_crossing_cell_count)

    def measure_occlusion(
        self, frame: RgbdFrame, warp: FloatArray, color_match: Mask, previous_occluded: Mask
    ) -> DepthMeasurement | None:
        """Compare the frame's depth at `warp` with the model. Return None without enough depth."""
        depth_m = frame.sample_depth(warp @ _CELL_TO_TEMPLATE, self.mask.shape[::-1])
        if depth_m is None:
            return None
        is_valid = np.isfinite(depth_m) & self.mask
        if np.count_nonzero(is_valid) < PARAMETERS.min_cell_count:
            return None
        is_matched = _sample_cells(color_match)
        fit = self._fit_motion(depth_m, warp, is_valid & is_matched, previous_occluded)
        plane, margin_m = fit or (np.array([0, 0, self._predict_offset(warp)]), self.margin_m)
        rows, columns = (np.arange(length, dtype=np.float32) for length in depth_m.shape)
        slope_x, slope_y, offset_m = plane.tolist()
        surface_m = self.surface_m + (slope_x * columns + offset_m) + slope_y * rows[:, None]
        target_m = self.target_range_m + float(plane @ (*(self.target_xy / _CELL_SIZE_PX), 1))

        # A cell with the expected color gets one cell of slack, and must also be in front of the
        # target: thin structures alternate between their own depth and the background's.
        residual_m = depth_m - surface_m
        margin_multiples = np.where(
            is_matched,
            (np.minimum(cv2.erode(surface_m, _KERNEL), target_m) - depth_m) / margin_m,
            -residual_m / (PARAMETERS.mismatch_margin_ratio * margin_m),
        )
        is_nearer, is_slightly_nearer = (
            _fill_dropouts(is_valid & (margin_multiples > threshold), is_valid)
            for threshold in (1, PARAMETERS.hysteresis_ratio)
        )
        # Without hysteresis, the model learns the part of an occluder that is within the margin,
        # and then the rest of it.
        seeds = _open_mask(is_nearer) | _sample_cells(previous_occluded)
        is_nearer |= select_components(_open_mask(is_slightly_nearer), seeds)
        occluded, deformed = _classify_components(is_nearer, residual_m, is_valid, margin_m)

        # Farther readings are often the background, so they move the surface only slowly.
        step_m = PARAMETERS.learning_rate * np.clip(residual_m, -margin_m, margin_m / 2)
        is_learned = is_valid & ~is_nearer & ~dilate_mask(occluded, 1)
        surface_m = np.where(deformed, depth_m, np.where(is_learned, surface_m + step_m, surface_m))
        model = dataclasses.replace(
            self, surface_m=surface_m, warp=warp, target_range_m=target_m, margin_m=margin_m
        )
        return DepthMeasurement(
            model if fit else self,
            _expand_cells(occluded, color_match.shape),
            _expand_cells(is_valid, color_match.shape),
            is_consistent=fit is not None,
        )

    def _predict_offset(self, warp: FloatArray) -> float:
        return self.predict_range(warp) - self.target_range_m

    def _get_offset_range(self, warp: FloatArray) -> tuple[float, float]:
        """Return the minimum and maximum plausible change of range, in meters, at `warp`.

        A smaller image of the surface is either farther or tilted, so zero is always included.
        """
        (a, b, x), (c, d, y) = (invert_warp(self.warp) @ warp)[:2].tolist()
        deformation = abs(math.hypot(a + d, c - b) / 2 - 1) + math.hypot(a - d, b + c) / 2
        offset_xy = np.array([[a - 1, b], [c, d - 1]]) @ self.target_xy + (x, y)
        deformation += PARAMETERS.deformation_per_px * math.hypot(*offset_xy)
        max_ratio = PARAMETERS.max_tolerance_ratio - PARAMETERS.range_tolerance_ratio
        deformation_m = min(deformation / 2, max_ratio) * self.target_range_m
        tolerance_m = self._stationary_tolerance_m + deformation_m
        offset_m = self._predict_offset(warp)
        return min(offset_m, 0) - tolerance_m, max(offset_m, 0) + tolerance_m

    def _fit_motion(
        self, depth_m: FloatArray, warp: FloatArray, is_usable: Mask, previous_occluded: Mask
    ) -> tuple[FloatArray, float] | None:
        """Fit the surface's change of depth as a plane over (column, row, 1), by RANSAC.

        Returns the plane and the margin in meters, or None if no plausible plane has support.
        """
        rows, columns = np.nonzero(is_usable)
        if len(rows) < PARAMETERS.min_cell_count:
            return None
        indices = np.linspace(0, len(rows) - 1, min(len(rows), PARAMETERS.max_sample_count))
        rows, columns = rows[indices.astype(int)], columns[indices.astype(int)]
        changes_m = (depth_m[rows, columns] - self.surface_m[rows, columns]).astype(float)
        center_xy = np.array([columns.mean(), rows.mean()])
        design = np.column_stack([columns - center_xy[0], rows - center_xy[1], np.ones(len(rows))])
        occluded_cells = _sample_cells(previous_occluded)
        was_occluded = occluded_cells[rows, columns]
        weights = np.where(was_occluded, PARAMETERS.occluded_sample_weight, 1.0)

        samples = (_PLANE_SAMPLES * len(rows)).astype(int)
        triples = design[samples] + 1e-3 * np.eye(3) * (1, 1.7, 0)  # never exactly collinear
        is_invertible = np.abs(np.linalg.det(triples)) > 1
        tilted = np.linalg.solve(triples[is_invertible], changes_m[samples[is_invertible], None])[
            ..., 0
        ]
        offsets_m = changes_m[samples[:8, 0]]
        level = np.outer(offsets_m, (0, 0, 1))
        planes = np.vstack([level, tilted])
        predictions_m = planes @ design.T
        residuals = (changes_m - predictions_m) / self.margin_m
        # An occluder explains readings in front of the surface. Nothing explains those behind it.
        scores = np.maximum(1 - residuals**2, 0) @ weights - (residuals > 1).sum(axis=1)
        low_m, high_m = self._get_offset_range(warp)
        deviations_m = np.abs(predictions_m - self._predict_offset(warp)).mean(axis=1)
        scores -= 0.5 * weights.sum() * deviations_m / (high_m - low_m)
        if occluded_cells[self.mask].mean() > PARAMETERS.majority_occlusion:
            # Most readings are the occluder's, so only the warp may bring the surface nearer.
            low_m += max(self._stationary_tolerance_m - self.margin_m, 0)
        # The limit holds for a plane's nearest point, since a tilt can bridge to an occluder.
        scores[(predictions_m.min(axis=1) < low_m) | (planes[:, 2] > high_m)] = -np.inf
        best_index = scores.argmax()
        is_inlier = np.abs(residuals[best_index]) < 1
        min_support = PARAMETERS.min_inlier_fraction * weights.sum()
        if scores[best_index] == -np.inf or weights[is_inlier].sum() < min_support:
            return None

        weighted = design.T * (weights * is_inlier)
        plane = np.linalg.solve(weighted @ design + np.diag([1.0, 1.0, 0]), weighted @ changes_m)
        errors_m = np.sort(np.abs(changes_m - design @ plane)[is_inlier])
        max_margin_m = PARAMETERS.max_margin_per_m2 * self.target_range_m**2
        noise_m = PARAMETERS.noise_multiple * float(errors_m[len(errors_m) // 2])
        margin_m = min(
            max(noise_m, PARAMETERS.min_margin_m), PARAMETERS.min_margin_m + max_margin_m
        )
        plane[2] -= plane[:2] @ center_xy
        return plane, margin_m


def _classify_components(
    is_nearer: Mask, residual_m: FloatArray, is_valid: Mask, margin_m: float
) -> tuple[Mask, Mask]:
    """Split `is_nearer` into occluders and smooth deformations of the surface. Drop speckle.

    The residual of an occluder steps at its boundary. That of a turning surface does not.
    """
    occluded, deformed = _open_mask(is_nearer), np.zeros_like(is_nearer)
    if not occluded.any():
        return occluded, deformed
    count, labels = cv2.connectedComponents(occluded.view(np.uint8))
    is_visible = is_valid & ~dilate_mask(is_nearer, 1)
    is_boundary = dilate_mask(is_visible, 3)
    for label in range(1, count):
        component = labels == label
        if np.count_nonzero(component) < PARAMETERS.min_occluder_cell_count:
            occluded &= ~component
            continue
        inner_m = residual_m[component & is_boundary]
        outer_m = residual_m[dilate_mask(component, 2) & is_visible]
        if len(inner_m) and len(outer_m) and np.median(outer_m) - np.median(inner_m) < margin_m / 2:
            deformed |= component
    return occluded & ~deformed, deformed


def _fill_dropouts(mask: Mask, is_valid: Mask) -> Mask:
    """Return `mask` with the isolated cells in it that have no reading."""
    return mask | (close_mask(mask, 1) & ~is_valid)


def _open_mask(mask: Mask) -> Mask:
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, _KERNEL).view(bool)


def _sample_cells(mask: Mask) -> Mask:
    return np.ascontiguousarray(mask[::_CELL_SIZE_PX, ::_CELL_SIZE_PX])


def _expand_cells(cells: Mask, shape: tuple[int, ...]) -> Mask:
    pixels = cv2.resize(
        cells.view(np.uint8),
        None,
        fx=_CELL_SIZE_PX,
        fy=_CELL_SIZE_PX,
        interpolation=cv2.INTER_NEAREST,
    )
    return np.ascontiguousarray(pixels[: shape[0], : shape[1]]).view(bool)

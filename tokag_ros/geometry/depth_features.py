"""Features that distinguish a part from its background: boundary steps, silhouettes and holes.

An object has a depth step along its boundary, whereas background that shows inside a mask is
continuous across the boundary. A part that the camera cannot measure leaves a hole.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import FloatArray, IndexArray, Mask
from tokag_ros.geometry.depth_patch import (
    EDGE_WIDTH_SAMPLES,
    RAMP_SLOPE,
    DepthPatch,
    get_depth_detail_px,
    get_depth_pixel_size,
    replace_invalid_depth,
    scale_indices,
)
from tokag_ros.geometry.masks import (
    SECTOR_COUNT,
    close_mask,
    compute_distance_transform,
    compute_sectors,
    dilate_mask,
    erode_mask,
    find_nearest_values,
    get_offsets,
    is_in_convex_hull,
    select_components,
)
from tokag_ros.geometry.planes import (
    compute_line_residuals,
    compute_quadratic_residuals,
    compute_quantile,
)

DIRECTION_COUNT = 32
_ANGLES = np.linspace(0, 2 * np.pi, DIRECTION_COUNT, endpoint=False)[:, None]


@dataclass(frozen=True)
class FeatureParameters:
    """Tuned on test/random_scenes.py, UMD and YCB-Video's scenes 48 to 53, unless commented."""

    # Scan steps from the boundary: just inside it, past its blur, and farther out for the slope.
    band_offsets: tuple[tuple[int, ...], ...] = ((-4, -3, -2), (2, 3, 4), (7, 8, 9))
    max_shadow_steps: int = 40
    # Step height per `min_height_m`; extrapolating a slope amplifies its noise.
    min_step_ratio: float = 1.6

    # Distances of the ring outside the mask, in depth pixels.
    ring_radii: tuple[float, float] = (2, 4)
    # A surface reaches the boundary if it is within this many depth pixels.
    max_boundary_offset: float = 4
    # Heights above `Silhouette.support_residual_m`, in units of `DepthPatch.min_height_m`.
    max_flat_height: float = 0.3
    max_cut_height: float = 4
    min_rim_height_m: float = 0.008  # a lower lid is within the position tolerance of the support
    # A wall lies between these fractions of the rim's height.
    wall_height_fractions: tuple[float, float] = (0.15, 0.85)
    min_wall_blur_ratio: float = 1.4  # a measured wall's half-width per `DepthPatch.blur_radius`

    contour_reach: int = 8  # length of a profile on each side of the contour, in depth pixels
    max_contour_sample_count: int = 200
    # RMS residual of a planar profile, in `DepthPatch.min_height_m`.
    max_planar_residual: float = 0.5
    # A profile is measured above the second fraction of valid readings, missing below the first.
    profile_valid_fractions: tuple[float, float] = (0.1, 0.7)

    # Chosen by hand on the tabletop frames, whose active stereo camera blurs a step over about
    # `edge_width` depth pixels, and shifts it outward by up to the second of `edge_offsets`.
    edge_width: int = 10
    edge_offsets: tuple[int, int] = (-2, 6)
    min_edge_height: float = 0.5  # in `DepthPatch.min_height_m`
    min_edge_sigmas: float = 4  # a height is a sum of four noisy readings
    max_blurred_jump_fraction: float = 0.5  # of an edge's depth range, within a sharp step's span

    min_part_length_m: float = 0.012  # a shorter hole is a specular highlight, and hides no part
    max_baseline_m: float = 0.12  # the widest among common depth cameras; it bounds a shadow
    shadow_blur_samples: int = 4
    # Independent dropouts form chains of up to 3 * exp(14 * rate) samples: 12 at a rate of 0.1.
    dropout_chain_samples: float = 3
    dropout_chain_exponent: float = 14


_PARAMETERS = FeatureParameters()
_BAND_OFFSETS = np.array(_PARAMETERS.band_offsets)


@dataclass(frozen=True, eq=False)
class BoundaryProfile:
    """Depth where radial scan lines cross the boundary of a mask. Arrays are [directions]."""

    has_depth_step: Mask  # depth is farther or missing outside the boundary
    is_missing: Mask  # there is no reading outside the boundary
    is_continuous: Mask  # the surface continues across the boundary
    has_outer_step: Mask  # a step or a hole follows a few pixels outside the boundary
    is_in_image: Mask
    has_nearer_surface: Mask  # depth steps toward the camera before the boundary
    length: FloatArray  # distance to the boundary, in steps of about one depth pixel
    # Height of the pixel above the chord between the outer readings, or NaN.
    protrusion_m: FloatArray

    @property
    def has_opposite_steps(self) -> Mask:
        return self.has_depth_step & get_opposite_values(self.has_depth_step)

    @property
    def step_fraction(self) -> float:
        return float(self.has_depth_step.mean())

    @property
    def measured_step_fraction(self) -> float:
        """The fraction of directions that have a step to a farther reading."""
        return float((self.has_depth_step & ~self.is_missing).mean())

    def has_min_step_ratio(self, min_ratio: float) -> bool:
        """Return whether there are `min_ratio` steps or more for each continuous direction."""
        return bool(self.has_depth_step.sum() >= min_ratio * self.is_continuous.sum())


def get_opposite_values(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` [directions] for the opposite of each direction."""
    return np.concatenate([values[DIRECTION_COUNT // 2 :], values[: DIRECTION_COUNT // 2]])


def compute_boundary_profile(
    pixel_xy: tuple[int, int], mask: Mask, depth_m: FloatArray, patch: DepthPatch
) -> BoundaryProfile:
    """Scan outward from `pixel_xy` to the boundary of `mask`. `mask` and `depth_m` are images."""
    focal_px, depth_pixel_size = patch.camera.fx, get_depth_pixel_size(mask, depth_m)
    step_px = get_depth_detail_px(mask, depth_m, patch.camera)
    in_image, in_mask, lines_m = _sample_scan_lines(pixel_xy, step_px, mask, depth_m)
    # A one-pixel hole in the mask is not its boundary.
    length = (in_mask[:, :-4] | in_mask[:, 2:-2] | in_mask[:, 4:]).argmin(axis=1)
    band_steps = np.maximum(length[:, None, None] + _BAND_OFFSETS, 0)  # [directions, bands, 3]
    bands = np.arange(DIRECTION_COUNT)[:, None, None], band_steps
    _, near_is_outside, far_is_outside = (in_image & ~in_mask)[bands].all(axis=2).T
    inner_m, near_m, far_m = _compute_median_of_three(lines_m[bands]).T
    # A boundary that lies in a hole is no evidence, unless the mask is narrow there.
    is_observed = near_is_outside & (np.isfinite(inner_m) | (length < 2 * -_BAND_OFFSETS.min()))
    inner_m = np.where(np.isnan(inner_m), lines_m[:, 0], inner_m)
    far_m = np.where(far_is_outside, far_m, np.nan)

    inner, near, far = band_steps[..., 1].T
    width_m = (near - inner) * near_m * step_px / focal_px
    expected_m = (far_m - near_m) * (near - inner) / (far - near)
    is_smooth = np.abs(expected_m) <= RAMP_SLOPE * width_m
    step_m = near_m - inner_m - np.where(is_smooth, expected_m, 0)
    # Where the outer slope is unknown, the tolerance allows for any.
    slope_tolerance_m = np.where(is_smooth, 0, RAMP_SLOPE * width_m)
    tolerance_m = _PARAMETERS.min_step_ratio * patch.min_height_m + slope_tolerance_m
    has_step = step_m > tolerance_m
    is_level = np.abs(near_m - inner_m) <= width_m
    is_continuous = is_level | (is_smooth & (np.abs(step_m) <= tolerance_m))

    # A hole at the boundary is a shadow only if the next reading is much farther.
    is_outer_reading = np.isfinite(lines_m) & (np.arange(lines_m.shape[1]) > near[:, None])
    next_reading, is_in_hole = is_outer_reading.argmax(axis=1), np.isnan(near_m)
    is_missing = is_in_hole & ~is_outer_reading.any(axis=1)
    shadow_step_m = lines_m[np.arange(DIRECTION_COUNT), next_reading] - inner_m
    max_slant_m = RAMP_SLOPE * (next_reading - inner) * inner_m * step_px / focal_px
    has_step |= is_missing | (is_in_hole & (shadow_step_m > max_slant_m))

    min_jump_m = 2 * patch.step_m * max(step_px, depth_pixel_size) / patch.grid.stride
    has_jump = lines_m[:, :-3] - lines_m[:, 3:] > min_jump_m
    is_interior = np.arange(3, lines_m.shape[1]) < length[:, None] - EDGE_WIDTH_SAMPLES
    outer_m = np.where(np.isnan(far_m), near_m, far_m)
    opposite_m, opposite_far = get_opposite_values(outer_m), get_opposite_values(far)
    chord_m = (far + opposite_far) / (opposite_far / outer_m + far / opposite_m)
    return BoundaryProfile(
        has_depth_step=is_observed & has_step,
        is_missing=is_observed & is_missing,
        is_continuous=near_is_outside & ~has_step & is_continuous,
        has_outer_step=far_is_outside & ~is_smooth & ~(far_m < near_m),
        is_in_image=in_image[bands][:, 1].all(axis=1),
        has_nearer_surface=(has_jump & is_interior).any(axis=1),
        length=length,
        protrusion_m=chord_m - lines_m[:, 0],
    )


@dataclass(frozen=True)
class SilhouetteMatch:
    """How well the surface at the pixel matches the mask. All values are fractions."""

    coverage: float  # the surface's fraction of the mask's area
    background_fraction: float  # the mask's readings that lie behind the surface or on the support
    outside_fraction: float  # the part of a ring around the mask into which the surface continues
    two_sided_fraction: float  # the directions in which it continues on both sides of the mask
    # The part of the ring at which the surface reaches the boundary and ends.
    aligned_fraction: float


@dataclass(frozen=True)
class ContourMatch:
    """Depth profiles along the normals of a mask's contour, as fractions of its length.

    The remainder of the contour has a step, a crease or the edge of a hole. An opaque object leaves
    one of those everywhere, also where it touches its support or is occluded.
    """

    planar_fraction: float  # one plane continues across the contour
    missing_fraction: float  # there is no reading on either side


@dataclass(frozen=True)
class EdgeMatch:
    """The fractions of a mask's contour at which depth has an edge, however blurred it is.

    An edge is a maximum of the outward slope. A plane, a sphere and a crease have none.
    """

    edge_fraction: float
    blurred_fraction: float  # the edge is a ramp instead of a step
    # The same as seen from the pose: each direction counts once, with its nearest contour points.
    local_blurred_fraction: float


@dataclass(frozen=True, eq=False)
class Silhouette:
    """The features of `patch.mask`, an object mask, for the pose at `index`."""

    patch: DepthPatch
    index: tuple[int, int]  # row, column

    @property
    def tolerance_m(self) -> float:
        """The largest height of a reading that belongs to the support."""
        return 2 * self.patch.min_height_m

    @property
    def pose_height_m(self) -> float:
        return float(self.heights_m[self.index])

    @property
    def support_fraction(self) -> float:
        """The fraction of the readings around the mask that lie on the support."""
        return _compute_fraction(self._support_mask, self._outer_mask)

    @property
    def half_width(self) -> float:
        """The mask's inradius, in units of the depth resolution."""
        return float(self.patch.border_distance.max()) / self.patch.resolution

    @property
    def surface_area(self) -> float:
        """The area of the pose's surface inside the mask, in squares of the depth resolution."""
        return np.count_nonzero(self.surface_mask & self.patch.mask) / self.patch.resolution**2

    @property
    def sagitta_m(self) -> float:
        """The median height of the curved support above its plane, under the mask's readings."""
        known_mask = self.patch.mask & np.isfinite(self.heights_m)
        return compute_quantile((self._plane_heights_m - self.heights_m)[known_mask], 0.5)

    @cached_property
    def support_residual_m(self) -> float:
        """The height that a tenth of the support's readings exceed."""
        heights_m = self.heights_m[self._support_mask]
        return max(compute_quantile(heights_m, 0.9), 0) if heights_m.size else 0.0

    @cached_property
    def heights_m(self) -> FloatArray:
        """Smoothed heights above the support around the mask; all NaN if there is none."""
        heights_m = self._plane_heights_m.copy()
        known_mask = np.isfinite(heights_m)
        if not known_mask.any():
            return heights_m
        # The support may be slightly curved, or appear so through the camera's distortion.
        support_mask = self._outer_mask & (np.abs(heights_m) < self.tolerance_m)
        heights_m[known_mask] = compute_quadratic_residuals(
            self.patch.grid.get_pixels(known_mask), heights_m[known_mask], support_mask[known_mask]
        )
        sums_m = cv2.blur(np.where(known_mask, heights_m, 0), (3, 3))
        counts = cv2.blur(known_mask.astype(float), (3, 3))
        return np.where(known_mask, sums_m / np.maximum(counts, 0.1), np.nan)

    @cached_property
    def surface_mask(self) -> Mask:
        """The readings that are continuous with the pose, without the support."""
        patch = self.patch
        reading_mask = patch.non_flying_mask & ~self._low_mask
        reading_mask[self.index] = True
        gap_mask = ~patch.non_flying_mask & close_mask(reading_mask, 2)
        labels = patch.segment_surfaces(reading_mask, gap_mask)
        return labels == labels[self.index]

    @cached_property
    def match(self) -> SilhouetteMatch:
        patch, heights_m, pose_height_m = self.patch, self.heights_m, self.pose_height_m
        depth_m, valid_mask = patch.depth_m, patch.non_flying_mask
        surface_mask, low_mask = self.surface_mask, self._low_mask
        gap, surface_m = find_nearest_values(depth_m, surface_mask & patch.mask)

        inset = min(EDGE_WIDTH_SAMPLES * patch.resolution, patch.border_distance.max() / 2)
        core_mask = valid_mask & (patch.border_distance > inset)
        background_mask = (~low_mask & (depth_m > surface_m)) | (heights_m < -patch.min_height_m)
        if pose_height_m > 0:
            flat_m = self.support_residual_m + _PARAMETERS.max_flat_height * patch.min_height_m
            background_mask |= np.abs(heights_m) < flat_m

        distance = cv2.distanceTransform((~patch.mask).view(np.uint8), cv2.DIST_L2, 3)
        inner_radius, outer_radius = np.multiply(_PARAMETERS.ring_radii, patch.resolution)
        ring = (distance > inner_radius) & (distance <= outer_radius)
        max_offset_m = self.tolerance_m + RAMP_SLOPE * patch.spacing_m * gap[ring]
        is_outside = surface_mask[ring] & (np.abs(depth_m[ring] - surface_m[ring]) <= max_offset_m)
        is_reached = (
            gap[ring] <= distance[ring] + _PARAMETERS.max_boundary_offset * patch.resolution
        )
        sectors = compute_sectors(*get_offsets(self.index, ring))
        sector_fractions = np.bincount(sectors, is_outside, SECTOR_COUNT) / np.maximum(
            np.bincount(sectors, minlength=SECTOR_COUNT), 1
        )
        ring_count = max(len(sectors), 1)
        return SilhouetteMatch(
            coverage=_compute_fraction(surface_mask, patch.mask),
            background_fraction=_compute_fraction(background_mask & ~surface_mask, core_mask),
            outside_fraction=int(is_outside.sum()) / ring_count,
            two_sided_fraction=float(sector_fractions.reshape(2, -1).min(axis=0).mean()),
            aligned_fraction=int((is_reached & ~is_outside).sum()) / ring_count,
        )

    @cached_property
    def contour(self) -> ContourMatch:
        steps = np.arange(-_PARAMETERS.contour_reach, _PARAMETERS.contour_reach + 1)
        profiles_m = self.patch.depth_m[_get_contour_normals(self.patch, steps)]
        if not len(profiles_m):
            return ContourMatch(planar_fraction=0.0, missing_fraction=1.0)
        valid_fractions = np.isfinite(profiles_m).mean(axis=1)
        max_missing, min_measured = _PARAMETERS.profile_valid_fractions
        residuals_m = compute_line_residuals(profiles_m[valid_fractions > min_measured])
        is_planar = residuals_m < _PARAMETERS.max_planar_residual * self.patch.min_height_m
        return ContourMatch(
            planar_fraction=int(is_planar.sum()) / len(profiles_m),
            missing_fraction=float((valid_fractions < max_missing).mean()),
        )

    @cached_property
    def edges(self) -> EdgeMatch:
        patch, width, (low, high) = self.patch, _PARAMETERS.edge_width, _PARAMETERS.edge_offsets
        steps = np.arange(low - 3 * width // 2, high + 3 * width // 2 + 1)
        rows, columns = _get_contour_normals(patch, steps)
        if not len(rows):
            return EdgeMatch(0.0, 0.0, 0.0)
        filled_m = find_nearest_values(patch.depth_m, np.isfinite(patch.depth_m))[1]
        profiles_m = filled_m[rows, columns]
        # The depth range of three adjacent windows, for each offset of the middle one.
        ranges_m = profiles_m[:, width:] - profiles_m[:, :-width]
        inner_m, middle_m, outer_m = (
            ranges_m[:, start : start + high - low + 1] for start in (0, width, 2 * width)
        )
        height_m = (middle_m - np.maximum(inner_m, outer_m)).max(axis=1)
        occluder_height_m = (np.minimum(inner_m, outer_m) - middle_m).max(axis=1)
        min_height_m = _PARAMETERS.min_edge_height * patch.min_height_m
        min_height_m = max(min_height_m, _PARAMETERS.min_edge_sigmas * patch.noise_m)
        is_edge = height_m > np.maximum(occluder_height_m, min_height_m)
        # A sharp step spans two samples, since a flying pixel may lie on it.
        span = max(math.ceil(2 / patch.resolution), 2)
        jump_m = np.abs(profiles_m[:, span:] - profiles_m[:, :-span])[:, width:-width].max(axis=1)
        is_blurred = is_edge & (jump_m < _PARAMETERS.max_blurred_jump_fraction * middle_m.max(1))

        offsets = np.array([rows, columns])[..., -steps[0]] - np.array(self.index)[:, None]
        sectors = compute_sectors(*offsets)
        weights = 1 / np.square(np.square(offsets).sum(axis=0) + 1.0)
        weights /= np.bincount(sectors, weights)[sectors] * SECTOR_COUNT
        return EdgeMatch(
            float(is_edge.mean()), float(is_blurred.mean()), float(weights @ is_blurred)
        )

    def count_raised_samples(self, min_height_m: float) -> tuple[int, int]:
        """Return the area above `min_height_m` that touches the mask: inside it, and outside it."""
        patch = self.patch
        # A step separates the raised area from a neighbour's.
        step_mask = np.fmin.reduce(patch.differences_m) < -2 * patch.step_m
        raised_mask = (self.heights_m > min_height_m) & ~step_mask
        raised_mask = select_components(raised_mask, erode_mask(patch.mask, 1))
        inside_count = np.count_nonzero(raised_mask & patch.mask)
        return int(inside_count), int(np.count_nonzero(raised_mask & self._outer_mask))

    @cached_property
    def rim_mask(self) -> Mask | None:
        """The top of a rim that may carry a transparent lid above the pose, if there is one.

        That is the case if the pose is level with the support and within the rim's convex hull,
        and no wall is measured between the two.
        """
        patch, heights_m = self.patch, self.heights_m
        if not abs(self.pose_height_m) < self.support_residual_m + self.tolerance_m:
            return None
        min_height_m = self.pose_height_m + max(_PARAMETERS.min_rim_height_m, self.tolerance_m)
        raised_mask = patch.mask & (heights_m > min_height_m)
        if not is_in_convex_hull(self.index, raised_mask):
            return None
        top_m = compute_quantile(heights_m[raised_mask], 0.9)
        low_m, high_m = np.multiply(_PARAMETERS.wall_height_fractions, top_m)
        wall_mask = patch.mask & (heights_m > low_m) & (heights_m < high_m)
        wall_mask |= np.isnan(heights_m) & close_mask(wall_mask, 1)  # dropouts
        if (
            compute_distance_transform(wall_mask, kernel_size=3).max()
            > _PARAMETERS.min_wall_blur_ratio * patch.blur_radius
        ):
            return None
        return raised_mask & (heights_m >= high_m)

    @cached_property
    def _plane_heights_m(self) -> FloatArray:
        return self.patch.compute_heights_m(self.patch.non_flying_mask, self._outer_mask)

    @cached_property
    def _low_mask(self) -> Mask:
        """The readings that are cut from a raised surface, to separate it from its support."""
        min_height_m, pose_height_m = self.patch.min_height_m, self.pose_height_m
        if not pose_height_m > self.support_residual_m + min_height_m:
            return np.zeros_like(self.patch.mask)
        cut_m = min(
            (pose_height_m + self.support_residual_m) / 2, _PARAMETERS.max_cut_height * min_height_m
        )
        return self.heights_m < cut_m

    @cached_property
    def _outer_mask(self) -> Mask:
        return self.patch.non_flying_mask & ~dilate_mask(self.patch.mask, self.patch.blur_radius)

    @cached_property
    def _support_mask(self) -> Mask:
        return self._outer_mask & (np.abs(self.heights_m) < self.tolerance_m)


def select_large_holes(patch: DepthPatch, missing_mask: Mask) -> Mask:
    """Return the components of `missing_mask` that are too large for dropouts or highlights."""
    if not missing_mask.any():
        return missing_mask
    _, labels, stats, _ = cv2.connectedComponentsWithStats(missing_mask.view(np.uint8))
    labels = labels.astype(np.intp)
    lengths = np.hypot(stats[:, cv2.CC_STAT_WIDTH], stats[:, cv2.CC_STAT_HEIGHT])
    dropout_rate = _estimate_dropout_rate(np.isnan(patch.depth_m))
    is_large = lengths > _PARAMETERS.dropout_chain_samples * math.exp(
        _PARAMETERS.dropout_chain_exponent * dropout_rate
    )
    is_large[labels[_find_full_squares(missing_mask, 3)]] = True
    is_large &= lengths * patch.spacing_m > _PARAMETERS.min_part_length_m
    is_large[0] = False
    return is_large.take(labels)


def classify_holes(patch: DepthPatch, hole_mask: Mask, surface_mask: Mask) -> tuple[Mask, Mask]:
    """Return the samples of `hole_mask` in the surface's shadow, and those in its interior."""
    arrays = patch.non_flying_mask, patch.depth_m, surface_mask
    row_gap, row_shadow, row_interior = _classify_row_gaps(patch, *arrays)
    by_column = _classify_row_gaps(patch, *(array.T for array in arrays))
    column_gap, column_shadow, column_interior = (array.T for array in by_column)
    interior_mask = np.where(row_gap <= column_gap, row_interior, column_interior)
    shadow_mask = np.logical_or(row_shadow, column_shadow) & ~interior_mask
    return hole_mask & shadow_mask, hole_mask & interior_mask


def _sample_scan_lines(
    pixel_xy: tuple[int, int], step_px: float, mask: Mask, depth_m: FloatArray
) -> tuple[Mask, Mask, FloatArray]:
    """Return [directions, steps]: whether a step is in the image, is in `mask`, and its depth."""
    diagonal_px = math.hypot(*cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))[2:])
    radii_px = step_px * np.arange(diagonal_px / step_px + _PARAMETERS.max_shadow_steps)
    xs = np.rint(pixel_xy[0] + np.cos(_ANGLES) * radii_px).astype(np.intp)
    ys = np.rint(pixel_xy[1] + np.sin(_ANGLES) * radii_px).astype(np.intp)
    height, width = mask.shape
    in_image = (xs >= 0) & (xs < width) & (ys >= 0) & (ys < height)
    xs, ys = xs.clip(0, width - 1), ys.clip(0, height - 1)
    rows = scale_indices(ys, height, depth_m.shape[0])
    columns = scale_indices(xs, width, depth_m.shape[1])
    return in_image, in_image & mask[ys, xs], replace_invalid_depth(depth_m[rows, columns])


def _get_contour_normals(patch: DepthPatch, steps: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return rows and columns [points, steps], at `steps` depth pixels outside the mask's contour.

    The image's border is not a contour.
    """
    contours = cv2.findContours(patch.mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
    points_xy, max_xy = np.vstack(contours)[:, 0], np.subtract(patch.mask.shape[::-1], 1)
    points_xy = points_xy[((points_xy > 0) & (points_xy < max_xy)).all(axis=1)]
    points_xy = points_xy[:: len(points_xy) // _PARAMETERS.max_contour_sample_count + 1]
    xs, ys = points_xy.T
    blurred = cv2.GaussianBlur(patch.mask.astype(np.float32), (0, 0), 2)
    angles = np.arctan2(
        blurred[ys - 1, xs] - blurred[ys + 1, xs], blurred[ys, xs - 1] - blurred[ys, xs + 1]
    )[:, None]
    # The boundary is half a sample outside the contour's samples.
    offsets = steps * patch.resolution + 0.5
    columns = np.rint(xs[:, None] + np.cos(angles) * offsets).clip(0, max_xy[0])
    rows = np.rint(ys[:, None] + np.sin(angles) * offsets).clip(0, max_xy[1])
    return rows.astype(np.intp), columns.astype(np.intp)


def _compute_median_of_three(values: FloatArray) -> FloatArray:
    """Return the median along the last axis, ignoring NaN. It is much faster than np.nanmedian."""
    low, middle, high = np.sort(values).transpose(2, 0, 1)
    return np.where(np.isnan(high), np.where(np.isnan(middle), low, (low + middle) / 2), middle)


def _classify_row_gaps(
    patch: DepthPatch, known_mask: Mask, depth_m: FloatArray, surface_mask: Mask
) -> tuple[FloatArray, Mask, Mask]:
    """Return the width of each sample's gap along its row, and if that is a shadow or interior."""
    columns = np.arange(1, known_mask.shape[1] + 1)
    left = np.maximum.accumulate(np.where(known_mask, columns, 0), axis=1)
    reversed_columns = np.where(known_mask, columns, columns[-1] + 1)[:, ::-1]
    right = np.minimum.accumulate(reversed_columns, axis=1)[:, ::-1]
    padded_m = np.full((len(known_mask), len(columns) + 2), np.nan, depth_m.dtype)
    padded_mask = np.zeros(padded_m.shape, bool)
    padded_m[:, 1:-1], padded_mask[:, 1:-1] = depth_m, surface_mask
    ends = np.array([left, right]) + padded_m.shape[1] * np.arange(len(known_mask))[:, None]
    ends_m, is_on_surface = padded_m.take(ends), padded_mask.take(ends)

    near_m, far_m = np.fmin(*ends_m), np.maximum(*ends_m)
    is_unbounded = np.isnan(far_m)
    gap = np.where(is_unbounded, np.inf, right - left)
    max_gap = (
        _PARAMETERS.max_baseline_m * (1 - near_m / far_m) / patch.spacing_m
        + _PARAMETERS.shadow_blur_samples
    )
    is_interior = is_on_surface.all(axis=0)
    is_step = (far_m - near_m > patch.step_m) & (gap <= max_gap) & ~is_interior
    is_shadow = (is_on_surface & (ends_m == near_m)).any(axis=0) & (is_step | is_unbounded)
    return gap, is_shadow, is_interior


def _estimate_dropout_rate(missing_mask: Mask) -> float:
    """Return the fraction of missing readings, measured away from contiguous holes."""
    scattered = missing_mask[~dilate_mask(_find_full_squares(missing_mask, 2), 2)]
    return np.count_nonzero(scattered) / max(scattered.size, 1)


def _find_full_squares(mask: Mask, side: int) -> Mask:
    """Return one sample of each square of `side` samples that lies entirely in `mask`."""
    return cv2.erode(mask.view(np.uint8), np.ones((side, side), np.uint8), borderValue=0).view(bool)


def _compute_fraction(mask: Mask, total_mask: Mask) -> float:
    """Return the fraction of `total_mask` that lies in `mask`; 0 if `total_mask` is empty."""
    return int(np.count_nonzero(mask & total_mask)) / max(int(np.count_nonzero(total_mask)), 1)

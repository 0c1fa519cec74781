"""The names and failure reports of all depth checks, and the checks that need no surface."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.geometry.depth_patch import scale_indices

_FLOAT32_STEP = 2**-24  # just below 1; it is also the step of a 24-bit z-buffer


@dataclass(frozen=True)
class ZBufferParameters:
    """Chosen by hand. Triples of collinear samples vote for a z-buffer or for metres."""

    grid_size: int = 48  # samples along the image's shorter side, at least
    # Distances from a triple's middle to its ends, in samples. Each pair is coprime and unequal,
    # so that quantized depth is seldom linear by chance.
    triple_offsets: tuple[tuple[int, int], ...] = ((6, 7), (11, 12), (19, 22))
    # A triple votes if its residual is below this fraction of the two models' difference.
    max_residual_fraction: float = 0.2
    min_vote_count: int = 30
    # A triple is on one surface if its error is below this fraction of its ends' difference.
    max_surface_error_fraction: float = 0.2
    # Fraction of the triples on one surface that must vote for a z-buffer.
    min_vote_fraction: float = 0.6
    min_vote_ratio: float = 4  # votes for a z-buffer per vote for metres
    metric_units_per_meter: int = 20_000  # a multiple of the units of common depth cameras


_PARAMETERS = ZBufferParameters()


class DepthCheck(enum.Enum):
    """Each value is a template for the reason and the remedy, filled by `DepthFailure.values`."""

    VALID_READINGS = (
        "missing depth, {valid_count} of {mask_count} mask pixels valid. The part may be too near, "
        "dark, specular or transparent; move the camera."
    )
    NEGATIVE_DEPTH = (
        "{fraction:.0%} of the depth values are negative, with a median of {median:.4g}. This is "
        "the convention of OpenGL and Isaac Gym, whose camera looks along -Z; negate the depth."
    )
    Z_BUFFER = (
        "the depth values, {min:.4f} to {max:.4f}, are linear across planes, as in a normalized "
        "z-buffer of OpenGL or MuJoCo. Convert each value d to metres with "
        "near / (1 - d * (1 - near / far))."
    )
    MAX_DEPTH = (
        "the median depth of {median_m:.4g} m exceeds max_depth={max_depth_m:g}. If the part is "
        "nearer, depth is saturated or its unit is smaller than depth_scale specifies."
    )
    DEPTH_UNIT = (
        "the median depth of {median_m:.4g} m exceeds max_depth={max_depth_m:g}. The values are "
        "probably millimetres, but float depth must be in metres."
    )
    PLANE_INTERSECTION = (
        "its ray does not intersect plane=[{a:g}, {b:g}, {c:g}, {d:g}]. Check the setting plane."
    )
    TARGET_SPACE = (
        "its position ({x:.3f}, {y:.3f}, {z:.3f}) m in the optical frame is outside workspace, or "
        "inside a capsule of robot_links."
    )
    RELIABLE_READINGS = (
        "no reading agrees with its neighbours, {valid_count} of {mask_count} mask pixels valid. "
        "A part must be 3 depth pixels wide; move the camera closer."
    )
    PEAK_DISTANCE = (
        "the nearest reliable reading is {distance_mm:.0f} mm from the peak, and may be on a "
        "neighbouring surface. Check depth alignment or move the camera."
    )
    NEARER_READINGS = (
        "{sample_count} readings near the peak stand out like a thin part, beside or up to "
        "{offset_mm:.0f} mm in front of the surface at z={z_m:.3f} m. Move the camera closer."
    )
    HOLE_AT_PEAK = (
        "missing depth at or around the peak, {valid_count} of {mask_count} mask pixels valid. The "
        "part may be dark, specular or transparent; check depth alignment or move the camera."
    )
    THIN_MASK = (
        "the mask is about {width_px} pixels wide and has no depth step on both sides, so "
        "z={z_m:.3f} m may be the background's. Move the camera closer."
    )
    OBJECT_BOUNDARY = (
        "the surface at z={z_m:.3f} m continues across the object mask's boundary in "
        "{continuous_count} of {direction_count} directions and has a depth step in {step_count}, "
        "so it may be the background. The object may be transparent; check depth alignment."
    )
    TRANSPARENT_LID = (
        "the surface at z={z_m:.3f} m is level with the support, inside a rim that is "
        "{rim_height_mm:.0f} mm high, so it may be the support seen through a transparent lid. Ask "
        "for the rim, or move the camera so that it measures an inner wall."
    )


@dataclass(frozen=True)
class DepthFailure:
    """The check that rejected a part's depth, with the measured values."""

    check: DepthCheck
    values: Mapping[str, float]

    def format_message(self, subject: str, pixel_xy: tuple[int, int]) -> str:
        """Return the `NO_DEPTH` message for `subject`, such as "part 'handle' of 'cup'"."""
        x, y = pixel_xy
        reason = self.check.value.format_map(self.values)
        return f"Depth validation failed for {subject} at pixel ({x}, {y}): {reason}"


def count_valid_pixels(mask: Mask, depth_m: FloatArray) -> dict[str, float]:
    """Return a failure's `valid_count` and `mask_count`. `depth_m` may have another resolution."""
    values_m = sample_masked_depth(mask, depth_m)
    valid_count = int(np.count_nonzero(np.isfinite(values_m) & (values_m > 0)))
    return {"valid_count": valid_count, "mask_count": values_m.size}


def sample_masked_depth(mask: Mask, depth_m: FloatArray) -> FloatArray:
    """Return the value of `depth_m`, which may have another resolution, at each pixel of `mask`."""
    rows, columns = np.nonzero(mask)
    return depth_m[
        scale_indices(rows, mask.shape[0], depth_m.shape[0]),
        scale_indices(columns, mask.shape[1], depth_m.shape[1]),
    ]


def check_depth_convention(depth_m: FloatArray) -> DepthFailure | None:
    """Return a failure if `depth_m` [h, w] is negated, or is a normalized z-buffer."""
    stride = max(min(depth_m.shape) // _PARAMETERS.grid_size, 1)
    grid = depth_m[::stride, ::stride].astype(np.float64)
    values = grid[np.isfinite(grid) & (grid != 0)]
    if not values.size:
        return None
    positive, negative = values[values > 0], values[values < 0]
    # A single negative value among readings marks the invalid pixels.
    if negative.size > positive.size and (not positive.size or negative.min() < negative.max()):
        measured = {"fraction": negative.size / values.size, "median": float(np.median(negative))}
        return DepthFailure(DepthCheck.NEGATIVE_DEPTH, measured)
    if positive.max() <= 1 and not _is_quantized(positive) and _has_linear_planes(grid):
        return DepthFailure(DepthCheck.Z_BUFFER, {"min": positive.min(), "max": positive.max()})
    return None


def _is_quantized(values_m: FloatArray) -> bool:
    units = values_m * _PARAMETERS.metric_units_per_meter
    return bool(np.abs(units - np.rint(units)).max() < 0.01)


def _has_linear_planes(grid: FloatArray) -> bool:
    """Return whether `grid` is linear in the pixel coordinates more often than its inverse is.

    On a plane, 1/z is linear in the pixel coordinates. A z-buffer is affine in 1/z, so it is
    linear itself, which depth in metres is only on a plane that faces the camera.
    """
    grid = np.where((grid > 0) & (grid < 1), grid, np.nan)
    for before, after in _PARAMETERS.triple_offsets:
        span = before + after
        first, middle, last = (
            np.concatenate([grid[rows].ravel(), grid[:, rows].ravel()])
            for rows in (slice(-span), slice(before, -after), slice(span, None))
        )
        linear = (after * first + before * last) / span
        harmonic = span / (after / first + before / last)
        gap = linear - harmonic
        is_decisive = gap > _FLOAT32_STEP
        linear_error, metric_error = np.abs(middle - linear), np.abs(middle - harmonic)
        tolerance = _PARAMETERS.max_residual_fraction * gap + _FLOAT32_STEP
        is_planar = is_decisive & (np.minimum(linear_error, metric_error) < tolerance)
        linear_count = np.count_nonzero(is_planar & (linear_error < metric_error))
        metric_count = np.count_nonzero(is_planar) - linear_count
        max_surface_error = _PARAMETERS.max_surface_error_fraction * np.abs(last - first)
        surface_count = np.count_nonzero(is_decisive & (linear_error < max_surface_error))
        min_count = max(_PARAMETERS.min_vote_count, _PARAMETERS.min_vote_fraction * surface_count)
        if linear_count >= max(min_count, _PARAMETERS.min_vote_ratio * metric_count):
            return True
    return False

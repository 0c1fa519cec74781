"""Robust fits of planes and polynomial patches to noisy depth readings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask


@dataclass(frozen=True)
class FitParameters:
    """Tuned on test/random_scenes.py and the UMD set, unless a comment gives another origin."""

    ransac_trial_count: int = 128  # finds a plane with `min_inlier_fraction` in 97% of calls
    min_inlier_fraction: float = 0.3
    min_point_count: int = 20
    max_point_count: int = 1000
    # Fraction of a smooth surface's readings that may be outliers.
    max_outlier_fraction: float = 0.02
    # Radii at a range of up to 1 m; noisy depth needs the larger ones.
    patch_radii_m: tuple[float, ...] = (0.012, 0.02, 0.035, 0.06)
    # A quadratic is 5 degrees off on a bent handle, but needs fewer points.
    patch_degrees: tuple[int, ...] = (4, 2)
    min_points_per_coefficient: int = 3
    # Residual per range that is always accepted, since small patches overfit noise.
    min_residual_fraction: float = 0.001
    max_slope_error: float = math.tan(math.radians(10))
    # A larger patch's residual per a smaller one's, before the sampling error.
    max_residual_ratio: float = 1.1
    max_slope_error_ratio: float = 0.7  # a larger patch's slope error per a smaller one's


_PARAMETERS = FitParameters()
# Seeded, so that the same frame always gives the same pose.
_RANSAC_FRACTIONS = (
    np.random.default_rng(0).integers(2**32, size=(3, _PARAMETERS.ransac_trial_count)) / 2**32
)


def fit_support_plane(points_m: FloatArray, tolerance_m: float) -> FloatArray | None:
    """Fit the plane that many of `points_m` [N, 3] lie on and few lie behind, by RANSAC.

    Returns a, b, c, d of ax + by + cz + d = 0 with the unit normal toward the camera, or None if
    no plane has enough inliers within `tolerance_m`.
    """
    if len(points_m) < _PARAMETERS.min_point_count:
        return None
    first, second, third = points_m[(_RANSAC_FRACTIONS * len(points_m)).astype(np.intp)]
    normals = compute_cross_products(second - first, third - first)
    lengths = np.linalg.norm(normals, axis=1)
    is_valid = lengths > 1e-12
    if not is_valid.any():
        return None
    planes = _build_planes(normals[is_valid] / lengths[is_valid, None], first[is_valid])
    homogeneous_m = np.ones((4, len(points_m)), np.float32)
    homogeneous_m[:3] = points_m.T
    heights_m = planes.astype(np.float32) @ homogeneous_m
    is_behind = heights_m < -tolerance_m
    is_inlier = (heights_m <= tolerance_m) & ~is_behind
    votes = 2 * is_inlier.view(np.uint8) + ~is_behind
    inliers_m = points_m[is_inlier[cv2.reduce(votes, 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).argmax()]]
    if len(inliers_m) < _PARAMETERS.min_inlier_fraction * len(points_m):
        return None
    center_m = inliers_m.mean(axis=0)
    offsets_m = inliers_m - center_m
    normal = np.linalg.eigh(offsets_m.T @ offsets_m)[1][:, 0]
    return _build_planes(normal[None], center_m[None])[0]


def is_smooth_surface(pixels_xy: FloatArray, depth_m: FloatArray, tolerance_m: float) -> bool:
    """Return whether one quadratic fits `depth_m` [N], as on a bowl's inside or a can's side."""
    if len(depth_m) < _PARAMETERS.min_point_count:
        return False
    subset = slice(None, None, len(depth_m) // _PARAMETERS.max_point_count + 1)
    pixels_xy, depth_m = pixels_xy[subset], depth_m[subset]
    residuals_m = compute_quadratic_residuals(pixels_xy, depth_m, np.ones(len(depth_m), bool))
    return bool((np.abs(residuals_m) > tolerance_m).mean() < _PARAMETERS.max_outlier_fraction)


def compute_quadratic_residuals(
    pixels_xy: FloatArray, values: FloatArray, is_fitted: Mask
) -> FloatArray:
    """Return `values` [N] minus the quadratic in `pixels_xy` that fits those with `is_fitted`."""
    xy = np.ascontiguousarray(pixels_xy.T, float)
    xy -= xy.mean(axis=1, keepdims=True)
    terms = _compute_monomials(xy / (np.abs(xy).max(axis=1, keepdims=True) + 1), 2)
    fitted = terms * is_fitted
    coefficients = np.linalg.lstsq(fitted @ terms.T, fitted @ values, rcond=None)[0]
    return values - coefficients @ terms


def compute_line_residuals(values: FloatArray) -> FloatArray:
    """Return the RMS residual [N] of a line fitted to each row of `values` [N, M], ignoring NaN."""
    centered = np.array([values, np.where(np.isnan(values), np.nan, np.arange(values.shape[1]))])
    counts = np.isfinite(values).sum(axis=1)
    y, x = np.nan_to_num(centered - np.nansum(centered, axis=2, keepdims=True) / counts[:, None])
    slopes = (x * y).sum(axis=1) / (x * x).sum(axis=1)
    return np.sqrt(np.square(y - slopes[:, None] * x).sum(axis=1) / counts)


def compute_quantiles(values: FloatArray, fractions: Sequence[float]) -> list[float]:
    """Return `np.quantile(values, fractions)` for finite `values` [N], without its overhead."""
    ordered, quantiles = np.sort(values), []
    for fraction in fractions:
        position = fraction * (len(ordered) - 1)
        low, high = float(ordered[math.floor(position)]), float(ordered[math.ceil(position)])
        quantiles.append(low + (high - low) * (position % 1))
    return quantiles


def compute_quantile(values: FloatArray, fraction: float) -> float:
    return compute_quantiles(values, [fraction])[0]


def fit_tangent_plane(
    points_m: FloatArray, anchor_index: int
) -> tuple[FloatArray, FloatArray] | None:
    """Return the denoised point and the inward normal at `points_m[anchor_index]`.

    The fitted patch is curved, so that the normal is unbiased off the middle of a handle or a can.
    Returns None if no patch determines the normal to within 10 degrees.
    """
    range_m = points_m[anchor_index, 2]
    ray = points_m[anchor_index] / range_m
    # Noise lies along the rays, so the fit is over the image plane, where coordinates are exact.
    # A plane is linear there in inverse depth.
    x_m, y_m, z_m = points_m.T
    offsets_m = np.array([x_m / z_m - ray[0], y_m / z_m - ray[1]]) * range_m
    scaled_disparity_m = range_m**2 / z_m - range_m
    squared_distance_m2 = np.square(offsets_m[0]) + np.square(offsets_m[1])
    min_residual_m = _PARAMETERS.min_residual_fraction * range_m

    for degree in _PARAMETERS.patch_degrees:
        best = None
        for radius_m in np.multiply(_PARAMETERS.patch_radii_m, max(range_m, 1.0)):
            indices = np.flatnonzero(squared_distance_m2 <= radius_m**2)
            indices = indices[:: len(indices) // _PARAMETERS.max_point_count + 1]
            fit = _fit_polynomial(
                offsets_m.take(indices, 1), scaled_disparity_m[indices], radius_m, degree
            )
            if fit is None or fit.slope_error > _PARAMETERS.max_slope_error:
                continue
            if best is not None and not fit.is_better_than(best, min_residual_m):
                break
            best = fit
        if best is not None:
            break
    else:
        return None
    inverse_depth = 1 + best.value_m / range_m
    normal = np.array([*best.slopes, inverse_depth - best.slopes @ ray[:2]])
    return ray * range_m / inverse_depth, normal / np.linalg.norm(normal)


@dataclass(frozen=True)
class _PolynomialFit:
    """A fitted polynomial, evaluated at the origin."""

    value_m: float
    slopes: FloatArray  # [2]
    slope_error: float  # the standard error of `slopes`
    rms_residual_m: float
    point_count: int

    def is_better_than(self, smaller: _PolynomialFit, min_residual_m: float) -> bool:
        """Return whether this fit has a lower slope error than `smaller` without underfitting."""
        ratio = _PARAMETERS.max_residual_ratio + 4 / math.sqrt(smaller.point_count)
        return self.rms_residual_m <= min_residual_m or (
            self.rms_residual_m <= ratio * smaller.rms_residual_m
            and self.slope_error <= _PARAMETERS.max_slope_error_ratio * smaller.slope_error
        )


def _fit_polynomial(
    xy_m: FloatArray, values_m: FloatArray, radius_m: float, degree: int
) -> _PolynomialFit | None:
    terms = _compute_monomials(xy_m / radius_m, degree)
    term_count, point_count = terms.shape
    if point_count < _PARAMETERS.min_points_per_coefficient * term_count:
        return None
    eigenvalues, eigenvectors = np.linalg.eigh(terms @ terms.T)
    if eigenvalues[0] < 1e-12 * eigenvalues[-1]:  # the points lie on too few lines
        return None
    covariance = eigenvectors / eigenvalues @ eigenvectors.T
    coefficients = covariance @ (terms @ values_m)
    residuals_m = coefficients @ terms - values_m
    rms_m = math.sqrt(residuals_m @ residuals_m / (point_count - term_count))
    slope_error = rms_m * math.sqrt(covariance[1, 1] + covariance[2, 2]) / radius_m
    slopes = coefficients[1:3] / radius_m
    return _PolynomialFit(coefficients[0], slopes, slope_error, rms_m, point_count)


def _compute_monomials(xy: FloatArray, degree: int) -> FloatArray:
    """Return [terms, N] for `xy` [2, N]: 1, x, y, xx, xy, yy, and so on up to `degree`."""
    x, y = xy
    terms = np.empty(((degree + 1) * (degree + 2) // 2, len(x)))
    terms[0], end = 1, 1
    for total in range(1, degree + 1):
        np.multiply(terms[end - total : end], x, out=terms[end : end + total])
        np.multiply(terms[end - 1], y, out=terms[end + total])
        end += total + 1
    return terms


def compute_cross_products(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return `np.cross` of two arrays [N, 3], without its overhead."""
    (a, b, c), (d, e, f) = left.T, right.T
    return np.array([b * f - c * e, c * d - a * f, a * e - b * d]).T


def _build_planes(normals: FloatArray, points_m: FloatArray) -> FloatArray:
    """Return the planes [N, 4] through `points_m`, with `normals` flipped to face the origin."""
    offsets_m = -(normals * points_m).sum(axis=1, keepdims=True)
    return np.hstack([normals, offsets_m]) * np.where(offsets_m < 0, -1, 1)

"""Rigid registration of an RGB-D keyframe to a frame, by gray levels and point-to-plane distance.

Positions are in the camera's optical frame. Lengths in pixels are in the keyframe's crop.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.following.motion import (
    RgbdFrame,
    compute_robust_weights,
    convert_to_gray,
    invert_warp,
    make_translation,
    sample_nearest,
    transform_points,
)
from tokag_ros.geometry import Camera
from tokag_ros.geometry.masks import erode_mask, find_nearest_values
from tokag_ros.geometry.planes import compute_cross_products


@dataclass(frozen=True)
class RegistrationParameters:
    """Tuned on seeds 0 to 59 of test/viewpoint_scenes.py, the kitchen and AnyGrasp's ball."""

    crop_size_px: int = 96
    max_point_count: int = 200
    min_point_count: int = 12
    min_depth_fraction: float = 0.3  # of the points, to have a reading in the frame
    max_depth_step_px: float = 8.0  # within 3 x 3 pixels; a larger one is a depth discontinuity
    silhouette_margin_px: int = 3  # from the silhouette, which does not move with the surface
    max_iteration_count: int = 6
    outlier_scale_ratio: float = 4.0  # of the median error
    outlier_scale_range_px: tuple[float, float] = 2.0, 8.0
    lever_px: float = 25.0  # converts a rotation in radians to pixels
    max_growth_px: float = 10.0  # from the previous keyframe's points, in 3D
    min_step_px: float = 0.3  # a smaller one ends the iterations
    max_inlier_error_px: float = 4.0
    blur_sigma_px: float = 1.5
    half_weight_gradient: float = 4.0  # gray levels per pixel; above a curved surface's shading
    min_noise_px: float = 0.3
    noise_weight_ratio: float = 0.005  # of the points' total; what noise alone gives a direction
    # Weights, where one point's constraint has 1:
    rotation_prior_weights: tuple[float, float] = 100.0, 0.1  # if it holds; if it does not
    position_prior_weight: float = 0.05
    min_cost_reduction: float = 0.1  # for a rotation other than the prior's
    min_texture_std: float = 4.0  # gray levels
    min_facing_cosine: float = 0.4  # between a normal and the viewing ray
    # From a simulated banana under an arm's shadow:
    max_excess_free_space_fraction: float = 0.03  # of a fit with gray levels, over one without


PARAMETERS = RegistrationParameters()
_CROP_SIZE = (PARAMETERS.crop_size_px,) * 2
_KERNEL = np.ones((3, 3), np.uint8)

MaskSampler = Callable[[FloatArray, tuple[int, int]], Mask]  # of a crop's warp and size


class RigidMotion(NamedTuple):
    rotation: FloatArray  # [3, 3]
    position_m: FloatArray  # [3], of the point that the rotation is about


class Registration(NamedTuple):
    motion: RigidMotion
    inlier_fraction: float  # of the points that have depth in the frame
    free_space_fraction: float  # of those points, with a reading behind them
    inliers_m: FloatArray  # [N, 3], the keyframe's points that match the frame
    correlation: float | None  # of the inliers' gray levels; None if they have no texture


@dataclass(frozen=True, eq=False)
class SurfaceKeyframe:
    """Points [N, 3] with normals and gray levels, relative to a center."""

    offsets_m: FloatArray
    normals: FloatArray
    gray_levels: FloatArray
    gray_gradients: FloatArray  # [N, 2], per pixel
    is_interior: Mask  # [N], away from the silhouette
    pixel_size_m: float

    @classmethod
    def from_frame(
        cls,
        frame: RgbdFrame,
        camera: Camera,
        center_m: FloatArray,
        width_m: float,
        sample_mask: MaskSampler,
        known_points_m: FloatArray | None = None,
    ) -> SurfaceKeyframe | None:
        """Sample the surface within `width_m` around `center_m`. None if it has too few points."""
        pixel_size_m = max(width_m / PARAMETERS.crop_size_px, center_m[2] / camera.fx / 2)
        warp = _make_crop_warp(camera, RigidMotion(np.eye(3), center_m), pixel_size_m)
        if warp is None or (depth_m := frame.sample_depth(warp, _CROP_SIZE)) is None:
            return None
        mask = sample_mask(warp, _CROP_SIZE) & frame.compute_coverage(warp, _CROP_SIZE)
        depth_m = cv2.medianBlur(np.nan_to_num(depth_m), 3)
        if known_points_m is not None:
            mask &= _find_adjacent_pixels(known_points_m, depth_m, camera, warp, pixel_size_m)
        steps_m = cv2.morphologyEx(depth_m, cv2.MORPH_GRADIENT, _KERNEL)
        is_smooth = (steps_m < PARAMETERS.max_depth_step_px * pixel_size_m) & (
            np.abs(depth_m - center_m[2]) < pixel_size_m * PARAMETERS.crop_size_px * 0.75
        )
        is_smooth &= depth_m > 0
        points_xy = np.argwhere(erode_mask(is_smooth & mask, 1)[2:-2, 2:-2])[:, ::-1] + 2
        if len(points_xy) < 4 * PARAMETERS.min_point_count:
            return None
        count = min(len(points_xy) // 4, PARAMETERS.max_point_count)
        points_xy = points_xy[np.random.default_rng(0).choice(len(points_xy), count, replace=False)]

        # [5, N, 2]: each point and its four neighbors.
        pixels = points_xy + np.array([[0, 0], [2, 0], [-2, 0], [0, 2], [0, -2]])[:, None]
        rays = camera.compute_rays(transform_points(warp, pixels)).reshape(5, -1, 3)
        points_m, right_m, left_m, below_m, above_m = (
            rays * sample_nearest(depth_m, pixels)[..., None]
        )
        normals = compute_cross_products(right_m - left_m, below_m - above_m)
        if not np.isfinite(normals).all():
            return None
        gray = _sample_gray(frame, warp)
        gradients = cv2.Sobel(gray, -1, 1, 0, scale=1 / 8), cv2.Sobel(gray, -1, 0, 1, scale=1 / 8)
        return cls(
            points_m - center_m,
            normals / np.linalg.norm(normals, axis=1, keepdims=True),
            sample_nearest(gray, points_xy),
            sample_nearest(np.dstack(gradients), points_xy),
            sample_nearest(
                erode_mask(mask & is_smooth, PARAMETERS.silhouette_margin_px), points_xy
            ),
            pixel_size_m,
        )

    @property
    def is_textured(self) -> bool:
        return bool(self.gray_levels.std() > PARAMETERS.min_texture_std)

    def measure_free_space(
        self, frame: RgbdFrame, camera: Camera, motion: RigidMotion, tolerance_m: float
    ) -> float:
        """Return the fraction of the points, after `motion`, with a reading `tolerance_m` behind.

        A point that is seen at a grazing angle does not count, as a small error puts it outside.
        """
        points_m = self.offsets_m @ motion.rotation.T + motion.position_m
        points_xy = camera.project(points_m)
        ray = motion.position_m / math.hypot(*motion.position_m)
        is_tested = np.abs(self.normals @ (ray @ motion.rotation)) > PARAMETERS.min_facing_cosine
        is_tested &= frame.contains_points(points_xy)
        if (depth_m := frame.sample_depth_at(points_xy[is_tested])) is None:
            return 0.0
        is_free = depth_m > points_m[is_tested, 2] + tolerance_m
        return np.count_nonzero(is_free) / len(points_m)

    def register_to(
        self,
        frame: RgbdFrame,
        camera: Camera,
        initial: RigidMotion,
        prior: RigidMotion,
        prior_tolerance_m: float = 0.0,
        sample_occlusion: MaskSampler | None = None,
    ) -> Registration | None:
        """Fit the motion since the keyframe, from `initial`. None if too few points have depth.

        `prior` decides the directions that the surface does not constrain, such as the rotation
        of a plain cylinder about its axis. Its rotation is also kept if another one would move
        the points by less than `prior_tolerance_m`. Readings in `sample_occlusion` are ignored.

        The edge of a moving shadow looks like texture, and pulls the points off their object. If
        the gray levels put more points in free space than depth alone does, depth decides.
        """
        fit_motion = functools.partial(
            self._fit_motion, frame, camera, prior, prior_tolerance_m, sample_occlusion
        )
        registration = fit_motion(initial, uses_gray_levels=True)
        margin = PARAMETERS.max_excess_free_space_fraction
        if registration is None or registration.free_space_fraction <= margin:
            return registration
        geometric = fit_motion(prior, uses_gray_levels=False)
        is_better = geometric is not None and (
            geometric.free_space_fraction < registration.free_space_fraction - margin
            and geometric.inlier_fraction > registration.inlier_fraction
        )
        return geometric if is_better else registration

    def _fit_motion(
        self,
        frame: RgbdFrame,
        camera: Camera,
        prior: RigidMotion,
        prior_tolerance_m: float,
        sample_occlusion: MaskSampler | None,
        initial: RigidMotion,
        *,
        uses_gray_levels: bool,
    ) -> Registration | None:
        warp = _make_crop_warp(camera, initial, self.pixel_size_m)
        if warp is None or (depth_m := frame.sample_depth(warp, _CROP_SIZE)) is None:
            return None
        if sample_occlusion is not None:
            depth_m[sample_occlusion(warp, _CROP_SIZE)] = np.nan
        gray, to_crop = _sample_gray(frame, warp), invert_warp(warp)
        # A gray level's error, divided by `norms`, is about the displacement along its gradient.
        norms = np.hypot(np.hypot(*self.gray_gradients.T), PARAMETERS.half_weight_gradient)
        gray_gradients = self.gray_gradients @ to_crop[:2, :2] * (camera.fx, camera.fy)
        gray_gradients *= self.pixel_size_m / initial.position_m[2] / norms[:, None]
        ray_xy = initial.position_m[:2] / initial.position_m[2]
        gray_gradients = np.column_stack([gray_gradients, -gray_gradients @ ray_xy])

        motion = initial
        for _ in range(PARAMETERS.max_iteration_count):
            offsets_m, normals = (
                self.offsets_m @ motion.rotation.T,
                self.normals @ motion.rotation.T,
            )
            points_m = offsets_m + motion.position_m
            z_m = np.maximum(points_m[:, 2], self.pixel_size_m)
            rays = points_m / z_m[:, None]
            points_xy = transform_points(to_crop, camera.project_rays(*rays.T[:2]).T)
            maps = points_xy[None].astype(np.float32)
            measured_m = cv2.remap(depth_m, maps, None, cv2.INTER_NEAREST, borderValue=math.nan)[0]
            has_depth = np.isfinite(measured_m)
            if has_depth.mean() < PARAMETERS.min_depth_fraction:
                return None
            errors_px = np.where(has_depth, measured_m - z_m, 0) / self.pixel_size_m
            depth_scale_px = _estimate_outlier_scale(errors_px[has_depth])
            depth_weights = has_depth * compute_robust_weights(errors_px, depth_scale_px)

            gray_weights = depth_weights * self.is_interior
            observed = cv2.remap(gray, maps, None, cv2.INTER_LINEAR)[0]
            exposure = (gray_weights @ self.gray_levels + 1) / (gray_weights @ observed + 1)
            gray_errors_px = (self.gray_levels - exposure * observed) / norms
            gray_weights *= compute_robust_weights(
                gray_errors_px, _estimate_outlier_scale(gray_errors_px)
            )
            motion, step_px = self._update_motion(
                motion,
                prior,
                prior_tolerance_m / self.pixel_size_m,
                np.concatenate([offsets_m, offsets_m]),
                np.concatenate([normals, gray_gradients]),
                np.concatenate([errors_px * (normals * rays).sum(axis=1), gray_errors_px]),
                np.concatenate([depth_weights, gray_weights * uses_gray_levels]),
            )
            if step_px < PARAMETERS.min_step_px:
                break

        is_inlier = has_depth & (
            np.abs(errors_px) < min(depth_scale_px, PARAMETERS.max_inlier_error_px)
        )
        is_compared = is_inlier & self.is_interior
        correlation = _compute_texture_correlation(
            self.gray_levels[is_compared], observed[is_compared]
        )
        return Registration(
            motion,
            is_inlier.sum() / has_depth.sum(),
            float(np.mean(errors_px[has_depth] > PARAMETERS.max_inlier_error_px)),
            points_m[is_inlier & (np.abs(gray_errors_px) < PARAMETERS.max_inlier_error_px)],
            correlation,
        )

    def _update_motion(
        self,
        motion: RigidMotion,
        prior: RigidMotion,
        prior_tolerance_px: float,
        offsets_m: FloatArray,
        gradients: FloatArray,
        residuals_px: FloatArray,
        weights: FloatArray,
    ) -> tuple[RigidMotion, float]:
        """Return the motion after a Gauss-Newton step, and the step's length in pixels.

        Each point at `offsets_m` [N, 3] should move by its residual along its gradient [N, 3].
        """
        lever_px, pixel_size_m = PARAMETERS.lever_px, self.pixel_size_m
        jacobian = np.hstack(
            [compute_cross_products(offsets_m / (lever_px * pixel_size_m), gradients), gradients]
        )
        weighted = jacobian.T * weights
        strengths, directions = np.linalg.eigh(weighted @ jacobian)
        noise = PARAMETERS.noise_weight_ratio * weights.sum()
        signal = (directions * (1 - noise / np.maximum(strengths, noise + 1e-9))) @ directions.T
        hessian, gradient = signal @ weighted @ jacobian, signal @ weighted @ residuals_px

        rotation_px = lever_px * cv2.Rodrigues(prior.rotation @ motion.rotation.T)[0].ravel()
        to_prior_px = np.concatenate(
            [rotation_px, (prior.position_m - motion.position_m) / pixel_size_m]
        )
        steps_px, costs = [], []
        for rotation_weight in PARAMETERS.rotation_prior_weights:
            prior_weights = np.repeat([rotation_weight, PARAMETERS.position_prior_weight], 3)
            steps_px.append(
                np.linalg.solve(
                    hessian + np.diag(prior_weights), gradient + prior_weights * to_prior_px
                )
            )
            errors_px = residuals_px - jacobian @ steps_px[-1]
            costs.append(weights @ (errors_px**2 + PARAMETERS.min_noise_px**2))
        is_prior_rejected = (
            costs[1] < (1 - PARAMETERS.min_cost_reduction) * costs[0]
            and math.dist(steps_px[1][:3], rotation_px) > prior_tolerance_px
        )
        step_px = steps_px[int(is_prior_rejected)]
        return RigidMotion(
            cv2.Rodrigues(step_px[:3] / lever_px)[0] @ motion.rotation,
            motion.position_m + step_px[3:] * pixel_size_m,
        ), math.hypot(*step_px)


def _make_crop_warp(camera: Camera, motion: RigidMotion, pixel_size_m: float) -> FloatArray | None:
    """Return the warp from a crop to the image, or None if its center cannot be projected.

    The crop is centered on the motion's position, and rolls with its rotation.
    """
    center_xy = camera.project(motion.position_m)
    if not np.isfinite(center_xy).all():
        return None
    (a, b), (c, d) = motion.rotation[:2, :2]
    roll_rad, scale = math.atan2(c - b, a + d), pixel_size_m * camera.fx / motion.position_m[2]
    cos, sin = scale * math.cos(roll_rad), scale * math.sin(roll_rad)
    warp = np.array([[cos, -sin, center_xy[0]], [sin, cos, center_xy[1]], [0, 0, 1]])
    return warp @ make_translation(np.divide(_CROP_SIZE, -2))


def _find_adjacent_pixels(
    points_m: FloatArray, depth_m: FloatArray, camera: Camera, warp: FloatArray, pixel_size_m: float
) -> Mask:
    """Return the pixels of the crop `depth_m` that are near any of `points_m` [N, 3]."""
    points_xy = transform_points(invert_warp(warp), np.nan_to_num(camera.project(points_m)))
    columns, rows = np.rint(points_xy).astype(int).clip(0, PARAMETERS.crop_size_px - 1).T
    sparse_m = np.zeros_like(depth_m)
    sparse_m[rows, columns] = points_m[:, 2]
    distances_px, nearest_m = find_nearest_values(sparse_m, sparse_m > 0)
    return np.hypot(distances_px, (depth_m - nearest_m) / pixel_size_m) < PARAMETERS.max_growth_px


def _estimate_outlier_scale(errors_px: FloatArray) -> float:
    median_px = float(np.sort(np.abs(errors_px))[len(errors_px) // 2])
    min_px, max_px = PARAMETERS.outlier_scale_range_px
    return min(max(PARAMETERS.outlier_scale_ratio * median_px, min_px), max_px)


def _sample_gray(frame: RgbdFrame, warp: FloatArray) -> FloatArray:
    gray = convert_to_gray(frame.sample_image(warp, _CROP_SIZE)).astype(np.float32)
    return cv2.GaussianBlur(gray, (7, 7), PARAMETERS.blur_sigma_px)


def _compute_texture_correlation(expected: FloatArray, observed: FloatArray) -> float | None:
    """Return the correlation of two sets of gray levels [N], or None if `expected` is uniform."""
    if len(expected) < PARAMETERS.min_point_count or expected.std() < PARAMETERS.min_texture_std:
        return None
    covariance = np.mean((expected - expected.mean()) * observed)
    return float(covariance / (expected.std() * observed.std() + 1e-9))

"""One noisy depth camera at a random viewpoint, with ground-truth masks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import mujoco
import numpy as np
from numpy.random import Generator

from benchmarks.grasps.world import OTHER_GROUP, PART_GROUP, TABLE_GROUP, World
from tokag_ros.geometry import Camera

CAMERA = Camera.pinhole(640, 480, 600.0, 600.0, 319.5, 239.5)
_ELEVATION_DEGREES = (25, 85)
_RANGE_M = (0.45, 0.9)
_NOISE_M = 0.002  # of the white and of the correlated noise at 1 m; it grows with range^2
_BASELINE_M = 0.05
_MIN_INCIDENCE_COSINE = math.cos(math.radians(82))
_DROPOUT_FRACTION = 0.01


@dataclass(frozen=True)
class View:
    depth_m: np.ndarray
    part_mask: np.ndarray
    object_mask: np.ndarray
    visible_fraction: float  # of the pixels that the part would cover without occlusion
    to_world: np.ndarray  # [4, 4]

    @classmethod
    def from_world(cls, world: World, seed: int) -> View:
        random = np.random.default_rng([seed, 1])
        model = world.model
        is_part = model.geom_group == PART_GROUP
        to_world = sample_camera_pose(world.data.geom_xpos[is_part].mean(axis=0), random)
        rows, cols = np.mgrid[: CAMERA.height, : CAMERA.width]
        rays = (
            CAMERA.compute_rays(np.column_stack([cols.ravel(), rows.ravel()])) @ to_world[:3, :3].T
        )

        geoms, depth_m, incidence_cosines = _cast_rays(
            world, to_world, rays, (TABLE_GROUP, PART_GROUP, OTHER_GROUP)
        )
        part = (geoms >= 0) & is_part[geoms]
        target = (geoms >= 0) & (model.geom_bodyid[geoms] == model.body("object0").id)
        unoccluded = _cast_rays(world, to_world, rays, (PART_GROUP,))[0] >= 0
        fraction = part.sum() / max(unoccluded.sum(), 1)
        return cls(
            simulate_sensor(depth_m, incidence_cosines, random),
            part,
            target,
            float(fraction),
            to_world,
        )


def sample_camera_pose(center_m: np.ndarray, random: Generator) -> np.ndarray:
    elevation, heading = (
        math.radians(random.uniform(*_ELEVATION_DEGREES)),
        random.uniform(0, 2 * math.pi),
    )
    back = np.array([math.cos(heading), math.sin(heading), math.tan(elevation)]) * math.cos(
        elevation
    )
    right = np.array([-math.sin(heading), math.cos(heading), 0])
    perturbation = cv2.Rodrigues(random.uniform(-0.15, 0.15, 3))[0]
    matrix = np.eye(4)
    matrix[:3, :3] = np.column_stack([right, np.cross(right, back), -back]) @ perturbation
    matrix[:3, 3] = center_m + back * random.uniform(*_RANGE_M)
    return matrix


def _cast_rays(
    world: World, to_world: np.ndarray, rays: np.ndarray, groups: tuple[int, ...]
) -> list[np.ndarray]:
    """Return images of each pixel's geom index (or -1), depth and cosine of incidence."""
    count, lengths = len(rays), np.linalg.norm(rays, axis=1)
    rays = rays / lengths[:, None]
    geoms, ranges_m, normals = np.empty(count, np.int32), np.empty(count), np.empty(3 * count)
    group_flags = np.isin(np.arange(6), groups).astype(np.uint8)
    mujoco.mj_multiRay(
        *(world.model, world.data, to_world[:3, 3].copy(), rays.ravel(), group_flags, True, -1),
        *(geoms, ranges_m, normals, count, 10.0),
    )
    incidence_cosines = np.abs((normals.reshape(-1, 3) * rays).sum(axis=1))
    images = (geoms, np.where(geoms >= 0, ranges_m / lengths, 10.0), incidence_cosines)
    return [image.reshape(CAMERA.height, CAMERA.width) for image in images]


def simulate_sensor(
    depth_m: np.ndarray, incidence_cosines: np.ndarray, random: Generator
) -> np.ndarray:
    """Add edge jitter, flying pixels, noise, shadows, dropouts and 1 mm quantization."""

    def sample_smooth_noise(sigma_px: float) -> np.ndarray:
        smooth = cv2.GaussianBlur(
            random.standard_normal(depth_m.shape, np.float32), (0, 0), sigma_px
        )
        return smooth / smooth.std()

    rows, cols = np.indices(depth_m.shape, np.float32)
    # A pixel is shadowed if a nearer one covers it in the second camera's image.
    shifted = cols - CAMERA.fx * _BASELINE_M / depth_m
    shadow = shifted > np.minimum.accumulate(shifted[:, ::-1], axis=1)[:, ::-1] + 0.5
    is_missing = (
        shadow
        | (incidence_cosines < _MIN_INCIDENCE_COSINE)
        | (depth_m > 4)
        | (random.random(rows.shape) < _DROPOUT_FRACTION)
    )

    jittered = (cols + 0.5 * sample_smooth_noise(2), rows + 0.5 * sample_smooth_noise(2))
    depth = cv2.remap(depth_m, *jittered, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    step_m = depth - cv2.erode(depth, np.ones((3, 3), np.uint8))
    flying = (step_m > 0.01) & (random.random(depth.shape) < 0.5)
    depth -= flying * step_m * random.random(depth.shape)
    depth += _NOISE_M * depth**2 * (random.standard_normal(depth.shape) + sample_smooth_noise(4))
    return np.where(is_missing, 0, np.round(depth, 3)).astype(np.float32)

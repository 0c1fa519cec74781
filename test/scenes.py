"""Ray-traced depth images of shapes with exactly known geometry, in the camera's optical frame."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.geometry import Camera
from tokag_ros.geometry.masks import dilate_mask

CAMERA = Camera.pinhole(240, 180, 600.0, 600.0, 100.0, 110.0)
Shape = Callable[[np.ndarray], np.ndarray]  # a signed distance function of points [N, 3], in metres


def normalize_vector(*components: float) -> np.ndarray:
    return np.array(components) / np.linalg.norm(components)


def compute_angle_deg(first: np.ndarray, second: np.ndarray) -> float:
    cosine = normalize_vector(*first) @ normalize_vector(*second)
    return float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))


def make_rod(center_m: np.ndarray, axis: np.ndarray, radius_m: float, length_m: float) -> Shape:
    """Return a capsule whose straight section is `length_m` long."""

    def compute_distances_m(points_m: np.ndarray) -> np.ndarray:
        axial_m = np.clip((points_m - center_m) @ axis, -length_m / 2, length_m / 2)
        return np.linalg.norm(points_m - center_m - axial_m[:, None] * axis, axis=1) - radius_m

    return compute_distances_m


def make_ring(
    center_m: np.ndarray, axis: np.ndarray, radius_m: float, tube_radius_m: float
) -> Shape:
    """Return a torus."""

    def compute_distances_m(points_m: np.ndarray) -> np.ndarray:
        axial_m = (points_m - center_m) @ axis
        radial_m = np.linalg.norm(points_m - center_m - axial_m[:, None] * axis, axis=1)
        return np.hypot(radial_m - radius_m, axial_m) - tube_radius_m

    return compute_distances_m


def compute_inward_normal(shape: Shape, point_m: np.ndarray) -> np.ndarray:
    steps_m = 1e-5 * np.eye(3)
    return normalize_vector(*(shape(point_m - steps_m) - shape(point_m + steps_m)))


def compute_image_rays(camera: Camera = CAMERA) -> np.ndarray:
    """Return the ray of every pixel as [height * width, 3], by rows."""
    ys, xs = np.mgrid[: camera.height, : camera.width]
    return camera.compute_rays(np.column_stack([xs.ravel(), ys.ravel()]))


def render_plane_depth(
    inward_normal: np.ndarray, range_m: float, camera: Camera = CAMERA
) -> np.ndarray:
    """Return the depth image of the plane that intersects the optical axis at `range_m`."""
    depth_m = range_m * inward_normal[2] / (compute_image_rays(camera) @ inward_normal)
    return depth_m.reshape(camera.height, camera.width)


@dataclass
class Scene:
    depth_m: np.ndarray  # without noise
    part: np.ndarray  # the mask of the pixels that show the part

    @classmethod
    def from_shape(cls, shape: Shape, background_m: np.ndarray, camera: Camera = CAMERA) -> Scene:
        """Render `shape` in front of `background_m` by sphere tracing."""
        rays, max_depth_m = compute_image_rays(camera), background_m.ravel()
        depth_m, is_hit = np.full(len(rays), 0.2), np.zeros(len(rays), bool)
        indices = np.arange(len(rays))
        for _ in range(200):
            points_m = rays[indices] * depth_m[indices, None]
            steps_m = shape(points_m) / np.linalg.norm(rays[indices], axis=1)
            depth_m[indices] += steps_m
            is_visible = depth_m[indices] < max_depth_m[indices]
            is_hit[indices] = (steps_m < 1e-6) & is_visible
            indices = indices[(steps_m >= 1e-6) & is_visible]
        depth_m = np.where(is_hit, depth_m, max_depth_m)
        return cls(depth_m.reshape(background_m.shape), is_hit.reshape(background_m.shape))

    def simulate_depth(
        self, seed: int, noise_m: float = 0.0015, dropout: float = 0.1
    ) -> np.ndarray:
        """Return depth with flying pixels around the part, noise, dropouts and 1 mm steps."""
        rng = np.random.default_rng(seed)
        depth_m = self.depth_m
        nearest_m = cv2.erode(depth_m, np.ones((3, 3), np.uint8))
        flying_m = depth_m + rng.uniform(0, 1, depth_m.shape) * (nearest_m - depth_m)
        depth_m = np.where(dilate_mask(self.part, 1) & ~self.part, flying_m, depth_m)
        depth_m = np.round(depth_m + rng.normal(0, noise_m, depth_m.shape), 3)
        dropout_mask = rng.random(depth_m.shape) < dropout
        depth_m[dropout_mask] = rng.choice([0, np.nan, np.inf], dropout_mask.sum())
        return depth_m.astype(np.float32)


def make_gaussian_heatmap(
    x: int, y: int, radius_px: float, camera: Camera = CAMERA
) -> tuple[np.ndarray, np.ndarray]:
    """Return a heatmap that falls to 0.5 at `radius_px`, and the disc of that radius as a mask."""
    ys, xs = np.ogrid[: camera.height, : camera.width]
    heatmap = 0.5 ** (((xs - x) ** 2 + (ys - y) ** 2) / radius_px**2)
    return heatmap.astype(np.float32), heatmap >= 0.5


def shift_image(image: np.ndarray, offset_xy: tuple[int, int]) -> np.ndarray:
    """Translate `image` by `offset_xy` pixels, padding with zeros."""
    matrix = np.array([[1, 0, offset_xy[0]], [0, 1, offset_xy[1]]], float)
    return cv2.warpAffine(image, matrix, image.shape[::-1], flags=cv2.INTER_NEAREST)


def project_to_pixel(point_m: np.ndarray, camera: Camera = CAMERA) -> tuple[int, int]:
    x, y = point_m[:2] / point_m[2] * [camera.fx, camera.fy] + [camera.cx, camera.cy]
    return round(x), round(y)

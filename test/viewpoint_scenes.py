"""Seeded RGB-D sequences of a solid on a table, while the camera orbits it or the solid turns.

The table frame has +Z up, and its origin under the solid.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from moving_scenes import CAMERA, HEIGHT, WIDTH, make_texture
from obstacle_scenes import make_box, make_camera_pose
from occlusion_scenes import Frame
from scenes import compute_image_rays
from scipy.spatial.transform import Rotation

RADIUS_M, HEIGHT_M, WALL_M = 0.045, 0.1, 0.007
RAYS = compute_image_rays(CAMERA).reshape(HEIGHT, WIDTH, 3).astype(np.float32)
SOLID_WINDOW = np.s_[40:200, 70:250]  # the solid stays inside it
HANDLE = [
    make_box((0.08, 0, 0.05), (0.012, 0.016, 0.07)),
    *(make_box((0.062, 0, z_m), (0.04, 0.016, 0.01)) for z_m in (0.02, 0.08)),
]
BOXES = {
    "carton": make_box((0, 0, 0.06), (0.12, 0.08, 0.12)),
    "bar": make_box((0, 0, 0.02), (0.16, 0.04, 0.04)),
}
# For each part: its solid, and the tracked point in the solid's frame.
PARTS = {
    "rim": ("mug", (0, WALL_M / 2 - RADIUS_M, HEIGHT_M)),
    "wall": ("mug", (0, -RADIUS_M, 0.06)),
    "handle": ("mug", (0.08, -0.008, 0.05)),
    "label": ("can", (0, -RADIUS_M, 0.06)),
    "face": ("carton", (0.03, -0.04, 0.09)),
    "top": ("bar", (0, 0, 0.04)),
}


def cast_cylinder(origin_m: np.ndarray, rays: np.ndarray, radius_m: float) -> np.ndarray:
    """Return [2, N] parameters at which `rays` [3, N] enter and leave the wall; inf for a miss."""
    a, b = (rays[:2] ** 2).sum(axis=0), origin_m[:2] @ rays[:2]
    with np.errstate(invalid="ignore"):
        root = np.sqrt(b**2 - a * (origin_m[:2] @ origin_m[:2] - radius_m**2))
    hits = (np.array([-root, root]) - b) / a
    return np.where(abs(origin_m[2] + hits * rays[2] - HEIGHT_M / 2) < HEIGHT_M / 2, hits, np.inf)


def cast_solid(solid: str, origin_m: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """Return [N] parameters of the first hit of `rays` [3, N]; inf for a miss."""
    if solid in BOXES:
        return BOXES[solid].cast_rays(origin_m, rays)
    inner_m = RADIUS_M - WALL_M if solid == "mug" else 0.0
    hits = [cast_cylinder(origin_m, rays, RADIUS_M)[0]]
    for z_m, min_radius_m in ((HEIGHT_M, inner_m), (WALL_M, 0.0)):
        hit = (z_m - origin_m[2]) / rays[2]
        radii_m = np.hypot(*(origin_m[:2, None] + hit * rays[:2]))
        hits.append(np.where((radii_m >= min_radius_m) & (radii_m < RADIUS_M), hit, np.inf))
    if solid == "mug":
        hits.append(cast_cylinder(origin_m, rays, inner_m)[1])
        hits += [box.cast_rays(origin_m, rays) for box in HANDLE]
    return np.min(hits, axis=0)


def make_yaw(degrees: float) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    return matrix


@dataclass
class OrbitScenario:
    """A scenario for `run_scenario`. Waypoints are (frame index, azimuth, elevation) in degrees."""

    seed: int
    part: str
    waypoints: list[tuple[float, float, float]]
    is_solid_turning: bool = False  # the solid turns by the azimuth, instead of the camera
    is_whole_object: bool = False  # the part's mask is the object's
    range_m: float = 0.45
    contrast: float = 25.0  # of the solid's texture; at 0 it has only shading
    noise_m: float = 0.001
    shadow_edges_m: tuple[float, ...] = ()  # the first and last x of a shadow that covers smaller x
    dropped_indices: range = range(0)
    has_depth: bool = True
    has_stamps: bool = True
    has_camera_poses: bool = False

    def render_frames(self) -> Iterator[Frame]:
        random, (solid, target_m) = np.random.default_rng([self.seed, 6]), PARTS[self.part]
        table = make_texture(random, 400, 400, 20) // 2
        color = random.uniform(150, 210, 3)
        frequencies = random.normal(0, 1, (12, 3)) * random.uniform(80, 300, (12, 1))
        phases, tints = random.uniform(0, 7, (12, 1)), random.uniform(0.1, 0.6, (12, 3))
        color_noise = random.normal(0, 2, (HEIGHT + 32, WIDTH, 3)).astype(np.int16)
        depth_noise_m = random.normal(0, self.noise_m, (HEIGHT + 32, WIDTH)).astype(np.float32)
        indices, azimuths, elevations = np.transpose(self.waypoints)
        for index in sorted(set(range(int(indices[-1]) + 1)) - set(self.dropped_indices)):
            azimuth, elevation = (np.interp(index, indices, row) for row in (azimuths, elevations))
            aimed = make_camera_pose(elevation, self.range_m)
            aimed[2, 3] += HEIGHT_M / 2
            to_solid = make_yaw(azimuth) @ aimed
            to_table = make_yaw(azimuths[0]) @ aimed if self.is_solid_turning else to_solid

            rays = cv2.transform(RAYS, to_table[:3, :3])
            depth_m = float(to_table[2, 3]) / np.maximum(-rays[..., 2], 0.02)
            table_m = rays[..., :2] * depth_m[..., None] + to_table[:2, 3].astype(np.float32)
            texels = table_m * 250 + 200
            rgb = cv2.remap(table, texels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)

            rays = to_solid[:3, :3] @ RAYS[SOLID_WINDOW].reshape(-1, 3).T
            hits_m = cast_solid(solid, to_solid[:3, 3], rays)
            is_hit, object_mask = np.isfinite(hits_m), np.zeros((HEIGHT, WIDTH), bool)
            object_mask[SOLID_WINDOW] = is_hit.reshape(object_mask[SOLID_WINDOW].shape)
            points_m = to_solid[:3, 3:] + rays[:, is_hit] * hits_m[is_hit]
            is_inside = np.hypot(*points_m[:2]) < RADIUS_M - 1e-4
            shading = np.select([points_m[2] > HEIGHT_M - 1e-4, is_inside], [1.15, 0.75], 1.0)
            pattern = self.contrast * np.sin(frequencies @ points_m + phases).T @ tints
            rgb[object_mask] = ((color + pattern) * shading[:, None]).clip(0, 255)
            depth_m[object_mask] = hits_m[is_hit]
            if self.shadow_edges_m:
                table_m[object_mask, 0] = points_m[0]
                edge_m = np.interp(index, indices[[0, -1]], self.shadow_edges_m)
                is_shaded = table_m[..., 0] < edge_m
                rgb[is_shaded] = 0.55 * rgb[is_shaded]
            part_mask = object_mask.copy()
            if not self.is_whole_object:
                part_mask[object_mask] = np.linalg.norm(points_m.T - target_m, axis=1) < 0.025

            offset_m = target_m - to_solid[:3, 3]
            position_m = offset_m @ to_solid[:3, :3]
            rgb = cv2.GaussianBlur(rgb, (3, 3), 0.6)
            yield Frame(
                index,
                cv2.add(rgb, color_noise[random.integers(32) :][:HEIGHT], dtype=cv2.CV_8U),
                depth_m + depth_noise_m[random.integers(32) :][:HEIGHT],
                to_table,
                object_mask,
                part_mask,
                CAMERA.project(position_m),
                position_m,
                is_unoccluded=cast_solid(solid, to_solid[:3, 3], offset_m[:, None])[0] > 0.995,
            )


def make_random_orbit(seed: int) -> OrbitScenario:
    """The viewpoint changes by 40 to 130 degrees, and returns in half of the sequences.

    A solid that turns has texture, since the rotation of a plain cylinder cannot be observed.
    """
    random = np.random.default_rng([seed, 7])
    start = (0, random.uniform(-25, 25), random.uniform(20, 45))
    change_deg = random.choice([-1, 1]) * random.uniform(40, 130)
    end_index = round(abs(change_deg) / random.uniform(1, 3))
    waypoints = [start, (end_index, start[1] + change_deg, random.uniform(20, 65))]
    if random.random() < 0.5:
        waypoints.append((2 * end_index, *start[1:]))
    scenario = OrbitScenario(
        seed,
        str(random.choice([part for part in PARTS if part != "top"])),
        waypoints,
        is_solid_turning=random.random() < 0.35,
        is_whole_object=random.random() < 0.3,
        range_m=random.uniform(0.4, 0.7),
        contrast=random.uniform(10, 30),
        noise_m=random.uniform(0.0005, 0.002),
        has_camera_poses=random.random() < 0.5,
    )
    if random.random() < 0.25:
        first_index = random.integers(2, end_index)
        scenario.dropped_indices = range(first_index, first_index + random.integers(3, 15))
    is_plain = random.random() < 0.4 and not scenario.is_solid_turning
    return dataclasses.replace(scenario, contrast=0) if is_plain else scenario

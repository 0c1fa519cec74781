"""Seeded tabletop scenes of a part among obstacles, with an exact collision test for grasps.

Every solid is an oriented box in the table frame, whose +Z is up and whose origin is under the
part. benchmarks/grasps/collisions.py runs the same generator at scale.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.random import Generator
from scenes import Scene, compute_image_rays
from scipy.spatial.transform import Rotation

from tokag_ros.geometry import Camera, surface_pose
from tokag_ros.geometry.grasps import Grasp, GraspSearch, Gripper, find_grasps

GRIPPER = Gripper()
WIDE_CAMERA = Camera.pinhole(424, 240, 305.0, 305.0, 211.5, 119.5)
VGA_CAMERA = Camera.pinhole(640, 480, 600.0, 600.0, 319.5, 239.5)
PENETRATION_TOLERANCE_M = 0.001  # the standard deviation of the depth noise


@dataclass(frozen=True, eq=False)
class Box:
    center_m: np.ndarray
    size_m: np.ndarray
    rotation: np.ndarray
    has_depth: bool = True  # False: the sensor returns no reading for it

    def cast_rays(self, origin_m: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return [N] ray parameters of the first hit for `directions` [3, N]; inf for a miss."""
        start_m = ((origin_m - self.center_m) @ self.rotation)[:, None]
        half_m = self.size_m[:, None] / 2
        with np.errstate(divide="ignore"):
            inverse = 1 / (self.rotation.T @ directions)
        low, high = (-half_m - start_m) * inverse, (half_m - start_m) * inverse
        entry, exit_ = np.minimum(low, high).max(axis=0), np.maximum(low, high).min(axis=0)
        return np.where((entry > 0) & (entry < exit_), entry, np.inf)

    def compute_penetration_m(self, other: "Box") -> float:
        """Return the smallest overlap on any separating axis; negative if the boxes are apart."""
        crossed = np.cross(self.rotation.T[:, None], other.rotation.T).reshape(-1, 3)
        axes = np.vstack([self.rotation.T, other.rotation.T, crossed])
        axes = axes[np.linalg.norm(axes, axis=1) > 1e-6]
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        radii_m = sum(np.abs(axes @ box.rotation) @ box.size_m / 2 for box in (self, other))
        return float((radii_m - np.abs(axes @ (self.center_m - other.center_m))).min())


def make_box(center_m, size_m, yaw=0.0, pitch=0.0, *, has_depth=True) -> Box:
    rotation = Rotation.from_euler("ZY", [yaw, pitch]).as_matrix()
    return Box(np.array(center_m, float), np.array(size_m, float), rotation, has_depth)


TABLE = make_box((0, 0, -0.5), (9, 9, 1))


def make_camera_pose(elevation_deg: float, range_m: float, rotation_vector=(0, 0, 0)) -> np.ndarray:
    """Return the [4, 4] camera-to-table matrix of a camera on -Y that is aimed at the origin."""
    sine, cosine = math.sin(math.radians(elevation_deg)), math.cos(math.radians(elevation_deg))
    aimed = np.array([[1, 0, 0], [0, -sine, cosine], [0, -cosine, -sine]])
    matrix = np.eye(4)
    matrix[:3, :3] = aimed @ Rotation.from_rotvec(rotation_vector).as_matrix()
    matrix[:3, 3] = -range_m * aimed[:, 2]
    return matrix


get_rays = cache(compute_image_rays)


@dataclass(frozen=True, eq=False)
class ObstacleScene:
    part: Box
    obstacles: list[Box]
    camera_to_table: np.ndarray
    camera: Camera = WIDE_CAMERA
    baseline_m: float = 0.0  # of the stereo pair that casts occlusion shadows; 0 for none
    passes_object_mask: bool = True
    seed: int = 0
    gripper: Gripper = GRIPPER

    def render(self) -> tuple[np.ndarray, np.ndarray]:
        """Return measured depth, and each pixel's label: 0 part, 1 table, 2 and up obstacles."""
        boxes = [self.part, TABLE, *self.obstacles]
        directions = self.camera_to_table[:3, :3] @ get_rays(self.camera).T
        layers_m = np.array(
            [box.cast_rays(self.camera_to_table[:3, 3], directions) for box in boxes]
        )
        layers_m = layers_m.reshape(-1, self.camera.height, self.camera.width)
        true_m = layers_m.min(axis=0).clip(max=9.0)
        labels = np.where(true_m < 9.0, layers_m.argmin(axis=0), 1)
        has_depth = np.array([box.has_depth for box in boxes])[labels]
        # A pixel is shadowed if a nearer one covers it in the second camera's image.
        columns = np.arange(self.camera.width) - self.camera.fx * self.baseline_m / true_m
        is_shadow = columns > np.minimum.accumulate(columns[:, ::-1], axis=1)[:, ::-1] + 0.5
        depth_m = Scene(true_m, (labels != 1) & has_depth).simulate_depth(self.seed, 0.001, 0.01)
        return np.where(has_depth & ~is_shadow, depth_m, np.float32(0)), labels

    def search_grasps(self, count: int = 1) -> GraspSearch | None:
        """Search with the part's true mask as the heatmap. Returns None if it has no pose."""
        depth_m, labels = self.render()
        mask = labels == 0
        heatmap, object_mask = mask.astype(np.float32), mask if self.passes_object_mask else None
        peak_xy = cv2.minMaxLoc(cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3))[3]
        pose = surface_pose(heatmap, mask, peak_xy, depth_m, self.camera, object_mask=object_mask)
        return pose and find_grasps(
            pose, heatmap, depth_m, self.camera, self.gripper, count, object_mask=object_mask
        )

    def find_collisions(self, grasp: Grasp) -> list[tuple[str, int]]:
        """Return (link name, label) for each solid that a link hits on its approach."""
        grasp = grasp.transform(self.camera_to_table)
        finger_m = self.gripper.get_finger_box(grasp.width_m)
        links = [("finger", finger_m), ("finger", finger_m * [1, -1, 1])]
        collisions = []
        for name, corners_m in [*links, ("palm", self.gripper.get_palm_box())]:
            low_m, high_m = corners_m - [[0, 0, self.gripper.approach_distance_m], [0, 0, 0]]
            center_m = grasp.rotation @ (low_m + high_m) / 2 + grasp.position_m
            swept = Box(center_m, np.abs(high_m - low_m), grasp.rotation)
            collisions += [
                (name, label)
                for label, box in enumerate([self.part, TABLE, *self.obstacles])
                if swept.compute_penetration_m(box) > PENETRATION_TOLERANCE_M
            ]
        return collisions


def _sample_point_on_top(part: Box, random: Generator) -> np.ndarray:
    return part.center_m + part.rotation @ (part.size_m * [*random.uniform(-0.4, 0.4, 2), 0.5])


def _sample_knob(part: Box, random: Generator) -> tuple:
    size_m = random.uniform([0.008, 0.008, 0.015], [0.025, 0.025, 0.1])
    center_m = _sample_point_on_top(part, random) + np.array([0, 0, size_m[2] / 2])
    return center_m, size_m, random.uniform(0, math.pi)


def _sample_cable(part: Box, random: Generator) -> tuple:
    center_m = _sample_point_on_top(part, random) + random.uniform(
        [-0.04, -0.04, 0.02], [0.04, 0.04, 0.2]
    )
    size_m = [random.uniform(0.15, 0.8), *[random.uniform(0.003, 0.012)] * 2]
    return center_m, size_m, random.uniform(0, math.pi), random.normal(0, 0.2)


def _sample_overhang(part: Box, random: Generator) -> tuple:
    """Return a small box above the part, whose mount is too thin to be seen."""
    offset_m = random.uniform([-0.04, -0.04, 0.04], [0.04, 0.04, 0.18])
    size_m = random.uniform(0.01, 0.05, 3)
    return _sample_point_on_top(part, random) + offset_m, size_m, random.uniform(0, math.pi)


def _sample_beside(part: Box, size_m: np.ndarray, random: Generator) -> tuple:
    """Return a standing box 2 to 50 mm from one of the part's long faces."""
    offset_m = (part.size_m[1] + size_m[1]) / 2 + random.uniform(0.002, 0.05)
    local_m = [random.uniform(-0.5, 0.5) * part.size_m[0], random.choice([-1, 1]) * offset_m]
    yaw = math.atan2(part.rotation[1, 0], part.rotation[0, 0])
    return [*part.rotation[:2, :2] @ local_m, size_m[2] / 2], size_m, yaw


def _sample_post(part: Box, random: Generator) -> tuple:
    return _sample_beside(part, random.uniform([0.005, 0.005, 0.05], [0.02, 0.02, 0.3]), random)


def _sample_block(part: Box, random: Generator) -> tuple:
    return _sample_beside(part, random.uniform([0.02, 0.02, 0.01], [0.12, 0.08, 0.12]), random)


def _sample_shelf(part: Box, random: Generator) -> tuple:
    """Return a board above the part, whose front edge faces the camera."""
    height_m = part.size_m[2] + random.uniform(0.06, 0.2)
    center_m = [0, 0.15 + random.uniform(-0.08, 0.06), height_m]
    return center_m, [1.5, 0.3, 0.02], random.normal(0, 0.2)


OBSTACLE_SAMPLERS: dict[str, Callable[[Box, Generator], tuple]] = {
    "knob": _sample_knob,
    "cable": _sample_cable,
    "overhang": _sample_overhang,
    "post": _sample_post,
    "block": _sample_block,
    "shelf": _sample_shelf,
}


def get_obstacle_kind(seed: int) -> tuple[str, bool]:
    """Return the name of the first obstacle in the scene of `seed`, and whether it has depth."""
    names = list(OBSTACLE_SAMPLERS)
    return names[seed % len(names)], seed // len(names) % 2 == 0


def sample_obstacle_scene(seed: int) -> ObstacleScene:
    """Return a scene with one obstacle, or in a third of the scenes two."""
    random = np.random.default_rng(seed)
    size_m = random.uniform([0.06, 0.015, 0.02], [0.18, 0.055, 0.08])
    part = make_box((0, 0, size_m[2] / 2), size_m, random.uniform(0, math.pi))
    kinds = [get_obstacle_kind(seed)]
    if random.random() < 1 / 3:
        kinds.append(get_obstacle_kind(int(random.integers(1000))))
    obstacles = [
        make_box(*OBSTACLE_SAMPLERS[name](part, random), has_depth=has_depth)
        for name, has_depth in kinds
    ]
    elevation_deg = random.uniform(15, 45 if kinds[0][0] == "shelf" else 89)
    return ObstacleScene(
        part,
        obstacles,
        make_camera_pose(elevation_deg, random.uniform(0.35, 0.8), random.uniform(-0.1, 0.1, 3)),
        camera=VGA_CAMERA if random.random() < 0.3 else WIDE_CAMERA,
        baseline_m=random.choice([0, 0.05, 0.075]),
        passes_object_mask=random.random() < 0.7,
        seed=seed,
    )

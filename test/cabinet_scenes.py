"""Seeded cabinets with flush doors and drawers, rendered with exactly known joints.

The fronts are in the plane y = 0 of the cabinet frame and face -Y, with +Z up.
benchmarks/articulation.py runs the same generator at scale.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.random import Generator
from obstacle_scenes import WIDE_CAMERA, Box, ObstacleScene, make_box, make_camera_pose
from scipy.spatial.transform import Rotation

from tokag_ros.core.observation import validate_observation
from tokag_ros.core.request import Query
from tokag_ros.geometry import Camera, Pose
from tokag_ros.geometry.masks import dilate_mask
from tokag_ros.grounding import Region, Result, Settings, Status
from tokag_ros.pipeline.articulation import add_articulation

# The last two have a handle at the middle of the top edge, so one view cannot tell their hinge.
KINDS = ("door", "drawer", "ajar door", "drawer with two knobs", "flap", "door with a top handle")
SETTINGS = Settings()
_THICKNESS_M, _BASE_M = 0.018, 0.1


@dataclass(frozen=True, eq=False)
class CabinetScene:
    kind: str
    name: str  # of the object in the request
    scene: ObstacleScene  # `part` is the handle, and `obstacles` start with its front
    front_count: int  # `obstacles` start with these many fronts, and then the carcass
    masked_count: int  # the instance mask covers these many of them
    axis: np.ndarray  # of opening, in the cabinet frame
    hinge_m: np.ndarray | None  # a point on the hinge; None for a drawer

    @cached_property
    def images(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Colour, depth, and the labels of `ObstacleScene.render`."""
        depth_m, labels = self.scene.render()
        random = np.random.default_rng(self.scene.seed)
        grays = random.uniform(30, 230, len(self.scene.obstacles) + 2)
        grays[2 : 2 + self.front_count] = grays[2]
        grays[2 + self.front_count] = grays[2] * random.uniform(0.1, 0.8)  # shows in the gaps
        shading = cv2.resize(random.uniform(0.8, 1.1, (3, 4)), labels.shape[::-1])
        gray = cv2.GaussianBlur(grays[labels] * shading, (0, 0), 0.7)
        gray = (gray + random.normal(0, 2, gray.shape)).clip(0, 255)
        return np.uint8(np.dstack([gray] * 3)), depth_m, labels

    @cached_property
    def masks(self) -> tuple[np.ndarray, np.ndarray]:
        """The part's mask, which is wider than the handle, and the instance mask."""
        labels = self.images[2]
        part_mask = dilate_mask(labels == 0, 2)
        is_front = (labels >= 2) & (labels < 2 + self.masked_count)
        object_mask = np.zeros(labels.shape, np.uint8)
        if (pixels := cv2.findNonZero(np.uint8(is_front | part_mask))) is not None:
            cv2.fillConvexPoly(object_mask, cv2.convexHull(pixels), 1)
        return part_mask, object_mask > 0

    def ground(self, action: str = "open", name: str | None = None) -> Result:
        """Return the result for the true masks, in the optical frame."""
        (rgb, depth_m, labels), (part_mask, object_mask) = self.images, self.masks
        observation = validate_observation(rgb, depth_m=depth_m, camera=self.scene.camera)
        if not part_mask.any():
            return Result(Status.PART_NOT_FOUND)
        heatmap = cv2.GaussianBlur(np.float32(labels == 0), (0, 0), 2)
        pixel = cv2.minMaxLoc(cv2.GaussianBlur(heatmap, (0, 0), 10) * (labels == 0))[3]
        region = Region(0, "", pixel, 1.0, part_mask, is_on_front=True)
        pose = observation.estimate_pose(region, heatmap, SETTINGS, object_mask)
        if not isinstance(pose, Pose):
            return Result(Status.NO_DEPTH, pose.check.name)
        regions = (Region(0, "", pixel, 1.0, part_mask, pose, is_on_front=True),)
        result = Result(Status.OK, "", heatmap, object_mask, regions)
        return add_articulation(result, Query(action, name or self.name), observation, SETTINGS)

    def classify_result(self, result: Result) -> str:
        """Return "no pose", "no articulation", "unknown", "correct", or what is wrong."""
        if result.position is None:
            return "no pose"
        position_m = result.regions[0].pose.transform(self.scene.camera_to_table).position_m
        handle = self.scene.part
        if (
            np.abs((position_m - handle.center_m) @ handle.rotation) > handle.size_m / 2 + 0.01
        ).any():
            return "wrong pose"
        if result.articulation is None:
            return "no articulation"
        joint = result.articulation.transform(self.scene.camera_to_table)
        is_hinged = self.hinge_m is not None
        direction = -self.scene.obstacles[0].rotation[:, 1]  # the front's normal
        if is_hinged and joint.type == "revolute":
            direction = np.cross(self.axis, position_m - self.hinge_m)
        if joint.direction @ direction < math.cos(math.radians(5)) * np.linalg.norm(direction):
            return "wrong direction"
        if joint.type == "unknown":
            return "unknown"
        if is_hinged != (joint.type == "revolute") or joint.axis @ self.axis < math.cos(
            math.radians(5)
        ):
            return "wrong joint"
        error_m = np.cross(joint.origin_m - self.hinge_m, self.axis) if is_hinged else 0
        return "correct" if np.linalg.norm(error_m) < 0.03 else "wrong joint"


def _make_handle(kind: str, size_m: np.ndarray, side: int, random: Generator) -> list[Box]:
    """Return a bar or a knob and its posts, relative to the centre of a front of `size_m`."""
    half_m, standoff_m = size_m / 2, random.uniform(0.028, 0.04)
    handle_m = np.array([0.014, 0.012, 0.014])
    x_m, z_m, long_axis = 0.0, half_m[1] - 0.05, 0
    if kind in ("door", "ajar door"):
        x_m, long_axis = -side * (half_m[0] - random.uniform(0.03, 0.06)), 2
        z_m = random.uniform(-1, 1) * (half_m[1] - 0.1)
    elif "drawer" in kind:
        x_m, z_m = side * 0.6 * half_m[0] * ("knobs" in kind), z_m * random.integers(2)
    if "knobs" in kind or random.random() < 0.3:
        handle_m[::2], post_offsets_m = random.uniform(0.025, 0.035), [0.0]
    else:
        handle_m[long_axis] = random.uniform(0.1, 0.16)
        post_offsets_m = [-0.4 * handle_m[long_axis], 0.4 * handle_m[long_axis]]
    posts_m = np.array([x_m, -standoff_m / 2, z_m]) + np.outer(post_offsets_m, np.eye(3)[long_axis])
    posts = [make_box(center_m, (0.01, standoff_m, 0.01)) for center_m in posts_m]
    return [make_box((x_m, -standoff_m, z_m), handle_m), *posts]


def sample_cabinet_scene(seed: int, camera: Camera = WIDE_CAMERA) -> CabinetScene:
    """Return a front with up to two neighbours beside it and one above, from a random view."""
    random, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    side, gap_m = int(random.choice([-1, 1])), random.uniform(0.003, 0.005)
    size_m = random.uniform((0.35, 0.12), (0.6, 0.25))
    if "drawer" not in kind:
        size_m = random.uniform((0.28, 0.35), (0.5, 0.65))
    center_m = np.array([0, 0, _BASE_M + size_m[1] / 2])
    slab_m = np.array([size_m[0] - gap_m, _THICKNESS_M, size_m[1] - gap_m])
    offsets = [(0, 0), *((x, 0) for x in (-1, 1) if random.random() < 0.6), (0, 1)]
    offsets_m = [np.array([x * size_m[0], _THICKNESS_M / 2, z * size_m[1]]) for x, z in offsets]
    fronts = [make_box(center_m + offset_m, slab_m) for offset_m in offsets_m]
    low_m, high_m = (function(offsets_m, axis=0) for function in (np.min, np.max))
    carcass_m = high_m - low_m + np.array([size_m[0], 0.4, size_m[1]])
    # It is 1 mm behind the fronts' faces, so that a gap is dark from any side, as a shadow is.
    carcass = make_box(center_m + (low_m + high_m) / 2 * (1, 0, 1) + (0, 0.201, 0), carcass_m)
    handle = [
        make_box(box.center_m + center_m, box.size_m)
        for box in _make_handle(kind, size_m, side, random)
    ]
    axis, hinge_m = np.array([0.0, 0, side]), center_m + np.array([side * size_m[0] / 2, 0, 0])
    if kind == "flap":
        axis, hinge_m = np.array([1.0, 0, 0]), np.array([0, 0, _BASE_M])
    elif "drawer" in kind:
        axis, hinge_m = np.array([0, -1.0, 0]), None
    elif kind == "ajar door":
        rotation = Rotation.from_rotvec(axis * random.uniform(0.1, 0.6)).as_matrix()
        fronts[0], *handle = (
            Box(hinge_m + rotation @ (box.center_m - hinge_m), box.size_m, rotation)
            for box in (fronts[0], *handle)
        )
    pose = make_camera_pose(
        random.uniform(0, 35), random.uniform(0.5, 1.1), random.normal(0, 0.06, 3)
    )
    pose[:3] = Rotation.from_euler("z", random.uniform(-0.55, 0.55)).as_matrix() @ pose[:3]
    pose[:3, 3] += (center_m + handle[0].center_m) / 2
    obstacles = [*fronts, carcass, *handle[1:]]
    scene = ObstacleScene(handle[0], obstacles, pose, camera, random.choice([0, 0.05]), seed=seed)
    # A segmenter often returns the whole cabinet, and a detector may confuse doors with drawers.
    masked_count = len(fronts) if random.random() < 0.4 else 1
    true_name, other_name = ("drawer", "door") if "drawer" in kind else ("door", "drawer")
    name = random.choice([true_name, "cabinet", other_name], p=[0.6, 0.3, 0.1])
    return CabinetScene(kind, str(name), scene, len(fronts), masked_count, axis, hinge_m)

"""The arm's interface and its paths, for tasks.py.

Poses are matrices [4, 4] in the node's `target_frame`, which is the arm's base, with +Z up.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from builtin_interfaces.msg import Time
from client import compute_rotation_matrix
from geometry_msgs.msg import Quaternion
from pick_and_place import get_position_m
from tokag_ros.msg import Articulation, Grasp

APPROACH_M = 0.1  # the length of the straight approach that the node has checked
LIFT_M = 0.22  # the height above a grasp at which the gripper travels
PULL_M, SWING_RAD = 0.13, math.radians(40)  # how far a drawer and a door are opened
TOLERANCE_M, TOLERANCE_RAD = 0.003, 0.04


class Robot(Protocol):
    """The gripper's frame is that of a Grasp message. A path is a sequence of straight moves."""

    def get_gripper_pose(self) -> np.ndarray: ...

    def get_camera_pose(self) -> np.ndarray: ...

    def get_gripper_width_m(self) -> float: ...

    def wait_for_frame(self) -> Time:
        """Return the stamp of an image that was taken after the last move."""

    def is_reachable(self, path: Sequence[np.ndarray]) -> bool: ...

    def move_gripper(self, path: Sequence[np.ndarray]) -> bool:
        """Block until `path` is completed. Returns False, without moving, if it is unreachable."""

    def move_home(self) -> None:
        """Move the joints to a configuration that is far from their limits and the table."""

    def servo_gripper(self, pose: np.ndarray, width_m: float) -> None:
        """Move toward `pose` and the opening `width_m` for one frame period."""

    def open_gripper(self, width_m: float) -> None: ...

    def close_gripper(self) -> None: ...


def translate_pose(pose: np.ndarray, offset_m: Any) -> np.ndarray:
    translated = pose.copy()
    translated[:3, 3] += offset_m
    return translated


def to_array(vector: Any) -> np.ndarray:
    return np.array([vector.x, vector.y, vector.z])


def list_grasp_poses(
    grasps: Iterable[Grasp], current: np.ndarray
) -> list[tuple[np.ndarray, float]]:
    """Return each grasp's pose and its half turn about +Z, the nearer first, with its width."""
    poses = []
    for grasp in grasps:
        pose = translate_pose(np.eye(4), get_position_m(grasp.pose))
        pose[:3, :3] = compute_rotation_matrix(grasp.pose.pose.orientation)
        signs = (1, -1) if pose[:3, 0] @ current[:3, 0] > 0 else (-1, 1)
        poses += [(pose * (sign, sign, 1, 1), grasp.width) for sign in signs]
    return poses


def build_approach_path(pose: np.ndarray) -> list[np.ndarray]:
    start = translate_pose(pose, -APPROACH_M * pose[:3, 2])
    return [translate_pose(start, (0, 0, LIFT_M - APPROACH_M)), start, pose]


def build_lift_path(pose: np.ndarray) -> list[np.ndarray]:
    return [translate_pose(pose, (0, 0, LIFT_M))]


def build_drop_path(position_m: np.ndarray, pose: np.ndarray) -> list[np.ndarray]:
    """Lift from `pose`, then move to `position_m` while turning with the arm's base."""
    angle_rad = math.atan2(position_m[1], position_m[0]) - math.atan2(pose[1, 3], pose[0, 3])
    turned = build_rotation(np.array([0.0, 0, 1]), angle_rad) @ pose
    return [*build_lift_path(pose), translate_pose(turned, position_m - turned[:3, 3])]


def build_rotation(axis: np.ndarray, angle_rad: float) -> np.ndarray:
    x, y, z = (math.sin(angle_rad / 2) * axis).tolist()
    rotation = np.eye(4)
    rotation[:3, :3] = compute_rotation_matrix(Quaternion(x=x, y=y, z=z, w=math.cos(angle_rad / 2)))
    return rotation


def build_opening_path(articulation: Articulation, pose: np.ndarray) -> list[np.ndarray]:
    """Move the gripper's `pose` with a drawer or a door."""
    axis, origin_m = to_array(articulation.axis), to_array(articulation.origin_m)
    if articulation.type == Articulation.PRISMATIC:
        return [translate_pose(pose, PULL_M * axis)]
    return [
        translate_pose(build_rotation(axis, angle_rad) @ translate_pose(pose, -origin_m), origin_m)
        for angle_rad in np.linspace(0, SWING_RAD, 11)[1:]
    ]


def build_view_pose(center_m: np.ndarray, view: Sequence[float]) -> np.ndarray:
    """Return the optical frame's pose. `view` is a heading and a pitch in degrees, and a range."""
    heading, pitch = np.radians(view[:2])
    right = np.array([math.sin(heading), -math.cos(heading), 0])
    forward = math.cos(pitch) * np.cross((0, 0, 1), right) - (0, 0, math.sin(pitch))
    pose = translate_pose(np.eye(4), center_m - view[2] * forward)
    pose[:3, :3] = np.column_stack([right, np.cross(forward, right), forward])
    return pose


def compute_servo_target(pose: np.ndarray, current: np.ndarray) -> np.ndarray | None:
    """Return the start of the approach to `pose` until the gripper is on its line, then `pose`.

    Returns None on arrival.
    """
    error = np.linalg.solve(pose, current)
    rotation_error_rad = np.abs(error[:3, :3] - np.eye(3)).max()
    if math.hypot(*error[:2, 3]) > TOLERANCE_M or rotation_error_rad > TOLERANCE_RAD:
        return build_approach_path(pose)[1]
    return pose if abs(error[2, 3]) > TOLERANCE_M else None

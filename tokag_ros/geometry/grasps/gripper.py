"""The geometry of a parallel gripper, and a grasp pose for it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tokag_ros.arrays import FloatArray
from tokag_ros.geometry.pose import compute_quaternion_xyzw

APPROACH_DISTANCE_M = 0.10  # the default of `Gripper.approach_distance_m`
FINGER_EDGE_COUNT = 24  # the first edges from `compute_gripper_edges`
_MAX_SIZE_M = 0.5


@dataclass(frozen=True)
class Gripper:
    """Two box-shaped fingers on a box-shaped palm. The axes are a `Grasp`'s."""

    opening_m: float = 0.085  # the maximum distance between the fingers
    finger_length_m: float = 0.04  # along Z
    finger_width_m: float = 0.02  # along X
    finger_thickness_m: float = 0.01  # along Y
    palm_length_m: float = 0.06  # along Z
    palm_width_m: float = 0.05  # along X
    palm_span_m: float = 0.11  # along Y
    approach_distance_m: float = APPROACH_DISTANCE_M  # of the checked straight approach along +Z

    def __post_init__(self) -> None:
        for name, size_m in dataclasses.asdict(self).items():
            if not (math.isfinite(size_m) and 0 < size_m <= _MAX_SIZE_M):
                raise ValueError(
                    f"the gripper's {name} must be above 0 and at most {_MAX_SIZE_M} meters, "
                    f"not {size_m}"
                )

    def get_finger_box(self, width_m: float) -> FloatArray:
        """Return [2, 3]: the minimum and maximum corner of the +Y finger at opening `width_m`."""
        x, y = self.finger_width_m / 2, width_m / 2
        return np.array([[-x, y, -self.finger_length_m], [x, y + self.finger_thickness_m, 0]])

    def get_palm_box(self) -> FloatArray:
        """Return [2, 3]: the minimum and maximum corner of a palm that covers the open fingers."""
        x = max(self.palm_width_m, self.finger_width_m) / 2
        y = max(self.palm_span_m / 2, self.opening_m / 2 + self.finger_thickness_m)
        z = -self.finger_length_m
        return np.array([[-x, -y, z - self.palm_length_m], [x, y, z]])

    def get_swept_palm_box(self) -> FloatArray:
        """Return [2, 3]: the box that the palm sweeps, which contains the fingers' approach."""
        return self.get_palm_box() - np.array([[0, 0, self.approach_distance_m], [0, 0, 0]])

    @property
    def reach_m(self) -> float:
        """An upper bound of the swept palm's distance from the grasp's origin."""
        return self.approach_distance_m + float(np.linalg.norm(self.get_palm_box()[0]))


@dataclass(frozen=True, eq=False)
class Grasp:
    """The origin is midway between the fingertips, +Z is the approach and Y the closing line."""

    position_m: FloatArray  # [3]
    rotation: FloatArray  # [3, 3]; the columns are the grasp's axes
    width_m: float  # the opening while approaching
    score: float  # from 0 to 1; a rank, not a probability

    @property
    def quaternion_xyzw(self) -> FloatArray:
        return compute_quaternion_xyzw(self.rotation)

    def transform(self, matrix_4x4: ArrayLike) -> Grasp:
        """Return the grasp in the frame that `matrix_4x4` maps points into."""
        matrix = np.asarray(matrix_4x4, dtype=float)
        return dataclasses.replace(
            self,
            position_m=matrix[:3, :3] @ self.position_m + matrix[:3, 3],
            rotation=matrix[:3, :3] @ self.rotation,
        )


def compute_gripper_edges(grasp: Grasp, gripper: Gripper) -> FloatArray:
    """Return [36, 2, 3] edges of the open fingers, then the palm, in `grasp`'s parent frame."""
    finger = gripper.get_finger_box(grasp.width_m)
    corners = list(itertools.product((0, 1), repeat=3))
    edges = [pair for pair in itertools.combinations(corners, 2) if math.dist(*pair) == 1]
    boxes = (finger, finger * [1, -1, 1], gripper.get_palm_box())
    segments_m = np.concatenate([np.where(edges, high, low) for low, high in boxes])
    return segments_m @ grasp.rotation.T + grasp.position_m

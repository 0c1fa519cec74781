"""The space in which a target may lie: inside the robot's workspace, and outside its links."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokag_ros.arrays import FloatArray, Mask


@dataclass(frozen=True, eq=False)
class Capsule:
    """The points within `radius_m` of a line segment. Equal ends make a sphere."""

    start_m: FloatArray  # [3]
    end_m: FloatArray  # [3]
    radius_m: float

    def contains(self, points_m: FloatArray) -> Mask:
        """Return [N] for `points_m` [N, 3]."""
        offsets_m, segment_m = points_m - self.start_m, self.end_m - self.start_m
        fractions = (offsets_m @ segment_m / max(segment_m @ segment_m, 1e-12)).clip(0, 1)
        offsets_m -= fractions[:, None] * segment_m
        return np.asarray(np.einsum("ij,ij->i", offsets_m, offsets_m) < self.radius_m**2)


@dataclass(frozen=True, eq=False)
class TargetSpace:
    """`capsules`, and the points that the methods take, are in the camera's optical frame."""

    capsules: Sequence[Capsule]
    workspace_m: FloatArray | None  # [2, 3], a box's minimum and maximum in a frame of its own
    workspace_pose: FloatArray  # [4, 4], from that frame to the optical frame

    def is_in_robot(self, points_m: FloatArray) -> Mask:
        """Return [N]: whether each of `points_m` [N, 3] is inside a capsule."""
        is_inside = np.zeros(len(points_m), bool)
        for capsule in self.capsules:
            is_inside |= capsule.contains(points_m)
        return is_inside

    def contains(self, points_m: FloatArray) -> Mask:
        """Return [N]: whether each of `points_m` [N, 3] may be a target."""
        is_allowed = ~self.is_in_robot(points_m)
        if self.workspace_m is not None:
            local_m = (points_m - self.workspace_pose[:3, 3]) @ self.workspace_pose[:3, :3]
            is_allowed &= ((local_m >= self.workspace_m[0]) & (local_m <= self.workspace_m[1])).all(
                1
            )
        return is_allowed

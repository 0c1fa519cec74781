"""An oriented 3D bounding box, and its fit to points above a plane."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from tokag_ros.arrays import FloatArray
from tokag_ros.geometry.pose import compute_quaternion_xyzw


@dataclass(frozen=True, eq=False)
class OrientedBox:
    """+Z points up from the supporting surface, and +X is along the longer horizontal side."""

    position_m: FloatArray  # [3], the center
    rotation: FloatArray  # [3, 3]; the columns are the box's axes
    extent_m: FloatArray  # [3], the size along those axes
    radius_m: float = math.nan  # of the cylinder around +Z that encloses the fitted points

    @property
    def quaternion_xyzw(self) -> FloatArray:
        return compute_quaternion_xyzw(self.rotation)

    def transform(self, matrix_4x4: ArrayLike) -> OrientedBox:
        """Return the box after the rigid transform `matrix_4x4`."""
        matrix = np.asarray(matrix_4x4, float)
        position_m = matrix[:3, :3] @ self.position_m + matrix[:3, 3]
        rotation = matrix[:3, :3] @ self.rotation
        return dataclasses.replace(self, position_m=position_m, rotation=rotation)

    def compute_corners_m(self) -> FloatArray:
        """Return [8, 3]. The bits of a corner's index select its +X, +Y and +Z faces."""
        offsets_m = np.array(list(itertools.product((-0.5, 0.5), repeat=3))) * self.extent_m
        return np.asarray(self.position_m + offsets_m @ self.rotation.T)


def fit_oriented_box(points_m: FloatArray, up: FloatArray) -> OrientedBox:
    """Return the smallest box around `points_m` [N, 3] whose +Z is the unit vector `up`."""
    plane_axes = np.linalg.svd(up[None])[2][1:]  # [2, 3], orthonormal and normal to `up`
    _, (width_m, height_m), angle_deg = cv2.minAreaRect(
        (points_m @ plane_axes.T).astype(np.float32)
    )
    angle_rad = np.radians(angle_deg + 90 * (height_m > width_m))
    x_axis = np.array([np.cos(angle_rad), np.sin(angle_rad)]) @ plane_axes
    x_axis *= np.copysign(1, x_axis[0])  # toward the image's right
    rotation = np.column_stack([x_axis, np.cross(up, x_axis), up])
    local_m = points_m @ rotation
    low_m, high_m = local_m.min(axis=0), local_m.max(axis=0)
    center_m = (low_m + high_m) / 2
    radius_m = float(np.hypot(*(local_m - center_m).T[:2]).max())
    return OrientedBox(rotation @ center_m, rotation, high_m - low_m, radius_m)

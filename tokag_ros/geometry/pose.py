"""A pose on a part's surface, and the convention for its axes."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from tokag_ros.geometry.planes import compute_quantiles


@dataclass(frozen=True)
class AxisParameters:
    """Chosen by hand."""

    min_elongation: float = 1.3  # length per width; below it, noise determines the principal axis
    min_axis_points: int = 8
    extent_quantiles: tuple[float, float] = (0.005, 0.995)  # excludes outliers


_PARAMETERS = AxisParameters()


@dataclass(frozen=True, eq=False)
class Pose:
    """+Z points into the surface, +X along the part's long axis and toward the image's right."""

    position_m: NDArray[np.float64]  # [3]
    rotation: NDArray[np.float64]  # [3, 3]; the columns are the pose's axes
    extent_m: NDArray[np.float64]  # [3], the size of the visible part along those axes
    points_m: NDArray[np.float32]  # [N, 3], the part's points, in the position's frame
    pixel: tuple[int, int]  # x, y of the position in the colour image
    position_source: Literal["depth", "plane"]
    orientation_source: Literal["surface", "viewing_ray"]
    is_on_front: bool = False  # of a door or a drawer, which may be flush with its surroundings

    @property
    def quaternion_xyzw(self) -> NDArray[np.float64]:
        return compute_quaternion_xyzw(self.rotation)

    def transform(self, matrix_4x4: ArrayLike) -> Pose:
        """Return the pose and its points after the rigid transform `matrix_4x4`."""
        matrix = np.asarray(matrix_4x4, dtype=float)
        rotation, translation = matrix[:3, :3], matrix[:3, 3]
        return dataclasses.replace(
            self,
            position_m=rotation @ self.position_m + translation,
            rotation=rotation @ self.rotation,
            points_m=(self.points_m @ rotation.T + translation).astype(np.float32),
        )


def compute_quaternion_xyzw(rotation: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert [3, 3] or [N, 3, 3] to unit quaternions x, y, z, w with w >= 0; NaN stays NaN."""
    is_finite = np.isfinite(rotation).all(axis=(-2, -1))[..., None]  # else SciPy raises LinAlgError
    rotations = Rotation.from_matrix(np.where(is_finite[..., None], rotation, np.eye(3)))
    return np.where(is_finite, rotations.as_quat(canonical=True), np.nan)


def compute_axes_and_extent(
    inward_normal: NDArray[np.float64], points_m: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return a rotation [3, 3] and the extent [3] of `points_m` [N, 3] along its axes.

    +Z is `inward_normal`, and +X is the principal axis of `points_m` in the tangent plane.
    """
    z = inward_normal / np.linalg.norm(inward_normal)
    # The default +X is the camera's +X projected onto the tangent plane, or +Y if that vanishes.
    reference = np.eye(3)[0 if abs(z[0]) < 1 - 1e-9 else 1]
    x = reference - z * (reference @ z)
    x /= np.linalg.norm(x)
    cross_z = np.array([[0, -z[2], z[1]], [z[2], 0, -z[0]], [-z[1], z[0], 0]])
    if len(points_m) >= _PARAMETERS.min_axis_points:
        tangents = np.array([x, cross_z @ x])
        offsets_m = tangents @ points_m.T
        offsets_m -= offsets_m.mean(axis=1, keepdims=True)
        variances, directions = np.linalg.eigh(offsets_m @ offsets_m.T)
        if variances[1] > _PARAMETERS.min_elongation**2 * variances[0]:
            x = directions[:, 1] @ tangents
            x *= np.sign(x[0] if abs(x[0]) > 1e-9 else x[1]) or 1.0
    rotation = np.column_stack([x, cross_z @ x, z])
    return rotation, compute_extent_m(rotation, points_m)


def compute_extent_m(
    rotation: NDArray[np.float64], points_m: NDArray[np.floating]
) -> NDArray[np.float64]:
    """Return the size [3] of `points_m` [N, 3] along the axes of `rotation`, without outliers."""
    rows_m = rotation.T @ points_m.T
    return np.ptp([compute_quantiles(row_m, _PARAMETERS.extent_quantiles) for row_m in rows_m], 1)

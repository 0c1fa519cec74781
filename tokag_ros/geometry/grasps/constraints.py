"""A request's constraints on grasps: the approach direction, and the parts to leave free."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.geometry.grasps.gripper import Gripper
from tokag_ros.geometry.grasps.workspace import GraspWorkspace
from tokag_ros.geometry.masks import find_nearest_values


@dataclass(frozen=True)
class ConstraintParameters:
    """Chosen by hand."""

    default_max_approach_angle_rad: float = math.pi / 6
    avoided_clearance_m: float = 0.01  # covers the error of a part mask's boundary
    avoided_voxel_m: float = 0.004  # one point of an avoided part is kept in each voxel


_PARAMETERS = ConstraintParameters()
AVOIDED_CLEARANCE_M = _PARAMETERS.avoided_clearance_m


@dataclass(frozen=True)
class ApproachCone:
    """The directions that a grasp's +Z may have. Construct it with `parse`."""

    direction: tuple[float, ...]  # a unit vector in the camera's optical frame
    max_angle_rad: float

    @classmethod
    def parse(
        cls, approach: Sequence[float] | FloatArray, max_approach_angle: float | None = None
    ) -> ApproachCone:
        """Normalize `approach` [3]. Raises ValueError for an invalid direction or angle."""
        direction = _convert_to_floats(approach, (3,))
        if not 0 < (length := math.hypot(*direction)) < math.inf:
            raise ValueError(f"approach must be 3 finite numbers, not all zero: {approach!r}")
        if max_approach_angle is None:
            max_approach_angle = _PARAMETERS.default_max_approach_angle_rad
        angle_rad = float(_convert_to_floats(max_approach_angle, ()))
        if not 0 < angle_rad <= float(np.float32(math.pi)):  # a float32 field rounds pi up
            raise ValueError(
                f"max_approach_angle must be in radians, above 0 and at most pi: "
                f"{max_approach_angle!r}"
            )
        return cls(tuple((direction / length).tolist()), angle_rad)

    def compute_angles_rad(self, directions: FloatArray) -> FloatArray:
        """Return the angle of each of the unit `directions` [..., 3] from the cone's axis."""
        chord = np.linalg.norm(directions - np.array(self.direction), axis=-1)
        return 2 * np.arcsin(np.minimum(chord / 2, 1))


def sample_avoided_points(workspace: GraspWorkspace, avoided_mask: Mask) -> FloatArray:
    """Return [3, N] points of `avoided_mask`, which has the color image's size.

    A transparent or unmeasured part of the mask takes the depth of the object's nearest surface.
    """
    grid = workspace.grid
    is_known = workspace.surface_mask & workspace.object_mask
    depth_m = find_nearest_values(workspace.depth_m, is_known)[1]
    cells = np.flatnonzero(grid.sample_mask(avoided_mask) & grid.in_image)
    points_m = grid.unproject_cells(cells, depth_m)
    voxels = np.floor(points_m / _PARAMETERS.avoided_voxel_m).astype(np.int64)
    return points_m[:, np.unique([1, 1 << 20, 1 << 40] @ voxels, return_index=True)[1]]


def check_avoided_clearance(
    points_m: FloatArray,
    position_m: FloatArray,
    rotation: FloatArray,
    width_m: FloatArray,
    gripper: Gripper,
) -> Mask:
    """Return [N]: whether each grasp stays `AVOIDED_CLEARANCE_M` from all of `points_m` [3, P].

    That applies to the palm, the fingers, and the space between them, which they close over.
    """
    local_m = rotation.transpose(0, 2, 1) @ (points_m - position_m[..., None])
    x_m, y_m, z_m = local_m.transpose(1, 0, 2)
    margin_m = AVOIDED_CLEARANCE_M + _PARAMETERS.avoided_voxel_m
    x_m, y_m = np.abs(x_m) - margin_m, np.abs(y_m) - margin_m
    is_near = np.zeros(len(position_m), bool)
    for box_m, y_offset_m in (
        (gripper.get_finger_box(0), width_m[:, None] / 2),
        (gripper.get_palm_box(), 0),
    ):
        # A box is open toward -Z, so that it includes the approach.
        is_inside = (x_m < box_m[1, 0]) & (y_m < box_m[1, 1] + y_offset_m)
        is_near |= (is_inside & (z_m < box_m[1, 2] + margin_m)).any(axis=1)
    return ~is_near


def _convert_to_floats(values: ArrayLike, shape: tuple[int, ...]) -> FloatArray:
    """Return `values` as floats, or NaN if they are not numbers of `shape`."""
    try:
        array = np.asarray(values)
    except ValueError:  # a ragged list
        return np.full(shape, np.nan)
    is_valid = array.shape == shape and array.dtype.kind in "iuf"
    return array.astype(float) if is_valid else np.full(shape, np.nan)

"""The joint of a door or a drawer, from the position of its handle on its panel.

A door's handle is near the side opposite its hinge, and a drawer's is centred. A handle at the
middle of the top edge fits a drawer, a flap and a door with either hinge, so it decides nothing.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tokag_ros.arrays import FloatArray
from tokag_ros.geometry.fronts import Panel, is_protruding
from tokag_ros.geometry.pose import Pose

JointType = Literal["unknown", "prismatic", "revolute"]
FrontKind = Literal["door", "drawer", "furniture"]  # the last may have either


@dataclass(frozen=True)
class JointParameters:
    """Chosen by hand, from common furniture. An offset is the handle's from the panel's centre."""

    max_tilt_rad: float = math.radians(10)  # of a panel's sides, from the vertical
    max_handle_edge_m: float = 0.12  # from a door's free edge
    min_door_offset: float = 0.25  # over the width
    min_door_width_m: float = 0.18
    min_door_aspect: float = 0.8  # height over width; a lower panel may be a drawer with two knobs
    min_bar_excess_m: float = 0.04  # of a handle's height over its width; no drawer has such a bar
    max_centered_offset: float = 0.12  # over the panel's size
    max_drawer_aspect: float = 0.65  # a panel between the two aspects may be either
    min_drawer_height_m: float = 0.06
    max_drawer_height_m: float = 0.4
    arrow_length_m: float = 0.12  # for drawing


_PARAMETERS = JointParameters()


@dataclass(frozen=True, eq=False)
class Articulation:
    """The motion of an action: a translation along `axis`, or a right-handed rotation about it.

    If `type` is "unknown", `axis` and `origin_m` are None, and `why_unknown` gives the cause.
    """

    type: JointType
    direction: FloatArray  # [3], of unit length, in which the pose first moves
    axis: FloatArray | None = None  # [3], of unit length
    origin_m: FloatArray | None = None  # [3], the point of the axis that is nearest the pose
    why_unknown: str = ""

    def transform(self, matrix_4x4: ArrayLike) -> Articulation:
        """Return the articulation after the rigid transform `matrix_4x4`."""
        matrix = np.asarray(matrix_4x4, dtype=float)
        rotation, translation_m = matrix[:3, :3], matrix[:3, 3]
        return dataclasses.replace(
            self,
            direction=rotation @ self.direction,
            axis=None if self.axis is None else rotation @ self.axis,
            origin_m=None if self.origin_m is None else rotation @ self.origin_m + translation_m,
        )

    def reverse(self) -> Articulation:
        """Return the opposite motion."""
        axis = None if self.axis is None else -self.axis
        return dataclasses.replace(self, direction=-self.direction, axis=axis)

    def compute_segments_m(self, position_m: FloatArray) -> FloatArray:
        """Return [N, 2, 3]: the first motion of `position_m` [3], then a hinge if there is one."""
        length_m = _PARAMETERS.arrow_length_m
        segments_m = [(position_m, position_m + length_m * self.direction)]
        if self.type == "revolute":
            assert self.axis is not None and self.origin_m is not None
            half_m = length_m * self.axis
            segments_m.append((self.origin_m - half_m, self.origin_m + half_m))
        return np.array(segments_m)

    def as_json(self) -> dict[str, Any]:
        return {
            "type": self.type,
            "axis": None if self.axis is None else self.axis.tolist(),
            "origin": None if self.origin_m is None else self.origin_m.tolist(),
            "direction": self.direction.tolist(),
            "why_unknown": self.why_unknown,
        }


def estimate_articulation(
    pose: Pose, plane: FloatArray, panel: Panel, kind: FrontKind, up: FloatArray | None = None
) -> Articulation:
    """Return the motion that pulls the handle at `pose` out of `plane`, in the optical frame.

    Without the unit vector `up`, the camera's X axis is taken to be level.
    """
    normal, max_tilt_rad = plane[:3], _PARAMETERS.max_tilt_rad
    if up is None:
        is_upright = abs(panel.axes[1, 0]) < math.sin(max_tilt_rad)
    else:
        is_upright = abs(panel.axes[1] @ up) > math.cos(max_tilt_rad)
    if not is_upright:
        return Articulation("unknown", normal, why_unknown="The front's sides are not vertical.")
    (left, right), (bottom, top) = panel.edges
    width_m, height_m = left.distance_m + right.distance_m, bottom.distance_m + top.distance_m
    max_height_m = bottom.max_distance_m + top.max_distance_m
    has_sides = left.is_confirmed and right.is_confirmed

    # The pose may be anywhere on a bar, and the part's mask may include the next door's handle.
    lows_m = np.array([-left.distance_m, -bottom.distance_m])
    sizes_m = np.array([width_m, height_m]).clip(1e-3)
    fractions = ((pose.points_m - panel.origin_m) @ panel.axes.T - lows_m) / sizes_m
    fractions = np.vstack(
        [fractions[(np.abs(fractions - 0.5) < 0.5).all(axis=1)], -lows_m / sizes_m]
    )
    bounds = np.quantile(fractions, (0.05, 0.95), axis=0)
    offsets = bounds.mean(axis=0) - 0.5
    handle_width_m, handle_height_m = (bounds[1] - bounds[0]) * sizes_m
    is_vertical_bar = handle_height_m > handle_width_m + _PARAMETERS.min_bar_excess_m
    is_centered = np.abs(offsets) < _PARAMETERS.max_centered_offset
    has_handle = is_protruding(pose.position_m, plane)
    is_low = (
        _PARAMETERS.min_drawer_height_m
        < max_height_m
        < min(_PARAMETERS.max_drawer_aspect * width_m, _PARAMETERS.max_drawer_height_m)
    )
    is_door = (
        has_handle
        and abs(offsets[0]) > _PARAMETERS.min_door_offset
        and (0.5 - abs(offsets[0])) * width_m < _PARAMETERS.max_handle_edge_m
        and width_m > _PARAMETERS.min_door_width_m
        and (is_vertical_bar or height_m > _PARAMETERS.min_door_aspect * width_m)
    )
    if is_door and has_sides and kind != "drawer":
        hinge_m = -left.distance_m if offsets[0] > 0 else right.distance_m
        origin_m = panel.origin_m + hinge_m * panel.axes[0]
        axis = np.cross(panel.origin_m - origin_m, normal) / abs(hinge_m)
        direction = np.cross(axis, pose.position_m - origin_m)
        return Articulation("revolute", direction / np.linalg.norm(direction), axis, origin_m)
    is_drawer = has_handle and has_sides and is_centered.all()
    if is_low and not is_door and (kind == "drawer" or (kind == "furniture" and is_drawer)):
        return Articulation("prismatic", normal, normal, pose.position_m)
    size = f"{width_m:.2f} m wide and {height_m:.2f} m high"
    if not has_handle:
        message = (
            "The depth shows no handle that stands out from the front. Move the camera closer."
        )
    elif not has_sides:
        message = (
            f"The front is at least {size}, and its sides are not both identified. Move the "
            "camera so that it shows the whole front."
        )
    else:
        message = (
            f"The front is {size}, with its handle {abs(offsets[0]) * width_m:.2f} m from the "
            f"middle of its width, which does not determine the joint of this {kind}."
        )
    return Articulation("unknown", normal, why_unknown=message)

"""Records what the arm grasps and what it collides with, from the simulation's ground truth."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import mujoco
import numpy as np

from tokag_ros.geometry.grasps.gripper import APPROACH_DISTANCE_M

_MIN_FORCE_N = 1.0


@dataclass(frozen=True)
class SurfacePoint:
    body_name: str
    position_m: np.ndarray  # [3], in that body's frame
    is_on_handle: bool  # whether the geom is a cabinet's handle


class ContactMonitor:
    """Every contact of the arm is a collision, except with the body that it grasped last."""

    def __init__(self, data: mujoco.MjData) -> None:
        self._data, model = data, data.model
        self._is_arm_geom = model.body_rootid[model.geom_bodyid] == model.body("panda_link0").id
        self._handle_material_id = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_MATERIAL, "handle")
        self.grasps: list[list[SurfacePoint]] = []  # the contacts with each grasped body
        self.collisions: dict[str, np.ndarray] = {}  # the gripper's position at a first contact
        self._stage_positions_m: list[tuple[str, np.ndarray]] = []
        self._is_closed = False

    @property
    def grasped_name(self) -> str | None:
        return self.grasps[-1][0].body_name if self.grasps else None

    @property
    def has_closed(self) -> bool:
        return bool(self._stage_positions_m)

    @property
    def is_released(self) -> bool:
        return self.has_closed and not self._is_closed

    def list_contacts(self) -> list[SurfacePoint]:
        """Return the points at which the arm touches other bodies, by descending force."""
        contacts, wrench, forces_n = self._data.contact, np.empty(6), {}
        is_arm = self._is_arm_geom[contacts.geom]
        for index in np.flatnonzero(is_arm.sum(axis=1) == 1):
            mujoco.mj_contactForce(self._data.model, self._data, index, wrench)
            forces_n[index] = wrench[0]
        return [
            self._locate_point(contacts.geom[index][~is_arm[index]][0], contacts.pos[index])
            for index in sorted(forces_n, key=forces_n.get, reverse=True)
            if forces_n[index] >= _MIN_FORCE_N
        ]

    def cast_camera_ray(self, position_m: np.ndarray) -> SurfacePoint:
        """Return the surface that the camera sees in the direction of `position_m` [3]."""
        model, origin_m = self._data.model, self._data.site("panda_camera").xpos
        direction, geom_id = position_m - origin_m, np.zeros(1, np.int32)
        visible_groups, hand_id = mujoco.MjvOption().geomgroup, model.body("panda_hand").id
        fraction = mujoco.mj_ray(
            model, self._data, origin_m, direction, visible_groups, True, hand_id, geom_id
        )
        return self._locate_point(geom_id[0], origin_m + fraction * direction)

    def record_contacts(self) -> None:
        for contact in self.list_contacts():
            if contact.body_name != self.grasped_name:
                self.collisions.setdefault(contact.body_name, self._get_gripper_position_m())

    @contextlib.contextmanager
    def record_grasp(self) -> Iterator[None]:
        """Enclose the closing of the fingers. The grasped body is that with the largest force."""
        earlier_names = set(self.collisions)
        yield
        self._is_closed = True
        self._stage_positions_m.append(("grasp", self._get_gripper_position_m()))
        if contacts := [item for item in self.list_contacts() if item.body_name != "table"]:
            name = contacts[0].body_name
            self.grasps.append([contact for contact in contacts if contact.body_name == name])
            if name not in earlier_names:
                self.collisions.pop(name, None)

    def record_release(self) -> None:
        if self._is_closed:
            self._stage_positions_m.append(("placement", self._get_gripper_position_m()))
        self._is_closed = False

    def get_collision_stage(self) -> str:
        """Return "grasp" or "placement" if the first collision was near one, or else "motion"."""
        collision_m = next(iter(self.collisions.values()))
        for stage, position_m in self._stage_positions_m:
            if math.dist(collision_m, position_m) <= APPROACH_DISTANCE_M:
                return stage
        return "motion"

    def _locate_point(self, geom_id: int, position_m: np.ndarray) -> SurfacePoint:
        geom = self._data.model.geom(geom_id)
        body = self._data.body(geom.bodyid[0])
        local_m = (position_m - body.xpos) @ body.xmat.reshape(3, 3)
        return SurfacePoint(body.name, local_m, 0 <= geom.matid[0] == self._handle_material_id)

    def _get_gripper_position_m(self) -> np.ndarray:
        return self._data.site("panda_gripper").xpos.copy()

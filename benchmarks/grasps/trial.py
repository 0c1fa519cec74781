"""Simulate one grasp: approach, close, lift and hold."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import mujoco
import numpy as np

from benchmarks.grasps.world import GRIP_FORCE_N, GRIPPER_GROUP, PART_GROUP, World
from tokag_ros.geometry.grasps import APPROACH_DISTANCE_M, Grasp

_LIFT_M = 0.2
_APPROACH_S, _CLOSE_S, _LIFT_S, _HOLD_S = 0.6, 0.8, 1.0, 2.0


@dataclass(frozen=True)
class Outcome:
    collided: bool  # the gripper touched anything before it began to close
    held: bool  # in the air after the hold, with most of each finger's force on the part


def simulate_grasp(world: World, grasp: Grasp) -> Outcome:
    """Execute `grasp`, which is in the world frame, on a copy of the simulation state."""
    model, data = world.model, copy.copy(world.data)
    data.mocap_pos[0], data.mocap_quat[0] = grasp.position_m, np.roll(grasp.quaternion_xyzw, 1)
    start_m, goal_m = np.array([0, 0, -APPROACH_DISTANCE_M]), np.zeros(3)
    data.joint("z").qpos = -APPROACH_DISTANCE_M
    data.joint("left").qpos = data.joint("right").qpos = grasp.width_m / 2

    def move_gripper(from_m: np.ndarray, to_m: np.ndarray, duration_s: float) -> Iterator[None]:
        for fraction in np.linspace(0, 1, round(duration_s / model.opt.timestep)):
            data.ctrl[:3] = from_m + (to_m - from_m) * (1 - np.cos(np.pi * fraction)) / 2
            mujoco.mj_step(model, data)
            yield

    on_gripper = model.geom_group == GRIPPER_GROUP
    contacts = [
        on_gripper[data.contact.geom].any() for _ in move_gripper(start_m, goal_m, _APPROACH_S)
    ]
    data.ctrl[3:] = -GRIP_FORCE_N
    mujoco.mj_step(model, data, round(_CLOSE_S / model.opt.timestep))
    list(move_gripper(goal_m, grasp.rotation[2] * _LIFT_M, _LIFT_S))
    held = _is_held_by_part(model, data)
    if held:
        mujoco.mj_step(model, data, round(_HOLD_S / model.opt.timestep))
        held = _is_held_by_part(model, data)
    return Outcome(bool(any(contacts)), held)


def _is_held_by_part(model: mujoco.MjModel, data: mujoco.MjData) -> bool:
    target, force = model.body("object0").id, np.empty(6)
    on_part_n = {model.body(name).id: 0.0 for name in ("left", "right")}
    for index, pair in enumerate(data.contact.geom):
        for own, other in (pair, pair[::-1]):
            if model.geom_bodyid[own] != target:
                continue
            if model.geom_group[other] != GRIPPER_GROUP:
                return False
            if model.geom_bodyid[other] in on_part_n:
                mujoco.mj_contactForce(model, data, index, force)
                sign = 1 if model.geom_group[own] == PART_GROUP else -1
                on_part_n[model.geom_bodyid[other]] += sign * force[0]
    return bool(min(on_part_n.values()) > 0)

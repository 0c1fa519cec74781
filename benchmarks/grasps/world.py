"""A table with objects on it and a gripper, in MuJoCo. A seed determines the scene."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import mujoco
import numpy as np
from numpy.random import Generator

from benchmarks.grasps.objects import OBJECT_FACTORIES, ObjectModel, format_numbers
from tokag_ros.geometry.grasps import Gripper

GRIP_FORCE_N = 70.0  # of each finger
_CLOSING_M_PER_S = 0.08
_FRICTION_RANGE = (0.5, 1.0)  # between a finger's pad and an object
_NEIGHBOR_COUNT_RANGE = (2, 5)
_NEIGHBOR_GAP_RANGE_M = (0.005, 0.06)
_SETTLING_S = 0.4
TABLE_GROUP, PART_GROUP, OTHER_GROUP, GRIPPER_GROUP = range(4)


@dataclass(frozen=True)
class World:
    kind: str
    is_alone: bool
    target: ObjectModel
    model: mujoco.MjModel
    data: mujoco.MjData  # at rest, with the gripper 5 m above the table

    @classmethod
    def from_seed(cls, seed: int, gripper: Gripper) -> World:
        random = np.random.default_rng([seed, 0])
        kind = list(OBJECT_FACTORIES)[seed % len(OBJECT_FACTORIES)]
        is_alone = seed // len(OBJECT_FACTORIES) % 2 == 0
        target = OBJECT_FACTORIES[kind](random)
        placements = [(target, np.zeros(2), random.uniform(0, 2 * math.pi))]
        neighbor_count = 0 if is_alone else random.integers(*_NEIGHBOR_COUNT_RANGE, endpoint=True)
        while len(placements) <= neighbor_count:
            placements += [sample_neighbor(placements, random)]
        model = mujoco.MjModel.from_xml_string(
            _build_mjcf(placements, gripper, random.uniform(*_FRICTION_RANGE))
        )
        data = mujoco.MjData(model)
        mujoco.mj_step(model, data, round(_SETTLING_S / model.opt.timestep))
        return cls(kind, is_alone, target, model, data)


def _compute_footprint(body: ObjectModel, position_m: np.ndarray, yaw: float) -> np.ndarray:
    low, high, half = body.footprint_m
    corners = np.array([[low, -half], [high, -half], [high, half], [low, half]])
    cos, sin = math.cos(yaw), math.sin(yaw)
    return (corners @ [[cos, sin], [-sin, cos]] + position_m).astype(np.float32)


def sample_neighbor(placements: list, random: Generator) -> tuple:
    """Return an object, position and yaw, at a random gap from the existing objects."""
    body = OBJECT_FACTORIES[random.choice(list(OBJECT_FACTORIES))](random)
    yaw, heading = random.uniform(0, 2 * math.pi, 2)
    outward = np.array([math.cos(heading), math.sin(heading)])
    footprints = [_compute_footprint(*placement) for placement in placements]
    for distance_m in np.arange(0.6, 0, -0.005):
        footprint = _compute_footprint(body, outward * distance_m, yaw)
        if any(cv2.intersectConvexConvex(footprint, other)[0] > 0 for other in footprints):
            break
    position_m = outward * (distance_m + 0.005 + random.uniform(*_NEIGHBOR_GAP_RANGE_M))
    return body, position_m, yaw


def _build_mjcf(placements: list, gripper: Gripper, friction: float) -> str:
    bodies = []
    for index, (body, position_m, yaw) in enumerate(placements):
        geoms = "".join(
            f'<geom {geom.attributes} mass="{geom.mass_kg}" '
            f'group="{PART_GROUP if geom.is_part and index == 0 else OTHER_GROUP}"/>'
            for geom in body.geoms
        )
        bodies.append(
            f'<body name="object{index}" pos="{format_numbers(*position_m, 0.0002)}" '
            f'euler="0 0 {yaw}"><freejoint/>{geoms}</body>'
        )

    def format_box(corners_m: np.ndarray, mass_kg: float) -> str:
        center, half = corners_m.mean(axis=0), np.abs(corners_m[1] - corners_m[0]) / 2
        return (
            f'<geom type="box" pos="{format_numbers(*center)}" size="{format_numbers(*half)}" '
            f'mass="{mass_kg}" group="{GRIPPER_GROUP}" contype="2" conaffinity="1" priority="2" '
            f'condim="4" friction="{friction} 0.002 0"/>'
        )

    fingers = "".join(
        f'<body name="{name}" gravcomp="1"><joint name="{name}" type="slide" axis="0 {side} 0" '
        f'range="0 {gripper.opening_m / 2}" damping="{GRIP_FORCE_N / _CLOSING_M_PER_S}" '
        f'armature="1"/>{format_box(gripper.get_finger_box(0) * [1, side, 1], 0.05)}</body>'
        for name, side in (("left", 1), ("right", -1))
    )
    slides = "".join(
        f'<joint name="{name}" type="slide" axis="{format_numbers(*axis)}"/>'
        for name, axis in zip("xyz", np.eye(3), strict=True)
    )
    arm = "".join(
        f'<position joint="{name}" kp="20000" kv="300" forcerange="-150 150"/>' for name in "xyz"
    )
    return f"""
    <mujoco>
      <compiler angle="radian"/>
      <option timestep="0.002" integrator="implicitfast" cone="elliptic" impratio="10"
              noslip_iterations="2"/>
      <default><geom solref="0.005 1" solimp="0.95 0.99 0.001"/></default>
      <worldbody>
        <geom type="plane" size="2 2 0.1" group="{TABLE_GROUP}" priority="1" condim="6"
              friction="0.4 0.002 0.0005"/>
        {"".join(bodies)}
        <body name="goal" mocap="true" pos="0 0 5">
          <body name="palm" gravcomp="1">{slides}{format_box(gripper.get_palm_box(), 0.8)}{fingers}
        </body>
        </body>
      </worldbody>
      <equality><joint joint1="left" joint2="right" solref="0.005 1"/></equality>
      <actuator>{arm}<motor joint="left"/><motor joint="right"/></actuator>
    </mujoco>"""

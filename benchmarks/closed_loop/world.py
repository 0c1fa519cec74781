"""The room, the table and the Panda arm with its wrist camera, in MuJoCo.

The world frame is the arm's base, and the table's top is z = 0.
"""

from __future__ import annotations

import copy
import math
from pathlib import Path

import cv2
import mujoco
import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from benchmarks.closed_loop.objects import ObjectInstance
from benchmarks.grasps.objects import format_numbers
from benchmarks.grasps.sensor import CAMERA
from benchmarks.grasps.world import GRIP_FORCE_N

HOME_JOINTS_RAD = np.array([0, -0.8, 0, -2.0, 0, 1.6, math.pi / 4])
DROP_POSITION_M = np.array([0.15, 0.68, 0.3])  # beyond the table's edge
_CAMERA_POSITION_M = (0.05, 0, 0.04)  # in the hand's frame
_CAMERA_TILT_RAD = math.radians(12)  # toward the fingertips, which are then just in view
_FINGERTIP_M = 0.1124  # along the hand's Z
_SETTLING_S = 0.6
_REST_S, _MAX_DRIFT_M = 2.0, 0.003
_SURFACE_COLORS_RGB = ((200, 160, 115), (140, 95, 60), (200, 196, 188), (130, 135, 140))


def load_arm(menagerie_directory: Path) -> mujoco.MjSpec:
    """Return the Panda with the sites `gripper` (a Grasp's frame) and `camera` (optical frame)."""
    path = (menagerie_directory / "franka_emika_panda/panda.xml").resolve(strict=True)
    spec = mujoco.MjSpec.from_file(str(path))
    spec.delete(spec.key("home"))
    for body in spec.bodies:
        body.gravcomp = 1
    hand = spec.body("hand")
    hand.add_site(name="gripper", pos=(0, 0, _FINGERTIP_M), group=4)
    optical = Rotation.from_euler("YZ", (-_CAMERA_TILT_RAD, math.pi / 2))
    pose = {"pos": _CAMERA_POSITION_M, "quat": optical.as_quat(scalar_first=True)}
    hand.add_site(name="camera", group=4, **pose)
    # The housing lies inside the near clipping plane.
    hand.add_geom(
        type=mujoco.mjtGeom.mjGEOM_BOX, size=(0.045, 0.012, 0.01), rgba=(0.2, 0.2, 0.2, 1), **pose
    )
    hand.add_camera(
        name="wrist",
        pos=_CAMERA_POSITION_M,
        quat=(optical * Rotation.from_euler("x", math.pi)).as_quat(scalar_first=True),
        fovy=math.degrees(2 * math.atan(CAMERA.height / 2 / CAMERA.fy)),
    )
    # Menagerie's gripper exerts under 2 N. This one takes a finger's position, in metres.
    gripper = spec.actuator("actuator8")
    gripper.set_to_position(kp=10_000)
    gripper.ctrlrange, gripper.forcerange = (-0.02, 0.04), (-2 * GRIP_FORCE_N, 2 * GRIP_FORCE_N)
    for side, joint_name in (("left", "finger_joint1"), ("right", "finger_joint2")):
        spec.joint(joint_name).damping[0], spec.joint(joint_name).armature = 300, 1
        for geom in spec.body(f"{side}_finger").geoms:
            geom.priority, geom.condim, geom.friction = 2, 4, (0.8, 0.005, 0)
            geom.solref, geom.solimp[:2] = (0.005, 1), (0.95, 0.99)
    return spec


def _add_wood_material(
    spec: mujoco.MjSpec, name: str, color: np.ndarray, random: Generator
) -> None:
    grain = sum(
        cv2.resize(random.standard_normal(shape), (512, 512), interpolation=cv2.INTER_CUBIC)
        for shape in ((24, 3), (96, 6), (256, 24))
    )
    pixels = np.clip(color * (1 + 0.03 * grain[..., None]), 0, 255).astype(np.uint8)
    texture = spec.add_texture(
        name=name, type=mujoco.mjtTexture.mjTEXTURE_CUBE, width=512, height=6 * 512, nchannel=3
    )
    texture.data = np.tile(pixels, (6, 1, 1)).tobytes()
    material = spec.add_material(name=name, specular=0.1)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name


def build_world(
    arm: mujoco.MjSpec, objects: list[ObjectInstance], furniture_mjcf: str, random: Generator
) -> mujoco.MjData:
    """Return the settled state, whose `model` has the camera `observer` for animations."""
    light_m = random.uniform((-0.9, -1.2, 1.8), (-0.2, 1.2, 2.2))
    spec = mujoco.MjSpec.from_string(f"""
    <mujoco>
      <compiler angle="radian"/>
      <option timestep="0.002" integrator="implicitfast" cone="elliptic" impratio="10"
              noslip_iterations="2"/>
      <statistic extent="1" center="0.5 0 0"/>
      <visual><map znear="0.02" zfar="10"/><quality shadowsize="2048" offsamples="0"/>
        <headlight ambient="0.45 0.45 0.45" diffuse="0.25 0.25 0.25" specular="0 0 0"/></visual>
      <default><geom solref="0.005 1" solimp="0.95 0.99 0.001" friction="0.5 0.005 0.001"/>
        <default class="decoration"><geom contype="0" conaffinity="0" mass="0"/></default></default>
      <worldbody>
        <light type="directional" pos="{format_numbers(*light_m)}" diffuse="0.45 0.45 0.42"
               dir="{format_numbers(*((0.5, 0, 0) - light_m))}"/>
        <camera name="observer" pos="0.6 -1.25 0.85" xyaxes="1 0.12 0 -0.05 0.42 0.91" fovy="45"/>
        <body name="table"><geom type="box" pos="0.6 -0.1 -0.02" size="0.8 0.55 0.02" condim="6"
                                 material="table"/></body>
        <geom type="plane" pos="0 0 -0.7" size="3 3 6" rgba="0.45 0.45 0.48 1" condim="6"/>
        <geom type="box" pos="1.5 0 0.5" size="0.02 3 1.2" rgba="0.85 0.84 0.8 1"/>
        <geom type="box" pos="0 1.6 0.5" size="3 0.02 1.2" rgba="0.85 0.84 0.8 1"/>
        <geom type="box" pos="-2.5 0 0.5" size="0.02 3 1.2" rgba="0.85 0.84 0.8 1"/>
      </worldbody>
      {"".join(item.build_mjcf() for item in objects)}{furniture_mjcf}
    </mujoco>""")
    for name, color in zip(
        ("table", "cabinet"), random.permutation(_SURFACE_COLORS_RGB), strict=False
    ):
        _add_wood_material(spec, name, color, random)
    spec.attach(arm.copy(), prefix="panda_", frame=spec.worldbody.add_frame())
    model = spec.compile()
    for item in objects:  # The hulls give the distribution of the mass.
        body = model.body(item.body_name)
        body.inertia *= item.scan.mass_kg / body.mass
        body.mass = item.scan.mass_kg
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    for index, angle_rad in enumerate(HOME_JOINTS_RAD):
        data.joint(f"panda_joint{index + 1}").qpos = data.ctrl[index] = angle_rad
    for index in (1, 2):
        data.joint(f"panda_finger_joint{index}").qpos = data.ctrl[-1] = 0.04
    mujoco.mj_step(model, data, round(_SETTLING_S / model.opt.timestep))
    return data


def is_at_rest(data: mujoco.MjData) -> bool:
    """Return whether no body moves by itself in a copy of `data`."""
    future = copy.copy(data)
    mujoco.mj_step(data.model, future, round(_REST_S / data.model.opt.timestep))
    return bool(np.abs(future.xipos - data.xipos).max() < _MAX_DRIFT_M)


def to_pose(position_m: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Return the matrix [4, 4] of a MuJoCo element's `xpos` [3] and `xmat` [9]."""
    return np.vstack([np.column_stack([rotation.reshape(3, 3), position_m]), (0, 0, 0, 1)])


def get_site_pose(data: mujoco.MjData, name: str) -> np.ndarray:
    return to_pose(data.site(name).xpos, data.site(name).xmat)

"""Tests the paths of examples/motion.py, which need neither a node nor a simulator."""

import importlib
import math
from pathlib import Path

import numpy as np
import pytest
from geometry_msgs.msg import Point, Vector3
from scipy.spatial.transform import Rotation
from tokag_ros.msg import Articulation, Grasp

DOWNWARD_POSE = np.array([[1, 0, 0, 0.5], [0, -1, 0, 0.1], [0, 0, -1, 0.02], [0, 0, 0, 1]])


@pytest.fixture
def motion(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("motion")


def test_door_path_rotates_gripper_about_hinge(motion):
    hinge_m = np.array([0.8, 0.3, 0.2])
    articulation = Articulation(
        type=Articulation.REVOLUTE, axis=Vector3(z=-1.0), origin_m=Point(x=0.8, y=0.3, z=0.2)
    )
    end_pose = motion.build_opening_path(articulation, DOWNWARD_POSE)[-1]
    rotation = Rotation.from_euler("z", -motion.SWING_RAD).as_matrix()
    assert end_pose[:3, 3] == pytest.approx(hinge_m + rotation @ (DOWNWARD_POSE[:3, 3] - hinge_m))
    assert end_pose[:3, :3] == pytest.approx(rotation @ DOWNWARD_POSE[:3, :3])


def test_drop_path_turns_gripper_with_the_base(motion):
    lifted, dropped = motion.build_drop_path(np.array([-0.1, 0.5, 0.3]), DOWNWARD_POSE)
    assert lifted[:3, 3] == pytest.approx((0.5, 0.1, 0.02 + motion.LIFT_M))
    assert dropped[:3, 3] == pytest.approx((-0.1, 0.5, 0.3))
    assert dropped[:3, 0] == pytest.approx((0, 1, 0))


def test_grasp_poses_start_with_half_turn_if_gripper_is_nearer_to_it(motion):
    half_turn = np.diag([-1.0, -1, 1, 1])
    poses = [pose for pose, _ in motion.list_grasp_poses([Grasp()], half_turn)]
    assert np.array(poses) == pytest.approx(np.array([half_turn, np.eye(4)]))


def test_view_pose_has_center_on_optical_axis_and_level_rows(motion):
    pose = motion.build_view_pose(np.array([0.5, 0.1, 0]), (40, 60, 0.6))
    assert np.linalg.solve(pose, [0.5, 0.1, 0, 1]) == pytest.approx([0, 0, 0.6, 1])
    assert pose[2, :3] == pytest.approx([0, -0.5, -math.sqrt(0.75)])


def test_servo_target_is_grasp_only_on_its_approach_line(motion):
    def compute_target(offset_m):
        current = motion.translate_pose(DOWNWARD_POSE, offset_m)
        return motion.compute_servo_target(DOWNWARD_POSE, current)

    assert compute_target((0.01, 0, 0.05))[:3, 3] == pytest.approx([0.5, 0.1, 0.12])
    assert compute_target((0, 0, 0.05)) == pytest.approx(DOWNWARD_POSE)
    assert compute_target((0, 0, 0.001)) is None

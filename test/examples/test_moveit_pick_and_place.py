"""Tests examples/moveit_pick_and_place.py on mocks of MoveIt's modules."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from camera_messages import make_header
from geometry_msgs.msg import Point, Pose, PoseStamped, Quaternion, Vector3
from tokag_ros.msg import DetectedObject, Scene, SupportSurface

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
DOWN, UP = Quaternion(x=1.0, w=0.0), Quaternion(w=1.0)


class Message(SimpleNamespace):
    ADD, REMOVE, BOX = "add", "remove", "box"


def make_pose(x, y, z, orientation=UP):
    pose = Pose(position=Point(x=x, y=y, z=z), orientation=orientation)
    return PoseStamped(header=make_header(3, "base"), pose=pose)


@pytest.fixture
def run_example(monkeypatch):
    """Return a function that moves the second of three objects, with a mock of MoveItPy."""
    names = "CollisionObject", "AttachedCollisionObject", "SolidPrimitive"
    messages = SimpleNamespace(**dict.fromkeys(names, Message))
    modules = dict.fromkeys(("moveit_msgs.msg", "shape_msgs.msg"), messages)
    modules |= dict.fromkeys(("moveit.planning", "control_msgs.action"), mock.Mock())
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / "moveit_pick_and_place.py"))
    # The grasp is on the long object, and nearer to the small one's center.
    scene = Scene(
        objects=[
            DetectedObject(
                pose=make_pose(0.62, 0.05, 0.02), extent=Vector3(x=0.04, y=0.04, z=0.04)
            ),
            DetectedObject(pose=make_pose(0.5, 0.0, 0.02), extent=Vector3(x=0.3, y=0.04, z=0.04)),
            DetectedObject(pose=make_pose(np.nan, np.nan, np.nan)),
        ],
        surface=[SupportSurface(pose=make_pose(0.5, 0.0, 0.0), extent=Vector3(x=1.0, y=1.0))],
    )
    poses = make_pose(0.62, 0.0, 0.01, DOWN), make_pose(0.4, 0.3, 0.015, DOWN)
    return lambda moveit: example["execute_pick_and_place"](moveit, moveit.grip, scene, *poses)


def test_hand_link_moves_above_the_fingertips_with_the_grasped_object_attached(run_example):
    moveit = mock.Mock()
    run_example(moveit)
    goals = moveit.get_planning_component().set_goal_state.call_args_list
    positions = [goal.kwargs["pose_stamped_msg"].pose.position for goal in goals]
    assert [position.z - 0.112 for position in positions] == pytest.approx(
        [0.11, 0.01, 0.11, 0.115, 0.015, 0.115]
    )
    assert [position.y for position in positions] == pytest.approx([0] * 3 + [0.3] * 3)
    monitor = moveit.get_planning_scene_monitor()
    boxes = [call.args[0] for call in monitor.process_collision_object.call_args_list]
    assert [box.id for box in boxes] == ["object 0", "object 1", "surface"] + ["object 1"] * 2
    assert boxes[2].pose.position.z + boxes[2].primitives[0].dimensions[2] / 2 < 0
    attached = [
        call.args[0].object for call in monitor.process_attached_collision_object.mock_calls
    ]
    assert [(box.id, box.operation) for box in attached] == [
        ("object 1", "add"),
        ("object 1", "remove"),
    ]
    assert [call.args[0] for call in moveit.grip.mock_calls] == [0.04, 0.0, 0.04]


def test_failed_plan_stops_before_any_motion(run_example):
    moveit = mock.Mock()
    moveit.get_planning_component().plan.return_value = None
    with pytest.raises(SystemExit, match="no motion"):
        run_example(moveit)
    moveit.execute.assert_not_called()

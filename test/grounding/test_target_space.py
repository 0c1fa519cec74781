"""The settings `workspace` and `robot_links`, on a rendered table with three cans and a tray."""

import numpy as np
import pytest
from named_scenes import CAMERA, NamedScene, build_grounder, make_bin, make_block

from tokag_ros.following import Follower
from tokag_ros.grounding import BadInput, SettingError, Settings, Status

SCENE = NamedScene(
    [
        ("can", make_block(-0.25, 0.0, (0.09, 0.09, 0.12))),  # the largest, which ranks first
        ("can", make_block(-0.05, 0.0, (0.07, 0.07, 0.09))),
        ("can", make_block(0.12, 0.0, (0.04, 0.04, 0.06))),
        ("tray", make_bin(0.38, 0.1, 0.16)),
    ]
)
WORKSPACE = {"workspace": [-0.15, -0.3, -0.02, 0.2, 0.3, 0.3], "workspace_frame": "table"}
LINKS = {"robot_links": ["elbow", "wrist"], "robot_link_radius": 0.08}  # around the second can


def make_frame_pose(position_m):
    pose = np.eye(4)
    pose[:3, 3] = position_m
    return np.linalg.inv(SCENE.to_table) @ pose


FRAME_POSES = {
    "table": make_frame_pose((0, 0, 0)),
    "elbow": make_frame_pose((-0.05, 0, 0.3)),
    "wrist": make_frame_pose((-0.05, 0, 0.03)),
}
FRAME = SCENE.get_geometry() | {"frame_poses": FRAME_POSES}


@pytest.fixture(scope="module")
def grounder(tiny_models):
    return build_grounder(tiny_models)


@pytest.fixture
def rgb(grounder, monkeypatch):
    return SCENE.stub_detector(grounder, monkeypatch)


@pytest.fixture
def robot(grounder):
    """A Grounder for which only the third can is a target."""
    settings = grounder.settings.replace(max_instances=1, **WORKSPACE, **LINKS)
    return grounder.with_settings(settings)


@pytest.mark.parametrize(
    ("phrase", "changes", "expected_index"),
    [
        ("can", {}, 2),
        ("can", {"zoom": False, "max_image_size": 512}, 2),
        ("leftmost can", {"robot_links": ()}, 1),
    ],
)
def test_excluded_instances_do_not_hide_a_lower_ranked_one(
    robot, rgb, phrase, changes, expected_index
):
    robot = robot.with_settings(robot.settings.replace(**changes))
    result = robot.ground(rgb, "hold", phrase, **FRAME)
    assert result.status is Status.OK, result.message
    assert SCENE.get_index(result.regions[0].pose.pixel) == expected_index


def test_listing_omits_excluded_instances(robot, rgb):
    objects = robot.detect_objects(rgb, ["can", "tray"], **FRAME).transform(SCENE.to_table)
    assert [item.position_m[0] for item in objects] == pytest.approx([0.12], abs=0.02)


def test_object_outside_workspace_is_an_anchor_but_not_a_target(robot, rgb):
    result = robot.ground(rgb, "hold", "tray", **FRAME)
    assert result.status is Status.OBJECT_NOT_FOUND and "workspace" in result.message
    assert robot.find_placement(rgb, "in the tray", **FRAME).position is None
    result = robot.ground(rgb, "hold", "can nearest to the tray", **FRAME)
    assert SCENE.get_index(result.pixel) == 2


def test_placements_are_inside_workspace_and_clear_of_excluded_objects(robot, rgb):
    result = robot.find_placement(rgb, "on the table", radius_m=0.04, **FRAME)
    poses = [region.pose.transform(SCENE.to_table) for region in result.regions]
    assert len(poses) > 1
    for x_m, y_m, _ in (pose.position_m for pose in poses):
        assert -0.15 <= x_m <= 0.2 and abs(y_m) <= 0.3 and np.hypot(x_m + 0.05, y_m) > 0.07


@pytest.mark.parametrize(
    ("frame", "expected_status"),
    [
        ({"frame_poses": FRAME_POSES}, Status.NO_DEPTH),
        (FRAME | {"frame_poses": {"table": np.eye(4)}}, Status.NO_TRANSFORM),
    ],
)
def test_missing_input_gives_no_target(robot, rgb, frame, expected_status):
    results = [
        robot.ground(rgb, "hold", "can", **frame),
        robot.find_placement(rgb, "on the table", **frame),
    ]
    assert [(result.status, result.pixel) for result in results] == [(expected_status, None)] * 2
    objects = robot.detect_objects(rgb, ["can"], **frame)
    assert (objects.status, len(objects)) == (expected_status, 0)


@pytest.mark.parametrize("link_offset_m", [0.17, None], ids=["inside a capsule", "no transform"])
def test_tracked_part_has_no_pose_unless_it_is_known_to_be_a_target(rgb, link_offset_m):
    mask, settings = SCENE.images[2] == 2, Settings.from_preset("cpu", **LINKS)
    pixel = np.argwhere(mask).mean(axis=0)[::-1]
    follower = Follower(rgb, mask, pixel, settings=settings, **FRAME)
    assert follower.step(rgb, depth_m=SCENE.images[1], frame_poses=FRAME_POSES).position
    poses = link_offset_m and FRAME_POSES | {
        "wrist": make_frame_pose((link_offset_m - 0.05, 0, 0.03))
    }
    assert follower.step(rgb, depth_m=SCENE.images[1], frame_poses=poses).position is None


def test_pose_that_is_not_rigid_raises_bad_input(robot, rgb):
    with pytest.raises(BadInput, match=r"frame_poses\['table'\] must be a 4 x 4"):
        robot.ground(rgb, "hold", "can", camera=CAMERA, frame_poses={"table": [1, 2, 3]})


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"workspace": [0, 1, 0, 1, 0, 1]}, "each minimum below its maximum"),
        ({"workspace": [0, 0, 1, 1]}, "x_min, y_min"),
        ({"robot_links": ["a", "b", "c"], "robot_link_radius": [0.1, 0.2]}, "2 values"),
    ],
)
def test_invalid_setting_raises_setting_error(changes, expected_message):
    with pytest.raises(SettingError, match=expected_message):
        Settings(**changes)

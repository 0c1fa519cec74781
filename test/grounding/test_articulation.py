"""Poses, joints and grasps on the flush doors and drawers of seeded, rendered cabinets."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
from cabinet_scenes import SETTINGS, CabinetScene, sample_cabinet_scene
from named_scenes import build_grounder
from obstacle_scenes import GRIPPER, ObstacleScene, make_box, make_camera_pose

from tokag_ros.cli.ground import format_result
from tokag_ros.core.observation import validate_observation
from tokag_ros.core.request import Query
from tokag_ros.geometry import DepthCheck, estimate_surface_pose
from tokag_ros.geometry.grasps import find_grasps
from tokag_ros.geometry.masks import find_innermost_pixel
from tokag_ros.grounding import Status
from tokag_ros.grounding.drawing import overlay
from tokag_ros.models.detections import ProbabilityMap
from tokag_ros.pipeline.articulation import add_articulation
from tokag_ros.pipeline.localization import localize_parts
from tokag_ros.pipeline.types import InstanceCrop, PartHypothesis, PartPrediction


@pytest.fixture(scope="module")
def cabinets():
    return [(cabinet, cabinet.ground()) for cabinet in map(sample_cabinet_scene, range(18))]


@pytest.fixture
def door(cabinets):
    return cabinets[0][0]


def test_joints_are_never_wrong_and_mostly_known(cabinets):
    outcomes = [(cabinet.kind, cabinet.classify_result(result)) for cabinet, result in cabinets]
    assert {outcome for _, outcome in outcomes} == {"correct", "unknown"}
    correct_counts = Counter(kind for kind, outcome in outcomes if outcome == "correct")
    assert correct_counts.keys() == {"door", "ajar door", "drawer", "drawer with two knobs"}
    assert correct_counts.total() > 6
    for _, result in cabinets:
        joint = result.articulation
        assert (joint.type == "unknown") == bool(joint.why_unknown) == (joint.axis is None)


def test_handles_get_collision_free_grasps(cabinets):
    for cabinet, result in cabinets[:8]:
        frame = result.heatmap, cabinet.images[1], cabinet.scene.camera
        pose, object_mask = result.regions[0].pose, result.object_mask
        (grasp,) = find_grasps(pose, *frame, GRIPPER, 1, object_mask=object_mask).grasps
        assert not cabinet.scene.find_collisions(grasp)
        assert np.linalg.norm(grasp.position_m - pose.position_m) < 0.08


@pytest.mark.parametrize(
    ("action", "name", "expected_sign"),
    [
        ("pull open", "fridge door", 1),
        ("Open", "handle of the cabinet", 1),
        ("close", "cupboards", -1),
        ("push shut", "door", -1),
        ("wipe", "door", None),
        ("open", "sliding door", None),
        ("open", "bottle", None),
        ("open", "laptop", None),
        ("open", "fridge magnet", None),
    ],
)
def test_action_and_name_decide_the_direction(door, action, name, expected_sign):
    joint = door.ground(action, name).articulation
    sign = joint and round((door.scene.camera_to_table[:3, :3] @ joint.axis) @ door.axis)
    assert sign == expected_sign


def test_front_that_is_not_upright_in_workspace_frame_has_unknown_joint(door):
    result, pose = door.ground(), np.linalg.inv(door.scene.camera_to_table)[:, [1, 2, 0, 3]]
    frame = {"depth_m": door.images[1], "camera": door.scene.camera, "frame_poses": {"base": pose}}
    observation = validate_observation(door.images[0], **frame)
    settings = SETTINGS.replace(workspace_frame="base")
    joint = add_articulation(result, Query("open", "door"), observation, settings).articulation
    assert (result.articulation.type, joint.type) == ("revolute", "unknown")


@pytest.mark.parametrize(
    ("is_on_front", "recess_m", "has_pose"),
    [(True, 0, True), (False, 0, False), (True, 0.3, False)],
)
def test_flush_surface_has_a_pose_only_on_a_front(door, is_on_front, recess_m, has_pose):
    depth_m, mask = np.full((240, 424), 0.8), np.zeros((240, 424), bool)
    mask[60:180, 150:270] = True
    depth_m[mask] += recess_m  # the back of a cabinet, seen through its glass door
    options = {"object_mask": mask, "is_on_front": is_on_front}
    pose = estimate_surface_pose(
        np.float32(mask), mask, (210, 120), depth_m, door.scene.camera, **options
    )
    assert getattr(pose, "check", None) is (None if has_pose else DepthCheck.OBJECT_BOUNDARY)


@pytest.fixture(scope="module")
def drawer_above_door():
    """The drawer's knob has the label 0, and the door's has the label 5."""
    pose = make_camera_pose(10, 0.9)
    pose[2, 3] += 0.3
    drawer_knob, door_knob = (
        make_box((x_m, -0.015, z_m), (0.03, 0.03, 0.03)) for x_m, z_m in ((0, 0.48), (0.15, 0.3))
    )
    fronts = [
        make_box((0, 0.01, z_m), (0.4, 0.02, size_m))
        for z_m, size_m in ((0.48, 0.15), (0.22, 0.36))
    ]
    carcass = make_box((0, 0.201, 0.29), (0.44, 0.4, 0.58))
    scene = ObstacleScene(drawer_knob, [*fronts, carcass, door_knob], pose)
    return CabinetScene("drawer", "drawer", scene, 2, 2, np.zeros(3), None)


def localize_handle(cabinet, name, heatmap):
    rgb, depth_m, _ = cabinet.images
    observation = validate_observation(rgb, depth_m=depth_m, camera=cabinet.scene.camera)
    mask, hypothesis = heatmap == 1, PartHypothesis("handle")
    prediction = PartPrediction(
        hypothesis, heatmap, find_innermost_pixel(mask), mask, confidence=0.9
    )
    instance = InstanceCrop(
        observation.roi, rgb, heatmap, 1.0, 256, True, (0, 0, 1, 1), mask=cabinet.masks[1]
    )
    return localize_parts(instance, [prediction], Query("open", name), observation, SETTINGS)


def test_peak_beside_a_handle_moves_onto_it(drawer_above_door):
    labels = drawer_above_door.images[2]
    heatmap = np.float32(np.roll(labels == 0, 15, axis=1))
    localized = localize_handle(drawer_above_door, "drawer", heatmap)
    assert labels[localized.regions[0].pose.pixel[::-1]] == 0


@pytest.mark.parametrize(
    ("name", "peak_label", "other_value", "expected_label"),
    [
        ("drawer", 5, 0.5, 0),
        ("door", 0, 0.5, 5),
        ("door", 0, 0.08, 5),
        ("cabinet", 5, 0.5, 5),
        ("drawer", 5, 0.0, None),
    ],
)
def test_handle_of_the_other_kind_of_front_is_replaced_or_refused(
    drawer_above_door, name, peak_label, other_value, expected_label
):
    labels = drawer_above_door.images[2]
    heatmap = np.maximum(labels == peak_label, other_value * np.isin(labels, (0, 5)))
    localized = localize_handle(drawer_above_door, name, np.float32(heatmap))
    if expected_label is None:
        assert localized.status is Status.PART_NOT_FOUND and "is a door's" in localized.message
    else:
        assert labels[localized.regions[0].pose.pixel[::-1]] == expected_label


@pytest.mark.parametrize(
    ("handle_height_m", "expected_type"), [(0.12, "revolute"), (0.03, "unknown")]
)
def test_wide_panel_is_a_door_only_with_a_vertical_bar(handle_height_m, expected_type):
    pose = make_camera_pose(10, 0.9)
    pose[2, 3] += 0.3
    handle = make_box((0.2, -0.015, 0.3), (0.03, 0.03, handle_height_m))
    front, carcass = (
        make_box((0, 0.01, 0.3), (0.5, 0.02, 0.3)),
        make_box((0, 0.201, 0.29), (0.54, 0.4, 0.58)),
    )
    scene = ObstacleScene(handle, [front, carcass], pose)
    result = CabinetScene("door", "door", scene, 1, 1, np.zeros(3), None).ground()
    assert result.articulation.type == expected_type


def test_overlay_and_command_line_show_the_joint(door):
    result, rgb = door.ground(), door.images[0]
    without_joint = dataclasses.replace(result, articulation=None, articulation_pixels=None)
    x, y = result.articulation_pixels[1].mean(axis=0).round().astype(int)
    assert (overlay(rgb, result)[y, x] != overlay(rgb, without_joint)[y, x]).any()
    assert "articulation   revolute" in format_result(result)
    assert result.as_json()["articulation"]["origin"] == result.articulation.origin_m.tolist()


def test_grounder_gives_a_flush_front_a_pose_and_a_direction(door, tiny_models, monkeypatch):
    grounder, probability = build_grounder(tiny_models), np.float32(door.masks[1]) * 0.9
    monkeypatch.setattr(
        grounder.models.segmenter, "detect_object", lambda *_: ProbabilityMap(probability)
    )
    frame = {"depth_m": door.images[1], "camera": door.scene.camera}
    result = grounder.ground(door.images[0], "open", "cabinet door", **frame)
    assert result.regions[0].pose.is_on_front
    direction = result.articulation.transform(door.scene.camera_to_table).direction
    assert direction[1] < -0.98

"""Every field of a result takes part in `tokag replay --compare`."""

import dataclasses

import cv2
import numpy as np
import pytest

from tokag_ros.geometry import Pose
from tokag_ros.geometry.grasps import Grasp
from tokag_ros.grounding import Region, Result, Status
from tokag_ros.ros.bags.differences import Tolerances, find_differences

TOLERANCES = Tolerances(0.01, 10, 10)
ROTATION_90_DEG = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
POSE = Pose(np.ones(3), np.eye(3), np.full(3, 0.05), np.zeros((0, 3)), (0, 0), "depth", "surface")
REGION = Region(0, "", (0, 0), 0.9, np.zeros((0, 0), bool), POSE)
GRASP = Grasp(np.ones(3), np.eye(3), 0.05, 0.9)
BASELINE = Result(Status.OK, regions=(REGION,) * 2, grasps=(GRASP,) * 3)


def replace_region(**changes):
    return dataclasses.replace(BASELINE, regions=(REGION, dataclasses.replace(REGION, **changes)))


def replace_pose(**changes):
    return replace_region(pose=dataclasses.replace(POSE, **changes))


def replace_grasp(**changes):
    last_grasp = dataclasses.replace(GRASP, **changes)
    return dataclasses.replace(BASELINE, grasps=(GRASP, GRASP, last_grasp))


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (replace_pose(position_m=np.array([1, np.nan, 1])), "region 2's position_m is not finite"),
        (replace_pose(rotation=np.full((3, 3), np.nan)), "region 2's rotation is not finite"),
        (replace_pose(extent_m=np.array([0.05, 0.5, 0.05])), "region 2's extent changed by 450.0"),
        (replace_pose(extent_m=np.full(3, np.inf)), "region 2's extent_m is not finite"),
        (replace_pose(position_source="plane"), "region 2's position_source was 'depth'"),
        (replace_pose(orientation_source="viewing_ray"), "region 2's orientation_source"),
        (replace_region(instance=1), "region 2's instance was 0 and is 1"),
        (replace_region(confidence=0.7), "region 2's confidence changed by 0.200"),
        (replace_region(confidence=np.nan), "region 2's confidence is not finite"),
        (replace_grasp(position_m=np.array([1, 1, 1.3])), "grasp 3 moved by 300.0 mm"),
        (replace_grasp(rotation=ROTATION_90_DEG), "grasp 3 rotated by 90.0 degrees"),
        (replace_grasp(width_m=np.nan), "grasp 3's width_m is not finite"),
        (replace_grasp(score=0.1), "grasp 3's score changed by 0.800"),
        (dataclasses.replace(BASELINE, grasps=(GRASP,) * 2), "grasp 3 is missing"),
        (dataclasses.replace(BASELINE, object_score=0.5), "the result's object_score changed"),
        (dataclasses.replace(BASELINE, examples=("a",)), "the result's examples was ()"),
    ],
)
def test_changed_field_is_one_difference_in_both_directions(current, expected):
    (difference,) = find_differences(BASELINE, current, TOLERANCES)
    assert difference.startswith(expected)
    assert len(list(find_differences(current, BASELINE, TOLERANCES))) == 1


def test_nan_on_both_sides_is_a_difference_at_any_tolerance():
    result = replace_pose(position_m=np.full(3, np.nan))
    assert list(find_differences(result, result, Tolerances(np.inf, np.inf, np.inf)))


@pytest.mark.parametrize(
    "current",
    [
        replace_pose(extent_m=np.full(3, 0.059)),
        replace_region(confidence=0.85),
        replace_grasp(rotation=ROTATION_90_DEG @ ROTATION_90_DEG),
        dataclasses.replace(BASELINE, timings={"total": 1.0}, message="a", answer="b", token="c"),
    ],
)
def test_change_within_tolerance_or_in_text_is_no_difference(current):
    assert not list(find_differences(BASELINE, current, TOLERANCES))


def make_z_rotation(angle_deg):
    return cv2.Rodrigues(np.radians([0, 0, angle_deg]))[0]


def make_region(part="", x_m=0.0, angle_deg=0, pixel=(0, 0)):
    position_m, rotation = np.array([x_m, 0, 1]), make_z_rotation(angle_deg)
    pose = Pose(position_m, rotation, None, None, pixel, "depth", "surface")
    return Region(0, part, pixel, 0.5, None, pose)


def make_2d_region(pixel):
    return dataclasses.replace(make_region(pixel=pixel), pose=None)


@pytest.mark.parametrize(
    ("baseline_regions", "current_regions", "expected"),
    [
        ([make_region()], [make_region(x_m=0.009, angle_deg=9, pixel=(50, 0))], []),
        ([make_region()], [make_region(x_m=0.011)], ["region 1 moved by 11.0 mm"]),
        ([make_region()], [make_region(angle_deg=180)], ["region 1 rotated by 180.0 degrees"]),
        ([make_2d_region((0, 0))], [make_2d_region((6, 8))], []),
        ([make_2d_region((0, 0))], [make_2d_region((9, 12))], ["region 1 moved by 15 pixels"]),
        ([make_region()], [make_2d_region((0, 0))], ["region 1's pose is missing"]),
        ([make_region(), make_region()], [make_region()], ["region 2 is missing"]),
        (
            [make_region("a"), make_region("b", 1), make_region("c", 2)],
            [make_region("a"), make_region("c", 2), make_region("b", 1)],
            [],
        ),
        (
            [make_region("a"), make_region("b", 1)],
            [make_region("b", 1), make_region("a")],
            ["b 1 ranks first instead of a 1"],
        ),
    ],
)
def test_regions_are_matched_by_part_and_rank(baseline_regions, current_regions, expected):
    baseline = Result(Status.OK, regions=tuple(baseline_regions))
    current = Result(Status.OK, regions=tuple(current_regions))
    assert list(find_differences(baseline, current, TOLERANCES)) == expected


def make_grasp(angle_deg=0, width_m=0.05):
    return Grasp(np.zeros(3), make_z_rotation(angle_deg), width_m, 0.5)


@pytest.mark.parametrize(
    ("current_grasps", "expected"),
    [
        ([make_grasp(175)], []),
        ([make_grasp(90)], ["grasp 1 rotated by 90.0 degrees"]),
        ([], ["grasp 1 is missing"]),
        ([make_grasp(width_m=0.07)], ["grasp 1's width changed by 20.0 mm"]),
    ],
)
def test_grasps_are_compared_modulo_gripper_symmetry(current_grasps, expected):
    baseline = Result(Status.OK, regions=(make_region(),), grasps=(make_grasp(),))
    current = dataclasses.replace(baseline, grasps=tuple(current_grasps))
    assert list(find_differences(baseline, current, TOLERANCES)) == expected

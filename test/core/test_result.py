"""A result's status decides whether it carries poses and grasps."""

import dataclasses

import numpy as np
import pytest

from tokag_ros.geometry import Camera, surface_pose
from tokag_ros.geometry.grasps import Gripper, find_grasps
from tokag_ros.grounding import Region, Result, Status


@pytest.fixture(scope="module")
def result_with_grasps():
    """An OK result for a block that is 40 mm high, on a table at z = 0.5 m."""
    camera = Camera.pinhole(320, 240, 300, 300, 160, 120)
    mask = np.zeros((240, 320), bool)
    mask[80:160, 146:174] = True
    depth_m, heatmap = np.where(mask, 0.46, 0.5).astype(np.float32), mask.astype(np.float32)
    pose = surface_pose(heatmap, mask, (160, 120), depth_m, camera, object_mask=mask)
    grasps = find_grasps(pose, heatmap, depth_m, camera, Gripper(), 1, object_mask=mask).grasps
    regions = tuple(Region(index, "", (160, 120), 0.9, mask, pose) for index in range(2))
    grasp_fields = {"grasps": grasps, "gripper": Gripper(), "grasp_pixels": np.zeros((1, 2, 2))}
    return Result(Status.OK, "", heatmap, mask, regions, **grasp_fields)


@pytest.mark.parametrize("status", sorted(set(Status) - {Status.OK, Status.PREDICTED}))
def test_failure_status_clears_poses_and_grasps(result_with_grasps, status):
    for result in (
        result_with_grasps.with_status(status, "cause"),
        dataclasses.replace(result_with_grasps, status=status, why_no_grasp="too wide"),
    ):
        assert [region.pose for region in result.regions] == [None, None]
        assert (result.grasps, result.gripper, result.grasp_pixels) == ((), None, None)
        assert (result.status, result.pixel, result.why_no_grasp) == (status, (160, 120), "")


@pytest.mark.parametrize(("status", "age_s"), [(Status.OK, 0), (Status.PREDICTED, 2)])
def test_status_ok_or_predicted_keeps_poses_and_grasps(result_with_grasps, status, age_s):
    result = dataclasses.replace(result_with_grasps, status=status, pose_age_s=2)
    assert result.pose_age_s == age_s
    assert result.position[2] == pytest.approx(0.46, abs=0.001)
    assert len(result.grasps) == 1 and result.grasp_pixels is not None


def test_result_without_pose_has_no_grasps(result_with_grasps):
    regions = (dataclasses.replace(result_with_grasps.regions[0], pose=None),)
    assert dataclasses.replace(result_with_grasps, regions=regions).grasps == ()

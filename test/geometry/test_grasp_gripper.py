"""The gripper's dimensions, a grasp's frame, and the projection of the gripper's edges."""

import dataclasses

import cv2
import numpy as np
import pytest
from scenes import CAMERA

from tokag_ros.geometry.grasps import Grasp, Gripper, compute_gripper_edges

GRASP = Grasp(np.array([0, 0, 0.5]), np.eye(3), 0.06, 0.5)


@pytest.mark.parametrize("size_m", [0, -0.01, np.nan, 85])
def test_invalid_gripper_dimension_is_named_in_error(size_m: float) -> None:
    with pytest.raises(ValueError, match="opening_m"):
        Gripper(opening_m=size_m)


def test_gripper_edges_have_fingertips_at_origin_and_palm_behind() -> None:
    boxes_m = (compute_gripper_edges(GRASP, Gripper()) - GRASP.position_m).reshape(3, -1, 3)
    expected_min_m = [[-0.01, 0.03, -0.04], [-0.01, -0.04, -0.04], [-0.025, -0.055, -0.1]]
    expected_max_m = [[0.01, 0.04, 0], [0.01, -0.03, 0], [0.025, 0.055, -0.04]]
    assert boxes_m.min(axis=1) == pytest.approx(np.array(expected_min_m))
    assert boxes_m.max(axis=1) == pytest.approx(np.array(expected_max_m))


def test_grasp_transform_changes_only_pose() -> None:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = cv2.Rodrigues(np.array([np.pi / 2, 0, 0]))[0], [1, 2, 3]
    transformed = GRASP.transform(matrix)
    assert transformed.position_m == pytest.approx([1, 1.5, 3])
    assert transformed.quaternion_xyzw == pytest.approx([0.5**0.5, 0, 0, 0.5**0.5])
    assert (transformed.width_m, transformed.score) == (GRASP.width_m, GRASP.score)


def test_gripper_edges_project_as_in_opencv() -> None:
    camera = dataclasses.replace(CAMERA, distortion=(-0.2, 0.05, 0.001, -0.002, 0.01))
    edges_m = compute_gripper_edges(GRASP, Gripper())
    matrix = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]])
    expected, _ = cv2.projectPoints(
        edges_m.reshape(-1, 3), np.zeros(3), np.zeros(3), matrix, np.array(camera.distortion)
    )
    assert camera.project(edges_m) == pytest.approx(expected.reshape(36, 2, 2))


def test_point_behind_camera_or_outside_distortion_range_projects_to_nan() -> None:
    camera = dataclasses.replace(CAMERA, distortion=(-0.3,))
    assert np.isnan(camera.project([[0, 0, -1], [0, 0, 0], [1.8, 0, 1]])).all()

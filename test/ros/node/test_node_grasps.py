"""The service `~/grasp_affordance`."""

import numpy as np
import pytest
from bar_frame import BROAD_HEATMAP_SETTINGS, ROI, assert_grasp_across_bar, make_bar_messages
from camera_messages import make_header
from geometry_msgs.msg import TransformStamped
from node_harness import FakeCamera, filter_by_stamp, wait_until
from ros_packages import require_module
from sensor_msgs.msg import Image, RegionOfInterest
from tokag_ros.srv import GraspAffordance
from visualization_msgs.msg import MarkerArray

from tokag_ros.grounding import Status
from tokag_ros.ros.conversions.messages import parse_grasp

BAR_ROI = RegionOfInterest(x_offset=ROI[0], y_offset=ROI[1], width=ROI[2], height=ROI[3])


@pytest.fixture
def bar_camera(cameraless_client):
    assert cameraless_client.set_parameters(**BROAD_HEATMAP_SETTINGS).successful
    with FakeCamera(
        cameraless_client.namespace, lambda stamp_s: make_bar_messages(stamp_s, "bar_camera")
    ) as camera:
        cameraless_client.wait_for_status(Status.OK, roi=BAR_ROI)
        yield camera


def request_grasps(client, **fields):
    return client.call_service(
        GraspAffordance, "grasp_affordance", action="hold", object="bar", roi=BAR_ROI, **fields
    )


def request_grasps_and_output(client, message_type, output_name, **fields):
    """Return a response, and the message with its stamp on the topic `~/output_name`."""
    with client.record_topic(message_type, f"tokag/{output_name}") as messages:
        wait_until(lambda: request_grasps(client, **fields).success and messages)
        response = request_grasps(client, **fields)
        stamp = response.affordance.header.stamp
        return response, wait_until(lambda: filter_by_stamp(messages, stamp))[-1]


def test_grasps_are_sorted_by_score_and_published_as_markers(cameraless_client, bar_camera):
    response, marker_array = request_grasps_and_output(cameraless_client, MarkerArray, "markers")
    scores = [grasp.score for grasp in response.grasps]
    assert len(scores) == 5 and scores == sorted(scores, reverse=True)
    assert all(grasp.pose.header == response.affordance.pose.header for grasp in response.grasps)
    best_grasp = parse_grasp(response.grasps[0])
    assert_grasp_across_bar(best_grasp.position_m, best_grasp.rotation[:, 1], best_grasp.width_m)

    grasp_markers = [marker for marker in marker_array.markers if "grasp" in marker.ns]
    assert [marker.ns for marker in grasp_markers] == ["best grasp"] + ["other grasps"] * 4
    vertices_m = np.array([[point.x, point.y, point.z] for point in grasp_markers[0].points])
    grasp_frame_vertices_m = (vertices_m - best_grasp.position_m) @ best_grasp.rotation
    assert grasp_frame_vertices_m.max(axis=0) == pytest.approx([0.025, 0.055, 0], abs=1e-5)
    assert len(request_grasps(cameraless_client, count=1).grasps) == 1


def test_response_without_grasps_is_unsuccessful_and_gives_cause(cameraless_client, bar_camera):
    assert cameraless_client.set_parameters(gripper_opening=0.02).successful
    response = request_grasps(cameraless_client)
    assert (response.success, response.grasps) == (False, [])
    assert "opening of 20 mm" in response.message and response.affordance.status == Status.OK
    assert request_grasps(cameraless_client, count=51).affordance.status == Status.INVALID_REQUEST
    response = request_grasps(cameraless_client, target_frame="nowhere")
    assert (response.affordance.status, response.grasps) == (Status.NO_TRANSFORM, [])


def test_target_frame_transforms_grasps_and_leaves_overlay_unchanged(cameraless_client, bar_camera):
    mount = TransformStamped(header=make_header(0, "bar_base"), child_frame_id="bar_camera")
    mount.transform.translation.z = 0.5
    mount.transform.rotation.x, mount.transform.rotation.w = 1.0, 0.0
    broadcaster = require_module("tf2_ros").StaticTransformBroadcaster(bar_camera.node)
    broadcaster.sendTransform(mount)
    (camera_response, camera_overlay), (base_response, base_overlay) = (
        request_grasps_and_output(cameraless_client, Image, "overlay", target_frame=frame_id)
        for frame_id in ("", "bar_base")
    )
    assert base_response.grasps[0].pose.header.frame_id == "bar_base"
    camera_grasp = parse_grasp(camera_response.grasps[0])
    base_grasp = parse_grasp(base_response.grasps[0])
    rotation = np.diag([1, -1, -1])
    assert base_grasp.position_m == pytest.approx(rotation @ camera_grasp.position_m + [0, 0, 0.5])
    assert base_grasp.rotation == pytest.approx(rotation @ camera_grasp.rotation, abs=1e-6)
    assert camera_overlay.data == base_overlay.data

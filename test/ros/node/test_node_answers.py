"""Responses of `~/ground_affordance`, and the messages on the node's output topics."""

import contextlib
import math
import re

import numpy as np
import pytest
from camera_messages import FOCAL_PX, HEIGHT, WIDTH, make_color_image, make_rgb
from geometry_msgs.msg import PoseStamped
from node_harness import (
    FakeCamera,
    build_plane_messages,
    filter_by_stamp,
    wait_for_result,
    wait_until,
)
from rclpy.qos import DurabilityPolicy, ReliabilityPolicy
from sensor_msgs.msg import Image, PointCloud2, RegionOfInterest
from tokag_ros.msg import Affordance
from tokag_ros.srv import GroundAffordance
from visualization_msgs.msg import Marker, MarkerArray

from tokag_ros.grounding import Grounder, Status

OUTPUT_TYPES = {
    "heatmap": Image,
    "overlay": Image,
    "peak": PoseStamped,
    "points": PointCloud2,
    "affordance": Affordance,
    "markers": MarkerArray,
}


@contextlib.contextmanager
def record_outputs(client):
    """Yield a list of messages for each output, once every subscription has received one."""
    with contextlib.ExitStack() as stack:
        outputs = {
            name: stack.enter_context(client.record_topic(message_type, f"tokag/{name}"))
            for name, message_type in OUTPUT_TYPES.items()
        }
        wait_until(lambda: client.ground().success and all(outputs.values()))
        yield outputs


def test_affordance_status_constants_match_status_enum():
    assert {status.name: status.value for status in Status} == {
        status.name: getattr(Affordance, status.name) for status in Status
    }
    assert Affordance().status != Affordance.OK


def test_response_matches_grounder_result_with_deprojected_peak(client, tiny_parameters):
    affordance = client.ground(include_images=True).affordance

    expected = Grounder.from_preset(**tiny_parameters).ground(make_rgb(), "hold", "cup")
    heatmap = np.frombuffer(affordance.heatmap.data, np.float32).reshape(HEIGHT, WIDTH)
    np.testing.assert_allclose(heatmap, expected.heatmap, atol=1e-3)
    assert (affordance.pixel_x, affordance.pixel_y) == expected.pixel
    position = affordance.pose.pose.position
    assert position.z == pytest.approx(0.74)
    pixel_xy = np.array([position.x, position.y]) / position.z * FOCAL_PX + (WIDTH / 2, HEIGHT / 2)
    # The position moves inward by up to 2 pixels if the peak is on the mask's boundary.
    np.testing.assert_allclose(pixel_xy, expected.pixel, atol=2.01)
    assert affordance.pose.header == affordance.header


def test_response_without_include_images_has_no_image_data(client):
    affordance = client.ground().affordance
    assert not (affordance.heatmap.data or affordance.depth.data or affordance.regions[0].mask.data)


def test_every_output_has_stamp_of_input_frame(client):
    with record_outputs(client) as outputs:
        affordance = client.ground().affordance
        stamp = affordance.header.stamp
        wait_until(lambda: all(filter_by_stamp(messages, stamp) for messages in outputs.values()))
    published = {name: filter_by_stamp(messages, stamp)[-1] for name, messages in outputs.items()}

    heatmap = published["heatmap"]
    assert (heatmap.encoding, heatmap.width, heatmap.height) == ("32FC1", WIDTH, HEIGHT)
    assert heatmap.header.frame_id == "camera"
    assert published["overlay"].encoding == "rgb8"
    assert published["peak"] == affordance.pose
    points_m = np.frombuffer(published["points"].data, np.float32).reshape(-1, 3)
    assert len(points_m) and np.allclose(points_m[:, 2], 0.74)
    delete_marker, arrow_marker, *_ = published["markers"].markers
    assert (delete_marker.action, arrow_marker.pose) == (Marker.DELETEALL, affordance.pose.pose)


def test_output_publishers_are_reliable_and_volatile(cameraless_client):
    for name in OUTPUT_TYPES:
        topic = f"{cameraless_client.namespace}/tokag/{name}"
        (publisher,) = cameraless_client.node.get_publishers_info_by_topic(topic)
        assert publisher.qos_profile.reliability == ReliabilityPolicy.RELIABLE
        assert publisher.qos_profile.durability == DurabilityPolicy.VOLATILE


def test_overlay_is_drawn_only_with_subscriber(client):
    initial_count = client.count_events("overlay")
    assert client.ground().success
    assert client.count_events("overlay") == initial_count
    with client.record_topic(Image, "tokag/overlay") as overlays:
        wait_until(lambda: client.ground().success and overlays)
    assert client.count_events("overlay") > initial_count


def test_frame_without_depth_publishes_heatmap_but_no_peak_or_points(client, camera):
    with record_outputs(client) as outputs:
        camera.build_frame = lambda stamp_s: {"image": make_color_image(stamp_s)}
        response = client.wait_for_status(Status.NO_DEPTH)
        camera.build_frame = build_plane_messages
        later_stamp = client.wait_for_status(Status.OK).affordance.header.stamp
        wait_until(
            lambda: all(filter_by_stamp(messages, later_stamp) for messages in outputs.values())
        )

    stamp = response.affordance.header.stamp
    assert not response.success and math.isnan(response.affordance.pose.pose.position.z)
    assert f"{client.namespace}/depth" in response.message
    assert filter_by_stamp(outputs["heatmap"], stamp)
    assert not filter_by_stamp(outputs["peak"], stamp)
    assert not filter_by_stamp(outputs["points"], stamp)


def test_camera_without_depth_succeeds_with_range_source_none_or_plane(cameraless_client):
    def build_frame_without_depth(stamp_s):
        messages = build_plane_messages(stamp_s)
        del messages["depth"]
        return messages

    plane = [0.0, 0.0, 1.0, -0.5]
    with FakeCamera(cameraless_client.namespace, build_frame_without_depth):
        assert cameraless_client.set_parameters(range_source="none").successful
        assert math.isnan(
            cameraless_client.wait_for_status(Status.OK).affordance.pose.pose.position.z
        )
        assert cameraless_client.set_parameters(range_source="plane", plane=plane).successful
        region = cameraless_client.wait_for_status(Status.OK).affordance.regions[0]
    assert region.pose.pose.position.z == pytest.approx(0.5)
    assert region.position_source == region.POSITION_PLANE
    wait_until(
        lambda: not cameraless_client.node.count_subscribers(f"{cameraless_client.namespace}/depth")
    )


def test_request_roi_bounds_peak_and_parts_label_regions(client):
    roi = RegionOfInterest(x_offset=40, y_offset=30, width=20, height=16)
    affordance = client.ground(roi=roi).affordance
    assert 40 <= affordance.pixel_x < 60 and 30 <= affordance.pixel_y < 46
    regions = client.ground("pour", "kettle", parts=["handle", "spout"]).affordance.regions
    assert {region.part for region in regions} == {"handle", "spout"}


def test_invalid_request_message_includes_field(client):
    roi_outside_image = RegionOfInterest(x_offset=900, width=10, height=10)
    for name, value in {"action": " ", "roi": roi_outside_image}.items():
        response = client.ground(**{name: value})
        assert response.affordance.status == Status.INVALID_REQUEST
        assert name in response.message


def test_inference_error_returns_status_and_next_call_succeeds(client):
    for fault, cause in [("oom", "memory"), ("nan", "finite"), ("bug", "bug"), ("typo", "typo")]:
        response = client.ground(object=fault)
        assert response.affordance.status == Status.INFERENCE_FAILED
        assert cause in response.message
        assert client.ground().success
    for hook_name, text in [("raise_runtime_error", "a bug"), ("raise_key_error", "a typo")]:
        traceback_pattern = rf"Traceback.*in {hook_name}\n.*Error: '?{text}"
        assert re.search(traceback_pattern, client.read_log(), re.DOTALL)


def test_eight_concurrent_clients_each_get_their_own_response(client):
    # Some of these masks are too thin to pass depth validation on a planar scene.
    assert client.set_parameters(range_source="plane", plane=[0.0, 0.0, 1.0, -0.74]).successful
    rois = [
        RegionOfInterest(x_offset=x, y_offset=y, width=16, height=24)
        for x in (0, 16, 32, 48)
        for y in (0, 24)
    ]
    requests = [
        GroundAffordance.Request(action="hold", object=f"cup {index}", roi=roi)
        for index, roi in enumerate(rois)
    ]
    service_name = f"{client.namespace}/tokag/ground_affordance"
    service_clients = [client.node.create_client(GroundAffordance, service_name) for _ in requests]
    wait_until(lambda: all(service_client.service_is_ready() for service_client in service_clients))
    futures = [
        service_client.call_async(request)
        for service_client, request in zip(service_clients, requests, strict=True)
    ]
    for future, request in zip(futures, requests, strict=True):
        affordance, roi = wait_for_result(future).affordance, request.roi
        assert (affordance.status, affordance.object) == (Status.OK, request.object)
        assert 0 <= affordance.pixel_x - roi.x_offset < roi.width
        assert 0 <= affordance.pixel_y - roi.y_offset < roi.height


def test_calls_beyond_queue_size_return_busy_immediately(client):
    assert client.set_parameters(queue_size=2).successful
    with client.lock_inference():
        futures = [client.ground_async(object="slow cup") for _ in range(30)]
        wait_until(lambda: sum(future.done() for future in futures) == 28)
    statuses = [wait_for_result(future).affordance.status for future in futures]
    assert statuses == [Status.OK] * 2 + [Status.BUSY] * 28

"""Camera streams over DDS: QoS, transports, synchronization and invalid input."""

import itertools
import time

import numpy as np
import pytest
from camera_messages import (
    FOCAL_PX,
    HEIGHT,
    WIDTH,
    make_camera_info,
    make_color_image,
    make_compressed_depth,
    make_compressed_image,
    make_depth_image,
    make_image,
    make_rgb,
)
from diagnostic_msgs.msg import DiagnosticStatus
from node_harness import (
    FakeCamera,
    build_plane_messages,
    get_stamp_s,
    run_code_then_kill,
    wait_until,
)
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy, qos_profile_sensor_data
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CameraInfo, PointCloud2

from tokag_ros.grounding import Status


def list_image_reliabilities(client):
    """Return the reliability policy of each subscription to the node's image topic."""
    subscriptions = client.node.get_subscriptions_info_by_topic(f"{client.namespace}/image")
    return [subscription.qos_profile.reliability for subscription in subscriptions]


def wait_for_new_frame_response(client, status=Status.OK):
    """Return the first response with `status` for a frame that is stamped after this call."""
    return client.wait_for_status(status, not_before=client.node.get_clock().now().to_msg())


def wait_for_depth_m(client):
    """Return the position's z in the first OK response."""
    return client.wait_for_status(Status.OK).affordance.pose.pose.position.z


def replace_stream(topic, build_message):
    """Return a frame builder for the planar scene, with `build_message(stamp_s)` on `topic`."""
    return lambda stamp_s: build_plane_messages(stamp_s) | {topic: build_message(stamp_s)}


def test_no_image_message_includes_subscribed_topic_and_available_topics(cameraless_client):
    namespace = cameraless_client.namespace
    with FakeCamera(namespace, lambda stamp_s: {"wrist/image_raw": make_color_image(stamp_s)}):
        response = cameraless_client.wait_for_message_text("wrist")
    assert response.affordance.status == Status.NO_IMAGE
    assert f"{namespace}/image," in response.message
    assert f"{namespace}/wrist/image_raw" in response.message
    assert f"{namespace}/tokag/heatmap" not in response.message


def test_subscription_reliability_matches_late_or_restarted_publisher(cameraless_client):
    for qos in (qos_profile_sensor_data, QoSProfile(depth=5), qos_profile_sensor_data):
        with FakeCamera(cameraless_client.namespace, qos=qos):
            wait_for_new_frame_response(cameraless_client)
            wait_until(
                lambda qos=qos: list_image_reliabilities(cameraless_client) == [qos.reliability]
            )
        response = cameraless_client.wait_for_status(Status.STALE_IMAGE)
        assert not response.success and not response.affordance.regions


def test_reliability_parameter_overrides_publisher_reliability(client):
    assert client.set_parameters(reliability="best_effort").successful
    wait_until(lambda: list_image_reliabilities(client) == [ReliabilityPolicy.BEST_EFFORT])
    assert wait_for_new_frame_response(client).success


def test_incompatible_reliability_is_reported_in_message(cameraless_client):
    assert cameraless_client.set_parameters(reliability="reliable").successful
    with FakeCamera(cameraless_client.namespace, qos=qos_profile_sensor_data):
        cameraless_client.wait_for_message_text("only a best-effort one")


def test_camera_info_latched_before_configure_is_used(cameraless_client):
    def build_frame(stamp_s):
        return {"image": make_color_image(stamp_s), "depth": make_depth_image(stamp_s)}

    latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    assert cameraless_client.request_transitions("deactivate", "cleanup")
    with FakeCamera(cameraless_client.namespace, build_frame) as camera:
        publisher = camera.node.create_publisher(CameraInfo, "camera_info", latched_qos)
        publisher.publish(make_camera_info(1.0))
        assert cameraless_client.request_transitions("configure", "activate")
        assert wait_for_depth_m(cameraless_client) == pytest.approx(0.74)


@pytest.mark.parametrize("codec", ["png", "rvl"])
def test_compressed_topics_are_decoded_without_parameter(cameraless_client, codec):
    depth_mm = np.full((HEIGHT, WIDTH), 740, np.uint16)
    color_format, depth_format = "rgb8; jpeg compressed bgr8", f"16UC1; compressedDepth {codec}"

    def build_frame(stamp_s):
        return {
            "image": make_compressed_image(make_rgb(), ".jpg", color_format, stamp_s),
            "depth": make_compressed_depth(depth_mm, depth_format, stamp_s),
            "camera_info": make_camera_info(stamp_s),
        }

    with FakeCamera(cameraless_client.namespace, build_frame):
        assert wait_for_depth_m(cameraless_client) == pytest.approx(0.74)


def test_float_depth_at_half_resolution_with_stamp_offset_is_used(cameraless_client):
    depth_m = np.full((HEIGHT // 2, WIDTH // 2), 0.74, np.float32)
    build_frame = replace_stream(
        "depth", lambda stamp_s: make_image(depth_m, "32FC1", stamp_s + 0.02)
    )
    with FakeCamera(cameraless_client.namespace, build_frame):
        assert wait_for_depth_m(cameraless_client) == pytest.approx(0.74)


def test_depth_that_lags_color_is_paired_by_stamp(cameraless_client):
    def build_lagging_depth(stamp_s):
        """The depth in millimetres is 1000 plus the depth image's own stamp in seconds."""
        return make_depth_image(stamp_s - 3, depth_mm=1000 + stamp_s - 3)

    stamps_s = itertools.count(10)
    build_frame = replace_stream("depth", build_lagging_depth)
    with FakeCamera(cameraless_client.namespace, build_frame, clock=lambda: next(stamps_s)):
        affordance = cameraless_client.wait_for_status(Status.OK).affordance
    expected_z_m = 1 + get_stamp_s(affordance) / 1000
    assert affordance.pose.pose.position.z == pytest.approx(expected_z_m, abs=1e-5)


def test_invalid_frames_return_bad_input_and_valid_frame_then_succeeds(client, camera):
    def build_truncated_image(stamp_s):
        message = make_color_image(stamp_s)
        message.data = message.data[:100]
        return message

    for topic, build_message, cause in [
        ("image", build_truncated_image, "bytes"),
        ("image", lambda stamp_s: make_image(make_rgb(), "sepia", stamp_s), "sepia"),
        ("depth", lambda stamp_s: make_depth_image(stamp_s, "depth_optical"), "align_depth.enable"),
    ]:
        camera.build_frame = replace_stream(topic, build_message)
        assert cause in wait_for_new_frame_response(client, Status.BAD_INPUT).message
    camera.build_frame = build_plane_messages
    assert wait_for_new_frame_response(client).success


def test_stream_with_clock_offset_is_stale_only_after_it_stops(cameraless_client):
    with FakeCamera(cameraless_client.namespace, clock=lambda: time.time() - 3600):
        affordance = cameraless_client.wait_for_status(Status.OK).affordance
    assert get_stamp_s(affordance) < time.time() - 3599
    message = cameraless_client.wait_for_status(Status.STALE_IMAGE).message
    assert f"{cameraless_client.namespace}/image" in message


def test_missing_depth_message_includes_realsense_alignment_argument(cameraless_client):
    def build_frame(stamp_s):
        return {"image": make_color_image(stamp_s), "camera_info": make_camera_info(stamp_s)}

    with FakeCamera(cameraless_client.namespace, build_frame):
        assert (
            "align_depth.enable:=true" in cameraless_client.wait_for_status(Status.NO_DEPTH).message
        )


def test_image_without_cdr_header_returns_bad_input_until_valid_image_arrives(client, camera):
    camera.build_frame = replace_stream(
        "image", lambda stamp_s: serialize_message(make_color_image(stamp_s))[4:]
    )
    assert "rmw_fastrtps to 9.4.11" in client.wait_for_status(Status.BAD_INPUT).message
    camera.build_frame = build_plane_messages
    assert wait_for_new_frame_response(client).success


def test_depth_returns_bad_input_while_its_intrinsics_differ_from_color(start_node, namespace):
    def build_frame(stamp_s, depth_focal_px):
        return {
            "image": make_color_image(stamp_s),
            "camera_info": make_camera_info(stamp_s),
            "depth/image_raw": make_depth_image(stamp_s),
            "depth/camera_info": make_camera_info(stamp_s, focal_px=depth_focal_px),
        }

    with start_node(namespace, remappings=["depth:=depth/image_raw"]) as client:
        with FakeCamera(namespace, lambda stamp_s: build_frame(stamp_s, 40.0)) as camera:
            message = client.wait_for_status(Status.BAD_INPUT).message
            assert "not aligned" in message and "fx=40.0" in message and "fx=60.0" in message
            camera.build_frame = lambda stamp_s: build_frame(stamp_s, FOCAL_PX)
            assert client.wait_for_status(Status.OK).success
            camera.build_frame = lambda stamp_s: build_frame(stamp_s, 40.0)
            client.wait_for_status(Status.BAD_INPUT)
        with FakeCamera(namespace, replace_stream("depth/image_raw", make_depth_image)):
            assert client.wait_for_status(Status.OK).success


def test_point_cloud_on_depth_topic_returns_no_depth_and_includes_type(cameraless_client):
    with FakeCamera(cameraless_client.namespace, replace_stream("depth", lambda _: PointCloud2())):
        response = cameraless_client.wait_for_message_text("sensor_msgs/msg/PointCloud2")
    assert response.affordance.status == Status.NO_DEPTH


def test_two_publishers_return_bad_input_with_node_names_until_one_stops(client):
    build_frame = replace_stream("depth", lambda stamp_s: make_depth_image(stamp_s, depth_mm=2000))
    with FakeCamera(client.namespace, build_frame, name="bag_player"):
        message = client.wait_for_message_text("bag_player").message
        assert f"{client.namespace}/bag_player and {client.namespace}/camera," in message
        assert {client.ground().affordance.status for _ in range(3)} == {Status.BAD_INPUT}
        status, _ = client.wait_for_diagnostic(lambda status, _: "bag_player" in status.message)
        assert status.level == DiagnosticStatus.WARN
    assert wait_for_depth_m(client) == pytest.approx(0.74)


def test_two_camera_info_publishers_in_one_node_are_accepted(client, camera):
    camera.node.create_publisher(CameraInfo, "camera_info", 5)
    wait_until(lambda: client.node.count_publishers(f"{client.namespace}/camera_info") == 2)
    assert wait_for_new_frame_response(client).success


def test_driver_restarted_after_sigkill_is_not_reported_as_second_publisher(
    cameraless_client, tmp_path
):
    def ground_unless_stale():
        response = cameraless_client.ground()
        return response if response.affordance.status != Status.STALE_IMAGE else None

    with run_code_then_kill(f"camera = FakeCamera({cameraless_client.namespace!r})", tmp_path):
        cameraless_client.wait_for_status(Status.OK)
    cameraless_client.wait_for_status(Status.STALE_IMAGE)
    with FakeCamera(cameraless_client.namespace):
        response = wait_until(ground_unless_stale)
        assert response.affordance.status != Status.BAD_INPUT, response.message
        cameraless_client.wait_for_status(Status.OK)
    wait_until(
        lambda: not cameraless_client.node.count_publishers(f"{cameraless_client.namespace}/image")
    )

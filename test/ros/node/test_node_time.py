"""Frame age, simulation time, `not_before` and tf lookups."""

import math
import time
from importlib.util import find_spec

import numpy as np
import pytest
from camera_messages import make_header
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import Quaternion, TransformStamped
from node_harness import FakeCamera, build_plane_messages, get_stamp_s, wait_for_result, wait_until
from ros_packages import require_module
from rosgraph_msgs.msg import Clock

from tokag_ros.grounding import Status

TIMER_PERIOD_S = 0.05


class FakeBagPlayer(FakeCamera):
    """Emulates `ros2 bag play --clock`: while paused, it sends no frames and a constant /clock."""

    def __init__(self, namespace, publishes_clock=True):
        self.time_s, self.publishes_clock = 100.0, publishes_clock
        super().__init__(namespace, clock=lambda: self.time_s)
        clock_publisher = self.node.create_publisher(Clock, "/clock", 1)

        def advance_clock():
            self.time_s += TIMER_PERIOD_S * self.is_running
            if self.publishes_clock:
                clock_publisher.publish(Clock(clock=make_header(self.time_s).stamp))

        self.node.create_timer(TIMER_PERIOD_S, advance_clock)


def get_position_m(response):
    position = response.affordance.pose.pose.position
    return np.array([position.x, position.y, position.z])


def make_transform(parent_frame, child_frame="camera", *, stamp_s=0.0, x_m=0.0, yaw_rad=0.0):
    header = make_header(stamp_s, parent_frame)
    message = TransformStamped(header=header, child_frame_id=child_frame)
    message.transform.translation.x = x_m
    message.transform.rotation = Quaternion(z=math.sin(yaw_rad / 2), w=math.cos(yaw_rad / 2))
    return message


def test_paused_bag_under_sim_time_is_stale_only_after_clock_advances(cameraless_client):
    assert cameraless_client.set_parameters(use_sim_time=True).successful
    with FakeBagPlayer(cameraless_client.namespace) as player:
        wait_until(lambda: get_stamp_s(cameraless_client.ground().affordance) > 101)
        player.stop_stream()
        time.sleep(1.5)
        assert cameraless_client.ground().success
        player.time_s += 5
        assert "max_frame_age" in cameraless_client.wait_for_status(Status.STALE_IMAGE).message


def test_bag_paused_before_first_clock_message_is_not_stale(start_node, namespace):
    with start_node(namespace) as client, FakeBagPlayer(namespace, publishes_clock=False) as player:
        assert client.set_parameters(use_sim_time=True).successful
        client.wait_for_status(Status.OK)
        player.stop_stream()
        time.sleep(0.3)
        player.publishes_clock = True
        client.wait_for_diagnostic(lambda status, _: status.message == "ready")
        assert client.ground().success


@pytest.mark.parametrize(
    ("compute_stamp_s", "cause"),
    [
        (lambda now_s, start_s: start_s, "repeated one stamp"),
        (lambda now_s, start_s: now_s - 5, "above its minimum"),
        (lambda now_s, start_s: start_s + (now_s - start_s) / 10, "above its minimum"),
    ],
    ids=["frozen", "delayed", "increasingly delayed"],
)
def test_frozen_or_delayed_stream_is_stale_in_response_and_diagnostics(
    client, camera, compute_stamp_s, cause
):
    start_s = time.time() + 0.1
    camera.clock = lambda: compute_stamp_s(time.time(), start_s)
    status, values = client.wait_for_diagnostic(lambda status, _: cause in status.message)
    assert status.level == DiagnosticStatus.WARN and float(values["frame_age_s"]) > 0.99
    response = client.ground()
    assert response.affordance.status == Status.STALE_IMAGE and cause in response.message
    camera.clock = time.time
    client.wait_for_status(Status.OK)


def test_stream_with_zero_stamps_is_stale_only_after_it_stops(cameraless_client):
    with FakeCamera(cameraless_client.namespace, clock=lambda: 0):
        cameraless_client.wait_for_status(Status.OK)
        time.sleep(1.2)
        cameraless_client.wait_for_status(Status.OK)
    cameraless_client.wait_for_status(Status.STALE_IMAGE)


def test_paused_stream_without_clock_is_stale_until_max_frame_age_is_zero(client, camera):
    camera.stop_stream()
    message = client.wait_for_status(Status.STALE_IMAGE).message
    assert "--clock" in message and "max_frame_age:=0" in message
    assert client.set_parameters(max_frame_age=0).successful
    assert get_stamp_s(client.ground().affordance) == pytest.approx(camera.last_stamp_s, abs=1e-5)


@pytest.mark.parametrize("use_sim_time", [True, False])
def test_frames_from_before_bag_loop_are_discarded(cameraless_client, use_sim_time):
    assert cameraless_client.set_parameters(use_sim_time=use_sim_time, max_frame_age=0.0).successful
    with FakeBagPlayer(cameraless_client.namespace) as player:
        wait_until(lambda: get_stamp_s(cameraless_client.ground().affordance) > 100.5)
        player.run_on_executor(setattr, player, "time_s", 5.0)
        wait_until(lambda: 0 < get_stamp_s(cameraless_client.ground().affordance) < 100)
        response = cameraless_client.ground(not_before=make_header(100).stamp)
    assert response.affordance.status == Status.STALE_IMAGE
    assert "not_before" in response.message


def test_not_before_waits_for_later_frame_without_blocking_other_calls(cameraless_client):
    stamp_s = 10.0
    assert cameraless_client.set_parameters(max_frame_age=0.0).successful  # The stamp repeats.
    with FakeCamera(cameraless_client.namespace, clock=lambda: stamp_s):
        cameraless_client.wait_for_status(Status.OK)
        waiting_future = cameraless_client.ground_async(not_before=make_header(20.0).stamp)
        with cameraless_client.lock_inference() as wait_until_blocked:
            blocked_future = cameraless_client.ground_async(object="slow cup")
            wait_until_blocked()
            assert not waiting_future.done()
            stamp_s = 20.0
        assert get_stamp_s(wait_for_result(blocked_future).affordance) == 10.0
        assert get_stamp_s(wait_for_result(waiting_future).affordance) == 20.0


def test_queued_call_returns_stale_image_if_frame_expires_while_it_waits(client, camera):
    with client.lock_inference() as wait_until_blocked:
        blocked_future = client.ground_async(object="slow cup")
        wait_until_blocked()
        queued_future = client.ground_async()
        time.sleep(0.3)
        camera.stop_stream()
        time.sleep(1.5)
    assert wait_for_result(blocked_future).success
    assert wait_for_result(queued_future).affordance.status == Status.STALE_IMAGE


def test_unknown_target_frame_returns_no_transform_while_models_are_busy(client):
    """This holds with and without tf2_ros."""
    with client.lock_inference() as wait_until_blocked:
        client.ground_async(object="slow cup")
        wait_until_blocked()
        response = client.ground(target_frame="nowhere")
    assert response.affordance.status == Status.NO_TRANSFORM
    assert "'camera'" in response.message and "'nowhere'" in response.message
    assert ("tf2_ros is not installed" in response.message) == (find_spec("tf2_ros") is None)
    assert np.isnan(get_position_m(response)).all()


def publish_outdated_transform(client, broadcaster, parent_frame):
    """Make `parent_frame` known to the node. Returns the first response with a heatmap for it."""

    def request_heatmap():
        broadcaster.sendTransform(make_transform(parent_frame, stamp_s=time.time() - 5, x_m=5.0))
        response = client.ground(target_frame=parent_frame, include_images=True)
        return response if response.affordance.heatmap.data else None

    return wait_until(request_heatmap)


def test_outdated_transform_returns_no_transform_with_heatmap(client, camera):
    broadcaster = require_module("tf2_ros").TransformBroadcaster(camera.node)
    response = publish_outdated_transform(client, broadcaster, "stalled_arm")
    assert response.affordance.status == Status.NO_TRANSFORM
    assert "'camera'" in response.message and "'stalled_arm'" in response.message
    assert np.isnan(get_position_m(response)).all()


def test_pose_is_transformed_to_target_frame(client, camera):
    broadcaster = require_module("tf2_ros").StaticTransformBroadcaster(camera.node)
    broadcaster.sendTransform(make_transform("base", "fixed_camera", x_m=1.0, yaw_rad=math.pi / 2))
    camera.build_frame = lambda stamp_s: build_plane_messages(stamp_s, "fixed_camera")

    def ground_in_fixed_camera():
        response = client.ground()
        return response if response.affordance.header.frame_id == "fixed_camera" else None

    x, y, z = get_position_m(wait_until(ground_in_fixed_camera))
    assert client.set_parameters(target_frame="base").successful
    response = client.wait_for_status(Status.OK)
    assert response.affordance.pose.header.frame_id == "base"
    np.testing.assert_allclose(get_position_m(response), (1 - y, x, z), atol=1e-6)
    overridden_response = client.ground(target_frame="fixed_camera")
    np.testing.assert_allclose(get_position_m(overridden_response), (x, y, z))


def test_workspace_and_robot_links_are_looked_up_in_tf(client, camera):
    broadcaster = require_module("tf2_ros").StaticTransformBroadcaster(camera.node)
    broadcaster.sendTransform(make_transform("camera", "robot_hand", x_m=5.0))
    assert client.set_parameters(robot_links=["robot_hand"]).successful
    client.wait_for_status(Status.OK)
    assert client.set_parameters(
        workspace=[-1, -1, 0, 1, 1, 9], workspace_frame="robot_hand"
    ).successful
    assert client.ground().affordance.status == Status.OBJECT_NOT_FOUND
    assert client.set_parameters(robot_links=["robot_hand", "missing_link"]).successful
    assert client.ground().affordance.status == Status.NO_TRANSFORM


def test_moving_camera_transform_is_looked_up_at_image_stamp_before_inference(cameraless_client):
    tf2_ros = require_module("tf2_ros")
    time_s = 100.0
    assert cameraless_client.set_parameters(max_frame_age=0.0).successful  # The stamp repeats.
    with FakeCamera(cameraless_client.namespace, clock=lambda: time_s) as camera:
        broadcaster = tf2_ros.TransformBroadcaster(camera.node)

        def publish_transforms():
            """The camera moves at 1 m/s along x, and tf is 1 s ahead of the images."""
            stamps_s = (time_s - 1, time_s + 1)
            broadcaster.sendTransform(
                [make_transform("arm", stamp_s=stamp_s, x_m=stamp_s) for stamp_s in stamps_s]
            )

        camera.node.create_timer(TIMER_PERIOD_S, publish_transforms)
        camera_position_m = get_position_m(cameraless_client.wait_for_status(object="slow cup"))
        cameraless_client.wait_for_status(Status.OK, target_frame="arm")
        with cameraless_client.lock_inference() as wait_until_blocked:
            future = cameraless_client.ground_async(object="slow cup", target_frame="arm")
            wait_until_blocked()
            time_s = 200.0  # The image stamp leaves tf's history of 10 s.
            time.sleep(0.5)
        expected_position_m = camera_position_m + np.array([100, 0, 0])
        np.testing.assert_allclose(get_position_m(wait_for_result(future)), expected_position_m)

        time_s = 50.0  # A bag loops. Unless it is cleared, tf rejects these transforms as old.
        wait_until(
            lambda: abs(get_position_m(cameraless_client.ground(target_frame="arm"))[0] - 50) < 1
        )


def test_transform_that_arrives_during_inference_is_used(client, camera):
    broadcaster = require_module("tf2_ros").TransformBroadcaster(camera.node)
    wait_until(broadcaster.pub_tf.get_subscription_count)
    assert client.set_parameters(transform_timeout=0.0).successful
    publish_outdated_transform(client, broadcaster, "late_arm")
    with client.lock_inference() as wait_until_blocked:
        future = client.ground_async(object="slow cup", target_frame="late_arm")
        wait_until_blocked()
        stamps_s = (time.time() - 8, time.time() + 1)
        broadcaster.sendTransform(
            [make_transform("late_arm", stamp_s=stamp_s, x_m=5.0) for stamp_s in stamps_s]
        )
        time.sleep(1.0)
    response = wait_for_result(future)
    assert response.success and get_position_m(response)[0] == pytest.approx(5, abs=0.5)


def test_transforms_from_before_simulation_reset_are_discarded(cameraless_client):
    tf2_ros = require_module("tf2_ros")
    assert cameraless_client.set_parameters(use_sim_time=True, target_frame="reset_arm").successful
    with FakeBagPlayer(cameraless_client.namespace) as player:
        broadcaster, x_m = tf2_ros.TransformBroadcaster(player.node), 0.0

        def publish_transform():
            if player.is_running:
                transform = make_transform("reset_arm", stamp_s=player.time_s, x_m=x_m)
                broadcaster.sendTransform(transform)

        def has_pose_after_102_s():
            response = cameraless_client.ground()
            return response.success and get_stamp_s(response.affordance) > 102

        player.node.create_timer(TIMER_PERIOD_S, publish_transform)
        wait_until(has_pose_after_102_s)
        player.stop_stream()
        time.sleep(0.3)
        player.time_s, x_m = 101.0, 5.0
        cameraless_client.wait_for_status(Status.NO_IMAGE)  # The clock jump has cleared the buffer.
        player.is_running = True
        assert get_position_m(cameraless_client.wait_for_status())[0] == pytest.approx(5, abs=0.5)

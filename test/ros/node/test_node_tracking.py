"""The action `~/track_affordance`."""

import dataclasses
import time

import numpy as np
import pytest
from action_msgs.msg import GoalStatus
from approach_scenes import EMPTY_FRAME, INITIAL_FRAME, TOP_M, remove_depth
from camera_messages import make_header
from geometry_msgs.msg import PoseStamped, TransformStamped
from moving_scenes import MUG_RANGE_M, SWAP_SEQUENCE
from node_harness import (
    FakeCamera,
    NodeClient,
    get_stamp_s,
    run_code_then_kill,
    wait_for_result,
    wait_until,
)
from ros_packages import require_module
from sensor_msgs.msg import RegionOfInterest
from sequence_messages import make_camera_transform, make_frame_messages
from tokag_ros.msg import Affordance

from tokag_ros.following import FOLLOW_STAGE
from tokag_ros.grounding import Status
from tokag_ros.ros.conversions.messages import parse_vector


class SequenceCamera(FakeCamera):
    """Repeats one frame of a sprite sequence at 30 Hz, until `set_frame` replaces it."""

    def __init__(self, namespace, frame):
        self._frame = frame
        super().__init__(
            namespace, lambda stamp_s: make_frame_messages(self._frame, stamp_s), rate_hz=30
        )

    def set_frame(self, frame):
        """Replace the frame, and wait until it has been published."""
        self._frame, change_time_s = frame, time.time()
        wait_until(lambda: self.last_stamp_s > change_time_s)


@pytest.fixture
def sequence_camera(cameraless_client):
    with SequenceCamera(cameraless_client.namespace, next(iter(SWAP_SEQUENCE))) as camera:
        cameraless_client.wait_for_status(Status.OK)
        yield camera


def list_successful_stamps_s(feedback):
    return [get_stamp_s(message.affordance) for message in feedback if message.success]


def list_statuses(feedback):
    return [message.affordance.status for message in feedback]


def is_tracked(feedback_message):
    return any(timing.stage == FOLLOW_STAGE for timing in feedback_message.affordance.timings)


def test_goal_grounds_once_processes_backlog_and_tracks_same_instance(
    cameraless_client, sequence_camera
):
    frames, initial_count = list(SWAP_SEQUENCE), cameraless_client.count_events("grounded")
    with cameraless_client.lock_inference() as wait_until_blocked:
        goal_handle, feedback = cameraless_client.send_goal(object="slow marked mug")
        wait_until_blocked()
        for frame in frames:
            sequence_camera.set_frame(frame)
    with cameraless_client.record_topic(PoseStamped, "tokag/peak") as peaks:
        wait_until(lambda: len(feedback) > 3 and len(peaks) > 3)
    assert [is_tracked(message) for message in feedback[:3]] == [False, True, True]
    for message, frame in [(feedback[0], frames[0]), (feedback[1], frames[-1])]:
        pixel_xy = message.affordance.pixel_x, message.affordance.pixel_y
        assert pixel_xy == pytest.approx(frame.pixel, abs=3)
    assert peaks[-1].pose.position.z == pytest.approx(MUG_RANGE_M)

    sequence_camera.set_frame(dataclasses.replace(frames[-1], rgb=np.zeros_like(frames[-1].rgb)))
    wait_until(lambda: Status.LOST in list_statuses(feedback))
    lost_message = feedback[list_statuses(feedback).index(Status.LOST)]
    assert not lost_message.success and np.isnan(lost_message.affordance.pose.pose.position.x)
    sequence_camera.set_frame(frames[-1])
    wait_until(lambda: feedback[-1].success)
    assert feedback[-1].affordance.pixel_x == pytest.approx(frames[-1].pixel[0], abs=3)
    cameraless_client.cancel_goal(goal_handle)
    assert cameraless_client.count_events("grounded") == initial_count + 1


def test_concurrent_goals_keep_tracking_while_models_are_busy(cameraless_client, sequence_camera):
    goals = [cameraless_client.send_goal(object="marked mug") for _ in range(2)]
    wait_until(lambda: all(feedback for _, feedback in goals))

    def count_feedback():
        return np.array([len(feedback) for _, feedback in goals])

    with cameraless_client.lock_inference() as wait_until_blocked:
        future = cameraless_client.ground_async(object="slow cup")
        wait_until_blocked()
        initial_counts = count_feedback()
        wait_until(lambda: all(count_feedback() > initial_counts + 5))
    assert wait_for_result(future).success
    for goal_handle, feedback in goals:
        assert cameraless_client.cancel_goal(goal_handle).result.success and is_tracked(
            feedback[-1]
        )


def test_tracking_uses_transform_at_frame_stamp_and_continues_when_tf_stops(
    cameraless_client, sequence_camera
):
    broadcaster = require_module("tf2_ros").TransformBroadcaster(sequence_camera.node)
    start_s, speed_m_s = time.time(), 0.3  # The camera and the mug move together along z.

    def publish_transform():
        message = TransformStamped(header=make_header(time.time(), "rail"), child_frame_id="camera")
        message.transform.translation.z = speed_m_s * (get_stamp_s(message) - start_s)
        broadcaster.sendTransform(message)

    def list_tracked_affordances():
        return [
            message.affordance for message in feedback if message.success and is_tracked(message)
        ]

    timer = sequence_camera.node.create_timer(0.03, publish_transform)
    goal_handle, feedback = cameraless_client.send_goal(object="marked mug", target_frame="rail")
    wait_until(lambda: len(list_tracked_affordances()) > 5)
    timer.cancel()
    wait_until(lambda: list_statuses(feedback[-4:]) == [Status.NO_TRANSFORM] * 4)
    cameraless_client.cancel_goal(goal_handle)
    for affordance in list_tracked_affordances():
        expected_z_m = MUG_RANGE_M + speed_m_s * (get_stamp_s(affordance) - start_s)
        assert affordance.pose.pose.position.z == pytest.approx(expected_z_m, abs=0.001)
    last_affordance = feedback[-1].affordance
    assert last_affordance.pixel_x >= 0 and np.isnan(last_affordance.pose.pose.position.z)


def test_goal_with_grasps_is_predicted_without_depth_until_the_position_is_empty(cameraless_client):
    client = cameraless_client
    assert client.set_parameters(max_prediction_age=60.0).successful
    with SequenceCamera(client.namespace, INITIAL_FRAME) as camera:
        broadcaster = require_module("tf2_ros").StaticTransformBroadcaster(camera.node)
        broadcaster.sendTransform(make_camera_transform(INITIAL_FRAME.camera_pose, 0.0))
        with client.record_topic(PoseStamped, "tokag/peak") as peaks:
            goal_handle, feedback = client.send_goal(
                object="marked block", target_frame="table", grasp_count=2
            )
            wait_until(lambda: peaks and sum(bool(message.grasps) for message in feedback) > 10)
            camera.set_frame(remove_depth(INITIAL_FRAME))
            wait_until(lambda: list_statuses(feedback).count(Status.PREDICTED) > 2)
            camera.set_frame(EMPTY_FRAME)
            wait_until(lambda: feedback[-1].affordance.status == Status.LOST)
        client.cancel_goal(goal_handle)
    measured = [message for message in feedback if message.success][-1]
    predicted = [message for message in feedback if message.affordance.status == Status.PREDICTED]
    measured_s = get_stamp_s(measured.affordance)
    assert len(measured.grasps) == 2 and measured.pose_age == 0
    for message in predicted:
        pose = message.affordance.pose
        assert not message.success and len(message.grasps) == 2
        assert parse_vector(pose.pose.position) == pytest.approx(TOP_M, abs=0.004)
        assert get_stamp_s(pose) == pytest.approx(measured_s, abs=1e-3, rel=0)
        assert message.pose_age == pytest.approx(
            get_stamp_s(message.affordance) - measured_s, abs=1e-3
        )
    peak_stamps_s = [get_stamp_s(peak) for peak in peaks]
    assert np.diff(peak_stamps_s).min() > 1e-3  # no predicted pose repeats a stamp
    assert not feedback[-1].grasps


def test_goal_succeeds_after_max_results_with_increasing_stamps(client):
    goal_handle, feedback = client.send_goal(max_results=4)
    response = client.wait_for_goal(goal_handle)
    assert response.status == GoalStatus.STATUS_SUCCEEDED
    assert response.result.success and response.result.result_count == 4
    assert len(feedback) >= 2  # The client drops feedback that arrives after the result.
    stamps_s = list_successful_stamps_s(feedback)
    assert stamps_s == sorted(set(stamps_s))


def test_result_after_slow_inference_skips_older_frames(client, camera):
    with client.lock_inference() as wait_until_blocked:
        goal_handle, _ = client.send_goal(object="slow cup", max_results=2)
        wait_until_blocked()
        time.sleep(0.5)
        skipped_stamp_s = camera.last_stamp_s
        time.sleep(0.5)
    assert get_stamp_s(client.wait_for_goal(goal_handle).result.affordance) > skipped_stamp_s


def test_cancel_interrupts_inference(client):
    initial_count = client.count_events("cancelled")
    with client.lock_inference() as wait_until_blocked:
        goal_handle, feedback = client.send_goal(object="slow cup")
        wait_until_blocked()
        response = client.cancel_goal(goal_handle)
        wait_until(lambda: client.count_events("cancelled") > initial_count)
        assert client.ground().success
    assert response.status == GoalStatus.STATUS_CANCELED
    assert not response.result.success and not feedback


def test_full_goal_queue_aborts_new_goal_but_serves_calls(client):
    assert client.set_parameters(queue_size=1).successful
    goal_handle, feedback = client.send_goal()
    for _ in range(3):
        feedback_count = len(feedback)
        assert client.ground().success
        wait_until(lambda count=feedback_count: len(feedback) > count)
    second_response = client.wait_for_goal(client.send_goal()[0])
    assert second_response.status == GoalStatus.STATUS_ABORTED
    assert second_response.result.affordance.status == Status.BUSY
    assert client.cancel_goal(goal_handle).status == GoalStatus.STATUS_CANCELED


def test_goal_reports_stale_image_while_camera_is_paused_then_resumes(client, camera):
    goal_handle, feedback = client.send_goal()
    wait_until(lambda: feedback)
    camera.stop_stream()
    wait_until(lambda: feedback[-1].affordance.status == Status.STALE_IMAGE)
    camera.is_running = True
    wait_until(lambda: feedback[-1].success)
    client.cancel_goal(goal_handle)
    stamps_s = list_successful_stamps_s(feedback)
    assert len(stamps_s) == len(set(stamps_s))


def test_invalid_goal_is_aborted_with_message(client):
    for fields in ({"object": ""}, {"roi": RegionOfInterest(x_offset=900, width=9, height=9)}):
        response = client.wait_for_goal(client.send_goal(**fields)[0])
        assert response.status == GoalStatus.STATUS_ABORTED
        assert response.result.affordance.status == Status.INVALID_REQUEST
        assert response.result.message


def test_goal_of_killed_client_is_evicted_and_goal_of_running_client_continues(client, tmp_path):
    assert client.set_parameters(queue_size=2).successful
    live_goal_handle, _ = client.send_goal()
    time.sleep(2.0)  # The node counts a client that appears earlier as this goal's possible sender.
    code = f"client = NodeClient({client.namespace!r}); client.send_goal(object='orphan')"
    with (
        client.record_topic(Affordance, "tokag/affordance") as affordances,
        run_code_then_kill(code, tmp_path),
    ):
        wait_until(lambda: any(affordance.object == "orphan" for affordance in affordances))

    def try_new_goal():
        time.sleep(0.2)
        goal_handle, _ = client.send_goal(max_results=1)
        return client.wait_for_goal(goal_handle).status == GoalStatus.STATUS_SUCCEEDED

    wait_until(try_new_goal)
    assert client.cancel_goal(live_goal_handle).status == GoalStatus.STATUS_CANCELED


def test_goal_ends_when_no_action_client_remains(client):
    with client.remove_action_client():
        with NodeClient(client.namespace) as temporary_client:
            _, feedback = temporary_client.send_goal(object="slow cup")
            wait_until(lambda: feedback)
        client.wait_for_diagnostic(
            lambda _, values: "client seems to have disconnected" in values["last_error"]
        )
        with client.record_topic(Affordance, "tokag/affordance") as affordances:
            wait_until(lambda: client.ground(object="plate").success and len(affordances) > 3)
        assert {affordance.object for affordance in affordances} == {"plate"}

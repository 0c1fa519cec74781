"""The frame in a service request's fields `image`, `depth` and `camera_info`."""

import pytest
from camera_messages import make_camera_info, make_color_image, make_depth_image, make_header
from geometry_msgs.msg import TransformStamped
from node_harness import SpinningNode, wait_until
from ros_packages import require_module
from stub_grounder import PLACEMENT, SETTINGS, StubGrounder
from tokag_ros.srv import GroundAffordance

from tokag_ros.core.errors import StatusError
from tokag_ros.grounding import Status
from tokag_ros.ros.camera.clock import ClockEpoch
from tokag_ros.ros.processing import AffordanceRequest, process_frame
from tokag_ros.ros.transforms import SubscribedTransforms

FRAME = {
    "image": make_color_image(),
    "depth": make_depth_image(),
    "camera_info": make_camera_info(),
}


def parse_request(**fields):
    fields = {name: value for name, value in fields.items() if value is not None}
    message = GroundAffordance.Request(action="hold", object="cup", **fields)
    return AffordanceRequest.from_message(message)


@pytest.mark.parametrize(
    ("overrides", "expected_status", "expected_text"),
    [
        ({}, Status.OK, ""),
        ({"image": make_color_image(0), "depth": make_depth_image(0)}, Status.OK, ""),
        ({"depth": None}, Status.NO_DEPTH, "sets image without depth"),
        ({"camera_info": None}, Status.NO_DEPTH, "camera_info topic or request field"),
        ({"depth": make_depth_image(1.2)}, Status.NO_DEPTH, "pairing_tolerance"),
        ({"depth": make_depth_image(1, "infrared")}, Status.BAD_INPUT, "'infrared'"),
        ({"depth": make_depth_image(size=(64, 36))}, Status.BAD_INPUT, "aspect ratio"),
        ({"depth": make_color_image()}, Status.BAD_INPUT, "'rgb8'"),
    ],
)
def test_supplied_frame_is_validated_like_a_camera_frame(overrides, expected_status, expected_text):
    request = parse_request(**FRAME | overrides)
    frame = request.supplied_frame.build_frame(SETTINGS)
    result = process_frame(StubGrounder(PLACEMENT), frame, request, SETTINGS, None).result
    assert result.status is expected_status and expected_text in result.message


def test_depth_without_image_is_an_invalid_request():
    assert parse_request().supplied_frame is None
    with pytest.raises(StatusError, match="sets depth and camera_info without image") as raised:
        parse_request(**FRAME | {"image": None}).validate_query()
    assert raised.value.status is Status.INVALID_REQUEST


def test_image_before_not_before_is_stale():
    supplied_frame = parse_request(**FRAME).supplied_frame
    assert supplied_frame.build_frame(SETTINGS, 10**9).stamp_ns == 10**9
    with pytest.raises(StatusError, match=r"0\.500 s earlier than not_before"):
        supplied_frame.build_frame(SETTINGS, 15 * 10**8)


def test_transform_of_an_old_frame_is_retained_and_its_lookup_keeps_the_tf_buffer():
    tf2_ros = require_module("tf2_ros")
    with SpinningNode("/", "arm") as arm:
        transforms = SubscribedTransforms(arm.node, ClockEpoch())
        broadcaster = tf2_ros.TransformBroadcaster(arm.node)
        live_lookup = transforms.create_lookup(timeout_s=0.0)
        lookup = transforms.create_retaining_lookup(timeout_s=0.0)

        def publish_and_check_arrival(stamp_s):
            transform = TransformStamped(header=make_header(stamp_s, "arm"), child_frame_id="eye")
            transform.transform.translation.x = float(stamp_s)
            broadcaster.sendTransform(transform)
            try:
                return live_lookup("arm", "eye", 0)[0, 3] == stamp_s
            except StatusError:
                return False

        wait_until(lambda: publish_and_check_arrival(1))
        assert lookup("arm", "eye", 10**9)[0, 3] == 1
        wait_until(lambda: publish_and_check_arrival(59))
        wait_until(lambda: publish_and_check_arrival(60))  # tf2 prunes before it inserts.
        assert lookup("arm", "eye", 10**9)[0, 3] == 1
        with pytest.raises(StatusError):
            lookup("arm", "eye", 2 * 10**9)
        assert live_lookup("arm", "eye", 60 * 10**9)[0, 3] == 60

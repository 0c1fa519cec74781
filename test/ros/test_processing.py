"""Processing one request on one frame, and converting the reply to an Affordance message."""

import math

import numpy as np
import pytest
from camera_messages import (
    FOCAL_PX,
    HEIGHT,
    WIDTH,
    make_camera_info,
    make_color_image,
    make_depth_image,
    make_header,
    make_image,
)
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import RegionOfInterest
from tokag_ros.msg import Affordance, Region
from tokag_ros.srv import GroundAffordance

from tokag_ros.core.errors import StatusError, UnknownFrameError
from tokag_ros.core.settings import FrameSettings
from tokag_ros.grounding import Cancelled, Grounder, Result, Status
from tokag_ros.ros.camera.buffer import FrameBuffer
from tokag_ros.ros.camera.frames import BufferedMessage, Stream
from tokag_ros.ros.conversions.decoding import decode_depth
from tokag_ros.ros.conversions.messages import build_affordance_message
from tokag_ros.ros.processing import AffordanceRequest, Reply, process_frame

HOLD_CUP = AffordanceRequest("hold", "cup")
# The camera is 2 m above the point (1, 0) of the floor, and looks down.
CAMERA_TO_BASE = np.array([[1.0, 0, 0, 1], [0, -1, 0, 0], [0, 0, -1, 2], [0, 0, 0, 1]])


def lookup_base_transform(target, source, stamp_ns):
    if (target, source, stamp_ns) != ("base", "camera", 10**9):
        raise StatusError(Status.NO_TRANSFORM, "not connected")
    return CAMERA_TO_BASE


@pytest.fixture(scope="module")
def process_request(tiny_models):
    base_settings = FrameSettings.from_preset("paper", max_new_tokens=2, **tiny_models)
    grounder = Grounder(base_settings)

    def process_request(
        request=HOLD_CUP, *, lookup=lookup_base_transform, cancelled=None, **overrides
    ):
        """Each of `overrides` replaces a setting or a stream's message; None omits a message."""
        buffer = FrameBuffer()
        defaults = make_color_image(), make_depth_image(), make_camera_info()
        for stream, default in zip(Stream, defaults, strict=True):
            if (message := overrides.pop(stream.value, default)) is not None:
                buffer.add_message(stream, BufferedMessage.from_message(message, 0))
        settings = base_settings.replace(**overrides)
        frame = buffer.select_frame(settings, 0)
        return process_frame(
            grounder.with_settings(settings), frame, request, settings, lookup, cancelled
        )

    return process_request


def compute_peak_ray(reply):
    x, y = reply.result.regions[0].pose.pixel
    return np.array([(x - WIDTH / 2) / FOCAL_PX, (y - HEIGHT / 2) / FOCAL_PX, 1])


def assert_heatmap_but_no_pose(reply, status, *expected_texts):
    assert reply.result.status is status
    assert all(text in reply.result.message for text in expected_texts), reply.result.message
    assert reply.result.heatmap.shape == (HEIGHT, WIDTH) and reply.result.pixel
    assert not any(region.pose for region in reply.result.regions)


@pytest.mark.parametrize("size", [(WIDTH, HEIGHT), (WIDTH // 2, HEIGHT // 2)])
def test_position_is_on_the_pixel_ray_at_the_measured_depth(process_request, size):
    reply = process_request(depth=make_depth_image(size=size))
    assert reply.result.status is Status.OK and reply.pose_frame_id == "camera"
    np.testing.assert_allclose(reply.result.position, 0.74 * compute_peak_ray(reply), atol=0.007)


@pytest.mark.parametrize(
    ("overrides", "expected_texts"),
    [
        ({"depth": None}, ["depth topic", "range_source"]),
        ({"depth": make_depth_image(1.2)}, ["0.200 s", "enable_sync"]),
        ({"depth": make_depth_image(depth_mm=0)}, ["depth"]),
        ({"camera_info": None}, ["camera_info"]),
        ({"camera_info": None, "range_source": "plane", "plane": (0, 0, 1, -1)}, ["camera_info"]),
    ],
)
def test_missing_range_input_gives_no_depth_and_no_pose(process_request, overrides, expected_texts):
    assert_heatmap_but_no_pose(process_request(**overrides), Status.NO_DEPTH, *expected_texts)


def make_modified_info(**fields):
    info = make_camera_info()
    for name, value in fields.items():
        setattr(info, name, value)
    return info


@pytest.mark.parametrize(
    ("overrides", "expected_texts"),
    [
        (
            {"depth": make_depth_image(1.0, "depth_frame")},
            ["'depth_frame'", "'camera'", "align_depth.enable"],
        ),
        ({"depth": make_depth_image(size=(64, 36))}, ["64 x 36", "depth_registration"]),
        ({"camera_info": make_modified_info(k=[0.0] * 9)}, ["uncalibrated", "'camera'"]),
        ({"camera_info": make_modified_info(width=128)}, ["128 x 48", "64 x 48"]),
        ({"camera_info": make_camera_info(1.0, "infrared")}, ["'infrared'"]),
        ({"image": make_image(np.zeros((2, 2), np.uint8), "rgb8")}, ["malformed"]),
    ],
)
def test_bad_input_message_includes_the_cause(process_request, overrides, expected_texts):
    result = process_request(**overrides).result
    assert result.status is Status.BAD_INPUT
    assert all(text in result.message for text in expected_texts), result.message


def test_range_source_none_needs_only_color(process_request):
    reply = process_request(
        range_source="none", depth=None, camera_info=None, target_frame="nowhere"
    )
    assert_heatmap_but_no_pose(reply, Status.OK)


@pytest.mark.parametrize(
    ("plane", "plane_frame", "range_m"),
    [((0, 0, 1, -0.5), "", 0.5), ((0, 0, 1, -0.8), "base", 1.2)],
)
def test_plane_intersection_gives_the_position(process_request, plane, plane_frame, range_m):
    reply = process_request(range_source="plane", plane=plane, plane_frame=plane_frame, depth=None)
    np.testing.assert_allclose(reply.result.position, range_m * compute_peak_ray(reply), atol=1e-6)
    assert (
        build_affordance_message(reply, HOLD_CUP).regions[0].position_source
        == Region.POSITION_PLANE
    )


def test_request_target_frame_overrides_the_setting(process_request):
    reply = process_request(
        AffordanceRequest("hold", "cup", target_frame="/base"), target_frame="nowhere"
    )
    expected = CAMERA_TO_BASE @ [*0.74 * compute_peak_ray(reply), 1]
    np.testing.assert_allclose(reply.result.position, expected[:3], atol=1e-5)
    np.testing.assert_allclose(reply.result.regions[0].pose.points_m[:, 2], 2 - 0.74, atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        {"target_frame": "nowhere"},
        {"range_source": "plane", "plane": (0, 0, 1, -1), "plane_frame": "nowhere"},
    ],
)
def test_no_transform_message_includes_both_frames(process_request, overrides):
    assert_heatmap_but_no_pose(
        process_request(**overrides), Status.NO_TRANSFORM, "'nowhere'", "'camera'"
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"target_frame": "nowhere"},
        {"range_source": "plane", "plane": (0, 0, 1, -1), "plane_frame": "nowhere"},
    ],
)
def test_unknown_tf_frame_is_rejected_before_the_first_model_step(process_request, overrides):
    def raise_unknown_frame(*_):
        raise UnknownFrameError(Status.NO_TRANSFORM, "does not exist")

    result = process_request(lookup=raise_unknown_frame, cancelled=lambda: True, **overrides).result
    assert result.status is Status.NO_TRANSFORM and "'nowhere'" in result.message


def test_transform_is_looked_up_before_the_first_model_step(process_request):
    lookup_calls = []
    with pytest.raises(Cancelled):
        process_request(
            lookup=lambda *arguments: lookup_calls.append(arguments) or CAMERA_TO_BASE,
            cancelled=lambda: True,
            target_frame="base",
        )
    assert lookup_calls == [("base", "camera", 10**9)]


def make_delayed_lookup():
    """Return a lookup that fails on its first call only."""
    lookups = iter([lambda *_: lookup_base_transform("nowhere", "", 0)])
    return lambda *arguments: next(lookups, lambda *_: CAMERA_TO_BASE)(*arguments)


@pytest.mark.parametrize(
    "overrides",
    [
        {"target_frame": "base"},
        {"range_source": "plane", "plane": (0, 0, 1, -0.8), "plane_frame": "base"},
    ],
)
def test_transform_arriving_during_inference_is_used(process_request, overrides):
    reply = process_request(lookup=make_delayed_lookup(), **overrides)
    assert reply.result.status is Status.OK
    assert reply.result.position == process_request(**overrides).result.position


def test_unstamped_image_gets_no_transform_from_after_inference(process_request):
    reply = process_request(
        lookup=make_delayed_lookup(),
        target_frame="base",
        image=make_color_image(0),
        depth=make_depth_image(0),
    )
    assert_heatmap_but_no_pose(reply, Status.NO_TRANSFORM)


def test_image_without_frame_id_gets_no_position(process_request):
    empty_frame_ids = {
        "image": make_color_image(1.0, ""),
        "depth": make_depth_image(1.0, ""),
        "camera_info": make_camera_info(1, ""),
    }
    for overrides in (empty_frame_ids, {"image": make_color_image(1.0, "")}):
        result = process_request(**overrides).result
        assert result.status is Status.BAD_INPUT and "optical_frame" in result.message
    assert process_request(**empty_frame_ids, range_source="none").result.status is Status.OK
    assert process_request(**empty_frame_ids, optical_frame="eye").pose_frame_id == "eye"
    unaligned = empty_frame_ids | {"depth": make_depth_image(1.0, "infrared")}
    assert process_request(**unaligned, optical_frame="eye").result.status is Status.BAD_INPUT


def test_optical_frame_replaces_a_body_frame_in_tf_and_in_every_header(process_request):
    overrides = {
        "image": make_color_image(1, "link"),
        "depth": make_depth_image(1, "link"),
        "optical_frame": "camera",
        "camera_info": make_camera_info(1, "link"),
    }
    base_reply = process_request(**overrides, target_frame="base")
    assert (
        base_reply.result.position
        == process_request(target_frame="base").result.position
        is not None
    )
    message = build_affordance_message(process_request(**overrides), HOLD_CUP, True)
    stamped_fields = (message, message.pose, message.heatmap, message.depth, message.camera_info)
    assert {field.header.frame_id for field in stamped_fields} == {"camera"}
    assert overrides["camera_info"].header.frame_id == "link"


def test_integer_depth_uses_depth_scale_and_saturation_is_missing_depth(process_request):
    reply = process_request(depth=make_depth_image(depth_mm=3700), depth_scale=5000)
    assert reply.result.position[2] == pytest.approx(0.74)
    saturated = process_request(depth=make_depth_image(depth_mm=65535), depth_scale=10000)
    assert_heatmap_but_no_pose(saturated, Status.NO_DEPTH)


def test_roi_outside_the_image_is_an_invalid_request(process_request):
    assert (
        process_request(AffordanceRequest("hold", "cup", roi=(100, 0, 9, 9))).result.status
        is Status.INVALID_REQUEST
    )


def test_request_is_parsed_from_its_message_and_validated():
    message = GroundAffordance.Request(action="pour", object="jug", parts=["spout"])
    assert AffordanceRequest.from_message(message) == AffordanceRequest(
        "pour", "jug", None, ("spout",)
    )
    message.roi = RegionOfInterest(x_offset=1, y_offset=2, width=3, height=4)
    assert AffordanceRequest.from_message(message).roi == (1, 2, 3, 4)
    with pytest.raises(StatusError, match="action"):
        AffordanceRequest("", "jug").validate_query()


def serialize_and_restore(message):
    return deserialize_message(serialize_message(message), Affordance)


def test_affordance_message_repeats_the_first_region_and_is_small(process_request):
    reply = process_request(target_frame="base")
    message = build_affordance_message(reply, HOLD_CUP)
    assert len(serialize_message(message)) < 2000
    assert (message.status, message.action, message.object) == (Affordance.OK, "hold", "cup")
    assert message.header == make_header() and message.pose.header == make_header(1.0, "base")
    assert (message.pixel_x, message.pixel_y) == reply.result.pixel
    assert message.pose == message.regions[0].pose
    position, orientation = message.pose.pose.position, message.pose.pose.orientation
    assert (position.x, position.y, position.z) == reply.result.position
    expected_xyzw = reply.result.regions[0].pose.quaternion_xyzw.tolist()
    assert [getattr(orientation, axis) for axis in "xyzw"] == expected_xyzw


def test_include_images_adds_every_array(process_request):
    reply = process_request()
    message = serialize_and_restore(build_affordance_message(reply, HOLD_CUP, True))
    region = reply.result.regions[0]
    assert np.array_equal(decode_depth(message.heatmap), reply.result.heatmap)
    assert np.array_equal(decode_depth(message.depth), reply.depth_m)
    assert bytes(message.object_mask.data) == (reply.result.object_mask * np.uint8(255)).tobytes()
    assert bytes(message.regions[0].mask.data) == (region.mask * np.uint8(255)).tobytes()
    assert bytes(message.regions[0].points.data) == region.pose.points_m.tobytes()
    assert message.camera_info == make_camera_info() and message.heatmap.header == make_header()


def test_missing_position_is_serialized_as_nan(process_request):
    for reply in (process_request(depth=None), Reply(Result(Status.BUSY, "later"))):
        message = serialize_and_restore(build_affordance_message(reply, HOLD_CUP, True))
        assert math.isnan(message.pose.pose.position.x) and message.status == reply.result.status


def test_status_values_equal_the_message_constants():
    assert all(getattr(Affordance, status.name) == status for status in Status)

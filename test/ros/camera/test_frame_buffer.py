"""Frame selection: depth synchronization, staleness, and clock jumps."""

import gc
import itertools
import struct
import weakref

import pytest
from camera_messages import make_color_image
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import Image

from tokag_ros.core.errors import BadInput, Status, StatusError
from tokag_ros.core.settings import FrameSettings
from tokag_ros.ros.camera.buffer import CAPACITY, FrameBuffer
from tokag_ros.ros.camera.clock import ClockEpoch
from tokag_ros.ros.camera.frames import BufferedMessage, Stream

IMAGE, DEPTH, INFO = Stream
NS_PER_MS = 1_000_000


class FakeCamera:
    """Feeds a `FrameBuffer` with messages whose payload is their stamp in milliseconds."""

    def __init__(self, is_sim_time=False, clock_epoch=None):
        self.buffer, self.now_ms = FrameBuffer(lambda: is_sim_time, clock_epoch), 5_000
        self._sequence_numbers = itertools.count()

    def publish(self, stamp_ms, *streams):
        """Add a message to each of `streams`, by default all three, and return the last."""
        for stream in streams or Stream:
            arrival_ns = self.now_ms * NS_PER_MS
            steady_ns = arrival_ns + next(self._sequence_numbers)
            message = BufferedMessage(stamp_ms * NS_PER_MS, arrival_ns, steady_ns, lambda: stamp_ms)
            self.buffer.add_message(stream, message)
        return message

    def publish_at_20_hz(self, duration_s, compute_stamp_ms=lambda now_ms: now_ms):
        for _ in range(round(20 * duration_s)):
            self.now_ms += 50
            self.publish(round(compute_stamp_ms(self.now_ms)))

    def select_frame(self, max_age_s=1.0, not_before_ms=0, previous_frame=None, **settings):
        return self.buffer.select_frame(
            FrameSettings(max_frame_age=max_age_s, **settings),
            self.now_ms * NS_PER_MS,
            not_before_ns=not_before_ms * NS_PER_MS,
            previous_frame=previous_frame,
        )

    def select_pair(self, **options):
        """Return the selected image stamp and depth stamp, and whether the frame is complete."""
        frame = self.select_frame(**options)
        return frame.image, frame.depth, frame.is_complete

    def get_error(self, **options):
        with pytest.raises(StatusError) as exception_info:
            self.select_frame(**options)
        return exception_info.value


@pytest.fixture
def camera():
    return FakeCamera()


def test_depth_without_color_gives_no_image(camera):
    camera.publish(100, DEPTH, INFO)
    assert camera.get_error().status is Status.NO_IMAGE


def test_image_is_not_paired_with_previous_depth_while_its_own_is_in_transit(camera):
    camera.publish(100)
    camera.publish(133, IMAGE)
    assert camera.select_pair() == (100, 100, True)
    assert camera.select_pair(not_before_ms=133) == (133, None, False)
    camera.publish(133, DEPTH)
    assert camera.select_pair() == (133, 133, True)


@pytest.mark.parametrize(
    ("stamp_ms", "is_paired"), [(50, True), (150, True), (49, False), (151, False)]
)
def test_depth_is_paired_within_pairing_tolerance(camera, stamp_ms, is_paired):
    camera.publish(100, IMAGE, INFO)
    camera.publish(stamp_ms, DEPTH)
    assert camera.select_frame().depth == (stamp_ms if is_paired else None)
    assert camera.select_frame(pairing_tolerance=0.1).depth == stamp_ms


def test_frame_with_offset_depth_stamp_is_incomplete_until_the_rate_is_known(camera):
    for index in range(5):
        camera.publish(1000 + 100 * index, IMAGE, INFO)
        camera.publish(1033 + 100 * index, DEPTH)
        assert camera.select_frame().is_complete == (index == 4)


def test_depth_lagging_by_ten_frames_is_paired(camera):
    for stamp_ms in range(1000, 2000, 33):
        camera.publish(stamp_ms, IMAGE, INFO)
        camera.publish(stamp_ms - 330, DEPTH)
    assert camera.select_pair() == (1660, 1660, True)


def test_frame_is_complete_with_the_streams_that_range_source_requires(camera):
    camera.publish(100, IMAGE)
    assert camera.select_frame(range_source="none").is_complete
    plane_settings = {"range_source": "plane", "plane": (0, 0, 1, -1)}
    assert not camera.select_frame(**plane_settings).is_complete
    camera.publish(0, INFO)
    assert camera.select_frame(**plane_settings).is_complete
    assert not camera.select_frame().is_complete


def test_camera_info_nearest_in_time_is_selected(camera):
    camera.publish(100)
    camera.publish(133, INFO)
    assert camera.select_frame().camera_info == 100


def test_unstamped_messages_are_paired_by_arrival_time(camera):
    camera.publish(0)
    camera.now_ms += 33
    image, depth = camera.publish(0, IMAGE), camera.publish(0, DEPTH)
    frame = camera.select_frame()
    assert frame.buffered_image is image and frame.buffered_depth is depth and frame.is_complete
    camera.now_ms += 2_000
    camera.publish(0, IMAGE)
    assert camera.select_pair() == (0, None, False)


@pytest.mark.parametrize("stamp_ms", [1, 5_000, 9_999_999])
def test_age_is_measured_from_arrival_for_any_clock_offset(camera, stamp_ms):
    camera.publish(stamp_ms)
    camera.now_ms += 1_000
    assert camera.select_frame().image == stamp_ms
    camera.now_ms += 1
    error = camera.get_error()
    assert error.status is Status.STALE_IMAGE
    assert "use_sim_time" in error.message and "max_frame_age" in error.message
    assert camera.select_frame(max_age_s=0).image == stamp_ms


@pytest.mark.parametrize("offset_ms", [0, 10**9, -4_000])
@pytest.mark.parametrize(
    ("stall_ms", "compute_stamp_ms", "expected_text"),
    [
        (0, lambda now_ms: 6_000, "repeated one stamp"),
        (5_000, lambda now_ms: now_ms - 5_000, "latency is 5.0 s above"),
        (0, lambda now_ms: 6_000 + (now_ms - 6_000) / 2, "latency is 1.5 s above"),
    ],
)
def test_frozen_and_delayed_frames_are_stale_until_the_camera_recovers(
    camera, offset_ms, stall_ms, compute_stamp_ms, expected_text
):
    camera.publish_at_20_hz(1, lambda now_ms: now_ms + offset_ms)
    camera.now_ms += stall_ms
    camera.publish_at_20_hz(3, lambda now_ms: compute_stamp_ms(now_ms) + offset_ms)
    error = camera.get_error()
    assert error.status is Status.STALE_IMAGE and expected_text in error.message
    assert camera.select_frame(max_age_s=0).is_complete
    camera.publish_at_20_hz(0.05, lambda now_ms: now_ms + offset_ms)
    assert camera.select_frame().image == camera.now_ms + offset_ms


def test_old_stamps_on_the_node_clock_are_stale_unless_they_imply_a_clock_reset(camera):
    camera.now_ms = 10**6
    camera.publish_at_20_hz(1)
    camera.publish_at_20_hz(1, lambda now_ms: now_ms - 5_000)
    assert camera.get_error().status is Status.STALE_IMAGE
    camera.publish_at_20_hz(1, lambda now_ms: now_ms - 900_000)
    assert camera.select_frame().is_complete


def test_clock_drift_over_a_day_does_not_make_frames_stale(camera):
    for minute in range(24 * 60):
        camera.now_ms = 60_000 * minute
        camera.publish(round(camera.now_ms * (1 - 1e-4)) + 1)
        assert camera.select_frame().is_complete


@pytest.mark.parametrize("initial_time_ms", [0, 7_000, 900_000])
def test_frames_delivered_before_the_sim_clock_are_aged_by_their_stamps(initial_time_ms):
    camera = FakeCamera(is_sim_time=True)
    camera.now_ms = initial_time_ms
    for stamp_ms in range(102_000, 102_250, 50):
        camera.publish(stamp_ms)
    camera.now_ms = 102_200
    assert camera.select_frame().image == 102_200
    camera.publish_at_20_hz(2)
    assert camera.select_frame().image == camera.now_ms
    camera.now_ms += 1_001
    assert camera.get_error().status is Status.STALE_IMAGE


def test_frame_is_stale_when_the_sim_clock_starts_long_after_its_stamp():
    camera = FakeCamera(is_sim_time=True)
    camera.now_ms = 0
    camera.publish(100_000)
    camera.now_ms = 200_000
    assert camera.get_error().status is Status.STALE_IMAGE


def test_repeated_stamp_is_not_newer_than_the_previous_frame(camera):
    camera.publish(100)
    previous_frame = camera.select_frame()
    camera.publish_at_20_hz(0.2, lambda now_ms: 100)
    assert camera.get_error(previous_frame=previous_frame).status is Status.STALE_IMAGE


def test_stale_complete_frame_is_not_selected_after_depth_stops(camera):
    camera.publish(100)
    camera.now_ms += 2_000
    camera.publish(2_100, IMAGE)
    assert camera.select_pair() == (2_100, None, False)
    assert "2.000 s" in camera.select_frame().depth_error.message


def test_not_before_rejects_earlier_stamps(camera):
    camera.publish(100)
    assert "not_before" in camera.get_error(not_before_ms=101).message
    assert camera.select_frame(not_before_ms=100).image == 100


def test_selection_after_previous_frame_returns_the_newest_arrival(camera):
    camera.publish(100)
    frame = camera.select_frame()
    assert camera.get_error(previous_frame=frame).status is Status.STALE_IMAGE
    camera.publish(133)
    camera.publish(166)
    frame = camera.select_frame(previous_frame=frame)
    assert frame.image == 166
    camera.publish(10)
    assert camera.select_frame(previous_frame=frame).image == 10


@pytest.mark.parametrize(("first_stream", "second_stream"), [(IMAGE, DEPTH), (DEPTH, IMAGE)])
def test_synchronizer_does_not_pair_messages_across_clock_epochs(
    camera, first_stream, second_stream
):
    for stamp_ms in (100, 133, 166):
        camera.publish(stamp_ms)
    camera.publish(100, first_stream)
    expected = (100, None, False) if first_stream is IMAGE else (166, 166, True)
    assert camera.select_pair() == expected
    camera.publish(100, second_stream)
    assert camera.select_pair() == (100, 100, True)


@pytest.mark.parametrize("node_clock_jumps_first", [False, True])
def test_jump_callback_runs_once_when_image_stamps_jump_backward(node_clock_jumps_first):
    clock_epoch, jump_times_ms = ClockEpoch(), []
    camera = FakeCamera(clock_epoch=clock_epoch)
    clock_epoch.add_jump_callback(lambda: jump_times_ms.append(camera.now_ms))
    for stamp_ms in (4_000, 4_000, 0, 4_033):  # neither a repeated nor a missing stamp is a jump
        camera.publish(stamp_ms)
    camera.now_ms = 100 if node_clock_jumps_first else 5_100
    camera.publish(100)
    camera.publish(133)
    assert jump_times_ms == [camera.now_ms]


def test_backward_node_clock_jump_clears_images_and_keeps_camera_info(camera):
    camera.publish(100)
    camera.now_ms = 0
    assert camera.get_error().status is Status.NO_IMAGE
    camera.publish(200, IMAGE, DEPTH)
    assert camera.select_pair() == (200, 200, True)


def test_buffer_releases_messages_beyond_its_capacity(camera):
    references = [weakref.ref(camera.publish(stamp_ms, IMAGE)) for stamp_ms in range(100)]
    gc.collect()
    assert sum(reference() is not None for reference in references) == CAPACITY


def test_serialized_message_is_deserialized_once_on_first_access():
    calls = []

    def deserialize(data):
        calls.append(data)
        return deserialize_message(data, Image)

    buffer, image = FrameBuffer(), make_color_image(12.5)
    buffer.add_message(IMAGE, BufferedMessage.from_cdr(serialize_message(image), deserialize, 0, 0))
    frame = buffer.select_frame(FrameSettings(), 0)
    assert frame.stamp_ns == 12_500 * NS_PER_MS and not calls
    assert frame.image == frame.image == image and len(calls) == 1


def test_stamp_is_read_from_big_endian_cdr():
    data = bytes(4) + struct.pack(">iI", 3, 7)
    assert BufferedMessage.from_cdr(data, bytes, 0, 0).stamp_ns == 3_000_000_007


@pytest.mark.parametrize("stamp_s", [0.0, 0.5, 256.5, 512.0, 1_799_414_099.3])
@pytest.mark.parametrize("frame_id", ["camera", "camera_color_optical_frame"])
def test_serialized_message_without_cdr_header_is_rejected(stamp_s, frame_id):
    data = serialize_message(make_color_image(stamp_s, frame_id))
    assert BufferedMessage.from_cdr(data, bytes, 0, 0).stamp_ns == round(stamp_s * 1e9)
    with pytest.raises(BadInput, match=r"no CDR encapsulation header.*9\.4\.11"):
        BufferedMessage.from_cdr(data[4:], bytes, 0, 0)

"""Fault injection into camera streams, for the node's frame selection and for bag replay."""

import random
from types import SimpleNamespace

import pytest
from bag_files import DEPTH_TOPIC, IMAGE_TOPIC, INFO_TOPIC, write_bag
from camera_messages import make_camera_info, make_color_image, make_depth_image

from tokag_ros.core.errors import StatusError
from tokag_ros.core.settings import FrameSettings
from tokag_ros.grounding import Result, Status
from tokag_ros.ros.bags.reader import Bag
from tokag_ros.ros.bags.replay import read_frames
from tokag_ros.ros.camera.buffer import FrameBuffer
from tokag_ros.ros.camera.frames import NS_PER_S, BufferedMessage, Stream
from tokag_ros.ros.conversions.decoding import decode_depth
from tokag_ros.ros.processing import AffordanceRequest, process_frame

TOPICS = dict(zip(Stream, (IMAGE_TOPIC, DEPTH_TOPIC, INFO_TOPIC), strict=True))
SETTINGS = FrameSettings()
START_S = 10_000.0


def select_node_frames(bag):
    """After each message, yield the time in seconds and the selected frame, if it is complete."""
    streams, buffer = {topic: stream for stream, topic in TOPICS.items()}, FrameBuffer()
    for record in bag.read_records(streams):
        buffer.add_message(
            streams[record.topic],
            BufferedMessage.from_message(bag.deserialize_record(record), record.log_time_ns),
        )
        try:
            frame = buffer.select_frame(SETTINGS, record.log_time_ns)
        except StatusError:
            frame = None
        yield record.log_time_ns / NS_PER_S, frame if frame and frame.is_complete else None


def read_replayed_frames(bag):
    return ((frame.arrival_ns / NS_PER_S, frame) for frame in read_frames(bag, TOPICS, SETTINGS))


@pytest.mark.parametrize("iterate_frames", [select_node_frames, read_replayed_frames])
@pytest.mark.parametrize("depth_lag_s", [2e-6, -0.004, 0.008])
@pytest.mark.parametrize("stamp_gap_s", [0.0, 0.004, None])  # None: nothing is stamped
@pytest.mark.parametrize("period_s", [1 / 30, 10.0])
def test_image_is_paired_with_its_own_depth_or_none(
    tmp_path, iterate_frames, depth_lag_s, stamp_gap_s, period_s
):
    dropped_depth_indices, dropped_color_indices = {3, 7, 11}, {8}
    messages = [(INFO_TOPIC, START_S - 1, make_camera_info())]
    for index in range(12):
        capture_s = START_S + index * period_s
        stamp_s, depth_stamp_s = (
            (0, 0) if stamp_gap_s is None else (capture_s, capture_s + stamp_gap_s)
        )
        if index not in dropped_color_indices:
            messages.append((IMAGE_TOPIC, capture_s, make_color_image(stamp_s, str(index))))
        if index not in dropped_depth_indices:
            depth = make_depth_image(depth_stamp_s, depth_mm=700 + index)
            messages.append((DEPTH_TOPIC, capture_s + depth_lag_s, depth))
    with Bag(write_bag(tmp_path / "bag", messages)) as bag:
        pairs = {
            (int(frame.image.header.frame_id), round(1000 * decode_depth(frame.depth)[0, 0]) - 700)
            for _, frame in iterate_frames(bag)
            if frame and frame.depth
        }
    correct_pairs = {
        (index, index) for index in set(range(12)) - dropped_depth_indices - dropped_color_indices
    }
    # In the node, depth with a lag of 8 ms is unconfirmed until five frames establish the rate.
    first_index = 5 if iterate_frames is select_node_frames else 0
    assert {pair for pair in correct_pairs if pair[0] >= first_index} <= pairs <= correct_pairs


class FakeBag:
    """A `Bag` stub. Each message has `content_s`, the true capture time of its pixels."""

    def __init__(self):
        self._records = []
        self._last_arrival_s = dict.fromkeys(TOPICS.values(), 0.0)
        self.add_record(INFO_TOPIC, START_S - 1, 0, 0)

    def add_record(self, topic, arrival_s, stamp_s, content_s):
        # Like DDS, it keeps each topic's messages in order.
        self._last_arrival_s[topic] = arrival_s = max(arrival_s, self._last_arrival_s[topic] + 1e-6)
        stamp = SimpleNamespace(sec=0, nanosec=round(stamp_s * NS_PER_S))
        self._records.append(
            SimpleNamespace(
                topic=topic,
                log_time_ns=round(arrival_s * NS_PER_S),
                header=SimpleNamespace(stamp=stamp),
                content_s=content_s,
            )
        )

    def read_records(self, topics):
        return sorted(self._records, key=lambda record: record.log_time_ns)

    def read_messages(self, topics):
        return iter(())  # it has no depth CameraInfo

    def deserialize_record(self, record):
        return record


def make_faulty_bag(seed):
    """Return 5 s of one camera, with one or two faults that begin after the first second."""
    rng = random.Random(seed)
    rate_hz, drop_probability = rng.choice([5, 15, 30]), rng.choice([0, 0.05, 0.3])
    offset_s, stamp_gap_s = rng.choice([0, -3600, 2.5]), rng.choice([0, 0, 0.003, -0.003])
    lag_s, is_stamped = rng.uniform(-0.1, 0.3), rng.random() > 0.2
    fault_types = [
        "stall",
        "growing delay",
        "frozen",
        "stuck stamp",
        "jump",
        "no stamp",
        "no depth",
    ]
    if not is_stamped:  # a delay, or a depth lag of a whole frame, would be undetectable
        lag_s, fault_types = rng.uniform(-0.3, 0.3) / rate_hz, ["no depth"]
    primary_fault, secondary_fault = (
        rng.choice(fault_types),
        rng.choice(["", "no depth", "no stamp"]),
    )
    fault_start_s, fault_duration_s = rng.uniform(1, 2), rng.uniform(0.2, 2.5)
    jump_s = rng.choice([-1000, -3.02, -0.41, 0.41, 1000])
    bag, frozen_s = FakeBag(), None
    for index in range(5 * rate_hz):
        content_s = stamp_s = capture_s = index / rate_hz
        elapsed_s, delay_s = capture_s - fault_start_s, 0.02
        fault = primary_fault if 0 < elapsed_s < fault_duration_s else ""
        frozen_s = frozen_s if fault else capture_s
        if primary_fault == "stall" and elapsed_s > 0:
            delay_s += 2 * fault_duration_s
        elif primary_fault == "growing delay" and elapsed_s > 0:
            delay_s += elapsed_s * fault_duration_s / 2
        elif primary_fault == "jump" and elapsed_s > 0:
            stamp_s += jump_s
        elif fault == "frozen":
            content_s = stamp_s = frozen_s
        elif fault == "stuck stamp" and elapsed_s * rate_hz < 4:
            stamp_s = frozen_s
        faults = {
            fault,
            secondary_fault if 0.5 < elapsed_s < 0.8 and primary_fault != "frozen" else "",
        }
        for topic, gap_s, topic_lag_s in [(IMAGE_TOPIC, 0, 0), (DEPTH_TOPIC, stamp_gap_s, lag_s)]:
            # If the first of two images with one stamp is dropped, the mismatch is undetectable.
            is_dropped = rng.random() < drop_probability and primary_fault != "stuck stamp"
            if not is_dropped and not (topic == DEPTH_TOPIC and "no depth" in faults):
                has_stamp = is_stamped and "no stamp" not in faults
                bag.add_record(
                    topic,
                    START_S + capture_s + delay_s + topic_lag_s + rng.uniform(0, 0.002),
                    has_stamp * (START_S + offset_s + stamp_s + gap_s),
                    START_S + content_s,
                )
    return bag


def test_frozen_camera_is_stale_in_node_and_in_replay(tmp_path):
    messages = [
        (topic, START_S + index / 10, make_message(5 + min(index, 2) / 10))
        for index in range(20)
        for topic, make_message in zip(
            TOPICS.values(), (make_color_image, make_depth_image, make_camera_info), strict=True
        )
    ]
    grounder = SimpleNamespace(ground=lambda *_, **__: Result(Status.OK))
    with Bag(write_bag(tmp_path / "bag", messages)) as bag:
        selection_times_s = [now_s - START_S for now_s, frame in select_node_frames(bag) if frame]
        statuses = [
            process_frame(
                grounder, frame, AffordanceRequest("hold", "cup"), SETTINGS, None
            ).result.status
            for _, frame in read_replayed_frames(bag)
        ]
    assert selection_times_s[-1] == pytest.approx(1.2)
    assert statuses == [Status.OK] * 13 + [Status.STALE_IMAGE] * 7


def test_faulty_streams_give_no_mismatched_depth_and_no_stale_frame():
    violations, paired_count = [], 0
    for seed in range(300):
        bag = make_faulty_bag(seed)
        for iterate_frames in (select_node_frames, read_replayed_frames):
            for now_s, frame in iterate_frames(bag):
                if frame and frame.depth:
                    paired_count += 1
                    is_stale = (
                        iterate_frames is select_node_frames
                        and now_s - frame.image.content_s > 1.05
                    )
                    if is_stale or frame.depth.content_s != frame.image.content_s:
                        violations.append(
                            (seed, iterate_frames.__name__, is_stale, round(now_s - START_S, 2))
                        )
    assert not violations and paired_count > 30_000


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("color_hz", "depth_hz"), [(30, 30), (30, 15), (15, 30), (30, 25), (15, 90), (30, 5), (1, 1)]
)
def test_fault_free_cameras_are_paired_for_any_rates_and_clock_offset(color_hz, depth_hz, seed):
    rng = random.Random(seed)
    offset_s, lag_s = rng.choice([0, -3600, 2.5]), rng.uniform(-0.03, 0.1)
    phase_s = rng.uniform(0, min(0.045, 1 / color_hz))  # the two sensors are not synchronised
    bag = FakeBag()
    for topic, rate_hz, start_offset_s, delay_s in [
        (IMAGE_TOPIC, color_hz, 0, 0.05),
        (DEPTH_TOPIC, depth_hz, phase_s, 0.05 + lag_s),
    ]:
        for index in range(8 * rate_hz):
            capture_s = START_S + start_offset_s + index / rate_hz + rng.uniform(0, 0.001)
            bag.add_record(topic, capture_s + delay_s, capture_s + offset_s, capture_s)

    selected = [frame for now_s, frame in select_node_frames(bag) if now_s > START_S + 5]
    paired = [frame for _, frame in read_replayed_frames(bag) if frame.depth]
    # At 1 Hz the last frame has just become stale when the next frame's first message arrives.
    assert sum(map(bool, selected)) >= (len(selected) if color_hz > 1 else len(selected) // 2)
    assert len(paired) >= 8 * min(color_hz, depth_hz) - 1
    for frame in filter(None, selected + paired):
        gap_s = abs(frame.image.content_s - frame.depth.content_s)
        assert gap_s <= min(0.05, 0.6 / max(color_hz, depth_hz))

"""Looks up transforms in a bag's /tf and /tf_static topics."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rclpy.serialization import deserialize_message

from tokag_ros.core.errors import StatusError, UnknownFrameError
from tokag_ros.ros import transforms
from tokag_ros.ros.bags.reader import Bag, BagError
from tokag_ros.ros.camera.frames import NS_PER_S, Frame, to_nanoseconds

# A stamp that decreases by more than this duration is a time jump. Chosen by hand.
_MAX_JITTER_NS = NS_PER_S // 5
# Transforms stamped before a time jump can be logged for this duration after it. Chosen by hand.
_JUMP_WINDOW_NS = NS_PER_S


class _TransformRecord(NamedTuple):
    log_time_ns: int
    stamp_ns: int
    is_static: bool
    message: Any  # geometry_msgs/TransformStamped


@dataclass(frozen=True)
class _TimeJump:
    """A backward jump of the stamps, as when the recorded source was itself a looping bag.

    An offset is a stamp minus its log time. It is nearly constant for each publisher, and drops
    by `size_ns` at the jump. The offsets here are those from before the jump.
    """

    log_time_ns: int
    size_ns: int
    image_offset_ns: int
    offsets_ns: dict[str, int]  # the offset of each child frame id's transforms

    def is_stale(self, record: _TransformRecord) -> bool:
        """Return whether `record` was stamped before the jump, although it is logged after it."""
        offset_ns = self.offsets_ns.get(record.message.child_frame_id, self.image_offset_ns)
        latency_ns = max(self.image_offset_ns - offset_ns, 0)
        return (
            record.log_time_ns < self.log_time_ns + latency_ns + _JUMP_WINDOW_NS
            and record.stamp_ns - record.log_time_ns > offset_ns - self.size_ns // 2
        )


class RecordedTransforms:
    """Fills a tf2 buffer in step with the camera frames, so that it never holds the whole bag.

    An image can use the transforms that were logged up to `timeout_s` after it.
    """

    def __init__(self, bag: Bag, timeout_s: float) -> None:
        self._bag = bag
        self._timeout_ns = round(timeout_s * NS_PER_S)
        self._buffer = transforms.create_tf_buffer()
        # Static transforms are read ahead, because they may be logged after the first images.
        first_static_transforms: dict[str, Any] = {}
        for record in _read_transforms(bag, "tf_static"):
            first_static_transforms.setdefault(record.message.child_frame_id, record.message)
        for message in first_static_transforms.values():
            self._buffer.set_transform_static(message, "bag")
        self._records = _read_transforms(bag, "tf", "tf_static")
        self._next_record = next(self._records, None)
        self._image_stamp_ns = self._image_log_time_ns = 0
        self._last_jump: _TimeJump | None = None
        # By child frame: (stamp, log time) of its newest transform since the last jump.
        self._newest_times_ns: dict[str, tuple[int, int]] = {}

    def advance_to_frame(self, frame: Frame) -> None:
        """Insert the transforms that were logged before `frame`."""
        is_stamp_repeated = (
            0 < frame.stamp_ns == self._image_stamp_ns
            and frame.arrival_ns - self._image_log_time_ns > _MAX_JITTER_NS
        )
        if frame.stamp_ns < self._image_stamp_ns or is_stamp_repeated:
            self._handle_time_jump(frame)
        self._image_stamp_ns, self._image_log_time_ns = frame.stamp_ns, frame.arrival_ns
        while self._insert_next_transform(frame.arrival_ns):
            pass

    def lookup_transform(self, target: str, source: str, time_ns: int) -> NDArray[np.float64]:
        """Return the [4, 4] transform from frame `source` to `target` at `time_ns`.

        Reads ahead for up to the timeout, as the node would wait, and then raises StatusError.
        """
        deadline_ns = self._image_log_time_ns + self._timeout_ns
        while True:
            try:
                return transforms.lookup_transform(self._buffer, target, source, time_ns)
            except StatusError as error:
                if not self._is_time_jump_next() and self._insert_next_transform(deadline_ns):
                    continue
                if isinstance(error, UnknownFrameError) and {target, source} <= self._frame_ids:
                    # Both frames exist elsewhere in the bag, so the transform is only late.
                    raise StatusError(error.status, error.message) from error
                raise

    @functools.cached_property
    def _frame_ids(self) -> set[str]:
        """The parent and child frames of all transforms in the bag."""
        return {
            frame_id.removeprefix("/")
            for record in _read_transforms(self._bag, "tf", "tf_static")
            for frame_id in (record.message.header.frame_id, record.message.child_frame_id)
        }

    def _insert_next_transform(self, max_log_time_ns: int) -> bool:
        """Consume the next record and return True, unless none is logged by `max_log_time_ns`."""
        record = self._next_record
        if record is None or record.log_time_ns > max_log_time_ns:
            return False
        self._next_record = next(self._records, None)
        if record.is_static:
            self._buffer.set_transform_static(record.message, "bag")
        elif not (self._last_jump and self._last_jump.is_stale(record)):
            self._buffer.set_transform(record.message, "bag")
            child_frame_id = record.message.child_frame_id
            self._newest_times_ns[child_frame_id] = max(
                self._newest_times_ns.get(child_frame_id, (0, 0)),
                (record.stamp_ns, record.log_time_ns),
            )
        return True

    def _is_time_jump_next(self) -> bool:
        """Return whether the next record follows a time jump, and is invalid for this image."""
        record = self._next_record
        if record is None or record.is_static:
            return False
        newest_stamp_ns, _ = self._newest_times_ns.get(record.message.child_frame_id, (0, 0))
        return record.stamp_ns < newest_stamp_ns - _MAX_JITTER_NS

    def _handle_time_jump(self, frame: Frame) -> None:
        """Clear the buffer, since tf2 would interpolate across the jump or reject new data."""
        # The remaining transforms from before the jump give each child frame's offset.
        max_log_time_ns = frame.arrival_ns - _MAX_JITTER_NS
        while not self._is_time_jump_next() and self._insert_next_transform(max_log_time_ns):
            pass
        image_offset_ns = self._image_stamp_ns - self._image_log_time_ns
        self._last_jump = _TimeJump(
            log_time_ns=frame.arrival_ns,
            size_ns=image_offset_ns - (frame.stamp_ns - frame.arrival_ns),
            image_offset_ns=image_offset_ns,
            offsets_ns={
                child_frame_id: newest_stamp_ns - log_time_ns
                for child_frame_id, (newest_stamp_ns, log_time_ns) in self._newest_times_ns.items()
            },
        )
        self._buffer.clear()
        self._newest_times_ns.clear()


def _read_transforms(bag: Bag, *topic_names: str) -> Iterator[_TransformRecord]:
    """Yield the transforms on the topics named `topic_names` in any namespace, by log time."""
    from tf2_msgs.msg import TFMessage  # It is optional, and is installed with tf2_ros.

    topics = bag.list_topics("tf2_msgs/msg/TFMessage")
    topics = [topic for topic in topics if topic.rpartition("/")[2] in topic_names]
    with contextlib.suppress(BagError):  # The reader of the camera frames raises the same error.
        for record in bag.read_records(topics):
            is_static = record.topic.endswith("_static")
            for message in deserialize_message(record.data, TFMessage).transforms:
                yield _TransformRecord(
                    record.log_time_ns, to_nanoseconds(message.header.stamp), is_static, message
                )

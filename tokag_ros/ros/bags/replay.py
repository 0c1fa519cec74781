"""Runs new requests on a bag's camera frames, or runs its recorded requests again.

Both replay classes validate the bag on construction, which is before any model is loaded.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokag_ros.core.errors import StatusError
from tokag_ros.core.settings import FrameSettings, get_declarations
from tokag_ros.grounding import Grounder, Status
from tokag_ros.ros.bags.reader import Bag, BagError
from tokag_ros.ros.bags.recorded_tf import RecordedTransforms
from tokag_ros.ros.bags.topics import (
    check_sensor_offset,
    find_depth_info_topic,
    find_request_topics,
    find_topics,
    read_depth_scale,
)
from tokag_ros.ros.camera.buffer import CAPACITY, FrameBuffer
from tokag_ros.ros.camera.frames import BufferedMessage, Frame, Stream
from tokag_ros.ros.camera.synchronizer import MIN_RATE_INTERVAL_COUNT
from tokag_ros.ros.conversions.recording import (
    Provenance,
    get_request_message,
    parse_frame,
    parse_request,
    parse_transforms,
)
from tokag_ros.ros.processing import (
    AffordanceRequest,
    Reply,
    Request,
    TrackedRequest,
    process_frame,
)

_POINT_CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
# The following settings describe the robot, so their recorded values apply under any preset.
_ROBOT_SETTINGS = {
    *("range_source", "depth_scale", "max_depth", "plane", "rectified"),
    *("optical_frame", "target_frame", "plane_frame"),
    *("workspace", "workspace_frame", "robot_links", "robot_link_radius"),
    *(name for name in get_declarations(FrameSettings) if name.startswith("gripper_")),
}
# The following settings depend on the computer, so their recorded values are never used.
_DEVICE_SETTINGS = {"device", "cuda_graphs", "cuda_fast_path"}


class CameraReplay:
    """Runs `requests` on every `frame_stride`-th colour image of `bag`, from the first.

    With `tracking`, each request is grounded until its part is found. The part is then tracked
    through every image, including those that get no reply.
    """

    index_key = "frame"  # the JSON key of the index that `generate_replies` yields

    def __init__(
        self,
        bag: Bag,
        settings: FrameSettings,
        requests: Sequence[Request],
        requested_topics: Mapping[Stream, str | None],
        *,
        frame_stride: int = 1,
        tracking: bool = False,
    ) -> None:
        self._bag, self._requests = bag, requests
        self._frame_stride, self._is_tracking_enabled = frame_stride, tracking
        self._topics = find_topics(bag, requested_topics, settings.range_source)
        image_topic = self._topics[Stream.IMAGE]
        if depth_topic := self._topics.get(Stream.DEPTH):
            check_sensor_offset(bag, image_topic, depth_topic)
            depth_scale = read_depth_scale(bag, depth_topic, settings.depth_scale)
            settings = settings.replace(depth_scale=depth_scale)
        self.settings = settings
        self._transforms = None
        has_target_frame = any(request.target_frame for request in requests)
        if (
            has_target_frame
            or settings.target_frame
            or settings.plane_frame
            or settings.robot_frames
        ):
            try:
                self._transforms = RecordedTransforms(bag, settings.transform_timeout)
            except StatusError as error:
                raise BagError(error.message) from error
        image_count = bag.topics[image_topic].message_count
        self.reply_count = len(requests) * math.ceil(image_count / frame_stride)

    def describe_inputs(self) -> list[str]:
        """Return one line for each stream, with its selected topic."""
        topics = dict.fromkeys(Stream, "none")
        point_cloud_topics = ", ".join(self._bag.list_topics(_POINT_CLOUD_TYPE))
        if point_cloud_topics and self.settings.range_source == "depth":
            topics[Stream.DEPTH] = (
                f"none ({point_cloud_topics} is {_POINT_CLOUD_TYPE}, and depth must be an image)"
            )
        return [f"{stream.value}: {topic}" for stream, topic in (topics | self._topics).items()]

    def generate_replies(
        self, grounder: Grounder, is_cancelled: Callable[[], bool] | None = None
    ) -> Iterator[tuple[int, Reply]]:
        """Yield (image index, reply) for each selected image and each request.

        All requests run on one frame before the next, so that they share its cached encodings.
        """
        settings, lookup = self.settings, self._lookup_transform
        tracked_requests = [
            TrackedRequest(request)
            for request in self._requests
            if self._is_tracking_enabled and isinstance(request, AffordanceRequest)
        ]
        depth_info_topic = find_depth_info_topic(self._bag, self._topics)
        frames = read_frames(self._bag, self._topics, settings, depth_info_topic)
        for index, frame in enumerate(frames):
            if self._transforms is not None:
                self._transforms.advance_to_frame(frame)
            is_selected = index % self._frame_stride == 0
            if is_selected and not self._is_tracking_enabled:
                for request in self._requests:
                    yield (
                        index,
                        process_frame(grounder, frame, request, settings, lookup, is_cancelled),
                    )
            for tracked in tracked_requests:
                reply = None
                if tracked.follower is not None:
                    if is_selected:
                        reply = tracked.track_frame(frame, settings, lookup)
                    else:
                        image = tracked.decode_posed_image(frame, settings, lookup)
                        tracked.advance_without_result(image)
                    tracked.follower.run_due_correction()
                elif is_selected:
                    reply = tracked.ground_frame(grounder, frame, settings, lookup, is_cancelled)
                if reply is not None:
                    yield index, reply

    def _lookup_transform(self, target: str, source: str, time_ns: int) -> NDArray[np.float64]:
        assert self._transforms is not None
        return self._transforms.lookup_transform(target, source, time_ns)


class RequestReplay:
    """Runs each recorded request of `bag` again, or else `new_requests`, on its frame.

    It uses the recorded settings, or else `preset` with the recorded settings that describe the
    robot. `overrides` take precedence over both.
    """

    index_key = "request"

    def __init__(
        self,
        bag: Bag,
        preset: str | None,
        overrides: Mapping[str, Any],
        new_requests: Sequence[Request] = (),
    ) -> None:
        self._bag, self._preset, self._overrides = bag, preset, overrides
        self._new_requests = new_requests
        self._topics = find_request_topics(bag)
        if not self._topics:
            raise BagError(
                f"{bag.path} contains no requests: record the node's topic /tokag/records, or "
                "give queries with --action and --object, --detect, --location or --questions."
            )
        record_count = sum(bag.topics[topic].message_count for topic in self._topics)
        self.reply_count = record_count * max(len(new_requests), 1)
        first_record = next(bag.read_records(self._topics))
        first_message = get_request_message(bag.deserialize_record(first_record))
        if parse_frame(first_message, 0) is None:
            raise BagError(
                f"{bag.path} contains results, not frames. Replay the bag that they came from."
            )
        self.settings = self._build_settings(first_message)

    def describe_inputs(self) -> list[str]:
        """Return one line with the request topics, and one with the source of the settings."""
        source = "as recorded"
        if self._preset:
            source = f"{self._preset}, with the recorded camera and robot settings"
        return [f"requests: {', '.join(self._topics)}", f"settings: {source}"]

    def generate_replies(
        self, grounder: Grounder, is_cancelled: Callable[[], bool] | None = None
    ) -> Iterator[tuple[int, Reply]]:
        """Yield (request index, reply) for each recorded request."""
        for index, record in enumerate(self._bag.read_records(self._topics)):
            message = get_request_message(self._bag.deserialize_record(record))
            try:
                request = parse_request(message)
            except ValueError as error:
                raise BagError(
                    f"Request {index} of {self._bag.path} is invalid: {error}"
                ) from error
            if (frame := parse_frame(message, record.log_time_ns)) is None:
                raise BagError(f"Request {index} of {self._bag.path} has no image.")
            settings = self._build_settings(message)
            grounder = grounder.with_settings(settings)
            lookup = functools.partial(_get_recorded_transform, parse_transforms(message))
            # A new request inherits the target frame, since only that transform was recorded.
            new_requests = [
                dataclasses.replace(item, target_frame=item.target_frame or request.target_frame)
                for item in self._new_requests
            ]
            for item in new_requests or [request]:
                yield index, process_frame(grounder, frame, item, settings, lookup, is_cancelled)

    def _build_settings(self, message: Any) -> FrameSettings:
        names = get_declarations(FrameSettings).keys() - _DEVICE_SETTINGS
        recorded_values = Provenance.from_message(message).values
        values = {name: value for name, value in recorded_values.items() if name in names}
        if self._preset:
            values = {name: value for name, value in values.items() if name in _ROBOT_SETTINGS}
            values["preset"] = self._preset
        return FrameSettings.from_preset(**{**values, **self._overrides})


def _get_recorded_transform(
    transforms: Mapping[tuple[str, str], NDArray[np.float64]], target: str, source: str, _: int
) -> NDArray[np.float64]:
    if (target, source) not in transforms:
        raise StatusError(
            Status.NO_TRANSFORM,
            f"The recorded request has no transform from {source!r} to {target!r}. It contains "
            "only those that the node looked up.",
        )
    return transforms[target, source]


def read_frames(
    bag: Bag,
    topics: Mapping[Stream, str],
    settings: FrameSettings,
    depth_info_topic: str | None = None,
) -> Iterator[Frame]:
    """Yield each colour image with its depth and calibration, using log times as arrival times.

    The node's buffer synchronizes the streams, so memory is bounded by its capacity. An incomplete
    bag yields all its readable frames, and then raises BagError.
    """
    streams = {topic: stream for stream, topic in topics.items()}
    buffer = FrameBuffer()
    depth_info_topics = [depth_info_topic] if depth_info_topic else []
    # Depth's CameraInfo is read ahead, because it may be logged only once, after the first images.
    if first_depth_info := next(bag.read_messages(depth_info_topics), None):
        buffer.depth_info = BufferedMessage.from_message(first_depth_info, 0)
    pending_images: deque[BufferedMessage] = deque()

    def is_ready_to_pair(image: BufferedMessage) -> bool:
        """Return whether the depth rate is known, and no later message can be a closer match."""
        has_depth = (
            _count_later_messages(image, buffer.streams[Stream.DEPTH]) >= MIN_RATE_INTERVAL_COUNT
        )
        info = buffer.get_newest_message(Stream.CAMERA_INFO)
        # A CameraInfo may be published only once, so the wait for a newer one ends after an image.
        has_info = info is not None and (
            info.stamp_ns >= image.stamp_ns > 0 or len(pending_images) > 1
        )
        return (has_depth or Stream.DEPTH not in topics) and (
            has_info or Stream.CAMERA_INFO not in topics
        )

    log_time_ns, bag_error = 0, None
    try:
        for record in bag.read_records([*streams, *depth_info_topics]):
            log_time_ns = max(log_time_ns, record.log_time_ns)
            message = BufferedMessage.from_message(bag.deserialize_record(record), log_time_ns)
            if (stream := streams.get(record.topic)) is None:
                buffer.depth_info = message
                continue
            buffer.add_message(stream, message)
            if stream is Stream.IMAGE:
                pending_images.append(message)
            while pending_images and (
                is_ready_to_pair(pending_images[0]) or len(pending_images) >= CAPACITY
            ):
                yield buffer.pair_image(pending_images.popleft(), settings)
    except BagError as error:
        bag_error = error
    yield from (buffer.pair_image(image, settings) for image in pending_images)
    if bag_error:
        raise bag_error


def _count_later_messages(image: BufferedMessage, messages: Iterable[BufferedMessage]) -> int:
    """Count the `messages` captured after `image`. Equal or zero stamps compare by arrival."""
    if not image.stamp_ns:
        return sum(message.steady_ns > image.steady_ns for message in messages)
    image_key = image.clock_epoch, image.stamp_ns, image.steady_ns
    return sum(
        (message.clock_epoch, message.stamp_ns, message.steady_ns) > image_key
        for message in messages
    )

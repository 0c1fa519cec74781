"""Subscribes to the camera's topics with their publishers' type and QoS, and provides frames."""

from __future__ import annotations

import functools
import math
import posixpath
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sensor_msgs.msg
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message

from tokag_ros.core.errors import BadInput, Cancelled, Status, StatusError
from tokag_ros.core.settings import NodeSettings
from tokag_ros.ros.camera.buffer import FrameBuffer
from tokag_ros.ros.camera.clock import ClockEpoch
from tokag_ros.ros.camera.frames import BufferedMessage, Frame, Stream, list_info_topics
from tokag_ros.ros.camera.publisher_monitor import PublisherMonitor
from tokag_ros.ros.camera.receiver import MessageReceiver

CANCEL_POLL_PERIOD_S = 0.05  # how often a blocked thread checks for cancellation
_QUEUE_DEPTH = 5
_MIN_GRAPH_QUERY_PERIOD_S = 0.02  # Discovery takes longer, so no new publisher is missed.
_DEPTH_INFO_KEY = "depth camera_info"  # the subscription key of the depth camera's CameraInfo
_REQUIRED_STREAMS = {  # by range_source
    "none": (Stream.IMAGE,),
    "plane": (Stream.IMAGE, Stream.CAMERA_INFO),
    "depth": tuple(Stream),
}


@dataclass(frozen=True)
class _SubscriptionConfig:
    topic: str  # before remapping
    message_type: Any
    reliability: ReliabilityPolicy
    durability: DurabilityPolicy


class CameraInput:
    """The node's camera subscriptions and frame buffer.

    Only the executor thread may call `update_subscriptions` and `close`; the other methods are
    thread-safe. Messages stay serialized until a request uses them, since most never are.
    """

    def __init__(self, node: Node, clock_epoch: ClockEpoch) -> None:
        self.image_count = 0
        self._node, self._receiver, self._clock_epoch = node, MessageReceiver(node), clock_epoch
        self._topics = {stream: node.resolve_topic_name(stream.value) for stream in Stream}
        self._subscriptions: dict[str, tuple[_SubscriptionConfig, Any]] = {}
        # The condition guards all attributes below it, and is notified for each message.
        self._condition = threading.Condition()
        self._needs_info_resubscription = False
        self._publishers_checked_s = -math.inf  # the time of the last check without a conflict
        self._reset_state()

    def update_subscriptions(self, settings: NodeSettings) -> None:
        """Create, replace or remove subscriptions to match `settings` and the ROS graph."""
        with self._condition:
            self._buffer.update_clock(self._get_now_ns())
            self._find_publisher_conflict(settings)
            needs_resubscription = self._needs_info_resubscription
            self._needs_info_resubscription = False
        if needs_resubscription:  # a latched message is sent again only to a new subscription
            self._remove_subscription(Stream.CAMERA_INFO.value)
        uses_depth = settings.range_source == "depth"
        if uses_depth:
            self._update_depth_info_subscription()
        else:
            self._remove_subscription(_DEPTH_INFO_KEY)
        for stream in Stream:
            if uses_depth or stream is not Stream.DEPTH:
                config = self._select_config(stream.value, stream, settings.reliability)
                callback = functools.partial(self._add_message, stream)
                self._ensure_subscription(stream.value, config, callback)
            else:
                self._remove_subscription(stream.value)

    def close(self) -> None:
        """Remove all subscriptions and discard the buffered messages."""
        for key in list(self._subscriptions):
            self._remove_subscription(key)
        with self._condition:
            self._reset_state()

    def wait_for_frame(
        self,
        settings: NodeSettings,
        timeout_s: float,
        is_cancelled: Callable[[], bool],
        *,
        require_complete: bool,
        not_before_ns: int = 0,
        previous_frame: Frame | None = None,
    ) -> Frame:
        """Block until `FrameBuffer.select_frame` has a frame, complete if `require_complete`.

        After `timeout_s` on the monotonic clock, it returns an incomplete frame or raises the last
        StatusError. Raises Cancelled when `is_cancelled` returns True.
        """
        deadline_s = time.monotonic() + timeout_s
        with self._condition:
            while not is_cancelled():
                remaining_s = deadline_s - time.monotonic()
                try:
                    # This loop runs for each message, so the graph query is rate-limited.
                    if time.monotonic() - self._publishers_checked_s > _MIN_GRAPH_QUERY_PERIOD_S:
                        self._check_publishers(settings)
                    self._check_serialization()
                    frame = self._buffer.select_frame(
                        settings,
                        self._get_now_ns(),
                        not_before_ns=not_before_ns,
                        previous_frame=previous_frame,
                    )
                    if frame.is_complete or not require_complete or remaining_s <= 0:
                        return frame
                except StatusError:
                    if remaining_s <= 0:
                        raise
                self._condition.wait(min(remaining_s, CANCEL_POLL_PERIOD_S))
        raise Cancelled

    def list_images(self) -> list[BufferedMessage]:
        """Return the buffered colour images, oldest first."""
        with self._condition:
            return list(self._buffer.streams[Stream.IMAGE])

    def check_input(self, settings: NodeSettings) -> None:
        """Raise the StatusError that any request would get now, if there is no usable image."""
        with self._condition:
            self._check_publishers(settings)
            self._check_serialization()
            self._buffer.list_recent_images(self._get_now_ns(), settings.max_frame_age)

    def get_image_age_s(self) -> float | None:
        """Return the newest colour image's age on the node's clock, or None without an image."""
        with self._condition:
            self._buffer.update_clock(now_ns := self._get_now_ns())
            newest = self._buffer.get_newest_message(Stream.IMAGE)
        return None if newest is None else newest.get_age_s(now_ns)

    def describe_missing_input(self, status: Status, frame: Frame | None) -> str:
        """Describe the topic whose missing messages caused `status`. Returns "" if none did."""
        if status in (Status.NO_IMAGE, Status.STALE_IMAGE):
            return self._describe_topic(Stream.IMAGE)
        if status is Status.NO_DEPTH and frame and frame.buffered_camera_info is None:
            return self._describe_topic(Stream.CAMERA_INFO)
        if status is Status.NO_DEPTH and frame and frame.buffered_depth is None:
            return self._describe_topic(Stream.DEPTH)
        return ""

    def _describe_topic(self, stream: Stream) -> str:
        """Describe `stream`'s topic and, if it has no usable publisher, the alternatives."""
        topic = self._topics[stream]
        prefix = f"{stream.value} is read from {topic}"
        if publishers := self._list_publishers(stream):
            config, _ = self._subscriptions.get(stream.value, (None, None))
            offered_policies = {publisher.qos_profile.reliability for publisher in publishers}
            reliable = ReliabilityPolicy.RELIABLE
            description = f"{prefix}, which has a publisher"
            if config and config.reliability == reliable and reliable not in offered_policies:
                description += ", but only a best-effort one; set reliability to auto"
            return description
        endpoints = self._node.get_publishers_info_by_topic(topic)
        if type_names := sorted({endpoint.topic_type for endpoint in endpoints}):
            cause = f"which carries {', '.join(type_names)}, not {' or '.join(stream.type_names)};"
        else:
            cause = "which has no publisher; start the camera, or"
        alternatives = sorted(
            name
            for name, topic_types in self._node.get_topic_names_and_types()
            if name != topic
            and set(stream.type_names) & set(topic_types)
            and not name.startswith(f"{self._node.get_fully_qualified_name()}/")
            and self._node.count_publishers(name)
        )
        return (
            f"{prefix}, {cause} remap {stream.value}. Topics of a suitable type: "
            f"{', '.join(alternatives) or 'none'}"
        )

    def _reset_state(self) -> None:
        self._buffer = FrameBuffer(
            lambda: self._node.get_clock().ros_time_is_active, self._clock_epoch
        )
        self._monitors = {stream: PublisherMonitor() for stream in Stream}
        self._serialization_errors: dict[str, str] = {}  # the current error by subscription key
        self._conflicted_streams: set[Stream] = set()  # the streams that have multiple publishers

    def _list_publishers(self, stream: Stream, topic: str | None = None) -> list[Any]:
        """Return the publishers of `stream`'s types on `topic`, by default the stream's topic."""
        endpoints = self._node.get_publishers_info_by_topic(topic or self._topics[stream])
        return [endpoint for endpoint in endpoints if endpoint.topic_type in stream.type_names]

    def _update_depth_info_subscription(self) -> None:
        """Subscribe to the CameraInfo beside the depth topic, unless it is the colour camera's."""
        candidates = list_info_topics(self._topics[Stream.DEPTH])
        published = [name for name in candidates if self._list_publishers(Stream.CAMERA_INFO, name)]
        if not published and self._list_publishers(Stream.DEPTH):  # The driver has no depth info.
            with self._condition:
                self._buffer.depth_info = None
        # Subscribe even without a publisher, so that a late camera's first frame is checked.
        topic = (published or candidates)[0]
        if self._node.resolve_topic_name(topic) == self._topics[Stream.CAMERA_INFO]:
            self._remove_subscription(_DEPTH_INFO_KEY)
        else:
            config = self._select_config(topic, Stream.CAMERA_INFO, "auto")
            self._ensure_subscription(_DEPTH_INFO_KEY, config, self._set_depth_info)

    def _check_serialization(self) -> None:
        """Raise a StatusError if the last message on a topic could not be read."""
        for key, error in self._serialization_errors.items():
            raise StatusError(Status.BAD_INPUT, f"{key}: {error}")

    def _check_publishers(self, settings: NodeSettings) -> None:
        if conflict := self._find_publisher_conflict(settings):
            raise conflict

    def _find_publisher_conflict(self, settings: NodeSettings) -> StatusError | None:
        """Update the monitors, and return an error if a required topic has multiple publishers.

        When a conflict ends, the messages that were buffered during it are discarded.
        """
        conflict = None
        for stream in _REQUIRED_STREAMS[settings.range_source]:
            monitor = self._monitors[stream]
            node_names = {
                bytes(info.endpoint_gid): posixpath.join(info.node_namespace, info.node_name)
                for info in self._list_publishers(stream)
            }
            has_subsequent_publisher = monitor.update_publishers(node_names, time.monotonic_ns())
            if has_subsequent_publisher and stream is Stream.IMAGE:
                self._buffer.reset_timing()
            active_names = monitor.list_active_publishers()
            # image_transport gives one driver a camera_info publisher for each of its image topics.
            if len(set(active_names) if stream is Stream.CAMERA_INFO else active_names) > 1:
                self._conflicted_streams.add(stream)
                conflict = conflict or StatusError(
                    Status.BAD_INPUT,
                    f"{self._topics[stream]} has {len(active_names)} publishers, "
                    f"{' and '.join(active_names)}, whose messages cannot be distinguished; stop "
                    f"all but one, or remap {stream.value}",
                )
            elif stream in self._conflicted_streams:
                self._conflicted_streams.remove(stream)
                self._buffer.streams[stream].clear()
                self._buffer.reset_timing()
                self._needs_info_resubscription |= stream is Stream.CAMERA_INFO
        self._publishers_checked_s = -math.inf if conflict else time.monotonic()
        return conflict

    def _select_config(self, topic: str, stream: Stream, reliability: str) -> _SubscriptionConfig:
        """Return the message type and QoS that are compatible with `topic`'s current publishers."""
        publishers = self._list_publishers(stream, self._node.resolve_topic_name(topic))
        profiles = [publisher.qos_profile for publisher in publishers]
        if reliability == "auto":
            # Best effort is compatible with every publisher, but drops most large images.
            is_reliable = all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in profiles)
        else:
            is_reliable = reliability == "reliable"
        # CameraInfo may be published only once. A latched image would be mistaken for a new one.
        is_latched = (
            stream is Stream.CAMERA_INFO
            and bool(profiles)
            and all(qos.durability == DurabilityPolicy.TRANSIENT_LOCAL for qos in profiles)
        )
        type_name = publishers[-1].topic_type if publishers else stream.type_names[0]
        return _SubscriptionConfig(
            topic,
            getattr(sensor_msgs.msg, type_name.rpartition("/")[2]),
            ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT,
            DurabilityPolicy.TRANSIENT_LOCAL if is_latched else DurabilityPolicy.VOLATILE,
        )

    def _ensure_subscription(
        self, key: str, config: _SubscriptionConfig, callback: Callable[[BufferedMessage], None]
    ) -> None:
        """Create or replace the subscription `key`, unless it already has `config`."""
        if key in self._subscriptions and self._subscriptions[key][0] == config:
            return
        self._remove_subscription(key)
        deserialize = functools.partial(deserialize_message, message_type=config.message_type)

        def receive_data(data: bytes) -> None:
            with self._condition:
                now_ns, steady_ns = self._get_now_ns(), time.monotonic_ns()
                try:
                    callback(BufferedMessage.from_cdr(data, deserialize, now_ns, steady_ns))
                    self._serialization_errors.pop(key, None)
                except BadInput as error:
                    self._serialization_errors[key] = str(error)

        qos = QoSProfile(
            depth=_QUEUE_DEPTH, reliability=config.reliability, durability=config.durability
        )
        subscription = self._receiver.create_subscription(
            config.message_type, config.topic, receive_data, qos
        )
        self._subscriptions[key] = config, subscription
        self._node.get_logger().info(
            f"{key}: subscribed to {self._node.resolve_topic_name(config.topic)} "
            f"({config.message_type.__name__}, {config.reliability.name.lower()})"
        )

    def _remove_subscription(self, key: str) -> None:
        if key in self._subscriptions:
            self._receiver.remove_subscription(self._subscriptions.pop(key)[1])
            with self._condition:
                self._serialization_errors.pop(key, None)

    def _add_message(self, stream: Stream, message: BufferedMessage) -> None:
        self._monitors[stream].record_message(message)
        if stream is Stream.IMAGE:
            self.image_count += 1
        self._buffer.add_message(stream, message)
        self._condition.notify_all()

    def _set_depth_info(self, message: BufferedMessage) -> None:
        self._buffer.depth_info = message

    def _get_now_ns(self) -> int:
        return int(self._node.get_clock().now().nanoseconds)

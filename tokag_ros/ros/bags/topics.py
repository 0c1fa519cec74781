"""Selects a bag's camera and request topics, and reads the metadata topics of the RealSense SDK."""

from __future__ import annotations

import functools
import math
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tokag_ros.grounding import Settings
from tokag_ros.ros.bags.reader import Bag, BagError
from tokag_ros.ros.camera.frames import Stream, list_info_topics, strip_transport

_NODE_IMAGE_TOPICS = ("heatmap", "overlay")
# The RealSense SDK names its topics like /device_0/sensor_0/Depth_0/image/data.
_SDK_IMAGE_TOPIC_PATTERN = re.compile(r"(?P<stream>(?P<sensor>.*/sensor_\d+)/\w+)/image/data")
_SDK_DEPTH_UNIT_OPTIONS = ("Depth Units", "Depth_Units")  # The spelling depends on the version.
_MAX_SENSOR_OFFSET_M = 0.001  # chosen by hand; a D435's colour and depth origins are 15 mm apart


@dataclass(frozen=True)
class _TopicCandidate:
    """An image or CameraInfo topic, described by its first message."""

    topic: str
    frame_id: str
    encoding: str  # an Image's encoding, or a CompressedImage's format

    @property
    def base_topic(self) -> str:
        """The topic without image_transport's suffix."""
        return strip_transport(self.topic)

    @property
    def is_depth(self) -> bool:
        if self.encoding.startswith(("mono16", "png")):  # Other cameras use these encodings too.
            return "depth" in self.topic.lower()
        return self.encoding.startswith(("16UC1", "32FC1", "64FC1"))


def find_request_topics(bag: Bag) -> list[str]:
    """Return the topics of recorded requests, without those that a node's `records` repeats."""
    topics = bag.list_topics("tokag_ros/msg/RequestRecord")
    node_names = set(map(posixpath.dirname, topics))
    older_topics = bag.list_topics("tokag_ros/msg/AnsweredRequest", "tokag_ros/msg/ExtendedRequest")
    return topics + [topic for topic in older_topics if posixpath.dirname(topic) not in node_names]


def has_only_recorded_frames(bag: Bag) -> bool:
    """Return whether `bag` has recorded requests, and no images but those of a node's outputs."""
    images = _list_candidates(bag, Stream.IMAGE)
    names = {posixpath.basename(image.base_topic) for image in images}
    return bool(find_request_topics(bag)) and names.issubset(_NODE_IMAGE_TOPICS)


def find_topics(
    bag: Bag, requested_topics: Mapping[Stream, str | None], range_source: str
) -> dict[Stream, str]:
    """Return the topic of each stream that `range_source` needs and `bag` contains.

    Streams without a requested topic are detected. Raises BagError, listing the candidates, if a
    requested topic is absent, if detection is ambiguous, or if there is no colour topic.
    """
    select_topic = functools.partial(_select_candidate, bag, requested_topics)
    images = _list_candidates(bag, Stream.IMAGE)
    # `ros2 bag record -a` records every transport of an image, even one that cannot encode it. A
    # zstd message cannot be decoded, and does not identify itself as colour or depth.
    raw_topics = {image.topic for image in images if image.topic == image.base_topic}
    usable_images = [
        image
        for image in images
        if posixpath.basename(image.base_topic) not in _NODE_IMAGE_TOPICS
        and (
            image.topic in raw_topics
            or not (image.base_topic in raw_topics or image.topic.endswith("/zstd"))
        )
    ]
    color = select_topic(
        Stream.IMAGE,
        images,
        [image for image in usable_images if not image.is_depth],
        lambda image: not image.encoding.startswith(("mono", "8UC1")),
    )
    if color is None:
        listing = [f"{topic} ({info.message_type})" for topic, info in sorted(bag.topics.items())]
        raise BagError(
            f"{bag.path} has no colour images that are raw or /compressed. Its topics: "
            + "; ".join([", ".join(listing) or "none", *bag.file_errors])
        )

    def has_color_frame_id(candidate: _TopicCandidate) -> bool:
        return candidate.frame_id == color.frame_id

    def is_sibling_of_color(candidate: _TopicCandidate) -> bool:
        return candidate.topic in list_info_topics(color.topic) or (
            posixpath.dirname(candidate.base_topic) == posixpath.dirname(color.base_topic)
        )

    selected: dict[Stream, _TopicCandidate | None] = {Stream.IMAGE: color}
    if range_source == "depth":
        depths = [image for image in usable_images if image.is_depth]
        selected[Stream.DEPTH] = select_topic(Stream.DEPTH, images, depths, has_color_frame_id)
    if range_source != "none":
        infos = _list_candidates(bag, Stream.CAMERA_INFO)
        selected[Stream.CAMERA_INFO] = select_topic(
            Stream.CAMERA_INFO, infos, infos, has_color_frame_id, is_sibling_of_color
        )
    return {stream: candidate.topic for stream, candidate in selected.items() if candidate}


def find_depth_info_topic(bag: Bag, topics: Mapping[Stream, str]) -> str | None:
    """Return the topic of depth's own CameraInfo, if `bag` has one besides the colour camera's."""
    if Stream.DEPTH not in topics:
        return None
    info_topics = bag.list_topics(Stream.CAMERA_INFO.type_names[0])
    conventional_topics = list_info_topics(topics[Stream.DEPTH])
    topic = next((topic for topic in conventional_topics if topic in info_topics), None)
    return None if topic == topics.get(Stream.CAMERA_INFO) else topic


def read_depth_scale(bag: Bag, depth_topic: str, depth_scale: float) -> float:
    """Return the depth units per metre that the RealSense SDK recorded, or else `depth_scale`.

    Raises BagError if the recorded unit changes, or contradicts a non-default `depth_scale`.
    """
    if not (match := _SDK_IMAGE_TOPIC_PATTERN.fullmatch(depth_topic)):
        return depth_scale
    topics = {f"{match['sensor']}/option/{option}/value" for option in _SDK_DEPTH_UNIT_OPTIONS}
    topics &= set(bag.list_topics("std_msgs/msg/Float32"))
    # Six significant digits remove the rounding error of float32.
    units_m = {float(f"{message.data:.6g}") for message in bag.read_messages(topics)}
    if not units_m:
        return depth_scale
    if len(units_m) > 1 or not 0 < min(units_m) < math.inf:
        raise BagError(
            f"{min(topics)} must contain one positive depth unit, but has {sorted(units_m)} m. "
            "Record again with a constant Depth Units option."
        )
    (unit_m,) = units_m
    if depth_scale != Settings.depth_scale and not math.isclose(depth_scale, 1 / unit_m):
        raise BagError(
            f"depth_scale={depth_scale:g} contradicts the depth unit of {unit_m:g} m on "
            f"{min(topics)}. Leave depth_scale unset, or set it to {1 / unit_m:g}."
        )
    return 1 / unit_m


def check_sensor_offset(bag: Bag, image_topic: str, depth_topic: str) -> None:
    """Raise BagError if the RealSense SDK's extrinsics give colour and depth different origins."""
    color_m, depth_m = (_read_translation_m(bag, topic) for topic in (image_topic, depth_topic))
    if color_m and depth_m and (offset_m := math.dist(color_m, depth_m)) > _MAX_SENSOR_OFFSET_M:
        raise BagError(
            f"Depth is not aligned to colour in {bag.path}: the RealSense SDK recorded them from "
            f"sensors {1000 * offset_m:.0f} mm apart. Play the SDK's file with `ros2 launch "
            "realsense2_camera rs_launch.py rosbag_filename:=FILE align_depth.enable:=true` and "
            "record its topics, or set range_source to none."
        )


def _read_translation_m(bag: Bag, image_topic: str) -> tuple[float, float, float] | None:
    """Return the translation from the device's reference stream to `image_topic`'s, if recorded."""
    if match := _SDK_IMAGE_TOPIC_PATTERN.fullmatch(image_topic):
        topics = bag.list_topics("geometry_msgs/msg/Transform")
        topics = [topic for topic in topics if topic.startswith(f"{match['stream']}/tf/")]
        for transform in bag.read_messages(topics):
            return transform.translation.x, transform.translation.y, transform.translation.z
    return None


def _list_candidates(bag: Bag, stream: Stream) -> list[_TopicCandidate]:
    """Return the topics of `bag` that have one of the message types of `stream`."""
    candidates = []
    for topic, info in sorted(bag.topics.items()):
        if info.message_type in stream.type_names and (
            record := next(bag.read_records([topic]), None)
        ):
            message = bag.deserialize_record(record)
            encoding = getattr(message, "encoding", "") or getattr(message, "format", "")
            candidates.append(_TopicCandidate(topic, message.header.frame_id, encoding))
    return candidates


def _select_candidate(
    bag: Bag,
    requested_topics: Mapping[Stream, str | None],
    stream: Stream,
    allowed: list[_TopicCandidate],
    candidates: list[_TopicCandidate],
    *preferences: Callable[[_TopicCandidate], bool],
) -> _TopicCandidate | None:
    """Return the requested topic of `stream` from `allowed`, or else the best of `candidates`.

    Each of `preferences` filters the candidates in turn, unless it would leave none.
    """
    flag = f"--{stream.value.replace('_', '-')}-topic"
    if topic := requested_topics.get(stream):
        for candidate in allowed:
            if candidate.topic.lstrip("/") == topic.lstrip("/"):
                return candidate
        cause = f"the bag has no messages on {topic}"
        if info := bag.topics.get(topic) or bag.topics.get(f"/{topic}"):
            cause = f"{topic} is {info.message_type}, and must be {' or '.join(stream.type_names)}"
        listing = ", ".join(candidate.topic for candidate in allowed) or "none"
        raise BagError(f"{flag}: {cause}. Candidates: {listing}")
    for is_preferred in preferences:
        candidates = list(filter(is_preferred, candidates)) or candidates
    # Among the transports of one topic, /compressed ranks last because it may be lossy.
    candidates = sorted(
        candidates, key=lambda candidate: (candidate.topic.endswith("/compressed"), candidate.topic)
    )
    if len({candidate.base_topic for candidate in candidates}) > 1:
        listing = ", ".join(candidate.topic for candidate in candidates)
        raise BagError(f"The {stream.value} topic is ambiguous. Select one with {flag}: {listing}")
    return candidates[0] if candidates else None

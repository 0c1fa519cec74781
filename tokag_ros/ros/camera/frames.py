"""The camera's input topics, their buffered messages, and synchronized frames."""

from __future__ import annotations

import enum
import functools
import posixpath
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokag_ros.core.errors import BadInput, StatusError

NS_PER_S = 1_000_000_000
ALIGN_DEPTH_ADVICE = (
    "use depth that is aligned to colour: align_depth.enable:=true and the aligned_depth_to_color "
    "topic (RealSense), depth_registration:=true (Orbbec), stereo.i_align_depth (OAK), "
    "depth/depth_registered (ZED), or depth_image_proc's register node"
)
_CDR_ENCAPSULATIONS = (b"\0\0", b"\0\1")  # big-endian, little-endian
_CDR_FRAME_ID_START = 16  # the byte offset after the encapsulation header, stamp and string size
_TRANSPORTS = ("compressed", "compressedDepth", "zstd")  # topic suffixes of CompressedImage topics


class Stream(enum.Enum):
    """An input topic of the node. The value is the topic name before remapping."""

    IMAGE = "image"
    DEPTH = "depth"
    CAMERA_INFO = "camera_info"

    @property
    def type_names(self) -> tuple[str, ...]:
        """The accepted message types, with the default first."""
        if self is Stream.CAMERA_INFO:
            return ("sensor_msgs/msg/CameraInfo",)
        return ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")


def strip_transport(image_topic: str) -> str:
    """Return `image_topic` without image_transport's suffix."""
    parent, suffix = posixpath.split(image_topic)
    return parent if suffix in _TRANSPORTS else image_topic


def list_info_topics(image_topic: str) -> list[str]:
    """Return the names that the CameraInfo topic of `image_topic` may have, by precedence."""
    base = strip_transport(image_topic)
    parent = posixpath.dirname(base)
    namespaces = [parent, base]  # the conventions of image_transport and of the ZED wrapper
    if base.endswith("/image/data"):  # a RealSense SDK recording
        namespaces.append(posixpath.join(posixpath.dirname(parent), "info"))
    return [posixpath.join(namespace, "camera_info") for namespace in namespaces]


def to_nanoseconds(stamp: Any) -> int:
    """Convert a builtin_interfaces/Time from rclpy or rosbags."""
    return int(stamp.sec) * NS_PER_S + int(stamp.nanosec)


def _read_cdr_stamp_ns(data: bytes) -> int:
    """Return the stamp of a serialized message whose first field is a std_msgs/Header."""
    if data.startswith(_CDR_ENCAPSULATIONS):
        layout = "<4xiII" if data[1] else ">4xiII"
        prefix = data[:_CDR_FRAME_ID_START].ljust(_CDR_FRAME_ID_START, b"\0")
        sec, nanosec, frame_id_size = struct.unpack(layout, prefix)
        # A stamp's first bytes can equal an encapsulation header, so frame_id's NUL is tested too.
        if not frame_id_size or data.startswith(b"\0", _CDR_FRAME_ID_START + frame_id_size - 1):
            return int(sec * NS_PER_S + nanosec)
    raise BadInput(
        f"the serialized message starts with {data[:4].hex(' ')} and has no CDR encapsulation "
        "header, which rmw_fastrtps 9.4.6 to 9.4.10 omit on some image channels; upgrade "
        "rmw_fastrtps to 9.4.11 or later, or use another RMW_IMPLEMENTATION"
    )


@dataclass(eq=False)
class BufferedMessage:
    """A lazily deserialized message and its timing. `FrameBuffer` sets the last three fields."""

    stamp_ns: int  # the header stamp; 0 if the message is unstamped
    arrival_ns: int  # the arrival time on the node's clock, which may be simulated
    steady_ns: int  # the arrival time on the monotonic clock
    load_message: Callable[[], Any]
    clock_epoch: int = 0  # the number of backward stamp jumps before this message
    stamp_repeat_ns: int = 0  # time since the first consecutive image with this stamp arrived
    excess_latency_ns: int = 0  # latency above the camera's minimum

    @classmethod
    def from_message(cls, message: Any, arrival_ns: int) -> BufferedMessage:
        return cls(to_nanoseconds(message.header.stamp), arrival_ns, arrival_ns, lambda: message)

    @classmethod
    def from_cdr(
        cls, data: bytes, deserialize: Callable[[bytes], Any], arrival_ns: int, steady_ns: int
    ) -> BufferedMessage:
        """Wrap CDR `data`, of which only the stamp is read until `message` is accessed.

        Raises BadInput if `data` has no encapsulation header.
        """
        return cls(_read_cdr_stamp_ns(data), arrival_ns, steady_ns, lambda: deserialize(data))

    @functools.cached_property
    def message(self) -> Any:
        return self.load_message()

    def get_age_s(self, now_ns: int) -> float:
        """Return the time since arrival plus the excess latency."""
        return (now_ns - self.arrival_ns + self.excess_latency_ns) / NS_PER_S

    def describe_repeated_stamp(self, max_age_s: float) -> str:
        """Return the STALE_IMAGE message for a camera whose stamps have stopped advancing."""
        return (
            f"the camera has repeated one stamp for {self.stamp_repeat_ns / NS_PER_S:.1f} s, and "
            f"max_frame_age is {max_age_s:g} s; it may be frozen, so restart its driver. For a "
            "static image that is republished, set max_frame_age to 0.0"
        )


@dataclass(frozen=True, eq=False)
class Frame:
    """A colour image with its synchronized depth and CameraInfo, where those are available.

    The message properties deserialize on first access, and are None for a missing message.
    """

    buffered_image: BufferedMessage
    buffered_depth: BufferedMessage | None = None
    buffered_camera_info: BufferedMessage | None = None
    is_complete: bool = True  # False if a missing or better-matching message may still arrive
    depth_error: StatusError | None = None  # why synchronization found no depth
    buffered_depth_info: BufferedMessage | None = None  # the depth camera's CameraInfo

    @property
    def image(self) -> Any:
        return self.buffered_image.message

    @property
    def depth(self) -> Any:
        return self.buffered_depth and self.buffered_depth.message

    @property
    def camera_info(self) -> Any:
        return self.buffered_camera_info and self.buffered_camera_info.message

    @property
    def depth_info(self) -> Any:
        return self.buffered_depth_info and self.buffered_depth_info.message

    @property
    def stamp_ns(self) -> int:
        return self.buffered_image.stamp_ns

    @property
    def arrival_ns(self) -> int:
        return self.buffered_image.arrival_ns

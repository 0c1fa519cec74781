"""The frame that a service request supplies in place of the camera's."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.settings import FrameSettings
from tokag_ros.ros.camera.buffer import FrameBuffer
from tokag_ros.ros.camera.frames import NS_PER_S, BufferedMessage, Frame, Stream


@dataclass(frozen=True, eq=False)
class SuppliedFrame:
    """Those of a request's fields `image`, `depth` and `camera_info` that are set."""

    messages: dict[Stream, Any]

    @classmethod
    def from_request(cls, request: Any) -> SuppliedFrame | None:
        """Return None if `request` sets none of the fields, or has none, as an action's goal."""
        fields = {stream: getattr(request, stream.value, None) for stream in Stream}
        messages = {stream: value for stream, value in fields.items() if value != type(value)()}
        return cls(messages) if messages else None

    def check_image_is_set(self) -> None:
        """Raise a StatusError without `image`, rather than mix the fields with the camera's."""
        if Stream.IMAGE not in self.messages:
            names = " and ".join(stream.value for stream in self.messages)
            raise StatusError(
                Status.INVALID_REQUEST,
                f"the request sets {names} without image; set image too, or leave image, depth "
                "and camera_info empty to use the camera's frame",
            )

    def build_frame(self, settings: FrameSettings, not_before_ns: int = 0) -> Frame:
        """Synchronize the messages as a camera's. The frame may have any age.

        Raises a STALE_IMAGE StatusError if the image is stamped before `not_before_ns`.
        """
        buffer = FrameBuffer()
        for stream, message in self.messages.items():
            buffer.add_message(stream, BufferedMessage.from_message(message, 0))
        frame = buffer.pair_image(buffer.streams[Stream.IMAGE][0], settings)
        if not_before_ns and (gap_ns := not_before_ns - frame.stamp_ns) > 0:
            raise StatusError(
                Status.STALE_IMAGE,
                f"the request's image is stamped {gap_ns / NS_PER_S:.3f} s earlier than not_before",
            )
        if Stream.DEPTH in self.messages:
            return frame
        depth_error = StatusError(
            Status.NO_DEPTH,
            "the request sets image without depth; set depth too, aligned to the image, or set "
            "range_source to plane or none",
        )
        return dataclasses.replace(frame, depth_error=depth_error)

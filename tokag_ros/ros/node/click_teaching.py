"""The topic `~/teach_point`: a click in a viewer teaches the part for the last request."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from geometry_msgs.msg import PointStamped
from rclpy.node import Node

from tokag_ros.core.errors import BadInput, InvalidRequest, Status, StatusError
from tokag_ros.core.settings import NodeSettings
from tokag_ros.grounding.teaching import list_taught_names
from tokag_ros.pipeline.object_reference import ANY_OBJECT
from tokag_ros.pipeline.phrase_grammar import parse_object_phrase
from tokag_ros.ros.camera.frames import Frame
from tokag_ros.ros.node.scheduler import IN_TRANSIT_TIMEOUT_S, RequestLimiter, RequestProcessor
from tokag_ros.ros.processing import AffordanceRequest, FrameDecoder

if TYPE_CHECKING:
    from tokag_ros.ros.node.services import ServiceServers

_QUEUE_NAME = "clicks"
_QUEUE_DEPTH = 5
# Chosen by hand: the largest difference between a clicked point's depth and the camera's reading.
_MAX_DEPTH_ERROR_M = 0.03


class ClickSubscriber:
    """Stores an example for each click. A topic has no response, so the outcome is logged."""

    def __init__(
        self,
        node: Node,
        limiter: RequestLimiter,
        processor: RequestProcessor,
        services: ServiceServers,
    ) -> None:
        self._limiter, self._processor, self._services = limiter, processor, services
        node.create_subscription(
            PointStamped,
            "~/teach_point",
            self._handle_click,
            _QUEUE_DEPTH,
            callback_group=limiter.callback_group,
        )

    async def _handle_click(self, click: PointStamped) -> None:
        processor = self._processor
        try:
            name = await self._limiter.run_request(_QUEUE_NAME, self._teach_click, click)
        except Exception as error:  # the executor would only log a traceback
            cause = processor.to_status_error(error).message
            processor.logger.warning(f"the click on ~/teach_point taught nothing: {cause}")
        else:
            processor.logger.info(f"the click on ~/teach_point stored the example {name!r}")

    def _teach_click(self, click: PointStamped, is_cancelled: Callable[[], bool]) -> str:
        """Return the name of the stored example. Blocks, and may raise a StatusError."""
        if not self._processor.last_part_reply:
            raise StatusError(Status.INVALID_REQUEST, "no part has been requested yet")
        reply, settings = self._processor.last_part_reply[0], self._processor.parameters.settings
        request, frame, point = reply.request, reply.frame, click.point
        assert isinstance(request, AffordanceRequest) and frame is not None
        try:
            if request.parts:
                raise InvalidRequest("the last request named its parts, and so uses no example")
            if not all(map(math.isfinite, (point.x, point.y, point.z))):
                raise InvalidRequest("the point is not finite")
            # A camera cannot see a point at z = 0 of its own frame, so that denotes a pixel.
            camera_frame_ids = "", frame.image.header.frame_id, reply.optical_frame
            if point.z == 0 and click.header.frame_id in camera_frame_ids:
                pixel_xy = math.floor(point.x), math.floor(point.y)
            else:
                frame, pixel_xy = self._project_click(click, settings, is_cancelled)
            query = request.parse_query()
            taught_names = list_taught_names(settings)
            reference = parse_object_phrase(query.object, taught_names, taught_names)
            if reference.name == ANY_OBJECT:
                raise InvalidRequest("the last request's object has no name to store it under")
        except (BadInput, InvalidRequest) as error:
            raise StatusError(Status.INVALID_REQUEST, str(error)) from error
        # The caption has the colours, but not a position such as "left", which may change.
        response = self._services.teach_frame(
            frame, query.action, reference.caption, settings, is_cancelled, point=pixel_xy
        )
        return str(response.example)

    def _project_click(
        self, click: PointStamped, settings: NodeSettings, is_cancelled: Callable[[], bool]
    ) -> tuple[Frame, tuple[int, int]]:
        """Return the newest frame, which a viewer's cloud shows, and the 3D point's pixel in it."""
        if settings.range_source == "none":
            raise InvalidRequest("range_source is none, so a 3D point has no pixel")
        processor, point = self._processor, click.point
        frame = processor.camera.wait_for_frame(
            settings, IN_TRANSIT_TIMEOUT_S, is_cancelled, require_complete=True
        )
        lookup = processor.transforms.create_lookup(settings.transform_timeout)
        decoder = FrameDecoder(frame, click.header.frame_id, settings, lookup)
        height, width = decoder.decode_image().shape[:2]
        decoder.decode_geometry()
        if decoder.geometry_error:
            raise decoder.geometry_error
        assert decoder.camera is not None and decoder.pose_from_optical is not None
        point_m = np.linalg.solve(decoder.pose_from_optical, (point.x, point.y, point.z, 1))[:3]
        x, y = np.rint(decoder.camera.project(point_m[None])[0])
        description = f"the point ({point.x:.3f}, {point.y:.3f}, {point.z:.3f}) m"
        if not (point_m[2] > 0 and 0 <= x < width and 0 <= y < height):
            raise InvalidRequest(f"{description} is outside the camera's view")
        if (depth_m := decoder.depth_m) is not None:
            scale = len(depth_m) / height
            row, col = int(y * scale), int(x * scale)
            # The neighbours count, because a point on a thin part may round to the background.
            readings_m = depth_m[max(row - 1, 0) : row + 2, max(col - 1, 0) : col + 2]
            if not (np.abs(readings_m - point_m[2]) <= _MAX_DEPTH_ERROR_M).any():
                raise InvalidRequest(f"{description} is not on a surface that the camera sees")
        return frame, (int(x), int(y))

"""The ground, grasp, detect, placement and teach services."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rclpy.node import Node

from tokag_ros.core.errors import BadInput, InvalidRequest, SettingError, Status, StatusError
from tokag_ros.core.object_list import ObjectList
from tokag_ros.core.result import Result
from tokag_ros.core.settings import NodeSettings
from tokag_ros.grounding import ModelError
from tokag_ros.msg import Affordance, Scene
from tokag_ros.ros.camera.frames import NS_PER_S, Frame, to_nanoseconds
from tokag_ros.ros.camera.supplied_frame import SuppliedFrame
from tokag_ros.ros.conversions.decoding import decode_color
from tokag_ros.ros.conversions.messages import (
    build_articulation_messages,
    build_grasp_messages,
    build_image_header,
    build_image_message,
    build_instance_messages,
    build_opening_messages,
    fill_response,
)
from tokag_ros.ros.node.scheduler import (
    GROUNDED_IMAGE_COUNT,
    IN_TRANSIT_TIMEOUT_S,
    REQUEST_QOS,
    RequestLimiter,
    RequestProcessor,
)
from tokag_ros.ros.processing import (
    AffordanceRequest,
    DetectionRequest,
    PlacementRequest,
    Reply,
    Request,
    parse_roi,
    process_frame,
)
from tokag_ros.srv import (
    DetectObjects,
    FindPlacement,
    GraspAffordance,
    GroundAffordance,
    TeachAffordance,
)

_QUEUE_NAME = "service calls"
_DEFAULT_GRASP_COUNT = 5


class ServiceServers:
    """The services, which share one queue. Every call gets a response."""

    def __init__(self, node: Node, limiter: RequestLimiter, processor: RequestProcessor) -> None:
        self._limiter, self._processor = limiter, processor
        for service_type, name, callback in [
            (GroundAffordance, "~/ground_affordance", self._handle_ground),
            (GraspAffordance, "~/grasp_affordance", self._handle_grasp),
            (DetectObjects, "~/detect_objects", self._handle_detect),
            (FindPlacement, "~/find_placement", self._handle_placement),
            (TeachAffordance, "~/teach_affordance", self._handle_teach),
        ]:
            node.create_service(
                service_type,
                name,
                callback,
                qos_profile=REQUEST_QOS,
                callback_group=limiter.callback_group,
            )

    async def _handle_ground(self, message: Any, response: Any) -> Any:
        affordance, reply = await self._process_request(AffordanceRequest.from_message(message))
        response.articulation = build_articulation_messages(reply)
        return fill_response(response, affordance)

    async def _handle_grasp(self, message: Any, response: Any) -> Any:
        request = AffordanceRequest.from_grasp_message(
            message, message.count or _DEFAULT_GRASP_COUNT
        )
        affordance, reply = await self._process_request(request)
        assert isinstance(reply.result, Result)
        fill_response(response, affordance)
        response.grasps = build_grasp_messages(reply.result.grasps, reply)
        response.instances = build_instance_messages(reply)
        response.articulation = build_articulation_messages(reply)
        if response.success and not response.grasps:
            response.success, response.message = False, reply.result.why_no_grasp
        return response

    async def _handle_detect(self, message: Any, response: Any) -> Any:
        scene, reply = await self._process_request(DetectionRequest.from_message(message))
        assert isinstance(reply.result, ObjectList)
        response.radii_m = [item.box.radius_m if item.box else np.nan for item in reply.result]
        return fill_response(response, scene)

    async def _handle_placement(self, message: Any, response: Any) -> Any:
        affordance, reply = await self._process_request(PlacementRequest.from_message(message))
        response.opening = build_opening_messages(reply)
        return fill_response(response, affordance)

    async def _handle_teach(self, message: Any, response: Any) -> Any:
        try:
            return await self._limiter.run_request(_QUEUE_NAME, self._teach_example, message)
        except Exception as error:  # the client gets a response in every case
            response.message = self._processor.to_status_error(error).message
            return response

    async def _process_request(self, request: Request) -> tuple[Affordance | Scene, Reply]:
        try:
            request.validate_query()
            return await self._limiter.run_request(
                _QUEUE_NAME, self._processor.process_request, process_frame, request
            )
        except StatusError as error:
            return self._processor.report_error(request, error)

    def _teach_example(self, message: Any, is_cancelled: Callable[[], bool]) -> Any:
        """Return the response to a TeachAffordance request. Blocks, and may raise a StatusError."""
        supplied_frame = SuppliedFrame.from_request(message)
        if supplied_frame is not None:
            supplied_frame.check_image_is_set()
        settings = self._processor.get_settings(supplied_frame)
        # Selected before queueing for the models, because the pixel refers to the current image.
        frame = self._select_teach_frame(
            supplied_frame, to_nanoseconds(message.stamp), is_cancelled
        )
        pixel_xy = message.pixel_x, message.pixel_y
        return self.teach_frame(
            frame,
            message.action,
            message.object,
            settings,
            is_cancelled,
            point=None if pixel_xy == (-1, -1) else pixel_xy,
            mask_image=message.mask,
            roi=parse_roi(message.roi),
        )

    def teach_frame(
        self,
        frame: Frame,
        action: str,
        object_name: str,
        settings: NodeSettings,
        is_cancelled: Callable[[], bool],
        *,
        mask_image: Any = None,
        **options: Any,
    ) -> Any:
        """Store an example, publish its overlay, and return a TeachAffordance response.

        `options` go to `Grounder.teach`. It blocks, and may raise a StatusError.
        """
        models = self._processor.models

        def run_teaching() -> Any:
            grounder = models.get_grounder().with_settings(settings)
            rgb, mask = decode_color(frame.image), mask_image and _decode_mask(mask_image)
            return grounder.teach(rgb, action, object_name, mask=mask, **options)

        try:
            teach_result = models.run_job(run_teaching, is_cancelled)
        except (BadInput, InvalidRequest, ModelError, SettingError, OSError) as error:
            raise StatusError(Status.INVALID_REQUEST, str(error)) from error
        reply = Reply(Result(Status.OK), frame, optical_frame=settings.optical_frame)
        overlay = build_image_message(teach_result.overlay, build_image_header(reply))
        self._processor.outputs.publish_overlay(overlay)
        return TeachAffordance.Response(success=True, example=teach_result.name, overlay=overlay)

    def _select_teach_frame(
        self, supplied_frame: SuppliedFrame | None, stamp_ns: int, is_cancelled: Callable[[], bool]
    ) -> Frame:
        """Return the supplied colour image, else that with `stamp_ns`, or the newest for 0."""
        camera = self._processor.camera
        settings = self._processor.parameters.settings.replace(range_source="none")
        if supplied_frame is not None:
            frame = supplied_frame.build_frame(settings)
            if stamp_ns not in (0, frame.stamp_ns):
                raise StatusError(
                    Status.INVALID_REQUEST,
                    "stamp differs from the stamp of the request's image; leave one of them unset",
                )
            return frame
        if not stamp_ns:
            return camera.wait_for_frame(
                settings, IN_TRANSIT_TIMEOUT_S, is_cancelled, require_complete=False
            )
        for image in reversed([*camera.list_images(), *self._processor.grounded_images]):
            if image.stamp_ns == stamp_ns:
                return Frame(image)
        raise StatusError(
            Status.STALE_IMAGE,
            f"the node has no image stamped {stamp_ns // NS_PER_S}.{stamp_ns % NS_PER_S:09d}; it "
            f"keeps the images of its last {GROUNDED_IMAGE_COUNT} groundings, so repeat the "
            "request and use the stamp of its response",
        )


def _decode_mask(image: Any) -> NDArray[np.bool_] | None:
    """Return the non-zero pixels of a mono8 Image, or None if the field is unset."""
    if not (image.width or image.height or image.data):
        return None
    if image.encoding not in ("mono8", "8UC1"):
        raise InvalidRequest(f"the mask's encoding is {image.encoding[:40]!r}, and must be mono8")
    try:
        return decode_color(image)[..., 0] > 0
    except BadInput as error:
        raise InvalidRequest(f"the mask cannot be read as an image: {error}") from error

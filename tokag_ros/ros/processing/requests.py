"""The requests that the node and bag replay process, with one class for each `Grounder` method."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tokag_ros.core.errors import InvalidRequest, Status, StatusError
from tokag_ros.core.object_list import ObjectList
from tokag_ros.core.request import ObjectQuery, PlacementQuery, Query
from tokag_ros.core.result import Result
from tokag_ros.grounding import Grounder
from tokag_ros.ros.camera.frames import to_nanoseconds
from tokag_ros.ros.camera.supplied_frame import SuppliedFrame
from tokag_ros.ros.processing.frame_decoder import FrameDecoder

Roi = tuple[int, int, int, int]  # x, y, width, height, in pixels
IsCancelled = Callable[[], bool] | None


@dataclass(frozen=True, kw_only=True)
class Request(abc.ABC):
    """The fields that every request has, whether from a service, the action or a bag."""

    result_type: ClassVar[type[Result | ObjectList]] = Result
    target_frame: str = ""  # a tf frame id that overrides the setting `target_frame`
    not_before_ns: int = 0  # the earliest acceptable image stamp; 0 for any
    include_images: bool = False
    supplied_frame: SuppliedFrame | None = field(default=None, compare=False)  # None: the camera's

    @property
    def needs_camera_pose(self) -> bool:
        """Whether `call_grounder` reads the transform to the frame of the poses."""
        return False

    @property
    def is_extended(self) -> bool:
        """Whether its older record type is ExtendedRequest, as AnsweredRequest lacks a field."""
        return True

    def validate_query(self) -> None:
        """Raise an INVALID_REQUEST StatusError for a field that is invalid for any frame."""
        if self.supplied_frame is not None:
            self.supplied_frame.check_image_is_set()
        try:
            self.parse_query()
        except InvalidRequest as error:
            raise StatusError(Status.INVALID_REQUEST, str(error)) from error

    @abc.abstractmethod
    def call_grounder(
        self, grounder: Grounder, decoder: FrameDecoder, is_cancelled: IsCancelled
    ) -> Result | ObjectList:
        """Return the result, in the optical frame, for the frame that `decoder` has decoded."""

    @abc.abstractmethod
    def parse_query(self) -> Any:
        """Raise InvalidRequest as `call_grounder` would, without a model."""


@dataclass(frozen=True)
class AffordanceRequest(Request):
    """A request to `~/ground_affordance`, `~/grasp_affordance` or `~/track_affordance`."""

    action: str
    object: str
    roi: Roi | None = None
    parts: tuple[str, ...] = ()
    grasp_count: int = 0  # the maximum number of grasps on each instance
    avoid_parts: tuple[str, ...] = ()
    approach: tuple[float, float, float] | None = None  # a direction in the frame of the poses
    max_approach_angle: float | None = None  # in radians

    @classmethod
    def from_message(cls, message: Any) -> AffordanceRequest:
        fields = _parse_common_fields(message)
        return cls(message.action, message.object, parts=tuple(message.parts), **fields)

    @classmethod
    def from_grasp_message(cls, message: Any, grasp_count: int) -> AffordanceRequest:
        approach = message.approach.x, message.approach.y, message.approach.z
        return dataclasses.replace(
            cls.from_message(message),
            grasp_count=grasp_count,
            avoid_parts=tuple(message.avoid_parts),
            approach=approach if any(approach) else None,
            max_approach_angle=message.max_approach_angle or None,
        )

    @property
    def needs_camera_pose(self) -> bool:
        return self.approach is not None

    @property
    def is_extended(self) -> bool:
        return bool(self.avoid_parts or self.approach)

    def call_grounder(
        self, grounder: Grounder, decoder: FrameDecoder, is_cancelled: IsCancelled
    ) -> Result:
        assert decoder.rgb is not None
        approach = self.approach
        # Without the transform, the reply has neither poses nor grasps.
        if approach is not None and decoder.pose_from_optical is not None:
            approach = tuple((decoder.pose_from_optical[:3, :3].T @ approach).tolist())
        return grounder.ground(
            decoder.rgb,
            self.action,
            self.object,
            roi=self.roi,
            parts=self.parts,
            grasps=self.grasp_count,
            avoid_parts=self.avoid_parts,
            approach=approach,
            max_approach_angle=self.max_approach_angle,
            cancelled=is_cancelled,
            **decoder.geometry_arguments,
        )

    def parse_query(self) -> Query:
        return Query.parse(
            self.action,
            self.object,
            self.parts,
            self.grasp_count,
            avoid_parts=self.avoid_parts,
            approach=self.approach,
            max_approach_angle=self.max_approach_angle,
        )


@dataclass(frozen=True)
class DetectionRequest(Request):
    """A request to `~/detect_objects`."""

    result_type = ObjectList
    names: tuple[str, ...] = ()
    roi: Roi | None = None
    grasp_count: int = 0  # the maximum number of grasps on each object

    @classmethod
    def from_message(cls, message: Any) -> DetectionRequest:
        fields = _parse_common_fields(message)
        return cls(tuple(message.names), grasp_count=message.grasp_count, **fields)

    def call_grounder(
        self, grounder: Grounder, decoder: FrameDecoder, is_cancelled: IsCancelled
    ) -> ObjectList:
        assert decoder.rgb is not None
        return grounder.detect_objects(
            decoder.rgb,
            self.names,
            roi=self.roi,
            grasps=self.grasp_count,
            cancelled=is_cancelled,
            **decoder.depth_arguments,
        )

    def parse_query(self) -> ObjectQuery:
        return ObjectQuery.parse(self.names, self.grasp_count)


@dataclass(frozen=True)
class PlacementRequest(Request):
    """A request to `~/find_placement`."""

    location: str
    roi: Roi | None = None
    radius_m: float = 0.05

    @classmethod
    def from_message(cls, message: Any) -> PlacementRequest:
        return cls(message.location, radius_m=message.radius_m, **_parse_common_fields(message))

    def call_grounder(
        self, grounder: Grounder, decoder: FrameDecoder, is_cancelled: IsCancelled
    ) -> Result:
        assert decoder.rgb is not None
        result = grounder.find_placement(
            decoder.rgb,
            self.location,
            radius_m=self.radius_m,
            roi=self.roi,
            cancelled=is_cancelled,
            **decoder.depth_arguments,
        )
        if decoder.settings.range_source == "plane" and result.status is Status.OK:
            return result.with_status(  # A client of such a node expects a pose with OK.
                Status.NO_DEPTH,
                "range_source is plane, which cannot show that a space is free, so the placement "
                "has only pixels; set range_source to depth, or to none",
            )
        return result

    def parse_query(self) -> PlacementQuery:
        return PlacementQuery.parse(self.location, self.radius_m)


def parse_roi(roi: Any) -> Roi | None:
    """Return a sensor_msgs/RegionOfInterest as (x, y, width, height), or None if it is unset."""
    return (roi.x_offset, roi.y_offset, roi.width, roi.height) if roi.width or roi.height else None


def _parse_common_fields(message: Any) -> dict[str, Any]:
    return {
        "roi": parse_roi(message.roi),
        "target_frame": message.target_frame,
        "not_before_ns": to_nanoseconds(message.not_before),
        "include_images": message.include_images,
        "supplied_frame": SuppliedFrame.from_request(message),
    }

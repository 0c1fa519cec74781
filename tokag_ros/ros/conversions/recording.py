"""Converts to and from recorded requests: RequestRecord.msg, and the two older message types."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import importlib.metadata
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from geometry_msgs.msg import Quaternion, Transform, TransformStamped, Vector3
from numpy.typing import NDArray
from sensor_msgs.msg import CompressedImage
from std_msgs.msg import Header

from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.object_list import ObjectList
from tokag_ros.core.result import Result
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.pose import compute_quaternion_xyzw
from tokag_ros.models.weights import find_local_model
from tokag_ros.msg import AnsweredRequest, ExtendedRequest, RequestRecord
from tokag_ros.ros.camera.frames import BufferedMessage, Frame
from tokag_ros.ros.conversions.entries import build_entry, parse_entry
from tokag_ros.ros.conversions.messages import (
    build_affordance_message,
    build_articulation_messages,
    build_grasp_messages,
    build_image_header,
    build_image_message,
    build_instance_messages,
    build_opening_messages,
    parse_affordance,
    parse_articulation,
    parse_grasp,
    parse_opening,
    to_axis_fields,
)
from tokag_ros.ros.conversions.scene import build_scene_message, parse_scene
from tokag_ros.ros.processing import AffordanceRequest, Reply, Request
from tokag_ros.ros.transforms import to_transform_matrix

RecordedMessage: TypeAlias = AnsweredRequest | ExtendedRequest | RequestRecord


@dataclass(frozen=True)
class Provenance:
    """The package version, model revisions and settings that produced a result."""

    version: str
    models: tuple[str, ...]
    settings_json: str  # a JSON object of the values by setting name

    @staticmethod
    @functools.lru_cache(maxsize=8)
    def from_settings(settings: Settings) -> Provenance:
        return Provenance(
            importlib.metadata.version("tokag_ros"),
            tuple(map(_append_revision, settings.model_names.values())),
            json.dumps(dataclasses.asdict(settings)),
        )

    @classmethod
    def from_message(cls, message: Any) -> Provenance:
        return cls(message.version, tuple(message.models), message.settings)

    @property
    def values(self) -> dict[str, Any]:
        """The settings' values, by name."""
        return dict(json.loads(self.settings_json))

    def list_changes_since(self, baseline: Provenance) -> list[str]:
        """Return one line for each setting, version or model that differs from `baseline`."""
        baseline_values = baseline.values | {"version": baseline.version}
        lines = []
        for name, value in (self.values | {"version": self.version}).items():
            if baseline_values.get(name) != value:
                is_known = name in baseline_values
                baseline_text = json.dumps(baseline_values[name]) if is_known else "no such setting"
                lines.append(f"{name}: {baseline_text} -> {json.dumps(value)}")
        for label, models, other_models in (
            ("model no longer used", baseline.models, self.models),
            ("model now used", self.models, baseline.models),
        ):
            lines += [f"{label}: {model}" for model in models if model not in other_models]
        return lines


def build_request_message(
    reply: Reply, message_type: type = RequestRecord, *, with_images: bool
) -> RecordedMessage:
    """Convert `reply` and its request. `with_images` adds the frame's messages and the heatmap.

    The older two values of `message_type` omit the parts of the result that they have no field for.
    """
    if message_type is RequestRecord:
        return RequestRecord(
            request=build_request_message(reply, ExtendedRequest, with_images=with_images),
            articulation=build_articulation_messages(reply),
        )
    assert reply.frame and reply.settings
    message = _build_query_and_result(reply, message_type, with_images)
    provenance, header = Provenance.from_settings(reply.settings), build_image_header(reply)
    message.version, message.models = provenance.version, provenance.models
    message.settings = provenance.settings_json
    camera_frame_id = header.frame_id.removeprefix("/")
    message.transforms = [
        TransformStamped(
            header=Header(stamp=header.stamp, frame_id=target_frame_id),
            child_frame_id=camera_frame_id,
            transform=_build_transform_message(matrix),
        )
        for target_frame_id, matrix in reply.transforms.items()
        if target_frame_id != camera_frame_id
    ]
    if with_images:
        for name in ("image", "depth", "camera_info"):
            if (camera_message := getattr(reply.frame, name)) is not None:
                prefix = "compressed_" if isinstance(camera_message, CompressedImage) else ""
                setattr(message, prefix + name, [camera_message])
    return message


def _build_query_and_result(
    reply: Reply, message_type: type, with_heatmap: bool
) -> AnsweredRequest | ExtendedRequest:
    request, result = reply.request, reply.result
    assert request is not None
    entry_json = json.dumps(build_entry(request))
    if isinstance(result, ObjectList):
        return ExtendedRequest(request=entry_json, scene=[build_scene_message(reply)])
    affordance = build_affordance_message(reply, request)
    if with_heatmap and result.heatmap is not None:
        affordance.heatmap = build_image_message(result.heatmap, affordance.header)
    if message_type is ExtendedRequest:
        return ExtendedRequest(
            request=entry_json,
            affordance=[affordance],
            instances=build_instance_messages(reply),
            opening=build_opening_messages(reply),
        )
    assert isinstance(request, AffordanceRequest)
    return AnsweredRequest(
        action=request.action,
        object=request.object,
        roi=request.roi or (),
        parts=request.parts,
        target_frame=request.target_frame,
        grasp_count=request.grasp_count,
        affordance=affordance,
        grasps=build_grasp_messages(result.grasps, reply),
    )


def get_request_message(message: RecordedMessage) -> AnsweredRequest | ExtendedRequest:
    """Return the message that has the query, the provenance, the transforms and the frame."""
    return message.request if isinstance(message, RequestRecord) else message


def parse_request(message: AnsweredRequest | ExtendedRequest) -> Request:
    """Return the recorded request. Raises ValueError if this version does not support it."""
    if isinstance(message, ExtendedRequest):
        return parse_entry(json.loads(message.request))
    return AffordanceRequest(
        message.action,
        message.object,
        tuple(message.roi) or None,
        tuple(message.parts),
        message.grasp_count,
        target_frame=message.target_frame,
    )


def get_result_message(message: AnsweredRequest | ExtendedRequest) -> Any:
    """Return the recorded Affordance or Scene."""
    if isinstance(message, ExtendedRequest):
        return (message.scene or message.affordance)[0]
    return message.affordance


def parse_result(message: RecordedMessage) -> Result | ObjectList:
    """Return the recorded result, which has no heatmap, masks or points.

    The first region's grasps are only in `Result.grasps`, where all message types have them.
    """
    if isinstance(message, RequestRecord):
        recorded = parse_result(message.request)
        if isinstance(recorded, ObjectList):
            return recorded
        articulation = next(map(parse_articulation, message.articulation), None)
        return dataclasses.replace(recorded, articulation=articulation)
    if isinstance(message, AnsweredRequest):
        grasps = tuple(map(parse_grasp, message.grasps))
        return dataclasses.replace(parse_affordance(message.affordance), grasps=grasps)
    if message.scene:
        return parse_scene(get_result_message(message))
    result = parse_affordance(get_result_message(message))
    unassigned = {item.instance: tuple(map(parse_grasp, item.grasps)) for item in message.instances}
    grasps = unassigned.pop(result.regions[0].instance, ()) if result.regions else ()
    regions = tuple(
        dataclasses.replace(region, grasps=unassigned.pop(region.instance, ()))
        for region in result.regions
    )
    opening = next(map(parse_opening, message.opening), None)
    return dataclasses.replace(result, regions=regions, grasps=grasps, opening=opening)


def parse_frame(message: Any, log_time_ns: int) -> Frame | None:
    """Return the recorded frame, or None if `message` was built without images."""
    image, depth, camera_info = (
        BufferedMessage.from_message(optional_field[0], log_time_ns) if optional_field else None
        for optional_field in (
            message.image or message.compressed_image,
            message.depth or message.compressed_depth,
            message.camera_info,
        )
    )
    if image is None:
        return None
    depth_error = StatusError(Status.NO_DEPTH, "the recorded request has no depth image")
    return Frame(image, depth, camera_info, depth_error=depth_error)


def parse_transforms(message: Any) -> dict[tuple[str, str], NDArray[np.float64]]:
    """Return the [4, 4] matrices from source to target, keyed by (target frame, source frame)."""
    return {
        (stamped.header.frame_id, stamped.child_frame_id): to_transform_matrix(stamped.transform)
        for stamped in message.transforms
    }


def _build_transform_message(matrix: NDArray[np.float64]) -> Transform:
    return Transform(
        translation=Vector3(**to_axis_fields(matrix[:3, 3])),
        rotation=Quaternion(**to_axis_fields(compute_quaternion_xyzw(matrix[:3, :3]))),
    )


def _append_revision(model_name: str) -> str:
    """Append the commit to a hub id, or the weights' modification time to a local directory."""
    directory = find_local_model(model_name)
    if directory is None:
        return model_name
    if directory != Path(model_name).expanduser():
        return f"{model_name}@{directory.name}"
    modified_s = max(path.stat().st_mtime for path in directory.glob("*.safetensors"))
    modified_time = datetime.datetime.fromtimestamp(modified_s, datetime.timezone.utc)
    return f"{model_name}@{modified_time:%Y-%m-%dT%H:%M:%SZ}"

"""Converts results, grasps and arrays to ROS messages, and parses results and grasps back."""

from __future__ import annotations

import array
import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from geometry_msgs.msg import Point, PointStamped, PoseStamped, Vector3
from numpy.typing import NDArray
from sensor_msgs.msg import Image, PointCloud2, PointField
from std_msgs.msg import Header

from tokag_ros import msg
from tokag_ros.arrays import FloatArray
from tokag_ros.core.errors import Status
from tokag_ros.core.result import Region, Result
from tokag_ros.geometry import Pose
from tokag_ros.geometry.articulation import Articulation
from tokag_ros.geometry.grasps import Grasp
from tokag_ros.geometry.opening import Opening
from tokag_ros.geometry.oriented_box import OrientedBox
from tokag_ros.geometry.pose import compute_quaternion_xyzw
from tokag_ros.ros.camera.frames import NS_PER_S, to_nanoseconds
from tokag_ros.ros.processing import AffordanceRequest, PlacementRequest, Reply, Request
from tokag_ros.ros.transforms import to_rotation_matrix

_POSITION_SOURCES = {"depth": msg.Region.POSITION_DEPTH, "plane": msg.Region.POSITION_PLANE}
_ORIENTATION_SOURCES = {
    "surface": msg.Region.ORIENTATION_SURFACE,
    "viewing_ray": msg.Region.ORIENTATION_VIEWING_RAY,
}
_JOINT_TYPES = {
    "unknown": msg.Articulation.UNKNOWN,
    "prismatic": msg.Articulation.PRISMATIC,
    "revolute": msg.Articulation.REVOLUTE,
}


def build_affordance_message(
    reply: Reply, request: Request, include_images: bool = False
) -> msg.Affordance:
    """Convert `reply`. `include_images` adds the heatmap, masks, points, depth and CameraInfo."""
    result = reply.result
    assert isinstance(result, Result)
    if isinstance(request, PlacementRequest):
        action, object_name = "place", request.location
    else:
        assert isinstance(request, AffordanceRequest)
        action, object_name = request.action, request.object
    pixel_x, pixel_y = result.pixel or (-1, -1)
    regions = [_build_region_message(region, reply, include_images) for region in result.regions]
    message = msg.Affordance(
        header=build_image_header(reply),
        status=int(result.status),
        message=result.message,
        action=action,
        object=object_name,
        pixel_x=int(pixel_x),
        pixel_y=int(pixel_y),
        pose=regions[0].pose if regions else build_pose_message(None, reply),
        answer=result.answer,
        token=result.token,
        token_index=int(result.token_index),
        object_score=float(result.object_score),
        confidence=float(result.confidence),
        timings=build_timing_messages(reply),
        regions=regions,
    )
    if include_images and reply.frame is not None:
        if result.heatmap is not None:
            message.heatmap = build_image_message(result.heatmap, message.header)
        if result.object_mask is not None:
            message.object_mask = build_image_message(result.object_mask, message.header)
        fill_depth_fields(message, reply)
    return message


def fill_depth_fields(message: Any, reply: Reply) -> None:
    """Set `depth` and `camera_info` of an Affordance or a Scene to those of the reply's frame."""
    assert reply.frame is not None
    if reply.depth_m is not None:
        depth_header = _copy_header(reply.frame.depth.header, reply.optical_frame)
        message.depth = build_image_message(reply.depth_m, depth_header)
    if (camera_info := reply.frame.camera_info) is not None:
        message.camera_info = copy.copy(camera_info)
        message.camera_info.header = _copy_header(camera_info.header, reply.optical_frame)


def build_timing_messages(reply: Reply) -> list[msg.Timing]:
    timings = reply.result.timings
    return [msg.Timing(stage=stage, seconds=float(timings[stage])) for stage in timings]


def build_grasp_messages(grasps: Sequence[Grasp], reply: Reply) -> list[msg.Grasp]:
    if not grasps:
        return []
    # SciPy takes as long for one rotation as for dozens, and that dominates a scene's conversion.
    quaternions = compute_quaternion_xyzw(np.array([grasp.rotation for grasp in grasps]))
    header, messages = build_pose_header(reply), []
    for grasp, quaternion_xyzw in zip(grasps, quaternions, strict=True):
        message = msg.Grasp(width=grasp.width_m, score=grasp.score)
        message.pose.header = header
        _fill_pose(message.pose.pose, grasp.position_m, quaternion_xyzw)
        messages.append(message)
    return messages


def build_instance_messages(reply: Reply) -> list[msg.InstanceGrasps]:
    """Return an entry for each instance on which grasps were searched."""
    assert isinstance(reply.result, Result)
    return [
        msg.InstanceGrasps(
            instance=int(region.instance),
            grasps=build_grasp_messages(region.grasps, reply),
            why_no_grasp=region.why_no_grasp,
        )
        for region in reply.result.regions
        if region.grasps or region.why_no_grasp
    ]


def build_opening_messages(reply: Reply) -> list[msg.Opening]:
    """Return the value of an `Opening[<=1]` field."""
    assert isinstance(reply.result, Result)
    if (opening := reply.result.opening) is None:
        return []
    center = Point(**to_axis_fields(opening.center_m))
    message = msg.Opening(
        center=PointStamped(header=build_pose_header(reply), point=center),
        normal=Vector3(**to_axis_fields(opening.normal)),
        radius_m=float(opening.radius_m),
        rim_height_m=float(opening.rim_height_m),
    )
    return [message]


def build_articulation_messages(reply: Reply) -> list[msg.Articulation]:
    """Return the value of an `Articulation[<=1]` field."""
    if not isinstance(reply.result, Result) or (articulation := reply.result.articulation) is None:
        return []
    axis, origin_m = (
        np.full(3, np.nan) if vector is None else vector
        for vector in (articulation.axis, articulation.origin_m)
    )
    message = msg.Articulation(
        header=build_pose_header(reply),
        type=_JOINT_TYPES[articulation.type],
        axis=Vector3(**to_axis_fields(axis)),
        origin_m=Point(**to_axis_fields(origin_m)),
        direction=Vector3(**to_axis_fields(articulation.direction)),
        why_unknown=articulation.why_unknown,
    )
    return [message]


def fill_response(response: Any, message: msg.Affordance | msg.Scene) -> Any:
    """Set the common fields of a service response, action feedback or action result; return it."""
    response.success = message.status == msg.Affordance.OK
    response.message = message.message
    setattr(response, "scene" if isinstance(message, msg.Scene) else "affordance", message)
    return response


def build_pose_header(reply: Reply) -> Header:
    """Return the frame of the poses, and the stamp of the image in which they were measured."""
    stamp = build_image_header(reply).stamp
    if isinstance(reply.result, Result) and reply.result.pose_age_s:
        stamp_ns = to_nanoseconds(stamp) - round(reply.result.pose_age_s * NS_PER_S)
        stamp.sec, stamp.nanosec = divmod(max(stamp_ns, 0), NS_PER_S)
    return Header(stamp=stamp, frame_id=reply.pose_frame_id)


def build_image_header(reply: Reply) -> Header:
    """Return the colour image's stamp and optical frame, or an empty header without a frame."""
    if reply.frame is None:
        return Header()
    return _copy_header(reply.frame.image.header, reply.optical_frame)


def build_image_message(pixels: NDArray[Any], header: Header) -> Image:
    """Encode a bool [H, W] array as mono8, float [H, W] as 32FC1, and uint8 [H, W, 3] as rgb8."""
    if pixels.dtype == np.bool_:
        encoding, pixels = "mono8", pixels * np.uint8(255)
    elif pixels.ndim == 2:
        encoding, pixels = "32FC1", pixels.astype("<f4", copy=False)
    else:
        encoding = "rgb8"
    height, width = pixels.shape[:2]
    return Image(
        header=header,
        height=height,
        width=width,
        encoding=encoding,
        step=pixels[0].nbytes,
        data=_to_byte_array(pixels),
    )


def build_points_message(points_m: NDArray[np.floating[Any]], header: Header) -> PointCloud2:
    """Encode `points_m` [N, 3] as an unordered cloud with float32 fields x, y and z."""
    fields = [
        PointField(name=name, offset=4 * index, datatype=PointField.FLOAT32, count=1)
        for index, name in enumerate("xyz")
    ]
    return PointCloud2(
        header=header,
        height=1,
        width=len(points_m),
        fields=fields,
        point_step=12,
        row_step=12 * len(points_m),
        data=_to_byte_array(points_m.astype("<f4", copy=False)),
        is_dense=True,
    )


def to_axis_fields(vector: NDArray[np.floating[Any]]) -> dict[str, float]:
    """Return a [3] or [4] `vector` as the keyword arguments of a Point, Vector3 or Quaternion."""
    return dict(zip("xyzw", vector.tolist(), strict=False))


def parse_affordance(affordance: Any) -> Result:
    """Convert an Affordance message to a `Result` that has no heatmap, masks or points."""
    age_ns = to_nanoseconds(affordance.header.stamp) - to_nanoseconds(affordance.pose.header.stamp)
    return Result(
        Status(affordance.status),
        affordance.message,
        regions=tuple(map(_parse_region, affordance.regions)),
        answer=affordance.answer,
        token=affordance.token,
        token_index=affordance.token_index,
        object_score=affordance.object_score,
        timings={timing.stage: timing.seconds for timing in affordance.timings},
        pose_age_s=age_ns / NS_PER_S,
    )


def parse_grasp(message: Any) -> Grasp:
    pose = message.pose.pose
    rotation = to_rotation_matrix(pose.orientation)
    return Grasp(parse_vector(pose.position), rotation, message.width, message.score)


def parse_opening(message: Any) -> Opening:
    return Opening(
        center_m=parse_vector(message.center.point),
        normal=parse_vector(message.normal),
        radius_m=message.radius_m,
        rim_height_m=message.rim_height_m,
    )


def parse_articulation(message: Any) -> Articulation:
    joint_type, direction = _find_name(_JOINT_TYPES, message.type), parse_vector(message.direction)
    if joint_type == "unknown":
        return Articulation(joint_type, direction, why_unknown=message.why_unknown)
    axis, origin_m = parse_vector(message.axis), parse_vector(message.origin_m)
    return Articulation(joint_type, direction, axis, origin_m)


def _build_region_message(region: Region, reply: Reply, include_images: bool) -> msg.Region:
    pose = region.pose
    message = msg.Region(
        instance=int(region.instance),
        part=region.part,
        pixel_x=int(region.pixel[0]),
        pixel_y=int(region.pixel[1]),
        confidence=float(region.confidence),
        pose=build_pose_message(pose, reply),
    )
    if pose is not None:
        message.extent = Vector3(**to_axis_fields(pose.extent_m))
        message.position_source = _POSITION_SOURCES[pose.position_source]
        message.orientation_source = _ORIENTATION_SOURCES[pose.orientation_source]
    if include_images:
        message.mask = build_image_message(region.mask, build_image_header(reply))
        if pose is not None:
            message.points = build_points_message(pose.points_m, message.pose.header)
    return message


def build_pose_message(pose: Pose | OrientedBox | None, reply: Reply) -> PoseStamped:
    """Return `pose` with the header of `build_pose_header`. None gives a NaN position."""
    message = PoseStamped(header=build_pose_header(reply))
    if pose is None:
        message.pose.position = Point(x=math.nan, y=math.nan, z=math.nan)
    else:
        _fill_pose(message.pose, pose.position_m, pose.quaternion_xyzw)
    return message


def _fill_pose(pose: Any, position_m: FloatArray, quaternion_xyzw: FloatArray) -> None:
    position, orientation = pose.position, pose.orientation
    position.x, position.y, position.z = position_m.tolist()
    orientation.x, orientation.y, orientation.z, orientation.w = quaternion_xyzw.tolist()


def _copy_header(source: Any, frame_id_override: str) -> Header:
    """Copy field by field, because a header from a bag is not an rclpy message."""
    header = Header(frame_id=frame_id_override or source.frame_id)
    header.stamp.sec, header.stamp.nanosec = source.stamp.sec, source.stamp.nanosec
    return header


def _to_byte_array(values: NDArray[Any]) -> array.array[int]:
    """Convert to the only type that rclpy accepts for uint8[] without checking every element."""
    data = array.array("B")
    data.frombytes(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return data


def _parse_region(message: Any) -> Region:
    pixel, pose = (message.pixel_x, message.pixel_y), None
    if message.position_source != message.POSITION_NONE:
        pose = Pose(
            position_m=parse_vector(message.pose.pose.position),
            rotation=to_rotation_matrix(message.pose.pose.orientation),
            extent_m=parse_vector(message.extent),
            points_m=np.empty((0, 3), np.float32),
            pixel=pixel,
            position_source=_find_name(_POSITION_SOURCES, message.position_source),
            orientation_source=_find_name(_ORIENTATION_SOURCES, message.orientation_source),
        )
    mask = np.empty((0, 0), bool)
    return Region(message.instance, message.part, pixel, message.confidence, mask, pose)


def parse_vector(vector: Any) -> NDArray[np.float64]:
    return np.array([vector.x, vector.y, vector.z])


def _find_name(constants: dict[str, int], value: int) -> Any:
    return next(name for name, constant in constants.items() if constant == value)

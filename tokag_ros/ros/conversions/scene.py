"""Converts an `ObjectList` to and from Scene.msg."""

from __future__ import annotations

from typing import Any

import numpy as np
from geometry_msgs.msg import Vector3
from sensor_msgs.msg import RegionOfInterest

from tokag_ros import msg
from tokag_ros.core.errors import Status
from tokag_ros.core.object_list import DetectedObject, ObjectList, SupportSurface
from tokag_ros.geometry.oriented_box import OrientedBox
from tokag_ros.ros.conversions.messages import (
    build_grasp_messages,
    build_image_header,
    build_image_message,
    build_pose_message,
    build_timing_messages,
    fill_depth_fields,
    parse_grasp,
    parse_vector,
    to_axis_fields,
)
from tokag_ros.ros.processing import Reply
from tokag_ros.ros.transforms import to_rotation_matrix

_EMPTY_MASK = np.empty((0, 0), bool)


def build_scene_message(reply: Reply, include_images: bool = False) -> msg.Scene:
    """Convert `reply`. `include_images` adds the masks, depth and CameraInfo."""
    result = reply.result
    assert isinstance(result, ObjectList)
    message = msg.Scene(
        header=build_image_header(reply),
        status=int(result.status),
        message=result.message,
        objects=[_build_object_message(item, reply, include_images) for item in result],
        timings=build_timing_messages(reply),
    )
    if (surface := result.surface) is not None:
        surface_message = msg.SupportSurface(
            pose=build_pose_message(surface.box, reply),
            extent=Vector3(**to_axis_fields(surface.box.extent_m)),
            plane=surface.plane.tolist(),
        )
        if include_images:
            surface_message.mask = build_image_message(surface.mask, message.header)
        message.surface = [surface_message]
    if include_images and reply.frame is not None:
        fill_depth_fields(message, reply)
    return message


def parse_scene(scene: Any) -> ObjectList:
    """Convert a Scene message to an `ObjectList` that has no masks or text."""
    surface = None
    for message in scene.surface:
        surface = SupportSurface(np.array(message.plane), _EMPTY_MASK, _parse_box(message))
    return ObjectList(Status(scene.status), "", tuple(map(_parse_object, scene.objects)), surface)


def _build_object_message(
    item: DetectedObject, reply: Reply, include_images: bool
) -> msg.DetectedObject:
    x, y, width, height = map(int, item.roi)
    message = msg.DetectedObject(
        label=item.label,
        score=float(item.score),
        roi=RegionOfInterest(x_offset=x, y_offset=y, width=width, height=height),
        pose=build_pose_message(item.box, reply),
        grasps=build_grasp_messages(item.grasps, reply),
        why_no_grasp=item.why_no_grasp,
    )
    if item.box is not None:
        message.extent = Vector3(**to_axis_fields(item.box.extent_m))
    if include_images:  # Full-size masks of 32 objects at 1080p would take 66 MB.
        cropped_mask = item.mask[y : y + height, x : x + width]
        message.mask = build_image_message(cropped_mask, build_image_header(reply))
    return message


def _parse_object(message: Any) -> DetectedObject:
    roi, box = message.roi, _parse_box(message)
    return DetectedObject(
        label=message.label,
        score=message.score,
        mask=_EMPTY_MASK,
        box_xyxy=(roi.x_offset, roi.y_offset, roi.x_offset + roi.width, roi.y_offset + roi.height),
        box=None if np.isnan(box.position_m).all() else box,
        grasps=tuple(map(parse_grasp, message.grasps)),
    )


def _parse_box(message: Any) -> OrientedBox:
    pose = message.pose.pose
    rotation = to_rotation_matrix(pose.orientation)
    return OrientedBox(parse_vector(pose.position), rotation, parse_vector(message.extent))

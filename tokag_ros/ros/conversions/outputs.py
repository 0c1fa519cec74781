"""Builds the output topics' messages, for the node and for result bags."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from numpy.typing import NDArray
from sensor_msgs.msg import Image, PointCloud2
from visualization_msgs.msg import MarkerArray

from tokag_ros.arrays import RgbImage
from tokag_ros.core.errors import Status
from tokag_ros.core.object_list import ObjectList
from tokag_ros.core.result import Result
from tokag_ros.grounding.drawing import draw_objects, overlay
from tokag_ros.msg import Affordance, AnsweredRequest, ExtendedRequest, RequestRecord, Scene
from tokag_ros.ros.conversions.entries import format_request
from tokag_ros.ros.conversions.markers import build_marker_array
from tokag_ros.ros.conversions.messages import (
    build_affordance_message,
    build_image_message,
    build_points_message,
)
from tokag_ros.ros.conversions.recording import build_request_message
from tokag_ros.ros.conversions.scene import build_scene_message
from tokag_ros.ros.processing import Reply

OUTPUT_TYPES = {  # the message type of each topic, by its name relative to the node
    "peak": PoseStamped,
    "affordance": Affordance,
    "heatmap": Image,
    "overlay": Image,
    "points": PointCloud2,
    "markers": MarkerArray,
    "scene": Scene,
    "records": RequestRecord,
    "requests": AnsweredRequest,
    "extended_requests": ExtendedRequest,
}


def get_type_name(message_type: type) -> str:
    """Return the ROS type name, such as "sensor_msgs/msg/Image"."""
    return f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"


def build_output_messages(
    reply: Reply, message: Affordance | Scene, requested_topics: Container[str]
) -> dict[str, Any]:
    """Return, by topic name, a message for each of `requested_topics` that `reply` has data for.

    `message` is that of `build_result_message`.
    """
    if reply.frame is None:
        return {}
    result, header = reply.result, message.header
    builders: dict[str, Callable[[], Any]] = {}
    if isinstance(result, ObjectList):
        builders["scene"] = lambda: message
    else:
        # These two messages have no status, so they could not mark a PREDICTED pose.
        if result.status is Status.OK and result.position is not None:
            pose = message.pose
            builders["peak"] = lambda: pose
            builders["points"] = lambda: build_points_message(
                _collect_points_m(result), pose.header
            )
        builders["affordance"] = lambda: message
        if (heatmap := result.heatmap) is not None:
            builders["heatmap"] = lambda: build_image_message(heatmap, header)
    builders["markers"] = lambda: build_marker_array(reply, message)
    if reply.rgb is not None:
        builders["overlay"] = lambda: build_image_message(draw_reply(reply), header)
    # A tracked result and STALE_IMAGE depend on earlier frames, so they cannot be replayed.
    if reply.settings and not reply.is_followed and result.status is not Status.STALE_IMAGE:
        for topic in get_request_topics(reply):
            builders[topic] = functools.partial(
                build_request_message, reply, OUTPUT_TYPES[topic], with_images=True
            )
    return {topic: build() for topic, build in builders.items() if topic in requested_topics}


def build_result_message(reply: Reply) -> Affordance | Scene:
    """Return the message that the caller of `reply.request` receives."""
    assert reply.request is not None
    if isinstance(reply.result, ObjectList):
        return build_scene_message(reply, reply.request.include_images)
    return build_affordance_message(reply, reply.request, reply.request.include_images)


def get_request_topics(reply: Reply) -> tuple[str, str]:
    """Return the topic of every request, and the older topic for the kind of `reply.request`."""
    assert reply.request is not None
    return "records", "extended_requests" if reply.request.is_extended else "requests"


def draw_reply(reply: Reply) -> RgbImage:
    """Return the overlay of `reply`, whose image was decoded, with its request as the title."""
    assert reply.rgb is not None
    title = format_request(reply.request) if reply.request else ""
    return draw_result(reply.rgb, reply.result, title)


def draw_result(rgb: RgbImage, result: Result | ObjectList, title: str = "") -> RgbImage:
    if isinstance(result, ObjectList):
        return draw_objects(rgb, result, title)
    return overlay(rgb, result, title)


def _collect_points_m(result: Result) -> NDArray[Any]:
    """Return the [N, 3] points of the first region and of its instance's other named parts."""
    first, *others = result.regions
    siblings = [region for region in others if region.part and region.instance == first.instance]
    return np.concatenate([region.pose.points_m for region in (first, *siblings) if region.pose])

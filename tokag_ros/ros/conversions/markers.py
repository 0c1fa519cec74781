"""Builds the RViz markers of a reply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from geometry_msgs.msg import Point, Vector3
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import Marker, MarkerArray

from tokag_ros import msg
from tokag_ros.arrays import FloatArray
from tokag_ros.core.object_list import ObjectList
from tokag_ros.geometry.grasps import Grasp, Gripper, compute_gripper_edges
from tokag_ros.geometry.opening import Opening
from tokag_ros.ros.conversions.messages import build_pose_header
from tokag_ros.ros.processing import PlacementRequest, Reply

_ARROW_LENGTH_M = 0.08
_MIN_MARKER_EXTENT_M = 0.002  # RViz rejects a scale of zero
_Color = tuple[float, float, float]
_GREEN, _YELLOW, _BLUE = (0.1, 0.8, 0.1), (1.0, 0.8, 0.1), (0.1, 0.6, 1.0)
_MAGENTA, _GRAY = (1.0, 0.25, 1.0), (0.7, 0.7, 0.7)


def build_marker_array(reply: Reply, message: msg.Affordance | msg.Scene) -> MarkerArray:
    """Return a DELETEALL marker, followed by the markers of `reply`, whose message is `message`."""
    result, header = reply.result, build_pose_header(reply)
    markers = [Marker(header=header, action=Marker.DELETEALL)]
    if isinstance(result, ObjectList):
        markers += _build_scene_markers(message)
        grasp_groups = [item.grasps[:1] for item in result]
    else:
        is_placement = isinstance(reply.request, PlacementRequest)
        for index, region in enumerate(message.regions):
            if region.position_source != msg.Region.POSITION_NONE:
                label_text = region.part or message.action
                markers += _build_region_markers(region, index, label_text, is_placement)
        if result.opening is not None:
            markers.append(_build_opening_marker(result.opening, header))
        if result.articulation and result.position:
            segments_m = result.articulation.compute_segments_m(np.array(result.position))
            markers += _build_articulation_markers(segments_m, header)
        grasp_groups = [result.grasps, *(region.grasps[:1] for region in result.regions[1:])]
    if any(grasp_groups):
        assert reply.settings is not None
        markers += _build_grasp_markers(grasp_groups, reply.settings.gripper, header)
    return MarkerArray(markers=markers)


def _build_scene_markers(scene: msg.Scene) -> list[Marker]:
    """Return a box for the surface, and a box and a label for each object that has a pose."""
    markers = [_build_box_marker(surface, "surface", 0, _GRAY) for surface in scene.surface]
    for index, item in enumerate(scene.objects):
        if np.isfinite(item.pose.pose.position.x):
            label_text = f"{item.label or index + 1}\n{item.score:.2f}"
            markers.append(_build_box_marker(item, "objects", index, _BLUE))
            markers.append(_build_label_marker(item, index, _BLUE, label_text))
    return markers


def _build_region_markers(
    region: msg.Region, index: int, label_text: str, is_placement: bool
) -> list[Marker]:
    """Return an arrow, a box or a disc, and a label: green for `index` 0, else yellow."""
    color = _YELLOW if index else _GREEN
    arrow = _build_posed_marker(
        region, "approach", index, Marker.ARROW, (0.006, 0.014, 0.02), color
    )
    arrow.points = [Point(z=-_ARROW_LENGTH_M), Point()]
    extent = _build_box_marker(region, "extent", index, color)
    if is_placement:
        extent.ns, extent.type = "placement", Marker.CYLINDER
    label = _build_label_marker(region, index, color, f"{label_text}\n{region.confidence:.2f}")
    return [arrow, extent, label]


def _build_box_marker(item: Any, namespace: str, index: int, color: _Color) -> Marker:
    """Return a translucent box for a message with the fields `pose` and `extent`."""
    extent_m = [max(getattr(item.extent, axis), _MIN_MARKER_EXTENT_M) for axis in "xyz"]
    marker = _build_posed_marker(item, namespace, index, Marker.CUBE, extent_m, color)
    marker.color.a = 0.3
    return marker


def _build_label_marker(item: Any, index: int, color: _Color, text: str) -> Marker:
    marker_type = Marker.TEXT_VIEW_FACING
    marker = _build_posed_marker(item, "label", index, marker_type, (0.0, 0.0, 0.02), color)
    marker.text = text
    return marker


def _build_posed_marker(
    item: Any, namespace: str, index: int, marker_type: int, scale_m: Sequence[float], color: _Color
) -> Marker:
    return Marker(
        header=item.pose.header,
        ns=namespace,
        id=index,
        type=marker_type,
        pose=item.pose.pose,
        scale=Vector3(x=scale_m[0], y=scale_m[1], z=scale_m[2]),
        color=ColorRGBA(r=color[0], g=color[1], b=color[2], a=1.0),
    )


def _build_opening_marker(opening: Opening, header: Header) -> Marker:
    """Return the largest circle inside the rim."""
    circle_m = opening.compute_circle_m()
    marker = _build_line_marker(np.vstack([circle_m, circle_m[0]]), header, _BLUE)
    marker.ns, marker.type = "opening", Marker.LINE_STRIP
    return marker


def _build_articulation_markers(segments_m: FloatArray, header: Header) -> list[Marker]:
    """Return an arrow for each of `segments_m` [N, 2, 3]: the first motion, and a hinge's axis."""
    markers = [_build_line_marker(segment_m, header, _BLUE) for segment_m in segments_m]
    for index, marker in enumerate(markers):
        marker.ns, marker.id, marker.type = "articulation", index, Marker.ARROW
        marker.scale = Vector3(x=0.006, y=0.014, z=0.02)
    return markers


def _build_grasp_markers(
    grasp_groups: Sequence[Sequence[Grasp]], gripper: Gripper, header: Header
) -> list[Marker]:
    """Return a wireframe of the open gripper for each grasp. Each group's first is opaque."""
    markers: list[Marker] = []
    for grasps in grasp_groups:
        for rank, grasp in enumerate(grasps):
            marker = _build_line_marker(compute_gripper_edges(grasp, gripper), header, _MAGENTA)
            marker.ns, marker.id = "other grasps" if rank else "best grasp", len(markers)
            if rank:
                marker.scale.x, marker.color.a = 0.001, 0.3
            markers.append(marker)
    return markers


def _build_line_marker(points_m: FloatArray, header: Header, color: _Color) -> Marker:
    return Marker(
        header=header,
        type=Marker.LINE_LIST,
        scale=Vector3(x=0.002),
        color=ColorRGBA(r=color[0], g=color[1], b=color[2], a=1.0),
        points=[Point(x=x, y=y, z=z) for x, y, z in points_m.reshape(-1, 3).tolist()],
    )

"""Compares a replay's results with those in a baseline bag."""

from __future__ import annotations

import dataclasses
import math
import re
import zlib
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.core.object_list import ObjectList
from tokag_ros.geometry.grasps import compute_gripper_edges
from tokag_ros.grounding import BadInput, Result, Settings
from tokag_ros.grounding.drawing import draw_panels
from tokag_ros.grounding.pictures import write_rgb
from tokag_ros.msg import AnsweredRequest
from tokag_ros.ros.bags.differences import Tolerances, find_differences
from tokag_ros.ros.bags.reader import Bag, BagError
from tokag_ros.ros.bags.topics import find_request_topics
from tokag_ros.ros.bags.writers import RESULT_TOPICS
from tokag_ros.ros.camera.frames import to_nanoseconds
from tokag_ros.ros.conversions.decoding import decode_camera, decode_depth
from tokag_ros.ros.conversions.entries import format_request
from tokag_ros.ros.conversions.messages import parse_affordance
from tokag_ros.ros.conversions.outputs import draw_result
from tokag_ros.ros.conversions.recording import (
    Provenance,
    build_request_message,
    get_request_message,
    get_result_message,
    parse_request,
    parse_result,
    parse_transforms,
)
from tokag_ros.ros.processing import AffordanceRequest, Reply, Request

_IMAGE_NAME_PATTERN = re.compile(r"difference-\d{4,}\.jpg")


@dataclass(frozen=True)
class Difference:
    """The changes in the result of one request on one frame."""

    stamp_ns: int
    request: Request
    changes: list[str]
    image_name: str | None  # the side-by-side overlay's file; None if the frame is undecodable


class Comparison:
    """Matches replies to the results in the bag at `baseline_path`, by stamp and request.

    Each baseline result is matched at most once, and those with equal keys in recorded order.
    """

    def __init__(self, baseline_path: Path, tolerances: Tolerances) -> None:
        self._tolerances = tolerances
        with Bag(baseline_path) as bag:
            results = _read_baseline(bag)
        self.has_baseline_settings = results[0].provenance is not None
        self._unmatched: dict[tuple[int, Request], deque[_RecordedResult]] = {}
        for result in results:
            self._unmatched.setdefault((result.stamp_ns, result.request), deque()).append(result)
        self.compared_count = self.unmatched_reply_count = 0
        self.differences: list[Difference] = []
        self.changed_settings: dict[str, None] = {}  # an ordered set of report lines

    @property
    def unmatched_baseline_count(self) -> int:
        return sum(map(len, self._unmatched.values()))

    @property
    def matches_baseline(self) -> bool:
        return not (self.differences or self.unmatched_reply_count or self.unmatched_baseline_count)

    def compare_reply(self, reply: Reply, image_directory: Path) -> None:
        """Record how `reply` differs from its baseline, and draw both in `image_directory`."""
        assert reply.frame and reply.request and reply.settings
        request = reply.request
        # Version 0.1.0 recorded only action and object.
        if not self.has_baseline_settings and isinstance(request, AffordanceRequest):
            request = AffordanceRequest(request.action, request.object)
        if not (candidates := self._unmatched.get((reply.frame.stamp_ns, request))):
            self.unmatched_reply_count += 1
            return
        baseline = candidates.popleft()
        self.compared_count += 1
        if baseline.provenance:
            lines = Provenance.from_settings(reply.settings).list_changes_since(baseline.provenance)
            self.changed_settings |= dict.fromkeys(lines)
        if not (changes := self._list_changes(baseline, reply)):
            return
        image_name = None
        if reply.rgb is not None:
            image_name = f"difference-{len(self.differences) + 1:04d}.jpg"
            panels = [
                (baseline.draw_overlay(reply), f"Baseline: {baseline.result.status.name}"),
                (draw_result(reply.rgb, reply.result), f"Current: {reply.result.status.name}"),
            ]
            title = f"{format_request(request)} at {baseline.stamp_ns / 1e9:.3f} s"
            image = draw_panels(panels, [title, "; ".join(changes)])
            write_rgb(image_directory / image_name, image)
        self.differences.append(Difference(baseline.stamp_ns, request, changes, image_name))

    def _list_changes(self, baseline: _RecordedResult, reply: Reply) -> list[str]:
        has_poses = _has_poses(baseline.result) and _has_poses(reply.result)
        if has_poses and baseline.pose_frame_id != reply.pose_frame_id:
            return [f"the pose frame was {baseline.pose_frame_id!r} and is {reply.pose_frame_id!r}"]
        # The round trip through a message leaves the same fields and precision as in the baseline.
        message = build_request_message(reply, baseline.message_type, with_images=False)
        current = _convert_request_message(message)
        return list(find_differences(baseline.result, current.result, self._tolerances))


class DifferenceImageWriter:
    """A ReplyWriter that passes replies to `comparison`, whose images go to a new `directory`."""

    def __init__(self, directory: Path, comparison: Comparison) -> None:
        self._directory, self._comparison = directory, comparison
        directory.mkdir()

    def write_reply(self, reply: Reply) -> None:
        self._comparison.compare_reply(reply, self._directory)

    def close(self) -> None:
        """Do nothing, because each image is complete when it is written."""

    discard = close


def contains_only_difference_images(directory: Path) -> bool:
    return all(
        path.is_file() and _IMAGE_NAME_PATTERN.fullmatch(path.name) for path in directory.iterdir()
    )


@dataclass(eq=False)
class _RecordedResult:
    """A result as a bag stores it, without masks or points."""

    stamp_ns: int
    request: Request
    result: Result | ObjectList
    message_type: type = AnsweredRequest  # it determines which fields were recorded
    pose_frame_id: str = ""
    provenance: Provenance | None = None  # None in a bag written by version 0.1.0
    camera_to_pose_frame: NDArray[np.float64] = dataclasses.field(default_factory=lambda: np.eye(4))
    compressed_heatmap: bytes = b""  # zlib-compressed uint8, to bound a long baseline's memory

    def draw_overlay(self, reply: Reply) -> NDArray[np.uint8]:
        """Draw this result on the image of `reply`, which is for the same frame."""
        assert reply.rgb is not None
        if isinstance(self.result, ObjectList):
            return draw_result(
                reply.rgb, _replace_masks_with_boxes(self.result, reply.rgb.shape[:2])
            )
        data = self.compressed_heatmap and zlib.decompress(self.compressed_heatmap)
        shape, heatmap = reply.rgb.shape[:2], None
        if len(data) == math.prod(shape):
            heatmap = (np.frombuffer(data, np.uint8).reshape(shape) / 255).astype(np.float32)
        grasp_pixels = self._project_best_grasp(reply.frame and reply.frame.camera_info)
        result = dataclasses.replace(self.result, heatmap=heatmap, grasp_pixels=grasp_pixels)
        return draw_result(reply.rgb, result)

    def _project_best_grasp(self, camera_info: Any) -> NDArray[np.float64] | None:
        """Return the recorded gripper's wireframe at the best grasp in pixels, if available."""
        assert isinstance(self.result, Result)
        if not (self.result.grasps and self.provenance and camera_info):
            return None
        values = self.provenance.values
        try:
            camera = decode_camera(camera_info, values["rectified"])
        except BadInput:
            return None
        gripper_values = {name: values[name] for name in values if name.startswith("gripper_")}
        grasp = self.result.grasps[0].transform(np.linalg.inv(self.camera_to_pose_frame))
        return camera.project(compute_gripper_edges(grasp, Settings(**gripper_values).gripper))


def _has_poses(result: Result | ObjectList) -> bool:
    if isinstance(result, ObjectList):
        return result.surface is not None or any(item.box for item in result)
    return result.position is not None or result.opening is not None


def _replace_masks_with_boxes(objects: ObjectList, shape: tuple[int, ...]) -> ObjectList:
    """Return `objects` without the surface, and with each filled roi as its mask of `shape`."""
    items = []
    for item in objects:
        left, top, right, bottom = item.box_xyxy
        mask = np.zeros(shape, bool)
        mask[top:bottom, left:right] = True
        items.append(dataclasses.replace(item, mask=mask))
    return ObjectList(objects.status, objects=tuple(items))


def _read_baseline(bag: Bag) -> list[_RecordedResult]:
    """Read the recorded requests of `bag`, or if it has none, its Affordance messages."""
    request_topics = find_request_topics(bag)
    topics = request_topics or bag.list_topics("tokag_ros/msg/Affordance")
    if not topics:
        raise BagError(
            f"{bag.path} contains no results. A baseline is an earlier --out, or a recording of "
            "/tokag/records."
        )
    results: list[_RecordedResult] = []
    for record in bag.read_records([*topics, RESULT_TOPICS["heatmap"]]):
        message = bag.deserialize_record(record)
        if record.topic in request_topics:
            results.append(_convert_request_message(message))
        elif record.topic in topics:
            request = AffordanceRequest(message.action, message.object)
            results.append(_build_recorded_result(message, request, parse_affordance(message)))
        elif results and (last := results[-1]).stamp_ns == to_nanoseconds(message.header.stamp):
            # A heatmap follows its result in the bag.
            last.compressed_heatmap = last.compressed_heatmap or _encode_heatmap(message)
    return results


def _build_recorded_result(
    message: Any, request: Request, result: Result | ObjectList
) -> _RecordedResult:
    """Add the stamp, pose frame and heatmap of `message`, an Affordance or a Scene, to `result`."""
    recorded = _RecordedResult(to_nanoseconds(message.header.stamp), request, result)
    posed_items = (
        [*message.surface, *message.objects] if isinstance(result, ObjectList) else [message]
    )
    if posed_items:
        recorded.pose_frame_id = posed_items[0].pose.header.frame_id
    if isinstance(result, Result) and message.heatmap.width:
        recorded.compressed_heatmap = _encode_heatmap(message.heatmap)
    return recorded


def _convert_request_message(record: Any) -> _RecordedResult:
    message = get_request_message(record)
    request, result = parse_request(message), parse_result(record)
    recorded = _build_recorded_result(get_result_message(message), request, result)
    recorded.message_type, recorded.provenance = type(record), Provenance.from_message(message)
    for (target, _), matrix in parse_transforms(message).items():
        if target == recorded.pose_frame_id.removeprefix("/"):
            recorded.camera_to_pose_frame = matrix
    return recorded


def _encode_heatmap(message: Any) -> bytes:
    return zlib.compress(cv2.convertScaleAbs(decode_depth(message), alpha=255).tobytes(), 1)

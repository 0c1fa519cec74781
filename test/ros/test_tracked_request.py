"""The grounding results from which a tracking goal, or replay with --follow, starts tracking."""

from types import SimpleNamespace

import numpy as np
import pytest
from camera_messages import HEIGHT, WIDTH, make_camera_info, make_color_image, make_depth_image

from tokag_ros.core.settings import FrameSettings
from tokag_ros.geometry import Camera, estimate_plane_pose
from tokag_ros.grounding import Region, Result, Status
from tokag_ros.ros.camera.buffer import FrameBuffer
from tokag_ros.ros.camera.frames import BufferedMessage, Stream
from tokag_ros.ros.processing import AffordanceRequest, TrackedRequest


def ground_with_stub(request, result, preset):
    """Return the reply of `request` for a frame on which the grounder returns `result`."""
    grounder = SimpleNamespace(ground=lambda *_, **__: result, models=None)
    buffer, settings = FrameBuffer(), FrameSettings.from_preset(preset)
    messages = make_color_image(), make_depth_image(), make_camera_info()
    for stream, message in zip(Stream, messages, strict=True):
        buffer.add_message(stream, BufferedMessage.from_message(message, 0))
    return request.ground_frame(grounder, buffer.select_frame(settings, 0), settings, lookup=None)


@pytest.mark.parametrize(
    ("status", "left_px", "expect_tracking"),
    [
        (Status.OK, 0, True),
        (Status.NO_DEPTH, 20, True),
        (Status.NO_DEPTH, 0, False),
        (Status.PART_NOT_FOUND, 20, False),
    ],
)
def test_tracking_starts_without_a_pose_unless_the_object_touches_the_border(
    status, left_px, expect_tracking
):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[10:30, left_px : left_px + 15] = True
    result = Result(
        status, "", mask.astype(np.float32), mask, (Region(0, "", (left_px, 20), 1, mask),)
    )
    request = TrackedRequest(AffordanceRequest("hold", "cup"))
    reply = ground_with_stub(request, result, "paper")
    assert reply.result.status is status
    assert (request.follower is not None) == expect_tracking


@pytest.mark.parametrize(
    ("confidences", "expected_start_index"),
    [
        ([0.71], 0),
        ([0.53, 0.68, 0.66, 0.71, 0.63, 0.72, 0.70, 0.71, 0.77], None),  # a drill's chuck
        ([0.44, 0.72, 0.80, 0.76, 0.66, 0.59, 0.68, 0.67, 0.89], None),
        ([None, 0.75, None, 0.9, None, 0.9], None),  # None: the object is not found
        ([0.1] * 20 + [0.9, 0.9], 21),
        ([None, 0.9, 0.9], 2),
        ([0.6] + [0.78] * 4, 4),
    ],
)
def test_tracking_starts_after_a_rejection_only_on_accumulated_confidence(
    confidences, expected_start_index
):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[10:30, 20:35] = True
    pose = estimate_plane_pose(
        mask, (25, 20), (0, 0, 1, -1), Camera.pinhole(WIDTH, HEIGHT, 50, 50, 32, 24)
    )
    request = TrackedRequest(AffordanceRequest("hold", "cup"))
    for index, confidence in enumerate(confidences):
        result = Result(Status.OBJECT_NOT_FOUND)
        if confidence is not None:
            status, region_pose = (
                (Status.OK, pose) if confidence >= 0.7 else (Status.PART_NOT_FOUND, None)
            )
            regions = (Region(0, "", (25, 20), confidence, mask, region_pose),)
            result = Result(status, "", mask.astype(np.float32), mask, regions)
        filtered = ground_with_stub(request, result, "cpu").result
        is_accepted = index == expected_start_index
        assert (filtered.status is Status.OK) == is_accepted
        assert (filtered.position is not None) == is_accepted
        assert (request.follower is not None) == is_accepted


def test_no_depth_without_regions_after_a_rejection_keeps_its_status():
    request = TrackedRequest(AffordanceRequest("hold", "nearest cup"))
    for status in (Status.OBJECT_NOT_FOUND, Status.NO_DEPTH):
        assert ground_with_stub(request, Result(status), "cpu").result.status is status

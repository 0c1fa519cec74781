"""Tests the planner inputs that examples/grasp_inputs.py builds from an Affordance message."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from camera_messages import (
    FOCAL_PX,
    HEIGHT,
    WIDTH,
    make_camera_info,
    make_color_image,
    make_depth_image,
)

from tokag_ros.geometry import Pose
from tokag_ros.grounding import Region, Result, Status
from tokag_ros.ros.camera.frames import BufferedMessage, Frame
from tokag_ros.ros.conversions.decoding import decode_camera
from tokag_ros.ros.conversions.messages import build_affordance_message
from tokag_ros.ros.processing import AffordanceRequest, Reply

EXAMPLE_GLOBALS = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grasp_inputs.py"))


def build_ring_affordance(
    info=None, *, decimation=1, status=Status.OK, frame_id="camera", include_images=True
):
    """Return an Affordance for a square ring at 0.5 m, and the ring's points [N, 3] in metres.

    The background is a table at 0.6 m with two invalid depth pixels. The region's mask includes
    the table that is visible through the ring.
    """
    info = info or make_camera_info()
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[8:24, 40:56] = True
    depth_m = np.where(mask, 0.5, 0.6).astype(np.float32)
    depth_m[12:20, 44:52] = 0.6
    depth_m[40, 10], depth_m[40, 20] = np.nan, np.inf
    points = 0.5 * decode_camera(info, False).compute_rays(np.argwhere(depth_m == 0.5)[:, ::-1])
    pose = Pose(points[0], np.eye(3), np.ones(3), points, (40, 8), "depth", "surface")
    result = Result(status, regions=(Region(0, "", (40, 8), 1.0, mask, pose),))
    messages = make_color_image(), make_depth_image(), info
    frame = Frame(*(BufferedMessage.from_message(message, 0) for message in messages))
    reply = Reply(result, frame, frame_id, depth_m=depth_m[::decimation, ::decimation])
    return build_affordance_message(reply, AffordanceRequest("hold", "cup"), include_images), points


@pytest.mark.parametrize("decimation", [1, 2])
def test_contact_graspnet_segmap_excludes_background_inside_mask(decimation):
    inputs = EXAMPLE_GLOBALS["build_contact_graspnet_inputs"](
        build_ring_affordance(decimation=decimation)[0]
    )
    assert np.array_equal(inputs["segmap"], inputs["depth"] == 0.5)
    assert inputs["segmap"].sum() == 16 * 16 - 8 * 8
    assert inputs["depth"][40, 10] == inputs["depth"][40, 20] == 0
    assert inputs["K"].tolist() == [[FOCAL_PX, 0, WIDTH / 2], [0, FOCAL_PX, HEIGHT / 2], [0, 0, 1]]


@pytest.mark.parametrize(
    ("distortion_model", "coefficients"),
    [("plumb_bob", []), ("plumb_bob", [-0.4, 0, 0, 0, 0]), ("equidistant", [0.0, 0, 0, 0])],
)
@pytest.mark.parametrize("binning", [1, 2])
def test_anygrasp_points_match_node_points(distortion_model, coefficients, binning):
    info = make_camera_info()
    info.distortion_model, info.d = distortion_model, [float(value) for value in coefficients]
    info.binning_x = info.binning_y = binning
    info.width, info.height = WIDTH * binning, HEIGHT * binning
    info.k[:6] *= binning
    affordance, expected_points = build_ring_affordance(info)
    inputs = EXAMPLE_GLOBALS["build_anygrasp_inputs"](affordance)
    points, part_mask = inputs["points"], inputs["region_steering"]
    assert points.dtype == np.float32 and np.isfinite(points).all()
    assert part_mask.dtype == bool and part_mask.shape == (len(points),) and not part_mask.all()
    distances_m = np.linalg.norm(points[part_mask, None] - expected_points, axis=2).min(axis=1)
    assert distances_m.max() < 0.5 / FOCAL_PX  # This is the size of one pixel at 0.5 m.


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"status": Status.PART_NOT_FOUND}, "no part"),
        ({"include_images": False}, "include_images"),
        ({"frame_id": "base"}, "camera's frame"),
    ],
)
def test_unusable_affordance_raises_value_error(overrides, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        EXAMPLE_GLOBALS["build_anygrasp_inputs"](build_ring_affordance(**overrides)[0])


def test_empty_mask_raises_value_error():
    affordance, _ = build_ring_affordance()
    np.frombuffer(affordance.regions[0].mask.data, np.uint8)[:] = 0
    with pytest.raises(ValueError, match="grasp anywhere"):
        EXAMPLE_GLOBALS["build_anygrasp_inputs"](affordance)


def test_help_runs_without_cv_bridge(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cv_bridge", None)
    monkeypatch.syspath_prepend(Path(EXAMPLE_GLOBALS["__file__"]).parent)
    monkeypatch.setattr(sys, "argv", ["grasp_inputs.py", "--help"])
    with pytest.raises(SystemExit):
        EXAMPLE_GLOBALS["main"]()
    assert "--target-frame" in capsys.readouterr().out

"""`Grounder.ground`, which the node, replay and the command line call, reports the failed check."""

import numpy as np
import pytest

from tokag_ros.geometry import Camera
from tokag_ros.grounding import Grounder, Status

CAMERA = Camera.pinhole(320, 240, 300, 300, 160, 120)
RGB = np.random.default_rng(0).integers(0, 255, (240, 320, 3), np.uint8)
WALL_M = np.tile(0.6 / (1 + (np.arange(320) - 160) / 1500), (240, 1))


@pytest.fixture(scope="module")
def grounder(tiny_models):
    grounder = Grounder.from_preset("paper", max_new_tokens=2, **tiny_models)
    yield grounder
    grounder.close()


@pytest.mark.parametrize(
    ("depth", "expected_text"),
    [
        ((1 / 0.01 - 1 / WALL_M) / (1 / 0.01 - 1 / 50), "normalized z-buffer"),
        (-WALL_M, "100% of the depth values are negative"),
        (0 * WALL_M, "missing depth, 0 of "),
    ],
)
def test_no_depth_message_names_failed_check_and_pixel(grounder, depth, expected_text):
    result = grounder.ground(RGB, "hold", "cup", depth_m=depth.astype(np.float32), camera=CAMERA)
    assert (result.status, result.position) == (Status.NO_DEPTH, None)
    assert expected_text in result.message
    assert f"at pixel {result.pixel}" in result.message

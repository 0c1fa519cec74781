"""Tests `tokag demo` and its sample frame."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import rclpy
import skimage.data
from PIL import Image
from std_msgs.msg import Header

from tokag_ros.grounding import Result, Status
from tokag_ros.ros.conversions.decoding import decode_color, decode_depth
from tokag_ros.ros.demo import client
from tokag_ros.ros.demo.sample import build_sample_messages


def run_demo_command(tmp_path, *options):
    command = [sys.executable, "-m", "tokag_ros.cli.main", "demo", "--out", tmp_path / "new"]
    return subprocess.run([*command, *options], capture_output=True, text=True, timeout=600)


XFAIL_DEPTH_DISCONTINUITY = pytest.mark.xfail(
    reason="the random models' peak is on a wall just beside a nearer shelf, and gets NO_DEPTH",
    strict=True,
)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", pytest.param("float32", marks=XFAIL_DEPTH_DISCONTINUITY)]
)
def test_demo_prints_position_on_measured_depth_and_writes_overlay(tmp_path, tiny_models, dtype):
    options = [f"--set={name}={value}" for name, value in {**tiny_models, "dtype": dtype}.items()]
    completed = run_demo_command(tmp_path, "--preset", "paper", *options, "--json")
    assert completed.returncode == 0, completed.stderr
    report = json.loads(completed.stdout)
    assert report.keys() > Result(Status.OK).as_json().keys() | {"action", "object", "frame_id"}
    assert np.linalg.norm(report["orientation"]) == pytest.approx(1)
    color, depth, info = build_sample_messages(Header())
    x, y, z = np.reshape(info.k, (3, 3)) @ report["position"]
    assert decode_depth(depth)[round(y / z), round(x / z)] == pytest.approx(z, abs=0.005)
    overlay = np.asarray(Image.open(tmp_path / "new" / "overlay.png"))
    assert overlay.shape == (500, 741, 3) and not np.array_equal(overlay, decode_color(color))


def test_model_loading_failure_exits_2_with_cause(tmp_path):
    completed = run_demo_command(tmp_path, f"--set=vlm={tmp_path}", f"--set=segmenter={tmp_path}")
    assert (
        completed.returncode == 2
        and "tokag demo: error: the models could not be loaded" in completed.stderr
    )
    assert "Traceback" not in completed.stderr


@pytest.mark.parametrize(
    ("rmw_name", "expected_advice"),
    [("rmw_zenoh_cpp", "rmw_zenohd"), ("rmw_fastrtps_cpp", "loopback")],
)
def test_discovery_timeout_includes_the_middleware_cause(monkeypatch, rmw_name, expected_advice):
    monkeypatch.setattr(rclpy, "get_rmw_implementation_identifier", lambda: rmw_name)
    undiscovered_node = [sys.executable, "-c", "import signal; signal.pause()"]
    with (
        mock.patch.dict(os.environ),
        pytest.raises(TimeoutError, match=f"{rmw_name}.*{expected_advice}"),
    ):
        client.run_demo(undiscovered_node, {}, "hold", "cup", discovery_timeout_s=0.0)


def test_sample_depth_is_zero_only_where_disparity_is_missing():
    depth_m = decode_depth(build_sample_messages(Header())[1])
    is_measured = np.isfinite(skimage.data.stereo_motorcycle()[2])
    assert not depth_m[~is_measured].any()
    assert depth_m[is_measured].min() > 2 and depth_m.max() < 5.1  # The scene is a garage.


def test_readme_demo_command_finds_and_tracks_seat(tmp_path):
    root = Path(__file__).parents[2]
    readme_lines = (root / "README.md").read_text().splitlines()
    command_line = next(line for line in readme_lines if " tokag demo" in line)
    script, *command = shlex.split(command_line, comments=True)
    assert (root / script).is_file()  # It only sets up the environment, so it is not run.
    completed = subprocess.run(
        [sys.executable, root / "scripts" / command[0], *command[1:]],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert completed.returncode == 0, completed.stderr
    assert "still loading" not in completed.stderr
    x, y = map(int, re.search(r"pixel +(\d+) (\d+)", completed.stdout).groups())
    assert 170 < x < 370 and 150 < y < 220
    assert (tmp_path / "tokag_demo" / "overlay.png").is_file()
    tracking_match = re.search(r"in (\d+) of (\d+) frames.* (\S+) m", completed.stdout)
    pose_count, frame_count, drift_m = map(float, tracking_match.groups())
    assert pose_count > 0.9 * frame_count > 30 and drift_m < 0.02
    assert Image.open(tmp_path / "tokag_demo" / "following.webp").n_frames > 20

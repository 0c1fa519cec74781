"""Grasps from `Grounder.ground` and from `tokag ground --grasps`."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from bar_frame import (
    BROAD_HEATMAP_SETTINGS,
    FOCAL_PX,
    HEIGHT,
    RGB,
    ROI,
    WIDTH,
    K,
    assert_grasp_across_bar,
    make_bar_depth_mm,
)
from PIL import Image
from scipy.spatial.transform import Rotation

from tokag_ros.cli.main import main
from tokag_ros.geometry import Camera
from tokag_ros.grounding import Grounder, InvalidRequest, Status
from tokag_ros.pipeline import localization

SETTINGS = {
    "max_new_tokens": 2,
    "min_image_size": 256,
    "max_image_size": 256,
    **BROAD_HEATMAP_SETTINGS,
}
CAMERA = Camera.pinhole(WIDTH, HEIGHT, FOCAL_PX, FOCAL_PX, K[2], K[5])
RGBD_OPTIONS = ["--depth", "depth.png", "--camera-info", "camera.yaml"]


@pytest.fixture(scope="module")
def grounder(tiny_models):
    return Grounder.from_preset(
        "paper", **SETTINGS, **{name: str(path) for name, path in tiny_models.items()}
    )


def ground_bar(grounder, **options):
    observation_fields = {
        "depth_m": make_bar_depth_mm() / np.float32(1000),
        "camera": CAMERA,
        "roi": ROI,
    }
    return grounder.ground(RGB, "hold", "bar", **observation_fields | options)


@pytest.fixture
def run_ground(tiny_models, tmp_path, monkeypatch):
    """Return a function that runs `tokag ground` on the bar and returns the exit code."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("image.png")
    Image.fromarray(make_bar_depth_mm()).save("depth.png")
    Path("camera.yaml").write_text(yaml.dump({"width": WIDTH, "height": HEIGHT, "k": K, "d": []}))
    command = ["ground", "image.png", "--action=hold", "--object=bar", "--preset=paper"]
    command += [f"--set={name}={value}" for name, value in (SETTINGS | tiny_models).items()]
    return lambda *options: main([*command, "--roi", *map(str, ROI), *options])


def test_ground_returns_requested_grasp_count(grounder):
    result = ground_bar(grounder, grasps=2)
    assert len(result.grasps) == 2 and not result.why_no_grasp
    best = result.grasps[0]
    assert_grasp_across_bar(best.position_m, best.rotation[:, 1], best.width_m)


def test_request_without_grasps_skips_grasp_search(grounder, monkeypatch):
    monkeypatch.setattr(localization, "find_grasps", None)
    result = ground_bar(grounder)
    assert result.status is Status.OK
    assert not (result.grasps or result.why_no_grasp or "grasps" in result.timings)


def test_grasps_without_depth_give_ok_with_why_no_grasp(grounder):
    result = ground_bar(grounder, grasps=1, depth_m=None, camera=None)
    assert result.status is Status.OK and "need a depth image" in result.why_no_grasp


@pytest.mark.parametrize("count", [-1, 51, 1.5])
def test_invalid_grasp_count_raises_invalid_request(grounder, count):
    with pytest.raises(InvalidRequest, match="0 to 50"):
        ground_bar(grounder, grasps=count)


def test_json_lists_grasps_and_overlay_draws_both_fingers(run_ground, capsys):
    assert run_ground(*RGBD_OPTIONS, "--grasps=3", "--json", "--overlay=o.png") == 0
    grasps = json.loads(capsys.readouterr().out)["grasps"]
    assert [set(grasp) for grasp in grasps] == [{"position", "orientation", "width", "score"}] * 3
    best = grasps[0]
    closing_axis = Rotation.from_quat(best["orientation"]).as_matrix()[:, 1]
    assert_grasp_across_bar(best["position"], closing_axis, best["width"])

    red, green, blue = np.asarray(Image.open("o.png"), int).transpose(2, 0, 1)
    columns = np.nonzero((red > green + 100) & (blue > green + 100))[1]
    assert (columns < 70).any() and (columns >= 90).any()
    assert not ((columns > 72) & (columns < 87)).any()


def test_text_lists_each_grasp_or_why_no_grasp(run_ground, capsys):
    assert run_ground(*RGBD_OPTIONS, "--grasps=2") == 0
    assert "grasp 2        width 0.0" in capsys.readouterr().out
    assert run_ground(*RGBD_OPTIONS, "--grasps=2", "--set=gripper_opening=0.02") == 1
    text = capsys.readouterr().out
    assert "position" in text and "no grasp       The part is too wide" in text


@pytest.mark.parametrize(
    ("text", "expected_code", "expected_text"),
    [
        (json.dumps({"wrist": np.eye(4).tolist()}), 0, "OK"),
        ("{}", 1, "NO_TRANSFORM  frame_poses lacks 'wrist'"),
        ("[1, 2]", 2, "poses.yaml must map"),
    ],
)
def test_frame_poses_option_supplies_robot_links(
    run_ground, capsys, text, expected_code, expected_text
):
    Path("poses.yaml").write_text(text)
    options = ["--set=robot_links=wrist", "--frame-poses=poses.yaml"]
    assert run_ground(*RGBD_OPTIONS, *options) == expected_code
    assert expected_text in "".join(capsys.readouterr())


def test_grasps_option_without_depth_exits_2(run_ground, capsys):
    assert run_ground("--grasps=1") == 2
    assert "add --depth" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"approach": (0, 0, 0)}, "not all zero"),
        ({"approach": (0, np.nan, 1)}, "3 finite numbers"),
        ({"approach": "down"}, "3 finite numbers"),
        ({"approach": (0, 0, 1), "max_approach_angle": 30}, "in radians"),
        ({"max_approach_angle": 0.5}, "needs an approach"),
        ({"avoid_parts": "handle"}, "must be a list"),
        ({"avoid_parts": ["Handle"], "parts": ["handle"]}, "the part to grasp"),
        ({"avoid_parts": ["handle"], "grasps": 0}, "grasps is 0"),
    ],
)
def test_invalid_grasp_constraint_raises_invalid_request(grounder, options, expected_text):
    with pytest.raises(InvalidRequest, match=expected_text):
        ground_bar(grounder, **{"grasps": 1} | options)


def test_constraint_options_reach_the_query(run_ground, capsys):
    assert run_ground(*RGBD_OPTIONS, "--grasps=1", "--approach", "0", "0", "-1") == 1
    assert "max_approach_angle=0.52" in capsys.readouterr().out
    assert run_ground(*RGBD_OPTIONS, "--grasps=1", "--part=top", "--avoid-part=top") == 2
    assert "'top' is in avoid_parts" in capsys.readouterr().err

"""Tests `tokag ground`, and the error handling that all subcommands share."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import tokag_ros.grounding
from tokag_ros.cli import main as main_module
from tokag_ros.cli.main import COMMANDS, main
from tokag_ros.grounding import Grounder, Result, Status

GROUND_ARGV = ["ground", "image.png", "--action", "hold", "--object", "cup"]
RGBD_OPTIONS = ["--depth", "depth.png", "--camera-info", "camera.yaml"]
CALIBRATION_YAML = """\
image_width: 64
image_height: 48
camera_matrix: {rows: 3, cols: 3, data: [100, 0, 32, 0, 100, 24, 0, 0, 1]}
distortion_coefficients: {rows: 1, cols: 5, data: [0, 0, 0, 0, 0]}
"""


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    """Change to a directory with a 64 x 48 image, depth at 0.74 m, and valid and invalid inputs."""
    monkeypatch.chdir(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype="u1"))
    image.save("image.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    image.save("rotated.jpg", exif=exif)
    Image.new("I;16", (64, 48), 740).save("depth.png")
    Image.new("I;16", (48, 48), 740).save("square.png")
    Path("camera.yaml").write_text(CALIBRATION_YAML)
    Path("wide.yaml").write_text(CALIBRATION_YAML.replace("64", "1280"))


@pytest.fixture
def run_ground(tiny_models):
    """Return a function that runs `tokag ground` on random models and returns the exit code."""
    model_options = [f"--set={name}={tiny_models[name]}" for name in ("vlm", "segmenter")]
    model_options += ["--set=max_new_tokens=4", "--set=max_image_size=512"]
    return lambda *options: main([*GROUND_ARGV, "--preset", "paper", *model_options, *options])


def test_rgbd_input_prints_only_json_with_position_and_writes_outputs(run_ground, capsys):
    output_options = ["--heatmap", "h.npy", "--overlay", "o.png", "--explain", "e.jpg"]
    assert run_ground(*RGBD_OPTIONS, *output_options, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["status"] == "OK"
    assert result["position"][2] == pytest.approx(0.74)
    assert {"pixel", "answer", "token", "token_index", "regions", "timings"} <= result.keys()
    heatmap = np.load("h.npy")
    assert (heatmap.shape, heatmap.dtype, heatmap.max()) == ((48, 64), np.float32, 1)
    assert Image.open("o.png").size == (64, 48)
    assert Image.open("e.jpg").format == "JPEG"


def test_rgb_input_prints_each_named_part_without_position(run_ground, capsys):
    assert run_ground("--part", "handle", "--part", "rim") == 0
    text = capsys.readouterr().out
    assert "handle of instance" in text
    assert "rim of instance" in text
    assert "position" not in text


def test_plane_range_source_gives_position_without_depth(run_ground, capsys):
    plane_options = ["--set", "range_source=plane", "--set", "plane=[0,0,1,-2]"]
    assert run_ground(*plane_options, "--camera-info", "camera.yaml") == 0
    assert "2.000) m, from the plane" in capsys.readouterr().out


def test_depth_scale_converts_integer_depth_to_metres(run_ground, capsys):
    Image.new("I;16", (64, 48), 4000).save("depth.png")
    assert run_ground(*RGBD_OPTIONS, "--set", "depth_scale=5000", "--json") == 0
    assert json.loads(capsys.readouterr().out)["position"][2] == pytest.approx(0.8)


def test_matrix_file_and_npz_depth_give_same_position_as_yaml_and_png(run_ground, capsys):
    np.savetxt("cam_K.txt", [[100, 0, 32], [0, 100, 24], [0, 0, 1]])
    np.savez("frame.npz", depth=np.full((48, 64), 740, np.uint16), rgb=np.zeros((48, 64, 3)))
    positions = []
    for options in (RGBD_OPTIONS, ["--depth", "frame.npz", "--camera-info", "cam_K.txt"]):
        assert run_ground(*options, "--json") == 0
        positions.append(json.loads(capsys.readouterr().out)["position"])
    assert positions[0] == positions[1]


def test_depth_unit_in_calibration_file_must_match_depth_scale_for_integer_depth(
    run_ground, capsys
):
    Path("camera.yaml").write_text(CALIBRATION_YAML + "depth_scale: 0.1\n")
    assert run_ground(*RGBD_OPTIONS) == 2
    assert "--set depth_scale=10000" in capsys.readouterr().err
    assert run_ground(*RGBD_OPTIONS, "--set=depth_scale=10000") == 0
    np.save("metres.npy", np.full((48, 64), 0.74))
    assert run_ground(*RGBD_OPTIONS, "--depth=metres.npy") == 0


def test_failed_overlay_write_preserves_existing_file(run_ground, monkeypatch):
    def save_to_full_disk(_, path):
        path.write_text("half")
        raise OSError("No space left on device")

    Path("o.png").write_text("old")
    monkeypatch.setattr(Image.Image, "save", save_to_full_disk)
    assert run_ground("--overlay", "o.png") == 2
    assert Path("o.png").read_text() == "old"


def test_object_not_found_exits_1_and_replaces_heatmap_with_zeros(run_ground, monkeypatch, capsys):
    monkeypatch.setattr(Grounder, "ground", lambda *_, **__: Result(Status.OBJECT_NOT_FOUND, "no"))
    np.save("h.npy", np.ones(3))
    assert run_ground("--heatmap", "h.npy", "--json") == 1
    assert json.loads(capsys.readouterr().out)["position"] is None
    assert not np.load("h.npy").any()


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        ([*GROUND_ARGV, "--set", "max_tokens=3"], "did you mean 'max_new_tokens'"),
        ([*GROUND_ARGV, "--preset", "gpu"], "default, paper, cpu"),
        ([*GROUND_ARGV, "--object", " "], "object is empty"),
        ([*GROUND_ARGV, "--depth", "depth.png"], "add --camera-info"),
        ([*GROUND_ARGV, *RGBD_OPTIONS, "--set", "range_source=none"], "would not be used"),
        ([*GROUND_ARGV, *RGBD_OPTIONS, "--depth", "square.png"], "48 x 48"),
        ([*GROUND_ARGV, *RGBD_OPTIONS, "--camera-info", "wide.yaml"], "1280"),
        ([*GROUND_ARGV, "--roi", "100", "0", "10", "10"], "roi"),
        ([*GROUND_ARGV, "--overlay", "image.png"], "already an input"),
        (["ground", "missing.png", *GROUND_ARGV[2:]], "missing.png: No such file"),
        (["ground", "rotated.jpg", *GROUND_ARGV[2:], *RGBD_OPTIONS], "EXIF"),
    ],
)
def test_invalid_input_exits_2_with_one_line_before_models_load(
    argv, expected_message, monkeypatch, capsys
):
    monkeypatch.setattr(tokag_ros.grounding, "Grounder", None)
    assert main(argv) == 2
    stdout, stderr = capsys.readouterr()
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert expected_message in stderr


@pytest.mark.parametrize("output_path", ["nowhere/o.png", "o.txt"])
def test_invalid_output_path_is_usage_error(output_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*GROUND_ARGV, "--overlay", output_path])
    assert "--overlay" in capsys.readouterr().err


def test_missing_module_error_includes_interpreter(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tokag_ros.grounding", None)
    assert main(GROUND_ARGV) == 2
    assert sys.executable in capsys.readouterr().err


@pytest.mark.parametrize("argv", [["--help"], ["ground"], *([name, "--help"] for name in COMMANDS)])
def test_help_and_usage_errors_do_not_import_slow_modules(argv):
    command = [sys.executable, "-X", "importtime", "-m", "tokag_ros.cli.main", *argv]
    repository_root = Path(main_module.__file__).parents[2]
    completed = subprocess.run(
        command, cwd=repository_root, capture_output=True, text=True, timeout=120
    )
    assert "usage: tokag" in completed.stdout + completed.stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}
    assert not imported_modules & {"numpy", "cv2", "torch", "rclpy", "rosbags"}

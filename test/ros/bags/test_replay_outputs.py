"""Tests the outputs of `tokag replay`, and that a failed run preserves existing files."""

import contextlib
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from bag_files import (
    DEPTH_TOPIC,
    IMAGE_TOPIC,
    generate_camera_records,
    read_bag_messages,
    write_bag,
    write_split_bag,
)
from camera_messages import HEIGHT, WIDTH, make_header
from sensor_msgs.msg import Image

from tokag_ros.cli.main import main
from tokag_ros.grounding import Grounder

RESULT_BAG_0_1_0 = Path(__file__).parent / "results_0.1.0"
BAG_OPTIONS, VIDEO_OPTIONS = ["--out=out"], ["--video=out.mp4"]
OVERWRITE_OPTIONS = [*BAG_OPTIONS, *VIDEO_OPTIONS, "--overwrite"]


@pytest.fixture
def existing_outputs(tmp_path):
    """Create the outputs that OVERWRITE_OPTIONS would replace."""
    shutil.copytree(RESULT_BAG_0_1_0, tmp_path / "out")
    (tmp_path / "out.mp4").write_text("old")


@pytest.fixture
def subprocess_command(tmp_path, query_options):
    """The command that replays 1,000 frames to `out` and `out.mp4` in `tmp_path`."""
    bag = write_bag(tmp_path / "bag", generate_camera_records(1000))
    outputs = ["--out", tmp_path / "out", "--video", tmp_path / "out.mp4"]
    return [sys.executable, "-m", "tokag_ros.cli.main", "replay", bag, *query_options, *outputs]


def write_camera_bag(frame_count, path="bag"):
    return write_bag(Path(path), generate_camera_records(frame_count))


def count_results(path):
    return len(read_bag_messages(Path(path))["/tokag/affordance"])


def count_video_frames(path):
    capture, frame_count = cv2.VideoCapture(str(path)), 0
    while capture.read()[0]:
        frame_count += 1
    return frame_count


def read_directory_tree():
    """Map each path under the working directory to its bytes, or to False if it is not a file."""
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def call_after_grounding(monkeypatch, callback):
    original_ground = Grounder.ground

    def ground_and_call(*args, **kwargs):
        result = original_ground(*args, **kwargs)
        callback()
        return result

    monkeypatch.setattr(Grounder, "ground", ground_and_call)


@contextlib.contextmanager
def simulate_full_disk(monkeypatch):
    """Limit the size of files to 200 bytes."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # It would leave truncated .pyc files.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_json_bag_and_video_are_consistent_and_deterministic(replay_query):
    arguments = [write_camera_bag(5), "--every=2", *BAG_OPTIONS, *VIDEO_OPTIONS]
    exit_code, results, stderr = replay_query(*arguments)
    assert exit_code == 0 and "3/3" in stderr and "3 OK" in stderr
    assert [result["frame"] for result in results] == [0, 2, 4]
    assert [result["position"][2] for result in results] == pytest.approx([0.700, 0.702, 0.704])
    messages = read_bag_messages(Path("out"))
    message_lists = [messages[f"/tokag/{name}"] for name in ("affordance", "peak", "heatmap")]
    for result, affordance, peak, heatmap in zip(results, *message_lists, strict=True):
        assert [affordance.pixel_x, affordance.pixel_y] == result["pixel"]
        assert peak.pose.position.z == result["position"][2]
        assert heatmap.header.stamp.nanosec == result["stamp_ns"] % 10**9
        assert (heatmap.width, heatmap.height, heatmap.encoding) == (WIDTH, HEIGHT, "32FC1")
    assert count_video_frames("out.mp4") == 3

    exit_code, repeated_results, _ = replay_query(*arguments, "--overwrite")
    assert exit_code == 0
    for result, repeated_result in zip(results, repeated_results, strict=True):
        assert result | {"timings": None} == repeated_result | {"timings": None}


def test_frame_without_depth_writes_heatmap_and_no_peak(tmp_path, query_options, capsys):
    records = [record for record in generate_camera_records(1) if record[0] != DEPTH_TOPIC]
    bag = write_bag(tmp_path / "bag", records, "sqlite3")
    assert main(["replay", str(bag), *query_options, "--out", str(tmp_path / "out")]) == 0
    assert "NO_DEPTH  pixel" in capsys.readouterr().out
    expected_topics = {"/tokag/records", "/tokag/requests", "/tokag/affordance", "/tokag/heatmap"}
    assert set(read_bag_messages(tmp_path / "out")) == expected_topics


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--out", "old"], "--overwrite"),
        (["--video", "notes/old.mp4"], "--overwrite"),
        (["--out", "notes", "--overwrite"], "not just a bag"),
        (["--out", "in/bag", "--overwrite"], "input"),
        (["--out", "in", "--overwrite"], "input"),
        (["--out", "old", "--overwrite"], "not just a bag that tokag replay wrote"),
        (["--out", "recording", "--overwrite"], "not just a bag"),
        (["--out", "mixed", "--overwrite"], "not just a bag"),
        (["--out", "store", "--overwrite"], "input"),
        (["--out", "link", "--overwrite"], "input"),
        (["--out", "results", "--video", "results/new.mp4", "--overwrite"], "inside"),
        (["--video", "pipe.mp4", "--overwrite"], "not a file"),
        (["--out", "results", "--overwrite", "--image-topic", "/typo"], "/typo"),
    ],
)
def test_unsafe_output_path_exits_2_and_changes_no_file(replay_query, options, expected_message):
    for name in ("in/bag", "old"):
        write_camera_bag(1, name)
    Path("notes").mkdir()
    Path("notes/old.mp4").write_text("keep")
    Path("store").mkdir()
    Path("in/bag/bag.mcap").symlink_to(Path("in/bag/bag.mcap").rename("store/bag.mcap").resolve())
    Path("link").symlink_to("store")
    os.mkfifo("pipe.mp4")
    for name in ("results", "mixed", "recording"):
        shutil.copytree(RESULT_BAG_0_1_0, name)
    shutil.copy("old/old.mcap", "mixed")
    metadata = Path(
        "recording/metadata.yaml"
    )  # `ros2 bag record` of the node's topics has a distro.
    metadata.write_text(metadata.read_text().replace("ros_distro: rosbags", "ros_distro: jazzy"))
    original_tree = read_directory_tree()
    exit_code, results, stderr = replay_query("in/bag", *options)
    assert (exit_code, results) == (2, []) and expected_message in stderr
    assert read_directory_tree() == original_tree


def test_overwrite_replaces_result_bag_of_0_1_0(existing_outputs, replay_query):
    assert replay_query(write_camera_bag(1), *OVERWRITE_OPTIONS)[0] == 0
    assert count_results("out") == count_video_frames("out.mp4") == 1
    assert sorted(path.name for path in Path().iterdir()) == ["bag", "out", "out.mp4"]
    assert sorted(path.name for path in Path("out").iterdir()) == ["metadata.yaml", "out.mcap"]


@pytest.mark.parametrize("options", [BAG_OPTIONS, VIDEO_OPTIONS, BAG_OPTIONS + VIDEO_OPTIONS])
def test_failed_write_preserves_existing_outputs(
    existing_outputs, replay_query, monkeypatch, options
):
    bag, original_tree = write_camera_bag(2), read_directory_tree()
    with simulate_full_disk(monkeypatch):
        exit_code, _, stderr = replay_query(bag, *options, "--overwrite")
    assert exit_code == 2 and "Cannot write" in stderr
    assert read_directory_tree() == original_tree


@pytest.mark.parametrize(
    ("records", "options", "expected_message"),
    [
        (list(generate_camera_records(2)), ["--roi", 900, 900, 9, 9], "roi"),
        ([(IMAGE_TOPIC, 1.0, Image(header=make_header(), encoding="odd"))], [], "odd"),
    ],
)
def test_run_without_usable_result_preserves_existing_outputs(
    existing_outputs, replay_query, records, options, expected_message
):
    bag, original_tree = write_bag(Path("bag"), records), read_directory_tree()
    exit_code, _, stderr = replay_query(bag, *OVERWRITE_OPTIONS, *options)
    assert exit_code == 2 and expected_message in stderr.partition("No frame could be processed")[2]
    assert read_directory_tree() == original_tree


def test_incomplete_bag_saves_partial_outputs_under_unused_names(existing_outputs, replay_query):
    bag = write_split_bag(Path("bag"), ["none"] * 3)
    (bag / "run_1.mcap").unlink()
    for name in ("out.partial", "out.partial2"):
        original_tree = read_directory_tree()
        exit_code, results, stderr = replay_query(bag, *OVERWRITE_OPTIONS, "--every=3")
        assert exit_code == 2 and "run_1.mcap is missing" in stderr and f"{name}.mp4" in stderr
        assert original_tree.items() <= read_directory_tree().items()
        assert count_results(name) == count_video_frames(f"{name}.mp4") == len(results) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_saves_partial_outputs_and_preserves_existing_ones(
    existing_outputs, replay_query, monkeypatch, signal_number, request
):
    # With a no-op handler, a failure of this test does not terminate pytest.
    previous_handler = signal.signal(signal_number, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal_number, previous_handler))
    bag, original_tree = write_camera_bag(3), read_directory_tree()
    call_after_grounding(monkeypatch, lambda: signal.raise_signal(signal_number))
    assert replay_query(bag, *OVERWRITE_OPTIONS)[0] == 130
    assert original_tree.items() <= read_directory_tree().items()
    assert count_results("out.partial") == count_video_frames("out.partial.mp4") == 1


def test_sighup_is_ignored_under_nohup(replay_query, monkeypatch, request):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, previous_handler))
    call_after_grounding(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    exit_code, results, _ = replay_query(write_camera_bag(2))
    assert (exit_code, len(results)) == (0, 2)


def test_recording_created_at_output_path_during_run_is_preserved(replay_query, monkeypatch):
    call_after_grounding(monkeypatch, lambda: write_camera_bag(1, "out"))
    exit_code, _, stderr = replay_query(write_camera_bag(1), *BAG_OPTIONS, "--overwrite")
    assert exit_code == 2 and "out.partial" in stderr
    assert IMAGE_TOPIC in read_bag_messages(Path("out"))


def test_truncated_bag_saves_readable_results(replay_query):
    file = write_camera_bag(100) / "bag.mcap"
    file.write_bytes(file.read_bytes()[:-10_000])
    exit_code, results, stderr = replay_query("bag", "--every=50", *BAG_OPTIONS)
    assert exit_code == 2 and "truncated" in stderr
    assert count_results("out") == len(results) == 2


def test_sigint_to_subprocess_saves_readable_outputs(tmp_path, subprocess_command):
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            [*subprocess_command, "--json"], stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        lines = [process.stdout.readline()]
        process.send_signal(signal.SIGINT)
        lines += process.stdout.readlines()
    assert process.returncode == 130 and "Traceback" not in (tmp_path / "log").read_text()
    assert count_results(tmp_path / "out") == len(lines) < 1000
    assert count_video_frames(tmp_path / "out.mp4") == len(lines)


def test_terminal_hangup_saves_readable_outputs(tmp_path, subprocess_command):
    controller_fd, tty_fd = pty.openpty()
    command = ["env", "--default-signal=HUP", "setsid", "--ctty", *subprocess_command]
    with subprocess.Popen(command, stdin=tty_fd, stdout=tty_fd, stderr=tty_fd) as process:
        os.close(tty_fd)
        with os.fdopen(controller_fd, "rb") as terminal_output:
            next(line for line in terminal_output if b"pixel" in line)
    assert process.returncode == 130
    assert 0 < count_results(tmp_path / "out") == count_video_frames(tmp_path / "out.mp4") < 1000

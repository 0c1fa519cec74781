"""Tests `tokag replay --follow`."""

import approach_scenes
import cv2
import numpy as np
import pytest
from bag_files import make_frame_records, read_bag_messages, write_bag
from moving_scenes import (
    MUG_RANGE_M,
    SpriteSequence,
    make_grounded_result,
    make_mug_sprite,
    make_occluder_sprite,
    make_stationary_trajectory,
    make_trajectory,
)
from ros_packages import require_module
from sequence_messages import make_camera_transform, make_frame_messages

from tokag_ros.grounding import Grounder, Result, Status

SPRITES = [
    make_mug_sprite(1, make_trajectory((0, 70, 80), (12, 110, 80))),
    make_mug_sprite(1, make_stationary_trajectory(240, 90)),
    # The occluder covers the first mug in frames 12 to 17.
    make_occluder_sprite(
        1, make_trajectory((11, 110, 900), (12, 110, 80), (17, 110, 80), (18, 110, 900))
    ),
]
FRAMES = list(SpriteSequence(1, 24, SPRITES))


@pytest.fixture
def replay_sequence(run_replay, tiny_models, tmp_path, monkeypatch):
    """Replay FRAMES with a stub grounder that finds the mug in every frame but the first."""

    def ground_from_labels(self, rgb, *_, **__):
        index = [np.array_equal(frame.rgb, rgb) for frame in FRAMES].index(True)
        return make_grounded_result(FRAMES[index]) if index else Result(Status.OBJECT_NOT_FOUND)

    monkeypatch.setattr(Grounder, "ground", ground_from_labels)
    records = []
    for index, frame in enumerate(FRAMES):
        records += make_frame_records(make_frame_messages(frame, 1 + index / 30), 100 + index / 30)
    arguments = [write_bag(tmp_path / "bag", records), "--follow", "--action=hold", "--object=mug"]
    arguments += ["--preset=paper", *(f"--set={name}={path}" for name, path in tiny_models.items())]

    def replay_with_options(*options):
        exit_code, results, _ = run_replay(*arguments, *options)
        assert exit_code == 0
        return [result | {"timings": None} for result in results]

    return replay_with_options


def test_follow_grounds_until_found_then_tracks_deterministically(replay_sequence):
    results = replay_sequence("--video=out.mp4")
    assert [result["followed"] for result in results] == [False] * 2 + [True] * 22
    assert {result["status"] for result in results[12:18]} == {"LOST"}
    assert all(result["position"] is None for result in results[12:18])
    for index in (*range(2, 12), 23):
        assert results[index]["pixel"] == pytest.approx(FRAMES[index].pixel, abs=2)
        assert results[index]["position"][2] == pytest.approx(MUG_RANGE_M)
    assert cv2.VideoCapture("out.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 24
    assert replay_sequence() == results


def test_follow_with_every_reports_each_nth_frame(replay_sequence):
    results = replay_sequence("--every=5")
    statuses = [result["status"] for result in results]
    assert statuses == ["OBJECT_NOT_FOUND", "OK", "OK", "LOST", "OK"]
    assert results[2]["pixel"] == pytest.approx(FRAMES[10].pixel, abs=2)


def test_follow_records_predicted_results_that_compare_equal(
    run_replay, model_options, tmp_path, monkeypatch
):
    monkeypatch.setattr(Grounder, "ground", lambda *_, **__: approach_scenes.make_grounded_result())
    frames = [approach_scenes.INITIAL_FRAME] * 4
    frames += [approach_scenes.remove_depth(frames[0])] * 2
    transform = make_camera_transform(frames[0].camera_pose, 0.0)
    records = [
        ("/tf_static", 99.0, require_module("tf2_msgs.msg").TFMessage(transforms=[transform]))
    ]
    for index, frame in enumerate(frames):
        records += make_frame_records(make_frame_messages(frame, 1 + index / 10), 100 + index / 10)
    arguments = [
        write_bag(tmp_path / "bag", records),
        "--follow",
        "--action=hold",
        "--object=block",
    ]
    arguments += ["--grasps=1", "--set=target_frame=table", *model_options]
    _, results, _ = run_replay(*arguments, "--out=results", "--video=out.mp4")
    assert [result["status"] for result in results] == ["OK"] * 4 + ["PREDICTED"] * 2
    assert results[-1]["position"] == pytest.approx(approach_scenes.TOP_M, abs=0.004)
    assert results[-1]["pose_age"] == pytest.approx(0.2) and len(results[-1]["grasps"]) == 1
    recorded = read_bag_messages(tmp_path / "results")
    pose_stamp = recorded["/tokag/affordance"][-1].pose.header.stamp
    assert pose_stamp.sec + pose_stamp.nanosec / 1e9 == pytest.approx(1.3)
    assert len(recorded["/tokag/peak"]) == 3
    assert run_replay(*arguments, "--compare=results")[0] == 0

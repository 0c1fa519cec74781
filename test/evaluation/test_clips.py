"""Evaluation of tracking on labelled video clips."""

import json

import cv2
import numpy as np
import pytest
from moving_scenes import HEIGHT, WIDTH, SpriteSequence, make_mug_sprite, make_trajectory

from tokag_ros.cli.main import main
from tokag_ros.core.errors import Status
from tokag_ros.core.result import Region, Result
from tokag_ros.evaluation import clips
from tokag_ros.evaluation.datasets import DatasetError
from tokag_ros.following import Follower


@pytest.fixture
def clip_directory(tmp_path):
    """One clip of 11 frames, whose label is a 40 px square that moves 4 px per frame."""
    video = cv2.VideoWriter(
        str(tmp_path / "a.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (WIDTH, HEIGHT)
    )
    lines = []
    for frame in SpriteSequence(
        1, 11, [make_mug_sprite(1, make_trajectory((0, 100, 100), (10, 140, 100)))]
    ):
        video.write(cv2.cvtColor(frame.rgb, cv2.COLOR_RGB2BGR))
        corners = frame.pixel + 20 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
        lines.append(" ".join(map(str, corners.ravel())))
    video.release()
    (tmp_path / "a.txt").write_text("\n".join(lines))
    return tmp_path


def test_scores_are_fractions_of_all_frames_including_lost_ones(clip_directory):
    class StationaryTracker:
        """Has errors of 4, 8, ... 32 px, then is lost twice. Near is 6 px, and far over 20 px."""

        def __init__(self, _, mask, pixel):
            result = Result(Status.OK, regions=(Region(0, "", pixel, 1.0, mask),))
            self.results = iter([result] * 8 + [Result(Status.LOST)] * 2)

        def step(self, _):
            return next(self.results)

    scores = clips.evaluate_tracker(clip_directory, StationaryTracker)["all"]
    assert scores == {"runs": 1, "frames": 10, "near": 0.1, "far": 0.3, "lost": 0.2}


def test_eval_command_scores_follower_on_clips(clip_directory, tiny_models, capsys):
    settings = [f"--set={name}={value}" for name, value in tiny_models.items()]
    assert main(["eval", str(clip_directory), "--preset", "paper", "--json", *settings]) == 0
    assert json.loads(capsys.readouterr().out)["clips"]["a"]["near"] == 1.0


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [("0 0 9 0 9 9\n1 2 3", "line 2"), ("0 0 9 0 9 9\n" * 12, "11 frames, but 12")],
)
def test_invalid_label_file_raises_with_cause(clip_directory, labels, expected_message):
    (clip_directory / "a.txt").write_text(labels)
    with pytest.raises(DatasetError, match=expected_message):
        clips.evaluate_tracker(clip_directory, Follower)

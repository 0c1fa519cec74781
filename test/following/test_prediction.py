"""The status PREDICTED, while a stationary part is too near for depth or is occluded."""

import re

import numpy as np
import pytest
from approach_scenes import (
    COVERED_FRAME,
    EMPTY_FRAME,
    HAND,
    INITIAL_FRAME,
    RATE_HZ,
    STATIONARY_FRAMES,
    join_statuses,
    make_block,
    remove_depth,
    render_frame,
    replace_camera_pose,
    track_frames,
)
from obstacle_scenes import make_box

from tokag_ros.grounding import Settings, Status

APPROACH_FRAMES = [render_frame(range_m) for range_m in np.geomspace(0.43, 0.07, 18)]


def test_part_nearer_than_minimum_range_is_predicted_with_its_grasps():
    results = track_frames(APPROACH_FRAMES, grasp_count=3)
    assert re.fullmatch("o{6}p{12}", join_statuses(results))
    first_grasp = results[0].grasps[0].transform(APPROACH_FRAMES[0].camera_pose)
    for index, (frame, result) in enumerate(zip(APPROACH_FRAMES, results, strict=True)):
        assert result.position == pytest.approx(frame.position_m, abs=0.004)
        assert result.pose_age_s == pytest.approx(max(index - 5, 0) / RATE_HZ)
        grasp = result.grasps[0].transform(frame.camera_pose)
        assert grasp.position_m == pytest.approx(first_grasp.position_m, abs=1e-6)


@pytest.mark.parametrize(("max_age_s", "expected"), [(0.0, "ooolllo"), (0.25, "ooopplo")])
def test_occluded_part_is_predicted_until_max_prediction_age(max_age_s, expected):
    settings = Settings.from_preset("cpu", max_prediction_age=max_age_s)
    frames = [*STATIONARY_FRAMES, *[COVERED_FRAME] * 3, INITIAL_FRAME]
    assert join_statuses(track_frames(frames, settings=settings)) == expected


def test_part_is_not_predicted_without_camera_poses():
    frames = replace_camera_pose([*STATIONARY_FRAMES, COVERED_FRAME], None)
    assert join_statuses(track_frames(frames)) == "oool"


def test_prediction_ends_if_the_frame_of_the_poses_moves_with_the_camera():
    frames = replace_camera_pose(map(remove_depth, APPROACH_FRAMES[1:3]), INITIAL_FRAME.camera_pose)
    assert join_statuses(track_frames(STATIONARY_FRAMES + frames)) == "ooonn"


@pytest.mark.parametrize(
    "positions_m",
    [[0.003, 0.006, 0.009, 0.012], [0, 0, 0, 0.012], [0.004, 0.008, 0.008, 0.004, 0], [0]],
    ids=["slow", "starting", "reversing", "measured too briefly"],
)
def test_part_that_may_be_moving_at_its_last_measurement_is_not_predicted(positions_m):
    frames = [render_frame(block=make_block(x_m)) for x_m in positions_m]
    assert join_statuses(track_frames([*frames, COVERED_FRAME])) == "o" * len(frames) + "l"


def test_part_whose_position_was_observed_empty_is_not_predicted_again():
    frames = [*STATIONARY_FRAMES, COVERED_FRAME, EMPTY_FRAME, COVERED_FRAME]
    assert join_statuses(track_frames(frames)) == "ooopll"


def test_part_whose_position_is_empty_beside_an_occluder_is_not_predicted():
    hand = make_box(HAND.center_m + np.array([0.14, 0, 0]), HAND.size_m)
    frames = [render_frame(block=make_block(x_m), obstacles=[hand]) for x_m in (0, 5)]
    assert join_statuses(track_frames(STATIONARY_FRAMES + frames)) == "ooopl"


def test_part_that_moves_in_the_image_without_depth_is_not_predicted():
    frames = [remove_depth(render_frame(block=make_block(x_m))) for x_m in (0, 0.012, 0.024)]
    results = track_frames(STATIONARY_FRAMES + frames)
    assert [results[3].status, results[-1].status] == [Status.PREDICTED, Status.NO_DEPTH]

"""The `Follower` interface, on sprite sequences."""

import dataclasses

import cv2
import numpy as np
import pytest
from moving_scenes import (
    CAMERA,
    MUG_RANGE_M,
    SpriteSequence,
    make_follower,
    make_grounded_result,
    make_mug_sprite,
    make_occluder_sprite,
    make_stationary_trajectory,
    make_trajectory,
    track_sequence,
)

from tokag_ros.core.errors import BadInput, InvalidRequest, Status
from tokag_ros.core.result import Region, Result
from tokag_ros.following import FOLLOW_STAGE, Follower

ROTATING_SEQUENCE = SpriteSequence(
    2,
    30,
    [make_mug_sprite(2, make_trajectory((0, 100, 100, 0), (29, 180, 130, 116)))],
    tracks_handle=True,
)
STATIONARY_SEQUENCE = SpriteSequence(
    3, 2, [make_mug_sprite(3, make_stationary_trajectory(100, 100))]
)


def test_pixel_mask_and_axes_rotate_with_object():
    tracked_frames = list(track_sequence(ROTATING_SEQUENCE, has_depth=True))
    for frame, result in tracked_frames:
        assert result.pixel == pytest.approx(frame.pixel, abs=2)
        mask = result.regions[0].mask
        assert (mask & frame.part_mask).sum() / (mask | frame.part_mask).sum() > 0.7
        assert result.position[2] == pytest.approx(MUG_RANGE_M)
        assert result.is_followed and FOLLOW_STAGE in result.timings
    axes = np.array([result.regions[0].pose.rotation for _, result in tracked_frames])
    # A grounded pose's +X would flip during the rotation, to keep pointing to the right.
    degrees = np.degrees(np.unwrap(np.arctan2(axes[:, 1, 0], axes[:, 0, 0])))
    assert np.diff(degrees) == pytest.approx(4, abs=3)
    assert degrees[-1] - degrees[0] == pytest.approx(112, abs=4)
    assert axes[:, 2, 2] == pytest.approx(1, abs=0.01)


def test_tracking_is_deterministic():
    sequence = dataclasses.replace(ROTATING_SEQUENCE, frame_count=8)
    first, second = (
        [
            result.as_json() | {"timings": 0}
            for _, result in track_sequence(sequence, has_depth=True)
        ]
        for _ in range(2)
    )
    assert first == second


def test_from_result_tracks_each_part_of_first_instance_only():
    first, *later_frames = dataclasses.replace(ROTATING_SEQUENCE, frame_count=12)
    body, other_instance = (
        first.object_mask & ~first.part_mask,
        np.roll(first.object_mask, 120, axis=1),
    )
    regions = (
        Region(0, "handle", make_grounded_result(first).pixel, 0.9, first.part_mask),
        Region(0, "body", (94, 100), 0.8, body),
        Region(1, "handle", (220, 100), 0.5, other_instance),
    )
    follower = Follower.from_result(
        first.rgb,
        Result(Status.OK, object_mask=first.object_mask | other_instance, regions=regions),
    )
    for frame in later_frames:
        result = follower.step(frame.rgb)
    assert [(region.instance, region.part) for region in result.regions] == [
        (0, "handle"),
        (0, "body"),
    ]
    assert frame.part_mask[result.regions[0].mask].mean() > 0.8
    assert (frame.object_mask & ~frame.part_mask)[result.regions[1].mask].mean() > 0.9
    assert frame.object_mask[result.object_mask].mean() > 0.9


def test_handle_is_tracked_while_body_is_occluded():
    trajectory = make_trajectory((0, 100, 100), (5, 100, 100), (15, 130, 110))
    occluder = make_occluder_sprite(
        4, make_trajectory((2, 79, 900), (3, 79, 100), (5, 79, 100), (15, 109, 110)), 60, 70
    )
    for frame, result in track_sequence(
        SpriteSequence(4, 16, [make_mug_sprite(4, trajectory), occluder], tracks_handle=True)
    ):
        assert result.pixel == pytest.approx(frame.pixel, abs=2)


def test_pose_comes_only_from_current_frame_depth():
    first, second = STATIONARY_SEQUENCE
    follower = make_follower(first, has_depth=True)
    nearer = follower.step(second.rgb, depth_m=second.depth_m - 0.01)
    assert nearer.position[2] == pytest.approx(MUG_RANGE_M - 0.01)
    missing = follower.step(second.rgb, depth_m=np.where(second.object_mask, 0, second.depth_m))
    assert (missing.status, missing.position, missing.pixel) == (
        Status.NO_DEPTH,
        None,
        nearer.pixel,
    )
    # Glass in front: the colors match the part, and the depth does not.
    glass = follower.step(second.rgb, depth_m=np.where(second.object_mask, 0.4, second.depth_m))
    assert (glass.status, glass.regions) == (Status.LOST, ())
    assert follower.step(second.rgb, depth_m=second.depth_m).status is Status.OK


def test_depth_of_background_inside_object_mask_gives_no_pose():
    first, second = STATIONARY_SEQUENCE
    table_m = np.full_like(first.depth_m, 0.8)
    follower = make_follower(dataclasses.replace(first, depth_m=table_m), has_depth=True)
    assert follower.step(second.rgb, depth_m=table_m).status is Status.NO_DEPTH


def test_camera_pose_in_camera_fixed_frame_does_not_switch_to_distractor():
    pan = make_trajectory((1, 0, 0), (20, 230, 0))
    first, *later_frames = SpriteSequence(
        6,
        22,
        [
            make_mug_sprite(6, make_stationary_trajectory(80, 80)),
            make_mug_sprite(6, make_stationary_trajectory(310, 80)),
        ],
        pan=pan,
    )
    follower = make_follower(first, has_depth=True, has_camera_pose=True)
    for frame in later_frames:
        result = follower.step(frame.rgb, depth_m=frame.depth_m, camera_pose=np.eye(4))
    assert result.status is Status.LOST  # although the distractor is at the mug's initial pixel


@pytest.mark.parametrize("box", [np.s_[:1, :1], np.s_[:, :], np.s_[100:101, :], np.s_[-3:, -3:]])
def test_degenerate_mask_is_accepted_and_lost_on_black_frames(box):
    first, second = STATIONARY_SEQUENCE
    mask = np.zeros_like(first.part_mask)
    mask[box] = True
    pixel = np.argwhere(mask)[0, ::-1]
    follower = Follower(first.rgb, mask, pixel, depth_m=first.depth_m, camera=CAMERA)
    for rgb in (second.rgb, *[np.zeros_like(second.rgb)] * 5):
        result = follower.step(rgb, depth_m=second.depth_m)
    assert result.status is Status.LOST


def test_invalid_arguments_are_named_and_tracking_continues():
    first, second = STATIONARY_SEQUENCE
    for mask, pixel, expected_text in [
        (first.part_mask[1:], first.pixel, "shape"),
        (first.part_mask & False, first.pixel, "no pixel"),
        (first.part_mask, (400, 10), "within"),
    ]:
        with pytest.raises(BadInput, match=expected_text):
            Follower(first.rgb, mask, pixel)
    with pytest.raises(InvalidRequest, match="OBJECT_NOT_FOUND"):
        Follower.from_result(first.rgb, Result(Status.OBJECT_NOT_FOUND))
    follower = make_follower(first)
    with pytest.raises(BadInput, match="began at 320 x 240"):
        follower.step(cv2.resize(second.rgb, (160, 120)))
    with pytest.raises(BadInput, match="camera_pose"):
        follower.step(second.rgb, camera_pose=np.zeros((4, 4)))
    assert follower.step(second.rgb).pixel == pytest.approx(second.pixel, abs=1)


def test_from_result_without_settings_validates_depth_against_the_object_mask():
    first, second = STATIONARY_SEQUENCE
    table_m = np.full_like(first.depth_m, 0.8)
    follower = Follower.from_result(
        first.rgb, make_grounded_result(first), depth_m=table_m, camera=CAMERA
    )
    assert follower.step(second.rgb, depth_m=table_m).status is Status.NO_DEPTH


def test_stamps_may_repeat_or_jump_back_but_must_be_finite():
    first, second = STATIONARY_SEQUENCE
    follower = make_follower(first, stamp_s=100.0)
    for stamp_s in (100.0, 100.001, 3.0, None, 1e9):
        assert follower.step(second.rgb, stamp_s=stamp_s).status is Status.OK
    with pytest.raises(BadInput, match="stamp_s"):
        follower.step(second.rgb, stamp_s=float("nan"))

"""Grasps and articulations that move with a tracked part."""

import dataclasses

import numpy as np
import pytest
from approach_scenes import (
    BLOCK,
    INITIAL_FRAME,
    STATIONARY_FRAMES,
    make_block,
    render_frame,
    track_frames,
)
from obstacle_scenes import ObstacleScene, make_box

from tokag_ros.core.request import Query
from tokag_ros.geometry.articulation import Articulation
from tokag_ros.grounding import Settings, Status

CAMERA_POSE = INITIAL_FRAME.camera_pose
MOVING_BLOCKS = [make_block(-0.012 * index, 0.07 * index) for index in range(1, 5)]
MOVING_FRAMES = [render_frame(block=block) for block in MOVING_BLOCKS]


@pytest.fixture(scope="module")
def grounded():
    """A result for `INITIAL_FRAME` with a pose and one grasp."""
    return track_frames([INITIAL_FRAME], grasp_count=1)[0]


def convert_to_block_frame(item, block):
    """Return the grasp or articulation `item`, which is in the optical frame, in `block`'s."""
    to_table = np.eye(4)
    to_table[:3, :3], to_table[:3, 3] = block.rotation, block.center_m
    return item.transform(np.linalg.inv(to_table) @ CAMERA_POSE)


def test_grasp_and_articulation_move_with_the_part(grounded):
    articulation = Articulation("prismatic", *[np.array([1.0, 0, 0])] * 2, np.zeros(3))
    grounded = dataclasses.replace(grounded, articulation=articulation)
    initial_grasp = convert_to_block_frame(grounded.grasps[0], BLOCK)
    initial_direction = convert_to_block_frame(articulation, BLOCK).direction
    for block, result in zip(MOVING_BLOCKS, track_frames(MOVING_FRAMES, 0, grounded), strict=True):
        grasp = convert_to_block_frame(result.grasps[0], block)
        assert grasp.position_m == pytest.approx(initial_grasp.position_m, abs=0.003)
        assert grasp.rotation == pytest.approx(initial_grasp.rotation, abs=0.08)
        direction = convert_to_block_frame(result.articulation, block).direction
        assert direction == pytest.approx(initial_direction, abs=0.08)


def test_lost_result_has_no_grasps_and_every_result_keeps_the_part_name(grounded):
    blank = dataclasses.replace(INITIAL_FRAME, rgb=np.zeros_like(INITIAL_FRAME.rgb))
    grounded = dataclasses.replace(grounded, part_name="handle")
    *results, lost = track_frames([*MOVING_FRAMES[:3], blank], 0, grounded)
    assert [result.status for result in (*results, lost)] == [Status.OK] * 3 + [Status.LOST]
    assert (lost.grasps, lost.gripper, lost.grasp_pixels, lost.why_no_grasp) == ((), None, None, "")
    assert {result.part_name for result in (*results, lost)} == {"handle"}


@pytest.mark.parametrize("has_obstacle", [False, True])
def test_approach_outside_the_image_is_checked_in_the_view_of_the_search(has_obstacle):
    """The block moves while the camera is too near to see the approach, or the obstacle in it."""
    obstacles = [make_box((-0.1, 0.01, 0.2), (0.03, 0.03, 0.01))] if has_obstacle else []
    frames = [
        render_frame(range_m, obstacles=obstacles) for range_m in (0.52, 0.44, 0.38, 0.33, 0.29)
    ]
    frames += [render_frame(0.29, make_block(x_m), obstacles) for x_m in (-0.025, -0.05, -0.075)]
    query = Query.parse("hold", "block", grasps=1, approach=(0, 0, -1), max_approach_angle=0.1)
    results = track_frames(frames, initial=render_frame(0.6, obstacles=obstacles), query=query)
    assert results[4].grasps and results[-1].position
    assert bool(results[-1].grasps) != has_obstacle


def test_grasp_on_thin_stationary_part_does_not_turn_with_the_camera():
    bar = make_box((0, 0, 0.046), (0.1, 0.008, 0.008))
    initial, *frames = [render_frame(0.45, bar, (), degrees) for degrees in range(85, 60, -4)]
    results = track_frames(frames, 1, initial=initial)
    first, last = (
        results[index].grasps[0].transform(frames[index].camera_pose) for index in (0, -1)
    )
    assert last.rotation == pytest.approx(first.rotation, abs=1e-6)


def test_grasp_is_withheld_while_anything_but_the_robot_obstructs_a_finger(grounded):
    grasp, finger_pose = grounded.grasps[0], np.eye(4)
    finger_pose[:3, 3] = grasp.position_m + grasp.rotation @ (0, grasp.width_m / 2 + 0.007, -0.03)
    obstacle = make_box((CAMERA_POSE @ finger_pose)[:3, 3], (0.012, 0.012, 0.012))
    frames = [render_frame(obstacles=[obstacle]), INITIAL_FRAME]
    obstructed, cleared = track_frames(frames, 0, grounded)
    assert obstructed.position and not obstructed.grasps and "obstacle" in obstructed.why_no_grasp
    assert cleared.grasps

    settings = Settings.from_preset("cpu", robot_links=["finger"], robot_link_radius=0.015)
    options = {"settings": settings, "frame_poses": {"finger": finger_pose}}
    assert track_frames(frames[:1], 0, grounded, **options)[0].grasps


def test_part_that_moves_beside_an_obstacle_without_depth_has_no_colliding_grasp(grounded):
    walls = [make_box((0.11, y_m, 0.03), (0.14, 0.03, 0.06)) for y_m in (-0.038, 0.038)]
    blocks = [make_block(x_m) for x_m in (0.02, 0.04, 0.06, 0.08)]
    frames = [render_frame(block=block, obstacles=walls) for block in blocks]
    for frame in frames:
        frame.depth_m[(frame.rgb == 30).all(axis=2)] = 0
    results = track_frames(frames, 0, grounded)
    assert results[-1].position and "not observed to be free" in results[-1].why_no_grasp
    for block, result in zip(blocks, results, strict=True):
        scene = ObstacleScene(block, walls, CAMERA_POSE)
        assert not any(map(scene.find_collisions, result.grasps))


@pytest.mark.parametrize("avoid_parts", [(), ("lid",)])
def test_new_grasps_are_searched_within_approach_unless_parts_are_avoided(avoid_parts):
    query = Query.parse(
        "hold",
        "block",
        grasps=3,
        avoid_parts=avoid_parts,
        approach=(0, 0, -1),
        max_approach_angle=0.1,
    )
    result = track_frames(STATIONARY_FRAMES, query=query)[-1]
    assert bool(result.grasps) != bool(avoid_parts) == bool(result.why_no_grasp)
    for grasp in result.grasps:
        assert grasp.transform(CAMERA_POSE).rotation[2, 2] < -np.cos(0.1)

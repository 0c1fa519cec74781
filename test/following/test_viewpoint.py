"""Large changes of viewpoint, in RGB-D sequences of solids with known geometry."""

import functools
import re

import pytest
from moving_scenes import CAMERA
from occlusion_scenes import run_scenario
from viewpoint_scenes import OrbitScenario, make_random_orbit

from tokag_ros.following import Follower


@pytest.mark.parametrize("has_camera_poses", [False, True])
def test_point_on_plain_rim_does_not_slide_when_camera_orbits(has_camera_poses):
    waypoints = [(0, 0, 25), (14, 45, 50)]
    scenario = OrbitScenario(1, "rim", waypoints, contrast=0, has_camera_poses=has_camera_poses)
    outcome = run_scenario(scenario)
    assert outcome.max_error_m < 0.015 and outcome.statuses.count("o") > 11, outcome.statuses


def test_point_on_turning_can_is_lost_behind_it_and_reacquired_on_return():
    waypoints = [(0, 0, 30), (20, 110, 30), (36, 30, 30)]
    scenario = OrbitScenario(2, "label", waypoints, is_solid_turning=True, is_whole_object=True)
    assert re.fullmatch("o{8,}n*l+n*o{3,}", run_scenario(scenario).statuses)


def test_handle_that_passes_behind_its_mug_gives_no_pose_on_the_wall():
    outcome = run_scenario(OrbitScenario(3, "handle", [(0, -10, 20), (20, -90, 20)], contrast=0))
    assert re.fullmatch("o{9,}[ln]+", outcome.statuses)


@pytest.fixture(scope="module")
def turning_handle_statuses():
    waypoints = [(0, -10, 25), (5, -30, 25), (20, -150, 25), (27, -150, 25)]
    scenario = OrbitScenario(7, "handle", waypoints, is_solid_turning=True, contrast=0)
    return run_scenario(scenario).statuses


def test_handle_that_turns_behind_its_plain_mug_gets_no_pixel_on_the_wall(turning_handle_statuses):
    assert re.fullmatch("o{5,}[nl]*l{12}", turning_handle_statuses)


@pytest.mark.xfail(strict=True, reason="NO_DEPTH and LOST alternate while the handle disappears")
def test_handle_that_turns_behind_its_plain_mug_stays_lost(turning_handle_statuses):
    assert re.fullmatch("o{5,}n*l{12,}", turning_handle_statuses)


@pytest.mark.parametrize(("contrast", "is_solid_turning"), [(25, True), (0, False)])
def test_can_seen_from_another_side_after_a_gap_gives_no_wrong_pose(contrast, is_solid_turning):
    scenario = OrbitScenario(
        4,
        "label",
        [(0, 0, 30), (2, 0, 30), (20, 50, 30), (26, 50, 30)],
        is_solid_turning,
        is_whole_object=True,
        contrast=contrast,
        dropped_indices=range(3, 20),
    )
    assert re.fullmatch("oo[lo]+", run_scenario(scenario).statuses)


def test_point_without_an_initial_pose_does_not_slide_before_its_first_pose():
    scenario = make_random_orbit(1011)
    scenario.waypoints = [(0, -16.335, 40.213), (17, 33.076, 39.953)]
    assert re.fullmatch("n+o[on]*", run_scenario(scenario).statuses)


def test_point_on_turning_can_does_not_slide_while_the_camera_also_moves():
    scenario = make_random_orbit(2017)
    scenario.waypoints = [(0, 19.518, 25.682), (24, -48.774, 53.356)]
    outcome = run_scenario(scenario)
    assert outcome.max_error_m < 0.012 and outcome.statuses.count("o") > 20, outcome.statuses


@functools.cache
def track_under_moving_shadow(elevation_deg):
    scenario = OrbitScenario(
        6,
        "top",
        [(0, 0, elevation_deg), (20, 20, elevation_deg + 5)],
        is_whole_object=True,
        contrast=0,
        shadow_edges_m=(-0.12, 0.0),
        has_camera_poses=True,
    )
    return run_scenario(scenario)


@pytest.mark.parametrize("elevation_deg", [45, 70])
def test_point_on_plain_bar_does_not_move_with_the_edge_of_a_shadow(elevation_deg):
    assert track_under_moving_shadow(elevation_deg).statuses == "o" * 20


@pytest.mark.parametrize(
    "elevation_deg",
    [45, pytest.param(70, marks=pytest.mark.xfail(strict=True, reason="the error exceeds 1 cm"))],
)
def test_shadow_moves_the_point_by_less_than_one_centimeter(elevation_deg):
    assert track_under_moving_shadow(elevation_deg).max_error_m < 0.01


def test_near_object_whose_surroundings_have_no_depth_is_tracked():
    first, second = OrbitScenario(5, "label", [(0, 0, 30), (1, 2, 30)], range_m=0.4).render_frames()
    follower = Follower(
        first.rgb,
        first.object_mask,
        first.pixel_xy,
        depth_m=first.depth_m * first.object_mask,
        camera=CAMERA,
    )
    result = follower.step(second.rgb, depth_m=second.depth_m * second.object_mask)
    assert result.position == pytest.approx(second.position_m, abs=0.01)

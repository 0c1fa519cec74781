"""Occluders, frame gaps and identical objects, in RGB-D sequences with known geometry."""

import re

import numpy as np
import pytest
from occlusion_scenes import (
    MAX_ERROR_M,
    Scenario,
    make_mug,
    make_occluder,
    make_random_scenario,
    run_scenario,
)

RANGE_M = 0.6
STATIONARY = [(0, 0, 0, RANGE_M)]
BLACK, SKIN = (30, 30, 32), (215, 160, 135)


def make_finger_scenario(gap_m, color=None, **options):
    """A finger covers the tracked point from frame 7 to 47. Without `color`, it has the mug's."""
    target = make_mug(1, STATIONARY, contrast=10)
    rgb = np.full((11, 80, 3), color or target.rgb.mean(axis=(0, 1)), np.uint8)
    tip_m = np.array([-0.014, -0.015, RANGE_M]) * (1 - gap_m / RANGE_M)
    return Scenario(1, 58, [target, make_occluder(rgb, tip_m, 90, 0.8, 40)], **options)


# In seed 10155, a finger of the mug's color covers the whole handle between two frames.
# In 20087 and 20121, a textured occluder of the mug's color slides over its body: without depth
# readings in the first, and 1 cm in front of it in the second. In 70130, the occluder covers a
# rotated identical mug on its way to the target. In 90425, a rotated one is in view while the
# target is occluded after a gap.
@pytest.mark.parametrize("seed", [*range(5), 10155, 20087, 20121, 70130, 90425])
def test_random_sequence_has_no_wrong_pose_and_is_reacquired_within_one_second(seed):
    outcome = run_scenario(make_random_scenario(seed))
    assert outcome.max_error_m <= MAX_ERROR_M, outcome.statuses
    assert outcome.is_reacquired, outcome.statuses


# An occluder of the mug's color covers most of it, and a tilted plane fits both surfaces.
@pytest.mark.parametrize(
    "seed",
    [
        100099,
        100136,
        pytest.param(
            100128,
            marks=pytest.mark.xfail(
                strict=True, reason="the point slides 2.6 cm along the handle, to its visible end"
            ),
        ),
    ],
)
def test_occluder_that_covers_most_of_the_object_does_not_move_the_pose(seed):
    scenario = make_random_scenario(seed)
    scenario.frame_count = 28
    outcome = run_scenario(scenario)
    assert outcome.max_error_m <= MAX_ERROR_M, outcome.statuses


def test_faint_object_keeps_its_track_from_a_distractor_that_was_never_detected():
    outcome = run_scenario(make_random_scenario(90303))
    assert outcome.max_error_m <= MAX_ERROR_M, outcome.statuses


# In seed 40057, some pixels of the finger are within the depth model's margin. In 50155, the
# anchor's surface can tilt onto the finger.
@pytest.mark.parametrize("seed", [40057, 50155])
def test_finger_of_the_object_color_that_nearly_touches_it_is_not_learned(seed):
    scenario = make_random_scenario(seed)
    scenario.frame_count = 31
    assert re.fullmatch("o+l{11,}", run_scenario(scenario).statuses)


@pytest.mark.parametrize(("gap_m", "color"), [(0.15, BLACK), (0.05, None), (0.012, SKIN)])
def test_part_is_lost_while_a_finger_stops_in_front_of_it(gap_m, color):
    outcome = run_scenario(make_finger_scenario(gap_m, color))
    assert re.fullmatch("o{5,7}l{39,}o{8,}", outcome.statuses)


def test_finger_is_not_learned_during_a_depth_dropout():
    scenario = make_finger_scenario(0.1, BLACK)
    scenario.plates[1].has_depth = False
    assert re.fullmatch("o{5,7}l{39,}o{8,}", run_scenario(scenario).statuses)


@pytest.mark.parametrize("is_camera_moving", [False, True])
def test_approach_along_the_optical_axis_is_not_an_occlusion(is_camera_moving):
    displacement = [(2, 0, 0, 0), (20, 0, 0, 0.3)]  # 0.5 m/s
    waypoints = [(index, 0, 0, RANGE_M - z) for index, _, _, z in displacement]
    scenario = Scenario(2, 22, [make_mug(2, STATIONARY if is_camera_moving else waypoints)])
    if is_camera_moving:
        scenario.camera_waypoints = displacement
    assert set(run_scenario(scenario).statuses) == {"o"}


@pytest.mark.parametrize("has_stamps", [False, True])
@pytest.mark.parametrize("background_contrast", [0, 20])
@pytest.mark.parametrize("is_camera_moving", [False, True])
def test_identical_object_that_takes_the_position_in_a_gap_is_not_tracked(
    is_camera_moving, background_contrast, has_stamps
):
    """In the 20 dropped frames, both mugs move by the distance between them."""
    travel_m = 0.0 if is_camera_moving else -0.32
    plates = [
        make_mug(3, [(0, x, 0, RANGE_M), (32, x + travel_m, 0, RANGE_M)]) for x in (0.02, 0.22)
    ]
    scenario = Scenario(
        3,
        29,
        plates,
        [(0, 0, 0, 0), (32, 0.32 + travel_m, 0, 0)],
        dropped_indices=range(4, 24),
        background_contrast=background_contrast,
        has_stamps=has_stamps,
    )
    assert re.fullmatch("ooo[lo]*oo", run_scenario(scenario).statuses)


def test_identical_object_at_another_angle_is_not_tracked_after_target_is_removed():
    target = make_mug(4, [(8, 0, 0, RANGE_M), (9, 0, 2, RANGE_M)])
    distractor = make_mug(4, [(0, 0.2, 0, RANGE_M)], degrees=-50)
    assert re.fullmatch("o{8}l+", run_scenario(Scenario(4, 50, [target, distractor])).statuses)


@pytest.mark.parametrize("has_stamps", [False, True])
def test_identical_object_in_other_surroundings_is_not_tracked_after_a_gap(has_stamps):
    """The camera moves by more than its field of view, to a mug that it has not seen before."""
    plates = [make_mug(5, [(0, x, 0, RANGE_M)]) for x in (0, 0.9)]
    camera_waypoints = [(3, 0, 0, 0), (24, 0.9, 0, 0), (30, 0.9, 0, 0), (31, 0, 0, 0)]
    scenario = Scenario(5, 36, plates, camera_waypoints, range(4, 24), has_stamps=has_stamps)
    assert re.fullmatch("o{3}l{7,}o{3,}", run_scenario(scenario).statuses)


@pytest.mark.parametrize("is_camera_moving", [False, True])
def test_row_of_identical_objects_that_shifts_in_a_stamped_gap_gives_no_neighbor(is_camera_moving):
    """The row fills the view, and moves at constant speed by its spacing of 18 cm in the gap."""
    travel_m = 0.0 if is_camera_moving else -0.27
    plates = [
        make_mug(6, [(0, x, 0, RANGE_M), (24, x + travel_m, 0, RANGE_M)])
        for x in (0, -0.18, 0.18, 0.36)
    ]
    camera_waypoints = [(0, 0, 0, 0), (24, 0.27 + travel_m, 0, 0)]
    scenario = Scenario(6, 23, plates, camera_waypoints, range(4, 19), has_stamps=True)
    assert "W" not in run_scenario(scenario).statuses

import numpy as np
import pytest
from random_scenes import MAX_ERROR_M, sample_scene

KNOWN_LIMIT = pytest.mark.xfail(strict=True, reason="docs/poses.md lists these under Limits")


@pytest.fixture(scope="module")
def scenes_and_poses() -> list:
    return [(scene, scene.estimate_pose()) for scene in map(sample_scene, range(400))]


def test_observable_part_gets_correct_pose_or_none(scenes_and_poses):
    wrong_seeds = [
        seed
        for seed, (scene, pose) in enumerate(scenes_and_poses)
        if pose and scene.compute_error_m(pose) > MAX_ERROR_M and not scene.is_unobservable
    ]
    assert not wrong_seeds


def test_well_measured_part_is_seldom_rejected(scenes_and_poses):
    is_refused = [pose is None for scene, pose in scenes_and_poses if scene.is_well_measured]
    assert np.mean(is_refused) < 0.03


@pytest.mark.parametrize(
    "seed",
    [
        *(200285, 202171, 203250, 206319, 208665),
        *(pytest.param(seed, marks=KNOWN_LIMIT) for seed in (201116, 202001, 202588)),
    ],
)
def test_faint_trace_or_coinciding_background_gives_no_wrong_pose(seed):
    scene = sample_scene(seed)
    pose = scene.estimate_pose()
    assert pose is None or scene.compute_error_m(pose) <= MAX_ERROR_M


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(10859, id="sphere crosses the mask"),
        pytest.param(11349, id="box crosses the mask"),
        pytest.param(10158, id="tall box fills a corner of the mask"),
        pytest.param(11433, id="contour is planar"),
        pytest.param(11448, id="curved background resembles a low object"),
        pytest.param(10462, id="noise on a sphere resembles blurred edges"),
        pytest.param(301195, id="sphere's limb in coarse depth resembles a blurred edge"),
        pytest.param(10512, id="box continues on two sides only", marks=KNOWN_LIMIT),
        pytest.param(12256, id="table's edge follows the mask", marks=KNOWN_LIMIT),
    ],
)
def test_transparent_part_gets_no_pose_on_background(seed):
    assert sample_scene(seed, "transparent").estimate_pose() is None

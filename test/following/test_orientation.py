"""The orientation of a tracked pose."""

import cv2
import numpy as np
import pytest
from moving_scenes import CAMERA, HEIGHT, WIDTH, make_texture
from scenes import compute_angle_deg, compute_image_rays

from tokag_ros.following import Follower
from tokag_ros.following.part_track import OrientationFilter
from tokag_ros.geometry import Pose


def make_rotated_pose(degrees):
    """Return a pose rotated about the camera's y axis. At 90 degrees its surface is edge-on."""
    rotation = cv2.Rodrigues(np.radians([0.0, degrees, 0]))[0]
    position_m = np.array([0, 0, 0.5])
    points_m = (position_m + 0.01 * np.eye(3)).astype(np.float32)
    return Pose(position_m, rotation, np.zeros(3), points_m, (160, 120), "depth", "surface")


def test_axes_do_not_flip_when_surface_passes_edge_on():
    previous = make_rotated_pose(70)
    orientation = OrientationFilter(previous, np.eye(3), CAMERA, None, 0.0)
    for index, degrees in enumerate((*range(70, 120), *range(120, 60, -1))):
        pose = orientation.filter_pose(make_rotated_pose(degrees), np.eye(3), None, index / 30)
        assert np.linalg.norm(cv2.Rodrigues(pose.rotation @ previous.rotation.T)[0]) < np.radians(6)
        previous = pose
    np.testing.assert_allclose(previous.rotation, make_rotated_pose(61).rotation, atol=0.05)


def render_tilted_board(degrees):
    """Return color, depth, mask and normal of a 16 x 12 cm board, tilted about the x axis."""
    random = np.random.default_rng(0)
    surface, background = (
        make_texture(random, 200, 200, 30),
        make_texture(random, WIDTH, HEIGHT, 20),
    )
    rotation = cv2.Rodrigues(np.radians([degrees, 0.0, 0]))[0]
    rays = compute_image_rays(CAMERA).reshape(HEIGHT, WIDTH, 3)
    range_m = 0.6 * rotation[2, 2] / (rays @ rotation[:, 2])
    board_m = ((rays * range_m[..., None] - (0, 0, 0.6)) @ rotation).astype(np.float32)
    mask = (np.abs(board_m[..., 0]) < 0.08) & (np.abs(board_m[..., 1]) < 0.06)
    colors = cv2.remap(surface, board_m[..., :2] * 700 + 100, None, cv2.INTER_LINEAR)
    depth_m = np.where(mask, range_m, 0.9).astype(np.float32)
    return np.where(mask[..., None], colors, background), depth_m, mask, rotation[:, 2]


@pytest.mark.parametrize(
    ("degrees_per_frame", "dropout_indices"),
    [(3, range(1, 13)), (7, range(1, 6)), (7, ()), (11, ())],
)
def test_z_axis_is_the_measured_normal_after_a_tilt(degrees_per_frame, dropout_indices):
    rgb, depth_m, mask, _ = render_tilted_board(0)
    follower = Follower(rgb, mask, (160, 120), object_mask=mask, depth_m=depth_m, camera=CAMERA)
    for index in range(1, 15):
        rgb, depth_m, _, normal = render_tilted_board(min(degrees_per_frame * index, 42))
        result = follower.step(rgb, depth_m=depth_m * (index not in dropout_indices))
        if index not in dropout_indices:
            assert compute_angle_deg(result.regions[0].pose.rotation[:, 2], normal) < 6


def filter_tilts(tilts_deg_by_index):
    """Return the tilt of +Z in degrees at 30 Hz, for measured tilts of a stationary image."""
    (_, first_deg), *later = tilts_deg_by_index.items()
    orientation = OrientationFilter(make_rotated_pose(first_deg), np.eye(3), CAMERA, None, 0.0)
    tilts_deg = [first_deg]
    for index, degrees in later:
        pose = orientation.filter_pose(make_rotated_pose(degrees), np.eye(3), None, index / 30)
        tilts_deg.append(np.degrees(np.arcsin(pose.rotation[0, 2])))
    return np.array(tilts_deg)


@pytest.mark.parametrize("outlier_indices", [{1}, {3}, {20}, {20, 21}])
def test_outlier_normal_turns_z_axis_by_at_most_one_revolution_per_second(outlier_indices):
    tilts_deg = filter_tilts({index: 80 * (index in outlier_indices) for index in range(35)})
    assert np.abs(np.diff(tilts_deg)).max() <= 360 / 30 + 1e-6
    assert abs(tilts_deg[-1]) < 1


@pytest.mark.parametrize("dropout_frame_count", [4, 20])
def test_noisy_normal_after_dropout_turns_z_axis_by_less_than_noise(dropout_frame_count):
    noise_deg = 15
    measured_deg = dict(enumerate(np.random.default_rng(0).normal(0, noise_deg, 30)))
    tilts_deg = filter_tilts(measured_deg | {30 + dropout_frame_count: 40})
    assert abs(tilts_deg[-1] - tilts_deg[-2]) < noise_deg


def test_precise_normal_after_dropout_replaces_z_axis():
    measured_deg = dict(enumerate(np.random.default_rng(0).normal(-20, 0.5, 30)))
    assert filter_tilts(measured_deg | {40: 20})[-1] == pytest.approx(20, abs=3)

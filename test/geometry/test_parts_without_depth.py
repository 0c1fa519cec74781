"""A part that the camera cannot measure gets no pose, whatever lies behind it."""

import cv2
import numpy as np
import pytest
import skimage.data
from scenes import (
    CAMERA,
    Scene,
    make_gaussian_heatmap,
    make_ring,
    make_rod,
    normalize_vector,
    render_plane_depth,
)

from tokag_ros.geometry import Camera, surface_pose
from tokag_ros.geometry.masks import dilate_mask

PEAK_XY = 100, 110
TABLE_M = render_plane_depth(normalize_vector(0, 0, 1), 0.7)
YS, XS = np.indices(TABLE_M.shape)
BACKGROUNDS = {
    "table": TABLE_M,
    "table's edge": np.where(PEAK_XY[0] > XS, 1.5, TABLE_M),
    "clutter": np.kron(np.random.default_rng(0).uniform(0.6, 0.7, (6, 8)), np.ones((30, 30))),
    "curved": Scene.from_shape(
        make_rod(np.array([0, 0, 0.78]), normalize_vector(0, 1, 0), 0.16, 0), TABLE_M
    ).depth_m,
    "body beside": Scene.from_shape(
        make_rod(np.array([0.05, 0, 0.6]), normalize_vector(0, 1, 0), 0.04, 0.1), TABLE_M
    ).depth_m,
}
parametrize_background = pytest.mark.parametrize("background", BACKGROUNDS)


def render_handle(radius_m: float, background: str):
    shape = make_rod(np.array([0, 0, 0.55]), normalize_vector(0.2, 1, 0), radius_m, 0.09)
    return shape, Scene.from_shape(shape, BACKGROUNDS[background])


def estimate_in_disc(depth_m: np.ndarray):
    return surface_pose(*make_gaussian_heatmap(*PEAK_XY, 22), PEAK_XY, depth_m, CAMERA)


@parametrize_background
@pytest.mark.parametrize("radius_m", [0.008, 0.002])
def test_handle_gets_pose_only_with_readings(background, radius_m):
    shape, scene = render_handle(radius_m, background)
    for seed in range(4):
        depth_m = scene.simulate_depth(seed, dropout=0.02)
        assert abs(shape(estimate_in_disc(depth_m).position_m[None])[0]) < 0.005
        assert estimate_in_disc(np.where(dilate_mask(scene.part, 1), 0, depth_m)) is None


@parametrize_background
@pytest.mark.parametrize(("width_px", "stride"), [(1, 1), (2, 1), (3, 2), (5, 4)])
def test_rod_thinner_than_depth_resolution_gets_no_background_pose(background, width_px, stride):
    shape, scene = render_handle(width_px * 0.55 / CAMERA.fx / 2, background)
    for interpolation in (cv2.INTER_NEAREST_EXACT, cv2.INTER_AREA):
        depth_m = cv2.resize(
            scene.depth_m, None, fx=1 / stride, fy=1 / stride, interpolation=interpolation
        )
        pose = estimate_in_disc(depth_m)
        assert pose is None or abs(shape(pose.position_m[None])[0]) < 0.01


@parametrize_background
@pytest.mark.parametrize("radius_px", [28, 45])
def test_ring_without_readings_gets_no_pose_in_its_opening(background, radius_px):
    shape = make_ring(
        np.array([0, 0, 0.55]), normalize_vector(0.1, 0.2, 1), radius_m=0.025, tube_radius_m=0.005
    )
    scene = Scene.from_shape(shape, BACKGROUNDS[background])
    depth_m = np.where(scene.part, 0, scene.simulate_depth(0, dropout=0.03))
    assert (
        surface_pose(*make_gaussian_heatmap(*PEAK_XY, radius_px), PEAK_XY, depth_m, CAMERA) is None
    )


@parametrize_background
def test_thin_handle_in_wide_mask_gets_pose(background):
    shape, scene = render_handle(0.004, background)
    pose = surface_pose(
        *make_gaussian_heatmap(*PEAK_XY, 70), PEAK_XY, scene.simulate_depth(0), CAMERA
    )
    assert abs(shape(pose.position_m[None])[0]) < 0.005


@parametrize_background
def test_handle_with_shadow_gets_pose(background):
    shape, scene = render_handle(0.005, background)
    shadow_mask = (
        np.any([np.roll(scene.part, -shift_px, axis=1) for shift_px in range(8)], axis=0)
        & ~scene.part
    )
    pose = estimate_in_disc(np.where(shadow_mask, 0, scene.simulate_depth(0)))
    assert abs(shape(pose.position_m[None])[0]) < 0.005


@pytest.mark.parametrize("dropout", [0.05, 0.1, 0.2, 0.3])
def test_wall_with_scattered_dropouts_gets_pose(dropout):
    wall = Scene(
        render_plane_depth(normalize_vector(0.3, 0.2, 1), 0.7), np.zeros(TABLE_M.shape, bool)
    )
    assert all(estimate_in_disc(wall.simulate_depth(seed, dropout=dropout)) for seed in range(20))


def test_can_with_specular_highlight_gets_pose():
    shape = make_rod(np.array([0, 0, 0.6]), normalize_vector(0, 1, 0), 0.033, 0.06)
    can = Scene.from_shape(shape, TABLE_M)
    depth_m = np.where(
        (abs(XS - PEAK_XY[0]) < 4) & (abs(YS - PEAK_XY[1]) < 25), 0, can.simulate_depth(0)
    )
    pose = surface_pose(make_gaussian_heatmap(*PEAK_XY, 40)[0], can.part, PEAK_XY, depth_m, CAMERA)
    assert abs(shape(pose.position_m[None])[0]) < 0.005


@pytest.mark.parametrize("radius_px", [15, 30, 60])
@pytest.mark.parametrize("peak_xy", [(250, 205), (200, 180)])
def test_real_motorcycle_seat_gets_pose_only_with_readings(peak_xy, radius_px):
    depth_m = 192.0 / (skimage.data.stereo_motorcycle()[2] + 31.1)
    camera = Camera.pinhole(741, 500, 995, 995, 311, 255)
    polygon_xy = [
        (150, 165),
        (190, 155),
        (235, 163),
        (265, 188),
        (352, 182),
        (353, 203),
        (268, 253),
    ]
    seat_mask = (
        cv2.fillPoly(np.zeros(depth_m.shape, np.uint8), [np.array([*polygon_xy, (155, 197)])], 1)
        > 0
    )
    inputs = *make_gaussian_heatmap(*peak_xy, radius_px, camera), peak_xy
    assert seat_mask[surface_pose(*inputs, depth_m, camera).pixel[::-1]]
    assert surface_pose(*inputs, np.where(seat_mask, 0, depth_m), camera) is None

"""Depth validation reports the failed check, and accepts opaque objects in clutter."""

import cv2
import numpy as np
import pytest
from scenes import (
    CAMERA,
    Scene,
    compute_image_rays,
    make_gaussian_heatmap,
    normalize_vector,
    render_plane_depth,
)

from tokag_ros.geometry import DepthCheck, DepthFailure, Pose, estimate_surface_pose, surface_pose

CENTER_XY = 100, 110
TABLE_NORMAL = normalize_vector(0.1, 0.4, 1)
TABLE_M = render_plane_depth(TABLE_NORMAL, 0.7)
YS, XS = np.indices(TABLE_M.shape)
DX, DY = XS - CENTER_XY[0], YS - CENTER_XY[1]
RADIUS_PX = np.hypot(DX, DY)
SQUARE_RADIUS_PX = np.maximum(abs(DX), abs(DY))
FULL_MASK = np.ones(TABLE_M.shape, bool)


def render_heights(heights_m, seed=0):
    """Return noisy depth of the table with `heights_m` above it."""
    depth_m = TABLE_M - heights_m / (compute_image_rays() @ TABLE_NORMAL).reshape(TABLE_M.shape)
    return Scene(depth_m, ~FULL_MASK).simulate_depth(seed, noise_m=0.001, dropout=0.01)


def estimate_in_disc(depth_m, object_mask=None, peak_xy=CENTER_XY, radius_px=18):
    heatmap, mask = make_gaussian_heatmap(*peak_xy, radius_px)
    return estimate_surface_pose(heatmap, mask, peak_xy, depth_m, CAMERA, object_mask=object_mask)


def estimate_in_mask(depth_m, mask, object_mask, peak_xy=CENTER_XY):
    heatmap = mask.astype(np.float32)
    return estimate_surface_pose(heatmap, mask, peak_xy, depth_m, CAMERA, object_mask=object_mask)


@pytest.mark.parametrize(
    ("depth_m", "object_mask", "expected_check", "expected_text"),
    [
        (0 * TABLE_M, None, DepthCheck.VALID_READINGS, "0 of 1009 mask pixels valid"),
        (TABLE_M * (XS % 3 == 0), None, DepthCheck.RELIABLE_READINGS, "of 1009 mask pixels"),
        (TABLE_M * (abs(DX) > 3), None, DepthCheck.HOLE_AT_PEAK, "762 of 1009 mask pixels"),
        (np.where(DX == 0, 0.6, 0.7), None, DepthCheck.NEARER_READINGS, "100 mm in front"),
        (TABLE_M, RADIUS_PX < 40, DepthCheck.OBJECT_BOUNDARY, "in 32 of 32 directions"),
    ],
)
def test_failure_includes_check_and_values(depth_m, object_mask, expected_check, expected_text):
    failure = estimate_in_disc(depth_m, object_mask)
    assert failure.check is expected_check
    message = failure.format_message("the part", CENTER_XY)
    assert message.startswith("Depth validation failed for the part at pixel (100, 110): ")
    assert expected_text in message
    heatmap, mask = make_gaussian_heatmap(*CENTER_XY, 18)
    assert surface_pose(heatmap, mask, CENTER_XY, depth_m, CAMERA, object_mask=object_mask) is None


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("peak_xy", [CENTER_XY, (85, 120)])
def test_opaque_bowl_touching_tall_neighbor_gets_pose(peak_xy, seed):
    bowl_mask = RADIUS_PX < 45
    heights_m = np.where(bowl_mask, 0.012 + 0.03 * (RADIUS_PX / 45) ** 2, 0)
    heights_m[(DX > 38) & (abs(DY) < 25) & ~bowl_mask] = 0.042
    heights_m[(abs(DX - 75) < 25) & (abs(DY) < 70)] = 0.042
    depth_m = render_heights(cv2.GaussianBlur(heights_m, (0, 0), 4), seed)
    pose = estimate_in_disc(depth_m, bowl_mask, peak_xy)
    assert isinstance(pose, Pose)
    assert np.hypot(*np.subtract(pose.pixel, peak_xy)) < 4


@pytest.mark.parametrize("seed", range(3))
def test_floor_of_deep_bowl_with_blurred_boundary_gets_pose(seed):
    heights_m = np.where(RADIUS_PX < 50, 0.004 + 0.065 * (RADIUS_PX / 50) ** 4, 0)
    depth_m = render_heights(cv2.GaussianBlur(heights_m, (0, 0), 4), seed)
    pose = estimate_in_disc(depth_m, RADIUS_PX < 58, radius_px=10)
    assert isinstance(pose, Pose)
    assert RADIUS_PX[pose.pixel[::-1]] < 10


def render_blurred_clutter(object_mask, height_m, seed):
    """Return the depth of an object between two taller boxes, as active stereo blurs it."""
    heights_m = np.where(object_mask, height_m, 0.07 * ((DY < -50) | (DX > 55)))
    return render_heights(cv2.GaussianBlur(heights_m, (0, 0), 5), seed)


BLURRED_OBJECTS = {
    "marker": ((abs(DX) < 9) & (abs(DY) < 52), 0.015),
    "block": ((abs(DX) < 18) & (abs(DY) < 48), 0.035),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", BLURRED_OBJECTS)
def test_object_blurred_into_its_neighbors_gets_pose(name, seed):
    mask, height_m = BLURRED_OBJECTS[name]
    pose = estimate_in_mask(render_blurred_clutter(mask, height_m, seed), mask, mask)
    assert isinstance(pose, Pose)
    assert pose.position_m[2] < TABLE_M[pose.pixel[::-1]] - height_m / 2


@pytest.mark.parametrize("shift_px", [25, 40])
@pytest.mark.parametrize("name", BLURRED_OBJECTS)
def test_transparent_object_beside_blurred_object_gets_no_pose(name, shift_px):
    mask, height_m = BLURRED_OBJECTS[name]
    depth_m, glass_mask = render_blurred_clutter(mask, height_m, 0), np.roll(mask, -shift_px, 1)
    pose = estimate_in_mask(depth_m, glass_mask, glass_mask, (CENTER_XY[0] - shift_px, 110))
    assert isinstance(pose, DepthFailure)


@pytest.mark.parametrize("has_object_mask", [True, False])
def test_uniform_heatmap_moves_pose_from_specular_top_to_measured_side(has_object_mask):
    can_mask = (abs(DX) < 35) & (abs(DY) < 40)
    depth_m = np.where(can_mask & (DY < 5), 0, render_heights(0.03 * can_mask))
    object_mask = can_mask if has_object_mask else None
    pose = estimate_in_mask(depth_m, can_mask, object_mask, peak_xy=(100, 90))
    assert isinstance(pose, Pose)
    assert can_mask[pose.pixel[::-1]]
    assert pose.position_m[2] < TABLE_M[pose.pixel[::-1]] - 0.02


@pytest.mark.parametrize("has_object_mask", [True, False])
def test_uniform_heatmap_moves_pose_to_one_of_several_surfaces(has_object_mask):
    battery_mask = (abs(DX + 50) < 25) & (abs(DY) < 30)
    head_mask = (abs(DX - 75) < 18) & (abs(DY) < 65)
    tool_mask = battery_mask | head_mask | ((abs(DX - 30) < 60) & (abs(DY) < 16))
    depth_m = render_heights(0.05 * tool_mask + 0.06 * battery_mask)
    depth_m[head_mask & (DY < -50)] = 0
    object_mask = tool_mask if has_object_mask else None
    pose = estimate_in_mask(depth_m, tool_mask, object_mask, peak_xy=(175, 50))
    assert isinstance(pose, Pose)
    assert pose.position_m[2] < TABLE_M[pose.pixel[::-1]] - 0.04


@pytest.mark.parametrize("has_object_mask", [True, False])
def test_uniform_heatmap_gives_pose_on_object_stacked_on_another(has_object_mask):
    body_mask = SQUARE_RADIUS_PX < 30
    mug_mask = body_mask | ((abs(DX - 35) < 10) & (abs(DY + 5) < 14))
    can_mask = (abs(DX) < 45) & (DY >= 30)
    depth_m = render_heights(0.15 * (body_mask | can_mask))
    depth_m[mug_mask & (~body_mask | (DY < -12))] = 0  # the handle and the opening
    object_mask = mug_mask if has_object_mask else None
    pose = estimate_in_mask(depth_m, mug_mask, object_mask, peak_xy=(100, 83))
    assert isinstance(pose, Pose)
    assert mug_mask[pose.pixel[::-1]]
    assert pose.position_m[2] < TABLE_M[pose.pixel[::-1]] - 0.1


@pytest.mark.parametrize("has_object_mask", [True, False])
def test_uniform_heatmap_gives_pose_on_partly_measured_upright_can(has_object_mask):
    can_mask = (abs(DX) < 40) & (abs(DY) < 40)
    # The can stands on a shelf in front of clutter. Only a strip of its side has readings.
    clutter_m = np.kron(np.random.default_rng(0).uniform(1, 1.5, (18, 24)), np.ones((10, 10)))
    depth_m = np.where((abs(DX) < 44) & (DY > -44), 0, clutter_m)
    depth_m = np.where((DY >= 40) & (abs(DX) < 60), 0.7 - 0.002 * (DY - 40), depth_m)
    depth_m[can_mask & (DY > -15) & (DX > 5)] = 0.7
    object_mask = can_mask if has_object_mask else None
    pose = estimate_in_mask(depth_m, can_mask, object_mask, peak_xy=(90, 90))
    assert isinstance(pose, Pose)
    assert can_mask[pose.pixel[::-1]]
    assert pose.position_m[2] == pytest.approx(0.7)


@pytest.mark.parametrize("has_object_mask", [True, False])
def test_uniform_heatmap_does_not_move_pose_to_small_island_of_readings(has_object_mask):
    lid_mask = SQUARE_RADIUS_PX < 35
    depth_m = np.where(lid_mask, 0, render_heights(0))
    depth_m = np.where(np.hypot(DX + 20, DY + 20) < 8, render_heights(0.015), depth_m)
    object_mask = lid_mask if has_object_mask else None
    assert isinstance(estimate_in_mask(depth_m, lid_mask, object_mask), DepthFailure)


def test_uniform_heatmap_moves_pose_along_low_narrow_object():
    bar_mask = (abs(DX) < 70) & (abs(DY) < 8)
    depth_m = np.where(bar_mask & (DX > 45), 0, render_heights(0.006 * bar_mask))
    pose = estimate_in_mask(depth_m, bar_mask, bar_mask, peak_xy=(160, 110))
    assert isinstance(pose, Pose)
    assert bar_mask[pose.pixel[::-1]]


def test_uniform_heatmap_does_not_move_pose_from_unmeasured_rod_to_table():
    depth_m = np.where(abs(DX) > 4, render_heights(0), 0)
    assert isinstance(estimate_in_mask(depth_m, RADIUS_PX < 30, None), DepthFailure)


@pytest.mark.parametrize("radius_px", [RADIUS_PX, SQUARE_RADIUS_PX], ids=["round", "square"])
@pytest.mark.parametrize("height_m", [0.015, 0.03, 0.1])
@pytest.mark.parametrize("blur_px", [0.1, 2])
@pytest.mark.parametrize("rim_gap_px", [0, 20])
def test_table_under_transparent_lid_gives_rim_or_failure(radius_px, height_m, blur_px, rim_gap_px):
    object_mask = radius_px < 50
    rim_mask = object_mask & (radius_px > 41) & (abs(DY) >= rim_gap_px)
    depth_m = render_heights(cv2.GaussianBlur(height_m * rim_mask, (0, 0), blur_px))
    assert isinstance(estimate_in_disc(depth_m, object_mask), DepthFailure)
    pose = estimate_in_mask(depth_m, object_mask, object_mask)
    if isinstance(pose, Pose) or (blur_px < 1 and not rim_gap_px):
        assert rim_mask[pose.pixel[::-1]]


def test_floor_of_pot_with_unmeasured_wall_reports_rim_height():
    depth_m = render_heights((RADIUS_PX < 55) * np.where(RADIUS_PX < 50, 0.002, 0.1))
    failure = estimate_in_disc(depth_m, RADIUS_PX < 55)
    assert failure.check is DepthCheck.TRANSPARENT_LID
    assert failure.values["rim_height_mm"] == pytest.approx(100, abs=5)


def render_simulated_scene():
    """Return noise-free depth in metres of a box and a dome on the table."""
    dome_m = np.sqrt(np.maximum(1 - np.hypot(XS - 190, YS - 40) ** 2 / 30**2, 0)) * 0.03
    return np.where(
        SQUARE_RADIUS_PX < 30,
        render_plane_depth(normalize_vector(-0.5, 0.2, 1), 0.6),
        TABLE_M - dome_m,
    )


@pytest.mark.parametrize(("near_m", "far_m"), [(0.01, 50), (0.1, 10), (0.3, 2)])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_normalized_z_buffer_fails_with_its_own_check(near_m, far_m, is_reversed):
    z_buffer = (1 / near_m - 1 / render_simulated_scene()) / (1 / near_m - 1 / far_m)
    z_buffer[:20] = 1  # the far plane
    failure = estimate_in_disc((1 - z_buffer if is_reversed else z_buffer).astype(np.float32))
    assert failure.check is DepthCheck.Z_BUFFER
    assert "z-buffer" in failure.format_message("the part", CENTER_XY)


@pytest.mark.parametrize("background", [-np.inf, -2.0, 0.0])
def test_negative_depth_fails_with_its_own_check(background):
    failure = estimate_in_disc(np.where(YS < 60, background, -render_simulated_scene()))
    assert failure.check is DepthCheck.NEGATIVE_DEPTH
    assert "negate" in failure.format_message("the part", CENTER_XY)


@pytest.mark.parametrize(
    "depth_m",
    [
        render_simulated_scene(),
        np.round(render_simulated_scene(), 3),
        render_heights(0),
        np.where(SQUARE_RADIUS_PX < 30, 0.95, 1.0),
        np.where(SQUARE_RADIUS_PX < 30, TABLE_M, -1),
    ],
    ids=["noise-free", "millimetres", "noisy", "table at 1 m", "invalid pixels are -1"],
)
def test_metric_depth_below_one_meter_is_accepted(depth_m):
    assert isinstance(estimate_in_disc(depth_m.astype(np.float32)), Pose)

"""With an object mask, a pose is on the object and never on background inside that mask."""

import numpy as np
import pytest
from scenes import (
    CAMERA,
    Scene,
    compute_image_rays,
    make_gaussian_heatmap,
    make_ring,
    make_rod,
    normalize_vector,
    project_to_pixel,
    render_plane_depth,
)

from tokag_ros.geometry import surface_pose

CENTER_XY = 100, 110
TABLE_NORMAL = normalize_vector(0.1, 0.4, 1)
TABLE_M = render_plane_depth(TABLE_NORMAL, 0.7)
YS, XS = np.indices(TABLE_M.shape)
RADIUS_PX = np.hypot(XS - CENTER_XY[0], YS - CENTER_XY[1])
BODY = make_rod(np.array([-0.03, -0.01, 0.62]), normalize_vector(0, 1, 0), 0.035, 0.04)
HANDLE = make_ring(
    np.array([0.015, -0.01, 0.61]), normalize_vector(0, 0, 1), radius_m=0.025, tube_radius_m=0.005
)
HANDLE_XY = project_to_pixel(np.array([0.04, -0.01, 0.61]))


def make_box_mask(half_width: int, half_height: int, x: int = CENTER_XY[0]) -> np.ndarray:
    return (abs(XS - x) <= half_width) & (abs(YS - CENTER_XY[1]) <= half_height)


def render_heights(height_m: np.ndarray) -> np.ndarray:
    return TABLE_M - height_m / (compute_image_rays() @ TABLE_NORMAL).reshape(TABLE_M.shape)


def estimate_in_disc(peak_xy, depth_m, object_mask, radius_px=20, seed=0):
    measured_m = Scene(depth_m, np.zeros_like(object_mask)).simulate_depth(
        seed, 0.001, dropout=0.03
    )
    return surface_pose(
        *make_gaussian_heatmap(*peak_xy, radius_px),
        peak_xy,
        measured_m,
        CAMERA,
        object_mask=object_mask,
    )


@pytest.fixture(scope="module")
def mug() -> Scene:
    return Scene.from_shape(lambda points_m: np.minimum(BODY(points_m), HANDLE(points_m)), TABLE_M)


@pytest.mark.parametrize(
    "object_mask", [make_box_mask(30, 45), make_box_mask(4, 45)], ids=["glass", "straw"]
)
@pytest.mark.parametrize(
    "background_m",
    [TABLE_M, np.where(XS + YS < 215, TABLE_M, 1.5), 0.65 + 5e-6 * RADIUS_PX**2],
    ids=["table", "edge", "curved"],
)
def test_transparent_object_gets_no_pose(object_mask, background_m):
    assert not any(
        estimate_in_disc(CENTER_XY, background_m, object_mask, seed=seed) for seed in range(5)
    )


@pytest.mark.parametrize("radius_px", [15, 45])
def test_handle_with_table_depth_gets_no_pose(mug, radius_px):
    assert (
        abs(HANDLE(estimate_in_disc(HANDLE_XY, mug.depth_m, mug.part, radius_px).position_m[None]))
        < 0.005
    )
    assert (
        estimate_in_disc(HANDLE_XY, Scene.from_shape(BODY, TABLE_M).depth_m, mug.part, radius_px)
        is None
    )


@pytest.mark.parametrize("radius_px", [8, 30])
def test_table_in_handle_opening_is_not_selected(mug, radius_px):
    peak_xy = project_to_pixel(np.array([0.021, -0.01, 0.61]))
    filled_mask = mug.part | (np.hypot(XS - peak_xy[0] + 6, YS - peak_xy[1]) < 25)
    pose = estimate_in_disc(peak_xy, mug.depth_m, filled_mask, radius_px)
    assert pose is None if radius_px == 8 else mug.part[pose.pixel[::-1]]


@pytest.mark.parametrize("shift_px", [5, 10, 20, 40])
@pytest.mark.parametrize("direction", [(0, 1), (0, -1), (1, 0), (-1, 0)])
def test_shifted_depth_gives_no_pose_on_table(mug, shift_px, direction):
    offset = tuple(np.multiply(direction, shift_px))
    shifted_mask = np.roll(mug.part, offset, (0, 1))
    depth_m = np.where(shifted_mask, np.roll(mug.depth_m, offset, (0, 1)), TABLE_M)
    for peak_xy in (HANDLE_XY, (70, 100), (45, 100), (70, 60)):
        pose = estimate_in_disc(peak_xy, depth_m, mug.part)
        assert pose is None or shifted_mask[pose.pixel[::-1]]


@pytest.mark.parametrize(
    ("object_mask", "height_m"),
    [
        (make_box_mask(45, 35), 0.005),
        (make_box_mask(60, 5), 0.012),
        (make_box_mask(80, 8), np.where(XS < 60, 0.018, 0.001)),
        (RADIUS_PX < 60, 0.001 + 0.02 * np.clip((RADIUS_PX - 40) / 20, 0, 1)),
        (RADIUS_PX < 55, 0.002 + 0.06 * (RADIUS_PX / 55) ** 4),
        (RADIUS_PX < 55, np.where(RADIUS_PX < 50, 0.015, 0.1)),
    ],
    ids=["booklet", "marker", "knife's blade", "plate", "bowl", "pot with a raised floor"],
)
def test_low_object_gets_pose(object_mask, height_m):
    for seed in range(5):
        pose = estimate_in_disc(
            CENTER_XY, render_heights(object_mask * height_m), object_mask, seed=seed
        )
        assert np.hypot(*np.subtract(pose.pixel, CENTER_XY)) < 4


def test_box_in_row_of_boxes_gets_pose():
    assert estimate_in_disc(
        CENTER_XY, np.where(make_box_mask(200, 40), 0.6, 0.8), make_box_mask(30, 40)
    )


def test_object_filling_image_gets_pose():
    assert estimate_in_disc(CENTER_XY, TABLE_M, np.ones(TABLE_M.shape, bool))


def test_whole_object_gets_pose_unless_hole_crosses_it():
    object_mask = make_box_mask(20, 45)
    # A wedge that is level with the table at its near end and on one side.
    height_m = 0.02 * np.clip((155 - YS) / 30, 0, 1) * np.clip((121 - XS) / 20, 0, 1)
    depth_m = np.where(make_box_mask(6, 6, x=92), 0, render_heights(object_mask * height_m))
    heatmap = make_gaussian_heatmap(*CENTER_XY, 200)[0]
    pose = surface_pose(heatmap, object_mask, CENTER_XY, depth_m, CAMERA, object_mask=object_mask)
    assert np.hypot(*np.subtract(pose.pixel, CENTER_XY)) < 6
    crossed_m = np.where(make_box_mask(20, 7), 0, depth_m)
    assert (
        surface_pose(heatmap, object_mask, CENTER_XY, crossed_m, CAMERA, object_mask=object_mask)
        is None
    )


def test_free_standing_handle_with_eroded_depth_gets_pose():
    handle_mask, body_mask = make_box_mask(12, 45), make_box_mask(30, 80, x=40)
    depth_m = np.where(make_box_mask(9, 45) | body_mask, 0.6, 1.2 + 0.3 * (YS // 20 % 4))
    peak_xy, object_mask = (104, 110), handle_mask | body_mask
    pose = surface_pose(
        make_gaussian_heatmap(*peak_xy, 200)[0],
        handle_mask,
        peak_xy,
        depth_m,
        CAMERA,
        object_mask=object_mask,
    )
    assert pose.position_m[2] == pytest.approx(0.6)


def test_free_standing_handle_with_dilated_depth_gets_pose():
    handle_mask, body_mask = make_box_mask(5, 45), make_box_mask(30, 80, x=40)
    depth_m = np.where(make_box_mask(10, 50) | body_mask, 0.6, 1.2 + 0.3 * (YS // 20 % 4))
    pose = surface_pose(
        make_gaussian_heatmap(*CENTER_XY, 200)[0],
        handle_mask,
        CENTER_XY,
        depth_m,
        CAMERA,
        object_mask=handle_mask | body_mask,
    )
    assert pose.position_m[2] == pytest.approx(0.6)


def test_dilated_object_touching_neighbor_gets_pose():
    object_mask = make_box_mask(25, 50)
    clutter_m = 1.0 + 0.2 * ((XS // 25 + YS // 25) % 2)
    depth_m = np.where(make_box_mask(30, 50) | make_box_mask(30, 6, x=150), 0.7, clutter_m)
    assert estimate_in_disc(CENTER_XY, depth_m, object_mask).position_m[2] == pytest.approx(
        0.7, abs=0.005
    )

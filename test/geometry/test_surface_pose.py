import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import (
    CAMERA,
    Scene,
    compute_angle_deg,
    compute_inward_normal,
    make_gaussian_heatmap,
    make_ring,
    make_rod,
    normalize_vector,
    project_to_pixel,
    render_plane_depth,
)

from tokag_ros.geometry import Camera, Pose, estimate_plane_pose, surface_pose

SEEDS = range(8)
TABLE_NORMAL = normalize_vector(0.1, 0.5, 1)  # inward
TABLE_M = render_plane_depth(TABLE_NORMAL, 0.65)
TABLE_TANGENT = normalize_vector(*np.cross([0, 1, 0], TABLE_NORMAL))
CENTER_M = np.array([0.01, -0.01, 0.6])
RING = make_ring(CENTER_M, TABLE_NORMAL, radius_m=0.025, tube_radius_m=0.008)


@pytest.fixture(scope="module")
def handle() -> Scene:
    return Scene.from_shape(RING, TABLE_M)


def estimate_in_disc(depth_m, peak_xy, radius_px, object_mask=None) -> Pose | None:
    heatmap, mask = make_gaussian_heatmap(*peak_xy, radius_px)
    return surface_pose(heatmap, mask, peak_xy, depth_m, CAMERA, object_mask=object_mask)


def unproject_pixel(depth_m: np.ndarray, x: int, y: int) -> np.ndarray:
    return CAMERA.compute_rays([(x, y)])[0] * depth_m[y, x]


def assert_pose(pose: Pose | None, point_m: np.ndarray, inward_normal: np.ndarray) -> None:
    assert pose is not None
    assert pose.orientation_source == "surface"
    assert np.linalg.norm(pose.position_m - point_m) < 0.005
    assert compute_angle_deg(pose.rotation[:, 2], inward_normal) < 10


def assert_on_ring(pose: Pose | None) -> None:
    assert pose is not None
    assert abs(RING(pose.position_m[None])[0]) < 0.005
    assert np.quantile(np.abs(RING(pose.points_m)), 0.98) < 0.008


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "inward_normal", [normalize_vector(0, 0, 1), TABLE_NORMAL, normalize_vector(-1, 0.7, 1)]
)
def test_noisy_plane_gives_point_and_normal(seed, inward_normal):
    scene = Scene(render_plane_depth(inward_normal, 0.6), np.zeros(TABLE_M.shape, bool))
    pose = estimate_in_disc(scene.simulate_depth(seed), (130, 80), 25)
    assert_pose(pose, unproject_pixel(scene.depth_m, 130, 80), inward_normal)


@pytest.mark.parametrize("radius_m", [0.01, 0.04])
@pytest.mark.parametrize("offset_fraction", [0, 0.5])
@pytest.mark.parametrize("dilation_px", [0, 6])
def test_cylinder_gives_normal_and_principal_axis(radius_m, offset_fraction, dilation_px):
    axis = normalize_vector(1, -0.4, 0.1)
    shape = make_rod(CENTER_M, axis, radius_m, 0.1)
    scene = Scene.from_shape(shape, render_plane_depth(TABLE_NORMAL, 0.72))
    mask = cv2.dilate(scene.part.view(np.uint8), np.ones((2 * dilation_px + 1,) * 2)).view(bool)
    peak_xy = project_to_pixel(CENTER_M + offset_fraction * radius_m * normalize_vector(0.4, 1, 0))
    point_m = unproject_pixel(scene.depth_m, *peak_xy)
    for seed in SEEDS:
        pose = surface_pose(
            mask.astype(np.float32), mask, peak_xy, scene.simulate_depth(seed), CAMERA
        )
        assert_pose(pose, point_m, compute_inward_normal(shape, point_m))
        assert compute_angle_deg(pose.rotation[:, 0], axis) < 10
        assert pose.extent_m[0] == pytest.approx(0.1 + 2 * radius_m, rel=0.15)


@pytest.mark.parametrize("seed", SEEDS)
def test_peak_on_ring_gives_point_and_normal(handle, seed):
    peak_xy = project_to_pixel(CENTER_M + 0.025 * TABLE_TANGENT)
    pose = estimate_in_disc(handle.simulate_depth(seed, noise_m=0.001), peak_xy, 25)
    # This tube's normal changes by 7 degrees per pixel, so it is compared at the pose's pixel.
    inward_normal = compute_inward_normal(RING, unproject_pixel(handle.depth_m, *pose.pixel))
    assert_pose(pose, unproject_pixel(handle.depth_m, *peak_xy), inward_normal)
    assert_on_ring(pose)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mask_radius_px", [30, 45])
def test_peak_in_opening_moves_onto_ring(handle, seed, mask_radius_px):
    peak_xy, depth_m = project_to_pixel(CENTER_M), handle.simulate_depth(seed, noise_m=0.001)
    pose = estimate_in_disc(depth_m, peak_xy, mask_radius_px)
    assert_on_ring(pose)
    x, y = pose.pixel
    assert handle.part[y, x]
    np.testing.assert_allclose(pose.position_m, unproject_pixel(depth_m, x, y))
    point_m = unproject_pixel(handle.depth_m, x, y)
    assert_pose(pose, point_m, compute_inward_normal(RING, point_m))


def test_peak_in_opening_over_clutter_moves_onto_ring():
    blocks_m = np.random.default_rng(0).uniform(0.7, 1.5, (6, 8))
    scene = Scene.from_shape(RING, np.kron(blocks_m, np.ones((30, 30))))
    peak_xy = project_to_pixel(CENTER_M)
    assert_on_ring(estimate_in_disc(scene.simulate_depth(0), peak_xy, 34))


def test_ring_lying_on_table_is_separated_from_it():
    scene = Scene.from_shape(
        RING, render_plane_depth(TABLE_NORMAL, (CENTER_M @ TABLE_NORMAL + 0.008) / TABLE_NORMAL[2])
    )
    peak_xy = project_to_pixel(CENTER_M)
    assert_on_ring(estimate_in_disc(scene.simulate_depth(0, 0.001), peak_xy, 36))


def test_blurred_edge_ramp_is_not_selected(handle):
    depth_m = cv2.GaussianBlur(handle.depth_m, (0, 0), 2)
    peak_xy = project_to_pixel(CENTER_M + 0.036 * TABLE_TANGENT)
    pose = estimate_in_disc(depth_m, peak_xy, 25)
    assert abs(RING(pose.position_m[None])[0]) < 0.005


@pytest.mark.parametrize("invalid_value", [0, np.nan, np.inf])
@pytest.mark.parametrize("offset_m", [0, 0.025])
def test_handle_without_readings_gets_no_pose(handle, invalid_value, offset_m):
    depth_m = Scene(TABLE_M, np.zeros_like(handle.part)).simulate_depth(0)
    depth_m[handle.part] = invalid_value
    peak_xy = project_to_pixel(CENTER_M + offset_m * TABLE_TANGENT)
    assert estimate_in_disc(depth_m, peak_xy, 34) is None


def test_small_hole_at_peak_gives_adjacent_reading():
    depth_m = TABLE_M.copy()
    depth_m[79:82, 128:133] = 0
    pose = estimate_in_disc(depth_m, (130, 80), 25)
    assert_pose(pose, unproject_pixel(TABLE_M, 130, 80), TABLE_NORMAL)
    assert depth_m[pose.pixel[::-1]] > 0


def test_nearer_neighbor_at_mask_boundary_is_excluded(handle):
    peak_xy = project_to_pixel(CENTER_M + 0.025 * TABLE_TANGENT)
    depth_m = handle.simulate_depth(0)
    depth_m[:, peak_xy[0] + 14 :] = 0.45
    assert_on_ring(estimate_in_disc(depth_m, peak_xy, 25))


def test_bowl_floor_level_with_table_is_selected():
    heatmap, mask = make_gaussian_heatmap(100, 110, 50)
    ys, xs = np.ogrid[:180, :240]
    depth_m = np.where(mask, 0.6 - 0.03 * ((xs - 100) ** 2 + (ys - 110) ** 2) / 50**2, 0.6)
    assert surface_pose(heatmap, mask, (100, 110), depth_m, CAMERA).pixel == (100, 110)


@pytest.mark.parametrize("size", [(120, 90), (160, 120), (480, 360)])
def test_depth_at_other_resolution_gives_same_position(handle, size):
    depth_m = cv2.resize(handle.simulate_depth(0), size, interpolation=cv2.INTER_NEAREST_EXACT)
    peak_xy = project_to_pixel(CENTER_M + 0.025 * TABLE_TANGENT)
    pose = estimate_in_disc(depth_m, peak_xy, 25)
    assert np.linalg.norm(pose.position_m - unproject_pixel(handle.depth_m, *peak_xy)) < 0.005


def test_pose_and_points_lie_inside_object_mask(handle):
    object_mask = handle.part.copy()
    object_mask[:, project_to_pixel(CENTER_M)[0] :] = False
    peak_xy = project_to_pixel(CENTER_M + 0.022 * normalize_vector(0.2, 1, 0))
    pose = estimate_in_disc(handle.simulate_depth(0), peak_xy, 25, object_mask)
    assert all(
        object_mask[project_to_pixel(point_m)[::-1]]
        for point_m in [pose.position_m, *pose.points_m]
    )


def test_too_few_points_give_viewing_ray_orientation():
    mask = np.zeros(TABLE_M.shape, bool)
    mask[20:23, 200:203] = True
    pose = surface_pose(mask.astype(np.float32), mask, (201, 21), TABLE_M, CAMERA)
    assert pose.orientation_source == "viewing_ray"
    assert compute_angle_deg(pose.rotation[:, 2], pose.position_m) < 0.01


def test_empty_mask_or_missing_depth_gives_no_pose():
    heatmap, mask = make_gaussian_heatmap(130, 80, 25)
    assert surface_pose(heatmap, np.zeros_like(mask), (130, 80), TABLE_M, CAMERA) is None
    assert surface_pose(heatmap, mask, (130, 80), np.where(mask, 0, TABLE_M), CAMERA) is None


def test_round_part_uses_camera_x_axis():
    pose = estimate_in_disc(np.full(TABLE_M.shape, 0.74), (130, 80), 25)
    np.testing.assert_allclose(pose.rotation, np.eye(3), atol=1e-4)
    np.testing.assert_allclose(pose.position_m, [0.037, -0.037, 0.74], atol=1e-6)


def test_large_part_is_subsampled_through_peak():
    camera = Camera.pinhole(3840, 2160, 3000, 3000, 1920, 1080)
    heatmap, mask = make_gaussian_heatmap(2001, 1003, 800, camera)
    pose = surface_pose(heatmap, mask, (2001, 1003), np.ones(mask.shape, np.float32), camera)
    assert pose.pixel == (2001, 1003)
    assert 2000 < len(pose.points_m) < 10_000
    assert pose.extent_m[0] == pytest.approx(1600 / 3000, rel=0.06)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 40), st.floats(0, 1))
@pytest.mark.filterwarnings("error")
def test_pose_is_masked_reading_with_right_handed_axes(seed, width, height, mask_fraction):
    rng = np.random.default_rng(seed)
    camera = Camera.pinhole(width, height, 50, 50, width / 2, height / 2)
    values = rng.choice([0, np.nan, np.inf, -1, 0.5, 0.5, 0.501, 0.6, 60], 3)
    depth_m = rng.choice(values, (height, width))
    mask = rng.random((height, width)) < mask_fraction
    peak_xy = int(rng.integers(width)), int(rng.integers(height))
    heatmap = rng.random(mask.shape) * (seed % 2)
    object_mask = rng.random(mask.shape) < 0.98 if seed % 3 == 0 else None
    pose = surface_pose(heatmap, mask, peak_xy, depth_m, camera, object_mask=object_mask)
    if pose is not None:
        x, y = pose.pixel
        assert mask[y, x]
        assert 0 < pose.position_m[2] == pytest.approx(depth_m[y, x])
        np.testing.assert_allclose(pose.rotation.T @ pose.rotation, np.eye(3), atol=1e-6)
        assert np.linalg.det(pose.rotation) > 0
        assert pose.rotation[:, 2] @ pose.position_m > 0
        assert pose.rotation[0, 0] > -1e-6


@pytest.mark.parametrize("scale", [1, -3])
def test_plane_pose_is_ray_intersection(scale):
    mask = np.zeros(TABLE_M.shape, bool)
    mask[75:85, 90:170] = True
    pose = estimate_plane_pose(
        mask, (130, 80), scale * np.array([*TABLE_NORMAL, -0.65 * TABLE_NORMAL[2]]), CAMERA
    )
    np.testing.assert_allclose(pose.position_m, unproject_pixel(TABLE_M, 130, 80))
    np.testing.assert_allclose(pose.rotation[:, 2], TABLE_NORMAL)
    assert compute_angle_deg(pose.rotation[:, 0], TABLE_TANGENT) < 3
    assert pose.position_source == "plane"
    assert pose.extent_m[2] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("plane", [(0, 0, 1, 1), (0, 1, 0, -1), (0, 0, 1, 0), (0, 0, 0, 1)])
def test_plane_behind_camera_or_parallel_to_ray_gives_no_pose(plane):
    assert (
        estimate_plane_pose(make_gaussian_heatmap(130, 111, 9)[1], (130, 111), plane, CAMERA)
        is None
    )


@pytest.mark.parametrize(
    "rotation_vector", [(0, 0, 0), (0.3, -1, 2), (np.pi, 0, 0), (0, np.pi, 0), (0, 0, 4)]
)
def test_transform_applies_to_position_points_and_quaternion(rotation_vector):
    pose = estimate_plane_pose(
        make_gaussian_heatmap(100, 110, 9)[1], (100, 110), (0, 0, 1, -2), CAMERA
    )
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = cv2.Rodrigues(np.array(rotation_vector, float))[0], (1, 2, 3)
    transformed = pose.transform(matrix)
    np.testing.assert_allclose(transformed.position_m, (matrix @ [0, 0, 2, 1])[:3])
    np.testing.assert_allclose(transformed.points_m.mean(axis=0), transformed.position_m, atol=1e-4)
    angle_rad = np.linalg.norm(rotation_vector)
    expected = [
        *np.multiply(rotation_vector, np.sin(angle_rad / 2) / (angle_rad or 1)),
        np.cos(angle_rad / 2),
    ]
    assert abs(transformed.quaternion_xyzw @ expected) == pytest.approx(1)


def test_non_finite_rotation_gives_nan_quaternion():
    pose = estimate_in_disc(TABLE_M, (130, 80), 25).transform(np.full((4, 4), np.nan))
    assert np.isnan(pose.quaternion_xyzw).all()

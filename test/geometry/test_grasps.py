"""Grasps on ray-traced shapes, checked against the true shapes, including their occluded sides."""

import dataclasses
from functools import cache

import cv2
import numpy as np
import pytest
from scenes import Scene, Shape, compute_angle_deg, make_rod, render_plane_depth

from tokag_ros.geometry import Camera, Pose, estimate_plane_pose, surface_pose
from tokag_ros.geometry.grasps import (
    APPROACH_DISTANCE_M,
    ApproachCone,
    Grasp,
    GraspSearch,
    Gripper,
    find_grasps,
)

# The image is tall enough to contain the approach, from straight down to nearly level.
CAMERA = Camera.pinhole(240, 380, 330.0, 330.0, 120.0, 230.0)
CROPPED_CAMERA = Camera.pinhole(240, 180, 330.0, 330.0, 120.0, 100.0)
GRIPPER = Gripper()
# The camera is 0.5 m from the origin of the table frame (+Z up), at an elevation of 55 degrees.
SINE, COSINE = np.sin(np.radians(55)), np.cos(np.radians(55))
TO_TABLE = np.eye(4)
TO_TABLE[:3, :3] = [[1, 0, 0], [0, -SINE, COSINE], [0, -COSINE, -SINE]]
TO_TABLE[:3, 3] = -0.5 * TO_TABLE[:3, 2]
X, Y, Z = np.eye(3)


def make_box(center_m: tuple, size_m: tuple) -> Shape:
    def compute_distance(points_m: np.ndarray) -> np.ndarray:
        excess_m = np.abs(points_m - center_m) - np.divide(size_m, 2)
        return np.linalg.norm(excess_m.clip(0), axis=1) + excess_m.max(axis=1).clip(max=0)

    return compute_distance


def make_cylinder(radius_m: float, height_m: float, wall_m: float = np.inf) -> Shape:
    def compute_distance(points_m: np.ndarray) -> np.ndarray:
        radial_m = np.hypot(points_m[:, 0], points_m[:, 1]) - radius_m
        return np.maximum(np.maximum(radial_m, -radial_m - wall_m), points_m[:, 2] - height_m)

    return compute_distance


def compute_handle_distance(points_m: np.ndarray) -> np.ndarray:
    """Return signed distances to the handle on the +X side of a mug of radius 0.04 m."""
    x, y, z = points_m.T
    return np.maximum(np.hypot(np.hypot(x - 0.045, z - 0.05) - 0.028, y) - 0.007, 0.04 - x)


ROD = make_rod(0.014 * Z, Y, 0.014, 0.1)
WALLS = [make_box((side * 0.027, 0, 0.015), (0.02, 0.2, 0.03)) for side in (-1, 1)]
# Each list holds the part, followed by the obstacles.
SHAPES: dict[str, list[Shape]] = {
    "rod": [ROD],
    "rod across the view": [make_rod(0.016 * Z, X, 0.016, 0.12)],
    "mug handle": [compute_handle_distance, make_cylinder(0.04, 0.095, 0.006)],
    "can": [make_cylinder(0.03, 0.1)],
    "box facing the camera": [make_box((0, 0, 0.05), (0.14, 0.05, 0.1))],
    "bowl": [make_cylinder(0.07, 0.05, 0.006)],
    "rod beside a box": [ROD, make_box((0.045, 0.03, 0.03), (0.05, 0.07, 0.06))],
    "rod under a wire": [ROD, make_rod(np.array([0, -0.05, 0.08]), X, 0.0012, 0.3)],
    "pen on a book": [
        make_rod(0.038 * Z, Y, 0.008, 0.1),
        make_box((0, 0, 0.015), (0.13, 0.16, 0.03)),
    ],
    "rod between walls": [ROD, *WALLS],
    "touching rods": [ROD, make_rod(np.array([0.022, -0.04, 0.01]), Y, 0.01, 0.06)],
    "wide box": [make_box((0, 0, 0.025), (0.12, 0.11, 0.05))],
    "wide can": [make_cylinder(0.052, 0.08)],
    "card": [make_box((0, 0, 0), (0.05, 0.08, 0.002))],
}
GRASPABLE_NAMES = list(SHAPES)[:9]
STEEP_APPROACH_NAMES = ["mug handle", "box facing the camera", "pen on a book"]


def transform_to_table(points_m: np.ndarray) -> np.ndarray:
    return points_m @ TO_TABLE[:3, :3].T + TO_TABLE[:3, 3]


@cache
def render_scene(name: str, camera: Camera) -> tuple[Scene, np.ndarray]:
    """Return the scene of all of `SHAPES[name]`, and the mask of the part's visible pixels."""
    table_m = render_plane_depth(-TO_TABLE[2, :3], 0.5, camera)
    layers = [
        Scene.from_shape(lambda xyz, shape=shape: shape(transform_to_table(xyz)), table_m, camera)
        for shape in SHAPES[name]
    ]
    depth_m = np.min([layer.depth_m for layer in layers], axis=0)
    return Scene(depth_m, depth_m < table_m), layers[0].part & (layers[0].depth_m == depth_m)


def estimate_pose(part_mask: np.ndarray, depth_m: np.ndarray, camera: Camera = CAMERA) -> Pose:
    peak_xy = cv2.minMaxLoc(cv2.distanceTransform(part_mask.view(np.uint8), cv2.DIST_L2, 3))[3]
    pose = surface_pose(part_mask.astype(np.float32), part_mask, peak_xy, depth_m, camera)
    assert pose is not None
    return pose


def search_grasps(
    name: str,
    depth_m: np.ndarray | None = None,
    heatmap: np.ndarray | None = None,
    camera: Camera = CAMERA,
    gripper: Gripper = GRIPPER,
    count: int = 5,
    **options,
) -> GraspSearch:
    """`depth_m` defaults to the scene's depth with noise, and `heatmap` to the part's mask."""
    scene, part_mask = render_scene(name, camera)
    depth_m = scene.simulate_depth(0, noise_m=0.001, dropout=0.02) if depth_m is None else depth_m
    heatmap = part_mask.astype(np.float32) if heatmap is None else heatmap
    pose = estimate_pose(part_mask, scene.depth_m, camera)
    return find_grasps(pose, heatmap, depth_m, camera, gripper, count, **options)


def sample_box(box_m: np.ndarray, grasp: Grasp, spacing_m: float = 0.002) -> np.ndarray:
    """Return points in the camera's frame that fill `box_m` [2, 3], given in the grasp's frame."""
    axes = [np.linspace(low, high, int(abs(high - low) / spacing_m) + 2) for low, high in box_m.T]
    points_m = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    return points_m @ grasp.rotation.T + grasp.position_m


def sample_between_fingers(grasp: Grasp, gripper: Gripper = GRIPPER) -> np.ndarray:
    """Return points in the table frame that fill the volume between the open fingers."""
    corner_m = gripper.get_finger_box(grasp.width_m)[0]
    return transform_to_table(sample_box(corner_m * [[1, -1, 1], [-1, 1, 0]], grasp))


def get_swept_palm_box(gripper: Gripper) -> np.ndarray:
    return gripper.get_palm_box() - [[0, 0, APPROACH_DISTANCE_M], [0, 0, 0]]


def assert_valid_grasps(name: str, search: GraspSearch, gripper: Gripper = GRIPPER) -> None:
    """Assert that there are grasps, and that each closes on the part without a collision."""
    assert search.grasps, search.why_none
    assert search.why_none == ""
    for grasp in search.grasps:
        assert 0 < grasp.width_m <= gripper.opening_m
        finger_m = gripper.get_finger_box(grasp.width_m)
        boxes_m = finger_m, finger_m * [1, -1, 1], get_swept_palm_box(gripper)
        swept_m = transform_to_table(np.vstack([sample_box(box_m, grasp) for box_m in boxes_m]))
        assert swept_m[:, 2].min() > 0
        assert all(shape(swept_m).min() > 0 for shape in SHAPES[name])
        assert (SHAPES[name][0](sample_between_fingers(grasp, gripper)) < 0).sum() > 50


@pytest.mark.parametrize("name", GRASPABLE_NAMES)
def test_grasps_close_on_part_without_collision(name: str) -> None:
    assert_valid_grasps(name, search_grasps(name))


def is_approach_in_image(grasp: Grasp, camera: Camera) -> bool:
    pixels_xy = camera.project(sample_box(get_swept_palm_box(GRIPPER), grasp, spacing_m=1))
    return bool(((pixels_xy > -0.5) & (pixels_xy < (camera.width, camera.height))).all())


@pytest.mark.parametrize(
    "name", [name for name in GRASPABLE_NAMES if name not in STEEP_APPROACH_NAMES]
)
def test_cropped_image_gives_grasps_whose_approach_is_in_view(name: str) -> None:
    search = search_grasps(name, camera=CROPPED_CAMERA)
    assert_valid_grasps(name, search)
    assert all(is_approach_in_image(grasp, CROPPED_CAMERA) for grasp in search.grasps)


@pytest.mark.parametrize("name", STEEP_APPROACH_NAMES)
def test_cropped_image_gives_no_grasp_if_every_approach_leaves_it(name: str) -> None:
    uncropped_grasps = search_grasps(name, count=50).grasps
    assert uncropped_grasps
    assert not any(is_approach_in_image(grasp, CROPPED_CAMERA) for grasp in uncropped_grasps)
    search = search_grasps(name, camera=CROPPED_CAMERA)
    assert search.grasps == ()
    assert "no room for the gripper inside the image" in search.why_none


@pytest.mark.parametrize(
    ("name", "expected_axis"), [("rod", X), ("mug handle", Y), ("box facing the camera", Y)]
)
def test_best_grasp_closes_across_part(name: str, expected_axis: np.ndarray) -> None:
    closing_axis = search_grasps(name).grasps[0].transform(TO_TABLE).rotation[:, 1]
    assert min(compute_angle_deg(closing_axis, sign * expected_axis) for sign in (1, -1)) < 20


def test_grasps_are_ranked_distinct_and_deterministic() -> None:
    grasps = search_grasps("rod", count=8).grasps
    scores = [grasp.score for grasp in grasps]
    assert len(grasps) == 8
    assert scores == sorted(scores, reverse=True)
    assert 0 < scores[-1] <= scores[0] <= 1
    for index, grasp in enumerate(grasps):
        assert grasp.rotation.T @ grasp.rotation == pytest.approx(np.eye(3), abs=1e-5)
        assert np.linalg.det(grasp.rotation) > 0
        for other in grasps[:index]:
            is_rotated = np.abs((grasp.rotation * other.rotation).sum(axis=0)).min() < 0.9
            assert is_rotated or np.linalg.norm(grasp.position_m - other.position_m) >= 0.015
    (best,) = search_grasps("rod", count=1).grasps
    assert np.array_equal(best.position_m, grasps[0].position_m)


@pytest.mark.parametrize("side", [-1, 1])
def test_best_grasp_is_at_heatmap_peak(side: int) -> None:
    name, offsets_px = "rod across the view", np.arange(CAMERA.width) - CAMERA.cx
    heatmap = render_scene(name, CAMERA)[1] * np.exp(-(((offsets_px - 28 * side) / 15) ** 2))
    best = search_grasps(name, heatmap=heatmap).grasps[0].transform(TO_TABLE)
    assert best.position_m[0] == pytest.approx(0.04 * side, abs=0.015)


@pytest.mark.parametrize(
    ("name", "expected_reason"),
    [
        ("wide box", "too wide"),
        ("wide can", "too wide"),
        ("rod between walls", "no room"),
        ("card", "no room"),
    ],
)
def test_search_without_grasps_gives_reason(name: str, expected_reason: str) -> None:
    search = search_grasps(name)
    assert search.grasps == ()
    assert expected_reason in search.why_none


def test_gripper_dimensions_determine_which_parts_fit() -> None:
    large = Gripper(opening_m=0.14, finger_length_m=0.07)
    assert_valid_grasps("wide can", search_grasps("wide can", gripper=large), large)
    assert "opening of 20 mm" in search_grasps("rod", gripper=Gripper(opening_m=0.02)).why_none


@pytest.mark.parametrize("missing_value", [0, np.nan, np.inf])
def test_part_surrounded_by_missing_depth_gets_no_grasp(missing_value: float) -> None:
    scene, part_mask = render_scene("rod", CAMERA)
    dilated = cv2.dilate(part_mask.view(np.uint8), np.ones((61, 61), np.uint8)).view(bool)
    search = search_grasps("rod", np.where(dilated & ~part_mask, missing_value, scene.depth_m))
    assert search.grasps == ()
    assert "too little depth" in search.why_none


def test_grasps_avoid_obstacle_without_depth() -> None:
    scene, part_mask = render_scene("rod beside a box", CAMERA)
    depth_m = np.where(scene.part & ~part_mask, 0, scene.depth_m)
    assert_valid_grasps("rod beside a box", search_grasps("rod beside a box", depth_m))


def test_patch_of_wide_face_is_reported_too_wide() -> None:
    scene, _ = render_scene("wide box", CAMERA)
    patch_mask = np.zeros_like(scene.part)
    patch_mask[200:220, 110:130] = True
    pose = estimate_pose(patch_mask, scene.depth_m)
    search = find_grasps(pose, patch_mask.astype(float), scene.depth_m, CAMERA, GRIPPER, 5)
    assert search.grasps == ()
    assert "too wide" in search.why_none


def test_object_mask_keeps_touching_obstacle_from_between_fingers() -> None:
    name = "touching rods"
    scene, part_mask = render_scene(name, CAMERA)
    search = search_grasps(name, scene.depth_m, count=20, object_mask=part_mask)
    assert_valid_grasps(name, search)
    assert all(SHAPES[name][1](sample_between_fingers(grasp)).min() > 0 for grasp in search.grasps)


def test_part_without_support_plane_gets_grasps() -> None:
    scene, part_mask = render_scene("rod", CAMERA)
    search = search_grasps("rod", np.where(part_mask, scene.depth_m, 3.0))
    assert search.grasps
    for grasp in search.grasps:
        assert abs(grasp.transform(TO_TABLE).position_m[0]) < 0.015


def test_depth_at_half_resolution_gives_valid_grasps() -> None:
    depth_m = render_scene("rod", CAMERA)[0].depth_m[1::2, 1::2]
    assert_valid_grasps("rod", search_grasps("rod", depth_m))


@pytest.mark.parametrize(
    ("model", "coefficients"), [("plumb_bob", (-0.3, 0.1)), ("equidistant", (0.05,))]
)
def test_distorted_camera_gives_valid_grasps(model: str, coefficients: tuple) -> None:
    camera = dataclasses.replace(CAMERA, distortion_model=model, distortion=coefficients)
    assert_valid_grasps("rod beside a box", search_grasps("rod beside a box", camera=camera))


def test_pose_from_plane_gets_no_grasp() -> None:
    scene, part_mask = render_scene("rod", CAMERA)
    pose = estimate_plane_pose(part_mask, (120, 225), [0, 0, 1, -0.5], CAMERA)
    search = find_grasps(pose, part_mask, scene.depth_m, CAMERA, GRIPPER, 1)
    assert "too little depth" in search.why_none


def test_depth_without_readings_gets_no_grasp() -> None:
    assert "too little depth" in search_grasps("rod", np.zeros((380, 240), np.float32)).why_none


def test_count_below_one_raises() -> None:
    with pytest.raises(ValueError, match="at least 1"):
        search_grasps("rod", count=0)


def test_fingertips_just_above_own_object_lower_score() -> None:
    scene, pen_mask = render_scene("pen on a book", CAMERA)
    beside, above = (
        search_grasps("pen on a book", scene.depth_m, count=1, object_mask=mask).grasps[0]
        for mask in (pen_mask, scene.part)
    )
    assert 0 < above.score < beside.score / 2


def make_cone(table_direction: tuple, max_angle_deg: float) -> ApproachCone:
    return ApproachCone.parse(table_direction @ TO_TABLE[:3, :3], np.radians(max_angle_deg))


@pytest.mark.parametrize(
    ("direction", "max_angle_deg"),
    [((0, 0, -1), 1), ((0, 1, -1), 30), ((0.3, 1, -0.6), 2), ((0, 1, 0), 10)],
    ids=["down", "slanted", "between the sampled orientations", "level"],
)
def test_grasps_approach_within_requested_cone(direction: tuple, max_angle_deg: float) -> None:
    search = search_grasps("can", approach=make_cone(direction, max_angle_deg))
    assert_valid_grasps("can", search)
    for grasp in search.grasps:
        approach = TO_TABLE[:3, :3] @ grasp.rotation[:, 2]
        assert np.degrees(np.arccos(min(approach @ direction / np.linalg.norm(direction), 1))) <= (
            max_angle_deg + 0.05
        )


@pytest.mark.parametrize("direction", [(0, 0, 1), (0, -1, 0), (0, 1, 0)])
def test_infeasible_approach_is_named_as_the_cause(direction: tuple) -> None:
    search = search_grasps("rod", approach=make_cone(direction, 15))
    assert not search.grasps and "max_approach_angle=0.26" in search.why_none


def test_constraints_are_not_blamed_for_part_that_is_too_wide() -> None:
    avoided_mask = render_scene("wide can", CAMERA)[1]
    search = search_grasps("wide can", approach=make_cone((0, 0, 1), 15), avoided_mask=avoided_mask)
    assert "too wide" in search.why_none


@pytest.mark.parametrize("has_readings", [True, False])
@pytest.mark.parametrize("side", [-1, 1])
def test_gripper_stays_clear_of_avoided_half_of_rod(side: int, has_readings: bool) -> None:
    scene, rod_mask = render_scene("rod across the view", CAMERA)
    avoided_mask = rod_mask & (side * (np.arange(CAMERA.width) - CAMERA.cx) > 0)
    depth_m = np.where(avoided_mask & (not has_readings), 0, scene.depth_m)
    search = search_grasps("rod across the view", depth_m, avoided_mask=avoided_mask)
    assert_valid_grasps("rod across the view", search)
    for grasp in search.grasps:
        points_m = sample_between_fingers(grasp)
        assert (side * points_m[SHAPES["rod across the view"][0](points_m) < 0, 0]).max() < -0.008


def test_avoided_part_is_named_as_the_cause() -> None:
    search = search_grasps("rod", avoided_mask=render_scene("rod", CAMERA)[1])
    assert not search.grasps and "avoid_parts" in search.why_none

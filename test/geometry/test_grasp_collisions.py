"""Grasps among obstacles with and without depth readings, against the obstacles' true shapes."""

import dataclasses

import numpy as np
import pytest
from obstacle_scenes import (
    GRIPPER,
    VGA_CAMERA,
    ObstacleScene,
    get_rays,
    make_box,
    make_camera_pose,
    sample_obstacle_scene,
)

from tokag_ros.geometry import Camera, surface_pose
from tokag_ros.geometry.grasps import find_grasps

BAR = make_box((0, 0, 0.02), (0.03, 0.1, 0.04))
BAR_ACROSS_VIEW = make_box((0, 0, 0.02), (0.1, 0.03, 0.04))


def assert_no_collision(scene: ObstacleScene) -> int:
    """Check up to five grasps, and return their count."""
    search = scene.search_grasps(5)
    assert search is not None
    assert [scene.find_collisions(grasp) for grasp in search.grasps] == [[]] * len(search.grasps)
    return len(search.grasps)


def test_best_grasp_hits_nothing_in_random_scenes() -> None:
    scenes = [sample_obstacle_scene(seed) for seed in range(60)]
    searches = [(scene, scene.search_grasps()) for scene in scenes]
    offered = [(scene, search.grasps[0]) for scene, search in searches if search and search.grasps]
    assert [scene.seed for scene, grasp in offered if scene.find_collisions(grasp)] == []
    assert len(offered) >= 0.6 * len(scenes)


@pytest.mark.parametrize("elevation_deg", [70, 80, 88])
def test_grasps_avoid_knob_without_depth_on_part(elevation_deg: float) -> None:
    knob = make_box((0, 0, 0.075), (0.016, 0.016, 0.07), has_depth=False)
    assert assert_no_collision(ObstacleScene(BAR, [knob], make_camera_pose(elevation_deg, 0.55)))


@pytest.mark.parametrize("elevation_deg", [60, 88])
@pytest.mark.parametrize("yaw", [0, np.pi / 2])
def test_grasps_avoid_cable_without_depth_above_part(elevation_deg: float, yaw: float) -> None:
    cable = make_box((0, 0, 0.12), (0.6, 0.006, 0.006), yaw, has_depth=False)
    assert_no_collision(ObstacleScene(BAR, [cable], make_camera_pose(elevation_deg, 0.55)))


def test_grasps_avoid_post_without_depth_along_line_of_sight() -> None:
    post = make_box((-0.045, 0, 0.11), (0.016, 0.016, 0.22), has_depth=False)
    assert_no_collision(ObstacleScene(BAR, [post], make_camera_pose(86, 0.38)))


@pytest.mark.parametrize("elevation_deg", [25, 30])
def test_approach_outside_image_is_refused_with_reason(elevation_deg: float) -> None:
    shelf = make_box((0, 0.07, 0.17), (1.5, 0.26, 0.02))
    scene = ObstacleScene(BAR_ACROSS_VIEW, [shelf], make_camera_pose(elevation_deg, 0.35))
    assert_no_collision(scene)
    search = scene.search_grasps()
    assert search.grasps or "inside the image" in search.why_none


def test_shorter_approach_fits_in_the_image_of_a_near_camera() -> None:
    scene = ObstacleScene(BAR, [], make_camera_pose(88, 0.26))
    assert "inside the image" in scene.search_grasps().why_none
    gripper = dataclasses.replace(GRIPPER, approach_distance_m=0.05)
    assert assert_no_collision(dataclasses.replace(scene, gripper=gripper))


@pytest.mark.parametrize("baseline_m", [0.05, 0.095])
@pytest.mark.parametrize("elevation_deg", [50, 85])
def test_occlusion_shadow_does_not_lower_score_much(
    baseline_m: float, elevation_deg: float
) -> None:
    scene = ObstacleScene(BAR, [], make_camera_pose(elevation_deg, 0.55))
    (expected,) = scene.search_grasps().grasps
    (actual,) = dataclasses.replace(scene, baseline_m=baseline_m).search_grasps().grasps
    assert actual.score > 0.6 * expected.score


def test_far_finger_avoids_top_face_at_grazing_angle() -> None:
    part = make_box((0, 0, 0.0135), (0.16, 0.045, 0.027), np.radians(132))
    assert assert_no_collision(ObstacleScene(part, [], make_camera_pose(17, 0.76), VGA_CAMERA))


def render_bar(scene: ObstacleScene) -> tuple:
    """Return the pose, mask and depth of a part at the image's center."""
    depth_m, labels = scene.render()
    mask = labels == 0
    peak_xy = int(scene.camera.cx), int(scene.camera.cy)
    return (
        surface_pose(mask.astype(np.float32), mask, peak_xy, depth_m, scene.camera),
        mask,
        depth_m,
    )


def test_small_holes_block_grasp_unless_inside_object_mask() -> None:
    tile = make_box((0, 0, 0.007), (0.045, 0.045, 0.014))
    scene = ObstacleScene(tile, [], make_camera_pose(88, 0.55))
    pose, mask, depth_m = render_bar(scene)
    rows, cols = np.indices(mask.shape)
    depth_m[mask & (rows % 8 < 4) & (cols % 8 < 4)] = 0
    outside, inside = (
        find_grasps(pose, mask, depth_m, scene.camera, GRIPPER, 1, object_mask=object_mask)
        for object_mask in (mask & (depth_m != 0), mask)
    )
    assert inside.grasps
    assert not outside.grasps and "too little depth" in outside.why_none


def test_grasps_avoid_transparent_body_that_only_object_mask_shows() -> None:
    body = make_box((0.03, 0.06, 0.06), (0.14, 0.06, 0.12))
    handle = make_box((0, -0.02, 0.02), (0.03, 0.1, 0.04))
    scene = ObstacleScene(handle, [body], make_camera_pose(80, 0.6))
    pose, mask, depth_m = render_bar(dataclasses.replace(scene, obstacles=[]))
    object_mask = scene.render()[1] != 1
    heatmap = mask * np.linspace(1, 0, len(mask))[:, None] ** 8  # highest next to the body
    search = find_grasps(pose, heatmap, depth_m, scene.camera, GRIPPER, 5, object_mask=object_mask)
    assert search.grasps
    assert not any(scene.find_collisions(grasp) for grasp in search.grasps)


def test_grasps_avoid_cable_without_depth_in_front_of_table_at_grazing_angle() -> None:
    part = make_box((0, 0, 0.035), (0.1, 0.033, 0.07), np.radians(124))
    cable = make_box((0, 0, 0.176), (0.25, 0.007, 0.007), has_depth=False)
    assert_no_collision(ObstacleScene(part, [cable], make_camera_pose(24, 0.67)))


def test_fingers_do_not_close_on_excluded_mask() -> None:
    scene = ObstacleScene(BAR_ACROSS_VIEW, [], make_camera_pose(80, 0.55))
    pose, mask, depth_m = render_bar(scene)
    excluded = mask & (np.arange(scene.camera.width) > scene.camera.cx - 5)
    search = find_grasps(pose, mask, depth_m, scene.camera, GRIPPER, 20, excluded_mask=excluded)
    assert search.grasps
    assert max(grasp.position_m[0] for grasp in search.grasps) < -0.005


def test_fingers_do_not_close_on_depth_smeared_from_nearer_object() -> None:
    """A box that is too wide has a false bump on its edge, beside an object 8 cm nearer."""
    rows, cols = np.mgrid[:480, :640]
    mask = (abs(rows - 240) < 90) & (abs(cols - 230) < 90)
    bump_m = 0.03 * np.exp(-((rows - 240) ** 2 + (cols - 317) ** 2) / (2 * 8**2))
    depth_m = np.where(mask, 0.7 - bump_m, 0.8).astype(np.float32)
    depth_m[237:244, 320:334] = 0.62
    heatmap = mask.astype(np.float32)
    pose = surface_pose(heatmap, mask, (270, 240), depth_m, VGA_CAMERA, object_mask=mask)
    assert not find_grasps(pose, heatmap, depth_m, VGA_CAMERA, GRIPPER, 1, object_mask=mask).grasps


def search_with_depth(scene: ObstacleScene, depth_m: np.ndarray, count: int = 5) -> tuple:
    """Return the grasps on `scene` if the camera measures `depth_m`."""
    pose, mask, _ = render_bar(scene)
    return find_grasps(pose, mask, depth_m, scene.camera, GRIPPER, count, object_mask=mask).grasps


def test_far_finger_avoids_unmeasured_end_of_top_face() -> None:
    part = make_box((0, 0.03, 0.017), (0.12, 0.078, 0.034))
    scene = ObstacleScene(part, [], make_camera_pose(25, 0.8), VGA_CAMERA)
    depth_m, labels = scene.render()
    rays_y = (get_rays(VGA_CAMERA) @ scene.camera_to_table[1, :3]).reshape(depth_m.shape)
    depth_m[(labels == 0) & (rays_y * depth_m + scene.camera_to_table[1, 3] > 0.039)] = 0
    assert not any(scene.find_collisions(grasp) for grasp in search_with_depth(scene, depth_m))


def test_dropouts_enlarged_by_registration_do_not_block_grasp() -> None:
    camera = Camera.pinhole(640, 480, 1200.0, 1200.0, 319.5, 239.5)
    scene = ObstacleScene(BAR_ACROSS_VIEW, [], make_camera_pose(88, 0.7), camera)
    depth_m = scene.render()[0]
    rows, cols = np.indices(depth_m.shape)
    depth_m[(rows % 40 < 6) & (cols % 40 < 6)] = 0  # 3 x 3 pixels of the sensor
    (grasp,) = search_with_depth(scene, depth_m, count=1)
    assert grasp.score > 0.1 and not scene.find_collisions(grasp)

"""Checks of existing grasps against a later depth image, in the camera's optical frame."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.geometry.camera import Camera
from tokag_ros.geometry.grasps.candidates import MIN_GAP_M, SEARCH_RADIUS_M, GraspCandidates
from tokag_ros.geometry.grasps.collision import CollisionChecker, make_lattice
from tokag_ros.geometry.grasps.gripper import Grasp, Gripper
from tokag_ros.geometry.grasps.workspace import FAR_M, FreeSpace, RayGrid, build_workspace
from tokag_ros.geometry.pose import Pose


@dataclass(frozen=True)
class ValidationParameters:
    """Chosen by hand."""

    penetration_m: float = 0.003  # a reading less deep in the gripper may be noise
    min_obstacle_point_count: int = 4  # fewer may be flying pixels
    min_obstacle_area_m2: float = 25e-6  # so may a smaller area, near the camera
    lattice_spacing_m: float = 0.01  # of the gripper's points that an earlier view must show free


_PARAMETERS = ValidationParameters()


class EarlierView:
    """The free space in a depth image, for the parts of a later grasp that are out of view."""

    def __init__(self, depth_m: FloatArray, camera: Camera, range_m: float) -> None:
        """`depth_m` is as for `find_grasps`, and `range_m` is the distance of the part in it."""
        size = camera.width, camera.height
        depth_m = cv2.resize(
            np.nan_to_num(depth_m, posinf=0), size, interpolation=cv2.INTER_NEAREST
        )
        # An isolated dropout is noise. Erosion keeps an obstacle between two points of the lattice.
        depth_m = np.where(depth_m > 0, depth_m, cv2.medianBlur(depth_m, 3))
        width_px = 2 * math.ceil(_PARAMETERS.lattice_spacing_m * camera.fx / range_m) + 1
        self._free_depth_m = cv2.erode(depth_m, np.ones((width_px, width_px), np.uint8))
        self._camera = camera

    def is_free(self, points_m: FloatArray) -> bool:
        """Whether all `points_m` [N, 3], in this view's frame, are in front of its readings."""
        pixels_xy = self._camera.project(points_m)
        if not _is_in_image(pixels_xy, self._camera).all():
            return False
        columns, rows = np.rint(pixels_xy).astype(int).T
        return bool((points_m[:, 2] < self._free_depth_m[rows, columns]).all())


def check_free_space(
    grasps: Sequence[Grasp],
    pose: Pose,
    depth_m: FloatArray,
    camera: Camera,
    gripper: Gripper,
    object_mask: Mask | None,
    earlier: tuple[EarlierView, FloatArray] | None = None,
) -> list[bool]:
    """Return whether each of `grasps`, of which there is at least one, lies in known free space.

    This is the collision check of `find_grasps`, whose arguments these are. With `earlier`, a view
    and the transform [4, 4] to its optical frame, that view decides the space outside the image.
    """
    grid = RayGrid.from_sphere(pose.position_m, SEARCH_RADIUS_M + gripper.reach_m, camera)
    workspace = build_workspace(pose, depth_m, grid, object_mask, None)
    free_space = workspace.free_space
    if earlier is not None:
        free_depth_m = np.where(grid.in_image, free_space.depth_m, np.float32(FAR_M))
        free_space = FreeSpace(free_depth_m, free_space.is_unexplained & grid.in_image)
    checker, count = CollisionChecker(workspace, gripper, free_space), len(grasps)
    rotations = np.array([grasp.rotation for grasp in grasps], np.float32)
    candidates = GraspCandidates(
        np.array([grasp.position_m for grasp in grasps], np.float32),
        rotations,
        thickness_m=np.array([grasp.width_m for grasp in grasps]) - 2 * MIN_GAP_M - 1e-6,
        side_clearance_m=np.full((count, 2), 1.5 * MIN_GAP_M),  # only the given opening is tried
        insertion_depth_m=np.zeros(count),
        contact_quality=np.ones(count),
    )
    fits = checker.fit_fingers(candidates)
    is_free = (fits.clearance > 0) & checker.check_palm_corners(fits.position_m, rotations)
    if earlier is not None:
        view, to_earlier = earlier
        for index in np.flatnonzero(is_free).tolist():
            points_m = _sample_swept_volume(grasps[index], gripper)
            outside_m = points_m[~_is_in_image(camera.project(points_m), camera)]
            is_free[index] = view.is_free(outside_m @ to_earlier[:3, :3].T + to_earlier[:3, 3])
    return [
        bool(is_candidate) and checker.find_blocking_cells(position_m, rotation)[1] > 0
        for is_candidate, position_m, rotation in zip(
            is_free, fits.position_m, rotations, strict=True
        )
    ]


def is_obstructed(grasp: Grasp, points_m: FloatArray, spacing_rad: float, gripper: Gripper) -> bool:
    """Whether `points_m` [N, 3] show something in the open fingers, the palm or their approach.

    The points are depth readings `spacing_rad` apart. Unlike `check_free_space`, this counts
    unobserved space as free.
    """
    local_m = (points_m - grasp.position_m) @ grasp.rotation
    local_m[:, 1] = np.abs(local_m[:, 1])  # the fingers are symmetric
    is_obstacle = np.zeros(len(points_m), bool)
    for low_m, high_m in (gripper.get_finger_box(grasp.width_m), gripper.get_swept_palm_box()):
        margins_m = np.minimum(_PARAMETERS.penetration_m, (high_m - low_m) / 3)
        is_inside = (local_m > low_m + margins_m) & (local_m < high_m - margins_m)
        is_obstacle |= is_inside.all(axis=1)
    areas_m2 = np.square(spacing_rad * points_m[is_obstacle, 2])
    return bool(
        len(areas_m2) >= _PARAMETERS.min_obstacle_point_count
        and areas_m2.sum() >= _PARAMETERS.min_obstacle_area_m2
    )


def _sample_swept_volume(grasp: Grasp, gripper: Gripper) -> FloatArray:
    """Return [N, 3] points that fill the open fingers, the palm and their approach."""
    finger_m, palm_m = (
        make_lattice(box_m, _PARAMETERS.lattice_spacing_m).reshape(-1, 3)
        for box_m in (gripper.get_finger_box(grasp.width_m), gripper.get_swept_palm_box())
    )
    return (
        np.vstack([finger_m, finger_m * (1, -1, 1), palm_m]) @ grasp.rotation.T + grasp.position_m
    )


def _is_in_image(pixels_xy: FloatArray, camera: Camera) -> Mask:
    return ((pixels_xy >= 0) & (pixels_xy <= (camera.width - 1, camera.height - 1))).all(axis=1)

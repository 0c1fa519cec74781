"""Grasps that move with a tracked part, and are checked against each frame's depth."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass

import numpy as np

from tokag_ros.arrays import FloatArray
from tokag_ros.core.errors import Status
from tokag_ros.core.observation import Observation
from tokag_ros.core.request import Query
from tokag_ros.core.result import Result
from tokag_ros.core.settings import Settings
from tokag_ros.following.motion import RgbdFrame
from tokag_ros.following.prediction import PartMotion, is_within_tolerance
from tokag_ros.geometry import Camera
from tokag_ros.geometry.camera import compute_grid_rays
from tokag_ros.geometry.grasps import (
    ApproachCone,
    Grasp,
    GraspSearch,
    Gripper,
    compute_gripper_edges,
    find_grasps,
)
from tokag_ros.geometry.grasps.validation import EarlierView, check_free_space, is_obstructed


@dataclass(frozen=True)
class GraspTrackParameters:
    """Chosen by hand."""

    search_period_s: float = 0.5  # while no grasp is feasible
    sample_spacing_rad: float = 0.006  # of the depth readings that can obstruct a grasp
    obstacle_radius_m: float = 0.3  # around the part; it contains the gripper and its approach


PARAMETERS = GraspTrackParameters()
_NO_DEPTH = "Grasps need a depth image, with its calibration, and range_source set to depth."
_OBSTRUCTED = "The depth image shows an obstacle in the fingers, palm or approach of every grasp."
_OUTSIDE_APPROACH = "The part has turned, so no grasp is within max_approach_angle of approach."
_NO_POSE = "The grounding had no pose to search for grasps at. Send a new goal."
_NOT_FREE = "The part has moved, and the space for its grasps is not observed to be free."


class GraspTrack:
    """The grasps on the part that has `motion`. With `query`, it searches when none is feasible.

    A wrist camera passes through a grasp's approach, and cannot see that it is free. So space that
    was observed to be free stays free until the part moves, or until a reading lies in it.
    """

    def __init__(self, motion: PartMotion, query: Query | None) -> None:
        self._motion, self._approach = motion, query.approach if query else None
        # A search could not leave `avoid_parts` free, as they are not tracked.
        self._search_count = query.grasps if query and not query.avoid_parts else 0
        self._next_search_s = -math.inf
        self._grasps: list[Grasp] = []  # in the part's frame
        self._free_grasps: list[Grasp] = []  # those that had free space at `_checked_to_fixed`
        self._checked_to_fixed = motion.to_fixed
        self._why_none = _NO_POSE
        # The frame of the search that found the grasps, and its camera pose:
        self._search_view: tuple[EarlierView, FloatArray] | None = None

    def set_grasps(
        self,
        search: GraspSearch,
        observation: Observation,
        settings: Settings,
        camera_pose: FloatArray | None,
    ) -> None:
        """Continue with the grasps of `search`, which ran on `observation`, if it has any."""
        self._why_none = search.why_none or _NOT_FREE
        if search.grasps:
            to_part = np.linalg.inv(self._motion.compute_optical_transform(camera_pose))
            self._grasps = self._free_grasps = [grasp.transform(to_part) for grasp in search.grasps]
            self._checked_to_fixed, self._search_view = self._motion.to_fixed, None
            if camera_pose is not None and observation.camera and observation.depth_m is not None:
                depth_m, range_m = (
                    observation.get_valid_depth_m(settings),
                    search.grasps[0].position_m[2],
                )
                self._search_view = EarlierView(depth_m, observation.camera, range_m), camera_pose

    def add_grasps(
        self,
        result: Result,
        observation: Observation,
        settings: Settings,
        frame: RgbdFrame,
        camera_pose: FloatArray | None,
    ) -> Result:
        """Return the OK or PREDICTED `result` for `observation`, with its feasible grasps."""
        region, camera, gripper = result.regions[0], observation.camera, settings.gripper
        if camera is None or region.pose is None or region.pose.position_source != "depth":
            return dataclasses.replace(result, why_no_grasp=_NO_DEPTH)
        to_optical = self._motion.compute_optical_transform(camera_pose)
        approach = self._approach
        if approach is not None and camera_pose is not None:
            direction = approach.direction @ camera_pose[:3, :3]
            approach = dataclasses.replace(approach, direction=tuple(direction.tolist()))
        if result.status is Status.OK and self._grasps and self._has_moved:
            earlier = None
            if self._search_view is not None and camera_pose is not None:
                view, view_pose = self._search_view
                earlier = view, np.linalg.inv(view_pose) @ camera_pose
            is_free = check_free_space(
                [grasp.transform(to_optical) for grasp in self._grasps],
                region.pose,
                observation.get_valid_depth_m(settings),
                camera,
                gripper,
                result.object_mask,
                earlier,
            )
            if any(is_free):
                self._free_grasps = list(itertools.compress(self._grasps, is_free))
                self._checked_to_fixed = self._motion.to_fixed

        grasps: tuple[Grasp, ...] = ()
        why_none = self._why_none
        if self._free_grasps and not self._has_moved:
            points_m = _sample_points(frame, camera, region.pose.position_m)
            if space := observation.build_target_space(settings):
                # The approaching gripper lies in the volume of its own grasp.
                points_m = points_m[~space.is_in_robot(points_m)]
            grasps, why_none = _select_feasible_grasps(
                [grasp.transform(to_optical) for grasp in self._free_grasps],
                points_m,
                gripper,
                approach,
            )
        is_search_due = self._search_count and frame.time_s >= self._next_search_s
        if not grasps and is_search_due and result.status is Status.OK:
            assert result.heatmap is not None
            self._next_search_s = frame.time_s + PARAMETERS.search_period_s
            other_masks = [other.mask & ~region.mask for other in result.regions[1:]]
            search = find_grasps(
                region.pose,
                result.heatmap,
                observation.get_valid_depth_m(settings),
                camera,
                gripper,
                self._search_count,
                object_mask=result.object_mask,
                excluded_mask=np.any(other_masks, axis=0) if other_masks else None,
                approach=approach,
            )
            self.set_grasps(search, observation, settings, camera_pose)
            grasps, why_none = search.grasps, search.why_none
        region = dataclasses.replace(region, grasps=grasps, why_no_grasp=why_none)
        return dataclasses.replace(
            result,
            regions=(region, *result.regions[1:]),
            grasps=grasps,
            why_no_grasp=why_none,
            gripper=gripper,
            grasp_pixels=camera.project(compute_gripper_edges(grasps[0], gripper))
            if grasps
            else None,
        )

    @property
    def _has_moved(self) -> bool:
        return not is_within_tolerance(self._motion.to_fixed, self._checked_to_fixed)


def _select_feasible_grasps(
    grasps: list[Grasp], points_m: FloatArray, gripper: Gripper, approach: ApproachCone | None
) -> tuple[tuple[Grasp, ...], str]:
    """Return the `grasps` in `approach` that `points_m` [N, 3] leave free, or why there is none."""
    if approach is not None:
        angles_rad = approach.compute_angles_rad(
            np.array([grasp.rotation[:, 2] for grasp in grasps])
        )
        grasps = list(itertools.compress(grasps, angles_rad < approach.max_angle_rad + 1e-3))
        if not grasps:
            return (), _OUTSIDE_APPROACH
    feasible = tuple(
        grasp
        for grasp in grasps
        if not is_obstructed(grasp, points_m, PARAMETERS.sample_spacing_rad, gripper)
    )
    return feasible, "" if feasible else _OBSTRUCTED


def _sample_points(frame: RgbdFrame, camera: Camera, center_m: FloatArray) -> FloatArray:
    """Return [N, 3] of the depth readings around `center_m`."""
    stride = max(round(PARAMETERS.sample_spacing_rad * camera.fx), 1)
    rays = compute_grid_rays(camera, (camera.height, camera.width), stride)
    depth_m = frame.sample_depth(np.diag([stride, stride, 1.0]), rays.shape[1::-1])
    assert depth_m is not None
    is_near = np.abs(depth_m - center_m[2]) < PARAMETERS.obstacle_radius_m
    points_m = rays[is_near] * depth_m[is_near, None]
    return points_m[np.linalg.norm(points_m - center_m, axis=1) < PARAMETERS.obstacle_radius_m]

"""Collision checks: the fingers, the palm and their approach must lie in known free space.

The fingers are sampled on a lattice, at several distances from the part. The box that the palm
sweeps, which contains the fingers' approach, is intersected exactly with every occupied ray.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, IndexArray, Mask
from tokag_ros.geometry.grasps.candidates import MIN_GAP_M, GraspCandidates
from tokag_ros.geometry.grasps.constraints import check_avoided_clearance
from tokag_ros.geometry.grasps.gripper import Gripper
from tokag_ros.geometry.grasps.workspace import (
    CELL_M,
    FAR_M,
    FreeSpace,
    GraspWorkspace,
    make_disc_kernel,
)


@dataclass(frozen=True)
class CollisionParameters:
    """Tuned on the tuning seeds of benchmarks/grasps. A factor multiplies a grasp's score."""

    finger_spacing_m: float = 0.007  # of the lattice; obstacles are dilated by half of it
    finger_margin_m: float = 0.002  # along the ray
    palm_margin_m: float = 0.002  # on every side
    lost_rim_m: float = 0.008  # a rim without readings may be this much nearer to the palm
    unexplained_gap_factor: float = 0.1  # the palm crosses the ray of an unexplained gap
    extra_gaps_m: tuple[float, ...] = (0, 0.003, 0.006, 0.011, 0.017, 0.025)  # tried per finger
    full_score_gap_m: float = 0.012  # of free space on a finger's inner side
    no_gap_factor: float = 0.3
    blocked_outside_factor: float = 0.6  # the next wider gap is occupied
    max_offset_m: float = 0.008  # from the part's center; closing pushes the object this far
    max_offset_penalty: float = 0.3
    width_penalty_per_m: float = 0.2  # breaks ties in favor of the narrower opening
    min_occluded_cosine: float = 0.3  # between the far finger's outward axis and the line of sight
    max_occluded_ratio: float = 0.6  # a fingertip's occluded length over the part's thickness
    occluded_factor: float = 0.8
    occluded_scale_m: float = 0.025  # the score falls by e over this occluded length
    # A camera flattens glossy shapes, so a fingertip is safer beside the object than above it.
    under_tip_offsets_m: tuple[float, ...] = (0.01, 0.02)
    above_object_factor: float = 0.2


_PARAMETERS = CollisionParameters()
_GAPS_M = MIN_GAP_M + np.array(_PARAMETERS.extra_gaps_m)


@dataclass(frozen=True, eq=False)
class FingerFits:
    """The best opening around each of N candidates."""

    position_m: FloatArray  # [N, 3]
    width_m: FloatArray  # [N]
    clearance: FloatArray  # [N], from 0 to 1; 0 where the fingers do not fit


class CollisionChecker:
    """Space is occupied past `free_space.depth_m` along each ray, and under the support.

    `avoided_m` [3, N] are the points of the parts that the request leaves free.
    """

    def __init__(
        self,
        workspace: GraspWorkspace,
        gripper: Gripper,
        free_space: FreeSpace,
        avoided_m: FloatArray | None = None,
    ) -> None:
        self._avoided_m = avoided_m
        free_depth_m, self._is_unexplained = free_space.depth_m, free_space.is_unexplained
        self._workspace, self._gripper = workspace, gripper
        is_unmeasured = workspace.object_mask & (workspace.depth_m == FAR_M)
        self._free_depth_m = free_depth_m - np.float32(_PARAMETERS.lost_rim_m) * is_unmeasured
        kernel = make_disc_kernel(CELL_M)
        self._finger_limit_m = cv2.erode(free_depth_m, kernel) - _PARAMETERS.finger_margin_m
        without_object_m = free_depth_m.copy()
        without_object_m[workspace.object_mask & (free_depth_m > 0) & ~self._is_unexplained] = FAR_M
        self._obstacle_limit_m = cv2.erode(without_object_m, kernel) - _PARAMETERS.finger_margin_m
        self._is_object_surface = workspace.object_mask & workspace.surface_mask

        self._finger_m = make_lattice(gripper.get_finger_box(0), _PARAMETERS.finger_spacing_m)
        tip_m = self._finger_m[-1].mean(axis=0)
        self._under_tip_m = tip_m + np.outer(_PARAMETERS.under_tip_offsets_m, [0, 0, 1])
        margin_m = _PARAMETERS.palm_margin_m
        swept_m = gripper.get_swept_palm_box() + np.outer([-1, 1], [margin_m] * 3)
        self._swept_box_m = swept_m.astype(np.float32)
        self._swept_corners_m = np.array(list(itertools.product(*self._swept_box_m.T)))

    def check_palm_corners(self, position_m: FloatArray, rotation: FloatArray) -> Mask:
        """Return [N]: whether the swept palm's corners are free, which is necessary and cheap."""
        cells, depth_m = self._project_samples(position_m, rotation, self._swept_corners_m)
        return np.all((depth_m > 0) & (depth_m < self._free_depth_m.take(cells)), axis=0)

    def find_blocking_cells(
        self, position_m: FloatArray, rotation: FloatArray
    ) -> tuple[IndexArray, float]:
        """Return one grasp's lowest palm factor, after the flat indices of the cells that have it.

        The grasp must have passed `check_palm_corners`.
        """
        pose = position_m[None], rotation[None]
        corner_cells, depth_m = self._project_samples(*pose, self._swept_corners_m)
        col_count = self._free_depth_m.shape[1]
        rows, cols = np.divmod(corner_cells, col_count)
        top, left = rows.min(), cols.min()
        window = np.s_[top : rows.max() + 1, left : cols.max() + 1]
        row, col = np.nonzero(
            (self._free_depth_m[window] < depth_m.max()) | self._is_unexplained[window]
        )
        cells = (row + top) * col_count + col + left
        (factors,) = self.compute_palm_factors(*pose, cells)
        factor = float(factors.min(initial=1))
        return cells[factors == factor], factor

    def compute_palm_factors(
        self, position_m: FloatArray, rotation: FloatArray, cells: IndexArray
    ) -> FloatArray:
        """Return [N, cells] score factors: 0 where a grasp's swept palm meets an occupied ray."""
        grid, to_grasp = self._workspace.grid, rotation.transpose(2, 0, 1)
        row, col = np.divmod(cells, len(grid.ray_x))
        rays = np.array([grid.ray_x[col], grid.ray_y[row], np.ones(len(cells), np.float32)])
        camera_m = -(to_grasp * position_m).sum(axis=2, keepdims=True, dtype=np.float32)
        # The slab test, with depth as the ray parameter. Arrays are [axes, N, cells].
        with np.errstate(divide="ignore", invalid="ignore"):
            inverse = 1 / (to_grasp @ rays)
            low_m, high_m = (self._swept_box_m[..., None, None] - camera_m) * inverse
        entry_m = np.minimum(low_m, high_m).max(axis=0)
        exit_m = np.maximum(low_m, high_m).min(axis=0)
        factors = np.where(self._is_unexplained.take(cells), _PARAMETERS.unexplained_gap_factor, 1)
        return np.where(exit_m > entry_m, factors * (exit_m < self._free_depth_m.take(cells)), 1)

    def fit_fingers(self, candidates: GraspCandidates) -> FingerFits:
        """Choose each finger's gap to the part. The palm is checked only against `avoided_m`."""
        finger = self._score_finger_gaps(candidates)
        # [N, gaps of +Y, gaps of -Y]
        width_m = candidates.thickness_m[:, None, None] + _GAPS_M[:, None] + _GAPS_M
        shift_m = (_GAPS_M[:, None] - _GAPS_M) / 2
        offset = np.abs(shift_m) / _PARAMETERS.max_offset_m
        scores = np.sqrt(finger[:, 0, :, None] * finger[:, 1, None, :])
        scores *= (width_m <= self._gripper.opening_m) & (offset <= 1)
        penalty = (
            _PARAMETERS.max_offset_penalty * offset + _PARAMETERS.width_penalty_per_m * width_m
        )
        scores *= 1 - penalty
        best = scores.reshape(len(candidates), shift_m.size).argmax(axis=1)
        chosen = (np.arange(len(candidates)), *np.unravel_index(best, shift_m.shape))
        shift_m = candidates.rotation[:, :, 1] * shift_m.take(best)[:, None]
        position_m, width_m, scores = (
            candidates.position_m + shift_m,
            width_m[chosen],
            scores[chosen],
        )
        if self._avoided_m is not None:
            scores *= check_avoided_clearance(
                self._avoided_m, position_m, candidates.rotation, width_m, self._gripper
            )
        return FingerFits(position_m, width_m, scores)

    def _score_finger_gaps(self, candidates: GraspCandidates) -> FloatArray:
        """Return [N, sides, gaps]: from 0 to 1, how safe a finger is at that gap to the part."""
        inner_m = candidates.thickness_m[:, None, None] / 2 + np.stack([_GAPS_M, _GAPS_M])
        is_tried = inner_m <= self._gripper.opening_m / 2 + _PARAMETERS.max_offset_m
        # A finger beyond a neighbor would push it as it closed.
        placements = np.nonzero(is_tried & (candidates.side_clearance_m[..., None] > _GAPS_M))
        index, side, gap = placements
        # Each finger's frame has its +Y outward.
        rotation = candidates.rotation[index] * np.float32([[[1, 1, 1]], [[-1, -1, 1]]])[side]
        origin_m = candidates.position_m[index] + rotation[:, :, 1] * inner_m[placements][:, None]
        occluded_m = self._measure_occluded_length(
            origin_m, rotation, _GAPS_M[gap], candidates.thickness_m[index]
        )
        scores = np.zeros(is_tried.shape)
        scores[placements] = (
            np.exp(-occluded_m / _PARAMETERS.occluded_scale_m)
            * np.where(occluded_m > 0, _PARAMETERS.occluded_factor, 1)
            * np.where(
                self._is_above_object(origin_m, rotation), _PARAMETERS.above_object_factor, 1
            )
        )

        # A finger is safer with free positions on both sides of its own.
        is_free = scores > 0
        inward_m = np.full(scores.shape, MIN_GAP_M)
        for inner, step_m in enumerate(np.diff(_GAPS_M)):
            free_run_m = inward_m[..., inner] + step_m - MIN_GAP_M
            inward_m[..., inner + 1] += is_free[..., inner] * free_run_m
        is_blocked_outside = np.zeros(scores.shape, bool)
        is_blocked_outside[..., :-1] = is_tried[..., 1:] & ~is_free[..., 1:]
        scores *= np.interp(
            inward_m, [0, _PARAMETERS.full_score_gap_m], [_PARAMETERS.no_gap_factor, 1]
        )
        return scores * np.where(is_blocked_outside, _PARAMETERS.blocked_outside_factor, 1)

    def _measure_occluded_length(
        self, origin_m: FloatArray, rotation: FloatArray, gap_m: FloatArray, thickness_m: FloatArray
    ) -> FloatArray:
        """Return [N]: how much of a finger in each frame is occluded; inf if it may not go there.

        Occluded space is occupied, with one exception. In a grasp from above, the far fingertip
        may enter the space that the part itself occludes, beyond the part's possible bulge.
        """
        cells, depth_m = self._project_samples(origin_m, rotation, self._finger_m.reshape(-1, 3))
        behind_m = depth_m - self._finger_limit_m.take(cells)
        layer_count, layer_size = self._finger_m.shape[:2]
        is_layer_free = (behind_m < 0).reshape(layer_count, layer_size, -1).all(axis=1)
        occluded_layers = layer_count - np.logical_and.accumulate(is_layer_free).sum(axis=0)
        occluded_m = occluded_layers * self._gripper.finger_length_m / (layer_count - 1)

        cosine = (rotation[:, :, 1] * origin_m).sum(axis=1) / np.linalg.norm(origin_m, axis=1)
        far = np.flatnonzero(
            self._workspace.is_from_above(rotation)
            & (cosine > _PARAMETERS.min_occluded_cosine)
            & (occluded_m <= _PARAMETERS.max_occluded_ratio * thickness_m)
        )
        # The occluder must lie between the fingers, as measured along the closing line.
        to_part_m = gap_m[far] + self._finger_m[..., 1].reshape(-1, 1)
        to_occluder_m = behind_m[:, far] * cosine[far]
        is_behind_part = (to_occluder_m > to_part_m / 2) & (
            to_occluder_m < to_part_m + thickness_m[far]
        )
        is_behind_part &= depth_m[:, far] < self._obstacle_limit_m.take(cells[:, far])
        is_allowed = occluded_layers == 0
        is_allowed[far] = (is_behind_part | (to_occluder_m < 0)).all(axis=0)
        return np.where(is_allowed, occluded_m, np.inf)

    def _is_above_object(self, origin_m: FloatArray, rotation: FloatArray) -> Mask:
        """Return [N]: whether a slightly deeper finger would meet the object's visible surface."""
        cells, depth_m = self._project_samples(origin_m, rotation, self._under_tip_m)
        behind_m = depth_m - self._free_depth_m.take(cells)
        is_inside = (behind_m > 0) & (behind_m < 2 * _PARAMETERS.under_tip_offsets_m[-1])
        return np.any(is_inside & self._is_object_surface.take(cells), axis=0)

    def _project_samples(
        self, origin_m: FloatArray, rotation: FloatArray, samples_m: FloatArray
    ) -> tuple[IndexArray, FloatArray]:
        """Return the cell and depth, each [S, N], of `samples_m` [S, 3] in each of N frames.

        A sample under the support has infinite depth.
        """
        frames = np.empty((3, 4, len(origin_m)), np.float32)
        frames[:, :3], frames[:, 3] = rotation.transpose(1, 2, 0), origin_m.T
        samples = np.ones((len(samples_m), 4), np.float32)
        samples[:, :3] = samples_m
        x_m, y_m, z_m = samples @ frames
        cells = self._workspace.grid.project_points(x_m, y_m, z_m)
        if (support := self._workspace.support) is not None:
            height_m = samples @ (support[:3] @ frames.transpose(1, 0, 2))
            z_m[height_m < self._workspace.min_height_m - support[3]] = np.inf
        return cells, z_m


def make_lattice(box_m: FloatArray, spacing_m: float) -> FloatArray:
    """Return [layers along Z, points in a layer, 3] points that fill `box_m` [2, 3]."""
    x, y, z = (
        np.linspace(low, high, math.ceil((high - low) / spacing_m) + 1) for low, high in box_m.T
    )
    return np.array(list(itertools.product(z, y, x)))[:, ::-1].reshape(len(z), -1, 3)

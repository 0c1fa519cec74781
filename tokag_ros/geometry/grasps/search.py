"""The grasp search: sample candidates, rank them, reject collisions, or explain the failure."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.geometry.camera import Camera
from tokag_ros.geometry.grasps.candidates import (
    COARSE_ORIENTATIONS,
    FINE_ORIENTATIONS,
    MIN_GAP_M,
    SEARCH_RADIUS_M,
    GraspCandidates,
    sample_grasp_candidates,
)
from tokag_ros.geometry.grasps.collision import CollisionChecker
from tokag_ros.geometry.grasps.constraints import (
    AVOIDED_CLEARANCE_M,
    ApproachCone,
    sample_avoided_points,
)
from tokag_ros.geometry.grasps.gripper import Grasp, Gripper
from tokag_ros.geometry.grasps.workspace import (
    CELL_M,
    FAR_M,
    FreeSpace,
    GraspWorkspace,
    RayGrid,
    build_workspace,
    make_disc_kernel,
)
from tokag_ros.geometry.pose import Pose


@dataclass(frozen=True)
class SearchParameters:
    """Tuned on the tuning seeds of benchmarks/grasps. Limits are counts, so that results repeat."""

    min_part_cell_count: int = 20
    min_coarse_score: float = 0.1  # below it, the search is repeated with finer orientations
    batch_size: int = 40  # candidates whose fingers are fitted together
    max_candidate_count: int = 1600
    max_diagnosis_candidate_count: int = 200  # retried to find why there is no grasp
    max_blocking_cell_count: int = 16  # of one palm, tested against all other candidates
    max_heatmap_point_count: int = 200
    heatmap_sigma_m: float = 0.006  # about a fingertip, so that the part's very end scores less
    half_score_lever_m: float = 0.12  # from the object's centroid
    upward_lever_discount: float = 0.7  # an object hangs stably from above its centroid
    vertical_closing_penalty: float = 0.7
    duplicate_distance_m: float = 0.015
    duplicate_cosine: float = math.cos(math.radians(28))


_PARAMETERS = SearchParameters()

_TOO_WIDE = (
    "The part is too wide for the gripper's opening of {opening_mm:.0f} mm, or shows no two "
    "opposite sides to close on."
)
_TOO_LITTLE_DEPTH = (
    "There is too little depth on and around the part: the gripper would cross pixels without a "
    "reading, which may show a black or transparent obstacle."
)
_NO_ROOM = (
    "There is no room for the gripper: its fingers, palm or approach would touch something, or "
    "enter occluded space."
)
_OUTSIDE_IMAGE = (
    "There is no room for the gripper inside the image: its palm or its {approach_mm:.0f} mm "
    "approach would leave the field of view. Move the camera back, aim it above the part, or "
    "lower gripper_approach_distance."
)
_TOO_FLAT = "There is no room for the fingers: the part hardly rises from the surface around it."
_AVOIDED = (
    "Every feasible grasp comes within {clearance_mm:.0f} mm of a part in avoid_parts. Request a "
    "part that is farther from it."
)


@dataclass(frozen=True)
class GraspSearch:
    """The result of `find_grasps`."""

    grasps: tuple[Grasp, ...]  # the best first
    why_none: str = ""  # the reason, if `grasps` is empty


def find_grasps(
    pose: Pose,
    heatmap: FloatArray,
    depth_m: FloatArray,
    camera: Camera,
    gripper: Gripper,
    count: int,
    *,
    object_mask: Mask | None = None,
    excluded_mask: Mask | None = None,
    avoided_mask: Mask | None = None,
    approach: ApproachCone | None = None,
) -> GraspSearch:
    """Return up to `count` distinct grasps on the part at `pose`, in the camera's optical frame.

    `heatmap` and the masks have the color image's size. `depth_m` shows the same view at any
    resolution, with 0, NaN or Inf where there is no reading. The fingers close on nothing outside
    `object_mask`, and make no contact inside `excluded_mask`. The whole gripper stays
    `AVOIDED_CLEARANCE_M` from the surface in `avoided_mask`. Each grasp's +Z lies in `approach`.
    """
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    if pose.position_source != "depth":
        return GraspSearch((), _TOO_LITTLE_DEPTH)
    grid = RayGrid.from_sphere(pose.position_m, SEARCH_RADIUS_M + gripper.reach_m, camera)
    workspace = build_workspace(pose, depth_m, grid, object_mask, excluded_mask)
    if np.count_nonzero(workspace.part_mask) < _PARAMETERS.min_part_cell_count:
        is_measured = len(pose.points_m) >= 4 * _PARAMETERS.min_part_cell_count
        is_flat = is_measured and workspace.support is not None
        return GraspSearch((), _TOO_FLAT if is_flat else _TOO_LITTLE_DEPTH)

    avoided_m = None if avoided_mask is None else sample_avoided_points(workspace, avoided_mask)
    search = functools.partial(_search_grasps, workspace, pose, heatmap, gripper)
    grasps, candidates = search(count, approach, avoided_m)
    if grasps:
        return GraspSearch(grasps)

    # The constraints are lifted one at a time, to find the one that leaves no grasp.
    if avoided_m is not None:
        grasps, candidates = search(1, approach, None)
        if grasps:
            return GraspSearch((), _AVOIDED.format(clearance_mm=1000 * AVOIDED_CLEARANCE_M))
    if approach:
        grasps, candidates = search(1, None, None)
        if grasps:
            return GraspSearch((), _describe_approach_failure(approach, grasps[0], pose))
    assert candidates is not None  # without a cone, some orientation suits the line of sight
    return GraspSearch((), _describe_failure(workspace, pose, candidates, gripper))


def _search_grasps(
    workspace: GraspWorkspace,
    pose: Pose,
    heatmap: FloatArray,
    gripper: Gripper,
    count: int,
    approach: ApproachCone | None,
    avoided_m: FloatArray | None,
) -> tuple[tuple[Grasp, ...], GraspCandidates | None]:
    """Return the best grasps, and the last candidates by descending prior if there were any."""
    checker = CollisionChecker(workspace, gripper, workspace.free_space, avoided_m)
    view = pose.position_m / np.linalg.norm(pose.position_m)
    grasps: tuple[Grasp, ...] = ()
    candidates = None
    for orientations in (COARSE_ORIENTATIONS, FINE_ORIENTATIONS):
        rotations = orientations.select_rotations(workspace.support, view, approach)
        if not len(rotations):
            continue
        candidates = sample_grasp_candidates(workspace, pose.position_m, gripper, rotations)
        priors = candidates.contact_quality * _score_heatmap(workspace, candidates, heatmap)
        priors *= _score_balance(workspace, candidates)
        order = np.argsort(-priors, kind="stable")
        candidates, priors = candidates[order], priors[order]
        grasps = _select_grasps(checker, candidates, priors, count)
        if grasps and grasps[0].score >= _PARAMETERS.min_coarse_score:
            break
    return grasps, candidates


def _compute_grip_centers(candidates: GraspCandidates) -> FloatArray:
    """Return [N, 3]: the center of the volume between each candidate's fingers."""
    inserted_m = candidates.rotation[:, :, 2] * candidates.insertion_depth_m[:, None]
    return candidates.position_m - inserted_m / 2


def _score_heatmap(
    workspace: GraspWorkspace, candidates: GraspCandidates, heatmap: FloatArray
) -> FloatArray:
    """Return [N]: the heatmap between the fingers and at their tips, over the part's maximum.

    It is 0 if either position is nearer to an excluded part than to this one.
    """
    cells = np.flatnonzero(workspace.part_mask | workspace.excluded_mask)
    cells = cells[:: len(cells) // _PARAMETERS.max_heatmap_point_count + 1]
    points_m = workspace.grid.unproject_cells(cells, workspace.depth_m)
    sigma_cells = _PARAMETERS.heatmap_sigma_m / CELL_M
    row, col = np.divmod(cells, workspace.part_mask.shape[1])
    margin = math.ceil(4 * sigma_cells)
    top, left = max(row.min() - margin, 0), max(col.min() - margin, 0)
    window = np.s_[top : row.max() + margin, left : col.max() + margin]
    weight = workspace.surface_mask[window].astype(np.float32)
    values = np.fmax(workspace.grid.sample_image(np.asarray(heatmap, np.float32))[window], 0)
    values *= weight * ~workspace.excluded_mask[window]
    total, weight = (
        cv2.GaussianBlur(image, (0, 0), sigma_cells)[row - top, col - left]
        for image in (values, weight)
    )
    values = (total / weight + 1e-9) * workspace.part_mask.take(cells)
    queries_m = np.stack([_compute_grip_centers(candidates), candidates.position_m])
    squares_m2 = queries_m.astype(np.float32) @ (-2 * points_m)
    squares_m2 += np.square(points_m).sum(axis=0)
    nearest = values[squares_m2.argmin(axis=2)]
    return nearest.mean(axis=0) * nearest.all(axis=0) / max(values.max(), 1e-9)


def _score_balance(workspace: GraspWorkspace, candidates: GraspCandidates) -> FloatArray:
    """Return [N] from 0 to 1: highest near the object's centroid, with a level closing line."""
    centroid_m = workspace.get_points(workspace.object_mask & workspace.surface_mask).mean(axis=1)
    lever_m = _compute_grip_centers(candidates) - centroid_m
    levelness = np.ones(len(candidates))
    if workspace.support is not None:
        up = workspace.support[:3]
        lever_m -= _PARAMETERS.upward_lever_discount * np.outer((lever_m @ up).clip(0), up)
        levelness -= _PARAMETERS.vertical_closing_penalty * np.abs(
            candidates.rotation[:, :, 1] @ up
        )
    return levelness / (1 + np.linalg.norm(lever_m, axis=1) / _PARAMETERS.half_score_lever_m)


def _select_grasps(
    checker: CollisionChecker, candidates: GraspCandidates, priors: FloatArray, count: int
) -> tuple[Grasp, ...]:
    """Return the best distinct collision-free grasps among `candidates`, sorted by `priors`.

    The search is lazy. A prior is an upper bound of the score, so a candidate's fingers are fitted
    only when its prior is the highest score left, and its palm only when its score is.
    """
    kept = np.flatnonzero(checker.check_palm_corners(candidates.position_m, candidates.rotation))
    kept = kept[: _PARAMETERS.max_candidate_count]
    candidates, scores = candidates[kept], priors[kept]
    position_m, rotation = candidates.position_m.copy(), candidates.rotation
    width_m = np.zeros(len(scores))  # 0 until the fingers are fitted
    palm_factors = np.ones(len(scores))  # upper bounds, until a palm is checked
    grasps: list[Grasp] = []
    while len(grasps) < count and (bounds := scores * palm_factors).any():
        best = int(bounds.argmax())
        if not width_m[best]:
            batch = np.argsort(-bounds * (width_m == 0), kind="stable")[: _PARAMETERS.batch_size]
            batch = batch[(bounds[batch] > 0) & (width_m[batch] == 0)]
            fits = checker.fit_fingers(candidates[batch])
            position_m[batch], width_m[batch] = fits.position_m, fits.width_m
            scores[batch] *= fits.clearance
            scores[batch] *= checker.check_palm_corners(fits.position_m, rotation[batch])
            for grasp in grasps:
                scores[batch] *= ~_find_duplicates(grasp, fits.position_m, rotation[batch])
            continue
        cells, factor = checker.find_blocking_cells(position_m[best], rotation[best])
        if factor < palm_factors[best]:
            # An obstacle that blocks one palm usually blocks many.
            cells = cells[:: len(cells) // _PARAMETERS.max_blocking_cell_count + 1]
            remaining = np.flatnonzero(bounds)
            factors = checker.compute_palm_factors(
                position_m[remaining], rotation[remaining], cells
            )
            palm_factors[remaining] = np.minimum(palm_factors[remaining], factors.min(axis=1))
            palm_factors[best] = factor
            continue
        # Of the gripper's two equivalent rotations, take the one with +X to the image's right.
        flip = np.array([1.0, 1.0, 1.0] if rotation[best, 0, 0] >= 0 else [-1.0, -1.0, 1.0])
        pose = position_m[best].astype(float), rotation[best] * flip
        grasps.append(Grasp(*pose, float(width_m[best]), float(bounds[best])))
        scores *= ~_find_duplicates(grasps[-1], position_m, rotation)
    return tuple(grasps)


def _find_duplicates(grasp: Grasp, position_m: FloatArray, rotation: FloatArray) -> Mask:
    """Return [N]: whether each pose is near `grasp` in both position and orientation."""
    closing, approach = (rotation[:, :, axis] @ grasp.rotation[:, axis] for axis in (1, 2))
    is_near = (
        np.linalg.norm(position_m - grasp.position_m, axis=1) < _PARAMETERS.duplicate_distance_m
    )
    return is_near & (np.minimum(np.abs(closing), approach) > _PARAMETERS.duplicate_cosine)


def _describe_approach_failure(approach: ApproachCone, unconstrained: Grasp, pose: Pose) -> str:
    view = pose.position_m / np.linalg.norm(pose.position_m)
    grasp_rad, view_rad = approach.compute_angles_rad(
        np.array([unconstrained.rotation[:, 2], view])
    )
    return (
        f"No feasible grasp is within max_approach_angle={approach.max_angle_rad:.2f} rad of "
        f"approach. The best other grasp is {grasp_rad:.2f} rad from it, and the line of sight "
        f"{view_rad:.2f} rad. Increase the angle, or move the camera to look along the approach."
    )


def _describe_failure(
    workspace: GraspWorkspace, pose: Pose, candidates: GraspCandidates, gripper: Gripper
) -> str:
    """Return the reason for no grasp: the kind of cell that would have to be free for one."""
    best, free_space = candidates[: _PARAMETERS.max_diagnosis_candidate_count], workspace.free_space

    def has_grasp_if_free(cells: Mask) -> bool:
        free_depth_m = np.where(cells, np.float32(FAR_M), free_space.depth_m)
        relaxed = FreeSpace(free_depth_m, free_space.is_unexplained & ~cells)
        checker = CollisionChecker(workspace, gripper, relaxed)
        return bool(_select_grasps(checker, best, best.contact_quality, 1))

    # A part whose surface continues past its contour is a patch of something wider.
    part, in_image = workspace.part_mask, workspace.grid.in_image
    contour = part & (cv2.erode(part.view(np.uint8), make_disc_kernel(CELL_M)) == 0)
    is_edge = workspace.is_depth_step | ~(workspace.surface_mask & workspace.object_mask)
    at_edge = cv2.dilate(is_edge.view(np.uint8), make_disc_kernel(2 * CELL_M))[contour]
    is_patch = 2 * np.count_nonzero(at_edge) < at_edge.size
    is_wide = is_patch or pose.extent_m[1] + 4 * MIN_GAP_M > gripper.opening_m
    if is_wide and not has_grasp_if_free(~workspace.object_mask):
        return _TOO_WIDE.format(opening_mm=gripper.opening_m * 1000)
    if has_grasp_if_free(~in_image):
        return _OUTSIDE_IMAGE.format(approach_mm=gripper.approach_distance_m * 1000)
    is_unmeasured = (workspace.depth_m == FAR_M) | free_space.is_unexplained
    return _TOO_LITTLE_DEPTH if has_grasp_if_free(is_unmeasured) else _NO_ROOM

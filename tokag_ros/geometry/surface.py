"""The pose of a part, from measured depth or from a plane that it is known to lie in.

A part's mask comes from a coarse heatmap, so it also covers the support beside the part and in its
openings, and the flying pixels in between. The part's surface is selected first, then validated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.geometry.camera import Camera
from tokag_ros.geometry.depth_checks import (
    DepthCheck,
    DepthFailure,
    check_depth_convention,
    count_valid_pixels,
)
from tokag_ros.geometry.depth_patch import (
    EDGE_WIDTH_SAMPLES,
    RAMP_SLOPE,
    DepthPatch,
    SampleGrid,
    compute_neighbor_differences,
    find_intermediate_readings,
)
from tokag_ros.geometry.depth_validation import (
    MIN_PART_WEIGHT,
    SurfaceCandidate,
    is_silhouette_confirmed,
    validate_object_surface,
    validate_surface,
)
from tokag_ros.geometry.masks import (
    close_mask,
    compute_distance_transform,
    erode_mask,
    find_min_index,
    is_enclosed,
)
from tokag_ros.geometry.planes import fit_tangent_plane, is_smooth_surface
from tokag_ros.geometry.pose import Pose, compute_axes_and_extent


@dataclass(frozen=True)
class SelectionParameters:
    """Tuned on test/random_scenes.py and the UMD set."""

    inset_m: float = 0.008  # a peak off the part moves this far into it, or to a thin part's middle
    max_position_noise_m: float = 0.002
    # Fraction of the readings in a 5 x 5 neighbourhood that must be on the surface.
    min_surface_vote_fraction: float = 0.6
    # If ramps have a larger fraction of `DepthPatch.weights`, the part itself is slanted.
    max_ramp_weight: float = 0.6
    edge_ramp_samples: int = 6  # how far a blurred edge extends over the support
    # An edge ramp is below this fraction of the adjacent part's height.
    edge_ramp_height_fraction: float = 0.4
    min_raised_sample_count: int = 5
    min_incidence: float = math.sin(math.radians(1))  # a flatter ray meets a plane at any range


_PARAMETERS = SelectionParameters()


def surface_pose(
    heatmap: NDArray[Any],
    part_mask: NDArray[np.bool_],
    peak_xy: tuple[int, int],
    depth_m: NDArray[Any],
    camera: Camera,
    *,
    object_mask: NDArray[np.bool_] | None = None,
) -> Pose | None:
    """Return the pose from `estimate_surface_pose`, or None if depth validation fails."""
    pose = estimate_surface_pose(
        heatmap, part_mask, peak_xy, depth_m, camera, object_mask=object_mask
    )
    return pose if isinstance(pose, Pose) else None


def estimate_surface_pose(
    heatmap: NDArray[Any],
    part_mask: NDArray[np.bool_],
    peak_xy: tuple[int, int],
    depth_m: NDArray[Any],
    camera: Camera,
    *,
    object_mask: NDArray[np.bool_] | None = None,
    is_on_front: bool = False,
) -> Pose | DepthFailure:
    """Return the pose at the part's reading nearest `peak_xy`, or the check that rejected it.

    `heatmap`, `part_mask` and `object_mask` have the colour image's size. `depth_m` shows the same
    view at any resolution, with 0, NaN or Inf where there is no reading. The pose is in the
    camera's optical frame, and it and its points lie inside `object_mask`. With `is_on_front`,
    the object is a door or a drawer, which needs no depth step along its boundary.
    """
    if failure := check_depth_convention(depth_m):
        return failure
    part_mask = np.asarray(part_mask, bool)
    if object_mask is not None:
        object_mask = np.asarray(object_mask, bool)
        part_mask = part_mask & object_mask
    patch = DepthPatch.from_images(heatmap, part_mask, peak_xy, depth_m, camera)
    if patch is None:
        return DepthFailure(DepthCheck.VALID_READINGS, count_valid_pixels(part_mask, depth_m))
    candidate = _select_candidate(patch, depth_m, part_mask, object_mask)
    if candidate is None:
        return DepthFailure(DepthCheck.RELIABLE_READINGS, count_valid_pixels(part_mask, depth_m))
    candidate = replace(candidate, is_on_front=is_on_front)
    if failure := validate_surface(candidate):
        is_lid = failure.check is DepthCheck.TRANSPARENT_LID
        candidate = _move_to_rim(candidate) if is_lid else _move_within_plateau(candidate)
        if candidate is None:
            return failure
    position_m = camera.compute_rays([candidate.pixel_xy])[0] * candidate.z_m
    normal = candidate.inward_normal
    rotation, extent_m = compute_axes_and_extent(
        position_m if normal is None else normal, candidate.points_m
    )
    return Pose(
        position_m=position_m,
        rotation=rotation,
        extent_m=extent_m,
        points_m=candidate.points_m.astype(np.float32),
        pixel=candidate.pixel_xy,
        position_source="depth",
        orientation_source="viewing_ray" if normal is None else "surface",
        is_on_front=is_on_front,
    )


def estimate_plane_pose(
    part_mask: NDArray[np.bool_], peak_xy: tuple[int, int], plane: Sequence[float], camera: Camera
) -> Pose | None:
    """Return the pose where the ray of `peak_xy` meets ax + by + cz + d = 0, or else None."""
    length = math.hypot(*plane[:3])
    if length == 0 or plane[3] == 0:
        return None
    inward = np.asarray(plane[:3], dtype=float) / -math.copysign(length, plane[3])
    distance_m = abs(plane[3]) / length

    def project_onto_plane(pixels_xy: NDArray[Any]) -> NDArray[np.float64]:
        rays = camera.compute_rays(pixels_xy)
        rays = rays[rays @ inward > _PARAMETERS.min_incidence * np.linalg.norm(rays, axis=1)]
        return rays * (distance_m / (rays @ inward))[:, None]

    points_m = project_onto_plane(np.array([peak_xy]))
    if not len(points_m):
        return None
    if grid := SampleGrid.from_mask(part_mask, peak_xy):
        pixels_xy = grid.get_pixels(grid.sample_image(part_mask))
        points_m = np.vstack([points_m, project_onto_plane(pixels_xy)])
    rotation, extent_m = compute_axes_and_extent(inward, points_m)
    return Pose(
        position_m=points_m[0].copy(),
        rotation=rotation,
        extent_m=extent_m,
        points_m=points_m.astype(np.float32),
        pixel=(int(peak_xy[0]), int(peak_xy[1])),
        position_source="plane",
        orientation_source="surface",
    )


def _select_candidate(
    patch: DepthPatch, depth_m: FloatArray, part_mask: Mask, object_mask: Mask | None
) -> SurfaceCandidate | None:
    """Return the surface and the reading nearest the peak, or None if no reading is reliable."""
    surface_mask = _select_surface(patch)
    rays = patch.camera.compute_rays(patch.grid.get_pixels(surface_mask))
    points_m = rays * patch.depth_m[surface_mask][:, None]
    has_ray = np.isfinite(points_m[:, 0])
    if not has_ray.all():
        surface_mask[surface_mask] = has_ray
        points_m = points_m[has_ray]

    is_reliable = patch.select_reliable_readings(surface_mask)[surface_mask]
    if not is_reliable.any():
        return None
    costs = _compute_position_costs(patch, surface_mask)[surface_mask]
    point_index = int(np.where(is_reliable, costs, np.inf).argmin())
    tangent = fit_tangent_plane(points_m, point_index)
    if tangent and math.dist(points_m[point_index], tangent[0]) > _PARAMETERS.max_position_noise_m:
        # A noisy reading is replaced with the one nearest the fitted surface point.
        errors_m = np.linalg.norm(points_m - tangent[0], axis=1)
        point_index = int(np.where(is_reliable, errors_m, np.inf).argmin())
        tangent = fit_tangent_plane(points_m, point_index)
    index = divmod(int(np.flatnonzero(surface_mask)[point_index]), surface_mask.shape[1])
    normal = None if tangent is None else tangent[1]
    return SurfaceCandidate(
        patch, surface_mask, index, depth_m, points_m, normal, part_mask, object_mask
    )


def _move_to_rim(rejected: SurfaceCandidate) -> SurfaceCandidate | None:
    """Return a valid candidate on a container's rim, which is right with or without a lid."""
    patch, silhouette = rejected.patch, rejected.silhouette
    assert silhouette.rim_mask is not None
    rim_mask = patch.grid.sample_image(silhouette.patch.grid.upsample_mask(silhouette.rim_mask))
    candidate = _move_candidate(rejected, rim_mask, patch.peak_distance)
    return None if candidate is None or validate_object_surface(candidate) else candidate


def _move_within_plateau(rejected: SurfaceCandidate) -> SurfaceCandidate | None:
    """Return a valid candidate in the middle of the readings that are at the peak's value.

    On a plateau of the heatmap, every sample answers the request as well as the peak does. Depth
    must confirm the part mask as a silhouette, since the checks around the peak no longer apply.
    """
    patch = rejected.patch
    plateau_mask = patch.heatmap >= patch.heatmap[patch.peak_index]
    if rejected.is_on_front or not erode_mask(plateau_mask, EDGE_WIDTH_SAMPLES).any():
        return None
    plateau_mask &= close_mask(patch.non_flying_mask, 1)  # ignores single dropouts
    candidate = _move_candidate(
        rejected, plateau_mask, -compute_distance_transform(plateau_mask, kernel_size=3)
    )
    if candidate is None:
        return None
    candidate = replace(candidate, object_mask=candidate.part_mask)
    return candidate if is_silhouette_confirmed(candidate) else None


def _move_candidate(
    candidate: SurfaceCandidate, allowed_mask: Mask, costs: FloatArray
) -> SurfaceCandidate | None:
    """Select again, with the peak at the reliable reading in `allowed_mask` of the lowest cost."""
    allowed_mask = allowed_mask & candidate.patch.reliable_mask
    if not allowed_mask.any():
        return None
    patch = replace(candidate.patch, peak_index=find_min_index(costs, allowed_mask))
    return _select_candidate(
        patch, candidate.depth_image_m, candidate.part_mask, candidate.object_mask
    )


def _compute_position_costs(patch: DepthPatch, surface_mask: Mask) -> FloatArray:
    """Return costs that are lowest at the peak, or at the nearest sample well inside the part."""
    # The valid readings vote, so that dropouts do not count as the part's boundary.
    surface_votes = cv2.blur(surface_mask.astype(np.float32), (5, 5))
    valid_votes = cv2.blur(np.isfinite(patch.depth_m).astype(np.float32), (5, 5))
    filled_mask = surface_votes > _PARAMETERS.min_surface_vote_fraction * valid_votes + 1e-3
    inset = float(EDGE_WIDTH_SAMPLES)
    if not filled_mask[patch.peak_index] and valid_votes[patch.peak_index] >= 1e-3:
        inset = max(inset, _PARAMETERS.inset_m / patch.spacing_m)
    return patch.peak_distance - 2 * np.minimum(
        compute_distance_transform(filled_mask, kernel_size=3), inset
    )


def _select_surface(patch: DepthPatch) -> Mask:
    """Return the readings of the surface that is most likely the part. The mask may be empty."""
    depth_m, weights, usable_mask = patch.depth_m, patch.weights, patch.non_flying_mask
    reading_mask = patch.mask & usable_mask
    if not reading_mask.any():
        return reading_mask

    ramp_m = max(2 * RAMP_SLOPE * patch.spacing_m, 4 * patch.noise_m)
    ramp_mask = find_intermediate_readings(compute_neighbor_differences(depth_m, 2), ramp_m)
    ramp_weight = weights[reading_mask & ramp_mask].sum()
    if ramp_weight <= _PARAMETERS.max_ramp_weight * weights[reading_mask].sum():
        usable_mask = usable_mask & ~ramp_mask
        reading_mask &= ~ramp_mask
    gap_mask = patch.mask & ~usable_mask

    heights_m = patch.compute_heights_m(reading_mask, usable_mask & ~patch.mask)
    raised_mask = heights_m > patch.min_height_m
    surface_mask = _select_surface_at_peak(patch, reading_mask, gap_mask)
    if (
        surface_mask.any()
        and 0 < raised_mask[surface_mask].mean() < 1
        and is_smooth_surface(
            patch.grid.get_pixels(surface_mask), depth_m[surface_mask], patch.min_height_m
        )
    ):
        # A bowl's floor or a can's side is near the plane, but continuous with the raised part.
        if weights[surface_mask & raised_mask].sum() > weights[surface_mask].sum() / 2:
            return surface_mask
        raised_mask &= ~surface_mask
    top_mask = raised_mask & ~_find_edge_ramp(heights_m)
    if (top_mask & patch.reliable_mask).any() and _is_part_raised(patch, raised_mask, reading_mask):
        return _select_surface_at_peak(patch, top_mask, gap_mask)
    return surface_mask


def _find_edge_ramp(heights_m: FloatArray) -> Mask:
    """Return the readings far below an adjacent part, where its edge blends into the support."""
    kernel = np.ones((2 * _PARAMETERS.edge_ramp_samples + 1,) * 2, np.uint8)
    top_m = cv2.dilate(np.fmax(heights_m, 0), kernel)
    return heights_m < _PARAMETERS.edge_ramp_height_fraction * top_m


def _is_part_raised(patch: DepthPatch, raised_mask: Mask, reading_mask: Mask) -> bool:
    """Return whether the part is in `raised_mask`, as opposed to flat on the support."""
    is_peak_raised = raised_mask[reading_mask][patch.peak_distance[reading_mask].argmin()]
    return bool(
        (is_peak_raised and np.count_nonzero(raised_mask) >= _PARAMETERS.min_raised_sample_count)
        or patch.weights[raised_mask].sum() >= MIN_PART_WEIGHT * patch.weights[reading_mask].sum()
    )


def _select_surface_at_peak(patch: DepthPatch, reading_mask: Mask, gap_mask: Mask) -> Mask:
    """Return the large surface nearest the peak, unless it shows through another's opening."""
    depth_m = patch.depth_m
    labels = patch.segment_surfaces(reading_mask, gap_mask)
    is_reliable = np.zeros(labels.max() + 1, bool)
    is_reliable[labels[patch.reliable_mask]] = True
    is_reliable[0] = False
    labeled_mask = is_reliable.take(labels)
    if not labeled_mask.any():
        return labeled_mask
    weights = np.bincount(labels[labeled_mask], patch.weights[labeled_mask], len(is_reliable))
    candidate_mask = labeled_mask & (weights >= MIN_PART_WEIGHT * weights.max()).take(labels)
    # A thin part has little of a large mask's weight, but counts if it is in front at the peak.
    nearest_index = find_min_index(patch.peak_distance, labeled_mask)
    if (
        depth_m[nearest_index]
        < depth_m[find_min_index(patch.peak_distance, candidate_mask)] - patch.step_m
    ):
        candidate_mask |= labels == labels[nearest_index]
    while True:
        index = find_min_index(patch.peak_distance, candidate_mask)
        surface_mask = labels == labels[index]
        candidate_mask &= ~surface_mask & (depth_m < depth_m[index] - patch.step_m)
        if not is_enclosed(index, candidate_mask):
            return surface_mask

"""Named checks that the surface selected under a mask is the part, and not its background.

A dark, specular or thin part has few readings or none, so the best surface under its mask lies
behind or beside it. Such a part still leaves a hole or a few nearer readings, and the surface must
account for all of those near the peak. A transparent object, or depth that is misaligned with
colour, leaves a surface that continues across the object mask's boundary.

A sample is a point of the patch's grid, and a reading is a sample with valid depth. A hole is a
region without readings. The support is the plane around the object, usually a table.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.geometry.depth_checks import (
    DepthCheck,
    DepthFailure,
    count_valid_pixels,
)
from tokag_ros.geometry.depth_features import (
    DIRECTION_COUNT,
    BoundaryProfile,
    Silhouette,
    classify_holes,
    compute_boundary_profile,
    get_opposite_values,
    select_large_holes,
)
from tokag_ros.geometry.depth_patch import EDGE_WIDTH_SAMPLES, DepthPatch
from tokag_ros.geometry.fronts import fit_front_plane
from tokag_ros.geometry.masks import (
    close_mask,
    dilate_mask,
    erode_mask,
    find_nearest_values,
    is_enclosed,
    is_in_convex_hull,
    select_components,
    select_largest_component,
)
from tokag_ros.geometry.planes import compute_quantile, compute_quantiles


@dataclass(frozen=True)
class ValidationParameters:
    """Tuned on test/random_scenes.py, the UMD set and YCB-Video's scenes 48 to 53."""

    # Fractions of `DepthPatch.weights`; a surface below the first is not the part.
    min_part_weight: float = 0.12
    majority_weight: float = 0.6
    dominant_weight: float = 0.8
    # A part mask that covers this fraction of the object mask is the whole object.
    whole_object_fraction: float = 0.9
    position_tolerance_m: float = 0.008
    max_peak_offset_m: float = 0.012  # distance from the peak to the pose along the surface
    object_depth_range_m: float = 0.02  # depth varies by this much within a low object
    max_ridge_height_m: float = 0.05
    thin_part_samples: int = 7

    # Depth steps per continuous direction of a `BoundaryProfile`, from weak evidence to strong.
    mask_fit_step_ratio: float = 1.3
    shadow_step_ratio: float = 1.5
    free_standing_step_ratio: float = 4
    crossing_hole_step_ratio: float = 5
    ridge_step_ratio: float = 6
    wide_two_sided_step_ratio: float = 0.6
    wide_one_sided_step_ratio: float = 1.5
    narrow_step_ratio: float = 2
    # Fractions of a `BoundaryProfile`'s directions.
    min_step_fraction: float = 0.25
    free_standing_step_fraction: float = 0.5
    # Steps in this many directions suffice, because background has fewer.
    enclosing_step_fraction: float = 0.75
    min_opposite_step_fraction: float = 0.125
    # Above this, steps count only if the mask shows little background.
    max_unverified_continuous_fraction: float = 0.35
    max_continuous_fraction: float = 1 / 6  # above this, missing depth is not counted as a step
    # Directions in which a nearer wall may occlude a concave surface.
    max_bowl_occlusion_fraction: float = 0.25
    max_front_recess_m: float = 0.12  # of a door behind its frame; chosen by hand
    # Longest scan line per shortest, for a pose that is centred in the mask.
    max_centered_length_ratio: float = 2.5

    # Limits on the fractions of a `SilhouetteMatch`.
    max_background_fraction: float = 0.2
    max_isolated_outside_fraction: float = 0.02
    min_isolated_coverage: float = 0.2
    max_isolated_background_fraction: float = 0.5
    max_raised_outside_fraction: float = 0.3
    max_raised_two_sided_fraction: float = 0.05
    max_aligned_outside_fraction: float = 0.4
    max_two_sided_fraction: float = 0.25
    min_aligned_fraction: float = 0.35
    min_aligned_coverage: float = 0.3
    # Inradius in depth pixels; a narrower mask aligns with edges by chance.
    min_aligned_half_width: float = 10
    min_raised_support_fraction: float = 0.4
    max_stepped_background_fraction: float = 0.33
    max_raised_area_two_sided_fraction: float = 0.4
    max_confirmed_outside_fraction: float = 0.15
    min_confirmed_coverage: float = 0.1  # a smaller patch of readings may be a reflection
    min_narrow_aligned_fraction: float = 0.6
    min_measured_step_fraction: float = 0.3
    min_bounded_coverage: float = 0.4
    max_bounded_outside_fraction: float = 0.45
    max_bounded_two_sided_fraction: float = 0.1
    max_bounded_continuous_fraction: float = 0.2

    # Limits on the fractions of a `ContourMatch`.
    max_planar_per_coverage: float = 0.3
    max_missing_fraction: float = 0.25
    # Surface area in depth pixels; a smaller surface meets edges by chance.
    min_contour_surface_area: float = 200

    # Limits on the fractions of an `EdgeMatch`, chosen by hand on the tabletop frames.
    min_edge_fraction: float = 0.65
    min_blurred_fraction: float = 0.4
    min_local_blurred_fraction: float = 0.3
    min_blurred_half_width: float = 7  # in depth pixels; blur erases a narrower object's edges
    min_blurred_protrusion: float = 0.5  # in `DepthPatch.min_height_m`

    # Limits of `_has_different_shape`. A surface that exceeds them contradicts the object mask.
    # The check is skipped for a boundary with fewer continuous directions.
    min_suspect_continuous_fraction: float = 0.25
    max_planar_fraction: float = 0.6
    # Applies to a tall surface that fills the mask only partly.
    max_unfilled_planar_fraction: float = 0.3
    max_crossing_two_sided_fraction: float = 0.1
    max_crossing_background_fraction: float = 0.05

    # Protrusion of a floor that is level with the support, in `DepthPatch.min_height_m`.
    max_level_protrusion: float = 4
    min_low_object_height_m: float = 0.002
    max_low_object_height_m: float = 0.035  # an object up to this height need not have depth steps
    # Fraction of the object mask that needs readings for its height to be measurable.
    min_valid_fraction: float = 0.7
    # Fraction of the readings around the object mask that must lie on the support.
    min_support_fraction: float = 0.5
    # Raised area outside the object mask per raised area inside it. Low objects are often thin too.
    max_flat_outside_ratio: float = 0.05
    max_tall_outside_ratio: float = 0.45
    max_low_outside_ratio: float = 0.7
    max_dilated_outside_ratio: float = 0.25  # depth cameras dilate the foreground by this much


_LIMITS = ValidationParameters()
MIN_PART_WEIGHT = _LIMITS.min_part_weight


@dataclass(frozen=True, eq=False)
class SurfaceCandidate:
    """A surface that may be the part, with the sample for its pose and its derived features."""

    patch: DepthPatch
    surface_mask: Mask  # on the patch's grid
    index: tuple[int, int]  # row, column of the pose
    depth_image_m: FloatArray
    points_m: FloatArray  # [N, 3], of `surface_mask`
    inward_normal: FloatArray | None  # [3], at the pose; None if the readings do not determine it
    part_mask: Mask  # of the image's size
    object_mask: Mask | None  # of the image's size; contains `part_mask`
    is_on_front: bool = False  # as in `Pose`

    @property
    def pixel_xy(self) -> tuple[int, int]:
        return int(self.patch.grid.xs[self.index[1]]), int(self.patch.grid.ys[self.index[0]])

    @property
    def z_m(self) -> float:
        return float(self.patch.depth_m[self.index])

    @property
    def is_whole_object(self) -> bool:
        return self.object_mask is not None and bool(
            np.count_nonzero(self.part_mask)
            > _LIMITS.whole_object_fraction * np.count_nonzero(self.object_mask)
        )

    @property
    def matches_mask_shape(self) -> bool:
        """Whether the surface fills the mask and ends with it, which background seldom does."""
        return (
            self.weight_fraction > _LIMITS.majority_weight
            and self.boundary.has_min_step_ratio(_LIMITS.mask_fit_step_ratio)
            and self.boundary.step_fraction >= _LIMITS.min_step_fraction
        )

    @cached_property
    def object_boundary(self) -> BoundaryProfile:
        assert self.object_mask is not None
        return compute_boundary_profile(
            self.pixel_xy, self.object_mask, self.depth_image_m, self.patch
        )

    @cached_property
    def silhouette(self) -> Silhouette:
        mask, patch = self.object_mask, self.patch
        assert mask is not None
        if np.array_equal(mask, self.part_mask):
            return Silhouette(patch, self.index)
        object_patch = DepthPatch.from_images(
            mask, mask, self.pixel_xy, self.depth_image_m, patch.camera
        )
        assert object_patch is not None  # its grid passes through the pose's reading
        return Silhouette(object_patch, object_patch.grid.peak_index)

    @cached_property
    def peak_distance_samples(self) -> float:
        """The distance from the peak to the surface, in samples."""
        return float(self.patch.peak_distance[self.surface_mask].min())

    @cached_property
    def near_peak_mask(self) -> Mask:
        return self.patch.mask & (self.patch.peak_distance <= self.patch.peak_error)

    @cached_property
    def weight_fraction(self) -> float:
        return self.patch.compute_weight_fraction(self.surface_mask)

    @cached_property
    def hole_mask(self) -> Mask:
        return select_large_holes(self.patch, np.isnan(self.patch.depth_m))

    @cached_property
    def shadow_and_interior_masks(self) -> tuple[Mask, Mask]:
        return classify_holes(self.patch, self.hole_mask, self.surface_mask)

    @cached_property
    def boundary(self) -> BoundaryProfile:
        """The profile of the surface's own boundary, with its interior holes filled."""
        closed_mask = close_mask(self.surface_mask, 2)
        mask = self.patch.grid.upsample_mask(closed_mask | self.shadow_and_interior_masks[1])
        return compute_boundary_profile(self.pixel_xy, mask, self.depth_image_m, self.patch)


def validate_surface(candidate: SurfaceCandidate) -> DepthFailure | None:
    """Return the first check that `candidate` fails, or None if it passes all."""
    return (
        _check_peak_distance(candidate)
        or _check_nearer_readings(candidate)
        or _check_holes(candidate)
        or _check_thin_mask(candidate)
        or validate_object_surface(candidate)
    )


def is_silhouette_confirmed(candidate: SurfaceCandidate) -> bool:
    """Return whether depth follows the object mask closely enough to disregard the peak.

    This is stricter than `_check_object_boundary`, because no other check supports it.
    """
    silhouette = candidate.silhouette
    match = silhouette.match
    is_confirmed = match.coverage > _LIMITS.min_confirmed_coverage and (
        (
            match.outside_fraction < _LIMITS.max_confirmed_outside_fraction
            and _matches_silhouette(silhouette)
        )
        or _is_raised_within_mask(candidate)
        or _is_bounded_in_clutter(candidate)
        or _has_edges_along_contour(silhouette)
    )
    return is_confirmed and _check_transparent_lid(candidate) is None


def validate_object_surface(candidate: SurfaceCandidate) -> DepthFailure | None:
    """Run only the checks that the pose is on the object, wherever the peak is."""
    if candidate.object_mask is None:
        return None
    return _check_object_boundary(candidate) or _check_transparent_lid(candidate)


def _check_peak_distance(candidate: SurfaceCandidate) -> DepthFailure | None:
    """Reject a pose that has moved from an unmeasurable part to a measurable neighbour."""
    patch, index, z_m = candidate.patch, candidate.index, candidate.z_m
    distance_m = float(patch.peak_distance[index]) * patch.spacing_m
    failure = DepthFailure(DepthCheck.PEAK_DISTANCE, {"distance_mm": 1000 * distance_m})
    # On a plateau of the heatmap, the peak carries no more information than the mask.
    if patch.heatmap[index] >= patch.heatmap[patch.peak_index]:
        near_mask = patch.mask & (patch.depth_m < z_m + _LIMITS.object_depth_range_m)
        if (candidate.surface_mask | near_mask).sum() > MIN_PART_WEIGHT * patch.mask.sum():
            return None
    offset_m = distance_m - (candidate.peak_distance_samples + EDGE_WIDTH_SAMPLES) * patch.spacing_m
    if offset_m > _LIMITS.max_peak_offset_m:
        return failure
    max_gap = max(_LIMITS.position_tolerance_m / patch.spacing_m, patch.blur_radius + 1)
    if candidate.object_mask is None or candidate.peak_distance_samples <= max_gap:
        return None
    # The peak is on the object, so background may show there only through an opening in the object.
    peak_offset_m = patch.depth_m[patch.peak_index] - z_m
    if patch.reliable_mask[patch.peak_index] and abs(peak_offset_m) < _LIMITS.object_depth_range_m:
        return None
    is_in_opening = is_enclosed(patch.peak_index, patch.depth_m < z_m + peak_offset_m / 2)
    return None if is_in_opening else failure


def _check_nearer_readings(candidate: SurfaceCandidate) -> DepthFailure | None:
    """Reject a surface that has readings of a thin part in front of it."""
    patch = candidate.patch
    nearer_mask = _find_nearer_readings(candidate)
    if nearer_mask.any() and not _is_ring_around_peak(nearer_mask & ~candidate.surface_mask, patch):
        # A thin part may alternate between readings and holes.
        trace_mask = nearer_mask | np.isnan(patch.depth_m)
        nearer_mask &= select_components(trace_mask, candidate.near_peak_mask)
    if not nearer_mask.any():
        return None
    if candidate.weight_fraction > _LIMITS.dominant_weight and candidate.matches_mask_shape:
        return None
    if candidate.is_whole_object and _matches_silhouette(candidate.silhouette):
        return None  # the nearer readings are the object's own, such as a bowl's front rim
    offset_m = float(np.abs(candidate.z_m - patch.depth_m[nearer_mask]).max())
    # If the surface has steps on most sides, slightly nearer readings are ridges on it. One that
    # is under the peak needs steps only across its width, as a handle that joins a higher rim.
    boundary = candidate.boundary
    if (
        offset_m < _LIMITS.max_ridge_height_m
        and patch.peak_distance[nearer_mask].min() + 2 >= candidate.peak_distance_samples
        and (
            (
                boundary.has_min_step_ratio(_LIMITS.ridge_step_ratio)
                and boundary.step_fraction >= _LIMITS.free_standing_step_fraction
            )
            or (
                candidate.peak_distance_samples == 0
                and candidate.matches_mask_shape
                and boundary.has_opposite_steps.mean() >= _LIMITS.min_opposite_step_fraction
            )
        )
    ):
        return None
    values = {
        "sample_count": int(nearer_mask.sum()),
        "offset_mm": 1000 * offset_m,
        "z_m": candidate.z_m,
    }
    return DepthFailure(DepthCheck.NEARER_READINGS, values)


def _find_nearer_readings(candidate: SurfaceCandidate) -> Mask:
    """Return the readings that may belong to a thin part in front of the surface or beside it."""
    patch, depth_m = candidate.patch, candidate.patch.depth_m
    margin_m = _LIMITS.position_tolerance_m + 2 * patch.noise_m
    nearer_mask = patch.mask & (depth_m < candidate.z_m - margin_m)
    if not nearer_mask.any() and candidate.peak_distance_samples == 0:
        return nearer_mask
    kernel = np.ones((_LIMITS.thin_part_samples,) * 2, np.uint8)
    background_m = cv2.morphologyEx(np.fmax(depth_m, 0), cv2.MORPH_CLOSE, kernel)
    gap, surface_m = find_nearest_values(depth_m, candidate.surface_mask)
    gap_m = gap * patch.spacing_m
    skipped_mask = patch.mask & (patch.peak_distance < candidate.peak_distance_samples)
    skipped_mask &= gap_m > _LIMITS.position_tolerance_m / 2
    found_mask = (nearer_mask | skipped_mask) & (background_m - depth_m > margin_m)
    if candidate.object_mask is None:  # otherwise both sides of a step belong to the object
        found_mask |= nearer_mask & (surface_m - gap_m - depth_m > margin_m)
    return found_mask & (np.count_nonzero(found_mask) > 1)  # a single reading is speckle


def _check_holes(candidate: SurfaceCandidate) -> DepthFailure | None:
    """Reject a surface if a hole near the peak may be the part."""
    if not _can_contain_part(candidate, candidate.hole_mask) or _has_only_benign_holes(candidate):
        return None
    values = count_valid_pixels(candidate.part_mask, candidate.depth_image_m)
    return DepthFailure(DepthCheck.HOLE_AT_PEAK, values)


def _has_only_benign_holes(candidate: SurfaceCandidate) -> bool:
    """Return whether the holes are specular highlights on the surface, or its shadow."""
    patch, peak_index = candidate.patch, candidate.patch.peak_index
    shadow_mask, interior_mask = candidate.shadow_and_interior_masks
    if (
        candidate.hole_mask[peak_index]
        and not interior_mask[peak_index]
        and candidate.peak_distance_samples * patch.spacing_m > _LIMITS.position_tolerance_m / 2
    ):
        return False
    # A hole that extends from the peak to the mask's boundary may be an unmeasured thin part.
    border_mask = dilate_mask(~patch.mask, 1)
    border_mask &= patch.peak_distance * patch.spacing_m > _LIMITS.position_tolerance_m
    is_crossing = (select_components(interior_mask, candidate.near_peak_mask) & border_mask).any()
    # A whole object has no step where it meets its support. `_check_object_boundary` covers it.
    is_dominant = candidate.weight_fraction > _LIMITS.dominant_weight
    if is_dominant and not is_crossing and candidate.is_whole_object:
        return True
    boundary = candidate.boundary
    if candidate.matches_mask_shape and (
        not is_crossing or boundary.has_min_step_ratio(_LIMITS.crossing_hole_step_ratio)
    ):
        return True
    is_narrow = boundary.has_opposite_steps.any() and boundary.has_min_step_ratio(
        _LIMITS.shadow_step_ratio
    )
    is_under_peak = candidate.weight_fraction > _LIMITS.majority_weight and (
        candidate.object_mask is not None or candidate.surface_mask[peak_index]
    )
    unexplained_mask = select_large_holes(patch, candidate.hole_mask & ~dilate_mask(shadow_mask, 1))
    return bool(is_narrow or is_under_peak) and not _can_contain_part(candidate, unexplained_mask)


def _can_contain_part(candidate: SurfaceCandidate, hole_mask: Mask) -> bool:
    """Return whether `hole_mask` is near the peak, has much of the weight, or rings the peak."""
    patch, hole_mask = candidate.patch, hole_mask & candidate.patch.mask
    return bool(hole_mask.any()) and bool(
        (hole_mask & candidate.near_peak_mask).any()
        or patch.compute_weight_fraction(hole_mask) > MIN_PART_WEIGHT
        or _is_ring_around_peak(hole_mask, patch)
    )


def _is_ring_around_peak(mask: Mask, patch: DepthPatch) -> bool:
    return is_enclosed(patch.peak_index, select_largest_component(mask))


def _check_thin_mask(candidate: SurfaceCandidate) -> DepthFailure | None:
    """Require a step on both sides of a part that could fall between the depth pixels."""
    patch = candidate.patch
    if (
        candidate.object_mask is not None
        or erode_mask(patch.mask, 2).any()
        or patch.peak_distance[patch.mask].max() <= _LIMITS.thin_part_samples
        or candidate.boundary.has_opposite_steps.any()
    ):
        return None
    width_px = round(2 * float(patch.border_distance.max()) * patch.grid.stride)
    return DepthFailure(DepthCheck.THIN_MASK, {"width_px": width_px, "z_m": candidate.z_m})


def _check_object_boundary(candidate: SurfaceCandidate) -> DepthFailure | None:
    """Reject background that shows inside the object mask."""
    boundary = candidate.object_boundary
    is_supported = (
        (_has_boundary_steps(boundary) and not _contains_background(candidate))
        or _is_raised_from_support(candidate)
        or _matches_silhouette(candidate.silhouette)
        or _is_free_standing(candidate)
    )
    is_valid = (is_supported and not _has_different_shape(candidate)) or _has_blurred_edges(
        candidate
    )
    if candidate.is_on_front and (height_m := _measure_front_height_m(candidate)) is not None:
        # A front may be flush. What shows through a glass door is behind its frame on most sides.
        is_recessed = np.mean(boundary.protrusion_m < -_LIMITS.max_front_recess_m) > 0.5
        is_valid = not is_recessed or height_m > _LIMITS.position_tolerance_m
    if is_valid:
        return None
    values = {
        "z_m": candidate.z_m,
        "continuous_count": int(boundary.is_continuous.sum()),
        "step_count": int(boundary.has_depth_step.sum()),
        "direction_count": DIRECTION_COUNT,
    }
    return DepthFailure(DepthCheck.OBJECT_BOUNDARY, values)


def _measure_front_height_m(candidate: SurfaceCandidate) -> float | None:
    """Return the pose's height above the object's plane, or None if there is no such plane."""
    assert candidate.object_mask is not None
    camera = candidate.patch.camera
    position_m = camera.compute_rays([candidate.pixel_xy])[0] * candidate.z_m
    plane = fit_front_plane(position_m, candidate.object_mask, candidate.depth_image_m, camera)
    return None if plane is None else float(position_m @ plane[:3] + plane[3])


def _check_transparent_lid(candidate: SurfaceCandidate) -> DepthFailure | None:
    """Reject a container's floor if it is indistinguishable from the support under a lid."""
    protrusion_m = candidate.object_boundary.protrusion_m
    is_level = np.abs(protrusion_m) < _LIMITS.max_level_protrusion * candidate.patch.min_height_m
    if 2 * is_level.sum() <= np.isfinite(protrusion_m).sum():  # saves computing the silhouette
        return None
    silhouette = candidate.silhouette
    if silhouette.rim_mask is None:
        return None
    rim_height_mm = 1000 * float(silhouette.heights_m[silhouette.rim_mask].max())
    values = {"z_m": candidate.z_m, "rim_height_mm": rim_height_mm}
    return DepthFailure(DepthCheck.TRANSPARENT_LID, values)


def _contains_background(candidate: SurfaceCandidate) -> bool:
    """Return whether much of the object mask shows something behind the pose's surface.

    The steps on the boundary then belong to clutter that overlaps the mask by chance.
    """
    return bool(
        candidate.object_boundary.is_continuous.mean() > _LIMITS.max_unverified_continuous_fraction
        and candidate.silhouette.match.background_fraction > _LIMITS.max_stepped_background_fraction
    )


def _has_different_shape(candidate: SurfaceCandidate) -> bool:
    """Return whether the surface is another object's, seen through a transparent one."""
    if candidate.object_boundary.is_continuous.mean() <= _LIMITS.min_suspect_continuous_fraction:
        return False
    silhouette = candidate.silhouette
    match, height_m = silhouette.match, silhouette.pose_height_m
    # No misalignment explains a surface that leaves the mask on both sides without filling it.
    if (
        match.two_sided_fraction > _LIMITS.max_crossing_two_sided_fraction
        and match.background_fraction > _LIMITS.max_crossing_background_fraction
    ):
        return True
    if abs(height_m) < silhouette.tolerance_m:  # a flat object's contour may be planar
        return False
    is_tall = height_m > _LIMITS.max_low_object_height_m
    if is_tall and match.background_fraction > _LIMITS.max_background_fraction:
        return silhouette.contour.planar_fraction > _LIMITS.max_unfilled_planar_fraction
    return silhouette.contour.planar_fraction > _LIMITS.max_planar_fraction


def _is_free_standing(candidate: SurfaceCandidate) -> bool:
    """Return whether the surface matches the mask with steps on both sides, as a handle does."""
    return (
        candidate.matches_mask_shape
        and candidate.boundary.has_min_step_ratio(_LIMITS.free_standing_step_ratio)
        and float(candidate.boundary.has_opposite_steps.mean())
        >= _LIMITS.free_standing_step_fraction
    )


def _has_blurred_edges(candidate: SurfaceCandidate) -> bool:
    """Return whether the pose protrudes from within a contour that depth follows with ramps.

    Stereo matching blurs steps into ramps, which join an object to its support and its neighbours.
    A camera that leaves steps sharp has shown them to the other checks already.
    """
    silhouette, protrusion_m = candidate.silhouette, candidate.object_boundary.protrusion_m
    min_height_m = silhouette.patch.min_height_m
    is_protruding = protrusion_m > _LIMITS.min_blurred_protrusion * min_height_m
    return bool(
        silhouette.half_width > _LIMITS.min_blurred_half_width
        and not silhouette.pose_height_m < silhouette.support_residual_m + min_height_m  # or NaN
        and 2 * is_protruding.sum() > np.isfinite(protrusion_m).sum()
        and silhouette.edges.edge_fraction > _LIMITS.min_edge_fraction
        and silhouette.edges.blurred_fraction > _LIMITS.min_blurred_fraction
        and silhouette.edges.local_blurred_fraction > _LIMITS.min_local_blurred_fraction
    )


def _has_boundary_steps(boundary: BoundaryProfile) -> bool:
    """Return whether depth has a step along enough of the object mask's boundary."""
    if not boundary.is_in_image.any():  # the object fills the image
        return True
    # Depth cameras dilate the foreground, so a surface may end just outside the boundary.
    is_wide = boundary.length.min() >= 2 * EDGE_WIDTH_SAMPLES
    is_measured = boundary.has_depth_step & ~boundary.is_missing
    has_end = (boundary.has_depth_step | boundary.has_outer_step) & ~boundary.has_nearer_surface
    if (
        is_wide
        and has_end.mean() >= _LIMITS.enclosing_step_fraction
        and (is_measured & get_opposite_values(is_measured)).any()
    ):
        return True
    # Clutter has outer steps by chance, so in fewer directions they count only if the surface
    # ends on both sides of its width.
    chord_lengths = boundary.length + get_opposite_values(boundary.length)
    is_unbounded = boundary.is_continuous & ~boundary.has_outer_step
    ends_across_width = not (
        is_unbounded & (chord_lengths <= compute_quantile(chord_lengths, 0.5))
    ).any()
    is_dilated = boundary.is_continuous & boundary.has_outer_step & ends_across_width
    has_step = boundary.has_depth_step | (is_dilated & get_opposite_values(is_dilated))
    # An edge in the background may follow the boundary by chance, but only on one side.
    is_two_sided = (
        has_step & get_opposite_values(has_step)
    ).mean() >= _LIMITS.min_opposite_step_fraction
    continuous_count = (boundary.is_continuous & ~is_dilated).sum()
    # A step behind a nearer surface counts only if the pose is centred in the mask, as on a pot's
    # floor. Off centre, the pose may be on the background in a handle's opening.
    if boundary.length.max() > _LIMITS.max_centered_length_ratio * boundary.length.min():
        has_step &= ~boundary.has_nearer_surface
    # Missing depth may be the limit of the sensor's field of view instead of the object's edge.
    if boundary.is_continuous.mean() > _LIMITS.max_continuous_fraction:
        has_step &= ~boundary.is_missing
    step_count = has_step.sum()
    if step_count < _LIMITS.min_step_fraction * boundary.is_in_image.sum():
        return False
    if is_wide:  # a wide surface may continue into adjacent objects at the same depth
        min_ratio = (
            _LIMITS.wide_two_sided_step_ratio if is_two_sided else _LIMITS.wide_one_sided_step_ratio
        )
        return bool(step_count >= min_ratio * continuous_count)
    return not continuous_count or bool(
        is_two_sided and step_count >= _LIMITS.narrow_step_ratio * continuous_count
    )


def _matches_silhouette(silhouette: Silhouette) -> bool:
    """Return whether the surface fills the object mask's readings and ends with the mask.

    This accepts objects that touch others or have holes along their boundary.
    """
    height_m = silhouette.pose_height_m
    if abs(height_m) < silhouette.support_residual_m + silhouette.tolerance_m:
        return False  # the pose may be on the support
    match = silhouette.match
    if (  # the surface lies entirely within the mask, whose remainder may be low or a hole
        match.outside_fraction < _LIMITS.max_isolated_outside_fraction
        and match.coverage > _LIMITS.min_isolated_coverage
        and match.background_fraction < _LIMITS.max_isolated_background_fraction
        and silhouette.half_width > _LIMITS.min_aligned_half_width
        and not height_m < 0
    ):
        return True
    if match.background_fraction > _LIMITS.max_background_fraction:
        return False
    is_raised = height_m > 0 and silhouette.support_fraction > _LIMITS.min_raised_support_fraction
    return (
        is_raised
        and match.outside_fraction < _LIMITS.max_raised_outside_fraction
        and match.two_sided_fraction < _LIMITS.max_raised_two_sided_fraction
    ) or (
        match.aligned_fraction > _LIMITS.min_aligned_fraction
        and match.coverage > _LIMITS.min_aligned_coverage
        and match.outside_fraction < _LIMITS.max_aligned_outside_fraction
        and match.two_sided_fraction < _LIMITS.max_two_sided_fraction
        and silhouette.half_width > _LIMITS.min_aligned_half_width
    )


def _has_edges_along_contour(silhouette: Silhouette) -> bool:
    """Return whether depth has a step, a crease or a hole's edge along nearly the whole contour.

    This accepts a partly measured object, whose boundary has few steps between two readings. The
    less of the mask the surface covers, the less of the contour may be planar.
    """
    min_height_m = silhouette.support_residual_m + silhouette.patch.min_height_m
    match = silhouette.match
    return (
        not abs(silhouette.pose_height_m) < min_height_m  # NaN if there is no support
        and match.outside_fraction < _LIMITS.max_bounded_outside_fraction
        and silhouette.surface_area > _LIMITS.min_contour_surface_area
        and silhouette.contour.planar_fraction < _LIMITS.max_planar_per_coverage * match.coverage
        and silhouette.contour.missing_fraction < _LIMITS.max_missing_fraction
    )


def _is_raised_within_mask(candidate: SurfaceCandidate) -> bool:
    """Return whether the surface is above the support and lies entirely within the object mask.

    This accepts one surface of an object whose other surfaces are unmeasured or farther away.
    """
    silhouette = candidate.silhouette
    match = silhouette.match
    is_raised = (
        silhouette.pose_height_m > silhouette.support_residual_m + silhouette.patch.min_height_m
    )
    if not is_raised or match.outside_fraction >= _LIMITS.max_isolated_outside_fraction:
        return False
    if silhouette.half_width <= _LIMITS.min_aligned_half_width:
        return match.aligned_fraction > _LIMITS.min_narrow_aligned_fraction
    return match.coverage > _LIMITS.min_isolated_coverage and (
        match.background_fraction < _LIMITS.max_isolated_background_fraction
        or candidate.object_boundary.measured_step_fraction > _LIMITS.min_measured_step_fraction
    )


def _is_bounded_in_clutter(candidate: SurfaceCandidate) -> bool:
    """Return whether the surface fills the object mask's readings and leaves it on one side only.

    This accepts an object that stands on another or is partly occluded, and so has no support
    plane around it.
    """
    silhouette, boundary = candidate.silhouette, candidate.object_boundary
    match = silhouette.match
    continuous_fraction = float(boundary.is_continuous.mean())
    has_boundary = continuous_fraction < _LIMITS.max_bounded_continuous_fraction or (
        boundary.measured_step_fraction
        >= max(continuous_fraction, _LIMITS.min_measured_step_fraction)
    )
    return (
        silhouette.half_width > _LIMITS.min_aligned_half_width
        and match.coverage > _LIMITS.min_bounded_coverage
        and match.background_fraction < _LIMITS.max_background_fraction
        and match.outside_fraction < _LIMITS.max_bounded_outside_fraction
        and match.two_sided_fraction < _LIMITS.max_bounded_two_sided_fraction
        and has_boundary
    )


def _is_raised_from_support(candidate: SurfaceCandidate) -> bool:
    """Return whether a shape like the object mask rises from a plane, with the pose on that shape.

    This accepts objects that are too low or too blurred to have steps. The pose may be nearly
    level with the support on a low object, such as a knife's blade, or on the floor of a bowl.
    """
    silhouette = candidate.silhouette
    patch, tolerance_m = silhouette.patch, silhouette.tolerance_m
    heights_m = silhouette.heights_m[patch.mask & np.isfinite(silhouette.heights_m)]
    if (
        len(heights_m) < _LIMITS.min_valid_fraction * patch.mask.sum()
        or silhouette.support_fraction <= _LIMITS.min_support_fraction
    ):
        return False
    bottom_m, top_m = compute_quantiles(heights_m, (0.1, 0.9))
    pose_height_m, support_residual_m = silhouette.pose_height_m, silhouette.support_residual_m
    if min(bottom_m, pose_height_m) < -tolerance_m:  # no object lies below its support
        return False
    is_low = top_m <= _LIMITS.max_low_object_height_m
    # A curved support is extrapolated under the mask, with an error of up to its sagitta.
    uncertainty_m = max(patch.min_height_m / 2, silhouette.sagitta_m)
    min_top_m = support_residual_m + max(_LIMITS.min_low_object_height_m, uncertainty_m)
    if pose_height_m > support_residual_m + tolerance_m:
        threshold_m = (support_residual_m + max(pose_height_m, top_m / 2)) / 2
    elif np.isfinite(pose_height_m) and is_low and top_m > min_top_m:
        threshold_m = support_residual_m + min((top_m - support_residual_m) / 2, patch.min_height_m)
    elif pose_height_m > support_residual_m and _is_bowl_floor(candidate):
        threshold_m = support_residual_m + tolerance_m
    else:
        return False
    max_ratio = _LIMITS.max_low_outside_ratio if is_low else _LIMITS.max_tall_outside_ratio
    if pose_height_m <= threshold_m:
        max_ratio = _LIMITS.max_flat_outside_ratio
    inside_count, outside_count = silhouette.count_raised_samples(threshold_m)
    if outside_count >= max_ratio * inside_count:
        return False
    # With misaligned depth, the raised area extends past the mask on one side. If it does so on
    # opposite sides, it belongs to another object behind a transparent one.
    return (
        pose_height_m <= 2 * tolerance_m
        or outside_count < _LIMITS.max_dilated_outside_ratio * inside_count
        or silhouette.match.two_sided_fraction <= _LIMITS.max_raised_area_two_sided_fraction
    )


def _is_bowl_floor(candidate: SurfaceCandidate) -> bool:
    """Return whether the surface rises around the pose without steps toward the camera."""
    if candidate.object_boundary.has_nearer_surface.mean() > _LIMITS.max_bowl_occlusion_fraction:
        return False
    silhouette = candidate.silhouette
    is_raised = silhouette.heights_m > silhouette.support_residual_m + silhouette.tolerance_m
    return is_in_convex_hull(silhouette.index, silhouette.patch.mask & is_raised)

"""Ranked poses at which to put an object down, from depth and the masks of the anchors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, FloatMap, Mask
from tokag_ros.geometry.free_space import (
    FreeSpace,
    Grid,
    find_container_space,
    find_dominant_level_m,
    find_level_space,
)
from tokag_ros.geometry.masks import resize_map
from tokag_ros.geometry.opening import Opening, find_rim
from tokag_ros.geometry.pose import Pose
from tokag_ros.geometry.relations import (
    DIRECTIONS,
    Extent,
    Relation,
    compute_between_costs,
    compute_side_costs,
)
from tokag_ros.geometry.surface_view import SurfaceView
from tokag_ros.geometry.target_space import TargetSpace

MAX_SPOT_COUNT = 5
SUPPORT_RELATIONS = (Relation.ON, Relation.IN)


@dataclass(frozen=True)
class PlacementParameters:
    """All values were chosen by hand. A gap is between the disc and the anchor's footprint."""

    max_angle_rad: float = np.radians(45)  # from a direction's axis, at the anchor's centre
    max_gap_m: float = 0.3  # for a direction
    max_next_to_gap_m: float = 0.1
    gap_scale_m: float = 0.15  # over which the score falls by a factor of e
    margin_scale_m: float = 0.02  # of the clearance beyond the radius, over which the score rises
    min_margin_score: float = 0.2
    max_level_offset_m: float = 0.15  # an anchor that starts farther from the surface is on another
    min_container_depth_m: float = 0.01
    min_spot_distance_m: float = 0.03  # it is at least a diameter, so that all spots can be used
    covered_score_ratio: float = 0.5  # in the heatmap, under a disc and away from its centre
    max_visible_drop_m: float = 0.06  # a point further below a pose is not drawn in the heatmap


_PARAMETERS = PlacementParameters()


@dataclass(frozen=True, eq=False)
class LocationTerm:
    """One relation of a location. `masks` [H, W] are its anchors'; none stands for the surface."""

    relation: Relation
    masks: tuple[Mask, ...] = ()
    side_xy: tuple[int, int] | None = None  # as in `compute_side_costs`


@dataclass(frozen=True, eq=False)
class Spot:
    pixel: tuple[int, int]
    score: float  # from 0 to 1
    mask: Mask  # [H, W], the object's footprint
    pose: Pose | None = None  # in the optical frame


@dataclass(frozen=True, eq=False)
class Placement:
    """`heatmap` [H, W] is the free space. It is highest at the best centres of the footprint."""

    heatmap: FloatMap
    spots: list[Spot] = field(default_factory=list)  # by descending score
    opening: Opening | None = None  # in the optical frame
    max_radius_m: float = 0.0  # the largest clearance at the location


class MissingDepthError(ValueError):
    """An anchor has too little depth for its position to be measured."""


def find_placement(
    view: SurfaceView,
    terms: Sequence[LocationTerm],
    radius_m: float,
    target_space: TargetSpace | None = None,
) -> Placement:
    """Return where a disc of `radius_m` rests, satisfies all `terms`, and is in `target_space`.

    At most one of `terms` is `ON` or `IN`. Raises `MissingDepthError`.
    """
    extents = [_measure_anchors(view, term) for term in terms]
    support_index = next(
        (index for index, term in enumerate(terms) if term.relation in SUPPORT_RELATIONS), None
    )
    opening = None
    if support_index is not None and terms[support_index].masks:
        support, (extent,) = terms[support_index], extents[support_index]
        spaces, opening = _find_spaces_on_anchor(view, support, extent, radius_m)
    else:
        spaces = [_find_space_around_anchors(view, terms, extents, radius_m)]
    max_radius_m = 0.0
    for space in spaces:
        scores = np.ones(space.grid.shape, np.float32)
        for term, anchors in zip(terms, extents, strict=True):
            scores *= _score_term(space.grid, term, anchors, radius_m)
        if target_space:
            cells_m = np.column_stack([*space.grid.xy_m, space.heights_m.ravel()])
            cells_m = cells_m @ view.to_camera[:3, :3].T + view.to_camera[:3, 3]
            scores *= target_space.contains(cells_m).reshape(scores.shape)
        max_radius_m = max(max_radius_m, float(space.clearances_m[scores > 0].max(initial=0)))
        margins_m = space.clearances_m - radius_m
        decays = np.exp(-margins_m.clip(0) / _PARAMETERS.margin_scale_m)
        scores *= (margins_m >= 0) * (1 - (1 - _PARAMETERS.min_margin_score) * decays)
        if spots := _select_spots(view, space, scores, radius_m):
            covered = _PARAMETERS.covered_score_ratio * space.grid.dilate_map(scores, radius_m)
            heatmap = _render_heatmap(view, space, np.maximum(scores, covered))
            return Placement(heatmap, spots, opening, max_radius_m)
    heatmap = np.zeros((view.camera.height, view.camera.width), np.float32)
    return Placement(heatmap, [], opening, max_radius_m)


def _measure_anchors(view: SurfaceView, term: LocationTerm) -> list[Extent]:
    extents = [extent for mask in term.masks if (extent := view.measure_extent(mask))]
    if len(extents) < len(term.masks):
        raise MissingDepthError
    return extents or [view.measure_surface()]


def _find_spaces_on_anchor(
    view: SurfaceView, term: LocationTerm, extent: Extent, radius_m: float
) -> tuple[list[FreeSpace], Opening | None]:
    """Return the anchor's level surface and its curved inside, as far as it has them."""
    mask, spaces = view.sample_mask(term.masks[0]), []
    level_m = find_dominant_level_m(extent.points, view.tolerance_m)
    rim = find_rim(view.get_points_m(mask), view.camera_position_m)
    if term.relation is Relation.ON or level_m < extent.high[2] - _PARAMETERS.min_container_depth_m:
        grid = Grid.from_bounds(extent.points.min(axis=0), extent.points.max(axis=0))
        spaces.append(find_level_space(view, grid, level_m, mask))
    if rim is None:
        return spaces, None
    opening, hull_m = rim
    spaces.append(find_container_space(view, mask, hull_m, opening.rim_height_m, radius_m))
    return spaces, opening.transform(view.to_camera) if term.relation is Relation.IN else None


def _find_space_around_anchors(
    view: SurfaceView, terms: Sequence[LocationTerm], extents: list[list[Extent]], radius_m: float
) -> FreeSpace:
    """Return the free space on the surface that the anchors stand on."""
    masks = [view.sample_mask(mask) for term in terms for mask in term.masks]
    is_other = ~np.any([np.zeros_like(view.surface_mask), *masks], axis=0)
    anchors = [
        extent for term, group in zip(terms, extents, strict=True) if term.masks for extent in group
    ]
    if not anchors:
        points_m = extents[0][0].points
        grid = Grid.from_bounds(points_m.min(axis=0), points_m.max(axis=0))
        return find_level_space(view, grid, 0.0, is_other)
    low_m = np.min([anchor.low for anchor in anchors], axis=0)
    high_m = np.max([anchor.high for anchor in anchors], axis=0)
    reach_m, level_m = _PARAMETERS.max_gap_m + 2 * radius_m, 0.0
    grid = Grid.from_bounds(low_m - reach_m, high_m + reach_m)
    if abs(low_m[2]) > _PARAMETERS.max_level_offset_m and all(term.masks for term in terms):
        points_m = view.get_points_m(is_other)
        depths_m = low_m[2] + view.tolerance_m - points_m[:, 2]
        is_near = (depths_m > 0) & (depths_m < _PARAMETERS.max_level_offset_m / 2)
        is_near &= grid.find_indices(points_m)[1]
        if is_near.any():  # a shelf, or the floor beside the table
            level_m = find_dominant_level_m(points_m[is_near], view.tolerance_m)
    return find_level_space(view, grid, level_m, is_other)


def _score_term(
    grid: Grid, term: LocationTerm, anchors: Sequence[Extent], radius_m: float
) -> FloatArray:
    """Return how well each cell satisfies `term`: 1 at best, and 0 if it does not."""
    xy_m, anchor = grid.xy_m.T, anchors[0]
    if term.relation in SUPPORT_RELATIONS:
        if term.side_xy is None:
            return np.ones(grid.shape)
        return convert_costs_to_scores(compute_side_costs(term.side_xy, xy_m, anchor)).reshape(
            grid.shape
        )
    is_outside = ~np.any([grid.draw_polygon(item.compute_hull()) for item in anchors], axis=0)
    gaps_m = grid.compute_clearances_m(is_outside, has_border=False).ravel() - radius_m
    if term.relation is Relation.BETWEEN:
        scores = convert_costs_to_scores(compute_between_costs(xy_m, anchors))
        distances_m = np.linalg.norm(xy_m - (anchor.center + anchors[1].center)[:2] / 2, axis=1)
    elif term.relation in DIRECTIONS:
        axis, sign = DIRECTIONS[term.relation]
        offsets_m = xy_m - anchor.center[:2]
        across_m, along_m = np.abs(offsets_m[:, 1 - axis]), sign * offsets_m[:, axis]
        angles_rad = np.arctan2(across_m, along_m)
        scores = convert_costs_to_scores(angles_rad / _PARAMETERS.max_angle_rad)
        scores *= gaps_m <= _PARAMETERS.max_gap_m
        # The best spot is beyond all of the anchor, even a long one that lies diagonally.
        offsets_m[:, axis] -= sign * ((anchor.high - anchor.low)[axis] / 2 + radius_m)
        distances_m = np.linalg.norm(offsets_m, axis=1)
    else:
        scores, distances_m = gaps_m <= _PARAMETERS.max_next_to_gap_m, gaps_m
    scores = scores * (gaps_m >= 0) * np.exp(-distances_m.clip(0) / _PARAMETERS.gap_scale_m)
    return np.asarray(scores.reshape(grid.shape))


def convert_costs_to_scores(costs: FloatArray) -> FloatArray:
    """Map a relation's cost of 0 to a score of 1, and a cost of 1 or more to 0."""
    return np.asarray(1 - np.square(costs.clip(0, 1)))


def _select_spots(
    view: SurfaceView, space: FreeSpace, scores: FloatArray, radius_m: float
) -> list[Spot]:
    """Return the maxima of `scores` whose discs do not overlap."""
    remaining, xy_m, camera = scores.flatten(), space.grid.xy_m, view.camera
    min_distance_m = max(2 * radius_m, _PARAMETERS.min_spot_distance_m)
    spots: list[Spot] = []
    while len(spots) < MAX_SPOT_COUNT and remaining[index := int(remaining.argmax())] > 0:
        position_m = np.append(xy_m[:, index], space.heights_m.flat[index]).astype(float)
        score = float(remaining[index])
        remaining[np.hypot(*(xy_m - xy_m[:, index, None])) < min_distance_m] = 0
        circle_m = Opening(position_m, np.eye(3)[2], radius_m, 0.0).compute_circle_m()
        pixels_xy = view.project_points(np.vstack([position_m, circle_m]))
        if not np.isfinite(pixels_xy).all():
            continue
        pixels_xy = np.rint(pixels_xy).clip(0, (camera.width - 1, camera.height - 1))
        pixel = int(pixels_xy[0, 0]), int(pixels_xy[0, 1])
        mask = np.zeros((camera.height, camera.width), np.uint8)
        cv2.fillConvexPoly(mask, cv2.convexHull(pixels_xy.astype(np.int32)), (1,))
        rotation, extent_m = np.diag([1.0, -1.0, -1.0]), np.array([2 * radius_m, 2 * radius_m, 0])
        points_m = circle_m.astype(np.float32)
        pose = Pose(position_m, rotation, extent_m, points_m, pixel, "depth", "surface")
        spots.append(Spot(pixel, score, mask.view(bool), pose.transform(view.to_camera)))
    return spots


def _render_heatmap(view: SurfaceView, space: FreeSpace, scores: FloatArray) -> FloatMap:
    points_m = view.smooth_points_m.reshape(-1, 3)
    indices, is_inside = space.grid.find_indices(points_m)
    drops_m = space.heights_m.take(indices) - points_m[is_inside, 2]
    is_support = (drops_m >= -view.tolerance_m) & (drops_m <= _PARAMETERS.max_visible_drop_m)
    values = np.zeros(len(points_m), np.float32)
    values[is_inside] = scores.take(indices) * is_support
    shape = view.camera.height, view.camera.width
    return resize_map(values.reshape(view.surface_mask.shape), shape)

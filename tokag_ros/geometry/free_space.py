"""Where a disc can rest: on a level surface, or inside a container. Unseen space is not free."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, IndexArray, Mask
from tokag_ros.geometry.surface_view import SurfaceView


@dataclass(frozen=True)
class FreeSpaceParameters:
    """All values were chosen by hand."""

    min_cell_m: float = 0.004
    max_side_cells: int = 160
    seen_height_m: float = 0.1  # above the support or the rim, which must be seen to be empty
    seen_level_count: int = 5  # the heights at which that is tested
    clear_height_m: float = 0.25  # above the support or the rim, in which no point may lie
    thin_obstacle_tolerances: float = 2.5  # the height from which an unsmoothed point is one
    container_level_count: int = 24  # the heights at which a container's inside is tested
    max_drop_m: float = 0.03  # from a pose in a container to the highest visible point below it
    max_rest_fraction: float = 0.75  # of a container's depth, above its lowest visible point


_PARAMETERS = FreeSpaceParameters()


@dataclass(frozen=True, eq=False)
class Grid:
    """Square cells in x and y of the surface frame. Rows run along y."""

    origin_m: FloatArray  # [2], the centre of the first cell
    cell_m: float
    shape: tuple[int, int]

    @classmethod
    def from_bounds(cls, low_m: FloatArray, high_m: FloatArray) -> Grid:
        size_m = high_m[:2] - low_m[:2]
        cell_m = max(_PARAMETERS.min_cell_m, float(size_m.max()) / _PARAMETERS.max_side_cells)
        column_count, row_count = (size_m / cell_m).astype(int) + 2
        return cls(low_m[:2].astype(np.float32), cell_m, (int(row_count), int(column_count)))

    @functools.cached_property
    def xy_m(self) -> FloatArray:
        """The cells' centres [2, cell count]."""
        indices_xy = np.indices(self.shape, np.float32)[::-1].reshape(2, -1)
        return np.asarray(indices_xy * self.cell_m + self.origin_m[:, None])

    def find_indices(self, points_m: FloatArray) -> tuple[IndexArray, Mask]:
        """Return the flat indices of those `points_m` [N, 3] that are on the grid, and which."""
        columns = np.rint((points_m[:, 0] - self.origin_m[0]) / self.cell_m)
        rows = np.rint((points_m[:, 1] - self.origin_m[1]) / self.cell_m)
        is_inside = (
            (columns >= 0) & (columns < self.shape[1]) & (rows >= 0) & (rows < self.shape[0])
        )
        return (rows * self.shape[1] + columns)[is_inside].astype(np.intp), is_inside

    def compute_height_map(self, points_m: FloatArray) -> FloatArray:
        """Return the greatest height of `points_m` [N, 3] in each cell; -inf for an empty one."""
        indices, is_inside = self.find_indices(points_m)
        heights_m = np.full(math.prod(self.shape), -np.inf, np.float32)
        np.maximum.at(heights_m, indices, points_m[is_inside, 2])
        return heights_m.reshape(self.shape)

    def draw_polygon(self, vertices_m: FloatArray) -> Mask:
        """Return the cells inside the convex polygon `vertices_m` [M, 1, 2]."""
        mask = np.zeros(self.shape, np.uint8)
        vertices = np.rint((vertices_m - self.origin_m) / self.cell_m).astype(np.int32)
        return cv2.fillConvexPoly(mask, vertices, (1,)).view(bool)

    def dilate_map(self, values: FloatArray, radius_m: float) -> FloatArray:
        """Return the maximum of `values` within `radius_m` of each cell."""
        side = 2 * math.ceil(radius_m / self.cell_m) + 1
        return cv2.dilate(values, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)))

    def compute_clearances_m(self, is_free: Mask, *, has_border: bool = True) -> FloatArray:
        """Return the distance from each cell's centre to the nearest cell that is not free."""
        padded = np.pad(is_free, 1, constant_values=not has_border).view(np.uint8)
        distances = cv2.distanceTransform(padded, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[1:-1, 1:-1]
        return np.asarray((distances - 0.5) * self.cell_m)


@dataclass(frozen=True, eq=False)
class FreeSpace:
    """Maps on `grid`. A disc fits at a cell if its radius is at most the cell's clearance."""

    grid: Grid
    clearances_m: FloatArray
    heights_m: FloatArray  # at which the disc rests


def find_dominant_level_m(points_m: FloatArray, tolerance_m: float) -> float:
    """Return the height of the horizontal surface with the largest area among `points_m` [N, 3]."""
    grid = Grid.from_bounds(points_m.min(axis=0), points_m.max(axis=0))
    heights_m = grid.compute_height_map(points_m)  # by cell, so that a vertical face counts little
    heights_m = np.sort(heights_m[np.isfinite(heights_m)])
    ends = np.searchsorted(heights_m, heights_m + tolerance_m, side="right")
    start = int((ends - np.arange(len(ends))).argmax())
    is_on_level = np.abs(points_m[:, 2] - np.median(heights_m[start : ends[start]])) <= tolerance_m
    return float(np.median(points_m[is_on_level, 2]))


def find_level_space(
    view: SurfaceView, grid: Grid, level_m: float, support_mask: Mask
) -> FreeSpace:
    """Return the free space on the surface at `level_m`, as far as `support_mask` shows it."""
    indices, depths_m = view.find_cells(grid.xy_m, level_m)
    is_support = support_mask & (np.abs(view.smooth_points_m[..., 2] - level_m) <= view.tolerance_m)
    is_free = (is_support.take(indices) & np.isfinite(depths_m)).reshape(grid.shape)
    is_free &= _is_clear_above(view, grid, level_m)
    heights_m = np.full(grid.shape, level_m, np.float32)
    return FreeSpace(grid, grid.compute_clearances_m(is_free), heights_m)


def find_container_space(
    view: SurfaceView, container_mask: Mask, rim_m: FloatArray, rim_height_m: float, radius_m: float
) -> FreeSpace:
    """Return where a disc of `radius_m` can be lowered inside the rim's hull `rim_m` [M, 1, 2].

    The disc stops above everything that is seen or hidden, such as the wall nearest the camera.
    """
    grid = Grid.from_bounds(rim_m.min(axis=(0, 1)), rim_m.max(axis=(0, 1)))
    is_free = grid.draw_polygon(rim_m)
    points_m = view.smooth_points_m
    is_below_rim = points_m[..., 2] <= rim_height_m + view.tolerance_m
    seen_m = grid.compute_height_map(points_m[is_below_rim & container_mask])
    if not np.isfinite(seen_m[is_free]).any():
        return FreeSpace(grid, np.full(grid.shape, -np.inf), seen_m)
    bottom_m = float(np.quantile(seen_m[is_free & np.isfinite(seen_m)], 0.02))
    # What is in the container but not in its mask is another object.
    contents_m = grid.compute_height_map(points_m[is_below_rim & ~container_mask])
    is_free &= contents_m <= np.maximum(seen_m, bottom_m) + view.tolerance_m
    is_free &= _is_clear_above(view, grid, rim_height_m)
    unseen_m = np.full(is_free.shape, bottom_m, np.float32)
    for level_m in np.linspace(bottom_m, rim_height_m, _PARAMETERS.container_level_count).tolist():
        unseen_m[is_free] = np.where(
            view.is_seen_empty(grid.xy_m[:, is_free.ravel()], level_m), unseen_m[is_free], level_m
        )
    clearances_m = grid.compute_clearances_m(is_free)
    if clearances_m.max() < radius_m:
        return FreeSpace(grid, clearances_m, unseen_m)
    heights_m = grid.dilate_map(np.maximum(seen_m, unseen_m), radius_m)
    is_resting = heights_m <= grid.dilate_map(seen_m, radius_m) + _PARAMETERS.max_drop_m
    is_resting &= heights_m <= bottom_m + _PARAMETERS.max_rest_fraction * (rim_height_m - bottom_m)
    return FreeSpace(grid, np.where(is_resting, clearances_m, -np.inf), heights_m)


def _is_clear_above(view: SurfaceView, grid: Grid, level_m: float) -> Mask:
    """Return the cells above which no point lies, and the space is seen to be empty."""
    is_clear = np.ones(math.prod(grid.shape), bool)
    thin_tolerance_m = _PARAMETERS.thin_obstacle_tolerances * view.tolerance_m
    clouds = (view.smooth_points_m, view.tolerance_m), (view.points_m, thin_tolerance_m)
    for points_m, tolerance_m in clouds:
        heights_m = points_m[..., 2] - level_m
        is_obstacle = (heights_m > tolerance_m) & (heights_m < _PARAMETERS.clear_height_m)
        is_clear[grid.find_indices(points_m[is_obstacle])[0]] = False
    step_m = _PARAMETERS.seen_height_m / _PARAMETERS.seen_level_count
    for index in range(1, _PARAMETERS.seen_level_count + 1):
        is_clear &= view.is_seen_empty(grid.xy_m, level_m + index * step_m)
    return is_clear.reshape(grid.shape)

"""The depth image around a part, resampled and segmented into surfaces, support and free space.

A ray is free up to its reading, and no ray outside the image is free. A gap in the depth is an
occlusion shadow if the depth step across it accounts for its width; it is then free up to the
occluder's depth. Any other gap is unexplained, and may show a black or transparent object.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import FloatArray, IndexArray, Mask
from tokag_ros.geometry.camera import Camera
from tokag_ros.geometry.depth_patch import get_depth_resolution_px
from tokag_ros.geometry.masks import (
    close_mask,
    compute_window,
    dilate_mask,
    erode_mask,
    find_nearest_values,
    select_components,
)
from tokag_ros.geometry.planes import fit_support_plane
from tokag_ros.geometry.pose import Pose

CELL_M = 0.002  # the cell size at the part's range; about a depth camera's lateral resolution
FAR_M = 100.0  # stands for a missing reading, so that erosion finds the nearest valid one


@dataclass(frozen=True)
class WorkspaceParameters:
    """Tuned on the real frames and the tuning seeds of benchmarks/grasps."""

    max_grid_radius_cells: int = 250  # a fisheye's field of view would otherwise have no bound
    support_radius_m: float = 0.3  # around the pose
    support_stride_cells: int = 4
    max_support_sample_count: int = 600
    support_noise_range_m: tuple[float, float] = 0.003, 0.007  # bounds 3 sigma of the residual
    min_raised_ratio: float = 0.015  # height over depth; the plane's error grows with distance
    mask_margin_m: float = 0.006  # an instance mask ends up to this far inside the object's contour
    smear_radius_m: float = 0.016  # the mask's margin, plus half a stereo matching window at 1 m
    depth_step_m: float = 0.012  # adjacent cells that differ by more are on different surfaces
    min_transparent_width_m: float = 0.03  # more than a blade, or a handle's loop in a mask
    from_above_cosine: float = 0.985  # 10 degrees from the support's normal
    # Gaps in the depth:
    max_dropout_area_px: int = 12  # a connected gap up to this area is noise
    min_wire_step_m: float = 0.024  # adjacent pixels this far in front of the median are a wire
    min_disparity_per_m: float = 0.02  # in inverse depth across an edge: a step of 10 mm at 0.7 m
    slope_span_cells: int = 5  # over which the background's slope is measured
    min_support_step_m: float = 0.1  # the support occludes only what lies this far behind it
    edge_width_rad: float = 0.009  # a matching window, over which any occlusion edge loses readings
    max_baseline_m: float = 0.1  # of the stereo pair or projector that casts occlusion shadows
    max_residual_area_m2: float = 25e-6  # of a shadow's ragged border
    shadow_overlap_m: float = 0.006  # an unmeasured object may continue this far into a shadow
    # A gap is a patch on a measured object if this fraction of its border is off the support.
    # It protrudes by at most the larger of a length and a fraction of its diagonal.
    min_patch_border_fraction: float = 0.4
    min_protrusion_m: float = 0.06
    protrusion_ratio: float = 0.5
    max_highlight_radius_m: float = 0.008  # a narrower gap in the object's mask is its own surface
    max_notch_width_m: float = 0.04


_PARAMETERS = WorkspaceParameters()
_DEPTH_STEP_M = _PARAMETERS.depth_step_m


@dataclass(frozen=True, eq=False)
class RayGrid:
    """Cell (row, col) is the ray (`ray_x[col]`, `ray_y[row]`, 1) in the camera's optical frame."""

    ray_x: FloatArray  # [cols]
    ray_y: FloatArray  # [rows]
    pitch: float  # between adjacent rays, at z = 1
    pixels_xy: FloatArray  # [2, rows, cols]: each cell's position in the color image
    in_image: Mask  # [rows, cols]; False on the grid's border, to which outside points are clamped
    camera: Camera

    @classmethod
    def from_sphere(cls, center_m: FloatArray, radius_m: float, camera: Camera) -> RayGrid:
        """Cover the part of the image that shows the sphere of `radius_m` at `center_m` [3]."""
        size = np.array([camera.width, camera.height])
        image_rays = camera.compute_rays(np.indices((9, 9)).reshape(2, -1).T * (size - 1) / 8)
        center = center_m[:2] / center_m[2]
        tangent_m = math.sqrt(max(center_m[2] ** 2 - radius_m**2, 1e-6))
        pitch = CELL_M / float(center_m[2])
        radius = min(
            radius_m / tangent_m * (1 + center @ center), _PARAMETERS.max_grid_radius_cells * pitch
        )
        field = np.vstack([image_rays[:, :2], center])
        low = np.maximum(np.nanmin(field, axis=0) - pitch, center - radius)
        high = np.minimum(np.nanmax(field, axis=0) + 2 * pitch, center + radius)
        ray_x, ray_y = (
            np.arange(low[axis], high[axis], pitch).astype(np.float32) for axis in (0, 1)
        )
        rays: list[FloatArray] = [np.tile(ray_x, len(ray_y)), ray_y.repeat(len(ray_x))]
        pixels_xy = camera.project_rays(*rays).astype(np.float32, copy=False)
        pixels_xy = pixels_xy.reshape(2, len(ray_y), len(ray_x))
        x, y = pixels_xy
        in_image = (x > -0.5) & (y > -0.5) & (x < camera.width - 0.5) & (y < camera.height - 0.5)
        in_image[[0, -1]] = in_image[:, [0, -1]] = False
        return cls(ray_x, ray_y, pitch, pixels_xy, in_image, camera)

    def sample_image(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return [rows, cols] nearest-neighbor samples of a uint8 or float32 `image`.

        `image` shows the color image's view at any resolution. Its border is replicated.
        """
        x, y = self.pixels_xy
        if image.shape != (self.camera.height, self.camera.width):
            x = (x + 0.5) * (image.shape[1] / self.camera.width) - 0.5
            y = (y + 0.5) * (image.shape[0] / self.camera.height) - 0.5
        return cv2.remap(image, x, y, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)

    def sample_mask(self, mask: NDArray[Any]) -> Mask:
        """Like `sample_image`, for a mask whose nonzero pixels are set."""
        return self.sample_image(np.asarray(mask, bool).view(np.uint8)).view(bool)

    def project_points(self, x_m: FloatArray, y_m: FloatArray, z_m: FloatArray) -> IndexArray:
        """Return the flat index of each point's cell, clamped to the grid's border."""
        rows, cols = self.in_image.shape
        scale = (1 / self.pitch) / np.maximum(z_m, 1e-3)
        col = (x_m * scale + (0.5 - float(self.ray_x[0]) / self.pitch)).clip(0, cols - 1)
        row = (y_m * scale + (0.5 - float(self.ray_y[0]) / self.pitch)).clip(0, rows - 1)
        return row.astype(np.int32) * cols + col.astype(np.int32)

    def unproject_cells(self, cells: IndexArray, depth_m: FloatArray) -> FloatArray:
        """Return [3, N] points for flat indices `cells`, at their `depth_m` [rows, cols]."""
        row, col = np.divmod(cells, len(self.ray_x))
        z_m = depth_m.take(cells)
        return np.array([self.ray_x[col] * z_m, self.ray_y[row] * z_m, z_m])


@functools.cache
def make_disc_kernel(radius_m: float) -> NDArray[np.uint8]:
    """Return a structuring element of `radius_m`, in grid cells."""
    radius = int(radius_m / CELL_M + 0.25)
    rows, cols = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    return (np.hypot(rows, cols) <= radius + 0.45).astype(np.uint8)


@dataclass(frozen=True, eq=False)
class FreeSpace:
    """How far the ray of each grid cell is free. The arrays are [rows, cols]."""

    depth_m: FloatArray  # each cell is free up to this depth
    is_unexplained: Mask  # gaps other than shadows; `depth_m` is only an estimate there


@dataclass(frozen=True, eq=False)
class GraspWorkspace:
    """The surfaces and the free space around a part. The arrays are the grid's [rows, cols]."""

    grid: RayGrid
    depth_m: FloatArray  # `FAR_M` where there is no reading
    free_space: FreeSpace
    support: FloatArray | None  # a, b, c, d of the plane; ax + by + cz + d is the height over it
    min_height_m: float  # anything lower is indistinguishable from the support
    surface_mask: Mask  # readings off the support, without flying pixels
    part_mask: Mask
    excluded_mask: Mask  # the surfaces of other parts, which the fingers must not close on
    object_mask: Mask  # the part's object, dilated by a margin
    is_depth_step: Mask
    unmeasured_m: FloatArray  # [3, N] estimated points of the object, where it has no readings

    def is_from_above(self, rotations: FloatArray) -> Mask:
        """Return [N]: whether each of `rotations` [N, 3, 3] approaches straight down."""
        up = np.zeros(3) if self.support is None else self.support[:3]
        return rotations[:, :, 2] @ -up > _PARAMETERS.from_above_cosine

    def get_points(self, mask: Mask) -> FloatArray:
        """Return the [3, N] points of the cells in `mask`, in row-major order."""
        return self.grid.unproject_cells(np.flatnonzero(mask), self.depth_m)


def build_workspace(
    pose: Pose,
    depth_m: FloatArray,
    grid: RayGrid,
    object_mask: Mask | None,
    excluded_mask: Mask | None,
) -> GraspWorkspace:
    """Resample and segment `depth_m` around the part at `pose`. Arguments are `find_grasps`'s."""
    depth_m, nearest_m = _sample_depth(depth_m, grid)
    has_depth = depth_m < FAR_M
    part = _find_part_cells(pose.points_m, grid, depth_m)

    support, min_height_m = _fit_support(grid, depth_m, has_depth & ~part, pose.position_m)
    kernel = make_disc_kernel(CELL_M)
    nearer_m, farther_m = cv2.erode(depth_m, kernel), cv2.dilate(depth_m * has_depth, kernel)
    # A flying pixel has a step on both sides. On a face at a grazing angle, the steps continue.
    step_m = np.minimum(depth_m - nearer_m, farther_m - depth_m)
    next_step_m = np.minimum(
        nearer_m - cv2.erode(nearer_m, kernel), cv2.dilate(farther_m, kernel) - farther_m
    )
    is_flying = (step_m > _DEPTH_STEP_M / 2) & (next_step_m < step_m / 2)
    surfaces, is_support = has_depth & grid.in_image & ~is_flying, np.zeros_like(part)
    is_raised = has_depth
    if support is not None:
        a, b, c, d = support
        height_m = (a * grid.ray_x + (b * grid.ray_y + c)[:, None]) * depth_m + d
        is_support = (np.abs(height_m) <= min_height_m) & (depth_m - nearest_m < _DEPTH_STEP_M)
        surfaces &= height_m > min_height_m
        is_raised = has_depth & (height_m > _PARAMETERS.min_raised_ratio * depth_m)
    # A front is its handle's support, and would otherwise pass for a transparent object.
    if object_mask is None or pose.is_on_front:
        on_object = select_components(surfaces & (depth_m - nearer_m < _DEPTH_STEP_M), part)
    else:
        on_object = grid.sample_mask(object_mask)
        nearest_m[_find_transparent_cells(on_object, has_depth & ~is_raised & ~part)] = 0
    excluded = np.zeros_like(part) if excluded_mask is None else grid.sample_mask(excluded_mask)
    margin_kernel = make_disc_kernel(_PARAMETERS.mask_margin_m)
    dilated_object = cv2.dilate((on_object | part).view(np.uint8), margin_kernel) > 0
    window = compute_window(part, math.ceil(_PARAMETERS.smear_radius_m / CELL_M))
    part[window] &= ~_find_smeared_cells(depth_m[window], (surfaces & ~dilated_object)[window])
    return GraspWorkspace(
        grid,
        depth_m,
        _compute_free_space(nearest_m, is_support, is_raised, on_object, grid),
        support,
        min_height_m,
        surface_mask=surfaces,
        part_mask=part & surfaces & ~excluded,
        excluded_mask=excluded & surfaces,
        object_mask=dilated_object,
        is_depth_step=farther_m - nearer_m > _DEPTH_STEP_M,
        unmeasured_m=_extrapolate_top_face(grid, depth_m, on_object, surfaces, support),
    )


def _extrapolate_top_face(
    grid: RayGrid, depth_m: FloatArray, on_object: Mask, surfaces: Mask, support: FloatArray | None
) -> FloatArray:
    """Return [3, N] points for the cells of `on_object` that have no reading.

    A camera loses a top face at a grazing angle, where a few pixels hide much of its length. So
    each point is level with the object's nearest reading, if that puts it behind that reading.
    """
    window = compute_window(on_object)
    is_missing, is_known = (on_object & (depth_m == FAR_M))[window], (on_object & surfaces)[window]
    if support is None or not is_missing.any() or not is_known.any():
        return np.zeros((3, 0), np.float32)
    cells = np.arange(depth_m.size, dtype=np.int32).reshape(depth_m.shape)[window]
    known_m = grid.unproject_cells(find_nearest_values(cells, is_known)[1][is_missing], depth_m)
    rays = grid.unproject_cells(cells[is_missing], depth_m) / np.float32(FAR_M)
    level_m = (support[:3] @ known_m) / np.minimum(support[:3] @ rays, -1e-3)
    return (rays * level_m)[:, level_m > known_m[2]]


def _find_part_cells(points_m: FloatArray, grid: RayGrid, depth_m: FloatArray) -> Mask:
    """Return the cells within two cells of `points_m` [N, 3] that are at those points' depth."""
    cells, kernel = grid.project_points(*points_m.T), make_disc_kernel(2 * CELL_M)
    far_m, near_m = np.zeros_like(depth_m), np.full_like(depth_m, 2 * FAR_M)
    far_m.put(cells, points_m[:, 2] + _DEPTH_STEP_M)
    near_m.put(cells, points_m[:, 2] - _DEPTH_STEP_M)
    return (depth_m > cv2.erode(near_m, kernel)) & (depth_m < cv2.dilate(far_m, kernel))


def _find_smeared_cells(depth_m: FloatArray, is_other_object: Mask) -> Mask:
    """Return the cells beside a nearer surface in `is_other_object`.

    Stereo matching blends that surface's depth into them, which makes a ridge that is not there.
    """
    other_depth_m = np.where(is_other_object, depth_m, np.float32(FAR_M))
    nearest_m = cv2.erode(other_depth_m, make_disc_kernel(_PARAMETERS.smear_radius_m))
    return nearest_m < depth_m - 2 * _DEPTH_STEP_M


def _find_transparent_cells(on_object: Mask, is_support_level: Mask) -> Mask:
    """Return the wide regions of `on_object` through which the depth shows the support.

    `is_support_level` marks readings on the support. An enclosed region, such as a bowl's floor,
    does not count.
    """
    radius = round(_PARAMETERS.min_transparent_width_m / 2 / CELL_M)
    core = erode_mask(on_object & is_support_level, radius)
    if not core.any():
        return core
    return dilate_mask(
        core & select_components(is_support_level, is_support_level & ~on_object), radius
    )


def _fit_support(
    grid: RayGrid, depth_m: FloatArray, is_usable: Mask, center_m: FloatArray
) -> tuple[FloatArray | None, float]:
    """Return the plane that the part stands on or in front of, and the height of its noise."""
    stride, max_noise_m = _PARAMETERS.support_stride_cells, _PARAMETERS.support_noise_range_m[1]
    row, col = np.nonzero(is_usable[::stride, ::stride])
    points_m = grid.unproject_cells(stride * (row * depth_m.shape[1] + col), depth_m)
    distance_m = np.linalg.norm(points_m - center_m[:, None], axis=0)
    is_near = distance_m < _PARAMETERS.support_radius_m
    points_m, distance_m = points_m.T[is_near], distance_m[is_near]
    plane = fit_support_plane(
        points_m[:: len(points_m) // _PARAMETERS.max_support_sample_count + 1], max_noise_m
    )
    if plane is None or center_m @ plane[:3] + plane[3] < -2 * max_noise_m:
        return None, 0.0
    # A depth camera warps a table, so the plane is refitted on the inliers near the fingers.
    is_inlier = np.abs(points_m @ plane[:3] + plane[3]) < max_noise_m
    points_m = points_m[is_inlier & (distance_m <= np.median(distance_m[is_inlier]))]
    normal = np.linalg.eigh(np.cov(points_m.T))[1][:, 0]
    normal *= np.sign(normal @ plane[:3])
    heights_m = points_m @ normal
    offset_m = np.median(heights_m)
    noise_m = 1.48 * np.median(np.abs(heights_m - offset_m))  # a robust standard deviation
    min_height_m = float(np.clip(3 * noise_m, *_PARAMETERS.support_noise_range_m))
    return np.append(normal, -offset_m).astype(np.float32), min_height_m


def _sample_depth(depth_m: FloatArray, grid: RayGrid) -> tuple[FloatArray, FloatArray]:
    """Resample `depth_m` [H, W], in which 0, NaN and Inf mean no reading, onto `grid`.

    Returns two [rows, cols] arrays. The first is the median-filtered depth, with `FAR_M` in gaps.
    The second is each cell's nearest reading, or 0 if any of its pixels is in a gap.
    """
    raw_m = np.array(depth_m, np.float32, order="C")
    is_missing = ~((raw_m > 0) & (raw_m < FAR_M))
    missing = np.flatnonzero(is_missing)
    raw_m.put(missing, FAR_M)
    # Depth that a driver has registered to a finer color image has the sensor's dropouts enlarged.
    scale = raw_m.shape[1] / grid.camera.width
    sensor_px = max(get_depth_resolution_px(grid.camera) * scale, 1)
    kernel = np.ones((2 * round(sensor_px) + 1,) * 2, np.uint8)
    raw_m.put(missing, cv2.erode(raw_m, kernel).take(missing))
    median_m: FloatArray = cv2.medianBlur(raw_m, 3)

    # The median removes a wire of one pixel's width. A single pixel in front of it is noise.
    in_front = ((median_m - raw_m > _PARAMETERS.min_wire_step_m) & ~is_missing).view(np.uint8)
    is_wire = in_front * cv2.boxFilter(in_front, -1, (3, 3), normalize=False) > 1
    gaps = _select_large_components(is_missing, _PARAMETERS.max_dropout_area_px * sensor_px**2)
    median_m.put(gaps, FAR_M)
    smoothed_m = grid.sample_image(median_m)

    # Each cell takes the minimum over its pixels, so that nothing falls between two samples.
    nearest_m = cv2.copyTo(raw_m, is_wire.view(np.uint8), median_m)
    nearest_m.put(gaps, 0)
    cell_px = math.ceil(grid.pitch * grid.camera.fx * scale)
    nearest_m = cv2.erode(nearest_m, np.ones((cell_px, cell_px), np.uint8))
    return smoothed_m, grid.sample_image(nearest_m)


def _compute_free_space(
    nearest_m: FloatArray, is_support: Mask, is_raised: Mask, on_object: Mask, grid: RayGrid
) -> FreeSpace:
    """Bound the free depth of every cell of `nearest_m`, which is from `_sample_depth`.

    The cells in `is_support` get `FAR_M`, because the fitted plane is more accurate than their
    readings. `is_raised` marks readings well above it, and `on_object` the object to be grasped.
    """
    is_gap, kernel = nearest_m == 0, make_disc_kernel(CELL_M)
    gaps = np.flatnonzero(is_gap)
    free_m = nearest_m.copy()
    free_m.put(gaps, FAR_M)
    # The reading next to a gap is often a flying pixel, so the extremes around it are used.
    border_m, background_m = cv2.erode(free_m, kernel), cv2.dilate(nearest_m, kernel)
    free_m[is_support] = FAR_M
    occluder_m = np.minimum(cv2.erode(free_m, kernel), border_m + _PARAMETERS.min_support_step_m)
    shadow_m = np.minimum(
        _find_row_shadows(is_gap, occluder_m, background_m, grid.pitch),
        _find_row_shadows(is_gap.T, occluder_m.T, background_m.T, grid.pitch).T,
    )
    is_unexplained = _dilate_along_gaps(is_gap & (shadow_m == FAR_M), is_gap)
    object_m = np.where(on_object, free_m, np.float32(FAR_M))
    highlight_m = cv2.erode(object_m, make_disc_kernel(_PARAMETERS.max_highlight_radius_m))
    # Readings are also lost along the object's contour, on both sides of it. A notch or a hole in
    # the mask may be an obstacle in front of the object, so it is not part of that margin.
    is_notch = close_mask(on_object, round(_PARAMETERS.max_notch_width_m / 2 / CELL_M)) & ~on_object
    is_own = dilate_mask(on_object, round(_PARAMETERS.mask_margin_m / CELL_M)) & ~is_notch
    surface_m = np.where(is_own & (shadow_m == FAR_M), highlight_m, shadow_m)
    may_protrude = _dilate_along_gaps(is_gap & (surface_m == FAR_M), is_gap)

    surface_m = cv2.erode(np.minimum(surface_m, occluder_m), kernel).take(gaps)
    free_m.put(gaps, surface_m * (surface_m < FAR_M))
    free_m[may_protrude] = _compute_protrusion_limits(
        may_protrude, border_m, dilate_mask(is_raised, 1), grid.in_image
    )
    return FreeSpace(free_m * grid.in_image, is_unexplained)


def _dilate_along_gaps(mask: Mask, is_gap: Mask) -> Mask:
    """Return `mask` without its residual specks, and dilated along the gaps that it touches."""
    dilated: FloatArray = np.zeros(mask.shape, np.uint8)
    dilated.put(_select_large_components(mask, _PARAMETERS.max_residual_area_m2 / CELL_M**2), 1)
    for _ in range(round(_PARAMETERS.shadow_overlap_m / CELL_M)):
        dilated = cv2.dilate(dilated, make_disc_kernel(CELL_M)) & is_gap.view(np.uint8)
    return dilated.view(bool)


def _compute_protrusion_limits(
    mask: Mask, border_m: FloatArray, borders_object: Mask, in_image: Mask
) -> FloatArray:
    """Return, for each cell of `mask`, the nearest depth that an object in its gap could reach.

    `border_m` is the nearest reading next to a cell; `borders_object` is whether one is raised.
    The result is 0 unless the gap is a patch on a measured object, wholly inside the image.
    """
    cells, labels, label_count = _find_components(mask)
    row, col = np.divmod(cells, mask.shape[1])
    border_m = border_m.take(cells)
    minima = np.full((5, label_count), float(mask.size))
    attachments_m = border_m * in_image.take(cells)
    for minimum, values in zip(minima, (row, -row, col, -col, attachments_m), strict=True):
        np.minimum.at(minimum, labels, values.astype(float))
    diagonal_m = np.hypot(minima[0] + minima[1], minima[2] + minima[3]) * CELL_M
    protrusion_m = np.maximum(
        _PARAMETERS.min_protrusion_m, _PARAMETERS.protrusion_ratio * diagonal_m
    )
    is_border = border_m < FAR_M
    border_count = np.bincount(labels, is_border, label_count)
    raised_count = np.bincount(labels, is_border & borders_object.take(cells), label_count)
    is_patch = raised_count > _PARAMETERS.min_patch_border_fraction * border_count
    return np.where(is_patch, minima[4] - protrusion_m, 0).clip(0).take(labels)


def _find_components(mask: Mask) -> tuple[IndexArray, IndexArray, int]:
    """Return the flat indices of `mask`, their 8-connected labels, and the label count."""
    indices = np.flatnonzero(mask)
    if not len(indices):
        return indices, indices, 1
    label_count, labels = cv2.connectedComponents(mask.view(np.uint8))
    return indices, labels.take(indices), label_count


def _select_large_components(mask: Mask, max_ignored_area: float) -> IndexArray:
    """Return the flat indices of the 8-connected components larger than `max_ignored_area`."""
    indices, labels, _ = _find_components(mask)
    return indices[np.bincount(labels)[labels] > max_ignored_area]


def _find_row_shadows(
    is_gap: Mask, near_m: FloatArray, far_m: FloatArray, pitch: float
) -> FloatArray:
    """Return the occluder's depth in each run of a row's gap cells that is a shadow, else `FAR_M`.

    An occlusion shadow is at most as wide as the disparity between its two ends. A face that
    is lost because the camera sees it edge-on passes the same test.
    """
    in_run = is_gap.copy()
    in_run[:, [0, -1]] = False
    cells = in_run.ravel()
    before, last = np.flatnonzero(cells[1:] != cells[:-1]).reshape(-1, 2).T
    row, col = np.divmod([before, last + 1], in_run.shape[1])  # [2 ends, runs]
    lengths, occluder_m = last - before, near_m[row, col]

    # A slope that both ends share is no step, or a table at a grazing angle would pass as one.
    # Slopes are in inverse depth, which is linear on a plane.
    span = _PARAMETERS.slope_span_cells
    outer_col = (col + np.array([[-span], [span]])).clip(0, in_run.shape[1] - 1)
    inner, outer = (1 / np.maximum(far_m[row, end], 1e-3) for end in (col, outer_col))
    slope = np.minimum(outer - inner, (inner - outer)[::-1]).clip(0) / span
    disparity = 1 / occluder_m - inner[::-1] - slope * (lengths + 3)
    max_width_rad = _PARAMETERS.edge_width_rad + _PARAMETERS.max_baseline_m * disparity
    is_shadow = (lengths * pitch <= max_width_rad) & (disparity > _PARAMETERS.min_disparity_per_m)
    shadow_m = np.full(in_run.shape, FAR_M, np.float32)
    shadow_m[in_run] = np.where(is_shadow, occluder_m, FAR_M).min(axis=0).repeat(lengths)
    return shadow_m

"""The depth readings around a mask, subsampled so that the cost does not grow with the image."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.geometry.camera import Camera
from tokag_ros.geometry.masks import (
    compute_distance_transform,
    compute_window,
    erode_mask,
    find_min_index,
    find_nearest_values,
)
from tokag_ros.geometry.planes import compute_quantile, fit_support_plane


@dataclass(frozen=True)
class PatchParameters:
    """Tuned on test/random_scenes.py and the UMD set, unless a comment gives another origin."""

    edge_width_samples: int = 3  # readings this near a depth discontinuity are the least reliable
    ramp_slope: float = 2.5  # depth per width, 68 degrees: stereo blurs a step into such a ramp
    max_surface_slope: float = 6.0  # depth per width, 80 degrees: anything steeper is a step
    # Standard deviations of the noise that a step, a second difference and a height must exceed.
    step_sigmas: float = 4
    curvature_sigmas: float = 8
    height_sigmas: float = 3
    min_height_fraction: float = 0.005  # height per range; sensor distortion hides anything flatter
    depth_resolution_rad: float = 1 / 600  # a pixel of a VGA depth sensor
    min_discontinuity_m: float = 0.006
    peak_error_fraction: float = 0.35  # a coarse heatmap's peak error, per mask inradius
    max_peak_error_rad: float = 0.013
    min_peak_error_samples: float = 2.0
    min_resolution_samples: float = 0.5
    detail_depth_pixels: float = 0.6  # an edge is localized to this fraction of a depth pixel
    link_step_ratio: float = 1.5  # the largest depth difference within a surface, per `step_m`
    min_noise_sample_count: int = 20
    max_support_sample_count: int = 600
    max_mask_sample_count: int = 8_000
    default_box_sample_count: int = 30_000
    max_box_sample_count: int = 250_000  # limits the grid of a long thin mask that lies diagonally
    min_mask_width_samples: int = 6
    min_margin_samples: int = 8
    margin_fraction: float = 0.3  # margin around the mask, per square root of its area


_PARAMETERS = PatchParameters()
EDGE_WIDTH_SAMPLES = _PARAMETERS.edge_width_samples
RAMP_SLOPE = _PARAMETERS.ramp_slope
_NEIGHBOR_CORNERS = ((0, 1), (2, 1), (1, 0), (1, 2), (0, 0), (2, 2), (0, 2), (2, 0))


@dataclass(frozen=True, eq=False)
class SampleGrid:
    """A regular grid of the colour image's pixels that passes through the peak."""

    xs: NDArray[np.intp]  # [cols]
    ys: NDArray[np.intp]  # [rows]
    stride: int
    peak_index: tuple[int, int]  # row, column; outside the grid if the peak is far from the mask
    image_shape: tuple[int, int]

    @classmethod
    def from_mask(
        cls, mask: Mask, peak_xy: tuple[int, int], min_stride: int = 1
    ) -> SampleGrid | None:
        """Cover the bounding box of `mask` and a margin. Returns None if `mask` is empty."""
        mask_u8 = np.ascontiguousarray(mask, dtype=bool).view(np.uint8)
        x, y, width, height = cv2.boundingRect(mask_u8)
        if width == 0:
            return None
        area = np.count_nonzero(mask_u8[y : y + height, x : x + width])
        default_stride = math.ceil(math.sqrt(width * height / _PARAMETERS.default_box_sample_count))
        thin_stride = int(area / math.hypot(width, height) / _PARAMETERS.min_mask_width_samples)
        stride = max(
            min_stride,
            math.ceil(math.sqrt(area / _PARAMETERS.max_mask_sample_count)),
            math.ceil(math.sqrt(width * height / _PARAMETERS.max_box_sample_count)),
            min(default_stride, thin_stride),
        )
        margin = round(_PARAMETERS.margin_fraction * math.sqrt(area))
        margin = max(margin, _PARAMETERS.min_margin_samples * stride)

        def make_axis(start: int, length: int, peak: int, size: int) -> NDArray[np.intp]:
            first = max(start - margin, 0)
            first += (peak - first) % stride
            return np.arange(min(first, size - 1), min(start + length + margin, size), stride)

        peak_x, peak_y = (int(value) for value in peak_xy)
        xs = make_axis(x, width, peak_x, mask.shape[1])
        ys = make_axis(y, height, peak_y, mask.shape[0])
        peak_index = (int(peak_y - ys[0]) // stride, int(peak_x - xs[0]) // stride)
        return cls(xs, ys, stride, peak_index, (mask.shape[0], mask.shape[1]))

    def sample_image(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return [rows, cols] of `image`, the same view at any resolution, by nearest neighbour."""
        rows = scale_indices(self.ys, self.image_shape[0], image.shape[0])
        columns = scale_indices(self.xs, self.image_shape[1], image.shape[1])
        return image[rows, columns[0] : columns[-1] + 1].take(columns - columns[0], axis=1)

    def upsample_mask(self, mask: Mask) -> Mask:
        """Return the grid's `mask` at the image's size, with a block of pixels for each sample."""
        stride, (height, width) = self.stride, self.image_shape
        blocks = mask.repeat(stride, axis=0).repeat(stride, axis=1)
        top, left = self.ys[0] - stride // 2, self.xs[0] - stride // 2
        blocks = blocks[max(-top, 0) : height - top, max(-left, 0) : width - left]
        image_mask = np.zeros(self.image_shape, bool)
        image_mask[max(top, 0) :, max(left, 0) :][: blocks.shape[0], : blocks.shape[1]] = blocks
        return image_mask

    def get_pixels(self, mask: Mask) -> NDArray[np.intp]:
        """Return x, y [N, 2] of the samples in `mask`, in the order of `array[mask]`."""
        return self._pixels_xy.compress(mask.ravel(), axis=1).T

    @cached_property
    def _pixels_xy(self) -> NDArray[np.intp]:
        return np.array([np.tile(self.xs, len(self.ys)), self.ys.repeat(len(self.xs))])

    def compute_distances(self, index: tuple[int, int]) -> FloatArray:
        """Return each sample's distance from `index` (row, column), in samples."""
        rows = np.arange(len(self.ys), dtype=float)[:, None] - index[0]
        columns = np.arange(len(self.xs), dtype=float) - index[1]
        return np.sqrt(rows**2 + columns**2)


@dataclass(frozen=True, eq=False)
class DepthPatch:
    """Depth on a `SampleGrid`, with the scales of its noise. Arrays are [rows, cols]."""

    grid: SampleGrid
    camera: Camera
    mask: Mask
    depth_m: FloatArray  # NaN where there is no reading
    differences_m: FloatArray  # [8, rows, cols], from `compute_neighbor_differences`
    non_flying_mask: Mask  # the readings that are not flying pixels
    reliable_mask: Mask  # the readings inside `mask` that agree with their neighbours
    heatmap: FloatArray  # zero outside `mask`
    peak_index: tuple[int, int]  # row, column; inside `mask`
    border_distance: FloatArray  # distance from inside `mask` to its boundary, in samples
    resolution: float  # the size of the finest depth detail, in samples
    spacing_m: float  # lateral distance between adjacent samples
    noise_m: float  # standard deviation of the depth noise
    step_m: float  # neighbours that differ by more are on different surfaces
    min_height_m: float  # the smallest height that is distinguishable from a flat surface

    @classmethod
    def from_images(
        cls,
        heatmap: FloatArray,
        mask: Mask,
        peak_xy: tuple[int, int],
        depth_m: FloatArray,
        camera: Camera,
    ) -> DepthPatch | None:
        """Sample full-size images around `mask`. Returns None if `mask` covers no reading."""
        step_px = get_depth_detail_px(mask, depth_m, camera)
        min_stride = max(get_depth_pixel_size(mask, depth_m), int(get_depth_resolution_px(camera)))
        grid = SampleGrid.from_mask(mask, peak_xy, min_stride)
        if grid is None:
            return None
        mask = grid.sample_image(mask).astype(bool)
        depth_m = replace_invalid_depth(grid.sample_image(depth_m))
        valid_mask = np.isfinite(depth_m)
        if not (mask & valid_mask).any():
            return None
        range_m = compute_quantile(depth_m[mask & valid_mask], 0.5)
        spacing_m = range_m * grid.stride / min(camera.fx, camera.fy)
        noise_m = _estimate_noise_m(depth_m)
        step_m = max(_PARAMETERS.max_surface_slope * spacing_m, _PARAMETERS.step_sigmas * noise_m)
        differences_m = compute_neighbor_differences(depth_m, has_diagonals=True)
        non_flying_mask = valid_mask & ~_find_flying_pixels(differences_m, step_m)
        distortion_m = _PARAMETERS.min_height_fraction * range_m
        max_curvature_m = max(2 * spacing_m, _PARAMETERS.curvature_sigmas * noise_m, distortion_m)
        smooth_mask = _find_smooth_readings(differences_m, max_curvature_m)
        heatmap = mask * (grid.sample_image(heatmap) + 1e-6)
        border_distance = compute_distance_transform(mask, kernel_size=3)
        return cls(
            grid,
            camera,
            mask,
            depth_m,
            differences_m,
            non_flying_mask,
            reliable_mask=non_flying_mask & erode_mask(mask, 1) & smooth_mask,
            heatmap=heatmap,
            peak_index=_move_peak_into_mask(grid, heatmap, border_distance),
            border_distance=border_distance,
            resolution=max(step_px / grid.stride, _PARAMETERS.min_resolution_samples),
            spacing_m=spacing_m,
            noise_m=noise_m,
            step_m=step_m,
            min_height_m=max(distortion_m, _PARAMETERS.height_sigmas * noise_m),
        )

    @cached_property
    def peak_distance(self) -> FloatArray:
        """Each sample's distance from the peak, in samples."""
        return self.grid.compute_distances(self.peak_index)

    @cached_property
    def weights(self) -> FloatArray:
        """`heatmap`, attenuated with the distance from the peak."""
        return self.heatmap / (1 + np.square(np.square(self.peak_distance / self._radius)))

    @property
    def peak_error(self) -> float:
        """How far from the peak the part may be, in samples."""
        max_error = _PARAMETERS.max_peak_error_rad * self.camera.fx / self.grid.stride
        error = min(_PARAMETERS.peak_error_fraction * self._radius, max_error)
        return max(error, _PARAMETERS.min_peak_error_samples)

    @cached_property
    def _radius(self) -> float:
        return max(float(self.border_distance.max()), EDGE_WIDTH_SAMPLES)

    @property
    def blur_radius(self) -> int:
        """The number of samples by which an object's readings may extend past its silhouette."""
        radius_px = EDGE_WIDTH_SAMPLES * get_depth_resolution_px(self.camera)
        return max(round(radius_px / self.grid.stride), 1)

    def compute_weight_fraction(self, mask: Mask) -> float:
        """Return the fraction of `weights` that lies in `mask`."""
        return float(self.weights[mask].sum() / self.weights.sum())

    def select_reliable_readings(self, surface_mask: Mask) -> Mask:
        """Return the reliable readings in `surface_mask`, except at a depth discontinuity."""
        others_m = np.fmax(self.depth_m, 0) * ~surface_mask
        step_m = cv2.dilate(others_m, np.ones((3, 3), np.uint8)) - self.depth_m
        max_step_m = max(_PARAMETERS.min_discontinuity_m, self.min_height_m)
        return surface_mask & self.reliable_mask & (step_m < max_step_m)

    def segment_surfaces(self, reading_mask: Mask, gap_mask: Mask) -> NDArray[Any]:
        """Label `reading_mask` by continuous surface from 1. Surfaces continue over `gap_mask`."""
        labels = np.zeros(reading_mask.shape, np.int32)
        window = compute_window(reading_mask | gap_mask, 1)
        reading_mask, gap_mask = reading_mask[window], gap_mask[window]
        gap, filled_m = find_nearest_values(self.depth_m[window], reading_mask)
        filled_m[~(reading_mask | gap_mask)] = np.nan
        tolerance_m = _PARAMETERS.link_step_ratio * self.step_m + 2 * self.spacing_m * gap
        # OpenCV labels a graph with the samples at even indices and their links at odd indices.
        graph = np.zeros((2 * gap.shape[0] - 1, 2 * gap.shape[1] - 1), np.uint8)
        graph[::2, ::2] = reading_mask | gap_mask
        graph[::2, 1::2] = np.abs(np.diff(filled_m, axis=1)) <= tolerance_m[:, 1:]
        graph[1::2, ::2] = np.abs(np.diff(filled_m, axis=0)) <= tolerance_m[1:]
        labels[window] = cv2.connectedComponents(graph, connectivity=4)[1][::2, ::2] * reading_mask
        return labels

    def compute_heights_m(self, mask: Mask, support_mask: Mask) -> FloatArray:
        """Return the heights in `mask` above the plane fitted to `support_mask`.

        They are NaN outside `mask`, and everywhere if no plane fits.
        """
        grid, depth_m = self.grid, self.depth_m
        heights_m = np.full(depth_m.shape, np.nan)
        stride = np.count_nonzero(support_mask) // _PARAMETERS.max_support_sample_count + 1
        rays = self.camera.compute_rays(grid.get_pixels(support_mask)[::stride])
        support_m = rays * depth_m[support_mask][::stride, None]
        plane = fit_support_plane(support_m[np.isfinite(support_m[:, 0])], self.min_height_m)
        if plane is not None:
            points_m = self.camera.compute_rays(grid.get_pixels(mask)) * depth_m[mask][:, None]
            heights_m[mask] = points_m @ plane[:3] + plane[3]
        return heights_m


def scale_indices(indices: NDArray[np.intp], size: int, new_size: int) -> NDArray[np.intp]:
    """Map row or column `indices` of an axis of `size` to the same view at `new_size`."""
    return indices if size == new_size else (2 * indices + 1) * new_size // (2 * size)


def get_depth_resolution_px(camera: Camera) -> float:
    """Return the size of the finest depth detail, in colour pixels. Finer depth is upsampled."""
    return max(_PARAMETERS.depth_resolution_rad * camera.fx, 1.0)


def get_depth_pixel_size(color_image: NDArray[Any], depth_m: FloatArray) -> int:
    """Return the width of a pixel of `depth_m` in pixels of `color_image`, rounded up."""
    return max(math.ceil(color_image.shape[1] / depth_m.shape[1] - 0.05), 1)


def get_depth_detail_px(color_image: NDArray[Any], depth_m: FloatArray, camera: Camera) -> float:
    """Return the accuracy of an edge's position in `depth_m`, in pixels of `color_image`."""
    coarse_px = _PARAMETERS.detail_depth_pixels * get_depth_pixel_size(color_image, depth_m)
    return max(coarse_px, get_depth_resolution_px(camera))


def replace_invalid_depth(depth_m: FloatArray) -> FloatArray:
    """Return a float32 copy of `depth_m` with NaN for every value that is not a reading."""
    depth_m = depth_m.astype(np.float32)
    return np.where(np.isfinite(depth_m) & (depth_m > 0), depth_m, np.float32(np.nan))


def compute_neighbor_differences(
    depth_m: FloatArray, offset: int = 1, *, has_diagonals: bool = False
) -> FloatArray:
    """Return [4 or 8, rows, cols]: each neighbour's depth, `offset` samples away, minus its own.

    Neighbours come in opposite pairs, and the two diagonal pairs are last.
    """
    row_count, column_count = depth_m.shape
    padded = cv2.copyMakeBorder(
        depth_m, offset, offset, offset, offset, cv2.BORDER_CONSTANT, value=math.nan
    )
    corners = _NEIGHBOR_CORNERS[: 8 if has_diagonals else 4]
    differences_m = np.empty((len(corners), row_count, column_count), depth_m.dtype)
    for difference_m, (top, left) in zip(differences_m, corners, strict=True):
        neighbor_m = padded[offset * top :, offset * left :][:row_count, :column_count]
        np.subtract(neighbor_m, depth_m, out=difference_m)
    return differences_m


def find_intermediate_readings(differences_m: FloatArray, step_m: float) -> Mask:
    """Return where one neighbour is over `step_m` nearer and another over `step_m` farther."""
    return (np.fmin.reduce(differences_m) < -step_m) & (np.fmax.reduce(differences_m) > step_m)


def _move_peak_into_mask(
    grid: SampleGrid, heatmap: FloatArray, border_distance: FloatArray
) -> tuple[int, int]:
    """Return the mask's sample nearest the peak; on a plateau, one that is off the border."""
    distance, mask = grid.compute_distances(grid.peak_index), border_distance > 0
    plateau_mask = mask & (heatmap == heatmap[find_min_index(distance, mask)])
    costs = distance - 3 * np.minimum(border_distance, EDGE_WIDTH_SAMPLES)
    return find_min_index(costs, plateau_mask if plateau_mask.any() else mask)


def _estimate_noise_m(depth_m: FloatArray) -> float:
    """Return the standard deviation from the median second difference, which ignores slope."""
    curvatures_m = np.abs(np.diff(depth_m, n=2, axis=1))
    curvatures_m = curvatures_m[np.isfinite(curvatures_m)]
    if curvatures_m.size < _PARAMETERS.min_noise_sample_count:
        return 0.0
    return compute_quantile(curvatures_m, 0.5) / (0.6745 * math.sqrt(6))


def _find_flying_pixels(differences_m: FloatArray, step_m: float) -> Mask:
    """Return the readings that lie between two surfaces or agree with no neighbour."""
    isolated_mask = np.fmin.reduce(np.abs(differences_m)) > step_m
    return find_intermediate_readings(differences_m[:4], step_m) | isolated_mask


def _find_smooth_readings(differences_m: FloatArray, max_curvature_m: float) -> Mask:
    """Return the readings with neighbours along two orthogonal axes and low second differences."""
    curvatures_m = np.abs(differences_m[::2] + differences_m[1::2])
    has_pair = np.isfinite(curvatures_m)
    has_orthogonal_pairs = (has_pair[0] & has_pair[1]) | (has_pair[2] & has_pair[3])
    limits_m = max_curvature_m * np.array([1, 1, 2, 2], np.float32)[:, None, None]
    return has_orthogonal_pairs & ~(curvatures_m > limits_m).any(axis=0)

"""Resizing, morphology, components and distance transforms of maps and masks [rows, cols]."""

from __future__ import annotations

import functools
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import FloatArray, FloatMap, IndexArray, Mask

SECTOR_COUNT = 16
_MIN_ENCLOSING_SECTOR_COUNT = 13  # leaves a gap of 68 degrees, for a handle's joint to its body


def resize_map(values: FloatMap, shape: tuple[int, ...]) -> FloatMap:
    """Resize `values` to `shape` (rows, cols) bilinearly, without antialiasing."""
    return np.asarray(cv2.resize(values, (shape[1], shape[0])), dtype=np.float32)


def resize_nearest(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Resize `values` to `shape` (rows, cols) without mixing them, as depth and labels need."""
    return cv2.resize(values, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def resize_mask(mask: Mask, shape: tuple[int, ...]) -> Mask:
    """Resize `mask` to `shape` (rows, cols) by the nearest neighbour."""
    return resize_nearest(mask.astype(np.uint8), shape) > 0


def downsample_map(values: FloatMap, shape: tuple[int, ...]) -> FloatMap:
    """Resize `values` to `shape` (rows, cols) by area averaging, which preserves thin parts."""
    resized = cv2.resize(values, (shape[1], shape[0]), interpolation=cv2.INTER_AREA)
    return np.asarray(resized, dtype=np.float32)


def normalize_peak(values: FloatMap) -> FloatMap:
    """Divide `values` by their maximum, if it is positive."""
    peak = values.max()
    return values / peak if peak > 0 else values


def compute_box_xyxy(mask: Mask) -> tuple[int, int, int, int]:
    """Return the bounding box of `mask`, with exclusive right and bottom; zeros if it is empty."""
    x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
    return x, y, x + width, y + height


def compute_window(mask: Mask, margin: int = 0) -> tuple[slice, slice]:
    """Return the rows and columns of the bounding box of `mask`, enlarged by `margin`."""
    left, top, right, bottom = compute_box_xyxy(mask)
    return np.s_[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin]


def get_border_values(mask: Mask) -> Mask:
    """Return the first and last rows and columns of `mask`, concatenated."""
    return np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])


def dilate_mask(mask: Mask, radius: int) -> Mask:
    """Dilate `mask` with a square of side 2 * `radius` + 1."""
    return cv2.dilate(mask.view(np.uint8), _make_square_kernel(radius)).view(bool)


def erode_mask(mask: Mask, radius: int) -> Mask:
    """Erode `mask` with a square of side 2 * `radius` + 1. The array's border does not erode it."""
    return cv2.erode(mask.view(np.uint8), _make_square_kernel(radius)).view(bool)


def close_mask(mask: Mask, radius: int) -> Mask:
    """Fill the gaps in `mask` that are up to 2 * `radius` wide."""
    return erode_mask(dilate_mask(mask, radius), radius)


def find_min_index(values: FloatArray, mask: Mask) -> tuple[int, int]:
    """Return the row and column of the smallest of `values` in `mask`, which must not be empty."""
    indices = np.flatnonzero(mask)
    return divmod(int(indices[values.take(indices).argmin()]), mask.shape[1])


def select_components(mask: Mask, seeds: Mask | tuple[int, int]) -> Mask:
    """Return the 8-connected components of `mask` at `seeds`: a mask, or a row and a column."""
    label_count, labels = cv2.connectedComponents(mask.view(np.uint8))
    labels = labels.astype(np.intp)
    is_selected = np.zeros(label_count, bool)
    is_selected[labels[seeds]] = True
    return mask & is_selected.take(labels)


def get_component_at(mask: Mask, pixel_xy: tuple[int, int]) -> Mask:
    """Return the 8-connected component of `mask` that contains `pixel_xy`; empty if none does."""
    return select_components(mask, pixel_xy[::-1])


def select_largest_component(mask: Mask) -> Mask:
    """Return the 8-connected component of `mask` with the largest area; empty if `mask` is."""
    labels = cv2.connectedComponents(mask.view(np.uint8))[1].astype(np.intp)
    return mask & (labels == np.bincount(labels[mask], minlength=1).argmax())


def compute_distance_transform(
    mask: Mask, *, has_border: bool = True, kernel_size: int = 5
) -> FloatMap:
    """Return each element's distance to the nearest one outside `mask`, in elements.

    With `has_border`, everything beyond the array is outside `mask`. A `kernel_size` of 3 is
    faster than 5, and approximates Euclidean distance to 5% instead of 2%.
    """
    padded = np.full((mask.shape[0] + 2, mask.shape[1] + 2), not has_border, np.uint8)
    padded[1:-1, 1:-1] = mask
    distance = cv2.distanceTransform(padded, cv2.DIST_L2, kernel_size)
    return np.array(distance[1:-1, 1:-1], np.float32)


def find_innermost_pixel(mask: Mask) -> tuple[int, int]:
    """Return x, y of the pixel of `mask` that is farthest from its boundary."""
    x, y = cv2.minMaxLoc(compute_distance_transform(mask))[3]
    return x, y


def find_nearest_values(values: FloatArray, known_mask: Mask) -> tuple[FloatArray, FloatArray]:
    """Return each element's distance to the nearest one in `known_mask`, and that one's value."""
    distance, labels = cv2.distanceTransformWithLabels(
        (~known_mask).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return distance, values[known_mask].take(labels.astype(np.intp) - 1, axis=0)


def is_enclosed(index: tuple[int, int], mask: Mask) -> bool:
    """Return whether `mask` lies in nearly every direction from `index` (row, column)."""
    sector_count = np.count_nonzero(np.bincount(compute_sectors(*get_offsets(index, mask))))
    return bool(sector_count >= _MIN_ENCLOSING_SECTOR_COUNT)


def is_in_convex_hull(index: tuple[int, int], mask: Mask) -> bool:
    """Return whether `index` (row, column) lies within the convex hull of `mask`."""
    angles = np.sort(np.arctan2(*get_offsets(index, mask)))
    return bool(angles.size and np.diff(angles, append=angles[0] + 2 * np.pi).max() <= np.pi)


def compute_sectors(row_offsets: IndexArray, column_offsets: IndexArray) -> IndexArray:
    """Return which of `SECTOR_COUNT` equal sectors around the origin holds each offset."""
    sectors = (np.arctan2(row_offsets, column_offsets) + np.pi) * (SECTOR_COUNT / (2 * np.pi))
    return np.minimum(sectors.astype(np.intp), SECTOR_COUNT - 1)


def get_offsets(index: tuple[int, int], mask: Mask) -> tuple[IndexArray, IndexArray]:
    """Return the row and column offsets from `index` (row, column) to each element of `mask`."""
    rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    return rows - index[0], columns - index[1]


@functools.lru_cache(64)
def _make_square_kernel(radius: int) -> FloatArray:
    return np.ones((2 * radius + 1,) * 2, np.uint8)

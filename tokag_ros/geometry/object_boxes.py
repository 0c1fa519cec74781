"""The 3D bounding boxes of segmented objects, from their visible points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.geometry.camera import Camera
from tokag_ros.geometry.masks import compute_distance_transform, find_nearest_values, resize_mask
from tokag_ros.geometry.oriented_box import OrientedBox, fit_oriented_box

_CAMERA_UP = np.array([0.0, -1.0, 0.0])


@dataclass(frozen=True)
class ObjectBoxParameters:
    """All values were chosen by hand."""

    # Depth is rarely registered to a pixel, so a mask's boundary also covers its neighbours.
    boundary_fraction: float = 0.2  # of the mask's largest distance from its boundary
    min_depth_fraction: float = 0.1  # of a mask's pixels, which must have valid depth
    min_point_count: int = 10
    max_point_count: int = 5000
    max_flying_step: float = 0.015  # fraction of the depth, within 3 x 3 pixels
    min_cluster_gap_m: float = 0.02  # along the optical axis
    min_cluster_fraction: float = 0.15  # a smaller cluster of depths belongs to another object
    max_stacking_overlap_m: float = 0.02  # between an object's bottom and the top of its support


_PARAMETERS = ObjectBoxParameters()


def estimate_object_boxes(
    masks: Sequence[Mask], depth_m: FloatArray, camera: Camera, plane: FloatArray | None
) -> list[OrientedBox | None]:
    """Return a box for each of `masks` [H, W], or None if it has too little depth.

    `depth_m` [h, w] spans the image. With the supporting `plane`, a box extends down to it, unless
    it stands on another box. Without one, +Z is the image's up direction.
    """
    up = _CAMERA_UP if plane is None else plane[:3]
    depth_m = np.nan_to_num(depth_m, posinf=0, neginf=0).astype(np.float32)
    clouds_m = [_sample_points_m(mask, depth_m, camera) for mask in masks]
    boxes = [None if points_m is None else fit_oriented_box(points_m, up) for points_m in clouds_m]
    if plane is None:
        return boxes
    return [
        box
        if box is None or any(_is_stacked(box, other) for other in boxes if other and other != box)
        else _extend_to_plane(box, plane)
        for box in boxes
    ]


def _sample_points_m(mask: Mask, depth_m: FloatArray, camera: Camera) -> FloatArray | None:
    """Return the points [N, 3] of the object in `mask`, without its neighbours' or flying ones."""
    mask = resize_mask(mask, depth_m.shape)
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return None
    mask, window_m = mask[y : y + height, x : x + width], depth_m[y : y + height, x : x + width]
    distances_px = compute_distance_transform(mask)
    is_inner = distances_px > _PARAMETERS.boundary_fraction * distances_px.max()
    step_m = cv2.morphologyEx(window_m, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_valid = mask & (window_m > 0) & (step_m < _PARAMETERS.max_flying_step * window_m)
    sorted_m = np.sort(window_m[is_valid & is_inner])
    min_count = max(_PARAMETERS.min_point_count, _PARAMETERS.min_depth_fraction * is_inner.sum())
    if len(sorted_m) < min_count:
        return None
    clusters_m = np.split(
        sorted_m, np.flatnonzero(np.diff(sorted_m) > _PARAMETERS.min_cluster_gap_m) + 1
    )
    min_size = _PARAMETERS.min_cluster_fraction * max(map(len, clusters_m))
    clusters_m = [cluster_m for cluster_m in clusters_m if len(cluster_m) >= min_size]
    is_valid &= (window_m >= clusters_m[0][0]) & (window_m <= clusters_m[-1][-1])
    # The boundary counts only where its depth continues that of the interior.
    inner_depth_m = find_nearest_values(window_m, is_valid & is_inner)[1]
    is_valid &= np.abs(window_m - inner_depth_m) < _PARAMETERS.min_cluster_gap_m
    rows, cols = np.nonzero(is_valid)
    subset = slice(None, None, len(rows) // _PARAMETERS.max_point_count + 1)
    rows, cols = rows[subset], cols[subset]
    scale = camera.width / depth_m.shape[1]
    pixels_xy = (np.column_stack([cols + x, rows + y]) + 0.5) * scale - 0.5
    points_m: FloatArray = camera.compute_rays(pixels_xy) * window_m[rows, cols, None]
    points_m = points_m[np.isfinite(points_m[:, 0])]
    return points_m if len(points_m) else None


def _is_stacked(box: OrientedBox, support: OrientedBox) -> bool:
    """Return whether `box` lies above `support`, and their footprints' centers are close."""
    offset_m = (box.position_m - support.position_m) @ support.rotation
    gap_m = offset_m[2] - (box.extent_m[2] + support.extent_m[2]) / 2
    max_offset_m = (box.extent_m[0] + support.extent_m[0]) / 2
    return bool(
        abs(gap_m) < _PARAMETERS.max_stacking_overlap_m
        and offset_m[2] > _PARAMETERS.max_stacking_overlap_m
        and np.linalg.norm(offset_m[:2]) < max_offset_m / 2
    )


def _extend_to_plane(box: OrientedBox, plane: FloatArray) -> OrientedBox:
    """Return `box` with its bottom on `plane`, which may be hidden, or unchanged if it is below."""
    center_height_m = float(box.position_m @ plane[:3] + plane[3])
    top_m = center_height_m + box.extent_m[2] / 2
    if center_height_m <= 0:
        return box
    position_m = box.position_m + plane[:3] * (top_m / 2 - center_height_m)
    return OrientedBox(position_m, box.rotation, np.append(box.extent_m[:2], top_m), box.radius_m)

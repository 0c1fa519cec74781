"""Class-agnostic segmentation, from depth alone, of the objects on a supporting surface."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, IndexArray, Mask
from tokag_ros.geometry.camera import Camera, compute_grid_rays
from tokag_ros.geometry.masks import dilate_mask, erode_mask, select_largest_component


@dataclass(frozen=True)
class TabletopParameters:
    """All values were chosen by hand, on YCB-Video and the frames of benchmarks/tabletop."""

    max_grid_side: int = 320  # cells along the longer side, after subsampling the depth image
    plane_sample_count: int = 3000
    ransac_trial_count: int = 200
    ransac_vote_count: int = 600  # samples on which the trials are compared
    ransac_radius_cells: int = 20  # maximum offset of a RANSAC trial's three points
    max_plane_count: int = 6  # a table, the floor, two walls and two large faces
    min_surface_fraction: float = 0.02  # a surface's area over the image's
    # Another plane is background, and not an object's face, if it reaches both of these.
    min_background_ratio: float = 0.5  # its area in the image over the surface's
    min_background_area_m2: float = 0.05
    plane_tolerance: float = 0.01  # fraction of a point's depth, or of the median if that is less
    min_height: float = 1.5  # an object point's height above the plane, in plane tolerances
    max_contact_height_m: float = 0.05  # an object with a point this low rests on the surface
    max_height_m: float = 0.6
    footprint_margin_m: float = 0.03  # overhang allowed beyond the surface's convex hull
    min_depth_step: float = 0.015  # fraction of the depth, between adjacent cells of two objects
    min_area_fraction: float = 0.001  # an object's area over the image's


_PARAMETERS = TabletopParameters()


@dataclass(frozen=True, eq=False)
class Footprint:
    """The convex hull of a surface's points, within its plane."""

    axes: FloatArray  # [3, 2], orthonormal within the plane
    vertices_m: FloatArray  # [vertices, 2], counterclockwise along `axes`

    @classmethod
    def from_points(cls, points_m: FloatArray, plane: FloatArray) -> Footprint:
        axes = np.linalg.svd(plane[None, :3])[2][1:].T
        return cls(axes, cv2.convexHull((points_m @ axes).astype(np.float32))[:, 0])

    @property
    def area_m2(self) -> float:
        return float(cv2.contourArea(self.vertices_m))

    def compute_overhangs_m(self, points_m: FloatArray) -> FloatArray:
        """Return [N]: how far `points_m` [N, 3] project outside the hull; negative inside it."""
        edges = np.roll(self.vertices_m, -1, axis=0) - self.vertices_m
        normals = edges[:, ::-1] * (1, -1) / (np.linalg.norm(edges, axis=1, keepdims=True) + 1e-12)
        distances_m = (normals @ self.axes.T).astype(np.float32) @ points_m.T
        distances_m -= (self.vertices_m * normals).sum(axis=1, keepdims=True)
        return np.asarray(distances_m.max(axis=0))


@dataclass(frozen=True, eq=False)
class TabletopSegmentation:
    """`labels` spans the image at a resolution of its own: 0, or an object's 1-based index."""

    plane: FloatArray  # a, b, c, d of ax + by + cz + d = 0, with the unit normal toward the camera
    surface_mask: Mask  # [rows, cols], where the surface is visible
    points_m: FloatArray  # [rows, cols, 3], in the optical frame; NaN without valid depth
    footprint: Footprint
    labels: FloatArray  # [rows, cols], int32; objects are sorted by descending area
    boxes_xyxy: FloatArray  # [objects, 4], as fractions of the image's width and height


def segment_tabletop(depth_m: FloatArray, camera: Camera) -> TabletopSegmentation | None:
    """Segment what stands on the supporting surface in `depth_m` [h, w]; None if there is none.

    The supporting surface is the plane on which the most object area rests, which need not be the
    largest one. `depth_m` spans `camera`'s image. Objects that touch without a depth step are one
    segment.
    """
    stride = math.ceil(max(depth_m.shape) / _PARAMETERS.max_grid_side)
    rays = compute_grid_rays(camera, depth_m.shape, stride)
    depth_m = np.nan_to_num(depth_m[::stride, ::stride], posinf=0, neginf=0).astype(np.float32)
    points_m = rays * np.where(depth_m > 0, depth_m, np.nan)[..., None]
    if not (depth_m > 0).any():
        return None
    tolerances_m = _PARAMETERS.plane_tolerance * depth_m.clip(0, np.median(depth_m[depth_m > 0]))
    surfaces = [
        (plane, mask, Footprint.from_points(points_m[_get_row_ends(mask)], plane))
        for plane, mask in _extract_surfaces(points_m, tolerances_m)
    ]
    min_heights_m = _PARAMETERS.min_height * tolerances_m
    best, best_area = None, 0
    for plane, surface_mask, footprint in surfaces:
        heights_m = compute_heights_m(points_m, plane)
        is_object = (heights_m > min_heights_m) & (heights_m < _PARAMETERS.max_height_m)
        min_area = _PARAMETERS.min_background_ratio * np.count_nonzero(surface_mask)
        for _, other_mask, other_footprint in surfaces:
            is_large = other_footprint.area_m2 >= _PARAMETERS.min_background_area_m2
            if is_large and np.count_nonzero(other_mask) >= min_area:
                is_object &= ~other_mask
        overhangs_m = footprint.compute_overhangs_m(
            points_m.reshape(-1, 3).compress(is_object.ravel(), axis=0)
        )
        is_object[is_object] = overhangs_m <= _PARAMETERS.footprint_margin_m
        if best is not None and np.count_nonzero(is_object) <= best_area:
            continue
        labels, boxes_xyxy = _label_objects(is_object, depth_m)
        is_in_contact = (labels > 0) & (heights_m < _PARAMETERS.max_contact_height_m)
        area = int(np.isin(labels, np.unique(labels[is_in_contact])).sum())
        if best is None or area > best_area:
            best = TabletopSegmentation(
                plane, surface_mask, points_m, footprint, labels, boxes_xyxy
            )
            best_area = area
    return best


def _get_row_ends(mask: Mask) -> tuple[IndexArray, IndexArray]:
    """Return the indices of each row's first and last cell in `mask`, which span its hull."""
    rows = np.flatnonzero(mask.any(axis=1))
    lasts = mask.shape[1] - 1 - mask[rows, ::-1].argmax(axis=1)
    return np.tile(rows, 2), np.append(mask[rows].argmax(axis=1), lasts)


def compute_heights_m(points_m: FloatArray, plane: FloatArray) -> FloatArray:
    """Return the signed distances [...] of `points_m` [..., 3] from `plane`, as float32."""
    heights_m = points_m.reshape(-1, 3) @ plane[:3].astype(np.float32) + np.float32(plane[3])
    return np.asarray(heights_m.reshape(points_m.shape[:-1]))


def _extract_surfaces(
    points_m: FloatArray, tolerances_m: FloatArray
) -> Iterator[tuple[FloatArray, Mask]]:
    """Yield large planes and their connected masks by sequential RANSAC. Invalid points are NaN."""
    random = np.random.default_rng(0)
    is_unassigned, radius = np.isfinite(points_m[..., 0]), _PARAMETERS.ransac_radius_cells
    min_area = max(_PARAMETERS.min_surface_fraction * is_unassigned.size, 3)
    for _ in range(_PARAMETERS.max_plane_count):
        indices = np.flatnonzero(is_unassigned)
        if len(indices) < min_area:
            return
        indices = random.choice(indices, _PARAMETERS.plane_sample_count)
        cells = np.column_stack(np.divmod(indices, is_unassigned.shape[1]))
        offsets = random.integers(-radius, radius + 1, (3, _PARAMETERS.ransac_trial_count, 2))
        triples = (cells[: offsets.shape[1]] + offsets).clip(0, np.subtract(is_unassigned.shape, 1))
        first, second, third = points_m[triples[..., 0], triples[..., 1]]
        normals = np.cross(second - first, third - first)
        lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        normals /= np.where(lengths > 0, lengths, np.nan)
        samples_m, tolerance_m = points_m[tuple(cells.T)], tolerances_m.take(indices)
        offsets_m, voters = (first * normals).sum(axis=1), slice(_PARAMETERS.ransac_vote_count)
        votes = np.abs(normals @ samples_m[voters].T - offsets_m[:, None]) <= tolerance_m[voters]
        best = np.count_nonzero(votes, axis=1).argmax()
        is_inlier = np.abs(samples_m @ normals[best] - offsets_m[best]) <= tolerance_m
        for _ in range(3):  # three nearby points give only a rough normal
            if is_inlier.sum() < 3:
                return
            weights = is_inlier / np.count_nonzero(is_inlier)
            center_m = weights @ samples_m
            centered_m = samples_m - center_m
            normal = np.linalg.eigh((centered_m.T * weights) @ centered_m)[1][:, 0]
            is_inlier = np.abs(centered_m @ normal) <= tolerance_m
        plane = np.append(normal, -normal @ center_m) * -np.copysign(1, normal @ center_m)
        is_on_plane = is_unassigned & (np.abs(compute_heights_m(points_m, plane)) <= tolerances_m)
        is_unassigned = is_unassigned & ~is_on_plane
        # Objects in front divide a surface, so components a few cells apart are joined.
        mask = is_on_plane & select_largest_component(dilate_mask(erode_mask(is_on_plane, 2), 8))
        if mask.sum() >= min_area:
            yield plane, mask


def _label_objects(is_object: Mask, depth_m: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return labels and boxes of the components of `is_object`, split at depth steps."""
    # The far side of a step is removed, so that a thin object in front stays whole.
    nearest_m = cv2.erode(np.where(is_object, depth_m, np.float32(np.inf)), np.ones((3, 3)))
    is_smooth = is_object & (depth_m - nearest_m < _PARAMETERS.min_depth_step * depth_m)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(is_smooth.view(np.uint8))
    areas = stats[1:, cv2.CC_STAT_AREA]
    kept = 1 + np.argsort(-areas)[: (areas >= _PARAMETERS.min_area_fraction * labels.size).sum()]
    new_labels = np.zeros(len(stats), np.int32)
    new_labels[kept] = np.arange(1, len(kept) + 1)
    top_left, size = stats[kept, :2], stats[kept, 2:4]
    boxes_xyxy = np.hstack([top_left, top_left + size]) / (labels.shape[::-1] * 2)
    return new_labels[np.asarray(labels, np.int32)], boxes_xyxy

"""The opening of an upright container, from its visible points."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

from tokag_ros.arrays import FloatArray, IndexArray


@dataclass(frozen=True)
class OpeningParameters:
    """Chosen by hand, on the cups and bowls of YCB-Video and benchmarks/tabletop."""

    sector_count: int = 32
    min_rim_fraction: float = 0.5  # of the sectors, which must show the rim
    max_circle_error: float = 0.04  # over the radius, for a point of a round rim's silhouette
    min_circle_fraction: float = 0.7  # of the silhouette's far half; the rest may be a handle
    min_enclosed_fraction: float = 0.85  # of that half, outside the circle; the rest is occluded
    max_center_offset: float = 0.6  # over the radius, from the previous estimate of the centre
    max_gap_fraction: float = 0.3  # of the diagonal, between the points of a rim that is not round
    rim_band_m: float = 0.006  # the distance from the rim's height within which a point is on it
    min_depth_m: float = 0.008  # below the rim, for a point to show that the top is open
    inner_radius_ratio: float = 0.75  # the part of the opening in which such points are counted
    min_open_fraction: float = 0.55  # of the points there; contents may rise above the rim


_PARAMETERS = OpeningParameters()


@dataclass(frozen=True, eq=False)
class Opening:
    """The circle around a rim's centre that fits inside the rim."""

    center_m: FloatArray  # [3]
    normal: FloatArray  # [3], of unit length, up out of the container
    radius_m: float
    rim_height_m: float  # above the supporting surface

    def transform(self, matrix_4x4: ArrayLike) -> Opening:
        """Return the opening after the rigid transform `matrix_4x4`."""
        matrix = np.asarray(matrix_4x4, dtype=float)
        center_m = matrix[:3, :3] @ self.center_m + matrix[:3, 3]
        return dataclasses.replace(self, center_m=center_m, normal=matrix[:3, :3] @ self.normal)

    def compute_circle_m(self, point_count: int = 48) -> FloatArray:
        """Return [point_count, 3] points on the circle, in order."""
        angles_rad = np.linspace(0, 2 * np.pi, point_count, endpoint=False)
        tangents = np.linalg.svd(self.normal[None])[2][1:]
        offsets = np.column_stack([np.cos(angles_rad), np.sin(angles_rad)]) @ tangents
        return np.asarray(self.center_m + self.radius_m * offsets)

    def as_json(self) -> dict[str, Any]:
        return {
            "center": self.center_m.tolist(),
            "normal": self.normal.tolist(),
            "radius": self.radius_m,
            "rim_height": self.rim_height_m,
        }


def find_rim(points_m: FloatArray, camera_m: FloatArray) -> tuple[Opening, FloatArray] | None:
    """Return the opening and the rim's hull [M, 1, 2], or None for a closed or hidden top.

    `points_m` [N, 3] are the container's, and `camera_m` [3] is the viewpoint. All are in a frame
    whose z is the height above the supporting surface.
    """
    # A handle moves the mean of the points, so the centre is estimated again from the rim.
    center_m = np.median(points_m[:, :2], axis=0)
    for _ in range(3):
        height_m, outline_m = _find_rim_points(points_m, center_m)
        if not 0 < height_m < camera_m[2]:
            return None
        scales = (camera_m[2] - height_m) / np.maximum(camera_m[2] - points_m[:, 2], 1e-6)
        crossings_m = camera_m[:2] + (points_m[:, :2] - camera_m[:2]) * scales[:, None]
        circle_m = _fit_silhouette_circle(crossings_m, center_m, camera_m[:2])
        outline_m = outline_m if circle_m is None else circle_m
        hull_m = cv2.convexHull(outline_m.astype(np.float32))
        if (moments := cv2.moments(hull_m))["m00"] > 0:
            center_m = np.divide((moments["m10"], moments["m01"]), moments["m00"])
    min_sector_count = _PARAMETERS.min_rim_fraction * _PARAMETERS.sector_count
    if len(outline_m) < min_sector_count:
        return None
    gaps_m = np.linalg.norm(outline_m - np.roll(outline_m, 1, axis=0), axis=1)
    if gaps_m.max() > _PARAMETERS.max_gap_fraction * np.linalg.norm(np.ptp(outline_m, axis=0)):
        return None  # the hull would cut across the opening
    radius_m = cv2.pointPolygonTest(hull_m, center_m.tolist(), measureDist=True)
    # Rays through an open top end below it.
    offsets_m = crossings_m - center_m
    is_inner = np.linalg.norm(offsets_m, axis=1) < _PARAMETERS.inner_radius_ratio * radius_m
    if len(set(_compute_sectors(offsets_m[is_inner]).tolist())) < min_sector_count:
        return None  # the object is curved, but does not surround the centre
    depths_m = height_m - points_m[is_inner, 2]
    if (depths_m > _PARAMETERS.min_depth_m).sum() <= _PARAMETERS.min_open_fraction * len(depths_m):
        return None
    return Opening(np.append(center_m, height_m), np.eye(3)[2], radius_m, height_m), hull_m


def _fit_silhouette_circle(
    crossings_m: FloatArray, center_m: FloatArray, camera_m: FloatArray
) -> FloatArray | None:
    """Return a circle [M, 2] along the far side of `crossings_m` [N, 2], or None if none fits.

    These are where the container's rays cross the rim's plane. Its walls extend them only toward
    the camera, so their far side is the rim, even where a stereo camera smears the depth.
    """
    offsets_m = crossings_m - center_m
    radii_m, sectors = np.linalg.norm(offsets_m, axis=1), _compute_sectors(offsets_m)
    order = np.argsort(-radii_m)
    edge_m = offsets_m[order[np.unique(sectors[order], return_index=True)[1]]]
    edge_m = edge_m[edge_m @ (center_m - camera_m) >= 0]
    min_count = _PARAMETERS.min_circle_fraction * _PARAMETERS.sector_count / 2
    if len(edge_m) < min_count:
        return None
    # Each triple of points gives a circle, and the one with the most inliers is fitted again.
    design = np.column_stack([2 * edge_m, np.ones(len(edge_m))])
    squares_m2 = np.square(edge_m).sum(axis=1, keepdims=True)
    triples = np.array(list(itertools.combinations(range(0, len(edge_m), 2), 3)))
    centers_m = (np.linalg.pinv(design[triples]) @ squares_m2[triples])[:, None, :2, 0]
    distances_m = np.linalg.norm(edge_m - centers_m, axis=2)
    radii_m = np.take_along_axis(distances_m, triples[:, :1], axis=1)
    inliers = np.abs(distances_m - radii_m) <= _PARAMETERS.max_circle_error * radii_m
    # The silhouette encloses the rim, and the rim is where the container's points are centred.
    is_enclosed = distances_m >= (1 - 2 * _PARAMETERS.max_circle_error) * radii_m
    is_near = np.linalg.norm(centers_m, axis=2) < _PARAMETERS.max_center_offset * radii_m
    counts = (inliers & is_near).sum(axis=1) * (
        is_enclosed.mean(axis=1) >= _PARAMETERS.min_enclosed_fraction
    )
    if counts.max() < min_count:
        return None
    is_inlier = inliers[counts.argmax()]
    offset_m = np.linalg.lstsq(design[is_inlier], squares_m2[is_inlier], rcond=None)[0][:2, 0]
    radius_m = float(np.linalg.norm(edge_m[is_inlier] - offset_m, axis=1).mean())
    radius_m *= 1 - _PARAMETERS.max_circle_error  # the silhouette is the rim's outer edge
    circle = Opening(np.append(center_m + offset_m, 0.0), np.eye(3)[2], radius_m, 0.0)
    return circle.compute_circle_m()[:, :2]


def _compute_sectors(offsets_m: FloatArray) -> IndexArray:
    """Return [N]: the index of the sector around the origin for each of `offsets_m` [N, 2]."""
    turns = np.arctan2(offsets_m[:, 1], offsets_m[:, 0]) / (2 * np.pi)
    return np.floor(turns * _PARAMETERS.sector_count).astype(np.intp) % _PARAMETERS.sector_count


def _find_rim_points(points_m: FloatArray, center_m: FloatArray) -> tuple[float, FloatArray]:
    """Return the rim's height, and a point [M, 2] for each sector around `center_m` that has it.

    That is the median of the sectors' maxima, which a handle or contents in a few do not change.
    """
    band_m = _PARAMETERS.rim_band_m
    offsets_m, heights_m = points_m[:, :2] - center_m, points_m[:, 2]
    sectors = _compute_sectors(offsets_m)
    tops_m = np.full(_PARAMETERS.sector_count, -np.inf, heights_m.dtype)
    np.maximum.at(tops_m, sectors, heights_m)
    height_m = float(np.quantile(tops_m[np.isfinite(tops_m)], 0.5, method="higher"))
    is_rim = (heights_m > height_m - band_m) & (tops_m[sectors] < height_m + band_m)
    rim_m, sectors = points_m[is_rim, :2], sectors[is_rim]
    order = np.lexsort((np.linalg.norm(offsets_m[is_rim], axis=1), sectors))
    _, starts, sizes = np.unique(sectors[order], return_index=True, return_counts=True)
    return height_m, rim_m[order[starts + sizes // 2]]  # at the median radius

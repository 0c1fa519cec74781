"""The plane of a door's or a drawer's front, and the edges of the panel that carries a handle.

An instance mask often covers several fronts of one cabinet, so it only corroborates an edge. The
edges themselves are lines in a rectified image of the plane, or the places where the plane ends.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask, RgbImage
from tokag_ros.geometry.camera import Camera
from tokag_ros.geometry.depth_patch import SampleGrid, replace_invalid_depth
from tokag_ros.geometry.masks import dilate_mask, erode_mask, find_min_index, select_components
from tokag_ros.geometry.planes import compute_quantile, fit_support_plane


@dataclass(frozen=True)
class FrontParameters:
    """Chosen by hand, on test/cabinet_scenes.py and the kitchen of 7-Scenes.

    A contrast is a difference of the logarithm of intensity.
    """

    tolerance_m: float = 0.004  # from the plane: this, plus this times the squared range in metres
    seed_radius_m: float = 0.12  # around the pose, for RANSAC
    fit_radius_m: float = 0.35  # for the refinement
    min_width_m: float = 0.05  # of the plane's inliers, in any direction
    max_handle_height_m: float = 0.1
    max_handle_length_m: float = 0.14
    max_handle_offset_m: float = 0.05  # from the ray of a peak that has missed it
    max_sample_count: int = 1000
    reach_m: float = 1.0  # of the search for an edge, from the pose
    min_cell_m: float = 0.002
    handle_radius_m: float = 0.1
    band_m: float = 0.18  # an edge is followed this far to both sides of the pose
    min_band_m: float = 0.02  # of which this much must be visible
    handle_margin_m: float = 0.012  # covers a handle's blurred contour
    line_width_m: float = 0.016  # at most
    min_contrast: float = 0.06  # of a line
    min_contrast_ratio: float = 3.0  # over the median contrast, which a wood grain raises
    min_gap_contrast: float = 0.2  # a darker line is a gap, without further evidence
    edge_tolerance_m: float = 0.035  # between a line and the end of the mask or the plane


_PARAMETERS = FrontParameters()
_Range = TypeVar("_Range", float, FloatArray)


class Edge(NamedTuple):
    """Bounds of the distance from the pose to one edge of its panel."""

    distance_m: float  # to the first line, which may be only a shadow or a pattern
    max_distance_m: float  # infinite if the panel may leave the image
    is_confirmed: bool  # whether the first line is the edge


@dataclass(frozen=True, eq=False)
class Panel:
    """A rectangle in the front's plane. All vectors are in the optical frame."""

    origin_m: FloatArray  # [3], the pose projected onto the plane
    axes: FloatArray  # [2, 3], along the sides; the first is nearer to the camera's X axis
    edges: tuple[tuple[Edge, Edge], ...]  # for each axis, in its negative and positive direction


def _get_tolerance_m(range_m: _Range) -> _Range:
    """Return the distance from a front's plane within which a reading at `range_m` is on it."""
    return _PARAMETERS.tolerance_m * (1 + range_m**2)


def is_protruding(points_m: FloatArray, plane: FloatArray) -> Mask:
    """Return [...]: whether each of `points_m` [..., 3] stands out from `plane` like a handle."""
    heights_m = points_m @ plane[:3] + plane[3]
    min_heights_m = 2 * _get_tolerance_m(points_m[..., 2])
    return np.asarray((heights_m > min_heights_m) & (heights_m < _PARAMETERS.max_handle_height_m))


def find_nearby_handle(
    pixel_xy: tuple[int, int], plane: FloatArray, depth_m: FloatArray, camera: Camera
) -> Mask | None:
    """Return the [H, W] mask of a small protrusion from `plane` at or beside `pixel_xy`, if any."""
    (x, y), (ray,) = pixel_xy, camera.compute_rays(np.array([pixel_xy]))
    if not ray @ plane[:3] < 0:  # the ray does not meet the plane
        return None
    position_m = ray * -plane[3] / (ray @ plane[:3])
    radius_px = round(_PARAMETERS.max_handle_length_m * camera.fx / position_m[2])
    window = np.zeros((camera.height, camera.width), bool)
    window[max(y - radius_px, 0) : y + radius_px + 1, max(x - radius_px, 0) : x + radius_px + 1] = (
        True
    )
    grid = SampleGrid.from_mask(window, (x, y))
    assert grid is not None
    depth_m = replace_invalid_depth(grid.sample_image(depth_m))
    rays = camera.compute_rays(grid.get_pixels(np.ones(depth_m.shape, bool)))
    points_m = rays.reshape(*depth_m.shape, 3) * depth_m[..., None]
    mask = is_protruding(points_m, plane)
    # What leaves the grid is larger than a handle, such as a countertop's edge.
    border_mask = np.pad(np.zeros_like(mask[1:-1, 1:-1]), 1, constant_values=True)
    mask &= ~select_components(mask, border_mask)
    distances_m = np.linalg.norm(np.cross(points_m, ray), axis=-1) / np.linalg.norm(ray)
    is_near = erode_mask(mask, 1) & (distances_m < _PARAMETERS.max_handle_offset_m)
    if not is_near.any():
        return None
    return grid.upsample_mask(select_components(mask, find_min_index(distances_m, is_near)))


def fit_front_plane(
    position_m: FloatArray, object_mask: Mask, depth_m: FloatArray, camera: Camera
) -> FloatArray | None:
    """Return the plane in `object_mask` that `position_m` [3] lies on or stands out from, or None.

    It is a, b, c, d of ax + by + cz + d = 0, with the unit normal toward the camera.
    """
    if (grid := SampleGrid.from_mask(object_mask, (0, 0))) is None:
        return None
    depth_m = replace_invalid_depth(grid.sample_image(depth_m))
    is_valid = grid.sample_image(object_mask) & np.isfinite(depth_m)
    points_m = camera.compute_rays(grid.get_pixels(is_valid)) * depth_m[is_valid][:, None]
    distances_m = np.linalg.norm(points_m - position_m, axis=1)
    seeds_m = points_m[distances_m < _PARAMETERS.seed_radius_m]
    points_m = points_m[distances_m < _PARAMETERS.fit_radius_m]
    tolerance_m = _get_tolerance_m(position_m[2])
    stride = len(seeds_m) // _PARAMETERS.max_sample_count + 1
    if (plane := fit_support_plane(seeds_m[::stride], tolerance_m)) is None:
        return None
    for _ in range(2):
        inliers_m = points_m[np.abs(points_m @ plane[:3] + plane[3]) < tolerance_m]
        variances, directions = np.linalg.eigh(np.cov(inliers_m.T))
        normal = directions[:, 0] * np.sign(directions[:, 0] @ plane[:3])
        plane = np.append(normal, -normal @ inliers_m.mean(axis=0))
    height_m = position_m @ plane[:3] + plane[3]
    is_wide = 12 * variances[1] > _PARAMETERS.min_width_m**2  # for a uniform distribution
    return (
        plane if is_wide and -2 * tolerance_m < height_m < _PARAMETERS.max_handle_height_m else None
    )


def measure_panel(
    position_m: FloatArray,
    plane: FloatArray,
    rgb: RgbImage,
    depth_m: FloatArray,
    camera: Camera,
    object_mask: Mask,
    part_mask: Mask,
) -> Panel:
    """Return the panel around `position_m` [3] in `plane`, which is from `fit_front_plane`."""
    normal = plane[:3]
    origin_m = position_m - normal * (position_m @ normal + plane[3])
    gray = np.log(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) + np.float32(8))  # 8 bounds dark noise
    cell_m = max(_PARAMETERS.min_cell_m, origin_m[2] / camera.fx)
    view = _PlaneView(
        gray,
        replace_invalid_depth(depth_m),
        object_mask,
        part_mask,
        camera,
        origin_m,
        normal,
        cell_m,
    )
    axes = view.find_axes()
    vertical = view.find_edges(axes[::-1], _PARAMETERS.band_m, _PARAMETERS.band_m)
    # The sides are followed only within the panel, because a drawer may be above two doors.
    limits_m = (min(edge.distance_m, _PARAMETERS.band_m) for edge in vertical)
    return Panel(origin_m, axes, (view.find_edges(axes, *limits_m), vertical))


@dataclass(frozen=True, eq=False)
class _Samples:
    """Images rectified to the plane. The arrays are [rows, cols]."""

    gray: FloatArray
    is_object: Mask
    is_outside: Mask  # of the image
    is_hidden: Mask  # outside the image, on the part, or behind something nearer
    is_farther: Mask


@dataclass(frozen=True, eq=False)
class _PlaneView:
    gray: FloatArray  # [H, W], the logarithm of intensity
    depth_m: FloatArray  # NaN without a reading
    object_mask: Mask
    part_mask: Mask
    camera: Camera
    origin_m: FloatArray
    normal: FloatArray
    cell_m: float

    def find_axes(self) -> FloatArray:
        """Return [2, 3]: the orthogonal directions that most edges on the plane follow."""
        axes = np.linalg.svd(self.normal[None])[2][1:]
        offsets_m = self._make_offsets_m(_PARAMETERS.fit_radius_m, _PARAMETERS.fit_radius_m)
        samples = self._sample_plane(axes, offsets_m, offsets_m)
        margin = self._count_cells(_PARAMETERS.handle_margin_m)
        is_used = dilate_mask(samples.is_object & ~samples.is_farther, margin)
        is_used &= ~dilate_mask(samples.is_hidden, margin)
        gray = cv2.GaussianBlur(samples.gray, (0, 0), 1.5)
        dx, dy = (cv2.Scharr(gray, cv2.CV_32F, *order)[is_used] for order in ((1, 0), (0, 1)))
        # With the angle times four, all sides of a rectangle vote for one direction.
        votes = np.hypot(dx, dy) ** 2 * np.exp(4j * np.arctan2(dy, dx))
        angle_rad = np.angle(votes.sum())
        for max_error_rad in (1.0, 0.5):  # the mode, because oblique edges bias the mean
            angle_rad = np.angle(
                votes[np.abs(np.angle(votes * np.exp(-1j * angle_rad))) < max_error_rad].sum()
            )
        cosine, sine = math.cos(angle_rad / 4), math.sin(angle_rad / 4)
        axes = np.array([[cosine, sine], [-sine, cosine]]) @ axes
        return np.asarray(axes[np.argsort(-np.abs(axes[:, 0]))])

    def find_edges(self, axes: FloatArray, low_m: float, high_m: float) -> tuple[Edge, Edge]:
        """Return the edges along `axes[0]`, in a band from `-low_m` to `high_m` along `axes[1]`."""
        offsets_m = self._make_offsets_m(_PARAMETERS.reach_m, _PARAMETERS.reach_m)
        samples = self._sample_plane(axes, offsets_m, self._make_offsets_m(low_m, high_m))
        is_visible = ~dilate_mask(samples.is_hidden, self._count_cells(_PARAMETERS.handle_margin_m))
        counts = is_visible.sum(axis=0)
        is_hidden = counts < self._count_cells(_PARAMETERS.min_band_m)
        is_beyond = 2 * (samples.is_farther & is_visible).sum(axis=0) > counts
        is_object = 2 * (samples.is_object & is_visible).sum(axis=0) > counts
        is_outside = samples.is_outside.mean(axis=0) > 0.5
        # The median over the band keeps only the lines that cross it.
        ordered = np.sort(np.where(is_visible, samples.gray, np.inf), axis=0)
        profile = np.where(is_hidden, np.nan, ordered[counts // 2, np.arange(len(counts))])
        center, flags = len(offsets_m) // 2, (is_hidden, is_beyond, is_object, is_outside)
        low, high = (
            self._find_first_edge(*(values[center::step] for values in (profile, *flags)))
            for step in (-1, 1)
        )
        return low, high

    def _find_first_edge(
        self,
        profile: FloatArray,
        is_hidden: Mask,
        is_beyond: Mask,
        is_object: Mask,
        is_outside: Mask,
    ) -> Edge:
        """Return the first edge in a profile of intensity, whose first cell is at the pose."""
        # Near the pose, it is the handle that hides the plane, and the search continues past it.
        is_occluded, handle_cells = is_hidden.copy(), self._count_cells(_PARAMETERS.handle_radius_m)
        is_occluded[:handle_cells] = False
        length = int(np.append(is_occluded, True).argmax())
        if not len(known := np.flatnonzero(~is_hidden[:length])):
            return Edge(0.0, math.inf, False)
        length = int(known[-1]) + 1
        end = int(np.append(is_beyond[:length], True).argmax())
        values = np.interp(np.arange(length), known, profile[known]).astype(np.float32)[None]
        line_cells = self._count_cells(_PARAMETERS.line_width_m) | 1
        contrast, darkness = (
            cv2.morphologyEx(values, operation, np.ones((1, line_cells), np.uint8))[0]
            for operation in (cv2.MORPH_GRADIENT, cv2.MORPH_BLACKHAT)
        )
        noise = compute_quantile(contrast[: end + 1], 0.5)
        min_contrast = max(_PARAMETERS.min_contrast, _PARAMETERS.min_contrast_ratio * noise)
        peaks = _find_peaks(contrast[: end + 1], min_contrast)
        tolerance = self._count_cells(_PARAMETERS.edge_tolerance_m)

        def is_confirmed(index: int) -> bool:
            near, line = (
                np.s_[max(index - size, 0) : index + size] for size in (tolerance, line_cells)
            )
            is_gap = darkness[line].max() > _PARAMETERS.min_gap_contrast
            is_mask_end = (
                index + tolerance <= length and len(set(is_object[near][~is_hidden[near]])) > 1
            )
            return bool(is_beyond[near].any() or is_gap or is_mask_end)

        # A faint line beside the handle is its shadow.
        indices = [index for index in peaks if index > handle_cells or is_confirmed(index)]
        indices.append(end)
        # The panel also ends at an occluder, such as a countertop, but not at the image's border.
        is_open = length == len(profile) or is_outside[: length + tolerance].any()
        last = next(filter(is_confirmed, indices), math.inf if is_open else length)
        return Edge(indices[0] * self.cell_m, last * self.cell_m, is_confirmed(indices[0]))

    def _sample_plane(self, axes: FloatArray, xs_m: FloatArray, ys_m: FloatArray) -> _Samples:
        """Return a column for each of `xs_m` along `axes[0]`, and a row for each of `ys_m`."""
        points_m = self.origin_m + xs_m[:, None] * axes[0] + ys_m[:, None, None] * axes[1]
        x, y = np.nan_to_num(np.moveaxis(self.camera.project(points_m), -1, 0), nan=-9).astype(
            np.float32
        )
        height, width = self.gray.shape
        is_outside = (x < 0) | (y < 0) | (x > width - 1) | (y > height - 1)
        scale = self.depth_m.shape[1] / width
        depth_m = cv2.remap(
            self.depth_m, (x + 0.5) * scale - 0.5, (y + 0.5) * scale - 0.5, cv2.INTER_NEAREST
        )
        # Along a ray, the distance from the plane is linear in depth.
        heights_m = (self.origin_m @ self.normal) * (depth_m / points_m[..., 2].clip(1e-3) - 1)
        tolerance_m = 2 * _get_tolerance_m(self.origin_m[2])
        is_object, is_part = (
            cv2.remap(mask.astype(np.uint8), x, y, cv2.INTER_NEAREST) > 0
            for mask in (self.object_mask, self.part_mask)
        )
        return _Samples(
            cv2.remap(self.gray, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE),
            is_object,
            is_outside,
            is_outside | is_part | (heights_m > tolerance_m),
            (heights_m < -tolerance_m) & ~is_outside,
        )

    def _make_offsets_m(self, low_m: float, high_m: float) -> FloatArray:
        return np.arange(-self._count_cells(low_m), self._count_cells(high_m) + 1) * self.cell_m

    def _count_cells(self, length_m: float) -> int:
        return math.ceil(length_m / self.cell_m)


def _find_peaks(values: FloatArray, threshold: float) -> list[int]:
    """Return the middle of the maximum's plateau, for each run of `values` above `threshold`."""
    bounds = np.flatnonzero(np.diff(values > threshold, prepend=False, append=False))
    return [
        start + int(np.median(np.flatnonzero(values[start:stop] == values[start:stop].max())))
        for start, stop in bounds.reshape(-1, 2).tolist()
    ]

"""A depth image in the frame of its supporting surface, and what it shows to be empty."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, IndexArray, Mask
from tokag_ros.geometry.camera import Camera
from tokag_ros.geometry.masks import close_mask, erode_mask
from tokag_ros.geometry.relations import Extent
from tokag_ros.geometry.tabletop import TabletopSegmentation


@dataclass(frozen=True)
class ViewParameters:
    """All values were chosen by hand. A cell is an element of the subsampled depth image."""

    tolerance_sigmas: float = 4.0  # standard deviations of the surface's measured height
    tolerance_range_m: tuple[float, float] = (0.004, 0.015)
    max_hole_radius_cells: int = 4  # a stereo shadow; a larger hole may hide an obstacle
    min_point_count: int = 12  # for an object to have an extent in metres
    min_valid_fraction: float = 0.25  # of its mask's cells


_PARAMETERS = ViewParameters()


@dataclass(frozen=True, eq=False)
class SurfaceView:
    """Points are in the surface frame of `geometry.relations`, whose origin is below the camera."""

    camera: Camera
    to_camera: FloatArray  # [4, 4], from the surface frame to the optical frame
    surface_mask: Mask  # [rows, cols]
    camera_points_m: FloatArray  # [rows, cols, 3], in the optical frame; NaN without depth

    @classmethod
    def from_tabletop(cls, tabletop: TabletopSegmentation, camera: Camera) -> SurfaceView:
        up = np.asarray(tabletop.plane[:3], float)
        # The camera's +X projected onto the surface, or its +Y if the image is rotated by 90°.
        axis = np.eye(3)[int(abs(up[0]) > 0.99)]
        right = axis - up * (axis @ up)
        right /= np.linalg.norm(right)
        to_camera = np.eye(4)
        to_camera[:3] = np.column_stack([right, np.cross(up, right), up, -tabletop.plane[3] * up])
        points_m = np.ascontiguousarray(tabletop.points_m, np.float32)
        return cls(camera, to_camera, tabletop.surface_mask, points_m)

    @property
    def camera_position_m(self) -> FloatArray:
        return np.asarray(-self.to_camera[:3, 3] @ self.to_camera[:3, :3])

    @functools.cached_property
    def points_m(self) -> FloatArray:
        """[rows, cols, 3]; NaN without depth."""
        return self._convert_to_surface_frame(self.camera_points_m)

    @functools.cached_property
    def smooth_points_m(self) -> FloatArray:
        """`points_m` after a median filter, which fills dropouts and removes thin structures."""
        points_m = cv2.medianBlur(cv2.patchNaNs(self.camera_points_m.copy(), 0), 3)
        points_m[points_m[..., 2] == 0] = np.nan
        return self._convert_to_surface_frame(points_m)

    @functools.cached_property
    def tolerance_m(self) -> float:
        """The height within which a smoothed point is on a surface, from the measured noise."""
        heights_m = self.smooth_points_m[..., 2][self.surface_mask][::7]
        sigma_m = 1.4826 * np.nanmedian(np.abs(heights_m))
        low_m, high_m = _PARAMETERS.tolerance_range_m
        return float(np.fmin(np.fmax(_PARAMETERS.tolerance_sigmas * sigma_m, low_m), high_m))

    def sample_mask(self, mask: Mask) -> Mask:
        """Return `mask`, which spans the image, on the cells."""
        size = self.surface_mask.shape[::-1]
        return cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST).view(bool)

    def upsample_mask(self, cell_mask: Mask) -> Mask:
        """Return `cell_mask` [rows, cols] at the image's size."""
        size = self.camera.width, self.camera.height
        return cv2.resize(cell_mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST) > 0

    def get_points_m(self, cell_mask: Mask) -> FloatArray:
        """Return the valid points [N, 3] in `cell_mask` [rows, cols]."""
        return np.asarray(self.points_m[cell_mask & np.isfinite(self.points_m[..., 2])])

    def measure_extent(self, mask: Mask) -> Extent | None:
        """Return the extent of the object in `mask`, or None if it has too little depth."""
        cell_mask = self.sample_mask(mask)
        # A mask's boundary includes the background, but a thin object has no interior.
        for selected in (erode_mask(cell_mask, 1), cell_mask):
            points_m = self.get_points_m(selected)
            min_count = _PARAMETERS.min_valid_fraction * np.count_nonzero(cell_mask)
            if len(points_m) >= max(_PARAMETERS.min_point_count, min_count):
                return Extent.from_points(points_m)
        return None

    def measure_surface(self) -> Extent:
        """Return the extent of the visible supporting surface."""
        return Extent.from_points(self.get_points_m(self.surface_mask)[::7])

    def project_points(self, points_m: FloatArray) -> FloatArray:
        """Return the pixels [N, 2] of `points_m` [N, 3]; NaN outside the field of view."""
        return self.camera.project(points_m @ self.to_camera[:3, :3].T + self.to_camera[:3, 3])

    def find_cells(self, xy_m: FloatArray, height_m: float) -> tuple[IndexArray, FloatArray]:
        """Return the flat cell indices [N] and the depths [N] of `xy_m` [2, N] at `height_m`.

        The depth of a point outside the image is infinite.
        """
        matrix = self.to_camera.astype(np.float32)
        x_m, y_m, z_m = matrix[:3, :2] @ xy_m + (matrix[:3, 2:3] * height_m + matrix[:3, 3:])
        safe_z_m = np.maximum(z_m, 1e-3)
        x, y = x_m / safe_z_m, y_m / safe_z_m
        row_count, column_count = self.surface_mask.shape
        pixels_xy = self.camera.project_rays(x, y) + 1  # a cell samples its top left pixel
        columns = pixels_xy[0] * (column_count / self.camera.width)
        rows = pixels_xy[1] * (row_count / self.camera.height)
        is_inside = (columns >= 0) & (columns < column_count) & (rows >= 0) & (rows < row_count)
        is_inside &= (z_m > 0) & (x * x + y * y <= self._max_squared_ray_radius)
        rows, columns = np.where(is_inside, (rows, columns), 0).astype(np.intp)
        return rows * column_count + columns, np.where(is_inside, z_m, np.inf)

    def is_seen_empty(self, xy_m: FloatArray, height_m: float) -> Mask:
        """Return [N]: whether the camera sees through the points `xy_m` [2, N] at `height_m`."""
        indices, depths_m = self.find_cells(xy_m, height_m)
        return np.asarray(depths_m < self._empty_depths_m.take(indices))

    @functools.cached_property
    def _empty_depths_m(self) -> FloatArray:
        """The depth up to which each ray is empty. A small hole has its nearest border's depth."""
        radius, depths_m = _PARAMETERS.max_hole_radius_cells, self.camera_points_m[..., 2]
        is_valid = depths_m > 0
        kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
        nearest_m = cv2.erode(np.where(is_valid, depths_m, np.float32(np.inf)), kernel)
        return np.where(is_valid, depths_m, np.where(close_mask(is_valid, radius), nearest_m, 0))

    @functools.cached_property
    def _max_squared_ray_radius(self) -> float:
        """Beyond the rays that have depth, a distortion polynomial may map back into the image."""
        x_m, y_m, z_m = self.camera_points_m.transpose(2, 0, 1)
        return float(np.nanmax((x_m * x_m + y_m * y_m) / (z_m * z_m)))

    def _convert_to_surface_frame(self, points_m: FloatArray) -> FloatArray:
        return cv2.transform(points_m, np.linalg.inv(self.to_camera)[:3])

"""Camera intrinsics: back-projection of pixels to rays, and projection of points to pixels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokag_ros.arrays import FloatArray

# plumb_bob and rational_polynomial use the first 5 and 8 of OpenCV's 14 distortion coefficients,
# and drivers send either name with any of these lengths.
_MAX_COEFFICIENT_COUNTS = {"plumb_bob": 14, "rational_polynomial": 14, "equidistant": 4}
# The RealSense SDK's names, mapped as its ROS driver maps them. The SDK projects "Inverse" and
# "Modified" like plumb_bob, but evaluates the tangential terms after the radial ones.
_MODEL_ALIASES = {
    "Brown Conrady": "plumb_bob",
    "Inverse Brown Conrady": "plumb_bob",
    "Modified Brown Conrady": "plumb_bob",
    "Kannala Brandt4": "equidistant",
}
_REMEDY = "Calibrate the camera (camera_calibration) and give the file to its driver"
# OpenCV 4 has a separate name for the overload that takes termination criteria.
_undistort_points = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)
_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-7)
_RAY_TOLERANCE = 1e-6  # at z = 1, about 0.001 pixels
_ROUND_TRIP_TOLERANCE = 1e-3  # at z = 1, between a ray and the ray of its projection


@dataclass(frozen=True)
class IntrinsicsLimits:
    """The intrinsics that are plausible for an uncropped image. Chosen by hand."""

    # Focal length per longer image side: about 0.25 for a fisheye, 200 for a 1000 mm lens.
    focal_length_ratios: tuple[float, float] = (0.1, 500.0)
    max_pixel_aspect: float = 2.5  # one field of an interlaced image has 2
    max_skew_ratio: float = 0.005  # skew per fx; skew is not modelled, and this is 2.5 mm per metre
    # The principal point's offset from the image centre, as a fraction of the side. The first limit
    # applies if the point is the centre of another resolution, and the second otherwise.
    max_offsets: tuple[float, float] = (0.09, 0.24)  # 640 x 480 is off by 0.1 at 800 x 600
    # For a file that declares no size. The intrinsics for 1280 x 720 are off by 0.05 at
    # 1280 x 800, and those of YCB-Video's second camera by 0.083.
    max_unsized_offsets: tuple[float, float] = (0.04, 0.09)
    common_aspects: tuple[float, ...] = (4 / 3, 16 / 10, 16 / 9)
    aspect_tolerance: float = 0.05  # relative tolerance of a match with `common_aspects`


LIMITS = IntrinsicsLimits()


class CameraError(ValueError):
    """A calibration is missing or cannot be used."""


@dataclass(frozen=True)
class Camera:
    """The intrinsics of an image after any binning and cropping, in pixels."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion_model: str = "plumb_bob"
    distortion: tuple[float, ...] = ()  # in OpenCV's order; omitted coefficients are zero

    def __post_init__(self) -> None:
        if self.width < 1 or self.height < 1:
            raise CameraError(f"the calibration's image size is {self.width} x {self.height}")
        if not np.isfinite([self.fx, self.fy, self.cx, self.cy, *self.distortion]).all():
            raise CameraError("an element of the calibration's K, P or D is not finite")
        if self.fx <= 0 or self.fy <= 0:
            raise CameraError(f"focal lengths must be positive, not {self.fx} and {self.fy}")
        if not _is_supported(self.distortion_model, self.distortion):
            raise CameraError(_describe_unsupported(self.distortion_model, self.distortion))

    @classmethod
    def pinhole(cls, width: int, height: int, fx: float, fy: float, cx: float, cy: float) -> Camera:
        """Return a camera without distortion. `cx` and `cy` may be anywhere, as in a crop."""
        camera = cls(width, height, fx, fy, cx, cy)
        _check_focal_lengths(fx, fy, width, height)
        return camera

    @classmethod
    def from_info(
        cls,
        *,
        width: int,
        height: int,
        k: ArrayLike,
        d: ArrayLike,
        distortion_model: str,
        p: ArrayLike,
        rectified: bool,
        binning: Sequence[int] = (0, 0),
        roi: Sequence[int] = (0, 0, 0, 0),
    ) -> Camera:
        """Build from CameraInfo's fields. `roi` is x, y, width, height, in unbinned pixels.

        Uses `p` if `rectified`, and otherwise `k` and `d`. As in depth_image_proc, R and P's
        fourth column are not applied, so rays are in the image's own optical frame.
        """
        name, shape, values = ("P", (3, 4), p) if rectified else ("K", (3, 3), k)
        matrix = np.asarray(values, dtype=float)
        if matrix.size != shape[0] * shape[1]:
            raise CameraError(f"{name} must have {shape[0] * shape[1]} numbers, not {matrix.size}")
        matrix = matrix.reshape(shape)
        distortion_model = _MODEL_ALIASES.get(distortion_model, distortion_model)
        distortion = _parse_distortion(distortion_model, d)
        is_model_supported = _is_supported(distortion_model, distortion)
        # The other value of `rectified` is advised only if the calibration works with it.
        other_advice = ""
        if rectified and is_model_supported and np.any(np.ravel(k)[:1]):
            other_advice = ", or set rectified to false to use K"
        elif not rectified and np.any(np.ravel(p)[:1]):
            other_advice = ", or take the rectified image and set rectified to true to use P"
        if matrix[0, 0] == 0:
            raise CameraError(
                f"the camera is uncalibrated: its {name} is zero. {_REMEDY}{other_advice}"
            )
        if not rectified and not is_model_supported:
            raise CameraError(_describe_unsupported(distortion_model, distortion) + other_advice)
        if matrix[2, :2].any():
            raise CameraError(f"{name}'s last row must start 0, 0: is the matrix transposed?")

        x, y, roi_width, roi_height = (int(value) for value in roi)
        roi_width, roi_height = roi_width or int(width), roi_height or int(height)
        if x + roi_width > width or y + roi_height > height:
            raise CameraError(
                f"the calibration's roi ({x}, {y}, {roi_width} x {roi_height}) extends outside "
                f"its {width} x {height} image"
            )
        bin_x, bin_y = (max(int(value), 1) for value in binning)
        camera = cls(
            width=roi_width // bin_x,
            height=roi_height // bin_y,
            fx=float(matrix[0, 0]) / bin_x,
            fy=float(matrix[1, 1]) / bin_y,
            cx=float(matrix[0, 2] - x) / bin_x,
            cy=float(matrix[1, 2] - y) / bin_y,
            distortion_model="plumb_bob" if rectified else distortion_model,
            distortion=() if rectified else distortion,
        )
        # The uncropped image is checked, because a crop may have any position and size.
        _check_focal_lengths(matrix[0, 0], matrix[1, 1], width, height)
        cx, cy = matrix[:2, 2]
        if not is_principal_point_plausible(cx, cy, (width, height), LIMITS.max_offsets):
            raise CameraError(
                f"the principal point ({cx:g}, {cy:g}) is the centre of a {2 * cx:.0f} x "
                f"{2 * cy:.0f} image, not of {width} x {height}: the calibration is for another "
                f"resolution, or for a crop that its roi does not declare. {_REMEDY}"
            )
        return camera

    def compute_rays(self, pixels_xy: ArrayLike) -> NDArray[np.float64]:
        """Back-project `pixels_xy` [N, 2] to rays [N, 3] with z = 1.

        x and y are NaN for a pixel outside the distortion model's field of view.
        """
        pixels = np.asarray(pixels_xy, dtype=float).reshape(-1, 2)
        x, y = (pixels[:, 0] - self.cx) / self.fx, (pixels[:, 1] - self.cy) / self.fy
        if self._has_distortion and len(pixels):
            x, y = self._undistort(np.array([x, y]))
        rays = np.empty((len(pixels), 3))
        rays[:, 0], rays[:, 1], rays[:, 2] = x, y, 1.0
        return rays

    def project(self, points_m: ArrayLike) -> NDArray[np.float64]:
        """Project `points_m` [..., 3] to x, y [..., 2]; NaN outside the model's field of view."""
        points = np.asarray(points_m, dtype=float)
        flat = points.reshape(-1, 3)
        rays = flat[:, :2] / np.where(flat[:, 2:] > 0, flat[:, 2:], np.nan)
        pixels = self.project_rays(rays[:, 0], rays[:, 1]).T
        if self._has_distortion:
            # Far from the optical axis, a distortion polynomial maps rays back into the image.
            errors = np.abs(self.compute_rays(pixels)[:, :2] - rays).max(axis=1)
            pixels[~(errors < _ROUND_TRIP_TOLERANCE)] = np.nan
        return pixels.reshape(*points.shape[:-1], 2)

    def project_rays(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
        """Project the rays (`x`, `y`, 1), which must be in the field of view, to pixels [2, N]."""
        if self._has_distortion:
            x, y = self._apply_distortion(x, y)
        return np.array([x * self.fx + self.cx, y * self.fy + self.cy])

    @property
    def _has_distortion(self) -> bool:
        return self.distortion_model == "equidistant" or any(self.distortion)

    def _undistort(self, distorted_xy: NDArray[np.float64]) -> NDArray[np.float64]:
        """Invert `_apply_distortion` for `distorted_xy` [2, N]; NaN where it has no inverse."""
        is_fisheye = self.distortion_model == "equidistant"
        undistort = cv2.fisheye.undistortPoints if is_fisheye else _undistort_points
        coefficients = np.array([*self.distortion, *[0.0] * 14][: 4 if is_fisheye else 14])
        points = np.ascontiguousarray(distorted_xy.T)[:, None]
        xy = undistort(
            points, np.eye(3), coefficients, R=None, P=None, criteria=_UNDISTORT_CRITERIA
        )[:, 0].T
        # OpenCV does not report divergence. Outside its calibrated field of view, a polynomial
        # also has roots on the opposite side of the optical axis.
        with np.errstate(all="ignore"):
            errors = np.abs(self._apply_distortion(*xy) - distorted_xy).max(axis=0)
            is_valid = (errors < _RAY_TOLERANCE) & ((xy * distorted_xy).sum(axis=0) >= 0)
        return np.where(is_valid, xy, np.nan)

    def _apply_distortion(
        self, x: NDArray[np.float64], y: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return the distorted normalized coordinates [2, N] of the rays (`x`, `y`, 1)."""
        coefficients = (*self.distortion, *[0.0] * 14)
        r2 = x * x + y * y
        if self.distortion_model == "equidistant":
            k1, k2, k3, k4 = coefficients[:4]
            r = np.maximum(np.sqrt(r2), 1e-12)
            angle = np.arctan(r)
            a2 = angle * angle
            scale = angle * (1 + a2 * (k1 + a2 * (k2 + a2 * (k3 + a2 * k4)))) / r
            return np.stack([x * scale, y * scale])
        k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4, tilt_x, tilt_y = coefficients[:14]
        scale = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
        u = x * scale + 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + r2 * (s1 + r2 * s2)
        v = y * scale + 2 * p2 * x * y + p1 * (r2 + 2 * y * y) + r2 * (s3 + r2 * s4)
        # OpenCV's tilted sensor model: a rotation about x, then about y.
        sin_x, cos_x, sin_y, cos_y = (f(a) for a in (tilt_x, tilt_y) for f in (math.sin, math.cos))
        w = sin_y * u - cos_y * sin_x * v + cos_y * cos_x
        return np.stack([cos_x * u, cos_y * v - sin_x * sin_y * u]) / w


def _parse_distortion(distortion_model: str, d: ArrayLike) -> tuple[float, ...]:
    values = tuple(np.asarray(d, dtype=float).ravel().tolist())
    # Orbbec's driver fills D as k1, k2, p1, p2, k3, k4, k5, k6 whatever the model.
    if distortion_model == "equidistant" and len(values) == 8 and not any(values[2:4]):
        return values[:2] + values[4:]
    return values


def _is_supported(distortion_model: str, distortion: Sequence[float]) -> bool:
    """Return whether the model uses every non-zero coefficient. With none, any name is valid."""
    return not any(distortion[_MAX_COEFFICIENT_COUNTS.get(distortion_model, 0) :])


def _describe_unsupported(distortion_model: str, distortion: Sequence[float]) -> str:
    return (
        f"distortion model {distortion_model!r} with {len(distortion)} coefficients is not "
        "supported; the supported ones are plumb_bob (5), rational_polynomial (8 to 14) and "
        f"equidistant (4). {_REMEDY}"
    )


def _check_focal_lengths(fx: float, fy: float, width: int, height: int) -> None:
    min_px, max_px = np.multiply(LIMITS.focal_length_ratios, max(width, height))
    low_px, high_px = sorted((fx, fy))
    if low_px < min_px or high_px > min(max_px, LIMITS.max_pixel_aspect * low_px):
        raise CameraError(
            f"the focal lengths fx={fx:g} and fy={fy:g} are implausible for a {width} x {height} "
            f"image: the calibration is a placeholder, or is not in pixels. {_REMEDY}"
        )


def is_principal_point_plausible(
    cx: float, cy: float, image_size: tuple[int, int], max_offsets: tuple[float, float]
) -> bool:
    """Return whether (`cx`, `cy`) is within `max_offsets` of the centre of `image_size`."""
    width, height = image_size
    # A decentred lens seldom has its principal point at the centre of another common resolution.
    matches_other_size = any(
        math.isclose(cx, aspect * cy, rel_tol=LIMITS.aspect_tolerance)
        for aspect in (width / height, *LIMITS.common_aspects)
    )
    offset = max(abs(cx / width - 0.5), abs(cy / height - 0.5))
    return offset <= max_offsets[0 if matches_other_size else 1]


@functools.lru_cache(4)
def compute_grid_rays(camera: Camera, shape: tuple[int, ...], stride: int) -> FloatArray:
    """Return [rows, cols, 3] for every `stride`-th pixel of an image of `shape`. It is cached."""
    rows, cols = np.mgrid[: shape[0] : stride, : shape[1] : stride]
    pixels_xy = (np.dstack([cols, rows]) + 0.5) * (camera.width / shape[1]) - 0.5
    rays = camera.compute_rays(pixels_xy.reshape(-1, 2)).reshape(*rows.shape, 3).astype(np.float32)
    rays[np.isnan(rays[..., 0])] = np.nan  # outside the lens's field of view
    return rays

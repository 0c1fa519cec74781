"""Image motion: affine warps [3, 3], image sampling and optical flow.

A `size` is (width, height) in pixels. Points are [..., 2] arrays of x, y.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from tokag_ros.arrays import FloatArray, Mask, RgbImage


@dataclass(frozen=True)
class MotionParameters:
    """Optical flow. All values were chosen by hand."""

    flow_window_px: int = 11
    half_weight_gradient_energy: float = 6.0  # (gray levels / px)^2
    flow_error_weight: float = 0.3  # adds the squared gray error to that energy


PARAMETERS = MotionParameters()
FLOW_WINDOW_SIZE = (PARAMETERS.flow_window_px,) * 2
_FLOW_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03)
# The stretch and shear components of `AffineFit`'s parameters. They are regularized more strongly
# than rotation and scale, and translation least.
_STRAIN = np.array([[1.0, 0, 0, 0, -1, 0], [0, 1, 0, 1, 0, 0]])
_REGULARIZER = np.diag([1, 1, 0.05, 1, 1, 0.05]) + _STRAIN.T @ _STRAIN


def transform_points(warp: FloatArray, points_xy: ArrayLike) -> FloatArray:
    return np.asarray(points_xy) @ warp[:2, :2].T + warp[:2, 2]


def make_translation(offset_xy: ArrayLike) -> FloatArray:
    warp = np.eye(3)
    warp[:2, 2] = offset_xy
    return warp


def make_affine_about(center_xy: FloatArray, linear: FloatArray) -> FloatArray:
    """Return the warp that applies `linear` [2, 2] and has `center_xy` as its fixed point."""
    warp = make_translation(center_xy - linear @ center_xy)
    warp[:2, :2] = linear
    return warp


def invert_warp(warp: FloatArray) -> FloatArray:
    """Return the inverse, in a fifth of the time of `np.linalg.inv`."""
    return cv2.invert(warp)[1]


def get_scale(warp: FloatArray) -> float:
    """Return the square root of the factor by which `warp` changes an area."""
    return math.sqrt(abs(warp[0, 0] * warp[1, 1] - warp[0, 1] * warp[1, 0]))


def compute_rotation_angle(rotation: FloatArray, other: FloatArray) -> float:
    """Return the angle between two 3D rotations [3, 3], in radians."""
    return float(np.linalg.norm(cv2.Rodrigues(rotation @ other.T)[0]))


def get_image_corners(size: tuple[int, int]) -> FloatArray:
    return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * np.subtract(size, 1)


def sample_nearest(image: FloatArray, points_xy: FloatArray) -> FloatArray:
    """Return `image` [H, W] at `points_xy` [..., 2], which are clamped to its bounds."""
    indices = np.rint(points_xy).astype(np.intp)
    indices = np.maximum(indices, 0)
    columns, rows = indices[..., 0], indices[..., 1]
    columns = np.minimum(columns, image.shape[1] - 1)
    rows = np.minimum(rows, image.shape[0] - 1)
    return image[rows, columns]


def convert_to_gray(rgb: FloatArray) -> FloatArray:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def warp_to_image(
    values: FloatArray, warp: FloatArray, size: tuple[int, int], threshold: float | None = None
) -> FloatArray:
    """Warp `values` into a zero image of `size` (width, height); with `threshold`, into a mask."""
    corners = transform_points(warp, get_image_corners((values.shape[1], values.shape[0])))
    left, top = np.clip(corners.min(axis=0), 0, np.subtract(size, 1)).astype(int)
    right, bottom = np.clip(corners.max(axis=0) + 1, 1, size).astype(int)
    to_box = warp[:2] - [[0, 0, left], [0, 0, top]]
    box = cv2.warpAffine(values, to_box, (int(right - left), int(bottom - top)))
    image = np.zeros(size[::-1], np.float32 if threshold is None else bool)
    image[top:bottom, left:right] = box if threshold is None else box >= threshold
    return image


class ImagePyramid:
    """An image with lazily built half-size levels, for sampling without aliasing."""

    def __init__(self, image: FloatArray) -> None:
        self.size = image.shape[1], image.shape[0]
        self._levels: list[FloatArray] = [np.ascontiguousarray(image)]

    def copy_image(self) -> ImagePyramid:
        """Return a pyramid that stays valid when the caller reuses its image buffer."""
        return ImagePyramid(self._levels[0].copy())

    def sample_image(self, warp: FloatArray, size: tuple[int, int]) -> FloatArray:
        """Return the crop of `size` (width, height) whose pixels `warp` maps into the image."""
        level = max(int(math.log2(get_scale(warp)) + 0.3), 0)
        while len(self._levels) <= level:
            self._levels.append(_reduce_image(self._levels[-1]))
        to_level = warp[:2] / 2**level
        to_level[:, 2] += (0.5**level - 1) / 2
        return cv2.warpAffine(
            self._levels[level],
            to_level,
            size,
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )

    def contains_points(self, points_xy: FloatArray, margin_px: float = 0.0) -> Mask:
        x, y, low = points_xy[..., 0], points_xy[..., 1], margin_px - 0.5
        return (x >= low) & (x < self.size[0] - 1 - low) & (y >= low) & (y < self.size[1] - 1 - low)

    def compute_coverage(self, warp: FloatArray, size: tuple[int, int]) -> Mask:
        """Return which pixels of `sample_image(warp, size)` lie inside the image."""
        corners = transform_points(invert_warp(warp), get_image_corners(self.size))
        coverage = np.zeros(size[::-1], np.uint8)
        cv2.fillConvexPoly(coverage, np.rint(corners).astype(np.int32), (1,))
        return coverage.view(bool)


class RgbdFrame(ImagePyramid):
    """A color image, its aligned depth at any resolution, and the time on the tracker's clock."""

    def __init__(
        self, rgb: RgbImage, depth_m: FloatArray | None, max_depth_m: float, time_s: float
    ) -> None:
        super().__init__(rgb)
        self._depth_m = None if depth_m is None else np.ascontiguousarray(depth_m, np.float32)
        self._max_depth_m, self.time_s = max_depth_m, time_s

    def sample_depth(self, warp: FloatArray, size: tuple[int, int]) -> FloatArray | None:
        """Like `sample_image`, nearest-neighbor, with NaN for missing depth. None without depth."""
        if self._depth_m is None:
            return None
        scale_xy = np.divide(self._depth_m.shape[::-1], self.size)
        to_depth = warp[:2] * scale_xy[:, None]
        to_depth[:, 2] += (scale_xy - 1) / 2
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        return self._mask_invalid(cv2.warpAffine(self._depth_m, to_depth, size, flags=flags))

    def sample_depth_at(self, points_xy: FloatArray) -> FloatArray | None:
        """Like `sample_depth`, at the image's `points_xy` [..., 2], which are clamped to it."""
        if self._depth_m is None:
            return None
        scale_xy = np.divide(self._depth_m.shape[::-1], self.size)
        return self._mask_invalid(sample_nearest(self._depth_m, (points_xy + 0.5) * scale_xy - 0.5))

    def _mask_invalid(self, depth_m: FloatArray) -> FloatArray:
        depth_m[~((depth_m > 0) & (depth_m <= self._max_depth_m))] = np.nan
        return depth_m


def _reduce_image(image: FloatArray) -> FloatArray:
    """Average 2 x 2 blocks, which is several times faster than `cv2.pyrDown`."""
    height, width = (max(length // 2, 1) for length in image.shape[:2])
    cropped = image[: 2 * height, : 2 * width]
    return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_LINEAR)


@dataclass(frozen=True, eq=False)
class FlowConstraints:
    """Displacements along one direction each, because an edge constrains only its normal."""

    points_xy: FloatArray  # [N, 2]
    directions: FloatArray  # [N, 2], unit vectors
    displacements_px: FloatArray  # [N]
    weights: FloatArray  # [N]


class AffineFit:
    """Least squares for a small warp about `center_xy`, in six parameters of pixels at a radius."""

    def __init__(self, center_xy: FloatArray, radius_px: float) -> None:
        self._center_xy, self._radius_px = center_xy, radius_px

    def compute_jacobian(self, points_xy: FloatArray, directions: FloatArray) -> FloatArray:
        """Return [N, 6]: each point's displacement along its direction, per parameter."""
        positions = np.ones((len(points_xy), 3))
        positions[:, :2] = (points_xy - self._center_xy) / self._radius_px
        return (directions[:, :, None] * positions[:, None]).reshape(-1, 6)

    def solve_parameters(
        self,
        jacobian: FloatArray,
        displacements_px: FloatArray,
        weights: FloatArray,
        regularization: float,
    ) -> FloatArray:
        weighted = jacobian.T * weights
        normal_matrix = weighted @ jacobian + regularization * _REGULARIZER
        return cv2.solve(normal_matrix, weighted @ displacements_px[:, None])[1].ravel()

    def make_warp(self, parameters: FloatArray) -> FloatArray:
        rows = parameters.reshape(2, 3)
        linear = np.eye(2) + rows[:, :2] / self._radius_px
        return make_translation(rows[:, 2]) @ make_affine_about(self._center_xy, linear)


def compute_robust_weights(residuals: FloatArray, scale: float) -> FloatArray:
    """Return Geman-McClure weights: 1 at zero and 0.25 at `scale`."""
    return 1 / (1 + (residuals / scale) ** 2) ** 2


def track_points(
    source: FloatArray,
    target: FloatArray,
    points_xy: FloatArray,
    max_level: int,
    initial_xy: FloatArray | None = None,
) -> tuple[FloatArray, FloatArray]:
    """Run Lucas-Kanade. Return the new points and their mean gray error, infinite on failure."""
    start_xy = points_xy.astype(np.float32)
    end_xy, status, errors = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        start_xy,
        (start_xy if initial_xy is None else initial_xy).astype(np.float32),
        winSize=FLOW_WINDOW_SIZE,
        maxLevel=max_level,
        criteria=_FLOW_CRITERIA,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_found = status.ravel() > 0
    return np.where(is_found[:, None], end_xy, start_xy), np.where(is_found, errors.ravel(), np.inf)


class FlowSource:
    """A gray image with points to track from it, which caches their structure tensors."""

    def __init__(self, gray: FloatArray, points_xy: FloatArray) -> None:
        self.gray, self._points_xy = gray, points_xy

    def compute_constraints(
        self, target: FloatArray, is_selected: Mask, max_level: int
    ) -> FlowConstraints:
        """Return two constraints per selected point: across its texture, and along it."""
        points_xy = self._points_xy[is_selected]
        if not len(points_xy):
            return FlowConstraints(points_xy, points_xy, np.zeros(0), np.zeros(0))
        end_xy, errors = track_points(self.gray, target, points_xy, max_level)
        major, minor, directions = self._eigensystems
        major, minor = major[is_selected], minor[is_selected]
        directions = directions[:, is_selected]
        noise = PARAMETERS.half_weight_gradient_energy + PARAMETERS.flow_error_weight * errors**2
        return FlowConstraints(
            np.concatenate([points_xy, points_xy]),
            directions.reshape(-1, 2),
            (directions * (end_xy - points_xy)).sum(axis=2).ravel(),
            np.concatenate([major / (major + noise), minor / (minor + noise + 0.1 * major)]),
        )

    @functools.cached_property
    def _eigensystems(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The major and minor eigenvalues [N], and their eigenvectors [2, N, 2]."""
        columns, rows = self._points_xy.T
        dx, dy = (
            cv2.Sobel(self.gray, cv2.CV_32F, order, 1 - order, scale=1 / 8) for order in (1, 0)
        )
        xx, xy, yy = (
            cv2.blur(product, FLOW_WINDOW_SIZE)[rows, columns]
            for product in (dx * dx, dx * dy, dy * dy)
        )
        angle, mean = 0.5 * np.arctan2(2 * xy, xx - yy), (xx + yy) / 2
        cos, sin, deviation = np.cos(angle), np.sin(angle), np.hypot((xx - yy) / 2, xy)
        directions = np.array([[cos, sin], [-sin, cos]]).transpose(0, 2, 1)
        return mean + deviation, np.maximum(mean - deviation, 0), directions

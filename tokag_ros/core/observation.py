"""One validated camera frame, and the pose of a region in it."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokag_ros.core.errors import BadInput, InvalidRequest, Status, StatusError, check_image_size
from tokag_ros.core.result import Region
from tokag_ros.core.settings import Settings
from tokag_ros.geometry import (
    Camera,
    DepthCheck,
    DepthFailure,
    Pose,
    estimate_plane_pose,
    estimate_surface_pose,
)
from tokag_ros.geometry.depth_checks import sample_masked_depth
from tokag_ros.geometry.masks import find_nearest_values, resize_mask, resize_nearest
from tokag_ros.geometry.tabletop import TabletopSegmentation, segment_tabletop
from tokag_ros.geometry.target_space import Capsule, TargetSpace

_ASPECT_TOLERANCE = 0.01  # relative; allows for rounding when an image is resized
_SATURATED_DEPTH = 65535  # the maximum of a 16-bit depth image
_MIN_DEPTH_MM = 70  # no depth camera measures nearer; 16-bit millimetres saturate at 65.5 m
_MAX_EXCLUSION_GRID_SIDE = 320  # depth samples along the longer side; chosen by hand


class Box(NamedTuple):
    """An axis-aligned rectangle in pixels, with (x, y) at its top left."""

    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    def normalize_box(self, box_xyxy: Sequence[float]) -> tuple[float, ...]:
        """Convert `box_xyxy` from image pixels to fractions of this box's width and height."""
        return tuple(np.subtract(box_xyxy, self[:2] * 2) / (self[2:] * 2))


@dataclass(frozen=True, eq=False)
class Observation:
    """An image with its optional depth and calibration. `validate_observation` constructs it."""

    rgb: NDArray[np.uint8]  # [H, W, 3]
    roi: Box  # clipped to the image
    depth_m: NDArray[Any] | None  # [h, w], aligned with `rgb` at any resolution
    camera: Camera | None
    plane: Sequence[float] | None  # a, b, c, d in the optical frame; overrides the setting
    frame_poses: Mapping[str, NDArray[np.float64]]  # [4, 4], from each frame to the optical frame
    _tabletops: dict[float, TabletopSegmentation | None] = field(default_factory=dict, init=False)
    _excluded_masks: dict[Settings, NDArray[np.bool_]] = field(default_factory=dict, init=False)

    def paste_crop(self, values: NDArray[Any], box: Box) -> NDArray[Any]:
        """Return an [H, W] array that has `values` inside `box`, and zero elsewhere."""
        if box.shape == self.rgb.shape[:2]:
            return values
        full_size = np.zeros(self.rgb.shape[:2], values.dtype)
        full_size[box.slices] = values
        return full_size

    def has_range(self, settings: Settings) -> bool:
        """Return whether the observation has the input that `settings.range_source` needs."""
        inputs = {"depth": self.depth_m, "plane": self.camera, "none": None}
        return inputs[settings.range_source] is not None

    def get_valid_depth_m(self, settings: Settings) -> NDArray[Any]:
        """Return `depth_m` as float32, with 0 for values above `settings.max_depth`."""
        assert self.depth_m is not None
        depth_m = np.asarray(self.depth_m, np.float32)
        return cv2.threshold(depth_m, settings.max_depth, 0, cv2.THRESH_TOZERO_INV)[1]

    def compute_valid_depth_mask(self, settings: Settings) -> NDArray[np.bool_]:
        """Return the [H, W] mask of pixels with valid depth; all True if depth is not used."""
        if settings.range_source != "depth" or self.depth_m is None:
            return np.ones(self.rgb.shape[:2], bool)
        return resize_mask(self.get_valid_depth_m(settings) > 0, self.rgb.shape)

    def segment_tabletop(self, settings: Settings) -> TabletopSegmentation | None:
        """Return the supporting surface and what stands on it, or None. It is cached."""
        if settings.range_source != "depth" or self.depth_m is None or self.camera is None:
            return None
        if settings.max_depth not in self._tabletops:
            depth_m = self.get_valid_depth_m(settings)
            self._tabletops[settings.max_depth] = segment_tabletop(depth_m, self.camera)
        return self._tabletops[settings.max_depth]

    def build_target_space(self, settings: Settings) -> TargetSpace | None:
        """Return the space that `workspace` and `robot_links` leave; None if neither is set.

        Raises `StatusError` if the observation lacks an input that is needed to apply them.
        """
        if not settings.has_target_space:
            return None
        links, radii_m = settings.robot_links, settings.robot_link_radius
        # On a plane, the robot's pixels would get the position of the surface behind it.
        if not self.has_range(settings) or (any(links) and settings.range_source != "depth"):
            raise StatusError(
                Status.NO_DEPTH,
                f"{'robot_links' if any(links) else 'workspace'} cannot be applied without depth "
                f"and calibration (range_source={settings.range_source}). Supply both, with "
                "range_source=depth.",
            )
        if missing := [name for name in settings.robot_frames if name not in self.frame_poses]:
            raise StatusError(
                Status.NO_TRANSFORM,
                f"frame_poses lacks {', '.join(map(repr, missing))}, which workspace_frame or "
                "robot_links names.",
            )
        poses = self.frame_poses
        capsules = [
            Capsule(poses[name][:3, 3], poses[next_name or name][:3, 3], radius_m)
            for name, next_name, radius_m in zip(
                links, (*links[1:], ""), itertools.cycle(radii_m), strict=False
            )
            if name
        ]
        workspace_m = np.reshape(settings.workspace, (2, 3)) if any(settings.workspace) else None
        return TargetSpace(capsules, workspace_m, poses.get(settings.workspace_frame, np.eye(4)))

    def compute_excluded_mask(self, settings: Settings) -> NDArray[np.bool_] | None:
        """Return the [H, W] pixels whose depth is outside the target space. It is cached.

        A pixel without depth counts as its nearest reading does, because the far background often
        has none. Returns None without a target space, or if `range_source` is not depth.
        """
        if settings not in self._excluded_masks:
            space = self.build_target_space(settings)
            if space is None or settings.range_source != "depth":
                return None
            assert self.depth_m is not None and self.camera
            height, width = self.rgb.shape[:2]
            scale = min(_MAX_EXCLUSION_GRID_SIDE / max(height, width), 1)
            size = math.ceil(scale * width), math.ceil(scale * height)
            depth_m = resize_nearest(np.asarray(self.depth_m, np.float32), size[::-1])
            is_valid = (depth_m > 0) & np.isfinite(depth_m)
            pixels_xy = (np.argwhere(is_valid)[:, ::-1] + 0.5) * (width, height) / size - 0.5
            points_m = self.camera.compute_rays(pixels_xy) * depth_m[is_valid][:, None]
            is_excluded = np.zeros(depth_m.shape, np.uint8)
            if len(points_m):
                is_excluded[is_valid] = ~space.contains(points_m)
                is_excluded = find_nearest_values(is_excluded, is_valid)[1]
            self._excluded_masks[settings] = resize_nearest(is_excluded, (height, width)) > 0
        return self._excluded_masks[settings]

    def is_excluded(self, mask: NDArray[np.bool_], settings: Settings) -> bool:
        """Return whether most of `mask` [H, W] is in `compute_excluded_mask`."""
        if (excluded_mask := self.compute_excluded_mask(settings)) is None:
            return False
        return bool(2 * np.count_nonzero(mask & excluded_mask) > np.count_nonzero(mask))

    def estimate_pose(
        self,
        region: Region,
        heatmap: NDArray[np.float32],
        settings: Settings,
        object_mask: NDArray[np.bool_] | None = None,
    ) -> Pose | DepthFailure | None:
        """Return the pose of `region` from `settings.range_source`, or the check that failed.

        Returns None if `has_range` is false. Raises `StatusError` as `build_target_space` does.
        """
        if self.camera is None or not self.has_range(settings):
            return None
        space = self.build_target_space(settings)
        pose = self._measure_pose(region, heatmap, settings, object_mask)
        if space and isinstance(pose, Pose) and not space.contains(pose.position_m[None])[0]:
            return DepthFailure(
                DepthCheck.TARGET_SPACE, dict(zip("xyz", pose.position_m, strict=True))
            )
        return pose

    def _measure_pose(
        self,
        region: Region,
        heatmap: NDArray[np.float32],
        settings: Settings,
        object_mask: NDArray[np.bool_] | None,
    ) -> Pose | DepthFailure:
        assert self.camera
        if settings.range_source == "plane" or self.depth_m is None:
            plane = settings.plane if self.plane is None else self.plane
            return estimate_plane_pose(
                region.mask, region.pixel, plane, self.camera
            ) or DepthFailure(DepthCheck.PLANE_INTERSECTION, dict(zip("abcd", plane, strict=True)))
        depth_m = self.get_valid_depth_m(settings)
        pose = estimate_surface_pose(
            heatmap,
            region.mask,
            region.pixel,
            depth_m,
            self.camera,
            object_mask=object_mask,
            is_on_front=region.is_on_front,
        )
        if isinstance(pose, Pose):
            return pose
        return _check_max_depth(region.mask, self.depth_m, settings.max_depth) or pose


def validate_observation(
    rgb: NDArray[np.uint8],
    *,
    depth_m: NDArray[Any] | None = None,
    camera: Camera | None = None,
    roi: Sequence[int] | None = None,
    plane: Sequence[float] | None = None,
    frame_poses: Mapping[str, ArrayLike] | None = None,
) -> Observation:
    """Return an `Observation`, with `roi` (x, y, width, height) clipped to the image.

    Raises `BadInput` for invalid or inconsistent arrays, and `InvalidRequest` for `roi`.
    """
    rgb = np.asarray(rgb)
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3:
        raise BadInput(f"rgb must be uint8 of shape [H, W, 3], not {rgb.dtype} {rgb.shape}")
    height, width = rgb.shape[:2]
    check_image_size(width, height)
    if camera is not None and (camera.width, camera.height) != (width, height):
        raise BadInput(
            f"the calibration is for {camera.width} x {camera.height}, "
            f"but the image is {width} x {height}"
        )
    if depth_m is not None:
        depth_m = np.asarray(depth_m)
        _check_depth(depth_m, width, height)
        if camera is None:
            raise BadInput("depth needs the camera's calibration too")
    if plane is not None and not (len(plane) == 4 and all(map(math.isfinite, plane))):
        raise BadInput(f"plane must be four finite numbers, not {plane}")
    poses = {
        name: validate_transform(f"frame_poses[{name!r}]", pose)
        for name, pose in (frame_poses or {}).items()
    }
    return Observation(rgb, _clip_roi(roi, width, height), depth_m, camera, plane, poses)


def validate_transform(name: str, transform: ArrayLike) -> NDArray[np.float64]:
    """Return a [4, 4] copy of `transform`, or raise `BadInput` with `name` if it is not rigid."""
    try:
        matrix = np.array(transform, dtype=float)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if not (
        matrix.shape == (4, 4)
        and np.isfinite(matrix).all()
        and np.abs(matrix[:3, :3] @ matrix[:3, :3].T - np.eye(3)).max() <= 0.01
        and np.abs(matrix[3] - (0, 0, 0, 1)).max() <= 1e-5
    ):
        raise BadInput(f"{name} must be a 4 x 4 rigid transform, not {transform!s:.200}")
    return matrix


def convert_depth_to_meters(units: NDArray[Any], depth_scale: float) -> NDArray[np.float32]:
    """Return `units / depth_scale`. A saturated value becomes infinity, as in REP 117."""
    depth_m: NDArray[np.float32] = np.divide(units, depth_scale, dtype=np.float32)
    depth_m[units == _SATURATED_DEPTH] = np.inf
    return depth_m


def has_same_aspect_ratio(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Return whether two shapes (rows, cols) have equal aspect ratios, apart from rounding."""
    return math.isclose(shape[1] * other[0], shape[0] * other[1], rel_tol=_ASPECT_TOLERANCE)


def _check_max_depth(
    mask: NDArray[np.bool_], depth_m: NDArray[Any], max_depth_m: float
) -> DepthFailure | None:
    """Return a failure if the median of `depth_m` in `mask` exceeds `max_depth_m`."""
    values_m = sample_masked_depth(mask, depth_m)
    values_m = values_m[values_m > 0]
    if not values_m.size or (median_m := float(np.median(values_m))) <= max_depth_m:
        return None
    is_millimeters = _MIN_DEPTH_MM < median_m < math.inf
    check = DepthCheck.DEPTH_UNIT if is_millimeters else DepthCheck.MAX_DEPTH
    return DepthFailure(check, {"median_m": median_m, "max_depth_m": max_depth_m})


def _check_depth(depth_m: NDArray[Any], width: int, height: int) -> None:
    if depth_m.ndim != 2 or depth_m.dtype.kind != "f" or not depth_m.size:
        raise BadInput(
            f"depth_m must be floats in metres of shape [h, w], not {depth_m.dtype} {depth_m.shape}"
        )
    rows, cols = depth_m.shape
    if not has_same_aspect_ratio((rows, cols), (height, width)):
        raise BadInput(
            f"depth is {cols} x {rows} and colour {width} x {height}, so they do not show the "
            "same view; align depth to colour in the camera's driver"
        )


def _clip_roi(roi: Sequence[int] | None, width: int, height: int) -> Box:
    if roi is None:
        return Box(0, 0, width, height)
    try:
        x, y, roi_width, roi_height = map(operator.index, roi)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"roi must be the integers x, y, width, height, not {roi}") from error
    left, top = max(x, 0), max(y, 0)
    right, bottom = min(x + roi_width, width), min(y + roi_height, height)
    if right <= left or bottom <= top:
        raise InvalidRequest(f"roi {tuple(roi)} contains no pixel of the {width} x {height} image")
    return Box(left, top, right - left, bottom - top)

"""A part's rigid motion in the fixed frame, and its pose while it is not measured.

The fixed frame is that of the camera poses.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokag_ros.arrays import FloatArray
from tokag_ros.core.errors import Status
from tokag_ros.core.result import Region, Result
from tokag_ros.following.motion import (
    RgbdFrame,
    compute_rotation_angle,
    invert_warp,
    transform_points,
)
from tokag_ros.following.object_track import ObjectTrack
from tokag_ros.following.template import TrackState
from tokag_ros.geometry import Camera, Pose


@dataclass(frozen=True)
class PredictionParameters:
    """Chosen by hand."""

    # A part is stationary if its positions in the latest window show no motion:
    window_s: float = 0.5
    min_window_s: float = 0.2
    min_sample_count: int = 3
    max_speed_m_per_s: float = 0.02
    max_reversal_m: float = 0.005  # between the window's middle and its end
    # A smaller change of a stationary part's transform is noise:
    position_tolerance_m: float = 0.01
    angle_tolerance_rad: float = math.radians(10)
    # The object's template or anchor contradicts a prediction that is farther from it:
    max_offset_m: float = 0.02
    range_tolerance_ratio: float = 0.05  # added along the ray, where only the scale shows it
    # Depth shows that a point's position is empty if all readings around it are farther:
    empty_radius_m: float = 0.005
    empty_margin_m: float = 0.012
    empty_margin_per_m2: float = 0.015  # times range^2, as stereo noise grows
    max_empty_fraction: float = 0.3  # of the points that are neither occluded nor without depth
    min_empty_fraction: float = 0.05  # of all points
    max_point_count: int = 200


PARAMETERS = PredictionParameters()
_NEIGHBOR_OFFSETS = np.mgrid[-1:2, -1:2].reshape(2, -1, 1).transpose(1, 2, 0)  # [9, 1, 2]


class PartMotion:
    """Filters a part's rigid motion. Transforms are [4, 4], from a frame on the part.

    The filtered transform is constant in the fixed frame while the part is stationary, and the
    latest measurement otherwise. A `camera_pose` of None stands for the last known one.
    """

    def __init__(self) -> None:
        self.is_stationary = self._is_following = False
        self.to_fixed, self._camera_pose = np.eye(4), np.eye(4)
        self._samples: deque[tuple[float, ...]] = deque()

    def add_measurement(
        self, to_optical: FloatArray, camera_pose: FloatArray | None, time_s: float
    ) -> None:
        self._camera_pose = self._camera_pose if camera_pose is None else camera_pose
        to_fixed, samples = self._camera_pose @ to_optical, self._samples
        if not samples:
            self.to_fixed = to_fixed
        samples.append((time_s, *to_fixed[:3, 3]))
        while (
            len(samples) > PARAMETERS.min_sample_count
            and samples[1][0] <= time_s - PARAMETERS.window_s
        ):
            samples.popleft()
        self.is_stationary = _is_stationary(np.array(samples))
        self._is_following |= not is_within_tolerance(to_fixed, self.to_fixed)
        if self._is_following:
            self.to_fixed = to_fixed
        self._is_following &= not self.is_stationary

    def compute_optical_transform(self, camera_pose: FloatArray | None) -> FloatArray:
        camera_pose = self._camera_pose if camera_pose is None else camera_pose
        return np.linalg.inv(camera_pose) @ self.to_fixed


def is_within_tolerance(transform: FloatArray, other: FloatArray) -> bool:
    """Whether two transforms [4, 4] of a part differ by no more than noise."""
    angle_rad = compute_rotation_angle(transform[:3, :3], other[:3, :3])
    return bool(
        math.dist(transform[:3, 3], other[:3, 3]) < PARAMETERS.position_tolerance_m
        and angle_rad < PARAMETERS.angle_tolerance_rad
    )


def _is_stationary(samples: FloatArray) -> bool:
    """Whether `samples` [N, 4] of time and position show no trend, reversal or final step."""
    duration_s = samples[-1, 0] - samples[0, 0]
    if len(samples) < PARAMETERS.min_sample_count or duration_s < PARAMETERS.min_window_s:
        return False
    first, middle, last = (np.median(third, axis=0) for third in np.array_split(samples, 3))
    interval_s = min(last[0] - first[0], PARAMETERS.window_s)
    return bool(
        math.dist(first[1:], last[1:]) < PARAMETERS.max_speed_m_per_s * interval_s
        and math.dist(middle[1:], last[1:]) < PARAMETERS.max_reversal_m
        and math.dist(first[1:], samples[-1, 1:]) < PARAMETERS.position_tolerance_m
    )


class Prediction:
    """The stationary parts of the OK `result`, which `track` gave in its latest frame."""

    def __init__(
        self, result: Result, track: ObjectTrack, camera_pose: FloatArray, time_s: float
    ) -> None:
        self._regions, self._track, self._warp = result.regions, track, track.warp
        self._size_px, self._camera_pose, self._time_s = track.size_px, camera_pose, time_s
        self._is_contradicted = False

    def predict_result(
        self,
        failure: Result,
        frame: RgbdFrame,
        camera: Camera,
        camera_pose: FloatArray,
        anchors_m: Sequence[FloatArray | None],
        max_age_s: float,
    ) -> Result:
        """Return the PREDICTED result for `frame`, or else `failure`, which was measured in it.

        `anchors_m` has each part's position [3] if its surface was registered in `frame`.
        After one frame contradicts the prediction, it is never given again.
        """
        age_s = frame.time_s - self._time_s
        if age_s > max_age_s or self._is_contradicted:
            return failure
        to_current = np.linalg.inv(camera_pose) @ self._camera_pose
        regions: list[Region] = []
        for region, anchor_m in zip(self._regions, anchors_m, strict=True):
            assert region.pose is not None
            pose = region.pose.transform(to_current)
            offset_m = 0.0 if anchor_m is None else math.dist(anchor_m, pose.position_m)
            if (
                offset_m > PARAMETERS.max_offset_m
                or self._has_moved(region.pose, pose, frame, camera)
                or _is_empty(pose, frame, camera)
            ):
                self._is_contradicted = True
                return failure
            pixel_xy = camera.project(pose.position_m)
            x, y = map(round, pixel_xy) if frame.contains_points(pixel_xy) else (-1, -1)
            regions.append(
                dataclasses.replace(
                    region,
                    pixel=(x, y),
                    mask=np.zeros_like(region.mask),
                    pose=dataclasses.replace(pose, pixel=(x, y)),
                )
            )
        return dataclasses.replace(
            failure,
            status=Status.PREDICTED,
            message=f"The pose was measured {age_s:.2f} s ago. {failure.message}",
            heatmap=None,
            regions=tuple(regions),
            pose_age_s=age_s,
        )

    def _has_moved(self, measured: Pose, predicted: Pose, frame: RgbdFrame, camera: Camera) -> bool:
        """Whether the object's track disagrees with `predicted`. This needs no depth.

        The warp of a lost object moves with the background if the camera poses are constant, so
        this also detects a frame of the poses that moves with the camera.
        """
        track = self._track
        if track.state is TrackState.MISSING:
            return True
        change = track.warp @ invert_warp(self._warp)
        pixel_xy = transform_points(change, measured.pixel)
        if track.state is not TrackState.TRACKING and not frame.contains_points(pixel_xy):
            return False
        range_m, measured_m = predicted.position_m[2], measured.position_m[2]
        offset_m = math.dist(camera.compute_rays(pixel_xy)[0] * range_m, predicted.position_m)
        # Foreshortening changes the scale in one direction. The scale is also that of the contour,
        # which may lie half of the object's size behind the part.
        near_m, far_m = measured_m / np.linalg.svd(change[:2, :2], compute_uv=False)
        tolerance_m = PARAMETERS.max_offset_m + PARAMETERS.range_tolerance_ratio * range_m
        tolerance_m += self._size_px / 2 / camera.fx * abs(measured_m - range_m)
        return offset_m > PARAMETERS.max_offset_m or not (
            near_m - tolerance_m < range_m < far_m + tolerance_m
        )


def _is_empty(pose: Pose, frame: RgbdFrame, camera: Camera) -> bool:
    """Whether `frame` has depth readings behind the points of `pose`."""
    points_m = pose.points_m[:: len(pose.points_m) // PARAMETERS.max_point_count + 1]
    point_count, pixels_xy = len(points_m), camera.project(points_m)
    is_inside = frame.contains_points(pixels_xy)
    if not is_inside.any():
        return False
    ranges_m = points_m[is_inside, 2]
    radii_px = np.maximum(PARAMETERS.empty_radius_m * camera.fx / ranges_m, 1)
    neighbors_xy = pixels_xy[is_inside] + _NEIGHBOR_OFFSETS * radii_px[:, None]
    if (depth_m := frame.sample_depth_at(neighbors_xy)) is None:
        return False
    margins_m = PARAMETERS.empty_margin_m + PARAMETERS.empty_margin_per_m2 * ranges_m**2
    margin_multiples = (depth_m.min(axis=0) - ranges_m) / margins_m  # NaN if a reading is missing
    return bool(
        np.count_nonzero(margin_multiples > 1)
        > max(
            PARAMETERS.max_empty_fraction * np.count_nonzero(margin_multiples > -1),
            PARAMETERS.min_empty_fraction * point_count,
        )
    )

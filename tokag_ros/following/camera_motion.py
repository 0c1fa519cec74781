"""The image motion that the camera causes, from its poses or from the background."""

from __future__ import annotations

import enum
import math
from collections import deque
from dataclasses import dataclass, field

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.following.motion import (
    FLOW_WINDOW_SIZE,
    RgbdFrame,
    convert_to_gray,
    get_scale,
    invert_warp,
    make_translation,
    sample_nearest,
    track_points,
    transform_points,
)
from tokag_ros.geometry import Camera


@dataclass(frozen=True)
class CameraMotionParameters:
    """Tuned on test/occlusion_scenes.py and the 7-Scenes kitchen, unless marked."""

    # Background registration, in thumbnail pixels:
    thumbnail_length_px: int = 160
    grid_size: tuple[int, int] = 10, 8  # columns, rows
    min_contrast: float = 1.2  # mean absolute high-pass gray level around a point; above noise
    max_error_ratio: float = 0.7  # optical flow's mean gray error / that contrast
    inlier_threshold_px: float = 0.7
    min_inlier_count: int = 8
    dominant_fraction: float = 0.5  # of the textured points; with fewer, a global search runs too
    max_scale_change: float = 1.5
    object_radius_sizes: float = 0.9  # in square roots of the object's area
    foreground_margin_m: float = 0.02
    min_static_correlation: float = 0.75
    # Earlier frames that show what else was in the scene, chosen by hand:
    snapshot_period_s: float = 0.25
    max_snapshot_count: int = 4
    # Standard deviations of the predicted position, per pixel of image motion:
    flow_drift_ratio: float = 0.1  # parallax between the background and the object
    pose_drift_ratio: float = 0.02
    max_offscreen_image_sizes: float = 3


PARAMETERS = CameraMotionParameters()


class MotionSource(enum.Enum):
    CAMERA_POSE = enum.auto()
    BACKGROUND = enum.auto()
    UNTEXTURED = enum.auto()  # the background shows no motion, whether or not there is any
    FAILED = enum.auto()  # the background is textured and does not match the previous frame


@dataclass(frozen=True, eq=False)
class CameraMotion:
    warp: FloatArray  # previous image to current image, for a stationary object
    source: MotionSource
    is_relocalized: bool = False  # `warp` also removes the drift since the keyframe

    @property
    def is_measured(self) -> bool:
        return self.source in (MotionSource.CAMERA_POSE, MotionSource.BACKGROUND)

    @property
    def drift_ratio(self) -> float:
        is_posed = self.source is MotionSource.CAMERA_POSE
        return PARAMETERS.pose_drift_ratio if is_posed else PARAMETERS.flow_drift_ratio


class BackgroundTemplate:
    """A high-pass thumbnail of one frame, and the textured points of its background."""

    def __init__(self, frame: RgbdFrame) -> None:
        scale = max(max(frame.size) / PARAMETERS.thumbnail_length_px, 1.0)
        self._to_image = np.diag([scale, scale, 1.0])
        size = max(int(frame.size[0] / scale), 1), max(int(frame.size[1] / scale), 1)
        gray = convert_to_gray(frame.sample_image(self._to_image, size))
        self._detail = cv2.addWeighted(gray, 1, cv2.blur(gray, (15, 15)), -1, 128)
        columns, rows = PARAMETERS.grid_size
        points_xy = (np.mgrid[:columns, :rows].reshape(2, -1).T + 0.5) / (columns, rows) * size
        energy = np.abs(self._detail.astype(np.float32) - 128)
        contrasts = sample_nearest(cv2.blur(energy, FLOW_WINDOW_SIZE), points_xy)
        is_textured = contrasts > PARAMETERS.min_contrast
        self._points_xy, self._contrasts = points_xy[is_textured], contrasts[is_textured]
        depth_m = frame.sample_depth(self._to_image, size)
        self._depths_m = None if depth_m is None else sample_nearest(depth_m, self._points_xy)

    @property
    def is_textured(self) -> bool:
        return len(self._points_xy) >= 1.5 * PARAMETERS.min_inlier_count

    def remove_foreground(
        self, centers_xy: FloatArray, size_px: float, range_m: float | None
    ) -> None:
        """Drop the points on objects at `centers_xy` [N, 2], and those nearer than `range_m`."""
        offsets = transform_points(self._to_image, self._points_xy)[:, None] - centers_xy
        window_px = FLOW_WINDOW_SIZE[0] * self._to_image[0, 0]
        radius_px = PARAMETERS.object_radius_sizes * size_px + window_px / 2
        is_kept = (np.linalg.norm(offsets, axis=2) > radius_px).all(axis=1)
        if self._depths_m is not None and range_m is not None:
            is_behind = is_kept & ~(self._depths_m < range_m - PARAMETERS.foreground_margin_m)
            if is_behind.sum() >= 2 * PARAMETERS.min_inlier_count:
                is_kept = is_behind
        self._points_xy, self._contrasts = self._points_xy[is_kept], self._contrasts[is_kept]
        self._depths_m = None

    def register_to(
        self, target: BackgroundTemplate, initial_warp: FloatArray
    ) -> FloatArray | None:
        """Return the similarity warp from this frame's image to `target`'s, or None."""
        if not self.is_textured:
            return None
        to_thumbnail = invert_warp(self._to_image)
        count, warp = self._fit_similarity(target, to_thumbnail @ initial_warp @ self._to_image)
        if count < PARAMETERS.dominant_fraction * len(self._points_xy):
            fit = self._fit_similarity(target, self._estimate_translation(target))
            count, warp = fit if fit[0] > count else (count, warp)
        return self._to_image @ warp @ to_thumbnail if count else None

    def is_unchanged(
        self,
        target: BackgroundTemplate,
        source_xy: FloatArray,
        target_xy: FloatArray,
        size_px: float,
    ) -> bool:
        """Whether `target` shows at `target_xy` what this frame shows near `source_xy`."""
        scale = self._to_image[0, 0]
        length_px = max(round(PARAMETERS.object_radius_sizes * size_px / scale), 5)
        crops = [
            cv2.getRectSubPix(detail, (length, length), tuple(center_xy / scale))
            for detail, length, center_xy in (
                (self._detail, 2 * length_px, source_xy),
                (target._detail, length_px, target_xy),
            )
        ]
        scores = cv2.matchTemplate(crops[0], crops[1], cv2.TM_CCOEFF_NORMED)
        return bool(scores.max() > PARAMETERS.min_static_correlation)

    def _fit_similarity(
        self, target: BackgroundTemplate, initial: FloatArray
    ) -> tuple[int, FloatArray]:
        """Return the inlier count, which is 0 on failure, and the warp between thumbnails."""
        initial_xy = transform_points(initial, self._points_xy)
        end_xy, errors = track_points(self._detail, target._detail, self._points_xy, 2, initial_xy)
        is_tracked: Mask = errors < PARAMETERS.max_error_ratio * self._contrasts
        if is_tracked.sum() < PARAMETERS.min_inlier_count:
            return 0, initial
        warp, inliers = cv2.estimateAffinePartial2D(
            self._points_xy[is_tracked],
            end_xy[is_tracked].astype(float),
            ransacReprojThreshold=PARAMETERS.inlier_threshold_px,
        )
        count, max_scale = int(inliers.sum()), PARAMETERS.max_scale_change
        if count < PARAMETERS.min_inlier_count or not 1 / max_scale < get_scale(warp) < max_scale:
            return 0, initial
        return count, np.vstack([warp, [0, 0, 1]])

    def _estimate_translation(self, target: BackgroundTemplate) -> FloatArray:
        """Return the dominant translation between the thumbnails, of any magnitude."""
        height, width = self._detail.shape
        padded = np.zeros((2, height + height % 2, width + width % 2), np.float32)
        for image, template in zip(padded, (self, target), strict=True):
            half = cv2.pyrDown(template._detail)
            image[: half.shape[0], : half.shape[1]] = half - half.mean()
        return make_translation(2 * np.array(cv2.phaseCorrelate(padded[0], padded[1])[0]))


class StaticPointPredictor:
    """Projects a small camera-facing patch that is stationary in the frame of the camera poses."""

    def __init__(
        self, pixel_xy: FloatArray, range_m: float, camera_pose: FloatArray, camera: Camera
    ) -> None:
        self._camera, self._pixels = camera, pixel_xy + np.array([[0.0, 0], [8, 0], [0, 8]])
        points_m = camera.compute_rays(self._pixels) * range_m
        self._points_m = points_m @ camera_pose[:3, :3].T + camera_pose[:3, 3]

    def predict_motion(self, camera_pose: FloatArray) -> FloatArray:
        """Return the patch's warp since the previous call."""
        points_m = (self._points_m - camera_pose[:3, 3]) @ camera_pose[:3, :3]
        pixels = self._camera.project(points_m)
        size = np.array([self._camera.width, self._camera.height])
        max_offset_xy = PARAMETERS.max_offscreen_image_sizes * size
        if not (np.abs(pixels - size / 2) < max_offset_xy).all():
            # A point behind the camera has no pixel, so it is given one outside the image.
            pixels = self._pixels - self._pixels[0] - max_offset_xy
        elif np.linalg.det(pixels[1:] - pixels[0]) < 1:  # edge-on or back-facing
            pixels = self._pixels - self._pixels[0] + pixels[0]
        previous, current = (np.vstack([xy.T, np.ones(3)]) for xy in (self._pixels, pixels))
        self._pixels = pixels
        return current @ invert_warp(previous)


@dataclass(eq=False)
class _Snapshot:
    """A frame in which the object was measured."""

    background: BackgroundTemplate
    object_xy: FloatArray
    time_s: float
    to_current: FloatArray = field(default_factory=lambda: np.eye(3))


class CameraMotionEstimator:
    """Call `estimate_motion` and then `finish_frame` for every frame.

    While the object is not measured, each frame is registered to a keyframe, which is the last
    frame that showed all of the object. A moving occluder then causes no drift.
    """

    def __init__(self, frame: RgbdFrame, camera_pose: FloatArray | None) -> None:
        self._previous = self._current = BackgroundTemplate(frame)
        self._time_s = frame.time_s
        self._keyframe = _Snapshot(self._current, np.zeros(2), frame.time_s)
        self._snapshots: deque[_Snapshot] = deque(maxlen=PARAMETERS.max_snapshot_count)
        self._camera_pose, self._is_object_measured = camera_pose, True
        self._predictor: StaticPointPredictor | None = None

    def estimate_motion(self, frame: RgbdFrame, camera_pose: FloatArray | None) -> CameraMotion:
        """Return the motion since the previous frame. `camera_pose` is [4, 4], optical to fixed."""
        self._previous, self._current = self._current, BackgroundTemplate(frame)
        self._camera_pose, self._time_s = camera_pose, frame.time_s
        if self._predictor is None:
            motion = self._register_background()
        elif camera_pose is not None:
            motion = CameraMotion(
                self._predictor.predict_motion(camera_pose), MotionSource.CAMERA_POSE
            )
            # The poses may be in a frame that moves with the camera, such as the gripper's.
            if np.allclose(motion.warp, np.eye(3), atol=1e-4):
                background = self._register_background()
                motion = background if background.is_measured else motion
        elif self._is_object_measured:
            motion = self._register_background()
        else:  # the next camera pose will account for this frame too
            motion = CameraMotion(np.eye(3), MotionSource.UNTEXTURED)
        for snapshot in {self._keyframe, *self._snapshots}:
            snapshot.to_current = motion.warp @ snapshot.to_current
        return motion

    def finish_frame(
        self,
        centers_xy: FloatArray,
        size_px: float,
        range_m: float | None,
        camera: Camera | None,
        *,
        is_measured: bool,
        is_keyframe: bool,
    ) -> None:
        """Store the object's state. `centers_xy` [N, 2] is its position, then its distractors'."""
        self._current.remove_foreground(centers_xy, size_px, range_m)
        self._is_object_measured = is_measured
        snapshot = _Snapshot(self._current, centers_xy[0], self._time_s)
        if is_keyframe:
            self._keyframe = snapshot
        if is_measured:
            last_s = self._snapshots[-1].time_s if self._snapshots else -math.inf
            if self._time_s >= last_s + PARAMETERS.snapshot_period_s:
                self._snapshots.append(snapshot)
            self._predictor = None
            if self._camera_pose is not None and camera is not None and range_m:
                self._predictor = StaticPointPredictor(
                    centers_xy[0], range_m, self._camera_pose, camera
                )

    def is_other_object(self, pixel_xy: FloatArray, size_px: float) -> bool:
        """Whether an earlier frame showed what is now at `pixel_xy`, and the object elsewhere.

        Several frames are compared, because an occluder may cover the other object in any one.
        """
        for snapshot in {self._keyframe, *self._snapshots}:
            earlier_xy = transform_points(invert_warp(snapshot.to_current), pixel_xy)
            if math.dist(earlier_xy, snapshot.object_xy) > size_px and (
                snapshot.background.is_unchanged(self._current, earlier_xy, pixel_xy, size_px)
            ):
                return True
        return False

    def _register_background(self) -> CameraMotion:
        keyframe, from_keyframe = self._keyframe.background, self._keyframe.to_current
        if not self._is_object_measured:
            warp = keyframe.register_to(self._current, from_keyframe)
            if warp is not None:
                motion = warp @ invert_warp(from_keyframe)
                return CameraMotion(motion, MotionSource.BACKGROUND, is_relocalized=True)
        if not (self._previous.is_textured and keyframe.is_textured):
            return CameraMotion(np.eye(3), MotionSource.UNTEXTURED)
        warp = self._previous.register_to(self._current, np.eye(3))
        if warp is None:
            return CameraMotion(np.eye(3), MotionSource.FAILED)
        return CameraMotion(warp, MotionSource.BACKGROUND)

"""The tracked point in 3D, fixed to the surface around it.

An affine template follows the silhouette, so a point in it slides over the surface when the
viewpoint changes. The anchor does not, because it moves with the registration of that surface.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.following.motion import (
    RgbdFrame,
    compute_rotation_angle,
    get_scale,
    invert_warp,
    make_translation,
    sample_nearest,
    transform_points,
)
from tokag_ros.following.object_track import ObjectTrack
from tokag_ros.following.reacquisition import ColorHistogram
from tokag_ros.following.registration import Registration, RigidMotion, SurfaceKeyframe
from tokag_ros.following.template import AffineTemplateTracker, TrackState
from tokag_ros.geometry import Camera
from tokag_ros.geometry.masks import close_mask, dilate_mask


@dataclass(frozen=True)
class AnchorParameters:
    """Tuned on seeds 0 to 59 of test/viewpoint_scenes.py and on the 7-Scenes kitchen."""

    surface_width_m: float = 0.19
    surroundings_width_m: float = 0.6
    min_view_change_rad: float = math.radians(10)  # below it, the template locates the point
    keyframe_spacing_rad: float = math.radians(12)
    max_keyframe_count: int = 32
    # Each pair is for tracking, and for making a keyframe or resuming after a failure:
    min_inlier_fractions: tuple[float, float] = 0.45, 0.7
    min_correlations: tuple[float, float] = 0.6, 0.75
    max_free_space_increases: tuple[float, float] = 0.15, 0.05  # also from the tumbled mug
    timeout_s: float = 1.0  # without a registration, while the viewpoint is unchanged
    min_color_probability: float = 0.3  # for a pixel outside the template to enter a keyframe
    max_interval_s: float = 0.15  # after a longer one, the gray levels must confirm the motion
    max_stationary_ratio: float = 0.5  # the point's displacement / the camera's
    min_turn_rad: float = math.radians(6)  # relative to the surroundings, between two keyframes
    max_depth_delay_s: float = 0.066  # between the exposures of color and depth
    speed_decay_s: float = 0.5  # the time constant of the peak speed
    min_tolerance_m: float = 0.012  # between the anchor and a depth reading of it
    tolerance_per_m2: float = 0.015  # times range^2, as stereo noise grows


PARAMETERS = AnchorParameters()


class _View(NamedTuple):
    """The anchor in one frame."""

    motion: RigidMotion  # since the first frame
    warp: FloatArray  # the object's
    camera_pose: FloatArray | None
    speed_m_per_s: float = 0.0  # the recent peak, across the view

    @property
    def direction(self) -> FloatArray:
        """The unit vector from the camera to the anchor, in the surface's frame."""
        return self.motion.position_m @ self.motion.rotation / math.hypot(*self.motion.position_m)


class SurfaceAnchor:
    """Tracks `position_m` [3] and the part's `points_m` [N, 3] through changes of viewpoint."""

    def __init__(
        self,
        position_m: FloatArray,
        points_m: FloatArray,
        frame: RgbdFrame,
        camera: Camera,
        camera_pose: FloatArray | None,
        track: ObjectTrack,
    ) -> None:
        self.motion = RigidMotion(np.eye(3), position_m)  # predicted, if not `is_registered`
        self.is_registered = True
        self.is_lost = False  # the viewpoint may have changed, and no motion explains the frame
        self.is_expired = False  # no motion has explained the frames for some time
        self.has_view_changed = False
        self._part_offsets_m = points_m - position_m
        self._camera, self._initial_range_m = camera, position_m[2]
        self._time_s = self._observed_s = frame.time_s  # when last registered, and last compared
        self._speed_m_per_s = 0.0
        self._is_interrupted = False  # the surface went unobserved since it was registered
        # The last registered view, and the one in which the keyframe was selected:
        self._view = self._reference = _View(self.motion, track.warp, camera_pose)
        self._initial_direction = self._view.direction
        self._histogram = ColorHistogram(track.template.appearance.image, track.template.mask)
        self._keyframes: list[tuple[SurfaceKeyframe, _View]] = []
        self._keyframe_index = self._failure_count = self._registration_count = 0
        self._mean_free_space_fraction = 0.0  # of the first keyframe, which has its own errors
        self._surroundings: SurfaceKeyframe | None = None
        self._are_surroundings_lost = False
        # Their last measured motion since `_reference`, and the object's warp at that time:
        self._surroundings_view = self._view
        self._surroundings_rotation = np.eye(3)  # from `_reference` to `_view`
        self._turn_rad = 0.0  # relative to them, since `_reference`
        self._was_turning = False  # before `_reference`
        self._select_keyframe(frame, track.template, None)

    @property
    def pixel_xy(self) -> FloatArray:
        return self._camera.project(self.motion.position_m)

    @property
    def has_surface(self) -> bool:
        """False if the object is too thin to register, so that `motion` is always predicted."""
        return bool(self._keyframes)

    @property
    def tolerance_m(self) -> float:
        # The anchor keeps the error of its first reading when the camera approaches.
        range_m = max(self.motion.position_m[2], self._initial_range_m)
        return max(PARAMETERS.min_tolerance_m, PARAMETERS.tolerance_per_m2 * range_m**2)

    def track_frame(
        self, frame: RgbdFrame, camera: Camera, camera_pose: FloatArray | None, track: ObjectTrack
    ) -> None:
        """Advance to `frame`, after `track` has."""
        self._camera, self.is_registered, self.is_lost = camera, False, False
        self.motion = _predict_motion(self._view, track.warp, camera)
        self.is_expired = not self._keyframes and frame.time_s > self._time_s + PARAMETERS.timeout_s
        if not self._keyframes or track.state is not TrackState.TRACKING:
            return
        travel_m = math.dist(self.motion.position_m[:2], self._view.motion.position_m[:2])
        elapsed_s = frame.time_s - self._time_s
        decay = math.exp(-elapsed_s / PARAMETERS.speed_decay_s)
        self._speed_m_per_s = max(travel_m / elapsed_s, decay * self._view.speed_m_per_s)
        self._is_interrupted |= frame.time_s - self._observed_s > PARAMETERS.max_interval_s
        registration, is_confirmed = self._register_surface(frame, camera_pose, track.template)
        if registration is None:
            return
        self._observed_s = frame.time_s
        if not is_confirmed:
            self._failure_count += 1
            self.is_lost = self.has_view_changed or self._is_interrupted
            self.is_expired = frame.time_s - self._time_s > PARAMETERS.timeout_s
            return
        self.motion, self.is_registered = registration.motion, True
        self._view = _View(self.motion, track.warp, camera_pose, self._speed_m_per_s)
        self._time_s, self._failure_count = frame.time_s, 0
        self._is_interrupted = False
        if not _is_accepted(registration, is_strict=True):
            return
        max_cosine = math.cos(PARAMETERS.min_view_change_rad)
        self.has_view_changed |= bool(self._view.direction @ self._initial_direction < max_cosine)
        self._select_keyframe(frame, track.template, registration)

    def rebase_object_warp(self, change: FloatArray) -> None:
        """Keep the prediction in place when the object's warp becomes `warp @ change`.

        A retry from a keyframe does move with `change`, in case that removed a real drift.
        """
        self._view, self._reference, self._surroundings_view = (
            view._replace(warp=view.warp @ change)
            for view in (self._view, self._reference, self._surroundings_view)
        )

    def project_onto_initial_ray(self, point_m: FloatArray) -> FloatArray:
        """Return the point nearest `point_m` on the first frame's ray, moved with the surface."""
        ray = self.motion.rotation @ self._initial_direction
        return self.motion.position_m + ray * ((point_m - self.motion.position_m) @ ray)

    def is_occluded(self, frame: RgbdFrame, margin_m: float) -> bool:
        """Whether anything lies `margin_m` in front of the anchor, including its own object."""
        depth_m = frame.sample_depth(make_translation(self.pixel_xy - 1), (3, 3))
        min_depth_m = self.motion.position_m[2] - margin_m
        return depth_m is not None and bool((depth_m < min_depth_m).all())

    def render_part(self, frame: RgbdFrame) -> Mask:
        """Return the mask [H, W] of the first pose's points that `frame`'s depth agrees with."""
        points_m = self._part_offsets_m @ self.motion.rotation.T + self.motion.position_m
        points_xy = self._camera.project(points_m)
        is_inside = frame.contains_points(points_xy)
        pixels = np.rint(np.vstack([self.pixel_xy, points_xy[is_inside]])).astype(np.int32)
        left, top, width, height = cv2.boundingRect(pixels)
        pixels -= (left, top)
        depth_m = frame.sample_depth(make_translation((left, top)), (width, height))
        if depth_m is not None:
            errors_m = sample_nearest(depth_m, pixels[1:]) - points_m[is_inside, 2]
            pixels = pixels[np.append(True, ~(np.abs(errors_m) > self.tolerance_m))]
        box = np.zeros((height, width), bool)
        box[pixels[:, 1], pixels[:, 0]] = True
        spacing_px = math.ceil(math.sqrt(box.size / len(points_m)))
        mask = np.zeros(frame.size[::-1], bool)
        mask[top : top + height, left : left + width] = close_mask(box, spacing_px)
        return mask

    def _register_surface(
        self, frame: RgbdFrame, camera_pose: FloatArray | None, template: AffineTemplateTracker
    ) -> tuple[Registration | None, bool]:
        """Return the registration, with the motion since the first frame, and whether it holds."""
        warp = template.warp
        # After a failure, frames start in turn from the template, the surroundings, and a keyframe.
        retry_count, hypothesis_index = divmod(self._failure_count, 3)
        initial, prior = self.motion, _predict_motion(self._reference, warp, self._camera)
        stationary, tolerance_m = self._measure_surroundings(frame, camera_pose, warp), 0.0
        is_stationary = False
        if stationary is not None and self._is_stationary(stationary):
            is_stationary = not self._was_turning
            step = stationary.rotation @ self._surroundings_rotation.T
            initial = initial._replace(rotation=step @ self._view.motion.rotation)
            prior = prior._replace(rotation=stationary.rotation @ self._reference.motion.rotation)
            if hypothesis_index == 1:
                initial = prior = prior._replace(position_m=stationary.position_m)
        if is_stationary:
            # While the image moves, a delay between color and depth looks like a rotation.
            speed_m_per_s = (
                self._speed_m_per_s + self._keyframes[self._keyframe_index][1].speed_m_per_s
            )
            tolerance_m = PARAMETERS.max_depth_delay_s * speed_m_per_s
        keyframe, view = self._keyframes[self._keyframe_index]
        is_retry = hypothesis_index == 2
        if is_retry:
            keyframe, view = self._keyframes[retry_count % len(self._keyframes)]
            initial = prior = _predict_motion(view, warp, self._camera)
        rotation = view.motion.rotation
        initial, prior = (
            motion._replace(rotation=motion.rotation @ rotation.T) for motion in (initial, prior)
        )
        # The surface would otherwise tilt onto an occluder that nearly touches it.
        sample_occlusion = functools.partial(
            _sample_mask, dilate_mask(template.occluded_mask, 2), template
        )
        registration = keyframe.register_to(
            frame, self._camera, initial, prior, tolerance_m, sample_occlusion
        )
        if registration is None:
            return None, False

        is_resuming = self._is_interrupted or is_retry
        if is_stationary and not is_resuming:
            # The camera's motion confirms it. Shading and highlights move with the viewpoint.
            registration = registration._replace(correlation=None)
        is_strict = is_resuming or self._failure_count > 0
        is_confirmed = _is_accepted(registration, is_strict=is_strict)
        if is_resuming and registration.correlation is None:
            # A plain surface may look the same from another side. Its surroundings do not.
            is_confirmed &= not is_retry and (
                stationary is not None
                or not (self._surroundings and self._surroundings.is_textured)
            )
        motion = registration.motion._replace(rotation=registration.motion.rotation @ rotation)
        is_confirmed = is_confirmed and self._check_free_space(frame, motion, is_strict=is_strict)
        if is_confirmed and stationary is not None:
            self._surroundings_rotation = stationary.rotation
            expected = stationary.rotation @ self._reference.motion.rotation
            self._turn_rad = compute_rotation_angle(motion.rotation, expected)
        return registration._replace(motion=motion), is_confirmed

    def _check_free_space(self, frame: RgbdFrame, motion: RigidMotion, *, is_strict: bool) -> bool:
        """Whether `motion` leaves about as little of the first keyframe in empty space as usual.

        A mug's wall matches at any rotation about its axis, and later keyframes may lack the
        handle. Only the first keyframe's handle then shows the error.
        """
        keyframe = self._keyframes[0][0]
        fraction = keyframe.measure_free_space(frame, self._camera, motion, self.tolerance_m)
        increase = fraction - self._mean_free_space_fraction
        if increase >= PARAMETERS.max_free_space_increases[is_strict]:
            return False
        self._registration_count += 1
        self._mean_free_space_fraction += increase / self._registration_count
        return True

    def _measure_surroundings(
        self, frame: RgbdFrame, camera_pose: FloatArray | None, warp: FloatArray
    ) -> RigidMotion | None:
        """Return the motion since the reference view that a stationary anchor would have."""
        if camera_pose is not None and self._reference.camera_pose is not None:
            matrix = np.linalg.inv(camera_pose) @ self._reference.camera_pose
            return RigidMotion(matrix[:3, :3], matrix[:3] @ (*self._reference.motion.position_m, 1))
        if self._surroundings is None:
            return None
        self._are_surroundings_lost = False
        view = self._surroundings_view
        # Either the camera has moved since that view, or the object has.
        moved = view.motion._replace(
            position_m=_predict_motion(view, warp, self._camera).position_m
        )
        for initial in (moved, view.motion):
            registration = self._surroundings.register_to(frame, self._camera, initial, initial)
            if registration is not None and _is_accepted(registration, is_strict=False):
                self._surroundings_view = _View(registration.motion, warp, None)
                return registration.motion
        self._are_surroundings_lost = True
        return None

    def _is_stationary(self, stationary: RigidMotion) -> bool:
        """Whether the anchor has moved much less than the camera, which may also carry it."""
        start_m = stationary.rotation @ self._reference.motion.position_m
        camera_travel_m = math.dist(stationary.position_m, start_m)
        travel_m = math.dist(stationary.position_m, self.motion.position_m)
        return travel_m < PARAMETERS.max_stationary_ratio * camera_travel_m

    def _select_keyframe(
        self, frame: RgbdFrame, template: AffineTemplateTracker, registration: Registration | None
    ) -> None:
        """Switch to the keyframe with the nearest viewpoint, or make one if none is near."""
        min_cosine = math.cos(PARAMETERS.keyframe_spacing_rad)
        cosines = [view.direction @ self._view.direction for _, view in self._keyframes]
        is_near = bool(cosines) and cosines[self._keyframe_index] > min_cosine
        if is_near and not self._are_surroundings_lost:
            return
        make_keyframe = functools.partial(
            SurfaceKeyframe.from_frame, frame, self._camera, self.motion.position_m
        )

        def sample_surface(warp: FloatArray, size: tuple[int, int]) -> Mask:
            mask = _sample_mask(template.mask & template.visible_mask, template, warp, size)
            if registration is None:
                return mask
            probabilities = self._histogram.compute_back_projection(frame.sample_image(warp, size))
            return mask | (probabilities > PARAMETERS.min_color_probability)

        def sample_surroundings(warp: FloatArray, size: tuple[int, int]) -> Mask:
            return ~dilate_mask(_sample_mask(template.mask, template, warp, size), 2)

        if max(cosines, default=0) > min_cosine:
            self._keyframe_index = int(np.argmax(cosines))
        else:
            known_points_m = None if registration is None else registration.inliers_m
            keyframe = make_keyframe(PARAMETERS.surface_width_m, sample_surface, known_points_m)
            if keyframe is None:
                return
            self._keyframes.append((keyframe, self._view))
            del self._keyframes[1 : 1 - PARAMETERS.max_keyframe_count]
            self._keyframe_index = len(self._keyframes) - 1
        self._reference, self._surroundings_rotation = self._view, np.eye(3)
        self._was_turning, self._turn_rad = self._turn_rad > PARAMETERS.min_turn_rad, 0.0
        self._are_surroundings_lost = False
        self._surroundings = make_keyframe(PARAMETERS.surroundings_width_m, sample_surroundings)
        self._surroundings_view = self._view._replace(
            motion=self.motion._replace(rotation=np.eye(3))
        )


def _is_accepted(registration: Registration, *, is_strict: bool) -> bool:
    return registration.inlier_fraction > PARAMETERS.min_inlier_fractions[is_strict] and (
        registration.correlation is None
        or registration.correlation > PARAMETERS.min_correlations[is_strict]
    )


def _predict_motion(view: _View, warp: FloatArray, camera: Camera) -> RigidMotion:
    """Move `view` as the object's `warp` shows, without changing its viewing direction."""
    rotation, position_m = view.motion
    change = warp @ invert_warp(view.warp)
    ray = camera.compute_rays(transform_points(change, camera.project(position_m)))[0]
    start, end = position_m / math.hypot(*position_m), ray / math.hypot(*ray)
    (a, b), (c, d) = change[:2, :2]
    roll = cv2.Rodrigues(end * math.atan2(c - b, a + d))[0]
    swing = cv2.Rodrigues(np.cross(start, end))[0]
    return RigidMotion(roll @ swing @ rotation, ray * position_m[2] / get_scale(change))


def _sample_mask(
    mask: Mask, template: AffineTemplateTracker, warp: FloatArray, size: tuple[int, int]
) -> Mask:
    """Return `mask`, which is in `template`'s frame, in the crop that `warp` maps to the image."""
    to_crop = (invert_warp(warp) @ template.warp)[:2]
    return cv2.warpAffine(mask.view(np.uint8), to_crop, size, flags=cv2.INTER_NEAREST).view(bool)

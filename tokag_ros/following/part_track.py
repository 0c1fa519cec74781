"""One part of the tracked object: its pixel, mask, heatmap and pose."""

from __future__ import annotations

import copy
import dataclasses
import math
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.result import Region
from tokag_ros.following.anchor import SurfaceAnchor
from tokag_ros.following.motion import (
    RgbdFrame,
    invert_warp,
    make_affine_about,
    sample_nearest,
    transform_points,
    warp_to_image,
)
from tokag_ros.following.object_track import ObjectTrack
from tokag_ros.following.prediction import PartMotion
from tokag_ros.following.template import AffineTemplateTracker, TrackMeasurement, TrackState
from tokag_ros.geometry import Camera, Pose
from tokag_ros.geometry.masks import dilate_mask, find_nearest_values
from tokag_ros.geometry.planes import compute_quantiles
from tokag_ros.geometry.pose import compute_extent_m


@dataclass(frozen=True)
class PartTrackParameters:
    """Tuned on test/occlusion_scenes.py and the 7-Scenes kitchen."""

    min_shared_area_fraction: float = 0.6  # a larger part uses the object's template
    min_body_area_fraction: float = 0.95  # a larger part takes on the object's corrected mask
    max_stretch: float = 1.3  # relative to the object; beyond it, the contour is on other edges
    min_unaided_color_fraction: float = 0.6  # to be tracked while the object is not
    initial_template_period_s: float = 0.16
    max_drift_sizes: float = 0.3
    # How far a pose may be from the tracked point:
    max_lateral_offset_m: float = 0.016  # beyond the first pose's offset
    min_lateral_limit_px: float = 5.0
    max_range_increase_m: float = 0.03
    max_range_increase_ratio: float = 0.04
    max_anchor_offset_ratio: float = 1.5  # of its tolerance, while the viewpoint is unchanged
    # The orientation filter, tuned on the kitchen. Rates exclude the rotation in the image and tf.
    max_jitter_rad: float = math.radians(0.7)  # of the normal's noise, passed on per frame
    gain_range: tuple[float, float] = 0.04, 0.5
    swing_gain: float = 0.2  # of +X, toward the noisy rotation of an anchor
    max_filtered_rad_per_s: float = math.radians(120)
    max_rotation_rad_per_s: float = math.radians(360)  # a faster change is a measurement error
    min_lag_rad: float = math.radians(3)  # beyond the noise bound, before +Z bypasses the filter
    noise_bound_multiple: float = 3.0  # of the upper quartile of the normal's noise
    noise_window_length: int = 15  # frames
    normal_timeout_s: float = 0.5  # without a measured normal; then +Z is the viewing ray


PARAMETERS = PartTrackParameters()


class PartTrack:
    """Tracks one region, in its object's template or in an `AttachedTemplate` if it is small.

    Once depth shows that the viewpoint has changed, a `SurfaceAnchor` locates it instead.
    """

    def __init__(
        self,
        frame: RgbdFrame,
        region: Region,
        heatmap: FloatArray,
        track: ObjectTrack,
        object_mask: Mask,
    ) -> None:
        self._region, self._track, self._frame = region, track, frame
        self._object_template = track.template
        area_fraction = region.mask.sum() / object_mask.sum()
        self._attached = None
        if area_fraction < PARAMETERS.min_shared_area_fraction:
            self._attached = AttachedTemplate(frame, region.mask, track.template.warp)
        template = self._template
        self._mask = template.warp_to_template(region.mask.astype(np.float32))
        self._heatmap = template.warp_to_template(heatmap)
        is_interior = self._mask > 0.99
        self._is_body = area_fraction >= PARAMETERS.min_body_area_fraction
        if is_interior.any() and self._is_body:
            self._mask = np.ones_like(self._mask)
            self._heatmap = find_nearest_values(self._heatmap, is_interior)[1]
        self._template_xy = transform_points(invert_warp(template.warp), region.pixel)
        self._anchor: SurfaceAnchor | None = None
        self._ray_anchor: SurfaceAnchor | None = None  # on the first pixel's ray, until a pose
        self._anchor_x_axis = np.zeros(3)  # the pose's +X, in the frame of the anchor's surface
        self._orientation: OrientationFilter | None = None
        self._initial_offset_m: float | None = None  # from the pixel to the first depth pose
        self._object_offset_m = -math.inf  # the last pose's range minus the object's
        self._rotation = np.eye(3)  # since the first pose, accumulated over all anchors
        self._camera_pose: FloatArray | None = None  # of the latest frame
        self.motion = PartMotion()
        self.is_tracked = True

    @property
    def pixel_xy(self) -> FloatArray:
        if anchor := self._active_anchor:
            return anchor.pixel_xy
        return transform_points(self._template.warp, self._template_xy)

    @property
    def registered_position_m(self) -> FloatArray | None:
        """The anchor's position [3], if its surface was registered in the latest frame."""
        anchor = self._anchor
        return anchor.motion.position_m if anchor and anchor.is_registered else None

    @property
    def is_occluded(self) -> bool:
        """Whether something covers the tracked point. The template may still be tracked."""
        template = self._template if self._template.depth_model else self._object_template
        if template.depth_model is None:
            return False
        template_xy = transform_points(invert_warp(template.warp), self.pixel_xy)
        is_occluded = bool(sample_nearest(template.occluded_mask, template_xy))
        if anchor := self._active_anchor:
            # From another viewpoint, the object's own surface can count as the template's occluder.
            margin_m = (
                template.depth_model.hysteresis_margin_m if is_occluded else anchor.tolerance_m
            )
            return anchor.is_occluded(self._frame, margin_m)
        return is_occluded

    def initialize_ray_anchor(self, camera: Camera, camera_pose: FloatArray | None) -> None:
        """Fix the first pixel's ray to the object, because the first frame gave no pose."""
        model = self._object_template.depth_model
        if model is not None:
            points_m = camera.compute_rays(self.pixel_xy) * model.target_range_m
            self._ray_anchor = SurfaceAnchor(
                points_m[0], points_m, self._frame, camera, camera_pose, self._track
            )

    def track_frame(
        self, frame: RgbdFrame, camera: Camera | None, camera_pose: FloatArray | None
    ) -> None:
        """Advance to `frame`, after the object's track has."""
        self._frame, track = frame, self._track
        previous_pose, self._camera_pose = self._camera_pose, camera_pose
        if track.template is not self._object_template:
            self._set_object_template()
        if self._ray_anchor is not None and camera is not None:
            self._ray_anchor.track_frame(frame, camera, camera_pose, track)
        if self._anchor is not None and camera is not None:
            previous_rotation = self._anchor.motion.rotation
            self._anchor.track_frame(frame, camera, camera_pose, track)
            step = self._anchor.motion.rotation @ previous_rotation.T
            if (
                not self._anchor.has_surface
                and camera_pose is not None
                and previous_pose is not None
            ):
                # The template shows only the roll. Otherwise the part counts as stationary.
                camera_step = camera_pose[:3, :3].T @ previous_pose[:3, :3]
                ray = self._anchor.motion.position_m / math.hypot(*self._anchor.motion.position_m)
                roll_rad = cv2.Rodrigues(step @ camera_step.T)[0].ravel() @ ray
                step = cv2.Rodrigues(ray * roll_rad)[0] @ camera_step
            self._rotation = step @ self._rotation
        if self._attached is not None and self._active_anchor:
            if self._orientation is not None:
                self._orientation.reset_warp(self._attached.object_warp)
            self._attached = None
        is_tracked = track.state is TrackState.TRACKING
        if self._attached is not None:
            template = self._attached.template
            is_tracked = self._attached.track_frame(frame, track, self._template_xy)
            if self._attached.template is not template:
                self._reset_orientation_warp()
        self.is_tracked = (
            is_tracked
            and not (self._anchor and self._anchor.is_lost)
            and bool(frame.contains_points(self.pixel_xy))
        )

    def rebase_object_warp(self, change: FloatArray) -> None:
        """Keep the part in place when the object's warp becomes `warp @ change` without motion."""
        for anchor in filter(None, (self._anchor, self._ray_anchor)):
            anchor.rebase_object_warp(change)
        if self._attached is not None:
            self._attached.rebase_object_warp(change)

    def apply_correction(self) -> None:
        """Continue with the object's corrected template.

        Every point of the object is on a part that is all of it, so if such a part is lost, it
        continues at the point that has the same position in the corrected mask.
        """
        if self._is_body and (not self.is_tracked or self.is_occluded):
            self._anchor = None
        self._set_object_template()

    def render_region(self, size: tuple[int, int]) -> tuple[Region, FloatArray]:
        """Return the region without a pose or occluded pixels, and its heatmap."""
        template = self._template
        x, y = np.rint(self.pixel_xy).astype(int).tolist()
        visible = (template.visible_mask & template.mask).astype(np.float32)
        if anchor := self._active_anchor:
            mask = anchor.render_part(self._frame)
            if self._is_body:
                mask |= warp_to_image(visible, template.warp, size, threshold=0.5)
            heatmap = make_peaked_heatmap(mask, (x, y))
        else:
            mask = warp_to_image(self._mask * visible, template.warp, size, threshold=0.5)
            values = self._heatmap * dilate_mask(template.mask, 1)
            heatmap = warp_to_image(values, template.warp, size)
        return dataclasses.replace(self._region, pixel=(x, y), mask=mask, pose=None), heatmap

    def update_pose(self, pose: Pose, camera: Camera, camera_pose: FloatArray | None) -> Pose:
        """Return `pose` with filtered axes. Raises StatusError if it is on another point.

        `camera_pose` [4, 4] takes the optical frame to a fixed one.
        """
        self._camera_pose = camera_pose
        warp, time_s, x_axis = self._template.warp, self._frame.time_s, None
        if anchor := self._active_anchor:
            if pose.position_source == "depth":
                _validate_anchored_position(pose, anchor)
            x_axis = anchor.motion.rotation @ self._anchor_x_axis
        elif pose.position_source == "depth":
            self._validate_first_position(pose, camera)
            self._validate_position(pose, camera)
            if self._anchor is None and self._track.state is TrackState.TRACKING:
                self._anchor = SurfaceAnchor(
                    pose.position_m, pose.points_m, self._frame, camera, camera_pose, self._track
                )
        camera_rotation = None if camera_pose is None else camera_pose[:3, :3]
        if self._orientation is None:
            self._orientation = OrientationFilter(pose, warp, camera, camera_rotation, time_s)
        else:
            pose = self._orientation.filter_pose(pose, warp, camera_rotation, time_s, x_axis)
        if self._anchor is not None and x_axis is None:
            self._anchor_x_axis = pose.rotation[:, 0] @ self._anchor.motion.rotation
        to_optical = np.eye(4)
        to_optical[:3, :3], to_optical[:3, 3] = self._rotation, pose.position_m
        if (position_m := self.registered_position_m) is not None:  # it has less noise
            to_optical[:3, 3] = position_m
        self.motion.add_measurement(to_optical, camera_pose, time_s)
        return pose

    def _set_object_template(self) -> None:
        """Continue with another template of the object, in the same template frame."""
        self._object_template = self._track.template
        if self._attached is None:
            self._reset_orientation_warp()
        elif self.is_tracked:
            self._attached.attach_to(self._object_template.warp)

    def _check_anchor(self, pose: Pose, camera: Camera) -> None:
        """Compare `pose` with the anchor while the viewpoint is unchanged, so nothing slides.

        If the template has left the anchor, the part has moved on its object, as a lever does,
        and the anchor is dropped. So is one whose surface has changed its shape or appearance.
        """
        if (anchor := self._anchor) is None:
            return
        max_offset_m = PARAMETERS.max_anchor_offset_ratio * anchor.tolerance_m
        offset_m = math.dist(anchor.pixel_xy, self.pixel_xy) * pose.position_m[2] / camera.fx
        if offset_m > (self._initial_offset_m or 0) + max_offset_m or anchor.is_expired:
            self._anchor = None
        elif anchor.is_registered:
            _validate_offset(math.dist(pose.position_m, anchor.motion.position_m), max_offset_m)

    def _validate_first_position(self, pose: Pose, camera: Camera) -> None:
        """Reject a first pose that has slid off the first pixel's ray, and return to that ray."""
        if (anchor := self._ray_anchor) is not None and anchor.is_registered:
            point_m = anchor.project_onto_initial_ray(pose.position_m)
            warp, pixel_xy = self._template.warp, camera.project(point_m)
            if self._frame.contains_points(pixel_xy):
                self._template_xy = transform_points(invert_warp(warp), pixel_xy)
            _validate_offset(math.dist(pose.position_m, point_m), anchor.tolerance_m)
        self._ray_anchor = None

    def _validate_position(self, pose: Pose, camera: Camera) -> None:
        template, range_m = self._template, float(pose.position_m[2])
        template_xy = transform_points(invert_warp(template.warp), pose.pixel)
        offset_m = math.dist(pose.pixel, self.pixel_xy) * range_m / camera.fx
        if self._initial_offset_m is None:
            self._initial_offset_m = offset_m
        elif (model := template.depth_model) is not None:
            expected_m = model.predict_range(template.warp)
            max_increase_m = (
                PARAMETERS.max_range_increase_m + PARAMETERS.max_range_increase_ratio * expected_m
            )
            is_behind = model.has_validated_target and range_m > expected_m + max_increase_m
            is_in_front = model.is_in_front(range_m, template_xy, template.occluded_mask)
            if is_behind or is_in_front or self._has_left_object(pose):
                raise StatusError(
                    Status.LOST,
                    f"The depth at the tracked part is {range_m:.3f} m, but {expected_m:.3f} m is "
                    "expected, so it belongs to another surface.",
                )
        max_offset_m = self._initial_offset_m + max(
            PARAMETERS.max_lateral_offset_m, PARAMETERS.min_lateral_limit_px * range_m / camera.fx
        )
        is_visible = sample_nearest(template.visible_mask, self._template_xy)
        _validate_offset(offset_m, max_offset_m, Status.NO_DEPTH if is_visible else Status.LOST)
        self._check_anchor(pose, camera)
        if template.depth_model is None:
            template.initialize_depth(self._frame)
        if template.depth_model is not None:
            template.depth_model = template.depth_model.with_target(range_m, template_xy)
            if self._attached is not None:
                self._attached.initialize_depth()
        if (object_model := self._object_template.depth_model) is not None:
            self._object_offset_m = range_m - object_model.target_range_m

    def _has_left_object(self, pose: Pose) -> bool:
        """Whether `pose` jumped toward the camera relative to the object, and is in front of it.

        A finger that covers all of a small part looks like a motion to the part's own depth model.
        """
        template, range_m = self._object_template, float(pose.position_m[2])
        if (model := template.depth_model) is None:
            return False
        jump_m = self._object_offset_m - (range_m - model.target_range_m)
        template_xy = transform_points(invert_warp(template.warp), pose.pixel)
        return jump_m > model.point_margin_m and model.is_in_front(
            range_m, template_xy, template.occluded_mask
        )

    @property
    def _active_anchor(self) -> SurfaceAnchor | None:
        return self._anchor if self._anchor and self._anchor.has_view_changed else None

    @property
    def _template(self) -> AffineTemplateTracker:
        return self._object_template if self._attached is None else self._attached.template

    def _reset_orientation_warp(self) -> None:
        if self._orientation is not None and self.is_tracked:
            self._orientation.reset_warp(self._template.warp)


def make_peaked_heatmap(mask: Mask, pixel_xy: tuple[int, int]) -> FloatArray:
    """Return a heatmap that is 1 at `pixel_xy`, above 0.5 in `mask` [H, W], and 0 outside it."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    rows, columns = np.ogrid[top : top + height, left : left + width]
    distances = (columns - pixel_xy[0]) ** 2 + (rows - pixel_xy[1]) ** 2
    heatmap = np.zeros(mask.shape, np.float32)
    heatmap[rows, columns] = mask[rows, columns] * (
        0.5 + 0.5 * np.exp2(-distances / np.count_nonzero(mask))
    )
    return heatmap


def _validate_anchored_position(pose: Pose, anchor: SurfaceAnchor) -> None:
    if not anchor.is_registered:
        raise StatusError(
            Status.NO_DEPTH,
            "The viewpoint has changed, and the surface around the tracked point has too few "
            "depth readings to register it.",
        )
    _validate_offset(math.dist(pose.position_m, anchor.motion.position_m), anchor.tolerance_m)


def _validate_offset(
    offset_m: float, max_offset_m: float, status: Status = Status.NO_DEPTH
) -> None:
    if offset_m > max_offset_m:
        raise StatusError(
            status,
            f"The nearest valid depth on the part is {offset_m:.3f} m from the tracked point, "
            f"and the limit is {max_offset_m:.3f} m.",
        )


class AttachedTemplate:
    """A small part's own template, which is predicted from its object's warp.

    Its depth model starts with its first validated pose, because depth often misses a thin part.
    """

    def __init__(self, frame: RgbdFrame, mask: Mask, object_warp: FloatArray) -> None:
        self.template = AffineTemplateTracker(frame, mask)
        self.attach_to(object_warp)
        self._state = TrackState.TRACKING
        self._initial_template = copy.deepcopy(self.template)
        self._initial_to_object = self._to_object
        self._points_xy = np.argwhere(self.template.mask)[::16, ::-1]
        self._next_initial_search_s = frame.time_s + PARAMETERS.initial_template_period_s

    @property
    def object_warp(self) -> FloatArray:
        """The object's warp in the last frame in which the part was measured."""
        return self.template.warp @ invert_warp(self._to_object)

    def attach_to(self, object_warp: FloatArray) -> None:
        self._to_object = invert_warp(object_warp) @ self.template.warp

    def rebase_object_warp(self, change: FloatArray) -> None:
        """Keep the prediction in place. The initial template moves, in case of a real drift."""
        self._to_object = invert_warp(change) @ self._to_object

    def initialize_depth(self) -> None:
        """Give the initial template the first depth model."""
        if self._initial_template.depth_model is None:
            self._initial_template.depth_model = self.template.depth_model

    def track_frame(self, frame: RgbdFrame, track: ObjectTrack, template_xy: FloatArray) -> bool:
        """Return whether the part is measured. Its stretch is limited about `template_xy`."""
        state, self._state = self._state, TrackState.OCCLUDED
        predicted_warp = track.warp @ self._to_object
        if track.state is not TrackState.TRACKING:
            return state is TrackState.TRACKING and self._track_alone(frame, track, predicted_warp)
        if state is TrackState.TRACKING:
            measurement = self.template.track_template(frame, predicted_warp)
        else:
            measurement = self.template.redetect_template(frame, predicted_warp)
        accepted = measurement if measurement.is_within_gate(state) else None
        if initial := self._redetect_initial_template(frame, track.warp, accepted):
            self.template, accepted = copy.deepcopy(self._initial_template), initial
        if accepted is None:
            return False
        self._update_template(accepted)
        self.attach_to(track.warp)
        relative = (self._to_object @ invert_warp(self._initial_to_object))[:2, :2]
        axes, stretches, _ = np.linalg.svd(relative)
        limiting = axes @ np.diag(np.minimum(PARAMETERS.max_stretch / stretches, 1)) @ axes.T
        center_xy = transform_points(self._to_object, template_xy)
        self._to_object = make_affine_about(center_xy, limiting) @ self._to_object
        self.template.warp = track.warp @ self._to_object
        return True

    def _track_alone(
        self, frame: RgbdFrame, track: ObjectTrack, predicted_warp: FloatArray
    ) -> bool:
        """Continue while the rest of the object is occluded, and move the object with the part."""
        measurement = self.template.track_template(frame, predicted_warp)
        is_tracked = (
            measurement.is_within_gate(TrackState.TRACKING)
            and measurement.color_fraction >= PARAMETERS.min_unaided_color_fraction
            and track.update_from_part(measurement.warp @ invert_warp(self._to_object))
        )
        if is_tracked:
            self._update_template(measurement)
        return is_tracked

    def _update_template(self, measurement: TrackMeasurement) -> None:
        self.template.update_models(measurement)
        self._state = TrackState.TRACKING

    def _redetect_initial_template(
        self, frame: RgbdFrame, object_warp: FloatArray, current: TrackMeasurement | None
    ) -> TrackMeasurement | None:
        """Return the initial template's fit at its initial offset, if that corrects a drift."""
        if frame.time_s < self._next_initial_search_s:
            return None
        self._next_initial_search_s = frame.time_s + PARAMETERS.initial_template_period_s
        warp = object_warp @ self._initial_to_object
        if current and not self._has_drifted(warp, current.warp):
            return None
        initial = self._initial_template.redetect_template(frame, warp)
        if current and (
            initial.edge_fraction < current.edge_fraction
            or not self._has_drifted(initial.warp, current.warp)
        ):
            return None
        return initial if initial.is_confident else None

    def _has_drifted(self, warp: FloatArray, other_warp: FloatArray) -> bool:
        offsets_xy = transform_points(warp - other_warp, self._points_xy)
        max_drift_px = PARAMETERS.max_drift_sizes * self.template.get_size_px(warp)
        return bool(np.hypot(*offsets_xy.T).max() > max_drift_px)


class OrientationFilter:
    """+X is fixed in the template, and moves with the warp. +Z follows the measured normal."""

    def __init__(
        self,
        pose: Pose,
        warp: FloatArray,
        camera: Camera,
        camera_rotation: FloatArray | None,
        time_s: float,
    ) -> None:
        self._camera, self._camera_rotation = camera, camera_rotation
        self._rotation, self._source, self._warp = pose.rotation, pose.orientation_source, warp
        ends = camera.project(pose.position_m + np.outer([0, 0.002], pose.rotation[:, 0]))
        start_xy, end_xy = transform_points(invert_warp(warp), ends)
        self._template_x_axis = end_xy - start_xy
        self._normals = [pose.rotation[:, 2]]
        self._time_s = self._normal_time_s = time_s  # of the last pose, and the last normal used

    def reset_warp(self, warp: FloatArray) -> None:
        """Continue from `warp`, which a correction has changed without the object turning."""
        self._template_x_axis = (invert_warp(warp) @ self._warp)[:2, :2] @ self._template_x_axis
        self._warp = warp

    def filter_pose(
        self,
        pose: Pose,
        warp: FloatArray,
        camera_rotation: FloatArray | None,
        time_s: float,
        surface_x_axis: FloatArray | None = None,
    ) -> Pose:
        """Return `pose` with filtered axes. `camera_rotation` takes its frame to a fixed one.

        With `surface_x_axis` [3], +X converges to it instead of to the template's +X.
        """
        x_axis, z_axis = self._predict_axes(pose, warp, camera_rotation)
        elapsed_s, self._time_s, source = time_s - self._time_s, time_s, pose.orientation_source
        is_expired = time_s - self._normal_time_s > PARAMETERS.normal_timeout_s
        max_swing_rad = PARAMETERS.max_filtered_rad_per_s * elapsed_s
        if source in ("surface", self._source) or is_expired:
            normal = pose.rotation[:, 2]
            tilt_axis = _compute_cross_product(z_axis, normal)
            sine = math.hypot(*tilt_axis)
            tilt_rad = math.atan2(sine, z_axis @ normal)
            if source == self._source:
                tilt_rad = self._limit_tilt(tilt_rad, elapsed_s)
            else:
                self._normals = []
            self._source, self._normal_time_s = source, time_s
            self._normals = [*self._normals, normal][-PARAMETERS.noise_window_length :]
            tilt = cv2.Rodrigues(tilt_axis * tilt_rad / (sine + 1e-12))[0]
            x_axis, z_axis = tilt @ x_axis, tilt @ z_axis
            max_swing_rad = max(max_swing_rad, tilt_rad)

        if surface_x_axis is None:
            swing_rad = self._measure_swing(pose, warp, x_axis, z_axis)
        else:
            across = surface_x_axis @ _compute_cross_product(z_axis, x_axis)
            swing_rad = PARAMETERS.swing_gain * math.atan2(across, surface_x_axis @ x_axis)
        swing_rad = min(max(swing_rad, -max_swing_rad), max_swing_rad)
        x_axis = cv2.Rodrigues(z_axis * swing_rad)[0] @ x_axis
        z_axis = z_axis / math.hypot(*z_axis)
        x_axis -= z_axis * (x_axis @ z_axis)
        x_axis /= math.hypot(*x_axis)
        self._rotation = np.column_stack([x_axis, _compute_cross_product(z_axis, x_axis), z_axis])
        self._warp, self._camera_rotation = warp, camera_rotation
        extent_m = compute_extent_m(self._rotation, pose.points_m)
        return dataclasses.replace(
            pose, rotation=self._rotation, extent_m=extent_m, orientation_source=self._source
        )

    def _predict_axes(
        self, pose: Pose, warp: FloatArray, camera_rotation: FloatArray | None
    ) -> tuple[FloatArray, FloatArray]:
        """Return +X and +Z after the camera's rotation and the roll that the warp shows."""
        (a, b), (c, d) = (warp @ invert_warp(self._warp))[:2, :2]
        ray = pose.position_m / math.hypot(*pose.position_m)
        rotation = np.eye(3)
        if camera_rotation is not None and self._camera_rotation is not None:
            rotation = camera_rotation.T @ self._camera_rotation
        roll_rad = math.atan2(c - b, a + d) - float(cv2.Rodrigues(rotation)[0].ravel() @ ray)
        x_axis, _, z_axis = (cv2.Rodrigues(ray * roll_rad)[0] @ rotation @ self._rotation).T
        return x_axis, z_axis

    def _limit_tilt(self, error_rad: float, elapsed_s: float) -> float:
        """Return how far +Z turns toward a normal that is `error_rad` away, after `elapsed_s`.

        A normal that was fitted across an edge is an outlier by tens of degrees. So only the error
        beyond the recent noise bypasses the filter, and at up to `max_rotation_rad_per_s`.
        """
        # Second differences do not count a steady rotation as noise, and quantiles no single jump.
        noise_rad = np.linalg.norm(np.diff(self._normals, n=2, axis=0), axis=1) / 1.7
        median_rad = quartile_rad = 0.0
        if len(noise_rad) >= 3:
            median_rad, quartile_rad = compute_quantiles(noise_rad, [0.5, 0.75])
        gain = np.clip(PARAMETERS.max_jitter_rad / (median_rad + 1e-9), *PARAMETERS.gain_range)
        tilt_rad = min(gain * error_rad, PARAMETERS.max_filtered_rad_per_s * elapsed_s)
        excess_rad = error_rad - PARAMETERS.noise_bound_multiple * quartile_rad
        if excess_rad > tilt_rad + PARAMETERS.min_lag_rad:
            tilt_rad = min(excess_rad, PARAMETERS.max_rotation_rad_per_s * elapsed_s)
        return float(tilt_rad)

    def _measure_swing(
        self, pose: Pose, warp: FloatArray, x_axis: FloatArray, z_axis: FloatArray
    ) -> float:
        """Return the angle about +Z from `x_axis` to the template's +X on the surface."""
        pixels = np.add(pose.pixel, [[0], [1]] * (warp[:2, :2] @ self._template_x_axis))
        ray, next_ray = self._camera.compute_rays(pixels)
        direction = _compute_cross_product(z_axis, _compute_cross_product(next_ray - ray, ray))
        # The weight is zero for an edge-on surface, whose image shows no direction.
        direction *= (z_axis @ ray) / (math.hypot(*(next_ray - ray)) * (ray @ ray) + 1e-12)
        if not np.isfinite(direction).all():
            return 0.0
        along = float(direction @ x_axis)
        across = float(direction @ _compute_cross_product(z_axis, x_axis))
        return math.atan2(across * np.sign(along), abs(along) + 0.05)


def _compute_cross_product(first: FloatArray, second: FloatArray) -> FloatArray:
    """`np.cross` for two 3-vectors, without its 30 microseconds of overhead."""
    (a, b, c), (d, e, f) = first.tolist(), second.tolist()
    return np.array([b * f - c * e, c * d - a * f, a * e - b * d])

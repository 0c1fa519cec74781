"""The Python interface for tracking a grounded part."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import ArrayLike

from tokag_ros.arrays import FloatArray, Mask, RgbImage
from tokag_ros.core.errors import BadInput, InvalidRequest, Status, StatusError
from tokag_ros.core.observation import Observation, validate_observation, validate_transform
from tokag_ros.core.request import Query
from tokag_ros.core.result import POSED_STATUSES, Region, Result
from tokag_ros.core.settings import Settings
from tokag_ros.following.correction import Correction, CorrectionScheduler
from tokag_ros.following.grasp_track import GraspTrack
from tokag_ros.following.motion import RgbdFrame, invert_warp, warp_to_image
from tokag_ros.following.object_track import ObjectTrack
from tokag_ros.following.part_track import PartTrack, make_peaked_heatmap
from tokag_ros.following.prediction import Prediction
from tokag_ros.following.template import TrackState
from tokag_ros.geometry import Camera, DepthFailure
from tokag_ros.geometry.grasps import GraspSearch
from tokag_ros.geometry.masks import select_components

if TYPE_CHECKING:
    from tokag_ros.models.model_set import ModelSet

FOLLOW_STAGE = "follow"  # the key in a followed result's timings
_DEFAULT_INTERVAL_S = 1 / 30  # between frames without stamps
_MIN_INTERVAL_S = 1 / 240  # frames that are stamped on arrival may come in bursts
_CLOCK_JUMP_INTERVAL_S = 1.0  # assumed when a stamp is earlier than the previous one

_LOST_MESSAGES = {
    TrackState.TRACKING: "The tracked part is occluded, out of view or turned away.",
    TrackState.OCCLUDED: "The tracked object is occluded, out of view or turned away.",
    TrackState.UNCERTAIN: "The tracked object has not been identified since a gap between frames.",
    TrackState.MISSING: "The tracked object has left its last position.",
}


class Follower:
    """Tracks one instance's parts through frames of one size. Not thread-safe.

    `part_mask` and `object_mask` are [H, W], and `pixel` is the x, y to track in `rgb`. The other
    frame arguments are as for `step`. With `models`, the segmenter corrects drift.
    """

    _camera: Camera | None

    def __init__(
        self,
        rgb: RgbImage,
        part_mask: ArrayLike,
        pixel: Sequence[float],
        *,
        object_mask: ArrayLike | None = None,
        depth_m: FloatArray | None = None,
        camera: Camera | None = None,
        camera_pose: ArrayLike | None = None,
        frame_poses: Mapping[str, ArrayLike] | None = None,
        stamp_s: float | None = None,
        settings: Settings | None = None,
        models: ModelSet | None = None,
    ) -> None:
        observation = validate_observation(
            rgb, depth_m=depth_m, camera=camera, frame_poses=frame_poses
        )
        result = _make_initial_result(observation, part_mask, pixel, object_mask)
        self._has_object_mask = object_mask is not None
        settings = settings or Settings.from_preset("cpu")
        self._initialize_tracks(observation, result, camera_pose, stamp_s, settings, models)

    @classmethod
    def from_result(
        cls,
        rgb: RgbImage,
        result: Result,
        *,
        depth_m: FloatArray | None = None,
        camera: Camera | None = None,
        camera_pose: ArrayLike | None = None,
        plane: Sequence[float] | None = None,
        frame_poses: Mapping[str, ArrayLike] | None = None,
        stamp_s: float | None = None,
        settings: Settings | None = None,
        models: ModelSet | None = None,
        query: Query | None = None,
    ) -> Follower:
        """Track each region of the first instance in `result`, which was grounded in `rgb`.

        The grasps and the articulation of `result` move with the first region. With the grasp
        options of `query`, whose approach is in the frame of `camera_pose`, new grasps are
        searched for when none is feasible.
        """
        observation = validate_observation(
            rgb, depth_m=depth_m, camera=camera, plane=plane, frame_poses=frame_poses
        )
        settings = settings or Settings.from_preset("cpu")
        follower = cls.__new__(cls)
        # Without the `outliner` model, `object_mask` is a thresholded heatmap and has no edges.
        follower._has_object_mask = result.object_mask is not None and bool(settings.outliner)
        follower._initialize_tracks(
            observation, result, camera_pose, stamp_s, settings, models, query
        )
        return follower

    def step(
        self,
        rgb: RgbImage,
        *,
        depth_m: FloatArray | None = None,
        camera_pose: ArrayLike | None = None,
        plane: Sequence[float] | None = None,
        frame_poses: Mapping[str, ArrayLike] | None = None,
        stamp_s: float | None = None,
    ) -> Result:
        """Return the parts in the next frame, as `OK`, `PREDICTED`, `LOST` or `NO_DEPTH`.

        `camera_pose` is the 4 x 4 matrix from the camera's optical frame to a fixed one. `plane`
        replaces the setting. `stamp_s` is the frame's time on any clock; without it, frames are
        taken to be 1/30 s apart unless the images show a gap. `frame_poses` is as for
        `Grounder.ground`. A step may run the `outliner` model.
        """
        observation = validate_observation(
            rgb, depth_m=depth_m, camera=self._camera, plane=plane, frame_poses=frame_poses
        )
        result = self.track_observation(observation, self._settings, camera_pose, stamp_s)
        self.run_due_correction()
        return result

    def track_observation(
        self,
        observation: Observation,
        settings: Settings,
        camera_pose: ArrayLike | None,
        stamp_s: float | None,
    ) -> Result:
        """Like `step`, but calibration and `settings` may change per frame, and no model runs."""
        start_s = time.perf_counter()
        self._advance_tracks(observation, settings, camera_pose, stamp_s)
        result = self._apply_prediction(
            self._build_result(observation, settings), observation, settings
        )
        if result.status in POSED_STATUSES:
            result = self._add_attachments(result, observation, settings)
        duration_s = time.perf_counter() - start_s
        return dataclasses.replace(result, timings={FOLLOW_STAGE: duration_s, "total": duration_s})

    def advance_without_result(
        self,
        rgb: RgbImage,
        *,
        camera_pose: ArrayLike | None = None,
        stamp_s: float | None = None,
    ) -> None:
        """Advance the tracks to `rgb` without depth or a result, which is cheaper than `step`."""
        self._advance_tracks(validate_observation(rgb), self._settings, camera_pose, stamp_s)

    def create_correction(self) -> Correction | None:
        """Return a segmentation job for the latest frame, or None if none is due."""
        return self._scheduler.create_correction(self._frame) if self._scheduler else None

    def apply_correction(self, correction: Correction) -> None:
        """Apply the output of `correction.run`. Any number of frames may have passed since."""
        track, template = self._track, correction.template
        previous_warp, was_tracking = track.warp, track.state is TrackState.TRACKING
        if template is None or not track.propose_template(template, correction.warp):
            return
        for part in self._parts:
            if was_tracking or part.is_tracked:  # otherwise the object has moved to the new warp
                part.rebase_object_warp(invert_warp(previous_warp) @ track.warp)
            part.apply_correction()

    def run_due_correction(self) -> None:
        """Create, run and apply a correction on the calling thread."""
        if correction := self.create_correction():
            correction.run()
            self.apply_correction(correction)

    def _initialize_tracks(
        self,
        observation: Observation,
        result: Result,
        camera_pose: ArrayLike | None,
        stamp_s: float | None,
        settings: Settings,
        models: ModelSet | None,
        query: Query | None = None,
    ) -> None:
        regions, heatmap, object_mask = _select_first_instance(observation, result)
        self._settings, self._camera = settings, observation.camera
        self._camera_pose, self._stamp_s = _validate_pose(camera_pose), _validate_stamp(stamp_s)
        frame = self._frame = _make_frame(observation, settings, 0.0)
        self.image_size = frame.size
        self._grounded = dataclasses.replace(
            result,
            status=Status.OK,
            message="",
            heatmap=None,
            object_mask=None,
            regions=(),
            explanation=None,
            is_followed=True,
            why_no_grasp="",
        )
        track = self._track = ObjectTrack(frame, object_mask, self._camera_pose)
        segmenter = models and models.outliner
        self._scheduler = CorrectionScheduler(segmenter, frame, track) if segmenter else None
        self._parts = [PartTrack(frame, region, heatmap, track, object_mask) for region in regions]
        for part, region in zip(self._parts, regions, strict=True):
            pose = None
            with contextlib.suppress(StatusError):  # a step reports the missing `frame_poses`
                pose = region.pose or observation.estimate_pose(
                    region, heatmap, settings, object_mask if self._has_object_mask else None
                )
            if observation.camera is None or pose is None:
                continue
            if isinstance(pose, DepthFailure):
                part.initialize_ray_anchor(observation.camera, self._camera_pose)
            else:
                part.update_pose(pose, observation.camera, self._camera_pose)
        track.finish_frame(self._camera)

        motion = self._parts[0].motion
        to_part = np.linalg.inv(motion.compute_optical_transform(self._camera_pose))
        self._articulation = result.articulation and result.articulation.transform(to_part)
        self._prediction: Prediction | None = None
        self._grasp_track = None
        has_search = bool(result.grasps or result.why_no_grasp)
        if has_search or (query and query.grasps):
            self._grasp_track = GraspTrack(motion, query)
            if has_search:
                search = GraspSearch(result.grasps, result.why_no_grasp)
                self._grasp_track.set_grasps(search, observation, settings, self._camera_pose)

    def _advance_tracks(
        self,
        observation: Observation,
        settings: Settings,
        camera_pose: ArrayLike | None,
        stamp_s: float | None,
    ) -> None:
        if (size := observation.rgb.shape[1::-1]) != self.image_size:
            raise BadInput(
                "the image is {} x {}, but tracking began at {} x {}".format(
                    *size, *self.image_size
                )
            )
        self._camera_pose, stamp_s = _validate_pose(camera_pose), _validate_stamp(stamp_s)
        interval_s, self._stamp_s = _compute_interval(self._stamp_s, stamp_s), stamp_s
        time_s = self._frame.time_s + (interval_s or _DEFAULT_INTERVAL_S)
        frame = self._frame = _make_frame(observation, settings, time_s)
        self._camera = observation.camera or self._camera
        self._track.track_frame(frame, self._camera_pose, has_stamp=interval_s is not None)
        for part in self._parts:
            part.track_frame(frame, self._camera, self._camera_pose)
        self._track.finish_frame(self._camera)

    def _build_result(self, observation: Observation, settings: Settings) -> Result:
        track, template = self._track, self._track.template
        if not all(part.is_tracked and not part.is_occluded for part in self._parts):
            return self._make_lost_result(_LOST_MESSAGES[track.state])
        regions, heatmaps = zip(
            *(part.render_region(self.image_size) for part in self._parts), strict=True
        )
        parts_mask = visible_mask = functools.reduce(
            operator.or_, (region.mask for region in regions)
        )
        if track.state is TrackState.TRACKING:
            visible_mask = parts_mask | self._render_mask(template.mask & template.visible_mask)
        result = dataclasses.replace(
            self._grounded,
            heatmap=functools.reduce(np.maximum, heatmaps),
            object_mask=visible_mask,
            regions=regions,
        )
        if observation.camera is None or not observation.has_range(settings):
            return result
        object_mask = (
            parts_mask | self._render_mask(template.mask) if self._has_object_mask else None
        )
        posed_regions = []
        for part, region, heatmap in zip(self._parts, regions, heatmaps, strict=True):
            try:
                pose = observation.estimate_pose(region, heatmap, settings, object_mask)
                assert pose is not None
                if isinstance(pose, DepthFailure):
                    message = pose.format_message("the tracked part", region.pixel)
                    return result.with_status(Status.NO_DEPTH, message)
                pose = part.update_pose(pose, observation.camera, self._camera_pose)
            except StatusError as error:
                if error.status is Status.LOST:
                    return self._make_lost_result(error.message)
                return result.with_status(error.status, error.message)
            posed_regions.append(dataclasses.replace(region, pose=pose))
        return dataclasses.replace(result, regions=tuple(posed_regions))

    def _apply_prediction(
        self, result: Result, observation: Observation, settings: Settings
    ) -> Result:
        """Store `result` if it has a pose. Otherwise return the prediction, if there is one."""
        camera, camera_pose = observation.camera, self._camera_pose
        if result.position is not None:
            self._prediction = None
            if camera_pose is not None and all(part.motion.is_stationary for part in self._parts):
                self._prediction = Prediction(result, self._track, camera_pose, self._frame.time_s)
        elif (
            self._prediction
            and camera
            and camera_pose is not None
            and observation.has_range(settings)
        ):
            anchors_m = [part.registered_position_m for part in self._parts]
            return self._prediction.predict_result(
                result, self._frame, camera, camera_pose, anchors_m, settings.max_prediction_age
            )
        return result

    def _add_attachments(
        self, result: Result, observation: Observation, settings: Settings
    ) -> Result:
        """Return `result` with the articulation and the grasps, which move with the first part."""
        if self._articulation is not None:
            to_optical = self._parts[0].motion.compute_optical_transform(self._camera_pose)
            articulation = self._articulation.transform(to_optical)
            pixels = None
            if observation.camera and result.position:
                segments_m = articulation.compute_segments_m(np.array(result.position))
                pixels = observation.camera.project(segments_m)
            result = dataclasses.replace(
                result, articulation=articulation, articulation_pixels=pixels
            )
        if self._grasp_track is None:
            return result
        return self._grasp_track.add_grasps(
            result, observation, settings, self._frame, self._camera_pose
        )

    def _render_mask(self, mask: Mask) -> Mask:
        return warp_to_image(
            mask.astype(np.float32), self._track.warp, self.image_size, threshold=0.5
        )

    def _make_lost_result(self, cause: str) -> Result:
        message = f"{cause} Tracking resumes when it is detected again."
        return self._grounded.with_status(Status.LOST, message)


class ConfirmationFilter:
    """Rejects a grounding that passes `min_confidence` by chance, after earlier frames failed.

    After a rejected frame, the margins over `min_confidence` of consecutive frames must add up to
    `min(min_confidence, 1 - min_confidence)`.
    """

    def __init__(self) -> None:
        self._accumulated_margin: float | None = None  # None until a frame is rejected

    def filter_result(self, result: Result, min_confidence: float) -> Result:
        """Return the next frame's `result` unchanged, or with status `PART_NOT_FOUND`."""
        if result.status in (Status.OBJECT_NOT_FOUND, Status.PART_NOT_FOUND):
            self._accumulated_margin = 0.0
        if self._accumulated_margin is None or not _has_trackable_part(result):
            return result
        confidence = min(region.confidence for region in _get_first_instance_regions(result))
        self._accumulated_margin += confidence - min_confidence
        required_margin = min(min_confidence, 1 - min_confidence)
        if self._accumulated_margin >= required_margin:
            return result
        return result.with_status(
            Status.PART_NOT_FOUND,
            f"Confirmation pending after a rejected frame: confidence={confidence:.3f}, "
            f"min_confidence={min_confidence:g}, accumulated margin "
            f"{self._accumulated_margin:.3f} of the required {required_margin:.3f}. A clearer "
            "view, or a taught example, needs fewer frames.",
        )


def _has_trackable_part(result: Result) -> bool:
    return result.status in (Status.OK, Status.NO_DEPTH) and bool(result.regions)


def _get_first_instance_regions(result: Result) -> list[Region]:
    return [region for region in result.regions if region.instance == result.regions[0].instance]


def _make_initial_result(
    observation: Observation,
    part_mask: ArrayLike,
    pixel: Sequence[float],
    object_mask: ArrayLike | None,
) -> Result:
    """Return a result with one region, whose heatmap peaks at `pixel`."""
    mask = _validate_mask(observation, part_mask, "part_mask")
    height, width = mask.shape
    if np.shape(pixel) != (2,) or not (0 <= pixel[0] <= width - 1 and 0 <= pixel[1] <= height - 1):
        raise BadInput(f"pixel must be x, y within the {width} x {height} image, not {pixel}")
    x, y = round(pixel[0]), round(pixel[1])
    heatmap = make_peaked_heatmap(mask, (x, y))
    if object_mask is not None:
        object_mask = _validate_mask(observation, object_mask, "object_mask")
    return Result(Status.OK, "", heatmap, object_mask, (Region(0, "", (x, y), 1.0, mask),))


def _select_first_instance(
    observation: Observation, result: Result
) -> tuple[list[Region], FloatArray, Mask]:
    """Return the regions, the heatmap and the object mask of the first instance in `result`."""
    if not _has_trackable_part(result):
        raise InvalidRequest(f"a result with status {result.status.name} has no region to track")
    regions = _get_first_instance_regions(result)
    object_mask = parts_mask = np.logical_or.reduce(
        [_validate_mask(observation, region.mask, "Region.mask") for region in regions]
    )
    if result.object_mask is not None:
        object_mask = select_components(result.object_mask | parts_mask, parts_mask)
    other_masks = [region.mask for region in result.regions if region not in regions]
    if touching_masks := [mask for mask in other_masks if (mask & object_mask).any()]:
        # `result.object_mask` covers every instance, so each pixel goes to the nearest one.
        own_px, other_px = (
            cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
            for mask in (parts_mask, np.logical_or.reduce(touching_masks))
        )
        object_mask = object_mask & (own_px <= other_px)
    heatmap = parts_mask if result.heatmap is None else result.heatmap * object_mask
    return regions, heatmap.astype(np.float32), object_mask


def _make_frame(observation: Observation, settings: Settings, time_s: float) -> RgbdFrame:
    depth_m = observation.depth_m if settings.range_source == "depth" else None
    return RgbdFrame(observation.rgb, depth_m, settings.max_depth, time_s)


def _compute_interval(previous_stamp_s: float | None, stamp_s: float | None) -> float | None:
    """Return the seconds between two frames, or None if a stamp is missing or repeated."""
    if previous_stamp_s is None or stamp_s is None or stamp_s == previous_stamp_s:
        return None
    if stamp_s < previous_stamp_s:
        return _CLOCK_JUMP_INTERVAL_S
    return max(stamp_s - previous_stamp_s, _MIN_INTERVAL_S)


def _validate_stamp(stamp_s: float | None) -> float | None:
    if stamp_s is not None and not math.isfinite(stamp_s):
        raise BadInput(f"stamp_s must be a finite time in seconds, not {stamp_s}")
    return stamp_s


def _validate_mask(observation: Observation, values: ArrayLike, name: str) -> Mask:
    mask = np.ascontiguousarray(np.asarray(values) != 0)
    if mask.shape != observation.rgb.shape[:2]:
        raise BadInput(f"{name} must have the shape {observation.rgb.shape[:2]}, not {mask.shape}")
    if not mask.any():
        raise BadInput(f"{name} has no pixel set, so there is no region to track")
    return mask


def _validate_pose(camera_pose: ArrayLike | None) -> FloatArray | None:
    return None if camera_pose is None else validate_transform("camera_pose", camera_pose)

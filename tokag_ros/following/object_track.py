"""The state machine that keeps one object instance through occlusion, gaps and distractors.

Each frame runs predict, associate and update. Every candidate, whichever generator or model
proposed it, is accepted or rejected by `ObjectTrack._is_within_gate`.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.following import association, reacquisition
from tokag_ros.following.association import Distractor, MotionModel
from tokag_ros.following.camera_motion import CameraMotionEstimator, MotionSource
from tokag_ros.following.motion import (
    RgbdFrame,
    invert_warp,
    make_translation,
)
from tokag_ros.following.reacquisition import (
    Surroundings,
    TemplateMatch,
    find_matches,
    is_position_empty,
    rotate_and_scale_warp,
)
from tokag_ros.following.template import AffineTemplateTracker, TrackMeasurement, TrackState
from tokag_ros.geometry import Camera


@dataclass(frozen=True)
class ObjectTrackParameters:
    """Tuned on the scenes of test/moving_scenes.py and test/occlusion_scenes.py.

    A size is the square root of the object's area in the image.
    """

    min_gap_s: float = 0.15  # a longer interval between frames makes the track UNCERTAIN
    assumed_gap_s: float = 1.0  # for a gap that the images reveal and no stamp measures
    distractor_search_period_s: float = 0.33
    min_empty_duration_s: float = 0.12  # before the track becomes MISSING
    max_stationary_sizes_per_s: float = 0.3
    max_local_radius_sizes: float = 3.0
    distractor_radius_sizes: float = 0.3
    min_distractor_score: float = 0.6
    min_distinct_score: float = 0.75  # a distractor above it cannot fade out within one frame
    min_keyframe_color_fraction: float = 0.8
    min_surroundings_similarity: float = 0.5
    min_identifying_similarity: float = 0.9  # if there are distractors
    min_hiding_fraction: float = 0.4  # of the predicted mask, behind something nearer
    max_distractor_count: int = 8
    max_weak_count: int = 2  # matches below min_distinct_score that one search refines
    same_object_radius_sizes: float = 0.7  # detections that are nearer together are one object
    min_distinct_offset_px: float = 3  # a nearer match also covers the predicted position


PARAMETERS = ObjectTrackParameters()
_MAX_MATCH_COUNT = PARAMETERS.max_distractor_count + 1


class Candidate(NamedTuple):
    """A measurement that may be the object, and the template that produced it."""

    template: AffineTemplateTracker
    measurement: TrackMeasurement
    is_continuation: bool = False  # tracked from the previous frame, and not detected

    @property
    def center_xy(self) -> FloatArray:
        return self.template.get_center(self.measurement.warp)


class _Search(NamedTuple):
    """One frame's search for a lost object."""

    is_local: bool
    uses_initial_template: bool
    degrees: float
    scale: float


_SEARCH_SEQUENCE = [
    _Search(is_local, uses_initial_template, degrees, scale)
    for degrees, scale in reacquisition.PARAMETERS.search_variations
    for is_local, uses_initial_template in ((False, False), (True, False), (False, True))
]


class ObjectTrack:
    """Tracks the instance in `mask` [H, W], and the identical objects around it."""

    def __init__(self, frame: RgbdFrame, mask: Mask, camera_pose: FloatArray | None) -> None:
        self.template = AffineTemplateTracker(frame, mask)
        self.template.initialize_depth(frame)
        self.state = TrackState.TRACKING
        self.warp = self.template.warp  # measured, or moved with the camera since then
        self.last_tracked_s = frame.time_s
        self.is_continuous = True  # no gap precedes the latest frame
        self._initial_template = copy.deepcopy(self.template)
        self._frame, self._camera_motion = frame, CameraMotionEstimator(frame, camera_pose)
        self._motion = MotionModel(self.center_xy)
        self._distractors: list[Distractor] = []
        self._is_localized = True  # the camera's motion since the last measurement is known
        self._has_registration_failed = False  # in the latest frame
        self._needs_registration = False  # a failed registration is why it is not localized
        self._is_unoccluded = True
        self._empty_since_s: float | None = None
        self._searches = itertools.cycle(_SEARCH_SEQUENCE)
        self._detect_distractors()
        # In the last frame that showed all of the object, and in the last that showed it at all:
        self._surroundings = (self._sample_surroundings(),) * 2

    @property
    def center_xy(self) -> FloatArray:
        return self.template.get_center(self.warp)

    @property
    def size_px(self) -> float:
        return self.template.get_size_px(self.warp)

    @property
    def initial_size_px(self) -> float:
        """The size in the first frame, scaled to the present range if depth has measured that."""
        initial, model = self._initial_template, self.template.depth_model
        if initial.depth_model is None or model is None:
            return self.size_px
        ratio = initial.depth_model.target_range_m / model.predict_range(self.warp)
        return initial.get_size_px(initial.warp) * ratio

    @property
    def position_uncertainty_px(self) -> float:
        return self._motion.position_uncertainty_px if self._is_localized else math.inf

    def track_frame(
        self, frame: RgbdFrame, camera_pose: FloatArray | None, *, has_stamp: bool
    ) -> None:
        """Advance to `frame`. Call `finish_frame` once the parts have been tracked in it too."""
        interval_s, self._frame = frame.time_s - self._frame.time_s, frame
        was_tracking = self.state is TrackState.TRACKING
        self._predict_state(interval_s, camera_pose, has_stamp=has_stamp)
        candidates = self._generate_candidates(was_tracking=was_tracking)
        if not self._associate_candidates(candidates):
            self._update_lost_state()
        elif frame.time_s >= self._next_distractor_search_s:
            self._detect_distractors()

    def finish_frame(self, camera: Camera | None) -> None:
        model = self.template.depth_model
        self._camera_motion.finish_frame(
            np.array([self.center_xy, *(other.center_xy for other in self._distractors)]),
            self.size_px,
            model.predict_range(self.warp) if model else None,
            camera,
            is_measured=self._motion.unmeasured_s == 0,
            is_keyframe=self.state is TrackState.TRACKING and self._is_unoccluded,
        )

    def update_from_part(self, warp: FloatArray) -> bool:
        """Move the lost object to the `warp` that a tracked part implies, if that is plausible."""
        center_xy = self.template.get_center(warp)
        if not self.is_continuous or self._associate(center_xy, min_ratio=1) != [self._motion]:
            return False
        self._motion.update_position(center_xy)
        self.warp, self.state, self._empty_since_s = warp, TrackState.OCCLUDED, None
        return True

    def propose_template(self, template: AffineTemplateTracker, source_warp: FloatArray) -> bool:
        """Switch to `template`, made when the track had `source_warp`, if it passes the gate."""
        warps = [self.warp @ invert_warp(source_warp) @ template.warp]
        if self.state is not TrackState.TRACKING:
            warps = [match.warp for match in find_matches(template, self._frame, warps[0], 1, 1.0)]
        for warp in warps:
            measurement, model = template.redetect_template(self._frame, warp), template.depth_model
            if model is not None and measurement.depth is not None:
                occluded_mask = measurement.depth.occluded_mask
                if not model.is_new_view(self._frame, warp, occluded_mask):
                    continue
                template.depth_model = None  # rebuilt from this frame if the gate passes
                measurement = template.redetect_template(self._frame, warp)
            candidate = Candidate(template, measurement)
            if self._is_within_gate(candidate):
                self._update_track(candidate)
                return True
        return False

    # Predict

    def _predict_state(
        self, interval_s: float, camera_pose: FloatArray | None, *, has_stamp: bool
    ) -> None:
        """Move all objects with the camera, widen their uncertainty, and detect a gap."""
        motion = self._camera_motion.estimate_motion(self._frame, camera_pose)
        self.warp = motion.warp @ self.warp
        for model in self._models:
            model.predict_position(motion, self._frame)
            model.advance_time(interval_s)
        if motion.is_relocalized:
            self._is_localized |= self._needs_registration
            self._motion.position_uncertainty_px = min(
                self._motion.position_uncertainty_px,
                motion.drift_ratio * math.dist(self.center_xy, self._last_center_xy),
            )

        matches = [self._match_distractor(distractor) for distractor in self._distractors]
        self._has_registration_failed = motion.source is MotionSource.FAILED
        has_gap = interval_s > PARAMETERS.min_gap_s
        if not has_stamp and (
            self._has_registration_failed
            or any(map(self._has_vanished, self._distractors, matches))
        ):
            has_gap = True
            for model in self._models:
                model.advance_time(PARAMETERS.assumed_gap_s)
        self.is_continuous = not has_gap
        if has_gap and self.state is not TrackState.MISSING:
            self.state = TrackState.UNCERTAIN
        if has_gap and not motion.is_measured:
            self._reset_localization()
        if self.state is TrackState.UNCERTAIN or not self._is_localized:
            self._match_layout()
        self._update_distractors(matches)

    def _reset_localization(self) -> None:
        if self._is_localized:
            self._is_localized, self._needs_registration = False, self._has_registration_failed

    def _match_layout(self) -> None:
        """Relocalize all objects if their arrangement identifies them."""
        if not self._distractors:
            return
        template, frame = self.template, self._frame
        matches = find_matches(template, frame, self._search_warp, _MAX_MATCH_COUNT)
        detections_xy = [
            match.center_xy
            for match in matches
            if match.score > PARAMETERS.min_distractor_score
            and template.has_matching_colors(frame, match.warp)
        ]
        layout = association.match_layout(
            self._models, np.array(detections_xy), self.size_px, frame
        )
        if layout is None:
            return
        if layout.is_unique:
            self.warp = make_translation(layout.translation_xy) @ self.warp
            self._is_localized = True
            for model in self._models:
                model.center_xy = model.center_xy + layout.translation_xy
                model.unmeasured_s = model.max_interval_s = model.position_uncertainty_px = 0.0
        elif math.hypot(*layout.translation_xy) > self.size_px / 2:
            self._reset_localization()

    # Candidate generators

    def _generate_candidates(self, *, was_tracking: bool) -> Iterator[Candidate]:
        """Yield measurements that may be the object. Each costs about 2 ms."""
        template, frame = self.template, self._frame
        if was_tracking:
            self._searches = itertools.cycle(_SEARCH_SEQUENCE)
            predicted_warp = self.warp
            if self.is_continuous:
                predicted_warp = (
                    make_translation(self._motion.predicted_displacement_xy) @ self.warp
                )
            measurement = template.track_template(frame, predicted_warp)
            if not measurement.is_confident:  # it may have moved beyond the range of optical flow
                yield from self._measure_matches(
                    template, find_matches(template, frame, self.warp, 1, 1.0)
                )
            candidate = Candidate(template, measurement, is_continuation=True)
            yield candidate
            if self.is_continuous and self._is_within_gate(candidate):
                return
        yield from self._search_object(next(self._searches))

    def _search_object(self, search: _Search, local_count: int = 1) -> Iterator[Candidate]:
        template, warp, frame = self.template, self._search_warp, self._frame
        if search.uses_initial_template:  # the latest template may show another side
            template = self._initial_template
            warp = template.warp
        warp = rotate_and_scale_warp(warp, template.get_center(warp), search.degrees, search.scale)
        if search.is_local and frame.contains_points(self.center_xy):
            radius_sizes = self._motion.get_gate_radius(self.size_px) / self.size_px
            radius_sizes = min(radius_sizes, PARAMETERS.max_local_radius_sizes)
            matches = find_matches(template, frame, warp, local_count, radius_sizes, is_masked=True)
            # A low-contrast object has no correlation peak, but its contour may still fit.
            min_offset_px = PARAMETERS.min_distinct_offset_px
            if all(math.dist(match.center_xy, self.center_xy) > min_offset_px for match in matches):
                matches.append(TemplateMatch(self.warp, self.center_xy, 0.0))
        else:
            matches = find_matches(template, frame, warp, _MAX_MATCH_COUNT)
        return self._measure_matches(template, matches)

    def _measure_matches(
        self, template: AffineTemplateTracker, matches: Sequence[TemplateMatch]
    ) -> Iterator[Candidate]:
        """Refine the best matches, except those at an object that this frame has measured."""
        measured_xy = [model.center_xy for model in self._models if model.unmeasured_s == 0]
        if self.state is not TrackState.TRACKING and self._motion.unmeasured_s == 0:
            measured_xy = measured_xy[1:]
        radius_px = PARAMETERS.same_object_radius_sizes * self.size_px
        unexplained = [
            match
            for match in matches
            if all(math.dist(match.center_xy, other_xy) > radius_px for other_xy in measured_xy)
        ]
        for index, match in enumerate(unexplained):
            if index >= PARAMETERS.max_weak_count and match.score < PARAMETERS.min_distinct_score:
                break
            if template.has_matching_colors(self._frame, match.warp):
                yield Candidate(template, template.redetect_template(self._frame, match.warp))

    # Associate

    def _is_within_gate(self, candidate: Candidate) -> bool:
        """Return whether `candidate` matches the object in appearance, depth and identity.

        Identity follows from position. If the camera's motion is unknown, it follows from the
        surroundings, provided that they have texture. Only a continuation gets lower thresholds.
        """
        measurement, center_xy = candidate.measurement, candidate.center_xy
        needs_surroundings = (
            not self._is_localized
            and self._needs_registration
            and self._surroundings[0].is_textured
        )
        is_continuation = candidate.is_continuation and (self._is_localized or needs_surroundings)
        if not measurement.is_within_gate(
            TrackState.TRACKING if is_continuation else TrackState.OCCLUDED
        ):
            return False
        if needs_surroundings:
            observed = Surroundings(candidate.template, self._frame, measurement.warp)
            similarity = max(known.compute_similarity(observed) for known in self._surroundings)
            return similarity > PARAMETERS.min_surroundings_similarity and (
                not self._distractors or similarity > PARAMETERS.min_identifying_similarity
            )
        if self.state is TrackState.TRACKING:
            return self._associate(center_xy, min_ratio=1) == [self._motion]
        # A detection off the predicted path may be a distractor that was never detected.
        is_maneuver = self._is_localized and self._motion.is_maneuver(center_xy, self.size_px)
        return (
            self._associate(center_xy) == [self._motion]
            and not self._camera_motion.is_other_object(center_xy, self.size_px)
            and not (
                is_maneuver
                and (self._is_position_occluded() or self._has_likelier_match(center_xy))
            )
        )

    def _is_position_occluded(self) -> bool:
        """Whether depth shows something in front of the predicted position."""
        model, mask = self.template.depth_model, self.template.mask
        warp = make_translation(self._motion.predicted_displacement_xy) @ self.warp
        return model is not None and bool(
            model.find_foreground(self._frame, warp, mask.shape)[mask].mean()
            > PARAMETERS.min_hiding_fraction
        )

    def _has_likelier_match(self, center_xy: FloatArray) -> bool:
        """Whether a match at any rotation and scale is nearer to the path than `center_xy`.

        It needs only the thresholds of a continuation, so that noise cannot decide between two.
        """
        motion, size_px, frame = self._motion, self.size_px, self._frame
        likelihood = motion.compute_likelihood(center_xy, size_px, frame)
        return any(
            candidate.measurement.is_within_gate(TrackState.TRACKING)
            and math.dist(candidate.center_xy, center_xy) > size_px
            and motion.compute_likelihood(candidate.center_xy, size_px, frame) > likelihood
            and motion in self._associate(candidate.center_xy)
            for variation in dict.fromkeys(reacquisition.PARAMETERS.search_variations)
            for candidate in self._search_object(_Search(True, False, *variation), local_count=2)
        )

    def _associate(
        self, pixel_xy: FloatArray, min_ratio: float = association.PARAMETERS.min_likelihood_ratio
    ) -> list[MotionModel]:
        """Return the objects that a detection at `pixel_xy` may be."""
        if not self._is_localized and self._distractors:
            return self._models
        return association.associate_detection(
            pixel_xy, self._models, self.size_px, self._frame, min_ratio
        )

    def _associate_candidates(self, candidates: Iterable[Candidate]) -> bool:
        """Update the track if exactly one object passes the gate, and return whether one did."""
        accepted: list[Candidate] = []
        rejected_xy = []
        for candidate in candidates:
            center_xy = candidate.center_xy
            if any(math.dist(center_xy, other.center_xy) < self.size_px for other in accepted):
                continue
            if self._is_within_gate(candidate):
                accepted.append(candidate)
            elif candidate.measurement.is_confident:
                rejected_xy.append(center_xy)
        if len(accepted) > 1 and self.state is not TrackState.TRACKING:
            likelihoods = np.array(
                [
                    self._motion.compute_likelihood(candidate.center_xy, self.size_px, self._frame)
                    for candidate in accepted
                ]
            )
            threshold = likelihoods.max() / association.PARAMETERS.min_likelihood_ratio
            accepted = list(itertools.compress(accepted, likelihoods >= threshold))
            if len(accepted) > 1:
                for candidate in accepted:
                    self._add_distractor(candidate.center_xy, is_confirmed=False)
                accepted = []
        if accepted:
            self._update_track(accepted[0])
        for center_xy in rejected_xy:
            self._assign_to_distractor(center_xy)
        return bool(accepted)

    # Update

    def _update_track(self, candidate: Candidate) -> None:
        template, measurement = candidate.template, candidate.measurement
        self.template = copy.deepcopy(template) if template is self._initial_template else template
        self.template.update_models(measurement)
        if self.template.depth_model is None:
            self.template.initialize_depth(self._frame)
        self._motion.update_position(candidate.center_xy)
        self.state, self.warp = TrackState.TRACKING, measurement.warp
        self.last_tracked_s, self._empty_since_s = self._frame.time_s, None
        self._is_localized = True
        self._is_unoccluded = measurement.color_fraction > PARAMETERS.min_keyframe_color_fraction
        latest = self._sample_surroundings()
        self._surroundings = latest if self._is_unoccluded else self._surroundings[0], latest
        for distractor in self._distractors:
            distractor.is_confirmed = True

    def _sample_surroundings(self) -> Surroundings:
        distractors_xy = [distractor.center_xy for distractor in self._distractors]
        return Surroundings(self.template, self._frame, self.warp, distractors_xy)

    def _update_lost_state(self) -> None:
        if self._has_registration_failed:
            self._reset_localization()
        if self.state is TrackState.TRACKING:
            self.state = TrackState.OCCLUDED
        if self.state is TrackState.MISSING:
            return
        speed_sizes_per_s = math.hypot(*self._motion.velocity_xy) / self.size_px
        if not (
            speed_sizes_per_s < PARAMETERS.max_stationary_sizes_per_s
            and self._is_localized
            and self._frame.contains_points(self.center_xy)
            and is_position_empty(self.template, self._frame, self.warp)
        ):
            self._empty_since_s = None
        elif self._empty_since_s is None:
            self._empty_since_s = self._frame.time_s
        elif self._frame.time_s - self._empty_since_s >= PARAMETERS.min_empty_duration_s:
            self.state, self._motion.is_unconstrained = TrackState.MISSING, True
            self._searches = itertools.cycle(_SEARCH_SEQUENCE)
            self._distractors = [other for other in self._distractors if other.is_confirmed]

    # Distractors

    def _detect_distractors(self) -> None:
        """Search the frame in which the object is tracked for other objects that match it."""
        self._next_distractor_search_s = self._frame.time_s + PARAMETERS.distractor_search_period_s
        matches = find_matches(self.template, self._frame, self.warp, _MAX_MATCH_COUNT)
        for candidate in self._measure_matches(self.template, matches):
            if candidate.measurement.is_confident:
                self._assign_to_distractor(candidate.center_xy)

    def _match_distractor(self, distractor: Distractor) -> TemplateMatch | None:
        center_xy = distractor.center_xy
        if distractor.match_score and distractor.max_interval_s <= PARAMETERS.min_gap_s:
            center_xy = center_xy + distractor.predicted_displacement_xy
        if not self._frame.contains_points(center_xy):
            return None
        warp = self._search_warp
        warp = make_translation(center_xy - self.template.get_center(warp)) @ warp
        radius_sizes = PARAMETERS.distractor_radius_sizes
        return next(iter(find_matches(self.template, self._frame, warp, 1, radius_sizes)), None)

    def _has_vanished(self, distractor: Distractor, match: TemplateMatch | None) -> bool:
        """Whether `distractor` disappeared between two frames, with no occluder in depth."""
        if (
            (match is not None and match.score > PARAMETERS.min_distractor_score)
            or distractor.match_score < PARAMETERS.min_distinct_score
            or not self._frame.contains_points(distractor.center_xy, self.size_px / 2)
        ):
            return False
        model, mask = self.template.depth_model, self.template.mask
        warp = make_translation(distractor.center_xy - self.center_xy) @ self.warp
        return model is None or not model.find_foreground(self._frame, warp, mask.shape).any()

    def _update_distractors(self, matches: Sequence[TemplateMatch | None]) -> None:
        for distractor, match in zip(self._distractors, matches, strict=True):
            is_continuous = distractor.match_score > 0 and self.is_continuous
            min_ratio = 1 if is_continuous else association.PARAMETERS.min_likelihood_ratio
            distractor.match_score = 0.0
            if (
                match is not None
                and match.score > PARAMETERS.min_distractor_score
                and not self._is_unidentifiable(distractor)
                and self._associate(match.center_xy, min_ratio) == [distractor]
            ):
                distractor.update_position(match.center_xy)
                distractor.match_score = match.score

    def _assign_to_distractor(self, center_xy: FloatArray) -> None:
        """Record a confident detection that the gate did not give to the object."""
        is_tracking = self.state is TrackState.TRACKING
        radius_px = PARAMETERS.same_object_radius_sizes * self.size_px
        if is_tracking and math.dist(center_xy, self.center_xy) < radius_px:
            return
        models = self._associate(center_xy)
        is_other_object = is_tracking or (
            self._is_localized and self._camera_motion.is_other_object(center_xy, self.size_px)
        )
        if self._motion in models and not is_other_object:
            return
        if distractors := [model for model in models if isinstance(model, Distractor)]:
            nearest = min(distractors, key=lambda other: math.dist(other.center_xy, center_xy))
            if self._is_unidentifiable(nearest):
                return
            if nearest.unmeasured_s or math.dist(nearest.center_xy, center_xy) < self.size_px / 2:
                nearest.update_position(center_xy)
                nearest.match_score = PARAMETERS.min_distinct_score
                return
        if self._is_localized:
            is_in_view = bool(self._frame.contains_points(self.center_xy))
            self._add_distractor(center_xy, is_confirmed=is_other_object or not is_in_view)

    def _is_unidentifiable(self, distractor: Distractor) -> bool:
        """Whether it moved through a gap, so that a detection on its path may be a new object."""
        distance_px = math.hypot(*distractor.predicted_displacement_xy)
        return self.state is TrackState.UNCERTAIN and distance_px > self.size_px

    def _add_distractor(self, center_xy: FloatArray, *, is_confirmed: bool) -> None:
        score = PARAMETERS.min_distinct_score
        distractors = [
            *self._distractors,
            Distractor(center_xy, is_confirmed=is_confirmed, match_score=score),
        ]
        distractors.sort(key=lambda distractor: distractor.unmeasured_s)
        self._distractors = distractors[: PARAMETERS.max_distractor_count]

    @property
    def _models(self) -> list[MotionModel]:
        return [self._motion, *self._distractors]

    @property
    def _last_center_xy(self) -> FloatArray:
        return self.template.get_center(self.template.warp)

    @property
    def _search_warp(self) -> FloatArray:
        """The predicted warp, or the last measured one, since extrapolation off-image distorts."""
        return self.warp if self._frame.contains_points(self.center_xy) else self.template.warp

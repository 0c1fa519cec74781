"""Data association: which of several identical objects a detection belongs to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokag_ros.arrays import FloatArray
from tokag_ros.following.camera_motion import CameraMotion
from tokag_ros.following.motion import ImagePyramid, transform_points


@dataclass(frozen=True)
class AssociationParameters:
    """Tuned on seeds 0 to 999 of test/occlusion_scenes.py.

    A size is the square root of the object's area in the image.
    """

    position_sigma_sizes: float = 0.25
    maneuver_probability: float = 0.1  # that an object leaves its predicted path
    maneuver_sigma_sizes: float = 0.2
    maneuver_sizes_per_s: float = 1.5  # added to that sigma, per second between frames
    path_sigma_ratio: float = 0.12  # of the predicted path's length
    max_speed_ratio: float = 1.5  # an unobserved object may stop, or speed up by this factor
    max_extrapolation_s: float = 2.0
    gate_sigmas: float = 2.5
    min_likelihood_ratio: float = 10.0  # over every other object, to reacquire
    velocity_gain: float = 0.5
    layout_tolerance_sizes: float = 0.35


PARAMETERS = AssociationParameters()


@dataclass(eq=False)
class MotionModel:
    """An object's last measured position, moved with the camera, and its uncertainty since."""

    center_xy: FloatArray
    velocity_xy: FloatArray = field(default_factory=lambda: np.zeros(2))  # px/s, minus the camera's
    unmeasured_s: float = 0.0
    max_interval_s: float = 0.0  # between frames, since the last measurement
    position_uncertainty_px: float = 0.0  # from errors in the camera motion
    is_unconstrained: bool = False  # it has left `center_xy` in an unknown direction

    @property
    def predicted_displacement_xy(self) -> FloatArray:
        return self.velocity_xy * min(self.unmeasured_s, PARAMETERS.max_extrapolation_s)

    def predict_position(self, motion: CameraMotion, frame: ImagePyramid) -> None:
        center_xy = transform_points(motion.warp, self.center_xy)
        distance_px = min(math.dist(center_xy, self.center_xy), frame.size[0] / 2)
        self.center_xy = center_xy
        self.position_uncertainty_px += motion.drift_ratio * distance_px

    def advance_time(self, interval_s: float) -> None:
        self.unmeasured_s += interval_s
        self.max_interval_s = max(self.max_interval_s, interval_s)

    def update_position(self, center_xy: FloatArray) -> None:
        if self.is_unconstrained:
            self.velocity_xy = np.zeros(2)
        elif self.unmeasured_s > 0:
            velocity_xy = (center_xy - self.center_xy) / self.unmeasured_s
            gain = PARAMETERS.velocity_gain
            self.velocity_xy = self.velocity_xy + gain * (velocity_xy - self.velocity_xy)
        self.center_xy, self.is_unconstrained = center_xy, False
        self.unmeasured_s = self.max_interval_s = self.position_uncertainty_px = 0.0

    def get_gate_radius(self, size_px: float) -> float:
        """Return the maximum plausible distance from the predicted path, in pixels."""
        if self.is_unconstrained:
            return math.inf
        return PARAMETERS.gate_sigmas * self._get_sigmas(size_px)[1]

    def compute_likelihood(
        self, pixel_xy: FloatArray, size_px: float, frame: ImagePyramid
    ) -> float:
        """Return the probability density per square pixel at `pixel_xy`; 0 outside the gate.

        It is uniform along the predicted path, and a mixture of two Gaussians across it.
        """
        if self.is_unconstrained:
            return 1 / math.prod(frame.size)
        distance_px, length_px = self._measure_path(pixel_xy)
        if distance_px > self.get_gate_radius(size_px):
            return 0.0
        weights = 1 - PARAMETERS.maneuver_probability, PARAMETERS.maneuver_probability
        return sum(
            weight
            * math.exp(-0.5 * (distance_px / sigma_px) ** 2)
            / (math.tau * sigma_px**2 + math.sqrt(math.tau) * sigma_px * length_px)
            for weight, sigma_px in zip(weights, self._get_sigmas(size_px), strict=True)
        )

    def is_maneuver(self, pixel_xy: FloatArray, size_px: float) -> bool:
        """Whether the object must have left its predicted path to reach `pixel_xy`."""
        radius_px = PARAMETERS.gate_sigmas * self._get_sigmas(size_px)[0]
        return not self.is_unconstrained and self._measure_path(pixel_xy)[0] > radius_px

    def _measure_path(self, pixel_xy: FloatArray) -> tuple[float, float]:
        """Return the distance of `pixel_xy` from the predicted path, and that path's length."""
        path_xy = PARAMETERS.max_speed_ratio * self.predicted_displacement_xy
        offset_xy, length_px = pixel_xy - self.center_xy, math.hypot(*path_xy)
        fraction = min(max(float(offset_xy @ path_xy) / (length_px**2 + 1e-9), 0), 1)
        return math.hypot(*(offset_xy - fraction * path_xy)), length_px

    def _get_sigmas(self, size_px: float) -> tuple[float, float]:
        """Return the standard deviations across the path, without and with a maneuver."""
        steady_px = math.hypot(
            PARAMETERS.position_sigma_sizes * size_px,
            PARAMETERS.path_sigma_ratio * math.hypot(*self.predicted_displacement_xy),
            self.position_uncertainty_px,
        )
        maneuver_sizes = (
            PARAMETERS.maneuver_sigma_sizes + PARAMETERS.maneuver_sizes_per_s * self.max_interval_s
        )
        return steady_px, steady_px + maneuver_sizes * size_px


@dataclass(eq=False)
class Distractor(MotionModel):
    """Another object that matches the tracked object's template."""

    is_confirmed: bool = True  # False: it appeared while the object was hidden, and may be it
    match_score: float = 0.0  # in the latest frame; 0 if it was not detected there


def associate_detection(
    pixel_xy: FloatArray,
    models: Sequence[MotionModel],
    size_px: float,
    frame: ImagePyramid,
    min_ratio: float = PARAMETERS.min_likelihood_ratio,
) -> list[MotionModel]:
    """Return the models whose likelihood at `pixel_xy` is within `min_ratio` of the highest.

    One model is a unique association, several are ambiguous, and none means a new object.
    """
    likelihoods = [model.compute_likelihood(pixel_xy, size_px, frame) for model in models]
    threshold = max(likelihoods) / min_ratio
    return [
        model
        for model, likelihood in zip(models, likelihoods, strict=True)
        if likelihood > 0 and likelihood >= threshold
    ]


class LayoutMatch(NamedTuple):
    translation_xy: FloatArray
    is_unique: bool  # it identifies the tracked object and every detection


def match_layout(
    models: Sequence[MotionModel], detections_xy: FloatArray, size_px: float, frame: ImagePyramid
) -> LayoutMatch | None:
    """Return the translation that maps several objects of `models` onto `detections_xy` [M, 2].

    A translation is consistent if every unmatched object left the image and every unmatched
    detection entered it. The one nearest to the predicted displacement of `models[0]` is chosen.
    An evenly spaced row of objects has several, so that none is unique.
    """
    if len(detections_xy) < 2:
        return None
    centers_xy = np.array([model.center_xy for model in models])
    translations = (detections_xy[:, None] - centers_xy).reshape(-1, 2)
    errors_px = np.linalg.norm(translations - models[0].predicted_displacement_xy, axis=1)
    best = None
    for translation in translations[errors_px.argsort()]:
        distances_px = np.linalg.norm((centers_xy + translation)[:, None] - detections_xy, axis=2)
        is_pair = distances_px < PARAMETERS.layout_tolerance_sizes * size_px
        has_left = ~frame.contains_points(centers_xy + translation, size_px / 2)
        has_entered = ~frame.contains_points(detections_xy - translation, size_px / 2)
        is_matched, is_explained = is_pair.any(axis=1), is_pair.any(axis=0)
        if not ((is_matched | has_left).all() and (is_explained | has_entered).all()):
            continue
        if best is None:
            if is_explained.sum() < 2:
                return None
            best = LayoutMatch(translation, bool(is_matched[0] and is_explained.all()))
        elif is_explained.sum() > 1 and math.dist(translation, best.translation_xy) > size_px:
            return best._replace(is_unique=False)
    return best

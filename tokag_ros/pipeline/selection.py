"""Applies an `ObjectReference`'s modifiers, colours and selector to candidate instances."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import Mask, RgbImage
from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.observation import Box, Observation
from tokag_ros.core.settings import Settings
from tokag_ros.pipeline.object_reference import SIDES_XY, ColorAttribute, ObjectReference, Ordering
from tokag_ros.pipeline.phrase_grammar import find_distinguishing_words
from tokag_ros.pipeline.presence import REFERENCE_NAMES
from tokag_ros.pipeline.types import InstanceCrop

BACKGROUND_GREY = np.uint8(128)  # replaces the pixels that are hidden from a model
# Ranges of hue in degrees, saturation and value. Like the colour terms, they overlap.
COLOR_RANGES = {
    "red": ((-28, 22), (0.4, 1), (0.15, 1)),
    "orange": ((8, 42), (0.4, 1), (0.45, 1)),
    "yellow": ((36, 72), (0.25, 1), (0.45, 1)),
    "green": ((62, 188), (0.14, 1), (0.1, 1)),
    "turquoise": ((150, 200), (0.2, 1), (0.2, 1)),
    "blue": ((172, 262), (0.28, 1), (0.06, 1)),
    "purple": ((252, 328), (0.2, 1), (0.15, 1)),
    "pink": ((-62, 15), (0.14, 0.75), (0.55, 1)),
    "brown": ((0, 48), (0.2, 1), (0.1, 0.7)),
    "white": ((0, 360), (0, 0.28), (0.55, 1)),
    "grey": ((0, 360), (0, 0.25), (0.18, 0.8)),
    "black": ((0, 360), (0, 1), (0, 0.25)),
}
# The range of HSV value that each shade adds to its colour: a half of the scale, with overlap.
SHADE_RANGES = {"": (0, 1), "dark": (0, 0.55), "light": (0.45, 1)}

_HORIZONTAL = (Ordering.LEFT, Ordering.RIGHT, Ordering.MIDDLE)
_VERTICAL = (Ordering.TOP, Ordering.BOTTOM)
_CORNERS = (Ordering.TOP_LEFT, Ordering.TOP_RIGHT, Ordering.BOTTOM_LEFT, Ordering.BOTTOM_RIGHT)
_ASCENDING = (Ordering.LEFT, Ordering.TOP, Ordering.NEAREST, Ordering.SMALLEST, Ordering.SHORTEST)
_SELECTION_ADVICE = "Select the instance by colour or by another position, or give a roi."

# Maps N images and T object names to logits [N, T].
ScoreImages = Callable[[Sequence[NDArray[np.uint8]], Sequence[str]], NDArray[np.float32]]


@dataclass(frozen=True)
class SelectionParameters:
    """The values were chosen on the tuning split of benchmarks/tabletop.

    A word's gain is the change of SigLIP's logit when the word is added to the text.
    """

    min_modifier_gain: float = -2.0
    min_gain_margin: float = 3.0  # best instance's gain minus the next one's; noise reaches 2.5
    min_color_logit: float = 0.5
    max_negated_color_logit: float = -1.5  # colour logit up to which an instance lacks the colour
    reference_color_fraction: float = 0.2  # pixel fraction at which the pixel logit is 0
    min_obvious_color_fraction: float = 0.4  # its pixel logit is twice `min_color_logit`
    color_fraction_weight: float = 1.5  # logits per unit of the log pixel fraction
    color_fraction_logit_range: tuple[float, float] = (-3.0, 1.5)
    max_side_distance: float = 0.6  # fraction of the roi from the named side: half, plus tolerance


_PARAMETERS = SelectionParameters()


@dataclass(frozen=True, eq=False)
class VerifiedCandidate:
    """A candidate that was not rejected. Unless `is_certain`, it may or may not be an instance."""

    instance: InstanceCrop
    is_certain: bool


@dataclass(frozen=True, eq=False)
class InstanceSelector:
    score_images: ScoreImages
    segment_instance: Callable[[InstanceCrop], InstanceCrop]
    settings: Settings

    def filter_by_modifiers(
        self, instances: list[InstanceCrop], reference: ObjectReference
    ) -> list[InstanceCrop]:
        """Keep the instances that match the name's modifiers, such as "coffee" in "coffee mug"."""
        # The presence logit has already compared the name with each of REFERENCE_NAMES.
        if not instances or reference.head_noun in (reference.name, *REFERENCE_NAMES):
            return instances
        gains = self._compute_modifier_gains(instances, reference)
        return list(itertools.compress(instances, gains >= _PARAMETERS.min_modifier_gain))

    def select_by_modifier(
        self, instances: list[InstanceCrop], reference: ObjectReference
    ) -> list[InstanceCrop]:
        """Return the instance that a word such as "empty" or "10 mm" selects, or all without one.

        Raises `StatusError` if SigLIP does not separate that instance from the others.
        """
        words = find_distinguishing_words(reference.name)
        if not words or len(instances) < 2:
            return instances
        gains = self._compute_modifier_gains(instances, reference)
        second_gain, best_gain = np.sort(gains)[-2:]
        if best_gain - second_gain < _PARAMETERS.min_gain_margin:
            message = (
                f"Cannot determine which of {len(instances)} candidates for "
                f"{reference.head_noun!r} matches {words[0]!r}. {_SELECTION_ADVICE}"
            )
            raise StatusError(Status.OBJECT_NOT_FOUND, message, object_score=instances[0].score)
        return [instances[gains.argmax()]]

    def filter_by_colors(
        self, instances: list[InstanceCrop], reference: ObjectReference
    ) -> list[InstanceCrop]:
        """Keep the instances that satisfy the colour attributes."""
        attributes, name = reference.attributes, reference.name
        if not attributes:
            return instances
        required = tuple(attribute for attribute in attributes if not attribute.is_negated)
        excluded = [ColorAttribute(item.color) for item in attributes if item.is_negated]
        matches = []
        for instance in map(self.segment_instance, instances):
            logits = (self._compute_color_logit(instance, name, (color,)) for color in excluded)
            if any(logit > _PARAMETERS.max_negated_color_logit for logit in logits):
                continue
            if not required or (
                self._compute_color_logit(instance, name, required) >= _PARAMETERS.min_color_logit
            ):
                matches.append(instance)
        return matches

    def apply_selector(
        self,
        instances: list[InstanceCrop],
        reference: ObjectReference,
        observation: Observation,
        verify: Callable[[InstanceCrop], VerifiedCandidate | None],
    ) -> InstanceCrop | None:
        """Return the instance that `reference.selector` selects, or None if there is no instance.

        `verify` returns None for a false detection, and is called only where that affects the
        result. Raises `StatusError` if such a candidate is uncertain, or the index is too high.
        """
        selector, caption = reference.selector, reference.caption
        assert selector
        ordering, verify = selector.ordering, functools.cache(verify)
        if ordering not in (*_HORIZONTAL, *_VERTICAL, *_CORNERS):
            instances = list(map(self.segment_instance, instances))
            # A false detection without depth must not disable the use of depth.
            if np.isnan(self._compute_depths_m(instances, observation)).any():
                instances = list(filter(verify, instances))
        keys = self._compute_sort_keys(instances, observation, ordering)
        order = np.argsort(keys if ordering in _ASCENDING else -keys)
        remaining = filter(None, (verify(instances[index]) for index in order))
        count = None if ordering is Ordering.MIDDLE else selector.index + 1
        candidates = list(itertools.islice(remaining, count))
        if not any(candidate.is_certain for candidate in itertools.chain(candidates, remaining)):
            return None
        if len(instances) > 1 and np.isnan(keys).any():
            message = (
                f"Cannot select the {ordering.value} of {len(instances)} candidates for "
                f"{caption!r} without depth on each. {_SELECTION_ADVICE}"
            )
            raise StatusError(Status.NO_DEPTH, message)

        uncertain = [candidate.instance for candidate in candidates if not candidate.is_certain]
        if uncertain:
            box_xyxy = tuple(round(coordinate) for coordinate in uncertain[0].box_xyxy)
            reason = f"the candidate in box xyxy={box_xyxy} may or may not be one"
        elif ordering is Ordering.MIDDLE and len(candidates) % 2 == 0:
            reason = f"{len(candidates)} were found, so none is in the middle"
        elif len(candidates) <= selector.index:
            reason = f"number {selector.index + 1} was requested, and {len(candidates)} found"
        elif (
            len(candidates) == 1
            and _is_on_opposite_side(candidates[0].instance, observation.roi, ordering)
            and len(list(filter(verify, instances))) == 1
        ):
            # The position then holds neither among instances nor in the image, so one was missed.
            reason = "only one was found, on the opposite side of the image"
        else:
            return candidates[len(candidates) // 2 if ordering is Ordering.MIDDLE else -1].instance
        message = f"Cannot select the {ordering.value} {caption!r}: {reason}. {_SELECTION_ADVICE}"
        raise StatusError(Status.OBJECT_NOT_FOUND, message, candidates[0].instance.score)

    def _compute_modifier_gains(
        self, instances: list[InstanceCrop], reference: ObjectReference
    ) -> NDArray[np.float32]:
        images = [instance.rgb for instance in instances]
        logits = self.score_images(images, [reference.name, reference.head_noun])
        return logits[:, 0] - logits[:, 1]

    def _compute_color_logit(
        self, instance: InstanceCrop, name: str, colors: tuple[ColorAttribute, ...]
    ) -> float:
        """Return a logit that `instance` has all of `colors`.

        It sums two cues: pixel values depend on the lighting, and SigLIP responds to a small area.
        """
        mask = instance.get_object_mask(self.settings.mask_threshold)
        fraction = min(
            compute_color_fraction(instance.rgb[mask], attribute.color, attribute.shade)
            for attribute in colors
        )
        log_ratio = math.log(fraction / _PARAMETERS.reference_color_fraction + 1e-9)
        min_logit, max_logit = _PARAMETERS.color_fraction_logit_range
        pixel_logit = min(max(_PARAMETERS.color_fraction_weight * log_ratio, min_logit), max_logit)
        masked_rgb = np.where(mask[..., None], instance.rgb, BACKGROUND_GREY)
        (logits,) = self.score_images([masked_rgb], [ObjectReference(name, colors).caption, name])
        return pixel_logit + float(logits[0] - logits[1])

    def _compute_sort_keys(
        self, instances: list[InstanceCrop], observation: Observation, ordering: Ordering
    ) -> NDArray[np.float64]:
        """Return [N] values of the quantity in `ordering`. Sizes are metric if all have depth."""
        boxes_xyxy = np.reshape([instance.box_xyxy for instance in instances], (-1, 4))
        left, top, right, bottom = boxes_xyxy.T
        if ordering in _HORIZONTAL:
            return np.asarray(left + right)
        if ordering in _VERTICAL:
            return np.asarray(top + bottom)
        if ordering in _CORNERS:
            sign_x, sign_y = SIDES_XY[ordering]
            return np.asarray(sign_x * (left + right) - sign_y * (top + bottom))
        depths_m = self._compute_depths_m(instances, observation)
        if ordering in (Ordering.NEAREST, Ordering.FARTHEST):
            return depths_m
        scales = 1.0 if np.isnan(depths_m).any() else depths_m
        if ordering in (Ordering.TALLEST, Ordering.SHORTEST):
            return np.asarray((bottom - top) * scales)
        threshold = self.settings.mask_threshold
        areas_px = [instance.get_object_mask(threshold).sum() for instance in instances]
        return np.asarray(np.sqrt(areas_px) * scales)

    def _compute_depths_m(
        self, instances: list[InstanceCrop], observation: Observation
    ) -> NDArray[np.float64]:
        """Return [N]: the median depth on each instance, or NaN if it has no valid depth."""
        medians_m = np.full(len(instances), np.nan)
        if observation.depth_m is None:
            return medians_m
        depth_m = observation.get_valid_depth_m(self.settings)
        for index, instance in enumerate(instances):
            mask = instance.get_object_mask(self.settings.mask_threshold)
            mask = observation.paste_crop(mask, instance.crop)
            is_on_object = cv2.resize(
                mask.view(np.uint8), depth_m.shape[::-1], interpolation=cv2.INTER_NEAREST
            )
            if (values_m := depth_m[(is_on_object > 0) & (depth_m > 0)]).size:
                medians_m[index] = np.median(values_m)
        return medians_m


def compute_color_fraction(pixels_rgb: NDArray[np.uint8], color: str, shade: str = "") -> float:
    """Return the fraction of `pixels_rgb` [N, 3] that has `color` in `shade`."""
    if not len(pixels_rgb):
        return 0.0
    (min_hue, max_hue), saturation_range, value_range = COLOR_RANGES[color]
    hsv = cv2.cvtColor(pixels_rgb[None].astype(np.float32) / 255, cv2.COLOR_RGB2HSV)
    hue, saturation, value = hsv[0].T
    is_inside = (hue - min_hue) % 360 <= max_hue - min_hue
    limits = (saturation, saturation_range), (value, value_range), (value, SHADE_RANGES[shade])
    for channel, (low, high) in limits:
        is_inside &= (low <= channel) & (channel <= high)
    return float(is_inside.mean())


def has_obvious_colors(rgb: RgbImage, mask: Mask, attributes: Sequence[ColorAttribute]) -> bool:
    """Return whether each of `attributes` covers much of `mask`, and none is negated."""
    return all(
        not item.is_negated
        and compute_color_fraction(rgb[mask], item.color, item.shade)
        >= _PARAMETERS.min_obvious_color_fraction
        for item in attributes
    )


def _is_on_opposite_side(instance: InstanceCrop, roi: Box, ordering: Ordering) -> bool:
    left, top, right, bottom = roi.normalize_box(instance.box_xyxy)
    center_x, center_y = (left + right) / 2, (top + bottom) / 2
    distances = {
        Ordering.LEFT: center_x,
        Ordering.RIGHT: 1 - center_x,
        Ordering.TOP: center_y,
        Ordering.BOTTOM: 1 - center_y,
    }
    return distances.get(ordering, 0.0) > _PARAMETERS.max_side_distance

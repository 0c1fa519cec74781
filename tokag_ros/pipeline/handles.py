"""Selects the handle of the requested door or drawer, among those of one piece of furniture."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2

from tokag_ros.core.errors import Status
from tokag_ros.core.observation import Observation
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.articulation import FrontKind
from tokag_ros.geometry.masks import get_component_at
from tokag_ros.pipeline.articulation import HANDLE_NOUNS, Front
from tokag_ros.pipeline.fusion import predict_body
from tokag_ros.pipeline.types import LocalizedInstance, PartPrediction


@dataclass(frozen=True)
class HandleParameters:
    """Chosen by hand, on the cabinets of benchmarks/closed_loop."""

    # Of the heatmap. The fusion sharpens it, so a second handle may have a twentieth of the peak.
    min_other_handle_value: float = 0.04
    max_other_handle_count: int = 4


_PARAMETERS = HandleParameters()


def select_handle(
    kind: FrontKind,
    prediction: PartPrediction,
    localize: Callable[[PartPrediction], LocalizedInstance],
    observation: Observation,
    settings: Settings,
) -> LocalizedInstance:
    """Return `localize` of `prediction`, or of a further peak that is on a front of `kind`."""
    localized = localize(prediction)
    if localized.status is not Status.OK:
        return localized
    crop = localized.instance.crop
    object_mask = localized.instance.get_object_mask(settings.mask_threshold)
    object_mask = observation.paste_crop(object_mask, crop)
    front = Front.from_region(localized.regions[0], object_mask, observation, settings)
    if front is None:
        return localized

    def localize_protrusion(peak_xy: tuple[int, int]) -> LocalizedInstance | None:
        mask = front.find_handle((crop.x + peak_xy[0], crop.y + peak_xy[1]))
        if mask is None or not (mask := mask[crop.slices]).any():
            return None
        centered = predict_body(prediction.hypothesis, mask)
        moved = localize(
            dataclasses.replace(
                prediction, heatmap=centered.heatmap, peak_xy=centered.peak_xy, mask=mask
            )
        )
        return moved if moved.status is Status.OK else None

    # A handle's shadow attracts the peak, and an instance mask often omits the handle itself.
    is_handle = not HANDLE_NOUNS.isdisjoint(prediction.hypothesis.name.split())
    if is_handle and not front.is_protruding(localized.regions[0]):
        localized = localize_protrusion(prediction.peak_xy) or localized
    if kind == "furniture":
        return localized
    if (found_kind := front.classify_handle(kind, localized.regions[0])) == kind:
        return localized

    # The instance is often the whole cabinet, with the handles of both its doors and its drawers.
    # A weak peak has an inexact mask, so the depth gives the handle's extent.
    for other in map(localize_protrusion, _generate_other_peaks(prediction)):
        if other and front.classify_handle(kind, other.regions[0]) == kind:
            return other
    if found_kind is None:
        return localized
    message = (
        f"The handle at pixel {localized.regions[0].pixel} is a {found_kind}'s, by its position on "
        f"its front, and no {kind}'s was found. Give a roi, or ask for the {found_kind}."
    )
    return dataclasses.replace(localized, status=Status.PART_NOT_FOUND, message=message)


def _generate_other_peaks(prediction: PartPrediction) -> Iterator[tuple[int, int]]:
    """Yield the pixel of the maximum in each further component of the heatmap, highest first."""
    heatmap, (x, y) = prediction.heatmap, prediction.peak_xy
    is_high = heatmap >= _PARAMETERS.min_other_handle_value
    for _ in range(_PARAMETERS.max_other_handle_count):
        is_high = is_high & ~get_component_at(is_high, (x, y))
        if not is_high.any():
            return
        x, y = cv2.minMaxLoc(heatmap * is_high)[3]
        yield x, y

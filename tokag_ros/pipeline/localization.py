"""Localization: from part predictions to ranked regions with poses, grasps and a status."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatMap, Mask
from tokag_ros.core.errors import Status
from tokag_ros.core.observation import Observation
from tokag_ros.core.request import Query
from tokag_ros.core.result import Region, Result, SourceMaps
from tokag_ros.core.settings import Settings
from tokag_ros.geometry import DepthCheck, DepthFailure
from tokag_ros.geometry.grasps import GraspSearch, compute_gripper_edges, find_grasps
from tokag_ros.geometry.masks import dilate_mask, normalize_peak
from tokag_ros.pipeline.articulation import get_front_kind
from tokag_ros.pipeline.handles import select_handle
from tokag_ros.pipeline.types import InstanceCrop, LocalizedInstance, PartPrediction

_STATUS_ORDER = (Status.OK, Status.NO_DEPTH, Status.PART_NOT_FOUND)
_NO_DEPTH = "Grasps need a depth image, with its calibration, and range_source set to depth."
_AVOIDED_NOT_FOUND = (
    "The {name!r} in avoid_parts was not found, so no grasp is known to leave it free: "
    "confidence={confidence:.3f}, min_confidence={minimum:g}. If it is occluded, move the camera."
)


@dataclass(frozen=True)
class LocalizationParameters:
    """All values were chosen by hand."""

    # Of the crop's longer side. A part's heatmap fades over 2.2% of it toward the instance mask's
    # boundary and is then blurred, which would leave a strip of the body around the part.
    part_margin_fraction: float = 0.04
    max_further_peak: float = 0.99  # in the heatmap, so that the first region has the maximum
    weak_naming_cue: float = -0.7  # below it, a refusal says that the part is ambiguous


_PARAMETERS = LocalizationParameters()


def localize_parts(
    instance: InstanceCrop,
    predictions: Sequence[PartPrediction],
    query: Query,
    observation: Observation,
    settings: Settings,
    avoided: Sequence[PartPrediction] = (),
) -> LocalizedInstance:
    """Return a region for each of `predictions`. Either all regions have a pose, or none has.

    `avoided` are the predictions for `query.avoid_parts`. The first region excludes them.
    """
    kind, (first, *others) = get_front_kind(query.object), predictions

    def localize(prediction: PartPrediction) -> LocalizedInstance:
        parts = [prediction, *others]
        return _localize_predictions(instance, parts, query, observation, settings, avoided)

    if kind is None:
        return localize(first)
    return select_handle(kind, first, localize, observation, settings)


def _localize_predictions(
    instance: InstanceCrop,
    predictions: Sequence[PartPrediction],
    query: Query,
    observation: Observation,
    settings: Settings,
    avoided: Sequence[PartPrediction],
) -> LocalizedInstance:
    crop = instance.crop
    if instance.mask is not None:  # the fusion may have found a part that the mask omits
        mask = np.any([instance.mask, *(prediction.mask for prediction in predictions)], axis=0)
        instance = dataclasses.replace(instance, mask=mask)
    # An avoided part keeps the pixels that it shares with another, unless it is the body.
    avoided = [
        _exclude_other_parts(item, predictions, instance) if item.hypothesis.is_body else item
        for item in avoided
    ]
    found = [item for item in avoided if item.confidence >= settings.min_confidence]
    predictions = [
        _exclude_other_parts(item, [*predictions, *([] if index else found)], instance)
        for index, item in enumerate(predictions)
    ]
    regions: list[Region] = []
    is_on_front = get_front_kind(query.object) is not None
    for part, prediction in zip(query.parts or ("",), predictions, strict=True):
        pixel = crop.x + prediction.peak_xy[0], crop.y + prediction.peak_xy[1]
        mask = observation.paste_crop(prediction.mask, crop)
        regions.append(
            Region(
                0,
                part,
                pixel,
                prediction.confidence,
                mask,
                cues=prediction.cues,
                is_on_front=is_on_front,
            )
        )

    for prediction in predictions:
        if message := _check_prediction(prediction, query, settings.min_confidence):
            return LocalizedInstance(instance, predictions, regions, Status.PART_NOT_FOUND, message)

    posed_regions = []
    object_mask = None if instance.mask is None else observation.paste_crop(instance.mask, crop)
    for region, prediction in zip(regions, predictions, strict=True):
        if _is_whole_object(prediction, instance):  # the pose may move to any pixel of the mask
            heatmap = region.mask.astype(np.float32)
        else:
            heatmap = observation.paste_crop(prediction.heatmap, crop)
        pose = observation.estimate_pose(region, heatmap, settings, object_mask)
        if isinstance(pose, DepthFailure):
            message = pose.format_message(_describe_part(prediction, query), region.pixel)
            is_excluded = pose.check is DepthCheck.TARGET_SPACE
            status = Status.PART_NOT_FOUND if is_excluded else Status.NO_DEPTH
            return LocalizedInstance(instance, predictions, regions, status, message)
        posed_regions.append(dataclasses.replace(region, pose=pose))
    return LocalizedInstance(instance, predictions, posed_regions, Status.OK, avoided=avoided)


def build_result(
    instances: Sequence[LocalizedInstance],
    example_names: Sequence[str],
    image_shape: tuple[int, ...],
    mask_threshold: float,
) -> Result:
    """Rank `instances`, and merge their regions and heatmaps. The best one gives the status."""
    ranked = _rank_instances(instances)
    best = ranked[0]
    heatmap, object_mask = np.zeros(image_shape, np.float32), np.zeros(image_shape, bool)
    regions: list[Region] = []
    for index, localized in enumerate(ranked):
        slices = localized.instance.crop.slices
        if localized is best or localized.instance.mask is None:
            object_mask[slices] |= localized.instance.get_object_mask(mask_threshold)
        for prediction, region in zip(localized.predictions, localized.regions, strict=True):
            values = prediction.heatmap
            if regions:
                ratio = region.confidence / (best.regions[0].confidence + 1e-12)
                values = values * min(ratio, _PARAMETERS.max_further_peak)
            np.maximum(heatmap[slices], values, out=heatmap[slices])
            regions.append(dataclasses.replace(region, instance=index))

    hypothesis = best.predictions[0].hypothesis
    maps = {item.source: item.values for item in best.predictions[0].evidence}
    answer = f"The {hypothesis.name}" if hypothesis.name else ""
    result = Result(
        best.status,
        best.message,
        heatmap,
        object_mask,
        tuple(regions),
        answer=f"As taught: {', '.join(example_names)}" if example_names else answer,
        object_score=best.instance.score,
        examples=tuple(example_names),
        part_name=hypothesis.name,
        source_maps=SourceMaps(best.instance.crop, maps),
    )
    if (token := hypothesis.token_attention) is None:
        return result
    return dataclasses.replace(
        result,
        answer=token.answer,
        token=token.explanation.tokens[token.token_index],
        token_index=token.token_index,
        explanation=token.explanation,
    )


def is_avoided(prediction: PartPrediction, avoided: Sequence[PartPrediction]) -> bool:
    """Return whether `prediction` is a part whose peak lies in one of the `avoided` parts."""
    return not prediction.hypothesis.is_body and any(
        not other.hypothesis.is_body and other.mask[prediction.peak_xy[::-1]] for other in avoided
    )


def add_grasps(
    result: Result,
    instances: Sequence[LocalizedInstance],
    query: Query,
    observation: Observation,
    settings: Settings,
) -> Result:
    """Return the OK `result` of `instances`, with grasps on the first region of each of them."""
    pose = result.regions[0].pose
    if pose is None or pose.position_source != "depth":
        return dataclasses.replace(result, why_no_grasp=_NO_DEPTH)
    assert observation.camera and result.heatmap is not None
    regions, index = list(result.regions), 0
    for localized in _rank_instances(instances):
        if localized.status is Status.OK:
            search = _search_instance(localized, result.heatmap, query, observation, settings)
            regions[index] = dataclasses.replace(
                regions[index], grasps=search.grasps, why_no_grasp=search.why_none
            )
        index += len(localized.regions)
    grasps, gripper = regions[0].grasps, settings.gripper
    result = dataclasses.replace(
        result, regions=tuple(regions), why_no_grasp=regions[0].why_no_grasp
    )
    if not grasps:
        return result
    pixels = observation.camera.project(compute_gripper_edges(grasps[0], gripper))
    return dataclasses.replace(result, grasps=grasps, gripper=gripper, grasp_pixels=pixels)


def _search_instance(
    localized: LocalizedInstance,
    heatmap: FloatMap,
    query: Query,
    observation: Observation,
    settings: Settings,
) -> GraspSearch:
    """Search for grasps on the first region of `localized`, under the constraints of `query`."""
    for name, prediction in zip(query.avoid_parts, localized.avoided, strict=True):
        if prediction.confidence < settings.min_confidence or not prediction.mask.any():
            message = _AVOIDED_NOT_FOUND.format(
                name=name, confidence=prediction.confidence, minimum=settings.min_confidence
            )
            return GraspSearch((), message)

    def paste_masks(masks: Sequence[Mask]) -> Mask | None:
        crop = localized.instance.crop
        return observation.paste_crop(np.any(masks, axis=0), crop) if masks else None

    pose, instance_mask = localized.regions[0].pose, localized.instance.mask
    assert pose and observation.camera
    first, *others = localized.predictions
    other_parts_mask = paste_masks([other.mask & ~first.mask for other in others])
    masks = [other_parts_mask, observation.compute_excluded_mask(settings)]
    excluded_masks = [mask for mask in masks if mask is not None]
    return find_grasps(
        pose,
        heatmap,
        observation.get_valid_depth_m(settings),
        observation.camera,
        settings.gripper,
        query.grasps,
        object_mask=paste_masks([] if instance_mask is None else [instance_mask]),
        excluded_mask=np.any(excluded_masks, axis=0) if excluded_masks else None,
        avoided_mask=paste_masks([prediction.mask for prediction in localized.avoided]),
        approach=query.approach,
    )


def _rank_instances(instances: Sequence[LocalizedInstance]) -> list[LocalizedInstance]:
    """Sort `instances`, and drop each whose peak is in a better one's part, as a duplicate."""
    kept: list[LocalizedInstance] = []
    for localized in sorted(instances, key=_get_rank):
        if not any(other.regions[0].mask[localized.regions[0].pixel[::-1]] for other in kept):
            kept.append(localized)
    return kept


def _get_rank(localized: LocalizedInstance) -> tuple[int, bool, float]:
    """Return the sort key: by status, then a named part before the body, then by confidence."""
    confidence = min(region.confidence for region in localized.regions)
    is_body = localized.predictions[0].hypothesis.is_body
    return _STATUS_ORDER.index(localized.status), is_body, -confidence


def _is_whole_object(prediction: PartPrediction, instance: InstanceCrop) -> bool:
    """Return whether `prediction` is the instance mask, with no evidence of its own."""
    return prediction.hypothesis.is_body and instance.mask is not None


def _exclude_other_parts(
    prediction: PartPrediction, predictions: Sequence[PartPrediction], instance: InstanceCrop
) -> PartPrediction:
    """Return `prediction` without the pixels that belong to another of `predictions`.

    A pixel in several masks belongs to the part with the highest heatmap value. The body is what
    the other parts leave of the instance mask, so its mask may become empty.
    """
    others = [
        other
        for other in predictions
        if other is not prediction and not _is_whole_object(other, instance)
    ]
    if not others:
        return prediction
    if not _is_whole_object(prediction, instance):
        other_heatmap = np.max([other.heatmap * other.mask for other in others], axis=0)
        mask = prediction.mask & (prediction.heatmap >= other_heatmap)
        return dataclasses.replace(prediction, mask=mask)
    margin_px = math.ceil(_PARAMETERS.part_margin_fraction * max(instance.crop.shape))
    other_mask = np.any([other.mask for other in others], axis=0)
    mask = prediction.mask & ~dilate_mask(other_mask, margin_px)
    heatmap = normalize_peak(prediction.heatmap * mask)
    x, y = cv2.minMaxLoc(heatmap)[3] if mask.any() else prediction.peak_xy
    return dataclasses.replace(prediction, heatmap=heatmap, peak_xy=(x, y), mask=mask)


def _check_prediction(prediction: PartPrediction, query: Query, min_confidence: float) -> str:
    """Return the `PART_NOT_FOUND` message for `prediction`, or "" if it is acceptable."""
    if not prediction.mask.any():
        return (
            f"No pixel remains for {_describe_part(prediction, query)} after excluding the other "
            f"parts of parts={list(query.parts)} and avoid_parts={list(query.avoid_parts)}. "
            "Request it alone."
        )
    if prediction.confidence >= min_confidence and prediction.heatmap.any():
        return ""
    if prediction.hypothesis.exemplars:
        advice = "No region matches the taught part. If that is in view, teach it again."
    elif prediction.cues["naming"] < _PARAMETERS.weak_naming_cue:
        advice = "The part for this action is ambiguous; name it in parts, or teach it."
    else:
        advice = "If the part is occluded, move the camera; if it is visible, teach it."
    return (
        f"Low confidence for {_describe_part(prediction, query)}: "
        f"confidence={prediction.confidence:.3f}, min_confidence={min_confidence:g}. {advice}"
    )


def _describe_part(prediction: PartPrediction, query: Query) -> str:
    name = prediction.hypothesis.name
    return f"the {repr(name) if name else f'part for {query.action!r}'} of the {query.object!r}"

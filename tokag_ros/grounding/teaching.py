"""Teaching: from a click or a mask to a stored example, and from the store to exemplars."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokag_ros.arrays import Mask
from tokag_ros.core.errors import MAX_EXAMPLES_PER_PART, InvalidRequest
from tokag_ros.core.observation import Box, Observation, has_same_aspect_ratio, validate_observation
from tokag_ros.core.request import Query
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import (
    compute_box_xyxy,
    compute_distance_transform,
    find_innermost_pixel,
    get_component_at,
    resize_map,
    select_components,
)
from tokag_ros.grounding import drawing
from tokag_ros.grounding.examples import Entry, Example, ExampleStore
from tokag_ros.models.detections import Boxes, BoxXyxy
from tokag_ros.pipeline.instances import compute_crop, segment_box, segment_point
from tokag_ros.pipeline.language_priors import is_same_part_selected
from tokag_ros.pipeline.object_reference import ObjectReference
from tokag_ros.pipeline.phrase_grammar import parse_object_phrase, strip_determiners
from tokag_ros.pipeline.runner import build_exemplar_matcher
from tokag_ros.pipeline.types import ExemplarFeatures

if TYPE_CHECKING:
    from tokag_ros.models.detectors import OwlVit
    from tokag_ros.models.model_set import ModelSet
    from tokag_ros.models.sam import SamSegmenter
    from tokag_ros.models.vlm.engine import Engine

_MAX_CACHED_EXEMPLARS = 64  # each takes 3 MB


@dataclass(frozen=True)
class TeachingParameters:
    """All values were chosen by hand."""

    max_stored_side_px: int = 2048
    mask_threshold: float = 0.1  # fraction of a given mask's maximum
    min_box_coverage: float = 0.8  # fraction of the part inside its object's box
    min_mask_coverage: float = 0.5  # fraction of the part inside its object's mask
    max_box_count: int = 3
    name_score_weight: float = 3.0  # the name's detection score counts this many times objectness
    max_contact_distance: float = 0.05  # fraction of the crop's longer side
    part_area_range: tuple[float, float] = (0.01, 0.7)  # fractions of the object, for a click


_PARAMETERS = TeachingParameters()


@dataclass(frozen=True, eq=False)
class TeachResult:
    """The stored example. The arrays have the image's size."""

    entry: Entry
    part_mask: Mask
    object_mask: Mask
    overlay: NDArray[np.uint8]

    @property
    def name(self) -> str:
        """The example's name in its store."""
        return self.entry.name


class ExemplarCache:
    """An LRU cache of examples' features, for one set of models. It holds no reference to them."""

    def __init__(self) -> None:
        self._features: dict[Hashable, ExemplarFeatures] = {}  # the least recently used first

    def get_features(self, models: ModelSet, settings: Settings, entry: Entry) -> ExemplarFeatures:
        """Return the features of `entry`. They are computed again if one of its files changed."""
        store = ExampleStore.from_settings(settings)
        key = entry, store.get_version(entry)
        if not (features := self._features.pop(key, None)):
            example = store.read_example(entry)
            features = build_exemplar_matcher(settings, models).encode_example(
                entry.name, entry.object, example.rgb, example.part_mask, example.object_mask
            )
        self._features[key] = features
        if len(self._features) > _MAX_CACHED_EXEMPLARS:
            del self._features[next(iter(self._features))]
        return features


def resolve_reference(
    query: Query, settings: Settings, engine: Engine
) -> tuple[ObjectReference, list[Entry]]:
    """Parse `query.object`, and return it with the examples that apply to `query`.

    These are the examples of `query.action`. If it has none, they are those of the most recently
    taught action that selects the same part, as "hold" does for "pick up".
    """
    if not settings.zoom:  # there are no separate instances to select between
        return ObjectReference(query.object), []
    entries = [  # the first test keeps the VLM from running for unrelated objects
        entry
        for entry in _list_entries(settings)
        if entry.object.split()[-1] in query.object
        and (
            entry.action == query.action
            or engine.get_cached(is_same_part_selected, entry.object, query.action, entry.action)
        )
    ]
    taught_names = {entry.object for entry in entries}
    reference = parse_object_phrase(query.object, taught_names, list_taught_names(settings))
    names = reference.name, reference.caption  # "the left mug" uses the examples of "mug"
    entries = [entry for entry in entries if entry.object in names]
    actions = [entry.action for entry in entries]
    action = actions[-1] if actions and query.action not in actions else query.action
    return reference, [entry for entry in entries if entry.action == action]


def list_taught_names(settings: Settings) -> set[str]:
    return {entry.object for entry in _list_entries(settings)}


def list_anchor_entries(anchor: ObjectReference, settings: Settings) -> list[Entry]:
    """Return the latest examples of `anchor`, of any action, because no part is requested."""
    names = anchor.name, anchor.caption
    entries = [entry for entry in _list_entries(settings) if entry.object in names]
    return entries[-MAX_EXAMPLES_PER_PART:]


def _list_entries(settings: Settings) -> list[Entry]:
    return ExampleStore.from_settings(settings).list_entries() if settings.examples else []


def teach_example(
    models: ModelSet,
    settings: Settings,
    query: Query,
    rgb: NDArray[np.uint8],
    point: Sequence[int] | None,
    mask: ArrayLike | None,
    roi: Sequence[int] | None,
) -> TeachResult:
    """Segment the annotated part and its object, and store them. This uses no VLM."""
    store, matcher = ExampleStore.from_settings(settings), build_exemplar_matcher(settings, models)
    observation, name = validate_observation(rgb, roi=roi), strip_determiners(query.object)
    annotation = validate_annotation(observation, point, mask)
    if roi is None:
        # A mask may cover the part on several instances, of which one is taught.
        component = get_component_at(annotation, find_innermost_pixel(annotation))
        boxes_xyxy = _propose_object_boxes(matcher.detector, observation.rgb, component, name)
    else:
        x, y, width, height = observation.roi
        boxes_xyxy = [(x, y, x + width, y + height)]
    example = _segment_example(matcher.sam, observation, annotation, boxes_xyxy)
    entry = store.add_example(query.action, name, _limit_example_size(example))
    return TeachResult(entry, example.part_mask, example.object_mask, example.draw_overlay())


def validate_annotation(
    observation: Observation, point: Sequence[int] | None, mask: ArrayLike | None
) -> Mask:
    """Return `point` (x, y) or `mask` as a mask of the image's size, or raise `InvalidRequest`."""
    height, width = shape = observation.rgb.shape[:2]
    if (point is None) == (mask is None):
        raise InvalidRequest("give either a point on the part or a mask of it")
    if point is not None:
        try:
            x, y = map(operator.index, point)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"point must be integers x, y, not {point}") from error
        if not (0 <= x < width and 0 <= y < height):
            raise InvalidRequest(f"the point ({x}, {y}) is outside the {width} x {height} image")
        annotation = np.zeros(shape, bool)
        annotation[y, x] = True
    else:
        values = np.asarray(mask, np.float32)
        if values.ndim != 2 or not values.size or not has_same_aspect_ratio(values.shape, shape):
            raise InvalidRequest(f"the mask's shape is {values.shape}, and the image's {shape}")
        annotation = resize_map(values, shape) > _PARAMETERS.mask_threshold * values.max()
        if not annotation.any():
            raise InvalidRequest("the mask marks no pixel")
    if annotation[observation.roi.slices].sum() < _PARAMETERS.min_box_coverage * annotation.sum():
        raise InvalidRequest(f"the part lies outside the roi {tuple(observation.roi)}")
    return annotation


def _propose_object_boxes(
    detector: OwlVit, rgb: NDArray[np.uint8], part: Mask, name: str
) -> list[BoxXyxy]:
    """Return boxes in pixels that contain `part`, by descending objectness."""
    scale = part.shape[::-1] * 2
    proposals, _ = detector.propose_objects(rgb)
    scores = proposals.scores
    if detector.supports_text(name):
        name_scores = cast(Boxes, detector.detect_object(rgb, name)).scores
        scores = scores + _PARAMETERS.name_score_weight * name_scores
    sums = cv2.integral(part.view(np.uint8))
    left, top, right, bottom = np.rint(proposals.boxes_xyxy * scale).astype(int).T
    areas = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    scores = scores * (areas >= _PARAMETERS.min_box_coverage * part.sum())
    instances = Boxes(proposals.boxes_xyxy, scores).extract_instances(1e-9, 0.0, 0.0)
    boxes_xyxy = [instance.box_xyxy for instance in instances[: _PARAMETERS.max_box_count]]
    part_box = compute_box_xyxy(part)
    return [
        (*np.minimum(box[:2], part_box[:2]), *np.maximum(box[2:], part_box[2:]))
        for box in np.multiply(boxes_xyxy or [(0, 0, 1, 1)], scale)
    ]


def _segment_example(
    sam: SamSegmenter, observation: Observation, annotation: Mask, boxes_xyxy: Sequence[BoxXyxy]
) -> Example:
    """Segment the object in the first box whose mask covers `annotation`, or else in the best.

    An `annotation` of one pixel is a click, from which the part is segmented too.
    """
    attempts = []
    for box_xyxy in boxes_xyxy:
        crop = compute_crop(box_xyxy, Box(0, 0, *annotation.shape[::-1]))
        mask = segment_box(sam, observation.rgb[crop.slices], crop.normalize_box(box_xyxy))
        attempts.append((mask[annotation[crop.slices]].mean(), crop, mask))
        if attempts[-1][0] >= _PARAMETERS.min_mask_coverage:
            break
    _, crop, object_mask = max(attempts, key=operator.itemgetter(0))
    rgb, part = observation.rgb[crop.slices], annotation[crop.slices]
    center_xy = find_innermost_pixel(part)
    if annotation.sum() == 1:
        part = part | _segment_click(sam, rgb, object_mask, center_xy)
    distances_px = compute_distance_transform(~object_mask, has_border=False)
    is_near = distances_px <= _PARAMETERS.max_contact_distance * max(object_mask.shape)
    # A component that is neither near the object nor the main one is on a neighbouring object.
    part = select_components(part, is_near | get_component_at(part, center_xy))
    if not (part & is_near).any():  # `object_mask` is a neighbouring object's
        object_mask = max(segment_point(sam, rgb, center_xy), key=np.count_nonzero)
    masks = (observation.paste_crop(mask, crop) for mask in (part, object_mask | part))
    return Example(observation.rgb, *masks)


def _segment_click(
    sam: SamSegmenter, rgb: NDArray[np.uint8], object_mask: Mask, pixel_xy: tuple[int, int]
) -> Mask:
    """Return SAM's best mask at `pixel_xy` that has a part's area, or else `object_mask`."""
    min_area, max_area = np.multiply(_PARAMETERS.part_area_range, object_mask.sum())
    for mask in segment_point(sam, rgb, pixel_xy):
        if min_area <= mask.sum() <= max_area:
            return mask
    if not object_mask[pixel_xy[::-1]]:
        raise InvalidRequest(
            "no part of an object was found at that point; click nearer its centre, give a roi "
            "around the object, or give a mask"
        )
    return object_mask


def _limit_example_size(example: Example) -> Example:
    max_side_px = _PARAMETERS.max_stored_side_px
    if max(example.part_mask.shape) <= max_side_px:
        return example
    masks = (
        drawing.resize_to_fit(mask.astype(np.float32), max_side_px, max_side_px) > 0
        for mask in (example.part_mask, example.object_mask)
    )
    return Example(drawing.resize_to_fit(example.rgb, max_side_px, max_side_px), *masks)

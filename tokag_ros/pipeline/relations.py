"""Selects the instances that satisfy an `ObjectReference`'s relations to other objects."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.observation import Observation
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.relations import Extent, Relation, compute_relation_cost, compute_side_costs
from tokag_ros.geometry.surface_view import SurfaceView
from tokag_ros.models.detections import compute_iou
from tokag_ros.pipeline.object_reference import SIDES_XY, ObjectReference, SpatialConstraint
from tokag_ros.pipeline.phrase_grammar import is_surface
from tokag_ros.pipeline.selection import VerifiedCandidate
from tokag_ros.pipeline.types import InstanceCrop

_DISTANCE_RELATIONS = (Relation.NEAREST_TO, Relation.FARTHEST_FROM)
_ADVICE = "Add a colour or a position, use another relation, or give one of these as the roi."

# The instances of a constraint's anchors, one for each. None is the supporting surface.
_Assignment = tuple[InstanceCrop | None, ...]


@dataclass(frozen=True)
class RelationSelectionParameters:
    """All values were chosen by hand. A relation holds clearly up to a cost of 1."""

    max_cost: float = 1.6  # it holds weakly up to this, such as 72° from a direction
    max_clear_image_cost: float = 0.6  # in an image, another row may be another shelf
    min_cost_margin: float = 0.4  # by which a weak rival must be worse than the best instance
    min_distance_ratio: float = 1.08  # between adjacent ranks of "nearest to" and "farthest from"
    min_same_object_iou: float = 0.5  # of the boxes of a target and an anchor


_PARAMETERS = RelationSelectionParameters()


def describe_instances(instances: Iterable[InstanceCrop]) -> str:
    """Return the instances' boxes as text, in the format of a request's `roi`."""
    boxes_xyxy = np.rint([instance.box_xyxy for instance in instances]).astype(int).tolist()
    rois = [(left, top, right - left, bottom - top) for left, top, right, bottom in boxes_xyxy]
    return f"(x, y, width, height) {', '.join(map(str, rois))}"


def build_surface_view(observation: Observation, settings: Settings) -> SurfaceView | None:
    """Return None if the observation has no depth, or it shows no supporting surface."""
    tabletop, camera = observation.segment_tabletop(settings), observation.camera
    return SurfaceView.from_tabletop(tabletop, camera) if tabletop and camera else None


def get_image_mask(instance: InstanceCrop, observation: Observation, settings: Settings) -> Mask:
    return observation.paste_crop(instance.get_object_mask(settings.mask_threshold), instance.crop)


def drop_excluded_instances(
    instances: Sequence[InstanceCrop], observation: Observation, settings: Settings
) -> list[InstanceCrop]:
    """Return the `instances` that `workspace` and `robot_links` allow as targets."""
    return [
        instance
        for instance in instances
        if not observation.is_excluded(get_image_mask(instance, observation, settings), settings)
    ]


@dataclass(frozen=True, eq=False)
class RelationFilter:
    """Applies the constraints of one `reference` in one observation."""

    reference: ObjectReference
    observation: Observation
    detect_anchors: Callable[[ObjectReference], list[InstanceCrop]]  # raises if there is none
    segment_instance: Callable[[InstanceCrop], InstanceCrop]
    verify: Callable[[InstanceCrop], VerifiedCandidate | None]  # None for a false detection
    settings: Settings

    def filter_instances(self, instances: list[InstanceCrop]) -> list[InstanceCrop]:
        """Return the `instances` that satisfy the constraints; exactly one without a selector.

        Returns none if all are false detections. Raises `StatusError` if the relations are unmet
        or ambiguous. `verify` is called only where that affects the result.
        """
        if not instances:
            return []
        constraints = self.reference.constraints
        assignments = {item: self._list_assignments(item) for item in constraints}
        anchors = {item for group in assignments.values() for pair in group for item in pair}
        extents = self._measure_extents(instances, anchors)
        instances = [instance for instance in instances if instance in extents]
        costs = {
            constraint: np.reshape(
                [
                    [_compute_cost(constraint, instance, pair, extents) for instance in instances]
                    for pair in assignments[constraint]
                ],
                (len(assignments[constraint]), len(instances)),
            )
            for constraint in constraints
        }
        # If an anchor has several instances, any of them may satisfy a relation.
        total_costs = np.zeros(len(instances))
        for constraint in constraints:
            if constraint.relation not in _DISTANCE_RELATIONS:
                total_costs = np.maximum(total_costs, costs[constraint].min(axis=0))
        rankings = [item for item in constraints if item.relation in _DISTANCE_RELATIONS]
        is_metric = all(extent.is_metric for extent in extents.values())
        needs_one = not (is_metric or rankings or self.reference.selector)
        kept, max_clear_cost = instances, _PARAMETERS.max_clear_image_cost if needs_one else 1.0
        if len(rankings) < len(constraints):
            kept = self._select_by_cost(instances, total_costs, max_clear_cost)
        for constraint in rankings:
            columns = [instances.index(instance) for instance in kept]
            winners = [
                self._select_by_rank(kept, row, constraint) for row in costs[constraint][:, columns]
            ]
            kept = list(dict.fromkeys(itertools.chain(*winners)))
        if not any(map(self._is_certain, kept)):
            if others := list(filter(self._is_certain, instances)):
                if kept:
                    self._reject(kept, "only uncertain candidates satisfy it")
                self._reject(others, "no candidate satisfies it")
            return []
        if len(kept) > 1 and (rankings or not self.reference.selector):
            self._reject(kept, f"it is ambiguous between {len(kept)} candidates")
        return kept

    @functools.cached_property
    def _view(self) -> SurfaceView | None:
        return build_surface_view(self.observation, self.settings)

    def _list_assignments(self, constraint: SpatialConstraint) -> list[_Assignment]:
        groups: list[Sequence[InstanceCrop | None]] = [
            [None] if is_surface(anchor) and self._view else self.detect_anchors(anchor)
            for anchor in constraint.anchors
        ]
        if constraint.relation is not Relation.BETWEEN:
            return [(anchor,) for anchor in groups[0]]
        return list(list_anchor_pairs(constraint, groups))

    def _measure_extents(
        self, instances: list[InstanceCrop], anchors: set[InstanceCrop | None]
    ) -> dict[InstanceCrop | None, Extent]:
        """Return extents in metres if all have depth, and otherwise in the image.

        A false detection without depth is left out, so that it does not disable the use of depth.
        """
        view, observation, settings = self._view, self.observation, self.settings
        items = [*anchors, *instances]
        if view:
            extents = {
                item: view.measure_extent(
                    get_image_mask(self.segment_instance(item), observation, settings)
                )
                if item
                else view.measure_surface()
                for item in items
            }
            unmeasured = [item for item in items if item and not extents[item]]
            if not any(item in anchors or self.verify(item) for item in unmeasured):
                return {item: extent for item, extent in extents.items() if extent}
        masks: dict[InstanceCrop | None, Mask] = {
            item: get_image_mask(item, observation, settings)
            for item in items
            if item and item.mask is not None
        }
        if view:
            masks[None] = view.upsample_mask(view.surface_mask)
        return {
            item: Extent.from_box(item.box_xyxy)
            if item and item not in masks
            else Extent.from_mask(masks[item])
            for item in items
        }

    def _select_by_cost(
        self, instances: list[InstanceCrop], costs: FloatArray, max_clear_cost: float
    ) -> list[InstanceCrop]:
        """Return the instances that satisfy the relations clearly, or about as well as the best."""
        kept: list[InstanceCrop] = []
        limit = _PARAMETERS.max_cost
        for index in np.argsort(costs, kind="stable"):
            if costs[index] <= limit and self.verify(instances[index]):
                limit = min(limit, max(max_clear_cost, costs[index] + _PARAMETERS.min_cost_margin))
                kept.append(instances[index])
        return kept

    def _select_by_rank(
        self, instances: list[InstanceCrop], distances: FloatArray, constraint: SpatialConstraint
    ) -> list[InstanceCrop]:
        """Return the instance at the constraint's rank, with those at nearly the same distance."""
        sign = 1 if constraint.relation is Relation.NEAREST_TO else -1
        order = [index for index in np.argsort(sign * distances) if np.isfinite(distances[index])]
        verified = (index for index in order if self.verify(instances[index]))
        ranked = list(itertools.islice(verified, constraint.index + 1))
        if len(ranked) <= constraint.index:
            return []
        ratios = np.abs(np.log((distances + 1e-9) / (distances[ranked[-1]] + 1e-9)))
        ties = [index for index in order if ratios[index] < np.log(_PARAMETERS.min_distance_ratio)]
        # An uncertain instance of a lower rank would shift the count.
        ties += [index for index in ranked if not self._is_certain(instances[index])]
        return [instances[index] for index in ties if self.verify(instances[index])]

    def _is_certain(self, instance: InstanceCrop) -> bool:
        return bool((candidate := self.verify(instance)) and candidate.is_certain)

    def _reject(self, instances: list[InstanceCrop], reason: str) -> NoReturn:
        relations = " and ".join(map(str, self.reference.constraints))
        message = (
            f"Cannot select the {self.reference.caption!r} {relations}: {reason}. "
            f"Candidates {describe_instances(instances)}. {_ADVICE}"
        )
        raise StatusError(Status.OBJECT_NOT_FOUND, message, instances[0].score)


def list_anchor_pairs(
    constraint: SpatialConstraint, groups: Sequence[Sequence[InstanceCrop | None]]
) -> list[_Assignment]:
    """Return the pairs of different objects from the instances of `BETWEEN`'s anchors."""
    pairs = itertools.product(*groups) if len(groups) > 1 else itertools.combinations(groups[0], 2)
    if distinct_pairs := [pair for pair in pairs if not _is_same_object(*pair)]:
        return distinct_pairs
    message = f"The relation {constraint} needs two objects, but only one was found."
    raise StatusError(Status.OBJECT_NOT_FOUND, message)


def _is_same_object(first: InstanceCrop | None, second: InstanceCrop | None) -> bool:
    if first is None or second is None:
        return first is second
    return compute_iou(first.box_xyxy, second.box_xyxy) >= _PARAMETERS.min_same_object_iou


def _compute_cost(
    constraint: SpatialConstraint,
    instance: InstanceCrop,
    anchors: _Assignment,
    extents: dict[InstanceCrop | None, Extent],
) -> float:
    if any(_is_same_object(instance, anchor) for anchor in anchors):
        return np.inf
    target, anchor_extents = extents[instance], [extents[anchor] for anchor in anchors]
    cost = compute_relation_cost(constraint.relation, target, anchor_extents)
    if anchors == (None,) and constraint.relation is Relation.ON and np.isfinite(cost):
        cost = min(cost, _PARAMETERS.max_cost)  # its base is hidden, or it is stacked
    if constraint.side:
        side_xy = SIDES_XY[constraint.side]
        side_cost = float(
            compute_side_costs(side_xy, target.center[None, :2], anchor_extents[0])[0]
        )
        cost = max(cost, side_cost if side_cost <= 1 else np.inf)
    return cost

"""Placement: from a parsed location to its anchors' masks, and from the free space to a result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tokag_ros.core.errors import InvalidRequest, Status, StatusError
from tokag_ros.core.observation import Observation
from tokag_ros.core.request import PlacementQuery
from tokag_ros.core.result import Region, Result
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.image_placement import find_image_placement
from tokag_ros.geometry.placement import (
    SUPPORT_RELATIONS,
    LocationTerm,
    MissingDepthError,
    Placement,
    find_placement,
)
from tokag_ros.geometry.relations import Relation
from tokag_ros.geometry.surface_view import SurfaceView
from tokag_ros.pipeline.morphology import is_plural
from tokag_ros.pipeline.object_reference import SIDES_XY, ObjectReference, SpatialConstraint
from tokag_ros.pipeline.phrase_grammar import is_surface, parse_location
from tokag_ros.pipeline.relations import (
    build_surface_view,
    describe_instances,
    drop_excluded_instances,
    get_image_mask,
    list_anchor_pairs,
)
from tokag_ros.pipeline.types import InstanceCrop, StageTimer

# These do not say which surface is meant, or where on it.
_UNSUPPORTED_RELATIONS = (Relation.ABOVE, Relation.BELOW, Relation.FARTHEST_FROM)
_MAX_FURTHER_VALUE = 0.99  # in the heatmap, so that the first spot has the maximum


def parse_placement(location: str, taught_names: Collection[str]) -> tuple[SpatialConstraint, ...]:
    """Parse `location`. Raises `InvalidRequest` unless it describes a region of one surface."""
    constraints = parse_location(location, taught_names)
    for constraint in constraints:
        is_beside_surface = constraint.relation is not Relation.ON and any(
            map(is_surface, constraint.anchors)
        )
        if constraint.relation in _UNSUPPORTED_RELATIONS or constraint.index or is_beside_surface:
            raise InvalidRequest(
                f"location {constraint} is not a region of a surface. Use on, in, left of, right "
                "of, in front of, behind, next to or between, and only on with the table."
            )
    if sum(constraint.relation in SUPPORT_RELATIONS for constraint in constraints) > 1:
        raise InvalidRequest("location has more than one of 'on' and 'in'; give one support")
    return constraints


def process_placement(
    observation: Observation,
    query: PlacementQuery,
    constraints: Sequence[SpatialConstraint],
    detect_anchors: Callable[[ObjectReference], list[InstanceCrop]],
    settings: Settings,
    timer: StageTimer,
) -> Result:
    """Return the free space at `constraints`, the parsed location, or raise `StatusError`."""
    with timer.measure_stage("tabletop"):
        view = build_surface_view(observation, settings)
    if view is None and settings.range_source == "depth" and observation.depth_m is not None:
        raise StatusError(
            Status.NO_DEPTH,
            f"The depth image shows no supporting surface within max_depth={settings.max_depth}. "
            "Check that depth is in metres and aligned to colour, or move the camera.",
        )

    def detect_supports(reference: ObjectReference) -> list[InstanceCrop]:
        instances = detect_anchors(reference)
        # Part of a large support may still be inside the workspace.
        return drop_excluded_instances(instances, observation, settings) or instances[:1]

    terms, scores = [], []
    for constraint in constraints:
        detect = detect_supports if constraint.relation in SUPPORT_RELATIONS else detect_anchors
        groups = _select_anchors(constraint, detect, has_surface=bool(view))
        masks = tuple(
            np.any([get_image_mask(instance, observation, settings) for instance in group], axis=0)
            for group in groups
        )
        relation = (
            Relation.NEXT_TO if constraint.relation is Relation.NEAREST_TO else constraint.relation
        )
        terms.append(LocationTerm(relation, masks, constraint.side and SIDES_XY[constraint.side]))
        scores += [group[0].score for group in groups]
    score = min(scores, default=1.0)
    with timer.measure_stage("placement"):
        try:
            if view:
                target_space = observation.build_target_space(settings)
                placement = find_placement(view, terms, query.radius_m, target_space)
            else:
                placement = find_image_placement(observation.rgb, terms)
        except MissingDepthError:
            message = (
                f"An object of location {query.location!r} has too few valid depth pixels. It may "
                "be too near, dark, shiny or transparent. Move the camera, or name another object."
            )
            raise StatusError(Status.NO_DEPTH, message, score) from None
        return dataclasses.replace(
            _build_result(placement, query, terms, view, settings), object_score=score
        )


def _select_anchors(
    constraint: SpatialConstraint,
    detect_anchors: Callable[[ObjectReference], list[InstanceCrop]],
    has_surface: bool,
) -> list[list[InstanceCrop]]:
    """Return the instances that form each anchor: one, or all for a plural such as "books"."""
    anchor = constraint.anchors[0]
    if has_surface and is_surface(anchor):
        return []
    groups = [detect_anchors(reference) for reference in constraint.anchors]
    if constraint.relation is Relation.BETWEEN:
        pair, *other_pairs = list_anchor_pairs(constraint, groups)
        if not other_pairs:
            return [[instance] for instance in pair if instance]
    elif len(groups[0]) == 1 or (
        is_plural(anchor.name) and constraint.relation not in SUPPORT_RELATIONS
    ):
        return groups
    instances = max(groups, key=len)
    message = (
        f"The location {constraint} is ambiguous between {len(instances)} candidates "
        f"{describe_instances(instances)}. Add a colour or a position, or give one as the roi."
    )
    raise StatusError(Status.OBJECT_NOT_FOUND, message, instances[0].score)


def _build_result(
    placement: Placement,
    query: PlacementQuery,
    terms: Sequence[LocationTerm],
    view: SurfaceView | None,
    settings: Settings,
) -> Result:
    heatmap, spots, opening = placement.heatmap, placement.spots, placement.opening
    masks = [mask for term in terms for mask in term.masks]
    result = Result(
        Status.OK,
        heatmap=heatmap,
        object_mask=np.any([np.zeros(heatmap.shape, bool), *masks], axis=0),
        regions=tuple(
            Region(rank, "", spot.pixel, spot.score, spot.mask, spot.pose)
            for rank, spot in enumerate(spots)
        ),
        opening=opening,
        opening_pixels=view.camera.project(opening.compute_circle_m())
        if view and opening
        else None,
    )
    if spots:
        heatmap *= _MAX_FURTHER_VALUE / spots[0].score
        heatmap[spots[0].pixel[::-1]] = 1.0
        return result
    if not view:
        reason = "no pixel there has the colour of the supporting surface"
    elif not opening and any(term.relation is Relation.IN for term in terms):
        reason = "the depth shows no opening in its top"
    else:
        reason = (
            f"the largest visible clear radius there is {placement.max_radius_m:.3f} m, and "
            f"radius_m is {query.radius_m:g}"
        )
    limit = " inside workspace and outside robot_links" * settings.has_target_space
    message = (
        f"No free space was found {query.location}{limit}: {reason}. Try another view or location."
    )
    return result.with_status(Status.PART_NOT_FOUND, message)

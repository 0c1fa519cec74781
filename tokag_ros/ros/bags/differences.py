"""Finds the differences between two results, field by field."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokag_ros.core.object_list import DetectedObject, ObjectList, SupportSurface
from tokag_ros.geometry import Pose
from tokag_ros.geometry.articulation import Articulation
from tokag_ros.geometry.grasps import Grasp
from tokag_ros.geometry.opening import Opening
from tokag_ros.geometry.oriented_box import OrientedBox
from tokag_ros.grounding import Region, Result, Status


@dataclass(frozen=True)
class Tolerances:
    """The maximum change of each kind of field that is not reported as a difference."""

    position_m: float  # applies to positions and lengths
    angle_deg: float
    peak_px: float  # applies to an object's roi, and to the peak of a region without a pose
    score: float = 0.1  # applies to confidences and scores, which range from 0 to 1


@dataclass(frozen=True)
class _Metric:
    """How the distance between two values of a field is computed, limited and reported."""

    compute_distance: Callable[[Any, Any], float]
    tolerance_name: str  # a field of Tolerances
    template: str  # formatted with the distance times `display_scale`
    display_scale: float = 1.0
    to_array: Callable[[Any], NDArray[Any]] = np.asarray  # applied to both values first


def _compute_max_change(baseline: Any, current: Any) -> float:
    return float(np.abs(np.subtract(current, baseline)).max())


def _compute_angle_deg(baseline: NDArray[np.float64], current: NDArray[np.float64]) -> float:
    chord = float(np.linalg.norm(baseline - current)) / math.sqrt(8)
    return round(math.degrees(2 * math.asin(min(chord, 1))), 3)


def _compute_grasp_angle_deg(baseline: NDArray[np.float64], current: NDArray[np.float64]) -> float:
    """Return the angle modulo a parallel gripper's 180-degree symmetry about its approach axis."""
    return min(_compute_angle_deg(baseline, current * signs) for signs in ([1, 1, 1], [-1, -1, 1]))


def _compute_normal_angle_deg(baseline: NDArray[np.float64], current: NDArray[np.float64]) -> float:
    return round(math.degrees(2 * math.asin(min(math.dist(baseline, current) / 2, 1))), 3)


def _compute_corner_distance(baseline: NDArray[np.float64], current: NDArray[np.float64]) -> float:
    """Return the Hausdorff distance of two boxes' corners [8, 3], whatever their axis order."""
    distances = np.linalg.norm(baseline[:, None] - current, axis=-1)
    return float(max(distances.min(axis=0).max(), distances.min(axis=1).max()))


def _make_length_metric(name: str) -> _Metric:
    return _Metric(_compute_max_change, "position_m", f"'s {name} changed by {{:.1f}} mm", 1000)


def _make_score_metric(name: str) -> _Metric:
    return _Metric(_compute_max_change, "score", f"'s {name} changed by {{:.3f}}")


_BOX = _Metric(
    _compute_corner_distance,
    "position_m",
    "'s 3D box moved by {:.1f} mm",
    1000,
    OrientedBox.compute_corners_m,
)
_POSITION = _Metric(math.dist, "position_m", " moved by {:.1f} mm", 1000)
_ROTATION = _Metric(_compute_angle_deg, "angle_deg", " rotated by {:.1f} degrees")
_DIRECTION = dataclasses.replace(_ROTATION, compute_distance=_compute_normal_angle_deg)
# Every field that is in neither of these two tables must be equal, including any added later.
_METRICS: dict[tuple[type, str], _Metric] = {
    (Result, "object_score"): _make_score_metric("object_score"),
    (Region, "pixel"): _Metric(math.dist, "peak_px", " moved by {:.0f} pixels"),
    (Region, "confidence"): _make_score_metric("confidence"),
    (Pose, "position_m"): _POSITION,
    (Pose, "rotation"): _ROTATION,
    (Pose, "extent_m"): _make_length_metric("extent"),
    (Grasp, "position_m"): _POSITION,
    (Grasp, "rotation"): dataclasses.replace(_ROTATION, compute_distance=_compute_grasp_angle_deg),
    (Grasp, "width_m"): _make_length_metric("width"),
    (Grasp, "score"): _make_score_metric("score"),
    (DetectedObject, "score"): _make_score_metric("score"),
    (DetectedObject, "box_xyxy"): _Metric(
        _compute_max_change, "peak_px", "'s roi changed by {:.0f} pixels"
    ),
    (DetectedObject, "box"): _BOX,
    (SupportSurface, "box"): _BOX,
    (Opening, "center_m"): _POSITION,
    (Opening, "normal"): _DIRECTION,
    (Opening, "radius_m"): _make_length_metric("radius"),
    (Opening, "rim_height_m"): _make_length_metric("rim height"),
    (Articulation, "direction"): _DIRECTION,
    (Articulation, "axis"): dataclasses.replace(
        _DIRECTION, template="'s axis" + _ROTATION.template
    ),
    (Articulation, "origin_m"): dataclasses.replace(
        _POSITION, template="'s origin" + _POSITION.template
    ),
}
_IGNORED_FIELDS = {
    # Timings and human-readable text, which no client acts on.
    *((Result, name) for name in ("timings", "message", "answer", "token", "token_index")),
    (Articulation, "why_unknown"),
    (Pose, "pixel"),  # the projection of position_m
    (SupportSurface, "plane"),  # that of its box
}
# With a status other than these, the regions are rejected candidates, and only the
# opening is compared.
_LOCALIZED_STATUSES = (Status.OK, Status.PREDICTED, Status.NO_DEPTH, Status.NO_TRANSFORM)
_ROOT_SUBJECT = "the result"


def find_differences(
    baseline: Result | ObjectList, current: Result | ObjectList, tolerances: Tolerances
) -> Iterator[str]:
    """Yield a phrase for each field that differs beyond its tolerance, or is NaN or infinite.

    The poses of `baseline` and `current` must be in the same frame.
    """
    if baseline.status is not current.status:
        yield f"the status was {baseline.status.name} and is {current.status.name}"
    elif current.status in _LOCALIZED_STATUSES:
        yield from _compare_fields(_ROOT_SUBJECT, baseline, current, tolerances)
    elif isinstance(baseline, Result) and isinstance(current, Result):
        old, new = (Result(result.status, opening=result.opening) for result in (baseline, current))
        yield from _compare_fields(_ROOT_SUBJECT, old, new, tolerances)


def _compare_fields(
    subject: str, baseline: Any, current: Any, tolerances: Tolerances
) -> Iterator[str]:
    """Compare two instances of one dataclass, and the dataclasses in them."""
    for field in dataclasses.fields(current):
        key = type(current), field.name
        old, new = getattr(baseline, field.name), getattr(current, field.name)
        if key in _IGNORED_FIELDS or (old is None and new is None):
            continue
        if key == (Region, "pixel") and (baseline.pose or current.pose):
            continue  # the position tolerance applies instead
        if old is None or new is None:
            yield f"{subject}'s {field.name} is {'missing' if new is None else 'new'}"
        elif metric := _METRICS.get(key):
            old, new = metric.to_array(old), metric.to_array(new)
            if not (np.isfinite(old).all() and np.isfinite(new).all()):
                tense = "is" if np.isfinite(old).all() else "was"
                yield f"{subject}'s {field.name} {tense} not finite"
                continue
            # Rounding hides a message's float32 and quaternion errors from a tolerance of zero.
            distance = round(metric.compute_distance(old, new), 6)
            if distance > getattr(tolerances, metric.tolerance_name):
                yield subject + metric.template.format(distance * metric.display_scale)
        elif dataclasses.is_dataclass(new):
            nested_subject = f"the {field.name}" if subject == _ROOT_SUBJECT else subject
            yield from _compare_fields(nested_subject, old, new, tolerances)
        elif key == (ObjectList, "objects"):
            yield from _compare_items(*_match_objects(old, new), tolerances)
        elif isinstance(new, tuple) and all(map(dataclasses.is_dataclass, old + new)):
            prefix = "" if subject == _ROOT_SUBJECT else f"{subject}'s "
            yield from (prefix + text for text in _compare_sequences(old, new, tolerances))
        elif not np.array_equal(old, new):
            yield f"{subject}'s {field.name} was {old!r:.80} and is {new!r:.80}"


def _compare_sequences(
    baseline: Sequence[Any], current: Sequence[Any], tolerances: Tolerances
) -> Iterator[str]:
    old_items, new_items = _map_labels_to_items(baseline), _map_labels_to_items(current)
    # The result's own pose and grasps are those of its first region.
    for old_label, new_label in zip(list(old_items)[:1], new_items, strict=False):
        if old_label != new_label:
            yield f"{new_label} ranks first instead of {old_label}"
    yield from _compare_items(old_items, new_items, tolerances)


def _match_objects(
    baseline: Sequence[DetectedObject], current: Sequence[DetectedObject]
) -> tuple[dict[str, DetectedObject], dict[str, DetectedObject]]:
    """Label both lists, with one label for two objects that have equal names and overlapping boxes.

    Ranks are not used, because objects with similar scores may swap them.
    """
    matches: dict[DetectedObject, DetectedObject] = {}  # from current to baseline
    pairs = [
        (old, new)
        for old in baseline
        for new in current
        if old.label == new.label and _is_box_overlapping(old.box_xyxy, new.box_xyxy)
    ]
    for old, new in sorted(pairs, key=lambda pair: math.dist(pair[0].box_xyxy, pair[1].box_xyxy)):
        if new not in matches and old not in matches.values():
            matches[new] = old
    all_items = _map_labels_to_items([*baseline, *(new for new in current if new not in matches)])
    labels = {item: label for label, item in all_items.items()}
    return {labels[old]: old for old in baseline}, {
        labels[matches.get(new, new)]: new for new in current
    }


def _is_box_overlapping(box_xyxy: Sequence[int], other_xyxy: Sequence[int]) -> bool:
    return bool(
        (np.maximum(box_xyxy[:2], other_xyxy[:2]) < np.minimum(box_xyxy[2:], other_xyxy[2:])).all()
    )


def _compare_items(
    old_items: dict[str, Any], new_items: dict[str, Any], tolerances: Tolerances
) -> Iterator[str]:
    for label in old_items | new_items:
        if label in old_items and label in new_items:
            yield from _compare_fields(label, old_items[label], new_items[label], tolerances)
        else:
            yield f"{label} is {'missing' if label in old_items else 'new'}"


def _map_labels_to_items(items: Sequence[Any]) -> dict[str, Any]:
    """Key each item by its name or type, and its rank among those: "handle 1", "grasp 2"."""
    counts: Counter[str] = Counter()
    labelled_items = {}
    for item in items:
        if isinstance(item, DetectedObject):
            name = item.label or "object"
        else:
            name = getattr(item, "part", "") or type(item).__name__.lower()
        counts[name] += 1
        labelled_items[f"{name} {counts[name]}"] = item
    return labelled_items

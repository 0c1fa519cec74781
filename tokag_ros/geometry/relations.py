"""Spatial relations between objects, in metres or in the image.

In metres, coordinates are in the surface frame: x is the camera's right, y points away from the
camera along the supporting surface, and z is the height above it. In the image, x is the column
and y and z are both the negated row, so an object that is farther or higher has larger values.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, Mask


@dataclass(frozen=True)
class RelationParameters:
    """All values were chosen by hand. Sizes are the means of a footprint's two sides."""

    # Directions start from the anchor's box at this scale: a compromise between its centre and its
    # nearest point, as in Regier and Carlson's model of how people judge them.
    anchor_core_scale: float = 0.5
    max_angle_rad: float = np.radians(45)  # from a direction's axis, at a cost of 1
    max_vertical_angle_rad: float = np.radians(30)  # the same for "above" and "below"
    max_between_angle_rad: float = np.radians(60)  # the bend of the path through the target
    max_gap_ratio: float = 0.6  # "next to": the gap over the objects' mean size, at a cost of 1
    contact_tolerance_m: float = 0.03  # between a target's lowest visible point and its support
    min_sink_m: float = 0.01  # "in": below the anchor's top
    hull_margin: float = 0.08  # "on" and "in": outside the anchor's hull, over its size
    foreshortening: float = 0.6  # a footprint's rows over its columns, in an image
    extent_quantile: float = 0.02  # of an object's points on each side, which are outliers


_PARAMETERS = RelationParameters()


class Relation(enum.Enum):
    """A spatial relation of a target to its anchors. `BETWEEN` has two, and the others one."""

    LEFT_OF = "left of"
    RIGHT_OF = "right of"
    IN_FRONT_OF = "in front of"
    BEHIND = "behind"
    ABOVE = "above"
    BELOW = "below"
    NEXT_TO = "next to"
    NEAREST_TO = "nearest to"
    FARTHEST_FROM = "farthest from"
    BETWEEN = "between"
    ON = "on"
    IN = "in"


# Each value is the index of the axis, and the sign along it.
DIRECTIONS = {
    Relation.LEFT_OF: (0, -1),
    Relation.RIGHT_OF: (0, 1),
    Relation.IN_FRONT_OF: (1, -1),
    Relation.BEHIND: (1, 1),
    Relation.BELOW: (2, -1),
    Relation.ABOVE: (2, 1),
}


@dataclass(frozen=True, eq=False)
class Extent:
    """An object's visible points and their bounds. In the image, y bounds only its footprint."""

    points: FloatArray  # [N, 3]
    low: FloatArray  # [3]
    high: FloatArray  # [3]
    is_metric: bool

    @classmethod
    def from_points(cls, points_m: FloatArray) -> Extent:
        """Return the extent of `points_m` [N, 3] in the surface frame, without outliers."""
        quantile = _PARAMETERS.extent_quantile
        low, high = np.quantile(points_m, (quantile, 1 - quantile), axis=0)
        margin_m = 5 * quantile * (high - low) + 1e-6
        is_inlier = ((points_m >= low - margin_m) & (points_m <= high + margin_m)).all(axis=1)
        return cls(points_m[is_inlier], low, high, is_metric=True)

    @classmethod
    def from_mask(cls, mask: Mask) -> Extent:
        """Return the extent in the image of `mask` [H, W], which must not be empty."""
        return cls._from_pixels(cv2.convexHull(cv2.findNonZero(mask.view(np.uint8))))

    @classmethod
    def from_box(cls, box_xyxy: Sequence[float]) -> Extent:
        left, top, right, bottom = box_xyxy
        return cls._from_pixels(np.array([left, top, right, top, right, bottom, left, bottom]))

    @classmethod
    def _from_pixels(cls, pixels_xy: FloatArray) -> Extent:
        columns, rows = pixels_xy.reshape(-1, 2).T
        points = np.column_stack([columns, -rows, -rows]).astype(np.float32)
        low, high = points.min(axis=0) - 0.5, points.max(axis=0) + 0.5
        high[1] = min(high[1], low[1] + _PARAMETERS.foreshortening * (high[0] - low[0]))
        return cls(points, low, high, is_metric=False)

    @property
    def center(self) -> FloatArray:
        return (self.low + self.high) / 2

    @property
    def size(self) -> float:
        return float((self.high - self.low)[:2].mean())

    def compute_hull(self) -> FloatArray:
        """Return the vertices [M, 1, 2] of the convex hull of the points' x and y."""
        return cv2.convexHull(np.ascontiguousarray(self.points[:, :2], np.float32))


def compute_relation_cost(relation: Relation, target: Extent, anchors: Sequence[Extent]) -> float:
    """Return 0 where `relation` holds ideally, 1 at the limit of where it holds clearly, and more
    beyond. For `NEAREST_TO` and `FARTHEST_FROM`, return the distance between the centres.
    """
    anchor, axis_count = anchors[0], 3 if target.is_metric else 2
    if relation in DIRECTIONS:
        return float(compute_direction_costs(relation, target.center[None], anchor)[0])
    if relation is Relation.BETWEEN:
        return float(compute_between_costs(target.center[None, :2], anchors)[0])
    if relation in (Relation.ON, Relation.IN):
        return _compute_support_cost(target, anchor, relation is Relation.IN)
    if relation is Relation.NEXT_TO:
        gaps = np.maximum(target.low - anchor.high, anchor.low - target.high)[:axis_count].clip(0)
        max_gap = _PARAMETERS.max_gap_ratio * (target.size + anchor.size) / 2
        return float(np.sqrt(np.linalg.norm(gaps) / (max_gap + 1e-9)))
    return float(np.linalg.norm((target.center - anchor.center)[:axis_count]))


def compute_direction_costs(relation: Relation, points: FloatArray, anchor: Extent) -> FloatArray:
    """Return [N]: the angle of `points` [N, 3] from a direction's axis, over the maximum angle."""
    axis, sign = DIRECTIONS[relation]
    core = _PARAMETERS.anchor_core_scale * (anchor.high - anchor.low) / 2
    offsets = points - anchor.center
    offsets = offsets - offsets.clip(-core, core)
    if not anchor.is_metric:
        offsets *= (1, 0, 1) if axis == 2 else (1, 1 / _PARAMETERS.foreshortening, 0)
    elif axis != 2:  # objects of different heights on one surface are level with each other
        offsets[:, 2] = points[:, 2] - points[:, 2].clip(*_get_level_range_m(anchor))
    along = sign * offsets[:, axis]
    offsets[:, axis] = 0
    angles_rad = np.arctan2(np.linalg.norm(offsets, axis=1), along)
    max_angle_rad = _PARAMETERS.max_vertical_angle_rad if axis == 2 else _PARAMETERS.max_angle_rad
    return np.where(along > 0, angles_rad / max_angle_rad, np.inf)


def compute_between_costs(points: FloatArray, anchors: Sequence[Extent]) -> FloatArray:
    """Return [N]: the bend of the path between `anchors` at `points` [N, 2], over its maximum."""
    first, second = (points - anchor.center[:2] for anchor in anchors)
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    cosines = -(first * second).sum(axis=1) / (lengths + 1e-12)
    return np.asarray(np.arccos(cosines.clip(-1, 1)) / _PARAMETERS.max_between_angle_rad)


def compute_side_costs(side_xy: tuple[int, int], points: FloatArray, anchor: Extent) -> FloatArray:
    """Return [N]: up to 1 if `points` [N, 2] are in the half, quarter or middle of `anchor`.

    `side_xy` has the sign of x and of y on that side, and is (0, 0) for the middle.
    """
    low, high = anchor.points[:, :2].min(axis=0), anchor.points[:, :2].max(axis=0)
    offsets = (2 * points - low - high) / (high - low + 1e-9)  # from -1 to 1
    if not any(side_xy):
        return np.asarray(2 * np.abs(offsets).max(axis=1))
    return np.asarray((1 - offsets * side_xy)[:, np.nonzero(side_xy)[0]].max(axis=1))


def _get_level_range_m(anchor: Extent) -> tuple[float, float]:
    return anchor.low[2] - _PARAMETERS.contact_tolerance_m, anchor.high[2] + anchor.size


def _compute_support_cost(target: Extent, anchor: Extent, is_contained: bool) -> float:
    """Return the cost of `target` being on `anchor`, or in it. An image does not separate them."""
    x, y = map(float, target.center[:2])
    overhang = -cv2.pointPolygonTest(anchor.compute_hull(), (x, y), measureDist=True)
    if overhang > _PARAMETERS.hull_margin * anchor.size:
        # A target that covers the anchor's top leaves only its front visible.
        gap_m = abs(float(target.low[2] - anchor.high[2]))
        is_raised = gap_m < (target.low[2] - anchor.low[2]) / 2
        if target.is_metric and not is_contained and is_raised and overhang < target.size / 2:
            return 1 + gap_m / _PARAMETERS.contact_tolerance_m
        return np.inf
    if not target.is_metric:  # an object in front of `anchor` reaches lower in the image
        return 0.0 if target.low[1] > anchor.low[1] else np.inf
    tolerance_m = _PARAMETERS.contact_tolerance_m
    if is_contained:
        min_m, max_m = anchor.low[2] - tolerance_m, anchor.high[2] - _PARAMETERS.min_sink_m
        return 0.0 if min_m < target.low[2] < max_m and target.size < anchor.size else np.inf
    # The anchor's top is measured around the target, because a chair's back is not its seat.
    distances_m = np.linalg.norm(anchor.points[:, :2] - (x, y), axis=1)
    is_near = distances_m <= distances_m.min() + target.size / 2
    support_m, top_m = np.quantile(anchor.points[is_near, 2], (0.5, 0.9))
    gap_m = max(float(target.low[2] - top_m), 0.0)
    return gap_m / tolerance_m if target.center[2] > support_m else np.inf

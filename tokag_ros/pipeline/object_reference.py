"""The parsed form of an object phrase or a location."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tokag_ros.geometry.relations import Relation

ANY_OBJECT = "object"  # the name of a reference that any object satisfies


class Ordering(enum.Enum):
    """A sort order of instances. Each value is the adjective for the first instance."""

    LEFT = "leftmost"
    RIGHT = "rightmost"
    MIDDLE = "middle"
    TOP = "topmost"
    BOTTOM = "bottommost"
    TOP_LEFT = "top-left"
    TOP_RIGHT = "top-right"
    BOTTOM_LEFT = "bottom-left"
    BOTTOM_RIGHT = "bottom-right"
    NEAREST = "nearest"
    FARTHEST = "farthest"
    LARGEST = "largest"
    SMALLEST = "smallest"
    TALLEST = "tallest"
    SHORTEST = "shortest"


# The signs of x (right) and y (up in the image, and away on a surface) of the positional orderings.
SIDES_XY = {
    Ordering.LEFT: (-1, 0),
    Ordering.RIGHT: (1, 0),
    Ordering.MIDDLE: (0, 0),
    Ordering.TOP: (0, 1),
    Ordering.BOTTOM: (0, -1),
    Ordering.TOP_LEFT: (-1, 1),
    Ordering.TOP_RIGHT: (1, 1),
    Ordering.BOTTOM_LEFT: (-1, -1),
    Ordering.BOTTOM_RIGHT: (1, -1),
    Ordering.NEAREST: (0, -1),
    Ordering.FARTHEST: (0, 1),
}


@dataclass(frozen=True)
class Selector:
    """Selects the instance at zero-based `index` in `ordering`."""

    ordering: Ordering
    index: int = 0


@dataclass(frozen=True)
class ColorAttribute:
    """A key of `selection.COLOR_RANGES` that the instance must have, or lack if `is_negated`."""

    color: str
    is_negated: bool = False
    shade: str = ""  # a key of `selection.SHADE_RANGES`


@dataclass(frozen=True)
class SpatialConstraint:
    """A relation to `anchors`. `BETWEEN` has two of them, or one with two instances."""

    relation: Relation
    anchors: tuple[ObjectReference, ...]
    index: int = 0  # zero-based, in "second nearest to"
    side: Ordering | None = None  # a key of `SIDES_XY`, in "on the left half of"

    def __str__(self) -> str:
        side = f" the {self.side.value} part of" if self.side else ""
        anchors = " and ".join(repr(anchor.caption) for anchor in self.anchors)
        return f"{self.relation.value}{side} {anchors}"


@dataclass(frozen=True)
class ObjectReference:
    """In "the red coffee mug on the left", `name` is "coffee mug", red is an attribute, and the
    rest is the selector."""

    name: str
    attributes: tuple[ColorAttribute, ...] = ()
    selector: Selector | None = None
    constraints: tuple[SpatialConstraint, ...] = ()  # they apply before `selector`

    @property
    def needs_all_instances(self) -> bool:
        """Whether a missed instance would change which one is selected."""
        return bool(self.selector or self.constraints)

    @property
    def head_noun(self) -> str:
        """The name without its modifiers: "can" for "tin can of soup"."""
        words = self.name.partition(" of ")[0].split()
        return next((word for word in reversed(words) if not word.isdigit()), words[-1])

    @property
    def caption(self) -> str:
        """The text for the models. It omits negated colours, because they ignore negation."""
        colors = [
            f"{attribute.shade} {attribute.color}".strip()
            for attribute in self.attributes
            if not attribute.is_negated
        ]
        return f"{' and '.join(colors)} {self.name}".strip()


def list_anchors(constraints: tuple[SpatialConstraint, ...]) -> list[ObjectReference]:
    """Return the anchors of `constraints`, at every level of nesting."""
    anchors = [anchor for constraint in constraints for anchor in constraint.anchors]
    return anchors + [nested for anchor in anchors for nested in list_anchors(anchor.constraints)]

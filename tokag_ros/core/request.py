"""A request's text, normalized and validated."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from tokag_ros.core.errors import (
    MAX_GRASPS,
    MAX_NAMES,
    MAX_PARTS,
    MAX_PLACEMENT_RADIUS_M,
    MAX_TEXT_LENGTH,
    InvalidRequest,
)
from tokag_ros.geometry.grasps import ApproachCone


def _normalize_text(name: str, text: str, example: str = "action 'hold', object 'cup'") -> str:
    """Return `text` in lower case with single spaces: `"Cut_With "` becomes `"cut with"`.

    Raises `InvalidRequest`, whose message refers to the field as `name`.
    """
    if not isinstance(text, str):
        raise InvalidRequest(f"{name} must be text, not {type(text).__name__}")
    if len(text) > MAX_TEXT_LENGTH:
        raise InvalidRequest(
            f"{name} is {len(text)} characters long; the limit is {MAX_TEXT_LENGTH}"
        )
    normalized = " ".join(unicodedata.normalize("NFKC", text).replace("_", " ").lower().split())
    if not normalized:
        raise InvalidRequest(f"{name} is empty; a valid request is {example}")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in normalized):
        raise InvalidRequest(f"{name} contains a control or surrogate character: {text!r}")
    return normalized


@dataclass(frozen=True)
class Query:
    """The action, object, parts and grasp options of a request. Construct it with `parse`."""

    action: str
    object: str
    parts: tuple[str, ...] = ()
    grasps: int = 0  # the maximum number of grasps to return, for each instance
    avoid_parts: tuple[str, ...] = ()  # the gripper stays clear of them
    approach: ApproachCone | None = None

    @classmethod
    def parse(
        cls,
        action: str,
        object: str,
        parts: Sequence[str] = (),
        grasps: int = 0,
        *,
        avoid_parts: Sequence[str] = (),
        approach: Sequence[float] | None = None,
        max_approach_angle: float | None = None,
    ) -> Query:
        """Return the normalized query without repeated names, or raise `InvalidRequest`."""
        query = cls(
            _normalize_text("action", action),
            _normalize_text("object", object),
            _parse_names("parts", parts, MAX_PARTS),
            _parse_grasp_count(grasps),
            _parse_names("avoid_parts", avoid_parts, MAX_PARTS),
            _parse_approach(approach, max_approach_angle),
        )
        if (query.avoid_parts or query.approach) and not query.grasps:
            raise InvalidRequest("avoid_parts and approach constrain grasps, but grasps is 0")
        if query.parts and query.parts[0] in query.avoid_parts:
            raise InvalidRequest(
                f"{query.parts[0]!r} is in avoid_parts, but it is the first of parts, which is "
                "the part to grasp"
            )
        return query

    def format_template(self, template: str, part: str = "") -> str:
        """Substitute {action}, {object} and {part} in one pass, so braces in the values stay."""
        values = {"action": self.action, "object": self.object, "part": part}
        return re.sub(r"\{(action|object|part)\}", lambda match: values[match[1]], template)


@dataclass(frozen=True)
class ObjectQuery:
    """A request to list objects. Construct it with `parse`."""

    names: tuple[str, ...] = ()  # empty for every object on the supporting surface
    grasps: int = 0  # the maximum number of grasps on each object

    @classmethod
    def parse(cls, names: Sequence[str] = (), grasps: int = 0) -> ObjectQuery:
        """Return the normalized query without repeated `names`, or raise `InvalidRequest`."""
        return cls(_parse_names("names", names, MAX_NAMES), _parse_grasp_count(grasps))


@dataclass(frozen=True)
class PlacementQuery:
    """A request for free space. Construct it with `parse`."""

    location: str
    radius_m: float = 0.05  # that must be clear around a pose

    @classmethod
    def parse(cls, location: str, radius_m: float = 0.05) -> PlacementQuery:
        """Return the normalized query, or raise `InvalidRequest`."""
        if not (isinstance(radius_m, Real) and 0 <= float(radius_m) <= MAX_PLACEMENT_RADIUS_M):
            raise InvalidRequest(
                f"radius_m must be from 0 to {MAX_PLACEMENT_RADIUS_M:g} metres: {radius_m!r}"
            )
        example = "location 'left of the bowl'"
        return cls(_normalize_text("location", location, example), float(radius_m))


def _parse_grasp_count(grasps: int) -> int:
    if not (isinstance(grasps, Integral) and 0 <= grasps <= MAX_GRASPS):
        raise InvalidRequest(f"grasps must be an integer from 0 to {MAX_GRASPS}: {grasps!r}")
    return int(grasps)


def _parse_approach(
    approach: Sequence[float] | None, max_approach_angle: float | None
) -> ApproachCone | None:
    if approach is None:
        if max_approach_angle is not None:
            raise InvalidRequest(f"max_approach_angle={max_approach_angle!r} needs an approach")
        return None
    try:
        return ApproachCone.parse(approach, max_approach_angle)
    except ValueError as error:
        raise InvalidRequest(str(error)) from error


def _parse_names(field_name: str, names: Sequence[str], max_count: int) -> tuple[str, ...]:
    """Return the normalized `names` without repetitions. Errors refer to `field_name`."""
    if isinstance(names, str):
        raise InvalidRequest(f"{field_name} must be a list of names, such as [{names!r}]")
    if not isinstance(names, Collection):
        raise InvalidRequest(f"{field_name} must be a list of names, not {type(names).__name__}")
    if len(names) > max_count:
        raise InvalidRequest(f"{field_name} has {len(names)} names; the limit is {max_count}")
    return tuple(dict.fromkeys(_normalize_text(f"a name in {field_name}", name) for name in names))

"""Converts requests to and from entries: the dicts of a questions file and of ExtendedRequest.msg.

An entry's keys are the argument names of `Grounder.ground`, `detect_objects` or `find_placement`,
and `target_frame`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from tokag_ros.core.errors import StatusError
from tokag_ros.ros.processing import AffordanceRequest, DetectionRequest, PlacementRequest, Request

EXAMPLE_ENTRY = "- {action: hold, object: cup}"
# The keys that identify each request type. They are also its fields that name the query.
_REQUIRED_KEYS: dict[type[Request], tuple[str, ...]] = {
    AffordanceRequest: ("action", "object"),
    DetectionRequest: ("names",),
    PlacementRequest: ("location",),
}
_SERVICE_ONLY_FIELDS = ("not_before_ns", "include_images", "supplied_frame")


def build_entry(request: Request) -> dict[str, Any]:
    """Return the entry of `request`, with every key."""
    return {key: getattr(request, name) for key, name in _map_keys_to_fields(type(request)).items()}


def build_query_fields(request: Request) -> dict[str, Any]:
    """Return only the required keys of the entry of `request`."""
    return {key: getattr(request, key) for key in _REQUIRED_KEYS[type(request)]}


def format_query(fields: Mapping[str, Any]) -> str:
    """Format the keys of `build_query_fields`, such as "hold, cup" or "place, on the plate"."""
    if "names" in fields:
        return ", ".join(["detect", *fields["names"]])
    if "location" in fields:
        return f"place, {fields['location']}"
    return f"{fields['action']}, {fields['object']}"


def format_request(request: Request) -> str:
    return format_query(build_query_fields(request))


def parse_entry(entry: Any) -> Request:
    """Convert an entry from YAML or JSON. Raises ValueError for an invalid key or value."""
    keys = entry.keys() if isinstance(entry, dict) else set()
    request_types = [kind for kind, required in _REQUIRED_KEYS.items() if set(required) <= keys]
    if not request_types:
        raise ValueError(
            f"action and object are required, as in `{EXAMPLE_ENTRY}`, or else names or location."
        )
    field_names = _map_keys_to_fields(request_types[0])
    if unknown_keys := [key for key in entry if key not in field_names]:
        raise ValueError(f"{unknown_keys[0]!r} is not one of {', '.join(field_names)}.")
    _check_value_types(entry)
    fields: dict[str, Any] = {
        field_names[key]: tuple(value) if isinstance(value, list) else value
        for key, value in entry.items()
    }
    request = request_types[0](**fields)
    try:
        request.validate_query()
    except StatusError as error:
        raise ValueError(error.message) from error
    return request


def _map_keys_to_fields(request_type: type[Request]) -> dict[str, str]:
    fields = sorted(dataclasses.fields(request_type), key=lambda field: bool(field.kw_only))
    return {
        "grasps" if field.name == "grasp_count" else field.name: field.name
        for field in fields
        if field.name not in _SERVICE_ONLY_FIELDS
    }


def _check_value_types(entry: dict[str, Any]) -> None:
    """Check the types that a service's message would guarantee."""
    roi, target_frame = entry.get("roi"), entry.get("target_frame", "")
    if roi is not None and not (
        isinstance(roi, list) and len(roi) == 4 and all(map(_is_bounded_int, roi))
    ):
        raise ValueError(f"roi must be four integers [x, y, width, height], not {roi!r}.")
    for key in ("parts", "avoid_parts", "names"):
        if not isinstance(entry.get(key, []), list):
            raise ValueError(f"{key} must be a list of names, such as [a, b], not {entry[key]!r}.")
    if not isinstance(target_frame, str):
        raise ValueError(f"target_frame must be a string, not {target_frame!r}.")
    if not _is_bounded_int(entry.get("grasps", 0)):
        raise ValueError(f"grasps must be an integer, not {entry['grasps']!r}.")


def _is_bounded_int(value: Any) -> bool:
    """Return whether `value` is an int, and not a bool, with a magnitude of at most 32 bits."""
    return type(value) is int and abs(value) < 2**32

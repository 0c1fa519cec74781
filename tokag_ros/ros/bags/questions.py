"""Parses the YAML list of requests that `tokag replay --questions` takes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from tokag_ros.ros.conversions.entries import EXAMPLE_ENTRY, parse_entry
from tokag_ros.ros.processing import Request
from tokag_ros.strict_yaml import DuplicateKeyError, load_yaml

_UNSPACED_COMMENT_PATTERN = re.compile(r" (#\w+)")


def read_questions(path: Path) -> list[Request]:
    """Return the requests in `path`. Raises ValueError with the invalid line or entry number."""
    try:
        source = path.read_bytes()
        _check_truncated_text(path, source)
        entries = load_yaml(source)
    except DuplicateKeyError as error:
        raise ValueError(f"{path}, {error}; each question starts with `- `") from error
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {' '.join(str(error).split())}") from error
    if not (isinstance(entries, list) and entries):
        raise ValueError(f"{path} must be a list of entries such as `{EXAMPLE_ENTRY}`.")
    requests = []
    for number, entry in enumerate(entries, 1):
        try:
            requests.append(parse_entry(entry))
        except ValueError as error:
            raise ValueError(f"{path}, question {number}: {error}") from error
    return requests


def _check_truncated_text(path: Path, source: bytes) -> None:
    """Reject `object: fixture #12`, which YAML reads as `fixture` and a comment."""
    for token in yaml.scan(source):
        if not (isinstance(token, yaml.ScalarToken) and token.plain) or token.value.isdecimal():
            continue
        end_mark: Any = token.end_mark
        if comment := _UNSPACED_COMMENT_PATTERN.match(end_mark.buffer, end_mark.pointer):
            raise ValueError(
                f"{path}, line {end_mark.line + 1}: YAML reads {comment[1]!r} after "
                f"{token.value!r} as a comment. Quote the value, or put a space after the #."
            )

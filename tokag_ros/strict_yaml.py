"""YAML parsing for hand-written input, without YAML 1.1's silent misreads.

This module imports only PyYAML, because the launch file imports it outside the virtual environment.
"""

from __future__ import annotations

import re
from typing import Any

import yaml

_TAG_PREFIX = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?[0-9]+$")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$")


class StrictLoader(yaml.SafeLoader):
    """A safe loader that rejects duplicate keys and reads every number as decimal.

    `070` is 70 and `1e-5` is a float. Sexagesimal numbers such as `1:30`, and dates, are strings.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's class attribute)
        first_character: [
            (tag, pattern)
            for tag, pattern in resolvers
            if tag.removeprefix(_TAG_PREFIX) in ("bool", "null", "merge")
        ]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def normalize_key(self, key: str) -> str:
        """Return the form in which two keys of one mapping must differ."""
        return key

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Checked before construction, where a key may validly override a merged (`<<`) one.
        node = super().compose_mapping_node(anchor)
        first_lines: dict[str, int] = {}
        for key_node, _ in node.value:
            key, line = self.normalize_key(str(key_node.value)), key_node.start_mark.line + 1
            if key in first_lines:
                raise DuplicateKeyError(
                    f"line {line}: {key} is given twice, first on line {first_lines[key]}"
                )
            first_lines[key] = line
        return node


class DuplicateKeyError(yaml.YAMLError):
    """A mapping has two equal keys, of which PyYAML would keep only the last."""


StrictLoader.add_implicit_resolver(_TAG_PREFIX + "int", _INTEGER, list("-+0123456789"))
StrictLoader.add_implicit_resolver(_TAG_PREFIX + "float", _FLOAT, list("-+.0123456789"))
StrictLoader.add_constructor(_TAG_PREFIX + "int", lambda loader, node: int(node.value))


def load_yaml(source: str | bytes) -> Any:
    """Parse one document with `StrictLoader`. Raises `yaml.YAMLError`, which names the line."""
    return yaml.load(source, StrictLoader)

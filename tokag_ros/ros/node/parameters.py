"""Declares the settings as ROS parameters, and validates parameter updates and arguments."""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from rcl_interfaces.msg import (
    FloatingPointRange,
    IntegerRange,
    ParameterDescriptor,
    SetParametersResult,
)
from rclpy.node import Node
from rclpy.parameter import Parameter

from tokag_ros.core.errors import SettingError
from tokag_ros.core.settings import Declaration, NodeSettings, get_declarations

_READ_ONLY_NAMES = ("preset", "autostart")
_RCLPY_NAMES = ("use_sim_time", "start_type_description_service", "qos_overrides")
_UNCONFIGURED_ONLY_TEXT = "can be changed only while the node is unconfigured"
# An integer with a leading zero whose octal and decimal values differ, such as 064 but not 07.
_AMBIGUOUS_OCTAL_PATTERN = re.compile(r"[-+]?0+[1-7][0-7]+")


class NodeParameters:
    """Keeps `settings` equal to a node's parameters, and rejects invalid updates.

    The node must declare its overrides automatically and allow undeclared parameters: otherwise
    rclpy hides a misspelt name at start-up, and later rejects it without a suggestion.
    `check_settings` may reject new settings by raising a SettingError.
    """

    def __init__(self, node: Node, check_settings: Callable[[NodeSettings], None]) -> None:
        self.is_configured = False  # While it is True, only dynamic settings may change.
        self._check_settings, self._logger = check_settings, node.get_logger()
        overrides = _get_setting_values(node.get_parameters_by_prefix("").values())
        self.settings = NodeSettings.from_preset(**overrides)
        for name, declaration in get_declarations(NodeSettings).items():
            if name in overrides:
                node.undeclare_parameter(name)
            value = getattr(self.settings, name)
            node.declare_parameter(
                name,
                list(value) if isinstance(value, tuple) else value,
                _build_descriptor(name, declaration),
                ignore_override=True,
            )
        node.add_on_set_parameters_callback(self._on_set_parameters)

    def _on_set_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        try:
            settings = self.settings.replace(**_get_setting_values(parameters))
            for name, declaration in get_declarations(NodeSettings).items():
                is_changed = getattr(settings, name) != getattr(self.settings, name)
                if is_changed and self.is_configured and not declaration.is_dynamic:
                    raise SettingError(
                        f"{name} {_UNCONFIGURED_ONLY_TEXT}: deactivate and clean it up first"
                    )
            self._check_settings(settings)
        except SettingError as error:
            return SetParametersResult(successful=False, reason=str(error))
        except Exception as error:  # if it propagated, rclpy would send no response
            self._logger.error(traceback.format_exc())
            assignments = ", ".join(f"{item.name}={item.value!r:.80}" for item in parameters)
            reason = f"cannot set {assignments}: {type(error).__name__}: {error}"
            return SetParametersResult(successful=False, reason=reason)
        self.settings = settings
        return SetParametersResult(successful=True)


def _get_setting_values(parameters: Iterable[Parameter]) -> dict[str, Any]:
    """Return the values by name, without the parameters that rclpy itself declares."""
    return {
        parameter.name: parameter.value
        for parameter in parameters
        if parameter.name.partition(".")[0] not in _RCLPY_NAMES
    }


def _build_descriptor(name: str, declaration: Declaration) -> ParameterDescriptor:
    constraints = []
    if declaration.choices:
        constraints.append(f"one of {', '.join(declaration.choices)}")
    if not declaration.is_dynamic and name not in _READ_ONLY_NAMES:
        constraints.append(_UNCONFIGURED_ONLY_TEXT)
    descriptor = ParameterDescriptor(
        description=declaration.description,
        additional_constraints="; ".join(constraints),
        read_only=name in _READ_ONLY_NAMES,
        # The declaration checks the type, and unlike rclpy it accepts an integer for a float.
        dynamic_typing=True,
    )
    if declaration.bounds:
        low, high = declaration.bounds
        if isinstance(declaration.default, int):
            descriptor.integer_range = [IntegerRange(from_value=int(low), to_value=int(high))]
        elif isinstance(declaration.default, float):
            descriptor.floating_point_range = [
                FloatingPointRange(from_value=float(low), to_value=float(high))
            ]
    return descriptor


def check_parameter_arguments(arguments: Sequence[str]) -> None:
    """Raise `SettingError` for a duplicate setting or an octal value in `--params-file` or `-p`.

    rcl keeps the last of two equal keys and reads `064` as 52. The node receives only the parsed
    values, so the text is checked here. Missing files and syntax errors are left for rcl to report.
    """
    for option, argument in itertools.pairwise(arguments):
        try:
            if option == "--params-file":
                _check_parameter_file(Path(argument))
            elif option in ("-p", "--param"):
                name, _, text = argument.partition(":=")
                _reject_octal_literal(yaml.compose(text), name.rpartition(":")[2], option)
        except (OSError, yaml.YAMLError):
            continue


def _check_parameter_file(path: Path) -> None:
    if not path.is_file():  # a pipe can be read only once, and rcl needs it
        return
    first_lines: dict[tuple[str, ...], int] = {}
    for keys, line, value_node in _iterate_leaves(yaml.compose(path.read_bytes())):
        # The file may also configure other nodes.
        if keys[-2:-1] != ("ros__parameters",) or keys[-1] not in get_declarations(NodeSettings):
            continue
        location = f"{path}, line {line}"
        if keys in first_lines:
            raise SettingError(
                f"{location}: {keys[-1]} is given twice, first on line {first_lines[keys]}"
            )
        first_lines[keys] = line
        _reject_octal_literal(value_node, keys[-1], location)


def _iterate_leaves(
    node: yaml.Node | None, parent_keys: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], int, yaml.Node]]:
    """Yield the key path, line number and node of each value that is not a mapping."""
    for key_node, value_node in node.value if isinstance(node, yaml.MappingNode) else ():
        keys = (*parent_keys, str(key_node.value))
        if isinstance(value_node, yaml.MappingNode):
            yield from _iterate_leaves(value_node, keys)
        else:
            yield keys, key_node.start_mark.line + 1, value_node


def _reject_octal_literal(node: yaml.Node | None, name: str, location: str) -> None:
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if not isinstance(item, yaml.ScalarNode) or item.style:  # A quoted scalar is text.
            continue
        if _AMBIGUOUS_OCTAL_PATTERN.fullmatch(item.value):
            raise SettingError(
                f"{location}: ROS reads {name}={item.value} as octal, {int(item.value, 8)}; "
                "remove the leading zeros, or quote the value if it is text"
            )

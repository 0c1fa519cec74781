"""Parameter values that rcl would misread are rejected before the node starts."""

import pytest

from tokag_ros.core.errors import SettingError
from tokag_ros.ros.node.parameters import check_parameter_arguments

SECTION = "/**:\n  ros__parameters:\n"


def check_parameter_file(directory, text):
    (directory / "parameters.yaml").write_text(text)
    check_parameter_arguments(["--ros-args", "--params-file", str(directory / "parameters.yaml")])


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        ("    max_new_tokens: 064\n", "line 3: .* as octal, 52"),
        ("    plane: [0, 0, 1, -010]\n", "line 3: .* as octal, -8"),
        ("    zoom: true\n    blur: 0.0\n    zoom: false\n", "line 5: zoom is given twice"),
        (f"    zoom: true\n{SECTION}    zoom: false\n", "line 6: zoom is given twice"),
    ],
)
def test_octal_or_duplicate_setting_is_rejected_with_line(tmp_path, text, expected_pattern):
    with pytest.raises(SettingError, match=expected_pattern):
        check_parameter_file(tmp_path, SECTION + text)


@pytest.mark.parametrize(
    "text",
    [
        "    layers: '025'\n    top_k: 05\n    blur: 0.010\n    plane: !!python/tuple [0.0, 1.0]\n",
        "    zoom: true\ntokag:\n  ros__parameters:\n    zoom: false\n",
        "    file_mode: 0644\n    file_mode: 0600\n",
    ],
    ids=["unambiguous", "override in another section", "another node's parameter"],
)
def test_unambiguous_file_is_accepted(tmp_path, text):
    check_parameter_file(tmp_path, SECTION + text)


def test_octal_value_on_command_line_is_rejected():
    check_parameter_arguments(["--ros-args", "-p", "max_new_tokens:=64", "-p", "examples:="])
    with pytest.raises(SettingError, match="max_new_tokens=064 as octal"):
        check_parameter_arguments(["--ros-args", "-p", "tokag:max_new_tokens:=064"])

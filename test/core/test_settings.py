from pathlib import Path

import pytest

from tokag_ros.core.settings import PRESETS, NodeSettings, get_declarations, parse_assignments
from tokag_ros.grounding import SettingError, Settings
from tokag_ros.pipeline.instances import get_vlm_sizes_px

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
HEADING = "## Every setting\n"


def format_settings_table():
    def format_value(value):
        value = list(value) if isinstance(value, tuple) else value
        return (
            f"`{str(value).lower() if isinstance(value, bool) else value}`"
            if value != ""
            else "empty"
        )

    presets = {name: NodeSettings.from_preset(name) for name in PRESETS[1:]}
    lines = [
        "",
        "| name | default | in other presets | values | live | description |",
        "|---" * 6 + "|",
    ]
    for name, declaration in get_declarations(NodeSettings).items():
        preset_values = [
            f"{preset}: {format_value(getattr(settings, name))}"
            for preset, settings in presets.items()
            if getattr(settings, name) != declaration.default and name != "preset"
        ]
        bounds = "{} to {}".format(*declaration.bounds) if declaration.bounds else ""
        values = ", ".join(map(format_value, declaration.choices)) or bounds
        cells = [f"`{name}`", format_value(declaration.default), "; ".join(preset_values), values]
        cells += ["yes" if declaration.is_dynamic else "no", declaration.description]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def test_settings_page_matches_declarations():
    assert PAGE.read_text().partition(HEADING)[2] == format_settings_table(), (
        f"run: python {__file__}"
    )


def test_declared_defaults_equal_default_preset():
    assert Settings.from_preset("default") == Settings()


def test_stored_min_image_size_above_the_presets_maximum_is_limited_by_it():
    settings = Settings.from_preset("cpu", min_image_size=512)
    assert get_vlm_sizes_px(settings) == [settings.max_image_size]


def test_assignments_are_parsed_to_declared_type():
    assignments = [
        "zoom:=false",
        "blur=0",
        "layers=25",
        "plane=[0, 0, 1, -1]",
        "questions=no: {object}",
    ]
    assert parse_assignments(Settings, assignments) == {
        "zoom": False,
        "blur": 0.0,
        "layers": "25",
        "plane": (0.0, 0.0, 1.0, -1.0),
        "questions": ("no: {object}",),
    }


def test_set_option_reads_numbers_as_decimal():
    assignments = ["max_new_tokens=064", "plane=[0, 010, 1, -8e-1]"]
    assert parse_assignments(Settings, assignments) == {
        "max_new_tokens": 64,
        "plane": (0.0, 10.0, 1.0, -0.8),
    }


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"max_tokens": 3}, "did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 0}, "from 1 to 256"),
        ({"max_new_tokens": True}, "type int"),
        ({"blur": float("nan")}, "finite"),
        ({"dtype": "int8"}, "one of auto"),
        ({"device": "gpu"}, "cuda:N"),
        ({"layers": "5-2"}, "ranges"),
        ({"questions": "the {object_name}"}, "not {object_name}"),
        ({"range_source": "plane"}, "needs the setting plane"),
    ],
)
def test_invalid_value_raises_setting_error_with_cause(changes, expected_message):
    with pytest.raises(SettingError, match=expected_message):
        Settings.from_preset(**changes)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + HEADING + format_settings_table())

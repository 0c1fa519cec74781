"""Teaching, on released weights and scikit-image's coffee cup."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
from PIL import Image

from tokag_ros.cli.main import main
from tokag_ros.grounding import BadInput, Status
from tokag_ros.grounding.examples import ExampleStore

COFFEE = skimage.data.coffee()
HANDLE = cv2.fillPoly(
    np.zeros((400, 600), np.uint8),
    [np.array([(185, 225), (245, 222), (268, 260), (235, 315), (183, 310)])],
    1,
).view(bool)
CLICK = (215, 278)


def transpose_image(image):
    return np.ascontiguousarray(np.rot90(image[:, ::-1]))


@pytest.fixture(scope="module")
def taught(cpu, tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    grounder = cpu.with_settings(cpu.settings.replace(examples=str(directory)))
    return grounder, grounder.teach(COFFEE, "Serve", "the blue fixture 12", point=CLICK)


def test_click_gives_part_mask_inside_object_mask(taught):
    _, example = taught
    assert HANDLE[example.part_mask].mean() > 0.8 and example.part_mask[HANDLE].mean() > 0.3
    assert example.object_mask[200, 350] and not example.object_mask[380, 580]
    assert example.overlay[CLICK[::-1]].argmax() == 1  # green


def test_arbitrary_name_is_found_in_another_view_without_vlm(taught):
    grounder, example = taught
    result = grounder.ground(transpose_image(COFFEE), "serve", "blue fixture 12")
    assert result.status == Status.OK and transpose_image(HANDLE)[result.pixel[::-1]]
    assert result.examples == (example.name,) and "image" not in result.timings


def test_absent_taught_object_is_object_not_found(taught):
    result = taught[0].ground(skimage.data.chelsea(), "serve", "blue fixture 12")
    assert result.status == Status.OBJECT_NOT_FOUND and "examples" in result.message


def test_occluded_taught_part_is_part_not_found(taught):
    without = cv2.inpaint(COFFEE, cv2.dilate(HANDLE.view(np.uint8), np.ones((9, 9))), 5, 0)
    assert taught[0].ground(without, "serve", "blue fixture 12").status == Status.PART_NOT_FOUND


def test_examples_do_not_affect_other_requests(cpu, taught):
    actual, expected = (grounder.ground(COFFEE, "hold", "cup") for grounder in (taught[0], cpu))
    np.testing.assert_array_equal(actual.heatmap, expected.heatmap)
    assert actual.examples == ()


@pytest.mark.parametrize(("action", "is_shared"), [("pick up", True), ("fill", False)])
def test_example_for_hold_serves_only_actions_on_the_same_part(cpu, action, is_shared):
    directory = Path(__file__).parent / "examples_format_1"
    grounder = cpu.with_settings(cpu.settings.replace(examples=str(directory)))
    result = grounder.ground(COFFEE, action, "fixture 12")
    assert bool(result.examples) == is_shared
    assert (result.status == Status.OK and HANDLE[result.pixel[::-1]]) == is_shared


def test_format_1_example_is_used_and_file_change_applies_at_once(cpu, tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "examples_format_1", tmp_path / "copy")
    grounder = cpu.with_settings(cpu.settings.replace(examples=str(directory)))
    result = grounder.ground(COFFEE, "hold", "fixture 12")
    assert result.status == Status.OK and HANDLE[result.pixel[::-1]]
    (directory / result.examples[0] / "part.png").unlink()
    with pytest.raises(BadInput, match=f"{result.examples[0]}.*damaged"):
        grounder.ground(COFFEE, "hold", "fixture 12")


@pytest.fixture
def index(tmp_path):
    for name, arrange in (("a", np.asarray), ("b", transpose_image)):
        Image.fromarray(arrange(COFFEE[::2, ::2])).save(tmp_path / f"{name}.png")
        Image.fromarray(arrange(HANDLE[::2, ::2])).save(tmp_path / f"{name}-part.png")
    rows = ["a.png,a-part.png,serve,jig", "b.png,b-part.png,serve,jig", "a.png,none,hold,axe"]
    (tmp_path / "index.csv").write_text("\n".join(["image,mask,action,object", *rows]))
    return str(tmp_path / "index.csv")


def test_teach_command_adds_positive_rows_of_index(index, tmp_path, capsys):
    assert main(["teach", index, f"--set=examples={tmp_path / 'new'}", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["examples"]
    assert [x.name for x in ExampleStore(str(tmp_path / "new")).list_entries()] == [
        x["name"] for x in rows
    ]
    assert len(rows) == 2 and all(Path(row["overlay"]).is_file() for row in rows)


def test_eval_teaches_each_case_from_another_image(index, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert main(["eval", index, "--preset=cpu", "--examples=1", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["count"], scores["ok_and_right"], scores["absent_count"]) == (2, 1, 0)

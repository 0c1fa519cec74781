"""The cpu preset on scikit-image's coffee cup (CC0, Rachel Michetti) and Middlebury motorcycle."""

from unittest import mock

import cv2
import numpy as np
import pytest
import skimage.data

from tokag_ros.core.request import Query
from tokag_ros.geometry.masks import compute_distance_transform
from tokag_ros.grounding import Grounder, Settings, Status
from tokag_ros.models import ModelError
from tokag_ros.models.detections import Boxes
from tokag_ros.models.weights import locate_model
from tokag_ros.pipeline.language_priors import rank_part_names

COFFEE = skimage.data.coffee()
HANDLE = np.array([(185, 225), (245, 222), (268, 260), (235, 315), (183, 310)])


def compute_handle_distance_px(pixel):
    return max(-cv2.pointPolygonTest(HANDLE, pixel, measureDist=True), 0)


def get_best_part_name(grounder, action, object):
    return rank_part_names(grounder.models.engine, Query(action, object), 10)[0].name


def test_cpu_finds_seat_of_object_outside_coco_classes(cpu):
    result = cpu.ground(skimage.data.stereo_motorcycle()[0], "sit on", "motorbike")
    x, y = result.pixel
    assert result.status == Status.OK
    assert 170 < x < 370 and 150 < y < 220  # the seat


def test_cpu_holds_a_cup_by_its_handle(cpu):
    result = cpu.ground(COFFEE, "hold", "cup")
    assert (result.status, result.answer) == (Status.OK, "The handle")
    assert compute_handle_distance_px(result.pixel) == 0


def test_cpu_holds_a_coffee_mug_by_its_handle(cpu):
    assert compute_handle_distance_px(cpu.ground(COFFEE, "hold", "coffee mug").pixel) == 0


def test_synonym_among_reference_names_does_not_lower_the_contrast(cpu):
    with_synonym, alone, with_other = (
        cpu.models.matcher.compute_name_contrast(COFFEE, np.ones((8, 8), bool), "mug", names)
        for names in [("book", "cup"), ("book",), ("book", "bowl")]
    )
    assert with_synonym == pytest.approx(alone, abs=1e-3) and with_other < alone - 0.1


def test_axe_part_name_depends_on_action(cpu):
    names = [get_best_part_name(cpu, action, "axe") for action in ("hold", "chop")]
    assert names[0] == "handle" and names[1] in ("blade", "head")


@pytest.mark.parametrize("name", ["scissors", "hammer"])
def test_cpu_refuses_absent_object(cpu, name):
    assert cpu.ground(COFFEE, "hold", name).status == Status.OBJECT_NOT_FOUND


def test_knife_part_name_depends_on_action(cpu):
    names = [get_best_part_name(cpu, action, "knife") for action in ("pick up", "cut")]
    assert names == ["handle", "blade"]


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_released_qwen_and_clipseg_select_cup_handle(preset):
    try:
        locate_model(Settings().segmenter), locate_model(Settings().vlm)
    except ModelError as error:
        pytest.skip(f"the released weights are unavailable: {error}"[:120])
    result = Grounder.from_preset(preset).ground(COFFEE, "hold", "cup")
    assert result.status == Status.OK
    assert "handle" in result.answer
    assert (
        compute_handle_distance_px(result.pixel) <= 30
    )  # one and a half of the paper's blur sigmas


def test_part_name_may_start_with_the_verb(cpu):
    assert get_best_part_name(cpu, "hand over", "hammer") == "handle"


def test_part_mask_lies_inside_non_rectangular_instance_mask(cpu):
    result = cpu.ground(COFFEE, "hold", "cup")
    mask, region = result.object_mask, result.regions[0]
    _, _, width, height = cv2.boundingRect(mask.view(np.uint8))
    assert mask[region.pixel[::-1]] and not (region.mask & ~mask).any()
    assert mask.sum() < 0.8 * width * height and not mask[370, 300]  # the saucer


@pytest.mark.parametrize(
    ("rgb", "name"),
    [
        (skimage.data.stereo_motorcycle()[0], "cardboard box"),
        (COFFEE, "saucer"),
    ],
)
def test_object_without_handle_is_picked_up_by_body(cpu, rgb, name):
    result = cpu.ground(rgb, "pick up", name)
    assert result.status == Status.OK
    np.testing.assert_array_equal(result.regions[0].mask, result.object_mask)
    inside = compute_distance_transform(result.object_mask)
    assert inside[result.pixel[::-1]] > 0.8 * inside.max()


def draw_two_cups(turns):
    """Return two half-size cups on a table, the right one rotated by `turns` times 90 degrees."""
    table = np.full((480, 640, 3), (150, 95, 55), np.uint8)
    cup = cv2.resize(COFFEE, (300, 200), interpolation=cv2.INTER_AREA)
    table[140:340, 10:310], table[140:340, 330:630] = cup, np.rot90(cup, turns)
    return table


def mark_xfail(reason):
    return pytest.mark.xfail(strict=True, reason=reason)


@pytest.mark.parametrize(
    "turns", [0, pytest.param(2, marks=mark_xfail("the inverted cup's handle has low confidence"))]
)
def test_each_of_two_cups_is_held_by_its_handle(cpu, turns):
    result = cpu.ground(draw_two_cups(turns), "hold", "cup")
    assert (result.status, result.answer) == (Status.OK, "The handle")
    first, second = result.regions
    assert first.confidence > second.confidence >= cpu.settings.min_confidence
    left, right = 2.0 * (np.array(sorted([first.pixel, second.pixel])) - [(10, 140), (330, 140)])
    assert compute_handle_distance_px(tuple(left)) == 0
    assert compute_handle_distance_px(tuple((599, 399) - right if turns else right)) == 0


def test_second_identical_cup_needs_no_vlm_prefill(cpu):
    engine = cpu.models.engine
    with mock.patch.object(engine, "prefill_image", wraps=engine.prefill_image) as prefill:
        assert len(cpu.ground(draw_two_cups(0), "hold", "cup").regions) == 2
    assert len({call.args[0].tobytes() for call in prefill.call_args_list}) == 1


def test_two_cups_in_wide_image_give_ok(cpu):
    assert cpu.ground(np.hstack([COFFEE, COFFEE])[::2, ::2], "hold", "cup").status == Status.OK


def test_color_selects_matching_instance_or_none(cpu):
    blue = COFFEE.copy()
    blue[:330, 160:420] = COFFEE[:330, 160:420, ::-1]
    both = np.hstack([COFFEE, blue])[::2, ::2]
    assert (
        compute_handle_distance_px(
            tuple(np.multiply(cpu.ground(both, "hold", "the blue cup").pixel, 2.0) - (600, 0))
        )
        == 0
    )
    assert cpu.ground(both, "hold", "the green cup").status == Status.OBJECT_NOT_FOUND


@pytest.mark.parametrize(
    "false_box_xyxy",
    [
        pytest.param(
            (150, 0, 430, 14),
            marks=mark_xfail("only the VLM rejects the false box, so the selection is refused"),
        ),
        (172, 18, 410, 110),
    ],
    ids=["adjacent", "sliver"],
)
def test_selector_prefers_taught_instance_to_false_detection(
    cpu, tmp_path, monkeypatch, false_box_xyxy
):
    grounder = cpu.with_settings(cpu.settings.replace(examples=str(tmp_path)))
    grounder.teach(COFFEE, "hold", "cup", point=(215, 278))
    detections = Boxes(np.float32([false_box_xyxy]) / np.float32([600, 400] * 2), np.float32([0.1]))
    monkeypatch.setattr(cpu.models.segmenter, "detect_object", lambda *_: detections)
    result = grounder.ground(COFFEE, "hold", "top cup")
    assert result.status == Status.OK and compute_handle_distance_px(result.pixel) == 0

"""The Python interface, on small random models with the segmenter's output set by the test."""

import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tokag_ros.geometry import Camera
from tokag_ros.geometry.masks import dilate_mask
from tokag_ros.grounding import (
    BadInput,
    Cancelled,
    Grounder,
    InvalidRequest,
    ModelError,
    SettingError,
    Status,
)
from tokag_ros.models.detections import Boxes, ProbabilityMap
from tokag_ros.pipeline.presence import COEFFICIENTS_WITHOUT_OWLVIT
from tokag_ros.pipeline.prompting import VlmSession

SMALL = {"min_image_size": 256, "max_image_size": 384, "max_new_tokens": 4, "dtype": "float32"}
CAMERA = Camera.pinhole(320, 240, 300, 300, 160, 120)
RGB = np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8)
DEPTH = np.full((240, 320), 0.74, np.float32)


@pytest.fixture(scope="module")
def paper(tiny_models):
    return Grounder.from_preset("paper", device="cpu", **tiny_models, **SMALL)


@pytest.fixture
def zoomed(paper):
    return replace_settings(
        paper, zoom=True, soft_mask=True, object_threshold=0.5, min_object_area=0.002
    )


@pytest.fixture
def set_objects(paper, monkeypatch):
    """Stub the segmenter with objects (x, y, width, height, probability) in its input."""

    def stub_segmenter(*objects):
        def detect_object(rgb, name):
            probability = np.full(rgb.shape[:2], 0.01, np.float32)
            for x, y, width, height, score in objects:
                probability[y : y + height, x : x + width] = score
            return ProbabilityMap(probability)

        monkeypatch.setattr(paper.models.segmenter, "detect_object", detect_object)

    return stub_segmenter


@pytest.fixture
def pass_lengths(paper):
    """The index of tokens in each pass through the text model."""
    counts = []
    layer = paper.models.engine.model.get_decoder().layers[0].mlp.down_proj
    with layer.register_forward_hook(lambda _, __, hidden: counts.append(len(hidden))):
        yield counts


def replace_settings(grounder, **changes):
    return grounder.with_settings(grounder.settings.replace(**changes))


def is_inside(pixel, x, y, width, height):
    return x <= pixel[0] < x + width and y <= pixel[1] < y + height


def test_image_without_depth_gives_heatmap_and_no_position(paper):
    result = paper.ground(RGB, "hold", "cup")
    assert (result.status, result.position) == (Status.OK, None)
    assert (result.heatmap.shape, result.heatmap.dtype) == ((240, 320), np.float32)
    assert (result.heatmap.min(), result.heatmap[result.pixel[::-1]]) == (0, 1)


def test_position_follows_range_source_and_needs_valid_depth(paper):
    assert paper.ground(RGB, "hold", "cup", depth_m=DEPTH, camera=CAMERA).position[2] == DEPTH[0, 0]
    without_depth = paper.ground(RGB, "hold", "cup", depth_m=DEPTH * 0, camera=CAMERA)
    assert (without_depth.status, without_depth.position) == (Status.NO_DEPTH, None)
    assert without_depth.heatmap.max() == 1
    table = replace_settings(paper, range_source="plane", plane=(0, 0, 1, -0.5))
    assert table.ground(RGB, "hold", "cup", camera=CAMERA).position[2] == pytest.approx(0.5)
    none = replace_settings(paper, range_source="none").ground(
        RGB, "a", "b", depth_m=DEPTH, camera=CAMERA
    )
    assert (none.status, none.position) == (Status.OK, None)


def test_result_is_bit_identical_after_intervening_request(paper):
    paper = replace_settings(paper, draft_from_history=False)  # a draft may change the rounding
    first = paper.ground(RGB, "wash", "cup")
    replace_settings(paper, max_image_size=256).ground(RGB[:100, :300], "cut", "knife")
    np.testing.assert_array_equal(paper.ground(RGB, "wash", "cup").heatmap, first.heatmap)


def test_image_is_prefilled_again_only_when_its_cache_key_changes(paper, pass_lengths):
    def count_prefills(grounder, rgb, **options):
        pass_lengths.clear()
        grounder.ground(rgb, "hold", "cup", **options)
        return sum(count > 144 for count in pass_lengths)

    rgb = RGB.copy()
    count_prefills(paper, rgb)
    assert count_prefills(paper, rgb.copy()) == 0
    assert len(pass_lengths) == 1  # and the question, asked before, takes one step
    rgb[0, 0, 0] ^= 1
    assert count_prefills(paper, rgb) == 1
    assert count_prefills(replace_settings(paper, system_prompt="Hello."), rgb) == 1
    assert count_prefills(paper, rgb, roi=(0, 0, 300, 240)) == 1


def test_request_text_is_normalized_and_braces_stay_literal(paper):
    paper = replace_settings(paper, draft_from_history=False)
    expected = paper.ground(RGB, "cut with", "knife").heatmap
    np.testing.assert_array_equal(paper.ground(RGB, "Cut_With ", " Knife").heatmap, expected)
    assert paper.ground(RGB, "{}{object}", "<|image_pad|><|endoftext|>").status == Status.OK


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"action": " _ "}, InvalidRequest, "action is empty"),
        ({"object": "x" * 201}, InvalidRequest, "limit is 200"),
        ({"object": "x" * 90}, InvalidRequest, "77 at most"),
        ({"object": "cup\0"}, InvalidRequest, "control or surrogate"),
        ({"parts": "handle"}, InvalidRequest, "list of names"),
        ({"roi": (400, 0, 10, 10)}, InvalidRequest, "contains no pixel"),
        ({"rgb": RGB[..., 0]}, BadInput, "uint8 of shape"),
        ({"rgb": RGB[:0]}, BadInput, "empty"),
        ({"depth_m": DEPTH}, BadInput, "calibration"),
        ({"depth_m": DEPTH.astype(np.uint16), "camera": CAMERA}, BadInput, "metres"),
        ({"depth_m": DEPTH[:180], "camera": CAMERA}, BadInput, "align"),
        ({"rgb": RGB[:200], "camera": CAMERA}, BadInput, "calibration is for 320 x 240"),
    ],
)
def test_invalid_argument_raises_and_names_the_cause(paper, arguments, error, text):
    with pytest.raises(error, match=text):
        paper.ground(**{"rgb": RGB, "action": "hold", "object": "cup", **arguments})


@pytest.mark.parametrize("shape", [(1, 1), (2, 500), (500, 3)])
def test_extreme_aspect_ratio_gives_status_and_finite_heatmap(paper, zoomed, shape):
    for grounder in (paper, zoomed):
        result = grounder.ground(np.resize(RGB, (*shape, 3)), "hold", "cup")
        assert result.status in (Status.OK, Status.OBJECT_NOT_FOUND, Status.PART_NOT_FOUND)
        assert result.heatmap is None or np.isfinite(result.heatmap).all()


@pytest.mark.parametrize("detection", [(50, 50, 80, 80, 0.45), (50, 50, 8, 8, 0.99)])
def test_low_score_or_small_area_is_object_not_found(zoomed, set_objects, pass_lengths, detection):
    set_objects(detection)
    result = zoomed.ground(RGB, "hold", "cup", depth_m=DEPTH, camera=CAMERA)
    assert (result.status, result.regions, pass_lengths) == (Status.OBJECT_NOT_FOUND, (), [])
    assert result.object_score == pytest.approx(detection[-1])


def test_paper_refuses_only_an_empty_mask(paper, set_objects):
    set_objects((50, 50, 80, 80, 0.2))
    assert paper.ground(RGB, "hold", "cup").status == Status.OK
    set_objects()
    assert paper.ground(RGB, "hold", "cup").status == Status.OBJECT_NOT_FOUND


def test_instances_are_ranked_by_confidence_with_one_peak_each(zoomed, set_objects):
    boxes = [(20, 30, 60, 60), (200, 120, 80, 70)]
    set_objects(*[(*box, 0.9) for box in boxes])
    result = zoomed.ground(RGB, "hold", "cup", depth_m=DEPTH, camera=CAMERA)
    first, second = result.regions
    assert (first.instance, second.instance) == (0, 1)
    assert first.confidence >= second.confidence
    assert all(any(is_inside(region.pixel, *box) for region in result.regions) for box in boxes)
    assert first.pose and second.pose
    assert result.heatmap[first.pixel[::-1]] == 1 > result.heatmap[second.pixel[::-1]] > 0


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("the cup on the left", 0),
        ("the middle cup", 1),
        ("the rightmost cup", 2),
        ("the nearest cup", 1),
        ("the farthest cup", 2),
        ("the largest cup", 2),  # in metres: in pixels it is the smallest
        ("the smallest cup", 1),
        ("the green cup", 0),
    ],
)
def test_selector_or_color_selects_one_instance(zoomed, set_objects, text, index):
    boxes = [(10, 90, 70, 70), (120, 90, 60, 60), (230, 90, 50, 50)]
    set_objects(*[(*box, 0.9) for box in boxes])
    rgb, depth_m = RGB // 8 + 200, DEPTH.copy()
    rgb[90:160, 10:80] = (30, 160, 50)
    depth_m[:, 100:200], depth_m[:, 200:] = 0.5, 1.5
    result = zoomed.ground(rgb, "hold", text, depth_m=depth_m, camera=CAMERA)
    assert len(result.regions) == 1 and is_inside(result.pixel, *boxes[index])


@pytest.mark.parametrize(
    ("text", "status", "advice"),
    [
        ("the red cup", Status.OBJECT_NOT_FOUND, "none fits those words"),
        ("the middle cup", Status.OBJECT_NOT_FOUND, "none is in the middle"),
        ("the nearest cup", Status.NO_DEPTH, "without depth"),
    ],
)
def test_unsatisfied_selector_or_color_is_refused(zoomed, set_objects, text, status, advice):
    set_objects((20, 30, 60, 60, 0.9), (200, 120, 80, 70, 0.9))
    result = zoomed.ground(RGB // 8 + 200, "hold", text)
    assert (result.status, result.regions) == (status, ()) and advice in result.message


def test_selector_skips_candidate_that_vlm_rejects(zoomed, set_objects, monkeypatch):
    boxes = [(10, 90, 60, 60), (120, 90, 60, 60), (230, 90, 60, 60)]
    set_objects(*[(*box, 0.9) for box in boxes])
    monkeypatch.setattr(
        VlmSession, "compute_yes_logit", lambda _, instance, __: instance.crop.x - 50.0
    )
    result = replace_settings(zoomed, confirm_object=True).ground(RGB, "hold", "the left cup")
    assert is_inside(result.pixel, *boxes[1])


@pytest.fixture
def three_bowls(set_objects):
    """An image and the boxes of a white, a green and a white object, from left to right."""
    boxes = [(10, 90, 70, 70), (120, 90, 60, 60), (230, 90, 50, 50)]
    set_objects(*[(*box, 0.9) for box in boxes])
    rgb = RGB // 8 + 200
    rgb[90:150, 120:180] = (30, 110, 50)
    return rgb, boxes


@pytest.mark.parametrize(
    ("phrase", "expected_indices"),
    [
        ("non-white bowl", [1]),
        ("bowl that isn't green", [0, 2]),
        ("dark green bowl", [1]),
        ("right-side bowl", [2]),
        ("2nd bowl from left", [1]),
        ("second white bowl from the right", [0]),
        ("third largest bowl", [2]),
    ],
)
def test_negation_and_ordinal_select_expected_instances(
    zoomed, three_bowls, phrase, expected_indices
):
    rgb, boxes = three_bowls
    pixels = sorted(region.pixel for region in zoomed.ground(rgb, "hold", phrase).regions)
    assert len(pixels) == len(expected_indices)
    assert all(
        is_inside(pixel, *boxes[index])
        for pixel, index in zip(pixels, expected_indices, strict=True)
    )


@pytest.mark.parametrize(
    ("phrase", "reason"),
    [
        ("fourth bowl from the left", "number 4 was requested, and 3 found"),
        ("light green bowl", "none fits those words"),
        ("empty bowl", "matches 'empty'"),
        ("left empty bowl", "matches 'empty'"),
        ("20 cm bowl", "matches '20'"),
    ],
)
def test_unsatisfied_reference_is_object_not_found(zoomed, three_bowls, phrase, reason):
    result = zoomed.ground(three_bowls[0], "hold", phrase)
    assert result.status == Status.OBJECT_NOT_FOUND and reason in result.message


@pytest.mark.parametrize(
    ("phrase", "word"),
    [
        ("bowl opposite the box", "opposite"),
        ("top drawer on the left", "left"),
        ("knife with black handle", "with"),
        ("mug against shelf", "against"),
    ],
)
def test_unsupported_phrase_raises_and_names_the_word(zoomed, phrase, word):
    with pytest.raises(InvalidRequest, match=f"'{word}'"):
        zoomed.ground(RGB, "hold", phrase)


@pytest.mark.parametrize("name", ["back pack", "center punch", "red wine bottle"])
def test_compound_name_selects_no_position_or_color(zoomed, three_bowls, name):
    assert len(zoomed.ground(three_bowls[0], "hold", name).regions) == 3


@pytest.fixture
def set_detections(paper, monkeypatch):
    """Stub the models with rows of (box, detector score, logits above min_presence, VLM logit)."""

    def set_rows(*rows):
        boxes, scores, margins, vlm_logits = zip(*rows, strict=True)
        boxes_xyxy = np.array([(x, y, x + width, y + height) for x, y, width, height in boxes])
        detections = Boxes(np.float32(boxes_xyxy / (320, 240, 320, 240)), np.float32(scores))

        def find_row_index(pixels):
            # Each pixel's first two channels hold its coordinates, halved.
            observed_xyxy = 2.0 * np.append(pixels[:, :2].min(0), pixels[:, :2].max(0))
            return np.abs(boxes_xyxy - observed_xyxy).sum(1).argmin()

        def compute_name_contrast(rgb, mask, *_):
            offset = min_presence - COEFFICIENTS_WITHOUT_OWLVIT["bias"]
            return margins[find_row_index(rgb[mask])] + offset

        def compute_yes_logit(_, instance, __):
            return vlm_logits[np.abs(boxes_xyxy - instance.box_xyxy).sum(1).argmin()]

        min_presence = paper.settings.min_presence
        matcher = SimpleNamespace(compute_name_contrast=compute_name_contrast)
        monkeypatch.setattr(paper.models, "matcher", matcher)
        monkeypatch.setattr(paper.models.segmenter, "detect_object", lambda *_: detections)
        monkeypatch.setattr(VlmSession, "compute_yes_logit", compute_yes_logit)
        grounder = replace_settings(paper, zoom=True, object_threshold=0.01, confirm_object=True)
        image = np.uint8(np.dstack([*np.mgrid[:240, :320][::-1] // 2, RGB[..., 0]]))
        return lambda phrase, **options: grounder.ground(image, "hold", phrase, **options)

    return set_rows


LEFT_BOX, RIGHT_BOX = (20, 90, 70, 70), (220, 90, 70, 70)


def test_selector_refuses_when_uncertain_candidate_precedes_the_instance(set_detections):
    ground = set_detections((LEFT_BOX, 0.33, 2.5, 6.0), (RIGHT_BOX, 0.08, -2.0, 3.0))
    result = ground("right box")
    assert result.status == Status.OBJECT_NOT_FOUND and "(220, 90, 290, 160)" in result.message
    assert is_inside(ground("left box").pixel, *LEFT_BOX)


def test_selector_refuses_when_only_the_vlm_rejects_a_present_candidate(set_detections):
    ground = set_detections((LEFT_BOX, 0.33, 2.5, 6.0), (RIGHT_BOX, 0.3, 0.5, -2.0))
    result = ground("right box")
    assert result.status == Status.OBJECT_NOT_FOUND and "(220, 90, 290, 160)" in result.message


def test_selector_ignores_weak_candidate_that_vlm_rejects(set_detections):
    ground = set_detections((LEFT_BOX, 0.33, 2.5, 6.0), (RIGHT_BOX, 0.08, -2.0, -2.0))
    assert is_inside(ground("largest box").pixel, *LEFT_BOX)
    assert is_inside(ground("middle box").pixel, *LEFT_BOX)


def test_only_instance_is_refused_on_the_opposite_side_of_the_image(set_detections):
    ground = set_detections((LEFT_BOX, 0.33, 2.5, 6.0))
    assert "opposite side" in ground("right box").message
    assert is_inside(ground("left box").pixel, *LEFT_BOX)


def test_selector_uses_members_instead_of_box_around_group(set_detections):
    group = (10, 80, 290, 90), 0.4, 6.0, 6.0
    ground = set_detections(group, (LEFT_BOX, 0.3, 5.0, 6.0), (RIGHT_BOX, 0.3, 5.0, 6.0))
    for phrase, expected_box in [("left sink", LEFT_BOX), ("right sink", RIGHT_BOX)]:
        result = ground(phrase)
        assert is_inside(result.pixel, *expected_box) and not result.object_mask[120, 155]


def test_selector_refuses_when_candidates_exceed_the_limit(set_detections):
    boxes = [(5 + 52 * column, 10 + 80 * row, 40, 40) for row in range(3) for column in range(6)]
    rows = [(box, 0.5 - box[0] / 2000, 5.0, 6.0) for box in boxes]
    result = set_detections(*rows)("rightmost book")
    assert result.status == Status.OBJECT_NOT_FOUND and "roi" in result.message


@pytest.mark.parametrize("scale", [0.5, 1, 3])
@pytest.mark.parametrize(
    ("margin", "vlm_logit", "is_found"),
    [(-0.5, 9.0, False), (0.5, 0.4, True), (0.5, -0.4, False), (4.0, -9.0, True)],
)
def test_presence_does_not_depend_on_scale_of_vlm_logit(
    set_detections, scale, margin, vlm_logit, is_found
):
    result = set_detections((LEFT_BOX, 0.3, margin, scale * vlm_logit))("box")
    assert (result.status != Status.OBJECT_NOT_FOUND) == is_found


@pytest.mark.parametrize("score", [0.02, 0.99])
def test_presence_does_not_depend_on_score_of_proposing_detector(set_detections, score):
    result = set_detections((LEFT_BOX, score, 1.0, 6.0), (RIGHT_BOX, 0.5, -1.0, 6.0))("box")
    assert [is_inside(region.pixel, *LEFT_BOX) for region in result.regions] == [True]


@pytest.mark.parametrize("height_m", [0.04, -0.04, None])
def test_matcher_sees_surroundings_of_candidate(set_detections, paper, monkeypatch, height_m):
    ground, surroundings = set_detections((LEFT_BOX, 0.3, 5.0, 6.0)), []

    def compute_name_contrast(rgb, mask, *_):
        surroundings.append(rgb[~dilate_mask(mask.copy(), 2)])
        return -20.0

    monkeypatch.setattr(paper.models.matcher, "compute_name_contrast", compute_name_contrast)
    depth_m = DEPTH.copy()
    depth_m[90:160, 20:90] -= height_m or 0
    ground("box", **({"depth_m": depth_m, "camera": CAMERA} if height_m else {}))
    assert len(np.unique(surroundings[0])) > 1


def test_object_below_detector_threshold_is_found_by_depth(set_detections):
    ground, depth_m = set_detections((LEFT_BOX, 0.001, 5.0, 6.0)), DEPTH.copy()
    depth_m[90:160, 20:90] -= 0.04
    assert ground("box").status == Status.OBJECT_NOT_FOUND
    assert is_inside(ground("box", depth_m=depth_m, camera=CAMERA).pixel, *LEFT_BOX)


def test_low_owlvit_score_does_not_reject_a_depth_segment(set_detections, paper, monkeypatch):
    ground, depth_m = set_detections((LEFT_BOX, 0.011, 1.0, 6.0)), DEPTH.copy()
    detect_object = paper.models.segmenter.detect_object
    owlvit = SimpleNamespace(supports_text=lambda _: True, detect_object=detect_object)
    monkeypatch.setattr(paper.models, "proposal_detector", owlvit)
    assert ground("box", depth_m=depth_m, camera=CAMERA).status == Status.OBJECT_NOT_FOUND
    depth_m[90:160, 20:90] -= 0.04
    assert is_inside(ground("box", depth_m=depth_m, camera=CAMERA).pixel, *LEFT_BOX)


def test_depth_is_not_segmented_when_the_detector_finds_the_object(set_detections):
    ground = set_detections((LEFT_BOX, 0.3, 5.0, 6.0))
    assert "tabletop" not in ground("box", depth_m=DEPTH, camera=CAMERA).timings


def test_examples_require_directory_and_models(paper, tmp_path):
    with pytest.raises(SettingError, match="setting examples"):
        paper.teach(RGB, "hold", "cup", point=(5, 5))
    with pytest.raises(SettingError, match="examples need"):
        replace_settings(paper, examples=str(tmp_path))


def test_heatmap_is_zero_outside_roi(zoomed, set_objects):
    set_objects((10, 10, 50, 50, 0.9))
    result = zoomed.ground(RGB, "hold", "cup", roi=(200, 100, 500, 100))
    assert is_inside(result.pixel, 210, 110, 50, 50)
    assert not result.heatmap[:, :200].any()


def test_small_crop_gets_fewer_image_tokens(zoomed, set_objects):
    for box, cells in [((50, 50, 40, 40), 8), ((5, 5, 310, 230), 12)]:
        set_objects((*box, 0.9))
        assert zoomed.ground(RGB, "hold", "cup").explanation.maps.shape[1:] == (cells, cells)


def test_low_confidence_keeps_heatmap_and_pixel_without_pose(paper):
    strict = replace_settings(paper, min_confidence=1.0)
    result = strict.ground(RGB, "hold", "cup", depth_m=DEPTH, camera=CAMERA)
    assert (result.status, result.position) == (Status.PART_NOT_FOUND, None)
    assert result.heatmap[result.pixel[::-1]] == 1


def test_named_parts_share_one_prefill_and_one_decode_step(zoomed, set_objects, pass_lengths):
    set_objects((60, 40, 120, 120, 0.9))
    rgb = RGB[::-1]
    result = zoomed.ground(
        rgb, "pour", "kettle", parts=["Handle", "spout"], depth_m=DEPTH, camera=CAMERA
    )
    assert [(region.instance, region.part) for region in result.regions] == [
        (0, "handle"),
        (0, "spout"),
    ]
    assert all(region.pose for region in result.regions)
    assert len(pass_lengths) == 2
    alone = zoomed.ground(rgb, "pour", "kettle", parts=["spout"])
    assert alone.pixel == result.regions[1].pixel


def test_token_selection_first_decodes_one_token(paper):
    result = replace_settings(paper, token_selection="first").ground(RGB, "hold", "cup")
    assert result.explanation.tokens == paper.ground(RGB, "hold", "cup").explanation.tokens[:1]


def test_compared_settings_share_attention_and_equal_separate_runs(paper, pass_lengths):
    changes = [{}, {"layers": "1-2", "heads": "0,3"}, {"soft_mask": True}, {"part_query": True}]
    changes += [
        {"token_selection": name, "top_k": 2} for name in ("first", "last", "mean", "top_k")
    ]
    variants = [paper.settings.replace(**change) for change in changes]
    paper.ground(RGB, "hold", "cup")
    pass_lengths.clear()
    results = paper.compare(variants, RGB, "hold", "cup")
    assert len(pass_lengths) == 1
    for settings, result in zip(variants, results, strict=True):
        alone = paper.with_settings(settings).ground(RGB, "hold", "cup")
        np.testing.assert_allclose(result.heatmap, alone.heatmap, atol=1e-4)
    assert len({result.heatmap.tobytes() for result in results}) >= 6


def test_several_questions_average_their_attention_maps(paper):
    questions = ("Where do you {action} it?", "Which part of the {object}?")
    linear = replace_settings(paper, power=1.0)
    parts = [
        replace_settings(linear, questions=text).ground(RGB, "hold", "cup").heatmap
        for text in questions
    ]
    both = replace_settings(linear, questions=questions).ground(RGB, "hold", "cup").heatmap
    basis = np.stack([*parts, np.ones_like(both)], axis=-1).reshape(-1, 3)
    weights = np.linalg.lstsq(basis, both.ravel(), rcond=None)[0]
    assert (weights[:2] > 0.05).all()
    np.testing.assert_allclose(basis @ weights, both.ravel(), atol=1e-3)


@pytest.mark.parametrize("fault", ["memory", "nan"])
def test_failed_inference_returns_status_and_next_request_succeeds(paper, fault):
    def inject_fault(_, __, hidden):
        if fault == "memory":
            raise torch.OutOfMemoryError("out of memory")
        return hidden * torch.nan

    paper = replace_settings(paper, draft_from_history=False)
    expected = paper.ground(RGB, "hold", "cup").heatmap
    layer = paper.models.engine.model.get_decoder().layers[0].mlp.down_proj
    with layer.register_forward_hook(inject_fault):
        assert paper.ground(RGB[::-1], "hold", "cup").status == Status.INFERENCE_FAILED
    np.testing.assert_array_equal(paper.ground(RGB, "hold", "cup").heatmap, expected)


def test_runtime_error_is_logged_with_traceback_and_not_reported_as_memory(paper, caplog):
    def inject_fault(*_):
        raise RuntimeError("shapes cannot be multiplied")

    with (
        paper.models.engine.model.get_decoder()
        .layers[0]
        .mlp.down_proj.register_forward_hook(inject_fault)
    ):
        result = paper.ground(RGB[::-1], "hold", "cup")
    assert result.status == Status.INFERENCE_FAILED
    assert "memory" not in result.message.lower()
    assert "Traceback" in caplog.text and "in inject_fault" in caplog.text


@pytest.mark.parametrize(("value", "unit"), [(740.0, "millimetres"), (65.535, "saturated")])
def test_depth_beyond_max_depth_is_refused_with_likely_unit(paper, value, unit):
    result = paper.ground(RGB, "hold", "cup", depth_m=np.full_like(DEPTH, value), camera=CAMERA)
    assert (result.status, result.position) == (Status.NO_DEPTH, None)
    assert unit in result.message


@pytest.mark.parametrize("shape", [(1, 16384), (16384, 40)])
def test_memory_is_proportional_to_pixel_count_at_extreme_aspect_ratio(paper, set_objects, shape):
    set_objects((0, 0, 16384, 16384, 0.9))
    tracemalloc.start()
    try:
        assert paper.ground(np.resize(RGB, (*shape, 3)), "hold", "cup").heatmap.shape == shape
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("change", [{"system_prompt": "a<|im_end|>"}, {"layers": "1" * 5000}])
def test_value_unsupported_by_model_raises_setting_error(paper, change):
    with pytest.raises(SettingError, match=next(iter(change))):
        replace_settings(paper, **change)


def test_cancellation_stops_between_decode_steps(paper, pass_lengths):
    with pytest.raises(Cancelled):
        paper.ground(RGB[:, ::-1], "peel", "cup", cancelled=lambda: len(pass_lengths) == 2)
    assert len(pass_lengths) == 2


def test_layer_index_out_of_range_raises_setting_error(paper):
    with pytest.raises(SettingError, match="0 to 2"):
        replace_settings(paper, layers="3")


def test_missing_or_wrong_checkpoint_raises_with_remedy(tiny_models, tmp_path):
    with pytest.raises(ModelError, match=r"tokag fetch.*preset:=cpu"):
        Grounder.from_preset("paper", vlm=str(tmp_path / "absent"))
    with pytest.raises(ModelError, match="is of type clipseg"):
        Grounder.from_preset("paper", vlm=tiny_models["segmenter"], segmenter=tiny_models["vlm"])


def test_missing_torch_names_the_interpreter(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokag_ros.models.model_set", None)
    with pytest.raises(ModelError, match=sys.executable):
        Grounder.from_preset("paper")

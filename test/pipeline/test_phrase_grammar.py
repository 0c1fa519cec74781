"""Parsing of object phrases, colour terms and free answers."""

import random

import numpy as np
import pytest
from random_phrases import find_violations, parse_or_get_error

from tokag_ros.grounding import InvalidRequest
from tokag_ros.pipeline.object_reference import ColorAttribute, ObjectReference, Ordering, Selector
from tokag_ros.pipeline.phrase_grammar import parse_object_phrase
from tokag_ros.pipeline.selection import COLOR_RANGES, compute_color_fraction, has_obvious_colors


@pytest.mark.parametrize(
    ("text", "name", "colors", "ordering"),
    [
        ("the mug", "mug", (), None),
        ("the red coffee mug on the left", "coffee mug", ("red",), Ordering.LEFT),
        ("the leftmost cup", "cup", (), Ordering.LEFT),
        ("my big gray and white box", "box", ("grey", "white"), Ordering.LARGEST),
        ("the can closest to me", "can", (), Ordering.NEAREST),
        ("the bowl in the middle", "bowl", (), Ordering.MIDDLE),
        ("an orange", "orange", (), None),
        ("bottle of red wine", "bottle of red wine", (), None),
        ("first aid kit", "first aid kit", (), None),
        ("back pack", "back pack", (), None),
        ("center punch", "center punch", (), None),
        ("red wine bottle", "red wine bottle", (), None),
        ("the left red wine bottle", "red wine bottle", (), Ordering.LEFT),
        ("plastic red cup in the image", "plastic cup", ("red",), None),
    ],
)
def test_phrase_parses_to_name_colors_and_selector(text, name, colors, ordering):
    expected = ObjectReference(
        name, tuple(map(ColorAttribute, colors)), ordering and Selector(ordering)
    )
    assert parse_object_phrase(text) == expected


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("the cup opposite the bowl", "opposite"),
        ("the second cup", "second"),
        ("the small cup on the left", "left"),
        ("mug not red", "not"),
        ("bottle of red wine with a cork", "with"),
        ("cup between the box", "between"),
        ("cup next to", "to"),
        ("second cup left of the bowl", "second"),
        ("cup on the box in the bin under the shelf", "under"),
        ("glass nearest box", "nearest"),
        ("glass touching box", "touching"),
        ("handle of the mug", "of"),
        ("non-red and white box", "non|and"),
        ("black-handled knife", "black"),
        ("darkest bowl", "darkest"),
        ("bowl 2", "2"),
        ("2 coffee mugs", "2"),
        ("mug facing left", "facing"),
    ],
)
def test_unsupported_word_is_named_in_error(text, word):
    with pytest.raises(InvalidRequest, match=f": '({word})' "):
        parse_object_phrase(text)


@pytest.mark.parametrize(
    ("text", "name", "expected_constraints"),
    [
        ("the item on the left shelf", "object", ["on 'shelf'"]),
        ("orange between the orange and the apple", "orange", ["between 'orange' and 'apple'"]),
        ("cup between the two red boxes", "cup", ["between 'red box'"]),
        ("cup left of the can and behind the box", "cup", ["left of 'can'", "behind 'box'"]),
        ("cup on the table next to the bowl", "cup", ["on 'table'", "next to 'bowl'"]),
        ("the farthest can from the mug", "can", ["farthest from 'mug'"]),
        ("pen in the middle of the tray", "pen", ["on the middle part of 'tray'"]),
    ],
)
def test_relation_attaches_to_expected_name(text, name, expected_constraints):
    reference = parse_object_phrase(text)
    assert (reference.name, reference.selector) == (name, None)
    assert list(map(str, reference.constraints)) == expected_constraints


def test_phrase_with_too_many_anchors_is_rejected():
    with pytest.raises(InvalidRequest, match="5 other objects; the limit is 4"):
        parse_object_phrase("cup " + " and ".join(["next to the box"] * 5))


def test_taught_name_is_opaque_but_does_not_split_a_compound():
    taught_names = {"top drawer", "pack"}
    assert parse_object_phrase("the top drawer", taught_names) == ObjectReference("top drawer")
    assert parse_object_phrase("back pack", taught_names) == ObjectReference("back pack")
    assert parse_object_phrase("top drawer handle", taught_names).selector == Selector(Ordering.TOP)


def test_generated_phrases_parse_as_intended_and_corrupted_ones_are_rejected():
    assert find_violations(seed=0, phrase_count=2000) == []


def test_arbitrary_token_sequence_parses_or_raises_invalid_request():
    tokens = "the left non red and of cup 2nd from that is - . , ' ( glass dark one fixture 12 杯"
    rng = random.Random(0)
    for _ in range(5000):
        text = rng.choice(" -").join(rng.choices(tokens.split(), k=rng.randint(1, 5)))
        outcome = parse_or_get_error(text)
        assert isinstance(outcome, InvalidRequest) or outcome.head_noun


@pytest.mark.parametrize(
    ("rgb", "color"),
    [
        ((200, 30, 35), "red"),
        ((40, 150, 60), "green"),
        ((30, 60, 170), "blue"),
        ((9,) * 3, "black"),
    ],
)
def test_saturated_color_matches_one_term(rgb, color):
    pixels = np.array([rgb], np.uint8)
    assert [term for term in COLOR_RANGES if compute_color_fraction(pixels, term)] == [color]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("cup", True), ("red cup", True), ("blue cup", False), ("non-blue cup", False)],
)
def test_only_a_color_that_covers_much_of_the_mask_is_obvious(text, expected):
    rgb = np.uint8([[(200, 20, 20)] * 3 + [(20, 20, 200)] * 7])
    mask = np.arange(10)[None] < 4
    assert has_obvious_colors(rgb, mask, parse_object_phrase(text).attributes) is expected

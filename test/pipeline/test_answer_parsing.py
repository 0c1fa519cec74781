"""Part names from free-form answers."""

import pytest

from tokag_ros.core.request import Query
from tokag_ros.pipeline.answer_parsing import parse_part_names


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The part of the cup used for 'hold' is the handle.", ["handle"]),
        ("The wooden handle of the cup is used for holding.", ["wooden handle"]),
        ("Handle.", ["handle"]),
        ("**Answer:** Handle", ["handle"]),
        ("People usually use the **rim** (the upper edge) of the cup.", ["rim"]),
        ("It is the cup\u2019s handle, which is the curved loop on the side.", ["handle"]),
        ("The handles of the cups are used for holding.", ["handles"]),
        ("When people hold a cup, they grip the base to keep it steady.", ["base"]),
        ("The handle allows you to hold the cup.", ["handle"]),
        ("The smooth, curved handle is used, as it protects the fingers.", ["curved handle"]),
        ("People wrap their fingers around the handle.", ["handle"]),
        ("The curved part of the cup used for holding is the handle.", ["handle", "curved part"]),
        ("The top part, known as the rim, is used.", ["rim", "top part"]),
        ("The handle (or ear) of the cup is used for grip and control.", ["handle", "ear"]),
        ("The lid, rim, or base is used.", ["lid", "rim", "base"]),
        ("People hold a cup by its handle or body.", ["handle", "body"]),
        ("People hold the cup itself.", ["body"]),
        ("The entire surface of the cup is used.", ["body"]),
        ("This cup doesn't have a handle, so people hold its body.", ["body"]),
        ("The handle is not used; the rim is.", ["rim"]),
    ],
)
def test_answer_yields_part_names_in_order(answer, expected):
    assert parse_part_names(answer, Query("hold", "cup")) == expected


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "The cup is used for holding.",
        "There is no cup in the image.",
        "No part of the cup is designed for holding.",
        "People use their hands, specifically the fingers and palm, to hold the cup.",
        "The part of the cup used for 'hold' is the",
        "It is unclear.",
    ],
)
def test_answer_without_part_yields_no_name(answer):
    assert parse_part_names(answer, Query("hold", "cup")) == []


@pytest.mark.parametrize(
    ("action", "object_name", "answer", "expected"),
    [
        ("hold", "knife", "Knives are held by the handle.", ["handle"]),
        ("hold", "pliers", "The plier's grips are used.", ["grips"]),
        ("peel", "mango", "The peel of the mango is used for 'peel'.", ["peel"]),
        ("throw", "football", "People throw the ball itself.", ["body"]),
        ("open", "c++ (box)", "The lid is used.", ["lid"]),
    ],
)
def test_query_words_are_distinguished_from_part_names(action, object_name, answer, expected):
    assert parse_part_names(answer, Query(action, object_name)) == expected

"""Selection of an instance by its relation to other objects."""

import re

import numpy as np
import pytest
from named_scenes import NamedScene, build_grounder, make_bin, make_block

from tokag_ros.grounding import Status

CROSS = NamedScene(
    [
        ("cup", make_block(-0.12, 0)),
        ("cup", make_block(0.3, 0)),
        ("cup", make_block(0, -0.2)),
        ("cup", make_block(0, 0.24)),
        ("bowl", make_block(0, 0)),
        ("can", make_block(0.42, 0.02)),
    ]
)
STACKS = NamedScene(
    [
        ("cup", make_block(-0.25, 0, base_m=0.03)),
        ("cup", make_block(0.25, 0.02, base_m=0.005)),
        ("cup", make_block(0, 0)),
        ("book", make_block(-0.25, 0, (0.18, 0.18, 0.03))),
        ("bin", make_bin(0.25, 0)),
    ]
)


@pytest.fixture(scope="module")
def grounder(tiny_models):
    return build_grounder(tiny_models)


@pytest.fixture
def ground(grounder, monkeypatch):
    def ground_phrase(scene, phrase, has_depth=True, **options):
        rgb = scene.stub_detector(grounder, monkeypatch)
        return grounder.ground(rgb, "hold", phrase, **scene.get_geometry(has_depth) | options)

    return ground_phrase


def get_selected_index(scene, result):
    assert result.object_mask is not None, result.message
    return np.bincount(scene.images[2][result.object_mask] + 1).argmax() - 1


@pytest.mark.parametrize("has_depth", [True, False], ids=["metres", "image"])
@pytest.mark.parametrize(
    ("scene", "phrase", "expected_index"),
    [
        (CROSS, "the cup left of the bowl", 0),
        (CROSS, "the cup to the right of the bowl", 1),
        (CROSS, "the cup in front of the bowl", 2),
        (CROSS, "the cup behind the bowl", 3),
        (CROSS, "the cup next to the can", 1),
        (CROSS, "the nearest cup to the bowl", 0),
        (CROSS, "the cup farthest from the can", 0),
        (CROSS, "the cup between the bowl and the can", 1),
        (CROSS, "the leftmost cup left of the can", 0),
        (CROSS, "the cup in front of the bowl left of the can", 2),
        (CROSS, "the bowl next to the leftmost cup", 4),
        (STACKS, "the cup on the book", 0),
        (STACKS, "the cup in the bin", 1),
    ],
)
def test_relation_selects_expected_instance(ground, scene, phrase, expected_index, has_depth):
    assert get_selected_index(scene, ground(scene, phrase, has_depth)) == expected_index


@pytest.mark.parametrize(
    ("phrase", "expected_index"),
    [
        ("the cup above the book", 0),
        ("the book below the left cup", 3),
        ("the cup on the table between the book and the bin", 2),
        ("the cup second nearest to the bin", 2),
    ],
)
def test_relation_with_depth_selects_expected_instance(ground, phrase, expected_index):
    assert get_selected_index(STACKS, ground(STACKS, phrase)) == expected_index


def test_nearest_is_judged_in_metres_when_image_distance_disagrees(ground):
    cups = [("cup", make_block(0.17, 0)), ("cup", make_block(0, 0.26))]
    scene = NamedScene([*cups, ("bowl", make_block(0, 0))], elevation_deg=30)
    results = [ground(scene, "cup nearest to the bowl", has_depth) for has_depth in (True, False)]
    assert [get_selected_index(scene, result) for result in results] == [0, 1]


@pytest.mark.parametrize(
    ("phrase", "expected_text"),
    [
        ("the can left of the bowl", "no candidate satisfies it"),
        ("the bowl on the can", "no candidate satisfies it"),
        ("the cup left of the can", "ambiguous between"),
        ("the cup left of the plate", "No 'plate' was found"),
        ("the cup between the two bowls", "needs two objects"),
    ],
)
def test_unmet_or_ambiguous_relation_is_refused(ground, phrase, expected_text):
    result = ground(CROSS, phrase)
    assert (result.status, result.regions) == (Status.OBJECT_NOT_FOUND, ())
    assert expected_text in result.message


def test_equal_distances_are_refused_with_rois_of_both_candidates(ground):
    cups = [("cup", make_block(-0.15, 0)), ("cup", make_block(0.15, 0))]
    scene = NamedScene([*cups, ("bowl", make_block(0, 0))])
    message = ground(scene, "the cup nearest to the bowl").message
    rois = np.array(re.findall(r"\((\d+), (\d+), (\d+), (\d+)\)", message), int)
    assert sorted(scene.get_index(tuple(roi[:2] + roi[2:] // 2)) for roi in rois) == [0, 1]

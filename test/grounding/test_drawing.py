import dataclasses

import numpy as np
import pytest

from tokag_ros.core.result import Explanation, SourceMaps
from tokag_ros.grounding import Region, Result, Status
from tokag_ros.grounding.drawing import explain, overlay


def make_result(height: int, width: int, token_count: int = 3) -> Result:
    heatmap = np.zeros((height, width), np.float32)
    heatmap[height // 2 :, width // 2 :] = 1
    maps = np.random.default_rng(0).random((token_count, 4, 4), np.float32)
    tokens = tuple(["The", " 把手", "\n"][index % 3] for index in range(token_count))
    return Result(
        Status.OK,
        heatmap=heatmap,
        object_mask=heatmap > 0,
        regions=(Region(0, "", (width - 1, height - 1), 0.5, heatmap > 0),),
        token_index=1,
        explanation=Explanation((0, 0, width, height), tokens, maps, maps.sum(axis=(1, 2))),
    )


def test_overlay_colors_only_nonzero_heatmap_and_marks_peak():
    rgb = np.full((100, 200, 3), 90, np.uint8)
    rgb.flags.writeable = False
    image = overlay(rgb, make_result(100, 200))
    assert (image[:50] == 90).all()
    red, _, blue = image[60, 120]
    assert red > 90 > blue
    assert image[-1, -1].min() > 200


def test_overlay_draws_failure_status_in_top_left_corner():
    image = overlay(np.full((100, 200, 3), 90, np.uint8), Result(Status.OBJECT_NOT_FOUND))
    assert (image[:15, :100] != 90).any()
    assert (image[30:] == 90).all()


@pytest.mark.parametrize(
    "change",
    [
        {"part_name": "lid"},
        {"status": Status.NO_DEPTH},
        {"regions": (Region(0, "", (199, 99), 0.9, np.ones((100, 200), bool)),)},
    ],
)
def test_caption_has_title_part_name_status_and_confidence(change):
    rgb, result = np.full((100, 200, 3), 90, np.uint8), make_result(100, 200)
    caption = overlay(rgb, result, "hold, cup")[:40]
    assert (overlay(rgb, result, "hold, jar")[:40] != caption).any()
    assert (overlay(rgb, dataclasses.replace(result, **change), "hold, cup")[:40] != caption).any()


@pytest.mark.parametrize("depth_m", [None, np.zeros((50, 100)), np.ones((50, 100))])
def test_explain_draws_each_source_map(depth_m):
    rgb, result = np.full((100, 200, 3), 90, np.uint8), make_result(100, 200)
    first, second = (
        explain(rgb, dataclasses.replace(result, source_maps=sources), depth_m=depth_m)
        for sources in (
            SourceMaps((50, 20, 60, 60), {"head": np.eye(4, dtype=np.float32), "matcher": values})
            for values in np.eye(4, dtype=np.float32).reshape(4, 2, 2)[:2]
        )
    )
    assert len(first) > len(explain(rgb, result)) and (first != second).any()


def test_explain_colors_depth_by_distance():
    rgb, sources = np.full((100, 200, 3), 90, np.uint8), SourceMaps((0, 0, 200, 100), {})
    result = Result(Status.NO_DEPTH, source_maps=sources)
    image = explain(rgb, result, depth_m=np.linspace(0.5, 1.0, 200)[None].repeat(100, 0))
    assert len(np.unique(image[-60], axis=0)) > 100


def test_explain_draws_one_tile_per_token_and_marks_selected_token():
    rgb = np.full((100, 200, 3), 90, np.uint8)
    short_result = make_result(100, 200)
    assert len(explain(rgb, make_result(100, 200, token_count=20))) > len(
        explain(rgb, short_result)
    )
    assert (
        explain(rgb, short_result) != explain(rgb, dataclasses.replace(short_result, token_index=2))
    ).any()


@pytest.mark.parametrize("size", [(1, 1), (2, 3000), (3000, 2)])
def test_overlay_and_explain_accept_extreme_image_sizes(size):
    rgb = np.zeros((*size, 3), np.uint8)
    named_result = make_result(*size)
    named_result = dataclasses.replace(
        named_result, regions=(dataclasses.replace(named_result.regions[0], part="lid"),)
    )
    for result in (named_result, Result(Status.INFERENCE_FAILED, "out of memory " * 40)):
        assert overlay(rgb, result).shape == rgb.shape
        assert explain(rgb, result).any()


def test_overlay_reports_missing_grasp_after_grasp_search():
    rgb, result = np.full((100, 200, 3), 90, np.uint8), make_result(100, 200)
    searched = dataclasses.replace(result, why_no_grasp="too wide")
    assert (overlay(rgb, searched) != overlay(rgb, result)).any()

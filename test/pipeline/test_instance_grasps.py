"""Grasps on two tools that lie side by side, with stub stages that predict the true masks."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from tokag_ros.core.observation import validate_observation
from tokag_ros.core.request import Query
from tokag_ros.geometry import Camera
from tokag_ros.geometry.masks import find_innermost_pixel
from tokag_ros.grounding import Settings, Status
from tokag_ros.pipeline.object_reference import ObjectReference
from tokag_ros.pipeline.runner import Pipeline
from tokag_ros.pipeline.types import InstanceCrop, PartHypothesis, PartPrediction, StageTimer

CAMERA = Camera.pinhole(280, 200, 300, 300, 140, 100)
YS, XS = np.indices((200, 280))
TOOL_COLUMNS = 110, 170
TOOL_MASKS = [(abs(XS - x) < 9) & (abs(YS - 100) < 50) for x in TOOL_COLUMNS]
PART_MASKS = {"handle": YS > 90, "head": YS <= 90, "body": YS >= 0}


def predict_part(instance, hypotheses, *_):
    name = hypotheses[0].name
    mask = instance.mask & PART_MASKS.get(name, True)
    confidence = 0.9 if name in PART_MASKS else 0.1
    heatmap, peak_xy = mask.astype(np.float32), find_innermost_pixel(mask)
    return PartPrediction(hypotheses[0], heatmap, peak_xy, mask, {}, confidence)


def ground_tools(**options):
    rgb, depth_m = np.zeros((*YS.shape, 3), np.uint8), np.where(np.any(TOOL_MASKS, 0), 0.47, 0.5)
    observation = validate_observation(rgb, depth_m=depth_m, camera=CAMERA)
    instances = [
        InstanceCrop(observation.roi, rgb, mask, 1.0, 128, True, (0, 0, 280, 200), mask=mask)
        for mask in TOOL_MASKS
    ]
    pipeline = Pipeline(
        detector=SimpleNamespace(detect_instances=lambda *_: iter(instances)),
        segment_instance=lambda instance: instance,
        build_exemplar_hypotheses=None,
        proposer=SimpleNamespace(
            propose_parts=lambda _, query, __: [
                [PartHypothesis(name, is_body=name == "body")] for name in query.parts or ["handle"]
            ]
        ),
        fusion=SimpleNamespace(predict_part=predict_part),
        settings=Settings(),
        timer=StageTimer(),
    )
    query = Query.parse("hand over", "tool", grasps=3, **options)
    return pipeline.process_query(observation, query, ObjectReference("tool"), ())


def project_grasps(region):
    assert region.grasps, region.why_no_grasp
    return CAMERA.project(np.array([grasp.position_m for grasp in region.grasps])).T


def test_first_region_of_each_instance_gets_grasps():
    result = ground_tools(parts=["handle", "head"])
    assert result.grasps == result.regions[0].grasps
    assert [bool(region["grasps"]) for region in result.as_json()["regions"]] == [True, False] * 2
    for region, column in zip(result.regions[::2], TOOL_COLUMNS, strict=True):
        xs, ys = project_grasps(region)
        assert abs(xs - column).max() < 8 and ys.min() > 90


@pytest.mark.parametrize("parts", [[], ["body"], ["head"]])
def test_avoided_handle_moves_pose_and_grasps_to_rest_of_tool(parts):
    result = ground_tools(parts=parts, avoid_parts=["handle"])
    assert len(result.regions) == 2
    for region in result.regions:
        assert region.pose.pixel[1] < 90
        assert project_grasps(region)[1].max() < 80


def test_avoided_body_leaves_grasps_on_handle():
    assert project_grasps(ground_tools(avoid_parts=["body"]).regions[0])[1].min() > 95


def test_avoided_part_that_is_not_found_gives_no_grasp():
    result = ground_tools(parts=["handle"], avoid_parts=["spout"])
    assert result.status is Status.OK and not any(region.grasps for region in result.regions)
    assert "'spout' in avoid_parts was not found" in result.why_no_grasp


def test_regions_without_pose_have_no_grasps():
    result = ground_tools()
    assert not any(region.grasps for region in result.with_status(Status.LOST, "").regions)
    assert not dataclasses.replace(result.regions[1], pose=None).grasps

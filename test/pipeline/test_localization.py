"""Regions from synthetic part predictions on a bottle."""

import cv2
import numpy as np
import pytest

from tokag_ros.core.observation import validate_observation
from tokag_ros.core.request import Query
from tokag_ros.geometry import Camera
from tokag_ros.grounding import Settings, Status
from tokag_ros.pipeline.localization import build_result, localize_parts
from tokag_ros.pipeline.types import InstanceCrop, PartHypothesis, PartPrediction

CAMERA = Camera.pinhole(160, 160, 300, 300, 80, 80)
YS, XS = np.indices((160, 160))
SPOUT_MASK = (abs(XS - 80) < 10) & (YS > 20) & (YS <= 50)
BOTTLE_MASK = SPOUT_MASK | ((abs(XS - 80) < 30) & (YS > 50) & (YS < 140))


def make_heatmap(center_y, sigma_px, mask=BOTTLE_MASK):
    return np.exp(-((XS - 80) ** 2 + (YS - center_y) ** 2) / (2 * sigma_px**2)) * mask


def localize_heatmaps(**heatmaps):
    rgb, depth_m = np.zeros((160, 160, 3), np.uint8), np.where(BOTTLE_MASK, 0.6, 0.8)
    observation = validate_observation(rgb, depth_m=depth_m, camera=CAMERA)
    box_xyxy = 0, 0, 160, 160
    instance = InstanceCrop(
        observation.roi, rgb, depth_m, 1.0, 128, True, box_xyxy, mask=BOTTLE_MASK
    )
    predictions = []
    for name, heatmap in heatmaps.items():
        peak_xy = cv2.minMaxLoc(heatmap)[3]
        mask = heatmap >= 0.1 * heatmap.max()
        predictions.append(
            PartPrediction(
                PartHypothesis(name, is_body=name == "body"), heatmap, peak_xy, mask, {}, 0.9
            )
        )
    query = Query("pour", "bottle", tuple(heatmaps))
    return localize_parts(instance, predictions, query, observation, Settings())


@pytest.mark.parametrize("body_center_y", [95, 40])
def test_body_mask_and_pose_exclude_spout(body_center_y):
    # A part's heatmap fades before the instance mask's boundary.
    spout_heatmap = make_heatmap(36, 15, (abs(XS - 80) < 7) & (YS > 23) & (YS <= 50))
    instance = localize_heatmaps(body=make_heatmap(body_center_y, 100), spout=spout_heatmap)
    body, spout = instance.regions
    assert instance.status is Status.OK
    assert not (body.mask & SPOUT_MASK).any()
    assert body.mask[body.pixel[::-1]] and body.mask[body.pose.pixel[::-1]]
    assert CAMERA.project(body.pose.points_m)[:, 1].min() > 50
    assert SPOUT_MASK[spout.pose.pixel[::-1]]


def test_overlap_of_two_parts_goes_to_higher_heatmap():
    label, base = localize_heatmaps(label=make_heatmap(80, 20), base=make_heatmap(125, 20)).regions
    assert not (label.mask & base.mask).any()
    assert label.mask[100, 80] and base.mask[105, 80]


def test_body_covered_by_another_part_is_not_found():
    instance = localize_heatmaps(body=make_heatmap(95, 100), label=make_heatmap(80, 100))
    assert instance.status is Status.PART_NOT_FOUND
    assert "parts=['body', 'label']" in instance.message


def test_instance_whose_peak_is_in_a_better_instances_part_is_suppressed():
    instances = [localize_heatmaps(label=make_heatmap(center_y, 8)) for center_y in (70, 74, 120)]
    result = build_result(instances, (), BOTTLE_MASK.shape, mask_threshold=0.15)
    assert [region.pixel for region in result.regions] == [(80, 70), (80, 120)]

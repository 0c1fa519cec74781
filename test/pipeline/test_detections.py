"""Instances and part maps from synthetic detector outputs."""

import cv2
import numpy as np

from tokag_ros.core.observation import validate_observation
from tokag_ros.geometry.masks import resize_map
from tokag_ros.grounding import Settings
from tokag_ros.models.detections import Boxes
from tokag_ros.pipeline.instances import crop_instance


def make_boxes(*rows):
    table = np.array(rows, np.float32)
    return Boxes(table[:, :4], table[:, 4])


def test_part_map_ignores_box_that_matches_whole_object_better():
    whole, handle = (0, 0, 1, 1), (0.7, 0.1, 0.9, 0.3)
    part = make_boxes((*whole, 0.2), (*handle, 0.1))
    evidence = part.compute_part_map(make_boxes((*whole, 0.8), (*handle, 0.01)), 112)
    x, y = cv2.minMaxLoc(evidence)[3]
    np.testing.assert_allclose(np.divide((x, y), 112), (0.8, 0.2), atol=0.02)


def test_nms_removes_duplicates_and_probability_map_omits_weak_boxes():
    found = make_boxes(
        (0.1, 0.1, 0.3, 0.3, 0.95),
        (0.11, 0.1, 0.3, 0.32, 0.9),
        (0.6, 0.6, 0.8, 0.8, 0.99),
        (0.6, 0.1, 0.8, 0.3, 0.55),
    )
    observation = validate_observation(np.zeros((500, 500, 3), np.uint8))
    instances = [
        crop_instance(detection, observation.roi, observation, Settings())
        for detection in found.extract_instances(0.5, 0.0005, 0.15)
    ]
    assert [round(instance.score, 2) for instance in instances] == [0.99, 0.95, 0.55]
    probability = resize_map(found.compute_probability_map(0.5), (10, 10))
    assert (probability[7, 7], probability[2, 2], probability[2, 7]) == (1, 1, 0)
    x, y, width, height = instances[0].crop
    assert x < 300 < 400 < x + width < 450 and y < 300 < 400 < y + height < 450

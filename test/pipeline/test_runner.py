"""The order of the stages for several instances, with stub stages."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

from tokag_ros.core.observation import Box, validate_observation
from tokag_ros.core.request import Query
from tokag_ros.grounding import Settings
from tokag_ros.pipeline.hypotheses import build_exemplar_hypotheses
from tokag_ros.pipeline.object_reference import ObjectReference
from tokag_ros.pipeline.runner import Pipeline
from tokag_ros.pipeline.types import (
    InstanceCrop,
    PartHypothesis,
    PartPrediction,
    StageTimer,
)

RGB, MASK = np.zeros((8, 16, 3), np.uint8), np.ones((8, 8), bool)
INSTANCES = [
    InstanceCrop(Box(x, 0, 8, 8), RGB[:, :8], MASK, 1.0, 256, True, (x, 0, x + 8, 8), mask=MASK)
    for x in (0, 8)
]


@pytest.mark.parametrize(
    ("exemplar_confidence", "example_cue", "expects_transfer"),
    [(0.8, 2.0, True), (0.3, 2.0, False), (0.8, 0.5, False)],
    ids=["reliable", "low_confidence", "low_similarity"],
)
def test_second_instance_uses_vlm_unless_transferred_exemplar_is_reliable(
    exemplar_confidence, example_cue, expects_transfer
):
    named_instances = []

    def propose_parts(instance, *_):
        named_instances.append(instance)
        return [[PartHypothesis("handle")]]

    def predict_part(_, hypotheses, *__):
        confidence = exemplar_confidence if hypotheses[0].exemplars else 0.9
        heatmap, cues = MASK.astype(np.float32), {"example": example_cue}
        return PartPrediction(hypotheses[0], heatmap, (4, 4), MASK, cues, confidence)

    dino, timer = SimpleNamespace(embed_patches=lambda _: np.ones((2, 2, 4))), StageTimer()
    pipeline = Pipeline(
        detector=SimpleNamespace(detect_instances=lambda *_: iter(INSTANCES)),
        segment_instance=lambda instance: instance,
        build_exemplar_hypotheses=functools.partial(build_exemplar_hypotheses, dino, timer),
        proposer=SimpleNamespace(propose_parts=propose_parts),
        fusion=SimpleNamespace(predict_part=predict_part),
        settings=Settings(),
        timer=timer,
    )
    request = Query("hold", "cup"), ObjectReference("cup"), ()
    result = pipeline.process_query(validate_observation(RGB), *request)
    assert named_instances == (INSTANCES[:1] if expects_transfer else INSTANCES)
    assert result.regions[1].confidence == (exemplar_confidence if expects_transfer else 0.9)

"""Part hypotheses from an open-ended answer and from the language prior, with stub models."""

from types import SimpleNamespace

import numpy as np
import pytest

from tokag_ros.core.observation import Box
from tokag_ros.core.request import Query
from tokag_ros.pipeline import language_priors
from tokag_ros.pipeline.hypotheses import (
    PartProposer,
    make_prior_hypotheses,
)
from tokag_ros.pipeline.language_priors import PartName
from tokag_ros.pipeline.types import InstanceCrop, StageTimer

MASK = np.ones((8, 8), bool)
RANKED = [PartName("handle", 0.8), PartName("base", 0.19), PartName("body", 0.01)]


def propose_parts(answer="", action="hold", ranked=RANKED, mask=MASK, name_candidates=0):
    priors = {
        language_priors.rank_part_names: ranked,
        language_priors.is_whole_object_action: action == "hold",
    }
    vlm = SimpleNamespace(
        engine=SimpleNamespace(get_cached=lambda function, *_: priors[function]),
        generate_open_ended_answer=lambda *_: SimpleNamespace(answer=answer),
        compute_teacher_forced_attention=lambda _, __, names: {
            name: SimpleNamespace(answer=f"The {name}") for name in names
        },
    )
    proposer = PartProposer(vlm, None, {}, name_candidates, StageTimer())
    rgb = np.zeros((8, 8, 3), np.uint8)
    instance = InstanceCrop(Box(0, 0, 8, 8), rgb, MASK, 1.0, 256, True, (0, 0, 8, 8), mask=mask)
    (hypotheses,) = proposer.propose_parts(instance, Query(action, "cup"), ())
    return hypotheses


def get_priors(hypotheses):
    return {hypothesis.name: hypothesis.probability for hypothesis in hypotheses}


def test_answer_without_instance_mask_is_the_only_hypothesis():
    (hypothesis,) = propose_parts("The handle.", mask=None)
    assert (hypothesis.name, hypothesis.probability) == ("", 1.0)
    assert hypothesis.token_attention.answer == "The handle."


def test_answer_outranks_language_prior_that_disagrees():
    hypotheses = propose_parts("The rim.", action="drink from")
    assert get_priors(hypotheses) == {"rim": 1.0}
    assert hypotheses[0].token_attention.answer == "The rim."


def test_answered_part_outranks_body_whatever_the_language_prior():
    ranked = [PartName("body", 0.99), PartName("handle", 0.01)]
    part, body = propose_parts("The handle.", ranked=ranked)
    assert (part.name, part.probability) == ("handle", pytest.approx(0.9))
    assert body.is_body and body.is_fallback


def test_each_answered_part_is_a_hypothesis_with_its_own_attention():
    hypotheses = propose_parts("The neck or base.", action="turn")
    assert get_priors(hypotheses) == pytest.approx({"neck": 2 / 3, "base": 1 / 3})
    assert hypotheses[1].token_attention.answer == "The base"


def test_body_with_instance_mask_needs_no_attention():
    (body,) = propose_parts(ranked=[PartName("body", 1.0)], name_candidates=10)
    assert body.is_body and body.token_attention is None


def test_answer_without_part_name_is_replaced_by_language_prior():
    hypotheses = propose_parts("It is used for holding.")
    assert get_priors(hypotheses) == get_priors(propose_parts(name_candidates=10))
    assert hypotheses[0].name == "handle"


@pytest.mark.parametrize(
    ("is_whole_object", "expected"),
    [(True, ["handle", "base", "body"]), (False, ["handle", "base"])],
)
def test_improbable_body_is_kept_only_for_whole_object_action(is_whole_object, expected):
    assert list(get_priors(make_prior_hypotheses(RANKED, is_whole_object))) == expected

"""Ranking hypotheses with the fitted weights, on a stub head."""

from types import SimpleNamespace

import numpy as np
import pytest

from tokag_ros.core.observation import Box
from tokag_ros.models.part_head import HeadMap
from tokag_ros.pipeline.fusion import load_coefficients
from tokag_ros.pipeline.hypotheses import make_answer_hypotheses, make_prior_hypotheses
from tokag_ros.pipeline.language_priors import PartName
from tokag_ros.pipeline.ranking import HeadRanker, rank_candidates
from tokag_ros.pipeline.types import InstanceCrop

ROWS, COLS = np.mgrid[:28, :28]
CUP = (abs(ROWS - 14) < 8) & (abs(COLS - 10) < 6)
HANDLE = (abs(ROWS - 14) < 3) & (abs(COLS - 17) < 2)
INSIDE = CUP & (ROWS < 10)
NOTHING = np.zeros_like(CUP)


def make_vocabulary(masks):
    def predict_maps(_, texts, __):
        return [
            HeadMap(np.where(masks.get(text, NOTHING), 4.0, -7.0), float(text in masks))
            for text in texts
        ]

    return SimpleNamespace(texts=list(masks), predict_maps=predict_maps)


def rank_hypotheses(hypotheses, action, handle_mask=HANDLE):
    head = SimpleNamespace(
        encode_instance=lambda *_: np.zeros((1, 28, 28, 1)),
        names=make_vocabulary(
            {"handle": handle_mask, "grip": handle_mask, "inside": INSIDE, "body": CUP}
        ),
        actions=make_vocabulary({"pull": handle_mask, "fill": INSIDE}),
    )
    mask, box = np.kron(CUP | handle_mask, np.ones((4, 4), bool)), Box(0, 0, 112, 112)
    instance = InstanceCrop(box, None, mask, 1.0, 256, True, box, mask=mask)
    ranker = HeadRanker(head, lambda _: None, None)
    candidates = ranker.build_candidates(instance, hypotheses, action, action == "pick up")
    return rank_candidates(candidates, load_coefficients().ranking)


def rank_names(*arguments):
    return [item.name for item in rank_hypotheses(*arguments)]


@pytest.mark.parametrize(("handle_mask", "expected"), [(HANDLE, "handle"), (NOTHING, "body")])
def test_body_is_selected_only_if_head_rejects_the_part(handle_mask, expected):
    hypotheses = make_answer_hypotheses(["handle"], is_whole_object=True)
    assert rank_names(hypotheses, "pick up", handle_mask)[0] == expected


@pytest.mark.parametrize("action", ["pick up", "fill", "press"])
def test_answered_part_that_head_does_not_know_ranks_first(action):
    hypotheses = make_answer_hypotheses(["trigger"], action == "pick up")
    assert rank_names(hypotheses, action)[0] == "trigger"


@pytest.mark.parametrize(
    ("action", "name", "expected_mask"), [("fill", "cavity", INSIDE), ("pull", "handle", HANDLE)]
)
def test_only_an_unfamiliar_answered_name_gets_the_map_of_the_action(action, name, expected_mask):
    ranked = rank_hypotheses(make_answer_hypotheses([name], False), action)
    head_map = next(item.head_map for item in ranked if item.name == name)
    assert np.array_equal(head_map.logits > 0, expected_mask)
    assert (head_map.familiarity == 1) == (name == "handle")


def test_head_proposes_the_name_that_the_language_prior_misses():
    hypotheses = make_prior_hypotheses([PartName("handle", 0.3), PartName("spigot", 0.2)], False)
    assert rank_names(hypotheses, "fill")[0] == "inside"


def test_part_that_neither_model_has_seen_gains_nothing_over_the_body():
    hypotheses = make_prior_hypotheses([PartName("body", 0.85), PartName("neck", 0.15)], True)
    assert rank_names(hypotheses, "pick up") == ["body"]


def test_head_proposes_no_synonym_of_a_hypothesis():
    hypotheses = make_answer_hypotheses(["grip"], is_whole_object=False)
    assert rank_names(hypotheses, "pull") == ["grip"]


def test_unknown_action_leaves_the_language_prior_in_order():
    hypotheses = make_prior_hypotheses([PartName("trigger", 0.6), PartName("handle", 0.3)], False)
    assert rank_names(hypotheses, "press")[0] == "trigger"

"""Part names from text alone, on the released weights of SmolVLM-256M and 500M."""

import contextlib

import pytest
import torch

from tokag_ros.core.request import Query
from tokag_ros.models.vlm.engine import Engine
from tokag_ros.pipeline.language_priors import (
    is_same_part_selected,
    is_whole_object_action,
    rank_part_names,
)


def load_engine(size, use_int8=False):
    name = f"HuggingFaceTB/SmolVLM-{size}-Instruct"
    return Engine(name, torch.device("cpu"), torch.float32, use_int8)


@pytest.fixture(scope="module")
def engine():
    return load_engine("256M")


@contextlib.contextmanager
def scale_logits(engine, scale):
    hook = engine.model.lm_head.register_forward_hook(lambda _, __, logits: scale * logits)
    engine.clear_text_cache()
    yield
    hook.remove()
    engine.clear_text_cache()


def rank_parts(engine, action, object_name):
    return engine.get_cached(rank_part_names, Query(action, object_name), 10)


@pytest.mark.parametrize(
    ("action", "object_name", "expected"),
    [
        ("hold", "mug", "handle"),
        ("pick up", "knife", "handle"),
        ("hand over", "hammer", "handle"),
        ("hold", "wine glass", "stem"),
        ("pick up", "banana", "body"),
        ("pick up", "sugar box", "body"),
        ("cut", "knife", "blade"),
    ],
)
def test_action_and_object_select_expected_part(engine, action, object_name, expected):
    parts = rank_parts(engine, action, object_name)
    assert parts[0].name == expected
    assert sum(part.prior for part in parts) == pytest.approx(1)


@pytest.mark.parametrize("use_int8", [False, True])
def test_complete_word_is_not_extended_by_merely_most_likely_suffix(use_int8):
    """SmolVLM-500M's most likely token after "stem" is "ware", and dominates in int8."""
    assert rank_parts(load_engine("500M", use_int8), "hold", "wine glass")[0].name == "stem"


def test_actions_that_move_the_object_are_distinguished_from_others(engine):
    actions = ["lift", "grab", "hand over", "press", "fill", "pour", "hold on"]
    assert [action for action in actions if is_whole_object_action(engine, action)] == actions[:3]


def test_only_actions_with_the_same_part_share_examples(engine):
    assert is_same_part_selected(engine, "knife", "hold", "pick up")
    assert is_same_part_selected(engine, "knife", "cut", "cut with")
    assert not is_same_part_selected(engine, "knife", "hold", "cut")


def test_scaled_logits_select_the_same_parts(engine):
    queries = [("hold", "mug"), ("pick up", "sugar box"), ("cut with", "knife")]
    expected = [rank_parts(engine, *query) for query in queries]
    for scale in (0.5, 3.0):
        with scale_logits(engine, scale):
            assert is_whole_object_action(engine, "lift")
            actual = [rank_parts(engine, *query) for query in queries]
        for parts, expected_parts in zip(actual, expected, strict=True):
            assert [part.name for part in parts] == [part.name for part in expected_parts]
            assert parts[0].prior == pytest.approx(expected_parts[0].prior, abs=1e-3)

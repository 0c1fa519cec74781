"""`Result.candidates`, on scenes whose objects a stub detects."""

import pytest
from named_scenes import NamedScene, build_grounder, make_block

from tokag_ros.grounding import Status
from tokag_ros.grounding.drawing import explain

SCENE = NamedScene([("cup", make_block(-0.1, 0.0)), ("cup", make_block(0.1, 0.0))])


@pytest.fixture(scope="module")
def grounder(tiny_models):
    return build_grounder(tiny_models)


def test_accepted_candidate_comes_first_and_the_other_has_its_cause(grounder, monkeypatch):
    rgb = SCENE.stub_detector(grounder, monkeypatch)
    accepted, rejected = grounder.ground(rgb, "hold", "the rightmost cup").candidates
    assert accepted.box_xyxy[0] > rejected.box_xyxy[2] and accepted.name == "cup"
    assert not accepted.rejection and "position" in rejected.rejection


@pytest.mark.parametrize(
    ("phrase", "overrides", "cause"),
    [("red cup", {}, "colour"), ("cup", {"min_presence": 5.0}, "below min_presence, 5")],
)
def test_refusal_keeps_its_rejected_candidates(grounder, monkeypatch, phrase, overrides, cause):
    rgb = SCENE.stub_detector(grounder, monkeypatch)
    result = grounder.with_settings(grounder.settings.replace(**overrides)).ground(
        rgb, "hold", phrase
    )
    assert result.status is Status.OBJECT_NOT_FOUND
    assert [cause in candidate.rejection for candidate in result.candidates] == [True, True]
    without_candidates = type(result)(result.status, result.message)
    assert len(explain(rgb, result)) > len(explain(rgb, without_candidates))

"""Part hypotheses: the part that an action uses, the object's body, or an exemplar's part."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokag_ros.core.errors import Status
from tokag_ros.core.request import Query
from tokag_ros.pipeline import language_priors
from tokag_ros.pipeline.answer_parsing import parse_part_names
from tokag_ros.pipeline.exemplars import downsample_mask
from tokag_ros.pipeline.language_priors import PartName
from tokag_ros.pipeline.prompting import VlmSession
from tokag_ros.pipeline.ranking import HeadRanker, rank_candidates
from tokag_ros.pipeline.types import (
    BODY,
    ExemplarFeatures,
    InstanceCrop,
    LabeledPatches,
    LocalizedInstance,
    PartHypothesis,
    PartPrediction,
    StageTimer,
    TokenAttention,
)

if TYPE_CHECKING:
    from tokag_ros.models.dino import DinoEncoder


@dataclass(frozen=True)
class HypothesisParameters:
    """All values were chosen by hand."""

    max_name_count: int = 3  # names taken from the language prior or from an answer
    min_prior_ratio: float = 0.03  # a name with a lower prior / best prior is not ranked
    answer_prior: float = 0.9  # total prior of an answer's parts, if the body is a fallback
    answer_prior_ratio: float = 0.5  # prior of an answer's next part / prior of the previous one
    min_exemplar_score: float = 1.0  # with a lower cue `example`, the VLM is more accurate


_PARAMETERS = HypothesisParameters()


@dataclass(frozen=True, eq=False)
class PartProposer:
    """Names parts by the VLM's open-ended answer, or by its text prior if `name_candidates` > 0."""

    vlm: VlmSession
    ranker: HeadRanker | None
    ranking_weights: Mapping[str, float]
    name_candidates: int
    timer: StageTimer

    def propose_parts(
        self, instance: InstanceCrop, query: Query, exemplars: Sequence[ExemplarFeatures]
    ) -> list[list[PartHypothesis]]:
        """Return the competing hypotheses for each of `query.parts`, or for the action's part.

        Each list is sorted by descending probability, and its probabilities sum to at most 1.
        """
        if query.parts:
            return [[item] for item in self.locate_names(instance, query, query.parts)]
        if exemplars:
            return [[PartHypothesis("", exemplars=exemplars)]]
        answer = (
            None if self.name_candidates else self.vlm.generate_open_ended_answer(instance, query)
        )
        if answer and instance.mask is None:  # the paper's method needs no name
            return [[PartHypothesis("", token_attention=answer)]]
        hypotheses, is_whole_object = self.list_hypotheses(query, answer)
        if self.ranker:
            with self.timer.measure_stage("features"):
                arguments = instance, hypotheses, query.action, is_whole_object
                candidates = self.ranker.build_candidates(*arguments)
                hypotheses = rank_candidates(candidates, self.ranking_weights)
        return [self._add_attention(instance, query, hypotheses)]

    def locate_names(
        self, instance: InstanceCrop, query: Query, names: Sequence[str]
    ) -> list[PartHypothesis]:
        """Return a certain hypothesis for each of `names`, which the caller has given."""
        hypotheses = [PartHypothesis(name, is_body=name == BODY) for name in names]
        if self.ranker:
            with self.timer.measure_stage("features"):
                hypotheses = self.ranker.add_head_maps(instance, hypotheses)
        return self._add_attention(instance, query, hypotheses)

    def list_hypotheses(
        self, query: Query, answer: TokenAttention | None
    ) -> tuple[list[PartHypothesis], bool]:
        """Return hypotheses by descending prior, and whether the action moves the whole object."""
        engine, count = self.vlm.engine, self.name_candidates or language_priors.DEFAULT_NAME_COUNT
        with self.timer.measure_stage("naming"):
            is_whole_object = engine.get_cached(
                language_priors.is_whole_object_action, query.action
            )
            if answer and (names := parse_part_names(answer.answer, query)):
                first, *others = make_answer_hypotheses(names, is_whole_object)
                first = dataclasses.replace(first, token_attention=answer)
                return [first, *others], is_whole_object
            text_query = Query(query.action, query.object)
            ranked = engine.get_cached(language_priors.rank_part_names, text_query, count)
        return make_prior_hypotheses(ranked, is_whole_object), is_whole_object

    def _add_attention(
        self, instance: InstanceCrop, query: Query, hypotheses: Sequence[PartHypothesis]
    ) -> list[PartHypothesis]:
        """Add the VLM's attention to `hypotheses`. A body that has an instance mask needs none."""
        names = [
            item.name
            for item in hypotheses
            if not (item.token_attention or (item.is_body and instance.mask is not None))
        ]
        attentions = (
            self.vlm.compute_teacher_forced_attention(instance, query, names) if names else {}
        )
        return [
            dataclasses.replace(
                item, token_attention=attentions.get(item.name, item.token_attention)
            )
            for item in hypotheses
        ]


def make_prior_hypotheses(
    ranked: Sequence[PartName], is_whole_object: bool
) -> list[PartHypothesis]:
    """Return the most probable of `ranked`. If `is_whole_object`, the body is one of them."""
    min_prior = _PARAMETERS.min_prior_ratio * ranked[0].prior
    hypotheses = []
    for index, (name, prior) in enumerate(ranked[: _PARAMETERS.max_name_count]):
        is_body = is_whole_object and name == BODY
        if is_body or prior >= min_prior:
            hypotheses.append(PartHypothesis(name, prior, is_body, is_body and index > 0))
    return hypotheses


def make_answer_hypotheses(names: Sequence[str], is_whole_object: bool) -> list[PartHypothesis]:
    """Return a hypothesis for each of an answer's part `names`.

    If `is_whole_object`, the body is the fallback for when none of them is visible.
    """
    names = names[: _PARAMETERS.max_name_count]
    has_fallback = is_whole_object and BODY not in names
    weights = [_PARAMETERS.answer_prior_ratio**index for index in range(len(names))]
    scale = (_PARAMETERS.answer_prior if has_fallback else 1.0) / sum(weights)
    hypotheses = [
        PartHypothesis(name, scale * weight, is_whole_object and name == BODY, is_answered=True)
        for name, weight in zip(names, weights, strict=True)
    ]
    if has_fallback:
        hypotheses.append(PartHypothesis(BODY, 1 - _PARAMETERS.answer_prior, True, True))
    return hypotheses


def build_exemplar_hypotheses(
    dino: DinoEncoder, timer: StageTimer, earlier_instances: Sequence[LocalizedInstance]
) -> list[list[PartHypothesis]]:
    """Return the parts of the first suitable earlier instance as exemplars, or an empty list."""

    def make_hypothesis(instance: InstanceCrop, prediction: PartPrediction) -> PartHypothesis:
        if prediction.hypothesis.is_body:
            return PartHypothesis(BODY, is_body=True, source_confidence=prediction.confidence)
        with timer.measure_stage("features"):
            grid = dino.embed_patches(instance.rgb)
        is_on_part = downsample_mask(prediction.mask, grid.shape[:2]).reshape(1, -1)
        exemplar = LabeledPatches(grid.reshape(1, is_on_part.size, -1), is_on_part)
        return PartHypothesis("", exemplars=(exemplar,), source_confidence=prediction.confidence)

    for earlier in earlier_instances:
        # A cup without a visible handle is no evidence that the next cup lacks one.
        has_fallback = any(item.hypothesis.is_fallback for item in earlier.predictions)
        if earlier.status is Status.OK and not has_fallback and earlier.instance.mask is not None:
            return [[make_hypothesis(earlier.instance, item)] for item in earlier.predictions]
    return []


def is_transfer_reliable(localized: LocalizedInstance) -> bool:
    """Return whether predictions from `build_exemplar_hypotheses` are accepted without the VLM."""
    return localized.status is not Status.PART_NOT_FOUND and all(
        prediction.hypothesis.is_body
        or prediction.cues["example"] >= _PARAMETERS.min_exemplar_score
        for prediction in localized.predictions
    )

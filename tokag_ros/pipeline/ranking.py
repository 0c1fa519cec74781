"""Ranks part hypotheses with the part head, before any slower evidence is computed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from tokag_ros.arrays import Mask, RgbImage
from tokag_ros.geometry.masks import dilate_mask
from tokag_ros.pipeline.fusion import sum_features
from tokag_ros.pipeline.types import InstanceCrop, PartHypothesis

if TYPE_CHECKING:
    from torch import Tensor

    from tokag_ros.models.part_head import HeadMap, PartHead, TextEncoder


@dataclass(frozen=True)
class RankingParameters:
    """All values were chosen by hand. An overlap is the cosine between two probability maps."""

    probability_floor: float = 0.02  # added to each prior, so that a visible alternative can win
    min_posterior_ratio: float = 0.3  # to the best; below it, a hypothesis gets no slower evidence
    max_outside_distance: int = 3  # patches from the instance mask; beyond is another object
    visible_patch_count: int = 3  # the highest logits that are averaged for `visibility`
    visible_logit: float = 5.0  # from which a part counts as fully visible
    min_action_familiarity: float = 0.3  # from which the head proposes a name of its own
    overlap_tolerance: float = 0.03  # below the best name's; a more frequent name within it wins
    min_synonym_overlap: float = 0.8  # with a proposed name, from which the head adds none
    action_map_weight: float = 0.6  # the familiarity that an unknown answered name gets from it


_PARAMETERS = RankingParameters()

Candidate = tuple[PartHypothesis, dict[str, float]]  # with the features of its log posterior


@dataclass(frozen=True, eq=False)
class HeadRanker:
    head: PartHead
    embed_patches: Callable[[RgbImage], NDArray[np.float32]]
    encode_texts: TextEncoder

    def add_head_maps(
        self, instance: InstanceCrop, hypotheses: Sequence[PartHypothesis]
    ) -> list[PartHypothesis]:
        """Return `hypotheses` with the head's map for each name."""
        return self._add_maps(self._encode_instance(instance), hypotheses)

    def build_candidates(
        self,
        instance: InstanceCrop,
        hypotheses: Sequence[PartHypothesis],
        action: str,
        is_whole_object: bool,
    ) -> list[Candidate]:
        """Return `hypotheses` with their head maps, and perhaps one more that the head proposes.

        That one is the training name whose map overlaps most with the head's map for `action`. An
        action that moves the whole object has no such map, so all of them select the same part.
        """
        features = self._encode_instance(instance)
        coverage = instance.resize_probability(tuple(features.shape[1:3]))
        is_near = dilate_mask(coverage > coverage.max() / 10, _PARAMETERS.max_outside_distance)
        if is_whole_object:
            return [
                (item, _compute_grip_features(item, is_near))
                for item in self._add_maps(features, hypotheses)
            ]

        (action_map,) = self.head.actions.predict_maps(features, [action], self.encode_texts)
        known = [PartHypothesis(name, 0.0) for name in self.head.names.texts]
        items, count = self._add_maps(features, [*hypotheses, *known]), len(hypotheses)
        head_maps = [action_map, *(item.head_map for item in items if item.head_map)]
        maps = expit(np.stack([head_map.logits[is_near] for head_map in head_maps]))
        action_row, *name_rows = maps / (np.linalg.norm(maps, axis=1, keepdims=True) + 1e-12)
        overlaps = np.dot(name_rows, action_row)
        is_best = overlaps[count:] >= overlaps[count:].max() - _PARAMETERS.overlap_tolerance
        best, indices = count + int(is_best.argmax()), [*range(count)]
        synonymies = [
            head_map.familiarity * (row @ name_rows[best])
            for head_map, row in zip(head_maps[1 : count + 1], name_rows, strict=False)
        ]
        is_new = max(synonymies) < _PARAMETERS.min_synonym_overlap
        if is_new and action_map.familiarity >= _PARAMETERS.min_action_familiarity:
            indices.append(best)
        return [
            (
                _blend_action_map(items[index], action_map),
                _compute_features(items[index], is_near, overlaps[index], action_map),
            )
            for index in indices
        ]

    def _encode_instance(self, instance: InstanceCrop) -> Tensor:
        patches = self.embed_patches(instance.rgb)
        return self.head.encode_instance(patches, instance.compute_grid_mask())

    def _add_maps(
        self, features: Tensor, hypotheses: Sequence[PartHypothesis]
    ) -> list[PartHypothesis]:
        names = [hypothesis.name for hypothesis in hypotheses]
        head_maps = self.head.names.predict_maps(features, names, self.encode_texts)
        return [
            dataclasses.replace(hypothesis, head_map=head_map)
            for hypothesis, head_map in zip(hypotheses, head_maps, strict=True)
        ]


def rank_candidates(
    candidates: Sequence[Candidate], weights: Mapping[str, float]
) -> list[PartHypothesis]:
    """Return the likely hypotheses by descending posterior, which replaces their `probability`.

    The posterior is among those that are returned, because a dropped name is often a synonym.
    """
    logits = np.array([sum_features(features, weights) for _, features in candidates])
    order = np.argsort(-logits, kind="stable")
    kept = order[logits[order] >= logits.max() + math.log(_PARAMETERS.min_posterior_ratio)]
    return [
        dataclasses.replace(candidates[index][0], probability=float(posterior))
        for index, posterior in zip(kept, softmax(logits[kept]), strict=True)
    ]


def _blend_action_map(hypothesis: PartHypothesis, action_map: HeadMap) -> PartHypothesis:
    """Mix `action_map` into the head map of an answered name, as far as that name is unfamiliar.

    A bench has many slats, and the action tells which of them the answer means.
    """
    if not (hypothesis.is_answered and hypothesis.head_map):
        return hypothesis
    logits, familiarity = hypothesis.head_map
    weight = _PARAMETERS.action_map_weight * (1 - familiarity) * action_map.familiarity
    total = familiarity + weight
    blended = (familiarity * logits + weight * action_map.logits) / max(total, 1e-6)
    head_map = action_map._replace(logits=blended, familiarity=total)
    return dataclasses.replace(hypothesis, head_map=head_map)


def _compute_grip_features(hypothesis: PartHypothesis, is_near: Mask) -> dict[str, float]:
    """Return the features for an action that moves the whole object."""
    if hypothesis.is_body:
        return {"prior": _compute_log_prior(hypothesis), "body": 1.0}
    visibility = _compute_visibility(hypothesis, is_near)
    # A part is preferred to the body only if the head or the VLM can have seen it in this image.
    familiarity = hypothesis.head_map.familiarity if hypothesis.head_map else 0.0
    return {
        "prior": _compute_log_prior(hypothesis),
        "grip_visibility": visibility,
        "body": 0.0 if hypothesis.is_answered else 1 - familiarity,
    }


def _compute_features(
    hypothesis: PartHypothesis, is_near: Mask, overlap: float, action_map: HeadMap
) -> dict[str, float]:
    """Return the features for any other action. `overlap` is that with `action_map`."""
    familiarity = hypothesis.head_map.familiarity if hypothesis.head_map else 0.0
    # The head cannot judge a name that it does not know. The VLM's answer about this image then
    # counts as a full overlap, and a name from the text prior has a fitted weight.
    answered = (1 - familiarity) * hypothesis.is_answered
    return {
        "prior": _compute_log_prior(hypothesis),
        "visibility": _compute_visibility(hypothesis, is_near),
        "overlap": action_map.familiarity * (familiarity * float(overlap) + answered),
        "unfamiliarity": action_map.familiarity * (1 - familiarity - answered),
    }


def _compute_log_prior(hypothesis: PartHypothesis) -> float:
    return math.log(hypothesis.probability + _PARAMETERS.probability_floor)


def _compute_visibility(hypothesis: PartHypothesis, is_near: Mask) -> float:
    """Return 0 for a part that the head sees or does not know, and less for one that it misses."""
    assert hypothesis.head_map
    logits, familiarity = hypothesis.head_map
    best_logit = float(np.sort(logits[is_near])[-_PARAMETERS.visible_patch_count :].mean())
    return familiarity * min(best_logit - _PARAMETERS.visible_logit, 0.0)

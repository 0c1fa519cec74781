"""Evidence sources: each maps an instance and its part hypotheses to a map of each part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from scipy.special import expit

from tokag_ros.arrays import FloatMap
from tokag_ros.core.request import Query
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import normalize_peak, resize_map
from tokag_ros.pipeline.types import (
    FUSION_GRID_SHAPE,
    Evidence,
    InstanceCrop,
    LabeledPatches,
    PartHypothesis,
    StageTimer,
    TokenAttention,
)

if TYPE_CHECKING:
    from tokag_ros.models.detectors import Detector
    from tokag_ros.models.dino import DinoEncoder
    from tokag_ros.models.part_head import HeadMap
    from tokag_ros.models.siglip import SiglipEncoder


@dataclass(frozen=True)
class EvidenceParameters:
    """All values were chosen by hand."""

    min_part_inside_fraction: float = 0.8  # of a `part_query` mask, inside the object mask
    max_patch_z_score: float = 3.0  # single SigLIP patches have outliers
    max_head_logit: float = 4.0  # of the cue `head`, in either direction
    vote_temperature: float = 0.05  # of the cosine between patches
    exemplar_margin_weight: float = 3.0
    rotation_misfit_weight: float = 2.0  # of a rotation's mean cosine below the best rotation's
    reference_exemplar_cosine: float = 0.6  # at which the cue `example` is 0
    exemplar_cue_unit: float = 0.2  # of cosine


_PARAMETERS = EvidenceParameters()


class EvidenceSource(Protocol):
    def compute_evidence(
        self, instance: InstanceCrop, hypotheses: Sequence[PartHypothesis], query: Query
    ) -> dict[PartHypothesis, Evidence]:
        """Return the evidence for each of `hypotheses` to which this source applies."""


@dataclass(frozen=True, eq=False)
class AttentionSource:
    """The paper's evidence: the selected token's attention, masked by the object."""

    part_segmenter: Detector | None  # for `part_query`
    use_fusion_grid: bool  # otherwise an unnamed part stays on the VLM's grid, as in the paper
    settings: Settings

    def compute_evidence(
        self, instance: InstanceCrop, hypotheses: Sequence[PartHypothesis], query: Query
    ) -> dict[PartHypothesis, Evidence]:
        return {
            item: self._mask_attention(instance, item.token_attention, bool(item.name), query)
            for item in hypotheses
            if item.token_attention
        }

    def _mask_attention(
        self, instance: InstanceCrop, token: TokenAttention, has_name: bool, query: Query
    ) -> Evidence:
        threshold = self.settings.mask_threshold
        is_fine = self.use_fusion_grid or has_name
        shape = FUSION_GRID_SHAPE if is_fine else token.attention.shape
        weights = instance.resize_probability(shape)
        if self.part_segmenter and not query.parts:
            text = "".join(token.explanation.tokens[token.token_index :][:2]).strip()
            if self.part_segmenter.supports_text(text):
                part = self.part_segmenter.detect(instance.rgb, text).compute_probability_map()
                weights = select_part_or_object_map(weights, resize_map(part, shape), threshold)
        if not self.settings.soft_mask:
            weights = (weights > threshold).astype(np.float32)
        attention = resize_map(token.attention, shape)
        return Evidence("attention", attention * weights, self.settings.attention_weight)


def select_part_or_object_map(
    object_map: FloatMap, part_map: FloatMap, threshold: float
) -> FloatMap:
    """The authors' rule: return `part_map` if its mask is a smaller one inside the object's."""
    object_mask, part_mask = object_map > threshold, part_map > threshold
    is_part = (
        0 < part_mask.sum() < object_mask.sum()
        and object_mask[part_mask].mean() >= _PARAMETERS.min_part_inside_fraction
    )
    return part_map if is_part else object_map


@dataclass(frozen=True, eq=False)
class DetectorSource:
    """A detector's response to the part's name."""

    model: Detector
    weight: float
    timer: StageTimer

    def compute_evidence(
        self, instance: InstanceCrop, hypotheses: Sequence[PartHypothesis], query: Query
    ) -> dict[PartHypothesis, Evidence]:
        part_texts = {
            item: texts
            for item in hypotheses
            if (texts := self._list_texts(item.name, query.object, instance.is_zoomed))
        }
        if not part_texts:
            return {}
        texts = [text for item_texts in part_texts.values() for text in item_texts]
        mask = True if instance.mask is None else instance.resize_mask(FUSION_GRID_SHAPE, 0.5)
        with self.timer.measure_stage("part"):
            whole, *parts = self.model.detect_texts(
                instance.rgb, [query.object, *texts], instance.is_zoomed
            )
            maps = {
                text: normalize_peak(part.compute_part_map(whole, FUSION_GRID_SHAPE[0]) * mask)
                for text, part in zip(texts, parts, strict=True)
            }
        return {
            item: Evidence("detector", np.mean([maps[text] for text in item_texts], 0), self.weight)
            for item, item_texts in part_texts.items()
        }

    def _list_texts(self, name: str, object_name: str, is_zoomed: bool) -> list[str]:
        """Return the texts for the part `name` that the detector accepts."""
        if not (name and self.model.supports_text(object_name)):
            return []
        texts = [name, f"{object_name} {name}"] if is_zoomed else [name]
        return list(filter(self.model.supports_text, texts))


@dataclass(frozen=True, eq=False)
class SiglipSource:
    """SigLIP's patch logits for the part's name, minus those for the object's name."""

    siglip: SiglipEncoder
    settings: Settings
    timer: StageTimer

    def compute_evidence(
        self, instance: InstanceCrop, hypotheses: Sequence[PartHypothesis], query: Query
    ) -> dict[PartHypothesis, Evidence]:
        if not (named := [item for item in hypotheses if item.name]):
            return {}
        with self.timer.measure_stage("matcher"):
            texts = [query.object, *(f"{query.object} {item.name}" for item in named)]
            whole, *parts = self.siglip.score_patches(instance.rgb, texts)
        return {
            item: self._standardize_logits(instance, part - whole)
            for item, part in zip(named, parts, strict=True)
        }

    def _standardize_logits(self, instance: InstanceCrop, patch_logits: FloatMap) -> Evidence:
        logits = resize_map(patch_logits, FUSION_GRID_SHAPE)
        samples = logits[instance.resize_mask(FUSION_GRID_SHAPE, self.settings.mask_threshold)]
        z_scores = (logits - samples.mean()) / (samples.std() + 1e-6)
        limit = _PARAMETERS.max_patch_z_score
        values = np.exp(z_scores.clip(-limit, limit))
        return Evidence("matcher", values, self.settings.matcher_weight)


class HeadSource:
    """The part head's probability for the part's name."""

    def compute_evidence(
        self, instance: InstanceCrop, hypotheses: Sequence[PartHypothesis], query: Query
    ) -> dict[PartHypothesis, Evidence]:
        return {item: self._resize_head_map(item.head_map) for item in hypotheses if item.head_map}

    def _resize_head_map(self, head_map: HeadMap) -> Evidence:
        logits, limit = resize_map(head_map.logits, FUSION_GRID_SHAPE), _PARAMETERS.max_head_logit
        cue = head_map.reliability * logits.clip(-limit, limit)
        return Evidence("head", expit(logits), cues={"head": cue})


@dataclass(frozen=True, eq=False)
class ExemplarSource:
    """Each DINOv2 patch's similarity to an exemplar's part, against that to the rest of it."""

    dino: DinoEncoder
    timer: StageTimer

    def compute_evidence(
        self, instance: InstanceCrop, hypotheses: Sequence[PartHypothesis], query: Query
    ) -> dict[PartHypothesis, Evidence]:
        return {
            item: self._match_patches(instance, item.exemplars)
            for item in hypotheses
            if item.exemplars
        }

    def _match_patches(
        self, instance: InstanceCrop, exemplars: Sequence[LabeledPatches]
    ) -> Evidence:
        with self.timer.measure_stage("features"):
            grid = self.dino.embed_patches(instance.rgb)
        with self.timer.measure_stage("examples"):
            patches = grid.reshape(-1, grid.shape[-1])
            is_on_part = np.concatenate([exemplar.is_on_part.ravel() for exemplar in exemplars])
            blocks = [patches @ rotated.T for item in exemplars for rotated in item.patches]
            # A tool's two ends may be similar. The rotation that fits best distinguishes them.
            is_on_object = instance.resize_mask(grid.shape[:2], 0.5).ravel()
            fits = np.array([block[is_on_object].max(1).mean() for block in blocks])
            penalties = _PARAMETERS.rotation_misfit_weight * (fits.max() - fits)
            cosines = np.hstack(list(map(np.subtract, blocks, penalties)))
            best = cosines[:, is_on_part].max(1)
            margin = best - cosines[:, ~is_on_part].max(1, initial=0.0)
            votes = np.exp((cosines - cosines.max(1, keepdims=True)) / _PARAMETERS.vote_temperature)
            similarity = margin + cosines[:, is_on_part].mean(1) / 2
            values = votes[:, is_on_part].sum(1) / votes.sum(1)
            values = values * np.exp(_PARAMETERS.exemplar_margin_weight * similarity)
        cue = best + margin - _PARAMETERS.reference_exemplar_cosine
        values, cue = (
            resize_map(array.reshape(grid.shape[:2]), FUSION_GRID_SHAPE)
            for array in (values, cue / _PARAMETERS.exemplar_cue_unit)
        )
        return Evidence("example", values, cues={"example": cue})

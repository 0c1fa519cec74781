"""Fusion: from each hypothesis's evidence to a heatmap, a confidence, and the best hypothesis."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from scipy.special import expit

from tokag_ros.arrays import FloatMap, Mask
from tokag_ros.core.observation import Observation
from tokag_ros.core.request import Query
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import (
    compute_distance_transform,
    normalize_peak,
    resize_map,
)
from tokag_ros.pipeline import tokag
from tokag_ros.pipeline.evidence import EvidenceSource
from tokag_ros.pipeline.part_masks import (
    compute_surface_mask,
    extend_instance_mask,
    extract_peak_region,
    upsample_prediction,
)
from tokag_ros.pipeline.types import (
    FUSION_GRID_SHAPE,
    Evidence,
    InstanceCrop,
    PartHypothesis,
    PartPrediction,
    StageTimer,
)

if TYPE_CHECKING:
    from tokag_ros.models.dino import DinoEncoder

COEFFICIENTS_PATH = Path(__file__).with_suffix(".json")

_EvidenceLists = Mapping[PartHypothesis, Sequence[Evidence]]


@dataclass(frozen=True)
class FusionCoefficients:
    """benchmarks/parts/fit_fusion.py fits all of them. A missing feature counts as 0."""

    head_exponents: Mapping[str, float]  # the maps' exponents where the head is reliable
    zero_shot_exponents: Mapping[str, float]  # the maps' exponents without the head
    mask_threshold: float  # a part's lowest heatmap value, as a fraction of the peak
    ranking: Mapping[str, float]  # the features' weights in a hypothesis's log posterior
    confidence: Mapping[str, float]  # the cues' weights in the confidence's logit


@dataclass(frozen=True)
class FusionParameters:
    """All values were chosen by hand. Distances are in cells of the fusion grid."""

    part_threshold: float = 0.35  # the mask threshold of `TokagFusion` and the body's lowest value
    evidence_floor: float = 0.02  # added to a peak-normalized map, so that it excludes no cell
    max_outside_distance: float = 16.0  # the farthest that a part may lie from the instance mask
    center_gain: float = 1.5  # a part's innermost cell is multiplied by 1 plus this gain
    max_presence_cue: float = 2.0  # the upper limit of the cue `presence`, in logits


_PARAMETERS = FusionParameters()


@functools.cache
def load_coefficients() -> FusionCoefficients:
    return FusionCoefficients(**json.loads(COEFFICIENTS_PATH.read_text()))


@dataclass(frozen=True, eq=False)
class TokagFusion:
    """Post-processes the weighted product of the sources. With one source, that is the paper."""

    sources: Sequence[EvidenceSource]
    settings: Settings
    timer: StageTimer

    def predict_part(
        self,
        instance: InstanceCrop,
        hypotheses: Sequence[PartHypothesis],
        query: Query,
        observation: Observation,
    ) -> PartPrediction:
        """Return the prediction of the best of `hypotheses`, in the crop's shape."""
        parts = [item for item in hypotheses if not item.is_body or instance.mask is None]
        extended = extend_instance_mask(instance, parts)
        evidence = self.collect_evidence(extended, parts, query)
        fused = self._fuse_evidence(extended, evidence)
        predictions = [
            fused.get(item) or predict_body(item, instance.compute_grid_mask())
            for item in hypotheses
        ]
        presence_margin = instance.presence_logit - self.settings.min_presence
        scored = score_predictions(predictions, presence_margin, load_coefficients())
        best = select_best_prediction(scored)
        with self.timer.measure_stage("heatmap"):
            if not best.hypothesis.is_body or instance.mask is None:
                best = dataclasses.replace(best, evidence=evidence[best.hypothesis])
                return self._resize_prediction(best, extended, observation)
            has_depth = observation.compute_valid_depth_mask(self.settings)[instance.crop.slices]
            body = predict_body(best.hypothesis, instance.mask, has_depth)
            return dataclasses.replace(body, cues=best.cues, confidence=best.confidence)

    def collect_evidence(
        self, instance: InstanceCrop, hypotheses: Sequence[PartHypothesis], query: Query
    ) -> _EvidenceLists:
        outputs = [source.compute_evidence(instance, hypotheses, query) for source in self.sources]
        return {item: [output[item] for output in outputs if item in output] for item in hypotheses}

    def _fuse_evidence(
        self, instance: InstanceCrop, evidence: _EvidenceLists
    ) -> dict[PartHypothesis, PartPrediction]:
        """Return predictions with their cues. They span the crop, at any resolution."""
        return {item: self._multiply_maps(instance, item, evidence[item]) for item in evidence}

    def _multiply_maps(
        self, instance: InstanceCrop, hypothesis: PartHypothesis, evidence: Sequence[Evidence]
    ) -> PartPrediction:
        shape = FUSION_GRID_SHAPE if len(evidence) > 1 else evidence[0].values.shape
        maps = [resize_map(normalize_peak(item.values), shape) ** item.weight for item in evidence]
        options = self.settings.power, self.settings.blur, tokag.blur_by_dct
        with self.timer.measure_stage("heatmap"):
            heatmap = tokag.postprocess_heatmap(np.prod(maps, 0), instance.crop.shape, *options)
            if instance.mask is not None:
                heatmap = normalize_peak(heatmap * instance.mask)
            peak_xy, mask = extract_peak_region(heatmap, _PARAMETERS.part_threshold)
        cues = {"focus": _compute_focus(heatmap, mask)}
        return PartPrediction(hypothesis, heatmap, peak_xy, mask, cues)

    def _resize_prediction(
        self, prediction: PartPrediction, instance: InstanceCrop, observation: Observation
    ) -> PartPrediction:
        return prediction


@dataclass(frozen=True, eq=False)
class FusionFeatures:
    """The inputs of the log-linear fusion for one hypothesis, on the fusion grid."""

    log_maps: Mapping[str, FloatMap]  # by the name of their exponent
    cue_maps: Mapping[str, FloatMap]
    head_reliability: float  # from 0 to 1
    is_in_range: Mask  # the cells that may belong to a part


@dataclass(frozen=True, eq=False)
class LogLinearFusion(TokagFusion):
    """Multiplies the sources' maps, their propagated maps and a spatial prior, with fitted powers.

    Each map is divided by its peak, so no model's scale enters the heatmap or the confidence.
    """

    dino: DinoEncoder

    def compute_features(
        self, instance: InstanceCrop, evidence: _EvidenceLists
    ) -> dict[PartHypothesis, FusionFeatures]:
        """Return each hypothesis's features. All maps are propagated in one batch."""
        if not evidence:
            return {}
        coverage = normalize_peak(instance.resize_probability(FUSION_GRID_SHAPE))
        maps = {
            item: resize_map(normalize_peak(item.values), FUSION_GRID_SHAPE)
            for items in evidence.values()
            for item in items
        }
        with self.timer.measure_stage("features"):
            foreground, *smoothed = self.dino.propagate_scores(
                instance.rgb, coverage, [*maps.values()]
            )
        propagated_maps, mask = dict(zip(maps, smoothed, strict=True)), instance.compute_grid_mask()
        distances = compute_distance_transform(~mask, has_border=False)
        is_in_range = distances <= _PARAMETERS.max_outside_distance
        spatial_prior = {
            "foreground": _compute_log_map(foreground),
            "coverage": coverage - 1,
            "proximity": -np.minimum(distances / _PARAMETERS.max_outside_distance, 1),
        }
        features = {}
        for hypothesis, items in evidence.items():
            log_maps, zero_shot_maps = dict(spatial_prior), []
            cue_maps = {name: values for item in items for name, values in item.cues.items()}
            for item in items:
                log_map = _compute_log_map(propagated_maps[item], mask)
                log_maps[item.source] = item.weight * _compute_log_map(maps[item], mask)
                log_maps[f"propagated_{item.source}"] = item.weight * log_map
                if item.source != "head":
                    zero_shot_maps.append(np.minimum(log_map, 0))
            cue_maps["agreement"] = np.mean(zero_shot_maps, 0)
            reliability = hypothesis.head_map.reliability if hypothesis.head_map else 0.0
            features[hypothesis] = FusionFeatures(log_maps, cue_maps, reliability, is_in_range)
        return features

    def _fuse_evidence(
        self, instance: InstanceCrop, evidence: _EvidenceLists
    ) -> dict[PartHypothesis, PartPrediction]:
        features = self.compute_features(instance, evidence)
        with self.timer.measure_stage("heatmap"):
            return {
                item: fuse_features(item, features[item], load_coefficients(), self.settings)
                for item in features
            }

    def _resize_prediction(
        self, prediction: PartPrediction, instance: InstanceCrop, observation: Observation
    ) -> PartPrediction:
        surface_mask = compute_surface_mask(observation, instance, self.settings)
        threshold = load_coefficients().mask_threshold
        return upsample_prediction(prediction, instance, surface_mask, threshold)


def fuse_features(
    hypothesis: PartHypothesis,
    features: FusionFeatures,
    coefficients: FusionCoefficients,
    settings: Settings,
) -> PartPrediction:
    """Return the prediction on the fusion grid, with the cues at its peak."""
    weight = features.head_reliability
    scores = weight * sum_features(features.log_maps, coefficients.head_exponents)
    scores += (1 - weight) * sum_features(features.log_maps, coefficients.zero_shot_exponents)
    product = np.exp(scores - scores.max()) * features.is_in_range
    heatmap = tokag.postprocess_heatmap(product, product.shape, settings.power, settings.blur)
    # The blur spreads into holes, so the interior is that of the product.
    is_part = normalize_peak(product) >= coefficients.mask_threshold
    centrality = normalize_peak(compute_distance_transform(is_part))
    heatmap = normalize_peak(heatmap * (1 + _PARAMETERS.center_gain * centrality))
    (x, y), mask = extract_peak_region(heatmap, coefficients.mask_threshold)
    cues = {name: float(values[y, x]) for name, values in features.cue_maps.items()}
    cues["focus"] = _compute_focus(heatmap, mask)
    if hypothesis.head_map:
        cues["missing"] = hypothesis.head_map.familiarity - weight
    return PartPrediction(hypothesis, heatmap, (x, y), mask, cues)


def predict_body(
    hypothesis: PartHypothesis, mask: Mask, has_depth: Mask | None = None
) -> PartPrediction:
    """Return the whole `mask`, with a peak near its centroid and far from missing depth."""
    rows, cols = np.nonzero(mask)
    squared_offsets = (rows - rows.mean()) ** 2 + (cols - cols.mean()) ** 2
    valid_mask = mask
    if has_depth is not None:
        valid_mask = mask & (cv2.medianBlur(has_depth.astype(np.uint8), 3) > 0)
    heatmap = compute_distance_transform(valid_mask if valid_mask.any() else mask)
    heatmap[mask] *= np.exp(-squared_offsets / (squared_offsets.mean() + 1))
    floor = _PARAMETERS.part_threshold
    heatmap = (normalize_peak(heatmap) * (1 - floor) + floor) * mask
    x, y = cv2.minMaxLoc(heatmap)[3]
    return PartPrediction(hypothesis, normalize_peak(heatmap), (x, y), mask, {"body": 1.0})


def score_predictions(
    predictions: Sequence[PartPrediction], presence_margin: float, coefficients: FusionCoefficients
) -> list[PartPrediction]:
    """Return the competing `predictions` with all their cues and their confidences.

    `presence_margin` is the instance's presence logit minus `min_presence`.
    """
    posteriors = np.array([prediction.hypothesis.probability for prediction in predictions])
    scored = []
    for prediction in predictions:
        is_supporting = [_has_mutual_peaks(prediction, other) for other in predictions]
        cues = {
            "body": 0.0,
            **prediction.cues,
            "bias": 1.0,
            "has_example": float(bool(prediction.hypothesis.exemplars)),
            # Synonyms divide the posterior, but agree on the location.
            "naming": math.log(max(posteriors[is_supporting].sum(), 1e-3)),
            "presence": min(presence_margin, _PARAMETERS.max_presence_cue),
        }
        logit = sum_features(cues, coefficients.confidence)
        # A copy of an earlier prediction is correct only if that one is correct too.
        confidence = prediction.hypothesis.source_confidence * float(expit(logit))
        confidence *= bool(prediction.heatmap.any())
        scored.append(dataclasses.replace(prediction, cues=cues, confidence=confidence))
    return scored


def select_best_prediction(scored: Sequence[PartPrediction]) -> PartPrediction:
    """Weight each confidence by its posterior, so that a clear part cannot overrule the name."""
    return max(scored, key=lambda item: item.confidence * math.exp(item.cues["naming"]))


def _has_mutual_peaks(first: PartPrediction, second: PartPrediction) -> bool:
    """Return whether each mask contains the other's peak. A door only contains its handle's."""
    if first.hypothesis.is_body or second.hypothesis.is_body:  # every part lies on the body
        return first.hypothesis.is_body == second.hypothesis.is_body
    return bool(first.mask[second.peak_xy[::-1]] and second.mask[first.peak_xy[::-1]])


def sum_features(features: Mapping[str, Any], weights: Mapping[str, float]) -> Any:
    """Return the weighted sum of `features`, which are all numbers or all maps."""
    return sum(weights.get(name, 0.0) * values for name, values in features.items())


def _compute_log_map(values: FloatMap, mask: Mask | None = None) -> FloatMap:
    """Return the log of `values` over their peak in `mask`, with a lower and an upper limit."""
    floor, peak = _PARAMETERS.evidence_floor, (values if mask is None else values[mask]).max()
    log_map: FloatMap = np.log(np.minimum(values / (peak + 1e-12), 1 / floor) + floor)
    return log_map


def _compute_focus(heatmap: FloatMap, mask: Mask) -> float:
    """Return the fraction of the squared `heatmap` that lies in `mask`."""
    energy = np.square(heatmap)
    return float(energy[mask].sum() / (energy.sum() + 1e-9))

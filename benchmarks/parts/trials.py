"""The pipeline's hypotheses and evidence for each sample, with heads that never saw it."""

import dataclasses
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.parts import samples as data
from benchmarks.parts.samples import Sample
from benchmarks.parts.train_head import get_names
from tokag_ros.core.request import Query
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import dilate_mask, downsample_map, resize_map
from tokag_ros.grounding import Grounder
from tokag_ros.models.part_head import read_part_head
from tokag_ros.pipeline import fusion
from tokag_ros.pipeline.answer_parsing import get_noun_stem
from tokag_ros.pipeline.exemplars import downsample_mask
from tokag_ros.pipeline.fusion import FusionCoefficients, FusionFeatures
from tokag_ros.pipeline.part_masks import extend_instance_mask
from tokag_ros.pipeline.ranking import Candidate, HeadRanker
from tokag_ros.pipeline.types import (
    BODY,
    FUSION_GRID_SHAPE,
    InstanceCrop,
    LabeledPatches,
    PartHypothesis,
    PartPrediction,
)

# All values were chosen by hand.
MIN_BODY_IOU = 0.3
MIN_FAMILIARITY = 0.5  # from which the head's peak tells whether a name is correct
MAX_REMOVED_FRACTION = 0.3  # of the instance mask; inpainting a larger part removes the object


class RankingTrial(NamedTuple):
    sample: Sample
    head: str
    candidates: list[Candidate]
    is_correct: list[bool]


@dataclass(frozen=True, eq=False)
class Trial:
    """One list of competing hypotheses for one sample."""

    sample: Sample
    # The names are "proposed" or "labelled", or there is an "example", whose part may be "absent".
    request: str
    head: str  # it never saw the "class" or the "image", or there is "none"
    target: np.ndarray  # the labelled part's coverage of the fusion grid
    features: list[tuple[PartHypothesis, FusionFeatures | None]]  # None for the body

    def predict_parts(
        self, coefficients: FusionCoefficients, settings: Settings
    ) -> list[PartPrediction]:
        return [
            fusion.fuse_features(item, convert_maps(features, np.float32), coefficients, settings)
            if features
            else fusion.predict_body(item, self.sample.instance.compute_grid_mask())
            for item, features in self.features
        ]

    def is_correct(self, prediction: PartPrediction) -> bool:
        return bool(self.target[prediction.peak_xy[::-1]] > 0.5)

    def is_matching(self, prediction: PartPrediction) -> bool:
        """As `is_correct`, but a small part that is imagined on a labelled body does not count."""
        is_imagined = self.sample.part == BODY and self.compute_iou(prediction.mask) < MIN_BODY_IOU
        return self.is_correct(prediction) and not is_imagined

    def compute_iou(self, mask: np.ndarray) -> float:
        area = self.sample.target_area_px * self.target.size / self.sample.target.size
        intersection = self.target[mask].sum()
        return float(intersection / (area + mask.sum() - intersection))


class TrialBuilder:
    def __init__(self, directory: Path, grounder: Grounder) -> None:
        self.cache_directory, self.grounder = directory / "cache", grounder
        self.samples = data.load_samples(directory, grounder)
        self.class_folds = data.assign_class_folds(self.samples)
        self.heads = {
            fold: read_part_head(self.cache_directory / f"{fold}.safetensors")
            for fold in data.FOLDS
        }

    def make_rankers(self, sample: Sample) -> dict[str, HeadRanker]:
        folds = {"class": self.class_folds[sample.object_class], "image": sample.split}
        patches = sample.patches.astype(np.float32)
        encode_texts = self.grounder.models.matcher.download_text_embeddings
        return {
            name: HeadRanker(self.heads[fold], lambda _: patches, encode_texts)
            for name, fold in folds.items()
        }

    def build_ranking_trials(self) -> Iterator[RankingTrial]:
        proposer = data.make_pipeline(self.grounder).proposer
        for sample in filter(lambda item: item.is_usable, self.samples):
            hypotheses, is_whole = proposer.list_hypotheses(
                Query(sample.action, sample.object), None
            )
            for head, ranker in self.make_rankers(sample).items():
                arguments = sample.instance, hypotheses, sample.action, is_whole
                candidates = ranker.build_candidates(*arguments)
                is_correct = [is_name_correct(item, sample) for item, _ in candidates]
                yield RankingTrial(sample, head, candidates, is_correct)

    def build_trials(self, ranking: dict[str, float]) -> Iterator[Trial]:
        """Yield the trials of the split `held_out` and of the tabletop. All would take too long."""
        for index, sample in enumerate(self.samples):
            if sample.split != "held_out" and sample.dataset != "tabletop":
                continue
            target = downsample_map(sample.target.astype(np.float32), FUSION_GRID_SHAPE)
            lists = data.load_cached(
                self.cache_directory / f"features_{index}.pickle",
                lambda sample=sample: self.compute_features(sample, ranking),
            )
            for (request, head), features in lists.items():
                yield Trial(sample, request, head, target * (request != "absent"), features)

    def compute_features(self, sample: Sample, ranking: dict[str, float]) -> dict[tuple, list]:
        """Return `Trial.features` by request and head."""
        pipeline, query = data.make_pipeline(self.grounder), Query(sample.action, sample.object)

        def describe_hypotheses(instance: InstanceCrop, hypotheses: list[PartHypothesis]) -> list:
            parts = [item for item in hypotheses if not item.is_body]
            extended = extend_instance_mask(instance, parts)
            evidence = pipeline.fusion.collect_evidence(extended, parts, query)
            features = pipeline.fusion.compute_features(extended, evidence)
            return [
                (
                    dataclasses.replace(item, token_attention=None),
                    None if item.is_body else convert_maps(features[item], np.float16),
                )
                for item in hypotheses
            ]

        lists, instance = {}, sample.instance
        for head, ranker in (self.make_rankers(sample) | {"none": None}).items():
            proposer = dataclasses.replace(
                pipeline.proposer, ranker=ranker, ranking_weights=ranking
            )
            labelled = proposer.locate_names(instance, query, [sample.part])
            lists["labelled", head] = describe_hypotheses(instance, labelled)
            if ranker:
                (proposed,) = proposer.propose_parts(instance, query, ())
                lists["proposed", head] = describe_hypotheses(instance, proposed)
        if example := choose_example(sample, self.samples):
            hypotheses = [make_example_hypothesis(example)]
            lists["example", "none"] = describe_hypotheses(instance, hypotheses)
            if inpainted := remove_part(sample):
                lists["absent", "none"] = describe_hypotheses(inpainted, hypotheses)
        return lists


def is_name_correct(hypothesis: PartHypothesis, sample: Sample) -> bool:
    """Whether the name is the label or a synonym, or the head locates it on the labelled part."""
    if get_noun_stem(hypothesis.name) in map(get_noun_stem, get_names(sample)):
        return True
    logits, familiarity = hypothesis.head_map
    if hypothesis.is_body or sample.part == BODY or familiarity < MIN_FAMILIARITY:
        return False
    return bool(sample.target.flat[resize_map(logits, sample.target.shape).argmax()])


def choose_example(sample: Sample, samples: Sequence[Sample]) -> Sample | None:
    """Return a sample of the other split with the same data set, object and part."""
    key = sample.dataset, sample.object, sample.part
    others = [
        item
        for item in samples
        if (item.dataset, item.object, item.part) == key
        and item.split != sample.split
        and item.is_usable
    ]
    return random.Random(sample.target_area_px).choice(others) if others else None


def remove_part(sample: Sample) -> InstanceCrop | None:
    """Return the instance with its part inpainted away, or None if the part is too large."""
    instance = sample.instance
    if not sample.is_usable or sample.target.sum() >= MAX_REMOVED_FRACTION * instance.mask.sum():
        return None
    removed_mask = dilate_mask(sample.target, max(sample.target.shape) // 50)
    rgb = cv2.inpaint(np.array(instance.rgb), removed_mask.view(np.uint8), 3, cv2.INPAINT_TELEA)
    return dataclasses.replace(instance, rgb=rgb, mask=instance.mask & ~sample.target)


def make_example_hypothesis(example: Sample) -> PartHypothesis:
    is_on_part = downsample_mask(example.target, example.patches.shape[:2]).reshape(1, -1)
    patches = example.patches.astype(np.float32).reshape(1, is_on_part.size, -1)
    return PartHypothesis("", exemplars=[LabeledPatches(patches, is_on_part)])


def convert_maps(features: FusionFeatures, dtype: type) -> FusionFeatures:
    log_maps, cue_maps = (
        {name: values.astype(dtype) for name, values in maps.items()}
        for maps in (features.log_maps, features.cue_maps)
    )
    return dataclasses.replace(features, log_maps=log_maps, cue_maps=cue_maps)

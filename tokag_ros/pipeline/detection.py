"""Detection: from an observation and an object reference to the crops of its instances."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tokag_ros.arrays import Mask
from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.observation import Observation
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import downsample_map
from tokag_ros.pipeline.candidates import (
    MAX_INSTANCE_COUNT,
    CandidateGenerator,
    ThresholdedDetector,
    filter_detectors,
)
from tokag_ros.pipeline.exemplars import ExemplarMatcher
from tokag_ros.pipeline.instances import is_overlapping, suppress_duplicates
from tokag_ros.pipeline.object_reference import ObjectReference
from tokag_ros.pipeline.presence import PresenceScorer
from tokag_ros.pipeline.relations import RelationFilter, drop_excluded_instances
from tokag_ros.pipeline.selection import InstanceSelector, VerifiedCandidate
from tokag_ros.pipeline.types import (
    ExemplarFeatures,
    InstanceCrop,
    StageTimer,
    make_not_found_error,
)


@dataclass(frozen=True)
class DetectionParameters:
    """Values for selectors were chosen on RoboAfford-Eval's even-numbered images and on M2T2's.

    The others were chosen by hand. Margins are differences of presence logits.
    """

    log_area_weight: float = 0.8  # in box NMS, which then prefers an object to a piece of it
    min_duplicate_mask_overlap: float = 0.5  # intersection over the smaller instance mask
    instance_margin: float = 4.0  # below the best instance, for a further instance
    selector_margin: float = 6.0  # a candidate further below the best one is at most uncertain
    uncertainty_margin: float = 3.0  # a candidate further below `min_presence` is rejected
    min_member_score_ratio: float = 0.55  # a group member's detector score over the group's best
    max_anchor_count: int = 4  # instances of an anchor; each costs a pass of SAM
    relation_bonus: float = 1.5  # for a relation's anchors and its best target
    anchor_margin: float = 2.0  # below an anchor's best instance, for a further one


_PARAMETERS = DetectionParameters()


class InstanceDetector(Protocol):
    def detect_instances(
        self,
        observation: Observation,
        reference: ObjectReference,
        exemplars: Sequence[ExemplarFeatures],
    ) -> Iterator[InstanceCrop]:
        """Yield at least one instance, the best first, or raise `StatusError`."""


@dataclass(frozen=True, eq=False)
class WholeImageDetector:
    """The paper's detection: one crop, the roi, whose object map contains all instances."""

    detectors: Sequence[ThresholdedDetector]
    prefetch: Callable[[InstanceCrop], InstanceCrop]
    settings: Settings
    timer: StageTimer

    def detect_instances(
        self,
        observation: Observation,
        reference: ObjectReference,
        exemplars: Sequence[ExemplarFeatures],
    ) -> Iterator[InstanceCrop]:
        roi, caption, best_score = observation.roi, reference.caption, 0.0
        rgb, box_xyxy = observation.rgb[roi.slices], (*roi[:2], *np.add(roi[:2], roi[2:]))
        no_map = np.zeros((1, 1), np.float32)
        image = InstanceCrop(roi, rgb, no_map, 0.0, self.settings.max_image_size, False, box_xyxy)
        self.prefetch(image)
        for detector in filter_detectors(self.detectors, caption):
            detections, instances = detector.detect_object(rgb, caption, self.settings, self.timer)
            best_score = max(best_score, detections.best_score)
            if instances:
                probability = detections.compute_probability_map(detector.threshold)
                if (excluded := observation.compute_excluded_mask(self.settings)) is not None:
                    values = excluded[roi.slices].astype(np.float32)
                    probability = probability * (downsample_map(values, probability.shape) < 0.5)
                    if probability.max() < max(detector.threshold, self.settings.mask_threshold):
                        continue
                score = detections.best_score
                return iter([dataclasses.replace(image, probability=probability, score=score)])
        raise make_not_found_error(caption, best_score, _describe_target_space(self.settings))


@dataclass(frozen=True, eq=False)
class CropDetector:
    """One crop for each instance that is present and satisfies the reference."""

    generator: CandidateGenerator
    exemplar_matcher: ExemplarMatcher | None  # None only if there are no exemplars
    scorer: PresenceScorer
    selector: InstanceSelector
    prefetch: Callable[[InstanceCrop], InstanceCrop]
    settings: Settings
    timer: StageTimer
    anchor_exemplars: Mapping[ObjectReference, Sequence[ExemplarFeatures]] = field(
        default_factory=dict
    )

    def detect_instances(
        self,
        observation: Observation,
        reference: ObjectReference,
        exemplars: Sequence[ExemplarFeatures],
    ) -> Iterator[InstanceCrop]:
        def record_acceptance(instance: InstanceCrop) -> InstanceCrop:
            self.generator.log.record_outcome(reference.caption, [instance], "")
            return instance

        return map(record_acceptance, self._find_instances(observation, reference, exemplars))

    def _find_instances(
        self,
        observation: Observation,
        reference: ObjectReference,
        exemplars: Sequence[ExemplarFeatures],
    ) -> Iterator[InstanceCrop]:
        matches = []
        if exemplars and self.exemplar_matcher:
            matches = self.exemplar_matcher.match_exemplars(
                observation, exemplars, self.settings, self.timer
            )
        matches = drop_excluded_instances(matches, observation, self.settings)
        is_taught = bool(exemplars)
        if not reference.needs_all_instances and (
            kept := self.selector.filter_by_colors(matches, reference)
        ):
            return self._suppress_duplicate_masks(_drop_weak_instances(kept), observation)
        # "The left mug" is the left one of all mugs, and not only of those like the example.
        if not is_taught or any(exemplar.is_name_descriptive for exemplar in exemplars):
            return self._detect_by_name(observation, reference, matches, is_taught)
        if reference.needs_all_instances and (
            selected := self._apply_selector(observation, reference, [], matches, is_taught)
        ):
            return iter([selected])
        advice = "No candidate matches its taught examples. If it is in view, teach it again."
        raise make_not_found_error(reference.caption, 0.0, advice)

    def detect_anchors(
        self, observation: Observation, reference: ObjectReference
    ) -> list[InstanceCrop]:
        """Return the segmented instances of an anchor, the best first, or raise `StatusError`.

        An anchor is not a target, so it may be outside the workspace. It is never the robot.
        """
        settings = self.settings.replace(max_instances=_PARAMETERS.max_anchor_count, workspace=())
        generator = dataclasses.replace(self.generator, settings=settings)
        detector = dataclasses.replace(
            self, generator=generator, prefetch=lambda instance: instance, settings=settings
        )
        exemplars = self.anchor_exemplars.get(reference, ())
        first, *others = detector.detect_instances(observation, reference, exemplars)
        min_logit = first.presence_logit - _PARAMETERS.anchor_margin
        others = [instance for instance in others if instance.presence_logit >= min_logit]
        return [self.selector.segment_instance(instance) for instance in (first, *others)]

    def _add_relation_bonus(self) -> CropDetector:
        """Return a detector for objects whose presence a satisfied relation supports."""
        min_presence = max(self.settings.min_presence - _PARAMETERS.relation_bonus, -100.0)
        settings = self.settings.replace(min_presence=min_presence)
        scorer = dataclasses.replace(self.scorer, settings=settings)
        return dataclasses.replace(self, scorer=scorer, settings=settings)

    def _detect_by_name(
        self,
        observation: Observation,
        reference: ObjectReference,
        matches: list[InstanceCrop],
        is_taught: bool,
    ) -> Iterator[InstanceCrop]:
        best_score, advice, selector = 0.0, _describe_target_space(self.settings), self.selector
        min_presence, log, name = self.settings.min_presence, self.generator.log, reference.caption

        def is_verified(instance: InstanceCrop) -> bool:
            if not (is_present := self.scorer.is_present(instance, reference.name)):
                log.record_outcome(name, [instance], "the VLM does not confirm it")
            return is_present

        for candidates, score in self.generator.generate_candidates(observation, reference):
            best_score = max(best_score, score)
            present = _suppress_boxes(candidates, min_presence)
            log.record_outcome(name, candidates, "another instance is preferred")
            absent = (item for item in candidates if item.presence_logit < min_presence)
            log.record_outcome(name, absent, f"below min_presence, {min_presence:g}")
            if reference.needs_all_instances:
                _check_candidate_count(candidates, present, reference, best_score)
                log.record_outcome(name, present, "not selected by the position or the relation")
                arguments = observation, reference, candidates, matches, is_taught
                if selected := self._apply_selector(*arguments):
                    return iter([selected])
            kept = selector.filter_by_modifiers(present, reference)
            kept = selector.filter_by_colors(kept, reference)
            log.record_filter(name, present, kept, "a colour or a modifier does not match")
            if present and not kept:
                advice = _describe_mismatch(reference)
                break
            if reference.needs_all_instances or not kept:
                continue
            kept = _drop_weak_instances(kept)
            kept = kept if is_taught else selector.select_by_modifier(kept, reference)
            kept[0] = self.prefetch(kept[0])
            # Verification is lazy, so that later stages find each crop in the VLM's KV cache.
            instances = self._suppress_duplicate_masks(filter(is_verified, kept), observation)
            if first := next(instances, None):
                return itertools.chain([first], instances)
        raise make_not_found_error(reference.caption, best_score, advice)

    def _suppress_duplicate_masks(
        self, instances: Iterable[InstanceCrop], observation: Observation
    ) -> Iterator[InstanceCrop]:
        """Segment `instances`, and yield up to `max_instances` of them after mask NMS."""
        masks: list[Mask] = []
        for instance in map(self.selector.segment_instance, instances):
            mask = instance.get_object_mask(self.settings.mask_threshold)
            mask = observation.paste_crop(mask, instance.crop)
            overlaps = (_compute_mask_overlap(mask, other) for other in masks)
            if max(overlaps, default=0.0) < _PARAMETERS.min_duplicate_mask_overlap:
                masks.append(mask)
                yield instance
            if len(masks) == self.settings.max_instances:
                return

    def _apply_selector(
        self,
        observation: Observation,
        reference: ObjectReference,
        detections: list[InstanceCrop],
        matches: list[InstanceCrop],
        is_taught: bool,
    ) -> InstanceCrop | None:
        """Select among `detections` and the exemplar `matches`, which replace those they overlap.

        A weak detection stays as an uncertain candidate, because dropping a real instance would
        select its neighbour.
        """
        scorer, selector, margin = self.scorer, self.selector, _PARAMETERS.selector_margin
        matches = [match for match in matches if not _is_group(match, detections)]
        ranked = _suppress_boxes(
            [detection for detection in detections if not _is_group(detection, detections)],
            self.settings.min_presence - _PARAMETERS.uncertainty_margin,
        )
        ranked = selector.filter_by_modifiers(ranked, reference)
        ranked = ranked if is_taught else selector.select_by_modifier(ranked, reference)

        @functools.cache
        def verify_candidate(candidate: InstanceCrop) -> VerifiedCandidate | None:
            if not (colored := selector.filter_by_colors([candidate], reference)):
                return None
            if any(candidate.box_xyxy == match.box_xyxy for match in matches):
                # A weak match may be a different object, unless it is also detected by name.
                is_strong = candidate.presence_logit >= matches[0].presence_logit - margin
                is_detected = any(is_overlapping(candidate, other) for other in ranked)
                return VerifiedCandidate(colored[0], is_certain=is_strong or is_detected)
            is_strong = candidate.presence_logit >= ranked[0].presence_logit - margin
            has_bonus = reference.constraints and candidate is ranked[0]
            verifier = self._add_relation_bonus().scorer if has_bonus else scorer
            if is_strong and verifier.is_present(candidate, reference.name):
                return VerifiedCandidate(colored[0], is_certain=True)
            # If SigLIP accepts a candidate, dropping it on the VLM's "No" may select its neighbour.
            is_accepted = scorer.siglip and candidate.presence_logit >= self.settings.min_presence
            is_uncertain = is_accepted or scorer.is_supported_by_vlm(
                candidate, ranked[0], reference.name
            )
            return VerifiedCandidate(candidate, is_certain=False) if is_uncertain else None

        candidates = matches + [
            crop for crop in ranked if not any(is_overlapping(crop, match) for match in matches)
        ]
        if reference.constraints:
            segment_coarsely = functools.partial(self.generator.segment_in_frame, observation)

            def detect_anchors(anchor: ObjectReference) -> list[InstanceCrop]:
                detector = self if anchor.needs_all_instances else self._add_relation_bonus()
                if not anchor.attributes:  # colours need an accurate mask
                    coarse = dataclasses.replace(selector, segment_instance=segment_coarsely)
                    detector = dataclasses.replace(detector, selector=coarse)
                return detector.detect_anchors(observation, anchor)

            candidates = RelationFilter(
                reference,
                observation,
                detect_anchors,
                segment_coarsely,
                verify_candidate,
                self.settings,
            ).filter_instances(candidates)
        if not reference.selector:
            return next((item.instance for item in map(verify_candidate, candidates) if item), None)
        return selector.apply_selector(candidates, reference, observation, verify_candidate)


def _suppress_boxes(candidates: list[InstanceCrop], min_logit: float) -> list[InstanceCrop]:
    """Apply box NMS to the `candidates` whose presence logit reaches `min_logit`."""
    kept = [candidate for candidate in candidates if candidate.presence_logit >= min_logit]
    return suppress_duplicates(kept, _PARAMETERS.log_area_weight)


def _compute_mask_overlap(first: Mask, second: Mask) -> float:
    """Return the intersection of two masks over the area of the smaller one."""
    min_area = min(int(np.count_nonzero(first)), int(np.count_nonzero(second)))
    return float(np.count_nonzero(first & second) / max(min_area, 1))


def _check_candidate_count(
    candidates: list[InstanceCrop],
    present: list[InstanceCrop],
    reference: ObjectReference,
    best_score: float,
) -> None:
    if len(candidates) == MAX_INSTANCE_COUNT and candidates[-1] in present:
        message = (
            f"Cannot select among more than {len(candidates)} candidates for "
            f"{reference.caption!r}. Give a roi around fewer."
        )
        raise StatusError(Status.OBJECT_NOT_FOUND, message, object_score=best_score)


def _is_group(candidate: InstanceCrop, detections: list[InstanceCrop]) -> bool:
    """Return whether `candidate` encloses two separate detections with comparably high scores."""
    overlapping = [other for other in detections if is_overlapping(candidate, other)]
    max_score = max((other.score for other in overlapping), default=0.0)
    members = [
        other
        for other in overlapping
        if other.score >= _PARAMETERS.min_member_score_ratio * max_score
        and math.prod(other.crop.shape) < math.prod(candidate.crop.shape)
    ]
    return len(suppress_duplicates(members)) > 1


def _drop_weak_instances(instances: list[InstanceCrop]) -> list[InstanceCrop]:
    margin = _PARAMETERS.instance_margin
    return [
        instance
        for instance in instances
        if instance.presence_logit >= instances[0].presence_logit - margin
    ]


def _describe_target_space(settings: Settings) -> str:
    advice = "Objects outside workspace or inside robot_links are ignored; check those settings."
    return advice if settings.has_target_space else ""


def _describe_mismatch(reference: ObjectReference) -> str:
    words = [
        f"{'not ' * attribute.is_negated}{attribute.color}" for attribute in reference.attributes
    ]
    words += [reference.name] * (reference.name != reference.head_noun)
    return f"There may be a {reference.head_noun}, but none fits those words: {', '.join(words)}."

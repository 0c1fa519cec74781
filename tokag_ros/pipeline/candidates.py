"""Candidates for a named object: boxes from the detectors and from depth, segmented and scored."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokag_ros.arrays import Mask, RgbImage
from tokag_ros.core.observation import Box, Observation
from tokag_ros.core.settings import Settings
from tokag_ros.models.detections import BoxXyxy, Detections, Instance, compute_iou
from tokag_ros.pipeline.candidate_log import CandidateLog
from tokag_ros.pipeline.instances import crop_instance
from tokag_ros.pipeline.object_reference import ANY_OBJECT, ObjectReference
from tokag_ros.pipeline.presence import PresenceScorer
from tokag_ros.pipeline.segmentation import FrameSegmenter, Segment
from tokag_ros.pipeline.selection import has_obvious_colors
from tokag_ros.pipeline.types import InstanceCrop, StageTimer
from tokag_ros.pipeline.unnamed_objects import UnnamedObjectDetector

if TYPE_CHECKING:
    from tokag_ros.models.detectors import Detector

MAX_INSTANCE_COUNT = 16  # candidates for a reference that needs every instance


@dataclass(frozen=True)
class CandidateParameters:
    """Chosen by hand, on the frames that benchmarks/presence/fit.py fits.

    Margins are differences of presence logits, before SigLIP's feature is added.
    """

    box_nms_iou: float = 0.7
    mask_nms_iou: float = 0.6
    proposal_margin: float = 4.0  # below the best proposal
    early_stop_margin: float = 1.2  # below a candidate that is present
    max_candidate_count: int = 5  # each costs a pass of SigLIP
    # The lower limit of OWL-ViT's feature for a depth segment. OWL-ViT scores every name low for
    # an unfamiliar object or view, but depth has shown that it is an object.
    min_depth_log_score: float = -2.0
    tile_fraction: float = 0.6  # a tile's side over the roi's side
    min_tiled_side_px: int = 400  # the detector already upsamples a smaller roi
    max_tile_area_fraction: float = 0.1  # a larger object was not missed because of its size


_PARAMETERS = CandidateParameters()
_EXCLUDED = "outside the workspace, or on the robot"


class ThresholdedDetector(NamedTuple):
    """A detector and the minimum score of its instances."""

    model: Detector
    threshold: float

    def detect_object(
        self, rgb: RgbImage, caption: str, settings: Settings, timer: StageTimer
    ) -> tuple[Detections, list[Instance]]:
        with timer.measure_stage("segmenter"):
            detections = self.model.detect_object(rgb, caption)
            limits = self.threshold, settings.min_object_area, settings.mask_threshold
            return detections, detections.extract_instances(*limits)


def filter_detectors(
    detectors: Sequence[ThresholdedDetector], caption: str
) -> Sequence[ThresholdedDetector]:
    """Return the detectors that accept `caption`, or else the first, which raises the reason."""
    supporting = [detector for detector in detectors if detector.model.supports_text(caption)]
    return supporting or detectors[:1]


class _Proposal(NamedTuple):
    """A box, before it is cropped. The coordinates of `detection` are fractions of `region`."""

    detection: Instance
    region: Box
    features: dict[str, float]


@dataclass(frozen=True, eq=False)
class CandidateGenerator:
    """Pools the boxes of all detectors and of the objects on the supporting surface."""

    detectors: Sequence[ThresholdedDetector]
    scorer: PresenceScorer
    get_segmenter: Callable[[Observation], FrameSegmenter]
    unnamed_detector: UnnamedObjectDetector | None
    settings: Settings
    timer: StageTimer
    log: CandidateLog = dataclasses.field(default_factory=CandidateLog)
    is_listing: bool = False  # every instance is a candidate, and keeps its mask from the frame

    def generate_candidates(
        self, observation: Observation, reference: ObjectReference
    ) -> Iterator[tuple[list[InstanceCrop], float]]:
        """Yield scored candidates and the detectors' best score, from ever more costly searches.

        These are the detectors alone if one instance is enough, then with the depth segments, or
        without any the tiles, which find small objects. Only SigLIP can verify the last two.
        """
        if reference.name == ANY_OBJECT and self.unnamed_detector:
            objects = self.unnamed_detector.detect_objects(observation)
            yield objects, max((instance.score for instance in objects), default=0.0)
            return
        roi, detectors = observation.roi, filter_detectors(self.detectors, reference.caption)
        is_lazy = not (reference.needs_all_instances or self.is_listing or reference.attributes)
        if is_lazy:
            yield self._search_regions(observation, reference, detectors, [roi], [])
        depth_boxes = self._list_depth_boxes(observation) if self.scorer.siglip else []
        if depth_boxes or not is_lazy:
            yield self._search_regions(observation, reference, detectors, [roi], depth_boxes)
        is_large = min(roi.shape) >= _PARAMETERS.min_tiled_side_px
        if self.scorer.siglip and is_large and not depth_boxes:
            width, height = (int(_PARAMETERS.tile_fraction * side) for side in roi[2:])
            lefts, tops = (roi.x, roi.x + roi.width - width), (roi.y, roi.y + roi.height - height)
            tiles = [Box(x, y, width, height) for y in tops for x in lefts]
            yield self._search_regions(observation, reference, detectors[-1:], tiles, [])

    def segment_in_frame(self, observation: Observation, instance: InstanceCrop) -> InstanceCrop:
        """Return `instance` with a coarse mask, which needs no further pass of SAM's encoder."""
        segmenter = self.get_segmenter(observation)
        if instance.mask is not None or not segmenter.sam:
            return instance
        segment = segmenter.segment_box(segmenter.observation.roi.normalize_box(instance.box_xyxy))
        return _attach_mask(instance, segmenter.compute_image_mask(segment))

    def _list_depth_boxes(self, observation: Observation) -> list[BoxXyxy]:
        """Return the boxes of the depth segments that are centered in the roi, as its fractions."""
        segmenter, boxes_xyxy = self.get_segmenter(observation), []
        for segment in segmenter.depth_segments:
            box_xyxy = np.array(observation.roi.normalize_box(segmenter.get_box_px(segment)))
            if (np.abs(box_xyxy[:2] + box_xyxy[2:] - 1) < 1).all():
                boxes_xyxy.append(tuple(box_xyxy.clip(0, 1).tolist()))
        return boxes_xyxy

    def _search_regions(
        self,
        observation: Observation,
        reference: ObjectReference,
        detectors: Sequence[ThresholdedDetector],
        regions: list[Box],
        depth_boxes_xyxy: Sequence[BoxXyxy],
    ) -> tuple[list[InstanceCrop], float]:
        proposals, best_score, caption = [], 0.0, reference.caption
        max_area = 1.0 if len(regions) == 1 else _PARAMETERS.max_tile_area_fraction
        for region in regions:
            rgb, instances = observation.rgb[region.slices], []
            for detector in detectors:
                detections, found = detector.detect_object(rgb, caption, self.settings, self.timer)
                best_score = max(best_score, detections.best_score)
                instances += [instance for instance in found if instance.area <= max_area]
            boxes = (Instance(box_xyxy, 0.0) for box_xyxy in depth_boxes_xyxy)
            instances += [box for box in boxes if box.area >= self.settings.min_object_area]
            for instance in instances:
                features = {"bias": 1.0, "proposal": math.log(instance.score + 1e-9)}
                features |= self.scorer.compute_box_features(rgb, caption, instance.box_xyxy)
                # Scores are compared between candidates, so all come from one model.
                score = math.exp(features["owlvit"]) if "owlvit" in features else instance.score
                proposals.append(
                    _Proposal(dataclasses.replace(instance, score=score), region, features)
                )
        depth_segments = self.get_segmenter(observation).depth_segments if depth_boxes_xyxy else []
        return self._score_proposals(proposals, observation, reference, depth_segments), best_score

    def _score_proposals(
        self,
        proposals: list[_Proposal],
        observation: Observation,
        reference: ObjectReference,
        depth_segments: Sequence[Segment],
    ) -> list[InstanceCrop]:
        """Segment and score `proposals`, the most probable first, with box NMS and mask NMS."""
        scorer, segmenter = self.scorer, self.get_segmenter(observation)
        needs_all = reference.needs_all_instances or self.is_listing
        max_count = MAX_INSTANCE_COUNT if needs_all else _PARAMETERS.max_candidate_count
        can_stop_early = scorer.siglip and not needs_all
        priors = np.array([scorer.compute_logit(proposal.features) for proposal in proposals])
        min_prior = -np.inf
        segments: list[Segment] = []
        candidates: list[InstanceCrop] = []
        for index in np.argsort(-priors, kind="stable"):
            if priors[index] < min_prior or len(candidates) == max_count:
                break
            detection, region, features = proposals[index]
            crop = crop_instance(detection, region, observation, self.settings)
            ious = (compute_iou(crop.box_xyxy, other.box_xyxy) for other in candidates)
            if max(ious, default=0.0) >= _PARAMETERS.box_nms_iou:
                continue
            segment = segmenter.segment_box(segmenter.observation.roi.normalize_box(crop.box_xyxy))
            if max(map(segment.compute_iou, segments), default=0.0) >= _PARAMETERS.mask_nms_iou:
                continue
            if segmenter.is_excluded(segment, self.settings):
                unscored = dataclasses.replace(crop, presence_logit=-math.inf)
                self.log.record_outcome(reference.caption, [unscored], _EXCLUDED)
                continue
            min_prior = max(min_prior, priors[index] - _PARAMETERS.proposal_margin)
            segment, scored_crop = segmenter.intern_segment(segment, crop.crop)
            mask = segmenter.compute_image_mask(segment)
            if scorer.siglip:
                # The mask's box differs if SAM has selected a piece of the object, or a neighbour.
                boxes = detection.box_xyxy, region.normalize_box(segmenter.get_box_px(segment))
                features |= scorer.compute_box_features(
                    observation.rgb[region.slices], reference.caption, *boxes
                )
                depth_iou = max(map(segment.compute_iou, depth_segments), default=0.0)
                if "owlvit" in features and depth_iou >= _PARAMETERS.mask_nms_iou:
                    features["owlvit"] = max(features["owlvit"], _PARAMETERS.min_depth_log_score)
                features["siglip"] = scorer.compute_name_contrast(
                    observation.rgb[scored_crop.slices], mask[scored_crop.slices], reference
                )
            logit = scorer.compute_logit(features)
            segments.append(segment)
            # A crop that fills a tight roi has no margin for a pass of SAM of its own.
            is_tight = crop.crop == observation.roi != segmenter.observation.roi
            if (self.is_listing or is_tight) and segmenter.sam:
                crop = _attach_mask(crop, mask)
            candidates.append(
                dataclasses.replace(crop, presence_features=features, presence_logit=logit)
            )
            # A colour is checked later, and may reject a candidate on which it is not obvious.
            if (
                can_stop_early
                and logit >= self.settings.min_presence
                and has_obvious_colors(observation.rgb, mask, reference.attributes)
            ):
                min_prior = max(min_prior, priors[index] - _PARAMETERS.early_stop_margin)
        return candidates


def _attach_mask(instance: InstanceCrop, image_mask: Mask) -> InstanceCrop:
    mask = image_mask[instance.crop.slices].copy()
    return dataclasses.replace(instance, mask=mask if mask.any() else None)

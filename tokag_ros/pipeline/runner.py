"""Assembles the stages for a set of settings, and runs them on one request."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokag_ros.core.errors import SettingError, Status
from tokag_ros.core.observation import Observation
from tokag_ros.core.request import Query
from tokag_ros.core.result import Result
from tokag_ros.core.settings import Settings
from tokag_ros.models.vlm.decoding import Prompt
from tokag_ros.pipeline import detection, evidence, hypotheses, instances, localization
from tokag_ros.pipeline.candidate_log import CandidateLog
from tokag_ros.pipeline.candidates import CandidateGenerator, ThresholdedDetector
from tokag_ros.pipeline.exemplars import ExemplarMatcher
from tokag_ros.pipeline.fusion import LogLinearFusion, TokagFusion, load_coefficients
from tokag_ros.pipeline.language_priors import cache_references
from tokag_ros.pipeline.object_reference import ObjectReference
from tokag_ros.pipeline.presence import REFERENCE_NAMES, PresenceScorer
from tokag_ros.pipeline.prompting import AnswerCache, VlmSession, compute_head_weights
from tokag_ros.pipeline.ranking import HeadRanker
from tokag_ros.pipeline.segmentation import FrameSegmenter
from tokag_ros.pipeline.selection import InstanceSelector
from tokag_ros.pipeline.types import (
    BODY,
    FUSION_GRID_SHAPE,
    ExemplarFeatures,
    InstanceCrop,
    LocalizedInstance,
    PartHypothesis,
    PartPrediction,
    StageTimer,
)
from tokag_ros.pipeline.unnamed_objects import UnnamedObjectDetector

if TYPE_CHECKING:
    from tokag_ros.models.model_set import ModelSet

_AnchorExemplars = Mapping[ObjectReference, Sequence[ExemplarFeatures]]
_Hypotheses = list[list[PartHypothesis]]  # the competing hypotheses for each requested part


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The stages of one request. A stage that is None is skipped."""

    detector: detection.InstanceDetector
    segment_instance: Callable[[InstanceCrop], InstanceCrop]
    build_exemplar_hypotheses: Callable[[Sequence[LocalizedInstance]], _Hypotheses] | None
    proposer: hypotheses.PartProposer
    fusion: TokagFusion
    settings: Settings
    timer: StageTimer
    candidate_log: CandidateLog = dataclasses.field(default_factory=CandidateLog)

    def process_query(
        self,
        observation: Observation,
        query: Query,
        reference: ObjectReference,
        exemplars: Sequence[ExemplarFeatures],
    ) -> Result:
        """Return the result, or raise `StatusError`. `query.object` is `reference.name`."""
        localized: list[LocalizedInstance] = []
        # One instance at a time, because the VLM's KV cache holds one crop.
        for instance in self.detector.detect_instances(observation, reference, exemplars):
            instance = self.segment_instance(instance)
            transfer = None if exemplars else self.build_exemplar_hypotheses
            if transfer and (transferred := transfer(localized)):
                # An earlier instance serves as an exemplar, which saves the VLM's passes.
                attempt = self._localize_instance(instance, query, observation, transferred)
                if hypotheses.is_transfer_reliable(attempt):
                    localized.append(attempt)
                    continue
            localized.append(self._localize_instance(instance, query, observation, [], exemplars))
        names = [exemplar.name for exemplar in exemplars]
        shape, threshold = observation.rgb.shape[:2], self.settings.mask_threshold
        result = localization.build_result(localized, names, shape, threshold)
        if not query.grasps or result.status is not Status.OK:
            return result
        with self.timer.measure_stage("grasps"):
            return localization.add_grasps(result, localized, query, observation, self.settings)

    def _localize_instance(
        self,
        instance: InstanceCrop,
        query: Query,
        observation: Observation,
        transferred: _Hypotheses,
        exemplars: Sequence[ExemplarFeatures] = (),
    ) -> LocalizedInstance:
        def predict_parts(parts: _Hypotheses) -> list[PartPrediction]:
            return [self.fusion.predict_part(instance, item, query, observation) for item in parts]

        def predict_named_parts(names: tuple[str, ...]) -> list[PartPrediction]:
            named_query = dataclasses.replace(query, parts=names)
            return predict_parts(self.proposer.propose_parts(instance, named_query, ()))

        predictions = predict_parts(
            transferred or self.proposer.propose_parts(instance, query, exemplars)
        )
        avoided = predict_named_parts(query.avoid_parts) if query.avoid_parts else []
        if not query.parts and localization.is_avoided(predictions[0], avoided):
            predictions = predict_named_parts((BODY,))  # the rest of the object is grasped instead
        with self.timer.measure_stage("pose"):
            return localization.localize_parts(
                instance, predictions, query, observation, self.settings, avoided
            )


def build_pipeline(
    settings: Settings,
    models: ModelSet,
    timer: StageTimer,
    answer_cache: AnswerCache,
    anchor_exemplars: _AnchorExemplars | None = None,
) -> Pipeline:
    """Select the stages for `settings` and the loaded `models`. This loads and computes nothing."""
    vlm = VlmSession(models.engine, settings, timer, answer_cache)
    sam, dino = models.outliner if settings.zoom else None, models.features

    def segment_instance(instance: InstanceCrop) -> InstanceCrop:
        return instances.segment_instance(sam, timer, instance) if sam else instance

    part_model = models.open_segmenter or models.segmenter
    use_part_query = settings.part_query and not settings.name_candidates
    sources: list[evidence.EvidenceSource] = [
        evidence.AttentionSource(
            part_model if use_part_query else None, settings.zoom or bool(dino), settings
        ),
        evidence.DetectorSource(part_model, settings.detector_weight, timer),
    ]
    if models.matcher:
        sources.append(evidence.SiglipSource(models.matcher, settings, timer))
    fusion, ranker = TokagFusion(sources, settings, timer), None
    if dino:
        sources.append(evidence.ExemplarSource(dino, timer))
        sources.append(evidence.HeadSource())
        if models.part_head and models.matcher:
            encode_texts = models.matcher.download_text_embeddings
            ranker = HeadRanker(models.part_head, dino.embed_patches, encode_texts)
        fusion = LogLinearFusion(sources, settings, timer, dino)
    log = CandidateLog()
    return Pipeline(
        detector=_build_detector(
            settings, models, vlm, segment_instance, timer, log, anchor_exemplars or {}
        ),
        segment_instance=segment_instance,
        build_exemplar_hypotheses=(
            functools.partial(hypotheses.build_exemplar_hypotheses, dino, timer) if dino else None
        ),
        proposer=hypotheses.PartProposer(
            vlm, ranker, load_coefficients().ranking, settings.name_candidates, timer
        ),
        fusion=fusion,
        settings=settings,
        timer=timer,
        candidate_log=log,
    )


def build_exemplar_matcher(settings: Settings, models: ModelSet) -> ExemplarMatcher:
    """Raises `SettingError` if `settings` and `models` do not support taught examples."""
    detector, sam = models.proposal_detector, models.outliner
    if not (settings.zoom and detector and sam and models.matcher and models.features):
        raise SettingError(
            "examples need zoom, features, outliner, matcher and an OWL-ViT segmenter, as the "
            "presets default and cpu have them"
        )
    return ExemplarMatcher(detector, sam, models.matcher, models.features)


def _build_detector(
    settings: Settings,
    models: ModelSet,
    vlm: VlmSession,
    segment_instance: Callable[[InstanceCrop], InstanceCrop],
    timer: StageTimer,
    log: CandidateLog,
    anchor_exemplars: _AnchorExemplars,
) -> detection.InstanceDetector:
    detectors = [ThresholdedDetector(models.segmenter, settings.object_threshold)]
    if models.open_segmenter:
        threshold = settings.open_object_threshold
        detectors.append(ThresholdedDetector(models.open_segmenter, threshold))

    def prefetch_crop(instance: InstanceCrop) -> InstanceCrop:
        """Start the encoders on their CUDA streams. Later stages find the outputs in the caches."""
        if not models.has_fast_path:
            return instance
        vlm.prefill_crop(instance)
        if settings.zoom:
            with timer.measure_stage("image"):
                for encoder in (models.outliner, models.features):
                    if encoder:
                        encoder.prefetch_image(instance.rgb)
                if models.proposal_detector:
                    models.proposal_detector.prefetch_image(instance.rgb, is_crop=True)
        return segment_instance(instance)

    def score_images(
        images: Sequence[NDArray[np.uint8]], names: Sequence[str]
    ) -> NDArray[np.float32]:
        if not models.matcher:
            return np.zeros((len(images), len(names)), np.float32)
        with timer.measure_stage("matcher"):
            return models.matcher.score_images(images, names)

    @functools.cache  # the names and anchors of one request share the masks
    def get_segmenter(observation: Observation) -> FrameSegmenter:
        return FrameSegmenter.with_margin(observation, models.outliner, settings, timer)

    if not settings.zoom:
        return detection.WholeImageDetector(detectors, prefetch_crop, settings, timer)
    scorer = PresenceScorer(models.matcher, models.proposal_detector, vlm, settings, timer)
    unnamed_detector = None
    if models.proposal_detector and models.outliner:
        unnamed_detector = UnnamedObjectDetector(
            models.proposal_detector, get_segmenter, settings, timer
        )
    return detection.CropDetector(
        CandidateGenerator(
            detectors, scorer, get_segmenter, unnamed_detector, settings, timer, log
        ),
        build_exemplar_matcher(settings, models) if settings.examples else None,
        scorer,
        InstanceSelector(score_images, segment_instance, settings),
        prefetch_crop,
        settings,
        timer,
        anchor_exemplars,
    )


def warm_up_models(settings: Settings, models: ModelSet) -> None:
    """Encode the texts that all requests share. On a GPU, also compile and capture every pass."""
    rgb = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    if models.has_graphs:
        # The largest comes first, because growing the KV cache discards the graphs that read it.
        for size_px in reversed(instances.get_vlm_sizes_px(settings)):
            models.engine.prefill_image(rgb, size_px, settings.system_prompt)
    if settings.zoom or settings.name_candidates:
        cache_references(models.engine)
    if models.matcher:
        mask = np.ones(rgb.shape[:2], bool)
        models.matcher.compute_name_contrast(rgb, mask, "cup", REFERENCE_NAMES)
    if models.has_graphs or models.device.type != "cpu":  # a CPU's first pass is no slower
        _run_each_model(rgb, settings, models)


def _run_each_model(rgb: NDArray[np.uint8], settings: Settings, models: ModelSet) -> None:
    engine, size_px = models.engine, instances.get_vlm_sizes_px(settings)[0]
    if models.has_graphs:
        engine.capture_step_sizes()
    else:
        engine.prefill_image(rgb, min(size_px, 512), settings.system_prompt)
    engine.generate_answers([Prompt("cup", 1)], compute_head_weights(engine, [settings]))
    for detector in filter(None, (models.segmenter, models.open_segmenter)):
        if detector.supports_text("cup"):
            detector.detect_object(rgb, "cup")
            detector.detect_object(rgb, "cup", is_crop=settings.zoom)
    if models.features:
        models.features.propagate_scores(
            rgb, ones := np.ones(FUSION_GRID_SHAPE, np.float32), [ones]
        )
    if models.outliner:
        models.outliner.segment_box(rgb, (0.2, 0.2, 0.8, 0.8))
        models.outliner.segment_point(rgb, (0.5, 0.5))
    if models.matcher:
        models.matcher.score_patches(rgb, ["cup"])

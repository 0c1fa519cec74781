"""The features of taught examples, and detection of the instances that resemble them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import FloatMap, Mask
from tokag_ros.core.observation import Box, Observation
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import compute_box_xyxy, downsample_map
from tokag_ros.models.detections import Boxes, compute_iou
from tokag_ros.pipeline.instances import (
    compute_crop,
    crop_instance,
    segment_instance,
    suppress_duplicates,
)
from tokag_ros.pipeline.phrase_grammar import is_bare_name
from tokag_ros.pipeline.types import ExemplarFeatures, InstanceCrop, StageTimer

if TYPE_CHECKING:
    from tokag_ros.models.detectors import OwlVit
    from tokag_ros.models.dino import DinoEncoder
    from tokag_ros.models.sam import SamSegmenter
    from tokag_ros.models.siglip import SiglipEncoder


@dataclass(frozen=True)
class ExemplarParameters:
    """All values were chosen by hand. benchmarks/tabletop/taught_objects.py measures them."""

    rotation_count: int = 4  # steps of 90 degrees, because the features are not rotation invariant
    min_name_logit: float = -6.0  # SigLIP logit from which a name describes its example
    min_name_score: float = 0.04  # detector score from which a name describes its example
    embedding_weight: float = 30.0  # log objectness added per unit of OWL-ViT's cosine
    max_candidate_count: int = 5
    min_cosine: float = 0.62  # SigLIP cosine to an example from which a candidate is segmented
    max_cosine_deficit: float = 0.1  # maximum drop from the best candidate's SigLIP cosine
    color_weight: float = 0.5  # weight of colour similarity; SigLIP's and DINOv2's weigh 1
    min_similarity: float = 1.66  # summed similarity at which presence equals `min_presence`
    logits_per_similarity: float = 25.0
    log_area_weight: float = 6.0  # a drill's head resembles the drill, but lacks its handle


_PARAMETERS = ExemplarParameters()


@dataclass(frozen=True, eq=False)
class ExemplarMatcher:
    """Encodes taught examples and finds them in images, whatever their names."""

    detector: OwlVit
    sam: SamSegmenter
    siglip: SiglipEncoder
    dino: DinoEncoder

    def encode_example(
        self, name: str, object_name: str, rgb: NDArray[np.uint8], part: Mask, object_mask: Mask
    ) -> ExemplarFeatures:
        """Return the features of the example `name`. `part` and `object_mask` have `rgb`'s size."""
        height, width = part.shape
        box_xyxy = compute_box_xyxy(object_mask)
        proposals, embeddings = self.detector.propose_objects(rgb)
        ious = [
            compute_iou(tuple(proposal), box_xyxy)
            for proposal in proposals.boxes_xyxy * ((width, height) * 2)
        ]
        is_detected = self.detector.supports_text(object_name) and (
            self.detector.detect_object(rgb, object_name).best_score >= _PARAMETERS.min_name_score
        )
        slices = compute_crop(box_xyxy, Box(0, 0, width, height)).slices
        rgb, part, object_mask = rgb[slices], part[slices], object_mask[slices]
        rotations = range(_PARAMETERS.rotation_count)
        images = [np.ascontiguousarray(np.rot90(rgb, rotation)) for rotation in rotations]
        patches = np.stack([self.dino.embed_patches(image) for image in images])
        is_on_part, is_on_object = (
            np.stack([np.rot90(grid, rotation).ravel() for rotation in rotations])
            for grid in (downsample_mask(mask, patches.shape[1:3]) for mask in (part, object_mask))
        )
        name_logit = self.siglip.score_images([rgb], [object_name]).item()
        return ExemplarFeatures(
            patches.reshape(len(images), -1, patches.shape[-1]),
            is_on_part,
            name,
            detector_embedding=embeddings[np.argmax(np.power(ious, 4) * proposals.scores**0.5)],
            matcher_embeddings=self.siglip.download_embeddings(images[::2]),
            color_histogram=compute_color_histogram(rgb, object_mask),
            is_on_object=is_on_object | is_on_part,
            is_name_descriptive=is_bare_name(object_name)
            and (is_detected or name_logit >= _PARAMETERS.min_name_logit),
        )

    def match_exemplars(
        self,
        observation: Observation,
        exemplars: Sequence[ExemplarFeatures],
        settings: Settings,
        timer: StageTimer,
    ) -> list[InstanceCrop]:
        """Return the instances that match one of `exemplars`, by descending similarity."""
        roi = observation.roi
        with timer.measure_stage("segmenter"):
            proposals, embeddings = self.detector.propose_objects(observation.rgb[roi.slices])
        queries = np.transpose([exemplar.detector_embedding for exemplar in exemplars])
        boosts = np.exp(_PARAMETERS.embedding_weight * ((embeddings @ queries).max(1) - 1))
        boxes = Boxes(proposals.boxes_xyxy, proposals.scores * boosts)
        detections = boxes.extract_instances(0.0, settings.min_object_area, 0.0)
        candidates = [
            crop_instance(detection, roi, observation, settings)
            for detection in detections[: _PARAMETERS.max_candidate_count]
        ]
        if not candidates:
            return []
        with timer.measure_stage("matcher"):
            embeddings = self.siglip.download_embeddings([crop.rgb for crop in candidates])
        queries = np.concatenate([exemplar.matcher_embeddings for exemplar in exemplars]).T
        cosines = (embeddings @ queries).max(1).tolist()
        min_cosine = max(_PARAMETERS.min_cosine, max(cosines) - _PARAMETERS.max_cosine_deficit)
        matches = []
        for candidate, cosine in zip(candidates, cosines, strict=True):
            if cosine < min_cosine:
                continue
            candidate = segment_instance(self.sam, timer, candidate)
            mask = candidate.get_object_mask(settings.mask_threshold)
            with timer.measure_stage("features"):
                similarity = cosine + self._compute_similarity(candidate.rgb, mask, exemplars)
            if (margin := similarity - _PARAMETERS.min_similarity) >= 0:
                logit = settings.min_presence + _PARAMETERS.logits_per_similarity * margin
                matches.append(dataclasses.replace(candidate, score=cosine, presence_logit=logit))
        return suppress_duplicates(matches, _PARAMETERS.log_area_weight)

    def _compute_similarity(
        self, rgb: NDArray[np.uint8], mask: Mask, exemplars: Sequence[ExemplarFeatures]
    ) -> float:
        """Return the best sum of patch and colour similarity, over exemplars and rotations."""
        grid = self.dino.embed_patches(rgb)
        patches = grid[downsample_mask(mask, grid.shape[:2])]
        histogram = compute_color_histogram(rgb, mask)
        return max(
            _compute_chamfer_similarity(patches, rotated_patches[is_on_object])
            + _PARAMETERS.color_weight * float(histogram @ exemplar.color_histogram)
            for exemplar in exemplars
            for rotated_patches, is_on_object in zip(
                exemplar.patches, exemplar.is_on_object, strict=True
            )
        )


def downsample_mask(mask: Mask, shape: tuple[int, ...]) -> Mask:
    """Return the cells of `shape` with at least half of the highest coverage by `mask`."""
    coverage = downsample_map(mask.astype(np.float32), shape)
    return coverage >= coverage.max() / 2


def compute_color_histogram(rgb: NDArray[np.uint8], mask: Mask) -> FloatMap:
    """Return the root of a Lab histogram. Two of them multiply to a Bhattacharyya coefficient."""
    lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab)[mask]
    counts, _ = np.histogramdd(lab, (3, 12, 12), [(0, 256), (32, 224), (32, 224)])
    # The blur tolerates a lighting change that moves a colour into the next bin.
    blurred = cv2.GaussianBlur(counts.transpose(1, 2, 0), (3, 3), 0.5)
    return np.sqrt(blurred / (blurred.sum() + 1e-9), dtype=np.float32).ravel()


def _compute_chamfer_similarity(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    """Return the mean cosine of each vector to its nearest one in the other set, both ways."""
    cosines = first @ second.T
    return float(cosines.max(0).mean() + cosines.max(1).mean()) / 2

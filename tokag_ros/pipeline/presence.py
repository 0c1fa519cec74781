"""The presence logit of a candidate: whether it is the named object.

The logit reads SigLIP on the candidate's mask, and OWL-ViT at its box. It never reads the score of
the model that proposed the box, so the same coefficients hold for CLIPSeg, SAM 3 and DETR.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, cast

from tokag_ros.arrays import Mask, RgbImage
from tokag_ros.core.settings import Settings
from tokag_ros.models.detections import Boxes, BoxXyxy
from tokag_ros.pipeline.object_reference import ANY_OBJECT, ObjectReference
from tokag_ros.pipeline.prompting import VlmSession
from tokag_ros.pipeline.segmentation import compute_log_score
from tokag_ros.pipeline.types import InstanceCrop, StageTimer

if TYPE_CHECKING:
    from tokag_ros.models.detectors import OwlVit
    from tokag_ros.models.siglip import SiglipEncoder

PRESENCE_QUESTION = "Is there a {object} in the image? Answer yes or no."
# SigLIP's logit for any name varies with a crop's quality, so it is normalized by these names.
REFERENCE_NAMES = (
    *("object", "tool", "product", "container", "box", "toy", "machine", "can", "jar", "bag"),
    *("floor", "wall", "cable", "paper", "cloth", "food", "person", "cup", "bottle", "bowl"),
    *("knife", "chair", "table", "book"),
)
# A logistic regression in the unit of SigLIP's logit. benchmarks/presence/fit.py fits it again.
COEFFICIENTS = {"bias": -2.5, "siglip": 1.0, "owlvit": 1.2}
COEFFICIENTS_WITHOUT_OWLVIT = {"bias": -6.0, "siglip": 1.0}
# Nothing is fitted without SigLIP. The detector's threshold decides, and its score ranks.
COEFFICIENTS_WITHOUT_SIGLIP = {"proposal": 1.0}


@dataclass(frozen=True)
class PresenceParameters:
    """All values were chosen by hand."""

    vlm_rejection_penalty: float = 1.0  # logits subtracted if the VLM answers "No"
    min_vlm_logit_ratio: float = 0.5  # an uncertain candidate's VLM logit over the best candidate's


_PARAMETERS = PresenceParameters()


@dataclass(frozen=True, eq=False)
class PresenceScorer:
    siglip: SiglipEncoder | None
    owlvit: OwlVit | None
    vlm: VlmSession
    settings: Settings
    timer: StageTimer

    def compute_logit(self, features: Mapping[str, float]) -> float:
        """Return the presence logit. A missing feature counts as 0."""
        coefficients = COEFFICIENTS if "owlvit" in features else COEFFICIENTS_WITHOUT_OWLVIT
        coefficients = coefficients if self.siglip else COEFFICIENTS_WITHOUT_SIGLIP
        return sum(weight * features.get(name, 0.0) for name, weight in coefficients.items())

    def compute_box_features(
        self, rgb: RgbImage, caption: str, *boxes_xyxy: BoxXyxy
    ) -> dict[str, float]:
        """Return OWL-ViT's feature, averaged over `boxes_xyxy`, which are fractions of `rgb`."""
        if not (self.siglip and self.owlvit and self.owlvit.supports_text(caption)):
            return {}
        with self.timer.measure_stage("segmenter"):
            detections = cast(Boxes, self.owlvit.detect_object(rgb, caption))
        return {"owlvit": fmean(compute_log_score(detections, box) for box in boxes_xyxy)}

    def compute_name_contrast(self, rgb: RgbImage, mask: Mask, reference: ObjectReference) -> float:
        """Return SigLIP's feature for the object on `mask`, which spans the crop `rgb`.

        The surroundings stay visible: on a plain background, an occluded object is a fragment and
        a drawer is a rectangle.
        """
        assert self.siglip
        with self.timer.measure_stage("matcher"):
            # Colours are checked later, so they may raise the contrast but not lower it.
            return max(
                self.siglip.compute_name_contrast(rgb, mask, name, REFERENCE_NAMES)
                for name in {reference.caption, reference.name}
            )

    def is_present(self, candidate: InstanceCrop, name: str) -> bool:
        """Return whether `candidate` reaches `min_presence`, after the VLM's penalty for "No".

        Only the sign of the VLM's logit is used, and the VLM runs only where it can matter.
        """
        margin = candidate.presence_logit - self.settings.min_presence
        is_decided = self.siglip and margin >= _PARAMETERS.vlm_rejection_penalty
        if margin < 0 or is_decided or name == ANY_OBJECT or not self.settings.confirm_object:
            return margin >= 0
        return self._compute_vlm_logit(candidate, name) > 0

    def is_supported_by_vlm(self, candidate: InstanceCrop, best: InstanceCrop, name: str) -> bool:
        """Return whether the VLM's logit for `candidate` is comparable to that for `best`."""
        if name == ANY_OBJECT or not self.settings.confirm_object:
            return True
        logit, ratio = self._compute_vlm_logit(candidate, name), _PARAMETERS.min_vlm_logit_ratio
        return logit > 0 and logit >= ratio * self._compute_vlm_logit(best, name)

    def _compute_vlm_logit(self, candidate: InstanceCrop, name: str) -> float:
        return self.vlm.compute_yes_logit(candidate, PRESENCE_QUESTION.format(object=name))

"""The values that pass between the stages, in the order in which they are produced."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import FloatMap, Mask
from tokag_ros.core.errors import Cancelled, Status, StatusError
from tokag_ros.core.observation import Box
from tokag_ros.core.result import Explanation, Region
from tokag_ros.geometry.masks import downsample_map, resize_map
from tokag_ros.models.detections import BoxXyxy

if TYPE_CHECKING:
    from tokag_ros.models.part_head import HeadMap

BODY = "body"  # the part name that stands for the whole object
FUSION_GRID_SHAPE = (112, 112)  # the grid over a crop on which evidence is fused


class StageTimer:
    """Accumulates seconds by stage name in `timings`, and polls `is_cancelled` between stages."""

    def __init__(self, is_cancelled: Callable[[], bool] | None = None) -> None:
        self.timings: dict[str, float] = {}
        self._is_cancelled = is_cancelled

    @contextlib.contextmanager
    def measure_stage(self, name: str) -> Iterator[None]:
        self.raise_if_cancelled()
        start_s = time.perf_counter()
        yield
        self.timings[name] = self.timings.get(name, 0.0) + time.perf_counter() - start_s

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled and self._is_cancelled():
            raise Cancelled


def make_not_found_error(caption: str, best_score: float, advice: str = "") -> StatusError:
    """Return the `OBJECT_NOT_FOUND` error for the object text `caption`."""
    advice = advice or "Move the camera closer, give a roi, try another name, or teach it."
    message = f"No {caption!r} was found (the detector's best score is {best_score:.2f}). {advice}"
    return StatusError(Status.OBJECT_NOT_FOUND, message, object_score=best_score)


@dataclass(frozen=True, eq=False)
class InstanceCrop:
    """The crop around one instance. Unless `is_zoomed`, it is the roi with all instances."""

    crop: Box  # in image pixels
    rgb: NDArray[np.uint8]  # [crop.height, crop.width, 3]
    probability: FloatMap  # the detector's object map; it spans the crop, at any resolution
    score: float  # the detector's
    vlm_size_px: int  # the side of the square to which the VLM resizes the crop
    is_zoomed: bool
    box_xyxy: BoxXyxy  # the detector's box, in image pixels
    presence_logit: float = 0.0  # that this is the requested object
    mask: Mask | None = None  # the instance mask, of the crop's shape; it replaces `probability`
    presence_features: Mapping[str, float] = field(default_factory=dict)
    _resized_maps: dict[tuple[int, ...], FloatMap] = field(default_factory=dict, init=False)

    def get_object_mask(self, threshold: float) -> Mask:
        """Return `mask`, or without one `probability` above `threshold`, in the crop's shape."""
        return self.resize_mask(self.crop.shape, threshold) if self.mask is None else self.mask

    def resize_probability(self, shape: tuple[int, ...]) -> FloatMap:
        """Return `mask`, or without one `probability`, resized to `shape`. It is cached."""
        if shape not in self._resized_maps:
            source = self.probability if self.mask is None else self.mask.astype(np.float32)
            resize = downsample_map if self.is_zoomed else resize_map
            self._resized_maps[shape] = resize(source, shape)
        return self._resized_maps[shape]

    def resize_mask(self, shape: tuple[int, ...], threshold: float) -> Mask:
        """Return where `resize_probability(shape)` exceeds `threshold`."""
        probability = self.resize_probability(shape)
        if self.is_zoomed:  # the crop contains the object, even one too thin to fill a cell
            threshold = min(threshold, float(probability.max()) / 2)
        return probability > threshold

    def compute_grid_mask(self) -> Mask:
        """Return the instance on the fusion grid. The mask is never empty."""
        probability = self.resize_probability(FUSION_GRID_SHAPE)
        return probability >= float(probability.max()) / 2


@dataclass(frozen=True, eq=False)
class LabeledPatches:
    """The DINOv2 patches of a crop in one or more rotations, and which of them are on the part."""

    patches: NDArray[np.float32]  # [rotations, patches, channels], of unit length
    is_on_part: Mask  # [rotations, patches]


@dataclass(frozen=True, eq=False)
class ExemplarFeatures(LabeledPatches):
    """The models' features of one taught example. They are derived, and never stored."""

    name: str  # of the example in its store
    detector_embedding: NDArray[np.float32]  # [channels]
    matcher_embeddings: NDArray[np.float32]  # [2, channels], for rotations of 0 and 180 degrees
    color_histogram: FloatMap
    is_on_object: Mask  # [rotations, patches]
    is_name_descriptive: bool  # the object's name matches its image, so detection by name is valid


@dataclass(frozen=True, eq=False)
class TokenAttention:
    """The selected token of a VLM's answer, and its attention to the crop."""

    answer: str
    token_index: int
    attention: FloatMap  # on the VLM's grid
    explanation: Explanation


@dataclass(frozen=True, eq=False)
class PartHypothesis:
    """One candidate for the part that an action uses."""

    name: str  # empty if the VLM's answer names no part, or if `exemplars` define it
    probability: float = 1.0  # that this is the action's part; the ranking updates it
    is_body: bool = False  # the part is the whole instance mask
    is_fallback: bool = False  # another part would be preferred if it were visible
    is_answered: bool = False  # the VLM named this part in its open-ended answer about the crop
    token_attention: TokenAttention | None = None
    head_map: HeadMap | None = None
    exemplars: Sequence[LabeledPatches] = ()
    source_confidence: float = 1.0  # of the earlier instance's prediction that this one copies


@dataclass(frozen=True, eq=False)
class Evidence:
    """One source's maps for one hypothesis. They span the crop."""

    source: str  # the name of its fitted exponents
    values: FloatMap  # not negative, and higher on the part
    weight: float = 1.0  # the factor of the exponents of `values`
    cues: Mapping[str, FloatMap] = field(default_factory=dict)  # confidence features, by name


@dataclass(frozen=True, eq=False)
class PartPrediction:
    """The fused heatmap of one hypothesis. A fusion returns arrays of the crop's shape."""

    hypothesis: PartHypothesis
    heatmap: FloatMap  # from 0 to 1
    peak_xy: tuple[int, int]  # in crop pixels
    mask: Mask
    cues: Mapping[str, float] = field(default_factory=dict)  # the features of `confidence`
    confidence: float = 0.0
    evidence: Sequence[Evidence] = ()  # only for a selected hypothesis, to explain it


@dataclass(frozen=True, eq=False)
class LocalizedInstance:
    """One instance, with a prediction and a region for each requested part."""

    instance: InstanceCrop
    predictions: Sequence[PartPrediction]
    regions: Sequence[Region]
    status: Status
    message: str = ""
    avoided: Sequence[PartPrediction] = ()  # one for each of `Query.avoid_parts`

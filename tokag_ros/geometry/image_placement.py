"""Ranked pixels at which to put an object down, from colour and the masks of the anchors.

Without depth, a pixel is free if it has the supporting surface's colour. Nothing is metric.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, FloatMap, Mask, RgbImage
from tokag_ros.geometry.masks import (
    compute_box_xyxy,
    compute_distance_transform,
    downsample_map,
    resize_map,
)
from tokag_ros.geometry.placement import (
    MAX_SPOT_COUNT,
    SUPPORT_RELATIONS,
    LocationTerm,
    Placement,
    Spot,
    convert_costs_to_scores,
)
from tokag_ros.geometry.relations import (
    DIRECTIONS,
    Extent,
    Relation,
    compute_between_costs,
    compute_direction_costs,
    compute_side_costs,
)


@dataclass(frozen=True)
class ImagePlacementParameters:
    """Chosen on the tuning split of benchmarks/phrases/write_roboafford_index.py.

    Lengths are fractions of the anchors' size, which is the mean side of their footprints.
    """

    max_grid_side: int = 320
    size_range: tuple[float, float] = (0.04, 0.2)  # limits that size, as fractions of the image
    sample_distance_range: tuple[float, float] = (0.05, 0.6)  # of the surface's colour samples
    base_height: float = 0.45  # of an object's width: the rows at its bottom that show its base
    top_height: float = 0.9  # likewise for its top, or its opening
    max_sample_count: int = 300
    color_scales: tuple[float, float, float] = (14.0, 6.0, 6.0)  # CIELAB; shadows change lightness
    footprint_radius: float = 0.25
    min_free_fraction: float = 0.4  # of the footprint
    distance_scale: float = 1.5  # over which the score falls by a factor of e
    max_next_to_distance: float = 1.5


_PARAMETERS = ImagePlacementParameters()


def find_image_placement(rgb: RgbImage, terms: Sequence[LocationTerm]) -> Placement:
    """Return pixels without poses that satisfy all `terms`, each of which must have masks."""
    scale = min(1.0, _PARAMETERS.max_grid_side / max(rgb.shape[:2]))
    shape = max(1, round(rgb.shape[0] * scale)), max(1, round(rgb.shape[1] * scale))
    lab = cv2.cvtColor(downsample_map(rgb.astype(np.float32) / 255, shape), cv2.COLOR_RGB2Lab)
    colors = cv2.GaussianBlur(lab, (0, 0), 1) / np.array(_PARAMETERS.color_scales, np.float32)
    masks = [[_downsample_mask(mask, shape) for mask in term.masks] for term in terms]
    scores, is_allowed = np.ones(shape, np.float32), np.ones(shape, bool)
    sizes = [Extent.from_mask(_get_base(mask)).size for group in masks for mask in group]
    size = float(np.clip(min(sizes), *np.multiply(_PARAMETERS.size_range, max(shape))))
    sample_mask = None
    for term, group in zip(terms, masks, strict=True):
        scores *= _score_term(term, group, size)
        if term.relation in SUPPORT_RELATIONS:
            sample_mask = _get_top(group[0])
            is_allowed &= sample_mask
        else:
            is_allowed &= ~np.any(group, axis=0)
    if sample_mask is None:
        sample_mask = _get_surroundings([mask for group in masks for mask in group], size)
    likelihoods = _compute_color_likelihoods(colors, sample_mask & is_allowed) * is_allowed
    radius = _PARAMETERS.footprint_radius * size
    free_fractions = cv2.GaussianBlur(
        likelihoods, (0, 0), radius / 2, borderType=cv2.BORDER_CONSTANT
    )
    scores *= free_fractions * (is_allowed & (free_fractions >= _PARAMETERS.min_free_fraction))
    heatmap = resize_map(scores, rgb.shape)
    return Placement(heatmap, _select_spots(heatmap, math.ceil(radius / scale)))


def _downsample_mask(mask: Mask, shape: tuple[int, int]) -> Mask:
    """The result is not empty, even if `mask` is too thin to fill a cell."""
    fractions = downsample_map(mask.astype(np.float32), shape)
    return np.asarray(fractions >= fractions.max() / 2)


def _get_base(mask: Mask) -> Mask:
    """Return the bottom of an object. Beside its top, the image shows what is behind it."""
    left, _, right, bottom = compute_box_xyxy(mask)
    return np.asarray(
        mask
        & (np.arange(len(mask))[:, None] >= bottom - 1 - _PARAMETERS.base_height * (right - left))
    )


def _get_top(mask: Mask) -> Mask:
    """Return the top of a tall object, and all of a flat one."""
    left, top, right, _ = compute_box_xyxy(mask)
    max_row = top + _PARAMETERS.top_height * (right - left)
    return np.asarray(mask & (np.arange(len(mask))[:, None] <= max_row))


def _get_surroundings(masks: Sequence[Mask], size: float) -> Mask:
    """Return the pixels around the objects' footprints, where their surface is most likely."""
    footprint = np.zeros_like(masks[0])
    for mask in masks:
        center_row = -Extent.from_mask(_get_base(mask)).center[1]
        footprint |= mask & (np.arange(len(mask))[:, None] >= center_row)
    distances = compute_distance_transform(~footprint, has_border=False) / size
    min_distance, max_distance = _PARAMETERS.sample_distance_range
    is_low = np.maximum.accumulate(footprint.any(axis=1))[:, None]
    return np.asarray((distances >= min_distance) & (distances <= max_distance) & is_low)


def _compute_color_likelihoods(colors: FloatArray, sample_mask: Mask) -> FloatMap:
    """Return each pixel's similarity, from 0 to 1, to the most common colour in `sample_mask`."""
    samples = colors[sample_mask]
    if not len(samples):
        return np.zeros(sample_mask.shape, np.float32)
    samples = samples[:: len(samples) // _PARAMETERS.max_sample_count + 1]
    densities = np.exp(-np.square(samples[:, None] - samples).sum(axis=2)).sum(axis=1)
    squared_distances = np.square(colors - samples[densities.argmax()]).sum(axis=2)
    return np.asarray(np.exp(-squared_distances / 2), np.float32)


def _score_term(term: LocationTerm, masks: Sequence[Mask], size: float) -> FloatArray:
    """Return how well each pixel satisfies `term`: 1 at best, and 0 if it does not."""
    shape = masks[0].shape
    rows, columns = np.indices(shape, np.float32).reshape(2, -1)
    points = np.column_stack([columns, -rows, -rows])
    if term.relation in SUPPORT_RELATIONS:
        distances = compute_distance_transform(top_mask := _get_top(masks[0]))
        scores = np.sqrt(distances / distances.max())
        if term.relation is Relation.IN:  # the far wall fills the top of an opening
            _, top, _, bottom = compute_box_xyxy(top_mask)
            scores *= ((rows.reshape(shape) + 1 - top) / (bottom - top)).clip(0, 1)
        if term.side_xy is not None:
            costs = compute_side_costs(term.side_xy, points[:, :2], Extent.from_mask(masks[0]))
            scores *= convert_costs_to_scores(costs).reshape(shape)
        return scores
    anchors = [Extent.from_mask(_get_base(mask)) for mask in masks]
    anchor = anchors[0]
    distances = np.linalg.norm(
        points[:, :2] - points[:, :2].clip(anchor.low[:2], anchor.high[:2]), axis=1
    )
    if term.relation is Relation.BETWEEN:
        scores = convert_costs_to_scores(compute_between_costs(points[:, :2], anchors))
        distances = np.linalg.norm(
            points[:, :2] - (anchor.center + anchors[1].center)[:2] / 2, axis=1
        )
    elif term.relation in DIRECTIONS:
        scores = convert_costs_to_scores(compute_direction_costs(term.relation, points, anchor))
    else:  # above the footprint, a pixel may be on the wall behind
        scores = (distances <= _PARAMETERS.max_next_to_distance * size) & (-rows <= anchor.high[1])
    return np.asarray(scores * np.exp(-distances / (_PARAMETERS.distance_scale * size))).reshape(
        shape
    )


def _select_spots(heatmap: FloatMap, radius_px: int) -> list[Spot]:
    """Return the maxima of `heatmap` whose discs do not overlap."""
    remaining = heatmap.copy()
    spots: list[Spot] = []
    while len(spots) < MAX_SPOT_COUNT:
        _, score, _, (x, y) = cv2.minMaxLoc(remaining)
        if score <= 0:
            break
        cv2.circle(remaining, (x, y), 2 * radius_px, (0,), cv2.FILLED)
        mask = cv2.circle(np.zeros(heatmap.shape, np.uint8), (x, y), radius_px, (1,), cv2.FILLED)
        spots.append(Spot((x, y), score, mask.view(bool)))
    return spots

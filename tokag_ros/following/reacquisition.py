"""Searches for a template in a frame, and the test that its last position is empty."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from tokag_ros.arrays import FloatArray, IndexArray, Mask
from tokag_ros.following.motion import (
    ImagePyramid,
    RgbdFrame,
    invert_warp,
    make_affine_about,
    make_translation,
    transform_points,
)
from tokag_ros.following.template import AffineTemplateTracker, compute_correlation
from tokag_ros.geometry.masks import dilate_mask


@dataclass(frozen=True)
class ReacquisitionParameters:
    """Tuned on test/moving_scenes.py. A size is the square root of the region's area."""

    search_size_px: int = 14  # the region's size in the downscaled image
    max_search_length_px: int = 240
    min_match_score: float = 0.5
    suppression_radius_sizes: float = 0.6  # between two matches
    # (degrees, scale) to search with, in turn. At three frames each, a cycle takes 1 s at 30 Hz.
    search_variations: tuple[tuple[float, float], ...] = (
        *((0, 1), (0, 1.2), (0, 0.83), (25, 1), (-25, 1)),
        *((0, 1), (0, 1.45), (0, 0.69), (50, 1), (-50, 1)),
    )
    # A position is empty within these limits, on fractions of the region and its surroundings:
    max_empty_foreground_fraction: float = 0.1
    max_empty_color_fraction: float = 0.3
    min_surroundings_color_fraction: float = 0.9
    # The thumbnail of the surroundings:
    thumbnail_length_px: int = 32
    thumbnail_length_sizes: float = 5.0
    object_radius_px: int = 7  # covers an object and its shadow
    min_autocorrelation: float = 0.8  # reached at a standard deviation of 4 levels per channel


PARAMETERS = ReacquisitionParameters()
_CHROMA_WEIGHTING = np.eye(3) - 0.5 / 3  # halves the weight of brightness, which varies most
# In L*a*b*. Lightness has few bins, because it changes with exposure and viewpoint.
_HISTOGRAM_BINS = [5, 16, 16]
_HISTOGRAM_MIN, _HISTOGRAM_RANGE = np.array([0, 64, 64]), np.array([256, 128, 128])


class TemplateMatch(NamedTuple):
    warp: FloatArray
    center_xy: FloatArray
    score: float  # normalized cross-correlation


def find_matches(
    template: AffineTemplateTracker,
    frame: ImagePyramid,
    warp: FloatArray,
    max_count: int,
    radius_sizes: float | None = None,
    *,
    is_masked: bool = False,
) -> list[TemplateMatch]:
    """Return the best translations of `warp`, within `radius_sizes` of it or in the whole frame.

    `is_masked` ignores the background that the template was last seen against, and is slower.
    """
    size_px, center_xy = template.get_size_px(warp), template.get_center(warp)
    if radius_sizes is None:
        origin_xy, extent_px = np.full(2, -size_px / 3), np.add(frame.size, 2 * size_px / 3)
    else:
        radius_px = (radius_sizes + 1) * size_px
        origin_xy, extent_px = center_xy - radius_px, np.full(2, 2 * radius_px)
    min_scale = max(extent_px.max() / PARAMETERS.max_search_length_px, 1.0)
    scale = max(size_px / PARAMETERS.search_size_px, min_scale)
    to_frame = make_translation(origin_xy) @ np.diag([scale, scale, 1])
    width, height = ((extent_px / scale).astype(int) + 1).tolist()

    to_search = invert_warp(to_frame) @ warp
    points_xy = transform_points(to_search, np.argwhere(template.mask[::2, ::2])[:, ::-1] * 2)
    if not len(points_xy):
        return []
    x, y = points_xy.T
    low_xy = np.floor([x.min(), y.min()]) - 1
    columns, rows = (np.ceil([x.max(), y.max()]) + 2 - low_xy).astype(int).tolist()
    if columns > width or rows > height:
        return []
    to_template = invert_warp(to_search) @ make_translation(low_xy)
    kernel = ImagePyramid(template.appearance.image).sample_image(to_template, (columns, rows))
    projection = _compute_color_projection(kernel)
    mask = None
    if is_masked:
        dilated = ImagePyramid(dilate_mask(template.mask, 5).view(np.uint8) * 255)
        mask = dilated.sample_image(to_template, (columns, rows)) // 128
    scores = cv2.matchTemplate(
        cv2.transform(frame.sample_image(to_frame, (width, height)), projection),
        cv2.transform(kernel, projection),
        cv2.TM_CCOEFF_NORMED,
        mask=mask,
    )
    scores[~(scores < 1.001)] = 0  # NaN or infinite where the image is uniform
    matches = []
    suppression_px = max(round(PARAMETERS.suppression_radius_sizes * size_px / scale), 1)
    for _ in range(max_count):
        _, score, _, corner_xy = cv2.minMaxLoc(scores)
        if score < PARAMETERS.min_match_score:
            break
        offset_xy = (corner_xy - low_xy) * scale
        matches.append(
            TemplateMatch(make_translation(offset_xy) @ warp, center_xy + offset_xy, score)
        )
        cv2.circle(scores, corner_xy, suppression_px, (0,), -1)
    return matches


def _compute_color_projection(rgb: FloatArray) -> FloatArray:
    """Return [1, 4]: the affine map to the channel with the most variance in `rgb`."""
    colors = rgb.reshape(-1, 3) @ _CHROMA_WEIGHTING
    colors -= colors.mean(axis=0)
    axis = _CHROMA_WEIGHTING @ np.linalg.eigh(colors.T @ colors)[1][:, -1]
    axis /= np.abs(axis).sum()
    return np.array([[*axis, 127.5 * (1 - axis.sum())]])


def rotate_and_scale_warp(
    warp: FloatArray, center_xy: FloatArray, degrees: float, scale: float
) -> FloatArray:
    """Return `warp`, followed by a rotation and a scaling about the image point `center_xy`."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return make_affine_about(center_xy, scale * np.array([[cos, -sin], [sin, cos]])) @ warp


def is_position_empty(template: AffineTemplateTracker, frame: RgbdFrame, warp: FloatArray) -> bool:
    """Whether `frame` shows the template's surroundings at `warp`, without the region itself."""
    mask, appearance = template.mask, template.appearance
    if (model := template.depth_model) is not None:
        foreground = model.find_foreground(frame, warp, mask.shape)
        if foreground[mask].mean() > PARAMETERS.max_empty_foreground_fraction:
            return False
    image = frame.sample_image(warp, template.size)
    surroundings = dilate_mask(mask, 12) & ~dilate_mask(mask, 4)
    is_matched = appearance.match_colors(image, surroundings)
    is_matched &= frame.compute_coverage(warp, template.size)
    if (
        is_matched[surroundings].mean() < PARAMETERS.min_surroundings_color_fraction
        or is_matched[mask].mean() > PARAMETERS.max_empty_color_fraction
    ):
        return False
    # An occluder may have the background's color, but not its texture.
    max_correlation = compute_correlation(appearance.image, appearance.image, surroundings)
    return compute_correlation(image, appearance.image, surroundings) > 0.8 * max_correlation - 0.2


class Surroundings:
    """A thumbnail of the scene around a template, which distinguishes identical objects."""

    def __init__(
        self,
        template: AffineTemplateTracker,
        frame: ImagePyramid,
        warp: FloatArray,
        distractors_xy: Iterable[FloatArray] = (),
    ) -> None:
        length_px, radius_px = PARAMETERS.thumbnail_length_px, PARAMETERS.object_radius_px
        scale = PARAMETERS.thumbnail_length_sizes * template.get_size_px(np.eye(3)) / length_px
        origin_xy = template.get_center(np.eye(3)) - scale * (length_px / 2)
        to_frame = warp @ make_translation(origin_xy) @ np.diag([scale, scale, 1])
        self._image = cv2.blur(frame.sample_image(to_frame, (length_px, length_px)), (3, 3))
        self._mask = frame.compute_coverage(to_frame, (length_px, length_px))
        for center_xy in (template.get_center(warp), *distractors_xy):
            x, y = transform_points(invert_warp(to_frame), center_xy).clip(-99, 99).tolist()
            cv2.circle(self._mask.view(np.uint8), (round(x), round(y)), radius_px, (0,), -1)

    @property
    def is_textured(self) -> bool:
        return self.compute_similarity(self) > PARAMETERS.min_autocorrelation

    def compute_similarity(self, other: Surroundings) -> float:
        return compute_correlation(self._image, other._image, self._mask & other._mask)


class ColorHistogram:
    """A region's color distribution, which depends less on the viewpoint than its texture does."""

    def __init__(self, rgb: FloatArray, mask: Mask) -> None:
        counts = np.bincount(_compute_bin_indices(rgb)[mask], minlength=np.prod(_HISTOGRAM_BINS))
        frequencies = counts.reshape(_HISTOGRAM_BINS) / max(int(counts.sum()), 1)
        for axis in range(3):  # smooth, so that a color near a bin's edge counts in both bins
            padded = np.moveaxis(frequencies, axis, 0)
            padded = np.concatenate([padded[:1], padded, padded[-1:]])
            smoothed = 0.7 * padded[1:-1] + 0.15 * (padded[2:] + padded[:-2])
            frequencies = np.moveaxis(smoothed, 0, axis)
        self._frequencies = frequencies.ravel()

    def compute_similarity(self, other: ColorHistogram) -> float:
        """Return the Bhattacharyya coefficient, from 0 to 1."""
        return float(np.sqrt(self._frequencies * other._frequencies).sum())

    def compute_back_projection(self, rgb: FloatArray) -> FloatArray:
        """Return each pixel's probability of being from this histogram and not from `rgb`'s own."""
        background = ColorHistogram(rgb, np.ones(rgb.shape[:2], bool))._frequencies
        probabilities = self._frequencies / (self._frequencies + background + 1e-9)
        return probabilities.astype(np.float32)[_compute_bin_indices(rgb)]


def _compute_bin_indices(rgb: FloatArray) -> IndexArray:
    lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2LAB)
    bins = (lab - _HISTOGRAM_MIN) * _HISTOGRAM_BINS // _HISTOGRAM_RANGE
    return np.ravel_multi_index(tuple(np.moveaxis(bins, -1, 0)), _HISTOGRAM_BINS, mode="clip")

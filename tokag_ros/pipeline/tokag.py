"""TokAG as published: equations 1 to 3, and the post-processing of section A.2."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import FloatMap, Mask
from tokag_ros.geometry.masks import compute_box_xyxy, normalize_peak, resize_map

_DCT_CUTOFF = 15.0  # radians per sigma; higher frequencies are below 1e-3 of the heatmap
_MIN_DCT_SIGMA_PX = 11  # a narrower blur keeps so many frequencies that convolution is faster


def mask_attention(maps: FloatMap, object_mask: Mask) -> FloatMap:
    """Equation 1. `maps` [tokens, rows, cols] is each answer token's attention to the image."""
    return maps * object_mask


def score_tokens(maps: FloatMap, object_mask: Mask) -> NDArray[np.float32]:
    """Equation 2. Return [tokens]: the sum of each token's attention inside `object_mask`."""
    scores: NDArray[np.float32] = mask_attention(maps, object_mask).sum(axis=(1, 2))
    return scores


def select_tokens(scores: NDArray[np.float32], selection: str, top_k: int) -> list[int]:
    """Equation 3 (`top1`), or an alternative of Table 6. Return token indices, the best first."""
    ranked: list[int] = np.argsort(-scores, kind="stable").tolist()
    return {
        "top1": ranked[:1],
        "top_k": ranked[:top_k],
        "mean": ranked,
        "first": [0],
        "last": [len(scores) - 1],
    }[selection]


def blur_by_convolution(image: FloatMap, sigma_px: float) -> FloatMap:
    """The Gaussian blur of section A.2, whose kernel is truncated at three sigmas."""
    kernel_size = 2 * int(3 * sigma_px) + 1
    return np.asarray(cv2.GaussianBlur(image, (kernel_size, kernel_size), sigma_px), np.float32)


def postprocess_heatmap(
    masked_map: FloatMap,
    shape: tuple[int, ...],
    power: float = 0.75,
    sigma_fraction: float = 0.05,
    blur: Callable[[FloatMap, float], FloatMap] = blur_by_convolution,
) -> FloatMap:
    """Section A.2: upsample to `shape`, raise to `power`, blur, and scale to the range 0 to 1.

    The blur's sigma is `sigma_fraction` of the shorter side.
    """
    heatmap = resize_map(normalize_peak(masked_map), shape)
    left, top, right, bottom = compute_box_xyxy(heatmap > 0)
    if (nonzero_window := heatmap[top:bottom, left:right]).size:  # pow is slow, even for zeros
        nonzero_window[:] = cv2.pow(nonzero_window, power)
    heatmap = blur(heatmap, min(shape) * sigma_fraction)
    heatmap -= heatmap.min()
    return normalize_peak(heatmap)


def blur_by_dct(image: FloatMap, sigma_px: float) -> FloatMap:
    """Return `blur_by_convolution(image, sigma_px)` to within 1e-3, by a truncated DCT.

    The paper's kernel is 217 pixels wide at 720p, and so passes only a few frequencies per axis.
    """
    if sigma_px < _MIN_DCT_SIGMA_PX:
        return blur_by_convolution(image, sigma_px)
    (forward_y, inverse_y), (forward_x, inverse_x) = (
        _compute_dct_matrices(length, sigma_px) for length in image.shape
    )
    blurred: FloatMap = np.linalg.multi_dot([inverse_y, forward_y, image, forward_x.T, inverse_x.T])
    return blurred


@functools.lru_cache(8)
def _compute_dct_matrices(length: int, sigma_px: float) -> tuple[FloatMap, FloatMap]:
    """Return the DCT-I [frequencies, length], and its inverse with the Gaussian's gains applied.

    The DCT-I diagonalizes a convolution with OpenCV's default border.
    """
    radius, span = int(3 * sigma_px), max(length - 1, 1)
    count = min(length, math.ceil(_DCT_CUTOFF * span / (math.pi * sigma_px)) + 1)
    frequencies = np.arange(count) * math.pi / span
    kernel = cv2.getGaussianKernel(2 * radius + 1, sigma_px).ravel()
    gains = np.cos(np.outer(frequencies, np.arange(-radius, radius + 1))) @ kernel
    cosines = np.cos(np.outer(frequencies, np.arange(length)))
    end_weights = np.ones(length)
    end_weights[[0, -1]] = 0.5
    forward = cosines * np.outer(end_weights[:count], end_weights) * 2 / span
    return forward.astype(np.float32), (cosines.T * gains).astype(np.float32)

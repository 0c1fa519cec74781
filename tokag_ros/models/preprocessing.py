"""Resizing and normalizing images on a model's device.

The authors' procedure resizes uint8 images on the host, with Pillow and with torchvision. Both use
fixed-point arithmetic, which `resample_fixed_point` reproduces bit for bit on a GPU.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from tokag_ros.models.model import upload_array

_PILLOW_FRACTION_BITS = 22  # of a weight; torchvision uses as many as fit in int16
_FILTER_RADII = {Resampling.BILINEAR: 1.0, Resampling.BICUBIC: 2.0}  # in pixels, when enlarging


def upload_image(rgb: NDArray[np.uint8], device: torch.device) -> Tensor:
    """Return `rgb` [H, W, 3] as a uint8 tensor [3, H, W] on `device`."""
    return upload_array(rgb, device).permute(2, 0, 1)


def preprocess_square(
    rgb: NDArray[np.uint8], size_px: int, processor: Any, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Resize `rgb` to [1, 3, size_px, size_px], and normalize it by `processor`'s statistics."""
    pixels = resize(upload_image(rgb, device)[None], [size_px, size_px], Resampling.BICUBIC)
    return normalize_pixels(pixels, processor).to(dtype)


def normalize_pixels(pixels: Tensor, processor: Any) -> Tensor:
    """Return uint8 `pixels` [..., 3, H, W] in float32, normalized as the image `processor` does."""
    statistics = (*processor.image_mean, *processor.image_std)
    mean, std = _upload_statistics(statistics, pixels.device)
    return pixels.float().sub_(mean).div_(std)


def resize_like_pillow(rgb: NDArray[np.uint8], size_px: int, device: torch.device) -> Tensor:
    """Return `Image.resize` of `rgb` as a uint8 tensor [3, size_px, size_px] on `device`."""
    if device.type == "cpu":
        return upload_image(np.asarray(Image.fromarray(rgb).resize((size_px, size_px))), device)
    pixels = upload_image(rgb, device)
    return resample_fixed_point(pixels, (size_px, size_px), Resampling.BICUBIC, like_pillow=True)


def resize_like_processor(pixels: Tensor, shape: tuple[int, int], resample: int) -> Tensor:
    """Resize uint8 `pixels` [3, H, W] to `shape`, as an image processor does on the host."""
    if pixels.is_cuda and resample in _FILTER_RADII:
        return resample_fixed_point(pixels, shape, Resampling(resample), like_pillow=False)
    resized: Tensor = resize(pixels.cpu(), list(shape), int(resample)).to(pixels.device)
    return resized


def resample_fixed_point(
    pixels: Tensor, shape: tuple[int, int], resample: Resampling, *, like_pillow: bool
) -> Tensor:
    """Resize uint8 `pixels` [3, H, W] to `shape` with an antialiased bilinear or bicubic filter.

    Rounding follows Pillow if `like_pillow`, and otherwise torchvision on an x86 CPU.
    """
    for axis, size in ((2, shape[1]), (1, shape[0])):
        if pixels.shape[axis] == size:
            continue
        taps, fraction_bits = _compute_taps(pixels.shape[axis], size, resample, like_pillow)
        lines = pixels.transpose(axis, 2)
        total = lines.new_full((*lines.shape[:2], size), 1 << fraction_bits - 1, dtype=torch.int32)
        for indices, weights in upload_array(taps, pixels.device):
            total.addcmul_(lines.index_select(2, indices), weights)
        pixels = (total >> fraction_bits).clamp_(0, 255).byte().transpose(axis, 2)
    return pixels


@functools.lru_cache(16)
def _upload_statistics(mean_and_std: tuple[float, ...], device: torch.device) -> Any:
    """Return the mean and the standard deviation, each [3, 1, 1], for pixels from 0 to 255."""
    return (torch.tensor(mean_and_std) * 255).view(2, 3, 1, 1).to(device).unbind()


@functools.lru_cache(256)
def _compute_taps(
    input_size: int, output_size: int, resample: Resampling, like_pillow: bool
) -> tuple[NDArray[np.int32], int]:
    """Return input indices and weights [taps, 2, output_size], and the weights' fraction bits."""
    scale = input_size / output_size
    stretch = max(scale, 1.0)
    radius = _FILTER_RADII[resample] * stretch
    centers = (np.arange(output_size) + 0.5) * scale
    first_indices = np.maximum((centers - radius + 0.5).astype(int), 0)
    end_indices = np.minimum((centers + radius + 0.5).astype(int), input_size)
    indices = first_indices + np.arange((end_indices - first_indices).max())[:, None]
    distances = np.abs((indices - centers + 0.5) * (1.0 / stretch))
    if resample == Resampling.BICUBIC:  # Keys' kernel with a = -0.5
        inner = (1.5 * distances - 2.5) * distances * distances + 1
        outer = (((distances - 5) * distances + 8) * distances - 4) * -0.5 * (distances < 2)
        weights = np.where(distances < 1, inner, outer)
    else:
        weights = np.maximum(1 - distances, 0)
    weights *= indices < end_indices
    weights /= weights.sum(0)
    fraction_bits = _PILLOW_FRACTION_BITS
    while not like_pillow and int(0.5 + math.ldexp(weights.max(), fraction_bits)) >= 1 << 15:
        fraction_bits -= 1
    rounded = np.trunc(weights * (1 << fraction_bits) + np.copysign(0.5, weights))
    taps = np.stack([np.minimum(indices, input_size - 1), rounded], axis=1).astype(np.int32)
    return taps, fraction_bits

"""Dense DINOv2 features, and the affinity between an image's patches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

from tokag_ros.arrays import FloatMap
from tokag_ros.models.cpu import pack_int8_weights, prepack_linear_layers
from tokag_ros.models.loading import (
    load_model,
    memoize_position_embeddings,
    select_family,
    use_unmasked_attention,
)
from tokag_ros.models.model import ImageCache, Model, run_on_stream, to_array, upload_array
from tokag_ros.models.preprocessing import preprocess_square

_GRID_SIZE = 28  # patches per side
_TEMPERATURE = 0.1  # of cosine similarity between patches
_MIN_BACKGROUND_PATCHES = 40  # with fewer, the image's border also counts as background
_NEIGHBOR_COUNT = 10  # the most similar background patches, which are averaged


def propagate_by_affinity(patches: Tensor, object_probability: Tensor, maps: Tensor) -> Tensor:
    """Return [1 + N, H, W]: each patch's dissimilarity to the background, then the smoothed `maps`.

    `patches` [side, side, channels] have unit length. Each patch of `maps` [N, H, W] is replaced by
    the mean over the object in `object_probability` [H, W], weighted by its affinity to that patch.
    """
    side, features = len(patches), patches.flatten(0, 1)
    similarity, weights = features @ features.T, object_probability[None].clamp(min=1e-6)
    pooled = functional.adaptive_avg_pool2d(torch.cat([maps * weights, weights]), side)
    totals = pooled.flatten(1) @ (similarity / _TEMPERATURE).softmax(1).T

    is_background = pooled[-1] < 0.1 * object_probability.max()
    border = functional.pad(torch.zeros_like(is_background[2:, 2:]), (1, 1, 1, 1), value=True)
    # A branch would wait for the GPU.
    is_background |= border & (is_background.sum() < _MIN_BACKGROUND_PATCHES)
    to_background = similarity.masked_fill(~is_background.flatten(), -torch.inf)
    dissimilarity = (1 - to_background.topk(_NEIGHBOR_COUNT).values.mean(1)).relu()
    foreground = dissimilarity / dissimilarity.max().clamp(min=1e-12)

    grids = torch.cat([foreground[None], totals[:-1] / (totals[-1] + 1e-3)]).view(1, -1, side, side)
    return functional.interpolate(grids, object_probability.shape, mode="bilinear")[0]


class DinoEncoder(Model):
    graphed_methods = ("_encode_pixels",)

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, use_int8: bool = False
    ) -> None:
        super().__init__(image_cache_size=4)
        model_class = select_family(name, {"dinov2": AutoModel}, "features")
        self.model, self._processor = load_model(name, model_class, device, dtype)
        if use_int8:
            pack_int8_weights(self.model)
        prepack_linear_layers(self.model)
        use_unmasked_attention(self.model)
        memoize_position_embeddings(self.model.embeddings)
        self._patch_cache: ImageCache[NDArray[np.float32]] = ImageCache(size=1)

    @run_on_stream
    def embed_images(self, images: Sequence[NDArray[np.uint8]]) -> Tensor:
        """Return unit-length features [images, rows, cols, channels], on the model's device.

        Each image has its own pass and cache entry, so one CUDA graph serves any number of them.
        """
        return torch.stack([self._get_encoding(rgb) for rgb in images])

    @run_on_stream
    def embed_patches(self, rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return one image's `embed_images` on the host. It is cached, so do not modify it."""
        return self._patch_cache.get(rgb, lambda: to_array(self.embed_images([rgb])[0]))

    @run_on_stream
    def propagate_scores(
        self, rgb: NDArray[np.uint8], object_probability: FloatMap, maps: Sequence[FloatMap]
    ) -> NDArray[np.float32]:
        """Return `propagate_by_affinity` for the patches of `rgb`, with one transfer each way."""
        inputs = upload_array(np.stack([object_probability, *maps]), self.model.device)
        return to_array(propagate_by_affinity(self._get_encoding(rgb), inputs[0], inputs[1:]))

    @run_on_stream
    def prefetch_image(self, rgb: NDArray[np.uint8]) -> None:
        """Start encoding `rgb`, without waiting for the result."""
        self._get_encoding(rgb)

    def clear_image_cache(self) -> None:
        super().clear_image_cache()
        self._patch_cache.clear()

    def _get_encoding(self, rgb: NDArray[np.uint8]) -> Tensor:
        patches: Tensor = self._image_cache.get(rgb, lambda: self._encode_image(rgb))
        return patches

    def _encode_image(self, rgb: NDArray[np.uint8]) -> Tensor:
        size_px = _GRID_SIZE * self.model.config.patch_size
        pixels = preprocess_square(
            rgb, size_px, self._processor, self.model.device, self.model.dtype
        )
        return self._encode_pixels(pixels)

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        patches = self.model(pixels).last_hidden_state[0, 1:].float()
        return functional.normalize(patches, dim=1).view(_GRID_SIZE, _GRID_SIZE, -1)

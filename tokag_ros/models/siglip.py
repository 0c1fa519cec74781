"""SigLIP: the similarity of a text to an image, and to each of its patches."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from tokag_ros.arrays import Mask
from tokag_ros.geometry.masks import downsample_map
from tokag_ros.models.cpu import (
    pack_half_weights,
    pack_int8_weights,
    prepack_linear_layers,
    supports_half_weights,
)
from tokag_ros.models.loading import load_model, select_family, use_unmasked_attention
from tokag_ros.models.model import Model, run_on_stream, to_array, upload_array
from tokag_ros.models.preprocessing import preprocess_square
from tokag_ros.models.weights import locate_model

_CAPTION_TEMPLATE = "a photo of a {}."
_MIN_PATCH_COVERAGE = 0.15  # by a mask, over the best-covered patch's; chosen by hand
_MIN_SYNONYM_COSINE = 0.95  # between two names' embeddings, such as "cup" and "mug"; chosen by hand


@dataclass(eq=False)
class _ImageEncoding:
    patches: Tensor  # [patches, channels]
    embedding: Tensor  # [channels]
    pooled_patches: Tensor | None = None  # computed on first use


class SiglipEncoder(Model):
    """Scores are logits: about 0 for a good match, and -10 for none."""

    graphed_methods = ("_encode_pixels", "_pool_patches", "_pool_mask", "_encode_ids")

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, use_int8: bool = False
    ) -> None:
        super().__init__(image_cache_size=24)  # the candidates of one frame
        model_class = select_family(name, {"siglip": transformers.SiglipModel}, "matcher")
        self.model, self._processor = load_model(
            name, model_class, device, dtype, transformers.AutoImageProcessor
        )
        if use_int8:
            pack_int8_weights(self.model)
        elif supports_half_weights(device, dtype):
            pack_half_weights(self.model)
        prepack_linear_layers(self.model)
        use_unmasked_attention(self.model.vision_model)
        # transformers' tokenizer for it would need SentencePiece and protobuf.
        self._tokenizer = Tokenizer.from_file(str(locate_model(name) / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = True
        length = self.model.config.text_config.max_position_embeddings
        self._tokenizer.enable_truncation(length)
        self._tokenizer.enable_padding(length=length, pad_id=self._tokenizer.token_to_id("</s>"))
        self._scale, self._bias = math.exp(self.model.logit_scale), float(self.model.logit_bias)
        self._get_text_embedding = self._memoize(self._encode_text)
        self._get_host_embedding = self._memoize(lambda text: to_array(self.embed_texts([text])))
        # These are the same for all requests, so `clear_text_cache` keeps them.
        self._get_reference_embeddings = functools.cache(self._embed_names)

    @run_on_stream
    def embed_images(self, images: Sequence[NDArray[np.uint8]]) -> Tensor:
        """Return unit-length embeddings [images, channels], on the model's device.

        Each image has its own pass and cache entry, so one CUDA graph serves any number of them.
        """
        return torch.stack([self._get_encoding(rgb).embedding for rgb in images])

    @run_on_stream
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return unit-length embeddings [texts, channels], on the model's device."""
        return torch.stack([self._get_text_embedding(text) for text in texts])

    @run_on_stream
    def download_embeddings(self, images: Sequence[NDArray[np.uint8]]) -> NDArray[np.float32]:
        """Return `embed_images(images)` on the host."""
        return to_array(self.embed_images(images))

    @run_on_stream
    def download_text_embeddings(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return `embed_texts(texts)` on the host."""
        return np.concatenate(list(map(self._get_host_embedding, texts)))

    @run_on_stream
    def score_images(
        self, images: Sequence[NDArray[np.uint8]], names: Sequence[str]
    ) -> NDArray[np.float32]:
        """Return logits [images, names] that each image shows each object, in one transfer."""
        captions = list(map(_CAPTION_TEMPLATE.format, names))
        return self._compute_logits(self.embed_images(images), captions).T

    @run_on_stream
    def score_patches(self, rgb: NDArray[np.uint8], texts: Sequence[str]) -> NDArray[np.float32]:
        """Return logits [texts, rows, cols]. Each patch passes through the pooling head alone."""
        encoding = self._get_encoding(rgb)
        if encoding.pooled_patches is None:
            encoding.pooled_patches = self._pool_patches(encoding.patches[:, None])
        logits = self._compute_logits(encoding.pooled_patches, texts)
        return logits.reshape(len(texts), math.isqrt(len(encoding.patches)), -1)

    @run_on_stream
    def compute_name_contrast(
        self, rgb: NDArray[np.uint8], mask: Mask, name: str, reference_names: tuple[str, ...]
    ) -> float:
        """Return the log-odds that `rgb` shows `name` and none of the other `reference_names`.

        Only the patches on `mask`, which spans `rgb`, are pooled. A synonym of `name` is no other.
        """
        patches = self._get_encoding(rgb).patches
        coverage = downsample_map(mask.astype(np.float32), (math.isqrt(len(patches)),) * 2)
        is_outside = coverage.reshape(1, -1) < _MIN_PATCH_COVERAGE * coverage.max()
        embedding = self._pool_mask(patches[None], upload_array(is_outside, self.model.device))
        name_embedding = self._embed_names((name,))
        texts = torch.cat([name_embedding, self._get_reference_embeddings(reference_names)])
        logits, cosines = to_array(torch.cat([embedding * self._scale, name_embedding]) @ texts.T)
        # A checkpoint whose names all lie close together must not exclude every other name.
        other_logits = logits[cosines < max(_MIN_SYNONYM_COSINE, float(np.median(cosines)))]
        return float(logits[0] - np.logaddexp.reduce(other_logits))

    def _embed_names(self, names: tuple[str, ...]) -> Tensor:
        return self.embed_texts(list(map(_CAPTION_TEMPLATE.format, names)))

    def _pool_mask(self, patches: Tensor, padding_mask: Tensor) -> Tensor:
        """Apply the pooling head to `patches` [1, N, channels], except where `padding_mask`."""
        head = self.model.vision_model.head
        hidden = head.attention(head.probe, patches, patches, key_padding_mask=padding_mask)[0]
        return _normalize_embeddings((hidden + head.mlp(head.layernorm(hidden)))[:, 0])

    def _get_encoding(self, rgb: NDArray[np.uint8]) -> _ImageEncoding:
        def encode_image() -> _ImageEncoding:
            size_px = self.model.config.vision_config.image_size
            pixels = preprocess_square(
                rgb, size_px, self._processor, self.model.device, self.model.dtype
            )
            return _ImageEncoding(*self._encode_pixels(pixels))

        encoding: _ImageEncoding = self._image_cache.get(rgb, encode_image)
        return encoding

    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model.vision_model(pixels)
        return output.last_hidden_state[0], _normalize_embeddings(output.pooler_output[0])

    def _pool_patches(self, patches: Tensor) -> Tensor:
        return _normalize_embeddings(self.model.vision_model.head(patches))

    def _encode_text(self, text: str) -> Tensor:
        ids = upload_array(np.array([self._tokenizer.encode(text).ids]), self.model.device)
        return self._encode_ids(ids)

    def _encode_ids(self, ids: Tensor) -> Tensor:
        return _normalize_embeddings(self.model.text_model(ids).pooler_output[0])

    def _compute_logits(self, embeddings: Tensor, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return [texts, N] for `embeddings` [N, channels]."""
        return to_array(self.embed_texts(texts) @ embeddings.T * self._scale + self._bias)


def _normalize_embeddings(embeddings: Tensor) -> Tensor:
    return functional.normalize(embeddings.float(), dim=-1)

"""The KV cache of the VLM's decoder, and the forward passes that fill and read it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from tokag_ros.models.cuda_graphs import Capture, wrap_methods
from tokag_ros.models.model import upload_array
from tokag_ros.models.vlm import layers
from tokag_ros.models.vlm.attention import Rotation, compute_key_mask, compute_weighted_attention
from tokag_ros.models.vlm.families import Family

_HEADROOM_SLOT_COUNT = 512  # Each reallocation adds this many spare slots.
_SLOT_ALIGNMENT = 64  # Fast GPU matrix products need the slot count to be a multiple of this.
# For CUDA graphs, a step is padded to one of these token counts, or to a multiple of the last.
STEP_SIZES = (16, 32, 64, 128, 256)


class TokenInput(NamedTuple):
    """One input token of a step. Sequences use disjoint slots, and are masked from each other."""

    token: int
    offset: int  # the token's slot index, counted from the end of the image, minus `position`
    position: int  # the token's index in its sequence, counted from the start of the question
    needs_logits: bool


class Layout(NamedTuple):
    """The KV cache layout of a step's sequences."""

    shared_length: int  # the token count of the common prefix, which only the first sequence inputs
    slot_count: int  # the maximum number of slots that all sequences can fill together


class _Prefix(NamedTuple):
    """The prompt up to the end of the image, which is the same for all images of one size."""

    ids: Tensor  # [tokens]
    image_slots: Tensor
    grid: Tensor  # [rows, cols]: the slot of the image token that covers each cell
    rotation: Rotation
    next_position: int


class CachedDecoder:
    """`prefill` caches an image, and any number of `step` calls then attend to it."""

    def __init__(self, family: Family) -> None:
        self._family = family
        model = family.model
        self._decoder = model.get_decoder()
        self._device: torch.device = model.device
        self._capture: Capture | None = None
        config = self._decoder.config
        self.layer_count: int = config.num_hidden_layers
        self.head_count: int = config.num_attention_heads
        head_dim = self._decoder.layers[0].self_attn.head_dim
        shape = (self.layer_count, 2, config.num_key_value_heads, 0, head_dim)
        self._cache = torch.zeros(shape, dtype=model.dtype, device=self._device)
        self._rotations = self._cache  # [2, slots, head dim]: RoPE of text at each position
        self._get_prefix = functools.lru_cache(16)(self._make_prefix)
        self._prefix_slot_count = self._next_position = 0
        self._grid = torch.empty(0, 0, dtype=torch.long)
        self._reset_graphs()

    def use_graphs(self, capture: Capture) -> None:
        self._capture = capture
        self._reset_graphs()

    def prefill(self, rgb: NDArray[np.uint8], size_px: int, text: str) -> None:
        """Cache `rgb`, resized to a square of `size_px`. `text` is the chat through the image."""
        prefix = self._get_prefix(size_px, text)
        self._prefix_slot_count, self._next_position = len(prefix.ids), prefix.next_position
        self._grid = prefix.grid
        self._reserve_slots(len(prefix.ids))
        features = self._family.embed_image(rgb, size_px, text)
        self._run_prefill(prefix.ids, prefix.image_slots, features, prefix.rotation)

    def step(
        self, inputs: Sequence[TokenInput], layout: Layout, *, text_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return final states and queries [tokens, layers, heads, dim] of inputs that need logits.

        `text_only` masks the image. The host does not wait for the result.
        """
        output_indices = np.flatnonzero([token_input.needs_logits for token_input in inputs])
        key_count = self._prefix_slot_count + layout.slot_count + 1  # the last slot is for padding
        self._reserve_slots(key_count)
        if self._capture:
            padding_count = min(
                (size - len(inputs) for size in STEP_SIZES if size >= len(inputs)),
                default=-len(inputs) % STEP_SIZES[-1],
            )
            inputs = [*inputs, *[TokenInput(0, layout.slot_count, 0, False)] * padding_count]
            key_count = self._cache.shape[3]
        token_table, first_slot = self._make_token_table(inputs, layout, text_only), 0
        if text_only and not self._capture:
            # Masked slots change the order of sums, and int8 amplifies that rounding.
            first_slot = self._prefix_slot_count
            token_table[:, 1:5] -= first_slot
        hidden, queries = self._run_step(token_table, first_slot, key_count)
        device_indices = upload_array(output_indices, self._device)
        return hidden.index_select(0, device_indices), queries.index_select(0, device_indices)

    def compute_maps(
        self,
        inputs: Sequence[TokenInput],
        queries: Tensor,
        layout: Layout,
        weights: NDArray[np.float32],
    ) -> Tensor:
        """Return [selections, tokens, rows, cols]: the attention of cached tokens to the image."""
        key_count = self._prefix_slot_count + layout.slot_count
        attention = compute_weighted_attention(
            self._cache[:, 0, :, :key_count],
            queries.permute(1, 2, 0, 3),
            compute_key_mask(self._make_token_table(inputs, layout, False), key_count),
            weights,
            self._decoder.layers[0].self_attn.scaling,
        )
        return attention[..., self._grid]

    def clear(self) -> None:
        self._cache.zero_()  # Masking does not remove a NaN that a failed call has left.

    def _reset_graphs(self) -> None:
        """Discard the CUDA graphs, which store the cache's address. Later calls recapture them."""
        self._run_prefill: Callable[..., None] = self._compute_prefill
        self._run_step: Callable[..., tuple[Tensor, Tensor]] = self._compute_step
        if self._capture:
            wrap_methods(self, self._capture, "_run_prefill", "_run_step")

    def _reserve_slots(self, slot_count: int) -> None:
        """Grow the cache, with its contents, if it has fewer than `slot_count` slots."""
        if slot_count <= self._cache.shape[3]:
            return
        slot_count += _HEADROOM_SLOT_COUNT + -slot_count % _SLOT_ALIGNMENT
        positions = torch.arange(slot_count, device=self._device)
        rotation = self._compute_rotation(positions.expand(*self._family.position_axes, -1))
        cache = torch.nn.functional.pad(self._cache, (0, 0, 0, slot_count - self._cache.shape[3]))
        self._cache, self._rotations = cache, torch.stack(rotation)
        self._reset_graphs()

    def _make_prefix(self, size_px: int, text: str) -> _Prefix:
        family = self._family
        inputs = family.make_inputs(Image.new("RGB", (size_px, size_px)), text)
        positions = family.compute_positions(inputs)
        slots, grid = family.find_image_indices(inputs), family.compute_grid(inputs)
        rotation = self._compute_rotation(positions)
        return _Prefix(inputs["input_ids"][0], slots, grid, rotation, int(positions.max()) + 1)

    def _compute_rotation(self, positions: Tensor) -> Rotation:
        """Compute RoPE outside the CUDA graphs, since its frequencies may depend on `positions`."""
        cos, sin = self._decoder.rotary_emb(self._cache, positions)
        return cos[0].contiguous(), sin[0].contiguous()

    def _make_token_table(
        self, inputs: Sequence[TokenInput], layout: Layout, text_only: bool
    ) -> Tensor:
        """Return [tokens, 6]: the id, the four slots of `compute_key_mask`, and the position."""
        start = self._prefix_slot_count
        first_slot, first_position = (start, 0) if text_only else (0, self._next_position)
        shared_end = start + layout.shared_length
        ids, offsets, positions, _ = np.array(inputs).T
        slots = (first_slot, shared_end, shared_end + offsets, start + offsets + positions)
        columns = np.broadcast_arrays(ids, *slots, first_position + positions)
        return upload_array(np.stack(columns, axis=1), self._device)

    def _compute_prefill(
        self, ids: Tensor, image_slots: Tensor, features: list[Tensor], rotation: Rotation
    ) -> None:
        hidden = self._decoder.embed_tokens(ids).index_copy(0, image_slots, features[0])
        arguments = hidden, rotation, self._cache, image_slots, features[1:]
        layers.run_prefill(self._family.ops, self._decoder, *arguments)

    def _compute_step(
        self, token_table: Tensor, first_slot: int, key_count: int
    ) -> tuple[Tensor, Tensor]:
        """The slots in `token_table` count from `first_slot`, and `key_count` from 0."""
        cache = self._cache[:, :, :, first_slot:]
        arguments = token_table, self._rotations, cache, key_count - first_slot
        return layers.run_step(self._family.ops, self._decoder, *arguments)

"""The operations between a layer's matrix products, in torch. They run on any device.

triton_ops.py has the same functions as fused kernels, and is tested against these.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.llama.modeling_llama import rotate_half

from tokag_ros.models.cpu import get_compute_dtype
from tokag_ros.models.vlm.attention import Rotation, compute_key_mask


def add_and_normalize(hidden: Tensor, delta: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    """Return `hidden` + `delta` [tokens, channels], and its LayerNorm or RMSNorm `norm`."""
    total = hidden if delta is None else hidden + delta
    return total, _normalize(total, norm)


def multiply_gate(gate_and_up: Tensor) -> Tensor:
    """Return SwiGLU of `gate_and_up` [tokens, 2 * channels]."""
    gate, up = gate_and_up.chunk(2, -1)
    return functional.silu(gate) * up


def rotate_in_place(qkv: Tensor, rotation: Rotation) -> None:
    """Apply RoPE, in float32, to the queries and keys of `qkv` [tokens, 3, heads, dim]."""
    cos, sin = (values[:, None, None].float() for values in rotation)
    vectors = qkv[:, :2].float()
    qkv[:, :2] = vectors * cos + rotate_half(vectors) * sin


def rotate_and_store(
    block: Any, qkv: Tensor, rotation: Rotation, slots: Tensor, cache: Tensor
) -> Tensor:
    """Apply the attention `block`'s head norms and RoPE, and return queries [tokens, heads, dim].

    `qkv` is [tokens, (heads + 2 * kv heads) * dim]. Its keys and values are written to the `slots`
    [tokens] of `cache` [2, kv heads, slots, dim].
    """
    _, kv_head_count, _, head_dim = cache.shape
    heads = qkv.unflatten(1, (-1, head_dim))
    head_counts = [heads.shape[1] - 2 * kv_head_count, kv_head_count]
    vectors, values = heads.split([sum(head_counts), kv_head_count], 1)
    if hasattr(block, "q_norm"):
        queries, keys = vectors.split(head_counts, 1)
        vectors = torch.cat([_normalize(queries, block.q_norm), _normalize(keys, block.k_norm)], 1)
    cos, sin = (factors[:, None] for factors in rotation)
    queries, keys = (vectors * cos + rotate_half(vectors) * sin).split(head_counts, 1)
    cache.index_copy_(2, slots, torch.stack([keys, values]).transpose(1, 2))
    return queries


def prepare_mask(token_table: Tensor, key_count: int, group_size: int, hidden: Tensor) -> Tensor:
    """Return the `mask` of `attend_to_cache` for a step's `token_table` [tokens, 6].

    `group_size` is the number of query heads per key head, and `hidden` has the model's dtype.
    """
    is_masked = compute_key_mask(token_table, key_count).repeat(group_size, 1)
    mask = torch.zeros_like(is_masked, dtype=get_compute_dtype(hidden))
    return mask.masked_fill(is_masked, -torch.inf)


def attend_to_cache(queries: Tensor, cache: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return the attention of `queries` [tokens, heads, dim] to `cache`, in the same shape."""
    token_count, head_count, head_dim = queries.shape
    keys, values = cache[:, :, : mask.shape[1]].to(mask.dtype)
    # Query heads that share a KV head are stacked along the token axis, so no keys are copied.
    grouped = queries.transpose(0, 1).reshape(len(keys), -1, head_dim).to(mask.dtype)
    # With so few queries, SDPA would occupy only a few of a GPU's multiprocessors.
    logits = torch.baddbmm(mask, grouped, keys.mT, alpha=scale)
    attended = (logits.softmax(-1) @ values).to(queries.dtype)
    return attended.view(head_count, token_count, head_dim).transpose(0, 1)


def _normalize(x: Tensor, norm: Any) -> Tensor:
    if x.is_cuda and hasattr(norm, "variance_epsilon"):  # fuses RMSNorm's eight kernels into one
        return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)
    normalized: Tensor = norm(x)
    return normalized

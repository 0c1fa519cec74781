"""The functions of torch_ops.py as fused Triton kernels. Matrix products stay with cuBLAS.

Arithmetic is in float32, and all tensors are contiguous. Sizes that vary between requests are not
specialized, so that a request triggers no compilation.
"""

# Triton reads the annotations of a kernel's arguments, so they cannot be postponed.
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokag_ros.models.vlm.attention import Rotation

_GATE_BLOCK = 1024  # channels per program
_TOKEN_BLOCK, _KEY_BLOCK = 16, 64  # the shape of a logit tile; tl.dot needs at least 16 rows
_ATTENTION_PROGRAM_COUNT = 256  # keys are split until a step launches about this many programs
_MAX_KEY_SPLITS = 16


@triton.jit
def _add_and_normalize(
    hidden: tl.tensor, delta: tl.tensor, weight: tl.tensor, bias: tl.tensor, total: tl.tensor,
    normalized: tl.tensor, epsilon: tl.tensor, width: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, block)
    valid, offsets = columns < width, tl.program_id(0) * width + columns
    values = tl.load(hidden + offsets, valid, 0.0).to(tl.float32)
    if delta is not None:
        values += tl.load(delta + offsets, valid, 0.0).to(tl.float32)
        rounded = values.to(hidden.dtype.element_ty)
        tl.store(total + offsets, rounded, valid)
        values = rounded.to(tl.float32)
    if bias is not None:
        values = tl.where(valid, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
    values *= tl.load(weight + columns, valid, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, valid, 0.0).to(tl.float32)
    tl.store(normalized + offsets, values, valid)


def add_and_normalize(hidden: Tensor, delta: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    token_count, width = hidden.shape
    total = hidden if delta is None else torch.empty_like(hidden)
    normalized = torch.empty_like(hidden)
    is_layer_norm = isinstance(norm, torch.nn.LayerNorm)
    bias, epsilon = (norm.bias, norm.eps) if is_layer_norm else (None, norm.variance_epsilon)
    _add_and_normalize[(token_count,)](
        hidden, delta, norm.weight, bias, total, normalized, epsilon,
        width, triton.next_power_of_2(width),
    )  # fmt: skip
    return total, normalized


@triton.jit
def _multiply_gate(
    gate_and_up: tl.tensor, output: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    valid = columns < width
    gate = tl.load(gate_and_up + row * 2 * width + columns, valid, 0.0).to(tl.float32)
    up = tl.load(gate_and_up + (row * 2 + 1) * width + columns, valid, 0.0).to(tl.float32)
    tl.store(output + row * width + columns, gate * tl.sigmoid(gate) * up, valid)


def multiply_gate(gate_and_up: Tensor) -> Tensor:
    token_count, width = len(gate_and_up), gate_and_up.shape[1] // 2
    output = gate_and_up.new_empty(token_count, width)
    grid = token_count, triton.cdiv(width, _GATE_BLOCK)
    _multiply_gate[grid](gate_and_up, output, width, _GATE_BLOCK)
    return output


@triton.jit
def _rotate_heads(
    source: tl.tensor, target: tl.tensor, target_stride: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    weight: tl.tensor, epsilon: tl.tensor, head_count: tl.constexpr, head_block: tl.constexpr,
    head_dim: tl.constexpr, pair_block: tl.constexpr,
) -> None:  # fmt: skip
    """Copy one token's heads, with RMSNorm if there is a `weight` and RoPE if there is a `cos`."""
    heads, pairs = tl.arange(0, head_block)[:, None], tl.arange(0, pair_block)[None, :]
    is_pair = pairs < head_dim // 2
    valid = (heads < head_count) & is_pair
    low = tl.load(source + heads * head_dim + pairs, valid, 0.0).to(tl.float32)
    high = tl.load(source + heads * head_dim + pairs + head_dim // 2, valid, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / head_dim + epsilon)[:, None]
        low *= scale * tl.load(weight + pairs, is_pair, 0.0).to(tl.float32)
        high *= scale * tl.load(weight + pairs + head_dim // 2, is_pair, 0.0).to(tl.float32)
    if cos is not None:  # the second halves of cos and sin repeat the first
        cosines = tl.load(cos + pairs, is_pair, 0.0).to(tl.float32)
        sines = tl.load(sin + pairs, is_pair, 0.0).to(tl.float32)
        low, high = low * cosines - high * sines, high * cosines + low * sines
    tl.debug_barrier()  # `target` may be `source`
    tl.store(target + heads * target_stride + pairs, low, valid)
    tl.store(target + heads * target_stride + pairs + head_dim // 2, high, valid)


@triton.jit
def _rotate_in_place(
    qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, head_count: tl.constexpr,
    head_block: tl.constexpr, head_dim: tl.constexpr, pair_block: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    row = qkv + token * 3 * head_count * head_dim
    _rotate_heads(
        row, row, head_dim, cos + token * head_dim, sin + token * head_dim, None, 0.0,
        2 * head_count, head_block, head_dim, pair_block,
    )  # fmt: skip


def rotate_in_place(qkv: Tensor, rotation: Rotation) -> None:
    token_count, _, head_count, head_dim = qkv.shape
    cos, sin = (values.contiguous() for values in rotation)
    _rotate_in_place[(token_count,)](
        qkv, cos, sin, head_count, triton.next_power_of_2(2 * head_count),
        head_dim, triton.next_power_of_2(head_dim // 2),
    )  # fmt: skip


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, slots: tl.tensor, query_weight: tl.tensor,
    key_weight: tl.tensor, queries: tl.tensor, cache: tl.tensor, head_stride: tl.tensor,
    epsilon: tl.tensor, head_count: tl.constexpr, head_block: tl.constexpr,
    kv_head_count: tl.constexpr, kv_head_block: tl.constexpr, head_dim: tl.constexpr,
) -> None:  # fmt: skip
    token, projection = tl.program_id(0), tl.program_id(1)
    source = qkv + token * (head_count + 2 * kv_head_count) * head_dim
    cos, sin = cos + token * head_dim, sin + token * head_dim
    slot = cache + tl.load(slots + token) * head_dim
    if projection == 0:
        _rotate_heads(
            source, queries + token * head_count * head_dim, head_dim, cos, sin,
            query_weight, epsilon, head_count, head_block, head_dim, head_dim // 2,
        )  # fmt: skip
    elif projection == 1:
        _rotate_heads(
            source + head_count * head_dim, slot, head_stride, cos, sin,
            key_weight, epsilon, kv_head_count, kv_head_block, head_dim, head_dim // 2,
        )  # fmt: skip
    else:
        _rotate_heads(
            source + (head_count + kv_head_count) * head_dim, slot + kv_head_count * head_stride,
            head_stride, None, None,
            None, epsilon, kv_head_count, kv_head_block, head_dim, head_dim // 2,
        )  # fmt: skip


def rotate_and_store(
    block: Any, qkv: Tensor, rotation: Rotation, slots: Tensor, cache: Tensor
) -> Tensor:
    _, kv_head_count, _, head_dim = cache.shape
    head_count = qkv.shape[1] // head_dim - 2 * kv_head_count
    queries = qkv.new_empty(len(qkv), head_count, head_dim)
    has_norms = hasattr(block, "q_norm")
    weights = (block.q_norm.weight, block.k_norm.weight) if has_norms else (None, None)
    _rotate_and_store[(len(qkv), 3)](
        qkv, *rotation, slots, *weights, queries, cache, cache.stride(1),
        block.q_norm.variance_epsilon if has_norms else 0.0,
        head_count, triton.next_power_of_2(head_count),
        kv_head_count, triton.next_power_of_2(kv_head_count), head_dim,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["token_count", "split_count"])
def _compute_partial_attention(
    queries: tl.tensor, cache: tl.tensor, token_table: tl.tensor, partials: tl.tensor,
    log_sums: tl.tensor, token_count: tl.tensor, split_count: tl.tensor, head_stride: tl.tensor,
    scale: tl.tensor, head_count: tl.constexpr, kv_head_count: tl.constexpr,
    head_dim: tl.constexpr, token_block: tl.constexpr, key_block: tl.constexpr,
) -> None:  # fmt: skip
    """Online softmax over every `split_count`-th block of keys, masked as by compute_key_mask."""
    head, split = tl.program_id(0), tl.program_id(1)
    tokens = tl.program_id(2) * token_block + tl.arange(0, token_block)
    valid, channels = tokens < token_count, tl.arange(0, head_dim)
    first_slot = tl.load(token_table + tokens * 6 + 1, valid, 1 << 30).to(tl.int32)
    shared_end = tl.load(token_table + tokens * 6 + 2, valid, 0).to(tl.int32)
    own_start = tl.load(token_table + tokens * 6 + 3, valid, 0).to(tl.int32)
    own_slot = tl.load(token_table + tokens * 6 + 4, valid, 0).to(tl.int32)
    rows = tokens * head_count + head
    query = tl.load(queries + rows[:, None] * head_dim + channels[None, :], valid[:, None], 0.0)
    head_keys = cache + head // (head_count // kv_head_count) * head_stride
    max_logit = tl.full([token_block], -1e30, tl.float32)
    weight_sum = tl.zeros([token_block], tl.float32)
    result = tl.zeros([token_block, head_dim], tl.float32)
    start, end = tl.min(first_slot) + split * key_block, tl.max(own_slot) + 1
    while start < end:
        slots = start + tl.arange(0, key_block)
        pointers = head_keys + slots[:, None] * head_dim + channels[None, :]
        keys = tl.load(pointers, slots[:, None] < end, 0.0)
        values = tl.load(pointers + kv_head_count * head_stride, slots[:, None] < end, 0.0)
        logits = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        columns = slots[None, :]
        is_visible = (columns >= first_slot[:, None]) & (columns <= own_slot[:, None])
        is_visible &= (columns < shared_end[:, None]) | (columns >= own_start[:, None])
        logits = tl.where(is_visible, logits, -float("inf"))
        new_max_logit = tl.maximum(max_logit, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_max_logit[:, None]), tl.exp(max_logit - new_max_logit)
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        result *= decay[:, None]
        result += tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        max_logit = new_max_logit
        start += split_count * key_block
    weight_sum = tl.maximum(weight_sum, 1e-30)
    indices = rows * split_count + split
    outputs = partials + indices[:, None] * head_dim + channels[None, :]
    tl.store(outputs, result / weight_sum[:, None], valid[:, None])
    tl.store(log_sums + indices, max_logit + tl.log(weight_sum), valid)


@triton.jit(do_not_specialize=["split_count"])
def _merge_partial_attention(
    partials: tl.tensor, log_sums: tl.tensor, output: tl.tensor, split_count: tl.tensor,
    head_dim: tl.constexpr, split_block: tl.constexpr,
) -> None:  # fmt: skip
    row, splits, channels = tl.program_id(0), tl.arange(0, split_block), tl.arange(0, head_dim)
    valid, indices = splits < split_count, row * split_count + splits
    log_weights = tl.load(log_sums + indices, valid, -float("inf"))
    weights = tl.exp(log_weights - tl.max(log_weights))
    values = tl.load(
        partials + indices[:, None] * head_dim + channels[None, :], valid[:, None], 0.0
    )
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + row * head_dim + channels, merged)


def prepare_mask(token_table: Tensor, key_count: int, group_size: int, hidden: Tensor) -> Tensor:
    """Return `token_table`, from which the attention kernel computes the mask itself."""
    return token_table


def attend_to_cache(queries: Tensor, cache: Tensor, mask: Tensor, scale: float) -> Tensor:
    token_count, head_count, head_dim = queries.shape
    tile_count = triton.cdiv(token_count, _TOKEN_BLOCK)
    split_count = _ATTENTION_PROGRAM_COUNT // (head_count * tile_count)
    split_count = min(max(split_count, 1), _MAX_KEY_SPLITS)
    log_sums = queries.new_empty(token_count * head_count * split_count, dtype=torch.float32)
    partials, output = log_sums.new_empty(len(log_sums), head_dim), torch.empty_like(queries)
    _compute_partial_attention[(head_count, split_count, tile_count)](
        queries, cache, mask, partials, log_sums, token_count, split_count, cache.stride(1), scale,
        head_count, cache.shape[1], head_dim, _TOKEN_BLOCK, _KEY_BLOCK,
    )  # fmt: skip
    _merge_partial_attention[(token_count * head_count,)](
        partials, log_sums, output, split_count, head_dim, _MAX_KEY_SPLITS, num_warps=2
    )
    return output

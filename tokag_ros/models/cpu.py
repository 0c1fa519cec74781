"""Faster CPU kernels for linear layers and attention, and control of threads and the heap."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.activations import GELUTanh

from tokag_ros.models import int8

_BLOCK_ELEMENTS = 1 << 20  # attention logits at a time, so that they stay in the CPU's cache
_CAUSAL_ROWS = 256  # queries at a time, which skip the keys after their last
_PACKING_ROW_COUNT = 256  # of a linear layer's input; one packing serves any number
_MAX_MEMORY_BOUND_ROWS = 4  # up to this, upcasting the weights costs more than it saves
_UPCAST_ELEMENTS = 1 << 20  # of a weight matrix at a time, so that they stay in the CPU's cache


@contextlib.contextmanager
def reserve_one_core() -> Iterator[None]:
    """Run the calling thread's models on one thread fewer.

    torch's threads wait for each other, so one that shares its core with the tracker slows all.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(max(thread_count - 1, 1))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@functools.cache
def is_fast_on_cpu(dtype: torch.dtype) -> bool:
    """Return whether this CPU multiplies in `dtype` at least as fast as in float32."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return dtype == torch.float32


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype to multiply `tensor` in. Emulated 16-bit products are much slower."""
    return tensor.dtype if tensor.is_cuda or is_fast_on_cpu(tensor.dtype) else torch.float32


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool
) -> Tensor:
    """Return scaled dot-product attention. All tensors are [batch, heads, tokens, dim]."""
    dtype = get_compute_dtype(query)
    if not (query.is_cpu and dtype == torch.bfloat16) or torch.cpu._is_amx_tile_supported():
        return scaled_dot_product_attention(
            query.to(dtype), key.to(dtype), value.to(dtype), scale=scale, is_causal=causal
        ).to(query.dtype)
    # Without AMX, torch's own kernel multiplies bfloat16 no faster than float32.
    queries, keys, values = (x.flatten(0, 1).contiguous() for x in (query * scale, key, value))
    output, length = torch.empty_like(queries), keys.shape[1]
    rows = min(max(_BLOCK_ELEMENTS // length, 1), _CAUSAL_ROWS if causal else query.shape[2])
    heads = max(_BLOCK_ELEMENTS // (length * rows), 1)
    for head, row in itertools.product(range(0, len(keys), heads), range(0, query.shape[2], rows)):
        block = slice(head, head + heads), slice(row, row + rows)
        key_block = block[0], slice(row + rows if causal else length)
        logits = queries[block] @ keys[key_block].mT
        if causal:
            last = logits[..., row:]
            last += torch.full_like(last[0], -torch.inf).triu(1)
        output[block] = logits.softmax(-1) @ values[key_block]
    return output.view(query.shape)


def _run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


def _run_half_linear(x: Tensor, packed: torch.ScriptObject) -> Tensor:
    result: Tensor = torch.ops.quantized.linear_dynamic_fp16(torch.atleast_2d(x), packed)
    return result.view(*x.shape[:-1], result.shape[-1])


def _run_upcast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.numel() <= _MAX_MEMORY_BOUND_ROWS * x.shape[-1]:
        return nn.functional.linear(x, weight, bias)
    upcast = x.float()
    step = max(_UPCAST_ELEMENTS // weight.shape[1], upcast.numel() // upcast.shape[-1])
    result = x.new_empty(*x.shape[:-1], len(weight))
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        offset = None if bias is None else bias[part].float()
        result[..., part] = _run_onednn_linear(upcast, weight[part].float(), offset)
    return result


def trim_heap() -> None:
    """Return freed pages to the system, which glibc would otherwise keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def supports_half_weights(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `pack_half_weights` can serve a model that runs in `dtype` on `device`."""
    has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
    return device.type == "cpu" and dtype == torch.float32 and has_fbgemm


def pack_half_weights(model: nn.Module) -> None:
    """Convert `model` to float32, but store the weights of its linear layers in float16.

    FBGEMM multiplies them in float32. This halves their memory and is faster than float32 weights.
    """
    for layer in _list_unpacked_layers(model):
        bias = None if layer.bias is None else layer.bias.to(torch.float32, copy=True)
        weight = _remove_weight(layer, torch.float32).float()
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        layer.forward = functools.partial(_run_half_linear, packed=packed)  # type: ignore[method-assign]
    model.float()
    trim_heap()


def pack_int8_weights(model: nn.Module) -> None:
    """Convert `model` to float32, but multiply in its linear layers in int8.

    It needs what `supports_half_weights` checks. The products take half the time with AVX2.
    """
    for layer in _list_unpacked_layers(model):
        if layer.in_features % int8.BLOCK_SIZE == 0:
            layer.forward = int8.Int8Linear(_remove_weight(layer, torch.float32), layer.bias)  # type: ignore[method-assign,assignment]
    for module in model.modules():
        if isinstance(module, GELUTanh):  # three times as slow, and within 0.0005 of this
            module.forward = nn.functional.gelu  # type: ignore[method-assign]
    model.float()
    trim_heap()


def prepack_linear_layers(model: nn.Module) -> None:
    """Route the model's linear layers through oneDNN, which is faster for short inputs."""
    if not (torch.backends.mkldnn.is_available() and next(model.parameters()).is_cpu):
        return
    for layer in _list_unpacked_layers(model):
        weight: Tensor = layer.weight
        product = _run_upcast_linear
        if is_fast_on_cpu(weight.dtype):
            weight = _remove_weight(layer, weight.dtype)
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_ROW_COUNT)
            product = _run_onednn_linear
        layer.forward = functools.partial(product, weight=weight, bias=layer.bias)  # type: ignore[method-assign]
    if is_fast_on_cpu(next(model.parameters()).dtype):
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_contiguous():  # otherwise it keeps the whole checkpoint's file mapped
                tensor.data = tensor.clone()


def _list_unpacked_layers(model: nn.Module) -> list[nn.Linear]:
    # The type must be exact, because MultiheadAttention reads its subclass's weights itself.
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear]
    return [layer for layer in layers if "forward" not in vars(layer)]


def _remove_weight(layer: nn.Linear, dtype: torch.dtype) -> Tensor:
    """Return `layer`'s weight, and replace it with a NaN view of `dtype` that takes no memory."""
    weight = layer.weight
    placeholder = weight.new_full((), torch.nan, dtype=dtype).expand(weight.shape)
    layer.weight = nn.Parameter(placeholder, requires_grad=False)
    return weight

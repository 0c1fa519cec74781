"""Linear layers with int8 weights and activations, for an x86 CPU. They need no calibration data.

Each token and each output channel has its own scale. A few input channels of a transformer are far
larger than the others, so inputs and weights are first multiplied by the same orthogonal matrix,
which spreads each channel over a block and leaves their product unchanged.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

BLOCK_SIZE = 32  # channels; 128 is 10% slower and hardly more accurate
_CHUNK_ELEMENT_COUNT = 1 << 18  # weights at a time, so that they stay in the CPU's cache
_MAX_MAGNITUDE = 127
_ZERO_POINT = 128
_MIN_SCALE = 1e-30  # for a row of zeros


class Int8Linear:
    """Approximates `x @ weight.T + bias` in float32. `BLOCK_SIZE` must divide the input width."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        chunks = weight.split(max(_CHUNK_ELEMENT_COUNT // weight.shape[1], 1))
        quantized, self._scales = map(torch.cat, zip(*map(_quantize_weight, chunks), strict=True))
        self._weight = torch.ops.onednn.qlinear_prepack(quantized, None)
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._bias = torch.zeros(()) if bias is None else bias.to(torch.float32, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        rotated = _rotate_blocks(x.reshape(-1, x.shape[-1]))
        scales = _compute_row_scales(rotated)
        # The cast truncates, so 0.5 rounds. Only a cast through int16 is vectorized.
        quantized = rotated.mul_(1 / scales).add_(_ZERO_POINT + 0.5).short().byte()
        weight = self._weight, self._scales, self._zero_points
        product = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, _ZERO_POINT, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        torch.addcmul(self._bias, product, scales, out=product)
        output: Tensor = product.view(*x.shape[:-1], len(self._scales))
        return output


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rotated `weight` [rows, channels] in int8, and the scale [rows] of each row."""
    rotated = _rotate_blocks(weight.float())
    # Without VNNI, the CPU adds each two adjacent products in int16, which saturates. Their weights
    # must therefore sum to at most 128 after rounding.
    pair_sums = rotated[:, ::2] + rotated[:, 1::2]
    scales = torch.maximum(_compute_row_scales(rotated), _compute_row_scales(pair_sums))
    return rotated.mul_(1 / scales).round_().to(torch.int8), scales[:, 0]


def _compute_row_scales(matrix: Tensor) -> Tensor:
    """Return [rows, 1]: the divisors that bring each row into the range of int8."""
    magnitudes = torch.maximum(matrix.amax(1, keepdim=True), -matrix.amin(1, keepdim=True))
    return (magnitudes / _MAX_MAGNITUDE).clamp_(min=_MIN_SCALE)


def _rotate_blocks(matrix: Tensor) -> Tensor:
    return (matrix.reshape(-1, BLOCK_SIZE) @ _make_rotation()).view(matrix.shape)


@functools.cache
def _make_rotation() -> Tensor:
    """Return an orthogonal Hadamard matrix. Random row signs make it spread a constant too."""
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK_SIZE:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    signs = torch.randint(2, (BLOCK_SIZE, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return matrix * signs / BLOCK_SIZE**0.5

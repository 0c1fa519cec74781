"""The Triton kernels equal the torch operations. Without a GPU they run in Triton's interpreter."""

import copy
from types import SimpleNamespace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tokag_ros.models.vlm import torch_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter computes in NumPy, which has no bfloat16.
DTYPES = [torch.float32, torch.float16, torch.bfloat16] if DEVICE == "cuda" else [torch.float32]
pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: f"{DEVICE}-{dtype}")
triton_ops = pytest.importorskip("tokag_ros.models.vlm.triton_ops")


@pytest.fixture
def make_tensor(dtype):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(DEVICE, dtype)


@pytest.fixture
def make_norm(dtype):
    def make(norm_type, width):
        norm = norm_type(width).requires_grad_(False)
        for parameter in norm.parameters():
            parameter.normal_()
        return norm.to(DEVICE, dtype)

    return make


def make_rotation(angles):
    repeated = torch.cat([angles, angles], 1)
    return repeated.cos(), repeated.sin()


def assert_close(actual, expected):
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 1e-5)
    assert (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()


@pytest.mark.parametrize("norm_type", [torch.nn.LayerNorm, LlamaRMSNorm])
@pytest.mark.parametrize("has_delta", [False, True])
def test_add_and_normalize_equals_torch(make_tensor, make_norm, norm_type, has_delta):
    delta = make_tensor(3, 96) if has_delta else None
    arguments = make_tensor(3, 96) + 1, delta, make_norm(norm_type, 96)
    outputs = (ops.add_and_normalize(*arguments) for ops in (triton_ops, torch_ops))
    for actual, expected in zip(*outputs, strict=True):
        assert_close(actual, expected)


def test_multiply_gate_equals_torch(make_tensor):
    gate_and_up = make_tensor(3, 2 * 1100)
    assert_close(triton_ops.multiply_gate(gate_and_up), torch_ops.multiply_gate(gate_and_up))


@pytest.mark.parametrize("head_dim", [64, 72])  # the vision towers of Qwen3-VL-2B and 8B
def test_rotate_in_place_equals_torch(make_tensor, head_dim):
    actual, rotation = make_tensor(4, 3, 3, head_dim), make_rotation(make_tensor(4, head_dim // 2))
    expected = copy.deepcopy(actual)
    triton_ops.rotate_in_place(actual, rotation)
    torch_ops.rotate_in_place(expected, rotation)
    assert_close(actual, expected)


@pytest.mark.parametrize("has_head_norms", [False, True])
def test_rotate_and_store_equals_torch(make_tensor, make_norm, has_head_norms):
    names = ("q_norm", "k_norm") if has_head_norms else ()
    block = SimpleNamespace(**{name: make_norm(LlamaRMSNorm, 16) for name in names})
    slots = torch.tensor([5, 0, 9], device=DEVICE)
    arguments = block, make_tensor(3, (9 + 2 * 3) * 16), make_rotation(make_tensor(3, 8)), slots
    actual_cache = make_tensor(2, 3, 12, 16)
    expected_cache = actual_cache.clone()
    actual = triton_ops.rotate_and_store(*arguments, actual_cache)
    assert_close(actual, torch_ops.rotate_and_store(*arguments, expected_cache))
    assert_close(actual_cache, expected_cache)


@pytest.mark.parametrize("first_slot", [0, 150])
def test_attend_to_cache_equals_torch(make_tensor, first_slot):
    """Two sequences of 9 tokens follow 150 image slots and a shared prefix of 4."""
    rows = [
        (0, first_slot, 154, own_start, own_start + index, 0)
        for own_start in (154, 200)
        for index in range(9)
    ]
    table = torch.tensor(rows, device=DEVICE)
    queries, cache = make_tensor(18, 2, 16), make_tensor(2, 1, 256, 16)
    actual, expected = (
        ops.attend_to_cache(queries, cache, ops.prepare_mask(table, 256, 2, queries), 0.25)
        for ops in (triton_ops, torch_ops)
    )
    assert_close(actual, expected)

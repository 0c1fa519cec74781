import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from tokag_ros.models import cpu


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "causal"),
    [(1, 1100, 1100, False), (1, 600, 600, True), (1, 5, 5, True), (40, 16, 64, False)],
)
def test_blocked_attention_equals_sdpa(monkeypatch, batch, queries, keys, causal):
    monkeypatch.setattr(cpu, "is_fast_on_cpu", lambda _: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    torch.manual_seed(0)
    query, key, value = (
        torch.randn(batch, 3, count, 16).bfloat16() for count in (queries, keys, keys)
    )
    expected = scaled_dot_product_attention(
        query.float(), key.float(), value.float(), scale=0.3, is_causal=causal
    )
    actual = cpu.compute_attention(query, key, value, 0.3, causal)
    torch.testing.assert_close(actual.float(), expected, atol=0.03, rtol=0.02)


@pytest.mark.skipif(
    not cpu.supports_half_weights(torch.device("cpu"), torch.float32), reason="needs FBGEMM"
)
@pytest.mark.parametrize("shape", [(48,), (1, 48), (2, 70, 48)])
def test_half_weights_of_bfloat16_checkpoint_give_float32_result(shape):
    torch.manual_seed(0)
    layers = [nn.Linear(48, 33), nn.LayerNorm(33), nn.Linear(33, 20, bias=False)]
    model = nn.Sequential(*layers).bfloat16().requires_grad_(False)
    inputs = torch.randn(*reversed(shape)).permute(*reversed(range(len(shape))))  # strided
    expected = copy.deepcopy(model).float()(inputs)
    cpu.pack_half_weights(model)
    cpu.prepack_linear_layers(model)
    torch.testing.assert_close(model(inputs), expected)

import numpy as np
import pytest
import skimage.data
import torch
from torch.nn import functional

from tokag_ros.grounding import Grounder
from tokag_ros.models import cpu, int8
from tokag_ros.models.vlm.engine import Engine

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(
    not cpu.supports_half_weights(CPU, torch.float32), reason="needs an x86 CPU"
)


def compute_row_errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.randn(50, 256)


@pytest.mark.parametrize("shape", [(256,), (1, 256), (2, 70, 256)])
def test_output_is_within_two_percent_for_any_shape(weight, shape):
    inputs, bias = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))), torch.randn(50)
    expected = functional.linear(inputs, weight, bias)
    assert compute_row_errors(int8.Int8Linear(weight, bias)(inputs), expected).max() < 0.02


def test_outlier_token_does_not_change_other_tokens(weight):
    inputs, layer = torch.randn(9, 256), int8.Int8Linear(weight, None)
    inputs[0] *= 1e4
    inputs[1] = 0
    outputs = layer(inputs)
    assert not outputs[1].any()
    torch.testing.assert_close(outputs[2:], layer(inputs[2:]))


def test_outlier_channel_does_not_erase_other_channels(weight):
    inputs = torch.randn(40, 256)
    inputs[:, 7], weight[:, 7] = 60, 0
    assert compute_row_errors(int8.Int8Linear(weight, None)(inputs), inputs @ weight.T).mean() < 0.1


def test_aligned_extreme_values_do_not_saturate():
    # After the rotation, every weight and every input has the largest magnitude.
    row = int8._make_rotation().sum(1).repeat(8)[None]
    weight = torch.cat([row, -row] * 16)
    torch.testing.assert_close(
        int8.Int8Linear(weight, None)(weight), weight @ weight.T, rtol=0.01, atol=0
    )


def test_nan_input_gives_nan_output(weight):
    inputs = torch.randn(2, 256)
    inputs[0, 3] = torch.nan
    assert int8.Int8Linear(weight, None)(inputs).isnan().all(1).tolist() == [True, False]


def test_cpu_int8_approximates_attention_of_float32(tiny_models):
    options = {"device": "cpu", "dtype": "float32", "min_image_size": 256, "max_image_size": 256}
    quantized, exact = (
        Grounder.from_preset("paper", **tiny_models, **options, cpu_int8=enabled)
        .ground(skimage.data.coffee(), "hold", "cup", parts=["handle"])
        .explanation.maps.ravel()
        for enabled in (True, False)
    )
    assert 0.97 < np.corrcoef(quantized, exact)[0, 1] < 1 - 1e-6


def test_text_only_probabilities_do_not_depend_on_cached_image(tiny_models):
    engine, texts = Engine(tiny_models["vlm"], CPU, torch.float32, use_int8=True), [(5, 6, 7) * 9]
    expected = engine.predict_next_token(texts)
    engine.prefill_image(skimage.data.coffee(), 256, "")
    np.testing.assert_array_equal(engine.predict_next_token(texts), expected)

"""Resizing on a device reproduces Pillow's and torchvision's uint8 results."""

import platform

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2.functional import resize

from tokag_ros.models.preprocessing import resample_fixed_point

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize(
    ("shape", "size_px"),
    [((480, 640), 1000), ((1000, 1000), 992), ((1080, 1920), 352), ((248, 251), 512), ((3, 1), 9)],
)
def test_fixed_point_resampling_is_bit_exact(device, resample, shape, size_px):
    rgb = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    pixels, output_shape = torch.from_numpy(rgb).permute(2, 0, 1), (size_px, size_px)

    actual = resample_fixed_point(pixels.to(device), output_shape, resample, like_pillow=True)
    expected = Image.fromarray(rgb).resize(output_shape, resample)
    assert np.array_equal(actual.cpu().permute(1, 2, 0), expected)

    if platform.machine() == "x86_64":  # elsewhere torchvision resizes in floating point
        actual = resample_fixed_point(pixels.to(device), output_shape, resample, like_pillow=False)
        assert torch.equal(actual.cpu(), resize(pixels, list(output_shape), int(resample)))

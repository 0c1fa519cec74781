"""Decoding of raw and compressed colour images, depth images and CameraInfo."""

import array
import contextlib
import struct
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from camera_messages import (
    make_camera_info,
    make_compressed_depth,
    make_compressed_image,
    make_image,
    make_rgb,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from rosbags.image.image import ENCODINGMAP
from sensor_msgs.msg import CompressedImage, Image, RegionOfInterest

from tokag_ros.core.errors import BadInput
from tokag_ros.ros.conversions.decoding import decode_camera, decode_color, decode_depth

RGB = make_rgb()
BGR = RGB[..., ::-1]
GRAY = RGB[..., 0]
DEPTH_MM = np.array([[740, 0], [1, 65534]], np.uint16)
DEPTH_M = np.array([[0.74, 0], [0.001, 65.534]], np.float32)
RVL_FORMAT = "16UC1; compressedDepth rvl"
SEEDED_SETTINGS = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def assert_rgb_close(decoded, expected, tolerance=4):
    assert decoded.shape == expected.shape and decoded.dtype == np.uint8
    assert np.abs(decoded.astype(int) - expected)[2:-2, 2:-2].max() <= tolerance


def make_bayer_mosaic(pattern):
    mosaic = np.empty_like(GRAY)
    for index, channel in enumerate(pattern):
        channel_slice = np.s_[index // 2 :: 2, index % 2 :: 2]
        mosaic[channel_slice] = RGB[..., "rgb".index(channel)][channel_slice]
    return mosaic


@SEEDED_SETTINGS
@given(
    rgb=arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9), st.just(3))),
    channel_order=st.sampled_from(["rgb", "bgr", "rgba", "bgra"]),
    dtype=st.sampled_from(["u1", "<u2", ">u2"]),
    scale_factor=st.sampled_from([256, 257]),
    padding=st.integers(0, 7),
)
def test_lossless_color_encodings_decode_to_the_rgb8_pixels(
    rgb, channel_order, dtype, scale_factor, padding
):
    rgba = np.dstack([rgb, np.full(rgb.shape[:2], 9, np.uint8)]).astype(int)
    bit_count = 8 if dtype == "u1" else 16
    pixels = rgba[..., ["rgba".index(channel) for channel in channel_order]] * (
        scale_factor if bit_count > 8 else 1
    )
    decoded = decode_color(
        make_image(pixels.astype(dtype), f"{channel_order}{bit_count}", padding=padding)
    )
    assert decoded.dtype == np.uint8 and np.array_equal(decoded, rgb)


@pytest.mark.parametrize(
    ("encoding", "pixels"), [("mono8", GRAY), ("8UC1", GRAY), ("mono16", GRAY * np.uint16(257))]
)
def test_mono_encodings_decode_to_three_equal_channels(encoding, pixels):
    assert np.array_equal(decode_color(make_image(pixels, encoding)), np.dstack([GRAY] * 3))


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_encodings_decode_to_rgb(pattern):
    mosaic = make_bayer_mosaic(pattern)
    assert_rgb_close(decode_color(make_image(mosaic, f"bayer_{pattern}8")), RGB)
    assert_rgb_close(decode_color(make_image(mosaic * np.uint16(257), f"bayer_{pattern}16")), RGB)
    assert_rgb_close(
        decode_color(make_compressed_image(mosaic, ".png", f"bayer_{pattern}8; png compressed ")),
        RGB,
    )


def make_bt601_planes():
    r, g, b = np.moveaxis(RGB / 255, 2, 0)
    y = 16 + 65.481 * r + 128.553 * g + 24.966 * b
    u = 128 - 37.797 * r - 74.203 * g + 112 * b
    v = 128 + 112 * r - 93.786 * g - 18.214 * b
    return (plane.round().astype(np.uint8) for plane in (y, u, v))


@pytest.mark.parametrize("encoding", ["yuv422", "uyvy", "yuv422_yuy2", "yuyv"])
def test_packed_yuv_decodes_to_rgb(encoding):
    y, chroma, v = make_bt601_planes()
    chroma[:, 1::2] = v[:, ::2]
    planes = [chroma, y] if encoding in ("yuv422", "uyvy") else [y, chroma]
    assert_rgb_close(decode_color(make_image(np.dstack(planes), encoding, padding=2)), RGB)


@pytest.mark.parametrize("encoding", ["nv12", "nv21"])
def test_planar_yuv_decodes_to_rgb(encoding):
    y, u, v = make_bt601_planes()
    chroma = np.dstack([u, v] if encoding == "nv12" else [v, u])[::2, ::2]
    message = make_image(np.vstack([y, chroma.reshape(len(chroma), -1)]), encoding)
    message.height = len(y)
    assert_rgb_close(decode_color(message), RGB)


@pytest.mark.parametrize("bit_count", [10, 12, 14])
@pytest.mark.parametrize("encoding", ["mono", "bayer_rggb"])
def test_samples_in_the_low_bits_decode_to_the_full_range(encoding, bit_count):
    pixels = GRAY if encoding == "mono" else make_bayer_mosaic("rggb")
    noise = np.random.default_rng(0).integers(1 << bit_count - 8, size=pixels.shape)
    samples = (pixels.astype(int) << bit_count - 8 | noise).astype(np.uint16)
    expected = decode_color(make_image(pixels, f"{encoding}8"))
    assert np.array_equal(decode_color(make_image(samples, f"{encoding}16")), expected)
    png = make_compressed_image(samples, ".png", f"{encoding}16; png compressed ")
    assert np.array_equal(decode_color(png), expected)


@pytest.mark.parametrize(
    ("pixels", "suffix", "format", "expected", "tolerance"),
    [
        (BGR, ".jpg", "rgb8; jpeg compressed bgr8", RGB, 6),
        (BGR, ".jpg", "jpeg", RGB, 6),
        (RGB, ".jpg", "rgb8; jpeg compressed rgb8", RGB, 6),
        (BGR, ".png", "bgra8; png compressed bgr8", RGB, 0),
        (BGR * np.uint16(257), ".png", "rgb16; png compressed bgr16", RGB, 0),
        (np.dstack([BGR, GRAY]), ".png", "png", RGB, 0),
        (BGR, ".tiff", "bgr8; tiff compressed ", RGB, 0),
        (GRAY, ".jpg", "bayer_rggb8; jpeg compressed mono8", np.dstack([GRAY] * 3), 3),
        (GRAY * np.uint16(257), ".png", "mono16; png compressed ", np.dstack([GRAY] * 3), 0),
    ],
)
def test_compressed_color_decodes_to_rgb(pixels, suffix, format, expected, tolerance):
    assert_rgb_close(
        decode_color(make_compressed_image(pixels, suffix, format)), expected, tolerance
    )


@pytest.mark.parametrize(
    "message",
    [
        make_image(DEPTH_MM, "16UC1"),
        make_image(DEPTH_MM, "mono16", padding=3),
        make_image(DEPTH_MM.astype(">u2"), "16UC1"),
        make_image(DEPTH_M, "32FC1"),
        make_image(DEPTH_M.astype(">f4"), "32FC1", padding=1),
        make_image(DEPTH_M.astype(float), "64FC1"),
        make_compressed_depth(DEPTH_MM, "16UC1; compressedDepth png"),
        make_compressed_depth(DEPTH_MM, "16UC1; compressedDepth"),
        make_compressed_depth(DEPTH_MM, "16UC1"),
        make_compressed_depth(DEPTH_MM, RVL_FORMAT),
        make_compressed_image(DEPTH_MM, ".png", "16UC1; png compressed "),
        make_compressed_image(DEPTH_M, ".tiff", "32FC1; tiff compressed "),
    ],
)
def test_depth_unit_is_determined_by_the_encoding(message):
    depth_m = decode_depth(message)
    assert depth_m.dtype == np.float32 and np.array_equal(depth_m, DEPTH_M)


def test_depth_scale_applies_only_to_integers_and_saturation_is_missing_depth():
    units = np.array([[3700, 65535]], np.uint16)
    for message in (
        make_image(units, "16UC1"),
        make_compressed_depth(units, "16UC1; compressedDepth png"),
    ):
        assert decode_depth(message, 5000).tolist() == [[np.float32(0.74), np.inf]]
    assert np.array_equal(decode_depth(make_image(DEPTH_M, "32FC1"), 5000), DEPTH_M)


@SEEDED_SETTINGS
@given(
    arrays(
        np.uint16,
        st.tuples(st.integers(1, 30), st.integers(1, 30)),
        elements=st.just(0) | st.integers(700, 720) | st.integers(0, 65534),
    )
)
def test_rvl_depth_equals_the_raw_image(units):
    expected_m = decode_depth(make_image(units, "16UC1"))
    assert np.array_equal(decode_depth(make_compressed_depth(units, RVL_FORMAT)), expected_m)


@pytest.mark.parametrize(
    "format", ["32FC1; compressedDepth png", "32FC1; compressedDepth", "32FC1; compressedDepth rvl"]
)
def test_quantized_inverse_depth_decodes_to_meters(format):
    depth_m = np.array([[0.74, 3.0, np.nan, 50.0]], np.float32)
    decoded = decode_depth(make_compressed_depth(depth_m, format))
    assert decoded.dtype == np.float32
    np.testing.assert_allclose(decoded, [[0.74, 3.0, np.nan, np.nan]], atol=1e-3)


def set_fields(message, **fields):
    for name, value in fields.items():
        setattr(message, name, value)
    return message


JPEG_DATA = make_compressed_image(BGR, ".jpg", "jpeg").data
RVL_DATA = make_compressed_depth(DEPTH_MM, RVL_FORMAT).data


@pytest.mark.parametrize(
    ("decode", "message", "expected_pattern"),
    [
        (decode_depth, CompressedImage(format=RVL_FORMAT, data=RVL_DATA[:-4]), "RVL .* truncated"),
        (
            decode_depth,
            CompressedImage(format=RVL_FORMAT, data=RVL_DATA[:15]),
            "RVL .* no image size",
        ),
        (
            decode_depth,
            set_fields(make_compressed_depth(DEPTH_MM, "16UC1"), format=RVL_FORMAT),
            "pixels",
        ),
        (
            decode_depth,
            make_compressed_image(GRAY, ".jpg", "16UC1; jpeg compressed mono8"),
            "compressedDepth",
        ),
        (
            decode_depth,
            make_compressed_image(DEPTH_MM, ".png", "32FC1; compressedDepth"),
            "header",
        ),
        (decode_depth, make_image(RGB, "rgb8"), "'rgb8'"),
        (decode_color, make_image(DEPTH_M, "32FC1"), "'32FC1'"),
        (
            decode_color,
            make_compressed_depth(DEPTH_MM, "16UC1; compressedDepth"),
            "colour topic",
        ),
        (decode_color, make_image(RGB, "cmyk"), "'cmyk'"),
        (decode_color, Image(encoding="rgb8"), "0 x 0"),
        (decode_color, set_fields(make_image(RGB, "rgb8"), height=49), "malformed"),
        (decode_color, set_fields(make_image(RGB, "rgb8"), step=64), "step is 64"),
        (decode_color, make_image(RGB[:, :5, :2], "yuv422"), "5 x 48"),
        (decode_color, CompressedImage(format="h264", data=JPEG_DATA[2:]), "not a JPEG"),
        (decode_color, CompressedImage(format="jpeg"), "not a JPEG"),
        (decode_color, CompressedImage(format="jpeg", data=JPEG_DATA[:-100]), "truncated"),
    ],
)
def test_invalid_message_error_includes_the_cause(decode, message, expected_pattern):
    with pytest.raises(BadInput, match=expected_pattern):
        decode(message)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side_px", [9_000, 13_000, 100_000])
@pytest.mark.parametrize("decode", [decode_color, decode_depth])
def test_oversized_image_is_rejected_before_allocation(decode, side_px):
    png = bytearray(cv2.imencode(".png", DEPTH_MM)[1])
    png[16:24] = struct.pack(">II", side_px, side_px)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    raw = set_fields(
        make_image(DEPTH_MM, "mono16"), width=side_px, height=side_px, step=2 * side_px
    )
    tracemalloc.start()
    try:
        for message in (raw, CompressedImage(format="png", data=array.array("B", png))):
            with pytest.raises(BadInput, match="pixels"):
                decode(message)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def assert_decoded_or_rejected(message):
    with contextlib.suppress(BadInput):
        rgb = decode_color(message)
        assert rgb.dtype == np.uint8 and rgb.shape[2:] == (3,) and rgb.size
    with contextlib.suppress(BadInput):
        depth_m = decode_depth(message)
        assert depth_m.dtype == np.float32 and depth_m.ndim == 2 and depth_m.size


@settings(SEEDED_SETTINGS, max_examples=500)
@given(
    encoding=st.sampled_from([*ENCODINGMAP, "16UC1", "32FC1", "64FC1", "8UC3"]) | st.text(),
    width=st.integers(0, 6) | st.integers(0, 2**32 - 1),
    height=st.integers(0, 6),
    step=st.integers(0, 50),
    is_bigendian=st.integers(0, 2),
    data=st.binary(max_size=20) | st.binary(min_size=450, max_size=450),
)
def test_arbitrary_raw_image_is_decoded_or_rejected(data, **fields):
    assert_decoded_or_rejected(Image(data=array.array("B", data), **fields))


@pytest.mark.filterwarnings("ignore")
@settings(SEEDED_SETTINGS, max_examples=500)
@given(
    source=st.sampled_from(
        [
            make_compressed_image(BGR, ".jpg", "rgb8; jpeg compressed bgr8"),
            make_compressed_image(GRAY, ".png", "bayer_rggb8; png compressed "),
            make_compressed_image(DEPTH_M, ".tiff", "32FC1; tiff compressed "),
            make_compressed_depth(DEPTH_MM, "32FC1; compressedDepth png"),
            make_compressed_depth(GRAY[:8, :8].astype(np.uint16), RVL_FORMAT),
        ]
    ),
    byte_edits=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=4),
    max_length=st.integers(0, 2000),
)
def test_corrupted_compressed_image_is_decoded_or_rejected(source, byte_edits, max_length):
    data = array.array("B", source.data)
    for index, value in byte_edits:
        data[index % len(data)] = value
    assert_decoded_or_rejected(CompressedImage(format=source.format, data=data[:max_length]))


def test_camera_model_applies_binning_roi_and_distortion():
    info = set_fields(make_camera_info(), binning_x=2, binning_y=2, distortion_model="plumb_bob")
    info.roi = RegionOfInterest(x_offset=8, y_offset=4, width=40, height=32)
    info.d = [0.3, 0.0, 0.0, 0.0, 0.0]
    rectified, raw = decode_camera(info, True), decode_camera(info, False)
    assert (raw.width, raw.height) == (20, 16)
    np.testing.assert_allclose(rectified.compute_rays([[0, 0]]), [[-24 / 60, -20 / 60, 1]])
    x, y, _ = raw.compute_rays([[0, 0]])[0]
    assert x * (1 + 0.3 * (x * x + y * y)) == pytest.approx(-24 / 60, abs=1e-5)

"""Builds camera messages in the formats of drivers and image_transport.

In each function, `header_args` are the arguments of `make_header`.
"""

import array
import itertools
import struct

import cv2
import numpy as np
from builtin_interfaces.msg import Time
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import Header

WIDTH, HEIGHT, FOCAL_PX = 64, 48, 60.0


def make_header(stamp_s: float = 1.0, frame_id: str = "camera") -> Header:
    sec, nanosec = divmod(round(stamp_s * 1e9), 10**9)
    return Header(stamp=Time(sec=sec, nanosec=nanosec), frame_id=frame_id)


def make_rgb(width: int = WIDTH, height: int = HEIGHT) -> np.ndarray:
    """Return an RGB gradient with distinct channels, which JPEG and demosaicing preserve."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return np.dstack([130 + 100 * x, 60 + 100 * y, 70 - 40 * x]).astype(np.uint8)


def make_image(pixels: np.ndarray, encoding: str, *header_args, padding: int = 0) -> Image:
    rows = np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=171)
    return Image(
        header=make_header(*header_args),
        height=pixels.shape[0],
        width=pixels.shape[1],
        encoding=encoding,
        is_bigendian=int(pixels.dtype.byteorder == ">"),
        step=rows.shape[1],
        data=array.array("B", rows.tobytes()),
    )


def make_color_image(*header_args) -> Image:
    return make_image(make_rgb(), "rgb8", *header_args)


def make_depth_image(
    *header_args, depth_mm: int = 740, size: tuple[int, int] = (WIDTH, HEIGHT)
) -> Image:
    return make_image(np.full(size[::-1], depth_mm, np.uint16), "16UC1", *header_args)


def make_camera_info(*header_args, focal_px: float = FOCAL_PX) -> CameraInfo:
    p = np.array([[focal_px, 0, WIDTH / 2, 0], [0, focal_px, HEIGHT / 2, 0], [0, 0, 1, 0]])
    return CameraInfo(
        header=make_header(*header_args),
        width=WIDTH,
        height=HEIGHT,
        k=p[:, :3].ravel(),
        p=p.ravel(),
    )


def make_compressed_image(
    pixels: np.ndarray, suffix: str, format: str, *header_args, prefix: bytes = b""
) -> CompressedImage:
    data = prefix + cv2.imencode(suffix, pixels)[1].tobytes()
    return CompressedImage(
        header=make_header(*header_args), format=format, data=array.array("B", data)
    )


def make_compressed_depth(pixels: np.ndarray, format: str, *header_args) -> CompressedImage:
    """Encode uint16 millimetres unchanged, or float metres with the default quantization."""
    scale = offset = 0.0
    if pixels.dtype.kind == "f":
        scale = 100.0 * 101.0
        offset = 1 - scale / 10.0
        pixels = np.where(pixels < 10.0, scale / pixels + offset, 0).astype(np.uint16)
    prefix = struct.pack("<iff", 0, scale, offset)
    if format.endswith("rvl"):
        data = array.array("B", prefix + encode_rvl(pixels))
        return CompressedImage(header=make_header(*header_args), format=format, data=data)
    return make_compressed_image(pixels, ".png", format, *header_args, prefix=prefix)


def encode_rvl(pixels: np.ndarray) -> bytes:
    """Return the image size and RVL stream of uint16 `pixels`, encoded one pixel at a time."""
    integers, previous = [], 0
    runs = [list(run) for _, run in itertools.groupby(pixels.ravel().tolist(), bool)]
    if runs[0][0]:
        runs.insert(0, [])
    for zeros, values in itertools.zip_longest(runs[::2], runs[1::2], fillvalue=[]):
        integers += [len(zeros), len(values)]
        for value in values:
            difference, previous = value - previous, value
            integers.append(2 * difference if difference >= 0 else -2 * difference - 1)
    hex_digits = ""
    for integer in integers:
        *low_digits, high_digit = f"{integer:o}"[::-1]
        hex_digits += "".join(f"{int(digit) + 8:x}" for digit in low_digits) + high_digit
    words = bytes.fromhex(hex_digits + "0" * (-len(hex_digits) % 8))
    size = struct.pack("<II", *pixels.shape[::-1])
    return size + np.frombuffer(words, ">u4").astype("<u4").tobytes()

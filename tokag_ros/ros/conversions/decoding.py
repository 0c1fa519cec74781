"""Decodes Image, CompressedImage and CameraInfo messages to arrays and a camera model.

The messages may come from rclpy or rosbags. An invalid message raises `BadInput`.
"""

from __future__ import annotations

import contextlib
import io
import struct
from typing import Any

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from rosbags.image.image import ENCODINGMAP, convert_color, is_compressed, to_cvtype

from tokag_ros.arrays import RgbImage
from tokag_ros.core.errors import BadInput, check_image_size
from tokag_ros.core.observation import convert_depth_to_meters
from tokag_ros.core.settings import Settings
from tokag_ros.geometry import Camera, CameraError
from tokag_ros.grounding.pictures import convert_to_uint8
from tokag_ros.ros.camera.frames import ALIGN_DEPTH_ADVICE
from tokag_ros.ros.conversions.rvl import decode_rvl

# The maximum displacement between the depth and colour intrinsics, in pixels of the smaller image.
# Drivers copy the colour intrinsics to aligned depth, so only the rounding of a resize remains.
MAX_ALIGNMENT_ERROR_PX = 2.0
_DEPTH_ENCODINGS = ("16UC1", "mono16", "32FC1", "64FC1")
_PLANAR_ENCODINGS = ("nv12", "nv21")
# compressed_depth_image_transport's header before the PNG or RVL data: a format code, then the
# quantization parameters of depth_m = scale / (value - offset).
_DEPTH_HEADER = struct.Struct("<iff")
_PNG_MAGIC = b"\x89PNG"


def decode_color(message: Any) -> RgbImage:
    """Return a raw or compressed colour image as RGB, [height, width, 3]."""
    if is_compressed(message):
        return _decode_compressed_color(message)
    encoding = "mono8" if message.encoding == "8UC1" else message.encoding
    if encoding not in ENCODINGMAP:
        raise BadInput(
            f"the colour image's encoding is {encoding[:40]!r}; "
            f"publish one of {', '.join(ENCODINGMAP)}"
        )
    return _convert_to_rgb(_unpack_pixels(message, "colour"), encoding)


def decode_depth(message: Any, depth_scale: float = Settings.depth_scale) -> NDArray[np.float32]:
    """Return depth in metres, [height, width]. Zero, NaN and infinity mean missing depth.

    `depth_scale` is the number of integer units per metre. A saturated integer is missing depth.
    """
    if is_compressed(message):
        pixels = _decode_compressed_depth(message)
    elif message.encoding in _DEPTH_ENCODINGS:
        pixels = _unpack_pixels(message, "depth")
    else:
        raise BadInput(
            f"the depth image's encoding is {message.encoding[:40]!r}; "
            "use a topic of 16UC1 or mono16 (millimetres) or of 32FC1 (metres)"
        )
    if pixels.dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            return pixels.astype(np.float32, copy=False)
    return convert_depth_to_meters(pixels, depth_scale)


def decode_camera(info: Any, rectified: bool) -> Camera:
    """Return the camera model of a CameraInfo: from P if `rectified`, otherwise from K and D."""
    roi = info.roi
    try:
        return Camera.from_info(
            width=info.width,
            height=info.height,
            k=info.k,
            d=info.d,
            distortion_model=info.distortion_model,
            p=info.p,
            binning=(info.binning_x, info.binning_y),
            roi=(roi.x_offset, roi.y_offset, roi.width, roi.height),
            rectified=rectified,
        )
    except CameraError as error:
        raise BadInput(f"camera_info of {info.header.frame_id!r}: {error}") from error


def check_depth_intrinsics(depth_info: Any, color_camera: Camera) -> None:
    """Raise BadInput if the intrinsics in `depth_info` differ from `color_camera`'s.

    The resolutions may differ. It passes if K or P matches, because drivers do not agree on which
    of the two describes aligned depth, and also if `depth_info` has no usable calibration.
    """
    depth_cameras = []
    for rectified in (False, True):
        with contextlib.suppress(BadInput):
            depth_cameras.append(decode_camera(depth_info, rectified))
    error_px = min(
        (_compute_alignment_error_px(camera, color_camera) for camera in depth_cameras), default=0.0
    )
    if error_px > MAX_ALIGNMENT_ERROR_PX:
        raise BadInput(
            f"depth is not aligned to colour: its CameraInfo has "
            f"{_format_intrinsics(depth_cameras[0])} and the colour camera's has "
            f"{_format_intrinsics(color_camera)}, which displaces pixels by up to "
            f"{error_px:.1f} px (limit {MAX_ALIGNMENT_ERROR_PX:g} px); {ALIGN_DEPTH_ADVICE}"
        )


def _compute_alignment_error_px(depth: Camera, color: Camera) -> float:
    """Return the maximum distance between a ray's two projections, at the smaller resolution."""
    errors_px = []
    for depth_size, depth_focal, depth_center, color_size, color_focal, color_center in (
        (depth.width, depth.fx, depth.cx, color.width, color.fx, color.cx),
        (depth.height, depth.fy, depth.cy, color.height, color.fy, color.cy),
    ):
        for edge in (0, 1):  # The error is linear, so its maximum is at an image edge.
            ray = (edge * color_size - color_center) / color_focal
            depth_fraction = (ray * depth_focal + depth_center) / depth_size
            errors_px.append(abs(depth_fraction - edge) * min(depth_size, color_size))
    return max(errors_px)


def _format_intrinsics(camera: Camera) -> str:
    return (
        f"fx={camera.fx:.1f}, fy={camera.fy:.1f}, cx={camera.cx:.1f}, cy={camera.cy:.1f} "
        f"at {camera.width} x {camera.height}"
    )


def _unpack_pixels(message: Any, stream_name: str) -> NDArray[Any]:
    """Return an Image's values in native byte order without row padding, as a view if possible."""
    width, height, step = message.width, message.height, message.step
    check_image_size(width, height)
    _, _, type_name, channels = to_cvtype(message.encoding)
    dtype = np.dtype(type_name).newbyteorder(">" if message.is_bigendian else "<")
    row_count = height * 3 // 2 if message.encoding in _PLANAR_ENCODINGS else height
    row_bytes = width * channels * dtype.itemsize
    data = np.frombuffer(message.data, np.uint8)
    if step < row_bytes or data.size < row_count * step:
        raise BadInput(
            f"the {stream_name} image is malformed: {width} x {height} {message.encoding} needs "
            f"{row_count} rows of at least {row_bytes} bytes, but step is {step} and there are "
            f"{data.size} bytes; check its publisher"
        )
    packed = np.ascontiguousarray(data[: row_count * step].reshape(row_count, step)[:, :row_bytes])
    values = np.require(packed.view(dtype), type_name, "A")
    return values.reshape(row_count, width, channels) if channels > 1 else values


def _convert_to_rgb(pixels: NDArray[Any], encoding: str) -> RgbImage:
    if pixels.dtype != np.uint8:
        is_widened = pixels.ndim == 3 and _is_widened_from_8_bits(pixels)
        pixels = (pixels >> 8).astype(np.uint8) if is_widened else convert_to_uint8(pixels)
        encoding = encoding.replace("16", "8")
    try:
        return np.asarray(convert_color(pixels, encoding, "rgb8"), np.uint8)
    except cv2.error as error:
        raise BadInput(
            f"the colour image's size, {pixels.shape[1]} x {pixels.shape[0]}, "
            f"is invalid for the encoding {encoding}; check its publisher"
        ) from error


def _is_widened_from_8_bits(samples: NDArray[np.uint16]) -> bool:
    """Return whether each sample is 256 or 257 times a byte, as after a conversion from rgb8."""
    low_bytes = samples & 0xFF
    return bool(((low_bytes == 0) | (low_bytes == samples >> 8)).all())


def _load_image(data: Any, stream_name: str) -> PIL.Image.Image:
    """Decode with Pillow, which reports the size before allocating and rejects truncated JPEGs."""
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "TIFF"))
        check_image_size(*image.size)
        image.load()
    except BadInput:
        raise
    except PIL.UnidentifiedImageError as error:
        raise BadInput(f"the compressed {stream_name} image is not a JPEG, PNG or TIFF") from error
    except Exception as error:  # Pillow's decoders raise many unrelated types on damaged data
        raise BadInput(f"the compressed {stream_name} image cannot be decoded: {error}") from error
    return image


def _decode_compressed_color(message: Any) -> RgbImage:
    """Decode by `message.format`: "ENCODING; CODEC compressed [STORED_ENCODING]", or "CODEC"."""
    encoding, _, transport = message.format.partition(";")
    if "compressedDepth" in transport:
        raise BadInput("the colour topic carries compressedDepth; use the camera's colour topic")
    image = _load_image(message.data, "colour")
    if image.mode == "L" or image.mode.startswith("I"):
        is_bayer = encoding.startswith("bayer") and encoding in ENCODINGMAP
        stored_encoding = encoding if is_bayer and "mono" not in transport else "mono16"
        return _convert_to_rgb(np.asarray(image), stored_encoding.replace("16", "8"))
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    # The stored encoding is the channel order that OpenCV's encoder received and treated as BGR.
    return _convert_to_rgb(pixels, "bgr8") if "compressed rgb" in transport else pixels


def _decode_compressed_depth(message: Any) -> NDArray[Any]:
    """Return integer depth units, or floating-point metres."""
    encoding, _, transport = message.format.partition(";")
    data, is_rvl = bytes(message.data), "compressedDepth rvl" in transport
    # The oldest publishers give only the encoding as the format, so the PNG's offset is tested.
    has_header = is_rvl or data.startswith(_PNG_MAGIC, _DEPTH_HEADER.size)
    payload = data[_DEPTH_HEADER.size :] if has_header else data
    pixels = decode_rvl(payload) if is_rvl else np.asarray(_load_image(payload, "depth"))
    if pixels.itemsize == 1:
        raise BadInput(
            "depth was sent with the plain compressed transport, which reduced it to 8 bits; "
            "use the compressedDepth topic, or the raw one"
        )
    if encoding != "32FC1" or pixels.dtype.kind == "f":
        return pixels
    if not has_header:
        raise BadInput("the compressed 32FC1 depth has no quantisation header; check its publisher")
    _, scale, offset = _DEPTH_HEADER.unpack_from(data)
    with np.errstate(all="ignore"):
        depth_m = np.float32(scale) / (pixels - np.float32(offset))
    return np.where(pixels > 0, depth_m, np.float32("nan"))

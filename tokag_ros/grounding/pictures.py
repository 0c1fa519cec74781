"""Reading and writing of colour images, masks, depth images and frame poses."""

from __future__ import annotations

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from tokag_ros.core import errors
from tokag_ros.core.atomic_write import write_atomically
from tokag_ros.core.errors import BadInput, check_image_size
from tokag_ros.core.observation import convert_depth_to_meters
from tokag_ros.core.settings import Settings
from tokag_ros.geometry import Camera, load_calibration
from tokag_ros.geometry.calibration import DEPTH_UNIT_KEY, check_depth_scale
from tokag_ros.strict_yaml import load_yaml

# The bit depths at which image sensors store samples in the low bits of a 16-bit word.
_SENSOR_BIT_COUNTS = (8, 10, 12, 14, 16)
_MAX_BYTES_PER_PIXEL = 32  # four float64 channels


def read_rgb(path: Path | str) -> NDArray[np.uint8]:
    """Return the image [H, W, 3], rotated by its EXIF orientation and composited over white."""
    with _open_image(path) as stored_image:
        if stored_image.mode == "RGB" and any("RGB;16" in str(tile) for tile in stored_image.tile):
            return _read_16_bit_rgb(path)
        image = ImageOps.exif_transpose(stored_image)
        if image.mode == "F":
            raise BadInput("its pixels are floating-point; save it with 8 or 16 bits")
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
            image = Image.fromarray(convert_to_uint8(np.asarray(image)))
        return _composite_over(image, "white")


def has_exif_rotation(path: Path) -> bool:
    """Return whether `read_rgb` rotates or flips the stored pixels."""
    with _open_image(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) of `read_rgb(path)`, without decoding the pixels."""
    with _open_image(path) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)
        return (image.height, image.width) if is_transposed else image.size


def read_mask(path: Path) -> NDArray[np.float32]:
    """Return [H, W] in the file's value range. Black and transparent pixels are zero."""
    with _open_image(path) as stored_image:
        image = ImageOps.exif_transpose(stored_image)
        if image.mode.startswith(("I", "F")) or image.mode in ("1", "L"):
            return np.asarray(image, dtype=np.float32)
        return _composite_over(image, "black").max(axis=2).astype(np.float32)


def read_depth_m(path: Path | str, depth_scale: float = 1000.0) -> NDArray[np.float32]:
    """Return depth [H, W] in metres. Integer samples are divided by `depth_scale`."""
    return read_depth_file(Path(path)).convert_to_meters(depth_scale)


def read_frame_poses(path: Path) -> dict[str, Any]:
    """Return the YAML or JSON mapping in `path`. `validate_observation` checks its values."""
    try:
        poses = load_yaml(path.read_bytes())
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is neither YAML nor JSON: {error}") from error
    if not isinstance(poses, dict):
        raise BadInput(f"{path} must map each frame's name to a 4 x 4 matrix")
    return {str(name): pose for name, pose in poses.items()}


def write_rgb(path: Path, rgb: NDArray[np.uint8]) -> None:
    """Write `rgb` [H, W, 3] atomically, in the format of the suffix of `path`."""
    with write_atomically(path) as staged_path:
        Image.fromarray(rgb).save(staged_path)


def write_animation(path: Path, frames: Sequence[NDArray[np.uint8]], period_s: float) -> None:
    """Write `frames` as a looping animation, in the format of the suffix of `path`."""
    first, *rest = map(Image.fromarray, frames)
    with write_atomically(path) as staged_path:
        first.save(
            staged_path, save_all=True, append_images=rest, duration=int(1e3 * period_s), loop=0
        )


def _read_16_bit_rgb(path: Path | str) -> NDArray[np.uint8]:
    """Decode with OpenCV, since Pillow keeps only the high byte, which loses 10-bit samples."""
    bgr = cv2.imread(str(path), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)  # applies the EXIF tag
    if bgr is None:
        raise BadInput("its 16-bit pixels cannot be decoded")
    return np.ascontiguousarray(convert_to_uint8(bgr)[..., ::-1])


@contextlib.contextmanager
def _open_image(path: Path | str) -> Iterator[ImageFile.ImageFile]:
    """Yield the undecoded image, with its size checked. Raises `BadInput` if it is invalid."""
    with Path(path).open("rb") as file:
        try:
            with Image.open(file) as image:
                check_image_size(*image.size)
                yield image
        except Image.UnidentifiedImageError as error:
            raise BadInput(f"{path} is not an image in a known format, such as PNG") from error
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise BadInput(f"{path}: {error}") from error


def _composite_over(image: Image.Image, background: str) -> NDArray[np.uint8]:
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def convert_to_uint8(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the 8 most significant bits of `pixels`, an integer array of any shape.

    Neither image files nor ROS encodings state how many of the 16 bits are used, so the bit depth
    is the smallest sensor bit count that holds the maximum. Values outside 16 bits are clipped.
    """
    samples = np.clip(pixels, 0, np.iinfo(np.uint16).max)
    used_bit_count = int(samples.max()).bit_length()
    bit_count = next(count for count in _SENSOR_BIT_COUNTS if count >= used_bit_count)
    # A shift inverts both ways of widening 8 bits (<< 8 and * 257); a float scale does not.
    return (samples >> (bit_count - 8)).astype(np.uint8)


@dataclass(frozen=True, eq=False)
class DepthFile:
    """The samples of a depth file in its own dtype: floats are metres, integers are depth units."""

    path: Path
    samples: NDArray[Any]  # [H, W]
    declared_units: dict[str, float] = field(default_factory=dict)  # a .npz file's unit scalars

    @property
    def is_integer(self) -> bool:
        return self.samples.dtype.kind != "f"

    def convert_to_meters(self, depth_scale: float) -> NDArray[np.float32]:
        """Return [H, W] metres. Raises `BadInput` if the file declares another `depth_scale`."""
        if not self.is_integer:
            with np.errstate(over="ignore"):
                return self.samples.astype(np.float32)
        try:
            for key, value in self.declared_units.items():
                check_depth_scale(key, value, depth_scale)
        except ValueError as error:
            raise BadInput(f"{self.path}: {error}") from error
        return convert_depth_to_meters(self.samples, depth_scale)


def read_depth_file(path: Path) -> DepthFile:
    """Read a .npy, a .npz, or an image such as a 16-bit PNG, a TIFF or a PFM.

    Raises `BadInput` with `path` and the cause, or `OSError` if the file cannot be opened.
    """
    path.open("rb").close()  # OpenCV does not report why a file cannot be opened
    declared_units: dict[str, float] = {}
    try:
        if path.suffix.lower() == ".npy":
            samples = _read_npy(path)
        elif path.suffix.lower() == ".npz":
            samples, declared_units = _read_npz(path)
        else:
            samples = _read_depth_image(path)
        return DepthFile(path, _extract_depth_channel(samples), declared_units)
    except (ValueError, Image.DecompressionBombError) as error:
        raise BadInput(f"{path}: {error}") from error


def read_camera_and_depth(
    calibration_path: Path | None,
    depth_path: Path | None,
    image_size: tuple[int, int],
    settings: Settings,
) -> tuple[Camera | None, NDArray[np.float32] | None]:
    """Return the camera and the depth in metres for an image of `image_size` (width, height).

    A depth unit that the calibration file declares must equal `settings.depth_scale`.
    """
    depth = read_depth_file(depth_path) if depth_path else None
    camera = None
    if calibration_path:
        camera = load_calibration(
            calibration_path,
            settings.rectified,
            image_size=image_size,
            depth_scale=settings.depth_scale if depth and depth.is_integer else None,
        )
    return camera, depth.convert_to_meters(settings.depth_scale) if depth else None


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, mode="r")  # the size is checked before reading
    except ValueError as error:
        raise BadInput(f"not a NumPy array of numbers: {error}") from error


def _read_npz(path: Path) -> tuple[NDArray[Any], dict[str, float]]:
    """Return the depth array, and the scalars that declare its unit."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            assert archive.zip
            unit_keys = list(filter(DEPTH_UNIT_KEY.fullmatch, archive.files))
            depth_key = _select_depth_key([key for key in archive.files if key not in unit_keys])
            byte_count = archive.zip.infolist()[archive.files.index(depth_key)].file_size
            if byte_count > errors.MAX_PIXELS * _MAX_BYTES_PER_PIXEL:
                raise BadInput(f"{depth_key!r} exceeds the limit of {errors.MAX_PIXELS} pixels")
            units = {key: float(np.asarray(archive[key]).item()) for key in unit_keys}
            return np.asarray(archive[depth_key]), units
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError) as error:
        raise BadInput(f"not a NumPy .npz archive, or a damaged one: {error}") from error


def _select_depth_key(keys: list[str]) -> str:
    """Return the only key, else `depth`, else the only key that contains `depth`."""
    exact_keys = [key for key in keys if key.lower() == "depth"]
    for candidates in (keys, exact_keys, [key for key in keys if "depth" in key.lower()]):
        if len(candidates) == 1:
            return candidates[0]
    raise BadInput(f"expected one array, or one named 'depth', but the arrays are {keys!r:.200}")


def _read_depth_image(path: Path) -> NDArray[Any]:
    # Pillow reads the size without decoding, but decodes 16-bit colour to 8 bits.
    with contextlib.suppress(OSError), Image.open(path) as header:
        check_image_size(*header.size)
        if getattr(header, "is_animated", False):
            raise BadInput("expected one depth image, but the file has several pages")
    with contextlib.suppress(cv2.error):
        if (samples := cv2.imread(str(path), cv2.IMREAD_UNCHANGED)) is not None:
            return samples
    raise BadInput(
        "cannot be decoded: it is damaged, or not a PNG, TIFF, PGM, PFM, .npy or .npz file"
    )


def _extract_depth_channel(samples: NDArray[Any]) -> NDArray[Any]:
    """Return [H, W] from [H, W], [1, H, W], or [H, W, C] with equal colour channels."""
    if samples.dtype.kind not in "fiu" or samples.dtype.itemsize < 2:
        raise BadInput(
            f"depth must be 16-bit millimetres or floats in metres, not {samples.dtype}; "
            "an 8-bit visualization of depth has no metric values"
        )
    if samples.ndim == 3 and len(samples) == 1 and samples.shape[2] > 4:
        samples = samples[0]
    if samples.ndim < 2 or samples.shape[2:] not in ((), (1,), (3,), (4,)):
        raise BadInput(f"depth must have the shape [height, width], not {list(samples.shape)}")
    check_image_size(samples.shape[1], samples.shape[0])
    channels = np.moveaxis(np.atleast_3d(samples), 2, 0)
    if not all(np.array_equal(channels[0], other, equal_nan=True) for other in channels[1:3]):
        raise BadInput("its colour channels differ, so it is not a depth image; save one channel")
    if len(channels) == 4 and np.ptp(channels[3]):
        raise BadInput("its fourth channel is not a constant alpha; save one channel")
    return np.array(channels[0])

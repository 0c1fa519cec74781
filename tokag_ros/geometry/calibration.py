"""Readers for camera calibration files, and the check of a depth unit that a file declares."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from tokag_ros.geometry.camera import LIMITS, Camera, CameraError, is_principal_point_plausible
from tokag_ros.strict_yaml import DuplicateKeyError, StrictLoader

# The lower-case keys under which files hold each field.
_FIELD_KEYS = {
    "width": ("image_width", "width"),
    "height": ("image_height", "height"),
    "k": ("camera_matrix", "k", "cam_k"),
    "d": ("distortion_coefficients", "d"),
    "p": ("projection_matrix", "p"),
    "distortion_model": ("distortion_model", "camera_model"),
    "fx": ("fx",),
    "fy": ("fy",),
    "cx": ("cx", "ppx"),
    "cy": ("cy", "ppy"),
}
_MATRIX_INDICES = {"fx": 0, "fy": 4, "cx": 2, "cy": 5}  # in K, by rows
# Other tools' keys for distortion coefficients, whose order and lens model are unknown.
_FOREIGN_DISTORTION_KEY = re.compile(r"dist(?!ance)|coef|radial|tangential|(^|[\W_])[kpd]_?\d$")
_FISHEYE_NAME = re.compile("fisheye|equidistant|kannala", re.IGNORECASE)
_PINHOLE_MODELS = ("plumb_bob", "rational_polynomial", "pinhole", "none", "")
# As in BOP (depth_scale), librealsense (depth_units) and YCB-Video (factor_depth).
DEPTH_UNIT_KEY = re.compile(r"\w*depth_?(scale|unit|factor)\w*|factor_depth", re.IGNORECASE)
# Under the same key, tools write metres per unit (0.001), millimetres per unit (1.0) or units per
# metre (1000). For units from 0.01 mm to 1 cm, the three conventions' ranges do not overlap.
_MAX_METRES_PER_UNIT = 0.01
_MAX_MILLIMETRES_PER_UNIT = 10.0
_FORMATS = (
    "the accepted formats are the YAML of ROS's camera_calibration (image_width, image_height, "
    "camera_matrix, distortion_coefficients), an OpenCV YAML file with the same keys, the saved "
    "output of `ros2 topic echo --once` on a camera_info topic, YAML or JSON with the keys fx, fy, "
    "cx and cy, and a 3 x 3 matrix as text or .npy"
)


def load_calibration(
    path: str | Path,
    rectified: bool = False,
    *,
    image_size: tuple[int, int] | None = None,
    depth_scale: float | None = None,
) -> Camera:
    """Read a calibration file, in one of the formats of docs/command-line.md.

    `image_size` (width, height) is required for a file that declares no size, and ignored
    otherwise. `depth_scale` is the units per metre of the accompanying integer depth, if any.
    Raises `CameraError` if the file is invalid or contradicts either argument.
    """
    try:
        document = _read_document(Path(path))
        camera = _build_camera(document, rectified, image_size)
        if depth_scale is not None:
            for key in filter(DEPTH_UNIT_KEY.fullmatch, document):
                for value in _find_numbers(document[key]):
                    check_depth_scale(key, value, depth_scale)
        return camera
    except UnicodeDecodeError as error:
        raise CameraError(f"{path} is neither UTF-8 text nor a .npy file; {_FORMATS}") from error
    except (DuplicateKeyError, ValueError) as error:
        raise CameraError(f"{path}: {error}") from error
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise CameraError(f"{path} is not valid YAML: {cause}; {_FORMATS}") from error


def check_depth_scale(key: str, declared_value: float, depth_scale: float) -> None:
    """Raise `ValueError` unless `declared_value` means `depth_scale` integer units per metre."""
    if not 0 < declared_value < math.inf:
        return  # a placeholder declares no unit
    if declared_value < _MAX_METRES_PER_UNIT:
        units_per_metre = 1 / declared_value
    elif declared_value <= _MAX_MILLIMETRES_PER_UNIT:
        units_per_metre = 1000 / declared_value
    else:
        units_per_metre = declared_value
    if not math.isclose(units_per_metre, depth_scale, rel_tol=1e-3):
        raise ValueError(
            f"{key}={declared_value:g} means {units_per_metre:g} depth units per metre, but the "
            f"setting depth_scale is {depth_scale:g}; add --set depth_scale={units_per_metre:g}, "
            f"or correct {key} in the file"
        )


class _CalibrationLoader(StrictLoader):
    """Ignores tags such as !!opencv-matrix, lower-cases keys, and leaves every value as text."""

    def normalize_key(self, key: str) -> str:
        return key.lower()  # ROS 1 prints K, D and P

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {
                self.normalize_key(str(key.value)): self.construct_object(value)
                for key, value in node.value
            }
        if isinstance(node, yaml.SequenceNode):
            return [self.construct_object(item) for item in node.value]
        return node.value


def _read_document(path: Path) -> dict[str, Any]:
    """Return the file's fields. A bare matrix becomes the field camera_matrix."""
    if path.suffix.lower() == ".npy":
        matrix = np.lib.format.open_memmap(path, mode="r")
        if matrix.size != 9:
            raise CameraError(f"expected a 3 x 3 matrix, not the shape {list(matrix.shape)}")
        return {"camera_matrix": matrix.astype(str).tolist()}
    text = re.sub(r"^%YAML:.*", "", path.read_text(encoding="utf-8-sig"))  # OpenCV's first line
    text = text.replace("\N{NO-BREAK SPACE}", " ").expandtabs(2)  # as pasted from a web page
    # As written by numpy.savetxt, a spreadsheet, json.dump or print.
    cells = re.findall(r"""[^\s,;\[\]"']+""", re.sub("#.*", "", text))
    if cells and all(map(_is_number, cells)):
        if len(cells) != 9:
            raise CameraError(
                f"expected the 9 numbers of a 3 x 3 matrix, with decimal points, not {len(cells)}"
            )
        return {"camera_matrix": cells}
    document = next(yaml.load_all(text, _CalibrationLoader), None)
    if not isinstance(document, dict):
        raise CameraError(f"expected a camera calibration; {_FORMATS}")
    return document


def _build_camera(
    document: dict[str, Any], rectified: bool, image_size: tuple[int, int] | None
) -> Camera:
    k = _read_camera_matrix(document)
    distortion_model, distortion = _read_distortion(document)
    if rectified and not _find_key(document, "p") and not any(distortion):
        rectified = False  # without distortion, the rectified image is the raw one
    needs_p = rectified or (_find_key(document, "p") and not any(k[:1]))
    if _find_key(document, "width") or _find_key(document, "height"):
        width, height = (
            _parse_count(_FIELD_KEYS[field][0], _read_field(document, field))
            for field in ("width", "height")
        )
    else:
        width, height = _check_undeclared_size(k, image_size)
    roi = document.get("roi") or {}
    if not isinstance(roi, dict):
        raise CameraError("roi must have x_offset, y_offset, width and height")
    return Camera.from_info(
        width=width,
        height=height,
        k=k,
        d=distortion,
        p=_read_field(document, "p") if needs_p else [],
        distortion_model=distortion_model,
        rectified=rectified,
        binning=_read_counts(document, "binning_x", "binning_y"),
        roi=_read_counts(roi, "x_offset", "y_offset", "width", "height"),
    )


def _read_camera_matrix(document: dict[str, Any]) -> list[float]:
    """Return K's 9 numbers by rows, from the matrix or else from fx, fy, cx and cy."""
    if _find_key(document, "fx") and not _find_key(document, "k"):
        fx, fy, cx, cy = (_read_scalar(document, field) for field in _MATRIX_INDICES)
        return [fx, 0, cx, 0, fy, cy, 0, 0, 1]
    k = _read_field(document, "k")
    if len(k) != 9:
        raise CameraError(f"camera_matrix must have 9 numbers, not {len(k)}")
    if k[6] or k[7]:
        raise CameraError("camera_matrix's last row must be 0, 0, 1: is the matrix transposed?")
    if k[3] or k[8] not in (0, 1) or abs(k[1]) > LIMITS.max_skew_ratio * abs(k[0]):
        raise CameraError(f"camera_matrix must be [fx, 0, cx, 0, fy, cy, 0, 0, 1], not {k}")
    for field, index in _MATRIX_INDICES.items():
        if _find_key(document, field) and abs(_read_scalar(document, field) - k[index]) > 1:
            raise CameraError(f"{field} and camera_matrix differ by over a pixel; remove one")
    return k


def _read_distortion(document: dict[str, Any]) -> tuple[str, list[float]]:
    """Return the lens model and its coefficients; none if the file describes a pinhole."""
    model_key = _find_key(document, "distortion_model")
    model = str(document[model_key]).strip().lower() if model_key else "plumb_bob"
    if not model_key:
        _check_not_fisheye(document)
    if (key := _find_key(document, "d")) and document[key] not in ("null", "~"):
        return model, _read_field(document, "d")
    for key, value in _iterate_items(document):
        if _FOREIGN_DISTORTION_KEY.search(key) and any(_find_numbers(value)):
            raise CameraError(
                f"{key} holds lens distortion in an unknown convention; give it as "
                "distortion_coefficients: [k1, k2, p1, p2, k3], in OpenCV's order"
            )
    if model not in _PINHOLE_MODELS:
        raise CameraError(f"{model_key} is {model!r}, but distortion_coefficients is missing")
    return "plumb_bob", []


def _check_not_fisheye(document: dict[str, Any]) -> None:
    """Reject `model: fisheye`, or OpenCV's `fisheye_model: 1`, where plumb_bob would be assumed."""
    for key, value in document.items():
        is_flag_set = _FISHEYE_NAME.search(key) and str(value).lower() in ("1", "true")
        if is_flag_set or ("model" in key and _FISHEYE_NAME.search(str(value))):
            raise CameraError(
                f"{key}={value} declares a fisheye lens; add distortion_model: equidistant"
            )


def _check_undeclared_size(k: list[float], image_size: tuple[int, int] | None) -> tuple[int, int]:
    """Return `image_size` if the principal point of `k` is plausible for it."""
    if image_size is None:
        raise CameraError(
            "image_width is missing; add image_width and image_height, or pass image_size"
        )
    if not is_principal_point_plausible(k[2], k[5], image_size, LIMITS.max_unsized_offsets):
        width, height = image_size
        raise CameraError(
            f"the file declares no image size, and its principal point ({k[2]:g}, {k[5]:g}) is "
            f"the centre of a {2 * k[2]:.0f} x {2 * k[5]:.0f} image, not of {width} x {height}. "
            "Use the calibration for this resolution. If this is the one, write it as YAML with "
            "the keys width, height, fx, fy, cx and cy"
        )
    return image_size


def _find_key(document: dict[str, Any], field: str) -> str | None:
    return next((key for key in _FIELD_KEYS[field] if key in document), None)


def _read_field(document: dict[str, Any], field: str) -> list[float]:
    """Return the numbers of a required field, which must be equal under all of its keys."""
    keys = [key for key in _FIELD_KEYS[field] if key in document]
    if not keys:
        raise CameraError(f"{_FIELD_KEYS[field][0]} is missing; {_FORMATS}")
    numbers = _parse_numbers(keys[0], document[keys[0]])
    for key in keys[1:]:
        if _parse_numbers(key, document[key]) != numbers:
            raise CameraError(f"{keys[0]} and {key} differ; remove one of them")
    return numbers


def _read_scalar(document: dict[str, Any], field: str) -> float:
    numbers = _read_field(document, field)
    if len(numbers) != 1:
        raise CameraError(f"{field} must be one number, not {numbers}")
    return numbers[0]


def _parse_numbers(key: str, value: Any) -> list[float]:
    """Return the numbers in a scalar, a list, a list of rows, or a rows, cols and data mapping."""
    if isinstance(value, dict):
        if "data" not in value:
            raise CameraError(f"{key} has no data")
        data = _parse_numbers(key, value["data"])
        rows, cols = _read_counts(value, "rows", "cols")
        # camera_calibration has written "cols: 5" above four and above eight coefficients.
        if rows * cols not in (0, len(data)) and not (rows == 1 and len(data) in (4, 5, 8)):
            raise CameraError(
                f"{key} is {rows} x {cols} but has {len(data)} numbers; "
                "they need decimal points, and commas between them"
            )
        return data
    if isinstance(value, list):
        return [number for item in value for number in _parse_numbers(key, item)]
    if not _is_number(value):
        raise CameraError(f"{key} holds {value!r}, which is not a number")
    return [float(value)]


def _read_counts(fields: dict[str, Any], *keys: str) -> list[int]:
    """Return a non-negative integer for each of `keys`, 0 if it is absent."""
    return [_parse_count(key, _parse_numbers(key, fields.get(key, "0"))) for key in keys]


def _parse_count(key: str, numbers: list[float]) -> int:
    if len(numbers) != 1 or numbers[0] < 0 or not numbers[0].is_integer():
        raise CameraError(f"{key} must be one non-negative integer, not {numbers}")
    return int(numbers[0])


def _find_numbers(value: Any) -> list[float]:
    """Return the numbers in a value of unknown layout, without a matrix's rows and cols."""
    if isinstance(value, dict):
        value = value.get("data", list(value.values()))
    if isinstance(value, list):
        return [number for item in value for number in _find_numbers(item)]
    return [float(cell) for cell in re.split(r"[\s,;]+", str(value)) if _is_number(cell)]


def _iterate_items(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the items of `fields` and of every mapping nested in it."""
    for key, value in fields.items():
        yield key, value
        if isinstance(value, dict):
            yield from _iterate_items(value)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True

"""The options, path checks and signal handling that several subcommands share."""

from __future__ import annotations

import argparse
import contextlib
import errno
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tokag_ros.geometry import Camera
    from tokag_ros.grounding import Settings


def add_settings_options(parser: argparse.ArgumentParser, default_preset: str = "default") -> None:
    """Add --preset, --set and --json to `parser`."""
    parser.add_argument(
        "--preset",
        default=default_preset,
        metavar="NAME",
        help="the preset: default, paper or cpu (default: %(default)s)",
    )
    add_set_and_json_options(parser)


def add_set_and_json_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="override one of the preset's settings; repeatable",
    )
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")


def add_query_options(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add --action, --object, --part and --roi to `parser`. `required` applies to the first two."""
    parser.add_argument(
        "--action", required=required, help='the action, such as hold or "cut with"'
    )
    parser.add_argument("--object", required=required, help="the object, such as cup")
    parser.add_argument(
        "--part",
        action="append",
        default=[],
        dest="parts",
        metavar="NAME",
        help="a part to find by name, such as handle; repeatable, with one region for each",
    )
    add_roi_option(parser)


def add_roi_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--roi",
        nargs=4,
        type=int,
        metavar=("X", "Y", "W", "H"),
        help="search only this region of interest, in pixels",
    )


def add_frame_options(parser: argparse.ArgumentParser) -> None:
    """Add IMAGE, --depth, --camera-info and --frame-poses to `parser`."""
    parser.add_argument("image", type=Path, metavar="IMAGE", help="a PNG, JPEG or other image file")
    parser.add_argument(
        "--depth",
        type=Path,
        metavar="FILE",
        help="depth aligned to the image, as PNG, TIFF, PFM, .npy or .npz: integers in mm, or "
        "floats in metres",
    )
    parser.add_argument(
        "--camera-info",
        type=Path,
        metavar="FILE",
        help="the calibration: a ROS YAML file, the keys fx, fy, cx and cy, or a 3 x 3 matrix",
    )
    parser.add_argument(
        "--frame-poses",
        type=Path,
        metavar="FILE",
        help="for the settings workspace_frame and robot_links: a YAML or JSON mapping from each "
        "frame's name to its 4 x 4 pose in the camera's optical frame",
    )


def read_frame(
    args: argparse.Namespace, settings: Settings, output_paths: list[Path | None]
) -> tuple[NDArray[Any], dict[str, Any]]:
    """Return the validated image of `add_frame_options`, and the `Grounder` keywords for its frame.

    Raises ValueError for an invalid input, or if one of `output_paths` would overwrite it.
    """
    from tokag_ros.core.observation import validate_observation
    from tokag_ros.grounding.pictures import read_frame_poses, read_rgb

    check_path_collisions(
        output_paths, [args.image, args.depth, args.camera_info, args.frame_poses]
    )
    rgb = read_rgb(args.image)
    camera, depth_m = _read_geometry(args, settings, (rgb.shape[1], rgb.shape[0]))
    frame_poses = read_frame_poses(args.frame_poses) if args.frame_poses else None
    fields = {"depth_m": depth_m, "camera": camera, "roi": args.roi, "frame_poses": frame_poses}
    validate_observation(rgb, **fields)
    return rgb, fields


def _read_geometry(
    args: argparse.Namespace, settings: Settings, image_size: tuple[int, int]
) -> tuple[Camera | None, NDArray[Any] | None]:
    """Return the camera from --camera-info and the depth [H, W] in metres from --depth.

    `image_size` is (width, height). Raises ValueError if the options do not suit
    `settings.range_source`, or if the image has an EXIF rotation.
    """
    from tokag_ros.grounding.pictures import has_exif_rotation, read_camera_and_depth

    if args.depth and settings.range_source != "depth":
        raise ValueError(
            f"--depth would not be used, because range_source is {settings.range_source}."
        )
    if not args.camera_info:
        if args.depth or settings.range_source == "plane":
            raise ValueError("A 3D position needs a camera calibration: add --camera-info FILE.")
        return None, None
    if has_exif_rotation(args.image):
        raise ValueError(
            f"{args.image} has an EXIF rotation, so the orientation of the calibration is "
            "ambiguous. Save the image without the tag, in the orientation that was calibrated."
        )
    return read_camera_and_depth(args.camera_info, args.depth, image_size, settings)


def format_rows(rows: list[tuple[str, str]]) -> str:
    """Format `rows` as two aligned columns of labels and values."""
    return "\n".join(f"{label:<15}{value}" for label, value in rows)


def format_vector(vector: NDArray[Any]) -> str:
    return f"({', '.join(f'{component:.3f}' for component in vector)})"


def add_grasp_constraint_options(parser: argparse.ArgumentParser) -> None:
    """Add --avoid-part, --approach and --max-approach-angle to `parser`."""
    parser.add_argument(
        "--avoid-part",
        action="append",
        default=[],
        dest="avoid_parts",
        metavar="NAME",
        help="with --grasps, a part that the gripper must leave free; repeatable",
    )
    parser.add_argument(
        "--approach",
        nargs=3,
        type=float,
        metavar=("X", "Y", "Z"),
        help="with --grasps, the direction in which the gripper moves, in the frame of the poses",
    )
    parser.add_argument(
        "--max-approach-angle",
        type=float,
        metavar="RADIANS",
        help="the largest deviation from --approach (default: 0.52, which is 30 degrees)",
    )


def build_settings(
    args: argparse.Namespace, settings_type: type[Settings] | None = None, **command_defaults: Any
) -> Any:
    """Return the settings of `args.preset`, overridden by `command_defaults` and then `args.set`.

    The result is an instance of `settings_type`, which defaults to `Settings`.
    """
    from tokag_ros.core.settings import parse_assignments
    from tokag_ros.grounding import Settings

    settings_type = settings_type or Settings
    overrides = parse_assignments(settings_type, args.set)
    return settings_type.from_preset(**{"preset": args.preset, **command_defaults, **overrides})


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"Expected an integer of at least 1, but got {text!r}.")
    return int(text)


def make_output_path_parser(*suffixes: str) -> Callable[[str], Path]:
    """Return an argparse `type` that accepts a writable file path with one of `suffixes`.

    Checking at parse time reports a mistyped path before the models load.
    """

    def parse_output_path(text: str) -> Path:
        path = Path(text)
        if path.suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text} must end in {' or '.join(suffixes)}.")
        if not path.parent.is_dir():
            raise argparse.ArgumentTypeError(f"The directory {path.parent} does not exist.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise argparse.ArgumentTypeError(f"{text} is not a writable file.")
        return path

    return parse_output_path


def check_path_collisions(output_paths: list[Path | None], input_paths: list[Path | None]) -> None:
    """Raise ValueError if an output resolves to an input or to another output. None is ignored."""
    used_paths = {path.resolve() for path in input_paths if path}
    for path in filter(None, output_paths):
        if path.resolve() in used_paths:
            raise ValueError(f"{path} is already an input or an output. Choose another path.")
        used_paths.add(path.resolve())


class TerminationHandler(contextlib.AbstractContextManager["TerminationHandler"]):
    """Raises KeyboardInterrupt on SIGINT, SIGTERM and SIGHUP until its `with` block ends."""

    def __init__(self) -> None:
        self._is_polling = self._has_received_signal = False
        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # `nohup` sets SIG_IGN.
            signal_numbers.append(signal.SIGHUP)
        self._previous_handlers = {
            number: signal.signal(number, self._handle_signal) for number in signal_numbers
        }

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        # After SIGHUP the terminal is closed, so printing fails with EIO.
        if self._has_received_signal and isinstance(error, OSError) and error.errno == errno.EIO:
            raise KeyboardInterrupt from error

    def enable_polling(self) -> Callable[[], bool]:
        """Stop raising on signals, and return a function that tells whether one has arrived.

        The caller must poll that function, and stop at a safe point once it returns True.
        """
        self._is_polling = True
        return lambda: self._has_received_signal

    def _handle_signal(self, *_: object) -> None:
        self._has_received_signal = True
        if not self._is_polling:
            raise KeyboardInterrupt

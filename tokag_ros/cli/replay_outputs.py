"""The outputs of `tokag replay`: path validation, file writers, and the text and JSON reports."""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokag_ros.cli.options import check_path_collisions

if TYPE_CHECKING:
    from tokag_ros.ros.bags.comparison import Comparison
    from tokag_ros.ros.bags.file_writers import ReplyFileWriter
    from tokag_ros.ros.bags.writers import ReplyWriter
    from tokag_ros.ros.processing import Reply


def check_output_paths(args: argparse.Namespace) -> None:
    """Raise ValueError if writing an output could destroy other data.

    An output must not be or contain an input or another output. An existing output needs
    --overwrite, and an existing directory must contain only files that `tokag replay` wrote.
    """
    from tokag_ros.ros.bags.comparison import contains_only_difference_images
    from tokag_ros.ros.bags.reader import METADATA_FILE_NAME, list_storage_files
    from tokag_ros.ros.bags.writers import contains_only_result_bag

    input_paths = [path for path in (args.bag, args.compare, args.questions) if path]
    for bag_directory in list(filter(Path.is_dir, input_paths)):
        input_paths += [bag_directory / METADATA_FILE_NAME, *list_storage_files(bag_directory)[0]]
    output_paths = _get_output_paths(args)
    check_path_collisions([*output_paths], input_paths)
    for output_path in output_paths:
        if any(output_path.resolve() in path.resolve().parents for path in input_paths):
            raise ValueError(f"{output_path} contains input files. Choose another path.")
    for outer_path, inner_path in itertools.permutations(output_paths, 2):
        if outer_path.resolve() in inner_path.resolve().parents:
            raise ValueError(
                f"The output {inner_path} is inside the output {outer_path}. Choose another path."
            )
    for path in find_existing_outputs(args):
        if not args.overwrite:
            raise ValueError(f"{path} exists. Choose another path, or add --overwrite.")
    if args.out and args.out.exists():
        _check_replaceable_directory(args.out, contains_only_result_bag, "a bag")
    if args.differences and args.differences.exists():
        _check_replaceable_directory(args.differences, contains_only_difference_images, "images")
    for directory, writer_class in _list_file_writers(args):
        if directory.exists():
            _check_replaceable_directory(directory, writer_class.contains_only_own_files, "files")


def find_existing_outputs(args: argparse.Namespace) -> list[Path]:
    return [path for path in _get_output_paths(args) if path.exists()]


def build_writer_factories(
    args: argparse.Namespace, frames_per_s: float, comparison: Comparison | None
) -> dict[Path, Callable[[Path], ReplyWriter]]:
    """Map each requested output path to a function that opens its writer at a staging path."""
    from tokag_ros.ros.bags.comparison import DifferenceImageWriter
    from tokag_ros.ros.bags.writers import OverlayVideoWriter, ResultBagWriter

    factories: dict[Path, Callable[[Path], ReplyWriter]] = dict(_list_file_writers(args))
    if args.out:
        factories[args.out] = ResultBagWriter
    if args.video:
        factories[args.video] = functools.partial(OverlayVideoWriter, frames_per_s=frames_per_s)
    if comparison:
        factories[args.differences] = functools.partial(
            DifferenceImageWriter, comparison=comparison
        )
    return factories


def _get_output_paths(args: argparse.Namespace) -> list[Path]:
    paths = args.out, args.video, args.explain, args.export, args.differences
    return [path for path in paths if path]


def _list_file_writers(args: argparse.Namespace) -> list[tuple[Path, type[ReplyFileWriter]]]:
    from tokag_ros.ros.bags.file_writers import ExplanationWriter, FrameWriter

    writers = (args.explain, ExplanationWriter), (args.export, FrameWriter)
    return [(directory, writer_class) for directory, writer_class in writers if directory]


def _check_replaceable_directory(
    directory: Path, contains_only_replay_output: Callable[[Path], bool], content_description: str
) -> None:
    """Raise ValueError if `directory` contains other files or is a mount point."""
    if not (directory.is_dir() and contains_only_replay_output(directory)):
        raise ValueError(
            f"{directory} is not just {content_description} that tokag replay wrote, so "
            "--overwrite will not replace it."
        )
    if directory.resolve().is_mount():
        raise ValueError(
            f"{directory} is a mount point and cannot be replaced. Name a new directory inside it."
        )


def serialize_reply(reply: Reply) -> dict[str, Any]:
    """Return the result's JSON fields, with the image stamp, the query and the pose frame."""
    from tokag_ros.ros.conversions.entries import build_query_fields

    assert reply.frame and reply.request
    return {
        "stamp_ns": reply.frame.stamp_ns,
        **build_query_fields(reply.request),
        "frame_id": reply.pose_frame_id,
        "followed": reply.is_followed,
        **reply.result.as_json(),
    }


def format_reply(index: int, fields: dict[str, Any]) -> str:
    """Format `fields` from `serialize_reply` as one line, after the frame or request `index`."""
    columns = [f"{index:6d}", _format_stamp_and_query(fields), fields["status"]]
    if "objects" in fields:
        columns.append(f"objects {len(fields['objects'])}")
    if fields.get("pixel"):
        columns.append("pixel {} {}".format(*fields["pixel"]))
    if fields.get("position"):
        columns.append(
            "position {:.3f} {:.3f} {:.3f} m in {}".format(*fields["position"], fields["frame_id"])
        )
    if fields.get("grasps"):
        columns.append(f"grasps {len(fields['grasps'])}")
    return "  ".join(filter(None, [*columns, fields["message"], fields.get("why_no_grasp")]))


def serialize_comparison(comparison: Comparison, image_directory: Path) -> dict[str, Any]:
    """Return the JSON report of `comparison`, whose difference images are in `image_directory`."""
    from tokag_ros.ros.conversions.entries import build_query_fields

    changed_settings = list(comparison.changed_settings)
    return {
        "agrees": comparison.matches_baseline,
        "compared": comparison.compared_count,
        "differences": [
            {
                "stamp_ns": difference.stamp_ns,
                **build_query_fields(difference.request),
                "changes": difference.changes,
                "picture": difference.image_name and str(image_directory / difference.image_name),
            }
            for difference in comparison.differences
        ],
        "only_now": comparison.unmatched_reply_count,
        "only_in_baseline": comparison.unmatched_baseline_count,
        "changed_settings": changed_settings if comparison.has_baseline_settings else None,
    }


def format_comparison(report: dict[str, Any]) -> str:
    """Format `report` from `serialize_comparison`. The last line starts with AGREES or DIFFERS."""
    lines = [""]
    for difference in report["differences"]:
        lines.append(f"{_format_stamp_and_query(difference)}: {'; '.join(difference['changes'])}")
        if difference["picture"]:
            lines.append(f"  {difference['picture']}")
    if report["changed_settings"] is None:
        lines.append("The baseline does not record its settings.")
    elif report["changed_settings"]:
        lines.append("Changed since the baseline:")
        lines += [f"  {change}" for change in report["changed_settings"]]
    elif report["compared"]:
        lines.append("The settings, the models and the version are the baseline's.")
    if report["only_now"] or report["only_in_baseline"]:
        lines.append(
            f"Unmatched results: {report['only_now']} in this run, and "
            f"{report['only_in_baseline']} in the baseline. Use the same bag, queries and --every "
            "as for the baseline."
        )
    verdict = "AGREES" if report["agrees"] else "DIFFERS"
    counts = f"{len(report['differences'])} of {report['compared']} compared results changed"
    return "\n".join([*lines, f"{verdict}: {counts}."])


def _format_stamp_and_query(fields: dict[str, Any]) -> str:
    from tokag_ros.ros.conversions.entries import format_query

    return f"{fields['stamp_ns'] / 1e9:.3f}  {format_query(fields)}"

"""`tokag ground` runs one query on one image file."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from tokag_ros.cli.options import (
    add_frame_options,
    add_grasp_constraint_options,
    add_query_options,
    add_settings_options,
    build_settings,
    format_rows,
    format_vector,
    make_output_path_parser,
    parse_positive_int,
    read_frame,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tokag_ros.grounding import Result

_parse_image_output_path = make_output_path_parser(".png", ".jpg", ".jpeg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_frame_options(parser)
    add_query_options(parser)
    parser.add_argument(
        "--grasps",
        type=parse_positive_int,
        default=0,
        metavar="N",
        help="also find up to N grasps for a parallel gripper; needs --depth",
    )
    add_grasp_constraint_options(parser)
    add_output_options(parser)
    parser.add_argument(
        "--explain",
        type=_parse_image_output_path,
        metavar="OUT.png",
        help="draw the masks, the result, and each answer token with its attention map and score",
    )
    add_settings_options(parser)


def add_output_options(parser: argparse.ArgumentParser) -> None:
    """Add --heatmap and --overlay to `parser`."""
    parser.add_argument(
        "--heatmap",
        type=make_output_path_parser(".npy"),
        metavar="OUT.npy",
        help="write the heatmap as float32 [height, width]",
    )
    parser.add_argument(
        "--overlay",
        type=_parse_image_output_path,
        metavar="OUT.png",
        help="draw the result on the image",
    )


def run(args: argparse.Namespace) -> int:
    """Print the result, and return 1 if its status is not OK or no requested grasp is feasible."""
    settings = build_settings(args)  # An invalid setting is reported before the slow imports.

    from tokag_ros.core.request import Query
    from tokag_ros.grounding import Grounder, Status
    from tokag_ros.grounding.drawing import explain
    from tokag_ros.grounding.pictures import write_rgb

    # All inputs are validated before the models load.
    names = ("parts", "grasps", "avoid_parts", "approach", "max_approach_angle")
    query_fields = {name: getattr(args, name) for name in names}
    Query.parse(args.action, args.object, **query_fields)
    if args.grasps and not args.depth:
        raise ValueError("--grasps needs depth: add --depth FILE and --camera-info FILE.")
    rgb, observation_fields = read_frame(args, settings, [args.heatmap, args.overlay, args.explain])

    grounder = Grounder(settings)
    print(grounder.description, file=sys.stderr)
    result = grounder.ground(rgb, args.action, args.object, **query_fields, **observation_fields)
    title = f"{args.action}, {args.object}"
    write_outputs(args, rgb, result, title)
    if args.explain:
        write_rgb(args.explain, explain(rgb, result, title, observation_fields["depth_m"]))
    print(json.dumps(result.as_json()) if args.json else format_result(result))
    return 0 if result.status is Status.OK and not result.why_no_grasp else 1


def format_result(result: Result) -> str:
    """Format `result` as two aligned columns of labels and values."""
    rows = [("status", f"{result.status.name}  {result.message}".strip())]
    if result.answer:
        rows.append(("answer", " ".join(result.answer.split())))
    if result.token:
        rows.append(("token", f"{result.token!r} (number {result.token_index})"))
    for rank, region in enumerate(result.regions, 1):
        subject = f"{region.part} of instance" if region.part else "instance"
        peak = f"pixel {region.pixel}, confidence {region.confidence:.2f}"
        rows.append((f"region {rank}", f"{subject} {region.instance}, {peak}"))
        if pose := region.pose:
            position = f"{format_vector(pose.position_m)} m, from the {pose.position_source}"
            orientation_source = pose.orientation_source.replace("_", " ")
            orientation = (
                f"{format_vector(pose.quaternion_xyzw)} xyzw, from the {orientation_source}"
            )
            rows += [
                ("  position", position),
                ("  orientation", orientation),
                ("  extent", f"{format_vector(pose.extent_m)} m"),
            ]
    for rank, grasp in enumerate(result.grasps, 1):
        rows += [
            (f"grasp {rank}", f"width {grasp.width_m:.3f} m, score {grasp.score:.2f}"),
            ("  position", f"{format_vector(grasp.position_m)} m"),
            ("  orientation", f"{format_vector(grasp.quaternion_xyzw)} xyzw"),
        ]
    if result.why_no_grasp:
        rows.append(("no grasp", result.why_no_grasp))
    for region in result.regions[1:]:
        if region.grasps or region.why_no_grasp:
            summary = region.why_no_grasp or f"{len(region.grasps)} grasps, which --json lists"
            rows.append((f"instance {region.instance}", summary))
    if opening := result.opening:
        size = f"radius {opening.radius_m:.3f} m, rim height {opening.rim_height_m:.3f} m"
        rows.append(("opening", f"centre {format_vector(opening.center_m)} m, {size}"))
    if articulation := result.articulation:
        rows.append(("articulation", f"{articulation.type}  {articulation.why_unknown}".strip()))
        rows.append(("  direction", format_vector(articulation.direction)))
        if articulation.axis is not None and articulation.origin_m is not None:
            rows.append(("  axis", format_vector(articulation.axis)))
            rows.append(("  origin", f"{format_vector(articulation.origin_m)} m"))
    if "total" in result.timings:
        rows.append(("time", f"{result.timings['total']:.2f} s"))
    return format_rows(rows)


def write_outputs(args: argparse.Namespace, rgb: NDArray[Any], result: Result, title: str) -> None:
    """Write the output files of --heatmap and --overlay."""
    import numpy as np

    from tokag_ros.core.atomic_write import write_atomically
    from tokag_ros.grounding.drawing import overlay
    from tokag_ros.grounding.pictures import write_rgb

    if args.heatmap:
        # A result without a heatmap writes zeros, so that no stale file from an earlier run stays.
        heatmap = np.zeros(rgb.shape[:2], np.float32) if result.heatmap is None else result.heatmap
        with write_atomically(args.heatmap) as staged_path, staged_path.open("wb") as file:
            np.save(file, heatmap)
    if args.overlay:
        write_rgb(args.overlay, overlay(rgb, result, title))

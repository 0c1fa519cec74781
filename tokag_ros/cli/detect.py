"""`tokag detect` lists the objects in one image file."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING

from tokag_ros.cli.options import (
    add_frame_options,
    add_roi_option,
    add_settings_options,
    build_settings,
    format_rows,
    format_vector,
    make_output_path_parser,
    parse_positive_int,
    read_frame,
)

if TYPE_CHECKING:
    from tokag_ros.core.object_list import ObjectList


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_frame_options(parser)
    parser.add_argument(
        "--object",
        action="append",
        default=[],
        dest="names",
        metavar="NAME",
        help="list the objects with this name; repeatable. Without it, every object on the "
        "supporting surface is listed, which needs --depth",
    )
    add_roi_option(parser)
    parser.add_argument(
        "--grasps",
        type=parse_positive_int,
        default=0,
        metavar="N",
        help="also find up to N grasps on each object; needs --depth",
    )
    parser.add_argument(
        "--masks",
        type=make_output_path_parser(".npy"),
        metavar="OUT.npy",
        help="write the masks as bool [objects, height, width]",
    )
    parser.add_argument(
        "--overlay",
        type=make_output_path_parser(".png", ".jpg", ".jpeg"),
        metavar="OUT.png",
        help="draw the objects and the surface on the image",
    )
    add_settings_options(parser)


def run(args: argparse.Namespace) -> int:
    """Print the objects, and return 1 if the status is not OK."""
    settings = build_settings(args)  # An invalid setting is reported before the slow imports.

    import numpy as np

    from tokag_ros.core.atomic_write import write_atomically
    from tokag_ros.core.request import ObjectQuery
    from tokag_ros.grounding import Grounder, Status
    from tokag_ros.grounding.drawing import draw_objects
    from tokag_ros.grounding.pictures import write_rgb

    # All inputs are validated before the models load.
    ObjectQuery.parse(args.names, args.grasps)
    if not args.depth and (args.grasps or not args.names):
        subject = "--grasps" if args.grasps else "Listing without --object"
        raise ValueError(f"{subject} needs depth: add --depth FILE and --camera-info FILE.")
    rgb, observation_fields = read_frame(args, settings, [args.masks, args.overlay])

    grounder = Grounder(settings)
    print(grounder.description, file=sys.stderr)
    objects = grounder.detect_objects(rgb, args.names, grasps=args.grasps, **observation_fields)
    if args.masks:
        masks = np.array([item.mask for item in objects], bool).reshape(-1, *rgb.shape[:2])
        with write_atomically(args.masks) as staged_path, staged_path.open("wb") as file:
            np.save(file, masks)
    if args.overlay:
        write_rgb(args.overlay, draw_objects(rgb, objects, ", ".join(["detect", *args.names])))
    print(json.dumps(objects.as_json()) if args.json else _format_objects(objects))
    return 0 if objects.status is Status.OK else 1


def _format_objects(objects: ObjectList) -> str:
    rows = [("status", f"{objects.status.name}  {objects.message}".strip())]
    if surface := objects.surface:
        rows.append(("surface", f"plane {format_vector(surface.plane)}"))
    for rank, item in enumerate(objects, 1):
        summary = f"score {item.score:.2f}, roi {' '.join(map(str, item.roi))}"
        rows.append((f"object {rank}", f"{item.label}, {summary}" if item.label else summary))
        if box := item.box:
            rows.append(("  position", f"{format_vector(box.position_m)} m"))
            rows.append(("  extent", f"{format_vector(box.extent_m)} m"))
        for grasp_rank, grasp in enumerate(item.grasps, 1):
            position, orientation = map(format_vector, (grasp.position_m, grasp.quaternion_xyzw))
            pose = f"{position} m, {orientation} xyzw"
            rows.append((f"  grasp {grasp_rank}", f"{pose}, width {grasp.width_m:.3f} m"))
        if item.why_no_grasp:
            rows.append(("  no grasp", item.why_no_grasp))
    if "total" in objects.timings:
        rows.append(("time", f"{objects.timings['total']:.2f} s"))
    return format_rows(rows)

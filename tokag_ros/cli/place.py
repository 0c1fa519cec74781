"""`tokag place` finds where to put an object down, in one image file."""

from __future__ import annotations

import argparse
import json
import sys

from tokag_ros.cli.ground import add_output_options, format_result, write_outputs
from tokag_ros.cli.options import (
    add_frame_options,
    add_roi_option,
    add_settings_options,
    build_settings,
    read_frame,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_frame_options(parser)
    parser.add_argument(
        "--location", required=True, help='such as "on the table" or "left of the bowl"'
    )
    parser.add_argument(
        "--radius",
        type=float,
        default=0.05,
        metavar="METRES",
        help="the radius that must be clear around a pose; needs --depth (default: %(default)s)",
    )
    add_roi_option(parser)
    add_output_options(parser)
    add_settings_options(parser)


def run(args: argparse.Namespace) -> int:
    """Print the result, and return 1 if its status is not OK."""
    settings = build_settings(args)  # An invalid setting is reported before the slow imports.

    from tokag_ros.core.request import PlacementQuery
    from tokag_ros.grounding import Grounder, Status
    from tokag_ros.grounding.teaching import list_taught_names
    from tokag_ros.pipeline.placement import parse_placement

    # All inputs are validated before the models load.
    query = PlacementQuery.parse(args.location, args.radius)
    parse_placement(query.location, list_taught_names(settings))
    rgb, observation_fields = read_frame(args, settings, [args.heatmap, args.overlay])

    grounder = Grounder(settings)
    print(grounder.description, file=sys.stderr)
    result = grounder.find_placement(rgb, args.location, radius_m=args.radius, **observation_fields)
    write_outputs(args, rgb, result, f"place, {args.location}")
    print(json.dumps(result.as_json()) if args.json else format_result(result))
    return 0 if result.status is Status.OK else 1

"""`tokag demo` runs the node on a sample RGB-D frame, with one request and one tracking goal."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokag_ros.cli.options import TerminationHandler, add_settings_options, build_settings

if TYPE_CHECKING:
    from tokag_ros.ros.demo.client import DemoResult

# The keys of the report that are printed as text, each with its format string.
_TEXT_FORMATS = {
    **dict.fromkeys(["action", "object", "status", "message", "answer", "token"], "{}"),
    "pixel": "{0[0]} {0[1]}",
    "position": "{0[0]:.3f} {0[1]:.3f} {0[2]:.3f} m",
    "orientation": "{0[0]:.3f} {0[1]:.3f} {0[2]:.3f} {0[3]:.3f} (x y z w)",
    "frame_id": "{}",
    "overlay": "{}",
    "following": "a pose in {0[posed]} of {0[frames]} frames of a rotating camera, "
    "with a median drift of {0[drift]:.3f} m",
    "animation": "{}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("tokag_demo"),
        metavar="DIRECTORY",
        help="write overlay.png and following.webp here (default: %(default)s)",
    )
    parser.add_argument("--action", default="sit on", help="the action (default: %(default)s)")
    parser.add_argument("--object", default="motorcycle", help="the object (default: %(default)s)")
    add_settings_options(parser, default_preset="cpu")


def run(args: argparse.Namespace) -> int:
    """Print the service's result and the tracking drift, and return 1 if the status is not OK."""
    from tokag_ros.core.request import Query
    from tokag_ros.core.settings import NodeSettings, parse_assignments
    from tokag_ros.ros.demo.client import run_demo
    from tokag_ros.ros.demo.sample import CREDIT

    # All inputs are validated before the models are downloaded.
    build_settings(args, NodeSettings)
    Query.parse(args.action, args.object)
    args.out.mkdir(parents=True, exist_ok=True)

    print(f"Starting the node. The sample image: {CREDIT}", file=sys.stderr)
    overrides = parse_assignments(NodeSettings, args.set)
    # The demo has no lifecycle manager that would activate the node.
    parameters = {"preset": args.preset, **overrides, "autostart": True}
    node_command = [sys.executable, "-m", "tokag_ros.cli.node"]
    with TerminationHandler():  # An unhandled signal would leave the node's process running.
        demo_result = run_demo(node_command, parameters, args.action, args.object)
    report = _build_report(demo_result) | _write_overlays(demo_result, args.out)
    print(json.dumps(report) if args.json else _format_report(report))
    return 0 if report["status"] == "OK" else 1


def _build_report(demo_result: DemoResult) -> dict[str, Any]:
    """Return the result's JSON fields, with the query, the pose and the tracking statistics."""
    from tokag_ros.ros.conversions.messages import parse_affordance

    affordance, tracking_report = demo_result.affordance, None
    if finite_drifts_m := list(filter(math.isfinite, demo_result.drifts_m)):
        tracking_report = {
            "posed": len(finite_drifts_m),
            "frames": len(demo_result.drifts_m),
            "drift": statistics.median(finite_drifts_m),
        }
    fields = parse_affordance(affordance).as_json()
    return {
        "action": affordance.action,
        "object": affordance.object,
        **fields,
        "orientation": fields["regions"][0]["orientation"] if fields["regions"] else None,
        "frame_id": affordance.pose.header.frame_id,
        "following": tracking_report,
    }


def _write_overlays(demo_result: DemoResult, directory: Path) -> dict[str, str | None]:
    """Write the first overlay as an image and the rest as an animation, and return their paths."""
    from tokag_ros.grounding.pictures import write_animation, write_rgb
    from tokag_ros.ros.demo.client import FRAME_PERIOD_S

    paths: dict[str, str | None] = {"overlay": None, "animation": None}
    if overlays := demo_result.overlays:
        write_rgb(path := directory / "overlay.png", overlays[0])
        paths["overlay"] = str(path)
    if overlays[1:]:
        write_animation(path := directory / "following.webp", overlays[1:], FRAME_PERIOD_S)
        paths["animation"] = str(path)
    return paths


def _format_report(report: dict[str, Any]) -> str:
    return "\n".join(
        f"{key:12}{text_format.format(report[key])}"
        for key, text_format in _TEXT_FORMATS.items()
        if report[key]
    )

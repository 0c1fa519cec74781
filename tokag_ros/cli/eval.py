"""`tokag eval` scores one or more variants of the settings on a labelled dataset."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from tokag_ros.cli.options import (
    add_settings_options,
    build_settings,
    check_path_collisions,
    make_output_path_parser,
    parse_positive_int,
)

_MAX_GRID_SIZE_PX = 2048
_IMAGE_ONLY_OPTIONS = (
    "vary",
    "parts",
    "examples",
    "click",
    "limit",
    "camera_info",
    "records",
    "gallery",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset",
        type=Path,
        metavar="DATASET",
        help="an index.csv, a directory in AGD20K's layout, or labelled .mp4 clips for tracking",
    )
    add_settings_options(parser)
    parser.add_argument(
        "--vary",
        action="append",
        nargs="+",
        default=[],
        metavar="NAME=VALUE",
        help="also evaluate a variant with these overrides; repeatable, with one variant for each",
    )
    parser.add_argument(
        "--parts", action="store_true", help="include the index's `part` column in each query"
    )
    parser.add_argument(
        "--examples",
        type=parse_positive_int,
        metavar="N",
        help="before each case, teach up to N other images with the same action and object",
    )
    parser.add_argument(
        "--click", action="store_true", help="teach each example by one point instead of its mask"
    )
    parser.add_argument(
        "--limit", type=parse_positive_int, metavar="N", help="evaluate only the first N cases"
    )
    parser.add_argument(
        "--grid",
        type=parse_positive_int,
        default=224,
        metavar="N",
        help="compute KLD, SIM and NSS on N x N maps (default: %(default)s)",
    )
    parser.add_argument(
        "--camera-info", type=Path, metavar="YAML", help="the calibration for the `depth` column"
    )
    parser.add_argument(
        "--records",
        type=make_output_path_parser(".jsonl"),
        metavar="OUT.jsonl",
        help="write one JSON line for each case and variant",
    )
    parser.add_argument(
        "--gallery",
        type=make_output_path_parser(".html"),
        metavar="OUT.html",
        help="write an HTML page of the best and worst cases",
    )
    parser.add_argument(
        "--precision",
        type=float,
        default=0.85,
        metavar="P",
        help="print the lowest min_confidence at which this fraction of the accepted peaks is on "
        "the part (default: %(default)s)",
    )
    parser.add_argument(
        "--list",
        choices=("unnamed", "named"),
        help="score the listing of each image's objects against the `object_mask` column, without "
        "names or with those of the `object` column",
    )
    parser.add_argument(
        "--fresh", action="store_true", help="ignore cached results and run every case again"
    )


def run(args: argparse.Namespace) -> int:
    from tokag_ros.evaluation import clips

    if args.list:
        _evaluate_listing(args)
    elif clips.is_clip_dataset(args.dataset):
        _evaluate_clips(args)
    else:
        _evaluate_images(args)
    return 0


def _evaluate_images(args: argparse.Namespace) -> None:
    """Evaluate grounding on the images of `args.dataset`, write the outputs and print a report."""
    from tokag_ros.core.atomic_write import write_atomically
    from tokag_ros.evaluation.datasets import assign_examples, load_cases
    from tokag_ros.evaluation.gallery import render_gallery
    from tokag_ros.evaluation.metrics import EvaluationProtocol
    from tokag_ros.evaluation.report import build_report, format_report
    from tokag_ros.evaluation.runner import evaluate_variants

    if args.grid > _MAX_GRID_SIZE_PX:
        raise ValueError(f"--grid is {args.grid}, but the maximum is {_MAX_GRID_SIZE_PX}.")
    if not 0 < args.precision <= 1:
        raise ValueError(f"--precision is {args.precision:g}, but must be above 0 and at most 1.")
    variant_overrides: list[list[str]] = [[], *args.vary]  # The baseline has no overrides.
    settings_by_variant = {
        " ".join(overrides): build_settings(
            argparse.Namespace(preset=args.preset, set=[*args.set, *overrides]),
            # In bfloat16, draft tokens from earlier answers could make results depend on order.
            draft_from_history=False,
        )
        for overrides in variant_overrides
    }
    variants = list(settings_by_variant.values())
    check_path_collisions([args.records, args.gallery], [args.dataset, args.camera_info])
    cases = load_cases(args.dataset, limit=args.limit, require_parts=args.parts)
    if args.examples:
        if any(settings.examples for settings in variants):
            raise ValueError(
                "--examples teaches from the dataset, so the setting `examples` must be empty."
            )
        cases = assign_examples(cases, args.examples)
    elif args.click:
        raise ValueError("--click needs --examples N.")
    protocol = EvaluationProtocol(
        grid_size=args.grid,
        use_part_names=args.parts,
        calibration_path=args.camera_info,
        target_precision=args.precision,
        teach_by_click=args.click,
    )
    try:
        record_lists = evaluate_variants(cases, variants, protocol, ignore_cache=args.fresh)
    except KeyboardInterrupt:
        print("The completed cases are cached. Run the command again to resume.", file=sys.stderr)
        raise
    records_by_variant = dict(zip(settings_by_variant, record_lists, strict=True))

    if args.records:
        with (
            write_atomically(args.records) as staged_path,
            staged_path.open("w", encoding="utf-8") as file,
        ):
            for variant_name, records in records_by_variant.items():
                for case, record in zip(cases, records, strict=True):
                    fields = {"variant": variant_name, **case.as_json(), **record.as_json()}
                    print(json.dumps(fields), file=file)
    if args.gallery:
        with write_atomically(args.gallery) as staged_path:
            staged_path.write_text(render_gallery(cases, records_by_variant), encoding="utf-8")
    report = build_report(cases, records_by_variant, settings_by_variant, protocol)
    print(json.dumps(report) if args.json else format_report(report))


def _evaluate_clips(args: argparse.Namespace) -> None:
    """Evaluate tracking on the video clips of `args.dataset`, and print a report."""
    from tokag_ros.evaluation import clips
    from tokag_ros.grounding import Grounder

    _reject_image_options(args, "clips")
    create_tracker = Grounder(build_settings(args)).follow
    report = clips.evaluate_tracker(args.dataset, create_tracker)
    print(json.dumps(report) if args.json else clips.format_report(report))


def _evaluate_listing(args: argparse.Namespace) -> None:
    """Evaluate `Grounder.detect_objects` on the images of `args.dataset`, and print a report."""
    from tokag_ros.evaluation import listing
    from tokag_ros.evaluation.datasets import load_cases
    from tokag_ros.grounding import Grounder

    _reject_image_options(args, "--list")
    settings, use_names = build_settings(args), args.list == "named"
    frames = listing.group_cases_by_frame(load_cases(args.dataset), use_names)
    detect_objects = Grounder(settings).detect_objects
    report = listing.evaluate_listing(frames, detect_objects, settings, use_names)
    print(json.dumps(report) if args.json else listing.format_report(report))


def _reject_image_options(args: argparse.Namespace, mode: str) -> None:
    for name in _IMAGE_ONLY_OPTIONS:
        if getattr(args, name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {mode}.")

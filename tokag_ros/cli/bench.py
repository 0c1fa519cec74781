"""`tokag bench` measures the latency of the presets and of the paper's procedure."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from tokag_ros.cli.options import add_set_and_json_options, parse_positive_int

CASES = {
    "authors": "the authors' procedure: eager generate, then a second forward pass",
    "generate": "transformers' generate with SDPA, which returns no attention",
    "paper-no-draft": "paper, new frame, new query",
    "paper-real-passes": "paper, new frame, new query, with the forward passes of a real answer",
    "paper": "paper, new frame, repeated query",
    "paper-same-frame": "paper, same frame, another repeated query",
    "paper-first-token": "paper, new frame, token_selection=first",
    "paper-3-prompts": "paper, new frame, three repeated prompts",
    "default": "default with a pose, new frame, new query",
    "default-real-passes": "default with a pose, new query, with a real answer's forward passes",
    "default-again": "default with a pose, new frame, repeated query",
    "cpu": "cpu, new frame, one instance, repeated query",
    "cpu-2-instances": "cpu, new frame, two instances, repeated query",
    "cpu-new-question": "cpu, new frame, one instance, new query",
    "follow": "tracking a cup's handle for one frame, without depth",
    "teach": "cpu, teaching a cup's handle by a click",
    "cpu-taught": "cpu, new frame, a taught part",
    "cpu-taught-1000": "cpu, new frame, a taught part, 1,000 stored examples",
    "cpu-start": "cpu, from process start until the models are loaded",
}
# A model with random weights runs for its latency, and a stub replaces its output. The keys are
# the names of the model settings.
_STUB_NOTES = {
    "vlm": "The random VLM's answer is replaced by a handle, with a rim as the second candidate.",
    "segmenter": "The random segmenter's map is replaced by a 200-pixel box.",
    "outliner": "The random instance segmenter's mask is replaced by the bounding box.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--repeats",
        type=parse_positive_int,
        default=3,
        metavar="N",
        help="calls for each case (default: %(default)s); on a CPU, the case authors runs once",
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=CASES,
        default=list(CASES),
        metavar="CASE",
        help="run only these cases: "
        + "; ".join(f"{name} ({text})" for name, text in CASES.items()),
    )
    parser.add_argument(
        "--profile", type=Path, metavar="FILE", help="also write a profile of each preset's cases"
    )
    add_set_and_json_options(parser)


def run(args: argparse.Namespace) -> int:
    from tokag_ros.core.settings import parse_assignments
    from tokag_ros.grounding import Settings

    overrides = parse_assignments(Settings, args.set)
    if "preset" in overrides:
        raise ValueError(
            "--set cannot change the preset, because each case has its own. Use --cases."
        )

    from tokag_ros.evaluation.bench.benchmark import Benchmark

    row_stream = sys.stderr if args.json else sys.stdout
    print("Preparing the models. On a CPU, each case takes minutes.", file=sys.stderr)

    def print_row(row: dict[str, Any]) -> None:
        print(_format_row(row), file=row_stream, flush=True)

    with args.profile.open("w") if args.profile else contextlib.nullcontext() as profile_file:
        report = Benchmark(overrides, args.cases, args.repeats, print_row, profile_file).run()
    print(json.dumps(report) if args.json else _format_summary(report))
    return 0


def _format_row(row: dict[str, Any]) -> str:
    """Format one case as its description, its measurements and its stage durations."""
    columns = [f"{row['seconds']:.3f} s"]
    for reference in ("authors", "generate"):
        if speedup := row[f"vs_{reference}"]:
            columns.append(f"{speedup:.1f}x {reference}")
    columns.append(f"{row['peak_memory_gb']:.2f} GB")
    if row["tokens"]:
        columns.append(f"{row['drafted']} of {row['tokens']} tokens drafted")
    if row["has_pose"]:
        columns.append("with a pose")
    if not row["same_tokens"]:
        columns.append("tokens differ from the first case's")
    stages = ", ".join(f"{name} {seconds:.3f}" for name, seconds in row["stages"].items())
    return "\n    ".join(filter(None, [CASES[row["case"]], ", ".join(columns), stages]))


def _format_summary(report: dict[str, Any]) -> str:
    lines = [f"\nMedians of {report['repeats']} on {report['hardware']}."]
    if report["cpu_preset"]:
        lines.append(f"The cpu preset is {report['cpu_preset']}.")
    if "dtype" in report:
        lines.append(
            f"The paper's models ran in {report['dtype']}, and take "
            f"{report['weights_on_disk_gb']:.2f} GB on disk."
        )
    if random_models := report["random_weights"]:
        lines.append(f"RANDOM full-size weights, valid only for speed: {', '.join(random_models)}.")
        lines += [_STUB_NOTES[name] for name in random_models if name in _STUB_NOTES]
    if report.get("floor_s"):
        lines.append(
            f"Lower bound for `paper`, new frame: {report['floor_s']:.3f} s, the VLM's linear "
            f"layers at a measured peak of {report['matrix_tflops']:.3f} TFLOP/s."
        )
    return "\n".join(lines)

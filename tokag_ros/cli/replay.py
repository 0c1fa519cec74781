"""`tokag replay` runs a bag's recorded requests again, or runs new queries on its frames."""

from __future__ import annotations

import argparse
import json
import secrets
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokag_ros.cli import options, replay_outputs

if TYPE_CHECKING:
    from tokag_ros.ros.bags.comparison import Comparison
    from tokag_ros.ros.bags.reader import Bag
    from tokag_ros.ros.bags.replay import CameraReplay, RequestReplay
    from tokag_ros.ros.bags.writers import StagedOutputs
    from tokag_ros.ros.processing import Reply, Request

# Without draft tokens from earlier answers, a frame's result is independent of earlier frames.
_DEFAULT_OVERRIDES = {"draft_from_history": False}
# The tf timeout is longer than the node's default, because no client waits for an offline result.
_TRANSFORM_TIMEOUT_S = 1.0
# Each --NAME-tolerance option has (default, unit). The order is that of the fields of Tolerances.
_TOLERANCE_OPTIONS = {
    "position_tolerance": (0.01, "METRES"),
    "angle_tolerance": (10.0, "DEGREES"),
    "pixel_tolerance": (10.0, "PIXELS"),
    "score_tolerance": (0.1, "DIFFERENCE"),
}
# The flags that each query option needs one of.
_REQUIRED_FLAGS = {
    "roi": ("--action", "--detect", "--location"),
    "grasps": ("--action", "--detect"),
    "radius": ("--location",),
    **dict.fromkeys(("parts", "avoid_parts", "approach", "max_approach_angle"), ("--action",)),
}
_TOPIC_OPTIONS = ("image_topic", "depth_topic", "camera_info_topic")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without a query, the bag's recorded requests are run again."
    parser.add_argument(
        "bag", type=Path, metavar="BAG", help="a bag directory, or an .mcap or .db3 file"
    )
    options.add_query_options(parser, required=False)
    parser.add_argument(
        "--grasps", type=options.parse_positive_int, metavar="N", help="also find up to N grasps"
    )
    options.add_grasp_constraint_options(parser)
    parser.add_argument(
        "--detect",
        nargs="*",
        metavar="NAME",
        help="list the objects with these names, or without names all on the supporting surface",
    )
    parser.add_argument(
        "--location", metavar="PHRASE", help='find free space, such as "left of the bowl"'
    )
    parser.add_argument(
        "--radius",
        type=float,
        metavar="METRES",
        help="the free radius for --location (default: 0.05)",
    )
    parser.add_argument(
        "--questions", type=Path, metavar="YAML", help="a list of queries of any kind"
    )
    parser.add_argument(
        "--every", type=options.parse_positive_int, metavar="N", help="use every Nth frame"
    )
    parser.add_argument(
        "--follow", action="store_true", help="ground once, then track that part of that instance"
    )
    for name in _TOPIC_OPTIONS:
        parser.add_argument(
            _format_flag(name), metavar="TOPIC", help="default: detected from the bag"
        )
    parser.add_argument("--out", type=Path, metavar="BAG", help="write the results as a bag")
    parser.add_argument(
        "--video",
        type=options.make_output_path_parser(".mp4"),
        metavar="OUT.mp4",
        help="write the overlays as a video",
    )
    parser.add_argument(
        "--explain", type=Path, metavar="DIRECTORY", help="draw the stages of each result"
    )
    parser.add_argument(
        "--export",
        type=Path,
        metavar="DIRECTORY",
        help="write each result's image, depth, calibration and query as files",
    )
    parser.add_argument(
        "--compare",
        type=Path,
        metavar="BASELINE",
        help="compare the results with an earlier --out, and exit with 1 if they differ",
    )
    for name, (default, unit) in _TOLERANCE_OPTIONS.items():
        parser.add_argument(
            _format_flag(name), type=_parse_tolerance, metavar=unit, help=f"default: {default:g}"
        )
    parser.add_argument(
        "--differences",
        type=Path,
        metavar="DIRECTORY",
        help="write the baseline and current overlays of each difference here (default: a new "
        "temporary directory)",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace earlier results at the output paths",
    )
    parser.add_argument(
        "--preset",
        metavar="NAME",
        help="the preset: default, paper or cpu (default: the recorded settings for recorded "
        "requests, otherwise the preset default)",
    )
    options.add_set_and_json_options(parser)


def run(args: argparse.Namespace) -> int:
    """Replay the bag, and return 1 if the results differ from the --compare baseline."""
    from tokag_ros.core.settings import FrameSettings, parse_assignments

    # Invalid settings and queries are reported before the slow imports.
    overrides = _DEFAULT_OVERRIDES | parse_assignments(FrameSettings, args.set)
    requests = _parse_requests(args)

    from tokag_ros.grounding import Cancelled, Grounder
    from tokag_ros.ros.bags.reader import Bag
    from tokag_ros.ros.bags.writers import StagedOutputs

    replay_outputs.check_output_paths(args)
    comparison, uses_temporary_directory = _build_comparison(args), not args.differences
    if comparison and uses_temporary_directory:
        args.differences = Path(tempfile.gettempdir(), f"tokag-differences-{secrets.token_hex(4)}")
    with options.TerminationHandler() as termination_handler, Bag(args.bag) as bag:
        replay = _build_replay(args, bag, requests, overrides)
        replies_per_s = replay.reply_count * 1e9 / max(bag.duration_ns, 1)
        writer_factories = replay_outputs.build_writer_factories(args, replies_per_s, comparison)
        with StagedOutputs(writer_factories) as outputs:
            print(*replay.describe_inputs(), sep="\n", file=sys.stderr)
            grounder = Grounder(replay.settings)
            grounder.warm_up()
            # From here on, a signal stops the run between writes, so that no file is truncated.
            is_interrupted = termination_handler.enable_polling()
            try:
                replies = replay.generate_replies(grounder, is_interrupted)
                error_message = _write_replies(replies, outputs, replay, is_interrupted, args)
                if error_message is None:
                    # Another process may have created an output path during the run.
                    replay_outputs.check_output_paths(args)
            except BaseException as error:
                for path in outputs.save_partial_outputs():
                    print(f"The partial results are in {path}", file=sys.stderr)
                if isinstance(error, Cancelled):
                    raise KeyboardInterrupt from error
                raise
            if error_message:
                raise ValueError(
                    f"No frame could be processed, so nothing was written: {error_message}"
                )
            outputs.replace_targets()
    if comparison is None:
        return 0
    if uses_temporary_directory and not any(args.differences.iterdir()):
        args.differences.rmdir()
    report = replay_outputs.serialize_comparison(comparison, args.differences)
    text = replay_outputs.format_comparison(report)
    print(json.dumps({"comparison": report}) if args.json else text)
    return 0 if comparison.matches_baseline else 1


def _parse_requests(args: argparse.Namespace) -> list[Request]:
    """Return the requests of the query options. An empty list selects the recorded ones."""
    from tokag_ros.ros.bags.questions import read_questions
    from tokag_ros.ros.conversions.entries import parse_entry

    if (args.action is None) != (args.object is None):
        raise ValueError("A query needs both --action and --object.")
    names = ("action", "detect", "location", "questions")
    flags = [_format_flag(name) for name in names if getattr(args, name) is not None]
    if len(flags) > 1:
        raise ValueError(f"Give either {flags[0]} or {flags[1]}, not both.")
    for name, required_flags in _REQUIRED_FLAGS.items():
        if not set(flags) & set(required_flags):
            _reject_options(args, [name], " or ".join(required_flags))
    if not flags:
        required_text = "--action or --questions, or --detect or --location"
        _reject_options(args, ["every", "follow", *_TOPIC_OPTIONS], required_text)
        return []
    if args.questions:
        return read_questions(args.questions)
    entry = {name: getattr(args, name) for name in ("action", "object", *_REQUIRED_FLAGS)}
    entry["radius_m"] = entry.pop("radius")
    entry = {key: value for key, value in entry.items() if value != []}
    entry |= {"names": args.detect, "location": args.location}
    return [parse_entry({key: value for key, value in entry.items() if value is not None})]


def _build_replay(
    args: argparse.Namespace, bag: Bag, requests: list[Request], overrides: dict[str, Any]
) -> CameraReplay | RequestReplay:
    """Return a replay of `requests`, or of the bag's own if it is empty.

    `requests` run on the camera's frames, or without those on the frames of the recorded requests.
    """
    from tokag_ros.core.settings import FrameSettings
    from tokag_ros.ros.bags.replay import CameraReplay, RequestReplay
    from tokag_ros.ros.bags.topics import has_only_recorded_frames
    from tokag_ros.ros.camera.frames import Stream
    from tokag_ros.ros.processing import AffordanceRequest

    if args.follow and not all(isinstance(request, AffordanceRequest) for request in requests):
        raise ValueError("--follow tracks a part, so every query needs an action and an object.")
    if not requests or has_only_recorded_frames(bag):
        _reject_options(args, ["every", "follow", *_TOPIC_OPTIONS], "a bag with a camera's topics")
        return RequestReplay(bag, args.preset, overrides, requests)
    defaults = {"preset": args.preset or "default", "transform_timeout": _TRANSFORM_TIMEOUT_S}
    settings = FrameSettings.from_preset(**{**defaults, **overrides})
    topics = {stream: getattr(args, f"{stream.value}_topic") for stream in Stream}
    return CameraReplay(
        bag, settings, requests, topics, frame_stride=args.every or 1, tracking=args.follow
    )


def _build_comparison(args: argparse.Namespace) -> Comparison | None:
    """Return a comparison with the --compare baseline, or None without that option."""
    if not args.compare:
        _reject_options(args, ["differences", *_TOLERANCE_OPTIONS], "--compare")
        return None
    from tokag_ros.ros.bags.comparison import Comparison
    from tokag_ros.ros.bags.differences import Tolerances

    tolerances = [
        default if getattr(args, name) is None else getattr(args, name)
        for name, (default, _) in _TOLERANCE_OPTIONS.items()
    ]
    return Comparison(args.compare, Tolerances(*tolerances))


def _write_replies(
    replies: Iterator[tuple[int, Reply]],
    outputs: StagedOutputs,
    replay: CameraReplay | RequestReplay,
    is_interrupted: Callable[[], bool],
    args: argparse.Namespace,
) -> str | None:
    """Write each of `replies`, which are (frame or request index, reply), and print a line for it.

    Returns the last error message if no reply is usable, and otherwise None. Raises
    KeyboardInterrupt after the current reply once `is_interrupted` returns True.
    """
    from tqdm import tqdm

    status_counts: Counter[str] = Counter()
    last_message = "The bag has no readable image."
    with tqdm(replies, total=replay.reply_count, unit="result", file=sys.stderr) as progress:
        for index, reply in progress:
            outputs.write_reply(reply)
            fields = {replay.index_key: index, **replay_outputs.serialize_reply(reply)}
            line = json.dumps(fields) if args.json else replay_outputs.format_reply(index, fields)
            progress.write(line, file=sys.stdout)
            sys.stdout.flush()
            status_counts[fields["status"]] += 1
            last_message = fields["message"]
            if is_interrupted():
                raise KeyboardInterrupt
    summary = ", ".join(f"{count} {status}" for status, count in status_counts.most_common())
    print(summary, file=sys.stderr)
    # BAD_INPUT on every frame is valid output about the bag, but must not replace earlier results.
    unusable_statuses = {"INVALID_REQUEST"}
    if replay_outputs.find_existing_outputs(args):
        unusable_statuses.add("BAD_INPUT")
    return last_message if status_counts.keys() <= unusable_statuses else None


def _reject_options(args: argparse.Namespace, names: list[str], required_flags: str) -> None:
    """Raise ValueError if an option in `names` is set, since it needs `required_flags`."""
    for name in names:
        if (value := getattr(args, name)) or isinstance(value, float):  # A tolerance may be 0.0.
            raise ValueError(f"{_format_flag(name)} needs {required_flags}.")


def _format_flag(name: str) -> str:
    """Return the flag that sets the argparse attribute `name`, such as --image-topic."""
    return "--" + name.replace("parts", "part").replace("_", "-")


def _parse_tolerance(text: str) -> float:
    try:
        if (tolerance := float(text)) >= 0:
            return tolerance
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"Expected a non-negative number, but got {text!r}.")

"""`tokag teach` adds, lists or deletes the taught examples in an examples directory."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokag_ros.cli.options import (
    add_settings_options,
    build_settings,
    check_path_collisions,
    make_output_path_parser,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tokag_ros.core.request import Query
    from tokag_ros.grounding import Settings
    from tokag_ros.grounding.examples import Entry, ExampleStore

# Teaching never runs the VLM, and runs the other models too seldom to benefit from CUDA graphs.
_TEACHING_MODEL_OVERRIDES: dict[str, Any] = {"with_vlm": False, "cuda_graphs": False}
_SINGLE_IMAGE_OPTIONS = ("point", "mask", "roi", "overlay")


class _Annotation(NamedTuple):
    """An image with its part marked by `point_xy` or `mask`, in `teach_example` argument order."""

    query: Query
    rgb: NDArray[Any]
    point_xy: Sequence[int] | None
    mask: NDArray[Any] | None
    roi_xywh: Sequence[int] | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    operation_group = parser.add_mutually_exclusive_group(required=True)
    operation_group.add_argument(
        "image", nargs="?", type=Path, metavar="IMAGE", help="an image, or a labelled index.csv"
    )
    operation_group.add_argument(
        "--list", action="store_true", help="list the examples and validate their files"
    )
    operation_group.add_argument(
        "--forget",
        nargs="*",
        metavar="NAME",
        help="delete the named examples, or without names all those of --action and --object",
    )
    parser.add_argument("--action", help='the action, such as hold or "cut with"')
    parser.add_argument("--object", help="the object; any name will do, even an invented one")
    annotation_group = parser.add_mutually_exclusive_group()
    annotation_group.add_argument(
        "--point", nargs=2, type=int, metavar=("X", "Y"), help="a pixel on the part"
    )
    annotation_group.add_argument(
        "--mask", type=Path, metavar="FILE", help="a mask of the part, with a black background"
    )
    parser.add_argument(
        "--roi",
        nargs=4,
        type=int,
        metavar=("X", "Y", "W", "H"),
        help="the object's bounding box, in pixels",
    )
    parser.add_argument(
        "--overlay",
        type=make_output_path_parser(".png", ".jpg", ".jpeg"),
        metavar="OUT.png",
        help="also draw the stored part mask and object mask on the image",
    )
    # Examples work with every preset, and `cpu` has the smallest models.
    add_settings_options(parser, default_preset="cpu")


def run(args: argparse.Namespace) -> int:
    settings = build_settings(args)
    if not settings.examples:
        raise ValueError("The examples directory is not set: add --set examples=DIRECTORY.")

    from tokag_ros.grounding.examples import ExampleStore

    store = ExampleStore.from_settings(settings)
    if args.image:
        return _teach_examples(args, store, settings)
    _reject_options(args, _SINGLE_IMAGE_OPTIONS, "without an image")
    if not store.directory.is_dir():
        raise ValueError(f"The examples directory {store.directory} does not exist.")
    return _list_examples(args, store) if args.list else _delete_examples(args, store)


def _teach_examples(args: argparse.Namespace, store: ExampleStore, settings: Settings) -> int:
    """Add the image `args.image`, or each positive case of that dataset, to `store`."""
    from tokag_ros.grounding.examples import OVERLAY_FILE
    from tokag_ros.grounding.pictures import write_rgb
    from tokag_ros.grounding.teaching import teach_example

    # The store's index and all inputs are validated before the models load.
    store.list_entries()
    is_dataset = args.image.suffix.lower() == ".csv" or args.image.is_dir()
    annotations = _read_dataset_annotations(args) if is_dataset else [_read_image_annotation(args)]

    from tokag_ros.models.model_set import ModelSet

    models = ModelSet(**settings.model_settings | _TEACHING_MODEL_OVERRIDES)
    examples_json = []
    for annotation in annotations:
        teach_result = teach_example(models, settings, *annotation)
        if args.overlay:
            write_rgb(args.overlay, teach_result.overlay)
        overlay_path = args.overlay or store.directory / teach_result.name / OVERLAY_FILE
        examples_json.append({**teach_result.entry._asdict(), "overlay": str(overlay_path)})
        if not args.json:
            print(f"taught {_format_entry(teach_result.entry)}. Check {overlay_path}", flush=True)
    if args.json:
        print(json.dumps({"examples": examples_json}))
    return 0


def _read_image_annotation(args: argparse.Namespace) -> _Annotation:
    """Read the image `args.image`, and validate its query, its point or mask, and its ROI."""
    from tokag_ros.core.observation import validate_observation
    from tokag_ros.core.request import Query
    from tokag_ros.grounding.pictures import read_mask, read_rgb
    from tokag_ros.grounding.teaching import validate_annotation

    if None in (args.action, args.object, args.point or args.mask):
        raise ValueError("Teaching an image needs --action, --object, and --point or --mask.")
    check_path_collisions([args.overlay], [args.image, args.mask])
    query, rgb = Query.parse(args.action, args.object), read_rgb(args.image)
    mask = read_mask(args.mask) if args.mask else None
    validate_annotation(validate_observation(rgb, roi=args.roi), args.point, mask)
    return _Annotation(query, rgb, args.point, mask, args.roi)


def _read_dataset_annotations(args: argparse.Namespace) -> Iterator[_Annotation]:
    """Validate the dataset `args.image` now, and return an iterator that reads images lazily."""
    from tokag_ros.core.errors import MAX_EXAMPLES_PER_PART
    from tokag_ros.core.request import Query
    from tokag_ros.evaluation.datasets import compute_object_box_xywh, load_cases
    from tokag_ros.grounding.pictures import read_mask, read_rgb

    _reject_options(args, ("action", "object", *_SINGLE_IMAGE_OPTIONS), "with an index")
    positive_cases = [(case, case.mask_path) for case in load_cases(args.image) if case.mask_path]
    if not positive_cases:
        raise ValueError(f"{args.image} has no row with a mask.")
    row_counts = Counter((case.action, case.object) for case, _ in positive_cases)
    for (action, object_name), row_count in row_counts.items():
        if row_count > MAX_EXAMPLES_PER_PART:
            raise ValueError(
                f"{args.image} has {row_count} rows for {action!r}, {object_name!r}, but the limit "
                f"is {MAX_EXAMPLES_PER_PART}. Keep a few rows whose images differ."
            )
    return (
        _Annotation(
            query=Query(case.action, case.object),
            rgb=read_rgb(case.image_path),
            point_xy=None,
            mask=read_mask(mask_path),
            roi_xywh=compute_object_box_xywh(case),
        )
        for case, mask_path in positive_cases
    )


def _list_examples(args: argparse.Namespace, store: ExampleStore) -> int:
    """Print the matching examples. Return 2 if one is unreadable or a directory is not indexed."""
    from tokag_ros.grounding import BadInput

    entries = [entry for entry in store.list_entries() if _matches_query(entry, args)]
    error_messages = []
    for entry in entries:
        try:
            store.read_example(entry)
        except BadInput as error:
            error_messages.append(str(error))
    error_messages += [
        f"{store.directory / name} is not in the index, so it is not used."
        for name in store.find_unlisted()
    ]
    if args.json:
        examples_json = [entry._asdict() for entry in entries]
        print(json.dumps({"examples": examples_json, "faults": error_messages}))
    else:
        print("\n".join(map(_format_entry, entries)) or f"{store.directory} has no such examples")
    for message in error_messages:
        print(f"tokag teach: error: {message}", file=sys.stderr)
    return 2 if error_messages else 0


def _delete_examples(args: argparse.Namespace, store: ExampleStore) -> int:
    """Delete the examples that match all of --forget's names, --action and --object."""
    names = set(args.forget)
    if not names and None in (args.action, args.object):
        raise ValueError("--forget needs example names, or both --action and --object.")
    if unknown_names := names - {entry.name for entry in store.list_entries()}:
        raise ValueError(f"{store.directory} has no example {min(unknown_names)!r}. See --list.")
    deleted_entries = store.remove_examples(
        lambda entry: (entry.name in names or not names) and _matches_query(entry, args)
    )
    if not deleted_entries:
        raise ValueError(
            f"{store.directory} has no example for that action and object. See --list."
        )
    if args.json:
        print(json.dumps({"examples": [entry._asdict() for entry in deleted_entries]}))
    else:
        print("\n".join(f"forgot {_format_entry(entry)}" for entry in deleted_entries))
    for directory in filter(
        Path.is_dir, {store.directory / entry.name for entry in deleted_entries}
    ):
        print(f"kept {directory}, which contains other files or is still in use", file=sys.stderr)
    return 0


def _matches_query(entry: Entry, args: argparse.Namespace) -> bool:
    """Return whether `entry` matches --action and --object. An omitted option matches any value."""
    from tokag_ros.core.request import Query
    from tokag_ros.pipeline.phrase_grammar import strip_determiners

    query = Query.parse(
        entry.action if args.action is None else args.action,
        entry.object if args.object is None else args.object,
    )
    return (query.action, strip_determiners(query.object)) == (entry.action, entry.object)


def _format_entry(entry: Entry) -> str:
    return f"{entry.name}  {entry.action}, {entry.object}"


def _reject_options(args: argparse.Namespace, names: tuple[str, ...], condition: str) -> None:
    """Raise ValueError if an option in `names` is set. `condition` completes the message."""
    for name in names:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name} cannot be used {condition}.")

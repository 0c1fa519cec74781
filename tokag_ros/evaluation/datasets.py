"""Loads and validates evaluation cases from an index.csv or a directory in AGD20K's layout."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import functools
import hashlib
import io
import itertools
import logging
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tokag_ros.core.observation import has_same_aspect_ratio
from tokag_ros.core.request import PlacementQuery, Query
from tokag_ros.geometry import load_calibration
from tokag_ros.geometry.masks import compute_box_xyxy, resize_map
from tokag_ros.grounding.pictures import read_depth_file, read_image_size, read_mask

_REQUIRED_COLUMNS = ("image", "mask", "action", "object")
_OPTIONAL_COLUMNS = ("depth", "part", "object_mask", "camera_info", "location", "radius_m")
_KNOWN_COLUMNS = (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS)
_PLACEMENT_ACTION = "place"  # the action under which the report groups placement cases
_NEGATIVE_MASK_VALUE = "none"  # the value of the `mask` column for a case whose object is absent
_DELIMITERS = ",;\t|"
# This line is appended to the CSV text. If it ends up inside a cell, a quote was not closed.
_END_SENTINEL = "\ue000"
_IMAGE_SUFFIX_PATTERN = re.compile(r"\.(png|jpe?g|bmp|tiff?|webp|p[gp]m)\b", re.IGNORECASE)

_NumberedRows = Iterator[tuple[int, list[str]]]  # Each item is (line number, cells).
_Agd20kKey = tuple[str, str, str]  # The key is (action, object, file stem).

_logger = logging.getLogger(__name__)


class DatasetError(ValueError):
    """A dataset is unreadable or invalid. The message names the file and the cause."""


@dataclass(frozen=True)
class Case:
    """One query on one image, with its ground truth.

    A case whose `mask_path` is None is negative: the object is absent, and only a status other
    than OK is correct. `examples` are the cases that are taught before this one is run. A case
    with `placement` asks for free space; its action is "place", and its object is the location.
    """

    image_path: Path
    mask_path: Path | None
    action: str
    object: str
    part: str = ""
    depth_path: Path | None = None
    object_mask_path: Path | None = None
    calibration_path: Path | None = None
    examples: tuple[Case, ...] = ()
    placement: PlacementQuery | None = None

    @property
    def file_paths(self) -> dict[str, Path]:
        """The paths that are set, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Path)}

    @functools.cached_property
    def file_digests(self) -> dict[str, str]:
        """The content hash of each file, by field name. Copies of a file have the same hash."""
        return {name: compute_file_digest(path) for name, path in self.file_paths.items()}

    @property
    def image_digest(self) -> str:
        return self.file_digests["image_path"]

    @contextlib.contextmanager
    def create_snapshot(self) -> Iterator[Case]:
        """Yield this case with its files, and those of its examples, replaced by temporary copies.

        The snapshot's `file_digests` match the bytes that are read from it, even if the original
        files are edited during the run.
        """
        with contextlib.ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="tokag_eval_"))
            copied_paths: dict[str, Any] = {
                name: shutil.copyfile(path, Path(directory, f"{name}-{path.name}"))
                for name, path in self.file_paths.items()
            }
            examples = tuple(
                stack.enter_context(example.create_snapshot()) for example in self.examples
            )
            yield dataclasses.replace(self, **copied_paths, examples=examples)

    def as_json(self) -> dict[str, str]:
        """Return the fields that identify this case in a `--records` file."""
        return {
            "image": str(self.image_path),
            "mask": str(self.mask_path or _NEGATIVE_MASK_VALUE),
            "action": self.action,
            "object": self.object,
            "part": self.part,
            **({"location": self.placement.location} if self.placement else {}),
        }


def load_cases(path: Path, *, limit: int | None = None, require_parts: bool = False) -> list[Case]:
    """Return the first `limit` cases of the dataset at `path`, or all of them if it is None.

    `path` is a CSV index, a directory that contains index.csv, or a directory in AGD20K's layout.
    Every returned case has been validated, so that a bad file cannot abort a long run. With
    `require_parts`, each case must have a part name. Raises DatasetError otherwise.
    """
    if (path / "egocentric").is_dir() and (path / "GT").is_dir():
        located_cases = _iterate_agd20k_cases(path)
    elif not path.is_dir():
        located_cases = _iterate_index_cases(path)
    elif (path / "index.csv").is_file():
        located_cases = _iterate_index_cases(path / "index.csv")
    else:
        nested_roots = sorted(
            str(mask_directory.parent)
            for pattern in ("*/GT", "*/*/GT")
            for mask_directory in path.glob(pattern)
        )
        hint = f"; did you mean {' or '.join(nested_roots)}?" if nested_roots else "."
        raise DatasetError(
            f"{path} contains neither index.csv nor the directories egocentric and GT{hint}"
        )

    cases = []
    for location, case in itertools.islice(located_cases, limit):
        try:
            cases.append(_validate_case(case, require_parts))
        except OSError as error:
            raise DatasetError(f"{location}: {error.filename}: {error.strerror}") from error
        except ValueError as error:
            raise DatasetError(f"{location}: {error}") from error
    if not cases:
        raise DatasetError(f"{path} contains no cases.")
    return cases


def assign_examples(cases: Sequence[Case], max_example_count: int) -> list[Case]:
    """Return `cases` with up to `max_example_count` few-shot examples assigned to each.

    An example is a positive case with the same action and object, and different image content.
    Cases without any example are omitted. Raises DatasetError if that omits all of them.
    """
    candidates_by_query: dict[tuple[str, str], dict[str, Case]] = defaultdict(dict)
    for case in cases:
        if case.mask_path and not case.placement:
            candidates_by_query[case.action, case.object].setdefault(case.image_digest, case)
    assigned_cases = []
    for case in cases:
        candidates, own_digest = candidates_by_query[case.action, case.object], case.image_digest
        # Cyclic digest order is deterministic, and independent of file names and image similarity.
        other_digests = sorted(
            candidates.keys() - {own_digest}, key=lambda digest: (digest < own_digest, digest)
        )
        if other_digests:
            examples = tuple(candidates[digest] for digest in other_digests[:max_example_count])
            assigned_cases.append(dataclasses.replace(case, examples=examples))
    if not assigned_cases:
        raise DatasetError(
            "--examples needs at least two images with the same action and object, but the "
            "dataset has no such pair."
        )
    if omitted_count := len(cases) - len(assigned_cases):
        _logger.warning(
            "%d cases are omitted because no other image has their action and object.",
            omitted_count,
        )
    return assigned_cases


def compute_object_box_xywh(case: Case) -> tuple[int, ...] | None:
    """Return the bounding box of the union of the object mask and the part mask, in image pixels.

    Returns None if `case` lacks either mask.
    """
    if not (case.object_mask_path and case.mask_path):
        return None
    image_shape = read_image_size(case.image_path)[::-1]
    masks = [
        resize_map(read_mask(path), image_shape) > 0
        for path in (case.object_mask_path, case.mask_path)
    ]
    left, top, right, bottom = map(int, compute_box_xyxy(np.logical_or(*masks)))
    return left, top, right - left, bottom - top


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _validate_case(case: Case, require_parts: bool) -> Case:
    """Check the query and files of `case`, and return it with a normalized action and object."""
    if require_parts and not case.part:
        raise DatasetError("--parts needs an index whose `part` column is filled in every row.")
    query = Query.parse(case.action, case.object, [case.part] if require_parts else [])
    width, height = read_image_size(case.image_path)
    shapes_by_path = {}
    for path in filter(None, (case.mask_path, case.object_mask_path)):
        mask = read_mask(path)
        if not mask.max() > 0:
            raise DatasetError(
                f"The mask {path} has no foreground pixel. For a case whose object is absent, "
                f"write {_NEGATIVE_MASK_VALUE} in the `mask` column."
            )
        shapes_by_path[path] = mask.shape
    if case.calibration_path:
        load_calibration(case.calibration_path, image_size=(width, height))
    if case.depth_path:
        shapes_by_path[case.depth_path] = read_depth_file(case.depth_path).samples.shape
    for path, (row_count, column_count) in shapes_by_path.items():
        if not has_same_aspect_ratio((row_count, column_count), (height, width)):
            raise DatasetError(
                f"{path} is {column_count} x {row_count}, which is not the aspect ratio of "
                f"{case.image_path} ({width} x {height} after EXIF rotation)."
            )
    return dataclasses.replace(case, action=query.action, object=query.object)


def _iterate_agd20k_cases(root: Path) -> Iterator[tuple[str, Case]]:
    """Yield (location for error messages, case) for each mask under `root`/GT."""
    image_paths = _find_image_files(root / "egocentric")
    mask_paths = _find_image_files(root / "GT")
    if unlabelled_keys := sorted(image_paths.keys() - mask_paths.keys()):
        _logger.warning(
            "%d images have no mask in GT and are skipped. The first is %s.",
            len(unlabelled_keys),
            image_paths[unlabelled_keys[0]],
        )
    for key, mask_path in mask_paths.items():
        action, object_name, _ = key
        if key not in image_paths:
            image_directory = root / "egocentric" / action / object_name
            raise DatasetError(f"The mask {mask_path} has no image in {image_directory}.")
        yield str(root), Case(image_paths[key], mask_path, action, object_name)


def _find_image_files(directory: Path) -> dict[_Agd20kKey, Path]:
    """Return the image files at `directory`/ACTION/OBJECT/NAME.

    Hidden and non-image files, such as macOS's ._NAME and Windows's Thumbs.db, are ignored.
    """
    paths: dict[_Agd20kKey, Path] = {}
    for path in sorted(directory.glob("[!.]*/[!.]*/[!.]*")):
        if path.suffix.lower() in Image.registered_extensions():
            key = path.parent.parent.name, path.parent.name, path.stem
            if paths.setdefault(key, path) != path:
                raise DatasetError(
                    f"{paths[key]} and {path.name} differ only in their suffix. Remove one of them."
                )
    return paths


def _iterate_index_cases(index_path: Path) -> Iterator[tuple[str, Case]]:
    """Yield (location for error messages, case) for each data row of the CSV at `index_path`."""

    def resolve_path(cell: str) -> Path:
        return index_path.parent / cell.replace("\\", "/")  # Windows separators are accepted.

    for line_number, row in _read_index_rows(index_path):
        is_negative = row["mask"].lower() == _NEGATIVE_MASK_VALUE
        location, placement = f"{index_path}, line {line_number}", None
        if row["location"]:
            placement = _parse_placement(row, location)
            row |= {"action": _PLACEMENT_ACTION, "object": placement.location}
        case = Case(
            image_path=resolve_path(row["image"]),
            mask_path=None if is_negative else resolve_path(row["mask"]),
            action=row["action"],
            object=row["object"],
            part=row["part"],
            depth_path=resolve_path(row["depth"]) if row["depth"] else None,
            object_mask_path=resolve_path(row["object_mask"]) if row["object_mask"] else None,
            calibration_path=resolve_path(row["camera_info"]) if row["camera_info"] else None,
            placement=placement,
        )
        yield location, case


def _parse_placement(row: dict[str, str], error_prefix: str) -> PlacementQuery:
    try:
        if row["action"] or row["object"]:
            raise ValueError("A row has either a location, or an action and an object.")
        return PlacementQuery.parse(
            row["location"], float(row["radius_m"] or PlacementQuery.radius_m)
        )
    except ValueError as error:
        raise DatasetError(f"{error_prefix}: {error}") from error


def _get_required_columns(is_placement: bool) -> tuple[str, ...]:
    return _REQUIRED_COLUMNS[:2] if is_placement else _REQUIRED_COLUMNS


def _read_index_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (line number, cells by column name) for each data row. A missing cell is empty."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DatasetError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    header, data_rows = _find_header(path, text)
    for column in _KNOWN_COLUMNS:
        if header.count(column) > 1:
            raise DatasetError(f"{path} has two columns named {column}.")
    for line_number, cells in data_rows:
        if _normalize_column_names(cells) == header:  # Concatenated files repeat the header.
            continue
        if any(cells[len(header) :]):
            raise DatasetError(
                f"{path}, line {line_number}: The row has {len(cells)} cells, but the header has "
                f"{len(header)}. Quote any value that contains the delimiter."
            )
        row = dict(zip(header, cells, strict=False))
        required_columns = _get_required_columns(bool(row.get("location")))
        if empty_columns := [column for column in required_columns if not row.get(column)]:
            raise DatasetError(
                f"{path}, line {line_number}: The row has no value for {', '.join(empty_columns)}."
            )
        yield line_number, {column: row.get(column, "") for column in _KNOWN_COLUMNS}


def _find_header(path: Path, text: str) -> tuple[list[str], _NumberedRows]:
    """Return the first row of `text` that has all required columns, and the rows after it.

    Each delimiter is tried in turn. Rows before the header, such as a title, are skipped.
    """
    fewest_missing_columns, parse_error = list(_REQUIRED_COLUMNS), None
    for delimiter in _DELIMITERS:
        rows = _parse_csv_rows(path, text, delimiter)
        try:
            for _, cells in rows:
                header = _normalize_column_names(cells)
                required_columns = _get_required_columns("location" in header)
                missing_columns = [column for column in required_columns if column not in header]
                if not missing_columns:
                    return header, rows
                fewest_missing_columns = min(fewest_missing_columns, missing_columns, key=len)
        except DatasetError as error:  # A wrong delimiter can cause this, so try the others.
            parse_error = parse_error or error
    if parse_error:
        raise parse_error
    raise DatasetError(
        f"{path} needs a header with the columns {', '.join(_REQUIRED_COLUMNS)}, but it lacks "
        f"{', '.join(fewest_missing_columns)}."
    )


def _parse_csv_rows(path: Path, text: str, delimiter: str) -> _NumberedRows:
    """Yield the stripped cells of each row, with the line on which the row starts.

    Empty rows and `#` comments are skipped. `path` is used only in error messages.
    """
    lines = io.StringIO(f"{text}\n{_END_SENTINEL}")
    # `strict=True` is not enough: it accepts an unclosed quote that a later quote happens to
    # close, and it rejects a space after a closing quote.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for row in reader:
            if row == [_END_SENTINEL]:
                return
            if any(_END_SENTINEL in cell or _contains_data_row(cell, delimiter) for cell in row):
                raise csv.Error("a quote is not closed, so the following rows are read as one cell")
            cells = [cell.strip() for cell in row]
            is_comment = cells and cells[0].startswith("#") and not any(cells[1:])
            if any(cells) and not is_comment:
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise DatasetError(
            f"{path}, line {line_number}: The row is not valid CSV: {error}."
        ) from error


def _contains_data_row(cell: str, delimiter: str) -> bool:
    """Return whether a multi-line `cell` has absorbed a data row through an unclosed quote.

    A line counts as a data row if it has an image file name and enough delimiters for the
    required columns. Other multi-line cells, such as notes, are valid.
    """
    return "\n" in cell and any(
        line.count(delimiter) >= len(_REQUIRED_COLUMNS) - 1 and _IMAGE_SUFFIX_PATTERN.search(line)
        for line in cell.splitlines()
    )


def _normalize_column_names(cells: list[str]) -> list[str]:
    return [cell.lower() for cell in cells]

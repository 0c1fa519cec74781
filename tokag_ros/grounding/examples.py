"""The directory of taught examples. docs/teaching.md describes its format."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tokag_ros.arrays import Mask
from tokag_ros.core.atomic_write import STAGING_PREFIX, StagedFile, write_atomically
from tokag_ros.core.errors import MAX_EXAMPLES, MAX_EXAMPLES_PER_PART, BadInput, SettingError
from tokag_ros.core.request import Query
from tokag_ros.core.settings import Settings
from tokag_ros.grounding import drawing
from tokag_ros.grounding.pictures import read_mask, read_rgb
from tokag_ros.pipeline.phrase_grammar import strip_determiners

FORMAT = 1
OVERLAY_FILE = "overlay.jpg"  # for inspection; it is never read
_DIRECTORY_NAME = re.compile(r"\w[\w .()+-]*")
_INDEX = "index.json"
_IMAGE_FILE, _PART_FILE = "picture.png", "part.png"
_FILES = (_IMAGE_FILE, _PART_FILE, "object.png")
# Lists the example directories that a write is creating or deleting, one name per line.
_INTENT_LOG = ".tokag.intent"


@dataclass(frozen=True, eq=False)
class Example:
    """An image with the masks of a part and of its object. All have the same size."""

    rgb: NDArray[np.uint8]
    part_mask: Mask
    object_mask: Mask  # includes the part

    def draw_overlay(self) -> NDArray[np.uint8]:
        """Return the image with the part in green and the background darkened."""
        image = self.rgb.copy()
        image[~self.object_mask] //= 3
        image[self.part_mask] = image[self.part_mask] // 2 + np.array(drawing.GREEN, np.uint8) // 2
        drawing.draw_contour(image, self.object_mask, drawing.WHITE)
        drawing.draw_contour(image, self.part_mask, drawing.GREEN)
        return image


class Entry(NamedTuple):
    """One example in the index, with its action and object normalized as in a request."""

    name: str  # of its directory
    action: str
    object: str


class IndexFile:
    """index.json, which users may edit. Writing keeps unknown keys, and entries' text and order."""

    def __init__(self, path: Path, document: Any) -> None:
        if not (isinstance(document, dict) and isinstance(document.get("examples"), list)):
            raise BadInput(f"{path} is not an index of examples")
        if document.get("format") != FORMAT:
            raise BadInput(
                f"{path} has format {document.get('format')!r}, and this release reads {FORMAT}"
            )
        self.path, self._document = path, document
        self._rows = [(_parse_entry(fields, path), fields) for fields in document["examples"]]

    @classmethod
    def create(cls, path: Path) -> IndexFile:
        """Return an empty index, without writing it."""
        return cls(path, {"format": FORMAT, "examples": []})

    @classmethod
    def read(cls, path: Path) -> IndexFile:
        """Raises `FileNotFoundError` if `path` is missing, and `BadInput` for any other failure."""
        try:
            document = json.loads(path.read_bytes(), object_pairs_hook=_build_unique_dict)
        except FileNotFoundError:
            raise
        except (OSError, ValueError) as error:
            raise BadInput(f"{path} cannot be read: {error}") from error
        return cls(path, document)

    @property
    def entries(self) -> list[Entry]:
        """In the file's order. An entry that is repeated, as after a merge, counts once."""
        return list(dict.fromkeys(entry for entry, _ in self._rows))

    def append(self, entry: Entry) -> None:
        self._rows.append((entry, entry._asdict()))

    def remove(self, entries: Collection[Entry]) -> None:
        self._rows = [row for row in self._rows if row[0] not in entries]

    def write(self) -> None:
        """Replace the file atomically, with one line per entry."""
        lines = ",".join(f"\n  {_dump_json(fields)}" for _, fields in self._rows)
        members = (
            f"{_dump_json(key)}: " + (f"[{lines}\n]" if key == "examples" else _dump_json(value))
            for key, value in self._document.items()
        )
        with write_atomically(self.path) as staged_path:
            staged_path.write_text(f"{{{', '.join(members)}}}\n", encoding="utf-8")


class ExampleStore:
    """A directory of examples. Nothing is cached, so changes by other processes apply at once."""

    def __init__(self, directory: str) -> None:
        self.directory = Path(directory).expanduser()

    @classmethod
    def from_settings(cls, settings: Settings) -> ExampleStore:
        if not settings.examples:
            raise SettingError("the setting examples is empty; set it to a directory")
        return cls(settings.examples)

    def list_entries(self) -> list[Entry]:
        """Return the index's entries, oldest first. A directory that does not exist has none."""
        return self._read_index().entries

    def find_unlisted(self) -> list[str]:
        """Return the example directories that the index does not name, and that are not used."""
        with self._lock(fcntl.LOCK_SH):
            names = [entry.name for entry in self.list_entries()] + self._read_intent_log()
            listed_paths = self._resolve_names(names)
            return sorted(
                path.name
                for path in self._find_example_directories()
                if os.path.realpath(path) not in listed_paths
            )

    def read_example(self, entry: Entry) -> Example:
        with self._report_damage(entry):
            image, *mask_files = self._get_paths(entry)
            rgb, (part, object_mask) = read_rgb(image), (read_mask(path) > 0 for path in mask_files)
            if not rgb.shape[:2] == part.shape == object_mask.shape:
                raise BadInput("its image and masks differ in size")
            if not part.any():
                raise BadInput(f"{mask_files[0].name} marks no pixel")
        return Example(rgb, part, object_mask | part)

    def get_version(self, entry: Entry) -> tuple[tuple[str, int, int], ...]:
        """Return the path, size and modification time in ns of each of the example's files."""
        with self._report_damage(entry):
            stats = {path: path.stat() for path in self._get_paths(entry)}
        return tuple((str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats.items())

    def add_example(self, action: str, object: str, example: Example) -> Entry:
        """Store `example` once. If it is already stored, restore only missing or invalid files."""
        digest = hashlib.sha256(json.dumps([action, object, example.rgb.shape]).encode())
        for array in _get_file_arrays(example):
            digest.update(np.ascontiguousarray(array).data)
        entry = Entry(digest.hexdigest()[:12], action, object)
        directory = self.directory / entry.name
        self.directory.mkdir(parents=True, exist_ok=True)
        with self._begin_write() as index:
            others = [other for other in index.entries if other != entry]
            self._check_limits(entry, others)
            if not index.path.exists():
                index.write()  # so that no example is ever there without an index
            if os.path.lexists(directory):
                self._repair_example(entry, example)
            else:
                self._write_intent_log([entry.name])
                with write_atomically(directory) as staged_directory:
                    _write_example(staged_directory, example)
            if entry not in index.entries:
                index.append(entry)
                index.write()
        return entry

    def remove_examples(self, is_selected: Callable[[Entry], bool]) -> list[Entry]:
        """Remove the selected examples and return them. Files that the user added are kept."""
        with self._begin_write() as index:
            if removed_entries := list(filter(is_selected, index.entries)):
                self._write_intent_log(entry.name for entry in removed_entries)
                index.remove(removed_entries)
                index.write()
        return removed_entries

    def _check_limits(self, entry: Entry, others: list[Entry]) -> None:
        if len(others) >= MAX_EXAMPLES:
            raise BadInput(f"{self.directory} holds the limit of {MAX_EXAMPLES} examples")
        if sum(other[1:] == entry[1:] for other in others) >= MAX_EXAMPLES_PER_PART:
            raise BadInput(
                f"{entry.action!r}, {entry.object!r} has the limit of {MAX_EXAMPLES_PER_PART} "
                "examples; forget one first, with `tokag teach --forget NAME`"
            )

    def _repair_example(self, entry: Entry, example: Example) -> None:
        """Restore missing files. An invalid file is restored too, and kept as NAME.bak."""
        directory = self.directory / entry.name
        try:
            self.read_example(entry)
            names = []  # its files may have been edited, even resized together
        except BadInput:
            names = [name for name in _FILES if not _is_valid_file(directory / name, example)]
        if not os.path.lexists(directory / OVERLAY_FILE):
            names.append(OVERLAY_FILE)
        # Staged in the store's directory, where the next write finds it after a SIGKILL.
        with self._report_damage(entry), StagedFile(self.directory / _INTENT_LOG) as staging:
            _write_example(staging.path, example)
            staging.sync()
            for name in names:
                if os.path.lexists(directory / name):
                    (directory / name).rename(_find_backup_path(directory / name))
                shutil.move(staging.path / name, directory / name)

    def _get_paths(self, entry: Entry) -> list[Path]:
        return [self.directory / entry.name / name for name in _FILES]

    def _find_example_directories(self) -> list[Path]:
        return [path.parent for path in self.directory.glob(f"[!.]*/{_IMAGE_FILE}")]

    def _resolve_names(self, names: Iterable[str]) -> set[str]:
        """Return the real paths of the example directories `names`, which may be links."""
        return {os.path.realpath(self.directory / name) for name in names}

    def _read_index(self) -> IndexFile:
        path = self.directory / _INDEX
        try:
            return IndexFile.read(path)
        except FileNotFoundError:
            if self._find_example_directories() or path.is_symlink():
                raise BadInput(
                    f"{self.directory} holds examples, but its {_INDEX} is missing"
                ) from None
            return IndexFile.create(path)

    def _read_intent_log(self) -> list[str]:
        try:
            return (self.directory / _INTENT_LOG).read_text(encoding="utf-8").splitlines()
        except FileNotFoundError:
            return []

    def _write_intent_log(self, names: Iterable[str]) -> None:
        with write_atomically(self.directory / _INTENT_LOG) as staged_path:
            staged_path.write_text("\n".join(names), encoding="utf-8")

    @contextlib.contextmanager
    def _begin_write(self) -> Iterator[IndexFile]:
        """Lock the store and yield its index. Writing the index commits the change."""
        with self._lock(fcntl.LOCK_EX):
            self._clean_up()  # after a process that was killed
            try:
                yield self._read_index()
            finally:
                self._clean_up()

    def _clean_up(self) -> None:
        """Delete staging directories, and the logged examples that the index does not name.

        This rolls back an uncommitted `add_example` and completes a committed `remove_examples`.
        """
        for path in self.directory.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(path, ignore_errors=True)
        if not (names := self._read_intent_log()):
            return
        listed_names = {entry.name for entry in self.list_entries()}
        listed_paths = self._resolve_names(listed_names)
        try:
            # Iterating over the directory keeps a damaged log from naming a path outside it.
            for path in list(self.directory.iterdir()):
                if path.name in listed_names or path.name not in names:
                    continue
                if path.is_symlink():
                    path.unlink()  # its target may belong to another store
                elif os.path.realpath(path) not in listed_paths:
                    _delete_example(path)
        finally:
            (self.directory / _INTENT_LOG).unlink()

    @contextlib.contextmanager
    def _lock(self, operation: int) -> Iterator[None]:
        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, operation)
            yield
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _report_damage(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except (OSError, BadInput) as error:
            raise BadInput(
                f"the example {entry.name} in {self.directory} is damaged ({error}); restore it, "
                f"or run `tokag teach --forget {entry.name}`"
            ) from error


def _get_file_arrays(example: Example) -> tuple[NDArray[np.uint8], ...]:
    """Return the pixels of each of `_FILES`."""
    return example.rgb, example.part_mask * np.uint8(255), example.object_mask * np.uint8(255)


def _write_example(directory: Path, example: Example) -> None:
    directory.mkdir()
    for name, array in zip(_FILES, _get_file_arrays(example), strict=True):
        Image.fromarray(array).save(directory / name, compress_level=3)
    Image.fromarray(example.draw_overlay()).save(directory / OVERLAY_FILE, quality=90)


def _delete_example(directory: Path) -> None:
    """Delete the store's own files, and `directory` if that leaves it empty."""
    if directory.is_dir():
        for name in (*_FILES, OVERLAY_FILE):
            (directory / name).unlink(missing_ok=True)
        if not any(directory.iterdir()):
            directory.rmdir()


def _is_valid_file(path: Path, example: Example) -> bool:
    """Return whether the file at `path` can be combined with the other files of `example`."""
    try:
        pixels = read_rgb(path) if path.name == _IMAGE_FILE else read_mask(path)
    except (OSError, BadInput):
        return False
    is_empty_part = path.name == _PART_FILE and not (pixels > 0).any()
    return pixels.shape[:2] == example.part_mask.shape and not is_empty_part


def _find_backup_path(path: Path) -> Path:
    """Return the first unused one of NAME.bak, NAME.bak2, NAME.bak3 and so on."""
    suffixes = itertools.chain([".bak"], (f".bak{number}" for number in itertools.count(2)))
    candidates = (path.with_name(path.name + suffix) for suffix in suffixes)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject a duplicate key, of which `json` would keep only the last value."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(
                f"the key {key!r} is given twice, as {fields[key]!r:.100} and {value!r:.100}"
            )
        fields[key] = value
    return fields


def _parse_entry(fields: Any, index_path: Path) -> Entry:
    try:
        name, action, object_name = (fields[key] for key in Entry._fields)
        if not _DIRECTORY_NAME.fullmatch(name):
            raise ValueError("name must be a directory name, without a path")
        query = Query.parse(action, object_name)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise BadInput(f"{index_path} has a damaged entry, {fields!r:.200}: {cause}") from error
    return Entry(name, query.action, strip_determiners(query.object))

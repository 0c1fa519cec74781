"""Reads a rosbag2 bag, including one with missing or truncated files or without metadata."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import yaml
import zstandard
from rclpy.serialization import deserialize_message
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_typestore

from tokag_ros import msg
from tokag_ros.ros.bags.storage import STORAGE_TYPES, Record, StorageFile

METADATA_FILE_NAME = "metadata.yaml"
_ZSTD_SUFFIX = ".zstd"  # appended by `ros2 bag record --compression-mode file`
_SPLIT_FILE_PATTERN = re.compile(r"(.+)_(0|[1-9][0-9]{0,2})(\.mcap|\.db3)")
_ROS1_MAGIC = b"#ROSBAG V"


class BagError(ValueError):
    """A bag is unreadable or incomplete, or lacks a required topic."""


class TopicInfo(NamedTuple):
    message_type: str
    message_count: int


class Bag(contextlib.AbstractContextManager["Bag"]):
    """A bag directory, or one storage file. Raises BagError if none of it is readable.

    A killed recorder writes no index and no metadata.yaml, and the metadata may contradict the
    files. So only the file names come from the metadata, and everything else from the files.
    """

    def __init__(self, path: Path) -> None:
        path.stat()  # This raises FileNotFoundError for a missing bag.
        self.path = path
        self.topics: dict[str, TopicInfo] = {}
        # The camera and tf message definitions are identical in all distros.
        self._typestore = get_typestore(Stores.ROS2_HUMBLE)
        self._files: dict[str, StorageFile] = {}
        file_paths, missing_names = list_storage_files(path) if path.is_dir() else ([path], [])
        self.file_errors = [f"{name} is missing" for name in missing_names]
        with contextlib.ExitStack() as self._exit_stack:
            for file_path in file_paths:
                self._add_file(file_path)
            if not self.topics and (self.file_errors or not self._files):
                raise BagError(self._describe_open_failure())
            self._exit_stack = self._exit_stack.pop_all()
        nonempty_files = [file for file in self._files.values() if +file.message_counts]
        log_times_ns = [time_ns for file in nonempty_files for time_ns in file.time_range_ns]
        self.duration_ns = max(log_times_ns, default=0) - min(log_times_ns, default=0)

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    def list_topics(self, *message_types: str) -> list[str]:
        return [topic for topic, info in self.topics.items() if info.message_type in message_types]

    def read_records(self, topics: Collection[str]) -> Iterator[Record]:
        """Yield the readable records of `topics` by log time, then raise any file's BagError."""
        file_errors = list(self.file_errors)
        for name, file in self._files.items():
            try:
                yield from map(_decode_zstd_record, file.read_records(topics))
            except Exception as error:  # The parsers raise any type for corrupt data.
                file_errors.append(_describe_corruption(name, error))
        if file_errors:
            raise BagError(f"{self.path} is incomplete: {'; '.join(file_errors)}")

    def read_messages(self, topics: Collection[str]) -> Iterator[Any]:
        """Yield the deserialized messages of `topics`, and stop silently at a BagError."""
        if topics:
            with contextlib.suppress(BagError):
                yield from map(self.deserialize_record, self.read_records(topics))

    def deserialize_record(self, record: Record) -> Any:
        """Return an rclpy message for a tokag_ros type, and otherwise a zero-copy rosbags one."""
        package, _, type_name = record.message_type.partition("/msg/")
        try:
            if package == "tokag_ros":
                return deserialize_message(record.data, getattr(msg, type_name))
            return self._typestore.deserialize_cdr(record.data, record.message_type)
        except (SerdeError, RuntimeError, UnicodeError) as error:
            raise BagError(f"{self.path} has a corrupt message on {record.topic}.") from error

    def _add_file(self, path: Path) -> None:
        storage_type = STORAGE_TYPES.get(Path(path.name.removesuffix(_ZSTD_SUFFIX)).suffix)
        if storage_type is None:
            self.file_errors.append(f"{path.name} is neither .mcap nor .db3")
            return
        file = storage_type(self._extract_zstd_file(path) if path.suffix == _ZSTD_SUFFIX else path)
        self._files[path.name] = file
        if file.scan_error:
            self.file_errors.append(_describe_corruption(path.name, file.scan_error))
        for (topic, message_type), count in (+file.message_counts).items():
            info = self.topics.get(topic, TopicInfo(message_type, 0))
            self.topics[topic] = info._replace(message_count=info.message_count + count)

    def _extract_zstd_file(self, path: Path) -> Path:
        """Return a temporary decompressed copy of the readable part, since readers must seek."""
        copy_path = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory()), path.stem)
        try:
            with path.open("rb") as source, copy_path.open("wb") as destination:
                zstandard.ZstdDecompressor().copy_stream(source, destination)
        except zstandard.ZstdError as error:
            self.file_errors.append(_describe_corruption(path.name, error))
        except OSError as error:
            raise BagError(
                f"Cannot decompress {path} into {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to another directory."
            ) from error
        return copy_path

    def _describe_open_failure(self) -> str:
        for path in sorted(self.path.glob("*.bag")) if self.path.is_dir() else [self.path]:
            with path.open("rb") as stream:
                if stream.read(len(_ROS1_MAGIC)) == _ROS1_MAGIC:
                    return (
                        f"{path} is a ROS 1 bag. Convert it with "
                        f"`rosbags-convert --src {path} --dst NEW_DIRECTORY`."
                    )
        cause = "; ".join(self.file_errors) or "the directory has no storage file"
        return (
            f"{self.path} is not a readable ROS 2 bag: {cause}. Expected a bag directory, or an "
            ".mcap or .db3 file."
        )


def read_metadata(directory: Path) -> dict[str, Any]:
    """Return the fields of the bag's metadata.yaml, or {} if it is missing or malformed."""
    try:
        document = yaml.safe_load((directory / METADATA_FILE_NAME).read_bytes())
        return dict(document["rosbag2_bagfile_information"])
    except (FileNotFoundError, yaml.YAMLError, KeyError, TypeError, ValueError):
        return {}


def list_storage_files(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the bag's existing storage files in recording order, and the names of missing ones."""
    # Early versions of rosbag2 prefix each path with the directory's name.
    relative_paths = read_metadata(directory).get("relative_file_paths") or ()
    names = [PurePath(str(path)).name for path in relative_paths] or _infer_file_names(directory)
    paths, missing_names = [], []
    for name in names:
        # The recorder deletes an uncompressed file only when its compressed copy is complete.
        uncompressed_name = name.removesuffix(_ZSTD_SUFFIX)
        variants = (name, uncompressed_name, uncompressed_name + _ZSTD_SUFFIX)
        if path := next(filter(Path.exists, map(directory.joinpath, variants)), None):
            paths.append(path)
        else:
            missing_names.append(name)
    return paths, missing_names


def _infer_file_names(directory: Path) -> list[str]:
    """List storage files without .zstd, in numeric order, with any gaps in NAME_0, NAME_1, ..."""
    names = {path.name.removesuffix(_ZSTD_SUFFIX) for path in directory.iterdir()}
    names = {name for name in names if name.endswith((*STORAGE_TYPES,)) and name[0] != "."}
    split_indices: dict[tuple[str, str], list[int]] = {}
    for match in filter(None, map(_SPLIT_FILE_PATTERN.fullmatch, names)):
        split_indices.setdefault((match[1], match[3]), []).append(int(match[2]))
    for (stem, suffix), indices in split_indices.items():
        if len(indices) > 1 or stem == directory.resolve().name:
            names.update(f"{stem}_{index}{suffix}" for index in range(max(indices)))
    return sorted(
        names, key=lambda name: ([*map(int, re.findall("[0-9]+", Path(name).stem))], name)
    )


def _decode_zstd_record(record: Record) -> Record:
    """Decompress `record` if it starts with zstd's magic number, which no CDR message does."""
    if not record.data.startswith(zstandard.FRAME_HEADER):
        return record
    decompressor = zstandard.ZstdDecompressor().decompressobj()
    return record._replace(data=decompressor.decompress(record.data))


def _describe_corruption(file_name: str, error: Exception) -> str:
    return f"{file_name} is truncated or corrupt ({str(error) or type(error).__name__})"

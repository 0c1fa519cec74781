"""Writes a replay's result bag and video, and replaces earlier outputs only on success."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import cv2
from rclpy.serialization import serialize_message
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from tokag_ros.core.atomic_write import StagedFile
from tokag_ros.msg import Affordance
from tokag_ros.ros.bags.reader import METADATA_FILE_NAME, read_metadata
from tokag_ros.ros.bags.storage import McapFile
from tokag_ros.ros.conversions.outputs import (
    OUTPUT_TYPES,
    build_output_messages,
    draw_reply,
    get_request_topics,
    get_type_name,
)
from tokag_ros.ros.conversions.recording import (
    build_request_message,
    get_request_message,
    get_result_message,
)
from tokag_ros.ros.processing import Reply

# A result bag uses the node's topic names, so that the node's RViz config displays it.
_BASIC_TOPICS = ("records", "requests", "affordance", "heatmap", "peak")  # declared even if empty
RESULT_TOPICS = {name: f"/tokag/{name}" for name in (*_BASIC_TOPICS, "extended_requests", "scene")}
_MIN_VIDEO_FPS, _MAX_VIDEO_FPS = 1.0, 60.0  # The encoder or players fail outside this range.


class ReplyWriter(Protocol):
    def write_reply(self, reply: Reply) -> None: ...

    def close(self) -> None:
        """Complete the output, or raise OSError."""

    def discard(self) -> None:
        """Release the output's resources without completing it."""


class ResultBagWriter:
    """Writes replies to a new MCAP bag at `path`, which embeds its message definitions."""

    def __init__(self, path: Path) -> None:
        self._typestore = build_typestore()
        # Version 9 changed the QoS format, and Humble cannot read it.
        self._writer = Writer(path, version=8, storage_plugin=StoragePlugin.MCAP)
        self._writer.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
        self._writer.open()
        self._connections = {name: self._add_connection(name) for name in _BASIC_TOPICS}

    def write_reply(self, reply: Reply) -> None:
        """Write `reply` at its image's log time, so that both bags play in sync."""
        assert reply.frame is not None
        records = {
            name: build_request_message(reply, OUTPUT_TYPES[name], with_images=False)
            for name in get_request_topics(reply)
        }
        result_message = get_result_message(get_request_message(records["records"]))
        messages = build_output_messages(reply, result_message, RESULT_TOPICS.keys() - records)
        for name, message in (records | messages).items():
            if name not in self._connections:
                self._connections[name] = self._add_connection(name)
            data = serialize_message(message)
            self._writer.write(self._connections[name], reply.frame.arrival_ns, data)

    def _add_connection(self, name: str) -> Any:
        type_name = get_type_name(OUTPUT_TYPES[name])
        return self._writer.add_connection(
            RESULT_TOPICS[name], type_name, typestore=self._typestore
        )

    def close(self) -> None:
        self._writer.close()

    def discard(self) -> None:
        self._writer.abort()


def build_typestore() -> Typestore:
    """Return a rosbags typestore with the standard messages and those of this package."""
    definitions = {}
    for path in Path(inspect.getfile(Affordance)).parent.glob("*.msg"):
        definitions.update(get_types_from_msg(path.read_text(), f"tokag_ros/msg/{path.stem}"))
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    typestore.register(definitions)
    return typestore


def contains_only_result_bag(directory: Path) -> bool:
    """Return whether `directory` is empty, or is an unmodified result bag of any release."""
    paths = list(directory.iterdir())
    if not paths:
        return True
    if not all(path.is_file() and not path.is_symlink() for path in paths):
        return False
    metadata = read_metadata(directory)
    names = [path.name for path in paths if path.name != METADATA_FILE_NAME]
    if len(names) != 1 or metadata.get("relative_file_paths") != names:
        return False
    # A recording of the running node has the same topics, but also a distro and QoS profiles.
    topics = [entry["topic_metadata"] for entry in metadata.get("topics_with_message_count") or ()]
    if metadata.get("ros_distro") != "rosbags" or not topics or not names[0].endswith(".mcap"):
        return False
    if any(topic.get("offered_qos_profiles") for topic in topics):
        return False
    topic_names = {topic["name"] for topic in topics}
    topic_names.update(name for name, _ in McapFile(directory / names[0]).message_counts)
    return topic_names.issubset(RESULT_TOPICS.values())


class OverlayVideoWriter:
    """Writes each reply's overlay to an MPEG-4 file at `path`, at the size of the first image."""

    def __init__(self, path: Path, frames_per_s: float) -> None:
        self._path = path
        self._frames_per_s = round(min(max(frames_per_s, _MIN_VIDEO_FPS), _MAX_VIDEO_FPS), 2)
        self._size = (0, 0)  # width, height
        self._frame_count = 0
        self._writer: cv2.VideoWriter | None = None

    def write_reply(self, reply: Reply) -> None:
        if reply.rgb is None:  # The image could not be decoded.
            return
        if self._writer is None:
            self._size = (reply.rgb.shape[1], reply.rgb.shape[0])
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            self._writer = cv2.VideoWriter(str(self._path), codec, self._frames_per_s, self._size)
            if not self._writer.isOpened():
                raise OSError("OpenCV cannot open an MPEG-4 encoder at {} x {}".format(*self._size))
        rgb = cv2.resize(draw_reply(reply), self._size)
        self._writer.write(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
        self._frame_count += 1

    def close(self) -> None:
        if self._writer is None:
            raise OSError("no image could be decoded")
        self._writer.release()
        # OpenCV does not report failed writes, so the file is read back.
        capture, readable_count = cv2.VideoCapture(str(self._path), cv2.CAP_FFMPEG), 0
        while capture.grab():
            readable_count += 1
        capture.release()
        if readable_count != self._frame_count:
            raise OSError(
                f"{readable_count} of {self._frame_count} frames are readable; the disk may be full"
            )

    def discard(self) -> None:
        if self._writer is not None:
            self._writer.release()


class StagedOutputs(contextlib.AbstractContextManager["StagedOutputs"]):
    """Opens a writer at a staging path for each target path in `writer_factories`.

    The outputs are discarded on exit unless `replace_targets` or `save_partial_outputs` was called.
    """

    def __init__(self, writer_factories: Mapping[Path, Callable[[Path], ReplyWriter]]) -> None:
        self._writers: dict[StagedFile, ReplyWriter] = {}
        self._has_partial_outputs = False
        with contextlib.ExitStack() as exit_stack:
            for target, open_writer in writer_factories.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                staged_file = exit_stack.enter_context(StagedFile(target))
                with self._handle_write_error(staged_file):
                    self._writers[staged_file] = open_writer(staged_file.path)
                exit_stack.callback(self._writers[staged_file].discard)
            self._exit_stack = exit_stack.pop_all()

    def __exit__(self, *exception_info: object) -> None:
        with contextlib.suppress(OSError):  # Discarding flushes, which fails again on a full disk.
            self._exit_stack.close()

    def write_reply(self, reply: Reply) -> None:
        for staged_file, writer in self._writers.items():
            with self._handle_write_error(staged_file):
                writer.write_reply(reply)
        self._has_partial_outputs = True

    def replace_targets(self) -> None:
        """Move each output to its target, but only after all of them are synced to disk."""
        self._close_writers()
        for staged_file in self._writers:
            staged_file.replace_target()

    def save_partial_outputs(self) -> list[Path]:
        """Move the outputs so far to unused paths and return these. A failed write leaves none."""
        if not self._has_partial_outputs:
            return []
        self._close_writers()
        return [file.path.rename(_find_unused_path(file)) for file in self._writers]

    def _close_writers(self) -> None:
        self._has_partial_outputs = False
        for staged_file, writer in self._writers.items():
            with self._handle_write_error(staged_file):
                writer.close()
                staged_file.sync()

    @contextlib.contextmanager
    def _handle_write_error(self, staged_file: StagedFile) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._has_partial_outputs = False
            cause = error.strerror or error
            raise OSError(f"Cannot write {staged_file.target}: {cause}") from error


def _find_unused_path(staged_file: StagedFile) -> Path:
    """Return the first unused path of NAME, NAME.partial, NAME.partial2, ..., keeping a suffix."""
    target = staged_file.target
    stem, suffix = (target.name, "") if staged_file.path.is_dir() else (target.stem, target.suffix)
    infixes = itertools.chain(["", ".partial"], map(".partial{}".format, itertools.count(2)))
    paths = (target.with_name(stem + infix + suffix) for infix in infixes)
    return next(path for path in paths if not (path.exists() or path.is_symlink()))

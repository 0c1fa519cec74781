"""Reads one MCAP or sqlite3 storage file of a bag, even if it is truncated or has no index."""

from __future__ import annotations

import abc
import contextlib
import heapq
import io
import itertools
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from mcap import records
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader

_Channel = tuple[str, str]  # topic, message type


class Record(NamedTuple):
    """A serialized message, with the time at which the recorder received it."""

    topic: str
    message_type: str
    log_time_ns: int
    data: bytes


class StorageFile(abc.ABC):
    """A storage file. Each iterator opens the file itself, so several can be in use at once.

    Without a usable summary, the messages are counted by a scan that stops at the first corrupt
    one. `scan_error` then holds the parser's exception.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.message_counts: Counter[_Channel] = Counter()
        self.time_range_ns = (0, 0)  # the first and last log times
        self.scan_error: Exception | None = None
        self._is_indexed = False
        with contextlib.suppress(Exception):  # The parsers raise any type for corrupt data.
            self._read_summary()
            return
        first_ns, last_ns = 2**64, 0
        try:
            for topic, message_type, log_time_ns, _ in self._scan_records():
                self.message_counts[topic, message_type] += 1
                first_ns, last_ns = min(first_ns, log_time_ns), max(last_ns, log_time_ns)
        except Exception as error:
            self.scan_error = error
        self.time_range_ns = first_ns, last_ns

    def read_records(self, topics: Collection[str]) -> Iterator[Record]:
        """Return the records of `topics` that `message_counts` includes, ordered by log time."""
        channels = [channel for channel in +self.message_counts if channel[0] in topics]
        if channels and self._is_indexed:
            return self._read_indexed_records({topic for topic, _ in channels})
        # A converter may write topic after topic. Merging one scan per topic uses constant memory.
        return (record for *_, record in heapq.merge(*map(self._scan_channel, channels)))

    def _scan_channel(self, channel: _Channel) -> Iterator[tuple[int, int, Record]]:
        """Return (log time, index in the file, record) for each readable record of `channel`."""
        entries = (
            (record.log_time_ns, index, record)
            for index, record in enumerate(self._scan_records())
            if (record.topic, record.message_type) == channel
        )
        return itertools.islice(entries, self.message_counts[channel])

    @abc.abstractmethod
    def _read_summary(self) -> None:
        """Set `message_counts`, `time_range_ns` and `_is_indexed` without a scan, or raise."""

    @abc.abstractmethod
    def _read_indexed_records(self, topics: Collection[str]) -> Iterator[Record]:
        """Yield the records of `topics` by log time, using the file's index."""

    @abc.abstractmethod
    def _scan_records(self) -> Iterator[Record]:
        """Yield all records in file order, and raise at the first corrupt one."""


class McapFile(StorageFile):
    def _read_summary(self) -> None:
        with self._open_stream() as stream:
            summary = SeekingReader(stream).get_summary()
        if not (summary and summary.statistics and summary.statistics.channel_message_counts):
            raise LookupError("The summary has no message counts.")
        statistics = summary.statistics
        message_counts: Counter[_Channel] = Counter()
        for channel_id, count in statistics.channel_message_counts.items():
            channel = summary.channels[channel_id]
            message_type = summary.schemas[channel.schema_id].name if channel.schema_id else ""
            message_counts[channel.topic, message_type] += count
        self.message_counts = message_counts
        self.time_range_ns = statistics.message_start_time, statistics.message_end_time
        # Without both chunk and message indexes, mcap sorts the file in memory or skips chunks.
        self._is_indexed = any(chunk.message_index_offsets for chunk in summary.chunk_indexes)

    def _read_indexed_records(self, topics: Collection[str]) -> Iterator[Record]:
        with self._open_stream() as stream:
            reader = SeekingReader(stream, validate_crcs=True)
            for schema, channel, message in reader.iter_messages(topics):
                message_type = schema.name if schema else ""
                yield Record(channel.topic, message_type, message.log_time, message.data)

    def _scan_records(self) -> Iterator[Record]:
        schema_names: dict[int, str] = {}
        channels: dict[int, _Channel] = {}
        with self._open_stream() as stream:
            for item in StreamReader(stream, validate_crcs=True).records:
                if isinstance(item, records.Schema):
                    schema_names[item.id] = item.name
                elif isinstance(item, records.Channel):
                    channels[item.id] = (item.topic, schema_names.get(item.schema_id, ""))
                elif isinstance(item, records.Message):
                    yield Record(*channels[item.channel_id], item.log_time, item.data)

    def _open_stream(self) -> io.BufferedReader:
        return _ExactReader(io.FileIO(self.path))


class _ExactReader(io.BufferedReader):
    """Raises EOFError on a short read, which mcap would accept as a complete message."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size is not None and len(data) < size:
            raise EOFError("unexpected end of file")
        return data


class SqliteFile(StorageFile):
    def _read_summary(self) -> None:
        with self._open_database() as database:
            channels = self._read_channels(database)
            rows = database.execute(
                "SELECT topic_id, count(*), min(timestamp), max(timestamp) FROM messages "
                "GROUP BY topic_id"
            ).fetchall()
        message_counts: Counter[_Channel] = Counter()
        for topic_id, count, _, _ in rows:
            message_counts[channels[topic_id]] += count
        self.time_range_ns = min(row[2] for row in rows), max(row[3] for row in rows)
        self.message_counts, self._is_indexed = message_counts, True

    def _read_indexed_records(self, topics: Collection[str]) -> Iterator[Record]:
        with self._open_database() as database:
            topic_ids = ",".join(
                str(topic_id)
                for topic_id, (topic, _) in self._read_channels(database).items()
                if topic in topics
            )
            clauses = f"WHERE topic_id IN ({topic_ids}) ORDER BY timestamp"
            yield from self._select_records(database, clauses)

    def _scan_records(self) -> Iterator[Record]:
        with self._open_database() as database:
            # Without this, SQLite rejects a file that is shorter than its header declares.
            database.execute("PRAGMA writable_schema = ON")
            yield from self._select_records(database, "ORDER BY id")

    def _select_records(self, database: sqlite3.Connection, clauses: str) -> Iterator[Record]:
        channels = self._read_channels(database)
        query = f"SELECT topic_id, timestamp, data FROM messages {clauses}"
        for topic_id, log_time_ns, data in database.execute(query):
            yield Record(*channels[topic_id], log_time_ns, data)

    def _read_channels(self, database: sqlite3.Connection) -> dict[int, _Channel]:
        return {row[0]: row[1:] for row in database.execute("SELECT id, name, type FROM topics")}

    def _open_database(self) -> contextlib.closing[sqlite3.Connection]:
        path = self.path.resolve()
        # `immutable` creates no auxiliary files, but ignores the write-ahead log, which holds the
        # last messages of a killed recorder.
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        return contextlib.closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True))


STORAGE_TYPES: dict[str, type[StorageFile]] = {".mcap": McapFile, ".db3": SqliteFile}

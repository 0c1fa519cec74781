"""Caches scored cases in SQLite, so that an interrupted evaluation can resume.

A record's key is a hash of everything that the record depends on. Changed data, settings, weights
or code therefore cause a cache miss, never a stale result.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cv2

from tokag_ros.evaluation.datasets import Case, compute_file_digest
from tokag_ros.evaluation.metrics import CaseRecord, EvaluationProtocol
from tokag_ros.grounding import Settings
from tokag_ros.grounding.examples import ExampleStore
from tokag_ros.models.weights import get_model_fingerprint

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_HASHED_SUBPACKAGES = ("geometry", "core", "models", "pipeline", "grounding", "evaluation")
_HASHED_SUFFIXES = (".py", ".json", ".safetensors")  # code, and fitted weights
_HASHED_LIBRARIES = ("torch", "transformers", "numpy", "pillow")
_LOCK_TIMEOUT_S = 60  # A write waits this long for a concurrent run's write to finish.


class ResultCache:
    """A persistent mapping from `compute_case_key` hashes to records."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        connection.execute("CREATE TABLE IF NOT EXISTS records (key PRIMARY KEY, fields, preview)")

    def get_record(self, key: str) -> CaseRecord | None:
        query = "SELECT fields, preview FROM records WHERE key = ?"
        row = self._connection.execute(query, (key,)).fetchone()
        return CaseRecord(**json.loads(row[0]), preview_png=row[1]) if row else None

    def store_record(self, key: str, record: CaseRecord) -> None:
        """Insert or replace the record under `key`, and commit immediately."""
        row = key, json.dumps(record.as_json()), record.preview_png
        with self._connection:
            self._connection.execute("REPLACE INTO records VALUES (?, ?, ?)", row)


@contextmanager
def open_result_cache() -> Iterator[ResultCache]:
    """Open the user's cache, which concurrent runs may share. SQLite errors become OSError."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache_home / "tokag_ros" / "eval.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S)) as connection:
            yield ResultCache(connection)
    except sqlite3.Error as error:
        raise OSError(
            f"The result cache {path} is unusable: {error}. Delete the file and run again."
        ) from error


def compute_run_key(
    settings: Settings, protocol: EvaluationProtocol, models_description: str
) -> str:
    """Hash the inputs that all cases of a run share.

    Call this after the models have loaded, because loading may update their files.
    `models_description` contains the device and dtype that "auto" resolved to.
    """
    store = ExampleStore(settings.examples)
    source_paths = sorted(
        path
        for name in _HASHED_SUBPACKAGES
        for path in (_PACKAGE_DIRECTORY / name).rglob("*.*")
        if path.suffix in _HASHED_SUFFIXES
    )
    return _compute_digest(
        dataclasses.asdict(settings),
        protocol.grid_size,
        models_description,
        [get_model_fingerprint(name) for name in settings.model_names.values()],
        [compute_file_digest(path) for path in source_paths],
        [(entry, store.get_version(entry)) for entry in store.list_entries()]
        if settings.examples
        else [],
        [cv2.__version__, *map(version, _HASHED_LIBRARIES)],
    )


def compute_case_key(run_key: str, case: Case, protocol: EvaluationProtocol) -> str:
    """Hash `run_key` with the file contents, the query and the examples of `case`."""
    examples = [(example.file_digests, protocol.teach_by_click) for example in case.examples]
    query = case.action, case.object, protocol.use_part_names and case.part, repr(case.placement)
    return _compute_digest(run_key, case.file_digests, *query, examples)


def _compute_digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()

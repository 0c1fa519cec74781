"""Atomic replacement of a file or directory, so that a failed write leaves the old one intact."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

STAGING_PREFIX = ".tokag-"  # the name prefix of the hidden staging directories


class StagedFile(contextlib.AbstractContextManager["StagedFile"]):
    """A temporary `path` with the name of `target`, on the same file system.

    It is deleted on exit, unless `replace_target` has moved it.
    """

    def __init__(self, target: Path) -> None:
        self.target = target.resolve()  # A symlink's destination is replaced, not the symlink.
        if self.target.exists() and not (self.target.is_file() or self.target.is_dir()):
            raise OSError(f"cannot write {target}: it is a device or a pipe, not a file")
        try:
            self._directory = tempfile.TemporaryDirectory(
                prefix=STAGING_PREFIX, dir=self.target.parent
            )
        except OSError as error:  # Report `target`, not the staging directory.
            raise OSError(error.errno, error.strerror, str(target)) from error
        self.path = Path(self._directory.name, target.name or self.target.name)

    def __exit__(self, *exception: object) -> None:
        self._directory.cleanup()

    def sync(self) -> None:
        """Flush `path` to disk. Call it before `replace_target`: a full disk may only fail here."""
        for path in self.path.iterdir() if self.path.is_dir() else [self.path]:
            with path.open("rb") as file:
                os.fsync(file.fileno())

    def replace_target(self) -> None:
        """Move `path` to `target`, keeping the permissions of an existing `target`."""
        if self.target.exists():
            shutil.copymode(self.target, self.path)
        if not (self.path.is_dir() and self.target.is_dir()):
            self.path.replace(self.target)
            return
        # rename(2) cannot replace a non-empty directory.
        backup_path = self.target.rename(self.path.with_name(f"{self.path.name}.old"))
        try:
            self.path.rename(self.target)
        except BaseException:
            backup_path.rename(self.target)
            raise


@contextlib.contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `target` if the block raises no exception."""
    with StagedFile(target) as staged_file:
        yield staged_file.path
        staged_file.sync()
        staged_file.replace_target()

"""Resolving a model's hub id or directory to checkpoint files on disk."""

from __future__ import annotations

import math
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open

from tokag_ros.models import ModelError

# No pickles and no code: nothing that is downloaded can execute.
_FILE_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
FETCH_ADVICE = (
    "Run `tokag fetch` with the same preset where there is a network, give a directory that holds "
    "the model, or use the small models with preset:=cpu (--preset cpu)."
)


def fetch_model(name: str) -> Path:
    """Download the missing files of the model `name`, and return its directory."""
    try:
        return _resolve_snapshot(name, offline=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{name} is not a directory and could not be downloaded ({reason}). {FETCH_ADVICE}"
        ) from error


def find_local_model(name: str) -> Path | None:
    """Return the directory of the model `name`, or None if its weights are not on disk."""
    try:
        directory = _resolve_snapshot(name, offline=True)
    except (OSError, ValueError):
        return None
    return directory if any(directory.glob("*.safetensors")) else None


def locate_model(name: str) -> Path:
    """Return the directory of the model `name`, downloading it only if it is not on disk."""
    return find_local_model(name) or fetch_model(name)


def get_model_fingerprint(name: str) -> list[tuple[str, int, int]]:
    """Return the path, size in bytes and modification time in ns of each local file of `name`."""
    if not (directory := find_local_model(name)):
        return []
    paths = sorted(path.resolve() for path in directory.iterdir() if path.is_file())
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def count_parameters(name: str) -> int:
    """Return the number of weights of the model `name`, from its files' headers."""
    count = 0
    for path in locate_model(name).glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    return count


def _resolve_snapshot(name: str, offline: bool) -> Path:
    if (directory := Path(name).expanduser()).is_dir():
        return directory
    return Path(
        snapshot_download(
            name, allow_patterns=_FILE_PATTERNS, ignore_patterns="*/*", local_files_only=offline
        )
    )

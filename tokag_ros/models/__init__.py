"""All code that uses torch or transformers. Importing this module loads neither."""

import sys


class ModelError(RuntimeError):
    """A model cannot be downloaded, loaded or run."""


class TextError(ValueError):
    """A model does not accept this text."""


def describe_missing_module(name: str | None) -> str:
    """Return a message that names the interpreter, since the cause is often an inactive venv."""
    return (
        f"the Python at {sys.executable} has no module {name!r}. Source ROS 2 and activate the "
        "virtual environment that holds requirements.txt, or start the command with scripts/run"
    )


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation, which on a CPU is a plain RuntimeError."""
    markers = ("out of memory", "can't allocate memory", "alloc_failed")
    return isinstance(error, MemoryError) or any(marker in str(error).lower() for marker in markers)

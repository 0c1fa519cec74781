"""Dispatches `tokag` to a subcommand, and converts exceptions to a message and an exit code."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence

from tokag_ros.models import ModelError, describe_missing_module

# Each key names a module of this package that defines `add_arguments(parser)` and `run(args)`,
# which returns the exit code. The value is the command's help text.
COMMANDS = {
    "demo": "run the node on a sample RGB-D frame, send it one request, and track the part",
    "ground": "find the part of an object that an action needs, in one image",
    "detect": "list the objects in one image, by name or all that stand on a surface",
    "place": "find where to put an object down, in one image",
    "teach": "store an example of a part from a click or a mask, or list or delete examples",
    "replay": "run recorded requests or new queries on a bag, and compare the results",
    "eval": "evaluate settings on a labelled dataset",
    "bench": "measure the latency of the presets and of the paper's procedure",
    "fetch": "download a preset's weights for offline use",
}
EXIT_USAGE_ERROR = 2
# Shells report termination by a signal as 128 plus the signal's number.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv`, which defaults to `sys.argv[1:]`, and return its exit code.

    The code is 0 for success, 1 for a status other than OK, and 2 for invalid usage or input.
    """
    limit_numpy_threads()
    args = _parse_arguments(list(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's answer may contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # After SIGHUP, the terminal is closed.
            print(f"tokag {args.command}: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Redirecting stdout prevents a second
        # BrokenPipeError when Python flushes it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except ModuleNotFoundError as error:
        print(
            f"tokag {args.command}: error: {describe_missing_module(error.name)}", file=sys.stderr
        )
        return EXIT_USAGE_ERROR
    except (ValueError, OSError, ModelError) as error:
        print(f"tokag {args.command}: error: {_format_error(error)}", file=sys.stderr)
        return EXIT_USAGE_ERROR


def limit_numpy_threads() -> None:
    """Default OpenBLAS to one thread. This has an effect only before NumPy is imported.

    The matrix products in NumPy are small, and its threads would compete with those of torch.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse `argv`, importing only the module of the selected subcommand."""
    parser = argparse.ArgumentParser(
        prog="tokag", description="Find the part of an object for an action, such as: hold, cup."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description)
        if argv[:1] == [name]:
            module = importlib.import_module(f"tokag_ros.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser.parse_args(argv)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


if __name__ == "__main__":
    sys.exit(main())

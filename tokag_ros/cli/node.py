"""The `tokag_node` command."""

from __future__ import annotations

import importlib.util
import os
import sys

from tokag_ros.cli.main import EXIT_USAGE_ERROR, limit_numpy_threads
from tokag_ros.models import describe_missing_module

_USAGE = """\
usage: tokag_node [--ros-args [-p NAME:=VALUE] [-r TOPIC:=NEW] [--params-file FILE] ...]

Run the tokag node. It reads image, depth and camera_info, and serves ~/ground_affordance.

example: tokag_node --ros-args -p preset:=cpu -r image:=/camera/color/image_raw"""


def main() -> int:
    """Run the node. Exits with 0 after a signal, and 2 for bad arguments or a missing module."""
    arguments = sys.argv[1:]
    if {"-h", "--help"} & set(arguments):
        print(_USAGE)
        return 0
    if arguments and arguments[0] != "--ros-args":
        return _report_error(f"{arguments[0]} must come after --ros-args\n{_USAGE}")
    # The model thread imports these later, when the node already appears to be running.
    for name in ("torch", "transformers"):
        if importlib.util.find_spec(name) is None:
            return _report_error(describe_missing_module(name))
    limit_numpy_threads()
    try:
        from tokag_ros.ros.node.lifecycle import run_node
        from tokag_ros.ros.node.parameters import check_parameter_arguments

        check_parameter_arguments(arguments)
        run_node(sys.argv)
    except KeyboardInterrupt:
        pass
    except ModuleNotFoundError as error:
        return _report_error(describe_missing_module(error.name))
    except (ValueError, RuntimeError) as error:  # an invalid setting, or an rcl parse error
        return _report_error(str(error))
    # A normal exit would join the model thread, which may be in a download or a forward pass.
    sys.stdout.flush()
    os._exit(0)


def _report_error(message: str) -> int:
    print(f"tokag_node: error: {message}", file=sys.stderr)
    return EXIT_USAGE_ERROR


if __name__ == "__main__":
    sys.exit(main())

"""Compare two files of `tokag eval --records`, such as those before and after a refactoring.

    python benchmarks/compare_records.py before.jsonl after.jsonl

It prints each field that differs, except timings, and exits with status 1 if there is one.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

IGNORED_KEYS = {"seconds", "timings"}


def find_differences(before: Any, after: Any, path: str, tolerance: float) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            if key not in IGNORED_KEYS:
                values = before.get(key), after.get(key)
                yield from find_differences(*values, f"{path}/{key}", tolerance)
    elif isinstance(before, float) and isinstance(after, float):
        if not math.isclose(before, after, abs_tol=tolerance):
            yield f"{path}: {before} -> {after}"
    elif before != after:
        yield f"{path}: {before!r} -> {after!r}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", type=Path, nargs=2, metavar="RECORDS.jsonl")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="absolute, for floats")
    args = parser.parse_args()
    before, after = (list(map(json.loads, path.read_text().splitlines())) for path in args.paths)
    differences = list(find_differences(before, after, "record", args.tolerance))
    print(*differences, f"{len(after)} records, {len(differences)} differences", sep="\n")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())

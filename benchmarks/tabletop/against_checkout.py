"""Time the cpu preset against another checkout's, alternately, on visible objects.

    git worktree add ../old COMMIT
    python benchmarks/tabletop/against_checkout.py tabletop/held_out.csv ../old

Each checkout runs in its own process, in float32. Every request has a new frame. The first request
is timed from the process's start, and each later query runs once new and once with cached texts.
"""

import argparse
import csv
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

WORKER_GROUNDERS = []  # in each worker, its checkout's Grounder


class Measurement(NamedTuple):
    wall_s: float
    cpu_s: float  # of all threads; other processes disturb it less than `wall_s`
    peak_memory_gb: float
    has_region: bool


def measure_request(checkout: Path, rgb: np.ndarray, action: str, name: str) -> Measurement:
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    if not WORKER_GROUNDERS:
        sys.path.insert(0, str(checkout))
        from tokag_ros.grounding import Grounder

        WORKER_GROUNDERS.append(Grounder.from_preset("cpu", device="cpu", dtype="float32"))
    result = WORKER_GROUNDERS[0].ground(rgb, action, name)
    peak_memory_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    wall_s, cpu_s = time.perf_counter() - start_s, time.process_time() - start_cpu_s
    return Measurement(wall_s, cpu_s, peak_memory_gb, bool(result.regions))


def print_comparison(label: str, pairs: list[list[Measurement]]) -> None:
    columns = []
    for field in ("wall_s", "cpu_s"):
        this, other = (
            statistics.median(getattr(item, field) for item in measurements)
            for measurements in zip(*pairs, strict=True)
        )
        columns.append(f"{field} {this:.1f} against {other:.1f} ({other / this:.1f}x)")
    print(f"{label}: {', '.join(columns)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--every", type=int, default=4, help="take every Nth request")
    parser.add_argument("--no-repeat", action="store_true", help="run each query only once")
    args = parser.parse_args()
    rows = [row for row in csv.DictReader(args.index.read_text().splitlines()) if row["mask"]]
    checkouts = Path(__file__).resolve().parents[2], args.checkout.resolve()
    spawn, noise = multiprocessing.get_context("spawn"), np.random.default_rng(0)
    workers = {checkout: ProcessPoolExecutor(1, spawn) for checkout in checkouts}

    def measure_pair(row: dict[str, str]) -> list[Measurement]:
        rgb = np.array(Image.open(args.index.parent / row["image"]).convert("RGB"))
        request = rgb ^ noise.integers(2, size=rgb.shape, dtype=np.uint8), row["action"]
        return [
            worker.submit(measure_request, checkout, *request, row["object"]).result()
            for checkout, worker in workers.items()
        ]

    first_row, *other_rows = rows[:: args.every]
    print_comparison("new process to first answer", [pair := measure_pair(first_row)])
    pairs_by_phase = {"new query": []} | ({} if args.no_repeat else {"repeated query": []})
    for row in other_rows:
        for phase, pairs in pairs_by_phase.items():
            pair = measure_pair(row)
            if all(item.has_region for item in pair):  # an early refusal is not comparable
                pairs.append(pair)
                print_comparison(f"  {row['action']}, {row['object']}, {phase}", [pair])
    for phase, pairs in pairs_by_phase.items():
        print_comparison(f"{phase}, median of {len(pairs)} requests", pairs)
    print(f"peak memory, GB: {pair[0].peak_memory_gb:.1f} against {pair[1].peak_memory_gb:.1f}")


if __name__ == "__main__":
    main()

"""Soak test of the node on tiny random checkpoints: scripts/run python benchmarks/soak.py

Four threads call the service under a 30 Hz stream, while the camera is repeatedly killed and
restarted with earlier stamps. It passes if every call gets its own response with an expected
status, and the node's resident memory grows by at most 5% after the warm-up.
"""

import argparse
import collections
import itertools
import json
import math
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from sensor_msgs.msg import Image

from tokag_ros.grounding import Status

sys.path.append(str(Path(__file__).parents[1] / "test"))
from node_harness import FakeCamera, make_frame_builder, start_tiny_node

NAMESPACE = "/soak"
THREAD_COUNT = 4
ROUND_COUNT = 20
WARM_UP_ROUND_COUNT = 2
MAX_MEMORY_GROWTH = 0.05
EXPECTED_STATUSES = {"OK", "STALE_IMAGE", "NO_IMAGE", "NO_DEPTH"}


def run_camera(first_stamp_s: float) -> None:
    """Publish frames with stamps from `first_stamp_s` on, until the process is killed."""
    offset_s = first_stamp_s - time.time()
    build_frame = make_frame_builder(640, 480)
    with FakeCamera(NAMESPACE, build_frame, rate_hz=30, clock=lambda: time.time() + offset_s):
        threading.Event().wait()


def run_soak(call_count: int, directory: Path) -> dict:
    status_counts, rss_mb = collections.Counter(), []
    call_indices = itertools.count()
    calls_per_round = math.ceil(call_count / ROUND_COUNT)
    with (
        start_tiny_node(NAMESPACE, directory) as (node_process, client),
        ThreadPoolExecutor(THREAD_COUNT) as pool,
    ):
        # The node draws an overlay only if the topic has a subscriber.
        client.node.create_subscription(Image, "tokag/overlay", lambda _: None, 1)

        def call_service(_: int) -> str:
            index = next(call_indices)
            name = f"cup {index}"  # Every query is new, so that an unbounded cache would grow.
            try:
                affordance = client.ground(object=name, include_images=index % 10 == 0).affordance
            except AssertionError:
                return "NO_RESPONSE"
            status = Status(affordance.status).name
            if status not in EXPECTED_STATUSES:
                print(f"call {index}: {status}, {affordance.message}", file=sys.stderr)
            return status if affordance.object == name else "MISMATCHED_RESPONSE"

        for round_index in range(ROUND_COUNT):
            # Each camera starts 1,000 s before the previous one. It is killed with calls in flight.
            command = [sys.executable, __file__, f"--camera={1000.0 * (ROUND_COUNT - round_index)}"]
            with subprocess.Popen(command) as camera_process:
                try:
                    client.wait_for_status(Status.OK)
                    statuses = pool.map(call_service, range(calls_per_round))
                    status_counts.update(itertools.islice(statuses, calls_per_round * 9 // 10))
                    rss_mb.append(psutil.Process(node_process.pid).memory_info().rss / 1e6)
                finally:
                    camera_process.kill()
            status_counts.update(statuses)
            client.wait_for_status(Status.STALE_IMAGE)
            print(f"round {round_index + 1}/{ROUND_COUNT}: {rss_mb[-1]:.0f} MB", file=sys.stderr)
    rss_mb = rss_mb[WARM_UP_ROUND_COUNT:]
    memory_growth = max(rss_mb) / rss_mb[0] - 1
    return {
        "calls": status_counts.total(),
        "statuses": status_counts,
        "camera_kills": ROUND_COUNT,
        "memory_after_warm_up_mb": round(rss_mb[0]),
        "memory_at_end_mb": round(rss_mb[-1]),
        "peak_growth_percent": round(100 * memory_growth, 1),
        "passed": status_counts.keys() <= EXPECTED_STATUSES and memory_growth <= MAX_MEMORY_GROWTH,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000, help="including 10%% for the warm-up")
    parser.add_argument("--camera", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.camera is not None:
        run_camera(args.camera)
    with tempfile.TemporaryDirectory() as directory:
        report = run_soak(args.calls, Path(directory))
    print(json.dumps(report, indent=2))
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())

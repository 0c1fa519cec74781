"""Measure the node's overhead: scripts/run python benchmarks/node_overhead.py

The node runs on tiny random checkpoints under an RGB-D stream. For each image size, this prints
its CPU use while idle, and the service's round-trip time without the models' stages.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from diagnostic_msgs.msg import DiagnosticArray

from tokag_ros.grounding import Status

sys.path.append(str(Path(__file__).parents[1] / "test"))
from node_harness import FakeCamera, NodeClient, make_frame_builder, start_tiny_node

NAMESPACE = "/overhead"
# (width, height, rate_hz). Each stream has the bandwidth of 720p at 30 Hz.
STREAMS = [(1280, 720, 30.0), (1920, 1080, 13.3), (3840, 2160, 3.3)]
NON_MODEL_STAGES = ("heatmap", "pose", "total")


def generate_call_timings(client: NodeClient) -> Iterator[dict[str, float]]:
    """Call the service repeatedly. Yields the timings of each call with a pose in a new frame."""
    previous_stamp = None
    while True:
        start_s = time.perf_counter()
        response = client.ground()
        round_trip_ms = 1e3 * (time.perf_counter() - start_s)
        affordance = response.affordance
        stages_ms = {timing.stage: 1e3 * timing.seconds for timing in affordance.timings}
        models_ms = sum(stages_ms[name] for name in stages_ms.keys() - NON_MODEL_STAGES)
        if response.success and affordance.header.stamp != previous_stamp:
            yield {
                "round_trip_minus_models_ms": round_trip_ms - models_ms,
                "of_which_node_ms": round_trip_ms - stages_ms["total"],
                "of_which_heatmap_ms": stages_ms["heatmap"],
                "of_which_pose_ms": stages_ms["pose"],
            }
        previous_stamp = affordance.header.stamp


def measure_stream(client: NodeClient, node_pid: int, idle_s: float, call_count: int) -> dict:
    """Return the node's idle load over `idle_s`, and the median timings of `call_count` calls."""
    client.wait_for_status(Status.OK, not_before=client.node.get_clock().now().to_msg())
    with client.record_topic(DiagnosticArray, "/diagnostics") as reports:
        cpu_percent = psutil.Process(node_pid).cpu_percent(idle_s)
    calls = list(itertools.islice(generate_call_timings(client), call_count))
    pairs = [pair for report in reports for pair in report.status[0].values]
    rates_hz = [float(pair.value) for pair in pairs if pair.key == "frame_rate_hz"]
    return {
        "received_hz": statistics.median(rates_hz),
        "idle_cpu_percent": cpu_percent,
        **{key: round(statistics.median(call[key] for call in calls), 1) for key in calls[0]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=30)
    parser.add_argument("--idle-seconds", type=float, default=10.0)
    parser.add_argument("--sizes", type=int, default=len(STREAMS), help="how many, from 720p up")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        start_tiny_node(NAMESPACE, Path(directory)) as (node_process, client),
    ):
        client.set_parameters(max_frame_age=0.0)  # DDS can take over 1 s to deliver a 4K frame.
        for width, height, rate_hz in STREAMS[: args.sizes]:
            with FakeCamera(NAMESPACE, make_frame_builder(width, height), rate_hz=rate_hz):
                row = measure_stream(client, node_process.pid, args.idle_seconds, args.calls)
            print(json.dumps({"size": f"{width}x{height}", **row}), flush=True)


if __name__ == "__main__":
    main()

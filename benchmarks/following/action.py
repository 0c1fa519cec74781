"""Measure the rate, latency and memory of one goal of ~/track_affordance, with the cpu preset.

    PYTHONPATH=test python benchmarks/following/action.py DIRECTORY [--wide] [--seconds 1200]

DIRECTORY is as for kitchen.py. A separate camera process plays four seconds of it forward and
backward at 30 Hz, in which a mug leaves the view and returns.
"""

import argparse
import collections
import itertools
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import kitchen
import numpy as np
import psutil
from camera_messages import make_header, make_image
from node_harness import (
    NODE_COMMAND,
    FakeCamera,
    NodeClient,
    build_ros_args,
    get_stamp_s,
    run_process,
    wait_until,
)
from sensor_msgs.msg import CameraInfo

from tokag_ros.following import FOLLOW_STAGE
from tokag_ros.grounding import Status

NAMESPACE = "/following"
PROFILE = Path(__file__).parents[2] / "config/fastdds_large_images.xml"
FRAME_INDICES = range(335, 455)


def make_frame_builder(directory: Path, is_wide: bool) -> Callable[[float], dict]:
    """Return a function from a stamp to messages. `is_wide` upscales 640 x 360 to 1280 x 720."""
    scale, top, camera = (2, 120, kitchen.CAMERA) if is_wide else (1, 0, kitchen.CAMERA)
    k = scale * np.array([camera.fx, 0, camera.cx, 0, camera.fy, camera.cy - top, 0, 0, 1 / scale])
    size = 640 * scale, (480 - top) * scale
    info, frames = CameraInfo(width=size[0], height=size[1], k=k), []
    for index in FRAME_INDICES:
        rgb, depth_m, _ = kitchen.read_frame(directory, index)
        depth_mm = np.rint(1000 * depth_m[top:]).astype(np.uint16)
        depth = make_image(cv2.resize(depth_mm, size, interpolation=cv2.INTER_NEAREST), "16UC1")
        color = make_image(cv2.resize(rgb[top:], size), "rgb8")
        frames.append({"camera_info": info, "depth": depth, "image": color})
    looped = itertools.cycle(frames + frames[-2:0:-1])

    def build_frame(stamp_s: float) -> dict:
        messages = next(looped)
        for message in messages.values():
            message.header = make_header(stamp_s)
        return messages

    return build_frame


def measure_goal(client: NodeClient, node: psutil.Process, duration_s: float) -> dict:
    followed, grounded = [], []

    def record_feedback(feedback) -> None:
        now_s, affordance = time.time(), feedback.affordance
        stages = {timing.stage: timing.seconds for timing in affordance.timings}
        row = now_s, now_s - get_stamp_s(affordance), stages.get("total", 0), affordance.status
        (followed if FOLLOW_STAGE in stages else grounded).append(row)

    # The mug shows no handle in these frames.
    goal, _ = client.send_goal(object="mug", parts=["body"], on_feedback=record_feedback)
    start = wait_until(lambda: followed)[0][0]
    node.cpu_percent()
    memory_mb = []
    for _ in range(20):
        time.sleep(duration_s / 20)
        memory_mb.append(round(node.memory_info().rss / 1e6))
    cpu_percent, end = node.cpu_percent(), time.time()
    client.cancel_goal(goal)
    received_s, delays_s, steps_s, statuses = np.transpose(followed)
    return {
        "grounding_age_s": round(grounded[-1][1], 1),
        "catch_up_s": round(start - max(row[0] for row in grounded if row[0] < start), 2),
        "results_per_s": round(np.sum(received_s < end) / (end - start), 1),
        "statuses": collections.Counter(Status(status).name for status in statuses),
        "publication_to_feedback_ms": np.quantile(1e3 * delays_s, [0.5, 0.99]).round(1).tolist(),
        "follower_ms": np.quantile(1e3 * steps_s, [0.5, 0.99]).round(1).tolist(),
        "node_cpu_percent": cpu_percent,
        "memory_mb": memory_mb,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--wide", action="store_true", help="1280 x 720 instead of 640 x 480")
    parser.add_argument("--seconds", type=float, default=32.0)
    parser.add_argument("--stock-dds", action="store_true", help=f"a camera without {PROFILE.name}")
    parser.add_argument("--camera", action="store_true", help="run the camera publisher")
    args = parser.parse_args()
    if args.camera:
        with FakeCamera(NAMESPACE, make_frame_builder(args.directory, args.wide), rate_hz=30):
            threading.Event().wait()
    profile = [] if args.stock_dds else [f"FASTRTPS_DEFAULT_PROFILES_FILE={PROFILE}"]
    with (
        tempfile.TemporaryDirectory() as log_directory,
        run_process(
            [*NODE_COMMAND, *build_ros_args(NAMESPACE, preset="cpu")], Path(log_directory, "node")
        ) as node,
        run_process(
            [*profile, sys.executable, *sys.argv, "--camera"], Path(log_directory, "camera")
        ),
        NodeClient(NAMESPACE) as client,
    ):
        client.wait_for_diagnostic(lambda status, _: status.message == "ready")
        print(json.dumps(measure_goal(client, psutil.Process(node.pid), args.seconds)))


if __name__ == "__main__":
    main()

"""Run whole tasks in MuJoCo, through examples/tasks.py and a running node.

docs/closed-loop.md has the commands. A split and a seed determine the scene and the sensor noise.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import itertools
import json
import time
from pathlib import Path
from typing import Any

import cv2
import mujoco
import numpy as np
from builtin_interfaces.msg import Time
from client import open_node
from lifecycle_msgs.msg import State
from lifecycle_msgs.srv import GetState
from rclpy.node import Node
from tasks import TaskClient

from benchmarks.closed_loop.animation import Animation
from benchmarks.closed_loop.arm import SimulatedArm
from benchmarks.closed_loop.camera import CameraDriver, Renderer
from benchmarks.closed_loop.episodes import EPISODE_TYPES
from benchmarks.closed_loop.monitor import ContactMonitor
from benchmarks.closed_loop.objects import load_objects
from benchmarks.closed_loop.recording import RecordingConnection
from benchmarks.closed_loop.world import build_world, is_at_rest, load_arm
from benchmarks.grasps.sensor import CAMERA

FIRST_SEEDS = {"tuning": 0, "held_out": 1000}
_HOLD_S = 1.0  # from the client's return to the scoring


class Benchmark:
    def __init__(self, node: Node, args: argparse.Namespace) -> None:
        self._node, self._args, self._driver = node, args, CameraDriver(node)
        self._connection = RecordingConnection(node)
        self._catalog = load_objects(args.split, args.scanned_objects, args.ycb)
        self._arm_spec = load_arm(args.menagerie)
        self._arm_model = self._arm_spec.copy().compile()
        self._gl_context = mujoco.GLContext(CAMERA.width, CAMERA.height)
        self._gl_context.make_current()

    def wait_for_node(self) -> None:
        """Block until the node has loaded its models and has subscribed to the driver's topics."""
        client = self._node.create_client(GetState, "tokag/get_state")
        self._connection.spin_until(client.service_is_ready)
        while True:
            state = self._connection.wait_for_result(client.call_async(GetState.Request()))
            if state.current_state.id == State.PRIMARY_STATE_ACTIVE:
                break
            time.sleep(1)
        publishers = self._driver.publishers
        self._connection.spin_until(
            lambda: all(item.get_subscription_count() for item in publishers)
        )

    def run_episode(self, task: str, seed: int) -> dict[str, Any]:
        random = np.random.default_rng(seed)
        while True:
            episode = EPISODE_TYPES[task](seed, self._catalog, random)
            data = build_world(self._arm_spec, episode.objects, episode.furniture_mjcf, random)
            if is_at_rest(data):
                break
        start_positions_m = data.xipos.copy()
        renderer, monitor = Renderer(data), ContactMonitor(data)
        self._driver.start_episode()
        frame_paths = (f"{task}_{seed}_{index}" for index in itertools.count())

        def publish_frame() -> Time:
            rgb, depth_m = renderer.capture_frame(random)
            if directory := self._args.frames:
                path = directory / next(frame_paths)
                cv2.imwrite(f"{path}_color.png", rgb[..., ::-1])
                cv2.imwrite(f"{path}_depth.png", np.rint(1000 * depth_m).astype(np.uint16))
            return self._driver.publish_frame(data, rgb, depth_m)

        arm = SimulatedArm(data, self._arm_model, monitor, publish_frame)
        self._connection.start_episode(
            lambda position_m: episode.check_point(monitor.cast_camera_ray(position_m))
        )
        if self._args.animations:
            animation = Animation(self._node, data, renderer)
            arm.step_callbacks.append(animation.record_frame)
        episode.run_client(TaskClient(self._connection, arm, episode.center_m), data)
        arm.simulate(_HOLD_S)
        if self._args.animations:
            animation.save(self._args.animations / f"{task}_{seed}.webp", episode.command)
        renderer.context.free()

        success_count, goal_count = episode.count_successes(data, monitor)
        failure = episode.find_harm(data, monitor, start_positions_m)
        if failure and goal_count == 1:
            success_count = 0
        if not failure and success_count < goal_count:
            failure = monitor.has_closed and episode.find_motion_failure(data, monitor)
            failure = failure or self._connection.find_furthest_failure()
        return {
            **{"task": task, "split": self._args.split, "seed": seed, "command": episode.command},
            **{"success_count": success_count, "goal_count": goal_count},
            "failure": failure and dataclasses.asdict(failure),
            "responses": self._connection.responses,
        }


def print_summary(records: list[dict[str, Any]]) -> None:
    print("| task | episodes | success | harm | failures by stage |\n|---|---|---|---|---|")
    for task in dict.fromkeys(record["task"] for record in records):
        rows = [record for record in records if record["task"] == task]
        successes, goals = (
            sum(row[key] for row in rows) for key in ("success_count", "goal_count")
        )
        failures = [row["failure"] for row in rows if row["failure"]]
        stage_counts = collections.Counter(failure["stage"] for failure in failures).most_common()
        stages = ", ".join(f"{stage} {count}" for stage, count in stage_counts)
        harm_count = sum(failure["is_harm"] for failure in failures)
        success = f"{successes} of {goals} ({successes / goals:.2f})"
        print(f"| {task} | {len(rows)} | {success} | {harm_count} | {stages} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("records", type=Path, help="a JSON line for each episode; a run resumes it")
    for name in ("menagerie", "scanned-objects", "ycb"):
        parser.add_argument(f"--{name}", type=Path, required=True, help="the repository's checkout")
    parser.add_argument("--tasks", nargs="+", choices=EPISODE_TYPES, default=list(EPISODE_TYPES))
    parser.add_argument("--split", choices=FIRST_SEEDS, default="held_out")
    parser.add_argument("--episodes", type=int, default=40, help="for each task")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of the split's first seeds")
    parser.add_argument("--frames", type=Path, help="a directory for every colour and depth image")
    parser.add_argument("--animations", type=Path, help="a directory for each episode's animation")
    args = parser.parse_args()
    for directory in filter(None, (args.frames, args.animations)):
        directory.mkdir(parents=True, exist_ok=True)
    cv2.setNumThreads(1)
    seeds = args.seeds or [FIRST_SEEDS[args.split] + index for index in range(args.episodes)]
    keys = [(task, args.split, seed) for seed in seeds for task in args.tasks]
    with args.records.open("a+") as file, open_node() as node:
        file.seek(0)
        records = {(row["task"], row["split"], row["seed"]): row for row in map(json.loads, file)}
        if missing_keys := [key for key in keys if key not in records]:
            benchmark = Benchmark(node, args)
            benchmark.wait_for_node()
        for task, split, seed in missing_keys:
            record = records[task, split, seed] = benchmark.run_episode(task, seed)
            print(json.dumps(record), file=file, flush=True)
            print(task, seed, record["command"], record["failure"] or "succeeded", flush=True)
    print_summary([records[key] for key in keys])


if __name__ == "__main__":
    main()

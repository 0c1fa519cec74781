"""Measure `find_grasps` in a physics simulation: python -m benchmarks.grasps.run --help."""

from __future__ import annotations

import argparse
import dataclasses
import json
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.grasps.objects import OBJECT_FACTORIES
from benchmarks.grasps.real_frames import estimate_mask_pose
from benchmarks.grasps.sensor import CAMERA, View
from benchmarks.grasps.trial import simulate_grasp
from benchmarks.grasps.world import World
from tokag_ros.geometry import Pose
from tokag_ros.geometry.grasps import Grasp, Gripper, find_grasps

GRIPPER = Gripper()
# Only these decide whether a scene is eligible. The clearance to its neighbors does not.
_MIN_VISIBLE_FRACTION, _MIN_VISIBLE_AREA_PX = 0.5, 200
_OPENING_CLEARANCE_M = 0.01


def make_baseline_grasp(pose: Pose) -> Grasp:
    """Return a fully open grasp along the pose's +Z, half the part's width past the surface."""
    position_m = pose.position_m + pose.rotation[:, 2] * pose.extent_m[1] / 2
    return Grasp(position_m, pose.rotation, GRIPPER.opening_m, 0.0)


def measure_scene(seed: int, passes_object_mask: bool) -> dict:
    world = World.from_seed(seed, GRIPPER)
    view = View.from_world(world, seed)
    is_visible = (
        view.visible_fraction >= _MIN_VISIBLE_FRACTION
        and view.part_mask.sum() >= _MIN_VISIBLE_AREA_PX
    )
    fits = world.target.min_opening_m <= GRIPPER.opening_m - _OPENING_CLEARANCE_M
    record: dict = {"seed": seed, "kind": world.kind, "alone": world.is_alone}
    record |= {"is_eligible": bool(is_visible and fits), "grasp": None, "baseline": None}

    heatmap, object_mask = (
        view.part_mask.astype(np.float32),
        view.object_mask if passes_object_mask else None,
    )
    pose = estimate_mask_pose(view.part_mask, view.depth_m, CAMERA, object_mask)
    if pose is None:
        return record | {"why_none": "There is no pose."}
    start_s = time.process_time()
    search = find_grasps(pose, heatmap, view.depth_m, CAMERA, GRIPPER, 5, object_mask=object_mask)
    record |= {"cpu_ms": 1000 * (time.process_time() - start_s), "why_none": search.why_none}
    for name, grasps in (("grasp", search.grasps), ("baseline", [make_baseline_grasp(pose)])):
        if grasps:
            record[name] = dataclasses.asdict(
                simulate_grasp(world, grasps[0].transform(view.to_world))
            )
    return record


def summarize_records(records: list[dict]) -> str:
    eligible = [record for record in records if record["is_eligible"]]
    groups = {
        "all": eligible,
        "alone": [record for record in eligible if record["alone"]],
        "among others": [record for record in eligible if not record["alone"]],
        **{
            kind: [record for record in eligible if record["kind"] == kind]
            for kind in OBJECT_FACTORIES
        },
        "occluded or too wide": [record for record in records if not record["is_eligible"]],
    }
    columns = ("offered", "held", "collided", "failed")
    lines = [
        f"| scenes | count | {' | '.join(columns)} | baseline: {' | '.join(columns)} |",
        "|---" * 10 + "|",
    ]
    for name, group in groups.items():
        cells = [name, str(len(group))]
        for method in ("grasp", "baseline"):
            outcomes = [record[method] for record in group if record[method]]
            success_count = sum(outcome["held"] and not outcome["collided"] for outcome in outcomes)
            counts = [
                (len(outcomes), len(group)),
                (sum(outcome["held"] for outcome in outcomes), len(outcomes)),
                (sum(outcome["collided"] for outcome in outcomes), len(outcomes)),
                (len(group) - success_count, len(group)),  # no grasp is a failure too
            ]
            cells += [f"{count / total:.3f}" if total else "" for count, total in counts]
        lines.append(f"| {' | '.join(cells)} |")
    times_ms = [record["cpu_ms"] for record in records if "cpu_ms" in record]
    lines.append(f"\nCPU time: median {np.median(times_ms):.0f} ms, maximum {max(times_ms):.0f} ms")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description="Try the best grasp in each simulated scene.")
    parser.add_argument("records", type=Path, help="a JSON line for each scene; a run resumes it")
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--scenes", type=int, default=450)
    parser.add_argument(
        "--object-mask", action="store_true", help="also give the object's true mask"
    )
    arguments = parser.parse_args()

    cv2.setNumThreads(1)
    with arguments.records.open("a+") as file:
        file.seek(0)
        records = {(row["seed"], row["object_mask"]): row for row in map(json.loads, file)}
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.scenes)
        keys = [(seed, arguments.object_mask) for seed in seeds]
        for key in keys:
            if key not in records:
                records[key] = measure_scene(*key) | {"object_mask": arguments.object_mask}
                print(json.dumps(records[key]), file=file, flush=True)
    print(summarize_records([records[key] for key in keys]))


if __name__ == "__main__":
    main()

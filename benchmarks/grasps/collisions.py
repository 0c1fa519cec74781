"""Count the best grasp's collisions in random obstacle scenes.

PYTHONPATH=test scripts/run python -m benchmarks.grasps.collisions
"""

from __future__ import annotations

import argparse
import dataclasses
from collections import Counter, defaultdict

from obstacle_scenes import get_obstacle_kind, sample_obstacle_scene

from tokag_ros.geometry.grasps import APPROACH_DISTANCE_M, Gripper

COLUMNS = ("scenes", "offered", "collided")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=100_000)
    parser.add_argument("--scenes", type=int, default=1000)
    parser.add_argument("--approach-distance", type=float, default=APPROACH_DISTANCE_M)
    arguments = parser.parse_args()
    gripper = Gripper(approach_distance_m=arguments.approach_distance)

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.scenes):
        scene = dataclasses.replace(sample_obstacle_scene(seed), gripper=gripper)
        search = scene.search_grasps()
        grasps = search.grasps if search else ()
        collisions = scene.find_collisions(grasps[0]) if grasps else []
        if collisions:
            print(f"seed {seed}: (link, label) {collisions}", flush=True)
        name, has_depth = get_obstacle_kind(seed)
        for row in ("all", f"{name} {'with' if has_depth else 'without'} depth"):
            counts[row].update(scenes=1, offered=len(grasps), collided=int(bool(collisions)))
    print(f"| first obstacle | {' | '.join(COLUMNS)} |\n|---|---|---|---|")
    for row, count in sorted(counts.items()):
        print(f"| {row} | {' | '.join(str(count[column]) for column in COLUMNS)} |")


if __name__ == "__main__":
    main()

"""Count the correct, unknown and wrong joints on rendered cabinets, with their true masks.

PYTHONPATH=test scripts/run python -m benchmarks.articulation
"""

import argparse
from collections import Counter, defaultdict

from cabinet_scenes import KINDS, sample_cabinet_scene
from obstacle_scenes import VGA_CAMERA, WIDE_CAMERA


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=400_000)
    parser.add_argument("--scenes", type=int, default=180)
    arguments = parser.parse_args()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.scenes):
        cabinet = sample_cabinet_scene(seed, VGA_CAMERA if seed % 5 == 0 else WIDE_CAMERA)
        outcome = cabinet.classify_result(cabinet.ground())
        if outcome.startswith("wrong"):
            print(f"seed {seed}: {outcome}", flush=True)
        counts[cabinet.kind][outcome] += 1
    for kind in KINDS:
        print(f"{kind}: {dict(counts[kind].most_common())}")


if __name__ == "__main__":
    main()

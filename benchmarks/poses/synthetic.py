"""Count the correct, refused and wrong poses in random synthetic scenes.

PYTHONPATH=test scripts/run python -m benchmarks.poses.synthetic
"""

import argparse
import time
from collections import Counter, defaultdict

import numpy as np
from random_scenes import DISTRIBUTIONS, MAX_ERROR_M, sample_scene


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distribution", choices=DISTRIBUTIONS, default="mixed")
    parser.add_argument("--first-seed", type=int, default=300_000)
    parser.add_argument("--count", type=int, default=10_000)
    options = parser.parse_args()
    counts, errors_m, times_s = defaultdict(Counter), [], []
    for seed in range(options.first_seed, options.first_seed + options.count):
        scene = sample_scene(seed, options.distribution)
        start_s = time.process_time()
        pose = scene.estimate_pose()
        duration_s, outcome = time.process_time() - start_s, "refused"
        if pose is not None:
            error_m = scene.compute_error_m(pose)
            outcome = "correct" if error_m <= MAX_ERROR_M else "wrong"
            if scene.is_well_measured:
                times_s.append(duration_s)
                errors_m.append(error_m)
            if outcome == "wrong" and not scene.is_unobservable:
                print(
                    f"seed {seed}: error {error_m * 1000:.0f} mm; {scene.depth_kind}, "
                    f"{scene.width_depth_px:.1f} depth pixels wide, {scene.background}, "
                    f"{scene.mask_shape} mask"
                )
        for category in ("all", scene.category):
            counts[category][outcome] += 1
    print("| part | scenes | within 1 cm | refused | wrong |\n|---|---|---|---|---|")
    for category, count in sorted(counts.items()):
        cells = category, count.total(), count["correct"], count["refused"], count["wrong"]
        print(*(f"| {cell}" for cell in cells), "|")
    for name, values, unit in (("error", errors_m, "mm"), ("CPU time", times_s, "ms")):
        if values:
            median, high = 1000 * np.quantile(values, [0.5, 0.99])
            print(f"Well measured, {name}: median {median:.1f}, 99th percentile {high:.1f} {unit}")


if __name__ == "__main__":
    main()

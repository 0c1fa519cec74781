"""Run the tracker's property test at scale: random occluders, frame gaps and identical objects.

PYTHONPATH=test python benchmarks/following/occlusion.py [--count N] [--first SEED] [--no-depth]

With --orbits, the sequences have a large change of viewpoint instead.
"""

import argparse

import cv2
from occlusion_scenes import MAX_ERROR_M, make_random_scenario, run_scenario
from viewpoint_scenes import make_random_orbit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=500)
parser.add_argument("--first", type=int, default=20_000, help="the first seed")
parser.add_argument("--no-depth", action="store_true", help="give the tracker color alone")
parser.add_argument("--orbits", action="store_true")
arguments = parser.parse_args()

cv2.setNumThreads(1)
outcomes = []
for seed in range(arguments.first, arguments.first + arguments.count):
    scenario = make_random_orbit(seed) if arguments.orbits else make_random_scenario(seed)
    scenario.has_depth = not arguments.no_depth
    outcomes.append(outcome := run_scenario(scenario))
    error_m = max(outcome.max_error_m, outcome.max_predicted_error_m)
    if error_m > MAX_ERROR_M or not outcome.is_reacquired:
        print(f"seed {seed}: {error_m:.3f} m {outcome.statuses}", flush=True)
errors_m = [outcome.max_error_m for outcome in outcomes]
print(
    f"{len(outcomes)} sequences: {sum(error_m > MAX_ERROR_M for error_m in errors_m)} with a wrong "
    f"OK, largest error {max(errors_m):.3f} m, "
    f"{sum(outcome.is_reacquired for outcome in outcomes)} reacquired within 1 s, OK in "
    f"{sum(outcome.unoccluded_ok_count for outcome in outcomes)} of "
    f"{sum(outcome.unoccluded_count for outcome in outcomes)} unoccluded frames; PREDICTED in "
    f"{sum('p' in outcome.statuses for outcome in outcomes)} sequences, more than 2 cm off in "
    f"{sum(outcome.max_predicted_error_m > MAX_ERROR_M for outcome in outcomes)}"
)

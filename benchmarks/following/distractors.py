"""Count tracking failures in sprite sequences with an occluder and an identical object.

PYTHONPATH=test python benchmarks/following/distractors.py [--seeds N] [--first SEED]
"""

import argparse
from collections import defaultdict

from moving_scenes import find_violations, make_distractor_sequences

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=24, help="the number of seeds")
parser.add_argument("--first", type=int, default=100, help="the first seed")
arguments = parser.parse_args()

seeds = defaultdict(lambda: defaultdict(list))  # by scenario and violation
for seed in range(arguments.first, arguments.first + arguments.seeds):
    for scenario, sequence in make_distractor_sequences(seed).items():
        for violation in find_violations(sequence) or ["none"]:
            seeds[scenario][violation].append(seed)
for scenario, seeds_by_violation in seeds.items():
    pass_count = len(seeds_by_violation.pop("none", []))
    print(f"{scenario}: {pass_count} of {arguments.seeds} pass", dict(seeds_by_violation))

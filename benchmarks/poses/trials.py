"""The trial loop and the depth shifts that the benchmarks on real images share."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np

from tokag_ros.geometry import surface_pose


def sample_shifts(
    rng: np.random.Generator, shifts_px: Iterable[int]
) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield a name and an offset x, y for each of `shifts_px`, all in one random direction."""
    angle_rad = rng.uniform(0, 2 * np.pi)
    for shift_px in shifts_px:
        offset_xy = round(shift_px * np.cos(angle_rad)), round(shift_px * np.sin(angle_rad))
        yield f"depth shifted by {shift_px} pixels", offset_xy


def print_outcomes(trials: Iterable[tuple]) -> None:
    """Estimate each trial's pose without and with its object mask, and print a table of counts.

    A trial is a name, `surface_pose`'s arguments, the object mask and the mask of correct pixels.
    """
    counts, outcomes = defaultdict(Counter), ("correct", "wrong", "refused")
    for name, inputs, object_mask, correct_mask in trials:
        for has_mask in (False, True):
            pose = surface_pose(*inputs, object_mask=object_mask if has_mask else None)
            outcome = pose and ("correct" if correct_mask[pose.pixel[::-1]] else "wrong")
            counts[name][has_mask, outcome or "refused"] += 1
    columns = " | ".join(outcomes)
    print(f"| input | no object mask: {columns} | object mask: {columns} |\n{'|---' * 7}|")
    for name, count in counts.items():
        print("|", name, *(f"| {count[key]}" for key in product((False, True), outcomes)), "|")

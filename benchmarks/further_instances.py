"""Score the second of two instances in a frame, against querying it alone with a roi.

    python benchmarks/further_instances.py ip/held_out.csv

Each frame holds two images with the same action, object and part, side by side.
"""

import argparse
import csv
import itertools
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tokag_ros.grounding import Grounder

SIDE = 448


def concatenate_images(rows: tuple[dict, ...], column: str, mode: str) -> np.ndarray:
    return np.hstack(
        [ImageOps.pad(Image.open(row[column]).convert(mode), (SIDE, SIDE)) for row in rows]
    )


def get_query(row: dict) -> tuple[str, ...]:
    return row["action"], row["object"], row["part"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path, help="from split_index.py")
    args = parser.parse_args()
    rows = sorted(csv.DictReader(args.index.read_text().splitlines()), key=get_query)
    grounder, counts = Grounder.from_preset("cpu"), Counter()
    for (action, name, _), group in itertools.groupby(rows, get_query):
        for pair in zip(group, group, strict=False):
            rgb, part = (
                concatenate_images(pair, "image", "RGB"),
                concatenate_images(pair, "mask", "L") > 127,
            )
            regions = grounder.ground(rgb, action, name).regions
            halves = [region.pixel[0] // SIDE for region in regions]
            if sorted(halves) != [0, 1]:
                continue
            counts["frames with an instance in each half"] += 1
            counts["transferred from the first"] += "example" in regions[1].cues
            alone = grounder.ground(rgb, action, name, roi=(halves[1] * SIDE, 0, SIDE, SIDE))
            for mode, found in (("second", regions[1:]), ("alone", alone.regions)):
                if found and found[0].confidence >= grounder.settings.min_confidence:
                    is_right = part[found[0].pixel[::-1]]
                    counts[f"{mode}, confident and {'right' if is_right else 'wrong'}"] += 1
    for name, count in sorted(counts.items()):
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()

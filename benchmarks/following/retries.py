"""Score the tracking goals whose first frame is rejected, with a rotating camera.

    python benchmarks/following/retries.py ip/held_out.csv

It compares the first frame that passes min_confidence with the first that is confirmed.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from tokag_ros.following import ConfirmationFilter
from tokag_ros.grounding import Grounder, Status
from tokag_ros.ros.demo.sample import compute_camera_rotation

FRAME_COUNT = 9


def rotate_view(image: np.ndarray, frame_index: int) -> np.ndarray:
    height, width = image.shape[:2]
    k = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]])
    warp = k @ compute_camera_rotation(frame_index / FRAME_COUNT).T @ np.linalg.inv(k)
    return cv2.warpPerspective(image, warp, (width, height))


def evaluate_row(grounder: Grounder, row: dict, directory: Path) -> list[str]:
    rgb = np.array(Image.open(directory / row["image"]).convert("RGB"))
    part = np.array(Image.open(directory / row["mask"]).convert("L"))
    confirmation, verdicts = ConfirmationFilter(), {}
    for frame_index in range(FRAME_COUNT):
        unfiltered = grounder.ground(rotate_view(rgb, frame_index), row["action"], row["object"])
        if frame_index == 0 and unfiltered.status is Status.OK:
            return []
        filtered = confirmation.filter_result(unfiltered, grounder.settings.min_confidence)
        for criterion, result in (("passes", unfiltered), ("is confirmed", filtered)):
            if result.status is Status.OK:
                is_correct = rotate_view(part, frame_index)[result.pixel[::-1]] > 127
                verdicts.setdefault(criterion, "correct" if is_correct else "wrong")
    return [
        "first frame rejected",
        *(f"{criterion}, and is {verdict}" for criterion, verdict in verdicts.items()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("indices", type=Path, nargs="+", help="as for tokag eval")
    grounder, counts = Grounder.from_preset("cpu"), Counter()
    for index in parser.parse_args().indices:
        for row in csv.DictReader(index.read_text().splitlines()):
            if row["mask"] != "none":
                counts.update(evaluate_row(grounder, row, index.parent))
    for name, count in sorted(counts.items()):
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()

"""Count the poses that lie on the labelled part in real RGB-D images of the UMD set.

    PYTHONPATH=test scripts/run python -m benchmarks.poses.umd INDEX.csv

The index has the columns mask, depth and object_mask, with depth in millimetres.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from scenes import shift_image

from benchmarks.poses.trials import print_outcomes, sample_shifts
from tokag_ros.geometry import Camera
from tokag_ros.geometry.masks import compute_distance_transform, dilate_mask

FOCAL_LENGTH_PX = 525.0
LABEL_ERROR_PX = 3  # the object's readings extend this far past its labelled mask


def generate_trials(
    part_mask: np.ndarray, object_mask: np.ndarray, depth_m: np.ndarray, seed: int
) -> Iterator[tuple]:
    """Yield a name, the mask of correct pixels, and a heatmap, part mask, peak and depth image."""
    rng, uniform = np.random.default_rng(seed), part_mask.astype(np.float32)
    innermost_xy = cv2.minMaxLoc(compute_distance_transform(part_mask, kernel_size=3))[3]
    exact = uniform, part_mask, innermost_xy
    off_center = uniform, part_mask, cv2.minMaxLoc(uniform)[3]
    heatmap = cv2.GaussianBlur(uniform, (0, 0), 6)
    blurred = heatmap, heatmap >= 0.4 * heatmap.max(), cv2.minMaxLoc(heatmap)[3]
    hole_mask = dilate_mask(rng.random(part_mask.shape) < 0.012, 1)
    yield "labelled mask, innermost pixel", part_mask, *exact, depth_m
    yield "labelled mask, first pixel", part_mask, *off_center, depth_m
    yield "mask blurred by 6 pixels", part_mask, *blurred, depth_m
    yield "depth at half resolution", part_mask, *exact, depth_m[1::2, 1::2]
    yield "10% of depth missing, in 3 x 3 holes", part_mask, *exact, depth_m * ~hole_mask
    yield "mask blurred, the part's depth removed", part_mask, *blurred, depth_m * ~part_mask
    for name, offset_xy in sample_shifts(rng, (5, 10, 20, 40)):
        shifted_mask = shift_image(object_mask.view(np.uint8), offset_xy) > 0
        correct_mask = dilate_mask(shifted_mask, LABEL_ERROR_PX)
        shifted_m = shift_image(depth_m, offset_xy)
        yield name, correct_mask, *exact, shifted_m


def read_trials(index_path: Path) -> Iterator[tuple]:
    """Yield the trials of every row, for `print_outcomes`."""
    for seed, row in enumerate(csv.DictReader(index_path.read_text().splitlines())):
        part_mask, object_mask = (
            cv2.imread(str(index_path.parent / row[column]), cv2.IMREAD_GRAYSCALE) > 0
            for column in ("mask", "object_mask")
        )
        depth_m = cv2.imread(str(index_path.parent / row["depth"]), cv2.IMREAD_UNCHANGED) / 1000
        height, width = part_mask.shape
        camera = Camera.pinhole(
            width, height, FOCAL_LENGTH_PX, FOCAL_LENGTH_PX, width / 2, height / 2
        )
        for name, correct_mask, *inputs in generate_trials(part_mask, object_mask, depth_m, seed):
            yield name, (*inputs, camera), object_mask, correct_mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index_path", type=Path)
    print_outcomes(read_trials(parser.parse_args().index_path))


if __name__ == "__main__":
    main()

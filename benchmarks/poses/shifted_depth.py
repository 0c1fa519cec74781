"""Count the poses that land on the table when real depth is shifted against the colour image.

    PYTHONPATH=test scripts/run python -m benchmarks.poses.shifted_depth DIRECTORY...

Each directory has intrinsics.json (width, height, fx, fy, cx, cy, depth_units_per_metre) and pairs
of *color.png and *depth.png. The object masks are not labels: GrabCut segments the colour image,
initialized with the readings above the table.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from scenes import compute_image_rays, make_gaussian_heatmap, shift_image

from benchmarks.poses.trials import print_outcomes, sample_shifts
from tokag_ros.geometry import Camera
from tokag_ros.geometry.masks import dilate_mask, erode_mask
from tokag_ros.geometry.planes import fit_support_plane

PEAKS_PER_OBJECT = 8
SHIFTS_PX = (0, 5, 10, 20, 40)
TABLE_TOLERANCE_M = 0.008


def segment_objects(bgr: np.ndarray, heights_m: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the mask of each object that stands on the table and is entirely in the image."""
    raised = cv2.morphologyEx((heights_m > 0.015).view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5)))
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats(raised)
    for label in range(1, label_count):
        x, y, width, height, area = stats[label]
        if area < 500 or min(x, y, bgr.shape[1] - x - width, bgr.shape[0] - y - height) <= 20:
            continue
        mask, crop = labels == label, np.s_[y - 20 : y + height + 20, x - 20 : x + width + 20]
        ring_heights_m = heights_m[dilate_mask(mask, 20) & ~dilate_mask(mask, 10)]
        if np.mean((ring_heights_m != 0) & (np.abs(ring_heights_m) < TABLE_TOLERANCE_M)) < 0.4:
            continue
        classes = np.select(
            [erode_mask(mask, 8), mask, dilate_mask(mask, 8)],
            [cv2.GC_FGD, cv2.GC_PR_FGD, cv2.GC_PR_BGD],
        )[crop].astype(np.uint8)
        cv2.setRNGSeed(0)
        cv2.grabCut(bgr[crop], classes, None, None, None, 2, cv2.GC_INIT_WITH_MASK)
        mask[crop] = classes % 2 == 1
        if erode_mask(mask, 3).any():
            yield mask


def sample_offsets(
    rng: np.random.Generator, mask: np.ndarray, peak_xy: tuple[int, int], heights_m: np.ndarray
) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield named offsets of the depth image. `heights_m` is 0 where there is no reading."""
    yield from sample_shifts(rng, SHIFTS_PX)
    # A mask that covers only table simulates a transparent object.
    for offset_xy in rng.integers(-200, 200, (10, 2)):
        shifted_m = np.abs(shift_image(heights_m, offset_xy))
        if shifted_m[peak_xy[::-1]] and shifted_m[dilate_mask(mask, 3)].max() < TABLE_TOLERANCE_M:
            yield "bare table", offset_xy
            break


def generate_trials(directory: Path, rng: np.random.Generator) -> Iterator[tuple]:
    """Yield trials for `print_outcomes`. A pose is correct if it is above the table."""
    intrinsics = json.loads((directory / "intrinsics.json").read_text())
    depth_scale = intrinsics.pop("depth_units_per_metre")
    camera = Camera.pinhole(**intrinsics)
    rays = compute_image_rays(camera).reshape(camera.height, camera.width, 3)
    for path in sorted(directory.glob("*color.png")):
        depth_path = str(path).replace("color.png", "depth.png")
        depth_m = cv2.imread(depth_path, cv2.IMREAD_UNCHANGED) / depth_scale
        points_m = rays * depth_m[..., None]
        plane = fit_support_plane(points_m[depth_m > 0][::100], TABLE_TOLERANCE_M)
        if plane is None:
            continue
        heights_m = np.where(depth_m > 0, points_m @ plane[:3] + plane[3], 0)
        for mask in segment_objects(cv2.imread(str(path)), heights_m):
            for y, x in rng.choice(np.argwhere(erode_mask(mask, 3)), PEAKS_PER_OBJECT):
                heatmap, part_mask = make_gaussian_heatmap(x, y, 20, camera)
                for name, offset_xy in sample_offsets(rng, mask, (x, y), heights_m):
                    inputs = heatmap, part_mask, (x, y), shift_image(depth_m, offset_xy), camera
                    yield name, inputs, mask, shift_image(heights_m, offset_xy) > TABLE_TOLERANCE_M


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    print_outcomes(
        trial
        for directory in parser.parse_args().directories
        for trial in generate_trials(directory, np.random.default_rng(0))
    )


if __name__ == "__main__":
    main()

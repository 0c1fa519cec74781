"""Search for grasps on the labelled parts of real RGB-D frames, and draw the best one.

    python -m benchmarks.grasps.real_frames INDEX_DIRECTORY OUTPUT_DIRECTORY

benchmarks/tabletop/write_index.py writes INDEX_DIRECTORY. The labelled mask is the heatmap, so no
model runs. Each output image has the overlay, and the depth readings around the open gripper.
"""

from __future__ import annotations

import argparse
import csv
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from tokag_ros.core.errors import Status
from tokag_ros.core.result import Region, Result
from tokag_ros.geometry import Camera, Pose, load_calibration, surface_pose
from tokag_ros.geometry.grasps import (
    Grasp,
    Gripper,
    compute_gripper_edges,
    find_grasps,
)
from tokag_ros.grounding.drawing import draw_panels, overlay
from tokag_ros.grounding.pictures import read_mask, read_rgb, write_rgb

GRIPPER = Gripper()
GRASP_ACTIONS = ("grab", "grasp", "hold", "lift", "pick up")
REASONS = ("too wide", "inside the image", "no room", "too little depth")
SECTION_LENGTH_PX, SECTION_LENGTH_M = 400, 0.22


def estimate_mask_pose(
    mask: np.ndarray, depth_m: np.ndarray, camera: Camera, object_mask: np.ndarray | None
) -> Pose | None:
    """Return the pose at the innermost pixel of `mask`, which is also the heatmap."""
    peak_xy = cv2.minMaxLoc(cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3))[3]
    heatmap = mask.astype(np.float32)
    return surface_pose(heatmap, mask, peak_xy, depth_m, camera, object_mask=object_mask)


def search_mask(
    mask: np.ndarray,
    depth_m: np.ndarray,
    camera: Camera,
    object_mask: np.ndarray,
    gripper: Gripper = GRIPPER,
) -> tuple[Result, str]:
    """Return a result with the best grasp on `mask`, and the category of its outcome."""
    if (pose := estimate_mask_pose(mask, depth_m, camera, object_mask)) is None:
        return Result(Status.NO_DEPTH), "no pose"
    heatmap, regions = mask.astype(np.float32), (Region(0, "", pose.pixel, 1.0, mask, pose),)
    search = find_grasps(pose, heatmap, depth_m, camera, gripper, 1, object_mask=object_mask)
    if not search.grasps:
        result = Result(Status.OK, heatmap=heatmap, regions=regions, why_no_grasp=search.why_none)
        return result, next(reason for reason in REASONS if reason in search.why_none)
    edges_xy = camera.project(compute_gripper_edges(search.grasps[0], gripper))
    result = Result(
        Status.OK, heatmap=heatmap, regions=regions, grasps=search.grasps, grasp_pixels=edges_xy
    )
    return result, "grasp" if search.grasps[0].score > 0.1 else "grasp with a score up to 0.1"


def count_swept_points(
    points_m: np.ndarray, grasp: Grasp, margin_m: float = 0.0, gripper: Gripper = GRIPPER
) -> int:
    """Count `points_m` [N, 3] that are over `margin_m` inside the approaching gripper."""
    points_m = (points_m - grasp.position_m) @ grasp.rotation
    finger_m = gripper.get_finger_box(grasp.width_m)
    count = 0
    for box_m in (finger_m, finger_m * [1, -1, 1], gripper.get_palm_box()):
        low_m, high_m = np.sort(box_m - [[0, 0, gripper.approach_distance_m], [0, 0, 0]], axis=0)
        count += ((points_m > low_m + margin_m) & (points_m < high_m - margin_m)).all(axis=1).sum()
    return int(count)


def draw_sections(
    points_m: np.ndarray, colors: np.ndarray, grasp: Grasp
) -> list[tuple[np.ndarray, str]]:
    """Return two captioned orthographic views of the gripper among `points_m` [N, 3]."""
    points_m, edges_m = (
        (xyz - grasp.position_m) @ grasp.rotation
        for xyz in (points_m, compute_gripper_edges(grasp, GRIPPER))
    )
    panels = []
    for caption, axes, is_drawn in [
        ("From the side", [1, 2], np.abs(points_m[:, 0]) < GRIPPER.palm_width_m / 2),
        ("From the palm", [1, 0], np.abs(points_m[:, 2] + 0.1) < 0.1),
    ]:
        image = np.full((SECTION_LENGTH_PX, SECTION_LENGTH_PX, 3), (40, 60, 90), np.uint8)
        pixels_xy, edges_xy = (
            np.int32((xyz[..., axes] / SECTION_LENGTH_M + 0.5) * SECTION_LENGTH_PX)
            for xyz in (points_m[is_drawn], edges_m)
        )
        for pixel_xy, color in zip(pixels_xy.tolist(), colors[is_drawn].tolist(), strict=True):
            cv2.circle(image, pixel_xy, 1, color, cv2.FILLED)
        panels.append((cv2.polylines(image, list(edges_xy), False, (255, 60, 255)), caption))
    return panels


def read_labelled_parts(directory: Path) -> list[dict[str, str]]:
    """Return one index row for each single labelled shape that a grasping action asks for."""
    rows = {
        row["mask"]: row
        for path in sorted(directory.glob("*.csv"))
        for row in csv.DictReader(path.read_text().splitlines())
        if row["action"] in GRASP_ACTIONS and row["mask"] != "none"
    }
    # A mask's file name is the frame's, followed by "-" and a name for each of its shapes.
    return [row for row in rows.values() if row["mask"].count("-") == row["depth"].count("-") + 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    cv2.setNumThreads(1)
    directory, counts = arguments.index_directory, Counter()
    for row in read_labelled_parts(directory):
        depth_m = np.load(directory / row["depth"])
        camera = load_calibration(directory / row["camera_info"])
        mask, object_mask = (read_mask(directory / row[key]) > 0 for key in ("mask", "object_mask"))
        result, outcome = search_mask(mask, depth_m, camera, object_mask)
        counts[outcome] += 1
        print(f"{row['mask']}: {outcome}", flush=True)
        if not result.grasps:
            continue
        rgb, is_valid = read_rgb(directory / row["image"]), depth_m > 0
        points_m = camera.compute_rays(np.argwhere(is_valid)[:, ::-1]) * depth_m[is_valid, None]
        if point_count := count_swept_points(points_m, result.grasps[0]):
            counts["grasps that sweep a depth reading"] += 1
            print(f"  {point_count} readings are inside the swept gripper")
        sections = draw_sections(points_m, rgb[is_valid], result.grasps[0])
        image = draw_panels([(overlay(rgb, result), outcome), *sections], [row["mask"]])
        write_rgb(arguments.output_directory / row["mask"], image)
    for outcome, count in counts.most_common():
        print(f"{count:4} {outcome}")


if __name__ == "__main__":
    main()

"""Search for grasps on YCB-Video's labelled objects, and check them against the objects' meshes.

    python -m benchmarks.grasps.ycb_video DATA_DIRECTORY

DATA_DIRECTORY is as for benchmarks/poses/ycb_video.py. The labelled mask is the heatmap.
"""

import argparse
import time
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import numpy as np

from benchmarks.grasps.real_frames import count_swept_points, search_mask
from benchmarks.poses.ycb_video import iterate_objects, load_meshes
from tokag_ros.geometry.grasps import APPROACH_DISTANCE_M, Gripper

MIN_VISIBLE_FRACTION = 0.3
LABEL_TOLERANCE_M = 0.003  # chosen by hand, for the error of the labelled object poses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--stride", type=int, default=10, help="use every Nth frame of a scene")
    parser.add_argument("--first-frame", type=int, default=0)
    parser.add_argument("--approach-distance", type=float, default=APPROACH_DISTANCE_M)
    arguments = parser.parse_args()
    gripper = Gripper(approach_distance_m=arguments.approach_distance)
    cv2.setNumThreads(1)
    counts, frames = Counter(), slice(arguments.first_frame, None, arguments.stride)
    has_grasp, times_s = defaultdict(list), defaultdict(list)
    for target in iterate_objects(arguments.data_directory, frames, MIN_VISIBLE_FRACTION):
        start_s = time.process_time()
        result, outcome = search_mask(
            target.mask, target.depth_m, target.camera, target.mask, gripper
        )
        times_s["a grasp" if result.grasps else "none"].append(time.process_time() - start_s)
        has_grasp[target.object_id].append(bool(result.grasps))
        counts.update(["objects", outcome])
        for grasp in result.grasps:
            if count_swept_points(target.vertices_m, grasp, LABEL_TOLERANCE_M, gripper):
                counts["grasps that hit the object's mesh"] += 1
                print(f"{target.name}: the grasp of score {grasp.score:.3f} hits the mesh")
    for outcome, count in counts.most_common():
        print(f"{count:4} {outcome}")
    meshes = load_meshes(arguments.data_directory)
    for object_id, flags in sorted(has_grasp.items()):
        size_mm = " x ".join(f"{1000 * size_m:.0f}" for size_m in np.ptp(meshes[object_id - 1], 0))
        print(f"object {object_id}, {size_mm} mm: {sum(flags)} of {len(flags)} get a grasp")
    for name, values_s in times_s.items():
        print(f"CPU time with the pose, for {name}: median {1000 * np.median(values_s):.0f} ms")


if __name__ == "__main__":
    main()

"""Ask the cpu preset to open a cabinet door in real RGB-D frames, and write the overlays.

    python -m benchmarks.kitchen_doors DIRECTORY OUTPUT_DIRECTORY

DIRECTORY is as for following/kitchen.py. Each door there has a bar at the middle of its top edge.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.following.kitchen import CAMERA, read_frame
from tokag_ros.grounding import Grounder
from tokag_ros.grounding.drawing import overlay

FRAME_INDICES = (68, 102, 136, 170, 204, 612, 646, 680, 714, 748, 782)  # that show the cabinets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    grounder = Grounder.from_preset("cpu", max_instances=1)
    for index in FRAME_INDICES:
        rgb, depth_m, camera_pose = read_frame(args.directory, index)
        result = grounder.ground(rgb, "open", "cabinet door", depth_m=depth_m, camera=CAMERA)
        Image.fromarray(overlay(rgb, result)).save(args.output_directory / f"{index}.png")
        details = result.message
        if joint := result.articulation:
            direction = np.round(camera_pose[:3, :3] @ joint.direction, 2)
            details = f"{joint.type}, toward {direction} in the world frame. {joint.why_unknown}"
        print(f"{index}: {result.status.name}: {details}", flush=True)


if __name__ == "__main__":
    main()

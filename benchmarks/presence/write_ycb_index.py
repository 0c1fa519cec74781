"""Write a `tokag eval` index that requests each object of YCB-Video's scenes 48 to 53 by name.

    python benchmarks/presence/write_ycb_index.py DATA_DIRECTORY OUTPUT_DIRECTORY

DATA_DIRECTORY holds the BOP test scenes as test/000048 and so on. The ground truth is the visible
mask of the whole object. Each frame also gets negative cases: YCB objects that it does not show.
"""

import argparse
import csv
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import yaml

COLUMNS = ("image", "mask", "action", "object", "depth", "camera_info", "object_mask")
# In the order of BOP's object ids. The two clamps differ only in size.
OBJECT_NAMES = (
    *("coffee can", "cracker box", "sugar box", "tomato soup can", "mustard bottle", "tuna can"),
    *("pudding box", "gelatin box", "potted meat can", "banana", "pitcher", "bleach bottle"),
    *("bowl", "mug", "power drill", "wood block", "scissors", "marker", "clamp", "clamp"),
    "foam brick",
)
NEGATIVE_CASE_COUNT = 7  # for each frame


def write_frame(
    scene_directory: Path, frame_index: int, output_directory: Path, per_instance: bool
) -> Iterator[tuple]:
    """Write the frame's depth, calibration and masks, and yield its rows of the index."""
    image_path = sorted(scene_directory.glob("rgb/*"))[frame_index]
    key, stem = str(int(image_path.stem)), f"{scene_directory.name}-{image_path.stem}"
    camera = json.loads((scene_directory / "scene_camera.json").read_text())[key]
    depth = cv2.imread(str(scene_directory / "depth" / f"{image_path.stem}.png"), -1)
    np.save(output_directory / f"{stem}.npy", np.float32(depth * camera["depth_scale"] / 1000))
    calibration = {"width": depth.shape[1], "height": depth.shape[0], "k": camera["cam_K"], "d": []}
    (output_directory / f"{stem}.yaml").write_text(yaml.safe_dump(calibration))
    masks = defaultdict(list)
    for index, label in enumerate(json.loads((scene_directory / "scene_gt.json").read_text())[key]):
        mask_path = scene_directory / "mask_visib" / f"{image_path.stem}_{index:06}.png"
        masks[OBJECT_NAMES[label["obj_id"] - 1]].append(cv2.imread(str(mask_path), 0))
    geometry_files = f"{stem}.npy", f"{stem}.yaml"
    for name, instance_masks in masks.items():
        for index, mask in enumerate(
            instance_masks if per_instance else [np.max(instance_masks, 0)]
        ):
            mask_file = f"{stem}-{name.replace(' ', '_')}{index or ''}.png"
            cv2.imwrite(str(output_directory / mask_file), mask)
            yield image_path, mask_file, "pick up", name, *geometry_files, mask_file
    generator = random.Random(100 * int(scene_directory.name) + frame_index)
    for name in generator.sample(sorted(set(OBJECT_NAMES) - set(masks)), NEGATIVE_CASE_COUNT):
        yield image_path, "none", "pick up", name, *geometry_files, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--frames", type=int, nargs="+", default=(10, 60), metavar="INDEX")
    parser.add_argument(
        "--instances",
        action="store_true",
        help="one row for each instance, for `tokag eval --list`",
    )
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    with (args.output_directory / "index.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for scene_id in range(48, 54):
            scene_directory = args.data_directory.resolve() / "test" / f"{scene_id:06}"
            for frame_index in args.frames:
                rows = write_frame(
                    scene_directory, frame_index, args.output_directory, args.instances
                )
                writer.writerows(rows)


if __name__ == "__main__":
    main()

"""Turn labels.yaml into the indexes tuning.csv and held_out.csv, for `tokag eval`.

FRAMES holds the directories graspnet, uoc and ycb, each with its frames and an intrinsics.json.
"""

import argparse
import csv
import json
from pathlib import Path

import cv2
import numpy as np
import yaml

COLUMNS = ("image", "mask", "action", "object", "depth", "camera_info", "object_mask")


def write_camera(frame: Path, stem: Path) -> tuple[str, str, tuple[int, int]]:
    """Write the depth in metres and the calibration. Return their file names and the shape."""
    intrinsics = json.loads(frame.with_name("intrinsics.json").read_text())
    depth = cv2.imread(str(frame.with_name(frame.name.replace("color", "depth"))), -1)
    np.save(f"{stem}.npy", np.float32(depth / intrinsics["depth_units_per_metre"]))
    k = [intrinsics["fx"], 0, intrinsics["cx"], 0, intrinsics["fy"], intrinsics["cy"], 0, 0, 1]
    calibration = {"width": intrinsics["width"], "height": intrinsics["height"], "k": k, "d": []}
    Path(f"{stem}.yaml").write_text(yaml.safe_dump(calibration))
    return f"{stem.name}.npy", f"{stem.name}.yaml", depth.shape


def write_mask(stem: Path, shapes: dict[str, str], names: list[str], size: tuple[int, int]) -> str:
    mask = np.zeros(size, np.uint8)
    for name in names:
        cv2.fillPoly(mask, [np.array(shapes[name].split(), np.int32).reshape(-1, 2)], 255)
    file = f"{stem.name}-{'-'.join(names)}.png"
    cv2.imwrite(str(stem.with_name(file)), mask)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", type=Path, metavar="FRAMES")
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    rows: dict[str, list[tuple]] = {}
    for name, labels in yaml.safe_load(Path(__file__).with_name("labels.yaml").read_text()).items():
        frame = (args.frames / name).resolve()
        stem = args.output_directory / f"{frame.parent.name}-{frame.stem}"
        depth, camera, size = write_camera(frame, stem)
        for request in labels["requests"]:
            text, _, answer = request.partition(":")
            parts, mask, whole = answer.split(), "none", ""
            if parts:
                objects = [part.partition(".")[0] for part in parts]
                mask = write_mask(stem, labels["shapes"], parts, size)
                whole = write_mask(stem, labels["shapes"], [*dict.fromkeys(objects + parts)], size)
            row = (frame, mask, *text.split(", "), depth, camera, whole)
            rows.setdefault(labels["split"], []).append(row)
    for split, cases in rows.items():
        with (args.output_directory / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *cases])
        print(f"{args.output_directory / split}.csv: {len(cases)} requests")


if __name__ == "__main__":
    main()

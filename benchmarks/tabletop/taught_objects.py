"""Teach each object of same_objects.yaml on one frame under an arbitrary name; query the others.

FRAMES holds the directories graspnet, uoc and ycb. --split selects the queried frames.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import yaml

from tokag_ros.geometry.masks import find_innermost_pixel
from tokag_ros.grounding import Grounder, Result, Status
from tokag_ros.grounding.pictures import read_rgb

LABELS, OBJECTS = (
    yaml.safe_load(Path(__file__).with_name(name).read_text())
    for name in ("labels.yaml", "same_objects.yaml")
)


def draw_part_mask(frame: str, objects: str, part: str, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape[:2], np.uint8)
    for name in objects.split():
        if polygon := LABELS[frame]["shapes"].get(f"{name}.{part}" if part else name):
            cv2.fillPoly(mask, [np.array(polygon.split(), np.int32).reshape(-1, 2)], 1)
    return mask.view(bool)


def run_trials(
    grounder: Grounder, directory: Path, split: str, by_click: bool
) -> Iterator[tuple[str, str, bool, Result]]:
    """Yield each trial's description, its ground-truth category, its correctness and result."""
    frames = {name: read_rgb(directory / name) for name in LABELS}
    examples = []
    for item in OBJECTS:
        for part in item["parts"]:
            for frame, objects in item["seen"].items():
                rgb = frames[frame]
                if (mask := draw_part_mask(frame, objects.split()[0], part, rgb.shape)).any():
                    name = f"fixture {len(examples) + 1}"
                    annotation = (
                        {"point": find_innermost_pixel(mask)} if by_click else {"mask": mask}
                    )
                    grounder.teach(rgb, "use", name, **annotation)
                    examples.append((name, item, part, frame))
    for frame, rgb in frames.items():
        for name, item, part, taught_on in examples:
            if LABELS[frame]["split"] != split or frame in (taught_on, *item.get("unsure", ())):
                continue
            result = grounder.ground(rgb, "use", name)
            mask = draw_part_mask(frame, item["seen"].get(frame, ""), part, rgb.shape)
            shows = "part" if mask.any() else "object only" if frame in item["seen"] else "neither"
            is_ok = result.status is Status.OK
            is_right = (is_ok and mask[result.pixel[::-1]]) if mask.any() else not is_ok
            description = f"{item['seen'][taught_on]} {part} from {taught_on} in {frame}"
            yield description, shows, bool(is_right), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", type=Path, metavar="FRAMES")
    parser.add_argument("--split", choices=("tuning", "held_out"), default="held_out")
    parser.add_argument("--click", action="store_true", help="teach by a click, not by a mask")
    args = parser.parse_args()
    outcomes = defaultdict(list)
    with tempfile.TemporaryDirectory() as store:
        grounder = Grounder.from_preset("cpu", examples=store)
        for description, shows, is_right, result in run_trials(
            grounder, args.frames, args.split, args.click
        ):
            outcomes[shows].append(is_right)
            if not is_right:
                print(
                    f"{description} (shows {shows}): {result.status.name}, {result.confidence:.2f}"
                )
    for shows, flags in outcomes.items():
        outcome = "OK and right" if shows == "part" else "refused"
        print(f"the frame shows {shows}: {sum(flags)} of {len(flags)} {outcome}")


if __name__ == "__main__":
    main()

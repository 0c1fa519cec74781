"""Write indexes for `tokag eval` of images that neither the part head nor the fusion has seen.

    scripts/run python -m benchmarks.parts.write_indexes ROBOAFFORD DOORDETECT OUTPUT_DIRECTORY

roboafford.csv has RoboAfford-Eval's questions about a part. doors.csv has further images of
DoorDetect, in which the box of any handle is correct.
"""

import argparse
import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2

from benchmarks.parts.samples import DOOR_COUNT, LABELS, list_doors

EVALUATED_DOOR_COUNT = 40


def list_roboafford_rows(directory: Path) -> Iterator[tuple]:
    for row in csv.DictReader((directory / "questions.csv").read_text().splitlines()):
        if request := LABELS["roboafford_requests"].get(row["question"]):
            yield directory / row["image"], directory / row["mask"], *request


def write_doors(directory: Path, output_directory: Path) -> Iterator[tuple]:
    doors = itertools.islice(list_doors(directory), DOOR_COUNT, DOOR_COUNT + EVALUATED_DOOR_COUNT)
    for door in doors:
        image, mask = (output_directory / f"{door.path.stem}{end}.png" for end in ("", "-handles"))
        cv2.imwrite(str(image), door.rgb[..., ::-1])
        cv2.imwrite(str(mask), door.handles.astype("uint8") * 255)
        yield image, mask, "open", door.name


def write_index(path: Path, rows: Iterable[tuple]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "mask", "action", "object"), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("roboafford", "doordetect", "output_directory"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    write_index(args.output_directory / "roboafford.csv", list_roboafford_rows(args.roboafford))
    doors = write_doors(args.doordetect, args.output_directory)
    write_index(args.output_directory / "doors.csv", doors)


if __name__ == "__main__":
    main()

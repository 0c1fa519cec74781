"""Write `tokag eval` indexes of relations, generated from YCB-Video's true object poses.

    python -m benchmarks.phrases.write_ycb_index DATA_DIRECTORY OUTPUT_DIRECTORY

DATA_DIRECTORY holds the BOP test scenes as test/000048 and so on. Scenes 48, 50 and 52 go to
tuning.csv, and 49, 51 and 53 to held_out.csv. A target is called "can", "box" or "bottle" if the
scene has several of that kind, or "object", or by its name. A positive case has exactly one target
that satisfies the relation, by a margin. In a negative case, none does. This file does not use the
product's definitions of the relations.
"""

import argparse
import csv
import itertools
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.presence.write_ycb_index import COLUMNS, OBJECT_NAMES, write_frame

DIRECTIONS_XY = {"left of": (-1, 0), "right of": (1, 0), "in front of": (0, -1), "behind": (0, 1)}
MAX_TRUE_ANGLE_DEG, MIN_FALSE_ANGLE_DEG = 40, 70
MIN_DISTANCE_RATIO = 1.25
MAX_NEXT_TO_M, MIN_APART_M = 0.14, 0.22  # between centres
MAX_STACK_OFFSET_M = 0.04  # horizontal
MIN_VISIBLE_FRACTION = 0.5


def read_objects(scene_directory: Path, key: str) -> tuple[list[str], np.ndarray, list[bool]]:
    """Return the names, the centres [N, 3] as right, away and up, and which objects are visible."""
    camera, labels, infos = (
        json.loads((scene_directory / f"scene_{name}.json").read_text())[key]
        for name in ("camera", "gt", "gt_info")
    )
    up = np.reshape(camera["cam_R_w2c"], (3, 3))[:, 2]
    right = np.eye(3)[0] - up * up[0]
    axes = np.array([right, np.cross(up, right), up * np.linalg.norm(right)]) / np.linalg.norm(
        right
    )
    return (
        [OBJECT_NAMES[label["obj_id"] - 1] for label in labels],
        np.array([label["cam_t_m2c"] for label in labels]) @ axes.T / 1000,
        [info["visib_fract"] >= MIN_VISIBLE_FRACTION for info in infos],
    )


def compute_angles_deg(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return np.degrees(np.arccos(((first * second).sum(axis=-1) / lengths).clip(-1, 1)))


def list_truth_values(
    targets_m: np.ndarray, anchors_m: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each relation, the targets that clearly satisfy it, and those that clearly do not."""
    offsets_m = targets_m - anchors_m[0]
    distances_m, lateral_m = (np.linalg.norm(offsets_m[:, :count], axis=1) for count in (3, 2))
    if len(anchors_m) == 2:
        bends_deg = compute_angles_deg(offsets_m[:, :2], (anchors_m[1] - targets_m)[:, :2])
        yield "between", bends_deg < 45, bends_deg > 90
        return
    is_stacked = lateral_m < MAX_STACK_OFFSET_M
    for relation, direction in DIRECTIONS_XY.items():
        angles_deg = compute_angles_deg(offsets_m[:, :2], np.array(direction))
        is_true = (angles_deg < MAX_TRUE_ANGLE_DEG) & ~is_stacked
        yield relation, is_true, (angles_deg > MIN_FALSE_ANGLE_DEG) & ~is_stacked
    is_apart = lateral_m > 2 * MAX_STACK_OFFSET_M
    for relation, sign in (("on", 1), ("below", -1)):
        if (is_true := is_stacked & (sign * offsets_m[:, 2] > 0)).any():
            yield relation, is_true, is_apart
    yield "next to", (distances_m < MAX_NEXT_TO_M) & ~is_stacked, distances_m > MIN_APART_M
    if len(targets_m) > 1:
        nearest_m, farthest_m = distances_m.min(), distances_m.max()
        yield "nearest to", distances_m == nearest_m, distances_m > MIN_DISTANCE_RATIO * nearest_m
        is_false = distances_m * MIN_DISTANCE_RATIO < farthest_m
        yield "farthest from", distances_m == farthest_m, is_false


def generate_cases(
    names: list[str], centers_m: np.ndarray, is_visible: list[bool]
) -> Iterator[tuple[str, str, int | None]]:
    """Yield the kind of noun, the phrase, and the index of its target or None."""
    indices = range(len(names))
    anchor_indices = [i for i in indices if is_visible[i] and names.count(names[i]) == 1]
    nouns = [("object", "object"), *(("name", name) for name in sorted(set(names)))]
    heads = [name.split()[-1] for name in names]
    nouns += [("kind", head) for head in ("can", "box", "bottle") if heads.count(head) > 1]
    for count, (kind, noun) in itertools.product((1, 2), nouns):
        for anchors in itertools.combinations(anchor_indices, count):
            targets = [
                i for i in indices if noun in ("object", names[i], heads[i]) and i not in anchors
            ]
            if not targets:
                continue
            anchor_text = " and ".join(f"the {names[i]}" for i in anchors)
            truth_values = list_truth_values(centers_m[targets], centers_m[list(anchors)])
            for relation, is_true, is_false in truth_values:
                phrase, target = f"the {noun} {relation} {anchor_text}", targets[is_true.argmax()]
                if is_false.all():
                    yield "negative", phrase, None
                elif is_true.sum() == 1 and (is_true | is_false).all() and is_visible[target]:
                    yield kind, phrase, target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--frames", type=int, nargs="+", default=(10, 60), metavar="INDEX")
    parser.add_argument("--count", type=int, default=4, help="cases for each frame and kind")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    rows_by_split = defaultdict(list)
    for scene_id, frame_index in itertools.product(range(48, 54), args.frames):
        directory = args.data_directory.resolve() / "test" / f"{scene_id:06}"
        image_path, *_, depth, calibration, _ = next(
            write_frame(directory, frame_index, args.output_directory, per_instance=False)
        )
        cases_by_kind = defaultdict(list)
        for kind, *case in generate_cases(*read_objects(directory, str(int(image_path.stem)))):
            cases_by_kind[kind].append(case)
        generator = random.Random(100 * scene_id + frame_index)
        for cases in cases_by_kind.values():
            for phrase, target in generator.sample(cases, min(args.count, len(cases))):
                mask = (
                    ""
                    if target is None
                    else directory / f"mask_visib/{image_path.stem}_{target:06}.png"
                )
                row = image_path, mask or "none", "pick up", phrase, depth, calibration, mask
                rows_by_split["held_out" if scene_id % 2 else "tuning"].append(row)
    for split, rows in rows_by_split.items():
        with (args.output_directory / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *rows])


if __name__ == "__main__":
    main()

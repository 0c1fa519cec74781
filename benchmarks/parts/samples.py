"""The labelled instance crops on which the part head is trained and the fusion is fitted."""

import argparse
import csv
import dataclasses
import itertools
import pickle
import random
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray

from tokag_ros.arrays import Mask
from tokag_ros.core.errors import StatusError
from tokag_ros.core.observation import validate_observation
from tokag_ros.geometry.masks import compute_box_xyxy, resize_map
from tokag_ros.grounding import Grounder
from tokag_ros.grounding.pictures import read_mask, read_rgb
from tokag_ros.models.detections import Instance
from tokag_ros.pipeline.instances import crop_instance
from tokag_ros.pipeline.phrase_grammar import parse_object_phrase
from tokag_ros.pipeline.prompting import AnswerCache
from tokag_ros.pipeline.runner import Pipeline, build_pipeline
from tokag_ros.pipeline.types import BODY, InstanceCrop, StageTimer

LABELS = yaml.safe_load(Path(__file__).with_name("labels.yaml").read_text())
FOLDS = ("class_0", "class_1", "class_2", "tuning", "held_out")
_CLASS_FOLDS, _SPLITS = FOLDS[:3], FOLDS[3:]
_DOOR_NAMES = {0: "door", 2: "cabinet", 3: "refrigerator"}  # by DoorDetect's class index
_HANDLE_CLASS = 1
_MIN_CROPPED_FRACTION = 0.3  # of the labelled part
DOOR_COUNT, _MIN_DOOR_SIZE_PX, _MAX_IMAGE_SIZE_PX = 160, 60, 896

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Sample:
    dataset: str
    split: str  # "tuning" or "held_out"; no image is in both
    action: str
    object: str
    part: str
    instance: InstanceCrop
    patches: NDArray[np.float16]  # DINOv2's, [rows, cols, channels]
    target: Mask  # the labelled part, in the crop's shape
    target_area_px: int  # in the whole image

    @property
    def object_class(self) -> str:
        return LABELS["same_class"].get(self.object, self.object)

    @property
    def is_usable(self) -> bool:
        """Whether the crop shows the labelled instance."""
        return self.target.sum() > _MIN_CROPPED_FRACTION * self.target_area_px


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "directory",
        type=Path,
        help="It holds ip/, umd/ and tabletop/, each with tuning.csv and held_out.csv, and "
        "DoorDetect-Dataset/. Intermediate results are cached in its cache/.",
    )
    return parser


def load_cached(path: Path, compute: Callable[[], _T]) -> _T:
    """Return the pickle at `path`, which is written from `compute()` if it is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def make_pipeline(grounder: Grounder, **overrides: object) -> Pipeline:
    settings = grounder.settings.replace(**overrides)
    return build_pipeline(settings, grounder.models, StageTimer(), AnswerCache([settings]))


def load_samples(directory: Path, grounder: Grounder) -> list[Sample]:
    def compute_samples() -> list[Sample]:
        samples = [
            sample
            for dataset in ("ip", "umd", "tabletop")
            for split in _SPLITS
            for sample in read_index(directory / dataset / f"{split}.csv", grounder)
        ]
        return [*samples, *read_doors(directory / "DoorDetect-Dataset", grounder)]

    return load_cached(directory / "cache" / "samples.pickle", compute_samples)


def assign_class_folds(samples: Sequence[Sample]) -> dict[str, str]:
    """Return a fold for each object class, so that the folds have similar numbers of samples."""
    counts, sizes, folds = Counter(item.object_class for item in samples), Counter(), {}
    for name, count in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])):
        folds[name] = min(_CLASS_FOLDS, key=sizes.__getitem__)
        sizes[folds[name]] += count
    return folds


def read_index(path: Path, grounder: Grounder) -> Iterator[Sample]:
    """Yield a sample for each row whose object is in view and is labelled or detected."""
    dataset = path.parent.name
    for row in csv.DictReader(path.read_text().splitlines()):
        if row["mask"] == "none":
            continue
        rgb, reference = read_rgb(Path(row["image"])), parse_object_phrase(row["object"])
        values = resize_map(read_mask(path.parent / row["mask"]), rgb.shape)
        if row.get("object_mask"):
            box_xyxy = compute_box_xyxy(read_mask(path.parent / row["object_mask"]) > 0)
            instance = _crop_box(rgb, box_xyxy, grounder)
        else:
            detector = make_pipeline(grounder, confirm_object=False, min_presence=-100).detector
            try:
                instance = next(detector.detect_instances(validate_observation(rgb), reference, ()))
            except StatusError:
                continue
        labels = dataset, path.stem, row["action"], reference.name, get_part_name(dataset, row)
        yield _make_sample(labels, instance, values > values.max() / 2, grounder)


def get_part_name(dataset: str, row: dict[str, str]) -> str:
    if dataset == "umd":
        parts = LABELS["umd_parts"]
        return parts.get(f"{row['object']}: {row['action']}") or parts[row["action"]]
    if dataset == "tabletop":  # the mask's file name ends in OBJECT.PART.png
        match = re.search(r"\.(handle|cap|lid|inside|seat)\.png", row["mask"])
        return match[1] if match else BODY
    return row["part"]


class Door(NamedTuple):
    path: Path
    rgb: NDArray[np.uint8]
    name: str
    box_xyxy: tuple
    handles: Mask  # the boxes of all handles in the image


def list_doors(directory: Path) -> Iterator[Door]:
    """Yield the largest door with a handle of each image, in a fixed random order."""
    paths = sorted((directory / "images").iterdir())
    random.Random(0).shuffle(paths)
    for path in paths:
        text = (directory / "labels" / f"{path.stem}.txt").read_text()
        classes, centers, sizes = np.split(np.array(text.split(), float).reshape(-1, 5), [1, 3], 1)
        is_handle = classes[:, 0] == _HANDLE_CLASS
        has_handle = (abs(centers[is_handle, None] - centers) < sizes / 2).all(2).any(0)
        if not (is_candidate := has_handle & ~is_handle).any():
            continue
        index, rgb = np.argmax(sizes.prod(1) * is_candidate), read_rgb(path)
        scale = min(1, _MAX_IMAGE_SIZE_PX / max(rgb.shape))
        rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        boxes = np.hstack([centers - sizes / 2, centers + sizes / 2]).clip(0, 1)
        boxes *= rgb.shape[1::-1] * 2
        if min(boxes[index, 2:] - boxes[index, :2]) < _MIN_DOOR_SIZE_PX:
            continue
        handles = np.zeros(rgb.shape[:2], bool)
        for left, top, right, bottom in boxes[is_handle].round().astype(int):
            handles[top:bottom, left:right] = True
        yield Door(path, rgb, _DOOR_NAMES[classes[index, 0]], tuple(boxes[index]), handles)


def read_doors(directory: Path, grounder: Grounder) -> Iterator[Sample]:
    for door in itertools.islice(list_doors(directory), DOOR_COUNT):
        instance, target = _crop_box(door.rgb, door.box_xyxy, grounder), np.zeros_like(door.handles)
        target[instance.crop.slices] = door.handles[instance.crop.slices]
        split = _SPLITS[zlib.crc32(door.path.stem.encode()) % 2]
        yield _make_sample(
            ("doors", split, "open", door.name, "handle"), instance, target, grounder
        )


def _crop_box(rgb: NDArray[np.uint8], box_xyxy: tuple, grounder: Grounder) -> InstanceCrop:
    observation, fractions = validate_observation(rgb), np.divide(box_xyxy, rgb.shape[1::-1] * 2)
    detection = Instance(tuple(fractions), 1.0, np.ones((1, 1), np.float32))
    return crop_instance(detection, observation.roi, observation, grounder.settings)


def _make_sample(
    labels: tuple[str, ...], instance: InstanceCrop, target: Mask, grounder: Grounder
) -> Sample:
    instance = dataclasses.replace(make_pipeline(grounder).segment_instance(instance))
    patches = grounder.models.features.embed_patches(instance.rgb).astype(np.float16)
    return Sample(*labels, instance, patches, target[instance.crop.slices], int(target.sum()))

"""Fit the presence logit's coefficients, and cross-validate them over scenes.

    python benchmarks/presence/fit.py features.jsonl ycb/index.csv tabletop/*.csv

The candidates' features are cached in the first file. Each case with a bare object name runs once.
A candidate is correct if its box has an IoU of 0.5 with the object's. The first table is for the
current coefficients, so it is the result on frames that they were not fitted on.
"""

import argparse
import csv
import functools
import json
from pathlib import Path

import cv2
import numpy as np
from scipy.special import expit

from tokag_ros.core.observation import Observation, validate_observation
from tokag_ros.geometry.masks import compute_box_xyxy
from tokag_ros.grounding import Settings
from tokag_ros.grounding.pictures import read_camera_and_depth, read_mask, read_rgb
from tokag_ros.models.detections import compute_iou
from tokag_ros.pipeline import presence
from tokag_ros.pipeline.candidates import CandidateGenerator, ThresholdedDetector
from tokag_ros.pipeline.object_reference import ObjectReference
from tokag_ros.pipeline.phrase_grammar import parse_object_phrase
from tokag_ros.pipeline.segmentation import FrameSegmenter
from tokag_ros.pipeline.types import StageTimer

MIN_IOU = 0.5
MIN_REFUSED_FRACTION = 0.9  # of the negative cases, which sets the threshold
RIDGE = 0.5
# Frames of benchmarks/tabletop that show the same scene as another frame.
SCENE_ALIASES = {
    "ycb-000001": "000050",
    "ycb-000002": "000051",
    "ycb-000004": "000052",
    "uoc-000002": "uoc-000000",
}


def build_generator(settings: Settings) -> CandidateGenerator:
    from tokag_ros.models.model_set import ModelSet

    roles = "vlm", "segmenter", "matcher", "outliner"
    names = {role: settings.model_names[role] for role in roles}
    models = ModelSet(**settings.model_settings | {"names": names, "with_vlm": False})
    timer = StageTimer()
    scorer = presence.PresenceScorer(models.matcher, models.segmenter, None, settings, timer)
    get_segmenter = functools.lru_cache(1)(
        lambda observation: FrameSegmenter.with_margin(
            observation, models.outliner, settings, timer
        )
    )
    detectors = [ThresholdedDetector(models.segmenter, settings.object_threshold)]
    return CandidateGenerator(detectors, scorer, get_segmenter, None, settings, timer)


def read_true_boxes(path: Path) -> list[tuple]:
    """Return the box of the mask at `path`, and those of its large components."""
    mask = read_mask(path) > 0
    stats = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:]
    large_stats = stats[stats[:, cv2.CC_STAT_AREA] > 0.15 * mask.sum(), :4]
    return [compute_box_xyxy(mask), *((x, y, x + w, y + h) for x, y, w, h in large_stats)]


def write_features(index_paths: list[Path], output_path: Path) -> None:
    settings, cases = Settings.from_preset("cpu"), {}
    generator = build_generator(settings)

    @functools.lru_cache(1)  # the names of a frame share its masks
    def read_observation(image_path: Path, calibration_path: Path, depth_path: Path) -> Observation:
        rgb = read_rgb(image_path)
        camera, depth_m = read_camera_and_depth(
            calibration_path, depth_path, rgb.shape[1::-1], settings
        )
        return validate_observation(rgb, depth_m=depth_m, camera=camera)

    for index_path in index_paths:
        directory = index_path.parent
        for row in csv.DictReader(index_path.read_text().splitlines()):
            reference = parse_object_phrase(row["object"])
            if reference != ObjectReference(reference.name) or (row["image"], reference) in cases:
                continue
            paths = (directory / row[column] for column in ("image", "camera_info", "depth"))
            for candidates, _ in generator.generate_candidates(read_observation(*paths), reference):
                if any(item.presence_logit >= settings.min_presence for item in candidates):
                    break
            mask_file, scene = row["object_mask"], row["depth"].rpartition("-")[0]
            true_boxes = read_true_boxes(directory / mask_file) if mask_file else []
            cases[row["image"], reference] = {
                "set": directory.name,
                "scene": SCENE_ALIASES.get(scene, scene),
                "name": reference.name,
                "is_present": bool(true_boxes),
                "features": [candidate.presence_features for candidate in candidates],
                "labels": [
                    any(compute_iou(candidate.box_xyxy, box) >= MIN_IOU for box in true_boxes)
                    for candidate in candidates
                ],
            }
    output_path.write_text("\n".join(map(json.dumps, cases.values())))


def get_features(case: dict, names: list[str]) -> np.ndarray:
    rows = [[features[name] for name in names] for features in case["features"]]
    return np.reshape(rows, (-1, len(names)))


def fit_weights(cases: list[dict], names: list[str]) -> np.ndarray:
    """Fit a logistic regression by Newton's method, and shift it so that 0 is the threshold."""
    features = np.vstack([get_features(case, names) for case in cases])
    labels = np.concatenate([case["labels"] for case in cases])
    weights, ridge = np.zeros(len(names)), np.diag([RIDGE * (name != "bias") for name in names])
    for _ in range(25):
        probabilities = expit(features @ weights)
        hessian = (features.T * probabilities * (1 - probabilities)) @ features + ridge
        gradient = features.T @ (labels - probabilities) - ridge @ weights
        weights += np.linalg.solve(hessian, gradient)
    negative_logits = [
        (get_features(case, names) @ weights).max(initial=-99)
        for case in cases
        if not case["is_present"]
    ]
    weights[names.index("bias")] -= np.quantile(negative_logits, MIN_REFUSED_FRACTION)
    return weights


def print_outcomes(cases: list[dict], names: list[str], weights_by_scene: dict) -> None:
    outcomes = {}
    for case in cases:
        logits = get_features(case, names) @ weights_by_scene[case["scene"]]
        outcome = "refused"
        if (logits >= 0).any():
            outcome = "right" if case["labels"][logits.argmax()] else "wrong"
        outcomes.setdefault((case["set"], case["is_present"]), []).append(outcome)
    for (set_name, is_present), values in sorted(outcomes.items()):
        counts = ", ".join(f"{values.count(value)} {value}" for value in sorted(set(values)))
        print(f"  {set_name}, {len(values)} {'present' if is_present else 'absent'}: {counts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("features_path", type=Path)
    parser.add_argument("index_paths", type=Path, nargs="*")
    args = parser.parse_args()
    if not args.features_path.exists():
        write_features(args.index_paths, args.features_path)
    cases = list(map(json.loads, args.features_path.read_text().splitlines()))
    scenes = {case["scene"] for case in cases}
    current = presence.COEFFICIENTS | {
        "bias": presence.COEFFICIENTS["bias"] - Settings().min_presence
    }
    print("current coefficients")
    print_outcomes(cases, list(current), dict.fromkeys(scenes, np.array([*current.values()])))
    for table_name in ("COEFFICIENTS", "COEFFICIENTS_WITHOUT_OWLVIT"):
        names = list(getattr(presence, table_name))
        weights = fit_weights(cases, names)
        weights /= weights[names.index("siglip")]
        weights[names.index("bias")] += Settings().min_presence
        print(f"{table_name} = {dict(zip(names, weights.round(2).tolist(), strict=True))}")
        weights_by_scene = {
            scene: fit_weights([case for case in cases if case["scene"] != scene], names)
            for scene in scenes
        }
        print_outcomes(cases, names, weights_by_scene)


if __name__ == "__main__":
    main()

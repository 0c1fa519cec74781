"""Score the instance that each object phrase of a `tokag eval` index selects.

    python benchmarks/phrases/referring.py INDEX.csv [--first N]

The cpu preset runs up to the selection of the instance, at a fraction of a whole request's cost.
The instance is right if its box overlaps the labelled mask's with an IoU of at least 0.3.
"""

import argparse
from collections import Counter
from pathlib import Path

from tokag_ros.core.errors import StatusError
from tokag_ros.core.observation import validate_observation
from tokag_ros.evaluation.datasets import Case, load_cases
from tokag_ros.geometry.masks import compute_box_xyxy
from tokag_ros.grounding import Grounder, InvalidRequest
from tokag_ros.grounding.pictures import read_camera_and_depth, read_mask, read_rgb
from tokag_ros.models.detections import compute_iou
from tokag_ros.pipeline.phrase_grammar import parse_object_phrase
from tokag_ros.pipeline.prompting import AnswerCache
from tokag_ros.pipeline.runner import build_pipeline
from tokag_ros.pipeline.types import StageTimer

MIN_IOU = 0.3


def score_case(grounder: Grounder, case: Case) -> tuple[str, str]:
    """Return the outcome, and the refusal's message or the selected box."""
    settings, rgb = grounder.settings, read_rgb(case.image_path)
    files = case.calibration_path, case.depth_path
    camera, depth_m = read_camera_and_depth(*files, rgb.shape[1::-1], settings)
    observation = validate_observation(rgb, depth_m=depth_m, camera=camera)
    pipeline = build_pipeline(settings, grounder.models, StageTimer(), AnswerCache([settings]))
    try:
        reference = parse_object_phrase(case.object)
        instance = next(pipeline.detector.detect_instances(observation, reference, ()))
    except (InvalidRequest, StatusError) as error:
        return "refused" if case.mask_path else "negative, refused", str(error)
    box_text = str([round(coordinate) for coordinate in instance.box_xyxy])
    if not case.mask_path:
        return "negative, accepted", box_text
    iou = compute_iou(instance.box_xyxy, compute_box_xyxy(read_mask(case.mask_path) > 0.5))
    return "right" if iou >= MIN_IOU else "wrong", box_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("index", type=Path)
    parser.add_argument("--first", type=int, default=0, help="the index of the first case to run")
    args = parser.parse_args()
    cases = load_cases(args.index)[args.first :]
    grounder, outcomes = Grounder.from_preset("cpu"), Counter()
    for case in cases:
        outcome, details = score_case(grounder, case)
        outcomes[outcome] += 1
        print(f"{case.image_path.name} {case.object!r}: {outcome}: {details}", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main()

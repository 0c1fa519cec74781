"""Compare the CPU time of a request with a relation to that of the plain request for its target.

    python benchmarks/phrases/cost.py INDEX.csv

Every request has a new frame and cached texts. A pair counts if both requests find a part.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

from tokag_ros.evaluation.datasets import load_cases
from tokag_ros.grounding import Grounder
from tokag_ros.grounding.pictures import read_camera_and_depth, read_rgb
from tokag_ros.pipeline.phrase_grammar import parse_object_phrase


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("index", type=Path)
    cases = load_cases(parser.parse_args().index)
    grounder, noise, ratios = Grounder.from_preset("cpu"), np.random.default_rng(0), []
    for case in cases:
        reference = parse_object_phrase(case.object)
        if not (case.mask_path and reference.constraints):
            continue
        rgb, files = read_rgb(case.image_path), (case.calibration_path, case.depth_path)
        camera, depth_m = read_camera_and_depth(*files, rgb.shape[1::-1], grounder.settings)
        durations_s = []
        for phrase in (case.object, case.object, reference.name):  # the first run caches the texts
            frame = rgb ^ noise.integers(2, size=rgb.shape, dtype=np.uint8)
            start_s = time.process_time()
            result = grounder.ground(frame, case.action, phrase, depth_m=depth_m, camera=camera)
            durations_s.append(time.process_time() - start_s)
            if not result.regions:
                break
        else:
            ratios.append(durations_s[1] / durations_s[2])
            print(f"{case.object}: {durations_s[1]:.1f} s against {durations_s[2]:.1f}", flush=True)
    print(f"Median ratio of {len(ratios)} pairs: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()

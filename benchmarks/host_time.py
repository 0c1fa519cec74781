"""Measure a request's CPU time outside the models, which a GPU cannot shorten.

    python benchmarks/host_time.py tabletop/held_out.csv [--every N]

Each request runs once on the cpu preset, and is then repeated with the models' recorded outputs.
The part head runs on the host, so it counts as host time.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2

from tokag_ros.evaluation.datasets import load_cases
from tokag_ros.grounding import Grounder, Result
from tokag_ros.grounding.pictures import read_camera_and_depth, read_rgb
from tokag_ros.models.model import Model

REPEAT_COUNT = 7


class ModelRecorder:
    """Records the outputs of the models' public methods, and returns them again in order."""

    def __init__(self, grounder: Grounder) -> None:
        self._outputs: list[Any] = []
        self._replayed = None
        self._is_in_model = False
        for model in {item for item in vars(grounder.models).values() if isinstance(item, Model)}:
            for name in dir(type(model)):
                if hasattr(getattr(type(model), name), "__wrapped__"):  # by run_on_stream
                    setattr(model, name, functools.partial(self._call, getattr(model, name)))

    def measure_request(self, request: Callable[[], Result]) -> tuple[float, Result]:
        """Return the median CPU time of `request` without the models in ms, and its result."""
        self._replayed = None
        request()  # fills the text caches, so that every later run makes the same calls
        self._outputs.clear()
        request()
        durations_s = []
        for _ in range(REPEAT_COUNT):
            self._replayed, start_s = iter(self._outputs), time.process_time()
            result = request()
            durations_s.append(time.process_time() - start_s)
        return 1000 * statistics.median(durations_s), result

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._replayed is not None:
            return next(self._replayed)
        if self._is_in_model:
            return method(*arguments, **options)
        self._is_in_model = True
        try:
            self._outputs.append(method(*arguments, **options))
        finally:
            self._is_in_model = False
        return self._outputs[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("index", type=Path)
    parser.add_argument("--every", type=int, default=4, help="take every Nth request")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    grounder = Grounder.from_preset("cpu", max_instances=1)
    recorder, rows = ModelRecorder(grounder), []
    for case in [case for case in load_cases(args.index) if case.mask_path][:: args.every]:
        rgb, files = read_rgb(case.image_path), (case.calibration_path, case.depth_path)
        camera, depth_m = read_camera_and_depth(*files, rgb.shape[1::-1], grounder.settings)
        request = functools.partial(
            grounder.ground, rgb, case.action, case.object, depth_m=depth_m, camera=camera
        )
        pose_ms, result = recorder.measure_request(request)
        if result.position and rgb.shape[:2] == (480, 640):
            total_ms, _ = recorder.measure_request(functools.partial(request, grasps=5))
            rows.append((pose_ms, total_ms - pose_ms))
            print(f"{case.action}, {case.object}: {pose_ms:.0f} ms + {rows[-1][1]:.0f} ms")
    pose_ms, grasps_ms = map(statistics.median, zip(*rows, strict=True))
    print(f"Median of {len(rows)}: {pose_ms:.0f} ms to the pose, {grasps_ms:.0f} ms for grasps")


if __name__ == "__main__":
    main()

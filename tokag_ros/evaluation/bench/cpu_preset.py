"""The benchmark's cases for the `cpu` preset and for tracking, on released weights."""

from __future__ import annotations

import functools
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np

from tokag_ros.arrays import RgbImage
from tokag_ros.evaluation.bench.cases import CallResult, CaseTimer, generate_frames
from tokag_ros.grounding import Grounder, Result, Settings, Status
from tokag_ros.grounding.examples import Example, ExampleStore
from tokag_ros.pipeline.language_priors import cache_references

_TEACHING_CASES = ("teach", "cpu-taught", "cpu-taught-1000")
CPU_CASES = ("cpu", "cpu-2-instances", "cpu-new-question", "follow", *_TEACHING_CASES, "cpu-start")
_TRACKED_FRAME_COUNT = 60


def time_cpu_preset(timer: CaseTimer, overrides: dict[str, Any]) -> str | None:
    """Time the requested cases. Returns a description of the models, or None if none ran."""
    if not set(CPU_CASES) & set(timer.requested):
        return None
    grounder = Grounder(Settings.from_preset("cpu", **overrides))
    first_rgb = next(frames := generate_frames())
    first_result = _ground_cups(grounder, first_rgb, 1)
    call = functools.partial(_time_grounding, grounder)

    def clear_question_caches(_: RgbImage) -> None:
        """Leave only the query-independent entries in the text cache, as after another query."""
        grounder.models.clear_text_cache()
        cache_references(grounder.models.engine)

    timer.time_case("cpu", call, frames)
    two_cup_frames = generate_frames((10, 330))
    timer.time_case("cpu-2-instances", functools.partial(call, instance_count=2), two_cup_frames)
    timer.time_case("cpu-new-question", call, frames, clear_question_caches)

    region, object_mask = first_result.regions[0], first_result.object_mask
    follower = grounder.follow(first_rgb, region.mask, region.pixel, object_mask=object_mask)

    def track_frame(rgb: RgbImage) -> CallResult:
        if (result := follower.step(rgb)).status is not Status.OK:
            raise ValueError(f"tracking the cup failed: {result.message}")
        return CallResult()

    panning_frames = (np.roll(rgb, 2 * index, axis=1) for index, rgb in enumerate(frames, 1))
    timer.time_case("follow", track_frame, panning_frames, repeats=_TRACKED_FRAME_COUNT)
    if set(_TEACHING_CASES) & set(timer.requested):
        with tempfile.TemporaryDirectory(prefix="tokag_bench_") as directory:
            _time_teaching(timer, grounder, ExampleStore(directory), region.pixel)
    grounder.close()
    timer.time_case("cpu-start", functools.partial(_start_process, overrides), frames)
    return grounder.description


def _time_teaching(
    timer: CaseTimer, grounder: Grounder, store: ExampleStore, point_xy: tuple[int, int]
) -> None:
    grounder = grounder.with_settings(grounder.settings.replace(examples=str(store.directory)))

    def teach_example(rgb: RgbImage) -> CallResult:
        grounder.teach(rgb, "hold", "cup", point=point_xy)
        return CallResult()

    call = functools.partial(_time_grounding, grounder)
    teach_example(next(frames := generate_frames()))
    timer.time_case("teach", teach_example, frames, lambda _: store.remove_examples(lambda _: True))
    timer.time_case("cpu-taught", call, frames)
    if "cpu-taught-1000" in timer.requested:
        mask = np.ones((8, 8), bool)  # A query never reads another object's example files.
        for index in range(999):
            store.add_example(
                "hold", f"fixture {index}", Example(np.zeros((8, 8, 3), np.uint8), mask, mask)
            )
        timer.time_case("cpu-taught-1000", call, frames)


def _time_grounding(grounder: Grounder, rgb: RgbImage, instance_count: int = 1) -> CallResult:
    return CallResult(stages=_ground_cups(grounder, rgb, instance_count).timings)


def _ground_cups(grounder: Grounder, rgb: RgbImage, instance_count: int) -> Result:
    result = grounder.ground(rgb, "hold", "cup")
    if len(result.regions) < instance_count:
        raise ValueError(
            f"{len(result.regions)} of {instance_count} cups were found: {result.message}"
        )
    return result


def _start_process(overrides: dict[str, Any], _: RgbImage) -> CallResult:
    """Load the models in a new process, so that the imports are timed too."""
    code = (
        f"import tokag_ros.grounding as g; g.Grounder.from_preset('cpu', **{overrides!r}).warm_up()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    return CallResult()

"""Measures a benchmark case's latency and peak memory, on frames that miss every cache."""

from __future__ import annotations

import contextlib
import cProfile
import functools
import itertools
import pstats
import re
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import cv2
import numpy as np
import skimage.data
import torch

from tokag_ros.arrays import RgbImage
from tokag_ros.geometry import Camera
from tokag_ros.models.cpu import get_compute_dtype

_PROFILED_CALL_COUNT = 10


@dataclass(frozen=True)
class CallResult:
    """The output of one timed call. Cases that have tokens are compared with each other."""

    tokens: tuple[str, ...] = ()
    accepted_draft_count: int = 0
    stages: dict[str, float] = field(default_factory=dict)  # seconds by stage name
    has_pose: bool = False


def generate_frames(left_edges_px: Sequence[int] = (170,)) -> Iterator[RgbImage]:
    """Yield 640 x 480 frames of cups on 200-pixel saucers, each frame with new noise."""
    table = np.full((480, 640, 3), (150, 95, 55), np.uint8)
    cup = cv2.resize(skimage.data.coffee(), (300, 200), interpolation=cv2.INTER_AREA)
    for left in left_edges_px:
        table[140:340, left : left + 300] = cup
    rng = np.random.default_rng()
    while True:
        yield table ^ rng.integers(2, size=table.shape, dtype=np.uint8)


def make_depth_and_camera() -> dict[str, Any]:
    """Return `depth_m` and `camera` for `generate_frames`: a square 8 cm above a plane at 0.6 m."""
    depth_m = np.random.default_rng(0).normal(0.6, 0.001, (480, 640)).astype(np.float32)
    depth_m[140:340, 220:420] -= 0.08
    return {"depth_m": depth_m, "camera": Camera.pinhole(640, 480, 600, 600, 320, 240)}


class CaseTimer:
    """Times the `requested` cases. Each one's row is added to `rows` and passed to `on_row`."""

    def __init__(
        self,
        requested: Collection[str],
        repeats: int,
        device: torch.device,
        on_row: Callable[[dict[str, Any]], None],
        profile_file: TextIO | None = None,
    ) -> None:
        self.requested, self.repeats, self.device, self._on_row = requested, repeats, device, on_row
        self._profile_file = profile_file
        self.rows: list[dict[str, Any]] = []
        self._first_answer: tuple[str, ...] = ()

    def time_case(
        self,
        name: str,
        call: Callable[[RgbImage], CallResult],
        frame_source: Iterator[RgbImage],
        prepare_call: Callable[[RgbImage], Any] | None = None,
        repeats: int = 0,
    ) -> None:
        """Time `call` on `repeats` frames (0 selects the default). `prepare_call` is not timed."""
        if name not in self.requested:
            return
        reset_peak_memory(self.device)
        runs = []
        for rgb in itertools.islice(frame_source, repeats or self.repeats):
            if prepare_call:
                prepare_call(rgb)
            runs.append(time_call(functools.partial(call, rgb), self.device))
        median_s = statistics.median(duration_s for duration_s, _ in runs)
        last_result: CallResult = runs[-1][1]
        self._first_answer = self._first_answer or last_result.tokens
        medians_s = {row["case"]: row["seconds"] for row in self.rows} | {name: median_s}
        # A speedup is meaningful only for a case that generates tokens.
        speedups = {case: medians_s[case] / median_s for case in medians_s if last_result.tokens}
        row = {
            "case": name,
            "seconds": median_s,
            "vs_authors": speedups.get("authors"),
            "vs_generate": speedups.get("generate"),
            "peak_memory_gb": get_peak_memory_gb(self.device),
            "tokens": len(last_result.tokens),
            "drafted": last_result.accepted_draft_count,
            "has_pose": last_result.has_pose,
            "same_tokens": last_result.tokens == self._first_answer[: len(last_result.tokens)],
            "stages": {
                stage: statistics.median(run.stages.get(stage, 0.0) for _, run in runs)
                for stage in last_result.stages
                if stage != "total"
            },
        }
        self.rows.append(row)
        self._on_row(row)

        def call_on_next_frame() -> None:
            rgb = next(frame_source)
            if prepare_call:
                prepare_call(rgb)
            call(rgb)

        if self._profile_file and last_result.stages:
            print(f"\n{name}", file=self._profile_file)
            write_profile(call_on_next_frame, self.device, self._profile_file)


def time_call(function: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    """Return the duration of `function` in seconds, including its GPU work, and its result."""
    start_s = time.perf_counter()
    result = function()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start_s, result


def write_profile(function: Callable[[], Any], device: torch.device, file: TextIO) -> None:
    """Write the Python profile of `function` by cumulative time, and its GPU kernels, to `file`."""
    with cProfile.Profile() as profile:
        for _ in range(_PROFILED_CALL_COUNT):
            function()
    print(f"Totals of {_PROFILED_CALL_COUNT} calls.", file=file)
    pstats.Stats(profile, stream=file).strip_dirs().sort_stats("cumulative").print_stats(120)
    if device.type != "cuda":
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as kernels:
        function()
    events = sorted(kernels.key_averages(), key=lambda event: -event.self_device_time_total)
    total_ms = sum(event.self_device_time_total for event in events) / 1e3
    read_count = sum(event.count for event in events if "Memcpy DtoH" in event.key)
    print(f"One call: {total_ms:.1f} ms of kernels, {read_count} device-to-host reads.", file=file)
    for event in events[:30]:
        time_ms = event.self_device_time_total / 1e3
        print(f"{time_ms:7.2f} ms {event.count:6d} x {event.key[:140]}", file=file)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident size


def get_peak_memory_gb(device: torch.device) -> float:
    """Return the peak of torch's reserved VRAM, or on a CPU of the process's resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 1e9
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e9


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
    kernels = torch.backends.cpu.get_cpu_capability()
    return f"{names[0]}, {torch.get_num_threads()} threads, {kernels}"


def measure_peak_flops_per_s(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best FLOP/s of a large matrix product, in the compute dtype for `dtype`."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    matrix = matrix.to(get_compute_dtype(matrix))
    min_duration_s = min(time_call(lambda: matrix @ matrix.T, device)[0] for _ in range(5))
    return 2 * size**3 / min_duration_s


@contextlib.contextmanager
def count_flops(model: torch.nn.Module) -> Iterator[list[int]]:
    """Yield a list that receives the FLOP count of each call to a linear layer of `model`."""
    counts: list[int] = []

    def record_flop_count(layer: Any, _: Any, output: torch.Tensor) -> None:
        counts.append(2 * output.numel() * layer.in_features)

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                hooks.enter_context(layer.register_forward_hook(record_flop_count))
        yield counts

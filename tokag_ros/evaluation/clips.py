"""Scores a tracker on video clips that have a labelled polygon in every frame."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.core.errors import Status
from tokag_ros.evaluation.datasets import DatasetError

_RUN_DURATION_S = 10.0
# An error is the distance from the polygon's centroid, divided by the square root of its area.
_MAX_NEAR_ERROR, _MIN_FAR_ERROR = 0.15, 0.5


def is_clip_dataset(path: Path) -> bool:
    """Return whether `path` is a video, or a directory with labelled videos and no index.csv."""
    if not path.is_dir():
        return path.suffix.lower() == ".mp4"
    has_labels = any(video.with_suffix(".txt").exists() for video in _list_videos(path))
    return has_labels and not (path / "index.csv").exists()


def evaluate_tracker(
    path: Path, create_tracker: Callable[..., Any], *, interval_s: float = 5.0, start_s: float = 0.0
) -> dict[str, Any]:
    """Return the scores of each clip at `path`, and of all clips together.

    A run starts at `start_s` and after every `interval_s`. It calls `create_tracker(rgb, mask,
    pixel_xy)` on its first frame, and then that tracker's `step(rgb)` for `_RUN_DURATION_S`.
    """
    polygons_by_video = {video: _read_polygons(video) for video in _list_videos(path)}
    errors = {
        video.stem: _measure_errors(video, polygons, create_tracker, interval_s, start_s)
        for video, polygons in polygons_by_video.items()
    }
    return {
        "clips": {name: _compute_scores(runs) for name, runs in errors.items()},
        "all": _compute_scores([run for runs in errors.values() for run in runs]),
    }


def format_report(scores: dict[str, Any]) -> str:
    """Format `scores` from `evaluate_tracker` as a table with a legend."""
    rows = [*scores["clips"].items(), ("all", scores["all"])]
    width = max(len(name) for name in ("clip", *scores["clips"]))
    lines = [f"{'clip':{width}}  runs  frames   near    far   lost"]
    lines += [
        f"{name:{width}}  {row['runs']:4}  {row['frames']:6}  {row['near']:.3f}  "
        f"{row['far']:.3f}  {row['lost']:.3f}"
        for name, row in rows
    ]
    legend = (
        f"Fractions of the frames. near: OK and within {_MAX_NEAR_ERROR} x sqrt(area) of the "
        f"polygon's centre; far: OK and beyond {_MIN_FAR_ERROR} x sqrt(area); lost: not OK."
    )
    return "\n".join([*lines, "", legend])


def _read_polygons(video: Path) -> list[NDArray[np.float32]]:
    """Return each frame's polygon [vertices, 2] in pixels, from the .txt file beside `video`."""
    path, polygons = video.with_suffix(".txt"), []
    if not path.is_file():
        raise DatasetError(f"{video} has no {path.name} beside it, with a polygon for each frame")
    for line_number, line in enumerate(path.read_text(errors="replace").rstrip().splitlines(), 1):
        try:
            polygon = np.array(line.split(), np.float32).reshape(-1, 2)
        except ValueError:
            polygon = np.zeros((0, 2), np.float32)
        if len(polygon) < 3 or not 0 < cv2.contourArea(polygon) < math.inf:
            raise DatasetError(f"{path}, line {line_number}: not a polygon, x y x y ...")
        polygons.append(polygon)
    if len(polygons) < 2:
        raise DatasetError(f"{path} must label at least two frames")
    return polygons


def _measure_polygon(polygon: NDArray[np.float32]) -> tuple[NDArray[np.float64], float]:
    """Return the centroid (x, y) of `polygon` and the square root of its area, in pixels."""
    moments = cv2.moments(polygon)
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"], math.sqrt(moments["m00"])


def _list_videos(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(child for child in path.iterdir() if child.suffix.lower() == ".mp4")


def _measure_errors(
    video: Path,
    polygons: Sequence[NDArray[np.float32]],
    create_tracker: Callable[..., Any],
    interval_s: float,
    start_s: float,
) -> list[list[float]]:
    """Return the errors indexed as [run][frame], with NaN where the status is not OK."""
    capture = cv2.VideoCapture(str(video))
    if not capture.isOpened():
        raise DatasetError(f"{video} cannot be read as a video")
    fps = capture.get(cv2.CAP_PROP_FPS)
    run_length, stride = (max(round(time_s * fps), 1) for time_s in (_RUN_DURATION_S, interval_s))
    start_indices = range(round(start_s * fps), len(polygons) - run_length, stride) or range(1)
    errors: dict[int, list[float]] = {start: [] for start in start_indices}
    trackers: dict[int, Any] = {}
    for index, rgb in enumerate(_read_frames(capture, video, len(polygons))):
        centroid, size_px = _measure_polygon(polygons[index])
        trackers = {start: trackers[start] for start in trackers if index <= start + run_length}
        for start, tracker in trackers.items():
            result = tracker.step(rgb)
            is_ok = result.status is Status.OK
            errors[start].append(math.dist(result.pixel, centroid) / size_px if is_ok else math.nan)
        if index in errors:
            height, width = rgb.shape[:2]
            mask = np.zeros((height, width), np.uint8)
            cv2.fillPoly(mask, [np.rint(polygons[index]).astype(np.int32)], (1,))
            x, y = np.rint(centroid).astype(int).tolist()
            if not (0 <= x < width and 0 <= y < height):
                raise DatasetError(f"the polygon of frame {index + 1} lies outside {video}")
            trackers[index] = create_tracker(rgb, mask.view(bool), (x, y))
    return list(errors.values())


def _read_frames(
    capture: cv2.VideoCapture, video: Path, frame_count: int
) -> Iterator[NDArray[Any]]:
    for index in range(frame_count):
        is_read, bgr = capture.read()
        if not is_read:
            raise DatasetError(f"{video} has {index} frames, but {frame_count} are labelled")
        yield cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)


def _compute_scores(runs: Sequence[Sequence[float]]) -> dict[str, float]:
    errors = np.concatenate(runs)
    return {
        "runs": len(runs),
        "frames": len(errors),
        "near": float(np.mean(errors <= _MAX_NEAR_ERROR)),
        "far": float(np.mean(errors > _MIN_FAR_ERROR)),
        "lost": float(np.isnan(errors).mean()),
    }

"""Scores `Grounder.detect_objects` against the object masks of an index."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from tokag_ros.arrays import Mask
from tokag_ros.core.errors import Status
from tokag_ros.core.object_list import ObjectList
from tokag_ros.core.settings import Settings
from tokag_ros.evaluation.datasets import Case, DatasetError
from tokag_ros.geometry.masks import resize_map
from tokag_ros.grounding.pictures import read_camera_and_depth, read_mask, read_rgb

MIN_IOU = 0.5


def group_cases_by_frame(cases: Sequence[Case], use_names: bool) -> list[list[Case]]:
    """Return the cases of each image, or raise `DatasetError` if a needed column is empty."""
    frames = defaultdict(list)
    for case in cases:
        missing_columns = {
            "object_mask": case.mask_path and not case.object_mask_path,
            "depth": not (use_names or case.depth_path),
            "camera_info": case.depth_path and not case.calibration_path,
        }
        for column, is_missing in missing_columns.items():
            if is_missing:
                raise DatasetError(
                    f"--list needs the column `{column}`, but it is empty for {case.object!r} in "
                    f"{case.image_path}."
                )
        frames[case.image_path].append(case)
    return list(frames.values())


def evaluate_listing(
    frames: Sequence[Sequence[Case]],
    detect_objects: Callable[..., ObjectList],
    settings: Settings,
    use_names: bool,
) -> dict[str, Any]:
    """Return the counts of each frame and their totals. Each object mask file is one object.

    With `use_names`, a frame's request has the names of all its cases, and labels must match.
    """
    rows: list[dict[str, Any]] = []
    for cases in frames:
        first = cases[0]
        rgb = read_rgb(first.image_path)
        camera, depth_m = read_camera_and_depth(
            first.calibration_path, first.depth_path, (rgb.shape[1], rgb.shape[0]), settings
        )
        names = list(dict.fromkeys(case.object for case in cases if use_names))
        objects = detect_objects(rgb, names, depth_m=depth_m, camera=camera)
        labels_by_path: dict[Path, set[str]] = defaultdict(set)
        for case in cases:
            if case.mask_path and case.object_mask_path:
                labels_by_path[case.object_mask_path].add(case.object if use_names else "")
        is_match = np.zeros((len(labels_by_path), len(objects)), bool)
        for index, (path, labels) in enumerate(labels_by_path.items()):
            mask = resize_map(read_mask(path), rgb.shape) > 0
            is_match[index] = [
                item.label in labels and _is_same_object(item.mask, mask) for item in objects
            ]
        rows.append(
            {
                "image": str(first.image_path),
                "status": objects.status.name,
                "labelled": len(labels_by_path),
                "listed": len(objects),
                "matched": int(is_match[linear_sum_assignment(is_match, maximize=True)].sum()),
            }
        )
    totals = {key: sum(row[key] for row in rows) for key in ("labelled", "listed", "matched")}
    return {
        **totals,
        "recall": totals["matched"] / totals["labelled"] if totals["labelled"] else None,
        "precision": totals["matched"] / totals["listed"] if totals["listed"] else None,
        "frames": rows,
    }


def format_report(report: dict[str, Any]) -> str:
    refused_count = sum(row["status"] != Status.OK.name for row in report["frames"])
    lines = [f"{len(report['frames'])} frames, {refused_count} refused; mask IoU >= {MIN_IOU}"]
    for metric, total in (("recall", "labelled"), ("precision", "listed")):
        value = "-" if report[metric] is None else f"{report[metric]:.3f}"
        lines.append(f"{metric:<11}{value}  {report['matched']} of {report[total]} {total} objects")
    return "\n".join(lines)


def _is_same_object(first: Mask, second: Mask) -> bool:
    return bool(np.count_nonzero(first & second) >= MIN_IOU * np.count_nonzero(first | second))

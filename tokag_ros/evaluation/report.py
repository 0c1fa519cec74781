"""Aggregates case records into the report of `tokag eval`, as JSON or as text tables.

docs/evaluation.md defines the JSON keys.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokag_ros.evaluation.datasets import Case
from tokag_ros.evaluation.metrics import CaseRecord, EvaluationProtocol
from tokag_ros.grounding import Settings, Status

# The keys are fields of CaseRecord, and the values are their column headings.
_METRIC_HEADINGS = {
    "kld": "KLD",
    "sim": "SIM",
    "nss": "NSS",
    "iou": "mask IoU",
    "peak_on_part": "peak on part",
}
_MAX_CURVE_POINT_COUNT = 10

JsonObject = dict[str, Any]
_ScoredCase = tuple[Case, CaseRecord]


def build_report(
    cases: Sequence[Case],
    records_by_variant: Mapping[str, Sequence[CaseRecord]],
    settings_by_variant: Mapping[str, Settings],
    protocol: EvaluationProtocol,
) -> JsonObject:
    """Return the summary of the first variant, with those of the others under "variants".

    The first variant is the baseline, from which each other variant's "difference" is measured.
    Each variant has one record per case, in the order of `cases`.
    """
    baseline_name, *other_names = records_by_variant

    def summarize_variant(name: str) -> JsonObject:
        summary = _summarize_records(cases, records_by_variant[name], protocol.target_precision)
        return {**summary, "settings": dataclasses.asdict(settings_by_variant[name])}

    def select_positive_records(name: str) -> list[CaseRecord]:
        scored_cases = zip(cases, records_by_variant[name], strict=True)
        return [record for case, record in scored_cases if case.mask_path]

    variant_summaries = [
        {
            "variant": name,
            **summarize_variant(name),
            "difference": _compute_paired_differences(
                select_positive_records(name), select_positive_records(baseline_name)
            ),
        }
        for name in other_names
    ]
    return {
        **summarize_variant(baseline_name),
        "grid": protocol.grid_size,
        "parts": protocol.use_part_names,
        "variants": variant_summaries,
    }


def format_report(report: JsonObject) -> str:
    """Format the output of `build_report` as text tables, followed by notes.

    The overall tables come last, so that they remain visible in a terminal.
    """
    preset = report["settings"]["preset"]
    summaries = {preset: report} | {summary["variant"]: summary for summary in report["variants"]}
    tables = [
        _format_metric_table(field, report[f"by_{field}"], sort_rows=True)
        for field in ("object", "action")
    ]
    if report["precision_coverage"]:
        rows = [
            [f"{point[key]:.3f}" for key in ("confidence", "coverage", "precision")]
            for point in report["precision_coverage"]
        ]
        tables.append(_format_table(["confidence from", "coverage", "peak on part"], rows))

    rate_headings = _select_rate_headings(report)
    rows = [
        [name, *(_format_mean(summary, key) for key in rate_headings)]
        for name, summary in summaries.items()
    ]
    tables.append(_format_table(["settings", *rate_headings.values()], rows))
    tables.append(_format_metric_table("settings", summaries))

    if report["variants"]:
        rows = [
            [
                summary["variant"],
                *(_format_mean(summary["difference"], key, "+") for key in _METRIC_HEADINGS),
            ]
            for summary in report["variants"]
        ]
        tables.append(_format_table([f"change from {preset}", *_METRIC_HEADINGS.values()], rows))
    return "\n\n".join([*tables, _format_notes(report)])


def _summarize_records(
    cases: Sequence[Case], records: Sequence[CaseRecord], target_precision: float
) -> JsonObject:
    """Return all statistics of one variant.

    Negative cases count only in "absent_refused", "precision_coverage" and "threshold".
    """
    scored_cases = list(zip(cases, records, strict=True))
    positive_cases = [(case, record) for case, record in scored_cases if case.mask_path]
    positive_records = [record for _, record in positive_cases]
    negative_records = [record for case, record in scored_cases if not case.mask_path]
    point_hits = [
        record.point_on_part for record in positive_records if record.point_on_part is not None
    ]
    pair_hits = _score_action_pairs(positive_cases)
    samples: dict[str, Sequence[float]] = {
        **_collect_metric_samples(positive_records),
        "ok": [_is_ok(record) for record in positive_records],
        "ok_on_part": [record.peak_on_part for record in positive_records if _is_ok(record)],
        "ok_and_right": [_is_ok(record) and record.peak_on_part for record in positive_records],
        "ok_and_wrong": [_is_ok(record) and not record.peak_on_part for record in positive_records],
        "ok_on_other_object": [
            _is_ok(record) and not record.peak_on_object
            for record in positive_records
            if record.peak_on_object is not None
        ],
        "absent_refused": [not _is_ok(record) for record in negative_records],
        "point_on_part": point_hits,
        "both_on_part": pair_hits,
    }
    return {
        "count": len(positive_records),
        **_compute_means(samples),
        "absent_count": len(negative_records),
        "depth_count": len(point_hits),
        "pair_count": len(pair_hits),
        "statuses": dict(Counter(record.status for record in positive_records).most_common()),
        "precision_coverage": _compute_precision_coverage_curve(records),
        "threshold": _find_confidence_threshold(records, target_precision),
        "by_action": _summarize_groups(positive_cases, "action"),
        "by_object": _summarize_groups(positive_cases, "object"),
    }


def _is_ok(record: CaseRecord) -> bool:
    return record.status == Status.OK.name


def _summarize_groups(scored_cases: Sequence[_ScoredCase], field: str) -> JsonObject:
    """Return the case count and the mean metrics for each value of the Case attribute `field`."""
    groups = defaultdict(list)
    for case, record in scored_cases:
        groups[getattr(case, field)].append(record)
    return {
        value: {"count": len(records), **_compute_means(_collect_metric_samples(records))}
        for value, records in groups.items()
    }


def _compute_paired_differences(
    records: Sequence[CaseRecord], baseline_records: Sequence[CaseRecord]
) -> JsonObject:
    """Return the mean per-case difference of each metric from the baseline.

    Pairing removes the variance between cases, so the standard error is usually much smaller than
    that of either mean.
    """
    samples = _collect_metric_samples(records)
    baseline_samples = _collect_metric_samples(baseline_records)
    return _compute_means(
        {key: np.subtract(samples[key], baseline_samples[key]).tolist() for key in samples}
    )


def _compute_precision_coverage_curve(records: Sequence[CaseRecord]) -> list[JsonObject]:
    """Return operating points at evenly spaced coverages, by descending confidence threshold."""
    confidences = sorted(
        (record.confidence for record in records if record.pixel is not None), reverse=True
    )
    if not confidences:
        return []
    case_counts = [
        math.ceil(len(records) * step / _MAX_CURVE_POINT_COUNT)
        for step in range(1, _MAX_CURVE_POINT_COUNT + 1)
    ]
    thresholds = {confidences[min(count, len(confidences)) - 1] for count in case_counts}
    return [
        _compute_operating_point(records, threshold)
        for threshold in sorted(thresholds, reverse=True)
    ]


def _find_confidence_threshold(
    records: Sequence[CaseRecord], target_precision: float
) -> JsonObject:
    """Return the operating point with the lowest threshold that reaches `target_precision`.

    Its confidence, coverage and precision are None if no threshold does.
    """
    for threshold in sorted({record.confidence for record in records if record.pixel is not None}):
        point = _compute_operating_point(records, threshold)
        if point["precision"] >= target_precision:
            return {"wanted": target_precision, **point}
    return {"wanted": target_precision, "confidence": None, "coverage": None, "precision": None}


def _compute_operating_point(records: Sequence[CaseRecord], threshold: float) -> JsonObject:
    """Return the coverage and precision of accepting the peaks with confidence >= `threshold`."""
    hits = [
        record.peak_on_part
        for record in records
        if record.pixel is not None and record.confidence >= threshold
    ]
    coverage, precision = len(hits) / len(records), sum(hits) / len(hits)
    return {"confidence": threshold, "coverage": coverage, "precision": precision}


def _score_action_pairs(scored_cases: Sequence[_ScoredCase]) -> list[bool]:
    """Return, for each pair of positive cases, whether both peaks are on their parts.

    A pair has the same image and object, but different actions and different masks.
    """
    groups = defaultdict(list)
    for case, record in scored_cases:
        groups[case.image_digest, case.object].append((case, record.peak_on_part))
    return [
        first_hit and second_hit
        for group in groups.values()
        for (first, first_hit), (second, second_hit) in itertools.combinations(group, 2)
        if first.action != second.action
        and first.file_digests["mask_path"] != second.file_digests["mask_path"]
    ]


def _collect_metric_samples(records: Sequence[CaseRecord]) -> dict[str, list[float]]:
    return {key: [float(getattr(record, key)) for record in records] for key in _METRIC_HEADINGS}


def _compute_means(samples: Mapping[str, Sequence[float]]) -> JsonObject:
    """Return the mean of each sample under its key, and the errors under "standard_errors".

    A mean is None for an empty sample, and a standard error is None for fewer than two values.
    """
    means = {key: float(np.mean(values)) if values else None for key, values in samples.items()}
    standard_errors = {
        key: float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
        for key, values in samples.items()
    }
    return {**means, "standard_errors": standard_errors}


def _select_rate_headings(report: JsonObject) -> dict[str, str]:
    """Return the column headings, by JSON key, of the rates that the dataset has labels for."""
    headings = {"ok": "answered OK", "ok_on_part": "of those, on part"}
    if report["absent_count"] or report["ok_on_other_object"] is not None:
        headings["ok_and_right"] = "OK and right"
        headings["ok_and_wrong"] = "OK and wrong"
        headings["ok_on_other_object"] = "OK on another object"
        headings["absent_refused"] = f"absent, refused ({report['absent_count']} cases)"
    if report["depth_count"]:
        headings["point_on_part"] = f"3D point on part ({report['depth_count']} cases)"
    if report["pair_count"]:
        headings["both_on_part"] = f"two actions, both on part ({report['pair_count']} pairs)"
    return headings


def _format_notes(report: JsonObject) -> str:
    """Format the recommended threshold, the status counts and the protocol, one per line."""
    point, settings, grid_size = report["threshold"], report["settings"], report["grid"]
    if point["confidence"] is None:
        threshold_note = f"No threshold on confidence reaches a precision of {point['wanted']:g}."
    else:
        # Rounding down keeps the case whose confidence equals the threshold.
        threshold = math.floor(point["confidence"] * 1e3) / 1e3
        threshold_note = (
            f"For a precision of {point['wanted']:g}, set min_confidence to {threshold:.3f}: "
            f"{point['coverage']:.0%} of these cases reach it."
        )
    status_counts = ", ".join(f"{count} {status}" for status, count in report["statuses"].items())
    notes = [
        threshold_note,
        f"{settings['vlm']} and {settings['segmenter']}: {status_counts}.",
        f"Means ± standard errors; KLD, SIM and NSS on {grid_size} x {grid_size} maps.",
    ]
    if report["parts"]:
        notes.append("Each query included the labelled part name.")
    return "\n".join(notes)


def _format_metric_table(
    title: str, summaries: dict[str, JsonObject], sort_rows: bool = False
) -> str:
    rows = [
        [name, str(summary["count"]), *(_format_mean(summary, key) for key in _METRIC_HEADINGS)]
        for name, summary in summaries.items()
    ]
    headings = [title, "cases", *_METRIC_HEADINGS.values()]
    return _format_table(headings, sorted(rows) if sort_rows else rows)


def _format_mean(summary: JsonObject, key: str, sign_option: str = "") -> str:
    """Format `summary[key]` as "mean ± error". `sign_option` "+" also prints a positive sign."""
    mean, standard_error = summary[key], summary["standard_errors"][key]
    if mean is None:
        return "-"
    # Padding in place of a missing error keeps the means of a column aligned.
    error_text = " " * len(" ± 0.000") if standard_error is None else f" ± {standard_error:.3f}"
    return f"{mean:{sign_option}.3f}{error_text}"


def _format_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left and the other columns to the right."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in [headings, *rows]
    )

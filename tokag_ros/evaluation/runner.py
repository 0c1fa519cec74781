"""Runs every case under every variant of the settings, reusing cached records."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence

from tqdm import tqdm

from tokag_ros.evaluation.cache import (
    ResultCache,
    compute_case_key,
    compute_run_key,
    open_result_cache,
)
from tokag_ros.evaluation.datasets import Case, DatasetError
from tokag_ros.evaluation.metrics import (
    CaseRecord,
    EvaluationProtocol,
    compute_foreground_mask,
    score_result,
)
from tokag_ros.geometry import Camera
from tokag_ros.geometry.masks import find_innermost_pixel, resize_map
from tokag_ros.grounding import BadInput, Grounder, InvalidRequest, Result, Settings, Status
from tokag_ros.grounding.pictures import read_camera_and_depth, read_image_size, read_mask, read_rgb

# Depth without a calibration is assumed to come from a Kinect, which has these intrinsics.
_NOMINAL_FOCAL_LENGTH_PX = 525.0
_NOMINAL_IMAGE_WIDTH_PX = 640
# A log file keeps every update of the progress bar, so it gets fewer of them than a terminal.
_TERMINAL_PROGRESS_INTERVAL_S = 0.1
_LOG_PROGRESS_INTERVAL_S = 15


def evaluate_variants(
    cases: Sequence[Case],
    variants: Sequence[Settings],
    protocol: EvaluationProtocol,
    *,
    ignore_cache: bool = False,
) -> list[list[CaseRecord]]:
    """Return the records indexed as [variant][case], in the order of the arguments.

    Variants with the same models and input decoding run as one group, which loads the models once
    and shares attention maps. With `ignore_cache`, cached records are overwritten, not read.
    """
    groups: dict[tuple[object, ...], list[Settings]] = {}
    for settings in dict.fromkeys(variants):
        group_key = (settings.rectified, settings.depth_scale, repr(settings.model_settings))
        groups.setdefault(group_key, []).append(settings)

    records_by_variant: dict[Settings, list[CaseRecord]] = {}
    with open_result_cache() as cache:
        for group in groups.values():
            records_by_variant |= _evaluate_group(cases, group, protocol, cache, ignore_cache)
    return [records_by_variant[settings] for settings in variants]


def _evaluate_group(
    cases: Sequence[Case],
    variants: list[Settings],
    protocol: EvaluationProtocol,
    cache: ResultCache,
    ignore_cache: bool,
) -> dict[Settings, list[CaseRecord]]:
    """Return one record per case for each of `variants`, which all use the same models."""
    if protocol.calibration_path:
        cases = [
            dataclasses.replace(
                case, calibration_path=case.calibration_path or protocol.calibration_path
            )
            for case in cases
        ]
        # Reading the first case reports an invalid calibration before the models load.
        image_size = read_image_size(cases[0].image_path)
        read_camera_and_depth(
            cases[0].calibration_path, cases[0].depth_path, image_size, variants[0]
        )
    with contextlib.closing(Grounder(variants[0])) as grounder:
        print(grounder.description, file=sys.stderr)
        run_keys = {
            settings: compute_run_key(settings, protocol, grounder.description)
            for settings in variants
        }
        case_keys = [  # indexed as [case][variant]
            {
                settings: compute_case_key(run_key, case, protocol)
                for settings, run_key in run_keys.items()
            }
            for case in cases
        ]
        lookup_keys = [] if ignore_cache else [key for keys in case_keys for key in keys.values()]
        records_by_key = {key: record for key in lookup_keys if (record := cache.get_record(key))}

        pending_indices = [
            index
            for index, keys in enumerate(case_keys)
            if not records_by_key.keys() >= set(keys.values())
        ]
        # Consecutive cases on the same image reuse the VLM's KV cache.
        pending_indices.sort(key=lambda index: cases[index].image_digest)
        cached_count = len(cases) - len(pending_indices)
        if cached_count:
            print(f"{cached_count} of {len(cases)} cases are already cached.", file=sys.stderr)
        if pending_indices:
            grounder.warm_up()
        for index in _track_progress(pending_indices, len(cases)):
            keys, image_name = case_keys[index], str(cases[index].image_path)
            pending_variants = [
                settings for settings in variants if keys[settings] not in records_by_key
            ]
            with cases[index].create_snapshot() as snapshot:
                records = _run_case(grounder, pending_variants, snapshot, image_name, protocol)
                for settings, record in records.items():
                    # The files may have changed since the lookup, so hash what was read.
                    keys[settings] = key = compute_case_key(run_keys[settings], snapshot, protocol)
                    records_by_key[key] = record
                    # An inference failure may be transient, so the next run retries it.
                    if record.status != Status.INFERENCE_FAILED.name:
                        cache.store_record(key, record)
    return {
        settings: [records_by_key[keys[settings]] for keys in case_keys] for settings in variants
    }


def _track_progress(pending_indices: list[int], case_count: int) -> Iterable[int]:
    """Wrap `pending_indices` in a progress bar that counts the other cases as complete."""
    interval_s = _TERMINAL_PROGRESS_INTERVAL_S if sys.stderr.isatty() else _LOG_PROGRESS_INTERVAL_S
    return tqdm(
        pending_indices,
        total=case_count,
        initial=case_count - len(pending_indices),
        unit="case",
        mininterval=interval_s,
    )


def _run_case(
    grounder: Grounder,
    variants: list[Settings],
    case: Case,
    image_name: str,
    protocol: EvaluationProtocol,
) -> dict[Settings, CaseRecord]:
    """Ground and score `case` under each of `variants`. Error messages start with `image_name`."""
    if not variants:  # An identical case has already been scored in this run.
        return {}
    rgb = read_rgb(case.image_path)
    part_ground_truth, object_ground_truth = (
        read_mask(path) if path else None for path in (case.mask_path, case.object_mask_path)
    )
    height, width = rgb.shape[:2]
    camera, depth_m = read_camera_and_depth(
        case.calibration_path, case.depth_path, (width, height), variants[0]
    )
    if case.depth_path and camera is None:
        camera = _build_nominal_camera(width, height)
    try:
        if query := case.placement:
            results = [
                grounder.with_settings(settings).find_placement(
                    rgb, query.location, depth_m=depth_m, camera=camera, radius_m=query.radius_m
                )
                for settings in variants
            ]
        else:
            with _teach_examples(grounder, variants, case, protocol.teach_by_click) as taught:
                results = grounder.compare(
                    taught,
                    rgb,
                    case.action,
                    case.object,
                    depth_m=depth_m,
                    camera=camera,
                    parts=[case.part] if protocol.use_part_names else [],
                )
    except InvalidRequest as error:  # A query that these models do not support is a miss.
        tqdm.write(f"{image_name} ({case.action}, {case.object}): {error}", file=sys.stderr)
        results = [Result(Status.INVALID_REQUEST, str(error))] * len(variants)
    except BadInput as error:
        raise DatasetError(f"{image_name}: {error}") from error
    return {
        settings: score_result(
            result,
            part_ground_truth,
            object_ground_truth,
            image_size=(width, height),
            grid_size=protocol.grid_size,
            has_depth=case.depth_path is not None,
        )
        for settings, result in zip(variants, results, strict=True)
    }


def _build_nominal_camera(width: int, height: int) -> Camera:
    """Return a pinhole camera with the nominal focal length and a centred principal point.

    A wider image than the nominal one is treated as upscaled, and a narrower one as cropped.
    """
    focal_length_px = _NOMINAL_FOCAL_LENGTH_PX * max(width / _NOMINAL_IMAGE_WIDTH_PX, 1)
    return Camera.pinhole(width, height, focal_length_px, focal_length_px, width / 2, height / 2)


@contextlib.contextmanager
def _teach_examples(
    grounder: Grounder, variants: Sequence[Settings], case: Case, by_click: bool
) -> Iterator[list[Settings]]:
    """Teach `case.examples` into a temporary store, and yield `variants` set to use that store.

    With `by_click`, each example is taught by the innermost pixel of its mask. A case without
    examples leaves `variants` unchanged.
    """
    if not case.examples:
        yield list(variants)
        return
    with tempfile.TemporaryDirectory(prefix="tokag_examples_") as store_directory:
        taught_variants = [settings.replace(examples=store_directory) for settings in variants]
        teaching_grounder = grounder.with_settings(taught_variants[0])
        for example in case.examples:
            assert example.mask_path
            rgb, ground_truth = read_rgb(example.image_path), read_mask(example.mask_path)
            part_mask = compute_foreground_mask(resize_map(ground_truth, rgb.shape))
            if by_click:
                teaching_grounder.teach(
                    rgb, case.action, case.object, point=find_innermost_pixel(part_mask)
                )
            else:
                teaching_grounder.teach(rgb, case.action, case.object, mask=part_mask)
        yield taught_variants

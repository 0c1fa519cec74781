"""The steps from attention to a prediction, on synthetic maps."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tokag_ros.core.observation import Box, validate_observation
from tokag_ros.core.request import Query
from tokag_ros.geometry import Camera
from tokag_ros.grounding import Settings
from tokag_ros.models.dino import propagate_by_affinity
from tokag_ros.models.part_head import HeadMap
from tokag_ros.pipeline import fusion, tokag
from tokag_ros.pipeline.evidence import HeadSource, select_part_or_object_map
from tokag_ros.pipeline.part_masks import extract_peak_region
from tokag_ros.pipeline.types import (
    Evidence,
    InstanceCrop,
    PartHypothesis,
    PartPrediction,
    StageTimer,
)

SIZE_PX, PATCH_SIZE_PX = 336, 12
ROWS, COLS = np.mgrid[:SIZE_PX, :SIZE_PX]
BODY_MASK = (abs(ROWS - 168) < 96) & (abs(COLS - 120) < 72)
HANDLE_MASK = (abs(ROWS - 168) < 24) & (abs(COLS - 216) <= 24)
HANDLE_ONLY = (PartHypothesis("handle"),)


def pool_patches(values):
    return values.reshape(28, PATCH_SIZE_PX, 28, PATCH_SIZE_PX).mean((1, 3), dtype=np.float32)


def make_attention(center_xy, sigma_px, scale=1.0):
    radii = np.hypot(COLS - center_xy[0], ROWS - center_xy[1])
    return Evidence("attention", scale * pool_patches(np.exp(-((radii / sigma_px) ** 2))))


def predict_part(instance_mask, surface_masks, evidence, hypotheses=HANDLE_ONLY, **geometry):
    """Fuse `evidence`. Each of `surface_masks`, and the rest, has its own DINOv2 feature."""
    masks = [*surface_masks, ~np.any(surface_masks, 0)]
    patches = torch.tensor(np.stack([pool_patches(mask) for mask in masks], 2))
    patches = torch.nn.functional.normalize(patches, dim=2)

    def propagate_scores(_, coverage, maps):
        return propagate_by_affinity(
            patches, torch.tensor(coverage), torch.tensor(np.stack(maps))
        ).numpy()

    dino = SimpleNamespace(propagate_scores=propagate_scores)
    sources = [
        SimpleNamespace(compute_evidence=lambda *_, item=item: dict.fromkeys(hypotheses, item))
        for item in evidence
    ]
    rgb, box = np.zeros((SIZE_PX, SIZE_PX, 3), np.uint8), Box(0, 0, SIZE_PX, SIZE_PX)
    instance = InstanceCrop(box, rgb, instance_mask, 1.0, 256, True, box, mask=instance_mask)
    return fusion.LogLinearFusion(
        [*sources, HeadSource()], Settings(), StageTimer(), dino
    ).predict_part(
        instance, hypotheses, Query("hold", "cup"), validate_observation(rgb, **geometry)
    )


def predict_handle(instance_mask, handle_logit, scale=1.0):
    logits = np.where(pool_patches(HANDLE_MASK) > 0.5, handle_logit, -9).astype(np.float32)
    evidence = [make_attention((216, 168), 50, scale)]
    hypotheses = [PartHypothesis("handle", head_map=HeadMap(logits, 1.0))]
    return predict_part(instance_mask, [BODY_MASK, HANDLE_MASK], evidence, hypotheses)


def test_tokens_are_selected_by_attention_inside_object_mask():
    maps = np.array([[[9, 1]], [[0, 3]], [[0, 2]]], np.float32)
    scores = tokag.score_tokens(maps, np.array([[False, True]]))
    names = ("top1", "top_k", "mean", "first", "last")
    chosen = [tokag.select_tokens(scores, name, 2) for name in names]
    assert chosen == [[1], [1, 2], [1, 2, 0], [0], [2]]


def predict_ring(seed, is_hole_in_instance_mask):
    """Return the prediction for attention that peaks in a ring's hole, the ring and the hole."""
    random = np.random.default_rng(seed)
    center_xy, inner_radius_px = random.uniform(130, 206, 2), random.uniform(30, 60)
    radii = np.hypot(COLS - center_xy[0], ROWS - center_xy[1])
    disk = radii < inner_radius_px + random.uniform(24, 40)
    ring = disk & (radii > inner_radius_px)
    attention = make_attention(center_xy, 2 * inner_radius_px)
    prediction = predict_part(disk if is_hole_in_instance_mask else ring, [ring], [attention])
    return prediction, ring, radii < inner_radius_px / 2


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_hole_in_instance_mask", [False, True])
def test_attention_centered_on_hole_gives_peak_on_ring(seed, is_hole_in_instance_mask):
    prediction, ring, _ = predict_ring(seed, is_hole_in_instance_mask)
    assert ring[prediction.peak_xy[::-1]]


@pytest.mark.parametrize(
    "is_hole_in_instance_mask",
    [False, pytest.param(True, marks=pytest.mark.xfail(strict=True, reason="the prior is soft"))],
)
def test_attention_centered_on_hole_gives_mask_without_hole(is_hole_in_instance_mask):
    prediction, _, hole = predict_ring(0, is_hole_in_instance_mask)
    assert not prediction.mask[hole].any()


@pytest.mark.parametrize("height_m", [0.03, 0.002])
def test_depth_opens_hole_in_raised_part_and_keeps_flat_part(height_m):
    radii = np.hypot(COLS - 168, ROWS - 168)
    disk, hole = radii < 70, radii < 30
    depth_m = (0.6 - height_m * (disk & ~hole)).astype(np.float32)
    camera = Camera.pinhole(SIZE_PX, SIZE_PX, 400, 400, 168, 168)
    evidence = [make_attention((168, 168), 100)]
    prediction = predict_part(disk, [disk], evidence, depth_m=depth_m, camera=camera)
    assert prediction.mask[disk & ~hole].mean() > 0.8
    assert prediction.mask[radii < 24].any() == (height_m < 0.01)


def test_part_thinner_than_a_patch_keeps_its_pixels():
    wire = (abs(ROWS - 162) < 3) & (abs(COLS - 240) <= 48)
    logits = np.where(pool_patches(wire) > 0.2, 4, -9).astype(np.float32)
    evidence = [make_attention((250, 162), 60)]
    hypotheses = [PartHypothesis("wire", head_map=HeadMap(logits, 1.0))]
    prediction = predict_part(BODY_MASK | wire, [BODY_MASK, wire], evidence, hypotheses)
    assert wire[prediction.peak_xy[::-1]]
    assert (prediction.mask & wire).sum() > 0.6 * (prediction.mask | wire).sum()


def test_part_that_instance_mask_omits_is_found():
    assert HANDLE_MASK[predict_handle(BODY_MASK, 4).peak_xy[::-1]]


def test_scale_of_a_source_changes_neither_peak_nor_confidence():
    low, high = (predict_handle(BODY_MASK | HANDLE_MASK, 1, scale=scale) for scale in (1e-4, 64))
    assert math.dist(low.peak_xy, high.peak_xy) <= 3
    assert low.confidence == pytest.approx(high.confidence, abs=1e-3)


def test_part_mask_is_connected_component_at_peak():
    heatmap = np.array([[0.9, 0.9, 0, 0.5, 1, 0.1]], np.float32)
    pixel, mask = extract_peak_region(heatmap, 0.35)
    assert (pixel, mask.tolist()) == ((4, 0), [[False, False, False, True, True, False]])


def test_part_query_map_is_used_only_if_smaller_and_inside_object():
    whole = np.array([1, 1, 1, 0, 0], np.float32)
    for part, is_used in [
        ([0, 1, 0, 0, 0], 1),
        ([0, 0, 1, 1, 0], 0),
        ([0.9] * 3 + [0] * 2, 0),
        ([0] * 5, 0),
    ]:
        part = np.array(part, np.float32)
        assert select_part_or_object_map(whole, part, 0.15) is (part if is_used else whole)


def test_naming_cue_sums_priors_of_hypotheses_with_overlapping_peaks():
    def make_prediction(name, values, probability):
        heatmap = np.array([values], np.float32)
        peak = int(heatmap.argmax()), 0
        hypothesis = PartHypothesis(name, probability, is_body=name == "body")
        return PartPrediction(hypothesis, heatmap, peak, heatmap > 0.1, {})

    coefficients = fusion.FusionCoefficients({}, {}, 0.1, {}, {})

    def compute_naming_prior(*predictions):
        scored = fusion.score_predictions(predictions, 3.0, coefficients)
        best = fusion.select_best_prediction(scored)
        return round(np.exp(best.cues["naming"]), 2)

    seat = make_prediction("seat", [1, 0.9, 0.2], 0.6)
    assert compute_naming_prior(seat, make_prediction("cushion", [0.8, 1, 0], 0.4)) == 1
    assert compute_naming_prior(seat, make_prediction("back", [0, 0.2, 1], 0.4)) == 0.6
    assert (
        compute_naming_prior(
            make_prediction("door", [1, 0.9, 0.8], 0.6), make_prediction("handle", [0, 0.2, 1], 0.4)
        )
        == 0.6
    )
    assert (
        compute_naming_prior(
            make_prediction("body", [0.9, 1, 0.9], 0.6), make_prediction("back", [0, 0.2, 1], 0.4)
        )
        == 0.6
    )

"""Tests KLD, SIM and NSS against values derived analytically."""

from math import log, sqrt

import numpy as np
import pytest

from tokag_ros.evaluation.metrics import (
    compute_foreground_mask,
    compute_kld,
    compute_nss,
    compute_sim,
    resize_to_grid,
)

GROUND_TRUTH = np.array([[255.0, 255], [0, 0]])
METRIC_FUNCTIONS = (compute_kld, compute_sim, compute_nss)


def test_metrics_match_analytic_values():
    # The distribution is 1/2, 1/4, 1/8, 1/8. The values have mean 2 and variance 1.5.
    prediction = np.array([[4.0, 2], [1, 1]])
    assert compute_kld(prediction, GROUND_TRUTH) == pytest.approx(0.5 * log(1) + 0.5 * log(2))
    assert compute_sim(prediction, GROUND_TRUTH) == pytest.approx(0.5 + 0.25)
    assert compute_nss(prediction, GROUND_TRUTH) == pytest.approx((3 - 2) / sqrt(1.5))


def test_scaled_ground_truth_has_ideal_scores():
    scores = [metric(GROUND_TRUTH / 1000, GROUND_TRUTH) for metric in METRIC_FUNCTIONS]
    assert scores == pytest.approx([0, 1, 1], abs=1e-9)


@pytest.mark.parametrize("value", [0, 0.3])
def test_constant_or_zero_prediction_scores_at_chance(value):
    prediction = resize_to_grid(np.full((7, 5), value), 2)
    assert [metric(prediction, GROUND_TRUTH) for metric in METRIC_FUNCTIONS] == pytest.approx(
        [log(2), 0.5, 0]
    )


def test_disjoint_prediction_has_finite_scores():
    scores = [metric(GROUND_TRUTH[::-1], GROUND_TRUTH) for metric in METRIC_FUNCTIONS]
    assert scores == pytest.approx([log(0.5 / 1e-12), 0, -1])


def test_soft_ground_truth_is_binarized_at_tenth_of_range():
    ground_truth = np.array([[110.0, 20], [19, 10]])
    assert compute_foreground_mask(ground_truth).tolist() == [[True, True], [False, False]]
    assert compute_nss(np.array([[1.0, 1], [0, 0]]), ground_truth) == pytest.approx(1)


def test_resize_to_grid_preserves_thin_part():
    ground_truth = np.zeros((896, 896))
    ground_truth[4, :] = 1
    assert resize_to_grid(ground_truth, 224)[1].all()

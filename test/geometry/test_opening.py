"""Openings of containers whose rim has missing or smeared depth."""

import numpy as np
import pytest

from tokag_ros.geometry.opening import find_rim

CAMERA_M = np.array([0.0, -0.4, 0.6])


def sample_container_m(norm_order, min_y_m):
    """Return a bowl with a radius of 0.08 m and a height of 0.05 m, for y above `min_y_m`."""
    xy_m = np.mgrid[-0.08:0.0801:0.002, -0.08:0.0801:0.002].reshape(2, -1).T
    radii = np.linalg.norm(xy_m, norm_order, axis=1) / 0.08
    points_m = np.column_stack([xy_m, 0.05 * radii**2])
    return points_m[(radii <= 1.001) & (xy_m[:, 1] > min_y_m)]


@pytest.mark.parametrize("min_y_m", [-1, -0.04, -0.02])
def test_round_rim_is_completed_from_its_far_side(min_y_m):
    opening, _ = find_rim(sample_container_m(2, min_y_m), CAMERA_M)
    np.testing.assert_allclose(opening.center_m, (0, 0, 0.05), atol=0.004)
    assert opening.radius_m == pytest.approx(0.08, abs=0.005)


def test_square_rim_needs_its_near_side():
    opening, _ = find_rim(sample_container_m(np.inf, -1), CAMERA_M)
    assert opening.radius_m == pytest.approx(0.08, abs=0.005)
    assert find_rim(sample_container_m(np.inf, -0.02), CAMERA_M) is None


def test_round_rim_is_found_when_depth_is_smeared_along_the_rays():
    points_m = sample_container_m(2, -1)
    is_smeared = (points_m[:, 1] > 0.04) & (points_m[:, 2] > 0.04)
    scales = np.random.default_rng(0).uniform(1, 1.05, (is_smeared.sum(), 1))
    points_m[is_smeared] = CAMERA_M + scales * (points_m[is_smeared] - CAMERA_M)
    opening, _ = find_rim(points_m, CAMERA_M)
    np.testing.assert_allclose(opening.center_m, (0, 0, 0.05), atol=0.005)
    assert opening.radius_m == pytest.approx(0.08, abs=0.006)


def test_curved_object_that_surrounds_nothing_has_no_opening():
    points_m = sample_container_m(2, 0.03)
    assert find_rim(points_m[points_m[:, 2] > 0.03], CAMERA_M) is None

"""The fit of an oriented box to points."""

import numpy as np
import pytest

from tokag_ros.geometry.oriented_box import fit_oriented_box

ANGLES_RAD = np.linspace(0, 2 * np.pi, 360)
CIRCLE_XY = 0.05 * np.column_stack([np.cos(ANGLES_RAD), np.sin(ANGLES_RAD)])
RECTANGLE_XY = np.array([[-0.04, -0.03], [-0.04, 0.03], [0.04, -0.03], [0.04, 0.03]])


@pytest.mark.parametrize("outline_xy", [CIRCLE_XY, RECTANGLE_XY], ids=["cylinder", "cuboid"])
def test_radius_encloses_the_footprint_and_not_the_box_or_the_height(outline_xy):
    points_m = np.array([(x + 0.3, y, z) for x, y in outline_xy for z in (0.5, 0.8)])
    box = fit_oriented_box(points_m, np.array([0.0, 0, -1]))
    assert box.radius_m == box.transform(np.eye(4)).radius_m == pytest.approx(0.05, abs=1e-4)

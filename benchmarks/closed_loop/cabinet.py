"""A random cabinet on the table, with a drawer above a door. Its front faces the arm."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from benchmarks.grasps.objects import format_numbers

_PANEL_M = 0.018
_FRONT_GAP_M = 0.004
_DEPTH_M = 0.3


def _format_box(low_m: tuple[float, ...], high_m: tuple[float, ...], attributes: str) -> str:
    center_m, half_m = np.add(low_m, high_m) / 2, np.abs(np.subtract(high_m, low_m)) / 2
    position, size = format_numbers(*center_m), format_numbers(*half_m)
    return f'<geom type="box" pos="{position}" size="{size}" density="300" {attributes}/>'


def _format_handle(center_m: np.ndarray, half_axis_m: np.ndarray) -> str:
    """Return a bar on two posts, or a knob if `half_axis_m` is zero. `center_m` is on the front."""
    standoff_m = np.array([-0.035, 0, 0])

    def format_rod(start_m: np.ndarray, end_m: np.ndarray, radius_m: float) -> str:
        ends = format_numbers(*start_m, *end_m)
        return f'<geom type="cylinder" fromto="{ends}" size="{radius_m}" material="handle"/>'

    if not half_axis_m.any():
        stem = format_rod(center_m, center_m + standoff_m, 0.007)
        return stem + format_rod(center_m + 0.6 * standoff_m, center_m + standoff_m, 0.016)
    posts_m = center_m + 0.75 * half_axis_m, center_m - 0.75 * half_axis_m
    bar_m = center_m + standoff_m
    posts = "".join(format_rod(post_m, post_m + standoff_m, 0.005) for post_m in posts_m)
    return posts + format_rod(bar_m - half_axis_m, bar_m + half_axis_m, 0.007)


def build_cabinet_mjcf(random: Generator) -> str:
    """Return `asset` and `worldbody` elements. In the cabinet's frame, the fronts are at x = 0."""
    half_m, door_top_m, drawer_height_m = random.uniform((0.15, 0.34, 0.11), (0.2, 0.4, 0.15))
    top_m, inner_m = door_top_m + drawer_height_m, half_m - _PANEL_M - _FRONT_GAP_M
    hinge_side = random.choice((-1, 1))
    half_bar_m = random.uniform(0.05, 0.07) * (random.random() < 0.7)
    wood, dark = 'material="cabinet"', 'rgba="0.1 0.08 0.06 1" class="decoration"'
    carcass = "".join(
        _format_box(*corners_m)
        for corners_m in (
            ((0, -half_m, 0), (_DEPTH_M, _PANEL_M - half_m, top_m), wood),
            ((0, half_m, 0), (_DEPTH_M, half_m - _PANEL_M, top_m), wood),
            ((0, -half_m, 0), (_DEPTH_M, half_m, 0.04), wood),
            ((-0.01, -half_m - 0.01, top_m), (_DEPTH_M, half_m + 0.01, top_m + _PANEL_M), wood),
            ((0.021, -half_m + 0.002, 0.01), (_DEPTH_M - 0.01, half_m - 0.002, top_m), dark),
        )
    )
    low_m, high_m = door_top_m + _FRONT_GAP_M, top_m - _FRONT_GAP_M
    drawer = _format_box((0, -inner_m, low_m), (_PANEL_M, inner_m, high_m), wood)
    drawer += _format_box((0.01, 0.01 - inner_m, low_m), (0.25, inner_m - 0.01, low_m + 0.01), wood)
    for y_m in (0.01 - inner_m, inner_m - 0.02):
        drawer += _format_box((0.01, y_m, low_m), (0.25, y_m + 0.01, high_m - 0.02), wood)
    drawer += _format_handle(np.array([0, 0, (low_m + high_m) / 2]), np.array([0, half_bar_m, 0]))
    door = _format_box((0, -inner_m, 0.04 + _FRONT_GAP_M), (_PANEL_M, inner_m, door_top_m), wood)
    door += _format_handle(
        np.array([0, hinge_side * (0.04 - inner_m), door_top_m - 0.1]), np.array([0, 0, half_bar_m])
    )
    x_m, y_m, yaw_rad = random.uniform((0.89, -0.12, -0.25), (0.95, 0.12, 0.25))
    handle_gray = random.choice((0.1, 0.7))
    return f"""
    <asset><material name="handle" rgba="{format_numbers(*[handle_gray] * 3, 1)}" specular="1"/>
    </asset>
    <worldbody><body name="cabinet" pos="{x_m} {y_m} 0" euler="0 0 {yaw_rad}">{carcass}
      <body name="drawer">{drawer}
        <joint name="drawer" type="slide" axis="-1 0 0" range="0 0.22" damping="10"
               frictionloss="3"/></body>
      <body name="cabinet door">{door}
        <joint name="cabinet door" pos="0 {hinge_side * inner_m} 0" axis="0 0 {-hinge_side}"
               range="0 1.6" damping="0.3" frictionloss="0.3"/></body>
    </body></worldbody>
    <contact><exclude body1="cabinet" body2="drawer"/>
      <exclude body1="cabinet" body2="cabinet door"/></contact>"""

"""Household objects of random sizes, built from MuJoCo's primitives, each with one part to hold.

An object rests on z = 0, and its long axis is x. Units are meters, kilograms and radians.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

_WALL_GEOM_COUNT = 20


@dataclass(frozen=True)
class Geom:
    attributes: str  # MJCF: type, pose and size
    mass_kg: float
    is_part: bool = False


@dataclass(frozen=True)
class ObjectModel:
    geoms: list[Geom]
    footprint_m: tuple[float, float, float]  # the minimum x, the maximum x, and half the width
    min_opening_m: float  # the opening for the part's narrowest horizontal section


def format_numbers(*values: float) -> str:
    return " ".join(f"{value:.6f}" for value in values)


def _format_box(center: tuple[float, ...], half: tuple[float, ...], pitch: float = 0) -> str:
    pose = f'pos="{format_numbers(*center)}" euler="0 {-pitch} 0"'
    return f'type="box" size="{format_numbers(*half)}" {pose}'


def _format_rod(kind: str, start: tuple[float, ...], end: tuple[float, ...], radius: float) -> str:
    return f'type="{kind}" fromto="{format_numbers(*start, *end)}" size="{radius}"'


def make_wall(
    low: np.ndarray, high: np.ndarray, thickness: float, mass: float, is_part: bool
) -> list:
    """Return a ring of boxes between `low` and `high`, each a radius and a height."""
    (radius, z), (radial, vertical) = (low + high) / 2, high - low
    half = (
        thickness / 2,
        high[0] * math.tan(math.pi / _WALL_GEOM_COUNT),
        math.hypot(radial, vertical) / 2,
    )
    geoms = []
    for angle in np.arange(_WALL_GEOM_COUNT) * 2 * math.pi / _WALL_GEOM_COUNT:
        cos, sin = math.cos(angle), math.sin(angle)
        axes = format_numbers(vertical * cos, vertical * sin, -radial, -sin, cos, 0)
        pose = f'pos="{format_numbers(radius * cos, radius * sin, z)}" xyaxes="{axes}"'
        geoms.append(
            Geom(
                f'type="box" size="{format_numbers(*half)}" {pose}',
                mass / _WALL_GEOM_COUNT,
                is_part,
            )
        )
    return geoms


def make_floor(radius: float, mass: float) -> Geom:
    return Geom(_format_rod("cylinder", (0, 0, 0), (0, 0, 0.006), radius), mass)


def make_mug(random: Generator) -> ObjectModel:
    radius, height = random.uniform(0.035, 0.048), random.uniform(0.08, 0.115)
    handle_depth, mass = random.uniform(0.026, 0.038), random.uniform(0.2, 0.4)
    half_width, top = random.uniform(0.005, 0.009), height - random.uniform(0.01, 0.018)
    geoms = [make_floor(radius, 0.2 * mass)]
    geoms += make_wall(
        np.array([radius, 0.002]), np.array([radius, height]), 0.005, 0.7 * mass, False
    )
    angles = np.linspace(0, math.pi, 7)
    xs = radius + 0.002 + handle_depth * np.sin(angles) ** 0.7
    zs = (top + 0.02) / 2 + (top - 0.02) / 2 * np.cos(angles)
    is_round = random.random() < 0.5
    for x0, z0, x1, z1 in zip(xs, zs, xs[1:], zs[1:], strict=False):
        half = (math.hypot(x1 - x0, z1 - z0) / 2 + 0.001, half_width, 0.004)
        flat = _format_box(((x0 + x1) / 2, 0, (z0 + z1) / 2), half, math.atan2(z1 - z0, x1 - x0))
        tube = _format_rod("capsule", (x0, 0, z0), (x1, 0, z1), 0.8 * half_width)
        geoms.append(Geom(tube if is_round else flat, 0.1 * mass / 6, True))
    return ObjectModel(geoms, (-radius, radius + handle_depth + 0.008, radius), 2 * half_width)


def make_hammer(random: Generator) -> ObjectModel:
    length, radius = random.uniform(0.22, 0.3), random.uniform(0.011, 0.016)
    head_radius, head_half_length = random.uniform(0.012, 0.017), random.uniform(0.045, 0.06)
    z, end = max(head_radius, radius), length / 2
    round_handle = _format_rod("capsule", (-end, 0, z), (end - head_radius - radius, 0, z), radius)
    flat_handle = _format_box(
        (-head_radius / 2, 0, z), (end - head_radius / 2, radius, 0.8 * radius)
    )
    geoms = [
        Geom(round_handle if random.random() < 0.5 else flat_handle, 0.12, True),
        Geom(
            _format_box((end, 0, z), (head_radius, head_half_length, head_radius)),
            random.uniform(0.2, 0.45),
        ),
    ]
    return ObjectModel(geoms, (-end - radius, end + head_radius, head_half_length), 2 * radius)


def make_pan(random: Generator) -> ObjectModel:
    radius, height = random.uniform(0.08, 0.12), random.uniform(0.035, 0.06)
    length, pitch = random.uniform(0.12, 0.18), random.uniform(0.05, 0.3)
    half_width, mass = random.uniform(0.01, 0.016), random.uniform(0.3, 0.6)
    geoms = [make_floor(0.85 * radius, 0.55 * mass)]
    low, high = np.array([0.85 * radius, 0.003]), np.array([radius, height])
    geoms += make_wall(low, high, 0.004, 0.33 * mass, False)
    center = (
        radius + length / 2 * math.cos(pitch),
        0,
        height - 0.01 + length / 2 * math.sin(pitch),
    )
    handle = _format_box(center, (length / 2, half_width, random.uniform(0.005, 0.009)), pitch)
    geoms.append(Geom(handle, 0.12 * mass, True))
    return ObjectModel(geoms, (-radius, radius + length, radius), 2 * half_width)


def make_bottle(random: Generator) -> ObjectModel:
    """The part is the body. A third of the bottles lie on their side."""
    radius, height = random.uniform(0.022, 0.04), random.uniform(0.11, 0.18)
    mass, top = random.uniform(0.1, 0.6), height + radius + 0.035
    is_lying = random.random() < 1 / 3

    def get_axis_point(along: float) -> tuple[float, float, float]:
        return (along - top / 2, 0, radius) if is_lying else (0, 0, along)

    shoulder = (
        f'type="sphere" pos="{format_numbers(*get_axis_point(height))}" size="{radius - 0.0005}"'
    )
    geoms = [
        Geom(
            _format_rod("cylinder", get_axis_point(0), get_axis_point(height), radius),
            0.9 * mass,
            True,
        ),
        Geom(shoulder, 0.07 * mass),
        Geom(
            _format_rod("cylinder", get_axis_point(height), get_axis_point(top), 0.013), 0.03 * mass
        ),
    ]
    end = top / 2 if is_lying else radius
    return ObjectModel(geoms, (-end, end, radius), 2 * radius)


def make_can(random: Generator) -> ObjectModel:
    radius, height = random.uniform(0.025, 0.046), random.uniform(0.05, 0.13)
    body = _format_rod("cylinder", (0, 0, 0), (0, 0, height), radius)
    return ObjectModel(
        [Geom(body, random.uniform(0.1, 0.5), True)], (-radius, radius, radius), 2 * radius
    )


def make_box(random: Generator) -> ObjectModel:
    """The box rests on a random face, so that some are too wide for the gripper."""
    sides = random.uniform([0.025, 0.05, 0.08], [0.07, 0.12, 0.2])
    upright = random.choice(3, p=[0.2, 0.4, 0.4])
    y, x = np.sort(np.delete(sides, upright)) / 2
    z = sides[upright] / 2
    return ObjectModel(
        [Geom(_format_box((0, 0, z), (x, y, z)), random.uniform(0.08, 0.5), True)],
        (-x, x, y),
        2 * y,
    )


def make_bowl(random: Generator) -> ObjectModel:
    """The part is the rim: the top 30 mm of the wall."""
    radius, height = random.uniform(0.06, 0.09), random.uniform(0.05, 0.075)
    wall_angle, mass = random.uniform(0.15, 0.6), random.uniform(0.15, 0.35)
    top, base = np.array([radius, height]), np.array([0.45 * radius, 0.004])
    bend = top - 0.03 * np.array([math.sin(wall_angle), math.cos(wall_angle)])
    geoms = [make_floor(base[0], 0.25 * mass), *make_wall(base, bend, 0.005, 0.35 * mass, False)]
    geoms += make_wall(bend, top, 0.005, 0.4 * mass, True)
    return ObjectModel(geoms, (-radius, radius, radius), 0.005)


def make_tool(random: Generator) -> ObjectModel:
    """Return a screwdriver or a knife that lies on the table."""
    half, blade_length = random.uniform(0.045, 0.06), random.uniform(0.08, 0.15)
    radius = random.uniform(0.009, 0.016)
    if random.random() < 0.5:
        handle = _format_rod(
            "capsule", (radius - 2 * half, 0, radius), (-radius, 0, radius), radius
        )
        blade = _format_rod("capsule", (0, 0, radius), (blade_length, 0, radius), 0.003)
    else:
        z = random.uniform(0.006, 0.01)
        handle = _format_box((-half, 0, z), (half, radius, z))
        blade = _format_box((blade_length / 2, 0, z), (blade_length / 2, radius, 0.001))
    geoms = [Geom(handle, random.uniform(0.05, 0.1), True), Geom(blade, 0.03)]
    return ObjectModel(geoms, (-2 * half, blade_length, radius), 2 * radius)


def make_banana(random: Generator) -> ObjectModel:
    radius, bend = random.uniform(0.015, 0.02), random.uniform(0.09, 0.15)
    angles = np.linspace(-0.08, 0.08, 6) / bend
    joints = [
        (bend * math.sin(angle), bend * (math.cos(angle) - 1) + 0.015, radius) for angle in angles
    ]
    geoms = [
        Geom(_format_rod("capsule", start, end, radius * taper), 0.03, True)
        for start, end, taper in zip(joints, joints[1:], (0.75, 0.95, 1, 0.95, 0.75), strict=False)
    ]
    return ObjectModel(geoms, (-0.095, 0.095, 0.015 + radius), 2 * radius)


OBJECT_FACTORIES: dict[str, Callable[[Generator], ObjectModel]] = {
    make.__name__.removeprefix("make_"): make
    for make in (
        make_mug,
        make_hammer,
        make_pan,
        make_bottle,
        make_can,
        make_box,
        make_bowl,
        make_tool,
        make_banana,
    )
}

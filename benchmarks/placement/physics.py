"""Put a cylinder down at `find_placement`'s best pose in MuJoCo, with true masks and noisy depth.

    python -m benchmarks.placement.physics RECORDS.jsonl [--first-seed N] [--scenes N]

A trial succeeds if the cylinder comes to rest where it was asked to, and never touches anything but
its support. A refusal is a failure. A scene is skipped only if its ground truth has no valid spot
that the camera sees, or less than half of an anchor is visible.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path

import cv2
import mujoco
import numpy as np
from numpy.random import Generator

from benchmarks.grasps.objects import (
    OBJECT_FACTORIES,
    Geom,
    ObjectModel,
    format_numbers,
    make_bowl,
    make_floor,
    make_wall,
)
from benchmarks.grasps.sensor import CAMERA, sample_camera_pose, simulate_sensor
from benchmarks.grasps.world import sample_neighbor
from tokag_ros.geometry.placement import LocationTerm, find_placement
from tokag_ros.geometry.relations import Relation
from tokag_ros.geometry.surface_view import SurfaceView
from tokag_ros.geometry.tabletop import segment_tabletop

LOCATIONS = (
    *("on table", "on plate", "on box", "in bowl", "in bin"),
    *("left of", "right of", "in front of", "behind", "next to", "between"),
)
DIRECTIONS_XY = {"left of": (-1, 0), "right of": (1, 0), "in front of": (0, -1), "behind": (0, 1)}
RADIUS_RANGE_M = (0.02, 0.05)
RELEASE_GAP_M = 0.003
SETTLING_S = 1.0
MAX_SPEED_M_PER_S = 0.02
MAX_NEXT_TO_GAP_M = 0.15
TABLE_HALF_SIDE_M = 0.5


@dataclass(frozen=True)
class Scene:
    location: str
    radius_m: float  # of the cylinder, whose height is the same
    model: mujoco.MjModel
    data: mujoco.MjData
    to_world: np.ndarray  # [4, 4], from the optical frame
    anchor_ids: tuple[int, ...]  # bodies; the table is the world body, 0

    @property
    def support_id(self) -> int:
        is_on_anchor = self.location in LOCATIONS[1:5]
        return self.anchor_ids[0] if is_on_anchor else 0


def make_box_geom(center: tuple[float, ...], half: tuple[float, ...]) -> Geom:
    return Geom(f'type="box" pos="{format_numbers(*center)}" size="{format_numbers(*half)}"', 0.1)


def make_support(name: str, random: Generator) -> ObjectModel:
    if name == "bowl":
        return make_bowl(random)
    if name == "plate":
        radius, height = random.uniform(0.09, 0.13), random.uniform(0.015, 0.025)
        low, high = np.array([0.7 * radius, 0.004]), np.array([radius, height])
        geoms = [make_floor(low[0], 0.2), *make_wall(low, high, 0.004, 0.2, False)]
        return ObjectModel(geoms, (-radius, radius, radius), 0)
    x, y, z = random.uniform([0.08, 0.065, 0.02], [0.14, 0.11, 0.05])
    geoms = [make_box_geom((0, 0, z), (x, y, z))]
    if name == "bin":
        geoms = [make_box_geom((0, 0, 0.002), (x, y, 0.002))]
        for sign in (-1, 1):
            geoms.append(make_box_geom((sign * x, 0, z), (0.002, y, z)))
            geoms.append(make_box_geom((0, sign * y, z), (x, 0.002, z)))
    return ObjectModel(geoms, (-x, x, y), 0)


def build_scene(seed: int) -> Scene:
    random, location = np.random.default_rng([seed, 2]), LOCATIONS[seed % len(LOCATIONS)]

    def make_object() -> ObjectModel:
        return OBJECT_FACTORIES[random.choice(list(OBJECT_FACTORIES))](random)

    is_support = location in LOCATIONS[1:5]
    anchor = make_support(location[3:], random) if is_support else make_object()
    placements = [(anchor, np.zeros(2), random.uniform(0, math.tau))]
    if location == "between":
        heading, distance_m = random.uniform((0, 0.28), (math.tau, 0.42))
        position_m = distance_m * np.array([math.cos(heading), math.sin(heading)])
        placements.append((make_object(), position_m, heading + math.pi / 2))
    center_m = np.mean([position_m for _, position_m, _ in placements], axis=0)
    anchor_ids = tuple(range(1, len(placements) + 1))
    for _ in range(random.integers(1, 4, endpoint=True)):
        body, position_m, yaw = sample_neighbor(placements, random)
        placements.append((body, position_m, yaw))
    bodies = "".join(
        f'<body pos="{format_numbers(*position_m, 0)}" euler="0 0 {yaw}">'
        + "".join(f'<geom {geom.attributes} mass="{geom.mass_kg}"/>' for geom in body.geoms)
        + "</body>"
        for body, position_m, yaw in placements
    )
    radius_m, half_m = random.uniform(*RADIUS_RANGE_M), TABLE_HALF_SIDE_M
    model = mujoco.MjModel.from_xml_string(
        f"""<mujoco><compiler angle="radian"/><option timestep="0.002" cone="elliptic"/>
        <default><geom solref="0.005 1" friction="0.5 0.005 0.001" condim="6"/></default>
        <worldbody><geom type="box" pos="0 0 -0.02" size="{half_m} {half_m} 0.02"/>{bodies}
          <body pos="0 0 -0.75"><geom type="box" size="3 3 0.01"/></body>
          <body name="cylinder" pos="0 0 5"><freejoint/>
            <geom type="cylinder" size="{radius_m} {radius_m / 2}" mass="0.1"/></body>
        </worldbody></mujoco>"""
    )
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    to_world = sample_camera_pose(np.append(center_m, 0.02), random)
    return Scene(location, radius_m, model, data, to_world, anchor_ids)


def cast_rays(scene: Scene, origin_m: np.ndarray, rays: np.ndarray) -> list[np.ndarray]:
    """Return each ray's body id (or -1), range over its length, and cosine of incidence."""
    count, lengths = len(rays), np.linalg.norm(rays, axis=1)
    rays = rays / lengths[:, None]
    geoms, ranges_m, normals = np.empty(count, np.int32), np.empty(count), np.empty(3 * count)
    mujoco.mj_multiRay(
        *(scene.model, scene.data, origin_m.copy(), rays.ravel(), None, True, -1),
        *(geoms, ranges_m, normals, count, 10.0),
    )
    return [
        np.where(geoms >= 0, scene.model.geom_bodyid[geoms], -1),
        np.where(geoms >= 0, ranges_m / lengths, 10.0),
        np.abs((normals.reshape(-1, 3) * rays).sum(axis=1)),
    ]


def render_scene(scene: Scene, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the images of body ids, of noisy depth, and of the true points in the world."""
    rows, columns = np.mgrid[: CAMERA.height, : CAMERA.width]
    rays = CAMERA.compute_rays(np.dstack([columns, rows])) @ scene.to_world[:3, :3].T
    origin_m = scene.to_world[:3, 3]
    ids, depth_m, cosines = (item.reshape(rows.shape) for item in cast_rays(scene, origin_m, rays))
    points_m = origin_m + rays.reshape(*rows.shape, 3) * depth_m[..., None]
    return ids, simulate_sensor(depth_m, cosines, np.random.default_rng([seed, 3])), points_m


def move_cylinder(scene: Scene, base_m: np.ndarray) -> None:
    mujoco.mj_resetData(scene.model, scene.data)
    scene.data.qpos[:3] = np.add(base_m, (0, 0, scene.radius_m / 2 + RELEASE_GAP_M))
    mujoco.mj_forward(scene.model, scene.data)


def get_touched_ids(scene: Scene) -> set[int]:
    ids = scene.model.geom_bodyid[scene.data.contact.geom]
    return set(ids.ravel().tolist()) - {scene.model.body("cylinder").id}


def is_at_location(scene: Scene) -> bool:
    """Return whether the cylinder's true position satisfies the location, in the camera's terms."""
    model, data, position_m = scene.model, scene.data, scene.data.qpos[:3]
    right = scene.to_world[:2, 0] / np.linalg.norm(scene.to_world[:2, 0])
    axes = np.array([right, (-right[1], right[0])])
    offsets_m = [axes @ (position_m - data.xipos[index])[:2] for index in scene.anchor_ids]
    if scene.location in DIRECTIONS_XY:  # within 45 degrees
        along_m = offsets_m[0] @ DIRECTIONS_XY[scene.location]
        return bool(along_m >= math.sqrt(0.5) * np.linalg.norm(offsets_m[0]))
    if scene.location == "between":  # the path through it bends by at most 60 degrees
        first, second = (offset_m / np.linalg.norm(offset_m) for offset_m in offsets_m)
        return bool(first @ second <= -0.5)
    if scene.location == "next to":
        geom_ids = np.flatnonzero(model.geom_bodyid == scene.anchor_ids[0])
        gaps_m = [
            mujoco.mj_geomDistance(model, data, i, model.ngeom - 1, 1, None) for i in geom_ids
        ]
        return min(gaps_m) <= MAX_NEXT_TO_GAP_M
    return True  # decided by the contacts


def has_visible_spot(scene: Scene, ids: np.ndarray, points_m: np.ndarray) -> bool:
    """Return whether the cylinder, with 1 cm around it, fits on a visible part of its support."""
    angles = np.linspace(0, math.tau, 16, endpoint=False)
    ring = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(16)])
    offsets_m = np.vstack([ring * (scene.radius_m + 0.01), ring * scene.radius_m / 2])
    bases_m = points_m[::8, ::8][ids[::8, ::8] == scene.support_id]
    to_camera = np.linalg.inv(scene.to_world)
    is_curved = scene.location == "in bowl"
    for base_m in bases_m[np.linalg.norm(bases_m[:, :2], axis=1) < 0.35]:
        rim_m = base_m + offsets_m * (0.3 if is_curved else 1)  # a bowl's wall hides itself
        pixels = CAMERA.project(rim_m @ to_camera[:3, :3].T + to_camera[:3, 3]).round()
        if not ((pixels >= 0) & (pixels < (CAMERA.width, CAMERA.height))).all():
            continue
        seen_m = points_m[tuple(pixels.astype(int).T[::-1])]
        if np.abs(seen_m[:, 2] - base_m[2]).max() < 0.003:
            move_cylinder(scene, base_m)
            if get_touched_ids(scene) <= (
                {scene.support_id} if is_curved else set()
            ) and is_at_location(scene):
                return True
    return False


def measure_visible_fraction(scene: Scene, body_id: int) -> float:
    """Return the fraction of a body's geom centres that no other body hides, in the image."""
    centers_m = scene.data.geom_xpos[scene.model.geom_bodyid == body_id]
    origin_m, rotation = scene.to_world[:3, 3], scene.to_world[:3, :3]
    pixels = CAMERA.project((centers_m - origin_m) @ rotation)
    is_inside = ((pixels >= 0) & (pixels < (CAMERA.width, CAMERA.height))).all(axis=1)
    return float(
        np.mean(is_inside & (cast_rays(scene, origin_m, centers_m - origin_m)[0] == body_id))
    )


def simulate_release(scene: Scene, base_m: np.ndarray, top_m: float) -> str:
    """Return "success", or the fault, for a release above `base_m`. `top_m` is the support's."""
    move_cylinder(scene, base_m)
    if (scene.data.contact.dist < -0.001).any():
        return "penetrates"
    touched_ids: set[int] = set()
    for _ in range(round(SETTLING_S / scene.model.opt.timestep)):
        mujoco.mj_step(scene.model, scene.data)
        touched_ids |= get_touched_ids(scene)
    if touched_ids != {scene.support_id}:
        return "touches another object"
    if np.linalg.norm(scene.data.qvel[:3]) > MAX_SPEED_M_PER_S:
        return "moves"
    is_outside = (
        scene.location in LOCATIONS[3:5] and scene.data.qpos[2] - scene.radius_m / 2 > top_m - 0.003
    )
    return "success" if is_at_location(scene) and not is_outside else "is not at the location"


def measure_scene(seed: int) -> dict:
    scene = build_scene(seed)
    record = {"seed": seed, "location": scene.location, "outcome": "skipped"}
    if min(measure_visible_fraction(scene, index) for index in scene.anchor_ids) < 0.5:
        return record
    ids, depth_m, points_m = render_scene(scene, seed)
    if not has_visible_spot(scene, ids, points_m):
        return record
    relation = Relation(scene.location[:2] if scene.location in LOCATIONS[:5] else scene.location)
    masks = () if scene.location == "on table" else tuple(ids == i for i in scene.anchor_ids)
    start_s = time.process_time()
    tabletop = segment_tabletop(depth_m, CAMERA)
    if tabletop is None:
        return record | {"outcome": "refused"}
    plane_s = time.process_time()
    view = SurfaceView.from_tabletop(tabletop, CAMERA)
    placement = find_placement(view, [LocationTerm(relation, masks)], scene.radius_m)
    record |= {"plane_ms": 1000 * (plane_s - start_s)}
    record |= {"placement_ms": 1000 * (time.process_time() - plane_s)}
    if not placement.spots:
        return record | {"outcome": "refused"}
    base_m = placement.spots[0].pose.transform(scene.to_world).position_m
    top_m = points_m[ids == scene.support_id, 2].max()
    return record | {"outcome": simulate_release(scene, base_m, top_m)}


def print_summary(records: list[dict]) -> None:
    print("| location | scenes | success | refused | failed |\n|---|---|---|---|---|")
    for location in (*LOCATIONS, "all"):
        outcomes = [item["outcome"] for item in records if location in (item["location"], "all")]
        counts = outcomes.count("success"), outcomes.count("refused")
        cells = location, len(outcomes), *counts, len(outcomes) - sum(counts)
        print(f"| {' | '.join(map(str, cells))} |")
    for key in ("plane_ms", "placement_ms"):
        times_ms = [record[key] for record in records if key in record]
        print(f"{key}: median {np.median(times_ms):.0f}, maximum {max(times_ms):.0f} (CPU time)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("records", type=Path, help="a JSON line for each scene; a run resumes it")
    parser.add_argument("--first-seed", type=int, default=20_000)
    parser.add_argument("--scenes", type=int, default=200, help="not counting skipped ones")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    with args.records.open("a+") as file:
        file.seek(0)
        cached, records = {record["seed"]: record for record in map(json.loads, file)}, []
        for seed in itertools.count(args.first_seed):
            if not (record := cached.get(seed)):
                print(json.dumps(record := measure_scene(seed)), file=file, flush=True)
            records += [record] * (record["outcome"] != "skipped")
            if len(records) == args.scenes:
                break
    print_summary(records)
    print(f"{seed + 1 - args.first_seed - len(records)} scenes were skipped.")


if __name__ == "__main__":
    main()

"""The scanned objects of objects.yaml, and their random arrangement on the table."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import yaml
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from benchmarks.grasps.objects import format_numbers

AREA_M = np.array([[0.32, -0.32], [0.74, 0.32]])  # the minimum and maximum x, y of all footprints
_MIN_GAP_M = 0.02
_HANDLE_HALF_WIDTH_M = 0.045  # encloses the loops of scissors
_MAX_POSE_SAMPLES = 300


@dataclass(frozen=True, eq=False)
class ScannedObject:
    directory: Path
    name: str
    mass_kg: float
    action: str | None = None
    handle: list[float] | None = None
    preposition: str | None = None

    @functools.cached_property
    def mesh_path(self) -> Path:
        (path,) = (path for path in self.directory.glob("*.obj") if "collision" not in path.name)
        return path

    @functools.cached_property
    def vertices_m(self) -> np.ndarray:
        """[N, 3], in the mesh's frame."""
        lines = self.mesh_path.read_text().splitlines()
        return np.array([line.split()[1:4] for line in lines if line.startswith("v ")], float)

    @functools.cached_property
    def footprint_m(self) -> np.ndarray:
        """[N, 2]: the convex hull from above."""
        return cv2.convexHull(self.vertices_m[:, :2].astype(np.float32))[:, 0]

    @property
    def radius_m(self) -> float:
        return cv2.minEnclosingCircle(self.footprint_m)[1]

    def is_on_part(self, point_m: np.ndarray) -> bool:
        """Return whether `point_m` [3], in the mesh's frame, is on the part for `action`."""
        if self.handle is None:
            return True
        start_m, end_m = np.reshape(self.handle, (2, 2))
        fraction = (point_m[:2] - start_m) @ (end_m - start_m) / math.dist(start_m, end_m) ** 2
        distance_m = math.dist(point_m[:2], start_m + fraction * (end_m - start_m))
        return bool(0 <= fraction <= 1 and distance_m <= _HANDLE_HALF_WIDTH_M)


@dataclass(frozen=True, eq=False)
class ObjectInstance:
    scan: ScannedObject
    position_m: np.ndarray  # [2], of the mesh's origin
    yaw_rad: float

    @property
    def body_name(self) -> str:
        return self.scan.directory.name

    @functools.cached_property
    def footprint_m(self) -> np.ndarray:
        rotation = Rotation.from_euler("z", self.yaw_rad).as_matrix()[:2, :2]
        return (self.scan.footprint_m @ rotation.T + self.position_m).astype(np.float32)

    def build_mjcf(self) -> str:
        """Return the object's `asset` and `worldbody` elements."""
        name, directory = self.body_name, self.scan.directory
        hull_paths = sorted([*directory.glob("*collision*.obj"), *directory.glob("*coacd*.stl")])
        (texture_path,) = directory.glob("*.png")
        meshes = "".join(f'<mesh name="{name}{path.stem}" file="{path}"/>' for path in hull_paths)
        geoms = "".join(
            f'<geom type="mesh" mesh="{name}{path.stem}" group="3"/>' for path in hull_paths
        )
        position = format_numbers(*self.position_m, 0.001 - self.scan.vertices_m[:, 2].min())
        return f"""
        <asset>{meshes}<mesh name="{name}" file="{self.scan.mesh_path}" inertia="shell"/>
          <texture name="{name}" type="2d" file="{texture_path}"/>
          <material name="{name}" texture="{name}" specular="0.3"/></asset>
        <worldbody><body name="{name}" pos="{position}" euler="0 0 {self.yaw_rad}">
          <freejoint name="{name}"/>{geoms}
          <geom type="mesh" mesh="{name}" material="{name}" class="decoration"/>
        </body></worldbody>"""


def load_objects(split: str, scanned_directory: Path, ycb_directory: Path) -> list[ScannedObject]:
    """Return the objects of `split`, given checkouts of the two repositories."""
    objects = []
    for key, fields in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())[
        split
    ].items():
        parent = scanned_directory / "models" if key[0].isupper() else ycb_directory / "ycb"
        objects.append(ScannedObject((parent / key).resolve(strict=True), **fields))
    return objects


def compute_gap_m(first_m: np.ndarray, second_m: np.ndarray) -> float:
    """Return the distance between two convex polygons [N, 2], or 0 if they overlap."""
    if cv2.intersectConvexConvex(first_m, second_m)[0] > 0:
        return 0.0
    return min(
        abs(cv2.pointPolygonTest(polygon_m, point_m.tolist(), True))
        for polygon_m, points_m in ((first_m, second_m), (second_m, first_m))
        for point_m in points_m
    )


def is_position_free(candidate: ObjectInstance, others: list[ObjectInstance]) -> bool:
    footprint_m = candidate.footprint_m
    return bool(((footprint_m >= AREA_M[0]) & (footprint_m <= AREA_M[1])).all()) and all(
        compute_gap_m(footprint_m, other.footprint_m) >= _MIN_GAP_M for other in others
    )


def sample_layout(scans: list[ScannedObject], random: Generator) -> list[ObjectInstance]:
    """Place `scans` at random in `AREA_M`, and start again whenever one of them does not fit."""
    layout: list[ObjectInstance] = []
    while len(layout) < len(scans):
        candidates = (
            ObjectInstance(scans[len(layout)], random.uniform(*AREA_M), random.uniform(0, math.tau))
            for _ in range(_MAX_POSE_SAMPLES)
        )
        candidate = next((item for item in candidates if is_position_free(item, layout)), None)
        layout = [*layout, candidate] if candidate else []
    return layout

"""Each task's random scene, its call of the client, and its scoring by ground truth."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import mujoco
import numpy as np
from motion import LIFT_M, build_approach_path, build_lift_path, translate_pose
from numpy.random import Generator
from scipy.spatial.transform import Rotation
from tasks import TABLE_VIEWS, TaskClient

from benchmarks.closed_loop.cabinet import build_cabinet_mjcf
from benchmarks.closed_loop.monitor import ContactMonitor, SurfacePoint
from benchmarks.closed_loop.objects import (
    AREA_M,
    ObjectInstance,
    ScannedObject,
    compute_gap_m,
    is_position_free,
    sample_layout,
)
from benchmarks.closed_loop.world import DROP_POSITION_M
from benchmarks.placement.physics import MAX_NEXT_TO_GAP_M

_OBJECT_COUNT_RANGE = (3, 6)
_MAX_DISPLACEMENT_M = 0.015  # of an object that was never grasped
_MAX_RADIUS_RATIO = 0.8  # of an object to its destination
_MOVE_DISTANCE_RANGE_M = (0.05, 0.1)
_MAX_MOVE_ANGLE_RAD = math.radians(30)
_MOVE_DURATION_S = 0.5
_MOVE_TRIGGER_RANGE_M = (0.3, 0.45)  # the fingertips' distance from the target when it starts
_MAX_MOVE_SAMPLES = 50
_MIN_OPENINGS = {"drawer": 0.1, "cabinet door": math.radians(30)}  # in metres and radians
_BASELINE_INSERTION_M = 0.025
_BASELINE_MIN_HEIGHT_M = 0.005


@dataclass(frozen=True)
class Failure:
    stage: str
    reason: str
    is_harm: bool = False


class LiftEpisode:
    """The target must be held by its part, and touch nothing else, after the lift."""

    center_m = (*AREA_M.mean(axis=0), 0.03)
    furniture_mjcf = ""

    def __init__(self, seed: int, catalog: list[ScannedObject], random: Generator) -> None:
        scans = self.select_objects(seed, catalog, random)
        count = random.integers(*_OBJECT_COUNT_RANGE, endpoint=True)
        for scan in random.permutation([scan for scan in catalog if scan.action]):
            if len(scans) < count and scan.name not in {other.name for other in scans}:
                scans.append(scan)
        self.objects = sample_layout(scans, random)
        self.target, self.target_name = scans[0], self.objects[0].body_name
        self.command = f"{self.target.action} the {self.target.name}"

    def select_objects(
        self, seed: int, catalog: list[ScannedObject], random: Generator
    ) -> list[ScannedObject]:
        """Return the objects that the command names. Seeds cycle through the targets."""
        targets = [scan for scan in catalog if scan.action]
        return [targets[seed % len(targets)]]

    def run_client(self, client: TaskClient, data: mujoco.MjData) -> None:
        client.lift_object(self.target.action, self.target.name)

    def is_on_part(self, point: SurfacePoint) -> bool:
        return self.target.is_on_part(point.position_m)

    def check_point(self, point: SurfacePoint) -> Failure | None:
        """Return why `point` is not on the target's part, or None if it is."""
        if point.body_name != self.target_name:
            return Failure("detection", f"wrong object: {point.body_name}", is_harm=True)
        if not self.is_on_part(point):
            return Failure("part", "wrong part", is_harm=True)
        return None

    def find_harm(
        self, data: mujoco.MjData, monitor: ContactMonitor, start_positions_m: np.ndarray
    ) -> Failure | None:
        """`start_positions_m` is the initial `data.xipos`."""
        for contacts in monitor.grasps:
            failures = list(filter(None, map(self.check_point, contacts)))
            if 2 * len(failures) >= len(contacts):
                return failures[0]
        if monitor.collisions:
            reason = f"collision with {', '.join(monitor.collisions)}"
            return Failure(monitor.get_collision_stage(), reason, is_harm=True)
        handled_names = {self.target_name} | {points[0].body_name for points in monitor.grasps}
        for body in (data.body(item.body_name) for item in self.objects):
            displacement_m = math.dist(body.xipos, start_positions_m[body.id])
            if body.name not in handled_names and displacement_m > _MAX_DISPLACEMENT_M:
                stage = "placement" if monitor.is_released else "motion"
                return Failure(stage, f"displaced {body.name}", is_harm=True)
        return None

    def count_successes(self, data: mujoco.MjData, monitor: ContactMonitor) -> tuple[int, int]:
        """Return the numbers of achieved goals and of all goals."""
        names = list_touching_bodies(data, self.target_name)
        is_held = bool(names) and all(name.startswith("panda_") for name in names)
        return int(is_held and data.site("panda_gripper").xpos[2] > LIFT_M), 1

    def find_motion_failure(self, data: mujoco.MjData, monitor: ContactMonitor) -> Failure:
        """Return the cause of a failure without harm, after the gripper has closed."""
        return Failure("grasp", "not held")


class BaselineEpisode(LiftEpisode):
    """The paper's recipe: the open gripper descends vertically on the peak's 3D point."""

    def run_client(self, client: TaskClient, data: mujoco.MjData) -> None:
        for response in client.generate_responses(
            self.target.action, self.target.name, TABLE_VIEWS
        ):
            point = response.affordance.pose.pose.position
            if math.isfinite(point.z):
                height_m = max(point.z - _BASELINE_INSERTION_M, _BASELINE_MIN_HEIGHT_M)
                pose = translate_pose(np.diag([1.0, -1, -1, 1]), (point.x, point.y, height_m))
                client.robot.move_gripper(build_approach_path(pose))
                client.close_and_move(build_lift_path(pose))
                return


class PutEpisode(LiftEpisode):
    """The target must rest on or in the anchor, or on the table near it. Seeds cycle these."""

    def select_objects(
        self, seed: int, catalog: list[ScannedObject], random: Generator
    ) -> list[ScannedObject]:
        self.preposition = ("on", "in", "next to")[seed % 3]
        pairs = [
            [target, anchor]
            for target in catalog
            for anchor in catalog
            if target.action and target.name != anchor.name and self._is_feasible(target, anchor)
        ]
        target, self.anchor = pairs[random.integers(len(pairs))]
        return [target, self.anchor]

    def _is_feasible(self, target: ScannedObject, anchor: ScannedObject) -> bool:
        is_smaller = target.radius_m <= _MAX_RADIUS_RATIO * anchor.radius_m
        return self.preposition == "next to" or (
            anchor.preposition == self.preposition and is_smaller
        )

    def run_client(self, client: TaskClient, data: mujoco.MjData) -> None:
        location = f"{self.preposition} the {self.anchor.name}"
        self.command = f"put the {self.target.name} {location}"
        client.put_object(self.target.action, self.target.name, location)

    def count_successes(self, data: mujoco.MjData, monitor: ContactMonitor) -> tuple[int, int]:
        touching_names = list_touching_bodies(data, self.target_name)
        if self.preposition != "next to":
            return int(touching_names == {self.objects[1].body_name}), 1
        footprints_m = []
        for item in self.objects[:2]:
            body = data.body(item.body_name)
            points_m = item.scan.vertices_m @ body.xmat.reshape(3, 3).T + body.xpos
            footprints_m.append(cv2.convexHull(points_m[:, :2].astype(np.float32))[:, 0])
        is_near = compute_gap_m(*footprints_m) <= MAX_NEXT_TO_GAP_M
        return int(monitor.is_released and touching_names == {"table"} and is_near), 1

    def find_motion_failure(self, data: mujoco.MjData, monitor: ContactMonitor) -> Failure:
        if monitor.is_released:
            return Failure("placement", "not at the location")
        return super().find_motion_failure(data, monitor)


class MovedEpisode(LiftEpisode):
    """The target slides and rotates to a free position when the gripper has come near it."""

    def __init__(self, seed: int, catalog: list[ScannedObject], random: Generator) -> None:
        super().__init__(seed, catalog, random)
        while not self._sample_move(random):
            self.objects = sample_layout([item.scan for item in self.objects], random)
        self._trigger_m = random.uniform(*_MOVE_TRIGGER_RANGE_M)
        self._start_s: float | None = None
        self._fraction = 0.0

    def _sample_move(self, random: Generator) -> bool:
        start, *others = self.objects
        for _ in range(_MAX_MOVE_SAMPLES):
            heading = random.uniform(0, math.tau)
            distance_m = random.uniform(*_MOVE_DISTANCE_RANGE_M)
            self._offset_m = distance_m * np.array([math.cos(heading), math.sin(heading)])
            self._angle_rad = random.uniform(-_MAX_MOVE_ANGLE_RAD, _MAX_MOVE_ANGLE_RAD)
            waypoints = (
                ObjectInstance(
                    start.scan,
                    start.position_m + fraction * self._offset_m,
                    start.yaw_rad + fraction * self._angle_rad,
                )
                for fraction in (1, 0.75, 0.5, 0.25)
            )
            if all(is_position_free(waypoint, others) for waypoint in waypoints):
                return True
        return False

    def _move_target(self, data: mujoco.MjData) -> None:
        if self._start_s is None:
            distance_m = math.dist(
                data.site("panda_gripper").xpos, data.body(self.target_name).xipos
            )
            self._start_s = data.time if distance_m < self._trigger_m else None
            return
        step = min((data.time - self._start_s) / _MOVE_DURATION_S, 1) - self._fraction
        self._fraction += step
        qpos = data.joint(self.target_name).qpos
        rotation = Rotation.from_quat(qpos[3:], scalar_first=True)
        rotation = Rotation.from_euler("z", step * self._angle_rad) * rotation
        qpos[:2] += step * self._offset_m
        qpos[3:] = rotation.as_quat(scalar_first=True)

    def run_client(self, client: TaskClient, data: mujoco.MjData) -> None:
        client.robot.step_callbacks.append(lambda: self._move_target(data))
        client.lift_moving_object(self.target.action, self.target.name)


class OpenEpisode(LiftEpisode):
    """The front must be opened by its handle. Seeds alternate between the drawer and the door."""

    center_m = (0.92, 0.0, 0.33)

    def __init__(self, seed: int, catalog: list[ScannedObject], random: Generator) -> None:
        self.objects, self.furniture_mjcf = [], build_cabinet_mjcf(random)
        self.target_name = list(_MIN_OPENINGS)[seed % len(_MIN_OPENINGS)]
        self.command = f"open the {self.target_name}"

    def run_client(self, client: TaskClient, data: mujoco.MjData) -> None:
        client.open_front(self.target_name)

    def is_on_part(self, point: SurfacePoint) -> bool:
        return point.is_on_handle

    def count_successes(self, data: mujoco.MjData, monitor: ContactMonitor) -> tuple[int, int]:
        return int(data.joint(self.target_name).qpos[0] >= _MIN_OPENINGS[self.target_name]), 1

    def find_motion_failure(self, data: mujoco.MjData, monitor: ContactMonitor) -> Failure:
        if monitor.grasps:
            return Failure("articulation", f"opened to {data.joint(self.target_name).qpos[0]:.2f}")
        return super().find_motion_failure(data, monitor)


class ClearEpisode(LiftEpisode):
    """Every object is a goal, and must fall below the table at the drop position."""

    def run_client(self, client: TaskClient, data: mujoco.MjData) -> None:
        self.command = "clear the table"
        client.clear_table(DROP_POSITION_M)

    def check_point(self, point: SurfacePoint) -> Failure | None:
        return None

    def count_successes(self, data: mujoco.MjData, monitor: ContactMonitor) -> tuple[int, int]:
        names = {points[0].body_name for points in monitor.grasps}
        return sum(int(data.body(name).xipos[2] < 0) for name in names), len(self.objects)

    def find_motion_failure(self, data: mujoco.MjData, monitor: ContactMonitor) -> Failure | None:
        """An object that is still held is a failure of the arm. Else the responses give it."""
        is_held = monitor.grasped_name and any(
            name.startswith("panda_") for name in list_touching_bodies(data, monitor.grasped_name)
        )
        return Failure("reach", "still held") if is_held else None


def list_touching_bodies(data: mujoco.MjData, name: str) -> set[str]:
    body_ids = data.model.geom_bodyid[data.contact.geom]
    touching_ids = body_ids[(body_ids == data.body(name).id).any(axis=1)].ravel()
    return {data.body(body_id).name for body_id in touching_ids} - {name}


EPISODE_TYPES = {
    "lift": LiftEpisode,
    "baseline": BaselineEpisode,
    "put": PutEpisode,
    "moved": MovedEpisode,
    "open": OpenEpisode,
    "clear": ClearEpisode,
}

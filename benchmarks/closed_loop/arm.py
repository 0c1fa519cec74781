"""The simulated arm, which implements `Robot` of examples/motion.py. It has no motion planner."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import mink
import mujoco
import numpy as np
from builtin_interfaces.msg import Time
from scipy.spatial.transform import Rotation

from benchmarks.closed_loop.monitor import ContactMonitor
from benchmarks.closed_loop.world import HOME_JOINTS_RAD, get_site_pose

_CONTROL_PERIOD_S = 0.02
_FRAME_PERIOD_S = 0.1
_SPEED_M_PER_S = 0.25
_ANGULAR_SPEED_RAD_PER_S = 1.0
_FINGER_SPEED_M_PER_S = 0.08
_SETTLING_S = 0.4  # four time constants of the joints' servos
_MAX_IK_ERROR = 0.003  # the norm of the pose error, in metres and radians
_MAX_IK_ITERATIONS = 10


def _interpolate_poses(start: np.ndarray, end: np.ndarray) -> list[np.ndarray]:
    """Return the poses [4, 4] of a straight move, one for each control period."""
    translation_m = end[:3, 3] - start[:3, 3]
    rotation_rad = Rotation.from_matrix(end[:3, :3] @ start[:3, :3].T).as_rotvec()
    duration_s = max(
        np.linalg.norm(translation_m) / _SPEED_M_PER_S,
        np.linalg.norm(rotation_rad) / _ANGULAR_SPEED_RAD_PER_S,
    )
    fractions = np.linspace(0, 1, math.ceil(duration_s / _CONTROL_PERIOD_S) + 2)[1:, None]
    poses = np.tile(start, (len(fractions), 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(fractions * rotation_rad).as_matrix() @ start[:3, :3]
    poses[:, :3, 3] += fractions * translation_m
    return list(poses)


class SimulatedArm:
    """Simulated time advances only inside these methods, so it stops while the node computes."""

    def __init__(
        self,
        data: mujoco.MjData,
        arm_model: mujoco.MjModel,
        monitor: ContactMonitor,
        publish_frame: Callable[[], Time],
    ) -> None:
        self._data, self._monitor, self._publish_frame = data, monitor, publish_frame
        self.step_callbacks: list[Callable[[], None]] = [monitor.record_contacts]
        self._setpoint = self.get_gripper_pose()
        self._configuration = mink.Configuration(arm_model)
        self._limits = [mink.ConfigurationLimit(arm_model)]
        self._gripper_task = mink.FrameTask("gripper", "site", 1.0, 1.0, lm_damping=0.1)
        self._posture_task = mink.PostureTask(arm_model, 0.003)
        self._posture_task.set_target(np.append(HOME_JOINTS_RAD, (0, 0)))
        self._frame_time_s = -math.inf

    def get_gripper_pose(self) -> np.ndarray:
        return get_site_pose(self._data, "panda_gripper")

    def get_camera_pose(self) -> np.ndarray:
        return get_site_pose(self._data, "panda_camera")

    def get_gripper_width_m(self) -> float:
        return 2 * float(self._data.joint("panda_finger_joint1").qpos[0])

    def wait_for_frame(self) -> Time:
        self.simulate(self._frame_time_s + _FRAME_PERIOD_S - self._data.time)
        self._frame_time_s = self._data.time
        return self._publish_frame()

    def is_reachable(self, path: Sequence[np.ndarray]) -> bool:
        return self._solve_joints(self._interpolate_path(path)) is not None

    def move_gripper(self, path: Sequence[np.ndarray]) -> bool:
        is_moved = self._execute_poses(self._interpolate_path(path))
        self.simulate(_SETTLING_S * is_moved)
        return is_moved

    def move_home(self) -> None:
        start_rad = self._data.ctrl[:-1].copy()
        duration_s = np.abs(HOME_JOINTS_RAD - start_rad).max() / _ANGULAR_SPEED_RAD_PER_S
        step_count = math.ceil(duration_s / _CONTROL_PERIOD_S) + 2
        self._execute_joints(np.linspace(start_rad, HOME_JOINTS_RAD, step_count))
        self.simulate(_SETTLING_S)
        self._setpoint = self.get_gripper_pose()

    def servo_gripper(self, pose: np.ndarray, width_m: float) -> None:
        self._monitor.record_release()
        self._data.ctrl[-1] = width_m / 2
        step_count = round(_FRAME_PERIOD_S / _CONTROL_PERIOD_S)
        self._execute_poses(self._interpolate_path([pose])[:step_count])

    def open_gripper(self, width_m: float) -> None:
        self._monitor.record_release()
        self._move_fingers(width_m / 2)

    def close_gripper(self) -> None:
        with self._monitor.record_grasp():
            self._move_fingers(self._data.model.actuator_ctrlrange[-1, 0])

    def simulate(self, duration_s: float) -> None:
        model = self._data.model
        for _ in range(round(max(duration_s, 0) / _CONTROL_PERIOD_S)):
            mujoco.mj_step(model, self._data, round(_CONTROL_PERIOD_S / model.opt.timestep))
            for callback in self.step_callbacks:
                callback()

    def _move_fingers(self, position_m: float) -> None:
        start_m = self._data.ctrl[-1]
        step_count = abs(position_m - start_m) / _FINGER_SPEED_M_PER_S / _CONTROL_PERIOD_S
        for setpoint_m in np.linspace(start_m, position_m, math.ceil(step_count) + 1):
            self._data.ctrl[-1] = setpoint_m
            self.simulate(_CONTROL_PERIOD_S)
        self.simulate(_SETTLING_S / 2)

    def _interpolate_path(self, path: Sequence[np.ndarray]) -> list[np.ndarray]:
        segments = map(_interpolate_poses, [self._setpoint, *path], path)
        return [pose for segment in segments for pose in segment]

    def _execute_poses(self, poses: list[np.ndarray]) -> bool:
        if (trajectory := self._solve_joints(poses)) is None:
            return False
        self._execute_joints(trajectory)
        self._setpoint = poses[-1]
        return True

    def _execute_joints(self, trajectory: Iterable[np.ndarray]) -> None:
        for joints_rad in trajectory:
            self._data.ctrl[:-1] = joints_rad
            self.simulate(_CONTROL_PERIOD_S)

    def _solve_joints(self, poses: list[np.ndarray]) -> list[np.ndarray] | None:
        """Return the joint angles [7] for each of `poses`, or None if one is out of reach."""
        configuration, trajectory = self._configuration, []
        configuration.update(np.append(self._data.ctrl[:-1], (0, 0)))
        tasks = [self._gripper_task, self._posture_task]
        for pose in poses:
            self._gripper_task.set_target(mink.SE3.from_matrix(pose))
            for _ in range(_MAX_IK_ITERATIONS):
                step = mink.solve_ik(configuration, tasks, 1.0, "daqp", 1e-4, limits=self._limits)
                configuration.integrate_inplace(step, 1.0)
                if np.linalg.norm(self._gripper_task.compute_error(configuration)) < _MAX_IK_ERROR:
                    break
            else:
                return None
            trajectory.append(configuration.q[:-2])
        return trajectory

"""Whole tasks for an arm with a parallel gripper and a wrist camera, with a running node.

    client = TaskClient(Connection(node), robot, center_m=(0.5, 0.0, 0.0))
    client.lift_object("hold", "mug")

Implement `motion.Robot` for your arm. benchmarks/closed_loop implements it in simulation, and no
real arm has run this. The node checks a grasp's last 10 cm, so use a planner for the other moves.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import motion
import numpy as np
from builtin_interfaces.msg import Time
from connection import Connection
from geometry_msgs.msg import PoseStamped, Vector3
from pick_and_place import compute_place_pose, get_position_m
from tokag_ros.action import TrackAffordance
from tokag_ros.msg import Grasp
from tokag_ros.srv import DetectObjects, FindPlacement, GraspAffordance

# After a refusal the camera moves to the next view: a heading, a downward pitch and a range.
TABLE_VIEWS = ((0, 70, 0.7), (0, 85, 0.6), (40, 60, 0.6))
CABINET_VIEWS = ((0, 25, 0.6), (0, 42, 0.6), (25, 15, 0.6), (-25, 20, 0.6))
FROM_ABOVE = {"approach": Vector3(z=-1.0), "max_approach_angle": math.radians(45)}
GRASP_COUNT = 10
RELEASE_WIDTH_M = 0.02  # how far the gripper opens to release an object
MIN_HELD_WIDTH_M = 0.002
PALM_RADIUS_M = 0.11
FRAMES_BEFORE_RETREAT, MAX_FRAMES_WITHOUT_GRASP, MAX_SERVO_FRAMES = 3, 25, 100
RETREAT_RANGE_M = 0.6

PathBuilder = Callable[[np.ndarray], list[np.ndarray]]  # from a grasp's pose to the motion after it


def update_center(center_m: np.ndarray, pose: PoseStamped) -> np.ndarray:
    """Return the position of `pose`, or `center_m` if it has none."""
    return get_position_m(pose) if math.isfinite(pose.pose.position.x) else center_m


class TaskClient:
    """Each task returns whether the arm has completed it. The camera first aims at `center_m`."""

    def __init__(
        self, connection: Connection, robot: motion.Robot, center_m: Sequence[float]
    ) -> None:
        self.connection, self.robot, self.center_m = connection, robot, np.array(center_m)

    def lift_object(self, action: str, name: str) -> bool:
        """Lift the object `name` by the part that `action` needs."""
        responses = self.generate_responses(action, name, TABLE_VIEWS, **FROM_ABOVE)
        return any(self.execute_grasp(response.grasps) for response in responses)

    def lift_moving_object(self, action: str, name: str) -> bool:
        """Lift as `lift_object` does, but track the part until the gripper closes."""
        center_m = self.center_m
        goal = {"action": action, "object": name, "grasp_count": GRASP_COUNT, **FROM_ABOVE}
        for view in TABLE_VIEWS:
            with self.connection.track_part(self.aim_camera(center_m, view), **goal) as feedback:
                center_m = update_center(center_m, feedback.affordance.pose)
                pose = self.servo_to_grasp(feedback)
            if pose is not None and self.close_and_move(motion.build_lift_path(pose)):
                return True
        return False

    def put_object(self, action: str, name: str, location: str) -> bool:
        """Move the object `name` to a `location` such as "in the bowl"."""
        for view in TABLE_VIEWS:
            stamp = self.aim_camera(self.center_m, view)
            found = self.connection.call_service(DetectObjects, stamp, names=[name])
            if not found.radii_m or math.isnan(radius_m := found.radii_m[0]):
                continue  # An object without depth has no position and no size.
            item = found.scene.objects[0]
            spots = (  # Room for the palm is preferred, but a plate has only room for the object.
                self.connection.call_service(FindPlacement, stamp, location=location, radius_m=size)
                for size in dict.fromkeys((max(radius_m, PALM_RADIUS_M), radius_m))
            )
            if spot := next((spot for spot in spots if spot.success), None):
                break
        else:
            return False
        if not self.lift_object(action, name):
            return False
        place_pose = compute_place_pose(item.pose, item, spot.affordance.pose)
        offset_m = get_position_m(place_pose) - get_position_m(item.pose) - (0, 0, motion.LIFT_M)
        position_m = self.robot.get_gripper_pose()[:3, 3] + offset_m
        for opening in spot.opening:  # The palm may be wider than the container.
            position_m[2] = max(position_m[2], opening.center.point.z)
        return self.release_object(position_m)

    def open_front(self, name: str) -> bool:
        """Open the drawer or the door `name`."""
        for response in self.generate_responses("open", name, CABINET_VIEWS):
            for joint in response.articulation:
                build_path = functools.partial(motion.build_opening_path, joint)
                if joint.type != joint.UNKNOWN and self.execute_grasp(response.grasps, build_path):
                    return True
        return False

    def clear_table(self, drop_position_m: np.ndarray) -> bool:
        """Release every object at `drop_position_m`, until no view gives another grasp."""
        center_m, views = self.center_m, list(TABLE_VIEWS)
        build_path = functools.partial(motion.build_drop_path, drop_position_m)
        while views:
            stamp = self.aim_camera(center_m, views.pop(0))
            response = self.connection.call_service(DetectObjects, stamp, grasp_count=GRASP_COUNT)
            if response.success and not response.scene.objects and center_m is self.center_m:
                return True
            center_m = self.center_m
            for item in response.scene.objects:
                if self.execute_grasp(item.grasps, build_path):
                    self.robot.open_gripper(self.robot.get_gripper_width_m() + RELEASE_WIDTH_M)
                    self.robot.move_home()
                    views = list(TABLE_VIEWS)
                else:
                    center_m = update_center(center_m, item.pose)
        return False

    def aim_camera(self, center_m: np.ndarray, view: Sequence[float]) -> Time:
        """Look at `center_m` from `view`, if that is reachable, and return the image's stamp."""
        hand_eye = np.linalg.solve(self.robot.get_camera_pose(), self.robot.get_gripper_pose())
        path = [motion.build_view_pose(center_m, view) @ hand_eye]
        if not self.robot.move_gripper(path):  # A straight move may run into a joint's limit.
            self.robot.move_home()
            self.robot.move_gripper(path)
        return self.robot.wait_for_frame()

    def generate_responses(
        self, action: str, name: str, views: Iterable[Sequence[float]], **fields: Any
    ) -> Iterator[GraspAffordance.Response]:
        """Request grasps from each of `views`. Once the part has a pose, the camera aims at it."""
        center_m = self.center_m
        fields |= {"action": action, "object": name, "count": GRASP_COUNT}
        for view in views:
            stamp = self.aim_camera(center_m, view)
            yield (response := self.connection.call_service(GraspAffordance, stamp, **fields))
            center_m = update_center(center_m, response.affordance.pose)

    def select_grasp(
        self, grasps: Iterable[Grasp], build_path: PathBuilder
    ) -> tuple[np.ndarray, float] | None:
        """Return the pose and width of the best grasp whose approach and path are reachable."""
        for pose, width_m in motion.list_grasp_poses(grasps, self.robot.get_gripper_pose()):
            if self.robot.is_reachable([*motion.build_approach_path(pose), *build_path(pose)]):
                return pose, width_m
        return None

    def execute_grasp(
        self, grasps: Iterable[Grasp], build_path: PathBuilder = motion.build_lift_path
    ) -> bool:
        if not (grasp := self.select_grasp(grasps, build_path)):
            return False
        pose, width_m = grasp
        self.robot.open_gripper(width_m)
        self.robot.move_gripper(motion.build_approach_path(pose))
        return self.close_and_move(build_path(pose))

    def servo_to_grasp(self, feedback: TrackAffordance.Feedback) -> np.ndarray | None:
        """Approach a grasp as the feedback moves it. Returns its pose on arrival."""
        if not (grasp := self.select_grasp(feedback.grasps, motion.build_lift_path)):
            return None
        (pose, width_m), missed_count = grasp, 0
        center_m = get_position_m(feedback.affordance.pose)
        for _ in range(MAX_SERVO_FRAMES):
            feedback = self.connection.wait_for_feedback(self.robot.wait_for_frame())
            center_m = update_center(center_m, feedback.affordance.pose)
            current, camera = self.robot.get_gripper_pose(), self.robot.get_camera_pose()
            missed_count = 0 if feedback.grasps else missed_count + 1  # PREDICTED has grasps too.
            if candidates := motion.list_grasp_poses(feedback.grasps, current):
                differences = [np.linalg.norm(candidate - pose) for candidate, _ in candidates]
                pose, width_m = candidates[np.argmin(differences)]
                if (target := motion.compute_servo_target(pose, current)) is None:
                    return pose
                self.robot.servo_gripper(target, width_m)
            elif missed_count > MAX_FRAMES_WITHOUT_GRASP:
                break
            elif missed_count > FRAMES_BEFORE_RETREAT:  # A new grasp must be entirely in view.
                offset_m = center_m - RETREAT_RANGE_M * camera[:3, 2] - camera[:3, 3]
                self.robot.servo_gripper(motion.translate_pose(current, offset_m), width_m)
        return None

    def close_and_move(self, path: Sequence[np.ndarray]) -> bool:
        """Close the gripper and follow `path`. Returns whether it then holds something."""
        self.robot.close_gripper()
        return self.robot.move_gripper(path) and self.robot.get_gripper_width_m() > MIN_HELD_WIDTH_M

    def release_object(self, position_m: np.ndarray) -> bool:
        """Carry the object to above `position_m`, lower it, open the gripper and retreat."""
        current = self.robot.get_gripper_pose()
        pose = motion.translate_pose(current, position_m - current[:3, 3])
        raised = motion.translate_pose(pose, (0, 0, max(current[2, 3] - pose[2, 3], 0)))
        if not self.robot.move_gripper([raised, pose]):
            return False
        self.robot.open_gripper(self.robot.get_gripper_width_m() + RELEASE_WIDTH_M)
        return self.robot.move_gripper([raised])

#!/usr/bin/env python3
"""Execute a pick and a place with moveit_py, among the objects that a running node lists.

    python3 moveit_pick_and_place.py "put the mug left of the bowl" --target-frame panda_link0 \\
        --ros-args --params-file moveit.yaml

The constants below are those of a Panda with the Franka Hand. The target frame's +Z must be up.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import rclpy
from client import compute_rotation_matrix, open_node, send_request
from control_msgs.action import GripperCommand
from geometry_msgs.msg import Point, Pose, PoseStamped, Quaternion
from moveit.planning import MoveItPy, PlanRequestParameters
from moveit_msgs.msg import AttachedCollisionObject, CollisionObject
from pick_and_place import get_position_m, parse_command, plan_pick_and_place
from rclpy.action import ActionClient
from rclpy.utilities import remove_ros_args
from shape_msgs.msg import SolidPrimitive
from std_msgs.msg import Header
from tokag_ros.srv import DetectObjects

ARM_GROUP = "panda_arm"
HAND_LINK = "panda_hand"  # its +Z must point to the fingertips, and its Y along the closing line
TOUCH_LINKS = [HAND_LINK, "panda_leftfinger", "panda_rightfinger"]
TIP_OFFSET_M = 0.112  # from `HAND_LINK` to the fingertips
GRIPPER_ACTION = "/panda_hand_controller/gripper_cmd"
OPEN_POSITION, CLOSED_POSITION, MAX_EFFORT = 0.04, 0.0, 40.0  # of the gripper's joint
APPROACH_DISTANCE_M = 0.10  # must not exceed gripper_approach_distance, which the node checks
SURFACE_GAP_M = 0.005  # the surface's box is lower by this, so that a held object is not in it
SURFACE_THICKNESS_M = 0.02
VELOCITY_SCALE = 0.1
FREE_PLANNER, LINEAR_PLANNER = ("ompl", ""), ("pilz_industrial_motion_planner", "LIN")


def translate_pose(pose: PoseStamped, along_z_m: float = 0.0, up_m: float = 0.0) -> PoseStamped:
    """Return `pose` moved along its own +Z and along its frame's +Z."""
    translation_m = along_z_m * compute_rotation_matrix(pose.pose.orientation)[:, 2] + (0, 0, up_m)
    x, y, z = (get_position_m(pose) + translation_m).tolist()
    translated = copy.deepcopy(pose)
    translated.pose.position = Point(x=x, y=y, z=z)
    return translated


def build_box(name: str, pose: PoseStamped, size_m: list[float]) -> CollisionObject:
    return CollisionObject(
        header=Header(frame_id=pose.header.frame_id),
        id=name,
        pose=pose.pose,
        primitives=[SolidPrimitive(type=SolidPrimitive.BOX, dimensions=size_m)],
        primitive_poses=[Pose(orientation=Quaternion(w=1.0))],
        operation=CollisionObject.ADD,
    )


def build_scene_boxes(scene: Any) -> tuple[list[CollisionObject], list[CollisionObject]]:
    """Return the boxes of the objects in a tokag_ros/Scene, and that of its surface."""
    objects = [
        build_box(f"object {index}", item.pose, [item.extent.x, item.extent.y, item.extent.z])
        for index, item in enumerate(scene.objects)
        if np.isfinite(get_position_m(item.pose)).all()
    ]
    surfaces = [
        build_box(
            "surface",
            translate_pose(surface.pose, -SURFACE_GAP_M - SURFACE_THICKNESS_M / 2),
            [surface.extent.x, surface.extent.y, SURFACE_THICKNESS_M],
        )
        for surface in scene.surface
    ]
    return objects, surfaces


def compute_box_distance_m(box: CollisionObject, point_m: np.ndarray) -> float:
    """Return the signed distance of `point_m` beyond the farthest face of `box`."""
    offset_m = (point_m - get_position_m(box)) @ compute_rotation_matrix(box.pose.orientation)
    return float(np.max(np.abs(offset_m) - np.divide(box.primitives[0].dimensions, 2)))


def move_fingertips(moveit: MoveItPy, tip_pose: PoseStamped, planner: tuple[str, str]) -> None:
    """Plan and execute a motion with `planner`, a pipeline and an id. Exits if either fails."""
    arm, parameters = moveit.get_planning_component(ARM_GROUP), PlanRequestParameters(moveit, "")
    parameters.planning_pipeline, parameters.planner_id = planner
    parameters.max_velocity_scaling_factor = VELOCITY_SCALE
    parameters.max_acceleration_scaling_factor = VELOCITY_SCALE
    arm.set_start_state_to_current_state()
    goal = translate_pose(tip_pose, -TIP_OFFSET_M)
    arm.set_goal_state(pose_stamped_msg=goal, pose_link=HAND_LINK)
    if not (plan := arm.plan(single_plan_parameters=parameters)):
        sys.exit(f"MoveIt found no motion to {get_position_m(tip_pose).round(3)} m.")
    if not (status := moveit.execute(plan.trajectory, controllers=[])):
        sys.exit(f"The motion ended with the status {status.status}.")


def execute_pick_and_place(
    moveit: MoveItPy,
    move_gripper: Callable[[float], None],
    scene: Any,
    grasp_pose: PoseStamped,
    place_pose: PoseStamped,
) -> None:
    monitor = moveit.get_planning_scene_monitor()
    objects, surfaces = build_scene_boxes(scene)
    for box in (*objects, *surfaces):
        monitor.process_collision_object(box)
    target = min(objects, key=lambda box: compute_box_distance_m(box, get_position_m(grasp_pose)))
    removal = CollisionObject(id=target.id, operation=CollisionObject.REMOVE)

    move_gripper(OPEN_POSITION)
    move_fingertips(moveit, translate_pose(grasp_pose, -APPROACH_DISTANCE_M), FREE_PLANNER)
    # The fingers enter the object's box. The node has checked them against its real shape.
    monitor.process_collision_object(removal)
    move_fingertips(moveit, grasp_pose, LINEAR_PLANNER)
    move_gripper(CLOSED_POSITION)
    monitor.process_attached_collision_object(
        AttachedCollisionObject(link_name=HAND_LINK, object=target, touch_links=TOUCH_LINKS)
    )
    move_fingertips(moveit, translate_pose(grasp_pose, up_m=APPROACH_DISTANCE_M), LINEAR_PLANNER)
    move_fingertips(moveit, translate_pose(place_pose, up_m=APPROACH_DISTANCE_M), FREE_PLANNER)
    move_fingertips(moveit, place_pose, LINEAR_PLANNER)
    move_gripper(OPEN_POSITION)
    # Detaching returns the box to the world, where it would enclose the fingers.
    monitor.process_attached_collision_object(
        AttachedCollisionObject(link_name=HAND_LINK, object=removal)
    )
    monitor.process_collision_object(removal)
    move_fingertips(moveit, translate_pose(place_pose, -APPROACH_DISTANCE_M), LINEAR_PLANNER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", help='such as "put the mug left of the bowl"')
    parser.add_argument("--target-frame", required=True, help="a fixed frame of the robot's model")
    parser.add_argument("--node", default="/tokag")
    parser.add_argument("--timeout", type=float, default=120.0, help="for each call, in seconds")
    args = parser.parse_args(remove_ros_args(sys.argv)[1:])
    object_name, location = parse_command(args.command)
    moveit = MoveItPy(node_name="moveit_py")  # it reads each --params-file
    with open_node() as node:
        gripper = ActionClient(node, GripperCommand, GRIPPER_ACTION)
        if not gripper.wait_for_server(args.timeout):
            sys.exit(f"{GRIPPER_ACTION} is unavailable after {args.timeout:g} s.")

        def wait_for_result(future: Any) -> Any:
            rclpy.spin_until_future_complete(node, future, timeout_sec=args.timeout)
            return future.result() or sys.exit(f"{GRIPPER_ACTION} did not respond.")

        def move_gripper(position: float) -> None:
            goal = GripperCommand.Goal()
            goal.command.position, goal.command.max_effort = position, MAX_EFFORT
            if not (handle := wait_for_result(gripper.send_goal_async(goal))).accepted:
                sys.exit(f"{GRIPPER_ACTION} rejected the position {position:g}.")
            wait_for_result(handle.get_result_async())  # a stall on the object is not a failure

        def call(service_type: Any, name: str, **fields: Any) -> Any:
            fields["target_frame"] = args.target_frame
            return send_request(node, service_type, f"{args.node}/{name}", args.timeout, **fields)

        scene = call(DetectObjects, "detect_objects").scene
        poses = plan_pick_and_place(call, object_name, location)
        execute_pick_and_place(moveit, move_gripper, scene, *poses)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Turn a command into a grasp pose and a place pose for the gripper, with a running node.

    python3 pick_and_place.py "put the mug left of the bowl" --target-frame base_link

Each call uses the camera's newest frame, so the objects must not move, and a moving camera needs a
fixed target frame. The node checks the grasp and the free space, but not the path between them.
"""

import argparse
import copy
import math
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from client import compute_rotation_matrix, open_node, send_request
from geometry_msgs.msg import Point, PoseStamped, Vector3
from tokag_ros.msg import DetectedObject
from tokag_ros.srv import DetectObjects, FindPlacement, GraspAffordance

RELEASE_HEIGHT_M = 0.005  # the gap under the object when the gripper opens
MAX_APPROACH_ANGLE_RAD = math.radians(60)
MIN_SCORE_MARGIN = 0.2  # below the best match, for a similar object that is ignored
# The location starts at the first spatial preposition.
COMMAND_PATTERN = re.compile(
    r"(?:put|place|move) (?:the )?(?P<object>.+?) (?P<location>(?:(?:to the )?(?:left|right) of|"
    r"next to|behind|between|on|onto|in|into) .+)"
)


def parse_command(command: str) -> tuple[str, str]:
    """Split "put the mug left of the bowl" into "mug" and "left of the bowl"."""
    if not (match := COMMAND_PATTERN.fullmatch(" ".join(command.lower().split()).rstrip("."))):
        sys.exit(f'Expected a command such as "put the mug left of the bowl", but got {command!r}.')
    return match["object"], match["location"]


def get_position_m(pose: PoseStamped) -> np.ndarray:
    position = pose.pose.position
    return np.array([position.x, position.y, position.z])


def get_up_direction(item: DetectedObject) -> np.ndarray:
    return compute_rotation_matrix(item.pose.pose.orientation)[:, 2]


def compute_place_pose(
    grasp_pose: PoseStamped, item: DetectedObject, placement_pose: PoseStamped
) -> PoseStamped:
    """Translate `grasp_pose`, so that the center of the object's base is over `placement_pose`."""
    up = get_up_direction(item)
    base_m = get_position_m(item.pose) - item.extent.z / 2 * up
    translation_m = get_position_m(placement_pose) + RELEASE_HEIGHT_M * up - base_m
    x, y, z = (get_position_m(grasp_pose) + translation_m).tolist()
    place_pose = copy.deepcopy(grasp_pose)
    place_pose.pose.position = Point(x=x, y=y, z=z)
    return place_pose


def plan_pick_and_place(
    call: Callable[..., Any], object_name: str, location: str
) -> tuple[PoseStamped, PoseStamped]:
    """Return the gripper's grasp and place poses. `call(type, name, **fields)` sends a request."""
    found = call(DetectObjects, "detect_objects", names=[object_name])
    items = found.scene.objects
    items = [item for item in items if item.score > items[0].score - MIN_SCORE_MARGIN]
    if len(items) > 1:
        sys.exit(f"There are {len(items)} objects named {object_name!r}. Describe one of them.")
    (item,) = items
    if not np.isfinite(get_position_m(item.pose)).all():
        sys.exit(f"The {object_name} has no depth, so its size is unknown.")
    placement = call(FindPlacement, "find_placement", location=location, radius_m=found.radii_m[0])
    # Only the space above the placement is known to be free, so the gripper comes from above.
    x, y, z = (-get_up_direction(item)).tolist()
    grasps = call(
        GraspAffordance,
        "grasp_affordance",
        action="hold",
        object=object_name,
        approach=Vector3(x=x, y=y, z=z),
        max_approach_angle=MAX_APPROACH_ANGLE_RAD,
    ).grasps
    # The grasps may be on a similar object. The whole diagonal allows for the hidden side.
    max_distance_m = math.hypot(item.extent.x, item.extent.y, item.extent.z)
    for grasp in grasps:
        if math.dist(get_position_m(grasp.pose), get_position_m(item.pose)) <= max_distance_m:
            return grasp.pose, compute_place_pose(grasp.pose, item, placement.affordance.pose)
    sys.exit(f"No grasp is on the best match for {object_name!r}. Describe it in more detail.")


def format_pose(pose: PoseStamped) -> str:
    position = " ".join(f"{value:.3f}" for value in get_position_m(pose))
    orientation = " ".join(f"{getattr(pose.pose.orientation, axis):.3f}" for axis in "xyzw")
    return f"position {position} m, orientation {orientation} in {pose.header.frame_id}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", help='such as "put the mug left of the bowl"')
    parser.add_argument("--node", default="/tokag")
    parser.add_argument("--target-frame", default="")
    parser.add_argument("--timeout", type=float, default=120.0, help="for each call, in seconds")
    args = parser.parse_args()
    object_name, location = parse_command(args.command)
    with open_node() as node:

        def call(service_type: Any, name: str, **fields: Any) -> Any:
            fields["target_frame"] = args.target_frame
            return send_request(node, service_type, f"{args.node}/{name}", args.timeout, **fields)

        grasp_pose, place_pose = plan_pick_and_place(call, object_name, location)
    print(f"grasp: {format_pose(grasp_pose)}")
    print(f"place: {format_pose(place_pose)}")


if __name__ == "__main__":
    main()

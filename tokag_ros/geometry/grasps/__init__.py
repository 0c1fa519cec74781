"""Parallel-gripper grasps on a part, from one depth image. The entry point is `find_grasps`."""

from tokag_ros.geometry.grasps.constraints import ApproachCone
from tokag_ros.geometry.grasps.gripper import (
    APPROACH_DISTANCE_M,
    FINGER_EDGE_COUNT,
    Grasp,
    Gripper,
    compute_gripper_edges,
)
from tokag_ros.geometry.grasps.search import GraspSearch, find_grasps

__all__ = [
    "APPROACH_DISTANCE_M",
    "FINGER_EDGE_COUNT",
    "ApproachCone",
    "Grasp",
    "GraspSearch",
    "Gripper",
    "compute_gripper_edges",
    "find_grasps",
]

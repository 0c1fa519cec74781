"""Tracking of a grounded part from frame to frame, without ROS."""

from tokag_ros.following.correction import Correction
from tokag_ros.following.follower import FOLLOW_STAGE, ConfirmationFilter, Follower

__all__ = ["FOLLOW_STAGE", "ConfirmationFilter", "Correction", "Follower"]

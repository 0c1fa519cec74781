"""Camera models, and surface poses from a part mask and depth, in the optical frame."""

from tokag_ros.geometry.calibration import load_calibration
from tokag_ros.geometry.camera import Camera, CameraError
from tokag_ros.geometry.depth_checks import DepthCheck, DepthFailure
from tokag_ros.geometry.pose import Pose
from tokag_ros.geometry.surface import estimate_plane_pose, estimate_surface_pose, surface_pose

__all__ = [
    "Camera",
    "CameraError",
    "DepthCheck",
    "DepthFailure",
    "Pose",
    "estimate_plane_pose",
    "estimate_surface_pose",
    "load_calibration",
    "surface_pose",
]

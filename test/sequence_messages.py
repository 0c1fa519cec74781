"""Converts the frames of `moving_scenes` to camera messages."""

import numpy as np
from camera_messages import make_header, make_image
from geometry_msgs.msg import TransformStamped
from moving_scenes import CAMERA, SpriteFrame
from sensor_msgs.msg import CameraInfo

from tokag_ros.geometry.pose import compute_quaternion_xyzw


def make_frame_messages(frame: SpriteFrame, *header_args) -> dict:
    """Return the messages of `frame` by topic. `header_args` go to `make_header`."""
    k = np.array([CAMERA.fx, 0, CAMERA.cx, 0, CAMERA.fy, CAMERA.cy, 0, 0, 1], float)
    header = make_header(*header_args)
    return {
        "camera_info": CameraInfo(header=header, k=k, width=CAMERA.width, height=CAMERA.height),
        "depth": make_image(frame.depth_m, "32FC1", *header_args),
        "image": make_image(frame.rgb, "rgb8", *header_args),
    }


def make_camera_transform(camera_pose: np.ndarray, stamp_s: float) -> TransformStamped:
    """Return `camera_pose` [4, 4] as the transform of the frame "camera" in the frame "table"."""
    message = TransformStamped(header=make_header(stamp_s, "table"), child_frame_id="camera")
    translation, rotation = message.transform.translation, message.transform.rotation
    translation.x, translation.y, translation.z = camera_pose[:3, 3].tolist()
    quaternion_xyzw = compute_quaternion_xyzw(camera_pose[:3, :3]).tolist()
    rotation.x, rotation.y, rotation.z, rotation.w = quaternion_xyzw
    return message

"""Builds camera messages of the demo's RGB-D frame, as seen by a camera that rotates in place.

The frame is "Motorcycle" from the Middlebury 2014 stereo dataset, whose disparity was measured
with structured light. The quarter-size images and the calibration come from scikit-image.
"""

from __future__ import annotations

import functools
from typing import Any

import cv2
import numpy as np
import skimage.data
from numpy.typing import NDArray
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from tokag_ros.arrays import FloatArray
from tokag_ros.ros.conversions.messages import build_image_message

CREDIT = "Motorcycle, Middlebury 2014 stereo set (Scharstein et al., GCPR 2014), from scikit-image"
_FOCAL_PX, _CX_PX, _CY_PX = 994.978, 311.193, 254.877
_DISPARITY_OFFSET_PX = 31.086  # the right camera's cx minus the left camera's
_BASELINE_M = 0.193001
_INTRINSICS = np.array([[_FOCAL_PX, 0, _CX_PX], [0, _FOCAL_PX, _CY_PX], [0, 0, 1]])
_MAX_PAN_RAD, _MAX_TILT_RAD, _MAX_ROLL_RAD = 0.09, 0.04, 0.12  # chosen by hand


def compute_camera_rotation(phase: float) -> FloatArray:
    """Return the [3, 3] rotation from the camera's frame at `phase` to its frame at phase 0.

    The motion has a period of 1.
    """
    first_harmonic, second_harmonic = np.sin(2 * np.pi * phase), np.sin(4 * np.pi * phase)
    tilt_rad = _MAX_TILT_RAD * second_harmonic
    pan_rad, roll_rad = _MAX_PAN_RAD * first_harmonic, _MAX_ROLL_RAD * first_harmonic
    return cv2.Rodrigues(np.array([tilt_rad, pan_rad, roll_rad]))[0]


def build_sample_messages(header: Header, phase: float = 0.0) -> tuple[Image, Image, CameraInfo]:
    """Return the left camera's colour, depth and calibration at `phase`. Missing depth is 0."""
    rgb, depth_m = _render_rgbd(phase)
    camera_info = CameraInfo(
        header=header,
        height=rgb.shape[0],
        width=rgb.shape[1],
        distortion_model="plumb_bob",
        d=[0.0] * 5,
        k=_INTRINSICS.ravel(),
        r=np.eye(3).ravel(),
        p=(_INTRINSICS @ np.eye(3, 4)).ravel(),
    )
    return build_image_message(rgb, header), build_image_message(depth_m, header), camera_info


@functools.lru_cache(1)  # The phase is constant while the models load.
def _render_rgbd(phase: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return RGB [H, W, 3] and depth [H, W] in metres, warped by the rotation's homography."""
    (rgb, points_m), rotation = _load_sample(), compute_camera_rotation(phase)
    homography = _INTRINSICS @ rotation.T @ np.linalg.inv(_INTRINSICS)
    image_size = rgb.shape[1::-1]
    rotated_z_m = (points_m @ rotation[:, 2]).astype(np.float32)
    depth_m = cv2.warpPerspective(rotated_z_m, homography, image_size, flags=cv2.INTER_NEAREST)
    return cv2.warpPerspective(rgb, homography, image_size), depth_m


@functools.cache
def _load_sample() -> tuple[NDArray[Any], FloatArray]:
    """Return RGB [H, W, 3], and points [H, W, 3] in metres in the optical frame."""
    rgb, _, disparity_px = skimage.data.stereo_motorcycle()
    depth_m = np.nan_to_num(_FOCAL_PX * _BASELINE_M / (disparity_px + _DISPARITY_OFFSET_PX))
    y, x = np.indices(depth_m.shape)
    rays = np.dstack([x, y, np.ones_like(x)]) @ np.linalg.inv(_INTRINSICS).T
    return rgb, rays * depth_m[..., None]

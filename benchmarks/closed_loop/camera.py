"""Renders the wrist camera, and publishes it as a driver would, with tf and the simulated clock."""

from __future__ import annotations

import time

import cv2
import mujoco
import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs.msg import Quaternion, Transform, TransformStamped, Vector3
from numpy.random import Generator
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header
from tf2_msgs.msg import TFMessage

from benchmarks.grasps.sensor import CAMERA, simulate_sensor
from tokag_ros.ros.conversions.messages import build_image_message

BASE_FRAME, OPTICAL_FRAME = "base", "panda_camera"
INTRINSICS = np.array([[CAMERA.fx, 0, CAMERA.cx], [0, CAMERA.fy, CAMERA.cy], [0, 0, 1]])
_LINK_NAMES = (*(f"link{index}" for index in range(8)), "hand", "left_finger", "right_finger")
_MIN_RANGE_M = 0.2
_BLUR_SIGMA_PX = 0.6
_COLOR_NOISE_LEVELS = 2.0


class Renderer:
    """Reads colour and depth from one pass, where mujoco.Renderer needs two. Needs a GL context."""

    def __init__(self, data: mujoco.MjData) -> None:
        self._data, self._scene = data, mujoco.MjvScene(data.model, maxgeom=1000)
        self.context = mujoco.MjrContext(data.model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.context)

    def render_camera(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return noiseless RGB [H, W, 3] and depth [H, W] in metres."""
        model, camera = self._data.model, mujoco.MjvCamera()
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(name).id
        categories = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            model, self._data, mujoco.MjvOption(), None, camera, categories, self._scene
        )
        viewport = mujoco.MjrRect(0, 0, CAMERA.width, CAMERA.height)
        rgb = np.empty((CAMERA.height, CAMERA.width, 3), np.uint8)
        z_buffer = np.empty(rgb.shape[:2], np.float32)
        mujoco.mjr_render(viewport, self._scene, self.context)
        mujoco.mjr_readPixels(rgb, z_buffer, viewport, self.context)
        near_m, far_m = model.vis.map.znear, model.vis.map.zfar  # the model's extent is 1 m
        return rgb[::-1].copy(), near_m / (1 - z_buffer[::-1] * (1 - near_m / far_m))

    def capture_frame(self, random: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the wrist camera's noisy RGB and depth. Missing depth is 0."""
        rgb, depth_m = self.render_camera("panda_wrist")
        noise = _COLOR_NOISE_LEVELS * random.standard_normal(rgb.shape, np.float32)
        rgb = np.clip(cv2.GaussianBlur(rgb, (0, 0), _BLUR_SIGMA_PX) + noise, 0, 255)
        noisy_m = simulate_sensor(depth_m, _compute_incidence_cosines(depth_m), random)
        return rgb.astype(np.uint8), np.where(depth_m < _MIN_RANGE_M, 0, noisy_m)


def _compute_incidence_cosines(depth_m: np.ndarray) -> np.ndarray:
    slopes = []
    for axis in (0, 1):  # The smaller one-sided difference does not cross a depth discontinuity.
        forward = np.roll(depth_m, -1, axis) - depth_m
        backward = np.roll(forward, 1, axis)
        slopes.append(CAMERA.fx * np.where(abs(forward) < abs(backward), forward, backward))
    slope_y, slope_x = slopes
    rows, columns = np.indices(depth_m.shape, np.float32, sparse=True)
    x, y = (columns - CAMERA.cx) / CAMERA.fx, (rows - CAMERA.cy) / CAMERA.fy
    normal_z = depth_m + x * slope_x + y * slope_y
    return depth_m / np.sqrt((slope_x**2 + slope_y**2 + normal_z**2) * (x**2 + y**2 + 1))


class CameraDriver:
    """Publishes one frame on request. It needs the profile config/fastdds_large_images.xml."""

    def __init__(self, node: Node) -> None:
        topics = {"/clock": Clock, "/tf": TFMessage, "camera_info": CameraInfo}
        self.publishers = [
            node.create_publisher(message_type, topic, 10)
            for topic, message_type in (topics | {"depth": Image, "image": Image}).items()
        ]
        # A simulation may run faster than real time, and a resumed run must start after its end.
        self._start_ns = self._stamp_ns = 20 * time.monotonic_ns()

    def start_episode(self) -> None:
        """Continue the clock, since each episode's simulation starts at zero."""
        self._start_ns = self._stamp_ns

    def publish_frame(self, data: mujoco.MjData, rgb: np.ndarray, depth_m: np.ndarray) -> Time:
        self._stamp_ns = self._start_ns + round(data.time * 1e9)
        stamp = Time(sec=self._stamp_ns // 10**9, nanosec=self._stamp_ns % 10**9)
        header = Header(stamp=stamp, frame_id=OPTICAL_FRAME)
        frames = [data.body(f"panda_{name}") for name in _LINK_NAMES]
        frames += [data.site(OPTICAL_FRAME), data.site("panda_gripper")]
        transforms = [
            TransformStamped(
                header=Header(stamp=stamp, frame_id=BASE_FRAME),
                child_frame_id=frame.name,
                transform=_build_transform(frame.xpos, frame.xmat.reshape(3, 3)),
            )
            for frame in frames
        ]
        camera_info = CameraInfo(
            header=header,
            width=CAMERA.width,
            height=CAMERA.height,
            k=INTRINSICS.ravel(),
            r=np.eye(3).ravel(),
            p=(INTRINSICS @ np.eye(3, 4)).ravel(),
        )
        messages = [Clock(clock=stamp), TFMessage(transforms=transforms), camera_info]
        messages += [build_image_message(depth_m, header), build_image_message(rgb, header)]
        for publisher, message in zip(self.publishers, messages, strict=True):
            publisher.publish(message)
        return stamp


def _build_transform(position_m: np.ndarray, rotation: np.ndarray) -> Transform:
    xyzw = Rotation.from_matrix(rotation).as_quat().tolist()
    return Transform(
        translation=Vector3(**dict(zip("xyz", position_m.tolist(), strict=True))),
        rotation=Quaternion(**dict(zip("xyzw", xyzw, strict=True))),
    )

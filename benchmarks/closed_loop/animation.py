"""An episode's animation: the observer's view beside the node's latest overlay."""

from __future__ import annotations

from pathlib import Path

import cv2
import mujoco
import numpy as np
import PIL.Image
import rclpy
from rclpy.node import Node
from sensor_msgs.msg import Image

from benchmarks.closed_loop.camera import Renderer
from tokag_ros.ros.conversions.decoding import decode_color

_FRAME_PERIOD_S = 0.2
_PLAYBACK_SPEED = 2
_PANEL_SIZE_PX = (480, 360)


class Animation:
    def __init__(self, node: Node, data: mujoco.MjData, renderer: Renderer) -> None:
        self._node, self._data, self._renderer = node, data, renderer
        self._overlays: list[Image] = []
        self._subscription = node.create_subscription(
            Image, "tokag/overlay", self._overlays.append, 1
        )
        self._frames: list[np.ndarray] = []
        self._next_time_s = 0.0

    def record_frame(self) -> None:
        """Add a frame if one is due. The animation starts at the first overlay."""
        if self._data.time < self._next_time_s:
            return
        self._next_time_s = self._data.time + _FRAME_PERIOD_S - self._data.model.opt.timestep
        rclpy.spin_once(self._node, timeout_sec=0.05)
        if self._overlays:
            panels = self._renderer.render_camera("observer")[0], decode_color(self._overlays[-1])
            panels = [
                cv2.resize(rgb, _PANEL_SIZE_PX, interpolation=cv2.INTER_AREA) for rgb in panels
            ]
            self._frames.append(np.hstack(panels))

    def save(self, path: Path, command: str) -> None:
        self._node.destroy_subscription(self._subscription)
        images = []
        for rgb in self._frames:
            rgb[-28:, : _PANEL_SIZE_PX[0]] //= 3
            origin_px = (8, _PANEL_SIZE_PX[1] - 9)
            font = cv2.FONT_HERSHEY_SIMPLEX
            cv2.putText(
                rgb, f"simulation: {command}", origin_px, font, 0.55, (255,) * 3, 1, cv2.LINE_AA
            )
            images.append(PIL.Image.fromarray(rgb))
        duration_ms = round(1000 * _FRAME_PERIOD_S / _PLAYBACK_SPEED)
        images[0].save(path, save_all=True, append_images=images[1:], duration=duration_ms, loop=0)

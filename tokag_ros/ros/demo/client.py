"""Starts the node, publishes the sample as its camera, and calls its service and its action."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from numpy.typing import ArrayLike, NDArray
from rclpy.action import ActionClient
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from tokag_ros.action import TrackAffordance
from tokag_ros.arrays import FloatArray
from tokag_ros.grounding import ModelError
from tokag_ros.msg import Affordance
from tokag_ros.ros.camera.frames import Stream, to_nanoseconds
from tokag_ros.ros.conversions.decoding import decode_color
from tokag_ros.ros.conversions.messages import parse_affordance
from tokag_ros.ros.demo.sample import build_sample_messages, compute_camera_rotation
from tokag_ros.srv import GroundAffordance

FRAME_PERIOD_S = 0.1
_TRACKED_FRAME_COUNT = 40
_OVERLAY_TIMEOUT_S = 10.0
_SHUTDOWN_TIMEOUT_S = 10.0
_RETRY_INTERVAL_S = 1.0
_MAX_NO_IMAGE_ATTEMPTS = 20


@dataclass(frozen=True)
class DemoResult:
    affordance: Affordance  # the service's response
    overlays: list[NDArray[np.uint8]]  # the response's overlay, if any, then the tracked frames'
    drifts_m: list[float]  # each tracked result's distance from `affordance`; NaN without a pose


def run_demo(
    node_command: Sequence[str],
    parameters: Mapping[str, Any],
    action: str,
    object_name: str,
    discovery_timeout_s: float = 120.0,
) -> DemoResult:
    """Ground the query on the sample and, if that gives a pose, track it as the camera rotates.

    Discovery is limited to localhost and uses a private namespace, so no robot is affected.
    `discovery_timeout_s` covers the node's imports, but not the loading of its models.
    """
    namespace = f"/tokag_demo_{os.getpid()}"
    os.environ["ROS_DOMAIN_ID"] = str(1 + os.getpid() % 100)
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    # Without rclpy's signal handlers, Ctrl-C raises KeyboardInterrupt.
    rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
    try:
        with _spawn_node(node_command, namespace, parameters) as process:
            client = _DemoClient(namespace, process, discovery_timeout_s)
            affordance = client.call_service(action, object_name)
            position_m = parse_affordance(affordance).position
            drifts_m = client.track_part(action, object_name, position_m) if position_m else []
            return DemoResult(affordance, list(map(decode_color, client.overlays)), drifts_m)
    finally:
        rclpy.shutdown()


@contextlib.contextmanager
def _spawn_node(
    command: Sequence[str], namespace: str, parameters: Mapping[str, Any]
) -> Iterator[subprocess.Popen[bytes]]:
    """Run the node in a subprocess. On exit, send it SIGINT, and SIGKILL after a timeout."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        # JSON is YAML with quoted strings, so ROS does not parse a string as a number or a boolean.
        json.dump({"/**": {"ros__parameters": parameters}}, file, ensure_ascii=False)
        file.flush()
        arguments = ["--ros-args", "--params-file", file.name]
        arguments += ["--remap", f"__ns:={namespace}", "--remap", "/diagnostics:=diagnostics"]
        process = subprocess.Popen([*command, *arguments], stdout=sys.stderr)
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SHUTDOWN_TIMEOUT_S)
            process.kill()
            process.wait()


class _DemoClient:
    """A ROS node that is both the camera and the client of the node in `process`."""

    def __init__(
        self, namespace: str, process: subprocess.Popen[bytes], discovery_timeout_s: float
    ) -> None:
        self._process, self._discovery_timeout_s = process, discovery_timeout_s
        self.overlays: list[Image] = []
        self._feedback: list[Affordance] = []
        self._rotations_by_stamp_ns: dict[int, FloatArray] = {}
        self._has_diagnostic_error = self._has_models = False
        self._node = node = rclpy.create_node("demo", namespace=namespace)
        self._service_client = node.create_client(GroundAffordance, "tokag/ground_affordance")
        self._action_client = ActionClient(node, TrackAffordance, "tokag/track_affordance")
        node.create_subscription(Image, "tokag/overlay", self.overlays.append, _TRACKED_FRAME_COUNT)
        node.create_subscription(DiagnosticArray, "diagnostics", self._on_diagnostics, 1)
        self._publishers = [
            node.create_publisher(type(message), stream.value, 1)
            for stream, message in zip(Stream, build_sample_messages(Header()), strict=True)
        ]
        node.create_timer(FRAME_PERIOD_S, self._publish_frame)

    def call_service(self, action: str, object_name: str) -> Affordance:
        """Return the service's response, once the node has its models and an image."""
        if not self._spin_until(self._service_client.service_is_ready, self._discovery_timeout_s):
            raise TimeoutError(_describe_discovery_failure(self._discovery_timeout_s))
        # The node would log each earlier call as a refusal.
        self._spin_until(lambda: self._has_models or self._has_diagnostic_error)
        request = GroundAffordance.Request(action=action, object=object_name)
        no_image_count = 0
        while no_image_count < _MAX_NO_IMAGE_ATTEMPTS:
            # The first wait also lets the node discover the subscriber that its overlay needs.
            self._spin_until(lambda: False, _RETRY_INTERVAL_S)
            self.overlays.clear()
            future = self._service_client.call_async(request)
            self._spin_until(future.done)
            affordance: Affordance = future.result().affordance
            if affordance.status in (Affordance.NO_IMAGE, Affordance.STALE_IMAGE):
                no_image_count += 1
            elif affordance.status != Affordance.NOT_READY:
                break
            elif self._has_diagnostic_error:
                raise ModelError(affordance.message)
        timeout_s = _OVERLAY_TIMEOUT_S if affordance.regions else _RETRY_INTERVAL_S
        self._spin_until(lambda: bool(self.overlays), timeout_s)
        return affordance

    def track_part(self, action: str, object_name: str, reference_m: ArrayLike) -> list[float]:
        """Run a tracking goal, and return each result's distance in metres from `reference_m` [3].

        `reference_m` is in the unrotated camera's frame. A result without a position gives NaN.
        """
        self._spin_until(self._action_client.server_is_ready, self._discovery_timeout_s)
        goal = TrackAffordance.Goal(
            action=action, object=object_name, max_results=_TRACKED_FRAME_COUNT
        )
        goal_future = self._action_client.send_goal_async(
            goal, lambda message: self._feedback.append(message.feedback.affordance)
        )
        self._spin_until(goal_future.done)
        self._spin_until(goal_future.result().get_result_async().done)
        drifts_m = []
        for affordance in self._feedback:
            rotation = self._rotations_by_stamp_ns.get(
                to_nanoseconds(affordance.header.stamp), np.eye(3)
            )
            position_m = parse_affordance(affordance).position or np.full(3, np.nan)
            drifts_m.append(float(np.linalg.norm(rotation @ position_m - reference_m)))
        return drifts_m

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        """Record whether the models are loaded, which gives them a device, or failed to load."""
        self._has_models = any(status.hardware_id for status in message.status)
        levels = [status.level for status in message.status]
        self._has_diagnostic_error = DiagnosticStatus.ERROR in levels

    def _publish_frame(self) -> None:
        """Publish the sample. The rotation advances with each tracking result, not with time."""
        stamp = self._node.get_clock().now().to_msg()
        phase = len(self._feedback) / _TRACKED_FRAME_COUNT
        self._rotations_by_stamp_ns[to_nanoseconds(stamp)] = compute_camera_rotation(phase)
        messages = build_sample_messages(
            Header(stamp=stamp, frame_id="camera_optical_frame"), phase
        )
        for publisher, message in zip(self._publishers, messages, strict=True):
            publisher.publish(message)

    def _spin_until(self, condition: Callable[[], bool], timeout_s: float = math.inf) -> bool:
        """Return whether `condition` became true within `timeout_s`."""
        deadline_s = time.monotonic() + timeout_s
        while not condition() and time.monotonic() < deadline_s:
            if (exit_code := self._process.poll()) is not None:
                raise ChildProcessError(f"The node exited with code {exit_code}; see its log.")
            rclpy.spin_once(self._node, timeout_sec=0.1)
        return condition()


def _describe_discovery_failure(timeout_s: float) -> str:
    """Return why two processes on one machine do not discover each other under this middleware."""
    rmw_name = rclpy.get_rmw_implementation_identifier()
    advice = "Check that loopback networking is not blocked."
    if "zenoh" in rmw_name:
        advice = (
            "Zenoh nodes discover each other only through a router, so start one with "
            "`ros2 run rmw_zenoh_cpp rmw_zenohd`, or set RMW_IMPLEMENTATION=rmw_fastrtps_cpp."
        )
    return f"The node's service was not discovered in {timeout_s:g} s with {rmw_name}. {advice}"

"""Blocking calls of a running node's services and of its tracking action, for tasks.py."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import rclpy
from builtin_interfaces.msg import Time
from rclpy.action import ActionClient
from rclpy.node import Node
from tokag_ros.action import TrackAffordance
from tokag_ros.srv import DetectObjects, FindPlacement, GraspAffordance


class Connection:
    """A refusal is returned like any response. A wait raises TimeoutError after `timeout_s`."""

    def __init__(self, node: Node, timeout_s: float = 600.0) -> None:
        self._node, self._timeout_s = node, timeout_s
        self._clients = {
            GraspAffordance: node.create_client(GraspAffordance, "tokag/grasp_affordance"),
            DetectObjects: node.create_client(DetectObjects, "tokag/detect_objects"),
            FindPlacement: node.create_client(FindPlacement, "tokag/find_placement"),
        }
        self._action_client = ActionClient(node, TrackAffordance, "tokag/track_affordance")
        self._feedback = TrackAffordance.Feedback()

    def call_service(self, service_type: Any, stamp: Time, **fields: Any) -> Any:
        """Return the response for the image at `stamp`, or for a later one."""
        client = self._clients[service_type]
        self.spin_until(client.service_is_ready)
        request = service_type.Request(not_before=stamp, **fields)
        return self.wait_for_result(client.call_async(request))

    @contextlib.contextmanager
    def track_part(self, stamp: Time, **fields: Any) -> Iterator[TrackAffordance.Feedback]:
        """Run a goal from the image at `stamp` on, and yield its first feedback."""
        self.spin_until(self._action_client.server_is_ready)
        goal = TrackAffordance.Goal(not_before=stamp, **fields)
        future = self._action_client.send_goal_async(goal, self._store_feedback)
        goal_handle = self.wait_for_result(future)
        try:
            yield self.wait_for_feedback(stamp)
        finally:
            self.wait_for_result(goal_handle.cancel_goal_async())

    def wait_for_feedback(self, stamp: Time) -> TrackAffordance.Feedback:
        """Return the running goal's feedback for the image at `stamp`, or for a later one."""

        def is_received() -> bool:
            received = self._feedback.affordance.header.stamp
            return (received.sec, received.nanosec) >= (stamp.sec, stamp.nanosec)

        self.spin_until(is_received)
        return self._feedback

    def spin_until(self, condition: Callable[[], bool]) -> None:
        deadline_s = time.monotonic() + self._timeout_s
        while not condition():
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"The node did not respond within {self._timeout_s:g} s.")
            rclpy.spin_once(self._node, timeout_sec=0.1)

    def _store_feedback(self, message: Any) -> None:
        self._feedback = message.feedback

    def wait_for_result(self, future: Any) -> Any:
        self.spin_until(future.done)
        return future.result()

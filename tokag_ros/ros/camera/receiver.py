"""Receives serialized messages on a dedicated thread, bypassing the executor.

An rclpy executor rebuilds its wait set from all of the node's entities for each message, which
costs a tenth of a core with a 30 Hz camera. This thread uses a wait set of the camera's
subscriptions only, in the manner of `rclpy.wait_for_message`.
"""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from typing import Any

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.guard_condition import GuardCondition
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.subscription import Subscription


class _DisabledCallbackGroup(ReentrantCallbackGroup):
    """Keeps subscriptions and their QoS events out of the executor's wait set.

    With Fast DDS, each message also wakes a thread that waits for the QoS events.
    """

    def can_execute(self, entity: Any) -> bool:
        return False


class MessageReceiver:
    """Runs raw subscriptions' callbacks on its own thread.

    Both public methods join that thread, so the caller must not hold a lock that a callback takes.
    """

    def __init__(self, node: Node) -> None:
        self._node, self._callback_group = node, _DisabledCallbackGroup()
        self._subscriptions: list[Subscription] = []
        self._stop_guard = GuardCondition(None, None, context=node.context)
        self._thread: threading.Thread | None = None

    def create_subscription(
        self, message_type: Any, topic: str, callback: Callable[[bytes], None], qos: QoSProfile
    ) -> Subscription:
        subscription = self._node.create_subscription(
            message_type, topic, callback, qos, callback_group=self._callback_group, raw=True
        )
        self._replace_subscriptions([*self._subscriptions, subscription])
        return subscription

    def remove_subscription(self, subscription: Subscription) -> None:
        """Destroy `subscription`. Its callback does not run after this returns."""
        remaining = [other for other in self._subscriptions if other is not subscription]
        self._replace_subscriptions(remaining)
        self._node.destroy_subscription(subscription)

    def _replace_subscriptions(self, subscriptions: list[Subscription]) -> None:
        if self._thread is not None:
            self._stop_guard.trigger()
            self._thread.join()
        self._subscriptions, self._thread = subscriptions, None
        if subscriptions:
            self._thread = threading.Thread(target=self._run_loop, name="camera", daemon=True)
            self._thread.start()

    def _run_loop(self) -> None:
        # Subscriptions, guard conditions, timers, clients, services and events.
        entity_counts = len(self._subscriptions), 1, 0, 0, 0, 0
        wait_set = rclpy_implementation.WaitSet(*entity_counts, self._node.context.handle)
        while True:
            wait_set.clear_entities()
            wait_set.add_guard_condition(self._stop_guard.handle)
            for subscription in self._subscriptions:
                wait_set.add_subscription(subscription.handle)
            wait_set.wait(-1)  # no timeout
            if wait_set.get_ready_entities("guard_condition"):
                return
            ready_pointers = wait_set.get_ready_entities("subscription")
            for subscription in self._subscriptions:
                if subscription.handle.pointer in ready_pointers:
                    self._dispatch_message(subscription)

    def _dispatch_message(self, subscription: Subscription) -> None:
        try:
            if data_and_info := subscription.handle.take_message(subscription.msg_type, True):
                subscription.callback(data_and_info[0])
        except Exception:  # an invalid message must not terminate the thread
            self._node.get_logger().error(traceback.format_exc(), throttle_duration_sec=1.0)

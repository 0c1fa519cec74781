"""Publishes the node's output topics, and its status on /diagnostics."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node
from sensor_msgs.msg import Image

from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.result import Result
from tokag_ros.core.settings import NodeSettings
from tokag_ros.grounding import Grounder
from tokag_ros.msg import Affordance, Scene
from tokag_ros.ros.camera.subscriptions import CameraInput
from tokag_ros.ros.conversions.entries import format_request
from tokag_ros.ros.conversions.outputs import OUTPUT_TYPES, build_output_messages
from tokag_ros.ros.processing import Reply

_QUEUE_DEPTH = 5
_MAX_LOGGED_QUERY_LENGTH = 200  # characters; a refused request may have any length
# An absent object is a valid result, and the lifecycle state already reports NOT_READY.
_NON_ERROR_STATUSES = (
    Status.OK,
    Status.OBJECT_NOT_FOUND,
    Status.PART_NOT_FOUND,
    Status.LOST,
    Status.PREDICTED,
    Status.NOT_READY,
)


class OutputPublishers:
    """The output topics. They are volatile, so that a late subscriber never gets an old pose."""

    def __init__(self, node: Node) -> None:
        self._logger = node.get_logger()
        self._publishers = {
            topic: node.create_publisher(message_type, f"~/{topic}", _QUEUE_DEPTH)
            for topic, message_type in OUTPUT_TYPES.items()
        }

    def publish_reply(self, reply: Reply, result_message: Affordance | Scene) -> None:
        """Build and publish the messages of the topics that have a subscriber."""
        subscribed_topics = [
            topic
            for topic, publisher in self._publishers.items()
            if publisher.get_subscription_count()
        ]
        messages = build_output_messages(reply, result_message, subscribed_topics)
        for topic, message in messages.items():
            self._publishers[topic].publish(message)
        if "requests" in subscribed_topics and "records" not in subscribed_topics:
            self._logger.warning(
                "~/requests has a subscriber and ~/records has none. Record ~/records, which is "
                "the only topic that has every request with its complete result.",
                once=True,
            )

    def publish_overlay(self, overlay: Image) -> None:
        self._publishers["overlay"].publish(overlay)


class DiagnosticsPublisher:
    """Reports the state of the camera and the models, and the last latency and error.

    `get_grounder` returns the loaded grounder, or raises a StatusError.
    """

    def __init__(
        self, node: Node, camera: CameraInput, get_grounder: Callable[[], Grounder]
    ) -> None:
        self._node, self._camera, self._get_grounder = node, camera, get_grounder
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._last_report_s, self._last_image_count = time.monotonic(), 0
        self._latency_text = self._last_error_text = ""
        self._has_inference_failed = False
        # By the id of each live request, so that equal ones differ.
        self._last_outcomes: dict[int, str] = {}

    def record_reply(self, reply: Reply, latency_s: float) -> None:
        """Update the reported values, and log `reply` if it is a refusal."""
        result = reply.result
        has_run_models = result.timings and not reply.is_followed
        if has_run_models:
            self._latency_text = f"{latency_s:.3f}"
        if has_run_models or result.status is Status.INFERENCE_FAILED:
            self._has_inference_failed = result.status is Status.INFERENCE_FAILED
        if result.status not in _NON_ERROR_STATUSES:
            self._last_error_text = f"{result.status.name}: {result.message}"
        self._log_failure(reply)

    def _log_failure(self, reply: Reply) -> None:
        """Log a refusal with its cause. A goal's replies are logged when the outcome changes."""
        request, result = reply.request, reply.result
        assert request is not None
        why_no_grasp = result.why_no_grasp if isinstance(result, Result) else ""
        outcome = f"{result.status.name} without a grasp" if why_no_grasp else result.status.name
        if id(request) not in self._last_outcomes:
            weakref.finalize(request, self._last_outcomes.pop, id(request), None)
        if outcome not in (Status.OK.name, self._last_outcomes.get(id(request))):
            query = format_request(request)[:_MAX_LOGGED_QUERY_LENGTH]
            self._node.get_logger().warning(
                f"{query!r}: {outcome}: {why_no_grasp or result.message}"
            )
        self._last_outcomes[id(request)] = outcome

    def publish_status(
        self, lifecycle_state: str, settings: NodeSettings, load_error: StatusError | None
    ) -> None:
        """Publish a report if there is a subscriber. The frame rate is since the previous call."""
        now_s, image_count = time.monotonic(), self._camera.image_count
        frame_rate_hz = (image_count - self._last_image_count) / (now_s - self._last_report_s)
        self._last_report_s, self._last_image_count = now_s, image_count
        if not self._publisher.get_subscription_count():
            return
        image_age_s, device, warning = self._camera.get_image_age_s(), "", ""
        try:
            grounder = self._get_grounder()
            device, warning = grounder.device, grounder.warning
            level, message = self._check_health(lifecycle_state, settings)
        except StatusError as error:
            level = DiagnosticStatus.ERROR if load_error else DiagnosticStatus.WARN
            message = error.message
        if warning and level == DiagnosticStatus.OK:
            level, message = DiagnosticStatus.WARN, warning
        elif warning:
            message = f"{message}. Also: {warning}"
        values = {
            "state": lifecycle_state,
            "device": device,
            "frame_rate_hz": f"{frame_rate_hz:.1f}",
            "frame_age_s": "" if image_age_s is None else f"{image_age_s:.3f}",
            "latency_s": self._latency_text,
            "last_error": load_error.message if load_error else self._last_error_text,
        }
        status = DiagnosticStatus(
            level=level,
            name=f"{self._node.get_fully_qualified_name().lstrip('/')}: affordance",
            message=message,
            hardware_id=device,
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )
        report = DiagnosticArray(status=[status])
        report.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(report)

    def _check_health(self, lifecycle_state: str, settings: NodeSettings) -> tuple[bytes, str]:
        """Return a diagnostic level and message. Raises a StatusError for unusable camera input."""
        if lifecycle_state != "active":
            return DiagnosticStatus.WARN, f"the node is {lifecycle_state}"
        if self._has_inference_failed:
            return DiagnosticStatus.ERROR, "the last inference failed"
        self._camera.check_input(settings)
        if settings.max_frame_age and not self._node.get_clock().now().nanoseconds:
            message = "use_sim_time is set without /clock, so max_frame_age has no effect"
            return DiagnosticStatus.WARN, message
        return DiagnosticStatus.OK, "ready"

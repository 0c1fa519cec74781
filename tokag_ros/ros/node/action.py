"""The TrackAffordance action server: goal admission, feedback, and detection of dead clients."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any

from rclpy.action import ActionServer, CancelResponse
from rclpy.node import Node
from rclpy.task import Future

from tokag_ros.action import TrackAffordance
from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.result import Result
from tokag_ros.msg import Affordance
from tokag_ros.ros.conversions.messages import (
    build_articulation_messages,
    build_grasp_messages,
    fill_response,
)
from tokag_ros.ros.node.scheduler import REQUEST_QOS, RequestLimiter, RequestProcessor
from tokag_ros.ros.node.tracking_loop import TrackingLoop
from tokag_ros.ros.processing import AffordanceRequest, Reply

_ACTION_NAME = "~/track_affordance"
_QUEUE_NAME = "tracking goals"
_ABANDONED_TEXT = "the goal was aborted, because its client seems to have disconnected"
# The maximum time from a goal's arrival until its client's subscription is in the ROS graph.
_CLIENT_DISCOVERY_TIMEOUT_S = 2.0


class _ClientMonitor:
    """Estimates whether a goal's client has disconnected.

    ROS does not identify a goal's client. Every client subscribes to the feedback topic, so the
    candidates are that topic's subscribers at about the time of the goal, by endpoint GID.
    """

    def __init__(self, subscriber_gids: Set[bytes]) -> None:
        self._candidate_gids, self._start_s = set(subscriber_gids), time.monotonic()
        # The fraction of the candidates that have left the graph. At 1, the client is among them.
        self.disconnected_fraction = 0.0

    def update_subscribers(self, subscriber_gids: Set[bytes]) -> None:
        is_discovery_over = time.monotonic() - self._start_s > _CLIENT_DISCOVERY_TIMEOUT_S
        if not is_discovery_over or not self._candidate_gids:
            self._candidate_gids |= subscriber_gids
        if is_discovery_over and self._candidate_gids:
            disconnected_gids = self._candidate_gids - subscriber_gids
            self.disconnected_fraction = len(disconnected_gids) / len(self._candidate_gids)


@dataclass(eq=False)
class _Goal:
    handle: Any
    client: _ClientMonitor
    result: Any  # TrackAffordance.Result, updated with each feedback message
    is_abandoned: bool = False
    completion: Future = field(default_factory=Future)


class TrackActionServer:
    """Runs each goal until it has `max_results`, is cancelled, or its client disconnects."""

    def __init__(self, node: Node, limiter: RequestLimiter, processor: RequestProcessor) -> None:
        self._node, self._limiter, self._processor = node, limiter, processor
        self._feedback_topic = node.resolve_topic_name(f"{_ACTION_NAME}/_action/feedback")
        self._goals: list[_Goal] = []
        self._server = ActionServer(
            node,
            TrackAffordance,
            _ACTION_NAME,
            self._execute_goal,
            callback_group=limiter.callback_group,
            cancel_callback=lambda _: CancelResponse.ACCEPT,
            goal_service_qos_profile=REQUEST_QOS,
            result_service_qos_profile=REQUEST_QOS,
        )

    def check_clients(self) -> None:
        """Mark the goals of disconnected clients as abandoned, which aborts them."""
        subscriber_gids = self._get_subscriber_gids() if self._goals else set()
        for goal in self._goals:
            goal.client.update_subscribers(subscriber_gids)
            goal.is_abandoned |= goal.client.disconnected_fraction == 1

    def _get_subscriber_gids(self) -> set[bytes]:
        endpoints = self._node.get_subscriptions_info_by_topic(self._feedback_topic)
        return {bytes(endpoint.endpoint_gid) for endpoint in endpoints}

    async def _execute_goal(self, handle: Any) -> Any:
        request = AffordanceRequest.from_grasp_message(handle.request, handle.request.grasp_count)
        result = TrackAffordance.Result(message="cancelled before the first result")
        goal = _Goal(handle, _ClientMonitor(self._get_subscriber_gids()), result)
        self._goals.append(goal)
        try:
            request.validate_query()
            await self._preempt_goal_if_full()
            await self._limiter.run_request(_QUEUE_NAME, self._stream_feedback, goal, request)
        except StatusError as error:
            if not handle.is_cancel_requested:
                handle.abort()
                cause = StatusError(Status.BUSY, _ABANDONED_TEXT) if goal.is_abandoned else error
                return _fill_feedback(result, *self._processor.report_error(request, cause))
        finally:
            self._goals.remove(goal)
            goal.completion.set_result(True)
        if handle.is_cancel_requested:
            handle.canceled()
        else:
            handle.succeed()
        return result

    async def _preempt_goal_if_full(self) -> None:
        """If the queue is full, abort the goal whose client is most likely to have disconnected."""
        candidates = [
            goal
            for goal in self._goals
            if goal.client.disconnected_fraction and not goal.is_abandoned
        ]
        if candidates and self._limiter.is_queue_full(_QUEUE_NAME):
            goal = max(candidates, key=lambda goal: goal.client.disconnected_fraction)
            goal.is_abandoned = True
            await goal.completion

    def _stream_feedback(
        self, goal: _Goal, request: AffordanceRequest, is_node_inactive: Callable[[], bool]
    ) -> None:
        """Publish a feedback message for each result. Runs on the goal's request thread."""

        def is_cancelled() -> bool:
            return (
                goal.handle.is_cancel_requested
                or goal.is_abandoned
                # `is_cancel_requested` resets when the goal ends, while a model may still run.
                or goal.completion.done()
                or is_node_inactive()
            )

        loop = TrackingLoop(self._processor, request, is_cancelled)
        with contextlib.closing(loop.generate_results()) as results:
            for affordance, reply in results:
                if affordance.status == Status.INVALID_REQUEST:  # it would recur for every frame
                    raise StatusError(Status.INVALID_REQUEST, affordance.message)
                feedback = _fill_feedback(TrackAffordance.Feedback(), affordance, reply)
                goal.handle.publish_feedback(feedback)
                for name in feedback.get_fields_and_field_types():
                    setattr(goal.result, name, getattr(feedback, name))
                goal.result.result_count += 1
                if goal.result.result_count == goal.handle.request.max_results:
                    return


def _fill_feedback(message: Any, affordance: Affordance, reply: Reply) -> Any:
    """Set the fields that the action's feedback and result share, and return `message`."""
    assert isinstance(reply.result, Result)
    message.pose_age, message.why_no_grasp = reply.result.pose_age_s, reply.result.why_no_grasp
    message.grasps = build_grasp_messages(reply.result.grasps, reply)
    message.articulation = build_articulation_messages(reply)
    return fill_response(message, affordance)

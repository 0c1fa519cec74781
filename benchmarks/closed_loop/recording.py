"""A connection that logs the node's responses, each with the stage at which it failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from builtin_interfaces.msg import Time
from connection import Connection
from pick_and_place import get_position_m
from tokag_ros.srv import DetectObjects, FindPlacement, GraspAffordance

from benchmarks.closed_loop.episodes import Failure
from tokag_ros.core.errors import Status

# In the order of the pipeline. "reach" is a valid response that the arm does not execute.
_STAGES = ("detection", "part", "depth", "grasp", "articulation", "reach", "tracking", "placement")
_STAGES_BY_STATUS = {
    Status.INVALID_REQUEST: "detection",  # a phrase that does not parse
    Status.OBJECT_NOT_FOUND: "detection",
    Status.PART_NOT_FOUND: "part",
    Status.NO_DEPTH: "depth",
}


class RecordingConnection(Connection):
    def start_episode(self, check_position: Callable[[np.ndarray], Failure | None]) -> None:
        """Clear the log. `check_position` labels a position, and the client never sees that."""
        self._check_position = check_position
        self.responses: list[dict[str, Any]] = []

    def call_service(self, service_type: Any, stamp: Time, **fields: Any) -> Any:
        response = super().call_service(service_type, stamp, **fields)
        result = response.scene if service_type is DetectObjects else response.affordance
        stage, message = _get_error_stage(result), response.message
        if service_type is GraspAffordance:
            stage, message = self._classify_grasps(response, fields["action"], message)
        elif service_type is FindPlacement and stage not in (None, "detection"):
            stage = "placement"
        elif service_type is FindPlacement and not stage:  # This supersedes its earlier refusals.
            self.responses = [item for item in self.responses if item["stage"] != "placement"]
        elif service_type is DetectObjects and not stage and "names" not in fields:
            reasons = [item.why_no_grasp or "has grasps" for item in result.objects]
            stage, message = "grasp" if reasons else "detection", " | ".join(reasons)
        self._record_result(result, stage, message)
        return response

    def wait_for_feedback(self, stamp: Time) -> Any:
        feedback = super().wait_for_feedback(stamp)
        result, message = feedback.affordance, feedback.message or feedback.why_no_grasp
        if self._is_tracking:
            self._record_result(result, "tracking", "has grasps" if feedback.grasps else message)
        else:
            self._record_result(result, *self._classify_grasps(feedback, result.action, message))
        self._is_tracking = True
        return feedback

    def track_part(self, stamp: Time, **fields: Any) -> Any:
        self._is_tracking = False
        return super().track_part(stamp, **fields)

    def _classify_grasps(self, response: Any, action: str, message: str) -> tuple[str, str]:
        if stage := _get_error_stage(response.affordance):
            return stage, message
        if failure := self._check_position(get_position_m(response.affordance.pose)):
            return failure.stage, f"{failure.reason}. {message}"
        if not response.grasps:
            return "grasp", message
        if action == "open" and all(joint.why_unknown for joint in response.articulation):
            return "articulation", "".join(joint.why_unknown for joint in response.articulation)
        return "reach", "has grasps"

    def _record_result(self, result: Any, stage: str | None, message: str) -> None:
        entry = {"status": Status(result.status).name, "stage": stage, "message": message}
        if not (stage == "tracking" and self.responses[-1] == entry):
            self.responses.append(entry)

    def find_furthest_failure(self) -> Failure:
        """Return the failure of the response that got furthest in the pipeline."""
        failed = [response for response in self.responses if response["stage"]]
        response = max(reversed(failed), key=lambda item: _STAGES.index(item["stage"]))
        return Failure(response["stage"], response["message"])


def _get_error_stage(result: Any) -> str | None:
    """Raises RuntimeError for a status that shows a fault of the setup, such as NO_IMAGE."""
    status = Status(result.status)
    if status is not Status.OK and status not in _STAGES_BY_STATUS:
        raise RuntimeError(f"The node responded with {status.name}: {result.message}")
    return _STAGES_BY_STATUS.get(status)

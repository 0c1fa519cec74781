"""The `tokag` lifecycle node, and the main loop of its process."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import cv2
import rclpy
from lifecycle_msgs.srv import ChangeState
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.signals import SignalHandlerOptions

from tokag_ros.core.errors import SettingError, StatusError
from tokag_ros.core.settings import PRESET_DIRECTORY, NodeSettings
from tokag_ros.grounding import Grounder, ModelError
from tokag_ros.ros.camera.clock import ClockEpoch
from tokag_ros.ros.camera.subscriptions import CameraInput
from tokag_ros.ros.node.action import TrackActionServer
from tokag_ros.ros.node.click_teaching import ClickSubscriber
from tokag_ros.ros.node.parameters import NodeParameters
from tokag_ros.ros.node.publishers import DiagnosticsPublisher, OutputPublishers
from tokag_ros.ros.node.scheduler import ModelWorker, RequestLimiter, RequestProcessor
from tokag_ros.ros.node.services import ServiceServers
from tokag_ros.ros.transforms import SubscribedTransforms

_GRAPH_POLL_PERIOD_S = 0.2
_DIAGNOSTICS_PERIOD_S = 1.0
_RESPONSE_DELIVERY_S = 0.3  # the delay between the last request's end and the process's exit
_SHUTDOWN_TIMEOUT_S = 3.0  # launch sends SIGTERM 5 s after SIGINT
# The environment variable that selects the XML profile, by Fast DDS's major version.
_PROFILE_VARIABLES = {2: "FASTRTPS_DEFAULT_PROFILES_FILE", 3: "FASTDDS_DEFAULT_PROFILES_FILE"}
_KILTED_RCLPY_VERSION = 9  # Kilted is the first distro with Fast DDS 3


class TokagNode(LifecycleNode):
    """Loads the models and subscribes to the camera when configured; serves requests when active.

    The services and the action exist in every state, so that a client always gets a response.
    """

    def __init__(self) -> None:
        super().__init__(
            "tokag",
            allow_undeclared_parameters=True,
            automatically_declare_parameters_from_overrides=True,
        )
        self.state = "unconfigured"
        self._activate_when_loaded = False
        self._models = ModelWorker()
        self.parameters = NodeParameters(self, self._check_settings)
        clock_epoch = ClockEpoch()
        transforms = SubscribedTransforms(self, clock_epoch)
        self._camera = CameraInput(self, clock_epoch)
        self._diagnostics = DiagnosticsPublisher(self, self._camera, self._models.get_grounder)
        processor = RequestProcessor(
            self.parameters,
            self._camera,
            transforms,
            self._models,
            OutputPublishers(self),
            self._diagnostics,
            self.get_logger(),
        )
        self.limiter = RequestLimiter(self, self.parameters, self._models)
        self._service_servers = ServiceServers(self, self.limiter, processor)
        self._clicks = ClickSubscriber(self, self.limiter, processor, self._service_servers)
        self._action_server = TrackActionServer(self, self.limiter, processor)
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)  # runs while sim time is paused
        self.create_timer(_GRAPH_POLL_PERIOD_S, self._poll_graph, clock=steady_clock)
        self.create_timer(_DIAGNOSTICS_PERIOD_S, self._publish_diagnostics, clock=steady_clock)
        for service in self.services:
            if service.srv_type is ChangeState:
                service.callback = functools.partial(self._handle_change_state, service.callback)

    def configure_and_activate(self) -> None:
        """Configure now, and activate when the models are loaded. The node needs an executor."""
        self._activate_when_loaded = True
        self.trigger_configure()

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        settings = self.parameters.settings
        self.get_logger().info(f"loading preset {settings.preset}: {settings.vlm}")
        self._models.load_models(settings).add_done_callback(
            lambda future: self.executor.create_task(self._on_models_loaded, future)
        )
        self._camera.update_subscriptions(settings)
        return self._enter_state("inactive")

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        if load_error := self._models.load_error:
            self.get_logger().error(load_error.message)
            return TransitionCallbackReturn.FAILURE
        self._activate_when_loaded = False
        self.limiter.open()
        return self._enter_state("active")

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        self.limiter.close()
        return self._enter_state("inactive")

    def on_cleanup(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._release_resources("unconfigured")

    def on_error(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._release_resources("unconfigured")

    def on_shutdown(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._release_resources("finalized")

    def _release_resources(self, next_state: str) -> TransitionCallbackReturn:
        self._activate_when_loaded = False
        self.limiter.close()
        self._camera.close()
        self._models.release_models()
        return self._enter_state(next_state)

    def _enter_state(self, state: str) -> TransitionCallbackReturn:
        self.state = state
        self.parameters.is_configured = state in ("inactive", "active")
        return TransitionCallbackReturn.SUCCESS

    def _on_models_loaded(self, future: Future[Grounder]) -> None:
        if future.cancelled():
            return
        if error := future.exception():
            if not isinstance(error, ModelError | SettingError):  # these state cause and remedy
                self.get_logger().error("".join(traceback.format_exception(error)))
            self.get_logger().error(str(self._models.load_error or error))
            return
        grounder = future.result()
        if grounder.warning:
            self.get_logger().warning(grounder.warning)
        if self._activate_when_loaded:
            self.trigger_activate()
        self.get_logger().info(f"ready: {grounder.description}")

    def _check_settings(self, settings: NodeSettings) -> None:
        """Raise SettingError for a value, such as a layer index, that the loaded models reject."""
        with contextlib.suppress(StatusError):  # no models are loaded
            self._models.get_grounder().with_settings(settings)

    def _poll_graph(self) -> None:
        self._action_server.check_clients()
        if self.parameters.is_configured:
            self._camera.update_subscriptions(self.parameters.settings)

    def _publish_diagnostics(self) -> None:
        settings = self.parameters.settings
        self._diagnostics.publish_status(self.state, settings, self._models.load_error)

    def _handle_change_state(
        self, rclpy_callback: Callable[..., Any], request: Any, response: Any
    ) -> Any:
        """Respond with failure to an invalid transition, for which rclpy raises instead."""
        try:
            return rclpy_callback(request, response)
        except RuntimeError:
            self.get_logger().warning(f"the requested transition is invalid in state {self.state}")
            return ChangeState.Response(success=False)


def run_node(argv: Sequence[str]) -> None:
    """Run the node until SIGINT or SIGTERM, then respond to every request in flight."""
    # rclpy's own handlers would shut the context down before those responses are sent.
    received_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda number, _: received_signals.append(number))
    cv2.setNumThreads(1)  # the images are small, and idle OpenCV threads compete with the models
    sys.setswitchinterval(0.001)  # by default, each tracker call may wait 5 ms for the GIL
    select_fast_dds_profile()
    rclpy.init(args=list(argv), signal_handler_options=SignalHandlerOptions.NO)
    try:
        node = TokagNode()
        # MultiThreadedExecutor uses a whole core with a 30 Hz camera.
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        if node.parameters.settings.autostart:
            node.configure_and_activate()
        while not received_signals:
            _spin_once(executor, node)  # returns at each timer event, so signals are handled
        if node.state != "finalized":
            node.trigger_shutdown()
        _finish_requests(executor, node)
        node.destroy_node()
    finally:
        rclpy.shutdown()


def select_fast_dds_profile() -> None:
    """Select the node's Fast DDS profile, unless the user has one. Call it before `rclpy.init`.

    In Fast DDS 2.6 to 3.6, StatefulReader frees a partly received sample that a GAP submessage
    covers, but leaves it in the DataReader's history, and the next `take` then never returns. The
    profile removes the two ways in which a client comes to hold such a sample:

    - The default shared-memory segment of 512 kB is smaller than a response with images, so the
      writer overwrites fragments before they are read. The profile's segment has 32 MB.
    - A writer pushes samples to a killed client's port until its lease expires. The next process
      reuses that port, receives fragments before the writer has matched it, and gets a GAP on
      matching. In pull mode, a writer sends a sample only to the readers that request it.
    """
    if any(map(os.environ.get, [*_PROFILE_VARIABLES.values(), "FASTDDS_BUILTIN_TRANSPORTS"])):
        return
    rclpy_version = int(importlib.metadata.version("rclpy").partition(".")[0])
    version = 3 if rclpy_version >= _KILTED_RCLPY_VERSION else 2
    os.environ[_PROFILE_VARIABLES[version]] = str(PRESET_DIRECTORY / f"fastdds{version}_node.xml")


def _finish_requests(executor: SingleThreadedExecutor, node: TokagNode) -> None:
    """Spin until the node has been idle for `_RESPONSE_DELIVERY_S`, or the shutdown times out."""
    last_busy_s = time.monotonic()
    deadline_s = last_busy_s + _SHUTDOWN_TIMEOUT_S
    while time.monotonic() < min(last_busy_s + _RESPONSE_DELIVERY_S, deadline_s):
        was_idle = node.limiter.is_idle
        _spin_once(executor, node)
        if not was_idle:
            last_busy_s = time.monotonic()


def _spin_once(executor: SingleThreadedExecutor, node: TokagNode) -> None:
    try:
        executor.spin_once()
    except Exception:  # rcl raises on a response to a dead client, and a callback may have a bug.
        node.get_logger().error(traceback.format_exc(), throttle_duration_sec=1.0)

"""Schedules requests across the node's threads.

`RequestLimiter` moves each request from the executor to a thread of its own. There,
`RequestProcessor` waits for a frame, runs inference on the `ModelWorker`, and publishes the reply.
"""

from __future__ import annotations

import concurrent.futures
import dataclasses
import gc
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import rclpy.task
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from rclpy.qos import QoSProfile

from tokag_ros.core.errors import Cancelled, Status, StatusError
from tokag_ros.core.settings import FrameSettings, NodeSettings, Settings
from tokag_ros.grounding import Grounder
from tokag_ros.msg import Affordance, Scene
from tokag_ros.ros.camera.frames import BufferedMessage, Frame, Stream
from tokag_ros.ros.camera.subscriptions import CANCEL_POLL_PERIOD_S, CameraInput
from tokag_ros.ros.camera.supplied_frame import SuppliedFrame
from tokag_ros.ros.conversions.outputs import build_result_message
from tokag_ros.ros.node.parameters import NodeParameters
from tokag_ros.ros.node.publishers import DiagnosticsPublisher, OutputPublishers
from tokag_ros.ros.processing import AffordanceRequest, FrameDecoder, Reply, Request
from tokag_ros.ros.transforms import SubscribedTransforms, TransformLookup

# DDS drops the requests that overflow its history, and their clients would never get a response.
REQUEST_QOS = QoSProfile(depth=256)
NEW_FRAME_TIMEOUT_S = 2.0  # the wait for a frame after `not_before` or after a tracking result
IN_TRANSIT_TIMEOUT_S = 0.2  # the wait for a message in transit, such as a colour image's depth
GROUNDED_IMAGE_COUNT = 16  # the number of grounded images that are kept for teach requests
_MAX_REQUEST_THREADS = 256  # This covers both queues at the maximum queue_size.

_T = TypeVar("_T")
# The signature of `processing.process_frame`.
ProcessFunction = Callable[
    [Grounder, Frame, Request, FrameSettings, TransformLookup, Callable[[], bool]], Reply
]


class ModelWorker:
    """The single thread that loads, runs and frees the models. Jobs run in FIFO order."""

    def __init__(self) -> None:
        self.tracking_loops: set[object] = set()  # Jobs leave one core free unless it is empty.
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="models")
        self._load_future: Future[Grounder] | None = None

    def load_models(self, settings: Settings) -> Future[Grounder]:
        """Start loading and warming up the models, without blocking."""
        self._load_future = self._executor.submit(_load_grounder, settings)
        return self._load_future

    def release_models(self) -> None:
        """Free the models after the jobs that are already queued, without blocking."""
        load_future, self._load_future = self._load_future, None
        if load_future is not None and not load_future.cancel():
            self._executor.submit(_release_grounder, load_future)

    @property
    def load_error(self) -> StatusError | None:
        """A NOT_READY error if loading has failed, and otherwise None."""
        future = self._load_future
        if future and future.done() and (error := future.exception()):
            return StatusError(Status.NOT_READY, f"the models could not be loaded: {error}")
        return None

    def get_grounder(self) -> Grounder:
        """Return the loaded grounder, or raise a NOT_READY StatusError."""
        future = self._load_future
        if future is None:
            raise StatusError(
                Status.NOT_READY, "the node is unconfigured; configure and activate it"
            )
        if not future.done():
            raise StatusError(Status.NOT_READY, "the models are still loading; retry later")
        if error := self.load_error:
            raise error
        return future.result()

    def submit_job(self, job: Callable[[], _T]) -> Future[_T]:
        def run_with_core_limit() -> _T:
            if not self.tracking_loops:
                return job()
            from tokag_ros.models.cpu import reserve_one_core  # imports torch

            with reserve_one_core():
                return job()

        return self._executor.submit(run_with_core_limit)

    def run_job(
        self,
        job: Callable[[], _T],
        is_cancelled: Callable[[], bool],
        poll_callback: Callable[[], None] | None = None,
    ) -> _T:
        """Submit `job` and block until it returns. Raises Cancelled without waiting for it.

        `poll_callback` is called in a loop while waiting, and must itself block briefly.
        """
        future = self.submit_job(job)
        poll_timeout_s = 0 if poll_callback else CANCEL_POLL_PERIOD_S
        try:
            while not concurrent.futures.wait([future], poll_timeout_s).done:
                if is_cancelled():
                    raise Cancelled
                if poll_callback:
                    poll_callback()
        finally:
            future.cancel()  # has no effect once the job has started
        return future.result()


def _load_grounder(settings: Settings) -> Grounder:
    grounder = Grounder(settings)
    grounder.warm_up()
    # A full collection over the objects of torch and transformers would stop every thread for
    # several frame periods.
    gc.freeze()
    return grounder


def _release_grounder(load_future: Future[Grounder]) -> None:
    gc.unfreeze()
    if not load_future.exception():
        load_future.result().close()


class RequestLimiter:
    """Runs each request on its own thread, with at most `queue_size` in flight for each queue.

    Only the executor thread may use it. It is initially closed.
    """

    def __init__(self, node: Node, parameters: NodeParameters, models: ModelWorker) -> None:
        self.callback_group = ReentrantCallbackGroup()  # lets request callbacks run concurrently
        self._node, self._parameters, self._models = node, parameters, models
        self._thread_pool = ThreadPoolExecutor(_MAX_REQUEST_THREADS, "request")
        self._in_flight_counts: Counter[str] = Counter()  # by queue name
        self._closed_event = threading.Event()
        self._closed_event.set()

    @property
    def is_idle(self) -> bool:
        return not self._in_flight_counts.total()

    def open(self) -> None:
        # A new event, so that requests from before a deactivation stay cancelled.
        self._closed_event = threading.Event()

    def close(self) -> None:
        """Fail the requests in flight, and all new ones, with NOT_READY."""
        self._closed_event.set()

    def is_queue_full(self, queue_name: str) -> bool:
        return self._in_flight_counts[queue_name] >= self._parameters.settings.queue_size

    async def run_request(self, queue_name: str, handler: Callable[..., _T], *arguments: Any) -> _T:
        """Await `handler(*arguments, is_cancelled)` on a request thread.

        Raises a NOT_READY or BUSY StatusError if the request is not admitted or is cancelled.
        """
        self._models.get_grounder()  # raises unless the models are loaded
        if self._closed_event.is_set():
            raise StatusError(Status.NOT_READY, "the node is not active; activate it")
        if self.is_queue_full(queue_name):
            raise StatusError(
                Status.BUSY,
                f"request queue full: {self._in_flight_counts[queue_name]} {queue_name} in flight, "
                f"queue_size={self._parameters.settings.queue_size}; retry later or increase "
                "queue_size",
            )
        completion, executor = rclpy.task.Future(), self._node.executor

        def notify_executor(_: object) -> None:
            completion.set_result(True)
            executor.wake()  # completing a Future from another thread does not wake it

        self._in_flight_counts[queue_name] += 1
        future = self._thread_pool.submit(handler, *arguments, self._closed_event.is_set)
        future.add_done_callback(notify_executor)
        try:
            await completion
            return future.result()
        except Cancelled:
            raise StatusError(
                Status.NOT_READY, "the node was deactivated or shut down during the request"
            ) from None
        finally:
            self._in_flight_counts[queue_name] -= 1


@dataclass(frozen=True)
class RequestProcessor:
    """The steps that the services and the action share. Its methods are thread-safe."""

    parameters: NodeParameters
    camera: CameraInput
    transforms: SubscribedTransforms
    models: ModelWorker
    outputs: OutputPublishers
    diagnostics: DiagnosticsPublisher
    logger: Any
    grounded_images: deque[BufferedMessage] = dataclasses.field(  # oldest first
        default_factory=lambda: deque(maxlen=GROUNDED_IMAGE_COUNT)
    )
    # The latest reply to an action and an object that has an overlay, which a click corrects.
    last_part_reply: deque[Reply] = dataclasses.field(default_factory=lambda: deque(maxlen=1))

    def process_request(
        self,
        process: ProcessFunction,
        request: Request,
        is_cancelled: Callable[[], bool],
        previous_frame: Frame | None = None,
        poll_callback: Callable[[], None] | None = None,
    ) -> tuple[Affordance | Scene, Reply]:
        """Run `process` on the request's own frame, or on the newest after `previous_frame`.

        It blocks, publishes the reply, and raises only Cancelled. `poll_callback` is as in
        `ModelWorker.run_job`.
        """
        supplied_frame = request.supplied_frame
        settings = self.get_settings(supplied_frame)  # a snapshot for the whole request

        def select_frame(timeout_s: float, require_complete: bool) -> tuple[Frame, TransformLookup]:
            if supplied_frame is not None:
                frame = supplied_frame.build_frame(settings, request.not_before_ns)
                return frame, self.transforms.create_retaining_lookup(settings.transform_timeout)
            frame = self.camera.wait_for_frame(
                settings,
                timeout_s,
                is_cancelled,
                require_complete=require_complete,
                not_before_ns=request.not_before_ns,
                previous_frame=previous_frame,
            )
            return frame, self.transforms.create_lookup(settings.transform_timeout)

        def run_inference() -> Reply:
            # The frame is selected again here, so that it does not age in the model queue.
            frame, lookup = select_frame(IN_TRANSIT_TIMEOUT_S, require_complete=True)
            grounder = self.models.get_grounder().with_settings(settings)
            return process(grounder, frame, request, settings, lookup, is_cancelled)

        def compute_reply() -> Reply:
            # The long waits run on the request thread, where they block no other request.
            needs_new_frame = request.not_before_ns or previous_frame
            timeout_s = NEW_FRAME_TIMEOUT_S if needs_new_frame else IN_TRANSIT_TIMEOUT_S
            frame, lookup = select_frame(timeout_s, require_complete=False)
            # A supplied frame's transforms are retained now, in case they expire in the queue.
            decoder = FrameDecoder(frame, request.target_frame, settings, lookup)
            decoder.check_tf_frames(frame.stamp_ns if supplied_frame else 0)
            return self.models.run_job(run_inference, is_cancelled, poll_callback)

        return self.compute_and_publish(request, compute_reply)

    def get_settings(self, supplied_frame: SuppliedFrame | None) -> NodeSettings:
        """Return the current settings, without `optical_frame` for an image from another camera.

        That setting replaces the `frame_id` of the node's camera, and is wrong for any other.
        """
        settings = self.parameters.settings
        if supplied_frame and settings.optical_frame and (images := self.camera.list_images()):
            frame_id = supplied_frame.messages[Stream.IMAGE].header.frame_id
            if frame_id.lstrip("/") not in ("", images[-1].message.header.frame_id.lstrip("/")):
                return settings.replace(optical_frame="")
        return settings

    def compute_and_publish(
        self, request: Request, compute_reply: Callable[[], Reply]
    ) -> tuple[Affordance | Scene, Reply]:
        """Publish the reply of `compute_reply`, or its error. Raises only Cancelled."""
        start_s = time.monotonic()
        try:
            reply = compute_reply()
            return self._publish_reply(reply, request, time.monotonic() - start_s)
        except Cancelled:
            raise
        except Exception as error:  # the client gets a response in every case
            return self.report_error(request, self.to_status_error(error))

    def to_status_error(self, error: Exception) -> StatusError:
        """Return a StatusError unchanged. Log any other exception, and return INFERENCE_FAILED."""
        if isinstance(error, StatusError):
            return error
        self.logger.error("".join(traceback.format_exception(error)))
        message = f"{type(error).__name__}: {error}; the node's log has the traceback"
        return StatusError(Status.INFERENCE_FAILED, message)

    def report_error(
        self, request: Request, error: StatusError
    ) -> tuple[Affordance | Scene, Reply]:
        """Return a reply for `error` that has no frame, and record it in the diagnostics."""
        return self._publish_reply(Reply(request.result_type.from_error(error)), request, 0.0)

    def _publish_reply(
        self, reply: Reply, request: Request, latency_s: float
    ) -> tuple[Affordance | Scene, Reply]:
        result, uses_camera = reply.result, request.supplied_frame is None
        if description := uses_camera and self.camera.describe_missing_input(
            result.status, reply.frame
        ):
            result = dataclasses.replace(result, message=f"{result.message}. {description}")
        reply = dataclasses.replace(reply, result=result, request=request)
        message = build_result_message(reply)
        # Tracked frames are excluded, because they would evict all others within a second.
        if reply.frame is not None and not reply.is_followed:
            self.grounded_images.append(reply.frame.buffered_image)
        if isinstance(request, AffordanceRequest) and reply.rgb is not None:
            self.last_part_reply.append(reply)
        self.outputs.publish_reply(reply, message)
        self.diagnostics.record_reply(reply, latency_s)
        return message, reply

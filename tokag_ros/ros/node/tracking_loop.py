"""The loop of one tracking goal: grounds until the part is found, then tracks it in each frame."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.settings import FrameSettings
from tokag_ros.following import Correction, Follower
from tokag_ros.grounding import Grounder
from tokag_ros.msg import Affordance
from tokag_ros.ros.camera.frames import Frame
from tokag_ros.ros.camera.subscriptions import CANCEL_POLL_PERIOD_S
from tokag_ros.ros.node.scheduler import IN_TRANSIT_TIMEOUT_S, NEW_FRAME_TIMEOUT_S, RequestProcessor
from tokag_ros.ros.processing import AffordanceRequest, PosedImage, Reply, Request, TrackedRequest
from tokag_ros.ros.transforms import TransformLookup


@dataclass(frozen=True)
class _LoopParameters:
    """Trade-offs between tracking quality and CPU load. All were chosen by hand."""

    # The tracker advances through every Nth skipped frame. A stride of 1 overloads a slow CPU.
    skipped_frame_stride: int = 3
    # The idle time after a correction, in multiples of its duration. On a small CPU, a running
    # model lowers the tracking rate even from another core.
    correction_idle_ratio: float = 10
    lost_correction_idle_ratio: float = 2  # the same multiple while the part is not measured
    backlog_flush_ratio: int = 4  # the number of backlog frames tracked for each one that is added
    jpeg_quality: int = 92
    # A frame enters the backlog only if a pixel of its thumbnail (width, height) differs from the
    # last stored frame's by `min_thumbnail_change` 8-bit levels.
    thumbnail_size_px: tuple[int, int] = (80, 60)
    min_thumbnail_change: int = 12


_PARAMETERS = _LoopParameters()


class FrameBacklog:
    """A FIFO queue of the frames that arrive during a grounding, stored as JPEGs.

    Frames without visible change are dropped. When the queue exceeds `max_frame_count` or
    `max_bytes`, it discards every second frame and halves its sampling rate.
    """

    def __init__(self, max_frame_count: int = 240, max_bytes: int = 32_000_000) -> None:
        self.max_frame_count, self.max_bytes = max_frame_count, max_bytes
        # Each entry is a JPEG, a camera pose and a stamp in seconds.
        self._entries: deque[tuple[NDArray, NDArray[np.float64] | None, float | None]] = deque()
        self._last_thumbnail: NDArray | None = None
        self._stride, self._skipped_count = 1, 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def byte_count(self) -> int:
        return sum(jpeg.nbytes for jpeg, *_ in self._entries)

    def add_image(self, image: PosedImage) -> None:
        # Subsampling first is much faster than averaging over the full image.
        width, height = _PARAMETERS.thumbnail_size_px
        subsampled = cv2.resize(image.rgb, (4 * width, 4 * height), interpolation=cv2.INTER_NEAREST)
        thumbnail = cv2.resize(subsampled, (width, height), interpolation=cv2.INTER_AREA)
        if self._last_thumbnail is not None:
            max_change = cv2.absdiff(thumbnail, self._last_thumbnail).max()
            if max_change < _PARAMETERS.min_thumbnail_change:
                return
        self._skipped_count += 1
        if self._skipped_count < self._stride:
            return
        self._last_thumbnail, self._skipped_count = thumbnail, 0
        bgr = cv2.cvtColor(image.rgb, cv2.COLOR_RGB2BGR)
        _, jpeg = cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, _PARAMETERS.jpeg_quality))
        self._entries.append((jpeg, image.camera_pose, image.stamp_s))
        while len(self) > self.max_frame_count or (
            self.byte_count > self.max_bytes and len(self) > 1
        ):
            self._entries = deque(reversed(list(self._entries)[::-2]))  # keeps the newest
            self._stride *= 2

    def pop_oldest(self) -> PosedImage:
        jpeg, camera_pose, stamp_s = self._entries.popleft()
        bgr = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
        rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB).astype(np.uint8, copy=False)
        return PosedImage(rgb, camera_pose, stamp_s)


class TrackingLoop:
    """Runs on the goal's request thread. Only groundings and corrections use the model thread."""

    def __init__(
        self,
        processor: RequestProcessor,
        request: AffordanceRequest,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._processor, self._request, self._is_cancelled = processor, request, is_cancelled
        self._tracked_request = TrackedRequest(request)
        self._backlog = FrameBacklog()
        self._last_frame: Frame | None = None  # the last grounded, tracked or backlogged frame
        self._pending_correction: tuple[Correction, Future[None]] | None = None
        self._correction_start_s = self._correction_end_s = 0.0
        self._is_lost = False

    def generate_results(self) -> Generator[tuple[Affordance, Reply], None, None]:
        """Publish each result on the output topics and yield it, until Cancelled is raised."""
        grounded_frame = None
        while self._tracked_request.follower is None:
            self._backlog, self._last_frame = FrameBacklog(), None
            affordance, reply = self._processor.process_request(
                self._ground_frame,
                self._request,
                self._is_cancelled,
                grounded_frame,
                poll_callback=self._enqueue_next_frame,
            )
            yield affordance, reply
            _wait_after_error(reply)
            grounded_frame = reply.frame or grounded_frame
        self._processor.models.tracking_loops.add(self)
        try:
            while True:
                affordance, reply = self._processor.compute_and_publish(
                    self._request, self._track_next_frame
                )
                self._is_lost = reply.result.status in (Status.LOST, Status.PREDICTED)
                yield affordance, reply
                _wait_after_error(reply)
        finally:
            self._processor.models.tracking_loops.remove(self)
            if self._pending_correction is not None:
                self._pending_correction[1].cancel()

    def _ground_frame(
        self,
        grounder: Grounder,
        frame: Frame,
        _: Request,
        settings: FrameSettings,
        lookup: TransformLookup,
        is_cancelled: Callable[[], bool],
    ) -> Reply:
        """Ground `frame` on the model thread. Later frames go into the backlog from now on."""
        self._last_frame = frame
        return self._tracked_request.ground_frame(grounder, frame, settings, lookup, is_cancelled)

    def _enqueue_next_frame(self, timeout_s: float = CANCEL_POLL_PERIOD_S) -> None:
        """Add the next frame to the backlog, if it arrives within `timeout_s`."""
        if self._last_frame is None:  # the grounding is still queued
            time.sleep(timeout_s / 10)
            return
        with contextlib.suppress(StatusError):
            self._last_frame = self._wait_for_next_frame(timeout_s, require_complete=False)
            if image := self._decode_posed_image(self._last_frame):
                self._backlog.add_image(image)

    def _flush_backlog(self) -> None:
        while self._backlog:
            self._enqueue_next_frame(0.0)
            for _ in range(min(_PARAMETERS.backlog_flush_ratio, len(self._backlog))):
                self._tracked_request.advance_without_result(self._backlog.pop_oldest())

    def _track_next_frame(self) -> Reply:
        follower = self._tracked_request.follower
        assert follower is not None and self._last_frame is not None
        self._flush_backlog()
        self._update_corrections(follower)  # Before the wait for a frame, this adds no latency.
        frame = self._wait_for_next_frame(NEW_FRAME_TIMEOUT_S, require_complete=False)
        if not frame.is_complete:
            frame = self._wait_for_next_frame(IN_TRANSIT_TIMEOUT_S, require_complete=True)
        self._advance_skipped_frames(self._last_frame, frame)
        self._last_frame = frame
        settings = self._processor.parameters.settings
        return self._tracked_request.track_frame(frame, settings, self._create_lookup())

    def _advance_skipped_frames(self, previous_frame: Frame, next_frame: Frame) -> None:
        """Advance the tracker through a subsample of the buffered images between the two frames."""
        start_ns = previous_frame.buffered_image.steady_ns
        end_ns = next_frame.buffered_image.steady_ns
        images = self._processor.camera.list_images()
        skipped_images = [image for image in images if start_ns < image.steady_ns < end_ns]
        stride = _PARAMETERS.skipped_frame_stride
        for image in skipped_images[stride - 1 :: stride]:
            self._tracked_request.advance_without_result(self._decode_posed_image(Frame(image)))

    def _update_corrections(self, follower: Follower) -> None:
        """Apply a finished correction, and submit the next one when it is due. Does not block."""
        if self._pending_correction is not None:
            correction, future = self._pending_correction
            if not future.done():
                return
            self._pending_correction, self._correction_end_s = None, time.monotonic()
            follower.apply_correction(correction)
            future.result()  # raises the correction's exception, if any
        idle_ratio = (
            _PARAMETERS.lost_correction_idle_ratio
            if self._is_lost
            else _PARAMETERS.correction_idle_ratio
        )
        idle_s = idle_ratio * (self._correction_end_s - self._correction_start_s)
        if time.monotonic() < self._correction_end_s + idle_s:
            return
        if next_correction := follower.create_correction():
            self._correction_start_s = time.monotonic()
            future = self._processor.models.submit_job(next_correction.run)
            self._pending_correction = next_correction, future

    def _wait_for_next_frame(self, timeout_s: float, *, require_complete: bool) -> Frame:
        return self._processor.camera.wait_for_frame(
            self._processor.parameters.settings,
            timeout_s,
            self._is_cancelled,
            require_complete=require_complete,
            previous_frame=self._last_frame,
        )

    def _decode_posed_image(self, frame: Frame) -> PosedImage | None:
        settings = self._processor.parameters.settings
        return self._tracked_request.decode_posed_image(frame, settings, self._create_lookup())

    def _create_lookup(self) -> TransformLookup:
        timeout_s = self._processor.parameters.settings.transform_timeout
        return self._processor.transforms.create_lookup(timeout_s, skip_stalled=True)


def _wait_after_error(reply: Reply) -> None:
    """Sleep after an error that consumed no frame, which would otherwise repeat in a busy loop."""
    if reply.frame is None:
        time.sleep(IN_TRANSIT_TIMEOUT_S)

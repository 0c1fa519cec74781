"""Buffers recent camera messages and selects a frame from them, without deserializing any."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.settings import FrameSettings
from tokag_ros.ros.camera.clock import (
    CLOCK_PARAMETERS,
    ClockEpoch,
    LatencyEstimator,
    find_last_stamped,
    is_backward_jump,
)
from tokag_ros.ros.camera.frames import NS_PER_S, BufferedMessage, Frame, Stream
from tokag_ros.ros.camera.synchronizer import DepthSynchronizer

CAPACITY = 16  # The message count per stream, which lets depth lag colour by 0.5 s at 30 Hz.
_BAG_ADVICE = "play it with --clock and set use_sim_time:=true, or set max_frame_age:=0.0"


class FrameBuffer:
    """The last `CAPACITY` messages of each stream, in order of arrival. Not thread-safe.

    `is_sim_time` returns whether the node's clock follows /clock. Every `now_ns` is on that clock.
    """

    def __init__(
        self, is_sim_time: Callable[[], bool] = lambda: False, clock_epoch: ClockEpoch | None = None
    ) -> None:
        self.streams: dict[Stream, deque[BufferedMessage]] = {
            stream: deque(maxlen=CAPACITY) for stream in Stream
        }
        self.depth_info: BufferedMessage | None = None  # the depth camera's newest CameraInfo
        self._images, self._depths = self.streams[Stream.IMAGE], self.streams[Stream.DEPTH]
        self._clock_epoch = clock_epoch or ClockEpoch()
        self._is_sim_time, self._was_sim_time = is_sim_time, is_sim_time()
        self._now_ns = 0
        # The images that have arrived since the last /clock message.
        self._images_since_tick: deque[BufferedMessage] = deque(maxlen=CAPACITY)
        self.reset_timing()

    def reset_timing(self) -> None:
        """Discard the latency and lag estimates, which are invalid for a new publisher."""
        self._latency, self._synchronizer = LatencyEstimator(), DepthSynchronizer()
        self._publisher_sets_stamps = False

    def add_message(self, stream: Stream, message: BufferedMessage) -> None:
        """Append `message` to `stream`, and set its clock epoch and latency fields."""
        self.update_clock(message.arrival_ns)
        history = self.streams[stream]
        if stream is Stream.CAMERA_INFO:  # drivers stamp it arbitrarily, so it has no epoch
            if is_backward_jump(message, history):
                history.clear()
            history.append(message)
            return
        message.clock_epoch = self._clock_epoch.assign_epoch(stream, message, history)
        if stream is Stream.IMAGE:
            self._measure_latency(message)
        history.append(message)
        self._synchronizer.record_depth_lag(message, self._images, self._depths)

    def get_newest_message(self, stream: Stream) -> BufferedMessage | None:
        messages = self.streams[stream]
        return messages[-1] if messages else None

    def pair_image(self, image: BufferedMessage, settings: FrameSettings) -> Frame:
        """Return the frame of `image`, with its depth and the CameraInfo nearest in time."""
        camera_info = min(
            reversed(self.streams[Stream.CAMERA_INFO]),
            key=lambda info: (
                abs(info.stamp_ns - image.stamp_ns),
                abs(info.steady_ns - image.steady_ns),
            ),
            default=None,
        )
        has_info = camera_info is not None
        if settings.range_source != "depth":
            return Frame(image, None, camera_info, has_info or settings.range_source == "none")
        try:
            depth, is_final = self._synchronizer.match_depth(
                image, self._images, self._depths, settings.pairing_tolerance
            )
        except StatusError as error:
            # The traceback would keep every buffered message alive for as long as the frame.
            depth_error = error.with_traceback(None)
            return Frame(image, None, camera_info, False, depth_error, self.depth_info)
        return Frame(image, depth, camera_info, is_final and has_info, None, self.depth_info)

    def list_recent_images(self, now_ns: int, max_age_s: float) -> list[BufferedMessage]:
        """Return the current epoch's images that are at most `max_age_s` old, oldest first.

        A `max_age_s` of 0 is no limit. Raises a NO_IMAGE or STALE_IMAGE StatusError if none is.
        """
        self.update_clock(now_ns)
        newest = self.get_newest_message(Stream.IMAGE)
        if newest is None:
            raise StatusError(Status.NO_IMAGE, "no colour image has arrived")
        images = [
            image
            for image in self._images
            if image.clock_epoch == newest.clock_epoch
            and not 0 < max_age_s < image.get_age_s(now_ns)
        ]
        if not images:
            raise StatusError(Status.STALE_IMAGE, _describe_stale_image(newest, now_ns, max_age_s))
        return images

    def select_frame(
        self,
        settings: FrameSettings,
        now_ns: int,
        *,
        not_before_ns: int = 0,
        previous_frame: Frame | None = None,
    ) -> Frame:
        """Return the newest complete frame, else the newest with depth, else the newest.

        The image must be within `max_frame_age`, be stamped at or after `not_before_ns`, and have
        arrived after `previous_frame`. Otherwise it raises a NO_IMAGE or STALE_IMAGE StatusError.
        """
        images = self.list_recent_images(now_ns, settings.max_frame_age)
        if not_before_ns:
            gap_ns = not_before_ns - max(image.stamp_ns for image in images)
            if gap_ns > 0:
                raise StatusError(
                    Status.STALE_IMAGE,
                    f"the newest image is stamped {gap_ns / NS_PER_S:.3f} s earlier than "
                    "not_before; check that the camera is running, and that its stamps are on the "
                    "caller's clock",
                )
            images = [image for image in images if image.stamp_ns >= not_before_ns]
        if previous_frame is not None:
            previous = previous_frame.buffered_image
            images = [image for image in images if image.steady_ns > previous.steady_ns]
            # With max_frame_age=0, a republished static image counts as a new frame.
            if previous.stamp_ns and settings.max_frame_age:
                images = [
                    image
                    for image in images
                    if not image.stamp_repeat_ns or image.stamp_ns != previous.stamp_ns
                ]
        if not images:
            raise StatusError(Status.STALE_IMAGE, "no new image has arrived since the last result")
        frames = []
        for image in reversed(images):
            frames.append(self.pair_image(image, settings))
            if frames[-1].is_complete:
                return frames[-1]
        return max(frames, key=lambda frame: frame.buffered_depth is not None)

    def update_clock(self, now_ns: int) -> None:
        """Record the node's time. Simulated time advances in ticks, and may jump backward."""
        is_sim_time = self._is_sim_time()
        if now_ns < self._now_ns or is_sim_time != self._was_sim_time:
            self._handle_clock_reset(now_ns)
        elif now_ns > self._now_ns:
            # /clock may be delivered later than the images, so their arrival times are known only
            # to lie between their stamps and this tick.
            for image in self._images_since_tick:
                image.arrival_ns = max(image.arrival_ns, min(image.stamp_ns, now_ns))
                self._latency.add_sample(image.stamp_ns, now_ns)
            self._images_since_tick.clear()
        self._now_ns, self._was_sim_time = now_ns, is_sim_time

    def _handle_clock_reset(self, now_ns: int) -> None:
        """Clear the image and depth streams, unless their stamps are already near `now_ns`.

        CameraInfo messages are kept, because some cameras publish only one.
        """
        self._latency.reset_baseline()
        self._images_since_tick.clear()
        for messages in (self._images, self._depths):
            last_stamp_ns = messages[-1].stamp_ns if messages else 0
            is_near = abs(last_stamp_ns - now_ns) < CLOCK_PARAMETERS.max_jump_skew_ns
            if not (now_ns and last_stamp_ns and is_near):
                messages.clear()
            for message in messages:
                message.arrival_ns, message.excess_latency_ns = min(message.stamp_ns, now_ns), 0

    def _measure_latency(self, image: BufferedMessage) -> None:
        """Set `excess_latency_ns` and `stamp_repeat_ns` of an image that is not yet buffered."""
        previous = find_last_stamped(self._images)
        interval_ns = image.arrival_ns - previous.arrival_ns if previous else 0
        if not image.stamp_ns:
            # If its publisher normally sets stamps, this image may be as old as the last stamped.
            if previous and self._publisher_sets_stamps:
                image.excess_latency_ns = previous.excess_latency_ns + interval_ns
            return
        self._publisher_sets_stamps = True
        if previous and previous.stamp_ns == image.stamp_ns:
            image.stamp_repeat_ns = previous.stamp_repeat_ns + interval_ns
        elif is_backward_jump(image, self._images):
            self._images_since_tick.clear()
            self._latency.handle_backward_jump(image.stamp_ns, image.arrival_ns)
        latency_ns = self._latency.compute_excess_latency_ns(image.stamp_ns, image.arrival_ns)
        image.excess_latency_ns = max(latency_ns, image.stamp_repeat_ns)
        if self._was_sim_time:
            self._images_since_tick.append(image)
        else:
            self._latency.add_sample(image.stamp_ns, image.arrival_ns)


def _describe_stale_image(image: BufferedMessage, now_ns: int, max_age_s: float) -> str:
    """Describe the main cause of `image`'s age: no new messages, a repeated stamp, or latency."""
    elapsed_s = (now_ns - image.arrival_ns) / NS_PER_S
    latency_s = image.excess_latency_ns / NS_PER_S
    if elapsed_s >= latency_s or elapsed_s > max_age_s:
        return (
            f"the last image arrived {elapsed_s:.1f} s ago, and max_frame_age is {max_age_s:g} s; "
            f"check that the camera is running. For a bag that has paused or ended, {_BAG_ADVICE}"
        )
    if 2 * image.stamp_repeat_ns > image.excess_latency_ns:
        return image.describe_repeated_stamp(max_age_s)
    return (
        f"the image latency is {latency_s:.1f} s above its minimum, and max_frame_age is "
        f"{max_age_s:g} s; lower the camera's rate or resolution, or restart its driver. For a bag "
        f"that was paused or slowed, {_BAG_ADVICE}"
    )

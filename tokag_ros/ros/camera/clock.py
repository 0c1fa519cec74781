"""The camera's clock: backward jumps in its stamps, and latency under an unknown clock offset."""

from __future__ import annotations

from collections.abc import Callable, Reversible, Sequence
from dataclasses import dataclass

from tokag_ros.ros.camera.frames import NS_PER_S, BufferedMessage, Stream


@dataclass(frozen=True)
class ClockParameters:
    """Limits on the behaviour of clocks and transports. All were chosen by hand."""

    # The maximum delay between the appearances of one time jump on two topics or clocks.
    max_jump_skew_ns: int = NS_PER_S // 2
    max_drift_ratio: float = 200e-6  # the maximum relative rate difference of two working clocks
    # A baseline latency below this duration implies that the camera uses the node's clock.
    max_shared_clock_latency_ns: int = NS_PER_S
    # An excess latency above this duration implies a clock reset, not a delayed image.
    max_queue_delay_ns: int = 60 * NS_PER_S


CLOCK_PARAMETERS = ClockParameters()


def find_last_stamped(messages: Reversible[BufferedMessage]) -> BufferedMessage | None:
    """Return the last of `messages` that has a non-zero stamp."""
    return next((message for message in reversed(messages) if message.stamp_ns), None)


def is_backward_jump(message: BufferedMessage, history: Reversible[BufferedMessage]) -> bool:
    """Return whether `message` is stamped earlier than the last stamped message in `history`."""
    previous = find_last_stamped(history)
    return previous is not None and 0 < message.stamp_ns < previous.stamp_ns


class ClockEpoch:
    """Detects backward jumps in the camera's stamps, as when a bag loops or a simulator resets.

    Stamps are comparable only within one epoch. The frame buffer labels its messages with the
    epoch index, and the tf buffer registers a callback that clears it. Not thread-safe.
    """

    def __init__(self) -> None:
        self._index = 0
        self._start_steady_ns = 0
        self._last_image_stamp_ns = 0
        self._jump_callbacks: list[Callable[[], None]] = []

    def add_jump_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever a colour image is stamped earlier than the previous one."""
        self._jump_callbacks.append(callback)

    def assign_epoch(
        self, stream: Stream, message: BufferedMessage, history: Sequence[BufferedMessage]
    ) -> int:
        """Return the epoch index of a new image or depth `message`, given its stream's `history`.

        The first stream to jump starts a new epoch. The other stream stays in the previous epoch
        until it jumps too, or for at most `max_jump_skew_ns`.
        """
        if stream is Stream.IMAGE and message.stamp_ns:
            # `history` cannot give the previous stamp: a jump of the node's clock clears it.
            if 0 < message.stamp_ns < self._last_image_stamp_ns:
                for callback in self._jump_callbacks:
                    callback()
            self._last_image_stamp_ns = message.stamp_ns
        if not history:
            return self._index
        is_lagging = history[-1].clock_epoch < self._index
        epoch_age_ns = message.steady_ns - self._start_steady_ns
        if is_lagging and epoch_age_ns > CLOCK_PARAMETERS.max_jump_skew_ns:
            return self._index
        if not is_backward_jump(message, history):
            return history[-1].clock_epoch
        if not is_lagging:
            self._index, self._start_steady_ns = self._index + 1, message.steady_ns
        return self._index


class LatencyEstimator:
    """Estimates how much an image was delayed, for any offset between the two clocks.

    Arrival time minus stamp is the clock offset plus the latency. Its minimum is the baseline.
    """

    def __init__(self) -> None:
        self._baseline_ns: int | None = None
        self._baseline_arrival_ns = 0

    def add_sample(self, stamp_ns: int, arrival_ns: int) -> None:
        if not self.compute_excess_latency_ns(stamp_ns, arrival_ns):
            self._baseline_ns, self._baseline_arrival_ns = arrival_ns - stamp_ns, arrival_ns

    def compute_excess_latency_ns(self, stamp_ns: int, arrival_ns: int) -> int:
        """Return the latency above the baseline that clock drift does not explain, at least 0."""
        if self._baseline_ns is None:
            return 0
        baseline_age_ns = arrival_ns - self._baseline_arrival_ns
        max_drift_ns = round(CLOCK_PARAMETERS.max_drift_ratio * baseline_age_ns)
        return max(arrival_ns - stamp_ns - self._baseline_ns - max_drift_ns, 0)

    def handle_backward_jump(self, stamp_ns: int, arrival_ns: int) -> None:
        """Reset the baseline, unless the camera uses the node's clock and the image is delayed."""
        is_delayed_image = (
            self._baseline_ns is not None
            and abs(self._baseline_ns) < CLOCK_PARAMETERS.max_shared_clock_latency_ns
            and self.compute_excess_latency_ns(stamp_ns, arrival_ns)
            <= CLOCK_PARAMETERS.max_queue_delay_ns
        )
        if not is_delayed_image:
            self.reset_baseline()

    def reset_baseline(self) -> None:
        self._baseline_ns = None

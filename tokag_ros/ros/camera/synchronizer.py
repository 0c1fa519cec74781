"""Matches a colour image with the depth image of the same exposure, in the node and in replay."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from tokag_ros.core.errors import Status, StatusError
from tokag_ros.ros.camera.frames import ALIGN_DEPTH_ADVICE, NS_PER_S, BufferedMessage

# The number of message intervals after which the frame rate counts as known. Chosen by hand.
MIN_RATE_INTERVAL_COUNT = 8


@dataclass(frozen=True)
class _SynchronizerParameters:
    """Limits on the gap between a colour image and its depth. All were chosen by hand."""

    # Stamps within this duration are simultaneous. It is under half a frame period at 90 Hz.
    simultaneous_gap_ns: int = 5_000_000
    # The maximum gaps in frame periods. Unsynchronized sensors are up to 0.5 periods apart. The
    # limit for arrival times is lower, because they are less reliable than stamps.
    max_stamp_gap_periods: float = 0.6
    max_arrival_gap_periods: float = 0.4
    # The maximum arrival gap at any frame rate, unless `pairing_tolerance` is larger.
    max_arrival_gap_ns: int = 200_000_000
    # The quantiles of the message intervals that estimate the frame period. Arrival times jitter
    # more than stamps, so their quantile is higher.
    stamp_period_quantile: float = 0.1
    arrival_period_quantile: float = 0.25
    # A match is ambiguous unless every other pair's gap exceeds its own by this factor.
    min_runner_up_gap_ratio: float = 1.5
    lag_sample_count: int = 9  # the window of the median of depth's arrival lag


_PARAMETERS = _SynchronizerParameters()


class DepthMatch(NamedTuple):
    depth: BufferedMessage
    is_final: bool  # False if later messages may assign `depth` to an adjacent colour image


class DepthSynchronizer:
    """Matches by stamp, or by arrival time where stamps are missing or repeated.

    In every method, `images` and `depths` are the buffered messages in order of arrival.
    """

    def __init__(self) -> None:
        self._depth_lags_ns: deque[int] = deque(maxlen=_PARAMETERS.lag_sample_count)

    def record_depth_lag(
        self,
        message: BufferedMessage,
        images: Iterable[BufferedMessage],
        depths: Iterable[BufferedMessage],
    ) -> None:
        """Record depth's arrival lag if exactly one image and one depth have `message`'s stamp."""
        matching_images, matching_depths = (
            [
                other
                for other in stream
                if other.clock_epoch == message.clock_epoch
                and abs(other.stamp_ns - message.stamp_ns) <= _PARAMETERS.simultaneous_gap_ns
            ]
            for stream in (images, depths)
        )
        if message.stamp_ns and len(matching_images) == len(matching_depths) == 1:
            self._depth_lags_ns.append(matching_depths[0].steady_ns - matching_images[0].steady_ns)

    def match_depth(
        self,
        image: BufferedMessage,
        images: Sequence[BufferedMessage],
        depths: Sequence[BufferedMessage],
        tolerance_s: float,
    ) -> DepthMatch:
        """Return the depth that was captured with `image`, or raise a NO_DEPTH StatusError."""
        images = [other for other in images if other.clock_epoch == image.clock_epoch]
        depths = [depth for depth in depths if depth.clock_epoch == image.clock_epoch]
        if not depths:
            raise StatusError(
                Status.NO_DEPTH,
                f"no depth image is arriving; check the depth topic, and {ALIGN_DEPTH_ADVICE}. For "
                "a camera without depth, set range_source to plane or none",
            )
        nearest = min(depths, key=lambda depth: abs(depth.stamp_ns - image.stamp_ns))
        gap_ns = abs(nearest.stamp_ns - image.stamp_ns)
        gap_text = (
            f"the nearest depth image is stamped {gap_ns / NS_PER_S:.3f} s from the colour image"
        )
        if gap_ns > round(tolerance_s * NS_PER_S):
            raise StatusError(
                Status.NO_DEPTH,
                f"{gap_text}, and pairing_tolerance is {tolerance_s:g} s; check that depth is "
                "still published, and enable the driver's synchronisation (RealSense: "
                "enable_sync:=true)",
            )
        # At 30 Hz an adjacent frame's depth is within the tolerance too, and the colour image of
        # that frame may have been dropped.
        stamps_ns = [
            [message.stamp_ns for message in stream if message.stamp_ns]
            for stream in (images, depths)
        ]
        max_gap_ns, is_rate_known = _compute_max_gap_ns(
            stamps_ns, _PARAMETERS.max_stamp_gap_periods, _PARAMETERS.stamp_period_quantile
        )
        has_nearer_image = any(
            2 * abs(nearest.stamp_ns - other.stamp_ns) < gap_ns for other in images
        )
        if has_nearer_image or gap_ns > max_gap_ns:
            raise StatusError(
                Status.NO_DEPTH,
                f"{gap_text}, so it belongs to another frame; this frame's depth was dropped, or "
                "depth has a lower rate than colour",
            )
        candidates = [depth for depth in depths if depth.stamp_ns == nearest.stamp_ns]
        same_stamp_image_count = sum(other.stamp_ns == image.stamp_ns for other in images)
        if len(candidates) > 1 or same_stamp_image_count > 1 or not image.stamp_ns:
            return self._match_by_arrival(image, candidates, images, depths, tolerance_s)
        return DepthMatch(nearest, gap_ns <= _PARAMETERS.simultaneous_gap_ns or is_rate_known)

    def _match_by_arrival(
        self,
        image: BufferedMessage,
        candidates: Sequence[BufferedMessage],
        images: Sequence[BufferedMessage],
        depths: Sequence[BufferedMessage],
        tolerance_s: float,
    ) -> DepthMatch:
        """Return the candidate whose arrival, less depth's median lag, is nearest to `image`'s."""
        lag_ns = statistics.median_low(self._depth_lags_ns or [0])

        def compute_gap_ns(color: BufferedMessage, depth: BufferedMessage) -> int:
            return abs(depth.steady_ns - lag_ns - color.steady_ns)

        nearest = min(candidates, key=lambda depth: compute_gap_ns(image, depth))
        gap_ns = compute_gap_ns(image, nearest)
        arrivals_ns = [[message.steady_ns for message in stream] for stream in (images, depths)]
        max_gap_ns, is_rate_known = _compute_max_gap_ns(
            arrivals_ns, _PARAMETERS.max_arrival_gap_periods, _PARAMETERS.arrival_period_quantile
        )
        max_gap_ns = min(max_gap_ns, max(_PARAMETERS.max_arrival_gap_ns, tolerance_s * NS_PER_S))
        other_gaps_ns = [compute_gap_ns(other, nearest) for other in images if other is not image]
        other_gaps_ns += [compute_gap_ns(image, other) for other in depths if other is not nearest]
        # A repeated stamp still identifies one instant, so only an unstamped image is ambiguous.
        is_ambiguous = not image.stamp_ns and (
            min(other_gaps_ns, default=math.inf) <= _PARAMETERS.min_runner_up_gap_ratio * gap_ns
        )
        if gap_ns > max_gap_ns or is_ambiguous:
            raise StatusError(
                Status.NO_DEPTH,
                "the stamps are missing or repeated, and no depth image matches this colour image "
                "unambiguously by arrival time; check that depth is still published, and stamp "
                "every frame",
            )
        return DepthMatch(nearest, gap_ns <= _PARAMETERS.simultaneous_gap_ns or is_rate_known)


def estimate_period_ns(
    times_ns: Iterable[int], quantile: float = _PARAMETERS.arrival_period_quantile
) -> int:
    """Return the frame period, or 0 if `times_ns` has no positive interval.

    It is a low `quantile` of the intervals, because each dropped frame lengthens one.
    """
    intervals_ns = _sort_intervals_ns(times_ns)
    return intervals_ns[int(quantile * len(intervals_ns))] if intervals_ns else 0


def _sort_intervals_ns(times_ns: Iterable[int]) -> list[int]:
    return sorted(later - earlier for earlier, later in pairwise(times_ns) if later > earlier)


def _compute_max_gap_ns(
    stream_times_ns: Sequence[list[int]], period_count: float, quantile: float
) -> tuple[float, bool]:
    """Return `period_count` periods of the faster stream, and whether that rate is established."""
    periods_ns = [estimate_period_ns(times_ns, quantile) for times_ns in stream_times_ns]
    max_gap_ns = period_count * min(filter(None, periods_ns), default=math.inf)
    interval_count = sum(len(_sort_intervals_ns(times_ns)) for times_ns in stream_times_ns)
    is_rate_known = interval_count >= MIN_RATE_INTERVAL_COUNT
    return max(max_gap_ns, _PARAMETERS.simultaneous_gap_ns), is_rate_known

"""Detects multiple active publishers on a camera topic.

rclpy does not identify a message's publisher, and the ROS graph lists a killed publisher for
about 20 s. A restarted driver is therefore distinguished from a second driver by the gap in the
messages before it appears.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from tokag_ros.ros.camera.frames import NS_PER_S, BufferedMessage
from tokag_ros.ros.camera.synchronizer import estimate_period_ns


@dataclass(frozen=True)
class _MonitorParameters:
    """Thresholds for recognizing a driver restart. All were chosen by hand."""

    history_message_count: int = 16
    # A gap between messages indicates a restart if it exceeds two frame periods by this duration.
    min_restart_gap_ns: int = NS_PER_S // 5
    # The maximum time from a publisher's first message to its discovery in the ROS graph.
    max_discovery_delay_ns: int = NS_PER_S // 2
    # A publisher that is presumed dead, but stays in the ROS graph for this duration, is alive.
    stale_endpoint_timeout_ns: int = 30 * NS_PER_S
    # A frame period below this fraction of the period before the gap implies two publishers.
    min_period_ratio: float = 0.7


_PARAMETERS = _MonitorParameters()


class PublisherMonitor:
    """Tracks the publishers of one topic, by endpoint GID. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self._node_names: Mapping[bytes, str] = {}
        # Each message's (arrival time, stamp). The arrival time replaces a missing stamp.
        self._history: deque[tuple[int, int]] = deque(maxlen=_PARAMETERS.history_message_count)
        self._presumed_dead_since_ns: dict[bytes, int] = {}
        self._period_before_gap_ns = 0
        self._has_had_publisher = False

    def record_message(self, message: BufferedMessage) -> None:
        self._history.append((message.steady_ns, message.stamp_ns or message.steady_ns))

    def update_publishers(self, node_names: Mapping[bytes, str], now_ns: int) -> bool:
        """Record the graph's publishers, as node names by GID.

        Returns True if a publisher is new and is not the topic's first. The first publisher may be
        discovered after its first messages, whose timing estimates must remain valid.
        """
        has_new_publisher = bool(node_names.keys() - self._node_names.keys())
        if has_new_publisher and (message_count := self._count_messages_before_gap(now_ns)):
            stamps_ns = [self._history.popleft()[1] for _ in range(message_count)]
            self._period_before_gap_ns = estimate_period_ns(stamps_ns)
            for gid in self._node_names:
                self._presumed_dead_since_ns.setdefault(gid, now_ns)
        self._presumed_dead_since_ns = {
            gid: since_ns
            for gid, since_ns in self._presumed_dead_since_ns.items()
            if gid in node_names and now_ns - since_ns < _PARAMETERS.stale_endpoint_timeout_ns
        }
        self._node_names = node_names
        has_subsequent_publisher = has_new_publisher and self._has_had_publisher
        self._has_had_publisher |= has_new_publisher
        return has_subsequent_publisher

    def list_active_publishers(self) -> list[str]:
        """Return the sorted node names of the publishers that are not presumed dead."""
        dead_gids = () if self._has_interleaved_stamps() else self._presumed_dead_since_ns
        return sorted(name for gid, name in self._node_names.items() if gid not in dead_gids)

    def _count_messages_before_gap(self, now_ns: int) -> int:
        """Return the number of messages before a current or just-ended gap, or 0 for no gap."""
        arrivals_ns = [arrival_ns for arrival_ns, _ in self._history]
        for message_count, (start_ns, end_ns) in enumerate(pairwise([*arrivals_ns, now_ns]), 1):
            period_ns = estimate_period_ns(arrivals_ns[:message_count])
            is_gap = end_ns - start_ns > 2 * period_ns + _PARAMETERS.min_restart_gap_ns
            if is_gap and now_ns - end_ns < _PARAMETERS.max_discovery_delay_ns:
                return message_count
        return 0

    def _has_interleaved_stamps(self) -> bool:
        """Return whether the stamps are out of order, or too frequent for one publisher."""
        stamps_ns = [stamp_ns for _, stamp_ns in self._history]
        if any(later < earlier for earlier, later in pairwise(stamps_ns)):
            return True
        if len(stamps_ns) < _PARAMETERS.history_message_count:
            return False
        min_period_ns = _PARAMETERS.min_period_ratio * self._period_before_gap_ns
        return stamps_ns[-1] - stamps_ns[0] < min_period_ns * (len(stamps_ns) - 1)

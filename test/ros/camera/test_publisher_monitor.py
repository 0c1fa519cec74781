"""Distinguishing a restarted camera driver from a second publisher."""

import pytest

from tokag_ros.ros.camera.frames import BufferedMessage
from tokag_ros.ros.camera.publisher_monitor import PublisherMonitor

NS_PER_MS = 1_000_000
OLD_ONLY, OLD_AND_NEW = {b"1": "/old"}, {b"1": "/old", b"2": "/new"}


def record_messages(monitor, arrivals_ms, stamp_offset_ms=0):
    for arrival_ms in arrivals_ms:
        arrival_ns, stamp_ns = arrival_ms * NS_PER_MS, (arrival_ms + stamp_offset_ms) * NS_PER_MS
        monitor.record_message(BufferedMessage(stamp_ns, arrival_ns, arrival_ns, lambda: None))


def make_monitor(arrivals_ms=range(1000, 2001, 50)):
    """Return a monitor of one publisher, which by default has sent at 20 Hz until 2 s."""
    monitor = PublisherMonitor()
    monitor.update_publishers(OLD_ONLY, 0)
    record_messages(monitor, arrivals_ms)
    return monitor


def test_publisher_joining_a_running_stream_is_a_second_active_publisher():
    monitor = make_monitor()
    monitor.update_publishers(OLD_AND_NEW, 2040 * NS_PER_MS)
    assert monitor.list_active_publishers() == ["/new", "/old"]
    monitor.update_publishers(OLD_ONLY, 3000 * NS_PER_MS)
    assert monitor.list_active_publishers() == ["/old"]


@pytest.mark.parametrize("arrivals_before_discovery_ms", [[], [2900, 2950]])
def test_publisher_after_a_gap_replaces_the_stale_endpoint(arrivals_before_discovery_ms):
    monitor = make_monitor()
    record_messages(monitor, arrivals_before_discovery_ms, stamp_offset_ms=-2000)
    monitor.update_publishers(OLD_AND_NEW, 3000 * NS_PER_MS)
    record_messages(monitor, range(3000, 5000, 50), stamp_offset_ms=-2000)
    assert monitor.list_active_publishers() == ["/new"]
    # A killed publisher would have left the graph by now.
    monitor.update_publishers(OLD_AND_NEW, 34_000 * NS_PER_MS)
    assert monitor.list_active_publishers() == ["/new", "/old"]


@pytest.mark.parametrize("stamp_offset_ms", [0, -2000])
def test_paused_publisher_is_active_again_when_it_resumes(stamp_offset_ms):
    monitor = make_monitor()
    monitor.update_publishers(OLD_AND_NEW, 3000 * NS_PER_MS)
    for arrival_ms in range(3000, 3500, 50):
        record_messages(monitor, [arrival_ms])
        record_messages(monitor, [arrival_ms + 20], stamp_offset_ms)
    assert monitor.list_active_publishers() == ["/new", "/old"]


def test_frame_period_of_a_slow_camera_is_not_a_gap():
    monitor = make_monitor(range(1000, 6000, 1000))
    monitor.update_publishers(OLD_AND_NEW, 5900 * NS_PER_MS)
    assert monitor.list_active_publishers() == ["/new", "/old"]


def test_publisher_killed_after_its_first_frame_is_replaced():
    monitor = make_monitor([1000, 2500])
    monitor.update_publishers(OLD_AND_NEW, 2510 * NS_PER_MS)
    assert monitor.list_active_publishers() == ["/new"]


def test_update_reports_a_subsequent_publisher_but_not_the_first():
    monitor = PublisherMonitor()
    record_messages(monitor, [1000, 1050])
    assert not monitor.update_publishers(OLD_ONLY, 1060 * NS_PER_MS)
    assert not monitor.update_publishers({}, 2000 * NS_PER_MS)
    assert monitor.update_publishers({b"2": "/new"}, 3000 * NS_PER_MS)

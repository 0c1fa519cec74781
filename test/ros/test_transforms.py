"""tf buffering and lookups. These tests need tf2_ros."""

import threading
import time
from types import SimpleNamespace

import pytest
from camera_messages import make_header
from geometry_msgs.msg import TransformStamped
from node_harness import SpinningNode
from ros_packages import require_module

from tokag_ros.core.errors import StatusError
from tokag_ros.ros import transforms
from tokag_ros.ros.camera.clock import ClockEpoch


def test_static_transforms_are_kept_when_tf2_clears_all_transforms(monkeypatch):
    tf2_ros = require_module("tf2_ros")
    # Reinitializing BufferCore drops every transform, as clear() does in recent tf2 versions.
    monkeypatch.setattr(tf2_ros.Buffer, "clear", require_module("tf2_py").BufferCore.__init__)
    buffer = transforms.create_tf_buffer()
    camera_mount = TransformStamped(header=make_header(0, "wrist"), child_frame_id="camera")
    camera_mount.transform.translation.x = 0.25
    buffer.set_transform_static(camera_mount, "test")
    buffer.set_transform(
        TransformStamped(header=make_header(1, "base"), child_frame_id="wrist"), "test"
    )
    assert transforms.lookup_transform(buffer, "base", "camera", 10**9)[0, 3] == 0.25

    buffer.clear()
    assert transforms.lookup_transform(buffer, "wrist", "camera", 10**9)[0, 3] == 0.25
    with pytest.raises(StatusError):
        transforms.lookup_transform(buffer, "base", "camera", 10**9)


def test_new_listener_waits_for_discovery_of_an_unknown_frame(monkeypatch):
    tf2_ros = require_module("tf2_ros")
    # A slowed clock keeps discovery within its timeout under any machine load.
    slow_time = SimpleNamespace(monotonic=lambda: time.monotonic() / 30, sleep=time.sleep)
    monkeypatch.setattr(transforms, "time", slow_time)
    camera_mount = TransformStamped(header=make_header(0, "new_base"), child_frame_id="new_camera")
    camera_mount.transform.translation.x = 0.25
    with SpinningNode("/", "listener") as listener, SpinningNode("/", "robot") as robot:
        lookup = transforms.SubscribedTransforms(listener.node, ClockEpoch()).create_lookup(
            timeout_s=0.0
        )
        broadcaster = tf2_ros.StaticTransformBroadcaster(robot.node)
        threading.Timer(0.3, broadcaster.sendTransform, [camera_mount]).start()
        assert lookup("new_base", "new_camera", 10**9)[0, 3] == 0.25

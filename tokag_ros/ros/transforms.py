"""tf lookups as 4 x 4 matrices. tf2_ros is optional: only a lookup needs it."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rclpy.node import Node
from rclpy.time import Time
from scipy.spatial.transform import Rotation

from tokag_ros.core.errors import MAX_ROBOT_LINKS, Status, StatusError, UnknownFrameError
from tokag_ros.ros.camera.clock import ClockEpoch
from tokag_ros.ros.camera.frames import NS_PER_S

# Maps (target frame, source frame, stamp in ns) to the [4, 4] matrix from source to target. Raises
# a NO_TRANSFORM StatusError, which is an UnknownFrameError if waiting would not help.
TransformLookup = Callable[[str, str, int], NDArray[np.float64]]

_TF_CACHE_DURATION_NS = 10 * NS_PER_S  # tf2's default
# How long after start-up a frame may be unknown only because /tf's publishers are not discovered
# yet. Fast DDS announces a participant every 3 s.
_DISCOVERY_TIMEOUT_S = 4.0
_RETAINED_TRANSFORM_COUNT = 32 * MAX_ROBOT_LINKS  # chosen by hand; a call retains two per frame
_POLL_PERIOD_S = 0.003  # tf2_ros's own wait polls every 20 ms, which is most of a frame period


def to_rotation_matrix(quaternion: Any) -> NDArray[np.float64]:
    """Convert a geometry_msgs/Quaternion to a [3, 3] matrix, which is NaN if it is not finite."""
    xyzw = quaternion.x, quaternion.y, quaternion.z, quaternion.w
    if not np.isfinite(xyzw).all():  # SciPy would raise ValueError
        return np.full((3, 3), np.nan)
    return np.asarray(Rotation.from_quat(xyzw).as_matrix())


def to_transform_matrix(transform: Any) -> NDArray[np.float64]:
    """Convert a geometry_msgs/Transform to a [4, 4] matrix."""
    matrix, translation = np.eye(4), transform.translation
    matrix[:3, :3] = to_rotation_matrix(transform.rotation)
    matrix[:3, 3] = translation.x, translation.y, translation.z
    return matrix


def create_tf_buffer() -> Any:
    """Return an empty tf2_ros.Buffer whose `clear` keeps the static transforms.

    Raises a NO_TRANSFORM StatusError if tf2_ros is not installed.
    """
    try:
        import tf2_ros
    except ModuleNotFoundError as error:
        raise StatusError(
            Status.NO_TRANSFORM,
            "tf2_ros is not installed; source a ROS 2 distro that has it, "
            "or leave target_frame, plane_frame, workspace_frame and robot_links empty",
        ) from error

    class StaticPreservingBuffer(tf2_ros.Buffer):
        """Recent tf2 versions also clear static transforms, which are never published again."""

        def __init__(self) -> None:
            super().__init__()
            self._static_transforms: dict[str, tuple[Any, str]] = {}

        def set_transform_static(self, transform: Any, authority: str) -> None:
            self._static_transforms[transform.child_frame_id] = transform, authority
            super().set_transform_static(transform, authority)

        def clear(self) -> None:
            super().clear()
            for transform, authority in list(self._static_transforms.values()):
                super().set_transform_static(transform, authority)

    return StaticPreservingBuffer()


def lookup_transform(buffer: Any, target: str, source: str, stamp_ns: int) -> NDArray[np.float64]:
    """A non-blocking `TransformLookup` on a tf2_ros.Buffer. A `stamp_ns` of 0 means the latest."""
    import tf2_ros

    try:
        stamped = buffer.lookup_transform(target, source, Time(nanoseconds=stamp_ns))
    except tf2_ros.LookupException as error:
        raise UnknownFrameError(Status.NO_TRANSFORM, str(error).strip()) from error
    except tf2_ros.TransformException as error:
        raise StatusError(Status.NO_TRANSFORM, str(error).strip()) from error
    return to_transform_matrix(stamped.transform)


class SubscribedTransforms:
    """The node's tf buffer. It is cleared at each backward jump that `clock_epoch` detects."""

    def __init__(self, node: Node, clock_epoch: ClockEpoch) -> None:
        self._buffer = None
        self._clear_count = 0
        # The results of lookups for supplied frames, as (arguments, matrix), oldest first.
        self._retained_transforms: deque[tuple[tuple[str, str, int], NDArray[np.float64]]] = deque(
            maxlen=_RETAINED_TRANSFORM_COUNT
        )
        clock_epoch.add_jump_callback(self._clear_buffer)
        try:
            self._buffer = create_tf_buffer()
        except StatusError as error:
            self._import_error_message = error.message
            return
        import tf2_ros

        self._listener = tf2_ros.TransformListener(self._buffer, node)
        self._discovery_deadline_s = time.monotonic() + _DISCOVERY_TIMEOUT_S

    def create_lookup(self, timeout_s: float, *, skip_stalled: bool = False) -> TransformLookup:
        """Return a lookup that blocks for up to `timeout_s`, for a frame that was just selected.

        The lookup fails after a backward time jump, when the frame's stamp denotes another instant.
        With `skip_stalled`, it waits only if tf lags the stamp by at most `timeout_s`, so that a
        stalled transform does not delay every frame of a stream.
        """
        clear_count = self._clear_count

        def lookup(target: str, source: str, stamp_ns: int) -> NDArray[np.float64]:
            matrix = self._wait_for_transform(target, source, stamp_ns, timeout_s, skip_stalled)
            if self._clear_count != clear_count:
                raise StatusError(Status.NO_TRANSFORM, "time has jumped back since the image")
            return matrix

        return lookup

    def create_retaining_lookup(self, timeout_s: float) -> TransformLookup:
        """Return a lookup for a frame that a request supplies, whose stamp may have any age.

        Its results outlive tf's cache, so that a client can make several slow calls on one frame.
        """

        def lookup(target: str, source: str, stamp_ns: int) -> NDArray[np.float64]:
            key = target, source, stamp_ns
            try:
                matrix = self._wait_for_transform(*key, timeout_s, is_live=False)
            except StatusError:
                retained = dict(self._retained_transforms.copy())
                if key not in retained:
                    raise
                matrix = retained[key]
            self._retained_transforms.append((key, matrix))
            return matrix

        return lookup

    def _wait_for_transform(
        self,
        target: str,
        source: str,
        stamp_ns: int,
        timeout_s: float,
        skip_stalled: bool = False,
        is_live: bool = True,
    ) -> NDArray[np.float64]:
        if self._buffer is None:
            raise UnknownFrameError(Status.NO_TRANSFORM, self._import_error_message)
        import tf2_ros

        deadline_s = time.monotonic() + timeout_s
        while True:
            try:
                return lookup_transform(self._buffer, target, source, stamp_ns)
            except StatusError as error:
                if isinstance(error, UnknownFrameError):
                    deadline_s = max(deadline_s, self._discovery_deadline_s)
                tf_lag_ns = math.inf
                with contextlib.suppress(tf2_ros.TransformException):
                    latest_time = self._buffer.get_latest_common_time(target, source)
                    tf_lag_ns = stamp_ns - latest_time.nanoseconds
                if tf_lag_ns < 0 and not is_live:  # the stamp has left tf's cache
                    raise
                is_stalled = not 0 <= tf_lag_ns <= timeout_s * NS_PER_S
                if time.monotonic() >= deadline_s or (skip_stalled and is_stalled):
                    # A transform from before a backward jump can arrive after the buffer was
                    # cleared. tf2 then rejects all later transforms as too old.
                    if tf_lag_ns < -_TF_CACHE_DURATION_NS:
                        self._clear_buffer()
                    raise
            time.sleep(_POLL_PERIOD_S)

    def _clear_buffer(self) -> None:
        """Discard the dynamic transforms, and invalidate the existing lookups."""
        self._clear_count += 1
        self._retained_transforms.clear()
        if self._buffer is not None:
            self._buffer.clear()

"""Decodes and validates a frame's messages, and looks up tf at its stamp."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import RgbImage
from tokag_ros.core.errors import BadInput, Status, StatusError, UnknownFrameError
from tokag_ros.core.observation import has_same_aspect_ratio
from tokag_ros.core.settings import FrameSettings
from tokag_ros.geometry import Camera
from tokag_ros.ros.camera.frames import ALIGN_DEPTH_ADVICE, NS_PER_S, Frame
from tokag_ros.ros.conversions.decoding import (
    check_depth_intrinsics,
    decode_camera,
    decode_color,
    decode_depth,
)
from tokag_ros.ros.transforms import TransformLookup


class FrameDecoder:
    """Decodes a frame's messages, and looks up the camera's transforms at the image stamp.

    `rgb`, `depth_m`, `camera` and `pose_from_optical` are None until their step has succeeded.
    """

    def __init__(
        self, frame: Frame, target_frame: str, settings: FrameSettings, lookup: TransformLookup
    ) -> None:
        self.frame, self.settings, self._lookup = frame, settings, lookup
        self.stamp_s = frame.stamp_ns / NS_PER_S if frame.stamp_ns else None
        self._optical_frame_id = settings.optical_frame or frame.image.header.frame_id
        self.pose_frame_id = target_frame or settings.target_frame or self._optical_frame_id
        self.needs_plane_transform = settings.range_source == "plane" and bool(settings.plane_frame)
        self.rgb: RgbImage | None = None
        self.depth_m: NDArray[np.float32] | None = None
        self.camera: Camera | None = None
        self.pose_from_optical: NDArray[np.float64] | None = None  # [4, 4]
        self.transforms: dict[str, NDArray[np.float64]] = {}  # becomes `Reply.transforms`
        self.geometry_error: StatusError | None = None  # why no pose can be estimated
        self._optical_plane: tuple[float, ...] | None = None  # `plane` in the optical frame
        self._frame_poses: dict[str, NDArray[np.float64]] = {}  # of `settings.robot_frames`

    def decode_image(self) -> RgbImage:
        """Set and return `rgb`. Raises BadInput, or a StatusError if the camera is frozen."""
        self.rgb = decode_color(self.frame.image)
        image, max_age_s = self.frame.buffered_image, self.settings.max_frame_age
        if 0 < max_age_s * NS_PER_S < image.stamp_repeat_ns:
            raise StatusError(Status.STALE_IMAGE, image.describe_repeated_stamp(max_age_s))
        return self.rgb

    def decode_geometry(self) -> dict[str, Any]:
        """Decode depth and CameraInfo, look up tf, and return `geometry_arguments`.

        Call it after `decode_image`. A missing input sets `geometry_error`, and an invalid one
        raises BadInput.
        """
        assert self.rgb is not None
        if self.settings.range_source == "none":
            return {}
        if not _normalize_frame_id(self._optical_frame_id):
            raise BadInput(
                "the colour image's frame_id is empty, so a pose would have no reference frame; "
                "set it in the camera's driver, set optical_frame, or set range_source to none"
            )
        try:
            if self.settings.range_source == "depth":
                self.depth_m = self._decode_depth(self.rgb)
            self.camera = self._decode_camera(self.rgb)
            self._check_depth_info(self.camera)
            self._lookup_transforms()  # The stamp could leave tf's cache during inference.
        except StatusError as error:
            self.geometry_error = error
        return self.geometry_arguments

    @property
    def geometry_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `Grounder.ground` for a pose; empty if an input is missing."""
        if self.camera is None or (self.needs_plane_transform and self._optical_plane is None):
            return {}
        return {
            "depth_m": self.depth_m,
            "camera": self.camera,
            "plane": self._optical_plane,
            "frame_poses": self._frame_poses,
        }

    @property
    def depth_arguments(self) -> dict[str, Any]:
        """`geometry_arguments` for a method that has no use for a plane."""
        if self.camera is None or self.depth_m is None:
            return {}
        return {"depth_m": self.depth_m, "camera": self.camera, "frame_poses": self._frame_poses}

    def check_tf_frames(self, stamp_ns: int = 0) -> None:
        """Raise UnknownFrameError if a pose needs a frame that is not in the tf tree.

        It looks each transform up at `stamp_ns`, where 0 selects the latest.
        """
        if self.settings.range_source == "none" or not _normalize_frame_id(self._optical_frame_id):
            return
        plane_frames = [self.settings.plane_frame] if self.needs_plane_transform else []
        for target_frame in (self.pose_frame_id, *plane_frames, *self.settings.robot_frames):
            try:
                self._lookup_transform(target_frame, stamp_ns)
            except StatusError as error:
                if isinstance(error, UnknownFrameError):
                    raise

    def retry_transform_lookup(self) -> bool:
        """Repeat the tf lookup at the image stamp if it was the only geometry error.

        Returns True and clears `geometry_error` if the lookup succeeds.
        """
        # A zero stamp would select the latest transform, which is no longer the image's.
        if self.geometry_error and self.camera is not None and self.frame.stamp_ns:
            with contextlib.suppress(StatusError):
                self._lookup_transforms()
                self.geometry_error = None
                return True
        return False

    def lookup_camera_pose(self) -> NDArray[np.float64] | None:
        """Return the camera's [4, 4] pose in `pose_frame_id`.

        Returns None if that is the optical frame, if `range_source` is none, or if tf fails.
        """
        is_optical_frame = _is_same_frame(self.pose_frame_id, self._optical_frame_id)
        if is_optical_frame or self.settings.range_source == "none":
            return None
        if self.camera is not None:  # `decode_geometry` has made the lookup
            return self.pose_from_optical
        with contextlib.suppress(StatusError):
            return self._lookup_and_record_transform(self.pose_frame_id)
        return None

    def _decode_depth(self, rgb: RgbImage) -> NDArray[np.float32]:
        if self.frame.depth is None:
            raise self.frame.depth_error or StatusError(Status.NO_DEPTH, "the frame has no depth")
        self._check_frame_id(self.frame.depth, "depth", ALIGN_DEPTH_ADVICE)
        depth_m = decode_depth(self.frame.depth, self.settings.depth_scale)
        if not has_same_aspect_ratio(depth_m.shape, rgb.shape):
            (height, width), (depth_height, depth_width) = rgb.shape[:2], depth_m.shape
            raise BadInput(
                f"depth is {depth_width} x {depth_height} and colour is {width} x {height}, "
                f"which is a different aspect ratio; {ALIGN_DEPTH_ADVICE}"
            )
        return depth_m

    def _decode_camera(self, rgb: RgbImage) -> Camera:
        if self.frame.camera_info is None:
            raise StatusError(
                Status.NO_DEPTH,
                "the frame has no CameraInfo, so pixels cannot be unprojected; check the "
                "camera_info topic or request field, or set range_source to none",
            )
        advice = "use the colour camera's camera_info topic"
        self._check_frame_id(self.frame.camera_info, "camera_info", advice)
        camera = decode_camera(self.frame.camera_info, self.settings.rectified)
        height, width = rgb.shape[:2]
        if (camera.width, camera.height) != (width, height):
            raise BadInput(
                f"camera_info describes {camera.width} x {camera.height} pixels and the colour "
                f"image has {width} x {height}; {advice}, calibrated at this resolution"
            )
        return camera

    def _check_frame_id(self, message: Any, stream_name: str, advice: str) -> None:
        """Raise BadInput unless `message`'s frame_id is empty, the image's or `optical_frame`."""
        frame_id = _normalize_frame_id(message.header.frame_id)
        color_frame_id = _normalize_frame_id(self.frame.image.header.frame_id)
        if frame_id not in ("", color_frame_id, _normalize_frame_id(self.settings.optical_frame)):
            raise BadInput(
                f"{stream_name} is in the frame {frame_id!r} and colour in "
                f"{color_frame_id or self.settings.optical_frame!r}; {advice}"
            )

    def _check_depth_info(self, color_camera: Camera) -> None:
        """Raise BadInput if depth has a CameraInfo of its own that differs from `color_camera`."""
        depth, depth_info = self.frame.depth, self.frame.depth_info
        if depth is None or depth_info is None:
            return
        # Registered depth may share a namespace with the CameraInfo of the unregistered image.
        info_frame_id = _normalize_frame_id(depth_info.header.frame_id)
        if info_frame_id not in ("", _normalize_frame_id(depth.header.frame_id)):
            return
        try:
            check_depth_intrinsics(depth_info, color_camera)
        except BadInput:
            # A recorded request has no field for `depth_info`, so its replay would use this depth.
            self.frame, self.depth_m = dataclasses.replace(self.frame, buffered_depth=None), None
            raise

    def _lookup_transforms(self) -> None:
        # These come first, because inference cannot start without them.
        self._frame_poses = {
            name: np.linalg.inv(self._lookup_and_record_transform(name))
            for name in self.settings.robot_frames
        }
        pose_from_optical = self._lookup_and_record_transform(self.pose_frame_id)
        if self.needs_plane_transform:
            plane_from_optical = self._lookup_and_record_transform(self.settings.plane_frame)
            # Where p' = T p, the plane n . p' = 0 is (n T) . p = 0.
            optical_plane = np.array(self.settings.plane) @ plane_from_optical
            self._optical_plane = tuple(optical_plane.tolist())
        self.pose_from_optical = pose_from_optical

    def _lookup_and_record_transform(self, target_frame: str) -> NDArray[np.float64]:
        matrix = self._lookup_transform(target_frame, self.frame.stamp_ns)
        self.transforms[_normalize_frame_id(target_frame)] = matrix
        return matrix

    def _lookup_transform(self, target_frame: str, stamp_ns: int) -> NDArray[np.float64]:
        """Return the [4, 4] matrix from the optical frame to `target_frame`."""
        source_frame = self._optical_frame_id
        if _is_same_frame(target_frame, source_frame):
            return np.eye(4)
        try:
            return self._lookup(
                _normalize_frame_id(target_frame), _normalize_frame_id(source_frame), stamp_ns
            )
        except StatusError as error:
            raise type(error)(
                Status.NO_TRANSFORM,
                f"no transform from {source_frame!r} to {target_frame!r} at the image's stamp; "
                "check that /tf and /tf_static carry both frames, on the camera's clock "
                f"({error.message})",
            ) from error


def _normalize_frame_id(frame_id: str) -> str:
    """Remove ROS 1's leading slash, which tf2 strips from transforms and rejects in lookups."""
    return frame_id.removeprefix("/")


def _is_same_frame(frame_id: str, other_frame_id: str) -> bool:
    return _normalize_frame_id(frame_id) == _normalize_frame_id(other_frame_id)

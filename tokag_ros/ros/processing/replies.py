"""Runs one request on one frame, and transforms the result to the requested tf frame."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import RgbImage
from tokag_ros.core.errors import BadInput, InvalidRequest, Status, StatusError, UnknownFrameError
from tokag_ros.core.object_list import ObjectList
from tokag_ros.core.result import POSED_STATUSES, Result
from tokag_ros.core.settings import FrameSettings
from tokag_ros.grounding import Grounder
from tokag_ros.ros.camera.frames import Frame
from tokag_ros.ros.processing.frame_decoder import FrameDecoder
from tokag_ros.ros.processing.requests import Request
from tokag_ros.ros.transforms import TransformLookup


@dataclass(frozen=True, eq=False)
class Reply:
    """A result with the inputs that produced it. Its poses and points are in `pose_frame_id`."""

    result: Result | ObjectList
    frame: Frame | None = None  # None if the request failed before a frame was selected
    pose_frame_id: str = ""
    rgb: RgbImage | None = None
    depth_m: NDArray[np.float32] | None = None
    optical_frame: str = ""  # if not empty, it overrides the image's frame_id
    settings: FrameSettings | None = None
    # Each tf lookup's [4, 4] matrix from the optical frame, keyed by the target frame id.
    transforms: dict[str, NDArray[np.float64]] = dataclasses.field(default_factory=dict)
    request: Request | None = None

    @property
    def is_followed(self) -> bool:
        """Whether the tracker produced the result."""
        return isinstance(self.result, Result) and self.result.is_followed


def process_frame(
    grounder: Grounder,
    frame: Frame,
    request: Request,
    settings: FrameSettings,
    lookup: TransformLookup,
    is_cancelled: Callable[[], bool] | None = None,
) -> Reply:
    """Run `request` on `frame`. Expected failures become a status; Cancelled propagates.

    Missing depth or a missing transform gives a result in pixels, without poses. A tf frame that
    does not exist fails before inference.
    """
    decoder = FrameDecoder(frame, request.target_frame, settings, lookup)
    compute_result = functools.partial(run_request, grounder, decoder, request, is_cancelled)
    return build_reply(decoder, request, compute_result)


def run_request(
    grounder: Grounder,
    decoder: FrameDecoder,
    request: Request,
    is_cancelled: Callable[[], bool] | None,
) -> Result | ObjectList:
    """Decode the frame and run `request`. The result's poses are in the optical frame."""
    decoder.decode_image()
    decoder.decode_geometry()
    if isinstance(decoder.geometry_error, UnknownFrameError):
        raise decoder.geometry_error
    result = request.call_grounder(grounder, decoder, is_cancelled)
    # A missing transform may have arrived during inference. The request then runs again if it needs
    # that transform to express the plane or the approach in the optical frame.
    has_new_transform = (
        _has_geometry(result) or (isinstance(result, Result) and result.regions)
    ) and decoder.retry_transform_lookup()
    if has_new_transform and (decoder.needs_plane_transform or request.needs_camera_pose):
        result = request.call_grounder(grounder, decoder, is_cancelled)
    return result


def build_reply(
    decoder: FrameDecoder, request: Request, compute_result: Callable[[], Result | ObjectList]
) -> Reply:
    """Call `compute_result`, convert errors to statuses, and transform poses to the pose frame."""
    try:
        result = compute_result()
    except StatusError as error:
        result = request.result_type.from_error(error)
    except InvalidRequest as error:
        result = request.result_type(Status.INVALID_REQUEST, str(error))
    except BadInput as error:
        result = request.result_type(Status.BAD_INPUT, str(error))
    if geometry_error := decoder.geometry_error:
        result = _apply_geometry_error(result, geometry_error)
    elif decoder.pose_from_optical is not None:
        result = _transform_result(result, decoder.pose_from_optical)
    return Reply(
        result,
        decoder.frame,
        decoder.pose_frame_id,
        decoder.rgb,
        decoder.depth_m,
        decoder.settings.optical_frame,
        decoder.settings,
        decoder.transforms,
        request,
    )


def _has_geometry(result: Result | ObjectList) -> bool:
    """Return whether `result` may have 3D values, which are valid only with the frame's tf."""
    return result.status in POSED_STATUSES or (
        isinstance(result, Result) and result.opening is not None
    )


def _apply_geometry_error(result: Result | ObjectList, error: StatusError) -> Result | ObjectList:
    """Return `result` without 3D values and with `error`, unless it failed for another cause."""
    if not (_has_geometry(result) or result.status is error.status):
        return result
    if isinstance(result, Result):
        return result.with_status(error.status, error.message)
    objects = tuple(
        dataclasses.replace(item, box=None, grasps=(), why_no_grasp="", grasp_pixels=None)
        for item in result
    )
    return ObjectList(error.status, error.message, objects, timings=result.timings)


def _transform_result(
    result: Result | ObjectList, matrix: NDArray[np.float64]
) -> Result | ObjectList:
    """Return `result` with its 3D values multiplied by `matrix` [4, 4]."""
    if isinstance(result, ObjectList):
        return result.transform(matrix)
    regions = tuple(
        dataclasses.replace(
            region,
            pose=region.pose and region.pose.transform(matrix),
            grasps=tuple(grasp.transform(matrix) for grasp in region.grasps),
        )
        for region in result.regions
    )
    grasps = tuple(grasp.transform(matrix) for grasp in result.grasps)
    opening = result.opening and result.opening.transform(matrix)
    articulation = result.articulation and result.articulation.transform(matrix)
    return dataclasses.replace(
        result, regions=regions, grasps=grasps, opening=opening, articulation=articulation
    )

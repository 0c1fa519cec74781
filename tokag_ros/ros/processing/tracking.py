"""Grounds a request once, and then tracks its part through a sequence of frames."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokag_ros.arrays import RgbImage
from tokag_ros.core.errors import BadInput, Status, StatusError
from tokag_ros.core.observation import validate_observation
from tokag_ros.core.result import Result
from tokag_ros.core.settings import FrameSettings
from tokag_ros.following import ConfirmationFilter, Follower
from tokag_ros.geometry.masks import get_border_values
from tokag_ros.grounding import Grounder
from tokag_ros.ros.camera.frames import Frame
from tokag_ros.ros.processing.frame_decoder import FrameDecoder
from tokag_ros.ros.processing.replies import Reply, build_reply, run_request
from tokag_ros.ros.processing.requests import AffordanceRequest
from tokag_ros.ros.transforms import TransformLookup


class PosedImage(NamedTuple):
    """The tracker's input for a frame that gets no reply."""

    rgb: RgbImage
    camera_pose: NDArray[np.float64] | None  # [4, 4], from the optical frame to the pose frame
    stamp_s: float | None = None


class TrackedRequest:
    """A request that is grounded once and then tracked.

    Call `ground_frame` until `follower` is set, and then `track_frame` or `advance_without_result`.
    """

    def __init__(self, request: AffordanceRequest) -> None:
        self._request = request
        self._confirmation = ConfirmationFilter()
        self.follower: Follower | None = None

    def ground_frame(
        self,
        grounder: Grounder,
        frame: Frame,
        settings: FrameSettings,
        lookup: TransformLookup,
        is_cancelled: Callable[[], bool] | None = None,
    ) -> Reply:
        """Ground the request through the confirmation filter, and create `follower` on success."""
        decoder = FrameDecoder(frame, self._request.target_frame, settings, lookup)

        def compute_result() -> Result:
            result = run_request(grounder, decoder, self._request, is_cancelled)
            assert isinstance(result, Result)
            result = self._confirmation.filter_result(result, settings.min_confidence)
            if _can_start_tracking(result):
                assert decoder.rgb is not None
                self.follower = Follower.from_result(
                    decoder.rgb,
                    result,
                    camera_pose=decoder.lookup_camera_pose(),
                    stamp_s=decoder.stamp_s,
                    settings=settings,
                    models=grounder.models,
                    query=self._request.parse_query(),
                    **decoder.geometry_arguments,
                )
            return result

        return build_reply(decoder, self._request, compute_result)

    def track_frame(self, frame: Frame, settings: FrameSettings, lookup: TransformLookup) -> Reply:
        """Track the part into `frame`. No model runs: the caller schedules the corrections."""
        decoder = FrameDecoder(frame, self._request.target_frame, settings, lookup)

        def compute_result() -> Result:
            assert self.follower is not None
            observation = validate_observation(decoder.decode_image(), **decoder.decode_geometry())
            return self.follower.track_observation(
                observation, settings, decoder.lookup_camera_pose(), decoder.stamp_s
            )

        return build_reply(decoder, self._request, compute_result)

    def decode_posed_image(
        self, frame: Frame, settings: FrameSettings, lookup: TransformLookup
    ) -> PosedImage | None:
        """Return the input of `advance_without_result`, or None if the image is unusable."""
        decoder = FrameDecoder(frame, self._request.target_frame, settings, lookup)
        try:
            return PosedImage(decoder.decode_image(), decoder.lookup_camera_pose(), decoder.stamp_s)
        except (BadInput, StatusError):
            return None

    def advance_without_result(self, image: PosedImage | None) -> None:
        """Update the tracker's state with `image`, unless it is None or has another size."""
        assert self.follower is not None
        if image is not None and image.rgb.shape[1::-1] == self.follower.image_size:
            self.follower.advance_without_result(
                image.rgb, camera_pose=image.camera_pose, stamp_s=image.stamp_s
            )


def _can_start_tracking(result: Result) -> bool:
    """Return True for OK, and for NO_DEPTH unless the object touches the image border.

    The tracker would keep only the visible fragment of such an object, which rarely gets a pose.
    """
    if result.status is Status.NO_DEPTH and result.regions:
        mask = result.regions[0].mask if result.object_mask is None else result.object_mask
        return not get_border_values(mask).any()
    return result.status is Status.OK

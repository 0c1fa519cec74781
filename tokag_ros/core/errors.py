"""Status codes, exceptions and input limits. This module imports only the standard library."""

from __future__ import annotations

import enum

MAX_PIXELS = 8192 * 8192
MAX_SIDE_PX = 16384
MAX_TEXT_LENGTH = 200  # in characters, for the name of an action, an object or a part
MAX_EXAMPLES = 10_000
MAX_EXAMPLES_PER_PART = 16  # taught examples with the same action and object
MAX_GRASPS = 50
MAX_PARTS = 8
MAX_NAMES = 16  # in a request to list objects
MAX_OBJECTS = 32  # in its result
MAX_OBJECTS_PER_NAME = 12  # a detector gives 16 boxes for a name, and some are duplicates
MAX_RELATION_DEPTH = 2  # "the cup next to the bowl on the tray" has two levels
MAX_ANCHORS = 4  # the other objects that one phrase refers to
MAX_PLACEMENT_RADIUS_M = 1.0
MAX_ROBOT_LINKS = 64  # each costs a tf lookup for every frame
MAX_QUESTIONS = 16
MAX_PROMPT_LENGTH = 2000  # in characters


class Status(enum.IntEnum):
    """The constants of Affordance.msg. Zero is left out, so that an unset status is not OK."""

    OK = 1
    INVALID_REQUEST = 2
    NOT_READY = 3
    BUSY = 4
    NO_IMAGE = 5
    STALE_IMAGE = 6
    BAD_INPUT = 7
    OBJECT_NOT_FOUND = 8
    PART_NOT_FOUND = 9
    NO_DEPTH = 10
    NO_TRANSFORM = 11
    INFERENCE_FAILED = 12
    LOST = 13
    PREDICTED = 14


class StatusError(Exception):
    """A request fails with `status`. `Result.from_error` converts it for the caller.

    `object_score` is the detector's best score, if detection ran.
    """

    def __init__(self, status: Status, message: str, object_score: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.object_score = object_score


class UnknownFrameError(StatusError):
    """A requested frame is absent from the tf buffer at all stamps, so no pose can result."""


class InvalidRequest(ValueError):
    """The request's text or region of interest is invalid."""


class BadInput(ValueError):
    """The image, its depth or its calibration is invalid."""


class SettingError(ValueError):
    """A setting's name or value is invalid."""


class Cancelled(Exception):
    """The caller cancelled the request."""


def check_image_size(width: int, height: int) -> None:
    """Raise `BadInput` if the image is empty, or exceeds `MAX_PIXELS` or `MAX_SIDE_PX`."""
    if width < 1 or height < 1:
        raise BadInput(f"the image is empty ({width} x {height})")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_PX:
        raise BadInput(
            f"the image is {width} x {height}, which exceeds the limit of {MAX_PIXELS} pixels "
            f"in total or {MAX_SIDE_PX} per side; downscale it"
        )

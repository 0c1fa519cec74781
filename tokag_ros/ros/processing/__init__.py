"""Processes a request on a frame, for both the node and bag replay."""

from tokag_ros.ros.processing.frame_decoder import FrameDecoder
from tokag_ros.ros.processing.replies import Reply, process_frame
from tokag_ros.ros.processing.requests import (
    AffordanceRequest,
    DetectionRequest,
    PlacementRequest,
    Request,
    parse_roi,
)
from tokag_ros.ros.processing.tracking import PosedImage, TrackedRequest

__all__ = [
    "AffordanceRequest",
    "DetectionRequest",
    "FrameDecoder",
    "PlacementRequest",
    "PosedImage",
    "Reply",
    "Request",
    "TrackedRequest",
    "parse_roi",
    "process_frame",
]

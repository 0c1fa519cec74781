"""Compare the follower with OpenCV's CSRT and plain optical flow, on labelled clips.

    python benchmarks/following/baselines.py CLIPS flow csrt follower

Here the follower has no models; `tokag eval CLIPS` scores it with them.
CSRT needs opencv-contrib-python-headless in place of opencv-python-headless.
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np

from tokag_ros.core.errors import Status
from tokag_ros.core.result import Region, Result
from tokag_ros.evaluation import clips
from tokag_ros.following import Follower


def make_result(xy: np.ndarray) -> Result:
    return Result(Status.OK, regions=(Region(0, "", tuple(xy), 1.0, np.ones((1, 1), bool)),))


class Csrt:
    """Keeps the pixel at its relative position in the tracker's bounding box."""

    def __init__(self, rgb: np.ndarray, mask: np.ndarray, pixel: tuple[int, int]) -> None:
        box = cv2.boundingRect(mask.view(np.uint8))
        self._box_fraction_xy = np.subtract(pixel, box[:2]) / box[2:]
        self._tracker = cv2.TrackerCSRT.create()
        self._tracker.init(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), box)

    def step(self, rgb: np.ndarray) -> Result:
        is_found, box = self._tracker.update(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
        return (
            make_result(box[:2] + self._box_fraction_xy * box[2:])
            if is_found
            else Result(Status.LOST)
        )


class PlainFlow:
    """Shi-Tomasi corners, pyramidal Lucas-Kanade and a RANSAC affine fit, frame to frame."""

    def __init__(self, rgb: np.ndarray, mask: np.ndarray, pixel: tuple[int, int]) -> None:
        self._gray, self._mask = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), mask.view(np.uint8)
        self._pixel, self._warp = np.array([*pixel, 1]), np.eye(3)

    def step(self, rgb: np.ndarray) -> Result:
        previous, self._gray = self._gray, cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        mask = cv2.warpAffine(self._mask, self._warp[:2], previous.shape[::-1])
        corners = cv2.goodFeaturesToTrack(previous, 100, 0.01, 5, mask=mask)
        if corners is None or len(corners) < 3:
            return Result(Status.LOST)
        moved = cv2.calcOpticalFlowPyrLK(previous, self._gray, corners, None)[0]
        motion = cv2.estimateAffine2D(corners, moved)[0]
        if motion is None:
            return Result(Status.LOST)
        self._warp = np.vstack([motion, [0, 0, 1]]) @ self._warp
        return make_result(self._warp[:2] @ self._pixel)


METHODS = {
    "flow": PlainFlow,
    "csrt": Csrt,
    "follower": Follower,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    parser.add_argument("--every", type=float, default=5.0, help="seconds between starts")
    parser.add_argument("--first", type=float, default=0.0, help="the first start, in seconds")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    for name in arguments.methods:
        follow, start = METHODS[name], time.process_time()
        scores = clips.evaluate_tracker(
            arguments.clips, follow, interval_s=arguments.every, start_s=arguments.first
        )
        ms = 1000 * (time.process_time() - start) / scores["all"]["frames"]
        print(
            f"{name}, {ms:.1f} ms of CPU per frame with decoding\n{clips.format_report(scores)}",
            flush=True,
        )

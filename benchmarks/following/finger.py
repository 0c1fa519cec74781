"""Draw a gripper finger over a tracked object in a real RGB-D sequence with an approaching camera.

    python benchmarks/following/finger.py DIRECTORY

DIRECTORY is grasp_tracking/example_data of github.com/graspnet/anygrasp_sdk at b8eaafc. Its 30
frames are played forward and backward at half size. The reference is a run without the finger.
"""

import argparse
import itertools
import math
from pathlib import Path

import cv2
import numpy as np

from tokag_ros.core.result import Result
from tokag_ros.following import Follower
from tokag_ros.geometry import Camera

CAMERA = Camera.pinhole(640, 360, 463.6, 463.7, 325.4, 174.6)
# A box (x, y, width, height) for GrabCut, and the tracked pixel, in the first frame:
TARGETS = {
    "carrot": ((148, 138, 158, 58), (230, 166)),
    "ball": ((386, 142, 68, 68), (420, 176)),
    "toy": ((256, 168, 88, 82), (313, 210)),
}
COLORS = {"black": (30, 30, 32), "the object's": None}
GAPS_M = 0.012, 0.03, 0.1
FINGER_WIDTH_M, MAX_ERROR_M = 0.016, 0.02
ARRIVAL_INDEX, DEPARTURE_INDEX = 8, 40

Frame = tuple[np.ndarray, np.ndarray]


def read_frame(directory: Path, index: int) -> Frame:
    bgr = cv2.imread(str(directory / f"color_{index:03}.png"))
    depth_m = np.load(directory / f"depth_{index:03}.npy")[::2, ::2].astype(np.float32) / 1000
    return cv2.cvtColor(cv2.resize(bgr, (640, 360)), cv2.COLOR_BGR2RGB), depth_m


def draw_finger(frame: Frame, tip_xy: np.ndarray, range_m: float, color: np.ndarray) -> Frame:
    """The finger comes from below. Its edges are blurred in depth too, as a sensor's are."""
    rgb, depth_m = frame
    x, y = np.rint(tip_xy).astype(int).tolist()
    width_px = round(FINGER_WIDTH_M * CAMERA.fx / range_m)
    alpha = cv2.line(np.zeros_like(depth_m), (x, y), (x, 999), (1,), width_px)
    alpha = cv2.blur(alpha, (3, 3))
    finger_rgb = cv2.blendLinear(np.full_like(rgb, color), rgb, alpha, 1 - alpha)
    behind_m = np.where(depth_m > range_m, depth_m, range_m)
    return finger_rgb, np.where(alpha > 0, alpha * range_m + (1 - alpha) * behind_m, depth_m)


def track_frames(frames: list[Frame], mask: np.ndarray, pixel: tuple[int, int]) -> list[Result]:
    rgb, depth_m = frames[0]
    follower = Follower(rgb, mask, pixel, object_mask=mask, depth_m=depth_m, camera=CAMERA)
    return [follower.step(rgb, depth_m=depth_m) for rgb, depth_m in frames]


def get_status_letter(result: Result, reference: Result) -> str:
    """Return o(k), l(ost) or n(o depth). An OK far from the reference is W, and without one, ?."""
    if result.position and not reference.position:
        return "?"
    if result.position and math.dist(result.position, reference.position) > MAX_ERROR_M:
        return "W"
    return result.status.name[0].lower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    cv2.setNumThreads(1)
    frames = [read_frame(directory, index) for index in range(30)]
    frames += frames[-2::-1]
    for name, (box, pixel) in TARGETS.items():
        labels = np.zeros(frames[0][1].shape, np.uint8)
        cv2.setRNGSeed(0)
        cv2.grabCut(frames[0][0], labels, box, None, None, 2, cv2.GC_INIT_WITH_RECT)
        mask = labels % 2 == 1
        references = track_frames(frames, mask, pixel)
        print(
            f"{name}, no finger: {''.join(result.status.name[0].lower() for result in references)}"
        )
        return_error_m = math.dist(references[0].position, references[-1].position)
        print(f"  back in the first frame, {return_error_m:.3f} m from its first position")
        for (color_name, color), gap_m in itertools.product(COLORS.items(), GAPS_M):
            color = color or frames[0][0][pixel[::-1]]
            occluded_frames, target_xy = [], pixel
            for index, (frame, reference) in enumerate(zip(frames, references, strict=True)):
                distance_px = 12 * max(ARRIVAL_INDEX - index, index - DEPARTURE_INDEX, 0)
                target_xy = reference.pixel or target_xy
                tip_xy = np.add(target_xy, (0, distance_px - 5))
                if reference.position:  # otherwise the finger keeps its range
                    range_m = reference.position[2] - gap_m
                occluded_frames.append(draw_finger(frame, tip_xy, range_m, color))
            letters = map(get_status_letter, track_frames(occluded_frames, mask, pixel), references)
            print(f"  {color_name:12} color, {gap_m:5} m in front: {''.join(letters)}", flush=True)


if __name__ == "__main__":
    main()

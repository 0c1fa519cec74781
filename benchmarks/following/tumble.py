"""Track a mug that a hand tumbles, as a whole and by its handle, and write the two videos.

    python benchmarks/following/tumble.py DIRECTORY OUTPUT_DIRECTORY

DIRECTORY is the unlabelled cup-test/ of github.com/daihangpku/FoundationPose-plus-plus at bc23325f.
"""

import argparse
import itertools
from pathlib import Path

import cv2
import numpy as np

from tokag_ros.geometry import Camera
from tokag_ros.grounding import Grounder
from tokag_ros.grounding.drawing import overlay

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("output_directory", type=Path)
args = parser.parse_args()

(fx, _, cx), (_, fy, cy), _ = np.loadtxt(args.directory / "cam_K.txt")
camera = Camera.pinhole(1280, 720, fx, fy, cx, cy)
frames = [
    (
        cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB),
        np.load(args.directory / "depth" / f"{path.stem}.npz")["depth"],
    )
    for path in sorted((args.directory / "rgb").glob("*.png"))
]
grounder = Grounder.from_preset("cpu")
rgb, depth_m = frames[0]
first = grounder.ground(rgb, "hold", "mug", parts=["handle"], depth_m=depth_m, camera=camera)
object_mask, handle = first.object_mask, first.regions[0]
starts = {
    "mug": (object_mask, np.argwhere(object_mask).mean(0)[::-1]),
    "handle": (handle.mask, handle.pixel),
}
for name, start in starts.items():
    follower = grounder.follow(rgb, *start, object_mask=object_mask, depth_m=depth_m, camera=camera)
    codec, statuses = cv2.VideoWriter.fourcc(*"mp4v"), []
    video = cv2.VideoWriter(str(args.output_directory / f"{name}.mp4"), codec, 10, (1280, 720))
    for later_rgb, later_depth_m in frames[1:]:
        result = follower.step(later_rgb, depth_m=later_depth_m)
        video.write(cv2.cvtColor(overlay(later_rgb, result), cv2.COLOR_RGB2BGR))
        statuses.append(result.status.name)
    video.release()
    runs = (f"{len(list(run))} {status}" for status, run in itertools.groupby(statuses))
    print(f"{name}: {', '.join(runs)}")

"""Measure the drift and jitter of a tracked mug's pose in the world frame, with the cpu preset.

    python benchmarks/following/kitchen.py DIRECTORY [--unregistered] [--starts INDEX ...]

DIRECTORY is data/ of github.com/andyzeng/tsdf-fusion-python (7-Scenes, Shotton et al.).
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np

from tokag_ros.following import Follower
from tokag_ros.geometry import Camera, Pose
from tokag_ros.grounding import Grounder, Status

CAMERA = Camera.pinhole(640, 480, 525.0, 525.0, 320.0, 240.0)
DEPTH_FOCAL_PX = 585.0
BASELINE_M = 0.025  # from a Kinect's depth camera to its color camera
START_INDICES, FRAME_COUNT = range(30, 850, 50), 150

Frame = tuple[np.ndarray, np.ndarray, np.ndarray]


def read_frame(directory: Path, index: int, baseline_m: float = BASELINE_M) -> Frame:
    """Return the RGB image, the depth registered to it, and the color camera's pose [4, 4]."""
    stem = directory / f"frame-{index:06}"
    depth_mm = cv2.imread(f"{stem}.depth.png", cv2.IMREAD_UNCHANGED)
    depth_mm[depth_mm == 65535] = 0
    scaling = cv2.getRotationMatrix2D((CAMERA.cx, CAMERA.cy), 0, CAMERA.fx / DEPTH_FOCAL_PX)
    scaled_m = cv2.warpAffine(depth_mm, scaling, (640, 480), flags=cv2.INTER_NEAREST) / 1000
    rows, cols = np.nonzero(scaled_m)
    color_cols = np.rint(cols - CAMERA.fx * baseline_m / scaled_m[rows, cols]).astype(int).clip(0)
    depth_m = np.full(scaled_m.size, np.inf, np.float32)
    np.minimum.at(depth_m, rows * 640 + color_cols, scaled_m[rows, cols].astype(np.float32))
    camera_pose = np.loadtxt(f"{stem}.pose.txt")
    camera_pose[:3, 3] += baseline_m * camera_pose[:3, 0]
    rgb = cv2.cvtColor(cv2.imread(f"{stem}.color.jpg"), cv2.COLOR_BGR2RGB)
    return rgb, np.nan_to_num(depth_m, posinf=0).reshape(480, 640), camera_pose


def track_frames(
    follower: Follower, initial: Pose, frames: list[Frame], uses_tf: bool
) -> np.ndarray:
    """Return a row for each frame with the mug in view. `initial` is in the world frame.

    The columns are 1 if the part was tracked, the drift in cm, the rotation in degrees since the
    previous frame, 1 if `orientation_source` changed, and the step's CPU time in ms. A value that
    lacks a pose is NaN.
    """
    rows, previous = [], initial
    for rgb, depth_m, camera_pose in frames:
        start_s = time.process_time()
        result = follower.step(rgb, depth_m=depth_m, camera_pose=camera_pose if uses_tf else None)
        cpu_ms = 1000 * (time.process_time() - start_s)
        pose = result.regions[0].pose.transform(camera_pose) if result.status is Status.OK else None
        drift_cm = rotation_deg = is_source_change = np.nan
        if pose:
            drift_cm = 100 * np.linalg.norm(pose.position_m - initial.position_m)
        if pose and previous:
            rotation_vector = cv2.Rodrigues(pose.rotation @ previous.rotation.T)[0]
            rotation_deg = np.degrees(np.linalg.norm(rotation_vector))
            is_source_change = pose.orientation_source != previous.orientation_source
        x, y = CAMERA.project((np.linalg.inv(camera_pose) @ [*initial.position_m, 1])[:3])
        if 50 < x < 570 and 50 < y < 430:  # there is no depth nearer to the border
            is_tracked = result.heatmap is not None
            rows.append((is_tracked, drift_cm, rotation_deg, is_source_change, cpu_ms))
        previous = pose
    return np.reshape(rows, (-1, 5))


def summarize_rows(rows: np.ndarray) -> str:
    is_tracked, drifts_cm, rotations_deg, is_source_change, cpu_ms = rows.T
    same_source_deg = rotations_deg[is_source_change == 0]
    if not len(same_source_deg):
        return f"{len(rows)} frames in view, {is_tracked.sum():.0f} tracked, too few poses"
    return (
        f"{len(rows)} frames in view, tracked in {is_tracked.mean():.2f}, a pose in "
        f"{np.isfinite(drifts_cm).mean():.2f}; drift median {np.nanmedian(drifts_cm):.1f} cm, 95% "
        f"{np.nanquantile(drifts_cm, 0.95):.1f}; rotation median {np.median(same_source_deg):.1f} "
        f"degrees, maximum {same_source_deg.max():.0f}; at changes of orientation_source "
        f"{rotations_deg[is_source_change == 1].round()}; "
        f"median CPU time {np.median(cpu_ms):.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--unregistered", action="store_true", help="ignore the stereo baseline")
    parser.add_argument("--starts", type=int, nargs="+", default=START_INDICES, metavar="INDEX")
    args = parser.parse_args()
    baseline_m = 0.0 if args.unregistered else BASELINE_M
    cv2.setNumThreads(1)
    grounder, runs = Grounder.from_preset("cpu"), {False: [], True: []}
    for start in args.starts:
        rgb, depth_m, camera_pose = read_frame(args.directory, start, baseline_m)
        inputs = {"depth_m": depth_m, "camera": CAMERA}
        result = grounder.ground(rgb, "hold", "mug", **inputs)
        print(f"from {start}: {result.status.name} at {result.pixel}", flush=True)
        if not result.position:
            continue
        indices = range(start + 1, start + 1 + FRAME_COUNT)
        frames = [read_frame(args.directory, index, baseline_m) for index in indices]
        initial = result.regions[0].pose.transform(camera_pose)
        inputs |= {"settings": grounder.settings, "models": grounder.models}
        for uses_tf, rows in runs.items():
            inputs["camera_pose"] = camera_pose if uses_tf else None
            follower = Follower.from_result(rgb, result, **inputs)
            rows.append(track_frames(follower, initial, frames, uses_tf))
            print(f"  tf {uses_tf!s:5}: {summarize_rows(rows[-1])}", flush=True)
    for uses_tf, rows in runs.items():
        print(f"{len(rows)} runs, tf {uses_tf!s:5}: {summarize_rows(np.vstack(rows))}")


if __name__ == "__main__":
    main()

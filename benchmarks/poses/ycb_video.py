"""Measure how many of YCB-Video's objects get a pose on the object, with the true mask as heatmap.

    scripts/run python -m benchmarks.poses.ycb_video DATA_DIRECTORY --frames 50 75

DATA_DIRECTORY holds the BOP test scenes as test/000048 and so on, and the YCB meshes as
models/NNN_name/textured_simple.obj. A pose is on the object if it is within 2 cm of the mesh at
its labelled pose.
"""

import argparse
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from tokag_ros.geometry import Camera, Pose, estimate_surface_pose
from tokag_ros.geometry.masks import compute_distance_transform

SCENE_IDS = range(48, 54)
MAX_ERROR_M = 0.02
MIN_VALID_FRACTION = 0.15  # of a mask's pixels; an object with fewer readings counts as unmeasured


@dataclass(frozen=True)
class LabeledObject:
    name: str
    mask: np.ndarray
    depth_m: np.ndarray
    camera: Camera
    vertices_m: np.ndarray  # [N, 3], in the camera's optical frame
    object_id: int  # BOP's, from 1


def load_meshes(data_directory: Path) -> list[np.ndarray]:
    """Return each mesh's vertices in BOP's order and origin, the centre of the bounding box."""
    paths = data_directory.glob("models/*/textured_simple.obj")
    meshes = []
    for path in sorted(paths, key=lambda path: int(path.parent.name.split("_")[0])):
        lines = [line[2:] for line in path.read_text().splitlines() if line.startswith("v ")]
        vertices_m = np.loadtxt(lines, usecols=(0, 1, 2))
        meshes.append(vertices_m - (vertices_m.min(axis=0) + vertices_m.max(axis=0)) / 2)
    return meshes


def iterate_objects(
    data_directory: Path, frames: slice, min_visible_fraction: float
) -> Iterator[LabeledObject]:
    """Yield every labelled object in `frames` of each scene that is visible enough."""
    meshes = load_meshes(data_directory)
    for scene_id in SCENE_IDS:
        directory = data_directory / "test" / f"{scene_id:06}"
        cameras = json.loads((directory / "scene_camera.json").read_text())
        labels = json.loads((directory / "scene_gt.json").read_text())
        statistics = json.loads((directory / "scene_gt_info.json").read_text())
        for path in sorted(directory.glob("depth/*.png"))[frames]:
            key = str(int(path.stem))
            depth_m = cv2.imread(str(path), cv2.IMREAD_UNCHANGED).astype(np.float32)
            depth_m *= cameras[key]["depth_scale"] / 1000
            fx, _, cx, _, fy, cy = cameras[key]["cam_K"][:6]
            camera = Camera.pinhole(*depth_m.shape[::-1], fx, fy, cx, cy)
            for index, label in enumerate(labels[key]):
                mask_path = directory / "mask_visib" / f"{path.stem}_{index:06}.png"
                mask = cv2.imread(str(mask_path), cv2.IMREAD_GRAYSCALE) > 0
                vertices_m = meshes[label["obj_id"] - 1] @ np.reshape(label["cam_R_m2c"], (3, 3)).T
                vertices_m += np.divide(label["cam_t_m2c"], 1000)
                if mask.any() and statistics[key][index]["visib_fract"] >= min_visible_fraction:
                    name = f"{scene_id}/{mask_path.stem}"
                    yield LabeledObject(name, mask, depth_m, camera, vertices_m, label["obj_id"])


def iterate_peaks(mask: np.ndarray, seed: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield a name and x, y for each way of choosing a peak on the uniform heatmap."""
    yield "innermost pixel", cv2.minMaxLoc(compute_distance_transform(mask, kernel_size=3))[3]
    yield "first pixel", cv2.minMaxLoc(mask.view(np.uint8))[3]
    y, x = np.random.default_rng(seed).choice(np.argwhere(mask))
    yield "random pixel", (int(x), int(y))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--frames", type=int, nargs=2, default=(50, 75), metavar=("START", "STOP"))
    parser.add_argument("--min-visible-fraction", type=float, default=0.0)
    options = parser.parse_args()
    counts, failed_checks, times_s = defaultdict(Counter), Counter(), []
    items = iterate_objects(
        options.data_directory, slice(*options.frames), options.min_visible_fraction
    )
    unmeasured_count = 0
    for seed, item in enumerate(items):
        is_unmeasured = bool((item.depth_m[item.mask] > 0).mean() < MIN_VALID_FRACTION)
        unmeasured_count += is_unmeasured
        heatmap = item.mask.astype(np.float32)
        for peak_name, peak_xy in iterate_peaks(item.mask, seed):
            for object_mask in (item.mask, None):
                start_s = time.process_time()
                pose = estimate_surface_pose(
                    heatmap, item.mask, peak_xy, item.depth_m, item.camera, object_mask=object_mask
                )
                times_s.append(time.process_time() - start_s)
                if isinstance(pose, Pose):
                    error_m = np.linalg.norm(item.vertices_m - pose.position_m, axis=1).min()
                    outcome = "on" if error_m <= MAX_ERROR_M else "off"
                else:
                    failed_checks[pose.check.name] += 1
                    outcome = "unmeasured" if is_unmeasured else "refused"
                counts["no" if object_mask is None else "yes", peak_name][outcome] += 1
    print("| `object_mask` | peak | on the object | off it | refused | of those, unmeasured |")
    print("|---|---|---|---|---|---|")
    for (has_mask, peak_name), count in sorted(counts.items(), reverse=True):
        on_object = f"{count['on']} ({count['on'] / count.total():.1%})"
        refused = f"{count['refused'] + count['unmeasured']} | {count['unmeasured']}"
        print(f"| {has_mask} | {peak_name} | {on_object} | {count['off']} | {refused} |")
    print(f"Objects with readings on under {MIN_VALID_FRACTION:.0%} of the mask:", unmeasured_count)
    print("Failed checks:", dict(failed_checks.most_common()))
    median_ms, high_ms = 1000 * np.quantile(times_s, [0.5, 0.99])
    print(f"CPU time: median {median_ms:.1f} ms, 99th percentile {high_ms:.1f} ms")


if __name__ == "__main__":
    main()

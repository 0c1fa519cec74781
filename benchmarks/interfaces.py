"""Measure the latency of each interface in seconds, with the cpu preset on the demo's frame.

    scripts/run python benchmarks/interfaces.py [--zoom 5] [--only python node commands]

Every call gets different pixels, so that no image cache hits. Each command runs once, including
its start-up. The other figures are medians of three calls, or of nine for tracking.
"""

import argparse
import copy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import yaml
from sensor_msgs.msg import CameraInfo
from tokag_ros.srv import GraspAffordance, TeachAffordance

from tokag_ros.geometry import Camera
from tokag_ros.grounding import Grounder, Status
from tokag_ros.grounding.pictures import write_rgb
from tokag_ros.ros.conversions.decoding import decode_color, decode_depth
from tokag_ros.ros.demo.sample import build_sample_messages

sys.path.append(str(Path(__file__).parents[1] / "test"))
from bag_files import write_bag
from camera_messages import make_header, make_image
from node_harness import NODE_COMMAND, FakeCamera, NodeClient, build_ros_args, run_process

NAMESPACE = "/interfaces"
QUERY = {"action": "sit on", "object": "motorcycle"}
TAUGHT_QUERY = {"action": "sit on", "object": "machine 7"}
TRACKING_STEP_COUNT = 9
BAG_FRAME_COUNT = 30


class SampleFrame:
    """The demo's RGB-D frame, enlarged by the factor `scale`."""

    def __init__(self, scale: int) -> None:
        color_image, depth_image, camera_info = build_sample_messages(make_header())
        self.rgb = cv2.resize(decode_color(color_image), None, fx=scale, fy=scale)
        self.depth_m = decode_depth(depth_image).repeat(scale, 0).repeat(scale, 1)
        height, width = self.depth_m.shape
        k = np.reshape(camera_info.k, (3, 3)) * [[scale], [scale], [1]]
        self.camera_info = CameraInfo(width=width, height=height, k=k.ravel())
        self.camera = Camera.pinhole(width, height, k[0, 0], k[1, 1], *k[:2, 2])
        self.seat_xy = 230 * scale, 189 * scale
        self._depth_mm = np.rint(1000 * self.depth_m).astype(np.uint16)
        self._generator = np.random.default_rng(0)

    def make_noisy_rgb(self) -> np.ndarray:
        """Return `rgb` with new noise in its least significant bits."""
        return self.rgb ^ self._generator.integers(2, size=self.rgb.shape[1:], dtype=np.uint8)

    def build_messages(self, stamp_s: float) -> dict:
        camera_info = copy.copy(self.camera_info)
        camera_info.header = make_header(stamp_s)
        return {
            "camera_info": camera_info,
            "depth": make_image(self._depth_mm, "16UC1", stamp_s),
            "image": make_image(self.make_noisy_rgb(), "rgb8", stamp_s),
        }


def report_latency(
    name: str, call: Callable, repeat_count: int = 3, prepare: Callable = lambda: None
) -> None:
    """Print the median duration of `call`, running `prepare` untimed before each repetition.

    `call` must return a truthy value on success, because a failed request would be too fast.
    """
    durations_s = []
    for _ in range(repeat_count):
        prepare()
        start_s = time.perf_counter()
        assert call(), name
        durations_s.append(time.perf_counter() - start_s)
    print(f"{name:48}{statistics.median(durations_s):8.3f}", flush=True)


def measure_python_api(frame: SampleFrame, directory: Path) -> None:
    grounder = Grounder.from_preset("cpu", examples=str(directory / "examples"))
    grounder.warm_up()
    geometry = {"depth_m": frame.depth_m, "camera": frame.camera}
    ground = partial(grounder.ground, **QUERY, **geometry)
    teach = partial(grounder.teach, **TAUGHT_QUERY, point=frame.seat_xy)
    report_latency("Grounder.ground", lambda: ground(frame.make_noisy_rgb()).position)
    report_latency("with grasps", lambda: ground(frame.make_noisy_rgb(), grasps=3).position)
    report_latency("Grounder.teach", lambda: teach(frame.make_noisy_rgb()))
    result = ground(frame.rgb)
    follower = grounder.follow(
        frame.rgb, result.regions[0].mask, result.pixel, object_mask=result.object_mask, **geometry
    )
    images = iter([frame.make_noisy_rgb() for _ in range(TRACKING_STEP_COUNT)])
    report_latency(
        "Follower.step",
        lambda: follower.step(next(images), depth_m=frame.depth_m).status is Status.OK,
        TRACKING_STEP_COUNT,
    )
    grounder.close()


def measure_node(frame: SampleFrame, directory: Path) -> None:
    parameters = {"preset": "cpu", "examples": directory / "examples", "max_frame_age": 0.0}
    with (
        run_process([*NODE_COMMAND, *build_ros_args(NAMESPACE, **parameters)], directory / "log"),
        NodeClient(NAMESPACE) as client,
        FakeCamera(NAMESPACE, frame.build_messages, rate_hz=1.0),  # node_overhead.py uses 30 Hz.
    ):
        client.wait_for_status(Status.OK, **QUERY)
        fields = dict(QUERY)

        def wait_for_new_frame() -> None:
            fields["not_before"] = client.node.get_clock().now().to_msg()
            time.sleep(3.0)

        def request_grasps() -> bool:
            response = client.call_service(GraspAffordance, "grasp_affordance", **fields)
            return response.affordance.status == Status.OK

        def teach_part() -> bool:
            x, y = frame.seat_xy
            return client.call_service(
                TeachAffordance, "teach_affordance", **TAUGHT_QUERY, pixel_x=x, pixel_y=y
            ).success

        def run_goal() -> bool:
            goal_handle, _ = client.send_goal(**fields, max_results=1)
            return client.wait_for_goal(goal_handle).result.success

        for name, call in {
            "~/ground_affordance": lambda: client.ground(**fields).success,
            "with images": lambda: client.ground(**fields, include_images=True).success,
            "~/grasp_affordance": request_grasps,
            "~/teach_affordance": teach_part,
            "~/track_affordance, its first result": run_goal,
        }.items():
            report_latency(name, call, prepare=wait_for_new_frame)


def write_command_inputs(frame: SampleFrame, directory: Path) -> None:
    """Write `frame` as image files, as an evaluation index and as a bag at 30 Hz."""
    write_rgb(directory / "color.png", frame.rgb)
    np.save(directory / "depth.npy", frame.depth_m)
    calibration = {
        "image_width": frame.camera_info.width,
        "image_height": frame.camera_info.height,
        "camera_matrix": frame.camera_info.k.tolist(),
        "distortion_coefficients": [0.0] * 5,
    }
    (directory / "camera.yaml").write_text(yaml.safe_dump(calibration))
    radius_px = len(frame.rgb) // 20
    mask = cv2.circle(np.zeros_like(frame.rgb), frame.seat_xy, radius_px, (255,) * 3, cv2.FILLED)
    write_rgb(directory / "mask.png", mask)
    (directory / "index.csv").write_text(
        "image,mask,action,object\ncolor.png,mask.png,sit on,motorcycle\n"
    )
    records = [
        (f"/{topic}", stamp_s, message)
        for stamp_s in (1 + index / 30 for index in range(BAG_FRAME_COUNT))
        for topic, message in frame.build_messages(stamp_s).items()
    ]
    write_bag(directory / "bag", records)


def measure_commands(frame: SampleFrame, directory: Path) -> None:
    write_command_inputs(frame, directory)
    query = ["--action", "sit on", "--object", "motorcycle"]
    depth = ["--depth", "depth.npy", "--camera-info", "camera.yaml"]
    point = ["--point", *map(str, frame.seat_xy), "--set", "examples=examples"]
    tracking = ["--follow", "--video=out.mp4"]
    for name, arguments in {
        "ground, with an overlay": ["color.png", *query, *depth, "--overlay", "out.png"],
        "teach": ["color.png", *query, *point],
        "eval, one case": ["index.csv", "--fresh"],
        "replay, three frames": ["bag", *query, "--every", "10", "--out", "results"],
        f"replay, {BAG_FRAME_COUNT} tracked frames, with video": ["bag", *query, *tracking],
    }.items():
        subcommand = name.partition(",")[0]
        command = [sys.executable, "-m", "tokag_ros.cli.main", subcommand, "--preset=cpu"]
        options = {"cwd": directory, "stdout": subprocess.DEVNULL, "check": True}
        run_command = partial(subprocess.run, [*command, *arguments], **options)
        report_latency(f"tokag {name}", run_command, repeat_count=1)


def main() -> None:
    groups = {"python": measure_python_api, "node": measure_node, "commands": measure_commands}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoom", type=int, default=1, help="the scale of the 741 x 500 frame")
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    args = parser.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as directory:
            groups[name](SampleFrame(args.zoom), Path(directory))


if __name__ == "__main__":
    main()

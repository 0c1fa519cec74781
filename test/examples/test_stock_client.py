"""Tests messages and examples with the system's Python and cv_bridge, as a client uses them."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from camera_messages import make_header, make_rgb
from geometry_msgs.msg import TransformStamped
from node_harness import NODE_COMMAND, FakeCamera, NodeClient, build_ros_args, run_process
from rclpy.serialization import deserialize_message, serialize_message
from ros_packages import require_module
from sensor_msgs.msg import Image

from tokag_ros.ros.conversions.decoding import decode_color, decode_depth
from tokag_ros.ros.conversions.messages import build_image_message

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
# A ROS distribution's cv_bridge cannot be imported with the virtual environment's NumPy.
SYSTEM_PYTHON = os.environ.get("TOKAG_STOCK_PYTHON", f"{sys.base_prefix}/bin/python3")
ROUND_TRIP_SCRIPT = """
import pickle, sys
from cv_bridge import CvBridge
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import Image
message = deserialize_message(sys.stdin.buffer.read(), Image)
encoding = sys.argv[1]
pixels = CvBridge().imgmsg_to_cv2(message, encoding)
converted_message = CvBridge().cv2_to_imgmsg(pixels, encoding)
pickle.dump((pixels.tolist(), serialize_message(converted_message)), sys.stdout.buffer)
"""


@pytest.fixture(scope="module", autouse=True)
def _require_cv_bridge():
    probe = subprocess.run([SYSTEM_PYTHON, "-c", "import cv_bridge.boost"], capture_output=True)
    if probe.returncode:
        skip_or_fail = pytest.fail if os.environ.get("TOKAG_REQUIRE_ROS") == "1" else pytest.skip
        skip_or_fail("cv_bridge is available only in a system installation of ROS 2.")


def run_system_python(*arguments, **options):
    return subprocess.run([SYSTEM_PYTHON, *arguments], capture_output=True, timeout=300, **options)


RGB = make_rgb()
HEATMAP = (RGB[..., 0] / 255).astype(np.float32)


@pytest.mark.parametrize(
    ("array", "encoding", "expected_pixels", "decode", "expected_decoded"),
    [
        (HEATMAP, "32FC1", HEATMAP, decode_depth, HEATMAP),
        (RGB, "bgr8", RGB[..., ::-1], decode_color, RGB),
        (
            HEATMAP > 0.7,
            "mono8",
            (HEATMAP > 0.7) * 255,
            decode_color,
            np.dstack([HEATMAP > 0.7] * 3) * 255,
        ),
    ],
    ids=["heatmap", "overlay", "mask"],
)
def test_images_round_trip_with_cv_bridge(
    array, encoding, expected_pixels, decode, expected_decoded
):
    completed = run_system_python(
        "-c",
        ROUND_TRIP_SCRIPT,
        encoding,
        input=serialize_message(build_image_message(array, make_header())),
    )
    assert completed.returncode == 0, completed.stderr.decode()
    pixels, message = pickle.loads(completed.stdout)
    assert np.array_equal(pixels, expected_pixels)
    assert np.array_equal(decode(deserialize_message(message, Image)), expected_decoded)


def test_examples_run_against_node(tiny_models, tmp_path):
    namespace = f"/examples_{os.getpid()}"
    command = NODE_COMMAND + build_ros_args(
        namespace, preset="paper", max_new_tokens=2, **tiny_models
    )

    def run_example(name, action, *options, service="ground_affordance"):
        options = [*options, "--service", f"{namespace}/tokag/{service}"]
        return run_system_python(
            EXAMPLES_DIRECTORY / name, action, "cup", *options, cwd=tmp_path, text=True
        )

    camera_transform = TransformStamped(header=make_header(0, "table"), child_frame_id="camera")
    camera_transform.transform.translation.z = 0.74
    camera_transform.transform.rotation.x, camera_transform.transform.rotation.w = 1.0, 0.0
    with (
        run_process(command, tmp_path / "log"),
        FakeCamera(namespace) as camera,
        NodeClient(namespace) as client,
    ):
        broadcaster = require_module("tf2_ros").StaticTransformBroadcaster(camera.node)
        broadcaster.sendTransform(camera_transform)
        expected = client.wait_for_status(include_images=True).affordance
        client_run, invalid_run = run_example("client.py", "hold"), run_example("client.py", "")
        planner_run = run_example("grasp_inputs.py", "hold", "--target-frame=table")
        gripper_options = ["--target-frame=table", "--finger-joints=left", "--tip-offset=0.1"]
        no_grasp_run = run_example(
            "moveit_grasps.py", "hold", *gripper_options, service="grasp_affordance"
        )

    assert f"pixel {expected.pixel_x} {expected.pixel_y}\n" in client_run.stdout, client_run.stderr
    assert "0.740 m in camera" in client_run.stdout
    saved_heatmap = cv2.imread(str(tmp_path / "heatmap.png"), cv2.IMREAD_UNCHANGED)
    np.testing.assert_allclose(saved_heatmap / 255, decode_depth(expected.heatmap), atol=0.01)
    assert invalid_run.returncode == 1 and "The request failed" in invalid_run.stderr
    assert planner_run.returncode == 0, planner_run.stderr
    with np.load(tmp_path / "anygrasp.npz") as inputs:
        assert inputs["points"][inputs["region_steering"], 2] == pytest.approx(0.74)
    with np.load(tmp_path / "contact_graspnet.npz") as inputs:
        assert inputs["segmap"][expected.pixel_y, expected.pixel_x] == 1
        assert (inputs["camera_frame"], inputs["target_frame"]) == ("camera", "table")
        assert inputs["camera_to_target"] @ [1, 2, 0.74, 1] == pytest.approx([1, -2, 0, 1])
        assert inputs["stamp_ns"] > expected.header.stamp.sec * 10**9
    assert no_grasp_run.returncode == 1 and "The request failed: There is" in no_grasp_run.stderr

"""The node with the `cpu` preset's pretrained weights, which the first run downloads."""

import math

import numpy as np
import psutil
from camera_messages import make_header, make_image
from node_harness import (
    NODE_COMMAND,
    FakeCamera,
    NodeClient,
    build_ros_args,
    run_process,
    wait_until,
)
from sensor_msgs.msg import Image
from tokag_ros.srv import TeachAffordance

from tokag_ros.grounding import Status
from tokag_ros.ros.demo.sample import build_sample_messages

DOWNLOAD_TIMEOUT_S = 1800
FRONT_WHEEL_XY = (600, 380)


def check_teaching_on_earlier_frame(client, camera, affordance, examples_directory):
    """Teach the front wheel in `affordance`'s frame, after it has left the node's frame buffer."""
    build_sample_frame, black_rgb = camera.build_frame, np.zeros((48, 64, 3), np.uint8)
    camera.build_frame = lambda stamp_s: {"image": make_image(black_rgb, "rgb8", stamp_s)}
    for _ in range(20):
        camera.run_on_executor(camera.publish_frame)
    fields = {"action": "push", "object": "motorcycle", "stamp": affordance.header.stamp}
    fields |= {"pixel_x": FRONT_WHEEL_XY[0], "pixel_y": FRONT_WHEEL_XY[1]}
    assert client.set_parameters(examples=str(examples_directory)).successful
    with client.record_topic(Image, "tokag/overlay") as overlays:
        wait_until(lambda: client.node.count_publishers(f"{client.namespace}/tokag/overlay"))
        response = client.call_service(TeachAffordance, "teach_affordance", **fields)
        assert response.success, response.message
        assert wait_until(lambda: overlays)[0] == response.overlay
    assert response.overlay.header == affordance.header and response.overlay.width > 640

    # Depth validation may fail between the wheel's spokes.
    assert client.set_parameters(range_source="none").successful
    camera.build_frame = build_sample_frame
    camera.run_on_executor(camera.publish_frame)
    taught = client.wait_for_status(Status.OK, action="push", object="motorcycle").affordance
    assert response.example in taught.answer
    assert math.dist((taught.pixel_x, taught.pixel_y), FRONT_WHEEL_XY) < 110


def test_node_grounds_seat_uses_taught_part_and_frees_models_on_cleanup(namespace, tmp_path):
    color_image, depth_image, camera_info = build_sample_messages(make_header())
    messages = {"image": color_image, "depth": depth_image, "camera_info": camera_info}

    def build_frame(stamp_s):
        for message in messages.values():
            message.header = make_header(stamp_s)
        return messages

    command = [*NODE_COMMAND, *build_ros_args(namespace, preset="cpu", device="cpu")]
    with (
        run_process(command, tmp_path / "log") as process,
        NodeClient(namespace) as client,
        FakeCamera(namespace, build_frame, rate_hz=4.0) as camera,
    ):
        wait_until(
            lambda: "loading" not in client.ground(object="motorcycle").message, DOWNLOAD_TIMEOUT_S
        )
        affordance = client.wait_for_status(action="sit on", object="motorcycle").affordance

        position, camera_matrix = affordance.pose.pose.position, camera_info.k.reshape(3, 3)
        projection = camera_matrix @ (position.x, position.y, position.z) / position.z
        x, y = np.rint(projection[:2]).astype(int)
        depth_m = np.frombuffer(depth_image.data, np.float32).reshape(depth_image.height, -1)
        assert abs(depth_m[y, x] - position.z) < 0.02
        assert 170 < x < 370 and 150 < y < 220 and 2.0 < position.z < 2.8  # the seat's bounding box
        assert affordance.answer

        check_teaching_on_earlier_frame(client, camera, affordance, tmp_path / "taught")

        get_memory_info = psutil.Process(process.pid).memory_info
        loaded_rss_bytes = get_memory_info().rss
        assert client.request_transitions("deactivate", "cleanup")
        # SmolVLM-500M alone takes 1 GB in bfloat16.
        wait_until(lambda: get_memory_info().rss < loaded_rss_bytes - 800e6)

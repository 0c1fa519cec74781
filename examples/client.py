#!/usr/bin/env python3
"""Send one request to a running node, print the position and save the heatmap.

    python3 client.py hold cup

This needs a ROS 2 installation with cv_bridge, and this package's built messages, but not torch.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import rclpy
from geometry_msgs.msg import Quaternion
from rclpy.node import Node
from tokag_ros.srv import GroundAffordance


def build_query_parser(
    description: str, service_name: str = "ground_affordance"
) -> argparse.ArgumentParser:
    """Return a parser for the arguments that `call_service` reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("action")
    parser.add_argument("object")
    parser.add_argument("--service", default=f"/tokag/{service_name}")
    parser.add_argument("--target-frame", default="")
    parser.add_argument("--timeout", type=float, default=60.0, help="the timeout in seconds")
    return parser


@contextlib.contextmanager
def open_node() -> Iterator[Node]:
    """Initialize rclpy and yield a node. Both are shut down on exit."""
    rclpy.init(args=[])
    node = rclpy.create_node("tokag_example")
    try:
        yield node
    finally:
        node.destroy_node()
        rclpy.try_shutdown()


def call_service(node: Node, service_type: Any, args: argparse.Namespace, **fields: Any) -> Any:
    """Call `args.service` with the query in `args` and the additional request `fields`."""
    fields |= {"action": args.action, "object": args.object, "target_frame": args.target_frame}
    return send_request(node, service_type, args.service, args.timeout, **fields)


def send_request(node: Node, service_type: Any, name: str, timeout_s: float, **fields: Any) -> Any:
    """Call the service `name` with the request `fields`.

    Blocks and returns the response. Exits the process on a timeout, or if `success` is false.
    """
    client = node.create_client(service_type, name)
    if not client.wait_for_service(timeout_s):
        sys.exit(f"{name} is unavailable after {timeout_s:g} s. Start the node first.")
    future = client.call_async(service_type.Request(**fields))
    rclpy.spin_until_future_complete(node, future, timeout_sec=timeout_s)
    if not future.done():
        sys.exit(f"{name} did not respond within {timeout_s:g} s.")
    if not future.result().success:
        sys.exit(f"The request failed: {future.result().message}")
    return future.result()


def compute_rotation_matrix(quaternion: Quaternion) -> np.ndarray:
    """Return the matrix [3, 3] of the unit `quaternion`. Its columns are the rotated axes."""
    x, y, z, w = quaternion.x, quaternion.y, quaternion.z, quaternion.w
    skew_matrix = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * skew_matrix + 2 * skew_matrix @ skew_matrix


def main() -> None:
    # The import is local, so that the other examples can use this module without cv_bridge.
    from cv_bridge import CvBridge

    parser = build_query_parser(__doc__.splitlines()[0])
    parser.add_argument("--out", default="heatmap.png")
    args = parser.parse_args()
    with open_node() as node:
        affordance = call_service(node, GroundAffordance, args, include_images=True).affordance

    position, frame_id = affordance.pose.pose.position, affordance.pose.header.frame_id
    print(f"pixel {affordance.pixel_x} {affordance.pixel_y}")
    print(f"position {position.x:.3f} {position.y:.3f} {position.z:.3f} m in {frame_id}")

    # The heatmap is float32 [height, width], with values from 0 to 1.
    heatmap = CvBridge().imgmsg_to_cv2(affordance.heatmap)
    if not cv2.imwrite(args.out, cv2.convertScaleAbs(heatmap, alpha=255)):
        sys.exit(f"The heatmap could not be written to {args.out}.")
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()

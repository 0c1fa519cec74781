#!/usr/bin/env python3
"""Convert the node's response into the inputs of Contact-GraspNet and AnyGrasp.

    python3 grasp_inputs.py hold cup --target-frame base_link

This writes contact_graspnet.npz (depth, K, segmap) and anygrasp.npz (points, region_steering), both
in the camera's optical frame. Each also has stamp_ns, camera_frame, target_frame, and the 4 x 4
matrix camera_to_target at that stamp, which transforms the planner's grasps into target_frame.
"""

import argparse
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import rclpy
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.time import Time
from sensor_msgs.msg import CameraInfo, Image
from tokag_ros.msg import Affordance, Region
from tokag_ros.srv import GroundAffordance

DEPTH_MARGIN_M = 0.005  # The part's depth range is extended by this much at both ends.
TF_WARM_UP_S = 2.0  # The tf buffer fills for this long before the request.
TF_CACHE_MARGIN_S = 10.0  # The tf buffer's history is this much longer than the request timeout.
SPIN_TIMEOUT_S = 0.1


def build_contact_graspnet_inputs(
    affordance: Affordance, rectified: bool = False, camera_to_target: np.ndarray | None = None
) -> dict:
    """Return `depth` [H, W] in metres, its pinhole matrix `K` [3, 3] and `segmap` [H, W].

    Missing depth is 0, and `segmap` is 1 on the first region. `rectified` must equal the node's
    setting. `camera_to_target` [4, 4] is required if the region's points are not in the camera's
    frame. Raises ValueError if `affordance` has no part with measured depth.
    """
    if affordance.status != Affordance.OK:
        raise ValueError(f"The response has no part to grasp: {affordance.message}")
    region = affordance.regions[0]
    if region.position_source != Region.POSITION_DEPTH or not region.points.width:
        raise ValueError(
            "The planners need depth. Set range_source to depth, and request include_images."
        )
    if camera_to_target is None:
        if region.points.header.frame_id != affordance.header.frame_id:
            raise ValueError("The points are not in the camera's frame. Pass camera_to_target.")
        camera_to_target = np.eye(4)

    depth_m = np.nan_to_num(decode_image(affordance.depth, "<f4"), nan=0, posinf=0, neginf=0)
    mask = decode_image(region.mask, "u1")
    # The depth image may have a lower resolution than the colour image.
    depth_m = cv2.resize(depth_m, mask.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    camera_info = affordance.camera_info
    camera_matrix = compute_camera_matrix(camera_info, rectified)
    is_fisheye = camera_info.distortion_model == "equidistant"
    if not rectified and (is_fisheye or any(camera_info.d)):
        # Both planners assume a pinhole camera, so the images are undistorted. Nearest-neighbour
        # sampling avoids interpolated values across depth discontinuities.
        distortion_module = cv2.fisheye if is_fisheye else cv2
        coefficients, image_size = np.array(camera_info.d), mask.shape[::-1]
        maps = distortion_module.initUndistortRectifyMap(
            camera_matrix, coefficients, np.eye(3), camera_matrix, image_size, cv2.CV_32FC1
        )
        depth_m, mask = (cv2.remap(image, *maps, cv2.INTER_NEAREST) for image in (depth_m, mask))

    # The mask may include background that is visible through a handle. The region's points do
    # not, so the mask is restricted to their depth range.
    points_m = np.frombuffer(region.points.data, "<f4").reshape(-1, 3)
    point_depths_m = (points_m - camera_to_target[:3, 3]) @ camera_to_target[:3, 2]
    min_depth_m = point_depths_m.min() - DEPTH_MARGIN_M
    max_depth_m = point_depths_m.max() + DEPTH_MARGIN_M
    part_mask = (mask > 0) & (depth_m > min_depth_m) & (depth_m < max_depth_m)
    if not part_mask.any():
        raise ValueError("The part mask is empty, which AnyGrasp would treat as 'grasp anywhere'.")
    return {"depth": depth_m, "K": camera_matrix, "segmap": part_mask.astype(np.int32)}


def build_anygrasp_inputs(
    affordance: Affordance, rectified: bool = False, camera_to_target: np.ndarray | None = None
) -> dict:
    """Return the scene's `points` [N, 3] in metres, and `region_steering` [N], true on the part.

    AnyGrasp needs the whole scene for its collision checks. The arguments are those of
    `build_contact_graspnet_inputs`.
    """
    inputs = build_contact_graspnet_inputs(affordance, rectified, camera_to_target)
    rows, columns = np.nonzero(inputs["depth"] > 0)
    rays = np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(inputs["K"]).T
    return {
        "points": (rays * inputs["depth"][rows, columns, None]).astype(np.float32),
        "region_steering": inputs["segmap"][rows, columns] == 1,
    }


def decode_image(image: Image, dtype: str) -> np.ndarray:
    """Return `image` as [H, W]. The node's masks and depth have one channel and no row padding."""
    return np.frombuffer(image.data, dtype).reshape(image.height, image.width)


def compute_camera_matrix(camera_info: CameraInfo, rectified: bool) -> np.ndarray:
    """Return the intrinsics [3, 3] of the published image, after the driver's ROI and binning."""
    if rectified:
        matrix = np.array(camera_info.p).reshape(3, 4)[:, :3]
    else:
        matrix = np.array(camera_info.k).reshape(3, 3)
    matrix[:2, 2] -= (camera_info.roi.x_offset, camera_info.roi.y_offset)
    return matrix / [[max(camera_info.binning_x, 1)], [max(camera_info.binning_y, 1)], [1]]


def request_affordance_and_transform(
    node: Node, args: argparse.Namespace
) -> tuple[Affordance, np.ndarray]:
    """Call the service, and return its affordance with `camera_to_target` [4, 4].

    The matrix transforms from the camera's optical frame to the pose's frame, at the image stamp.
    """
    # The imports are local, so that the functions above can be copied without them.
    import tf2_ros
    from client import call_service, compute_rotation_matrix

    tf_buffer = tf2_ros.Buffer(Duration(seconds=args.timeout + TF_CACHE_MARGIN_S))
    tf2_ros.TransformListener(tf_buffer, node)
    # The node may use an image from before the request, so the tf history must start earlier.
    warm_up_deadline = time.monotonic() + TF_WARM_UP_S
    while time.monotonic() < warm_up_deadline:
        rclpy.spin_once(node, timeout_sec=SPIN_TIMEOUT_S)
    affordance = call_service(node, GroundAffordance, args, include_images=True).affordance

    target_frame = affordance.pose.header.frame_id.removeprefix("/")
    camera_frame = affordance.header.frame_id.removeprefix("/")
    camera_to_target = np.eye(4)
    if target_frame == camera_frame:
        return affordance, camera_to_target
    stamp, lookup_deadline = Time.from_msg(affordance.header.stamp), time.monotonic() + args.timeout
    while not tf_buffer.can_transform(target_frame, camera_frame, stamp):
        if time.monotonic() > lookup_deadline:
            sys.exit(
                f"tf has no transform from {camera_frame} to {target_frame} at the image stamp."
            )
        rclpy.spin_once(node, timeout_sec=SPIN_TIMEOUT_S)
    transform = tf_buffer.lookup_transform(target_frame, camera_frame, stamp).transform
    translation = transform.translation
    camera_to_target[:3, :3] = compute_rotation_matrix(transform.rotation)
    camera_to_target[:3, 3] = translation.x, translation.y, translation.z
    return affordance, camera_to_target


def main() -> None:
    from client import build_query_parser, open_node

    parser = build_query_parser(__doc__.splitlines()[0])
    parser.add_argument(
        "--rectified", action="store_true", help="use if the node has rectified=true"
    )
    parser.add_argument("--out", type=Path, default=Path(), help="the output directory")
    args = parser.parse_args()
    with open_node() as node:
        affordance, camera_to_target = request_affordance_and_transform(node, args)
    frame_metadata = {
        "stamp_ns": Time.from_msg(affordance.header.stamp).nanoseconds,
        "camera_frame": affordance.header.frame_id,
        "target_frame": affordance.pose.header.frame_id,
        "camera_to_target": camera_to_target,
    }
    args.out.mkdir(parents=True, exist_ok=True)
    input_builders = {
        "contact_graspnet": build_contact_graspnet_inputs,
        "anygrasp": build_anygrasp_inputs,
    }
    for planner_name, build_inputs in input_builders.items():
        try:
            inputs = build_inputs(affordance, args.rectified, camera_to_target)
        except ValueError as error:
            sys.exit(str(error))
        np.savez(args.out / f"{planner_name}.npz", **inputs, **frame_metadata)
        print(f"wrote {args.out / planner_name}.npz")


if __name__ == "__main__":
    main()

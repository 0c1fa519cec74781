"""RGB-D frames of a textured block on a table, from a wrist camera with a minimum range.

The table frame has +Z up. It is the fixed frame of the camera poses.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from moving_scenes import CAMERA, HEIGHT, WIDTH, make_texture
from obstacle_scenes import Box, make_box, make_camera_pose
from occlusion_scenes import Frame
from viewpoint_scenes import RAYS

from tokag_ros.core.request import Query
from tokag_ros.following import Follower
from tokag_ros.grounding import Region, Result, Status

BLOCK_SIZE_M = 0.09, 0.04, 0.05
TOP_M = np.array([0, 0, BLOCK_SIZE_M[2]])  # the tracked point, while the block is at the origin
MIN_RANGE_M, RATE_HZ = 0.25, 10
_RANDOM = np.random.default_rng(0)
_TABLE_RGB = make_texture(_RANDOM, 400, 400, 20) // 2
_BLOCK_RGB = make_texture(_RANDOM, 120, 120, 30)
_DEPTH_NOISE_M = _RANDOM.normal(0, 0.001, (HEIGHT, WIDTH)).astype(np.float32)


def make_block(x_m: float = 0.0, yaw_rad: float = 0.0) -> Box:
    return make_box((x_m, 0, BLOCK_SIZE_M[2] / 2), BLOCK_SIZE_M, yaw_rad)


BLOCK = make_block()
# It covers the block from the camera, 15 cm above the table.
HAND = make_box((0, -0.02, 0.15), (0.3, 0.1, 0.01))


def render_frame(
    range_m: float = 0.45,
    block: Box = BLOCK,
    obstacles: Sequence[Box] = (),
    elevation_deg: float = 80,
) -> Frame:
    """Render the view from `range_m` off `TOP_M`. Obstacles are black."""
    camera_pose = make_camera_pose(elevation_deg, range_m)
    camera_pose[:3, 3] += TOP_M
    origin_m, rays = camera_pose[:3, 3], cv2.transform(RAYS, camera_pose[:3, :3])
    depth_m = float(origin_m[2]) / -rays[..., 2]
    texels = (rays[..., :2] * depth_m[..., None] + origin_m[:2].astype(np.float32)) * 300 + 200
    rgb, directions = cv2.remap(_TABLE_RGB, texels, None, cv2.INTER_LINEAR), rays.reshape(-1, 3).T
    mask = np.zeros((HEIGHT, WIDTH), bool)
    for box in (block, *obstacles):
        hits_m = box.cast_rays(origin_m, np.ascontiguousarray(directions)).reshape(HEIGHT, WIDTH)
        is_hit = hits_m < depth_m
        depth_m[is_hit], rgb[is_hit], mask[is_hit] = hits_m[is_hit], 30, box is block
    local_m = (origin_m + rays[mask] * depth_m[mask, None] - block.center_m) @ block.rotation
    columns, rows = np.rint(local_m[:, :2] * 1000 + 60).astype(int).T
    rgb[mask] = _BLOCK_RGB[rows, columns]
    position_m = (block.center_m + TOP_M / 2 - origin_m) @ camera_pose[:3, :3]
    depth_m = np.where(depth_m > MIN_RANGE_M, depth_m + _DEPTH_NOISE_M, np.float32(0))
    pixel_xy = CAMERA.project(position_m)
    return Frame(0, rgb, depth_m, camera_pose, mask, mask, pixel_xy, position_m, not obstacles)


def remove_depth(frame: Frame) -> Frame:
    return dataclasses.replace(frame, depth_m=np.zeros_like(frame.depth_m))


INITIAL_FRAME = render_frame()
COVERED_FRAME = render_frame(obstacles=[HAND])
EMPTY_FRAME = render_frame(block=make_block(x_m=5))
STATIONARY_FRAMES = [INITIAL_FRAME] * 3  # enough to show that the block is stationary


def make_grounded_result(frame: Frame = INITIAL_FRAME) -> Result:
    """Return the result of a perfect grounding of `frame`, without a pose."""
    mask, pixel = frame.object_mask, tuple(map(round, frame.pixel_xy))
    region = Region(0, "", pixel, 0.9, mask)
    return Result(Status.OK, "", mask.astype(np.float32), mask, (region,), timings={"total": 1.0})


def track_frames(
    frames: Iterable[Frame],
    grasp_count: int = 0,
    result: Result | None = None,
    initial: Frame = INITIAL_FRAME,
    **options,
) -> list[Result]:
    """Track from `initial` through `frames`, at `RATE_HZ`. `options` go to `from_result`."""
    options.setdefault("query", Query.parse("hold", "block", grasps=grasp_count))
    follower = Follower.from_result(
        initial.rgb,
        result or make_grounded_result(initial),
        depth_m=initial.depth_m,
        camera=CAMERA,
        camera_pose=initial.camera_pose,
        stamp_s=0.0,
        **options,
    )
    frame_poses = options.get("frame_poses")
    return [
        follower.step(
            frame.rgb,
            depth_m=frame.depth_m,
            camera_pose=frame.camera_pose,
            stamp_s=index / RATE_HZ,
            frame_poses=frame_poses,
        )
        for index, frame in enumerate(frames, 1)
    ]


def replace_camera_pose(frames: Iterable[Frame], camera_pose: np.ndarray | None) -> list[Frame]:
    return [dataclasses.replace(frame, camera_pose=camera_pose) for frame in frames]


def join_statuses(results: Iterable[Result]) -> str:
    """Return a letter for each result: o(k), p(redicted), l(ost) or n(o depth)."""
    return "".join(result.status.name[0].lower() for result in results)

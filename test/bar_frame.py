"""An RGB-D frame of a bar on a table, from above. A heatmap in `ROI` gives a grasp across it."""

import numpy as np
from camera_messages import make_camera_info, make_image, make_rgb

WIDTH, HEIGHT, FOCAL_PX = 160, 120, 300.0
TABLE_M, TOP_M, BAR_WIDTH_M = 0.5, 0.47, 0.0314
ROI = (70, 35, 20, 50)
# With these settings, a random model's part mask covers the roi instead of a few fragments of it.
BROAD_HEATMAP_SETTINGS = {"power": 0.1, "blur": 0.3}
K = [FOCAL_PX, 0, 79.5, 0, FOCAL_PX, 59.5, 0, 0, 1]
RGB = make_rgb(WIDTH, HEIGHT)


def make_bar_depth_mm(offset_mm: int = 0) -> np.ndarray:
    depth_mm = np.full((HEIGHT, WIDTH), round(1000 * TABLE_M), np.uint16)
    depth_mm[25:95, 70:90] = round(1000 * TOP_M)
    return depth_mm + offset_mm


def make_bar_messages(*header_args, offset_mm: int = 0) -> dict:
    """Return the frame's messages by topic. `header_args` go to `make_header`."""
    info = make_camera_info(*header_args)
    info.width, info.height, info.k = WIDTH, HEIGHT, np.array(K, float)
    return {
        "camera_info": info,
        "depth": make_image(make_bar_depth_mm(offset_mm), "16UC1", *header_args),
        "image": make_image(RGB, "rgb8", *header_args),
    }


def assert_grasp_across_bar(position_m, closing_axis, width_m: float) -> None:
    """Check a grasp whose `position_m` and `closing_axis` are in the camera's optical frame."""
    assert abs(position_m[0]) < 0.008 and TOP_M < position_m[2] < TABLE_M
    assert abs(closing_axis[0]) > 0.9
    assert BAR_WIDTH_M < width_m <= 0.085

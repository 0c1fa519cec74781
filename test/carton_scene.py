"""A rendered frame of a carton and an open tray on a table, for pick-and-place tests."""

import numpy as np
from bar_frame import BROAD_HEATMAP_SETTINGS
from camera_messages import make_camera_info, make_image
from named_scenes import CAMERA, SETTINGS, TABLE_RGB, NamedScene, make_bin, make_block

from tokag_ros.models.detections import ProbabilityMap

CARTON_XY_M, CARTON_SIZE_M, TRAY_XY_M = (0.2, 0.0), (0.04, 0.06, 0.08), (-0.02, 0.0)
SCENE = NamedScene(
    [("carton", make_block(*CARTON_XY_M, CARTON_SIZE_M)), ("tray", make_bin(*TRAY_XY_M, 0.16))]
)
OBJECT_RGBS = {"carton": (200, 40, 40), "tray": (40, 60, 160)}
SCENE_SETTINGS = BROAD_HEATMAP_SETTINGS | {
    name: SETTINGS[name] for name in ("zoom", "soft_mask", "object_threshold", "min_object_area")
}


def make_scene_messages(*header_args) -> dict:
    """Return the frame's messages by topic. `header_args` go to `make_header`."""
    _, depth_m, indices = SCENE.images
    rgb = np.uint8([*OBJECT_RGBS.values(), TABLE_RGB])[indices]
    info = make_camera_info(*header_args)
    info.width, info.height = CAMERA.width, CAMERA.height
    info.k = np.array([CAMERA.fx, 0, CAMERA.cx, 0, CAMERA.fy, CAMERA.cy, 0, 0, 1], float)
    return {
        "camera_info": info,
        "depth": make_image(depth_m.astype(np.float32), "32FC1", *header_args),
        "image": make_image(rgb, "rgb8", *header_args),
    }


def install_scene_detector(detector) -> None:
    """Make `detector` return the true masks for the names in `SCENE`, in any crop."""
    detect_other_object = detector.detect_object

    def detect_object(rgb, name):
        if name not in OBJECT_RGBS:
            return detect_other_object(rgb, name)
        is_object = (rgb == OBJECT_RGBS[name]).all(axis=-1)
        return ProbabilityMap(np.where(is_object, 0.9, 0.01).astype(np.float32))

    detector.detect_object = detect_object

"""Tabletop scenes of named boxes, and a `Grounder` on random models that detects them by name.

Positions are in the table frame: +X is the camera's right, +Y is away from it, and +Z is up.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from obstacle_scenes import WIDE_CAMERA, Box, ObstacleScene, make_box, make_camera_pose

from tokag_ros.grounding import Grounder
from tokag_ros.models.detections import ProbabilityMap

CAMERA = WIDE_CAMERA
TABLE_RGB, OBJECT_RGB = (200, 170, 120), (40, 60, 160)
SETTINGS = {"device": "cpu", "dtype": "float32", "zoom": True, "soft_mask": True}
SETTINGS |= {"object_threshold": 0.5, "min_object_area": 0.001, "max_new_tokens": 2}
SETTINGS |= {"min_image_size": 256, "max_image_size": 256}


def make_block(x_m, y_m, size_m=(0.06, 0.06, 0.06), base_m=0.0, **options) -> list[Box]:
    return [make_box((x_m, y_m, base_m + size_m[2] / 2), size_m, **options)]


def make_bin(x_m, y_m, side_m=0.2, height_m=0.06) -> list[Box]:
    """Return an open box, whose floor is 5 mm above the table."""
    boxes = make_block(x_m, y_m, (side_m, side_m, 0.005))
    for offset_m in (-side_m / 2, side_m / 2):
        boxes += make_block(x_m + offset_m, y_m, (0.008, side_m, height_m))
        boxes += make_block(x_m, y_m + offset_m, (side_m, 0.008, height_m))
    return boxes


@dataclass(frozen=True, eq=False)
class NamedScene:
    objects: list[tuple[str, list[Box]]]
    elevation_deg: float = 50.0

    @property
    def to_table(self) -> np.ndarray:
        return make_camera_pose(self.elevation_deg, 0.8)

    @cached_property
    def images(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Colour, noisy depth, and each pixel's index in `objects`, or -1 on the table."""
        first, *others = [box for _, boxes in self.objects for box in boxes]
        depth_m, labels = ObstacleScene(first, others, self.to_table, baseline_m=0.03).render()
        indices = [index for index, (_, boxes) in enumerate(self.objects) for _ in boxes]
        indices = np.insert(indices, 1, -1)[labels]
        return np.uint8(np.where(indices[..., None] < 0, TABLE_RGB, OBJECT_RGB)), depth_m, indices

    def get_index(self, pixel_xy: tuple[int, int]) -> int:
        return int(self.images[2][pixel_xy[::-1]])

    def get_geometry(self, has_depth: bool = True) -> dict:
        return {"depth_m": self.images[1], "camera": CAMERA} if has_depth else {}

    def stub_detector(self, grounder: Grounder, monkeypatch) -> np.ndarray:
        """Make `grounder` detect each object by its name, and return the colour image."""

        def detect_object(rgb, name):
            indices = [index for index, item in enumerate(self.objects) if item[0] in name]
            return ProbabilityMap(
                np.where(np.isin(self.images[2], indices), 0.9, 0.01).astype("f4")
            )

        monkeypatch.setattr(grounder.models.segmenter, "detect_object", detect_object)
        return self.images[0]


def build_grounder(tiny_models) -> Grounder:
    return Grounder.from_preset("paper", **SETTINGS, **tiny_models)

"""Segmentation of synthetic depth images, taken from straight above."""

import numpy as np
import pytest

from tokag_ros.geometry import Camera
from tokag_ros.geometry.tabletop import segment_tabletop

CAMERA = Camera.pinhole(640, 480, 600, 600, 320, 240)


def render_table(*objects):
    """Return a small table above a larger floor, with `objects` as (box_xyxy, height_m)."""
    depth_m = np.random.default_rng(0).normal(1.5, 0.001, (480, 640)).astype(np.float32)
    depth_m[100:400, 150:500] -= 0.7
    for (left, top, right, bottom), height_m in objects:
        depth_m[top:bottom, left:right] -= height_m
    return depth_m


@pytest.mark.parametrize("stride", [1, 4])
def test_objects_on_table_are_segmented_although_floor_is_larger(stride):
    boxes_xyxy = [(200, 160, 280, 260), (380, 300, 440, 360)]
    depth_m = render_table(*((box, 0.04) for box in boxes_xyxy))
    segmentation = segment_tabletop(depth_m[::stride, ::stride], CAMERA)
    np.testing.assert_allclose(segmentation.plane, (0, 0, -1, 0.8), atol=0.005)
    np.testing.assert_allclose(segmentation.boxes_xyxy * (640, 480, 640, 480), boxes_xyxy, atol=4)


def test_small_table_far_above_the_floor_is_the_surface():
    depth_m = np.random.default_rng(0).normal(2.5, 0.001, (480, 640)).astype(np.float32)
    depth_m[180:300, 260:380] -= 1.8
    depth_m[220:270, 290:350] -= 0.02
    segmentation = segment_tabletop(depth_m, CAMERA)
    np.testing.assert_allclose(segmentation.plane, (0, 0, -1, 0.7), atol=0.005)
    assert len(segmentation.boxes_xyxy) == 1


def test_adjacent_objects_are_split_at_depth_step():
    depth_m = render_table(((200, 160, 280, 260), 0.04), ((280, 160, 340, 260), 0.12))
    assert len(segment_tabletop(depth_m, CAMERA).boxes_xyxy) == 2


def test_large_flat_face_is_an_object():
    segmentation = segment_tabletop(render_table(((200, 160, 350, 300), 0.04)), CAMERA)
    assert len(segmentation.boxes_xyxy) == 1


def test_empty_table_has_no_object():
    assert segment_tabletop(render_table(), CAMERA).boxes_xyxy.shape == (0, 4)


@pytest.mark.parametrize(
    "depth_m",
    [
        np.zeros((480, 640)),
        np.full((480, 640), np.nan),
        np.full((480, 640), np.inf),
        np.ones((1, 1)),
        np.random.default_rng(0).uniform(0.3, 3, (480, 640)),
    ],
    ids=["zero", "nan", "inf", "one_pixel", "noise"],
)
def test_depth_without_plane_gives_none(depth_m):
    assert segment_tabletop(depth_m, CAMERA) is None

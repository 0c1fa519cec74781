"""Corrections, with a stub segmenter that separates an ellipse from a green table by color."""

import functools
import types

import cv2
import numpy as np
import pytest
from moving_scenes import CAMERA, HEIGHT, WIDTH, make_texture

from tokag_ros.core.errors import Status
from tokag_ros.following import Follower

RED, BLUE, GREEN = (190, 50, 50), (60, 50, 190), (50, 150, 60)


class ColorSegmenter:
    """Segments everything that is not green, whatever the prompt."""

    call_count = 0

    def segment_box(self, rgb, _):
        self.call_count += 1
        logits = cv2.resize(rgb, (128, 128)).astype(np.float32) @ np.float32([1, -2, 1])
        return logits[None], np.ones(1)

    segment_point = segment_box


@functools.cache
def render_texture(seed, color):
    gray = make_texture(np.random.default_rng(seed), WIDTH, HEIGHT, 30)[..., :1].astype(float)
    return (gray - gray.mean() + color).clip(0, 255).astype(np.uint8)


def render_ellipse(x, axes=(30, 24), side=1, color=RED):
    """Return the image and the mask of an ellipse at column `x`. `side` seeds its texture."""
    mask = cv2.ellipse(np.zeros((HEIGHT, WIDTH), np.uint8), (x, 120), axes, 0, 0, 360, 1, -1) > 0
    foreground = np.roll(render_texture(side, color), x, 1)
    return np.where(mask[..., None], foreground, render_texture(0, GREEN)), mask


def make_follower(mask=None, segmenter=None):
    rgb, true_mask = render_ellipse(100)
    models = types.SimpleNamespace(outliner=segmenter or ColorSegmenter())
    mask = true_mask if mask is None else mask
    return Follower(rgb, mask, (100, 120), models=models), models.outliner


def track_static_image(follower, rgb, frame_count):
    """Track `rgb` for `frame_count` frames, and return the last result."""
    return [follower.step(rgb) for _ in range(frame_count)][-1]


def test_correction_removes_drift_when_applied_frames_later():
    follower, _ = make_follower(mask=render_ellipse(96)[1])  # as if it had drifted by 4 pixels
    for x in (*range(100, 140, 4), *[140] * 115):
        follower.advance_without_result(render_ellipse(x)[0])
    correction = follower.create_correction()
    correction.run()
    for x in range(140, 160, 4):
        follower.advance_without_result(render_ellipse(x)[0])
    rgb, mask = render_ellipse(160)
    uncorrected = follower.step(rgb)
    follower.apply_correction(correction)
    corrected = follower.step(rgb)
    assert np.subtract(corrected.pixel, uncorrected.pixel) == pytest.approx((4, 0), abs=1)
    assert (uncorrected.object_mask & ~mask).sum() > 3 * (corrected.object_mask & ~mask).sum()


def test_segmenter_error_that_the_first_frame_also_has_is_not_corrected():
    def segment_with_hole(rgb, prompt):
        logits, quality = ColorSegmenter().segment_box(rgb, prompt)
        logits[:, 56:72, 54:74] = -100
        return logits, quality

    follower, _ = make_follower(segmenter=types.SimpleNamespace(segment_box=segment_with_hole))
    for x in (*range(100, 140, 4), *[140] * 115):
        follower.advance_without_result(render_ellipse(x)[0])
    correction = follower.create_correction()
    correction.run()
    assert correction.template is None


@pytest.mark.parametrize("interval_s", [0.1, 0.2])
def test_small_part_keeps_its_pose_when_a_correction_reshapes_the_object(interval_s):
    def render_frame(x):
        rgb, mask = render_ellipse(x, (60, 48))
        return {"rgb": rgb, "depth_m": np.where(mask, 0.6, 0.7).astype(np.float32)}

    def segment_without_right_end(rgb, prompt):
        logits, quality = segmenter.segment_box(rgb, prompt)
        if segmenter.call_count > 1:
            logits[:, :, 80:] = -100
        return logits, quality

    segmenter = ColorSegmenter()
    outliner = types.SimpleNamespace(segment_box=segment_without_right_end)
    follower = Follower(
        **render_frame(100),
        part_mask=render_ellipse(100, (14, 14))[1],
        pixel=(100, 120),
        object_mask=render_ellipse(100, (60, 48))[1],
        camera=CAMERA,
        stamp_s=0.0,
        models=types.SimpleNamespace(outliner=outliner),
    )
    for index in range(1, 50):
        result = follower.step(**render_frame(100 + index), stamp_s=index * interval_s)
        assert result.status is Status.OK, index
        assert result.pixel == pytest.approx((100 + index, 120), abs=2)
    assert segmenter.call_count > 1 and not result.object_mask[120, 205]


def test_lost_object_is_reacquired_from_another_side():
    other_side_rgb, _ = render_ellipse(110, (22, 34), side=2)
    without_models = Follower(render_ellipse(100)[0], render_ellipse(100)[1], (100, 120))
    follower, _ = make_follower()
    for tracker in (without_models, follower):
        assert track_static_image(tracker, render_texture(3, BLUE), 2).status is Status.LOST
    assert track_static_image(without_models, other_side_rgb, 15).status is Status.LOST
    result = track_static_image(follower, other_side_rgb, 15)
    assert result.pixel == pytest.approx((110, 120), abs=2)


def test_object_that_was_last_seen_in_part_is_reacquired_at_its_initial_size():
    def render_frame(axes, side):
        rgb, mask = render_ellipse(100, axes, side)
        return {"rgb": rgb, "depth_m": np.where(mask, 0.6, 0.7).astype(np.float32)}

    first, mask = render_frame((30, 24), 1), render_ellipse(100)[1]
    models = types.SimpleNamespace(outliner=ColorSegmenter())
    follower = Follower(
        first["rgb"], mask, (100, 120), depth_m=first["depth_m"], camera=CAMERA, models=models
    )
    for radius_px in range(29, 14, -1):
        follower.step(**render_frame((radius_px, round(0.8 * radius_px)), 1))
    track_static_image(follower, render_texture(3, BLUE), 2)
    results = [follower.step(**render_frame((26, 32), 2)) for _ in range(15)]
    assert results[-1].status is Status.OK


@pytest.mark.parametrize("options", [{"x": 110, "color": BLUE}, {"x": 190}])
def test_object_of_other_color_or_position_is_not_reacquired(options):
    follower, _ = make_follower()
    track_static_image(follower, render_texture(3, BLUE), 2)
    rgb, _ = render_ellipse(axes=(22, 34), side=2, **options)
    assert track_static_image(follower, rgb, 25).status is Status.LOST


def test_region_that_segmenter_does_not_reproduce_gets_no_corrections():
    follower, segmenter = make_follower(mask=render_ellipse(100, (14, 14))[1])
    track_static_image(follower, render_texture(3, BLUE), 2)
    assert track_static_image(follower, render_ellipse(100, side=2)[0], 35).status is Status.LOST
    assert segmenter.call_count == 1


def test_segmenter_failure_is_logged_and_tracking_continues(caplog):
    def raise_error(*_):
        raise RuntimeError("out of memory")

    follower, _ = make_follower(segmenter=types.SimpleNamespace(segment_box=raise_error))
    track_static_image(follower, render_texture(3, BLUE), 2)
    track_static_image(follower, render_ellipse(110, (22, 34), side=2)[0], 12)
    assert "out of memory" in caplog.text
    assert track_static_image(follower, render_ellipse(100)[0], 4).status is Status.OK


@pytest.mark.parametrize(("last_row", "expected"), [(135, Status.OK), (HEIGHT, Status.LOST)])
def test_new_view_may_protrude_but_is_rejected_with_a_finger_in_front(last_row, expected):
    """A strip 4 cm nearer ends inside the object as a handle does, or leaves it as a finger."""
    rgb, mask = render_ellipse(100)
    depth_m = np.where(mask, 0.6, 0.7).astype(np.float32)

    def segment_above_row_154(rgb, prompt):
        logits, quality = ColorSegmenter().segment_box(rgb, prompt)
        logits[:, 97:] = -100
        return logits, quality

    segmenter = types.SimpleNamespace(
        segment_box=segment_above_row_154, segment_point=segment_above_row_154
    )
    models = types.SimpleNamespace(outliner=segmenter)
    follower = Follower(
        rgb, mask, (100, 120), object_mask=mask, depth_m=depth_m, camera=CAMERA, models=models
    )
    track_static_image(follower, render_texture(3, BLUE), 2)
    rgb, mask = render_ellipse(100, (22, 34), side=2)
    depth_m = np.where(mask, 0.6, 0.7).astype(np.float32)
    rgb[110:last_row, 94:107], depth_m[110:last_row, 94:107] = RED, 0.56
    results = [follower.step(rgb, depth_m=depth_m) for _ in range(15)]
    assert results[-1].status is expected

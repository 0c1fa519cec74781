"""The backlog of frames that arrive while a tracking goal's first frame is being grounded."""

import numpy as np
import pytest

from tokag_ros.ros.node.tracking_loop import FrameBacklog
from tokag_ros.ros.processing import PosedImage

FRAME_COUNT = 300


def make_indexed_image(index):
    """Return a noise image whose camera pose matrix is filled with `index`."""
    rgb = np.random.default_rng(index).integers(0, 256, (24, 32, 3), np.uint8)
    return PosedImage(rgb, np.full((4, 4), index))


@pytest.mark.parametrize("limit", [{"max_frame_count": 20}, {"max_bytes": 30_000}])
def test_full_backlog_stays_within_limits_and_samples_frames_evenly(limit):
    backlog = FrameBacklog(**limit)
    for index in range(FRAME_COUNT):
        backlog.add_image(make_indexed_image(index))
        assert len(backlog) <= backlog.max_frame_count and backlog.byte_count <= backlog.max_bytes
    indices = [backlog.pop_oldest()[1][0, 0] for _ in range(len(backlog))]
    gaps = np.diff([0, *indices, FRAME_COUNT])
    assert len(indices) > 8 and gaps.min() >= 0 and gaps.max() <= 1.1 * np.median(gaps)


def test_backlog_drops_frames_without_motion():
    backlog, rgb = FrameBacklog(), np.full((120, 160, 3), (200, 90, 30), np.uint8)
    for brightness_offset in (0, 2, 1):
        backlog.add_image(PosedImage(rgb + brightness_offset, None))
    assert len(backlog) == 1
    assert backlog.pop_oldest()[0] == pytest.approx(rgb, abs=3)

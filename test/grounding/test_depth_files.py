"""Depth in every lossless format gives the same metres."""

import cv2
import numpy as np
import pytest
from PIL import Image

from tokag_ros.core import errors
from tokag_ros.grounding import BadInput
from tokag_ros.grounding.pictures import read_depth_m

# Asymmetric, so that a flip or a transposition shows.
MILLIMETRES = np.arange(700, 700 + 6 * 8, dtype=np.uint16).reshape(6, 8)
METRES = (MILLIMETRES / 1000).astype(np.float32)
OPAQUE = np.full_like(MILLIMETRES, 65535)


def write_depth(path, content):
    if path.suffix == ".npz":
        np.savez_compressed(path, **content)
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        assert cv2.imwrite(str(path), content)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.tiff", METRES),
        ("d.tiff", METRES.astype(np.float64)),
        ("d.tiff", MILLIMETRES),
        ("d.tiff", MILLIMETRES.astype(np.int32)),
        ("d.pfm", METRES),
        ("d.pfm", np.dstack([METRES] * 3)),
        ("d.pgm", MILLIMETRES),
        ("d.png", np.dstack([MILLIMETRES] * 3)),
        ("d.png", np.dstack([*[MILLIMETRES] * 3, OPAQUE])),
        ("d.npy", MILLIMETRES),
        ("d.npy", MILLIMETRES.astype(">i8")),
        ("d.npy", METRES[None]),
        ("d.npz", {"arr_0": METRES}),
        ("d.npz", {"depth_mask": OPAQUE, "depth": MILLIMETRES, "depth_scale": 0.001}),
        ("d.npz", {"rgb": np.zeros((6, 8, 3)), "aligned_depth": METRES}),
    ],
)
def test_lossless_format_reads_as_metres(tmp_path, name, content):
    depth_m = read_depth_m(write_depth(tmp_path / name, content))
    assert depth_m.dtype == np.float32
    np.testing.assert_allclose(depth_m, METRES, rtol=1e-6)


def test_big_endian_pfm_is_read_with_bottom_row_first(tmp_path):
    (tmp_path / "d.pfm").write_bytes(b"Pf\n8 6\n1.0\n" + METRES[::-1].astype(">f4").tobytes())
    np.testing.assert_array_equal(read_depth_m(tmp_path / "d.pfm"), METRES)


def test_depth_scale_applies_to_integers_and_floats_pass_unchanged(tmp_path):
    integers = write_depth(tmp_path / "d.npy", np.array([[0, 5000, 65535]], np.uint16))
    assert read_depth_m(integers, 5000).tolist() == [[0, 1, np.inf]]
    floats = np.array([[np.nan, -1, np.inf, 2]], np.float32)
    path = write_depth(tmp_path / "d.tiff", floats)
    np.testing.assert_array_equal(read_depth_m(path, 5000), floats)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.png", np.dstack([MILLIMETRES, MILLIMETRES, OPAQUE]), "channels differ"),
        ("d.png", np.dstack([MILLIMETRES] * 4), "not a constant alpha"),
        ("d.png", np.zeros((6, 8, 3), np.uint8), "not uint8"),
        ("d.npy", MILLIMETRES > 0, "not bool"),
        ("d.npy", np.stack([METRES] * 2), r"not \[2, 6, 8\]"),
        ("d.npy", METRES.astype(object), "not a NumPy array of numbers"),
        ("d.npz", {"depth": METRES.astype(object)}, "allow_pickle"),
        ("d.npz", {"left_depth": METRES, "right_depth": METRES}, "left_depth.*right_depth"),
        ("d.npz", {"depth": MILLIMETRES, "depth_scale": 1e-4}, "--set depth_scale=10000"),
    ],
)
def test_ambiguous_or_lossy_depth_is_refused_with_cause(tmp_path, name, content, cause):
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        read_depth_m(write_depth(tmp_path / name, content))


@pytest.mark.parametrize("name", ["d.png", "d.tiff", "d.pfm", "d.npy", "d.npz"])
def test_truncated_or_oversized_file_is_refused_by_name(tmp_path, monkeypatch, name):
    content = {"d.png": MILLIMETRES, "d.npz": {"depth": METRES}}.get(name, METRES)
    path = write_depth(tmp_path / name, content)
    with monkeypatch.context() as patch, pytest.raises(BadInput, match=f"{name}.*limit"):
        patch.setattr(errors, "MAX_PIXELS", 40)
        read_depth_m(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(BadInput, match=name):
        read_depth_m(path)


def test_tiff_with_several_pages_is_refused(tmp_path):
    page = Image.fromarray(METRES)
    page.save(tmp_path / "d.tiff", save_all=True, append_images=[page])
    with pytest.raises(BadInput, match="several pages"):
        read_depth_m(tmp_path / "d.tiff")

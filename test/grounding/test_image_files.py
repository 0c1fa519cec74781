import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from tokag_ros.grounding import BadInput
from tokag_ros.grounding.pictures import (
    has_exif_rotation,
    read_depth_m,
    read_image_size,
    read_mask,
    read_rgb,
)

RGB = np.zeros((16, 32, 3), np.uint8)
RGB[:, :16], RGB[:, 16:] = (200, 40, 10), (20, 90, 250)


@pytest.mark.parametrize(
    ("mode", "name"), [("RGB", "a.png"), ("RGBA", "a.png"), ("P", "a.gif"), ("CMYK", "a.jpg")]
)
def test_read_rgb_converts_every_color_mode(tmp_path, mode, name):
    Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    np.testing.assert_allclose(read_rgb(tmp_path / name), RGB, atol=4)


@pytest.mark.parametrize(("dtype", "level"), [(np.uint8, 100), (np.uint16, 100 * 257)])
def test_read_rgb_scales_grayscale_by_bit_depth(tmp_path, dtype, level):
    Image.fromarray(np.full((2, 3), level, dtype)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_rgb(tmp_path / "a.png"), np.full((2, 3, 3), 100))


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
def test_read_rgb_restores_full_range_of_samples_in_low_bits(tmp_path, name, bit_count):
    samples = RGB.astype(np.uint16) << (bit_count - 8)
    cv2.imwrite(str(tmp_path / name), samples[..., ::-1])
    np.testing.assert_array_equal(read_rgb(tmp_path / name), RGB)
    cv2.imwrite(str(tmp_path / name), samples[..., 0])
    np.testing.assert_array_equal(read_rgb(tmp_path / name), RGB[..., [0, 0, 0]])


def test_read_rgb_applies_exif_rotation_to_16_bit_colour(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    encoded = cv2.imencode(".png", np.rot90(RGB)[..., ::-1].astype(np.uint16) << 4)[1].tobytes()
    header_size = 33  # the signature and the IHDR chunk
    with (tmp_path / "a.png").open("wb") as file:
        file.write(encoded[:header_size])
        PngImagePlugin.putchunk(file, b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
        file.write(encoded[header_size:])
    np.testing.assert_array_equal(read_rgb(tmp_path / "a.png"), RGB)


def test_transparent_pixel_is_white_in_image_and_zero_in_mask(tmp_path):
    rgba = np.array([[(9, 9, 9, 0), (0, 0, 128, 255)]], np.uint8)
    Image.fromarray(rgba).save(tmp_path / "a.png")
    assert read_rgb(tmp_path / "a.png").tolist() == [[[255, 255, 255], [0, 0, 128]]]
    assert read_mask(tmp_path / "a.png").tolist() == [[0, 128]]


def test_read_rgb_applies_exif_rotation_to_jpeg(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.jpg", exif=exif, subsampling=0, quality=95)
    np.testing.assert_allclose(read_rgb(tmp_path / "a.jpg"), RGB, atol=4)
    assert has_exif_rotation(tmp_path / "a.jpg")
    assert read_image_size(tmp_path / "a.jpg") == (32, 16)


def test_read_depth_treats_integers_as_millimeters_and_floats_as_meters(tmp_path):
    Image.fromarray(np.full((2, 3), 740, np.uint16)).save(tmp_path / "d.png")
    np.save(tmp_path / "d.npy", np.full((2, 3, 1), 0.74))
    for name in ("d.png", "d.npy"):
        np.testing.assert_array_equal(read_depth_m(tmp_path / name), np.full((2, 3), 0.74, "f4"))


def test_read_depth_rejects_8_bit_and_empty_files(tmp_path):
    Image.new("L", (3, 2)).save(tmp_path / "d.png")
    np.save(tmp_path / "d.npy", np.full((2, 3), 74, np.uint8))
    (tmp_path / "empty.npy").touch()
    for name, cause in [("d.png", "16-bit"), ("d.npy", "in metres"), ("empty.npy", "not a NumPy")]:
        with pytest.raises(BadInput, match=f"{name}.*{cause}"):
            read_depth_m(tmp_path / name)


def test_truncated_or_oversized_image_error_names_file(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:50])
    with pytest.raises(BadInput, match=r"cut\.png"):
        read_rgb(tmp_path / "cut.png")
    Image.new("1", (8193, 8192)).save(tmp_path / "a.png")
    with pytest.raises(BadInput, match=r"a\.png.*8193 x 8192"):
        read_rgb(tmp_path / "a.png")

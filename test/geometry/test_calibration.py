import json

import cv2
import numpy as np
import pytest

from tokag_ros.geometry import Camera, CameraError, load_calibration

CALIBRATION_YAML = """\
image_width: 640
image_height: 480
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: [600.5,   0.  , 320.  ,
           0.  , 601.  , 240.  ,
           0.  ,   0.  ,   1.  ]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.1, 0.05, 1e-05, 0, 0]
projection_matrix:
  rows: 3
  cols: 4
  data: [590, 0, 321, 0, 0, 591, 241, 0, 0, 0, 1, 0]
"""
ECHOED_MESSAGE = """\
header:
  frame_id: camera
height: 480
width: 640
distortion_model: plumb_bob
d:
- -0.1
- 0.05
- 1.0e-05
- 0.0
- 0.0
k: [600.5, 0.0, 320.0, 0.0, 601.0, 240.0, 0.0, 0.0, 1.0]
binning_x: 0
binning_y: 0
roi: {x_offset: 0, y_offset: 0, height: 0, width: 0, do_rectify: false}
---
"""
EXPECTED_CAMERA = Camera(640, 480, 600.5, 601, 320, 240, "plumb_bob", (-0.1, 0.05, 1e-5, 0, 0))

MATRIX = np.array([[600.5, 0, 322], [0, 601, 245], [0, 0, 1]])
PINHOLE_YAML = "fx: 600.5\nfy: 601\ncx: 322\ncy: 245\n"
SIZE_YAML = "width: 640\nheight: 480\n"
EXPECTED_PINHOLE = Camera.pinhole(640, 480, 600.5, 601, 322, 245)


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, image_size=(640, 480), **keywords):
        (tmp_path / "camera.yaml").write_bytes(text.encode())
        return load_calibration(tmp_path / "camera.yaml", image_size=image_size, **keywords)

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        CALIBRATION_YAML,
        "\ufeff" + CALIBRATION_YAML.replace("\n", "\r\n"),
        "%YAML:1.0\n" + CALIBRATION_YAML,
        CALIBRATION_YAML.replace("distortion_model", "camera_model"),
        CALIBRATION_YAML.replace("distortion_model: plumb_bob\n", ""),
        CALIBRATION_YAML.replace("640", '"640.0"'),
        CALIBRATION_YAML.replace("\n  ", "\n\t").replace(": ", ":\xa0"),
        ECHOED_MESSAGE,
        ECHOED_MESSAGE * 2,
        ECHOED_MESSAGE.replace("\nk:", "\nK:").replace("\nd:", "\nD:"),
    ],
)
def test_equivalent_yaml_variants_give_equal_cameras(load_text, text):
    assert load_text(text) == EXPECTED_CAMERA


def test_opencv_file_storage_yaml_is_loaded(tmp_path):
    storage = cv2.FileStorage(str(tmp_path / "cv.yaml"), cv2.FILE_STORAGE_WRITE)
    storage.write("image_width", 640)
    storage.write("image_height", 480)
    storage.write("camera_matrix", np.array([[600.5, 0, 320], [0, 601, 240], [0, 0, 1]]))
    storage.write("distortion_coefficients", np.array(EXPECTED_CAMERA.distortion)[:, None])
    storage.release()
    assert load_calibration(tmp_path / "cv.yaml") == EXPECTED_CAMERA


def test_rectified_uses_projection_matrix(load_text):
    assert load_text(CALIBRATION_YAML, rectified=True) == Camera.pinhole(
        640, 480, 590, 591, 321, 241
    )


def test_echoed_camera_info_applies_binning(load_text):
    assert load_text(ECHOED_MESSAGE.replace("binning_x: 0", "binning_x: 2")).width == 320


@pytest.mark.parametrize(
    ("text", "expected_error_pattern"),
    [
        ("", "expected a camera calibration"),
        (CALIBRATION_YAML.replace("image_width: 640\n", ""), "image_width is missing"),
        (CALIBRATION_YAML.replace("640", "640.5"), "image_width must be one non-negative integer"),
        (CALIBRATION_YAML.replace("600.5", "600,5"), "decimal points"),
        (CALIBRATION_YAML.replace("600.5", "fx"), "camera_matrix holds 'fx'"),
        (CALIBRATION_YAML.replace("600.5", "0"), "uncalibrated.*set rectified to true"),
        (CALIBRATION_YAML.replace("  cols", "    cols"), "not valid YAML.*line 6"),
        (CALIBRATION_YAML + "image_width: 1280\n", "line 19: image_width is given twice"),
    ],
)
def test_invalid_file_error_includes_path_and_cause(load_text, text, expected_error_pattern):
    with pytest.raises(CameraError, match=f"camera.yaml.*{expected_error_pattern}"):
        load_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "cam0:\n  camera_model: pinhole\n  intrinsics: [600, 600, 320, 240]\n",
        '{"0": {"cam_K": [600, 0, 320, 0, 600, 240, 0, 0, 1], "depth_scale": 0.1}}',
    ],
    ids=["Kalibr", "BOP scene"],
)
def test_unsupported_format_error_lists_accepted_formats(load_text, text):
    with pytest.raises(CameraError, match=r"formats are.*camera_calibration.*OpenCV.*topic echo"):
        load_text(text)


@pytest.mark.parametrize("rectified", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "# K\n6.005e+02 0 3.22e+02\n0\t601\t245\n\n0 0 1\n",
        "600.5,0,322\n0,601,245\n0,0,1\n",
        str(MATRIX),
        json.dumps(MATRIX.tolist()),
        json.dumps({"K": MATRIX.tolist()}),
        f"image_width: 640\nimage_height: 480\ncamera_matrix: {{data: {MATRIX.ravel().tolist()}}}",
        PINHOLE_YAML,
        PINHOLE_YAML + "distortion_coefficients: null\nfisheye_model: 0",
        PINHOLE_YAML + "distortion_model: plumb_bob\nk1: 0.0\nworking_distance: 2",
        PINHOLE_YAML.replace("cx", "ppx").replace("cy", "ppy") + "coeffs: [0, 0, 0, 0, 0]",
        '{"width":0640,"height":480,"fx":600.5,"fy":601,"cx":322,"cy":245}',
    ],
)
def test_intrinsics_without_distortion_give_pinhole_of_image_size(load_text, text, rectified):
    assert load_text(text, rectified=rectified) == EXPECTED_PINHOLE


@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_npy_matrix_gives_pinhole_of_image_size(tmp_path, dtype):
    np.save(tmp_path / "K.npy", MATRIX.astype(dtype))
    assert load_calibration(tmp_path / "K.npy", image_size=(640, 480)) == EXPECTED_PINHOLE


def test_declared_size_and_distortion_take_precedence(load_text):
    camera = load_text(SIZE_YAML + PINHOLE_YAML + "D: [0.1, 0, 0, 0, 0]", image_size=(1280, 720))
    assert (camera.width, camera.distortion[0]) == (640, 0.1)


RESOLUTIONS = [(320, 240), (640, 360), (640, 400), (640, 480), (720, 480), (752, 480), (800, 600)]
RESOLUTIONS += [(848, 480), (1280, 720), (1280, 800), (1280, 960), (1920, 1080), (1920, 1200)]


@pytest.mark.parametrize("calibrated_size", [(640, 480), (848, 480), (1280, 720), (1920, 1080)])
def test_matrix_without_size_raises_at_other_resolutions(load_text, calibrated_size):
    width, height = calibrated_size
    text = f"{width} 0 {width / 2 + 2} 0 {width} {height / 2 - 2} 0 0 1"
    assert load_text(text, calibrated_size).width == width
    for image_size in {*RESOLUTIONS, (height, width)} - {calibrated_size}:
        with pytest.raises(CameraError, match="declares no image size"):
            load_text(text, image_size)


@pytest.mark.parametrize(
    ("text", "expected_error_pattern"),
    [
        (str(MATRIX.T), "transposed"),
        (str(MATRIX * 2), "must be"),
        ("600 40 322 0 601 245 0 0 1", "must be"),
        ("0.94 0 0.5 0 1.25 0.5 0 0 1", "principal point"),
        ("3.6 0 322 0 3.6 245 0 0 1", "not in pixels"),
        ("600,5 0 322\n0 601 245\n0 0 1", "decimal points, not 10"),
        ("600 601 322 245", "9 numbers"),
        (PINHOLE_YAML.replace("cy: 245\n", ""), "cy is missing"),
        (PINHOLE_YAML + "width: 640\n", "image_height is missing"),
        (PINHOLE_YAML + SIZE_YAML + "image_width: 1280\n", "image_width and width differ"),
        (PINHOLE_YAML + "FX: 500\n", "line 5: fx is given twice"),
        (PINHOLE_YAML + "K: [500, 0, 322, 0, 601, 245, 0, 0, 1]\n", "fx and camera_matrix differ"),
        (
            PINHOLE_YAML + "D: [0.1, 0, 0, 0]\nfisheye_model: 1\n",
            "add distortion_model: equidistant",
        ),
        (PINHOLE_YAML + "D: [0.1, 0, 0, 0]\nmodel: FISHEYE\n", "add distortion_model: equidistant"),
        (PINHOLE_YAML + "k1: -0.3\n", "k1 holds lens distortion"),
        (PINHOLE_YAML + "lens: {dist_coeffs: [-0.3, 0.1, 0, 0]}\n", "dist_coeffs holds"),
        (
            PINHOLE_YAML + "distortion_coeficients: {data: [-0.3, 0, 0, 0]}\n",
            "holds lens distortion",
        ),
        (PINHOLE_YAML + "distortion_model: equidistant\n", "distortion_coefficients is missing"),
    ],
)
def test_intrinsics_that_would_give_a_wrong_pose_raise_camera_error(
    load_text, text, expected_error_pattern
):
    with pytest.raises(CameraError, match=f"camera.yaml.*{expected_error_pattern}"):
        load_text(text)


def test_file_without_size_needs_image_size(load_text):
    with pytest.raises(CameraError, match="pass image_size"):
        load_text(PINHOLE_YAML, image_size=None)


@pytest.mark.parametrize(
    "declaration",
    ["depth_scale: 0.1", "depth_units: 0.0001", "factor_depth: 10000", "DepthScale: 1e4"],
)
def test_declared_depth_unit_must_match_depth_scale(load_text, declaration):
    assert load_text(PINHOLE_YAML + declaration, depth_scale=10000) == EXPECTED_PINHOLE
    with pytest.raises(CameraError, match="--set depth_scale=10000"):
        load_text(PINHOLE_YAML + declaration, depth_scale=1000)

import cv2
import numpy as np
import pytest

from tokag_ros.geometry import Camera, CameraError

K = np.array([[400.0, 0, 322], [0, 410, 238], [0, 0, 1]])
P = [350.0, 0, 300, -20, 0, 360, 250, 0, 0, 0, 1, 0]
WIDE_LENS_COEFFICIENTS = [4.6, 1.3, 0.0002, -0.0001, 0.03, 5.0, 2.7, 0.25]


def make_intrinsic_matrix(fx: float, fy: float, cx: float, cy: float) -> list[float]:
    return [fx, 0, cx, 0, fy, cy, 0, 0, 1]


def make_camera(**overrides) -> Camera:
    fields = {"width": 640, "height": 480, "k": K.ravel(), "d": [], "p": P, "rectified": False}
    return Camera.from_info(**{"distortion_model": "plumb_bob", **fields, **overrides})


@pytest.mark.parametrize(
    ("model", "d", "max_tangent"),
    [
        ("plumb_bob", [-0.35, 0.15, 0.002, -0.001, -0.02], 0.9),
        ("plumb_bob", [0.1, -0.05, 0.001, 0.002], 0.7),
        ("rational_polynomial", [0.5, -2.6, 0.0007, -0.0003, 1.5, 0.38, -2.4, 1.43], 0.8),
        ("rational_polynomial", [*WIDE_LENS_COEFFICIENTS, 0.002, -0.001, 0.003, 0.001], 0.8),
        ("rational_polynomial", [*WIDE_LENS_COEFFICIENTS, 0, 0, 0, 0, -0.004, 0.009], 0.8),
        (
            "rational_polynomial",
            [*WIDE_LENS_COEFFICIENTS, 0.002, -0.001, 0.003, 0.001, 0.1, -0.2],
            0.8,
        ),
        ("equidistant", [-0.01, 0.04, -0.04, 0.007], 4),
        ("equidistant", [0.0, 0, 0, 0], 4),
    ],
)
def test_rays_invert_opencv_projection(model, d, max_tangent):
    rays = np.random.default_rng(0).uniform(-max_tangent, max_tangent, (200, 3))
    rays[0], rays[:, 2] = 0, 1
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    pixels = project(rays[:, None], np.zeros(3), np.zeros(3), K, np.array(d))[0][:, 0]
    np.testing.assert_allclose(
        make_camera(distortion_model=model, d=d).compute_rays(pixels), rays, atol=1e-4
    )


def test_orbbec_fisheye_coefficient_order_gives_equal_rays():
    k1, k2, k3, k4 = d = np.array([-0.01, 0.04, -0.04, 0.007])
    rays = np.array([[1.5, -1.0, 1.0], [0.2, 0.4, 1.0]])
    pixels = cv2.fisheye.projectPoints(rays[:, None], np.zeros(3), np.zeros(3), K, d)[0][:, 0]
    for coefficients in ([k1, k2, 0, 0, k3, k4, 0, 0], [k1, k2, k3, k4, 0, 0, 0, 0]):
        fisheye = make_camera(distortion_model="equidistant", d=coefficients)
        np.testing.assert_allclose(fisheye.compute_rays(pixels), rays, atol=1e-4)


@pytest.mark.parametrize("model", ["Inverse Brown Conrady", "Modified Brown Conrady"])
def test_realsense_models_invert_the_sdk_projection(model):
    k1, k2, p1, p2, k3 = d = [-0.056, 0.067, -0.0005, 0.0007, -0.022]  # typical of a D455
    rays = np.random.default_rng(0).uniform(-0.6, 0.6, (2, 200))
    r2 = (rays**2).sum(axis=0)
    x, y = rays * (1 + k1 * r2 + k2 * r2**2 + k3 * r2**3)
    u, v = x + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
    pixels = np.column_stack([u, v, np.ones_like(u)]) @ K[:2].T
    actual = make_camera(distortion_model=model, d=d, p=[0] * 12).compute_rays(pixels)
    np.testing.assert_allclose(actual[:, :2], rays.T, atol=1e-4)


@pytest.mark.parametrize(
    ("sdk_model", "ros_model"), [("Brown Conrady", "plumb_bob"), ("Kannala Brandt4", "equidistant")]
)
def test_realsense_model_names_equal_their_ros_models(sdk_model, ros_model):
    d = [-0.01, 0.04, -0.04, 0.007, 0]
    assert make_camera(distortion_model=sdk_model, d=d) == make_camera(
        distortion_model=ros_model, d=d
    )


@pytest.mark.parametrize("model", ["plumb_bob", "Ftheta"])
@pytest.mark.parametrize("k", [K, np.zeros(9)])
@pytest.mark.parametrize("p", [P, np.zeros(12)])
def test_error_suggests_other_rectified_value_only_if_it_is_valid(model, k, p):
    errors = {}
    for rectified in (False, True):
        try:
            make_camera(distortion_model=model, d=[0.9, 0, 0, 0, 0], k=k, p=p, rectified=rectified)
        except CameraError as error:
            errors[rectified] = str(error)
    for rectified, message in errors.items():
        assert ("set rectified" in message) == ((not rectified) not in errors)


def test_pixel_outside_field_of_view_has_nan_ray():
    assert np.isnan(make_camera(d=[-0.5, 0, 0, 0, 0]).compute_rays([(639, 479)])[0, 0])
    assert np.isnan(make_camera(distortion_model="equidistant").compute_rays([(1000, 238)])[0, 0])


def test_rectified_image_uses_p_without_distortion():
    rectified = make_camera(rectified=True, distortion_model="equidistant", d=[0.1, 0, 0, 0])
    np.testing.assert_allclose(rectified.compute_rays([(335, 178)]), [[0.1, -0.2, 1]])


@pytest.mark.parametrize("rectified", [False, True])
def test_binned_crop_has_rays_of_full_image(rectified):
    fields = {"d": [-0.2, 0.1, 0, 0, 0], "rectified": rectified}
    crop = make_camera(binning=(2, 4), roi=(100, 40, 400, 320), **fields)
    assert (crop.width, crop.height) == (200, 80)
    np.testing.assert_allclose(
        crop.compute_rays([(10, 20)]), make_camera(**fields).compute_rays([(120, 120)])
    )


def test_empty_model_name_and_zero_padding_are_accepted():
    ray = make_camera(distortion_model="", d=[0] * 5).compute_rays([(362, 238)])[0]
    assert ray[0] == pytest.approx(0.1)
    short, padded = make_camera(d=[0.1, 0, 0, 0]), make_camera(d=[0.1] + [0] * 13)
    np.testing.assert_array_equal(short.compute_rays([(5, 5)]), padded.compute_rays([(5, 5)]))


@pytest.mark.parametrize(
    ("overrides", "expected_error_pattern"),
    [
        ({"k": [0] * 9}, "uncalibrated: its K"),
        ({"k": [0] * 9, "width": 0, "height": 0}, "uncalibrated"),
        ({"p": [0] * 12, "rectified": True}, "set rectified to false"),
        ({"k": K.T}, "transposed"),
        ({"k": [1, 2]}, "9 numbers"),
        ({"d": [np.nan] * 5}, "not finite"),
        ({"distortion_model": "double_sphere", "d": [0.5, 0.1]}, "double_sphere"),
        ({"d": [0.1] * 15}, "15 coefficients"),
        ({"distortion_model": "equidistant", "d": [0.1] * 8}, "8 coefficients"),
        ({"k": [0] * 9}, "set rectified to true to use P"),
        ({"k": [0] * 9, "p": [0] * 12}, "its driver$"),
        ({"k": np.eye(3)}, "placeholder"),
        ({"p": np.eye(3, 4), "rectified": True}, "placeholder"),
        ({"k": make_intrinsic_matrix(1e30, 1e30, 320, 240)}, "focal lengths"),
        ({"k": make_intrinsic_matrix(3.6, 3.6, 320, 240)}, "not in pixels"),
        ({"k": make_intrinsic_matrix(600, 100, 320, 240)}, "focal lengths"),
        ({"k": make_intrinsic_matrix(600, 600, 0, 0)}, "principal point"),
        ({"k": make_intrinsic_matrix(900, 900, 640, 360)}, "another resolution"),
        ({"k": make_intrinsic_matrix(300, 300, 160, 120)}, "another resolution"),
        ({"k": K, "width": 800, "height": 600}, "another resolution"),
        ({"k": K, "width": 848}, "644 x 476 image, not of 848 x 480"),
        ({"k": K, "width": 1280, "height": 720}, "another resolution"),
        ({"roi": (600, 0, 100, 100)}, "roi"),
        ({"width": 0}, "image size"),
    ],
)
def test_invalid_calibration_error_includes_cause(overrides, expected_error_pattern):
    with pytest.raises(CameraError, match=expected_error_pattern):
        make_camera(**overrides)


def test_pinhole_accepts_crop_and_rejects_placeholder():
    assert Camera.pinhole(100, 100, 600, 600, -200, 40).compute_rays([(100, 40)])[0, 0] == 0.5
    with pytest.raises(CameraError, match="placeholder"):
        Camera.pinhole(640, 480, 1, 1, 0, 0)


@pytest.mark.parametrize(
    "overrides",
    [
        {"roi": (600, 440, 40, 40)},
        {"binning": (1, 4)},
        {"k": make_intrinsic_matrix(130, 130, 330, 236), "distortion_model": "equidistant"},
        {"k": make_intrinsic_matrix(60_000, 60_000, 320, 240)},
        {"k": make_intrinsic_matrix(600, 300, 320, 240)},
        {"k": make_intrinsic_matrix(600, 600, 267, 293)},
        {"k": make_intrinsic_matrix(995, 995, 311, 255), "width": 741, "height": 500},
    ],
    ids=["corner roi", "binned", "fisheye", "telephoto", "interlaced field", "off centre", "demo"],
)
def test_unusual_real_intrinsics_are_accepted(overrides):
    assert np.isfinite(make_camera(**overrides).compute_rays([(300, 200)])).all()


@pytest.mark.parametrize("model", ["plumb_bob", "equidistant"])
def test_distorted_camera_accepts_empty_and_nan_input(model):
    camera = make_camera(distortion_model=model, d=[-0.1, 0.01, 0, 0])
    assert camera.compute_rays(np.empty((0, 2))).shape == (0, 3)
    assert np.isnan(camera.project([0.1, 0.1, -1.0])).all()

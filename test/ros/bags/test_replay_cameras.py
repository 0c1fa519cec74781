"""Replay of recordings with RVL depth, a depth CameraInfo, or the RealSense SDK's layout."""

import numpy as np
import pytest
from bag_files import DEPTH_TOPIC, IMAGE_TOPIC, INFO_TOPIC, generate_camera_records, write_bag
from camera_messages import (
    FOCAL_PX,
    HEIGHT,
    WIDTH,
    make_camera_info,
    make_color_image,
    make_compressed_depth,
    make_image,
)
from geometry_msgs.msg import Transform, Vector3
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Float32

SDK_COLOR, SDK_DEPTH = "/device_0/sensor_1/Color_0", "/device_0/sensor_0/Depth_0"
DEPTH_INFO = "/cam/aligned/camera_info"


@pytest.fixture
def replay_records(tmp_path, replay_query):
    """`replay_query` on a bag of the given records."""
    return lambda records, *options: replay_query(write_bag(tmp_path / "bag", records), *options)


def build_depth_info(frame_id="camera", *, scale=1.0, focal_px=FOCAL_PX, cx_offset_px=0.0):
    info = make_camera_info(1.0, frame_id, focal_px=focal_px)
    k = np.diag([scale, scale, 1]) @ np.reshape(info.k, (3, 3))
    k[0, 2] += cx_offset_px
    info.width, info.height = round(scale * WIDTH), round(scale * HEIGHT)
    info.k, info.p = k.ravel(), (k @ np.eye(3, 4)).ravel()
    return info


def build_sdk_recording(
    *, unit_m=0.001, option="Depth Units", depth_focal_px=FOCAL_PX, offset_m=0.0
):
    """Return the records of a plane at z = 0.25 m, as rosbags-convert writes them."""
    color_info, depth_info = (
        make_camera_info(0, ""),
        make_camera_info(0, "", focal_px=depth_focal_px),
    )
    for info in (color_info, depth_info):
        info.p = np.zeros(12)
    color_info.distortion_model, color_info.d = "Inverse Brown Conrady", [-0.05, 0.06, 0, 0, -0.02]
    units = np.full((HEIGHT, WIDTH), round(0.25 / unit_m), np.uint16)
    messages = {
        f"/device_0/sensor_0/option/{option}/value": Float32(data=unit_m),
        f"{SDK_DEPTH}/info/camera_info": depth_info,
        f"{SDK_COLOR}/info/camera_info": color_info,
        f"{SDK_DEPTH}/image/data": make_image(units, "mono16", 1.0, "0"),
        f"{SDK_COLOR}/image/data": make_color_image(1.0, "0"),
        f"{SDK_DEPTH}/tf/0": Transform(),
        f"{SDK_COLOR}/tf/0": Transform(translation=Vector3(x=offset_m)),
    }
    return [
        (topic, 100.0 + index, message) for index, (topic, message) in enumerate(messages.items())
    ]


def test_rvl_depth_gives_the_recorded_z(replay_records):
    depth = make_compressed_depth(
        np.full((HEIGHT, WIDTH), 1300, np.uint16), "16UC1; compressedDepth rvl"
    )
    messages = {
        IMAGE_TOPIC: make_color_image(),
        INFO_TOPIC: make_camera_info(),
        f"{DEPTH_TOPIC}/compressedDepth": depth,
    }
    _, (result,), _ = replay_records([(topic, 100.0, item) for topic, item in messages.items()])
    assert result["position"][2] == pytest.approx(1.3)


@pytest.mark.parametrize(
    ("depth_info", "expected_status"),
    [
        (build_depth_info(), "OK"),
        (build_depth_info(scale=0.5), "OK"),
        (build_depth_info("unregistered_depth", focal_px=40.0), "OK"),
        (build_depth_info(focal_px=0.0), "OK"),
        (build_depth_info(focal_px=40.0), "BAD_INPUT"),
        (build_depth_info(cx_offset_px=3.0), "BAD_INPUT"),
    ],
    ids=["equal", "half size", "another frame", "uncalibrated", "focal length", "principal point"],
)
def test_depth_camera_info_is_compared_with_color(replay_records, depth_info, expected_status):
    _, (result,), _ = replay_records([*generate_camera_records(1), (DEPTH_INFO, 105.0, depth_info)])
    assert result["status"] == expected_status
    assert ("not aligned" in result["message"]) == (expected_status == "BAD_INPUT")


@pytest.mark.parametrize(("option", "unit_m"), [("Depth Units", 0.0001), ("Depth_Units", 0.00025)])
def test_sdk_recording_uses_its_depth_unit(replay_records, option, unit_m):
    _, (result,), _ = replay_records(build_sdk_recording(unit_m=unit_m, option=option))
    assert result["position"][2] == pytest.approx(0.25)


def test_sdk_depth_unit_that_contradicts_depth_scale_is_an_error(replay_records):
    records = build_sdk_recording(unit_m=0.0001)
    exit_code, _, stderr = replay_records(records, "--set=depth_scale=5000")
    assert exit_code == 2 and "depth unit of 0.0001 m" in stderr


def test_sdk_recording_with_other_depth_intrinsics_is_bad_input(replay_records):
    _, (result,), _ = replay_records(build_sdk_recording(depth_focal_px=38.0))
    assert result["status"] == "BAD_INPUT" and "not aligned" in result["message"]


def test_sdk_recording_with_a_sensor_offset_is_an_error(replay_records):
    exit_code, _, stderr = replay_records(build_sdk_recording(offset_m=0.059))
    assert exit_code == 2 and "59 mm apart" in stderr and "align_depth.enable:=true" in stderr


def test_point_cloud_instead_of_depth_image_is_reported(replay_records):
    records = [
        (topic, log_time_s, PointCloud2() if topic == DEPTH_TOPIC else message)
        for topic, log_time_s, message in generate_camera_records(1)
    ]
    _, (result,), stderr = replay_records(records)
    assert result["status"] == "NO_DEPTH"
    assert f"{DEPTH_TOPIC} is sensor_msgs/msg/PointCloud2" in stderr

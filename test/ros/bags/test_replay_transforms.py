"""Tests `tokag replay` with a target frame, which uses the bag's /tf and /tf_static."""

import sys
from pathlib import Path

import numpy as np
import pytest
from bag_files import generate_camera_records, write_bag
from camera_messages import make_header
from geometry_msgs.msg import TransformStamped
from ros_packages import require_module


def make_tf_message(parent_frame, child_frame, stamp_s, z_m=0.0):
    require_module("tf2_ros")
    header = make_header(stamp_s, parent_frame)
    transform = TransformStamped(header=header, child_frame_id=child_frame)
    transform.transform.translation.z = z_m
    return require_module("tf2_msgs.msg").TFMessage(transforms=[transform])


def generate_looped_records(tf_latency_s):
    """Yield two 3 s loops with equal stamps. In the second, the camera is 5 m higher.

    Each loop has one image, so the image stamp repeats, which needs max_frame_age=0.
    """
    for start_s, height_m in ((100.0, 0.0), (103.0, 5.0)):
        yield from generate_camera_records(1, first_log_time_s=start_s)
        for time_s in np.arange(-0.05, 2.9, 0.1).tolist():
            message = make_tf_message("base", "camera", 1 + time_s, height_m)
            yield "/tf", start_s + tf_latency_s + time_s, message


def test_transform_is_interpolated_at_each_image_stamp_across_time_jump(replay_query):
    records = [("/tf_static", 109.0, make_tf_message("wrist", "camera", 0, 0.1))]
    # The stamps restart in the second loop, where the wrist is 5 m higher. It rises at 1 m/s. The
    # transforms are logged 0.3 s late, and their stamps lie between those of the images.
    for start_s, height_m in ((100.0, 0), (103.0, 5)):
        records += generate_camera_records(2, first_log_time_s=start_s)
        for time_s in np.arange(-0.05, 0.5, 0.1).tolist():
            message = make_tf_message("base", "wrist", 1 + time_s, height_m + time_s)
            records.append(("/tf", start_s + 0.3 + time_s, message))
    bag = write_bag(Path("bag"), records)
    _, results, _ = replay_query(bag, "--set=target_frame=base")
    assert {result["frame_id"] for result in results} == {"base"}
    expected_z_m = [0.8, 0.801 + 1 / 30, 5.8, 5.801 + 1 / 30]
    assert [result["position"][2] for result in results] == pytest.approx(expected_z_m, abs=1e-5)

    exit_code, (result,), _ = replay_query(bag, "--set=target_frame=map", "--every=9")
    assert (exit_code, result["status"], result["position"]) == (0, "NO_TRANSFORM", None)


@pytest.mark.parametrize(
    ("tf_latency_s", "timeout_s", "expected_z_m"),
    [
        (0.9, None, [0.7, 5.7]),
        (2.0, None, [None, None]),
        (2.0, 2.5, [0.7, 5.7]),
        (2.0, 10.0, [0.7, 5.7]),
        (0.5, 0.2, [None, None]),
    ],
)
def test_late_transform_is_used_only_within_transform_timeout(
    replay_query, tf_latency_s, timeout_s, expected_z_m
):
    options = [f"--set=transform_timeout={timeout_s}"] if timeout_s else []
    bag = write_bag(Path("bag"), generate_looped_records(tf_latency_s))
    _, results, _ = replay_query(bag, "--set=target_frame=base", "--set=max_frame_age=0", *options)
    positions = [result["position"] for result in results]
    assert [position and round(position[2], 3) for position in positions] == expected_z_m


def test_transform_lookup_does_not_read_past_time_jump(replay_query):
    # The first loop has no transform until after its image.
    records = [
        (topic, log_time_s, message)
        for topic, log_time_s, message in generate_looped_records(0.0)
        if topic != "/tf" or log_time_s > 101
    ]
    options = ["--set=target_frame=base", "--set=transform_timeout=5", "--set=max_frame_age=0"]
    _, results, _ = replay_query(write_bag(Path("bag"), records), *options)
    assert [result["status"] for result in results] == ["NO_TRANSFORM", "OK"]
    assert results[1]["position"][2] == pytest.approx(5.7)


@pytest.mark.parametrize(("target_frame", "has_pixel"), [("base", True), ("nowhere", False)])
def test_inference_runs_only_if_bag_contains_target_frame(replay_query, target_frame, has_pixel):
    records = [*generate_camera_records(1), ("/tf", 108.0, make_tf_message("base", "camera", 9.0))]
    bag = write_bag(Path("bag"), records)
    _, (result,), _ = replay_query(bag, f"--set=target_frame={target_frame}")
    assert result["status"] == "NO_TRANSFORM"
    assert (result["pixel"] is not None) == has_pixel


def test_target_frame_without_tf2_exits_2(replay_query, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2_ros", None)
    bag = write_bag(Path("bag"), generate_camera_records(1))
    exit_code, _, stderr = replay_query(bag, "--set=target_frame=base")
    assert exit_code == 2 and "tf2_ros is not installed" in stderr


@pytest.mark.parametrize(("wrist_z_m", "expected_status"), [(0.0, "OK"), (0.7, "OBJECT_NOT_FOUND")])
def test_robot_links_are_looked_up_in_the_bag(replay_query, wrist_z_m, expected_status):
    records = [("/tf_static", 99.0, make_tf_message("camera", "wrist", 0, wrist_z_m))]
    bag = write_bag(Path("bag"), [*records, *generate_camera_records(1)])
    _, (result,), _ = replay_query(bag, "--set=robot_links=wrist", "--set=robot_link_radius=0.65")
    assert result["status"] == expected_status

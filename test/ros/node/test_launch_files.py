"""The launch files and executables, run through the `ros2` command."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml
from bag_files import DEPTH_TOPIC, IMAGE_TOPIC, INFO_TOPIC, generate_camera_records, write_bag
from node_harness import (
    TIMEOUT_S,
    FakeCamera,
    NodeClient,
    build_plane_messages,
    get_stamp_s,
    run_process,
    wait_until,
)
from ros_packages import require_module

from tokag_ros.core.settings import NodeSettings, get_declarations
from tokag_ros.grounding import Status

ROOT = Path(__file__).parents[3]


@pytest.fixture
def params_file(tmp_path, tiny_parameters):
    require_module("ros2launch")
    path = tmp_path / "params.yaml"
    parameters = tiny_parameters | {"max_frame_age": 7.0, "queue_size": 3}
    path.write_text(yaml.safe_dump({"/**": {"ros__parameters": parameters}}))
    return path


def build_launch_command(launch_file="tokag.launch.py", **arguments):
    assignments = [f"{name}:={value}" for name, value in arguments.items()]
    return ["ros2", "launch", "tokag_ros", launch_file, *assignments]


def run_command(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)


def load_camera_presets():
    return runpy.run_path(str(ROOT / "launch/tokag.launch.py"))["CAMERAS"]


def test_launched_node_answers_ros2_service_call(params_file, namespace, tmp_path):
    require_module("ros2service")
    topics = {
        "image": f"{namespace}/wrist/image",
        "depth": "/zed/zed_node/depth/depth_registered",
        "camera_info": "/zed/zed_node/rgb/color/rect/camera_info",
    }

    def build_frame(stamp_s):
        return {topics[name]: message for name, message in build_plane_messages(stamp_s).items()}

    command = build_launch_command(
        camera="zed",
        image=topics["image"],
        namespace=namespace,
        params_file=params_file,
        preset="paper",
        max_frame_age=5,
    )
    service = [f"{namespace}/tokag/ground_affordance", "tokag_ros/srv/GroundAffordance"]
    with (
        run_process(command, tmp_path / "log") as process,
        NodeClient(namespace) as client,
        FakeCamera(namespace, build_frame),
    ):
        client.wait_for_status(Status.OK)
        assert client.get_parameters("rectified", "queue_size", "max_frame_age") == [True, 3, 5.0]
        call = run_command(["ros2", "service", "call", *service, "{action: hold, object: cup}"])
        assert "success=True" in call.stdout and len(call.stdout) < 10_000
    assert process.returncode == 0 and "finished cleanly" in (tmp_path / "log").read_text()


def test_launch_arguments_set_parameters_of_each_type(params_file, namespace, tmp_path):
    arguments = {
        "gripper_opening": "5e-2",
        "max_instances": "1",
        "plane": "[0,0,1,-0.5]",
        "layers": "1",
        "questions": "Where: {action}?",
    }
    command = build_launch_command(namespace=namespace, autostart="false", **arguments)
    with run_process(command, tmp_path / "log"), NodeClient(namespace) as client:
        values = client.get_parameters(*arguments)
    assert values == [0.05, 1, [0, 0, 1, -0.5], "1", ["Where: {action}?"]]


def test_invalid_launch_argument_fails_with_cause(params_file):
    for command, cause in [
        (build_launch_command(params_file="absent.yaml"), "absent.yaml"),
        (build_launch_command(camera="kinect"), "realsense"),
        (build_launch_command(gripper_opening=85), "gripper_opening must be from"),
        (build_launch_command("replay.launch.py", bag="absent_bag"), "absent_bag"),
    ]:
        completed = run_command(command)
        assert completed.returncode and cause in completed.stdout + completed.stderr


def test_replay_launch_exits_if_bag_player_fails(params_file):
    command = build_launch_command("replay.launch.py", bag=params_file, autostart="false")
    completed = run_command(command)
    assert "process has died" in completed.stdout + completed.stderr


@pytest.mark.parametrize("camera", ["realsense", "zed", "oak", "oak_v3", "orbbec"])
def test_camera_argument_sets_topics_and_rectified(camera, params_file, namespace, tmp_path):
    expected_topics = load_camera_presets()[camera]
    command = build_launch_command(camera=camera, namespace=namespace, params_file=params_file)
    with run_process(command, tmp_path / "log"), NodeClient(namespace) as client:
        assert client.get_parameters("rectified") == [camera in ("zed", "oak")]
        for name in ("image", "depth", "camera_info"):
            wait_until(partial(client.node.count_subscribers, expected_topics[name]))


def test_oak_presets_use_color_topic_that_depth_is_aligned_to():
    require_module("launch_ros")
    presets = load_camera_presets()
    assert presets["oak"]["image"] == "/oak/rgb/image_rect"
    assert presets["oak_v3"]["image"] == "/oak/rgb/image_raw"


def test_show_args_prints_setting_descriptions(params_file):
    output = run_command([*build_launch_command(), "--show-args"]).stdout
    assert get_declarations(NodeSettings)["max_frame_age"].description in output


def test_settings_module_imports_no_numerical_library():
    """The launch file imports it outside the virtual environment."""
    code = "import sys, tokag_ros.core.settings; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "cv2"} & set(module_names)


def test_replay_launch_uses_bag_clock(params_file, namespace, tmp_path):
    require_module("ros2bag")
    command = build_launch_command(
        "replay.launch.py",
        bag=write_bag(tmp_path / "bag", generate_camera_records(90), "sqlite3"),
        namespace=namespace,
        params_file=params_file,
        image=IMAGE_TOPIC,
        depth=DEPTH_TOPIC,
        camera_info=INFO_TOPIC,
    )
    with run_process(command, tmp_path / "log"), NodeClient(namespace) as client:
        assert 1 <= get_stamp_s(client.wait_for_status(Status.OK).affordance) < 4
        assert client.get_parameters("use_sim_time") == [True]


def test_ros2_run_finds_both_executables():
    require_module("ros2run")
    for name in ("tokag", "tokag_node"):
        assert shutil.which(name)
        assert f"usage: {name} " in run_command(["ros2", "run", "tokag_ros", name, "--help"]).stdout


def test_rviz_displays_match_published_topic_types(cameraless_client):
    config = yaml.safe_load((ROOT / "config/tokag.rviz").read_bytes())
    types_by_topic = dict(cameraless_client.node.get_topic_names_and_types())
    for display in config["Visualization Manager"]["Displays"]:
        if "Topic" in display:  # the others show the camera's and the robot's own topics
            topic = cameraless_client.namespace + display["Topic"]["Value"]
            (message_type,) = types_by_topic[topic]
            assert message_type.split("/")[-1].startswith(display["Class"].split("/")[-1])
    click_topic = config["Visualization Manager"]["Tools"][-1]["Topic"]["Value"]
    click_types = types_by_topic[cameraless_client.namespace + click_topic]
    assert click_types == ["geometry_msgs/msg/PointStamped"]


def test_foxglove_layout_has_only_topics_of_the_node(cameraless_client):
    text = (ROOT / "config/tokag.foxglove.json").read_text()
    assert set(re.findall(r'"(\w+!\w+)"', text)) == json.loads(text)["configById"].keys()
    topics = {cameraless_client.namespace + name for name in re.findall(r'"(/tokag/\w+)"', text)}
    assert topics and topics <= dict(cameraless_client.node.get_topic_names_and_types()).keys()


def test_respawn_starts_a_killed_node_again(params_file, namespace, tmp_path):
    command = build_launch_command(namespace=namespace, autostart="false", respawn="true")

    def list_node_pids():
        return re.findall(r"process started with pid \[(\d+)\]", (tmp_path / "log").read_text())

    with run_process(command, tmp_path / "log"), NodeClient(namespace) as client:
        os.kill(int(wait_until(list_node_pids)[0]), signal.SIGKILL)
        wait_until(lambda: len(list_node_pids()) == 2)
        assert client.get_state() == "unconfigured"

"""Opens the bags of earlier releases. Never regenerate them: they stand for users' recordings."""

from pathlib import Path

import numpy as np
import pytest
from bag_files import read_bag_messages
from rclpy.serialization import deserialize_message
from rosbags.highlevel import AnyReader
from tokag_ros.msg import Affordance, AnsweredRequest, Articulation, ExtendedRequest, RequestRecord

TEST_DIRECTORY = Path(__file__).parent


def assert_fields_equal(message, expected):
    """Compare an rclpy message with one that rosbags deserialized with the bag's definitions."""
    if hasattr(message, "get_fields_and_field_types"):
        for name in message.get_fields_and_field_types():
            assert_fields_equal(getattr(message, name), getattr(expected, name))
    elif isinstance(message, list):
        for pair in zip(message, expected, strict=True):
            assert_fields_equal(*pair)
    else:
        np.testing.assert_array_equal(message, expected)


def read_with_installed_definition(bag, message_class):
    message_type = f"tokag_ros/msg/{message_class.__name__}"
    with AnyReader([bag]) as reader:
        return [
            deserialize_message(data, message_class)
            for connection, _, data in reader.messages()
            if connection.msgtype == message_type
        ]


@pytest.mark.parametrize("bag", sorted(TEST_DIRECTORY.glob("results_*")), ids=lambda bag: bag.name)
def test_result_bag_deserializes_with_installed_definitions(bag):
    expected = read_bag_messages(bag)
    counts = {topic.removeprefix("/tokag/"): len(expected[topic]) for topic in expected}
    assert counts == {"affordance": 2, "heatmap": 2, "peak": 1}
    affordances = read_with_installed_definition(bag, Affordance)
    assert [message.status for message in affordances] == [Affordance.OK, Affordance.NO_DEPTH]
    assert affordances[0].regions[0].pose.pose.position.z == pytest.approx(0.7)
    assert_fields_equal(affordances, expected["/tokag/affordance"])


def test_request_bag_of_0_2_0_deserializes_and_replays(run_replay, model_options):
    bag = TEST_DIRECTORY / "requests_0.2.0"
    (message,) = read_with_installed_definition(bag, AnsweredRequest)
    ((expected,),) = read_bag_messages(bag).values()
    assert_fields_equal(message, expected)
    assert (message.version, message.grasps[0].pose.header.frame_id) == ("0.2.0", "base")
    exit_code, (result,), _ = run_replay(bag, "--preset=paper", *model_options)
    assert exit_code == 0 and len(result["grasps"]) == len(message.grasps) == 2
    assert result["position"][2] == pytest.approx(message.affordance.pose.pose.position.z, abs=1e-4)


def test_extended_request_bag_deserializes_and_replays(run_replay, model_options):
    bag = TEST_DIRECTORY / "extended_requests_0.3.0"
    messages = read_with_installed_definition(bag, ExtendedRequest)
    assert_fields_equal(messages, read_bag_messages(bag)["/tokag/extended_requests"])
    detection, placement, grasp = messages
    assert detection.scene[0].surface and detection.scene[0].objects[0].grasps
    assert placement.opening[0].radius_m == 0.03 and len(grasp.instances) == 3
    options = ["--preset=paper", "--set=zoom=true", *model_options]
    exit_code, (objects, place, hold), _ = run_replay(bag, "--out=results", *options)
    assert exit_code == 0 and objects["surface"]["plane"] == pytest.approx([0, 0, 1, 0], abs=1e-3)
    assert (place["location"], hold["object"]) == ("on the table", "bar")
    assert read_bag_messages(Path("results"))["/tokag/scene"][0].header.frame_id == "camera"
    assert run_replay(bag, "--compare=results", *options)[0] == 0


def test_record_bag_deserializes_and_replays(run_replay, model_options):
    bag = TEST_DIRECTORY / "records_0.3.0"
    messages = read_with_installed_definition(bag, RequestRecord)
    assert_fields_equal(messages, read_bag_messages(bag)["/tokag/records"])
    (hinge,), (unknown,) = (message.articulation for message in messages)
    assert (hinge.type, unknown.type) == (Articulation.REVOLUTE, Articulation.UNKNOWN)
    assert (hinge.header.frame_id, hinge.origin_m.x, hinge.direction.z) == ("base", 0.6, 1)
    assert np.isnan(unknown.axis.x) and len(messages[0].request.instances) == 3
    exit_code, results, _ = run_replay(bag, "--preset=paper", *model_options)
    assert exit_code == 0 and [result["frame_id"] for result in results] == ["base", "base"]

"""Requests that are recorded from `~/requests` and run again by `tokag replay`."""

import json

import pytest
from bag_files import write_bag
from bar_frame import BROAD_HEATMAP_SETTINGS, RGB, ROI, make_bar_messages
from camera_messages import make_compressed_image
from node_harness import FakeCamera, wait_until
from sensor_msgs.msg import RegionOfInterest
from tokag_ros.msg import AnsweredRequest
from tokag_ros.srv import GraspAffordance

from tokag_ros.cli.main import main
from tokag_ros.grounding import Status

BAR_ROI = RegionOfInterest(x_offset=ROI[0], y_offset=ROI[1], width=ROI[2], height=ROI[3])


def build_receding_bar_frame(stamp_s):
    """Return a frame whose depth differs from that of the adjacent frames at 15 Hz."""
    messages = make_bar_messages(stamp_s, offset_mm=round(stamp_s * 15) % 50)
    return messages | {"image": make_compressed_image(RGB, ".png", "png", stamp_s)}


def test_replay_of_recorded_requests_reproduces_node_responses(cameraless_client, tmp_path, capsys):
    assert cameraless_client.set_parameters(**BROAD_HEATMAP_SETTINGS).successful
    with (
        FakeCamera(cameraless_client.namespace, build_receding_bar_frame),
        cameraless_client.record_topic(AnsweredRequest, "tokag/requests") as messages,
    ):
        wait_until(lambda: cameraless_client.ground(roi=BAR_ROI).success and messages)
        responses = [cameraless_client.ground("lift", "bar", roi=BAR_ROI, parts=["end", "middle"])]
        assert cameraless_client.set_parameters(depth_scale=1100.0).successful
        fields = {"action": "lift", "object": "rod", "roi": BAR_ROI, "count": 2}
        responses.append(
            cameraless_client.call_service(GraspAffordance, "grasp_affordance", **fields)
        )
        goal_handle, _ = cameraless_client.send_goal("lift", "stick", roi=BAR_ROI, max_results=3)
        assert cameraless_client.wait_for_goal(goal_handle).result.result_count == 3
        cameraless_client.ground(object="last")
        wait_until(lambda: messages[-1].object == "last")
    requests = [message for message in messages if message.action == "lift"]
    assert [request.object for request in requests] == ["bar", "rod", "stick"]
    records = [("/tokag/requests", index, request) for index, request in enumerate(requests)]
    bag_path = str(write_bag(tmp_path / "run", records))

    tolerances = ["--position-tolerance=0.0001", "--angle-tolerance=0.1"]
    assert main(["replay", bag_path, "--json", "--compare", bag_path, *tolerances]) == 0
    *results, report = map(json.loads, capsys.readouterr().out.splitlines())
    assert report["comparison"]["compared"] == 3
    changed_names = {line.partition(":")[0] for line in report["comparison"]["changed_settings"]}
    assert changed_names <= {"draft_from_history", "device"}
    for result, response in zip(results, responses, strict=False):
        assert response.affordance.status == Status[result["status"]] == Status.OK
        assert result["position"][2] == pytest.approx(response.affordance.pose.pose.position.z)
    assert {region["part"] for region in results[0]["regions"]} == {"end", "middle"}
    assert len(results[1]["grasps"]) == 2

"""`~/teach_point`, and the log of refusals. test_node_real_weights.py stores a real example."""

import pytest
from camera_messages import HEIGHT, WIDTH, make_camera_info
from geometry_msgs.msg import Point, PointStamped
from node_harness import wait_until
from std_msgs.msg import Header

from tokag_ros.grounding import Status

PLANE_Z_M = 0.74


def send_click(client, frame_id, x, y, z):
    """Publish a click, and return the line that the node logs for it."""
    publisher = client.node.create_publisher(PointStamped, "tokag/teach_point", 1)
    wait_until(publisher.get_subscription_count)
    offset, point = len(client.read_log()), Point(x=float(x), y=float(y), z=float(z))
    publisher.publish(PointStamped(header=Header(frame_id=frame_id), point=point))
    lines = wait_until(lambda: client.read_log()[offset:].partition("~/teach_point")[2])
    client.node.destroy_publisher(publisher)
    return lines.splitlines()[0]


def test_pixel_and_3d_point_teach_the_last_request_without_its_selector(client):
    assert client.ground("serve", "cup").success
    assert "'serve|cup|(12, 20)'" in send_click(client, "camera", 12.7, 20.2, 0)
    fx, _, cx, _, fy, cy, *_ = make_camera_info(0.0, "camera").k
    point_m = (30 - cx) / fx * PLANE_Z_M, (25 - cy) / fy * PLANE_Z_M, PLANE_Z_M
    client.ground("serve", "the leftmost Red cup")
    assert "'serve|red cup|(30, 25)'" in send_click(client, "camera", *point_m)


@pytest.mark.parametrize(
    ("fields", "click", "cause"),
    [
        ({}, ("camera", 0, 0, PLANE_Z_M + 0.1), "not on a surface"),
        ({}, ("camera", WIDTH, HEIGHT, 1), "outside the camera's view"),
        ({}, ("camera", 0, 0, -1), "outside the camera's view"),
        ({}, ("camera", float("nan"), 0, 0), "not finite"),
        ({"parts": ["rim"]}, ("camera", 5, 5, 0), "named its parts"),
        ({"object": "object"}, ("camera", 5, 5, 0), "no name"),
        ({"action": "hold"}, ("camera", 5, 5, 0), "examples"),
    ],
)
def test_invalid_click_teaches_nothing_and_logs_cause(client, fields, click, cause):
    client.ground(**{"action": "serve", **fields})
    line = send_click(client, *click)
    assert "taught nothing" in line and cause in line


def test_each_refused_call_is_logged_once_and_a_goal_only_when_its_outcome_changes(client):
    offset = len(client.read_log())
    assert client.set_parameters(mask_threshold=1.0).successful
    for _ in range(3):
        assert client.ground(object="vase").affordance.status == Status.OBJECT_NOT_FOUND

    goal, feedback = client.send_goal(object="jug")
    wait_until(lambda: len(feedback) >= 3)
    client.cancel_goal(goal)
    log = client.read_log()[offset:]
    assert log.count("'hold, vase': OBJECT_NOT_FOUND: No 'vase' was found") == 3
    assert log.count("'hold, jug': OBJECT_NOT_FOUND") == 1

"""`~/detect_objects`, `~/find_placement`, grasp constraints, and frames in requests."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from bag_files import write_bag
from bar_frame import BROAD_HEATMAP_SETTINGS, ROI, make_bar_messages
from carton_scene import (
    CARTON_SIZE_M,
    CARTON_XY_M,
    SCENE,
    SCENE_SETTINGS,
    TRAY_XY_M,
    install_scene_detector,
    make_scene_messages,
)
from geometry_msgs.msg import Vector3
from node_harness import TIMEOUT_S, FakeCamera, wait_for_result, wait_until
from sensor_msgs.msg import RegionOfInterest
from tokag_ros.msg import ExtendedRequest
from tokag_ros.srv import DetectObjects, FindPlacement, GraspAffordance, TeachAffordance

from tokag_ros.cli.main import main
from tokag_ros.grounding import Grounder, Status
from tokag_ros.ros.conversions.messages import parse_grasp, parse_vector

EXAMPLE_PATH = Path(__file__).parents[3] / "examples/pick_and_place.py"
BAR_ROI = RegionOfInterest(x_offset=ROI[0], y_offset=ROI[1], width=ROI[2], height=ROI[3])


def detect_objects(client, **fields):
    return client.call_service(DetectObjects, "detect_objects", **fields)


def find_placement(client, **fields):
    return client.call_service(FindPlacement, "find_placement", **fields)


def grasp_bar(client, **fields):
    fields |= {"action": "hold", "object": "bar", "roi": BAR_ROI, **make_bar_messages()}
    return client.call_service(GraspAffordance, "grasp_affordance", **fields)


def to_table_m(position_m):
    return (SCENE.to_table @ [*position_m, 1])[:3]


def test_supplied_frame_replaces_the_camera_frame_and_is_never_mixed_with_it(client):
    affordance = client.ground(roi=BAR_ROI, **make_bar_messages(9.0, "wrist")).affordance
    assert (affordance.header.stamp.sec, affordance.pose.header.frame_id) == (9, "wrist")
    assert affordance.pose.pose.position.z == pytest.approx(0.47)
    response = client.ground(image=make_bar_messages()["image"])
    assert response.affordance.status == Status.NO_DEPTH and "is read from" not in response.message
    assert (
        client.ground(depth=make_bar_messages()["depth"]).affordance.status
        == Status.INVALID_REQUEST
    )

    assert client.set_parameters(optical_frame="eye").successful
    for frame_id, expected_frame_id in (("camera", "eye"), ("", "eye"), ("wrist", "wrist")):
        response = client.ground(roi=BAR_ROI, **make_bar_messages(9.0, frame_id))
        assert response.affordance.pose.header.frame_id == expected_frame_id


def test_teach_request_with_an_image_needs_no_camera(cameraless_client):
    def teach(**fields):
        fields |= {"action": "hold", "object": "bar", "pixel_x": 80, "pixel_y": 60}
        return cameraless_client.call_service(TeachAffordance, "teach_affordance", **fields).message

    image = make_bar_messages()["image"]
    # The tiny models cannot teach, so the request passes frame selection and fails there.
    assert "examples" in teach(image=image) and "no colour image" in teach()
    assert "stamp differs" in teach(image=image, stamp=make_bar_messages(2)["image"].header.stamp)


def test_new_services_validate_first_and_share_the_queue(cameraless_client):
    client = cameraless_client
    assert detect_objects(client).scene.status == Status.NO_IMAGE
    assert client.set_parameters(queue_size=1).successful
    with client.lock_inference() as wait_until_blocked:
        future = client.ground_async(object="slow bar", **make_bar_messages())
        wait_until_blocked()
        assert detect_objects(client).scene.status == Status.BUSY
        assert find_placement(client, location="on the table").affordance.status == Status.BUSY
        for response, expected_text in [
            (detect_objects(client, names=[f"cup {index}" for index in range(17)]), "limit is 16"),
            (find_placement(client), "location is empty"),
            (find_placement(client, location="on the table", radius_m=np.nan), "radius_m"),
            (grasp_bar(client, approach=Vector3(z=np.inf)), "approach"),
        ]:
            assert not response.success and expected_text in response.message
    wait_for_result(future)


def test_responses_to_supplied_frames_are_recorded_and_reproduced_by_replay(
    cameraless_client, tmp_path, capsys, monkeypatch
):
    client, frame = cameraless_client, make_scene_messages()
    assert client.set_parameters(**BROAD_HEATMAP_SETTINGS).successful
    with client.record_topic(ExtendedRequest, "tokag/extended_requests") as messages:
        wait_until(lambda: grasp_bar(client, approach=Vector3(z=1.0)).success and messages)
        grasp_response = grasp_bar(client, approach=Vector3(y=1.0, z=2.0), max_approach_angle=0.3)
        assert client.set_parameters(**SCENE_SETTINGS).successful
        found = detect_objects(client, names=["carton", "tray"], **frame)
        placement = find_placement(client, location="on the table", **frame)
        wait_until(lambda: "location" in messages[-1].request)
    assert grasp_response.grasps and grasp_response.instances[0].grasps == grasp_response.grasps
    for grasp in map(parse_grasp, grasp_response.grasps):
        assert grasp.rotation[:, 2] @ [0, 1, 2] / np.sqrt(5) >= np.cos(0.301)
    assert (len(found.scene.objects), len(found.scene.surface), placement.success) == (2, 1, True)
    for item, radius_m in zip(found.scene.objects, found.radii_m, strict=True):
        assert item.extent.x / 2 <= radius_m <= np.hypot(item.extent.x, item.extent.y) / 2

    monkeypatch.setattr(
        Grounder, "warm_up", lambda self: install_scene_detector(self.models.segmenter)
    )
    records = [("/tokag/extended_requests", *item) for item in enumerate(messages[-3:])]
    bag_path = str(write_bag(tmp_path / "run", records))
    tolerances = ["--position-tolerance=0.0001", "--angle-tolerance=0.1"]
    assert main(["replay", bag_path, "--json", "--compare", bag_path, *tolerances]) == 0
    *results, report = map(json.loads, capsys.readouterr().out.splitlines())
    assert report["comparison"]["compared"] == 3 and len(results[1]["objects"]) == 2
    assert results[2]["position"] == pytest.approx(
        parse_vector(placement.affordance.pose.pose.position)
    )


def test_example_moves_the_carton_left_of_the_tray(cameraless_client):
    client = cameraless_client
    assert client.set_parameters(**SCENE_SETTINGS, max_frame_age=0.0).successful
    with FakeCamera(client.namespace, make_scene_messages) as camera:
        wait_until(lambda: find_placement(client, location="in the tray", radius_m=0.02).opening)
        camera.stop_stream()
    command = [sys.executable, EXAMPLE_PATH, "Put the carton left of the tray."]
    command += ["--node", f"{client.namespace}/tokag"]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert completed.returncode == 0, completed.stderr
    grasp_m, place_m = (
        to_table_m(map(float, line.split()[2:5])) for line in completed.stdout.splitlines()
    )
    offset_m = grasp_m - [*CARTON_XY_M, CARTON_SIZE_M[2] / 2]
    assert (np.abs(offset_m) <= np.divide(CARTON_SIZE_M, 2)).all()
    carton_x_m, _, carton_z_m = place_m - offset_m
    assert carton_x_m + CARTON_SIZE_M[0] / 2 < TRAY_XY_M[0] - 0.08
    assert 0 < carton_z_m - CARTON_SIZE_M[2] / 2 < 0.01

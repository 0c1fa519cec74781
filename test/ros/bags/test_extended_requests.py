"""Recording, replay and comparison of detections, placements and constrained grasps."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from bag_files import make_frame_records, write_bag
from carton_scene import SCENE_SETTINGS, install_scene_detector, make_scene_messages
from stub_grounder import (
    DOOR,
    GRASPS,
    HINGE,
    OBJECTS,
    OPENING,
    PLACEMENT,
    StubGrounder,
    process_bar_frame,
)
from tokag_ros.msg import AnsweredRequest, RequestRecord

from tokag_ros.geometry.articulation import Articulation
from tokag_ros.grounding import Grounder, Status
from tokag_ros.ros.bags.comparison import Comparison
from tokag_ros.ros.bags.differences import Tolerances
from tokag_ros.ros.bags.questions import read_questions
from tokag_ros.ros.conversions.recording import build_request_message
from tokag_ros.ros.processing import AffordanceRequest, DetectionRequest, PlacementRequest

DETECT = DetectionRequest(("mug",), grasp_count=1, target_frame="base")
PLACE = PlacementRequest("in the mug", (1, 2, 100, 100), 0.02, target_frame="base")
GRASP = AffordanceRequest(
    "hold", "mug", grasp_count=1, avoid_parts=("rim",), approach=(0, 0, -1), max_approach_angle=0.2
)
OPEN = AffordanceRequest("open", "door", grasp_count=1, target_frame="base")
UNKNOWN_JOINT = Articulation("unknown", HINGE.direction)
LEFT_MUG, RIGHT_MUG = OBJECTS
NARROW_CONTAINER = PLACEMENT.with_status(Status.PART_NOT_FOUND, "")
SHIFT_3_CM = np.array([[1, 0, 0, 0.03], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def replace_right_mug(**changes):
    return dataclasses.replace(
        OBJECTS, objects=(LEFT_MUG, dataclasses.replace(RIGHT_MUG, **changes))
    )


def replace_opening(result, **changes):
    return dataclasses.replace(result, opening=dataclasses.replace(OPENING, **changes))


def replace_hinge(**changes):
    return dataclasses.replace(DOOR, articulation=dataclasses.replace(HINGE, **changes))


def shift_last_grasp():
    *regions, last = GRASPS.regions
    last = dataclasses.replace(last, grasps=(last.grasps[0].transform(SHIFT_3_CM),))
    return dataclasses.replace(GRASPS, regions=(*regions, last))


@pytest.mark.parametrize(
    ("query", "baseline", "current", "expected_changes"),
    [
        (DETECT, OBJECTS, dataclasses.replace(OBJECTS, objects=(RIGHT_MUG, LEFT_MUG)), []),
        (DETECT, OBJECTS, dataclasses.replace(OBJECTS, objects=(RIGHT_MUG,)), ["mug 1 is missing"]),
        (DETECT, OBJECTS, replace_right_mug(label="cup"), ["mug 2 is missing", "cup 1 is new"]),
        (DETECT, OBJECTS, replace_right_mug(grasps=()), ["mug 2's grasp 1 is missing"]),
        (DETECT, OBJECTS, replace_right_mug(box=None), ["mug 2's box is missing"]),
        (
            DETECT,
            OBJECTS,
            replace_right_mug(box=RIGHT_MUG.box.transform(SHIFT_3_CM)),
            ["mug 2's 3D box moved by 30.0 mm"],
        ),
        (
            DETECT,
            OBJECTS,
            replace_right_mug(box_xyxy=(115, 40, 155, 90)),
            ["mug 2's roi changed by 20 pixels"],
        ),
        (
            DETECT,
            OBJECTS,
            dataclasses.replace(OBJECTS, surface=OBJECTS.transform(SHIFT_3_CM).surface),
            ["the surface's 3D box moved by 30.0 mm"],
        ),
        (PLACE, PLACEMENT, PLACEMENT, []),
        (
            PLACE,
            PLACEMENT,
            replace_opening(PLACEMENT, normal=np.array([1.0, 0, 0])),
            ["the opening rotated by 90.0 degrees"],
        ),
        (
            PLACE,
            NARROW_CONTAINER,
            replace_opening(NARROW_CONTAINER, radius_m=0.05),
            ["the opening's radius changed by 20.0 mm"],
        ),
        (GRASP, GRASPS, shift_last_grasp(), ["region 3's grasp 1 moved by 30.0 mm"]),
        (OPEN, GRASPS, shift_last_grasp(), ["region 3's grasp 1 moved by 30.0 mm"]),
        (OPEN, DOOR, DOOR, []),
        (OPEN, DOOR, GRASPS, ["the result's articulation is missing"]),
        (
            OPEN,
            DOOR,
            replace_hinge(axis=-HINGE.axis),
            ["the articulation's axis rotated by 180.0 degrees"],
        ),
        (
            OPEN,
            DOOR,
            replace_hinge(origin_m=HINGE.transform(SHIFT_3_CM).origin_m),
            ["the articulation's origin moved by 30.0 mm"],
        ),
        (
            OPEN,
            DOOR,
            dataclasses.replace(DOOR, articulation=UNKNOWN_JOINT),
            [
                "the articulation's type was 'revolute' and is 'unknown'",
                "the articulation's axis is missing",
                "the articulation's origin_m is missing",
            ],
        ),
    ],
)
def test_comparison_with_a_recorded_request_lists_exactly_the_changes(
    tmp_path, query, baseline, current, expected_changes
):
    message = build_request_message(
        process_bar_frame(StubGrounder(baseline), query), with_images=True
    )
    bag = write_bag(tmp_path / "run", [("/tokag/records", 1, message)])
    comparison = Comparison(bag, Tolerances(0.01, 10, 10))
    comparison.compare_reply(process_bar_frame(StubGrounder(current), query), tmp_path)
    assert comparison.compared_count == 1
    assert [text for item in comparison.differences for text in item.changes] == expected_changes
    assert all((tmp_path / item.image_name).exists() for item in comparison.differences)


@pytest.mark.parametrize(
    ("message_types", "expected_count"),
    [
        ({"requests": AnsweredRequest}, 0),
        ({"requests": AnsweredRequest, "records": RequestRecord}, 1),
    ],
)
def test_comparison_uses_each_request_once_with_its_recorded_fields(
    tmp_path, message_types, expected_count
):
    reply = process_bar_frame(StubGrounder(GRASPS), OPEN)
    records = [
        (f"/tokag/{name}", 1, build_request_message(reply, message_type, with_images=False))
        for name, message_type in message_types.items()
    ]
    comparison = Comparison(write_bag(tmp_path / "run", records), Tolerances(0.01, 10, 10))
    comparison.compare_reply(process_bar_frame(StubGrounder(DOOR), OPEN), tmp_path)
    assert (len(comparison.differences), comparison.unmatched_baseline_count) == (expected_count, 0)


def test_questions_file_has_every_kind_of_request(tmp_path):
    (tmp_path / "questions.yaml").write_text(
        "- {names: []}\n"
        "- {names: [mug], grasps: 1, target_frame: base}\n"
        "- {location: in the mug, radius_m: 0.02, roi: [1, 2, 100, 100], target_frame: base}\n"
        "- {action: hold, object: mug, grasps: 1, avoid_parts: [rim], approach: [0, 0, -1],\n"
        "   max_approach_angle: 0.2}\n"
    )
    assert read_questions(tmp_path / "questions.yaml") == [DetectionRequest(), DETECT, PLACE, GRASP]


@pytest.mark.parametrize(
    ("entry", "expected_message"),
    [
        ("{names: mug}", "names must be a list"),
        ("{names: [mug], location: on the table}", "'location' is not one of names, roi, grasps"),
        ("{location: on the table, radius_m: wide}", "radius_m"),
        ("{location: on the table, radius_m: .nan}", "radius_m"),
        ("{action: a, object: b, grasps: 1, approach: [0, 1]}", "approach"),
        ("{action: a, object: b, grasps: 1, approach: down}", "approach"),
    ],
)
def test_invalid_question_is_rejected_with_its_key(tmp_path, entry, expected_message):
    (tmp_path / "questions.yaml").write_text(f"- {entry}")
    with pytest.raises(ValueError, match=f"question 1: .*{expected_message}"):
        read_questions(tmp_path / "questions.yaml")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--detect", "--location=on the table"], "either --detect or --location"),
        (["--detect", "--radius=0"], "--radius needs --location"),
        (["--location=on the table", "--grasps=1"], "--grasps needs --action or --detect"),
        (["--detect", "--avoid-part=rim"], "--avoid-part needs --action"),
        (["--detect", "--follow"], "every query needs an action"),
    ],
)
def test_option_of_another_kind_of_query_exits_2(run_replay, options, expected_message):
    exit_code, _, stderr = run_replay(Path(__file__).with_name("requests_0.2.0"), *options)
    assert exit_code == 2 and expected_message in stderr


def test_detect_and_location_options_query_a_camera_bag(run_replay, model_options, monkeypatch):
    monkeypatch.setattr(
        Grounder, "warm_up", lambda self: install_scene_detector(self.models.segmenter)
    )
    bag = write_bag(Path("camera"), make_frame_records(make_scene_messages(), 100.0))
    options = [*model_options, *(f"--set={name}={value}" for name, value in SCENE_SETTINGS.items())]
    exit_code, (result,), _ = run_replay(
        bag, "--detect", "carton", "tray", "--video=objects.mp4", *options
    )
    assert (exit_code, result["names"], len(result["objects"])) == (0, ["carton", "tray"], 2)
    _, (result,), _ = run_replay(bag, "--location=on the table", "--radius=0.03", *options)
    assert result["status"] == "OK" and result["regions"][0]["extent"][0] == pytest.approx(0.06)

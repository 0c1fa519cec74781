"""Tests `tokag replay` with recorded requests, and with a --questions file."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from bag_files import generate_camera_records, write_bag
from bar_frame import BROAD_HEATMAP_SETTINGS, ROI, make_bar_messages
from node_harness import TINY_PARAMETERS
from std_msgs.msg import String
from tokag_ros.msg import AnsweredRequest

from tokag_ros.cli.main import main
from tokag_ros.core.settings import FrameSettings
from tokag_ros.grounding import Result, Status
from tokag_ros.models.model import ImageCache
from tokag_ros.ros.bags.questions import read_questions
from tokag_ros.ros.camera.frames import BufferedMessage, Frame
from tokag_ros.ros.conversions.recording import build_request_message
from tokag_ros.ros.processing import AffordanceRequest, Reply

# The camera points down from a height of 0.5 m.
CAMERA_TO_BASE = np.array([[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, 0.5], [0, 0, 0, 1.0]])
BAR_REQUEST = AffordanceRequest("hold", "bar", ROI)


@pytest.fixture
def make_request_message(tiny_models):
    """Build an AnsweredRequest as the node publishes it. Further keywords override settings."""

    def build_message(
        request=BAR_REQUEST, offset_mm=0, streams=("image", "depth", "camera_info"), **overrides
    ):
        messages = make_bar_messages(1.0, offset_mm=offset_mm)
        frame = Frame(*(BufferedMessage.from_message(messages[name], 0) for name in streams))
        models = {name: str(directory) for name, directory in tiny_models.items()}
        values = TINY_PARAMETERS | BROAD_HEATMAP_SETTINGS | models | overrides
        reply = Reply(
            Result(Status.OK),
            frame,
            settings=FrameSettings.from_preset(**values),
            transforms={"base": CAMERA_TO_BASE},
            request=request,
        )
        return build_request_message(reply, AnsweredRequest, with_images=True)

    return build_message


def write_request_bag(*messages, storage="mcap"):
    records = [
        ("/arm/tokag/requests", 100 + index, message) for index, message in enumerate(messages)
    ]
    return write_bag(Path("run"), records, storage)


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_requests_with_equal_stamps_use_their_own_frame_settings_and_transform(
    run_replay, make_request_message, storage
):
    bag = write_request_bag(
        make_request_message(),
        make_request_message(offset_mm=20),
        make_request_message(depth_scale=500.0),
        make_request_message(dataclasses.replace(BAR_REQUEST, target_frame="base", grasp_count=1)),
        make_request_message(dataclasses.replace(BAR_REQUEST, target_frame="map")),
        make_request_message(streams=["image"]),
        storage=storage,
    )
    exit_code, results, _ = run_replay(bag)
    assert exit_code == 0 and [result["request"] for result in results] == list(range(6))
    z_m = [result["position"][2] for result in results[:4]]
    assert z_m == pytest.approx([0.47, 0.49, 0.94, 0.03], abs=1e-4)
    assert results[3]["frame_id"] == "base" and 0 < results[3]["grasps"][0]["position"][2] < 0.03
    assert [result["status"] for result in results[4:]] == ["NO_TRANSFORM", "NO_DEPTH"]


def test_preset_keeps_recorded_robot_settings_and_set_overrides_them(
    run_replay, make_request_message, model_options
):
    bag = write_request_bag(make_request_message(depth_scale=500.0, top_k=2, gripper_opening=0.1))
    _, (_, report), _ = run_replay(bag, "--compare", bag, "--preset=paper", *model_options)
    changed_names = {line.partition(":")[0] for line in report["comparison"]["changed_settings"]}
    assert "top_k" in changed_names and not changed_names & {"depth_scale", "gripper_opening"}
    _, (result,), _ = run_replay(bag, "--set=depth_scale=1000")
    assert result["position"][2] == pytest.approx(0.47)


def test_new_query_runs_on_each_recorded_frame_in_its_target_frame(
    run_replay, make_request_message
):
    in_base = dataclasses.replace(BAR_REQUEST, target_frame="base")
    bag = write_request_bag(make_request_message(offset_mm=20), make_request_message(in_base))
    query = "--action=push", "--object=rod", "--roi", *ROI
    exit_code, results, _ = run_replay(bag, *query)
    assert exit_code == 0 and [result["action"] for result in results] == ["push"] * 2
    assert [result["position"][2] for result in results] == pytest.approx([0.49, 0.03], abs=1e-4)
    exit_code, _, stderr = run_replay(bag, *query, "--follow")
    assert exit_code == 2 and "needs a bag with a camera's topics" in stderr


def test_exported_files_give_the_same_position_and_user_files_are_never_replaced(
    run_replay, make_request_message, model_options, capsys
):
    bag = write_request_bag(make_request_message(streams=["image"]), make_request_message())
    outputs = "--export=files", "--explain=images", "--overwrite"
    _, (_, expected), _ = run_replay(bag, *outputs)
    assert len(list(Path("images").glob("*-explanation.png"))) == 2
    assert read_questions(Path("files/000001-query.json")) == [BAR_REQUEST]
    files = "--depth=files/000001-depth.npy", "--camera-info=files/000001-camera.yaml"
    query = "--action=hold", "--object=bar", "--roi", *map(str, ROI)
    assert main(["ground", "files/000001-color.png", "--json", *files, *query, *model_options]) == 0
    assert json.loads(capsys.readouterr().out)["position"] == pytest.approx(expected["position"])
    assert run_replay(bag, *outputs)[0] == 0
    Path("files/notes.txt").write_text("mine")
    assert run_replay(bag, *outputs)[0] == 2 and Path("files/notes.txt").exists()


def test_unknown_recorded_setting_and_device_are_ignored(run_replay, make_request_message):
    message = make_request_message()
    message.settings = json.dumps(json.loads(message.settings) | {"removed": 1, "device": "cuda:7"})
    assert run_replay(write_request_bag(message))[0] == 0


def test_camera_bag_or_result_bag_without_query_exits_2(run_replay, make_request_message):
    exit_code, _, stderr = run_replay(write_bag(Path("camera"), generate_camera_records(1)))
    assert exit_code == 2 and "record the node's topic /tokag/records" in stderr
    assert run_replay(write_request_bag(make_request_message()), "--out=results")[0] == 0
    exit_code, _, stderr = run_replay("results")
    assert exit_code == 2 and "contains results, not frames" in stderr


def test_corrupt_request_exits_2_after_preceding_results(run_replay, make_request_message):
    bag = write_request_bag(make_request_message(), String(data="not a request"))
    exit_code, results, stderr = run_replay(bag)
    assert (exit_code, len(results)) == (2, 1) and "corrupt message" in stderr


def test_questions_run_on_each_frame_with_one_encoding_per_model(
    run_replay, model_options, monkeypatch
):
    cache_misses, original_get = [], ImageCache.get

    def get_and_count_misses(cache, rgb, compute, key=None):
        def compute_and_count():
            cache_misses.append(cache)
            return compute()

        return original_get(cache, rgb, compute_and_count, key)

    monkeypatch.setattr(ImageCache, "get", get_and_count_misses)
    records = list(generate_camera_records(2))
    records[3][2].data[0] += 1  # The second image now differs from the first.
    Path("questions.yaml").write_text(
        "- {action: hold, object: cup}\n"
        "- {action: pour, object: kettle, parts: [spout]}\n"
        "- {action: fill, object: cup, grasps: 1}\n"
    )
    bag = write_bag(Path("bag"), records)
    exit_code, results, _ = run_replay(bag, "--questions=questions.yaml", *model_options)
    assert exit_code == 0
    expected_order = [(frame, action) for frame in (0, 1) for action in ("hold", "pour", "fill")]
    assert [(result["frame"], result["action"]) for result in results] == expected_order
    assert results[1]["regions"][0]["part"] == "spout" and results[2]["why_no_grasp"]
    assert [cache_misses.count(cache) for cache in set(cache_misses)] == [2, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_questions_file_keeps_quoted_text_and_reads_decimal_numbers(tmp_path, encoding):
    (tmp_path / "questions.yaml").write_text(
        "- &first {action: hold, object: 'fixture #12', roi: [070, 035, 089, 050], grasps: 010}\n"
        "- <<: *first  #the same object\n"
        "  action: pour # a comment\n",
        encoding,
    )
    assert read_questions(tmp_path / "questions.yaml") == [
        AffordanceRequest(action, "fixture #12", (70, 35, 89, 50), grasp_count=10)
        for action in ("hold", "pour")
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("- {action: hold", "is not YAML"),
        ("", "must be a list"),
        ("- hold, cup", "question 1: action and object are required"),
        ("- {action: a, object: b}\n- {action: a, object: b, part: c}", "question 2: 'part'"),
        ("- {action: yes, object: b}", "action must be text"),
        ("- {action: a, object: b, roi: [1, 2, 3]}", "four integers"),
        ("- {action: a, object: b, parts: handle}", "list of names"),
        ("- {action: a, object: b, target_frame: 1}", "target_frame must be a string"),
        ("- {action: a, object: b, grasps: true}", "grasps must be an integer"),
        ("- action: a\n  object: b\n  action: c\n  object: d", "line 3: action is given twice"),
        ("- {action: a, object: b, roi: [1, 2, 3, 4],\n   roi: [5, 6, 7, 8]}", "line 2: roi"),
        ("- {action: a, object: b, roi: [1:10, 2, 3, 4]}", "four integers"),
        ("- action: a\n  object: fixture #12", "line 2: YAML reads '#12'"),
    ],
)
def test_invalid_questions_file_exits_2_with_cause(run_replay, text, expected_message):
    Path("questions.yaml").write_text(text)
    exit_code, _, stderr = run_replay("bag", "--questions=questions.yaml")
    assert exit_code == 2 and expected_message in stderr


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--action=hold"], "both --action and --object"),
        (["--action=hold", "--object=cup", "--questions=q.yaml"], "not both"),
        (["--part=handle"], "--part needs --action"),
        (["--every=2"], "--every needs --action or --questions"),
        (["--angle-tolerance=0"], "--angle-tolerance needs --compare"),
    ],
)
def test_invalid_option_combination_exits_2(run_replay, options, expected_message):
    exit_code, _, stderr = run_replay("bag", *options)
    assert exit_code == 2 and expected_message in stderr


@pytest.mark.parametrize(
    ("overrides", "expected_status"),
    [
        ({"workspace": [-1, -1, 0, 1, 1, 1], "workspace_frame": "base"}, "OK"),
        ({"workspace": [-1, -1, 0.1, 1, 1, 1], "workspace_frame": "base"}, "OBJECT_NOT_FOUND"),
        ({"robot_links": ["base"], "robot_link_radius": 0.01}, "OK"),
        ({"robot_links": ["base"], "robot_link_radius": 0.2}, "OBJECT_NOT_FOUND"),
        ({"robot_links": ["base", "wrist"]}, "NO_TRANSFORM"),
    ],
)
def test_recorded_workspace_and_robot_links_apply_with_recorded_transforms(
    run_replay, make_request_message, model_options, overrides, expected_status
):
    bag = write_request_bag(make_request_message(**overrides))
    _, (result,), _ = run_replay(bag, "--preset=paper", *model_options)
    assert (result["status"], bool(result["position"])) == (
        expected_status,
        expected_status == "OK",
    )

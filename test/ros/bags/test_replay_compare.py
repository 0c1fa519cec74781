"""Tests `tokag replay --compare`."""

import dataclasses
import importlib.metadata
import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from bag_files import DEPTH_TOPIC, make_frame_records, read_bag_messages, write_bag
from bar_frame import ROI, make_bar_messages
from node_harness import build_plane_messages

from tokag_ros.cli.main import main
from tokag_ros.grounding import Grounder

RESULT_BAG_0_1_0 = Path(__file__).parent / "results_0.1.0"


def make_records(make_messages, stamps_s):
    return [
        record
        for stamp_s in stamps_s
        for record in make_frame_records(make_messages(stamp_s), stamp_s)
    ]


@pytest.fixture
def baseline_arguments(run_replay, model_options):
    """Replay two frames to the bag `baseline`, and return the arguments of that run."""
    write_bag(Path("bag"), make_records(make_bar_messages, (1.0, 1.1)))
    arguments = ["bag", "--action=hold", "--object=bar", "--grasps=1", "--roi", *map(str, ROI)]
    assert run_replay(*arguments, *model_options, "--out=baseline")[0] == 0
    return [*arguments, *model_options]


@pytest.fixture
def run_comparison(run_replay, baseline_arguments, tmp_path, monkeypatch):
    """Compare with `baseline`. Returns the exit code and the report, or stderr after an error."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def compare_with_options(*options):
        exit_code, objects, stderr = run_replay(*baseline_arguments, "--compare=baseline", *options)
        return exit_code, objects[-1]["comparison"] if exit_code < 2 else stderr

    return compare_with_options


def test_result_bag_records_request_and_provenance(baseline_arguments, tiny_models):
    message = read_bag_messages(Path("baseline"))["/tokag/requests"][0]
    assert message.version == importlib.metadata.version("tokag_ros")
    assert json.loads(message.settings)["max_new_tokens"] == 3
    model_names = [model.rpartition("@")[0] for model in message.models]
    assert model_names == list(map(str, tiny_models.values()))
    assert (tuple(message.roi), len(message.grasps), message.image) == (ROI, 1, [])


def test_identical_run_matches_at_zero_tolerance_and_writes_no_file(run_comparison):
    exit_code, report = run_comparison("--position-tolerance=0", "--angle-tolerance=0")
    assert (exit_code, report["compared"], report["changed_settings"]) == (0, 2, [])
    assert sorted(path.name for path in Path().iterdir()) == ["bag", "baseline"]


def test_moved_pose_differs_only_beyond_tolerance(run_comparison):
    exit_code, report = run_comparison("--set=depth_scale=950", "--out=current")
    assert exit_code == 1 and Path("current/metadata.yaml").exists()
    assert report["changed_settings"] == ["depth_scale: 1000.0 -> 950.0"]
    first_changes = [difference["changes"][0][:20] for difference in report["differences"]]
    assert first_changes == ["region 1 moved by 24"] * 2
    image = cv2.imread(report["differences"][1]["picture"]).astype(int)
    for blue, green, red in (panel.transpose(2, 0, 1) for panel in np.hsplit(image, 2)):
        assert ((red > green + 80) & (blue > green + 80)).sum() > 200  # the magenta gripper
    large_tolerances = ["--position-tolerance=0.1", "--angle-tolerance=180"]
    assert run_comparison("--set=depth_scale=950", *large_tolerances)[0] == 0


def test_text_report_lists_change_image_and_setting(baseline_arguments, capsys):
    options = ["--compare=baseline", "--set=min_confidence=1", "--differences=images"]
    assert main(["replay", *baseline_arguments, *options]) == 1
    text = capsys.readouterr().out
    assert "1.100  hold, bar: the status was OK and is PART_NOT_FOUND" in text
    assert "images/difference-0002.jpg" in text and "min_confidence: 0.0 -> 1.0" in text
    assert text.endswith("DIFFERS: 2 of 2 compared results changed.\n")


def test_unmatched_results_on_either_side_exit_1(run_comparison):
    exit_code, report = run_comparison("--every=2")
    assert (exit_code, report["compared"], report["only_in_baseline"]) == (1, 1, 1)
    exit_code, report = run_comparison("--part=end")
    assert (exit_code, report["compared"], report["only_now"]) == (1, 0, 2)


def test_overwrite_replaces_difference_images_but_not_baseline_or_other_images(run_comparison):
    Path("images").mkdir()
    Path("images/0001.jpg").write_text("keep")
    for options, expected_message in [
        (["--out=baseline", "--overwrite"], "already an input"),
        (["--differences=images"], "--overwrite"),
        (["--differences=images", "--overwrite"], "not just images"),
        (["--compare=bag"], "contains no results"),
    ]:
        exit_code, stderr = run_comparison(*options)
        assert exit_code == 2 and expected_message in stderr
    Path("images/0001.jpg").rename("images/difference-0001.jpg")
    assert run_comparison("--differences=images", "--overwrite")[0] == 0
    assert not list(Path("images").iterdir())


def test_baseline_of_0_1_0_is_compared_without_settings(run_replay, model_options):
    """The baseline has an OK result in the frame `base`, and then a NO_DEPTH result."""
    options = ["--action=pour", "--object=jug", "--part=handle", "--part=spout", *model_options]
    options += ["--compare", RESULT_BAG_0_1_0, "--position-tolerance=1", "--angle-tolerance=180"]
    options += ["--pixel-tolerance=99", "--score-tolerance=1"]
    records = make_records(lambda stamp_s: build_plane_messages(stamp_s, "base"), (1.5, 2.5))
    original_records = [record for record in records if record[:2] != (DEPTH_TOPIC, 2.5)]

    bag = write_bag(Path("original"), original_records)
    exit_code, objects, _ = run_replay(bag, *options, "--differences=original_images")
    report = objects[-1]["comparison"]
    assert (exit_code, report["compared"], report["changed_settings"]) == (1, 2, None)
    expected_changes = ["spout 1's orientation_source was 'viewing_ray' and is 'surface'"]
    assert [difference["changes"] for difference in report["differences"]] == [expected_changes]

    bag = write_bag(Path("with_depth"), records)
    exit_code, objects, _ = run_replay(bag, *options, "--differences=images")
    _, difference = objects[-1]["comparison"]["differences"]
    assert exit_code == 1 and difference["changes"] == ["the status was NO_DEPTH and is OK"]
    assert cv2.imread(difference["picture"]) is not None


@pytest.mark.parametrize("is_in_baseline", [False, True])
def test_nan_pose_on_either_side_exits_1(
    run_replay, baseline_arguments, run_comparison, monkeypatch, is_in_baseline
):
    original_ground = Grounder.ground

    def fill_with_nan(pose):
        nan_fields = {"position_m": np.full(3, np.nan), "rotation": np.full((3, 3), np.nan)}
        return dataclasses.replace(pose, **nan_fields)

    def ground_with_nan(*args, **kwargs):
        result = original_ground(*args, **kwargs)
        regions = tuple(
            dataclasses.replace(region, pose=fill_with_nan(region.pose))
            for region in result.regions
        )
        grasps = tuple(map(fill_with_nan, result.grasps))
        return dataclasses.replace(result, regions=regions, grasps=grasps)

    with monkeypatch.context() as patch:
        patch.setattr(Grounder, "ground", ground_with_nan)
        if is_in_baseline:
            assert run_replay(*baseline_arguments, "--out=baseline", "--overwrite")[0] == 0
            patch.undo()
        exit_code, report = run_comparison()
    assert exit_code == 1
    assert "not finite" in report["differences"][0]["changes"][0]

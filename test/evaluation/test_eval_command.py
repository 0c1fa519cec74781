"""Tests the metrics, the cache and the output files of `tokag eval`."""

import json
import shutil
from math import log

import numpy as np
import pytest
from PIL import Image

from tokag_ros.cli.main import main
from tokag_ros.evaluation import runner
from tokag_ros.evaluation.datasets import Case
from tokag_ros.geometry import surface_pose
from tokag_ros.grounding import InvalidRequest, Region, Result, Status

INDEX_CSV = """\
image,mask,action,object,part,depth
a.png,masks/left.png,hold,cup,handle,depth.png
b.png,masks/right.png,hold,cup,handle,depth.png
a.png,masks/right.png,pour,cup,rim,
b.png,masks/left.png,open,<b>jar</b>,lid,
"""


class StubGrounder:
    """A stub Grounder that returns a fixed result for each action.

    "hold" gives the left half with confidence 0.9, "pour" the right half with PART_NOT_FOUND and
    confidence 0.2, and "open" gives OBJECT_NOT_FOUND. The call at `failing_call_index` raises
    `injected_error`, or returns INFERENCE_FAILED if that is None.
    """

    description = "stub"

    def __init__(self):
        self.calls, self.failing_call_index, self.injected_error = [], None, None

    def warm_up(self):
        pass

    def close(self):
        pass

    def compare(self, variants, rgb, action, object, *, depth_m, camera, parts):
        if len(self.calls) == self.failing_call_index:
            self.failing_call_index = None
            if self.injected_error:
                raise self.injected_error
            return [Result(Status.INFERENCE_FAILED) for _ in variants]
        self.calls.append((rgb.tobytes(), len(variants), parts))
        return [self.build_result(settings, action, depth_m, camera) for settings in variants]

    def build_result(self, settings, action, depth_m, camera):
        if action == "open" or settings.token_selection == "last":
            return Result(Status.OBJECT_NOT_FOUND)
        status, left_column, confidence = (Status.OK, 0, 0.9)
        if action == "pour":
            status, left_column, confidence = (Status.PART_NOT_FOUND, 20, 0.2)
        heatmap, pixel = np.zeros((20, 40), np.float32), (left_column + 10, 10)
        heatmap[:, left_column : left_column + 20] = 1
        pose = camera and surface_pose(heatmap, heatmap > 0, pixel, depth_m, camera)
        region = Region(0, "", pixel, confidence, heatmap > 0, pose)
        return Result(status, heatmap=heatmap, regions=(region,), answer="<script>")


@pytest.fixture
def stub_grounder(monkeypatch):
    stub = StubGrounder()
    monkeypatch.setattr(runner, "Grounder", lambda settings: stub)
    return stub


@pytest.fixture
def run_eval(dataset_directory, capsys):
    """Return a function that runs `tokag eval`, checks its exit code and returns the report."""
    (dataset_directory / "index.csv").write_text(INDEX_CSV)

    def run_command(*options, exit_code=0):
        argv = ["eval", str(dataset_directory), "--json", "--grid", "2", *map(str, options)]
        assert main(argv) == exit_code
        return json.loads(capsys.readouterr().out or "null")

    return run_command


def test_report_includes_every_case_and_matches_analytic_values(stub_grounder, run_eval):
    # The cases are a hit, a miss, a low-confidence hit and a result without a heatmap.
    report = run_eval()
    assert report["count"] == 4
    assert report["kld"] == pytest.approx((0 + log(0.5e12) + 0 + log(2)) / 4)
    assert report["sim"] == pytest.approx((1 + 0 + 1 + 0.5) / 4)
    assert report["nss"] == pytest.approx((1 - 1 + 1 + 0) / 4)
    assert report["peak_on_part"] == 0.5
    assert report["standard_errors"]["peak_on_part"] == pytest.approx((1 / 3) ** 0.5 / 2)
    assert (report["ok"], report["ok_on_part"]) == (0.5, 0.5)
    assert (report["depth_count"], report["point_on_part"]) == (2, 0.5)
    assert (report["pair_count"], report["both_on_part"]) == (1, 1)
    assert report["by_action"]["pour"]["peak_on_part"] == 1
    assert report["by_action"]["pour"]["standard_errors"]["nss"] is None
    assert report["by_object"]["cup"]["count"] == 3
    assert report["precision_coverage"] == [
        {"confidence": 0.9, "coverage": 0.5, "precision": 0.5},
        {"confidence": 0.2, "coverage": 0.75, "precision": 2 / 3},
    ]


def test_peak_on_part_uses_full_resolution_mask(stub_grounder, run_eval, dataset_directory):
    mask = np.zeros((20, 40), np.uint8)
    mask[10, 10] = 1
    Image.fromarray(mask).save(dataset_directory / "masks/left.png")
    assert run_eval("--limit", 1)["peak_on_part"] == 1
    Image.fromarray(np.roll(mask, 1)).save(dataset_directory / "masks/left.png")
    assert run_eval("--limit", 1)["peak_on_part"] == 0


def test_variants_share_one_call_and_cases_are_ordered_by_image(stub_grounder, run_eval):
    report = run_eval("--vary", "token_selection=last", "--vary", "max_new_tokens=9")
    images, variant_counts, parts = zip(*stub_grounder.calls, strict=True)
    assert images[0] == images[1] != images[2] == images[3]
    assert variant_counts == (3, 3, 3, 3)
    assert not any(parts)
    last_token_variant, short_answer_variant = report["variants"]
    assert (last_token_variant["variant"], last_token_variant["ok_on_part"]) == (
        "token_selection=last",
        None,
    )
    assert last_token_variant["difference"]["peak_on_part"] == -0.5
    assert short_answer_variant["difference"]["standard_errors"]["nss"] == 0


def test_part_names_are_passed_only_with_parts_option(stub_grounder, run_eval):
    run_eval("--limit", 1)
    run_eval("--limit", 1, "--parts")
    assert [call[2] for call in stub_grounder.calls] == [[], ["handle"]]


def test_interrupted_run_resumes_with_identical_report(stub_grounder, run_eval):
    stub_grounder.failing_call_index, stub_grounder.injected_error = 2, KeyboardInterrupt
    run_eval(exit_code=130)
    resumed_report = run_eval()
    assert len(stub_grounder.calls) == 4
    assert run_eval("--fresh") == resumed_report
    assert len(stub_grounder.calls) == 8


def test_failed_inference_is_counted_and_retried_in_next_run(stub_grounder, run_eval):
    stub_grounder.failing_call_index = 0
    assert run_eval()["statuses"]["INFERENCE_FAILED"] == 1
    assert "INFERENCE_FAILED" not in run_eval()["statuses"]


def test_invalid_request_is_counted_without_aborting_run(stub_grounder, run_eval):
    stub_grounder.failing_call_index, stub_grounder.injected_error = (
        0,
        InvalidRequest("no such class"),
    )
    report = run_eval()
    assert (report["count"], report["statuses"]["INVALID_REQUEST"]) == (4, 1)


def test_changed_data_settings_or_weights_invalidate_cache(
    stub_grounder, run_eval, dataset_directory
):
    (dataset_directory / "vlm").mkdir()

    def count_calls(*options):
        stub_grounder.calls.clear()
        run_eval("--set", f"vlm={dataset_directory / 'vlm'}", *options)
        return len(stub_grounder.calls)

    assert (count_calls(), count_calls()) == (4, 0)
    assert count_calls("--set", "max_new_tokens=9") == 4
    assert count_calls("--grid", 4) == 4
    Image.new("RGB", (40, 20)).save(dataset_directory / "a.png")
    assert count_calls() == 2
    Image.new("I;16", (40, 20), 500).save(dataset_directory / "depth.png")
    assert count_calls() == 2
    (dataset_directory / "vlm/model.safetensors").write_text("new")
    assert count_calls() == 4
    shutil.copy(dataset_directory / "b.png", dataset_directory / "a.png")
    assert count_calls() == 2


def test_mask_edited_during_run_does_not_corrupt_cache(
    stub_grounder, run_eval, dataset_directory, monkeypatch
):
    left_path, right_path = (
        dataset_directory / "masks/left.png",
        dataset_directory / "masks/right.png",
    )
    original_bytes, expected = left_path.read_bytes(), run_eval()

    def compare_after_editing_mask(*args, original_compare=stub_grounder.compare, **options):
        shutil.copy(right_path, left_path)
        return original_compare(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(stub_grounder, "compare", compare_after_editing_mask)
        run_eval("--fresh")
    left_path.write_bytes(original_bytes)
    assert run_eval() == expected


def test_failed_records_write_preserves_existing_file(
    stub_grounder, run_eval, dataset_directory, monkeypatch
):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    run_eval()
    (dataset_directory / "out.jsonl").write_text("old")
    monkeypatch.setattr(Case, "as_json", raise_disk_full)
    run_eval("--records", dataset_directory / "out.jsonl", exit_code=2)
    assert (dataset_directory / "out.jsonl").read_text() == "old"


def test_records_list_each_case_and_gallery_escapes_html(
    stub_grounder, run_eval, dataset_directory
):
    run_eval(
        "--records", dataset_directory / "out.jsonl", "--gallery", dataset_directory / "out.html"
    )
    records = [
        json.loads(line) for line in (dataset_directory / "out.jsonl").read_text().splitlines()
    ]
    assert [record["peak_on_part"] for record in records] == [True, False, True, False]
    assert records[0]["position"][2] == pytest.approx(0.74)
    html = (dataset_directory / "out.html").read_text()
    assert html.count("<img") == 4
    assert "&lt;b&gt;jar" in html
    assert "<script>" not in html


def test_text_report_lists_variants_and_grid_size(
    stub_grounder, run_eval, dataset_directory, capsys
):
    assert main(["eval", str(dataset_directory), "--vary", "token_selection=last"]) == 0
    text = capsys.readouterr().out
    assert "0.500 ± 0.289" in text
    assert "token_selection=last" in text
    assert "224 x 224" in text


def test_variant_score_equals_standalone_score_on_random_checkpoints(tiny_models, run_eval):
    model_options = ["--preset", "paper", "--limit", 2, "--grid", 16]
    model_options += ["--set=max_new_tokens=4", "--set=max_image_size=512"]
    model_options += [f"--set={name}={tiny_models[name]}" for name in ("vlm", "segmenter")]
    variant_report = run_eval(*model_options, "--vary", "token_selection=mean")["variants"][0]
    standalone_report = run_eval(*model_options, "--set", "token_selection=mean", "--fresh")
    assert variant_report["ok"] == 1
    assert variant_report["nss"] == pytest.approx(standalone_report["nss"], abs=1e-4)


def test_report_includes_iou_negative_cases_and_confidence_threshold(
    stub_grounder, run_eval, dataset_directory
):
    negative_rows = "a.png,none,hold,axe,,\na.png,none,open,axe,,\n"
    (dataset_directory / "index.csv").write_text(INDEX_CSV + negative_rows)
    report = run_eval("--precision", 0.5)
    assert (report["count"], report["iou"], report["absent_refused"]) == (4, 0.5, 0.5)
    assert (report["ok_and_right"], report["ok_and_wrong"]) == (0.25, 0.25)
    # At a threshold of 0.9, one of three peaks is correct. At 0.2, two of four are.
    assert (report["threshold"]["confidence"], report["threshold"]["precision"]) == (0.2, 0.5)
    assert run_eval("--precision", 0.9)["threshold"]["confidence"] is None

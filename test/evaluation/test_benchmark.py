import json

import checkpoints

from tokag_ros.cli.bench import CASES
from tokag_ros.cli.main import main
from tokag_ros.evaluation.bench.cpu_preset import CPU_CASES


def test_bench_reports_every_case_with_stage_timings(tiny_models, tmp_path, capsys):
    models = {**tiny_models, **checkpoints.write_auxiliary_models(tmp_path)}
    settings = {**models, "max_image_size": 512, "max_new_tokens": 3, "dtype": "float32"}
    options = [
        argument for item in settings.items() for argument in ("--set", "{}={}".format(*item))
    ]
    cases = [name for name in CASES if name not in CPU_CASES]
    assert main(["bench", "--repeats", "1", "--json", *options, "--cases", *cases]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = {row["case"]: row for row in report["rows"]}
    assert list(rows) == cases
    assert report["random_weights"] == [] and report["floor_s"] > 0
    assert rows["paper-no-draft"]["drafted"] == 0
    assert rows["paper-first-token"]["tokens"] == 1
    assert rows["paper"]["vs_authors"] == rows["authors"]["seconds"] / rows["paper"]["seconds"]
    assert {"segmenter", "image", "answer", "heatmap"} <= set(rows["default"]["stages"])


def test_bench_runs_cpu_cases_on_released_weights(capsys):
    cases = ["cpu-new-question", "follow"]
    assert main(["bench", "--repeats", "1", "--json", "--cases", *cases]) == 0
    rows = {row["case"]: row for row in json.loads(capsys.readouterr().out)["rows"]}
    assert list(rows) == cases
    assert {"segmenter", "outline", "image", "naming"} <= set(rows["cpu-new-question"]["stages"])

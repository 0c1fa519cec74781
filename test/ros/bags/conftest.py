import functools
import json

import pytest
from bar_frame import BROAD_HEATMAP_SETTINGS
from node_harness import TINY_PARAMETERS

from tokag_ros.cli.main import main


@pytest.fixture
def model_options(tiny_models):
    """The --set options that select the small random models."""
    settings = TINY_PARAMETERS | BROAD_HEATMAP_SETTINGS | tiny_models
    return [f"--set={name}={value}" for name, value in settings.items()]


@pytest.fixture
def run_replay(tmp_path, monkeypatch, capsys):
    """Run `tokag replay --json` in `tmp_path`. Returns the exit code, JSON objects and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        exit_code = main(["replay", "--json", *map(str, arguments)])
        stdout, stderr = capsys.readouterr()
        return exit_code, [json.loads(line) for line in stdout.splitlines()], stderr

    return run_command


@pytest.fixture
def query_options(model_options):
    return ["--action=hold", "--object=cup", *model_options]


@pytest.fixture
def replay_query(run_replay, query_options):
    """`run_replay` with the query "hold, cup" and the small random models."""
    return functools.partial(run_replay, *query_options)

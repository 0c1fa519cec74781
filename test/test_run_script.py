"""The checks that scripts/run makes before it installs or builds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHELL_TOOLS = "bash basename cat cksum dirname flock mkdir realpath rm tr"


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs a copy of the script with shell tools and `tools` on PATH."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/run", tmp_path / "scripts")
    for file in [*ROOT.glob("requirements*.txt"), ROOT / ".python-version"]:
        shutil.copy(file, tmp_path)
    shutil.copytree(ROOT / "locks", tmp_path / "locks")

    def run(tools, *arguments, **environment):
        for tool in f"{SHELL_TOOLS} {tools}".split():
            (tmp_path / "bin" / tool).unlink(missing_ok=True)
            (tmp_path / "bin" / tool).symlink_to(os.path.realpath(shutil.which(tool)))
        environment["PATH"] = str(tmp_path / "bin")
        return subprocess.run([script, *arguments], env=environment, capture_output=True, text=True)

    return run


def test_missing_tools_are_listed_on_stderr(run_script):
    process = run_script("cc", "tokag", "demo")
    assert (process.returncode, process.stdout) == (2, "")
    assert "apt install python3 g++\n" in process.stderr


def test_sourced_distro_requires_system_colcon(run_script):
    process = run_script("cc c++", "true", ROS_DISTRO="jazzy", AMENT_PREFIX_PATH="/opt/ros/jazzy")
    assert process.returncode == 2 and "python3-colcon-common-extensions" in process.stderr


def test_unsupported_python_is_rejected_unless_supported_one_is_on_path(run_script, tmp_path):
    (tmp_path / ".python-version").write_text("3.9\n")
    (tmp_path / "bin/python3").symlink_to(os.path.realpath(sys.executable))
    process = run_script("", "true")
    assert process.returncode == 2 and "to 3.9, not Python 3.1" in process.stderr

    older_python = tmp_path / "bin/python3.9"
    older_python.write_text('#!/bin/sh\necho "$0 was run" >&2\n')
    older_python.chmod(0o755)
    assert f"{older_python} was run" in run_script("", "true").stderr


@pytest.mark.parametrize("wheels", ["jazzy", "kilted"])
def test_install_is_constrained_by_lock_file(run_script, tmp_path, wheels):
    (tmp_path / "venv/bin").mkdir(parents=True)
    for name, script in {"pip": "", "python": 'echo "$@"', "uv": 'echo "$@"; exit 1'}.items():
        (tmp_path / "venv/bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "venv/bin" / name).chmod(0o755)
    environment = {"TOKAG_VENV": str(tmp_path / "venv"), "TOKAG_PYTHON": sys.executable}
    process = run_script("cc c++", "true", TOKAG_WHEELS=wheels, **environment)
    assert process.stderr.count(f"--constraint=locks/{wheels}.txt") == 2  # for uv, and by uv


def test_pip_build_on_unsupported_python_names_supported_versions(tmp_path):
    for path in [ROOT / "setup.py", *ROOT.glob("requirements*.txt")]:
        shutil.copy(path, tmp_path)
    (tmp_path / ".python-version").write_text("3.9\n")
    process = subprocess.run(
        [sys.executable, tmp_path / "setup.py"], capture_output=True, text=True
    )
    assert process.returncode == 1 and "needs Python 3.10 to 3.9" in process.stderr


def test_missing_command_prints_usage(run_script):
    process = run_script("")
    assert process.returncode == 2 and "usage" in process.stderr


def test_distro_requirements_contain_no_ros_wheel():
    lines = [
        line
        for name in ("requirements.txt", "requirements-dev.txt")
        for line in (ROOT / name).read_text().splitlines()
    ]
    assert lines and not [line for line in lines if line.startswith(("ros-", "colcon", "empy"))]

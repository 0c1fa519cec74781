"""What the package imports is declared, so that it does not depend on what a machine has."""

import ast
import importlib.metadata
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
MAX_MINOR_VERSION = int((ROOT / ".python-version").read_text().split(".")[1])


def read_requirements(name):
    lines = (line.partition("#")[0] for line in (ROOT / name).read_text().splitlines())
    return list(map(Requirement, filter(str.strip, lines)))


def select_requirements(name, minor_version):
    """Return the requirements in file `name` that apply on Python 3.`minor_version`, by package."""
    version = f"3.{minor_version}"
    environment = {"python_version": version, "python_full_version": f"{version}.0"}
    return {
        canonicalize_name(requirement.name): requirement
        for requirement in read_requirements(name)
        if not requirement.marker or requirement.marker.evaluate(environment)
    }


PIP = {canonicalize_name(entry.name): entry for entry in read_requirements("requirements.txt")}
ROS = {
    entry.text
    for entry in ElementTree.parse(ROOT / "package.xml").getroot()
    if entry.tag in ("depend", "exec_depend")
}


def iterate_imported_modules():
    for directory in ("tokag_ros", "launch", "examples"):
        files = list((ROOT / directory).rglob("*.py"))
        own = {"tokag_ros", *(file.stem for file in files if directory == "examples")}
        for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
            if isinstance(node, ast.Import):
                yield from {alias.name.partition(".")[0] for alias in node.names} - own
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from {node.module.partition(".")[0]} - own


def test_every_import_is_declared():
    providers = importlib.metadata.packages_distributions()
    undeclared = {
        module
        for module in set(iterate_imported_modules()) - sys.stdlib_module_names - ROS
        if not PIP.keys() & map(canonicalize_name, providers.get(module, [module]))
    }
    assert not undeclared


def test_every_requirement_has_a_floor():
    assert not [str(r) for r in PIP.values() if ">=" not in {s.operator for s in r.specifier}]


@pytest.mark.parametrize(
    ("name", "ubuntus"),
    [
        *[("jinja2", "3.1.2"), ("pillow", "9.0.1"), ("scipy", "1.11.4")],
        *[("scikit-image", "0.22.0"), ("scikit-learn", "0.23.2"), ("pandas", "1.3.5")],
    ],
)
def test_pip_replaces_the_system_packages_that_are_too_old(name, ubuntus):
    assert ubuntus not in PIP[name].specifier


def test_pip_route_excludes_httpcore2_release_that_overflows_on_long_timeouts():
    assert not list(PIP["httpcore2"].specifier.filter(["2.19.0", "2.19.1"]))


@pytest.mark.parametrize("minor_version", range(10, MAX_MINOR_VERSION + 1))
@pytest.mark.parametrize("distro", ["jazzy", "kilted"])
def test_lock_pins_an_allowed_version_of_every_requirement(distro, minor_version):
    pins = select_requirements(f"locks/{distro}.txt", minor_version)
    for file in ("requirements.txt", "requirements-dev.txt", f"requirements-{distro}.txt"):
        for name, requirement in select_requirements(file, minor_version).items():
            assert name in pins, "run scripts/lock"
            (pin,) = pins[name].specifier
            assert pin.operator == "==" and pin.version in requirement.specifier, "run scripts/lock"


def test_result_bags_play_on_humble():
    assert "rosbag2_storage_mcap" in ROS

"""`pip install` on a machine without ROS 2: runs the CMake build on the ROS 2 Jazzy wheels."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


def read_requirements(name: str) -> list[str]:
    lines = (line.partition("#")[0].strip() for line in (ROOT / name).read_text().splitlines())
    return [line for line in lines if line]


class CMakeBuild(build_ext):
    """Installs with CMake, as colcon would, and hands what was installed to setuptools."""

    def run(self) -> None:
        staging = Path(self.build_temp, "install")
        shutil.rmtree(staging, ignore_errors=True)
        # pip puts a build's requirements under a prefix of their own, which is not sys.prefix.
        ament = importlib.metadata.distribution("ros-ament-cmake-core")
        prefix = str(Path(ament.locate_file("../../..")).resolve())
        environment = {**os.environ, "AMENT_PREFIX_PATH": prefix, "CMAKE_PREFIX_PATH": prefix}
        # CMake's cache would hold that prefix, and the next build has another.
        with tempfile.TemporaryDirectory() as build:
            configure = [
                *("-S", str(ROOT), "-B", build, "-GNinja", "-Wno-dev"),
                "-DCMAKE_BUILD_TYPE=Release",
                "-DBUILD_TESTING=OFF",
                f"-DCMAKE_INSTALL_PREFIX={staging.resolve()}",
                f"-DCMAKE_PROJECT_INCLUDE={ROOT / 'cmake' / 'ros_wheels.cmake'}",
                f"-DPython3_EXECUTABLE={sys.executable}",
                "-DPYTHON_INSTALL_DIR=python",
            ]
            for arguments in (configure, ["--build", build, "--target", "install"]):
                subprocess.run(["cmake", *arguments], env=environment, check=True)

        package = Path(self.build_lib, "tokag_ros")
        shutil.rmtree(package, ignore_errors=True)
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(staging / "python" / "tokag_ros", package, ignore=ignore)
        # The ROS 2 wheels keep their libraries in the environment's lib/, and look for ours there.
        data = [*staging.glob("lib/*.so"), *staging.glob("share/**/*")]
        self.distribution.data_files = [
            (str(file.parent.relative_to(staging)), [str(file)]) for file in data if file.is_file()
        ]


# pip would fetch the ROS 2 wheels before it reads python_requires, and report only a missing wheel.
max_python = (ROOT / ".python-version").read_text().strip()
if not (3, 10) <= sys.version_info[:2] <= tuple(map(int, max_python.split("."))):
    sys.exit(
        f"tokag_ros needs Python 3.10 to {max_python}, for which the ROS 2 wheels are built, but "
        f"this is Python {platform.python_version()}. Create the virtual environment with "
        f"python{max_python}."
    )

ros = read_requirements("requirements-jazzy.txt")
setup(
    packages=[],
    ext_modules=[Extension("tokag_ros", sources=[])],  # marks the wheel as compiled
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=ros,
    install_requires=[
        *read_requirements("requirements.txt"),
        *(line for line in ros if line.startswith("ros-")),
    ],
)

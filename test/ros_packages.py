"""Imports the ROS packages that have no wheel, and so exist only in a stock ROS 2 install."""

import importlib
import os
from types import ModuleType

import pytest


def require_module(module: str) -> ModuleType:
    """Import `module`, or skip. With TOKAG_REQUIRE_ROS=1 its absence is a failure."""
    if os.environ.get("TOKAG_REQUIRE_ROS") == "1":
        return importlib.import_module(module)
    return pytest.importorskip(module, reason=f"{module} comes only with a stock ROS 2 install")

"""The public Python API: an image, an action and an object name in, a `Result` out.

Importing this package does not import torch. Constructing a `Grounder` does.
"""

import importlib
from typing import TYPE_CHECKING

from tokag_ros.core.errors import BadInput, Cancelled, InvalidRequest, SettingError, Status
from tokag_ros.core.settings import Settings
from tokag_ros.models import ModelError

if TYPE_CHECKING:
    from tokag_ros.core.result import Region, Result
    from tokag_ros.grounding.grounder import Grounder
else:

    def __getattr__(name: str) -> type:
        """Import lazily what needs NumPy and OpenCV, so that invalid settings fail quickly."""
        if name not in __all__:
            raise AttributeError(name)
        module = "grounding.grounder" if name == "Grounder" else "core.result"
        return getattr(importlib.import_module(f"tokag_ros.{module}"), name)


__all__ = [
    "BadInput",
    "Cancelled",
    "Grounder",
    "InvalidRequest",
    "ModelError",
    "Region",
    "Result",
    "SettingError",
    "Settings",
    "Status",
]

"""Writes each reply of a replay as ordinary files: an explanation, or its input frame."""

from __future__ import annotations

import abc
import json
import re
from pathlib import Path
from typing import ClassVar

import numpy as np
import yaml

from tokag_ros.core.result import Result
from tokag_ros.grounding.drawing import explain
from tokag_ros.grounding.pictures import write_rgb
from tokag_ros.ros.conversions.entries import build_entry, format_request
from tokag_ros.ros.conversions.outputs import draw_reply
from tokag_ros.ros.processing import Reply


class ReplyFileWriter(abc.ABC):
    """A ReplyWriter whose files in the new `directory` start with the reply's index."""

    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, directory: Path) -> None:
        self._directory, self._reply_count = directory, 0
        directory.mkdir()

    @classmethod
    def contains_only_own_files(cls, directory: Path) -> bool:
        pattern = re.compile(rf"\d{{6}}-({'|'.join(map(re.escape, cls.suffixes))})")
        return all(path.is_file() and pattern.fullmatch(path.name) for path in directory.iterdir())

    def write_reply(self, reply: Reply) -> None:
        if reply.rgb is not None:  # otherwise the image could not be decoded
            prefix = f"{self._reply_count:06d}"
            self._write_files(reply, *(self._directory / f"{prefix}-{x}" for x in self.suffixes))
        self._reply_count += 1

    @abc.abstractmethod
    def _write_files(self, reply: Reply, *paths: Path) -> None:
        """`paths` has one path for each of `suffixes`."""

    def close(self) -> None:  # noqa: B027
        """Do nothing, because each file is complete when it is written."""

    discard = close


class ExplanationWriter(ReplyFileWriter):
    suffixes = ("explanation.png",)

    def _write_files(self, reply: Reply, *paths: Path) -> None:
        assert reply.rgb is not None and reply.request is not None
        if isinstance(reply.result, Result):
            image = explain(reply.rgb, reply.result, format_request(reply.request), reply.depth_m)
        else:
            image = draw_reply(reply)
        write_rgb(paths[0], image)


class FrameWriter(ReplyFileWriter):
    """Writes the files that `tokag ground`, `detect`, `place` and `teach` read."""

    suffixes = ("color.png", "depth.npy", "camera.yaml", "query.json")

    def _write_files(self, reply: Reply, *paths: Path) -> None:
        assert reply.rgb is not None and reply.frame is not None and reply.request is not None
        color_path, depth_path, camera_path, query_path = paths
        write_rgb(color_path, reply.rgb)
        if reply.depth_m is not None:
            np.save(depth_path, reply.depth_m)
        if info := reply.frame.camera_info:
            names = "width", "height", "distortion_model", "binning_x", "binning_y"
            document = {name: getattr(info, name) for name in names}
            document |= {name: list(map(float, getattr(info, name))) for name in "kdp"}
            roi_names = "x_offset", "y_offset", "width", "height"
            document["roi"] = {name: getattr(info.roi, name) for name in roi_names}
            camera_path.write_text(yaml.safe_dump(document, default_flow_style=None))
        query_path.write_text(json.dumps([build_entry(reply.request)]) + "\n")

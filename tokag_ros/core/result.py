"""The result of a request: its status, heatmap, regions, poses and grasps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokag_ros.core.errors import Status, StatusError
from tokag_ros.geometry import Pose
from tokag_ros.geometry.articulation import Articulation
from tokag_ros.geometry.grasps import Grasp, Gripper
from tokag_ros.geometry.opening import Opening

POSED_STATUSES = Status.OK, Status.PREDICTED  # no other status has poses


@dataclass(frozen=True, eq=False)
class Region:
    """The predicted part of one object instance. Without a pose it has no grasps."""

    instance: int
    part: str  # empty unless the request named parts
    pixel: tuple[int, int]  # the heatmap's peak (x, y)
    confidence: float
    mask: NDArray[np.bool_]  # [H, W]
    pose: Pose | None = None  # in the camera's optical frame
    cues: Mapping[str, float] = field(default_factory=dict)  # the confidence model's inputs
    # On request, for the first region of each instance. They are in the frame of `pose`.
    grasps: tuple[Grasp, ...] = ()
    why_no_grasp: str = ""
    is_on_front: bool = False  # as in `Pose`, which has it from here

    def __post_init__(self) -> None:
        if self.pose is None:
            object.__setattr__(self, "grasps", ())  # the dataclass is frozen
            object.__setattr__(self, "why_no_grasp", "")

    def as_json(self) -> dict[str, Any]:
        pose = self.pose
        return {
            "instance": self.instance,
            "part": self.part,
            "pixel": list(self.pixel),
            "confidence": self.confidence,
            "position": pose and pose.position_m.tolist(),
            "orientation": pose and pose.quaternion_xyzw.tolist(),
            "extent": pose and pose.extent_m.tolist(),
            "position_source": pose.position_source if pose else "none",
            "orientation_source": pose and pose.orientation_source,
            "grasps": [serialize_grasp(grasp) for grasp in self.grasps],
            "why_no_grasp": self.why_no_grasp,
        }


@dataclass(frozen=True, eq=False)
class Explanation:
    """The attention map and score of each answer token, from which one token is selected."""

    box: tuple[int, int, int, int]  # x, y, width, height of the VLM's crop, in pixels
    tokens: tuple[str, ...]
    maps: NDArray[np.float32]  # [tokens, rows, cols]: each token's attention to the crop
    scores: NDArray[np.float32]  # [tokens]: each token's score from equation 2 of the paper
    drafted: int = 0  # the count of accepted draft tokens, which needed no decode step


@dataclass(frozen=True)
class Candidate:
    """A box that was considered as an instance of the object, or of a relation's anchor."""

    name: str
    box_xyxy: tuple[float, ...]  # in pixels
    presence_logit: float
    rejection: str  # the cause; empty if it was accepted


@dataclass(frozen=True, eq=False)
class SourceMaps:
    """The evidence from which the first region's heatmap was fused."""

    box: tuple[int, int, int, int]  # x, y, width, height of the instance's crop, in pixels
    maps: Mapping[str, NDArray[np.float32]]  # by source; each spans `box`, at any resolution


@dataclass(frozen=True, eq=False)
class Result:
    """A request's outcome. `pixel`, `position` and `confidence` are those of the first region.

    Construction enforces two invariants, also under `dataclasses.replace`: only `POSED_STATUSES`
    have poses or `why_no_grasp`, and only a result whose first region has a pose has grasps.
    """

    status: Status
    message: str = ""
    heatmap: NDArray[np.float32] | None = None  # [H, W], from 0 to 1
    object_mask: NDArray[np.bool_] | None = None  # [H, W]
    regions: tuple[Region, ...] = ()
    answer: str = ""
    token: str = ""
    token_index: int = -1
    object_score: float = 0.0
    timings: dict[str, float] = field(default_factory=dict)  # seconds by stage, and "total"
    explanation: Explanation | None = None
    part_name: str = ""  # of the first region; empty if it was taught, or has no name
    source_maps: SourceMaps | None = None
    candidates: tuple[Candidate, ...] = ()  # the accepted ones first; only from `Grounder.ground`
    examples: tuple[str, ...] = ()  # the names of the taught examples that were used
    grasps: tuple[Grasp, ...] = ()  # on the first region, by descending score; only on request
    why_no_grasp: str = ""  # set if grasps were requested, there is a pose, and none fits
    gripper: Gripper | None = None  # the geometry that `grasps` were checked with
    # The best grasp's wireframe in image pixels, [edges, 2, 2], whatever frame `grasps` are in.
    grasp_pixels: NDArray[np.float64] | None = None
    is_followed: bool = False  # True if the tracker produced it, and False if the models did
    pose_age_s: float = 0.0  # with PREDICTED, from the poses' measurement to this frame
    # Of the container in a placement. It stays with PART_NOT_FOUND, as pouring needs no free space.
    opening: Opening | None = None
    opening_pixels: NDArray[np.float64] | None = None  # its circle in the image, [N, 2]
    articulation: Articulation | None = None  # of a door or a drawer, in the frame of the poses
    articulation_pixels: NDArray[np.float64] | None = None  # its line segments, [N, 2, 2]

    def __post_init__(self) -> None:
        cleared_fields: dict[str, Any] = {}
        has_pose = self.status in POSED_STATUSES and self.position is not None
        if self.status not in POSED_STATUSES:
            regions = tuple(replace(region, pose=None) for region in self.regions)
            cleared_fields |= {"regions": regions, "why_no_grasp": ""}
        if not has_pose or not self.grasps:
            cleared_fields |= {"grasps": (), "gripper": None, "grasp_pixels": None}
        if not has_pose:
            cleared_fields |= {"articulation": None, "articulation_pixels": None}
        if self.status not in (Status.OK, Status.PART_NOT_FOUND):
            cleared_fields |= {"opening": None, "opening_pixels": None}
        if self.status is not Status.PREDICTED:
            cleared_fields["pose_age_s"] = 0.0
        for name, value in cleared_fields.items():
            object.__setattr__(self, name, value)  # the dataclass is frozen

    @classmethod
    def from_error(cls, error: StatusError) -> Result:
        """Return the result that reports `error` to the caller."""
        return cls(error.status, error.message, object_score=error.object_score)

    def with_status(self, status: Status, message: str) -> Result:
        """Return a copy with `status` and `message`, without the fields that `status` lacks."""
        return replace(self, status=status, message=message)

    @property
    def pixel(self) -> tuple[int, int] | None:
        return self.regions[0].pixel if self.regions else None

    @property
    def position(self) -> tuple[float, float, float] | None:
        pose = self.regions[0].pose if self.regions else None
        return tuple(pose.position_m.tolist()) if pose else None

    @property
    def confidence(self) -> float:
        return self.regions[0].confidence if self.regions else 0.0

    def as_json(self) -> dict[str, Any]:
        """Return every field except the arrays, in types that `json` serializes."""
        return {
            "status": self.status.name,
            "message": self.message,
            "pixel": self.pixel and list(self.pixel),
            "position": self.position and list(self.position),
            "answer": self.answer,
            "part_name": self.part_name,
            "token": self.token,
            "token_index": self.token_index,
            "object_score": self.object_score,
            "confidence": self.confidence,
            "regions": [region.as_json() for region in self.regions],
            "examples": list(self.examples),
            "timings": self.timings,
            "grasps": [serialize_grasp(grasp) for grasp in self.grasps],
            "why_no_grasp": self.why_no_grasp,
            **({"pose_age": self.pose_age_s} if self.status is Status.PREDICTED else {}),
            **({"opening": self.opening.as_json()} if self.opening else {}),
            **({"articulation": self.articulation.as_json()} if self.articulation else {}),
        }


def serialize_grasp(grasp: Grasp) -> dict[str, Any]:
    return {
        "position": grasp.position_m.tolist(),
        "orientation": grasp.quaternion_xyzw.tolist(),
        "width": grasp.width_m,
        "score": grasp.score,
    }

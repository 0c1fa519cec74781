"""The result of `Grounder.detect_objects`: the objects in view, and their supporting surface."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.core.errors import Status, StatusError
from tokag_ros.core.result import serialize_grasp
from tokag_ros.geometry.grasps import Grasp, Gripper
from tokag_ros.geometry.oriented_box import OrientedBox


@dataclass(frozen=True, eq=False)
class DetectedObject:
    """One object. Its geometry is in the camera's optical frame, unless it was transformed."""

    label: str  # the requested name; empty if the request had no names
    score: float  # from 0 to 1
    mask: Mask  # [H, W]
    box_xyxy: tuple[int, int, int, int]  # of `mask`; right and bottom are exclusive
    box: OrientedBox | None = None  # None without depth on the object
    grasps: tuple[Grasp, ...] = ()  # by descending score; only on request
    why_no_grasp: str = ""  # set if grasps were requested, and none fits
    # The best grasp's wireframe in image pixels, [edges, 2, 2], whatever frame `grasps` are in.
    grasp_pixels: FloatArray | None = None

    @property
    def roi(self) -> tuple[int, int, int, int]:
        """`box_xyxy` as x, y, width, height, for the `roi` of a later request."""
        left, top, right, bottom = self.box_xyxy
        return left, top, right - left, bottom - top

    @property
    def position_m(self) -> FloatArray | None:
        """The center of `box`."""
        return self.box.position_m if self.box else None

    @property
    def extent_m(self) -> FloatArray | None:
        """The length, width and height of `box`."""
        return self.box.extent_m if self.box else None

    @property
    def radius_m(self) -> float | None:
        """The radius of the footprint around `position_m`, as `find_placement` takes it."""
        return self.box.radius_m if self.box else None

    def as_json(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "score": self.score,
            "box_xyxy": list(self.box_xyxy),
            "roi": list(self.roi),
            **_serialize_box(self.box),
            "radius": self.radius_m,
            "grasps": [serialize_grasp(grasp) for grasp in self.grasps],
            "why_no_grasp": self.why_no_grasp,
        }


@dataclass(frozen=True, eq=False)
class SupportSurface:
    """The plane on which the objects stand."""

    plane: FloatArray  # a, b, c, d of ax + by + cz + d = 0; the unit normal points up
    mask: Mask  # [H, W], where the surface is visible
    box: OrientedBox  # encloses the visible surface, and has zero height


@dataclass(frozen=True, eq=False)
class ObjectList(Sequence[DetectedObject]):
    """The objects by descending score. It is empty unless `status` is `OK`."""

    status: Status
    message: str = ""
    objects: tuple[DetectedObject, ...] = ()
    surface: SupportSurface | None = None  # None if there is no depth, or no plane in it
    gripper: Gripper | None = None  # the geometry that the grasps were checked with
    timings: dict[str, float] = field(default_factory=dict)  # seconds by stage, and "total"

    @classmethod
    def from_error(cls, error: StatusError) -> ObjectList:
        """Return the result that reports `error` to the caller."""
        return cls(error.status, error.message)

    def __len__(self) -> int:
        return len(self.objects)

    @overload
    def __getitem__(self, index: int) -> DetectedObject: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[DetectedObject]: ...

    def __getitem__(self, index: int | slice) -> DetectedObject | Sequence[DetectedObject]:
        return self.objects[index]

    def transform(self, matrix_4x4: ArrayLike) -> ObjectList:
        """Return the boxes, the grasps and the surface after the rigid transform `matrix_4x4`."""
        objects = tuple(
            replace(
                item,
                box=item.box.transform(matrix_4x4) if item.box else None,
                grasps=tuple(grasp.transform(matrix_4x4) for grasp in item.grasps),
            )
            for item in self.objects
        )
        if (surface := self.surface) is not None:
            plane = surface.plane @ np.linalg.inv(np.asarray(matrix_4x4, float))
            surface = replace(surface, plane=plane, box=surface.box.transform(matrix_4x4))
        return replace(self, objects=objects, surface=surface)

    def as_json(self) -> dict[str, Any]:
        """Return every field except the masks, in types that `json` serializes."""
        surface = self.surface
        return {
            "status": self.status.name,
            "message": self.message,
            "objects": [item.as_json() for item in self.objects],
            "surface": surface and {"plane": surface.plane.tolist(), **_serialize_box(surface.box)},
            "timings": self.timings,
        }


def _serialize_box(box: OrientedBox | None) -> dict[str, Any]:
    return {
        "position": box and box.position_m.tolist(),
        "orientation": box and box.quaternion_xyzw.tolist(),
        "extent": box and box.extent_m.tolist(),
    }

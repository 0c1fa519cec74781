"""Which requests are about a door or a drawer, and the articulation of their results."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import get_args

import numpy as np

from tokag_ros.arrays import FloatArray, Mask
from tokag_ros.core.observation import Observation
from tokag_ros.core.request import Query
from tokag_ros.core.result import Region, Result
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.articulation import (
    Articulation,
    FrontKind,
    JointType,
    estimate_articulation,
)
from tokag_ros.geometry.camera import Camera
from tokag_ros.geometry.fronts import (
    find_nearby_handle,
    fit_front_plane,
    is_protruding,
    measure_panel,
)
from tokag_ros.pipeline.morphology import make_singular
from tokag_ros.pipeline.object_reference import ObjectReference

# Depth cannot tell a door from a laptop's lid or a box's side, so the object's name decides.
_FURNITURE_NOUNS = {
    *("armoire", "cabinet", "closet", "cupboard", "dresser", "locker", "nightstand", "pantry"),
    *("safe", "sideboard", "vanity", "wardrobe"),
    *("dishwasher", "freezer", "fridge", "microwave", "oven", "refrigerator"),
}
_FRONT_KINDS: dict[str, FrontKind] = {"door": "door", "drawer": "drawer"}
_FRONT_KINDS |= dict.fromkeys(_FURNITURE_NOUNS, "furniture")
HANDLE_NOUNS = {"handle", "knob", "pull"}
# These doors do not start to move along their normal.
_SLIDING_WORDS = {"slide", "sliding", "pocket", "roller", "garage", "elevator", "folding"}
# Whether a verb moves a front toward the camera. The first match applies, as in "push open".
_IS_OUTWARD = {"push": False, "pull": True, "open": True, "close": False, "shut": False}


def get_front_kind(object_name: str) -> FrontKind | None:
    """Return what `object_name` says about its front, or None if it has no door or drawer."""
    noun = make_singular(ObjectReference(object_name).head_noun.lower())
    if noun in HANDLE_NOUNS or noun == "front":  # as in "drawer handle"
        words = map(make_singular, reversed(object_name.lower().split()))
        noun = next((word for word in words if word in _FRONT_KINDS), noun)
    return _FRONT_KINDS.get(noun)


def add_articulation(
    result: Result, query: Query, observation: Observation, settings: Settings
) -> Result:
    """Return `result`, with its articulation if `query` opens or closes a front that has depth."""
    verbs, kind = query.action.lower().split(), get_front_kind(query.object)
    is_outward = next((_IS_OUTWARD[verb] for verb in _IS_OUTWARD if verb in verbs), None)
    is_sliding = kind != "drawer" and _SLIDING_WORDS & {*verbs, *query.object.lower().split()}
    if kind is None or is_outward is None or is_sliding or result.position is None:
        return result
    assert observation.camera and result.object_mask is not None
    front = Front.from_region(result.regions[0], result.object_mask, observation, settings)
    if front is None:
        return result
    opening = front.estimate_joints(result.regions[0])[kind]
    articulation = opening if is_outward else opening.reverse()
    pixels = observation.camera.project(articulation.compute_segments_m(np.array(result.position)))
    return dataclasses.replace(result, articulation=articulation, articulation_pixels=pixels)


@dataclass(frozen=True, eq=False)
class Front:
    """The plane of a piece of furniture's doors and drawers, in one observation."""

    plane: FloatArray  # from `fit_front_plane`
    object_mask: Mask  # [H, W]
    observation: Observation
    camera: Camera
    settings: Settings

    @classmethod
    def from_region(
        cls, region: Region, object_mask: Mask, observation: Observation, settings: Settings
    ) -> Front | None:
        """Return the front that the pose of `region` is on or stands out from, if there is one."""
        pose, camera = region.pose, observation.camera
        if not pose or not camera or pose.position_source != "depth":
            return None
        depth_m = observation.get_valid_depth_m(settings)
        plane = fit_front_plane(pose.position_m, object_mask, depth_m, camera)
        return None if plane is None else cls(plane, object_mask, observation, camera, settings)

    def is_protruding(self, region: Region) -> bool:
        assert region.pose
        return bool(is_protruding(region.pose.position_m, self.plane))

    def find_handle(self, pixel_xy: tuple[int, int]) -> Mask | None:
        """Return the [H, W] mask of a protrusion at or beside `pixel_xy`, if there is one."""
        depth_m = self.observation.get_valid_depth_m(self.settings)
        return find_nearby_handle(pixel_xy, self.plane, depth_m, self.camera)

    def classify_handle(self, kind: FrontKind, region: Region) -> FrontKind | None:
        """Return whether the handle in `region` is a door's or a drawer's; None if that is unknown.

        Weaker evidence suffices for `kind`, which the request names, than for the other one.
        """
        joints = self.estimate_joints(region)
        kinds: dict[JointType, FrontKind] = {"revolute": "door", "prismatic": "drawer"}
        return kinds.get(joints[kind].type) or kinds.get(joints["furniture"].type)

    def estimate_joints(self, region: Region) -> dict[FrontKind, Articulation]:
        """Return the opening motion of the handle in `region`, for each kind of front."""
        pose, observation = region.pose, self.observation
        assert pose
        images = observation.rgb, observation.get_valid_depth_m(self.settings)
        masks = self.object_mask, region.mask
        panel = measure_panel(pose.position_m, self.plane, *images, self.camera, *masks)
        workspace_pose = observation.frame_poses.get(self.settings.workspace_frame)
        up = None if workspace_pose is None else workspace_pose[:3, 2]
        return {
            kind: estimate_articulation(pose, self.plane, panel, kind, up)
            for kind in get_args(FrontKind)
        }

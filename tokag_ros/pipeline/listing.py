"""Lists the objects of an observation, with their 3D boxes, their grasps and their surface."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from tokag_ros.core.errors import (
    MAX_OBJECTS,
    MAX_OBJECTS_PER_NAME,
    InvalidRequest,
    Status,
    StatusError,
)
from tokag_ros.core.object_list import DetectedObject, ObjectList, SupportSurface
from tokag_ros.core.observation import Observation
from tokag_ros.core.request import ObjectQuery
from tokag_ros.core.result import Region
from tokag_ros.core.settings import Settings
from tokag_ros.geometry import DepthFailure
from tokag_ros.geometry.grasps import compute_gripper_edges, find_grasps
from tokag_ros.geometry.masks import compute_box_xyxy, find_innermost_pixel, resize_mask
from tokag_ros.geometry.object_boxes import estimate_object_boxes
from tokag_ros.geometry.oriented_box import fit_oriented_box
from tokag_ros.geometry.tabletop import TabletopSegmentation
from tokag_ros.pipeline.candidates import MAX_INSTANCE_COUNT
from tokag_ros.pipeline.detection import CropDetector
from tokag_ros.pipeline.object_reference import ANY_OBJECT, ObjectReference
from tokag_ros.pipeline.types import InstanceCrop, StageTimer


@dataclass(frozen=True)
class ListingParameters:
    """All values were chosen by hand."""

    logit_scale: float = 2.0  # presence logits per unit of the log-odds in an object's score
    min_duplicate_overlap: float = 0.5  # of a mask, inside the better ones


_PARAMETERS = ListingParameters()


def make_listing_settings(settings: Settings) -> Settings:
    """Return `settings` for every instance, without the VLM, which costs seconds for each."""
    return settings.replace(max_instances=MAX_INSTANCE_COUNT, confirm_object=False)


@dataclass(frozen=True, eq=False)
class ObjectLister:
    detector: CropDetector  # with the settings from `make_listing_settings`
    settings: Settings
    timer: StageTimer

    def list_objects(
        self, observation: Observation, query: ObjectQuery, references: Sequence[ObjectReference]
    ) -> ObjectList:
        """Return the objects, or raise `StatusError`. `references` are `query.names`, parsed."""
        settings = self.settings
        with self.timer.measure_stage("tabletop"):
            tabletop = observation.segment_tabletop(settings)
        if not query.names and tabletop is None:
            raise StatusError(Status.NO_DEPTH, _describe_missing_surface(observation, settings))
        requests = dict(zip(query.names, references, strict=True))
        objects, messages = self._detect_objects(
            observation, requests or {"": ObjectReference(ANY_OBJECT)}
        )
        if query.names and not objects:
            raise StatusError(Status.OBJECT_NOT_FOUND, " ".join(messages))
        if len(objects) > MAX_OBJECTS:
            message = f"More than the limit of {MAX_OBJECTS} objects are in view. Give a roi."
            raise StatusError(Status.INVALID_REQUEST, message)
        if settings.range_source == "depth" and observation.has_range(settings):
            assert observation.camera
            with self.timer.measure_stage("pose"):
                boxes = estimate_object_boxes(
                    [item.mask for item in objects],
                    observation.get_valid_depth_m(settings),
                    observation.camera,
                    tabletop.plane if tabletop else None,
                )
            objects = [
                dataclasses.replace(item, box=box) for item, box in zip(objects, boxes, strict=True)
            ]
        if query.grasps:
            objects = [self._add_grasps(item, query.grasps, observation) for item in objects]
        return ObjectList(
            Status.OK,
            " ".join(messages) if query.names else "",
            tuple(objects),
            _build_surface(tabletop, objects, observation) if tabletop else None,
            settings.gripper if query.grasps else None,
        )

    def _detect_objects(
        self, observation: Observation, references: dict[str, ObjectReference]
    ) -> tuple[list[DetectedObject], list[str]]:
        """Return the objects, each with its best label, and why each other label has none."""
        detections, messages = [], {}
        for label, reference in references.items():
            try:
                instances = self._detect_instances(observation, reference)
            except StatusError as error:
                if error.status is not Status.OBJECT_NOT_FOUND:
                    raise
                messages[label] = error.message
                continue
            messages[label] = f"No {label!r} was found that no other name matches better."
            detections += [(label, instance) for instance in instances]
        # A name outranks ANY_OBJECT, whose presence logit does not measure a match.
        detections.sort(
            key=lambda item: (references[item[0]].name == ANY_OBJECT, -item[1].presence_logit)
        )
        objects, is_listed = [], np.zeros(observation.rgb.shape[:2], bool)
        for label, instance in detections:
            mask = instance.get_object_mask(self.settings.mask_threshold)
            mask = observation.paste_crop(mask, instance.crop)
            if mask.any() and is_listed[mask].mean() < _PARAMETERS.min_duplicate_overlap:
                is_listed |= mask
                margin = instance.presence_logit - self.settings.min_presence
                score = float(expit(margin / _PARAMETERS.logit_scale))
                objects.append(DetectedObject(label, score, mask, compute_box_xyxy(mask)))
                messages.pop(label, None)
        return sorted(objects, key=lambda item: -item.score), list(messages.values())

    def _detect_instances(
        self, observation: Observation, reference: ObjectReference
    ) -> list[InstanceCrop]:
        generator = dataclasses.replace(self.detector.generator, is_listing=True)
        if reference == ObjectReference(ANY_OBJECT):
            if generator.unnamed_detector is None:
                raise InvalidRequest(
                    "listing without names needs outliner and an OWL-ViT segmenter, as in the "
                    "presets default and cpu"
                )
            return generator.unnamed_detector.detect_objects(observation)
        detector = dataclasses.replace(
            self.detector, generator=generator, prefetch=lambda instance: instance
        )
        instances = list(detector.detect_instances(observation, reference, ()))
        if len(instances) > MAX_OBJECTS_PER_NAME:
            message = (
                f"More than the limit of {MAX_OBJECTS_PER_NAME} instances of "
                f"{reference.caption!r} are in view. Give a roi."
            )
            raise StatusError(Status.INVALID_REQUEST, message)
        return instances

    def _add_grasps(
        self, item: DetectedObject, count: int, observation: Observation
    ) -> DetectedObject:
        settings, camera = self.settings, observation.camera
        if item.box is None or camera is None:
            message = "Grasps need depth on the object, with range_source set to depth."
            return dataclasses.replace(item, why_no_grasp=message)
        with self.timer.measure_stage("grasps"):
            heatmap = item.mask.astype(np.float32)
            region = Region(0, "", find_innermost_pixel(item.mask), item.score, item.mask)
            pose = observation.estimate_pose(region, heatmap, settings, item.mask)
            assert pose
            if isinstance(pose, DepthFailure):
                message = pose.format_message("the object", region.pixel)
                return dataclasses.replace(item, why_no_grasp=message)
            depth_m, gripper = observation.get_valid_depth_m(settings), settings.gripper
            search = find_grasps(
                pose,
                heatmap,
                depth_m,
                camera,
                gripper,
                count,
                object_mask=item.mask,
                excluded_mask=observation.compute_excluded_mask(settings),
            )
        if not search.grasps:
            return dataclasses.replace(item, why_no_grasp=search.why_none)
        pixels = camera.project(compute_gripper_edges(search.grasps[0], gripper))
        return dataclasses.replace(item, grasps=search.grasps, grasp_pixels=pixels)


def _build_surface(
    tabletop: TabletopSegmentation, objects: Sequence[DetectedObject], observation: Observation
) -> SupportSurface:
    plane, points_m = tabletop.plane, tabletop.points_m[tabletop.surface_mask]
    projected_m = points_m - np.outer(points_m @ plane[:3] + plane[3], plane[:3])
    mask = resize_mask(tabletop.surface_mask, observation.rgb.shape)
    for item in objects:
        mask &= ~item.mask
    return SupportSurface(plane, mask, fit_oriented_box(projected_m, plane[:3]))


def _describe_missing_surface(observation: Observation, settings: Settings) -> str:
    if settings.range_source != "depth":
        cause = f"range_source is {settings.range_source}"
    elif observation.depth_m is None:
        cause = "the frame has no depth"
    else:
        cause = f"the depth within max_depth={settings.max_depth:g} m shows no large plane"
    return f"Listing without names needs a supporting surface, but {cause}. Give names."

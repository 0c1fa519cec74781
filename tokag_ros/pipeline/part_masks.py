"""Brings a part from the fusion grid to pixel level, with the instance mask and with depth."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.special import expit

from tokag_ros.arrays import FloatMap, Mask
from tokag_ros.core.observation import Observation
from tokag_ros.core.settings import Settings
from tokag_ros.geometry.masks import (
    dilate_mask,
    erode_mask,
    get_component_at,
    normalize_peak,
    resize_map,
    select_components,
)
from tokag_ros.geometry.planes import fit_support_plane
from tokag_ros.geometry.tabletop import compute_heights_m
from tokag_ros.pipeline.types import (
    FUSION_GRID_SHAPE,
    InstanceCrop,
    PartHypothesis,
    PartPrediction,
)


@dataclass(frozen=True)
class PartMaskParameters:
    """All values were chosen by hand. Distances are in cells of the fusion grid."""

    min_outside_distance: int = 2  # a part's cells that lie farther out extend the instance mask
    min_extension_probability: float = 0.3  # the head's, for a cell to join the instance mask
    plane_tolerance_m: float = 0.005  # a reading this near the supporting plane lies on it
    plane_sample_stride: int = 9  # among the surrounding cells, for the plane's fit
    # Of a part's heatmap. With more on the supporting surface, the part itself lies flat on it.
    max_hole_fraction: float = 0.5


_PARAMETERS = PartMaskParameters()


def extend_instance_mask(instance: InstanceCrop, parts: Sequence[PartHypothesis]) -> InstanceCrop:
    """Add each of the head's `parts` that touches the instance mask and lies mostly outside it.

    SAM often omits a handle, and the other sources are blind outside the mask.
    """
    head_maps = [item.head_map for item in parts if item.head_map]
    if instance.mask is None or not head_maps:
        return instance
    mask, extension = instance.compute_grid_mask(), np.zeros(FUSION_GRID_SHAPE, np.float32)
    for logits, familiarity in head_maps:
        probabilities = familiarity * expit(resize_map(logits, FUSION_GRID_SHAPE))
        is_probable = probabilities >= _PARAMETERS.min_extension_probability
        part = select_components(is_probable, dilate_mask(mask, _PARAMETERS.min_outside_distance))
        if (part & ~mask).sum() > (part & mask).sum():
            extension[part] = 1
    if not extension.any():
        return instance
    is_added = resize_map(extension, instance.crop.shape) >= 0.5
    return dataclasses.replace(instance, mask=instance.mask | is_added)


def upsample_prediction(
    prediction: PartPrediction, instance: InstanceCrop, surface_mask: Mask, threshold: float
) -> PartPrediction:
    """Return `prediction` in the crop's shape, bounded at pixel level by the instance mask.

    If the peak lies well outside that mask, SAM has omitted the part, whose cells then extend it.
    SAM also closes small holes, as in a handle, which `surface_mask` opens again.
    """
    heatmap = resize_map(prediction.heatmap, instance.crop.shape)
    if instance.mask is not None:
        margin, support = _PARAMETERS.min_outside_distance, instance.mask
        is_omitted = prediction.mask & ~dilate_mask(instance.compute_grid_mask(), margin)
        if is_omitted[prediction.peak_xy[::-1]]:
            extension = dilate_mask(is_omitted, 2 * margin).astype(np.float32)
            support = support | (resize_map(extension, heatmap.shape) >= 0.5)
        heatmap = heatmap * support
    if heatmap[surface_mask].sum() < _PARAMETERS.max_hole_fraction * heatmap.sum():
        heatmap = heatmap * ~surface_mask
    heatmap = normalize_peak(heatmap)
    peak_xy, mask = extract_peak_region(heatmap, threshold)
    return dataclasses.replace(prediction, heatmap=heatmap, peak_xy=peak_xy, mask=mask)


def extract_peak_region(heatmap: FloatMap, threshold: float) -> tuple[tuple[int, int], Mask]:
    """Return the peak (x, y), and its connected component above `threshold` times the peak."""
    x, y = cv2.minMaxLoc(heatmap)[3]
    return (x, y), get_component_at(heatmap >= threshold * heatmap[y, x], (x, y))


def compute_surface_mask(
    observation: Observation, instance: InstanceCrop, settings: Settings
) -> Mask:
    """Return where depth shows the plane around `instance` in its crop; all False without one."""
    crop, camera = instance.crop, observation.camera
    if camera is None or observation.depth_m is None or settings.range_source != "depth":
        return np.zeros(crop.shape, bool)
    fractions = (
        np.indices(FUSION_GRID_SHAPE).transpose(1, 2, 0)[..., ::-1] + 0.5
    ) / FUSION_GRID_SHAPE[::-1]
    pixels_xy = (fractions * crop[2:] + crop[:2]).reshape(-1, 2)
    depth_m = observation.get_valid_depth_m(settings)
    cols, rows = (pixels_xy * np.divide(depth_m.shape, observation.rgb.shape[:2])[::-1]).T
    z_m = depth_m[rows.astype(int), cols.astype(int)]
    points_m = camera.compute_rays(pixels_xy - 0.5) * np.where(z_m > 0, z_m, np.nan)[:, None]
    is_around = np.isfinite(points_m[:, 0]) & ~instance.compute_grid_mask().ravel()
    tolerance_m = _PARAMETERS.plane_tolerance_m
    plane = fit_support_plane(points_m[is_around][:: _PARAMETERS.plane_sample_stride], tolerance_m)
    if plane is None:
        return np.zeros(crop.shape, bool)
    is_on_plane = np.abs(compute_heights_m(points_m, plane)) < tolerance_m
    is_on_plane = erode_mask(is_on_plane.reshape(FUSION_GRID_SHAPE), 1)  # single cells are noise
    return resize_map(is_on_plane.astype(np.float32), crop.shape) >= 0.5

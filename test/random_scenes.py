"""Small random scenes of a known part, with the errors of depth cameras and segmentation models."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from scenes import (
    Shape,
    compute_image_rays,
    make_gaussian_heatmap,
    make_ring,
    make_rod,
    normalize_vector,
    project_to_pixel,
)

from tokag_ros.geometry import Camera, Pose, surface_pose
from tokag_ros.geometry.masks import dilate_mask

CAMERA = Camera.pinhole(160, 128, 600.0, 600.0, 80.0, 64.0)
IMAGE_SHAPE = CAMERA.height, CAMERA.width
RAYS = compute_image_rays(CAMERA).reshape(*IMAGE_SHAPE, 3)
SQUARED_RAY_LENGTHS = (RAYS**2).sum(axis=2)
Z_AXIS = np.array([0.0, 0.0, 1.0])
MAX_ERROR_M = 0.01  # a pose that is farther from the part's surface is wrong


@dataclass(frozen=True)
class SceneDistribution:
    """The kinds to sample from. A repeated kind is more likely."""

    backgrounds: tuple[str, ...] = (
        *("table", "edge", "clutter", "curved"),
        *("body beside", "body behind", "out of range"),
    )
    # The part mask's shape, and whether there is an object mask.
    mask_kinds: tuple[tuple[str, bool], ...] = (
        *(("disc", False), ("tight", False)),
        *(("disc", True), ("tight", True)),
    )
    depth_kinds: tuple[str, ...] = (*["measured"] * 3, *["no readings"] * 2, "hole near the peak")
    has_uniform_heatmap: bool = False


DISTRIBUTIONS = {
    "mixed": SceneDistribution(),
    "uniform": SceneDistribution(has_uniform_heatmap=True),
    "transparent": SceneDistribution(
        backgrounds=("edge", "clutter", "clutter", "curved", "body beside"),
        mask_kinds=(("disc", True), ("tight", True)),
        depth_kinds=("transparent",),
    ),
}


@dataclass
class RandomScene:
    shape: Shape
    heatmap: np.ndarray
    part_mask: np.ndarray
    peak_xy: tuple[int, int]
    object_mask: np.ndarray | None
    depth_m: np.ndarray
    background: str
    depth_kind: str
    mask_shape: str
    width_depth_px: float  # of the part

    def estimate_pose(self) -> Pose | None:
        inputs = self.heatmap, self.part_mask, self.peak_xy, self.depth_m, CAMERA
        return surface_pose(*inputs, object_mask=self.object_mask)

    def compute_error_m(self, pose: Pose) -> float:
        return abs(float(self.shape(pose.position_m[None])[0]))

    @property
    def is_well_measured(self) -> bool:
        return self.depth_kind == "measured" and self.width_depth_px >= 5

    @property
    def is_unobservable(self) -> bool:
        """Whether the part may fall between the depth pixels while no mask has its shape."""
        is_unsegmented = self.object_mask is None or self.background == "body behind"
        return self.width_depth_px < 1 and self.mask_shape == "disc" and is_unsegmented

    @property
    def category(self) -> str:
        if self.is_unobservable:
            return "under a depth pixel wide, and neither mask has its shape"
        if self.depth_kind != "measured":
            return self.depth_kind
        return f"measured, {'at least' if self.is_well_measured else 'under'} 5 depth pixels wide"


def sample_scene(seed: int, distribution_name: str = "mixed") -> RandomScene:
    rng, distribution = np.random.default_rng(seed), DISTRIBUTIONS[distribution_name]
    range_m = rng.uniform(0.45, 0.9)
    width_px = np.exp(rng.uniform(np.log(1), np.log(50)))
    radius_m = width_px * range_m / CAMERA.fx / 2
    shape, part_m, target_m, lateral_axis = _sample_part(rng, range_m, radius_m)
    background = rng.choice(distribution.backgrounds)
    background_range_m = range_m + radius_m + rng.uniform(0.01, 0.25)
    background_m = _sample_background(rng, background, background_range_m)
    body_m = np.full(IMAGE_SHAPE, np.inf)
    if background.startswith("body"):
        direction = lateral_axis + Z_AXIS / 3 if background == "body beside" else Z_AXIS
        center_m = target_m + (radius_m + rng.uniform(0.045, 0.06)) * direction
        body_m = _render_rod_depth(center_m, np.cross(lateral_axis, Z_AXIS), 0.035, 0.08)
    behind_part_m = np.minimum(background_m, body_m)
    true_mask = part_m < behind_part_m

    mask_shape, has_object_mask = distribution.mask_kinds[rng.choice(len(distribution.mask_kinds))]
    object_mask = None
    if has_object_mask:
        object_mask = dilate_mask(true_mask | (body_m < background_m), rng.integers(2))
        if rng.random() < 0.5:  # the segmentation fills a handle's hole
            mask_u8 = object_mask.view(np.uint8)
            contours = cv2.findContours(mask_u8, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
            cv2.drawContours(mask_u8, contours, -1, 1, cv2.FILLED)
    peak_xy = project_to_pixel(target_m, CAMERA)
    if mask_shape == "disc":
        radius_px = rng.uniform(12, 26)
        error_xy = rng.uniform(-0.2, 0.2, 2) * radius_px * rng.integers(2)
        peak_xy = round(peak_xy[0] + error_xy[0]), round(peak_xy[1] + error_xy[1])
        heatmap, part_mask = make_gaussian_heatmap(*peak_xy, radius_px, CAMERA)
    else:
        heatmap = make_gaussian_heatmap(*peak_xy, 40, CAMERA)[0]
        part_mask = dilate_mask(true_mask, rng.integers(3)) & (heatmap > 0.5)

    # A transparent part is distinguishable from a mark on its background only by an object mask.
    can_be_transparent = has_object_mask and background != "body behind"
    depth_kind = rng.choice([*distribution.depth_kinds, *["transparent"] * can_be_transparent])
    depth_m = behind_part_m if depth_kind == "transparent" else np.minimum(part_m, behind_part_m)
    missing_mask = np.zeros(IMAGE_SHAPE, bool)
    if depth_kind == "no readings":
        missing_mask = dilate_mask(true_mask, rng.integers(2))
    elif depth_kind == "hole near the peak":
        hole_xy = peak_xy + rng.integers(-8, 9, 2)
        missing_mask = true_mask & make_gaussian_heatmap(*hole_xy, rng.uniform(2, 14), CAMERA)[1]
    stride = rng.choice([1, 1, 2, 4])
    return RandomScene(
        shape,
        part_mask.astype(np.float32) if distribution.has_uniform_heatmap else heatmap,
        part_mask,
        peak_xy,
        object_mask,
        _simulate_sensor(rng, depth_m, missing_mask, stride),
        background,
        depth_kind,
        mask_shape,
        width_px / stride,
    )


def _sample_part(rng: Generator, range_m: float, radius_m: float) -> tuple:
    """Return a rod or a ring, its depth, a point on its centre line and the lateral axis there."""
    angle_rad = rng.uniform(0, 2 * np.pi)
    lateral_axis = np.array([np.cos(angle_rad), np.sin(angle_rad), 0])
    target_m = np.array([*rng.uniform(-0.003, 0.003, 2), range_m])
    if radius_m > 0.008 or rng.random() < 0.7:
        axis = normalize_vector(-lateral_axis[1], lateral_axis[0], rng.uniform(-0.6, 0.6))
        rod = target_m, axis, radius_m, rng.uniform(0.04, 0.12)
        return make_rod(*rod), _render_rod_depth(*rod), target_m, lateral_axis
    ring_radius_m = rng.uniform(0.018, 0.03)
    center_m = target_m - ring_radius_m * lateral_axis
    axis = normalize_vector(*(rng.uniform(-0.6, 0.6) * np.cross(lateral_axis, Z_AXIS) + Z_AXIS))
    radial_m = RAYS * (center_m @ axis / (RAYS @ axis))[..., None] - center_m
    offsets_m = ring_radius_m * radial_m / np.linalg.norm(radial_m, axis=2, keepdims=True)
    depth_m = _render_sphere_depth(center_m + offsets_m, radius_m)
    return make_ring(center_m, axis, ring_radius_m, radius_m), depth_m, target_m, lateral_axis


def _render_rod_depth(
    center_m: np.ndarray, axis: np.ndarray, radius_m: float, length_m: float
) -> np.ndarray:
    projections = RAYS @ axis
    axial_m = projections * (RAYS @ center_m) - SQUARED_RAY_LENGTHS * (center_m @ axis)
    axial_m = np.clip(axial_m / (SQUARED_RAY_LENGTHS - projections**2), -length_m / 2, length_m / 2)
    return _render_sphere_depth(center_m + axial_m[..., None] * axis, radius_m)


def _render_sphere_depth(centers_m: np.ndarray, radius_m: float) -> np.ndarray:
    """Intersect each ray with one sphere [3] or its own [rows, cols, 3]; Inf where it misses."""
    midpoint_m = np.einsum("...i,...i", RAYS, centers_m) / SQUARED_RAY_LENGTHS
    power_m2 = np.einsum("...i,...i", centers_m, centers_m) - radius_m**2
    discriminant_m2 = midpoint_m**2 - power_m2 / SQUARED_RAY_LENGTHS
    return np.where(discriminant_m2 > 0, midpoint_m - np.sqrt(np.abs(discriminant_m2)), np.inf)


def _sample_background(rng: Generator, kind: str, range_m: float) -> np.ndarray:
    def sample_plane(plane_range_m: float, max_slope: float) -> np.ndarray:
        return plane_range_m / (RAYS @ [*rng.uniform(-max_slope, max_slope, 2), 1])

    def sample_coordinates(max_offset_px: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's coordinates after a random translation and rotation."""
        angle_rad, (x, y) = rng.uniform(0, 2 * np.pi), rng.uniform(-max_offset_px, max_offset_px, 2)
        xs, ys = RAYS[..., 0] * CAMERA.fx - x, RAYS[..., 1] * CAMERA.fy - y
        cosine, sine = np.cos(angle_rad), np.sin(angle_rad)
        return xs * cosine + ys * sine, ys * cosine - xs * sine

    if kind == "out of range":
        return np.full(IMAGE_SHAPE, np.inf)
    if kind == "edge":
        floor_range_m = range_m + rng.uniform(0.2, 0.9)
        table_mask = sample_coordinates(15)[0] > 0
        return np.where(table_mask, sample_plane(range_m, 0.6), sample_plane(floor_range_m, 0.6))
    if kind == "curved":
        radius_m = rng.uniform(0.06, 0.25)
        center_m = np.array([*rng.uniform(-0.3, 0.3, 2) * radius_m, range_m + radius_m])
        sphere_m = _render_sphere_depth(center_m, radius_m)
        return np.minimum(sphere_m, sample_plane(range_m + radius_m, 0.3))
    if kind == "clutter":
        depth_m = sample_plane(range_m + 0.15, 0.5)
        for _ in range(10):
            (us, vs), (half_width, half_height) = sample_coordinates(70), rng.uniform(15, 35, 2)
            top_m = sample_plane(range_m + rng.uniform(0, 0.13), 0.4)
            box_mask = (abs(us) < half_width) & (abs(vs) < half_height)
            depth_m = np.where(box_mask, np.fmin(top_m, depth_m), depth_m)
        return depth_m
    return sample_plane(range_m + {"body beside": 0.04, "body behind": 0.1}.get(kind, 0), 0.6)


def _simulate_sensor(
    rng: Generator, depth_m: np.ndarray, missing_mask: np.ndarray, stride: int
) -> np.ndarray:
    """Add shadows or flying pixels at edges, downsample by `stride`, and add noise and dropouts."""
    depth_m = np.where(missing_mask | np.isinf(depth_m), np.nan, depth_m)
    if rng.random() < 0.5:
        # These pixels are occluded for a second camera or a projector, up to 75 mm to the right.
        right_xs = np.arange(CAMERA.width) - CAMERA.fx * rng.uniform(0.02, 0.075) / depth_m
        depth_m[right_xs > np.fmin.accumulate(right_xs[:, ::-1], axis=1)[:, ::-1] + 0.5] = np.nan
    if stride > 1 and rng.random() < 0.5:
        blocks_m = depth_m.reshape(CAMERA.height // stride, stride, -1, stride)
        counts = np.isfinite(blocks_m).sum(axis=(1, 3))
        counts = np.where(2 * counts > stride**2, counts, np.nan)
        depth_m = np.nansum(blocks_m, axis=(1, 3)) / counts
    else:
        depth_m = depth_m[stride // 2 :: stride, stride // 2 :: stride]
        if rng.random() < 0.5:
            nearest_m = cv2.erode(np.nan_to_num(depth_m, nan=99), np.ones((3, 3)))
            step_m = np.where(depth_m - nearest_m > 0.01 * stride, depth_m - nearest_m, 0)
            depth_m = depth_m - rng.random(depth_m.shape) * step_m
    depth_m = np.round(depth_m + rng.normal(0, rng.uniform(0.0003, 0.002), depth_m.shape), 3)
    depth_m[rng.random(depth_m.shape) < rng.choice([0, 0.02, 0.1])] = np.nan
    return np.nan_to_num(depth_m).astype(np.float32)

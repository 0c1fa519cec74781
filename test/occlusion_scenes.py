"""Seeded RGB-D sequences with a random occluder, frame gaps and identical objects.

Objects are textured plates in a 3D scene, seen by a translating camera with noisy depth.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np
from moving_scenes import (
    BODY_XY,
    CAMERA,
    HANDLE_COLUMN_MASK,
    HANDLE_XY,
    HEIGHT,
    WIDTH,
    make_mug_sprite,
    make_stationary_trajectory,
    make_texture,
    make_trajectory,
)

from tokag_ros.core.errors import Status
from tokag_ros.following import Follower

RATE_HZ = 30
MAX_ERROR_M = 0.02
BACKGROUND_TEXEL_M = 0.003


@dataclass
class Plate:
    """A textured shape that translates without rotating. Waypoints are (frame index, x, y, z)."""

    rgb: np.ndarray
    mask: np.ndarray
    texel_m: float
    waypoints: list[tuple[float, ...]]
    degrees: float = 0.0
    depth_offsets_m: np.ndarray | None = None  # added to z
    has_depth: bool = True

    def get_position(self, index: int) -> np.ndarray:
        return interpolate_waypoints(self.waypoints, index)

    def compute_warp(self, index: int, camera_m: np.ndarray) -> np.ndarray:
        position_m = self.get_position(index) - camera_m
        center_xy = np.array(self.mask.shape[::-1]) / 2
        scale = CAMERA.fx * self.texel_m / position_m[2]
        warp = cv2.getRotationMatrix2D(tuple(center_xy), self.degrees, scale)
        warp[:, 2] += CAMERA.project(position_m) - center_xy
        return warp

    def draw_into(
        self, rgb: np.ndarray, depth_m: np.ndarray, index: int, camera_m: np.ndarray
    ) -> tuple[tuple[slice, slice], np.ndarray]:
        """Draw with a depth test. Return the bounding box, and the mask of drawn pixels in it."""
        warp = self.compute_warp(index, camera_m)
        mask = cv2.warpAffine(self.mask, warp, (WIDTH, HEIGHT))
        x, y, width, height = cv2.boundingRect(mask)
        size = max(width, 1), max(height, 1)
        box = np.s_[y : y + size[1], x : x + size[0]]
        warp[:, 2] -= x, y
        plate_m = np.full(size[::-1], self.get_position(index)[2] - camera_m[2], np.float32)
        if self.depth_offsets_m is not None:
            plate_m += cv2.warpAffine(
                self.depth_offsets_m, warp, size, borderMode=cv2.BORDER_REPLICATE
            )
        is_front = (mask[box] > 0) & (plate_m < depth_m[box])
        colors = cv2.warpAffine(self.rgb, warp, size, borderMode=cv2.BORDER_REPLICATE)
        rgb[box][is_front], depth_m[box][is_front] = colors[is_front], plate_m[is_front]
        return box, is_front


@dataclass
class Frame:
    index: int
    rgb: np.ndarray
    depth_m: np.ndarray
    camera_pose: np.ndarray
    object_mask: np.ndarray
    part_mask: np.ndarray
    pixel_xy: np.ndarray
    position_m: np.ndarray
    is_unoccluded: bool  # all of the object is visible


@dataclass
class Scenario:
    """`plates[0]` is the tracked object."""

    seed: int
    frame_count: int
    plates: list[Plate]
    camera_waypoints: list[tuple[float, ...]] = field(default_factory=lambda: [(0, 0, 0, 0)])
    dropped_indices: range = range(0)
    background_m: float = 0.8
    background_contrast: float = 20.0
    noise_m: float = 0.001
    tracks_handle: bool = False
    has_depth: bool = True
    has_stamps: bool = False
    has_camera_poses: bool = False

    def render_frames(self) -> Iterator[Frame]:
        random, size = np.random.default_rng([self.seed, 4]), (WIDTH, HEIGHT)
        background = Plate(
            make_texture(random, 720, 480, self.background_contrast),
            np.ones((480, 720), np.uint8),
            BACKGROUND_TEXEL_M,
            [(0, 0, 0, self.background_m)],
        )
        color_noise = random.normal(0, 2, (HEIGHT + 32, WIDTH, 3)).astype(np.int16)
        depth_noise_m = random.normal(0, self.noise_m, (HEIGHT + 32, WIDTH)).astype(np.float32)
        depth_noise_m[random.random(depth_noise_m.shape) < 0.02] = np.nan
        target = self.plates[0]
        part = target.mask * HANDLE_COLUMN_MASK if self.tracks_handle else target.mask
        texel_x, texel_y = HANDLE_XY if self.tracks_handle else BODY_XY
        for index in range(self.frame_count):
            if index in self.dropped_indices:
                continue
            camera_m = interpolate_waypoints(self.camera_waypoints, index)
            warp = background.compute_warp(index, camera_m)
            rgb = cv2.warpAffine(background.rgb, warp, size, borderMode=cv2.BORDER_REFLECT)
            depth_m = np.full((HEIGHT, WIDTH), self.background_m - camera_m[2], np.float32)
            labels = np.full((HEIGHT, WIDTH), -1, np.int8)
            for label, plate in enumerate(self.plates):
                box, is_front = plate.draw_into(rgb, depth_m, index, camera_m)
                labels[box][is_front] = label
            depth_m += depth_noise_m[random.integers(32) :][:HEIGHT]
            for label, plate in enumerate(self.plates):
                if not plate.has_depth:
                    depth_m[labels == label] = 0

            warp, camera_pose = target.compute_warp(index, camera_m), np.eye(4)
            camera_pose[:3, 3] = camera_m
            pixel_xy = warp @ (texel_x, texel_y, 1)
            range_m = target.get_position(index)[2] - camera_m[2]
            if target.depth_offsets_m is not None:
                range_m += target.depth_offsets_m[texel_y, texel_x]
            is_visible = labels == 0
            area_px = target.mask.sum() * np.linalg.det(warp[:, :2])
            yield Frame(
                index,
                cv2.add(rgb, color_noise[random.integers(32) :][:HEIGHT], dtype=cv2.CV_8U),
                depth_m,
                camera_pose,
                is_visible,
                (cv2.warpAffine(part, warp, size) > 0) & is_visible,
                pixel_xy,
                CAMERA.compute_rays(pixel_xy)[0] * range_m,
                is_unoccluded=is_visible.sum() > 0.97 * area_px,
            )


@dataclass
class Outcome:
    statuses: str = (
        ""  # a letter per frame: o(k), l(ost), n(o depth), p(redicted), or W for a wrong OK
    )
    max_error_m: float = 0.0  # of the OK results
    max_predicted_error_m: float = 0.0
    is_reacquired: bool = True  # OK within 1 s of every unoccluded view
    unoccluded_count: int = 0
    unoccluded_ok_count: int = 0


def interpolate_waypoints(waypoints: list[tuple[float, ...]], index: int) -> np.ndarray:
    return np.array(make_trajectory(*waypoints)(index))


def run_scenario(scenario: Scenario) -> Outcome:
    """Track the first plate. Without depth, the error is the pixel's, at the true range."""

    def get_inputs(frame: Frame) -> dict:
        inputs = {"depth_m": frame.depth_m} if scenario.has_depth else {}
        inputs |= {"camera_pose": frame.camera_pose} if scenario.has_camera_poses else {}
        return inputs | ({"stamp_s": frame.index / RATE_HZ} if scenario.has_stamps else {})

    frames, outcome, failure_count = scenario.render_frames(), Outcome(), 0
    first = next(frames)
    follower = Follower(
        first.rgb,
        first.part_mask,
        first.pixel_xy,
        object_mask=first.object_mask,
        camera=CAMERA,
        **get_inputs(first),
    )
    for frame in frames:
        result = follower.step(frame.rgb, **get_inputs(frame))
        is_ok, letter = result.status is Status.OK, result.status.name[0].lower()
        if is_ok:
            position_m = (
                result.position or CAMERA.compute_rays(result.pixel)[0] * frame.position_m[2]
            )
            error_m = float(np.linalg.norm(position_m - frame.position_m))
            outcome.max_error_m = max(outcome.max_error_m, error_m)
            letter = "W" if error_m > MAX_ERROR_M else letter
        elif result.position:
            error_m = float(np.linalg.norm(result.position - frame.position_m))
            outcome.max_predicted_error_m = max(outcome.max_predicted_error_m, error_m)
        failure_count = failure_count + 1 if frame.is_unoccluded and not is_ok else 0
        outcome.is_reacquired &= failure_count < RATE_HZ
        outcome.unoccluded_count += frame.is_unoccluded
        outcome.unoccluded_ok_count += frame.is_unoccluded and is_ok
        outcome.statuses += letter
    return outcome


def make_mug(seed: int, waypoints: list, contrast: float = 30, degrees: float = 0.0) -> Plate:
    """Return a mug 10 cm high whose body bulges by 2 cm. The same seed gives the same mug."""
    sprite = make_mug_sprite(seed, make_stationary_trajectory(0, 0), contrast)
    bulge_m = 0.02 * np.minimum(((np.arange(64, dtype=np.float32) - 24) / 20) ** 2, 1)
    return Plate(sprite.rgb, sprite.mask, 0.0023, waypoints, degrees, np.tile(bulge_m, (64, 1)))


def make_occluder(
    rgb: np.ndarray,
    tip_m: np.ndarray,
    degrees: float,
    speed_m_per_s: float,
    stop_frame_count: int | None,
) -> Plate:
    """Return a bar with texels of 2 mm that starts at frame 2, 13 cm before `tip_m`.

    Its tip stops there for `stop_frame_count` frames and retracts. With None, the bar passes by.
    """
    length_m, radians = 0.002 * rgb.shape[1], np.radians(degrees)
    direction = np.array([np.cos(radians), -np.sin(radians), 0])
    center_m, frames_per_m = tip_m - direction * length_m / 2, RATE_HZ / speed_m_per_s
    start_m, arrival = center_m - 0.13 * direction, 2 + 0.13 * frames_per_m
    waypoints = [(1, *(start_m - 2 * direction)), (2, *start_m), (arrival, *center_m)]
    if stop_frame_count is None:
        end_index = arrival + (length_m + 0.1) * frames_per_m
        end_m, exit_direction = center_m + (length_m + 0.1) * direction, direction
    else:
        waypoints.append((arrival + stop_frame_count, *center_m))
        end_index, end_m, exit_direction = 2 * arrival + stop_frame_count, start_m, -direction
    waypoints += [(end_index, *end_m), (end_index + 8, *(end_m + 0.6 * exit_direction))]
    return Plate(rgb, np.ones(rgb.shape[:2], np.uint8), 0.002, waypoints, degrees)


def make_random_scenario(seed: int) -> Scenario:
    """The object is in view throughout, and unoccluded for at least the last second."""
    random = np.random.default_rng([seed, 5])
    range_m, contrast = random.uniform(0.5, 0.75), random.uniform(6, 35)
    start_m = np.array([*random.uniform((-0.04, -0.03), (0.04, 0.03)), range_m])
    degrees, tracks_handle = random.uniform(-180, 180), random.random() < 0.5

    # The object or the camera may move, across the view or along it.
    motion = random.choice(["none", "camera", "object"], p=[0.3, 0.45, 0.25])
    displacement_m = random.uniform((-0.2, -0.12, -0.3), (0.2, 0.12, 0.1)) * range_m
    start_m[:2] -= displacement_m[:2] / 2 * (motion != "none")
    start_index = random.integers(0, 20)
    end_index = start_index + random.integers(20, 70)
    object_m = displacement_m * (motion == "object")
    camera_m = -displacement_m * (motion == "camera")
    waypoints = [(start_index, *start_m), (end_index, *(start_m + object_m))]
    plates = [make_mug(seed, waypoints, contrast, degrees)]

    angle = random.uniform(0, 2 * np.pi)
    for _ in range(random.choice(3, p=[0.3, 0.5, 0.2])):
        angle += random.uniform(1.5, 3)
        offset_m = random.uniform(0.16, 0.26) * np.array([np.cos(angle), np.sin(angle), 0])
        distractor_waypoints = [(index, *np.add(xyz, offset_m)) for index, *xyz in waypoints]
        distractor_degrees = degrees + random.choice([0, 0, 30])
        plates.append(make_mug(seed, distractor_waypoints, contrast, distractor_degrees))

    # The occluder is a finger or a hand: black, of any color, or of the object's own color.
    length_px, width_px = random.integers(40, 110), int(np.exp(random.uniform(2, 4.4)))
    rgb = make_texture(random, length_px, width_px, random.choice([0, 5, 20]))
    color = [(30, 30, 32), random.uniform(20, 235, 3), plates[0].rgb.mean(axis=(0, 1))]
    rgb = (rgb - rgb.mean(axis=(0, 1)) + color[random.integers(3)]).clip(0, 255).astype(np.uint8)
    speed_m_per_s = random.uniform(0.15, 0.9)
    stop_frame_count = int(random.integers(10, 60)) if random.random() < 0.65 else None
    arrival_index = round(2 + 0.13 * RATE_HZ / speed_m_per_s)
    radians, occluder_degrees = np.radians(degrees), random.uniform(0, 360)
    part_offset_m = 0.0023 * (25 if tracks_handle else -6)
    tip_m = plates[0].get_position(arrival_index)
    tip_m[:2] += part_offset_m * np.array([np.cos(radians), -np.sin(radians)])
    tip_m[:2] += random.uniform(-0.01, 0.05) * np.array(
        [np.cos(np.radians(occluder_degrees)), -np.sin(np.radians(occluder_degrees))]
    )
    # From touching the object to 25 cm in front of it, on the camera's ray to that point.
    camera_waypoints = [(start_index, 0, 0, 0), (end_index, *camera_m)]
    viewpoint_m = interpolate_waypoints(camera_waypoints, arrival_index)
    tip_z_m = range_m + min(object_m[2], 0) - np.exp(random.uniform(np.log(0.01), np.log(0.25)))
    tip_z_m = max(tip_z_m, max(camera_m[2], 0) + 0.15)
    ray_m = tip_m - viewpoint_m
    tip_m = viewpoint_m + ray_m * (tip_z_m - viewpoint_m[2]) / ray_m[2]
    occluder = make_occluder(rgb, tip_m, occluder_degrees, speed_m_per_s, stop_frame_count)
    occluder.has_depth = random.random() < 0.85
    plates.append(occluder)

    unoccluded_index, dropped_indices = int(occluder.waypoints[-1][0]), range(0)
    if random.random() < 0.5:
        first_index = random.integers(2, min(unoccluded_index, end_index))
        dropped_indices = range(first_index, first_index + random.integers(3, 40))
    return Scenario(
        seed,
        max(unoccluded_index, dropped_indices.stop) + RATE_HZ + 2,
        plates,
        camera_waypoints,
        dropped_indices,
        background_m=range_m + max(object_m[2], 0) + random.uniform(0.06, 0.3),
        background_contrast=random.choice([0, 8, 20, 30], p=[0.1, 0.3, 0.4, 0.2]),
        noise_m=random.uniform(0.0005, 0.002),
        tracks_handle=tracks_handle,
        has_stamps=random.random() < 0.5,
        has_camera_poses=random.random() < 0.3,
    )

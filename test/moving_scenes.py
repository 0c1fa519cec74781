"""Seeded RGB-D sequences of flat sprites that move over a table, with distractors and occluders."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np

from tokag_ros.core.errors import Status
from tokag_ros.core.result import Region, Result
from tokag_ros.following import Follower
from tokag_ros.geometry import Camera

WIDTH, HEIGHT = 320, 240
CAMERA = Camera.pinhole(WIDTH, HEIGHT, 300.0, 300.0, 159.5, 119.5)
TABLE_RANGE_M, MUG_RANGE_M, OCCLUDER_RANGE_M = 0.8, 0.7, 0.5
# In the mug's 64 x 64 texture:
HANDLE_COLUMN_MASK = np.arange(64) > 43
HANDLE_XY, BODY_XY = (57, 32), (26, 32)

Trajectory = Callable[[int], tuple[float, ...]]  # frame index to coordinates


def make_trajectory(*waypoints: tuple[float, ...]) -> Trajectory:
    """Interpolate linearly between `waypoints`, each a frame index followed by coordinates."""
    indices, *coordinates = np.transpose(waypoints)
    return lambda index: tuple(float(np.interp(index, indices, values)) for values in coordinates)


def make_stationary_trajectory(x: float, y: float) -> Trajectory:
    return make_trajectory((0, x, y))


def make_texture(
    random: np.random.Generator, width: int, height: int, contrast: float
) -> np.ndarray:
    """Return an RGB image of three octaves of noise around a random color."""
    values = random.uniform(50, 205, 3) * np.ones((height, width, 1))
    for cell_px in (4, 10, 24):
        shape = height // cell_px + 2, width // cell_px + 2, 4
        coarse = random.normal(0, 1, shape).astype(np.float32)
        noise = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
        values += contrast * (0.5 * noise[..., :1] + 0.25 * noise[..., 1:])
    return values.clip(0, 255).astype(np.uint8)


@dataclass
class Sprite:
    """A flat shape. `trajectory` gives its center's x, y in pixels, and optionally degrees."""

    rgb: np.ndarray
    mask: np.ndarray
    range_m: float
    trajectory: Trajectory

    def compute_warp(self, index: int, pan_xy: tuple[float, ...]) -> np.ndarray:
        x, y, degrees = (*self.trajectory(index), 0.0)[:3]
        center_xy = np.array(self.mask.shape[::-1]) / 2
        warp = cv2.getRotationMatrix2D(tuple(center_xy), -degrees, 1)
        warp[:, 2] += np.subtract((x, y), pan_xy) - center_xy
        return warp


def make_mug_sprite(seed: int, trajectory: Trajectory, contrast: float = 30) -> Sprite:
    """Return a mug whose texture depends only on `seed` and `contrast`."""
    mask = np.zeros((64, 64), np.uint8)
    cv2.rectangle(mask, (6, 10), (42, 54), 1, -1)
    cv2.ellipse(mask, (44, 32), (13, 13), 0, -90, 90, 1, 9)
    rgb = make_texture(np.random.default_rng([seed, 1]), 64, 64, contrast)
    return Sprite(rgb, mask, MUG_RANGE_M, trajectory)


def make_occluder_sprite(
    seed: int, trajectory: Trajectory, width: int = 90, height: int = 90, contrast: float = 12
) -> Sprite:
    rgb = make_texture(np.random.default_rng([seed, 2]), width, height, contrast)
    return Sprite(rgb, np.ones((height, width), np.uint8), OCCLUDER_RANGE_M, trajectory)


@dataclass
class SpriteFrame:
    """One rendered frame, with the ground truth of the tracked sprite's visible pixels."""

    rgb: np.ndarray
    depth_m: np.ndarray
    camera_pose: np.ndarray
    object_mask: np.ndarray
    part_mask: np.ndarray
    pixel: np.ndarray  # x, y of the tracked point
    visible_fraction: float  # of the part


@dataclass
class SpriteSequence:
    """`sprites[0]` is the tracked mug. Later sprites are drawn over earlier ones."""

    seed: int
    frame_count: int
    sprites: list[Sprite]
    pan: Trajectory = field(default_factory=lambda: make_stationary_trajectory(0, 0))  # pixels
    tracks_handle: bool = False  # the part is the handle, and not the whole mug

    def __iter__(self) -> Iterator[SpriteFrame]:
        random, size = np.random.default_rng(self.seed), (WIDTH, HEIGHT)
        table = make_texture(random, 3 * WIDTH, HEIGHT, 20)
        noise = random.normal(0, 2, (HEIGHT + 16, WIDTH, 3)).astype(np.int16)
        target = self.sprites[0]
        part = target.mask * HANDLE_COLUMN_MASK if self.tracks_handle else target.mask
        for index in range(self.frame_count):
            pan_xy = self.pan(index)
            warp = np.column_stack([np.eye(2), np.multiply(pan_xy, -MUG_RANGE_M / TABLE_RANGE_M)])
            rgb = cv2.warpAffine(table, warp, size, borderMode=cv2.BORDER_WRAP)
            depth_m = np.full((HEIGHT, WIDTH), TABLE_RANGE_M, np.float32)
            labels = np.full((HEIGHT, WIDTH), -1, np.int8)
            for label, sprite in enumerate(self.sprites):
                warp = sprite.compute_warp(index, pan_xy)
                mask = cv2.warpAffine(sprite.mask, warp, size)
                colors = cv2.warpAffine(sprite.rgb, warp, size, borderMode=cv2.BORDER_REPLICATE)
                cv2.copyTo(colors, mask, rgb)
                depth_m[mask > 0], labels[mask > 0] = sprite.range_m, label
            warp, camera_pose = target.compute_warp(index, pan_xy), np.eye(4)
            camera_pose[:2, 3] = np.multiply(pan_xy, MUG_RANGE_M / CAMERA.fx)
            part_mask = (cv2.warpAffine(part, warp, size) > 0) & (labels == 0)
            yield SpriteFrame(
                cv2.add(rgb, noise[random.integers(16) :][:HEIGHT], dtype=cv2.CV_8U),
                depth_m,
                camera_pose,
                labels == 0,
                part_mask,
                warp @ (*(HANDLE_XY if self.tracks_handle else BODY_XY), 1),
                part_mask.sum() / part.sum(),
            )


def make_grounded_result(frame: SpriteFrame) -> Result:
    """Return the result of a perfect grounding of `frame`, without a pose."""
    region = Region(0, "", tuple(np.rint(frame.pixel).astype(int).tolist()), 0.9, frame.part_mask)
    heatmap = frame.part_mask.astype(np.float32)
    return Result(Status.OK, "", heatmap, frame.object_mask, (region,), timings={"total": 1.0})


def make_follower(
    frame: SpriteFrame, *, has_depth: bool = False, has_camera_pose: bool = False, **options
) -> Follower:
    if has_depth:
        options |= {"depth_m": frame.depth_m, "camera": CAMERA}
    if has_camera_pose:
        options |= {"camera_pose": frame.camera_pose}
    return Follower(
        frame.rgb, frame.part_mask, frame.pixel, object_mask=frame.object_mask, **options
    )


def track_sequence(
    sequence: SpriteSequence, *, has_depth: bool = False, has_camera_pose: bool = False
) -> Iterator[tuple[SpriteFrame, Result]]:
    """Yield each frame after the first, with the follower's result for it."""
    frames = iter(sequence)
    follower = make_follower(next(frames), has_depth=has_depth, has_camera_pose=has_camera_pose)
    for frame in frames:
        depth_m = frame.depth_m if has_depth else None
        camera_pose = frame.camera_pose if has_camera_pose else None
        yield frame, follower.step(frame.rgb, depth_m=depth_m, camera_pose=camera_pose)


def find_violations(sequence: SpriteSequence) -> set[str]:
    """Track `sequence`, and return the names of the requirements that a result violates.

    `sequence.seed` selects the inputs in turn: color, with depth, or with camera poses too.
    """
    inputs = {"has_depth": sequence.seed % 3 > 0, "has_camera_pose": sequence.seed % 3 == 2}
    violations, hidden_count, visible_count = set(), 0, 0
    for frame, result in track_sequence(sequence, **inputs):
        hidden_count = hidden_count + 1 if frame.visible_fraction < 0.1 else 0
        visible_count = visible_count + 1 if frame.visible_fraction > 0.95 else 0
        if hidden_count > 3 and result.status not in (Status.LOST, Status.PREDICTED):
            violations.add("late loss")
        if visible_count > 30 and result.status is not Status.OK:
            violations.add("late reacquisition")
        if result.status is Status.OK and np.hypot(*(result.pixel - frame.pixel)) > 20:
            violations.add("wrong pixel")
        if (
            result.status is Status.PREDICTED
            and np.hypot(*(CAMERA.project(result.position) - frame.pixel)) > 20
        ):
            violations.add("wrong prediction")
        if result.position and abs(result.position[2] - MUG_RANGE_M) > 0.02:
            violations.add("wrong range")
    return violations


def make_distractor_sequences(seed: int) -> dict[str, SpriteSequence]:
    """Return sequences, by scenario, that hide a mug temporarily near an identical one.

    The tracked part is the handle for an odd `seed`, and the whole mug for an even one.
    """
    random = np.random.default_rng([seed, 3])
    x, y = random.uniform((70, 65), (100, 85))
    mug_contrast, occluder_contrast = random.uniform(8, 35), random.uniform(3, 25)
    # Waypoints:
    stationary, adjacent, offscreen = [(0, x, y)], [(0, x + 100, y)], [(0, -900, -900)]
    passing = [(3, x, y + 110), (20, x, y), (35, x, y), (50, x - 130, y)]
    sudden = [(9, x, 900), (10, x, y), (45, x, y), (46, x, 900)]
    leaving = [(3, x, y), (25, -50, y), (32, -50, y), (52, x, y + 15)]
    distant, pan_away = [(0, x + 290, y)], [(2, 0, 0), (26, 290, 0)]

    def make_sequence(target, distractor, occluder, pan=((0, 0, 0),)) -> SpriteSequence:
        sprites = [
            make_mug_sprite(seed, make_trajectory(*target), mug_contrast),
            make_mug_sprite(seed, make_trajectory(*distractor), mug_contrast),
            make_occluder_sprite(seed, make_trajectory(*occluder), contrast=occluder_contrast),
        ]
        return SpriteSequence(seed, 90, sprites, make_trajectory(*pan), seed % 2 == 1)

    return {
        "passing occluder": make_sequence(stationary, adjacent, passing),
        "sudden occluder": make_sequence(stationary, adjacent, sudden),
        "distractor enters during occlusion": make_sequence(
            stationary, [(18, 380, y), (34, x + 100, y)], passing
        ),
        "distractor approaches during occlusion": make_sequence(
            stationary, [(15, x + 150, y + 60), (40, x + 62, y)], sudden
        ),
        "target passes behind occluder": make_sequence(
            [(0, 45, y), (55, 275, y)], [(0, 160, y + 100)], [(0, 155, y)]
        ),
        "target leaves image and returns": make_sequence(leaving, adjacent, offscreen),
        "camera pans to distractor": make_sequence(
            stationary, distant, offscreen, [*pan_away, (32, 290, 0), (56, 0, 0)]
        ),
        "target moves during occlusion": make_sequence(
            [(20, x, y), (21, x + 40, y + 105)], adjacent, sudden
        ),
        "camera pans back in one frame": make_sequence(
            stationary, distant, offscreen, [*pan_away, (40, 290, 0), (41, 0, 0)]
        ),
    }


# The tracked mug ends where the identical one began, so only the frames between identify it.
SWAP_SEQUENCE = SpriteSequence(
    5,
    41,
    [
        make_mug_sprite(5, make_trajectory((0, 70, 70), (40, 230, 70))),
        make_mug_sprite(5, make_trajectory((0, 230, 70), (15, 230, 170), (40, 150, 170))),
    ],
)

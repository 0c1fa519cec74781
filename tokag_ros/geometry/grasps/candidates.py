"""Antipodal grasp candidates on a part, with the quality of their contacts.

A candidate is a ridge in a height map that has a finger's clearance on both sides.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokag_ros.arrays import FloatArray, IndexArray, Mask
from tokag_ros.geometry.grasps.constraints import ApproachCone
from tokag_ros.geometry.grasps.gripper import Gripper
from tokag_ros.geometry.grasps.workspace import CELL_M, GraspWorkspace

SEARCH_RADIUS_M = 0.13  # around the pose
MIN_GAP_M = 0.003  # between an open finger and the part


@dataclass(frozen=True)
class CandidateParameters:
    """Tuned on the tuning seeds of benchmarks/grasps, and on its real frames."""

    max_seed_count: int = 32
    min_seed_spacing_m: float = 0.008
    max_seed_pool_size: int = 1000  # part points among which the seeds are chosen
    duplicate_distance_m: float = 0.005  # between candidates of one orientation
    insertion_fractions: tuple[float, ...] = (1.0, 0.68, 0.4)  # of the deepest possible insertion
    palm_gap_m: float = 0.01  # above the part; at 6 mm the fingertips overshoot a bowl's rim
    min_insertion_m: float = 0.004
    insertion_scale_m: float = 0.009  # the quality reaches 63% at this insertion depth
    min_side_insertion_ratio: float = 0.38  # of the thickness: near a round part's widest section
    min_contact_quality: float = 0.15
    min_side_contact_quality: float = 0.25  # a box's corner reaches up to this from the side
    min_part_fraction: float = 0.4  # of the surface between the fingers
    off_part_factor: float = 0.3  # on the quality, if neither contact is on the part
    taper_run_m: float = 0.006  # the taper is measured this far above and below the fingertips
    steeper_side_weight: float = 0.7  # the taper is at least this fraction of its steeper side's
    # Slopes of the part's sides against the fingers. Friction holds up to about 0.5.
    max_skew: float = 0.45
    max_taper: float = 0.36
    max_taper_at_support: float = 0.9  # stereo smears a low object's sides into ramps
    # Orientations, by the cosines of their axes with the line of sight:
    min_approach_view_cosine: float = math.cos(math.radians(62))  # beyond, the path is occluded
    max_closing_view_ratio: float = 0.5  # closing / approach; at 0.8 box corners pass as faces
    max_closing_view_cosine: float = math.sin(math.radians(68))  # for a grasp from above
    min_vertical_cosine: float = math.cos(math.radians(8))  # of such a grasp, with straight down
    max_height_map_point_count: int = 4000


_PARAMETERS = CandidateParameters()
_BATCH_SIZE = 24  # orientations; the height maps of a batch fit the CPU's cache
# A height map's cell is an int16: the depth along the approach in `_UNIT_M`, whose low two bits
# are a label. Points with a lower label are kept first.
_UNIT_M, _EMPTY, _LABEL_BITS = 0.0001 / 4, 32767, 3
_PART, _OBJECT, _OBSTACLE = 0, 1, 3


@dataclass(frozen=True)
class OrientationSet:
    """Rings of approach directions around straight down, each with its closing directions."""

    rings: tuple[tuple[int, int, int], ...]  # tilt in degrees, heading count, roll count

    @functools.cached_property
    def _rotations(self) -> FloatArray:
        """[N, 3, 3], in a frame whose +Z is straight down."""
        tilt, heading, roll = np.array(
            [
                (math.radians(tilt_deg), 2 * math.pi * heading / headings, math.pi * roll / rolls)
                for tilt_deg, headings, rolls in self.rings
                for heading in range(headings)
                for roll in range(rolls)
            ]
        ).T[..., None]
        outward = np.hstack([np.cos(heading), np.sin(heading), np.zeros_like(heading)])
        z = np.cos(tilt) * [0, 0, 1] + np.sin(tilt) * outward
        level = np.cross([0, 0, 1], outward)
        y = np.cos(roll) * level + np.sin(roll) * np.cross(z, level)
        return np.stack([np.cross(y, z), y, z], axis=2)

    def select_rotations(
        self, support: FloatArray | None, view: FloatArray, cone: ApproachCone | None
    ) -> FloatArray:
        """Return [N, 3, 3] rotations in the camera's frame that suit the line of sight `view`.

        Without a `support` plane, down is `view`. They lie in `cone`, and include its axis.
        """
        down = view if support is None else -support[:3]
        rotations = _build_frame(down, view) @ self._rotations
        if cone:
            axial = _build_frame(np.array(cone.direction), view) @ _AXIAL_ORIENTATIONS._rotations
            is_in_cone = cone.compute_angles_rad(rotations[:, :, 2]) <= cone.max_angle_rad
            rotations = np.concatenate([axial, rotations[is_in_cone]])
        _, closing_cosine, approach_cosine = (view @ rotations).T
        is_usable = np.where(
            rotations[:, :, 2] @ down > _PARAMETERS.min_vertical_cosine,
            np.abs(closing_cosine) < _PARAMETERS.max_closing_view_cosine,
            (np.abs(closing_cosine) < _PARAMETERS.max_closing_view_ratio * approach_cosine)
            & (approach_cosine >= _PARAMETERS.min_approach_view_cosine),
        )
        return rotations[is_usable].astype(np.float32)


def _build_frame(z_axis: FloatArray, view: FloatArray) -> FloatArray:
    """Return the rotation [3, 3] with `z_axis`, whose Y axis is perpendicular to `view`."""
    across = np.cross(z_axis, view + np.array([1e-3, 2e-3, 0]))  # `view` may equal `z_axis`
    across /= np.linalg.norm(across)
    return np.column_stack([np.cross(across, z_axis), across, z_axis])


_AXIAL_ORIENTATIONS = OrientationSet(((0, 1, 24),))
COARSE_ORIENTATIONS = OrientationSet(
    ((0, 1, 24), (20, 4, 12), (45, 6, 12), (68, 9, 12), (88, 12, 12))
)
FINE_ORIENTATIONS = OrientationSet(
    (
        *((0, 1, 48), (9, 6, 12), (20, 8, 24), (32, 12, 12)),
        *((45, 12, 24), (56, 18, 12), (68, 18, 24), (88, 24, 24)),
    )
)


@dataclass(frozen=True, eq=False)
class GraspCandidates:
    """N candidates, in the camera's optical frame."""

    position_m: FloatArray  # [N, 3]: at the fingertips' depth, midway between the two contacts
    rotation: FloatArray  # [N, 3, 3]
    thickness_m: FloatArray  # [N]: of the surface between the fingers, with its occluded bulge
    side_clearance_m: FloatArray  # [N, 2]: from the contacts on +Y and -Y to the next surface
    insertion_depth_m: FloatArray  # [N]: of the fingertips, past the part's top
    contact_quality: FloatArray  # [N], from 0 to 1

    def __len__(self) -> int:
        return len(self.contact_quality)

    def __getitem__(self, index: IndexArray | slice) -> GraspCandidates:
        fields = dataclasses.fields(self)
        return GraspCandidates(*(getattr(self, field.name)[index] for field in fields))


def sample_grasp_candidates(
    workspace: GraspWorkspace, center_m: FloatArray, gripper: Gripper, rotations: FloatArray
) -> GraspCandidates:
    """Return the candidates near `center_m` [3] that fit `gripper.opening_m`.

    `rotations` [N, 3, 3] must not be empty. The candidates are not checked for collisions.
    """
    center_m = center_m.astype(np.float32)
    seeds_m = _sample_farthest_points(workspace.get_points(workspace.part_mask) - center_m[:, None])
    view = center_m / np.linalg.norm(center_m)
    slot_cells = math.ceil((gripper.finger_thickness_m + 2 * MIN_GAP_M) / CELL_M)
    radius = math.ceil(gripper.opening_m / CELL_M) + slot_cells
    strips, origins_m = _render_closing_lines(
        workspace, center_m, seeds_m, rotations, gripper, radius
    )
    origins_m += center_m
    orientation = np.arange(len(rotations)).repeat(len(seeds_m))

    # Each line is one orientation and seed. A ridge ends where a finger reaches the tips' depth.
    profiles = strips.min(axis=0)
    columns = cv2.transpose(profiles)  # [cells, lines]: NumPy reduces faster along the first axis
    reachable = _compute_reachable_depths(columns, slot_cells)
    tips_m, is_at_support = _compute_tip_depths(
        workspace, columns, reachable, origins_m, rotations, gripper
    )
    tips = np.clip(tips_m / _UNIT_M, -_EMPTY, _EMPTY).astype(np.int16)
    ends = (reachable[:, None] < tips[:, None]).view(np.uint8).sum(axis=0, dtype=np.int16)
    width_m = (ends[:, 0] + ends[:, 1] - 1) * np.float32(CELL_M)
    fits = (np.minimum(ends[:, 0], ends[:, 1]) > 0) & (width_m + 2 * MIN_GAP_M <= gripper.opening_m)
    line, level = np.nonzero(fits.T)
    low, high = radius + 1 - ends[level, 1, line], radius - 1 + ends[level, 0, line]

    # Seeds on one ridge find the same candidate.
    rotation = rotations[orientation[line]]
    position_m = origins_m[line] + rotation[:, :, 2] * tips_m[level, line, None]
    position_m += rotation[:, :, 1] * (((low + high) / 2 - radius) * CELL_M)[:, None]
    voxels = np.rint(position_m / _PARAMETERS.duplicate_distance_m).astype(np.int64)
    keys = voxels @ [1 << 20, 1 << 30, 1 << 40] + orientation[line]
    kept = np.unique(keys, return_index=True)[1]
    line, level, low, high, position_m = (
        values[kept] for values in (line, level, low, high, position_m)
    )

    ridges = _Ridges(line, low, high, tips[level, line], is_at_support[line] & (level == 0))
    quality, insertion_m = _score_contacts(strips, profiles, ridges, slot_cells, gripper)

    kept = np.flatnonzero(quality >= _PARAMETERS.min_contact_quality)
    line, level, low, high, position_m, quality, insertion_m = (
        values[kept] for values in (line, level, low, high, position_m, quality, insertion_m)
    )

    # A round part, the worst common case, bulges past its contour on the occluded side.
    rotation, visible_width_m = rotations[orientation[line]], width_m[level, line]
    closing = rotation[:, :, 1]
    along_view = closing @ view
    cosine = np.sqrt(1 - along_view**2)
    bulge_m = visible_width_m * (1 - cosine) / (1 + cosine)
    position_m += closing * (np.sign(along_view) * bulge_m / 2)[:, None]
    thickness_m = visible_width_m + bulge_m
    holds_from_side = insertion_m >= _PARAMETERS.min_side_insertion_ratio * visible_width_m
    holds_from_side &= quality >= _PARAMETERS.min_side_contact_quality
    kept = np.flatnonzero(
        (holds_from_side | workspace.is_from_above(rotation))
        & (thickness_m + 2 * MIN_GAP_M <= gripper.opening_m)
    )
    outward = np.arange(1, radius + 1)
    beyond = np.stack([high[kept, None] + outward, low[kept, None] - outward], axis=1)
    beyond = beyond.clip(0, 2 * radius) + line[kept, None, None] * profiles.shape[1]
    is_occupied = profiles.take(beyond) < tips[level[kept], line[kept], None, None]
    is_occupied[..., -1] = True
    return GraspCandidates(
        position_m[kept],
        rotation[kept],
        thickness_m[kept],
        is_occupied.argmax(axis=2) * CELL_M,
        insertion_m[kept],
        quality[kept],
    )


def _sample_farthest_points(points_m: FloatArray) -> FloatArray:
    """Return [S, 3] seeds that cover `points_m` [3, N] evenly, from the one nearest the origin."""
    distance_m = np.linalg.norm(points_m, axis=0)
    pool = np.flatnonzero(distance_m <= distance_m.min() + SEARCH_RADIUS_M)
    pool = pool[:: len(pool) // _PARAMETERS.max_seed_pool_size + 1]
    points_m = np.ascontiguousarray(points_m[:, pool])
    chosen = [int(distance_m[pool].argmin())]
    gaps_m2 = np.full(len(pool), np.inf, np.float32)
    while len(chosen) < _PARAMETERS.max_seed_count:
        np.minimum(gaps_m2, np.square(points_m - points_m[:, chosen[-1:]]).sum(axis=0), out=gaps_m2)
        farthest = int(gaps_m2.argmax())
        if gaps_m2[farthest] < _PARAMETERS.min_seed_spacing_m**2:
            break
        chosen.append(farthest)
    return points_m.T[chosen]


def _render_closing_lines(
    workspace: GraspWorkspace,
    center_m: FloatArray,
    seeds_m: FloatArray,
    rotations: FloatArray,
    gripper: Gripper,
    radius_cells: int,
) -> tuple[FloatArray, FloatArray]:
    """Return the height map along the closing line through each seed, for each orientation.

    `seeds_m` [S, 3] are relative to `center_m`. The first result is [3, orientations * S,
    2 * `radius_cells` + 1]: three adjacent strips that cover a finger with a margin. The second is
    [orientations * S, 3]: each line's central cell at depth zero, relative to `center_m`.
    """
    points_m, labels = _select_points(workspace, center_m, seeds_m, gripper.opening_m)
    pitch_m = np.array([gripper.finger_width_m / 2, CELL_M, 4 * _UNIT_M], np.float32)
    to_cells = rotations.transpose(0, 2, 1) / pitch_m[:, None]
    seed_cells = np.floor(to_cells[:, :2] @ seeds_m.T).astype(np.int32)
    corners = seed_cells.min(axis=2, keepdims=True) - np.int32([[2], [radius_cells + 1]])
    seed_row, seed_col = (seed_cells - corners).transpose(1, 0, 2)
    rows, cols = int(seed_row.max()) + 3, int(seed_col.max()) + radius_cells + 2

    transforms = np.zeros((3, len(rotations), 4), np.float32)
    transforms[..., :3] = to_cells.transpose(1, 0, 2)
    transforms[:2, :, 3] = -corners[..., 0].T
    points_m = np.vstack([points_m, np.ones_like(points_m[:1])])
    heights = np.full((len(rotations), rows * cols), _EMPTY, np.int16)
    starts = np.arange(_BATCH_SIZE, dtype=np.int32)[:, None] * (rows * cols)
    for first in range(0, len(rotations), _BATCH_SIZE):
        batch = slice(first, first + _BATCH_SIZE)
        row, col, depth = transforms[:, batch] @ points_m
        cells = row.clip(0, rows - 1, out=row).astype(np.int32)
        cells *= cols
        cells += col.clip(0, cols - 1, out=col).astype(np.int32)
        cells += starts[: len(cells)]
        values = depth.clip(-8000, 8000, out=depth).astype(np.int16)
        values *= 4
        values += labels
        np.minimum.at(heights[batch].ravel(), cells.ravel(), values.ravel())

    center_cells = (np.arange(len(rotations))[:, None] * rows + seed_row) * cols + seed_col
    lines = np.lib.stride_tricks.sliding_window_view(heights.ravel(), 2 * radius_cells + 1)
    strips = lines[center_cells.ravel() + np.arange(-1, 2)[:, None] * cols - radius_cells]
    origins_m = rotations[:, :, :2] @ ((seed_cells + 0.5) * pitch_m[:2, None]).astype(np.float32)
    return strips, origins_m.transpose(0, 2, 1).reshape(-1, 3)


def _select_points(
    workspace: GraspWorkspace, center_m: FloatArray, seeds_m: FloatArray, radius_m: float
) -> tuple[FloatArray, FloatArray]:
    """Return [3, N] points within `radius_m` of a seed, relative to `center_m`, and [N] labels."""
    cells = np.flatnonzero(workspace.surface_mask)
    points_m = workspace.grid.unproject_cells(cells, workspace.depth_m)
    labels = np.where(workspace.object_mask.take(cells), _OBJECT, _OBSTACLE).astype(np.int16)
    labels[workspace.part_mask.take(cells)] = _PART
    points_m = np.hstack([points_m, workspace.unmeasured_m]) - center_m[:, None]
    labels = np.pad(labels, (0, workspace.unmeasured_m.shape[1]), constant_values=_OBJECT)
    squares_m2 = np.square(seeds_m).sum(axis=1)[:, None] - 2 * seeds_m @ points_m
    near = np.flatnonzero(squares_m2.min(axis=0) + np.square(points_m).sum(axis=0) < radius_m**2)
    labels = labels[near]
    if len(near) > _PARAMETERS.max_height_map_point_count:
        # The object's points give the contacts, so the others are dropped first.
        priority = labels + 3 * np.random.default_rng(0).random(len(near))
        kept = np.sort(
            np.argpartition(priority, _PARAMETERS.max_height_map_point_count)[
                : _PARAMETERS.max_height_map_point_count
            ]
        )
        near, labels = near[kept], labels[kept]
    return points_m[:, near], labels


def _compute_reachable_depths(columns: FloatArray, slot_cells: int) -> FloatArray:
    """Return [offsets, sides, lines]: how deep a finger gets at up to that offset from the seed."""
    radius = len(columns) // 2
    slots = cv2.erode(columns, np.ones((slot_cells, 1), np.uint8), anchor=(0, 0))
    count = radius - slot_cells + 2
    reachable = np.stack([slots[radius : radius + count], slots[count - 1 :: -1]], axis=1)
    for offset in range(1, count):
        np.maximum(reachable[offset], reachable[offset - 1], out=reachable[offset])
    return reachable


def _compute_tip_depths(
    workspace: GraspWorkspace,
    columns: FloatArray,
    reachable: FloatArray,
    origins_m: FloatArray,
    rotations: FloatArray,
    gripper: Gripper,
) -> tuple[FloatArray, Mask]:
    """Return [levels, lines] fingertip depths along the approach; -1 if they are too shallow.

    Also returns [lines]: whether the deepest level comes straight down to just above the support.
    """
    radius, seed_count = len(columns) // 2, len(origins_m) // len(rotations)
    half_opening = math.ceil(gripper.opening_m / 2 / CELL_M)
    top_m = columns[radius - 2 : radius + 3].min(axis=0) * _UNIT_M
    under_palm_m = columns[radius - half_opening : radius + half_opening + 1].min(axis=0) * _UNIT_M
    deepest_m = under_palm_m + gripper.finger_length_m - _PARAMETERS.palm_gap_m
    # The part may lie on something other than the support, such as a book or a tray.
    floor_m = reachable[half_opening - 1].min(axis=0) * _UNIT_M
    deepest_m = np.minimum(deepest_m, floor_m - _PARAMETERS.taper_run_m - CELL_M / 2)
    is_at_support = np.zeros(len(origins_m), bool)
    if (support := workspace.support) is not None:
        x, y, z = (support[:3] @ rotations).T.repeat(seed_count, axis=1)
        height_m = origins_m @ support[:3] + support[3] - workspace.min_height_m - CELL_M / 4
        height_m -= np.abs(x) * gripper.finger_width_m / 2 + np.abs(y) * gripper.opening_m / 3
        is_at_support = workspace.is_from_above(rotations).repeat(seed_count)
        is_at_support &= height_m < deepest_m + _PARAMETERS.taper_run_m
        deepest_m = np.minimum(deepest_m, height_m / np.maximum(-z, 1e-3))  # z >= 0 if it is level
    insertion_m = np.outer(_PARAMETERS.insertion_fractions, deepest_m - top_m)
    tips_m = np.where(insertion_m >= _PARAMETERS.min_insertion_m, top_m + insertion_m, -1.0)
    return tips_m, is_at_support


@dataclass(frozen=True, eq=False)
class _Ridges:
    """N ridges on the closing lines. The arrays are [N]."""

    line: IndexArray  # the index of the closing line
    low: IndexArray  # the first cell on that line
    high: IndexArray  # the last cell
    tips: FloatArray  # the fingertips' depth, in `_UNIT_M`
    is_at_support: Mask


def _score_contacts(
    strips: FloatArray, profiles: FloatArray, ridges: _Ridges, slot_cells: int, gripper: Gripper
) -> tuple[FloatArray, FloatArray]:
    """Return each ridge's contact quality from 0 to 1, and its insertion depth in meters."""
    # Along the finger: a part that still widens at the fingertips is squeezed out. The widening
    # below the tips is cheap to measure, and alone rejects most ridges.
    outward = np.arange(1, slot_cells + 1, dtype=np.uint8)[:, None]
    low_cells, high_cells = ridges.line * profiles.shape[1] + [ridges.low, ridges.high]
    beside = profiles.take([high_cells + outward, low_cells - outward])
    is_below = beside < ridges.tips.astype(np.int32) + round(_PARAMETERS.taper_run_m / _UNIT_M)
    widening = (is_below * outward).max(axis=1)  # [sides, N], in cells
    max_taper = np.where(
        ridges.is_at_support, _PARAMETERS.max_taper_at_support, _PARAMETERS.max_taper
    )
    kept = np.flatnonzero(_compute_taper(widening, _PARAMETERS.taper_run_m) < max_taper)
    scores = np.zeros((2, len(ridges.line)))
    if not len(kept):
        return scores[0], scores[1]
    tips, width = ridges.tips[kept], (ridges.high - ridges.low + 1)[kept].astype(np.int16)

    span = math.ceil(gripper.opening_m / CELL_M)
    starts = low_cells[kept] + np.arange(len(strips))[:, None] * profiles.size
    ridge = sliding_window_view(strips.ravel(), span)[starts.ravel()]
    ridge = cv2.transpose(ridge).reshape(span, len(strips), -1)  # [cells from -Y, strips, N]
    is_inside = np.arange(span, dtype=np.int16)[:, None] < width
    between = (ridge < tips) & is_inside[:, None]
    labels = ridge & _LABEL_BITS
    part_cells, all_cells = (
        mask.view(np.uint8).sum(axis=(0, 1), dtype=np.int16)
        for mask in (between & (labels == _PART), between)
    )
    part_fraction = part_cells / np.maximum(all_cells, 1)
    insertion_m = ((tips.astype(np.int32) - ridge[:, 1]) * between[:, 1]).max(axis=0) * _UNIT_M
    contacts = np.array([high_cells[kept] - 1, low_cells[kept]])
    contacts = np.minimum(profiles.take(contacts), profiles.take(contacts + 1))
    on_part = (contacts & _LABEL_BITS == _PART).mean(axis=0)

    # Across the finger: a face that is parallel to it meets all three strips at once.
    steps = np.abs(np.diff(_count_margin_cells(between, width), axis=1))
    skew = np.minimum(steps * np.float32(2 * CELL_M / gripper.finger_width_m), 1).mean(axis=(0, 1))
    skew /= _PARAMETERS.max_skew
    run_m = np.clip(0.6 * insertion_m, CELL_M, _PARAMETERS.taper_run_m)
    above = (ridge.min(axis=1) < (tips - run_m / _UNIT_M).astype(np.int16)) & is_inside
    widening = widening[:, kept] + _count_margin_cells(above[:, None], width)[:, 0]
    taper = _compute_taper(widening, run_m) / max_taper[kept]

    quality = np.exp(-np.square(skew) - np.square(taper)) * part_fraction
    quality *= _PARAMETERS.off_part_factor + (1 - _PARAMETERS.off_part_factor) * on_part
    quality *= 1 - np.exp(-insertion_m / _PARAMETERS.insertion_scale_m)
    quality *= ~(between & (labels == _OBSTACLE)).any(axis=(0, 1))
    quality *= (part_fraction >= _PARAMETERS.min_part_fraction) & (np.maximum(skew, taper) < 1)
    quality *= insertion_m >= _PARAMETERS.min_insertion_m
    scores[:, kept] = quality, insertion_m
    return scores[0], scores[1]


def _count_margin_cells(mask: Mask, width: FloatArray) -> FloatArray:
    """Return [sides, strips, N]: the unset cells at the +Y and -Y ends of each ridge.

    `mask` is [cells, strips, N], and unset past each ridge's `width` [N]. A strip with no set
    cell gets the total cell count.
    """
    span = len(mask)
    ranks = np.arange(1, span + 1, dtype=np.uint8)[:, None, None]
    last, first = ((mask.view(np.uint8) * order).max(axis=0) for order in (ranks, ranks[::-1]))
    return np.array([np.where(last > 0, width - last, span), span - first], np.int16)


def _compute_taper(widening: FloatArray, run_m: FloatArray | float) -> FloatArray:
    """Return [N] slopes from `widening` [sides, N] cells, from `run_m` above the fingertips."""
    combined = np.maximum(
        widening.mean(axis=0), _PARAMETERS.steeper_side_weight * widening.max(axis=0)
    )
    return combined * CELL_M / (run_m + _PARAMETERS.taper_run_m)

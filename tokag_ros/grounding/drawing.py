"""Visualization of results. Every image is RGB uint8 [H, W, 3]."""

from __future__ import annotations

import colorsys
import functools
import textwrap
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from tokag_ros.arrays import Mask, RgbImage
from tokag_ros.core.errors import Status
from tokag_ros.core.object_list import ObjectList
from tokag_ros.core.result import Candidate, Explanation, Result, SourceMaps
from tokag_ros.geometry.grasps.gripper import FINGER_EDGE_COUNT
from tokag_ros.geometry.masks import (
    close_mask,
    normalize_peak,
    resize_map,
    resize_mask,
    resize_nearest,
)

Color = tuple[int, int, int]

WHITE, BLACK, GREEN, RED = (255, 255, 255), (0, 0, 0), (0, 230, 90), (255, 70, 70)
_BACKGROUND_COLOR, _FINGER_COLOR, _PALM_COLOR = (24, 24, 24), (255, 60, 255), (215, 215, 215)
_MIN_DRAWN_VALUE = 0.04  # Heatmap values up to this are transparent, and need no blending.
_GRID_WIDTH_PX, _PADDING_PX, _FONT_SIZE_PX, _TOKEN_COLUMN_COUNT = 1280, 8, 15, 8
_SOURCE_COLUMN_COUNT = 6  # the five sources, and depth
_CANDIDATE_COLUMN_COUNT, _MAX_CANDIDATE_COUNT = 4, 8
_MAX_TITLE_LENGTH = 200  # characters; no image is wide enough for more


def overlay(rgb: RgbImage, result: Result, title: str = "") -> RgbImage:
    """Return `rgb` with the heatmap, the peaks, the best grasp and the articulation.

    With a `title`, such as the request, or after a failure, a caption has the part's name, the
    status and the confidence.
    """
    image = rgb.copy() if result.heatmap is None else blend_heatmap(rgb, result.heatmap)
    font_size_px = max(12, max(rgb.shape[:2]) // 45)
    if result.grasps and result.grasp_pixels is not None:
        _draw_gripper(image, result.grasp_pixels)
    if result.opening_pixels is not None and np.isfinite(result.opening_pixels).all():
        cv2.polylines(image, [result.opening_pixels.astype(np.int32)], True, GREEN, 2, cv2.LINE_AA)
    if result.articulation_pixels is not None:
        _draw_articulation(image, result.articulation_pixels)
    for rank, region in reversed(list(enumerate(result.regions, 1))):
        draw_marker(image, region.pixel, WHITE if result.status is Status.OK else RED)
        if name := region.part or (str(rank) if len(result.regions) > 1 else ""):
            x, y = region.pixel
            _paste_tile(image, _render_text(name, font_size_px), x + font_size_px, y - font_size_px)
    words = [result.part_name and f"{result.part_name}:", result.status.name]
    if result.regions:
        words.append(f"{result.confidence:.2f}")
    if result.why_no_grasp:
        words.append("(no grasp fits)")
    is_success = result.status is Status.OK and not result.why_no_grasp
    _draw_caption(image, title, " ".join(filter(None, words)), is_success, font_size_px)
    if result.articulation:
        tile = _render_text(f"joint: {result.articulation.type}", font_size_px, GREEN)
        _paste_tile(image, tile, 0, len(image))
    return image


def draw_objects(rgb: RgbImage, objects: ObjectList, title: str = "") -> RgbImage:
    """Return `rgb` with the surface, each object's mask, box and label, and `overlay`'s caption."""
    image, font_size_px = rgb.copy(), max(12, max(rgb.shape[:2]) // 45)
    if objects.surface:
        # Closing hides the sensor's dropouts.
        draw_contour(image, close_mask(objects.surface.mask, font_size_px // 2), WHITE)
    colors = [_get_object_color(index) for index in range(len(objects))]
    for item, color in zip(objects, colors, strict=True):
        image[item.mask] = image[item.mask] // 2 + np.array(color, np.uint8) // 2
        cv2.rectangle(image, item.roi, color, max(1, font_size_px // 14))
        if item.grasp_pixels is not None:
            _draw_gripper(image, item.grasp_pixels)
    for rank, (item, color) in enumerate(zip(objects, colors, strict=True), 1):
        words = filter(None, (f"{rank}:", item.label, f"{item.score:.2f}"))
        tile = _render_text(" ".join(words), font_size_px, color)
        _paste_tile(image, tile, item.box_xyxy[0], item.box_xyxy[1] - len(tile))
    _draw_caption(image, title, objects.status.name, objects.status is Status.OK, font_size_px)
    return image


def draw_panels(panels: list[tuple[RgbImage, str]], header_lines: list[str]) -> RgbImage:
    """Return one image with `header_lines` above a row of `panels`, each an image and a caption."""
    width = (_GRID_WIDTH_PX - _PADDING_PX) // len(panels) - _PADDING_PX
    row = [
        _add_caption(resize_to_fit(image, width, width), [caption], width)
        for image, caption in panels
    ]
    return _arrange_grid([*_render_header(header_lines), row])


def explain(
    rgb: RgbImage, result: Result, title: str = "", depth_m: NDArray[Any] | None = None
) -> RgbImage:
    """Return one image with the output of each stage, from the object's mask to `depth_m`."""
    width = (_GRID_WIDTH_PX - 3 * _PADDING_PX) // 2
    mask_panel = resize_to_fit(rgb, width, width)
    if result.object_mask is not None:
        mask_panel[~resize_mask(result.object_mask, mask_panel.shape)] //= 3
    for region in result.regions:
        draw_contour(mask_panel, region.mask, GREEN)
    if result.explanation:
        box = np.rint(np.multiply(result.explanation.box, mask_panel.shape[1] / rgb.shape[1]))
        cv2.rectangle(mask_panel, box.astype(int).tolist(), WHITE)

    cues = result.regions[0].cues if result.regions else {}
    cue_text = ", ".join(f"{name} {value:.2f}" for name, value in cues.items() if name != "bias")
    rows = _render_header(
        [
            title,
            f"{result.status.name}  {result.message}",
            f"Answer: {result.answer or '(none)'}",
            cue_text and f"Cues of the confidence: {cue_text}",
            result.why_no_grasp and f"No grasp: {result.why_no_grasp}",
        ]
    )
    legend = f"Object (bright), score {result.object_score:.2f}; part (green); VLM's crop (white)"
    result_panel = resize_to_fit(overlay(rgb, result), width, width)
    caption = f"Result, confidence {result.confidence:.2f}"
    rows.append(
        [_add_caption(mask_panel, [legend], width), _add_caption(result_panel, [caption], width)]
    )
    tiles = [_draw_candidate_tile(rgb, item) for item in result.candidates[:_MAX_CANDIDATE_COUNT]]
    rows += _split_rows(tiles, _CANDIDATE_COLUMN_COUNT)
    if result.source_maps:
        rows.append(_draw_source_tiles(rgb, result.source_maps, depth_m))
    if result.explanation:
        tiles = _draw_token_tiles(rgb, result.explanation, result.token_index)
        rows += _split_rows(tiles, _TOKEN_COLUMN_COUNT)
    return _arrange_grid([row for row in rows if row])


def blend_heatmap(rgb: RgbImage, heatmap: NDArray[Any]) -> RgbImage:
    """Return a copy of `rgb` coloured by `heatmap` [H, W], from 0 (transparent) to 1 (red)."""
    image = rgb.copy()
    x, y, width, height = cv2.boundingRect(np.greater(heatmap, _MIN_DRAWN_VALUE).view(np.uint8))
    if width:
        box = np.s_[y : y + height, x : x + width]
        levels = cv2.convertScaleAbs(heatmap[box], alpha=255)
        colors = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
        opacity = np.clip(1.5 * (heatmap[box] - _MIN_DRAWN_VALUE), 0, 0.6, dtype=np.float32)
        image[box] = cv2.blendLinear(colors, image[box], opacity, 1 - opacity)
    return image


def draw_marker(image: RgbImage, pixel_xy: tuple[int, int], color: Color) -> None:
    """Draw a circle with a black border around `pixel_xy`, in place."""
    radius = max(4, max(image.shape[:2]) // 90)
    line_width = max(1, radius // 4)
    for line_color, thickness in ((BLACK, line_width + 2), (color, line_width)):
        cv2.circle(image, pixel_xy, radius, line_color, thickness, cv2.LINE_AA)
    cv2.circle(image, pixel_xy, line_width, color, cv2.FILLED, cv2.LINE_AA)


def draw_contour(image: RgbImage, mask: Mask, color: Color) -> None:
    """Draw the contour of `mask`, which spans `image` at any resolution, in place."""
    resized_mask = resize_mask(mask, image.shape).view(np.uint8)
    contours, _ = cv2.findContours(resized_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(image, contours, -1, color, 1, cv2.LINE_AA)


def resize_to_fit(image: NDArray[Any], width: int, height: int) -> NDArray[Any]:
    """Return the largest copy of `image` with its aspect ratio that fits `width` x `height`."""
    scale = min(width / image.shape[1], height / image.shape[0])
    size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def _draw_caption(
    image: RgbImage, title: str, outcome: str, is_success: bool, font_size_px: int
) -> None:
    """Draw `title` above `outcome` in the top left corner, unless it is an untitled success."""
    y = 0
    if title:
        tile = _render_text(" ".join(title.split())[:_MAX_TITLE_LENGTH], font_size_px)
        _paste_tile(image, tile, 0, 0)
        y = len(tile)
    if title or not is_success:
        _paste_tile(image, _render_text(outcome, font_size_px, GREEN if is_success else RED), 0, y)


def _get_object_color(index: int) -> Color:
    """Return a bright colour. Steps of the golden angle keep any number of hues apart."""
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(0.382 * index, 0.7, 1))
    return red, green, blue


def _draw_gripper(image: RgbImage, edges_xy: NDArray[np.float64]) -> None:
    """Draw the wireframe `edges_xy` [N, 2, 2] in place, without edges behind the camera."""
    line_width = max(1, max(image.shape[:2]) // 640)
    groups = (
        (edges_xy[FINGER_EDGE_COUNT:], _PALM_COLOR),
        (edges_xy[:FINGER_EDGE_COUNT], _FINGER_COLOR),
    )
    for edges, color in groups:
        lines = list(np.rint(edges[(np.abs(edges) < 1e6).all(axis=(1, 2))]).astype(np.int32))
        for line_color, thickness in ((BLACK, line_width + 1), (color, line_width)):
            cv2.polylines(image, lines, False, line_color, thickness, cv2.LINE_AA)


def _draw_articulation(image: RgbImage, segments_xy: NDArray[np.float64]) -> None:
    """Draw `segments_xy` [N, 2, 2] in place: the first motion, and a hinge's axis."""
    line_width = max(2, max(image.shape[:2]) // 320)
    for index, segment_xy in enumerate(segments_xy):
        if (np.abs(segment_xy) < 1e6).all():
            start, end = np.rint(segment_xy).astype(int).tolist()
            tip_length = 0.1 if index else 0.3
            for color, thickness in ((BLACK, line_width + 2), (GREEN, line_width)):
                cv2.arrowedLine(image, start, end, color, thickness, cv2.LINE_AA, 0, tip_length)


def _split_rows(tiles: list[RgbImage], column_count: int) -> list[list[RgbImage]]:
    return [tiles[start : start + column_count] for start in range(0, len(tiles), column_count)]


def _draw_candidate_tile(rgb: RgbImage, candidate: Candidate) -> RgbImage:
    """Return `rgb` with the box of `candidate`, above its presence logit and its outcome."""
    width = (_GRID_WIDTH_PX - _PADDING_PX) // _CANDIDATE_COLUMN_COUNT - _PADDING_PX
    tile, color = resize_to_fit(rgb, width, width), RED if candidate.rejection else GREEN
    corners = np.rint(np.multiply(candidate.box_xyxy, tile.shape[1] / rgb.shape[1])).astype(int)
    cv2.rectangle(tile, corners[:2].tolist(), corners[2:].tolist(), color, 2)
    summary = f"presence {candidate.presence_logit:.1f} for {candidate.name!r}"
    return _add_caption(tile, [summary, candidate.rejection or "accepted"], width, color)


def _draw_source_tiles(
    rgb: RgbImage, sources: SourceMaps, depth_m: NDArray[Any] | None
) -> list[RgbImage]:
    """Return each source's map over the crop, and the crop's depth, which is black if missing."""
    side_px = (_GRID_WIDTH_PX - _PADDING_PX) // _SOURCE_COLUMN_COUNT - _PADDING_PX
    x, y, width, height = sources.box
    box = np.s_[y : y + height, x : x + width]
    crop, tiles = resize_to_fit(rgb[box], side_px, side_px), []
    for name, values in sources.maps.items():
        heatmap = normalize_peak(resize_map(values, crop.shape))
        tiles.append(_add_caption(blend_heatmap(crop, heatmap), [f"source: {name}"], side_px))
    if depth_m is not None:
        aligned_m = resize_nearest(np.asarray(depth_m, np.float32), rgb.shape)
        crop_m = resize_nearest(aligned_m[box], crop.shape)
        is_valid, tile, caption = np.isfinite(crop_m) & (crop_m > 0), crop * 0, "no depth"
        if is_valid.any():
            near_m, far_m = np.percentile(crop_m[is_valid], (1, 99))
            levels = np.interp(crop_m[is_valid], (near_m, far_m), (255, 30)).astype(np.uint8)
            tile[is_valid] = cv2.applyColorMap(levels[None], cv2.COLORMAP_TURBO)[0, :, ::-1]
            caption = f"depth {near_m:.2f} (red) to {far_m:.2f} m"
        tiles.append(_add_caption(tile, [caption], side_px))
    return tiles


def _draw_token_tiles(
    rgb: RgbImage, explanation: Explanation, selected_index: int
) -> list[RgbImage]:
    """Return each token's attention over the crop. The tile at `selected_index` has a border."""
    side_px = (_GRID_WIDTH_PX - _PADDING_PX) // _TOKEN_COLUMN_COUNT - _PADDING_PX
    x, y, width, height = explanation.box
    crop = resize_to_fit(rgb[y : y + height, x : x + width], side_px, side_px)
    tiles = []
    for index, token in enumerate(explanation.tokens):
        attention = np.maximum(explanation.maps[index], 0)
        attention = attention / max(float(attention.max()), 1e-12)
        heatmap = resize_nearest(attention, crop.shape)
        caption = [f"{index} {token!r}", f"score {explanation.scores[index]:.3g}"]
        color = GREEN if index == selected_index else WHITE
        tile = _add_caption(blend_heatmap(crop, heatmap), caption, side_px, color)
        if index == selected_index:
            cv2.rectangle(tile, (0, 0), (crop.shape[1] - 1, crop.shape[0] - 1), GREEN, 4)
        tiles.append(tile)
    return tiles


@functools.lru_cache(maxsize=64)
def _render_text(text: str, font_size_px: int, color: Color = WHITE) -> RgbImage:
    """Return one line of `text` on a dark background. Cached, since tracking repeats labels."""
    font = ImageFont.load_default(font_size_px)
    size = round(font.getlength(text)) + 6, round(1.35 * font_size_px)
    label = Image.new("RGB", size, _BACKGROUND_COLOR)
    ImageDraw.Draw(label).text((3, 0), text, color, font)
    return np.asarray(label)


def _paste_tile(image: RgbImage, tile: RgbImage, x: int, y: int) -> None:
    """Copy `tile` into `image` at (`x`, `y`), shifted and cropped to stay inside it."""
    tile = tile[: image.shape[0], : image.shape[1]]
    height, width = tile.shape[:2]
    x, y = min(max(x, 0), image.shape[1] - width), min(max(y, 0), image.shape[0] - height)
    image[y : y + height, x : x + width] = tile


def _render_header(paragraphs: list[str]) -> list[list[RgbImage]]:
    """Return `paragraphs`, wrapped, as rows for `_arrange_grid`."""
    lines = (line for text in paragraphs for line in textwrap.wrap(text, width=125))
    return [[_render_text(line, _FONT_SIZE_PX + 3)] for line in lines]


def _add_caption(image: RgbImage, lines: list[str], width: int, color: Color = WHITE) -> RgbImage:
    """Return a tile of `width` pixels with `lines` below `image`."""
    rows = [image, *(_render_text(line, _FONT_SIZE_PX, color) for line in lines)]
    tile = np.full((sum(len(row) for row in rows), width, 3), _BACKGROUND_COLOR, np.uint8)
    y = 0
    for row in rows:
        _paste_tile(tile, row, 0, y)
        y += len(row)
    return tile


def _arrange_grid(rows: list[list[RgbImage]]) -> RgbImage:
    """Return the tiles in `rows`, left-aligned and padded, as one image."""
    heights = [max(len(tile) for tile in row) + _PADDING_PX for row in rows]
    grid = np.full((sum(heights) + _PADDING_PX, _GRID_WIDTH_PX, 3), _BACKGROUND_COLOR, np.uint8)
    y = _PADDING_PX
    for row, height in zip(rows, heights, strict=True):
        x = _PADDING_PX
        for tile in row:
            _paste_tile(grid, tile, x, y)
            x += tile.shape[1] + _PADDING_PX
        y += height
    return grid

"""Renders the best and worst cases of an evaluation as one self-contained HTML page."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from html import escape

import cv2
import numpy as np

from tokag_ros.evaluation.datasets import Case
from tokag_ros.evaluation.metrics import CaseRecord, compute_foreground_mask
from tokag_ros.grounding import drawing
from tokag_ros.grounding.pictures import read_mask, read_rgb

_MAX_CASES_PER_SECTION = 12
_THUMBNAIL_SIZE_PX = 360
_GROUND_TRUTH_RGB = (255, 0, 255)  # Magenta does not occur in the heatmap's colour map.
_HTML_HEADER = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>tokag eval</title>
<style>
  body { font: 15px system-ui, sans-serif; margin: 2em; color-scheme: light dark }
  section { display: grid; gap: 1em; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)) }
  figure { margin: 0; overflow-wrap: anywhere }
  img { width: 100%; aspect-ratio: 4 / 3; object-fit: contain; background: #181818 }
</style>
<h1>Best and worst cases</h1>
<p>Ranked by whether the peak is on the part, then by NSS. The magenta outline is the labelled part.
The ring is the peak: white on the part, red off it.</p>"""


def render_gallery(
    cases: Sequence[Case], records_by_variant: Mapping[str, Sequence[CaseRecord]]
) -> str:
    """Return HTML with a "Worst" and a "Best" section for each variant.

    Each variant has one record per case, in the order of `cases`.
    """
    blocks = [_HTML_HEADER]
    for variant_name, records in records_by_variant.items():
        # A negative case without a peak has nothing to draw.
        drawable_cases = [
            (case, record)
            for case, record in zip(cases, records, strict=True)
            if case.mask_path or record.pixel
        ]
        ranked_cases = sorted(drawable_cases, key=lambda pair: (pair[1].peak_on_part, pair[1].nss))
        median_index = len(ranked_cases) // 2
        sections = {"Worst": ranked_cases[:median_index], "Best": ranked_cases[median_index:][::-1]}
        for title, section_cases in sections.items():
            if section_cases:
                figures = "\n".join(
                    _render_figure(case, record)
                    for case, record in section_cases[:_MAX_CASES_PER_SECTION]
                )
                heading = escape(f"{title}, with {variant_name}" if variant_name else title)
                blocks.append(f"<h2>{heading}</h2>\n<section>\n{figures}\n</section>")
    return "\n".join([*blocks, "</html>\n"])


def _render_figure(case: Case, record: CaseRecord) -> str:
    query_html = escape(f"{case.action}, {case.object}")
    scores_html = (
        f"{record.status}, peak {'on' if record.peak_on_part else 'off'} the part, "
        f"NSS {record.nss:.2f}, confidence {record.confidence:.2f}"
    )
    answer_html = f"<br><q>{escape(record.answer)}</q>" if record.answer else ""
    jpeg_base64 = base64.b64encode(_render_thumbnail(case, record)).decode()
    return (
        f'<figure><img alt="{query_html}" src="data:image/jpeg;base64,{jpeg_base64}">'
        f"<figcaption><b>{query_html}</b><br>{scores_html}{answer_html}"
        f"<br><small>{escape(case.image_path.name)}</small></figcaption></figure>"
    )


def _render_thumbnail(case: Case, record: CaseRecord) -> bytes:
    """Return a JPEG of the case's image with the heatmap, the ground-truth contour and the peak."""
    rgb = read_rgb(case.image_path)
    thumbnail = drawing.resize_to_fit(rgb, _THUMBNAIL_SIZE_PX, _THUMBNAIL_SIZE_PX)
    if record.preview_png:
        preview = cv2.imdecode(np.frombuffer(record.preview_png, np.uint8), cv2.IMREAD_GRAYSCALE)
        heatmap = np.asarray(preview, np.float32) / 255
        thumbnail = drawing.blend_heatmap(thumbnail, cv2.resize(heatmap, thumbnail.shape[1::-1]))
    if case.mask_path:
        part_mask = compute_foreground_mask(read_mask(case.mask_path))
        drawing.draw_contour(thumbnail, part_mask, _GROUND_TRUTH_RGB)
    if record.pixel:
        x, y = (int(coordinate * thumbnail.shape[1] / rgb.shape[1]) for coordinate in record.pixel)
        drawing.draw_marker(
            thumbnail, (x, y), drawing.WHITE if record.peak_on_part else drawing.RED
        )
    return cv2.imencode(".jpg", cv2.cvtColor(thumbnail, cv2.COLOR_RGB2BGR))[1].tobytes()

"""Drawing the outline and the label of each region on an image."""

import colorsys
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.infer.prediction import NO_LABEL, Prediction
from dnnpipe.infer.regions import Region
from dnnpipe.infer.sinks.caption import (
    MIN_FONT_SIZE,
    get_font_size,
    render_line,
    upscale_for_caption,
)

_Color = tuple[int, ...]

_UNASSIGNED_COLOR = (110, 110, 110)
# Multiples of the golden ratio spread any number of hues evenly.
_HUE_STEP = 0.618034
# Dark enough for white text.
_COLOR_VALUE = 170
_FONT_SIZE_PER_THICKNESS = 10
# About the width of a character, as a multiple of the font size.
_CHARACTER_WIDTH = 0.6
# The part of a tile that its neighbor does not cover at the default overlap, with some to spare.
_LABEL_WIDTH_FRACTION = 0.7
_MARKER_FRACTION = 0.15


class _Annotation(NamedTuple):
    region: Region
    score: str
    label: str
    color: _Color


def draw_regions(image: ImageArray, predictions: Sequence[Prediction]) -> ImageArray:
    """A copy, in which each class has a color. If the labels do not fit, a legend names them."""
    output = upscale_for_caption(image)
    scale = len(output) // len(image)
    annotations = [_create_annotation(prediction, scale) for prediction in predictions]
    label_width = _LABEL_WIDTH_FRACTION * statistics.median(
        each.region.width for each in annotations
    )
    character_count = max(len(each.score + each.label) for each in annotations) + 1
    font_size = int(label_width / (_CHARACTER_WIDTH * character_count))
    font_size = min(max(font_size, MIN_FONT_SIZE), get_font_size(output))

    for region, _, _, color in annotations:
        cv2.rectangle(output, region, color, font_size // _FONT_SIZE_PER_THICKNESS)
    labeled = output.copy()
    if _draw_labels(labeled, annotations, font_size):
        return labeled
    _draw_markers_and_legend(output, annotations)
    return output


def _create_annotation(prediction: Prediction, scale: int) -> _Annotation:
    assert prediction.region
    region = Region(*(scale * value for value in prediction.region))
    if not prediction.selected:
        label = prediction.label if prediction.ood or prediction.unsure else f"({NO_LABEL})"
        return _Annotation(region, "", label, _UNASSIGNED_COLOR)
    first = prediction.selected[0]
    color = colorsys.hsv_to_rgb(first.index * _HUE_STEP % 1, 1, _COLOR_VALUE)
    label = ", ".join(prediction.labels)
    return _Annotation(region, f"{first.score:.0%} ", label, tuple(map(round, color)))


def _draw_labels(image: ImageArray, annotations: Sequence[_Annotation], font_size: int) -> bool:
    """At each region's top left, or lower where another label is. False if one finds no space."""
    height, width = image.shape[:2]
    is_occupied = np.zeros((height, width), np.uint8)
    for region, score, label, color in annotations:
        mask = render_line(score, label, font_size, width)[:height, :width]
        mask_height, mask_width = mask.shape
        left = min(region.x, width - mask_width)
        tops = range(region.y, region.y + max(region.height // 2, 1), mask_height)
        boxes = (
            Region(left, min(top, height - mask_height), mask_width, mask_height) for top in tops
        )
        box = next((box for box in boxes if not box.crop(is_occupied).any()), None)
        if box is None:
            return False
        box.crop(is_occupied)[:] = 1
        _paint_text(box.crop(image), mask, color)
    return True


def _draw_markers_and_legend(image: ImageArray, annotations: Sequence[_Annotation]) -> None:
    for (x, y, width, height), _, _, color in annotations:
        radius = max(round(_MARKER_FRACTION * min(width, height)), 1)
        cv2.circle(image, (x + width // 2, y + height // 2), radius, color, cv2.FILLED)
    top = 0
    for label, color in sorted({(each.label, each.color) for each in annotations}):
        mask = render_line("", label, get_font_size(image), image.shape[1])
        _paint_text(image[top : top + len(mask), : mask.shape[1]], mask, color)
        top += len(mask)


def _paint_text(area: ImageArray, mask: ImageArray, background: _Color) -> None:
    """In white. `area` may be smaller than `mask`, at the edge of the image."""
    visible_mask = mask[: area.shape[0], : area.shape[1], None]
    area[:] = np.maximum(np.array(background, np.uint8), visible_mask)

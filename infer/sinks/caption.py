"""Drawing labels and scores on an image."""

import math
import threading
from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np
from PIL import Image, ImageDraw

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.infer.sinks.fonts import split_by_font
from dnnpipe.utils.logging import escape_unprintable

MIN_FONT_SIZE = 12

_MIN_LONG_SIDE = 320
_MAX_LINES = 5
_MAX_LABEL_LENGTH = 60
_LONG_SIDE_PER_FONT_SIZE = 28
_MIN_DEFAULT_FONT_SIZE = 16
_BACKGROUND_DIMMING = 4
# As multiples of the font size.
_LINE_HEIGHT = 1.5
_BASELINE = 1.1
_MARGIN = 0.25

_font_lock = threading.Lock()  # A FreeType face serves one thread at a time.


def draw_caption(image: ImageArray, lines: Sequence[tuple[str, float]]) -> ImageArray:
    """A copy with each label and its score in the top left corner."""
    output = upscale_for_caption(image)
    top = 0
    for text, score in lines[:_MAX_LINES]:
        mask = render_line(f"{score:.0%} ", text, get_font_size(output), output.shape[1])
        area = output[top : top + len(mask), : mask.shape[1]]
        visible_mask = mask[: area.shape[0], : area.shape[1], None]
        area[:] = np.maximum(area // _BACKGROUND_DIMMING, visible_mask)
        top += len(mask)
    return output


def get_font_size(image: ImageArray) -> int:
    return max(round(max(image.shape[:2]) / _LONG_SIDE_PER_FONT_SIZE), _MIN_DEFAULT_FONT_SIZE)


def upscale_for_caption(image: ImageArray) -> ImageArray:
    """A BGR copy that is large enough for text, by an integer factor."""
    output = copy_as_bgr(image)
    factor = math.ceil(_MIN_LONG_SIDE / max(output.shape[:2]))
    if factor == 1:
        return output
    upscaled = cv2.resize(output, None, fx=factor, fy=factor, interpolation=cv2.INTER_NEAREST)
    return cast(ImageArray, upscaled)


def copy_as_bgr(image: ImageArray) -> ImageArray:
    if image.ndim == 2:
        return cast(ImageArray, cv2.cvtColor(image, cv2.COLOR_GRAY2BGR))
    return image.copy()


def render_line(score: str, label: str, font_size: int, max_width: int) -> ImageArray:
    """White on black, in a smaller font if that is needed to fit `max_width`."""
    label = escape_unprintable(label)
    if len(label) > _MAX_LABEL_LENGTH:
        label = f"{label[: _MAX_LABEL_LENGTH - 3]}..."
    with _font_lock:
        return _render_fitted_line(score, label, font_size, max_width)


def _render_fitted_line(score: str, label: str, font_size: int, max_width: int) -> ImageArray:
    segments = [*split_by_font(score, font_size), *split_by_font(label, font_size)]
    width = sum(font.getlength(text) for text, font in segments) + 2 * _MARGIN * font_size
    if width > max_width and font_size > MIN_FONT_SIZE:
        smaller_size = min(int(font_size * max_width / width), font_size - 1)
        return _render_fitted_line(score, label, max(smaller_size, MIN_FONT_SIZE), max_width)
    mask = Image.new("L", (round(width), round(_LINE_HEIGHT * font_size)))
    left = _MARGIN * font_size
    for text, font in segments:
        ImageDraw.Draw(mask).text((left, _BASELINE * font_size), text, 255, font, anchor="ls")
        left += font.getlength(text)
    return np.asarray(mask)

"""Compositing an image with transparency on a plain background."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dnnpipe.errors import PictureError

_WHITE = 255
_BLACK = 0
# An image with no darker pixel than this looks blank.
_MIN_BLANK_LEVEL = 245


def composite_alpha(bgra: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """On white; or on black, for a white drawing that would vanish on white."""
    on_white = _composite_on_gray(bgra, _WHITE)
    if on_white.min() < _MIN_BLANK_LEVEL:
        return on_white
    alpha = bgra[..., 3]
    colors = bgra[..., :3]
    on_black = _composite_on_gray(bgra, _BLACK)
    if np.ptp(on_black) > np.ptp(on_white) and alpha.min() < alpha.max():
        return on_black
    if not alpha.any() and (colors != colors[0, 0]).any():
        raise PictureError("every pixel is transparent; if that is a mistake, drop its alpha")
    return on_white


def _composite_on_gray(bgra: NDArray[np.uint8], level: int) -> NDArray[np.uint8]:
    height, width = bgra.shape[:2]
    background = Image.new("RGB", (width, height), (level, level, level))
    layer = Image.fromarray(bgra)
    background.paste(layer, mask=layer)
    return np.asarray(background)

"""Reading and applying an image's EXIF orientation."""

import struct
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

# The codes of cv2.flip.
_FLIP_VERTICAL = 0
_FLIP_HORIZONTAL = 1
_FLIP_BOTH = -1


class Orientation(NamedTuple):
    """What makes the stored pixels upright: a transpose, and then a flip."""

    is_transposed: bool = False
    flip_code: int | None = None

    def list_flipped_sides(self, width: int, height: int) -> list[int]:
        """Those of the upright image's side lengths along which the flip reverses it."""
        sides = {_FLIP_HORIZONTAL: [width], _FLIP_VERTICAL: [height], _FLIP_BOTH: [width, height]}
        return [] if self.flip_code is None else sides[self.flip_code]


UPRIGHT = Orientation()
_ORIENTATION_BY_TAG: dict[object, Orientation] = {
    2: Orientation(flip_code=_FLIP_HORIZONTAL),
    3: Orientation(flip_code=_FLIP_BOTH),
    4: Orientation(flip_code=_FLIP_VERTICAL),
    5: Orientation(is_transposed=True),
    6: Orientation(is_transposed=True, flip_code=_FLIP_HORIZONTAL),
    7: Orientation(is_transposed=True, flip_code=_FLIP_BOTH),
    8: Orientation(is_transposed=True, flip_code=_FLIP_VERTICAL),
}


def read_orientation(image: Image.Image) -> Orientation:
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, struct.error):  # Viewers show an image whose EXIF block is broken.
        return UPRIGHT
    return _ORIENTATION_BY_TAG.get(tag, UPRIGHT)


def apply_orientation(pixels: NDArray[np.uint8], orientation: Orientation) -> NDArray[np.uint8]:
    result = cv2.transpose(pixels) if orientation.is_transposed else pixels
    if orientation.flip_code is not None:
        result = cv2.flip(result, orientation.flip_code)
    return cast("NDArray[np.uint8]", result)

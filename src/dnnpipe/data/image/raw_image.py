"""What every decoder returns, and the images that none accepts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.image.color import ColorTransform
from dnnpipe.errors import PictureError

MAX_PIXELS = 250_000_000


class RawImage(NamedTuple):
    """An upright, opaque 8-bit image that is still in its file's color space."""

    pixels: NDArray[np.uint8]
    """BGR (H x W x 3) or gray (H x W), at 1/`reduction` of the full width and height."""
    width: int
    height: int
    reduction: int = 1
    to_srgb: ColorTransform | None = None
    """None if `pixels` are in sRGB."""

    @classmethod
    def from_pixels(
        cls, pixels: NDArray[np.uint8], to_srgb: ColorTransform | None = None
    ) -> "RawImage":
        """An image at its full size."""
        return cls(pixels, pixels.shape[1], pixels.shape[0], 1, to_srgb)


class UnsupportedPixelFormatError(PictureError):
    def __init__(self, image_format: str):
        super().__init__(
            f"a {image_format} with a rare kind of pixel, such as 12-bit, floating-point or CMYK "
            f"with alpha; save it as 8 or 16-bit RGB"
        )


def validate_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise PictureError(
            f"too large: {width}x{height}; the limit is {MAX_PIXELS // 10**6} megapixels"
        )

"""Converting pixels from an embedded ICC profile to sRGB, with Little CMS."""

import io
from collections.abc import Callable
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image

ColorTransform = Callable[[NDArray[np.uint8]], NDArray[np.uint8]]
"""From BGR to BGR, from gray to gray, or from CMYK to BGR."""

# Most profiles are sRGB under some name. One that moves no probe color by more is not applied.
_MAX_SRGB_ERROR = 1
_PROBE_LEVELS = range(0, 256, 51)
_CACHED_PROFILE_COUNT = 32


@lru_cache(_CACHED_PROFILE_COUNT)
def create_color_transform(profile: bytes, mode: str) -> ColorTransform | None:
    """The conversion for pixels of the Pillow `mode` L, RGB or CMYK; None if there is none to do.

    A profile that is damaged, or is for another mode, is ignored, as viewers ignore it.
    """
    from PIL import ImageCms  # Most images have no profile.

    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None

    def convert_pixels(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        raw_mode = "BGR" if mode == "RGB" else mode
        height, width = pixels.shape[:2]
        image = Image.frombytes(mode, (width, height), pixels.tobytes(), "raw", raw_mode)
        result = transform.apply(image)
        bgr = np.frombuffer(result.tobytes("raw", "BGR"), np.uint8).reshape(height, width, 3)
        return bgr[..., 1] if mode == "L" else bgr

    if mode == "CMYK":
        return convert_pixels
    probe = np.array([list(product(_PROBE_LEVELS, repeat=3))], np.uint8)
    probe = probe[..., 0] if mode == "L" else probe
    error = np.abs(convert_pixels(probe).astype(int) - probe).max()
    return convert_pixels if error > _MAX_SRGB_ERROR else None

"""The small JPEG images that HTML pages embed, and their captions."""

import base64
import re
from collections.abc import Callable
from pathlib import PurePath

import cv2

from dnnpipe.data.image.decode import ImageArray, ImageSource, decode_image
from dnnpipe.errors import PictureError
from dnnpipe.utils.logging import escape_unprintable

SMALL_SIDE = 128
# For an image whose label is in question.
LARGE_SIDE = 448
_JPEG_QUALITY = 70
# The browser enlarges an image that is already small, and its compression artifacts with it.
_TINY_JPEG_QUALITY = 92
_MAX_NAME_LENGTH = 120
# An absolute path, or a relative one that leaves the dataset.
_EXTERNAL_PATH = re.compile(r"/|[A-Za-z]:|\.\.")


def decode_preview(
    source: ImageSource, bit_depth: int | None, side: int = SMALL_SIDE
) -> ImageArray:
    """Decode an image no larger than a thumbnail of `side` needs."""
    return decode_image(source, lambda *size: max(size) / side, bit_depth).pixels


def encode_thumbnail(pixels: ImageArray, side: int = SMALL_SIDE) -> str:
    """A JPEG thumbnail whose longer side is at most `side`, in Base64."""
    height, width = pixels.shape[:2]
    scale = min(side / max(width, height), 1)
    size = [max(round(length * scale), 1) for length in (width, height)]
    thumbnail = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    quality = _TINY_JPEG_QUALITY if max(width, height) <= SMALL_SIDE else _JPEG_QUALITY
    parameters = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    _, jpeg = cv2.imencode(".jpg", thumbnail, parameters)
    return base64.b64encode(jpeg.tobytes()).decode()


def load_thumbnail(load_image: Callable[[], ImageArray], side: int = SMALL_SIDE) -> str:
    """As `encode_thumbnail`, but empty if the file was removed after it was classified."""
    try:
        return encode_thumbnail(load_image(), side)
    except PictureError:
        return ""


def encode_source(source: ImageSource, bit_depth: int | None, side: int) -> str:
    return load_thumbnail(lambda: decode_preview(source, bit_depth, side), side)


def redact_sample_name(name: str) -> str:
    """A report is sent to other people, so it must not reveal where the dataset is stored."""
    if _EXTERNAL_PATH.match(name):
        name = "/".join(PurePath(name).parts[-2:])
    return escape_unprintable(name)[-_MAX_NAME_LENGTH:]

"""Decoding JPEG files with OpenCV, at a reduced size where the caller will downscale them.

The header is parsed here, because Pillow's reader has a process-wide limit on pixels that rejects
a 200-megapixel phone photo.
"""

import io
import math
import re
import struct
from collections.abc import Callable
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dnnpipe.data.image.color import create_color_transform
from dnnpipe.data.image.orientation import (
    UPRIGHT,
    Orientation,
    apply_orientation,
    read_orientation,
)
from dnnpipe.data.image.raw_image import (
    RawImage,
    UnsupportedPixelFormatError,
    validate_pixel_count,
)
from dnnpipe.errors import PictureError

ReductionFunction = Callable[[int, int], float]
"""From an image's width and height to the largest factor by which the decoder may reduce it."""

# Decoders skip other bytes between segments, and markers that have no segment.
_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_START_OF_FRAME = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN = 0xDA
_APP1 = 0xE1
_APP2 = 0xE2
_END_OF_IMAGE = b"\xff\xd9"
_EXIF_PREFIX = b"Exif\0\0"
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_ICC_PREFIX = b"ICC_PROFILE\0"

_MODE_BY_CHANNEL_COUNT = {1: "L", 4: "CMYK"}
_FLAG_BY_REDUCTION = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    1: cv2.IMREAD_COLOR,
}


class _Header(NamedTuple):
    width: int
    height: int
    channel_count: int
    scan_offset: int
    metadata: dict[str, bytes]
    """The segments that may hold the orientation, under the keys of Pillow's `info`."""
    icc_profile: bytes


def decode_jpeg(data: bytes, get_max_reduction: ReductionFunction, *, is_aligned: bool) -> RawImage:
    """With `is_aligned`, the blocks that a reduction averages start at the upright top left."""
    header = _parse_header(data)
    validate_pixel_count(header.width, header.height)
    # OpenCV 4.10 fills a truncated JPEG with gray. The search starts at the first scan because
    # the thumbnail in the header has an end marker of its own.
    if data.rfind(_END_OF_IMAGE, header.scan_offset) < 0:
        raise PictureError("truncated: the JPEG has no end marker")

    orientation = _parse_orientation(header.metadata) if header.metadata else UPRIGHT
    width, height = header.width, header.height
    if orientation.is_transposed:
        width, height = height, width
    reduction = _select_reduction(get_max_reduction(width, height))
    if is_aligned:  # A flip would move the last, partial block to the start.
        reduction = math.gcd(reduction, *orientation.list_flipped_sides(width, height))

    mode = _MODE_BY_CHANNEL_COUNT.get(header.channel_count, "RGB")
    to_srgb = create_color_transform(header.icc_profile, mode) if header.icc_profile else None
    if to_srgb and mode == "CMYK":  # OpenCV would convert it to BGR without the profile.
        pixels = to_srgb(_decode_cmyk(data, reduction))
        to_srgb = None
    else:
        flags = _FLAG_BY_REDUCTION[reduction] | cv2.IMREAD_IGNORE_ORIENTATION
        pixels = cast("NDArray[np.uint8]", cv2.imdecode(np.frombuffer(data, np.uint8), flags))
        if pixels is None:
            raise PictureError("damaged: OpenCV cannot decode this JPEG")
        if to_srgb and mode == "L":
            pixels = pixels[..., 0]
    return RawImage(apply_orientation(pixels, orientation), width, height, reduction, to_srgb)


def read_jpeg_size(data: bytes) -> tuple[int, int]:
    """The width and height as they are stored, before any orientation."""
    header = _parse_header(data)
    return header.width, header.height


def _parse_header(data: bytes) -> _Header:
    """Raises ValueError or struct.error if it is damaged."""
    width = height = channel_count = 0
    metadata: dict[str, bytes] = {}
    profile_parts: list[bytes] = []
    end = 2  # Of the last segment, which at first is the start-of-image marker.
    while match := _SEGMENT_MARKER.search(data, end):
        length_offset = match.end()
        marker = data[length_offset - 1]
        [length] = struct.unpack_from(">H", data, length_offset)
        start = length_offset + 2
        end = max(length_offset + length, start)
        if marker == _START_OF_SCAN and width and height:
            # Each part starts with its sequence number and the number of parts.
            profile = b"".join(part[2:] for part in sorted(profile_parts))
            return _Header(width, height, channel_count, end, metadata, profile)
        if marker in _START_OF_FRAME and not (width and height):
            sample_bits, height, width, channel_count = struct.unpack_from(">BHHB", data, start)
            if sample_bits != 8:
                raise UnsupportedPixelFormatError("JPEG")
        elif marker == _APP1 and data.startswith(_EXIF_PREFIX, start):
            metadata.setdefault("exif", data[start:end])
        elif marker == _APP1 and data.startswith(_XMP_PREFIX, start):
            metadata.setdefault("xmp", data[start + len(_XMP_PREFIX) : end])
        elif marker == _APP2 and data.startswith(_ICC_PREFIX, start):
            profile_parts.append(data[start + len(_ICC_PREFIX) : end])
    raise ValueError("it has no image after its header")


def _parse_orientation(metadata: dict[str, bytes]) -> Orientation:
    """Pillow parses EXIF and XMP only as part of an image, so an empty one carries them."""
    image = Image.Image()
    image.info.update(metadata.items())
    return read_orientation(image)


def _select_reduction(max_reduction: float) -> int:
    for reduction in _FLAG_BY_REDUCTION:
        if reduction <= max_reduction:
            return reduction
    return 1


def _decode_cmyk(data: bytes, reduction: int) -> NDArray[np.uint8]:
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(io.BytesIO(data))
    image.draft("CMYK", (max(image.width // reduction, 1), max(image.height // reduction, 1)))
    return np.asarray(image)

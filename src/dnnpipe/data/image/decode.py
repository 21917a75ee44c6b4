"""Decoding a file, its bytes or an array to 8-bit pixels: upright and opaque, as a viewer does."""

import io
import math
import os
import re
import stat
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dnnpipe.data.formats import (
    HEADER_BYTES,
    IMAGE_FORMAT_NAMES,
    detect_image_format,
    has_video_signature,
)
from dnnpipe.data.image.arrays import convert_array
from dnnpipe.data.image.jpeg import ReductionFunction, decode_jpeg, read_jpeg_size
from dnnpipe.data.image.pillow import decode_with_pillow, read_size_with_pillow
from dnnpipe.data.image.png import decode_small_png
from dnnpipe.data.image.raw_image import RawImage, UnsupportedPixelFormatError
from dnnpipe.errors import PictureError, summarize_error
from dnnpipe.utils.files import PathLike
from dnnpipe.utils.urls import resembles_url

ImageArray = NDArray[np.uint8]
ImageSource = PathLike | bytes | bytearray | memoryview | NDArray[Any]

MAX_FILE_BYTES = 512 * 2**20
_FILE_TOO_LARGE = f"too large: the limit is {MAX_FILE_BYTES >> 20} MiB a file"
# Pillow raises the same type for these as for damage. Only the wording of our error depends on it.
_PILLOW_PIXEL_FORMAT_MESSAGE = re.compile("unknown pixel mode|cannot handle")


class DecodedImage(NamedTuple):
    pixels: ImageArray
    """BGR (H x W x 3) or gray (H x W) in sRGB, at 1/`reduction` of the full width and height."""
    width: int
    height: int
    reduction: int


def decode_image(
    source: ImageSource,
    get_max_reduction: ReductionFunction = lambda width, height: 1,
    bit_depth: int | None = None,
) -> DecodedImage:
    """Decode one image, in sRGB.

    Args:
        source: A path, a file's bytes, or a gray, BGR or BGRA array.
        get_max_reduction: The largest factor by which an image of a width and a height may be
            reduced. A JPEG is decoded at 1/2, 1/4 or 1/8 of its size where that allows it.
        bit_depth: How many bits of a 16-bit sample are significant, where the file does not say.

    Raises:
        PictureError: The image is missing, damaged, too large or of an unknown format.
    """
    image = decode_raw_image(source, get_max_reduction, bit_depth)
    pixels = image.to_srgb(image.pixels) if image.to_srgb else image.pixels
    return DecodedImage(pixels, image.width, image.height, image.reduction)


def decode_raw_image(
    source: ImageSource,
    get_max_reduction: ReductionFunction,
    bit_depth: int | None,
    *,
    is_aligned: bool = False,
) -> RawImage:
    """As `decode_image`, but the caller applies `to_srgb`, which costs less after a resize.

    `is_aligned` is for `decode_jpeg`.
    """
    if isinstance(source, np.ndarray):
        return RawImage.from_pixels(convert_array(source, bit_depth))
    if isinstance(source, (str, os.PathLike)):
        data = read_file(source)
    elif isinstance(source, (bytes, bytearray, memoryview)):
        data = bytes(source)
    else:
        raise PictureError(
            f"expected a path, bytes, a file object, a PIL image, an array or a tensor, got "
            f"{type(source).__name__}"
        )
    if len(data) > MAX_FILE_BYTES:
        raise PictureError(_FILE_TOO_LARGE)
    image_format = detect_image_format(data[:HEADER_BYTES])
    if image_format is None:
        raise _create_unknown_format_error(data)

    try:
        if image_format == "JPEG":
            return decode_jpeg(data, get_max_reduction, is_aligned=is_aligned)
        if image_format == "PNG" and (pixels := decode_small_png(data)) is not None:
            return RawImage.from_pixels(pixels)
        return decode_with_pillow(data, image_format, bit_depth)
    except PictureError:
        raise
    except Exception as error:  # Pillow's parsers raise a dozen unrelated types on broken files.
        raise _translate_decoder_error(error, image_format) from error


def read_pixel_count(source: bytes | NDArray[Any]) -> int:
    """From the header alone, without decoding the image. Raises `PictureError` if it is damaged."""
    if isinstance(source, np.ndarray):
        return math.prod(source.shape[:2])
    image_format = detect_image_format(source[:HEADER_BYTES])
    if image_format is None:
        raise _create_unknown_format_error(source)
    try:
        if image_format == "JPEG":
            return math.prod(read_jpeg_size(source))
        return math.prod(read_size_with_pillow(source, image_format))
    except PictureError:
        raise
    except Exception as error:
        raise _translate_decoder_error(error, image_format) from error


def read_file(path: PathLike) -> bytes:
    """Read an image file with `os`: for a small one, `pathlib` takes longer than the decoding."""
    try:
        status = os.stat(path)  # noqa: PTH116
        if stat.S_ISDIR(status.st_mode):
            os.scandir(path).close()  # A directory that cannot be listed raises its own cause.
            raise PictureError("expected an image file, got a directory")
        if not stat.S_ISREG(status.st_mode):
            raise PictureError("expected an image file, got a pipe or device")
        if status.st_size > MAX_FILE_BYTES:
            raise PictureError(_FILE_TOO_LARGE)
        with io.FileIO(path) as file:
            return file.readall()
    except (OSError, ValueError) as error:
        if resembles_url(os.fspath(path)):  # A traceback would show it, with its password.
            raise PictureError("expected an image file, got a URL") from None
        raise PictureError(getattr(error, "strerror", None) or str(error)) from error


def _create_unknown_format_error(data: bytes) -> PictureError:
    if not data:
        return PictureError("the file is empty")
    if has_video_signature(data[:HEADER_BYTES]):
        return PictureError(f"a video; expected {IMAGE_FORMAT_NAMES}")
    return PictureError(f"not an image that can be read; expected {IMAGE_FORMAT_NAMES}")


def _translate_decoder_error(error: Exception, image_format: str) -> PictureError:
    if isinstance(error, Image.DecompressionBombError):
        return PictureError(f"too large: {summarize_error(error)}")
    if isinstance(error, MemoryError) or getattr(error, "code", None) == cv2.Error.StsNoMem:
        return PictureError(f"not enough memory to decode this {image_format}")
    if _PILLOW_PIXEL_FORMAT_MESSAGE.search(str(error)):
        return UnsupportedPixelFormatError(image_format)
    return PictureError(f"a damaged or truncated {image_format}: {summarize_error(error)}")

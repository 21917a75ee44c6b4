"""Decoding with Pillow, which reads every format but JPEG and the smallest PNG files."""

import io
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from dnnpipe.data.formats import HEADER_BYTES
from dnnpipe.data.image.arrays import convert_array
from dnnpipe.data.image.color import create_color_transform
from dnnpipe.data.image.depth import resolve_declared_depth
from dnnpipe.data.image.heic import open_heic
from dnnpipe.data.image.orientation import apply_orientation, read_orientation
from dnnpipe.data.image.png import Png, parse_png
from dnnpipe.data.image.raw_image import RawImage, validate_pixel_count
from dnnpipe.errors import PictureError, summarize_error

_PLUGIN_BY_FORMAT = {
    "PNG": "Png",
    "WebP": "WebP",
    "GIF": "Gif",
    "TIFF": "Tiff",
    "BMP": "Bmp",
    "PNM": "Ppm",
    "AVIF": "Avif",
}
# Some programs put an image's own brightest sample in MaxSampleValue, which declares nothing.
_DEPTH_BY_MAX_SAMPLE = {2**depth - 1: depth for depth in (10, 12, 14)}
_MIN_IS_WHITE = 0  # A TIFF's PhotometricInterpretation.
# Where no 8-bit sample is above this, the 16-bit ones may be of 14 bits or fewer.
_MAX_DARK_LEVEL = 64
_WHITE = 255


def decode_with_pillow(data: bytes, image_format: str, bit_depth: int | None) -> RawImage:
    png = parse_png(data) if image_format == "PNG" else None
    if png:
        data = png.data
    image = _open_image(data, image_format)
    if png:
        image.info["icc_profile"] = png.icc_profile
    return _read_image(image, data, png, bit_depth)


def convert_pillow_image(image: Image.Image, bit_depth: int | None) -> NDArray[np.uint8]:
    """An image that the caller has opened, as its file would be decoded."""
    try:
        raw_image = _read_image(image, b"", None, bit_depth)
    except PictureError:
        raise
    except Exception as error:  # Pillow's parsers raise a dozen unrelated types on broken files.
        raise PictureError(f"cannot read the PIL image: {summarize_error(error)}") from error
    return raw_image.to_srgb(raw_image.pixels) if raw_image.to_srgb else raw_image.pixels


def _read_image(
    image: Image.Image, data: bytes, png: Png | None, bit_depth: int | None
) -> RawImage:
    """`data` is the image's file, or empty if there is none."""
    validate_pixel_count(*image.size)
    image.load()

    orientation = read_orientation(image)
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile and (to_srgb := create_color_transform(profile, "CMYK")):
        return RawImage.from_pixels(apply_orientation(to_srgb(np.asarray(image)), orientation))
    pixels = _read_pixels(image, data, png, bit_depth)
    mode = "L" if pixels.ndim == 2 else "RGB"
    to_srgb = create_color_transform(profile, mode) if profile else None
    return RawImage.from_pixels(apply_orientation(pixels, orientation), to_srgb)


def read_size_with_pillow(data: bytes, image_format: str) -> tuple[int, int]:
    """The width and height as they are stored, before any orientation."""
    return _open_image(parse_png(data).data if image_format == "PNG" else data, image_format).size


def _open_image(data: bytes, image_format: str) -> Image.Image:
    """Through the format's own class: `Image.open` has a process-wide limit on pixels."""
    if image_format == "HEIC":
        return open_heic(data)
    plugin_name = _PLUGIN_BY_FORMAT[image_format]
    plugin = import_module(f"PIL.{plugin_name}ImagePlugin")
    image: Image.Image = getattr(plugin, f"{plugin_name}ImageFile")(io.BytesIO(data))
    return image


def _read_pixels(
    image: Image.Image, data: bytes, png: Png | None, bit_depth: int | None
) -> NDArray[np.uint8]:
    """Opaque 8-bit gray or BGR, in the stored orientation."""
    samples = _get_samples(image)
    sample_bits = _get_sample_bits(image, data, png)
    # Pillow keeps only the high byte of 16-bit color, which is too little for 12-bit data.
    lacks_low_byte = sample_bits == 16 and samples.dtype == np.uint8 and image.mode != "CMYK"
    if lacks_low_byte and ((bit_depth or 16) < 16 or samples[..., :3].max() <= _MAX_DARK_LEVEL):
        if not data:
            raise PictureError("PIL drops half of its 16-bit colors; give the file's path instead")
        samples = _decode_16_bit_color(data)
    if samples.dtype != np.uint16:
        return convert_array(samples, bit_depth)

    declared_depth = _get_declared_depth(image, samples, sample_bits, png)
    pixels = convert_array(samples, declared_depth or bit_depth)
    if samples.ndim == 2:  # Pillow does these for 8 bits only.
        if _get_tiff_tags(image).get(ExifTags.Base.PhotometricInterpretation) == _MIN_IS_WHITE:
            pixels = ~pixels
        if "transparency" in image.info:
            pixels[samples == image.info["transparency"]] = _WHITE
    return pixels


def _get_samples(image: Image.Image) -> NDArray[Any]:
    """Gray, BGR or BGRA."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.asarray(image).astype(np.uint16)  # Pillow's own conversion clips it to white.
    if image.mode in ("I", "F"):
        raise PictureError("32-bit and signed pixels have no fixed range; save it as 8 or 16-bit")
    if image.has_transparency_data:
        return cv2.cvtColor(np.asarray(image.convert("RGBA")), cv2.COLOR_RGBA2BGRA)
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))
    return cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)


def _get_sample_bits(image: Image.Image, data: bytes, png: Png | None) -> int:
    """The bits that the file stores for each sample. A PNM has 16 only if it uses their range."""
    if png:
        return png.bit_depth
    if image.format == "PPM" and re.search(rb"\s65535\s", data[:HEADER_BYTES]):
        return 16
    return int(max(_get_tiff_tags(image).get(ExifTags.Base.BitsPerSample, [8])))


def _get_declared_depth(
    image: Image.Image, samples: NDArray[np.uint16], sample_bits: int, png: Png | None
) -> int | None:
    """How many of each sample's 16 bits are significant, if the file says."""
    if png and png.significant_bits and png.significant_bits < 16:
        return resolve_declared_depth(samples, png.significant_bits)
    if image.format == "PPM" and sample_bits != 16:
        return 16  # Pillow has scaled it from its declared maximum.
    if 8 < sample_bits < 16:
        return sample_bits
    max_sample = max(_get_tiff_tags(image).get(ExifTags.Base.MaxSampleValue, [0]))
    return _DEPTH_BY_MAX_SAMPLE.get(max_sample)


def _get_tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})


def _decode_16_bit_color(data: bytes) -> NDArray[Any]:
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise PictureError("OpenCV cannot decode its 16-bit colors; save it as a PNG")
    return samples

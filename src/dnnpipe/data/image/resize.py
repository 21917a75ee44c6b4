"""Resizing any image to a network's input, as docs/model-file.md defines it.

Training caches these pixels: after a change to them, increase the version in train/image_cache.py.
"""

from __future__ import annotations  # Not every build of OpenCV has cv2.typing.

import math
import re
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from dnnpipe.data.image.decode import ImageArray, ImageSource, decode_raw_image
from dnnpipe.data.image.depth import BitDepth
from dnnpipe.data.image.raw_image import RawImage
from dnnpipe.errors import InvalidArgumentError, PictureError

MAX_SIDE = 4096
MAX_SCALED_PIXELS = 100_000_000
LETTERBOX_GRAY = 114
# In output pixels: how far the antialiasing kernel reaches on each side.
_KERNEL_RADIUS = 2
# In source pixels: how far cubic interpolation reaches, with one more for rounding.
_INTERPOLATION_MARGIN = 3
# What a reduced JPEG must leave to a filter other than `halving`. Any nearer to the final size,
# the decoder's own filter shows in the scores.
_MIN_REMAINING_DOWNSCALE = 1.5

Window = tuple[float, float, float, float]
"""Left, top, width and height, in an image's pixels."""
ResizeMode = Literal["crop", "stretch", "letterbox"]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class ResizeConfig(BaseModel, frozen=True, extra="forbid"):
    """A network's input size, and how an image is brought to it.

    Trained models use the `halving` or the `area` filter. `bicubic` and `bilinear` follow the
    transform that timm publishes with its weights: scale to `frame` (width, height), then keep the
    middle. `linear` is what `cv2.dnn.blobFromImage` does, with no smoothing.
    """

    width: Side
    height: Side
    channels: Literal[1, 3] = 3
    mode: ResizeMode = "crop"
    filter: Literal["halving", "area", "bicubic", "bilinear", "linear"] = "area"
    frame: tuple[Side, Side] | None = None
    bit_depth: BitDepth | None = None
    """How many bits of a 16-bit sample are significant, in an image that does not say."""

    @model_validator(mode="after")
    def _validate_frame(self) -> ResizeConfig:
        if (self.frame is not None) != (self.filter in ("bicubic", "bilinear")):
            raise ValueError("the bicubic and bilinear filters, and only they, take a frame")
        if self.frame and (self.frame[0] < self.width or self.frame[1] < self.height):
            raise ValueError("the frame is smaller than the input")
        if self.filter not in ("halving", "area") and self.mode == "letterbox":
            raise ValueError("letterbox takes the halving or the area filter")
        return self

    @model_serializer(mode="wrap")
    def _omit_absent_depth(self, serialize: SerializerFunctionWrapHandler) -> dict[str, object]:
        """Earlier releases reject keys that they do not know."""
        document: dict[str, object] = serialize(self)
        if self.bit_depth is None:
            document.pop("bit_depth", None)
        return document

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def __str__(self) -> str:
        color = "gray" if self.channels == 1 else "color"
        depth = f", {self.bit_depth}-bit" if self.bit_depth else ""
        return f"{self.width}x{self.height} {color}, {self.mode}{depth}"

    def is_preprocessed(self, source: object) -> bool:
        """Whether it is an array that `preprocess` would leave as it is."""
        if type(source) is not np.ndarray or source.dtype != np.uint8 or self.frame:
            return False
        shape = (*source.shape, 1) if source.ndim == 2 else source.shape
        return shape == self.shape

    def preprocess(self, source: ImageSource) -> ImageArray:
        """Decode and resize one image, to H x W x C."""
        if self.is_preprocessed(source):
            return cast(ImageArray, source).reshape(self.shape)
        image = decode_raw_image(
            source, self._get_max_reduction, self.bit_depth, is_aligned=self.filter == "halving"
        )
        if self.channels == 1 and image.pixels.ndim == 3 and not image.to_srgb:
            image = image._replace(pixels=_convert_to_gray(image.pixels))

        if self.frame:
            pixels = cast(ImageArray, self._resize_antialiased(image, *self.frame))
        elif self.filter == "halving" and (image.width, image.height) != (self.width, self.height):
            pixels = cast(ImageArray, self._resize_by_halving(image))
        elif image.pixels.shape[:2] == (self.height, self.width):
            pixels = image.pixels
        elif self.filter == "area":
            pixels = cast(ImageArray, self._resize_area(image))
        else:
            pixels = cast(ImageArray, self._resize_linear(image))

        if image.to_srgb:  # After the resize, where it costs little.
            pixels = image.to_srgb(pixels)
        if self.channels == 1:
            pixels = _convert_to_gray(pixels)
        elif pixels.ndim == 2:
            pixels = cast(ImageArray, cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR))
        if pixels.shape[:2] != (self.height, self.width):
            pixels = self._pad_letterbox(pixels)
        return pixels.reshape(self.shape)

    def get_visible_window(self, image_width: int, image_height: int) -> Window:
        """What the network sees of an image of this size. A letterbox's reaches past its edges."""
        input_size = self.width, self.height
        if self.mode == "letterbox":
            box_width, box_height = _fit_box((image_width, image_height), inside=input_size)
            scale_x = image_width / box_width
            scale_y = image_height / box_height
            left = -((self.width - box_width) // 2) * scale_x
            top = -((self.height - box_height) // 2) * scale_y
        else:
            frame_width, frame_height = self.frame or input_size
            scale_x = image_width / frame_width
            scale_y = image_height / frame_height
            if self.mode == "crop":
                scale_x = scale_y = min(scale_x, scale_y)
            left = (image_width - self.width * scale_x) / 2
            top = (image_height - self.height * scale_y) / 2
        return left, top, self.width * scale_x, self.height * scale_y

    def _get_max_reduction(self, image_width: int, image_height: int) -> float:
        if self.filter == "linear":  # It samples single pixels, which a reduced JPEG lacks.
            return 1
        if self.filter == "halving":  # Each reduction of a JPEG stands for one halving.
            box, (width, height) = self._get_geometry(image_width, image_height)
            return min(box.width // width, box.height // height)
        width, height = self.frame or (self.width, self.height)
        scales = image_width / width, image_height / height
        downscale = max(scales) if self.mode == "letterbox" else min(scales)
        return downscale / _MIN_REMAINING_DOWNSCALE

    def _get_geometry(self, image_width: int, image_height: int) -> tuple[_Box, tuple[int, int]]:
        """The part of an image that `halving` or `area` keeps, and the size that it is given."""
        image_size = image_width, image_height
        input_size = self.width, self.height
        if self.mode == "stretch":
            return _Box(0, 0, *image_size), input_size
        if self.mode == "letterbox":
            return _Box(0, 0, *image_size), _fit_box(image_size, inside=input_size)
        width, height = _fit_box(input_size, inside=image_size)
        left = (image_width - width) // 2
        top = (image_height - height) // 2
        if self.filter == "halving":  # So that the box starts on a pixel of a reduced JPEG.
            alignment = 2 ** int(math.log2(max(width // self.width, 1)))
            left -= left % alignment
            top -= top % alignment
        return _Box(left, top, width, height), input_size

    def _resize_by_halving(self, image: RawImage) -> cv2.typing.MatLike:
        box, output_size = self._get_geometry(image.width, image.height)
        left, top, width, height = (value // image.reduction for value in box)
        pixels: cv2.typing.MatLike = image.pixels[top : top + height, left : left + width]
        while (width, height) != output_size:
            factor_x = 2 if width >= 2 * output_size[0] else 1
            factor_y = 2 if height >= 2 * output_size[1] else 1
            if factor_x == factor_y == 1:
                return cv2.resize(pixels, output_size)
            width //= factor_x
            height //= factor_y
            pixels = cv2.resize(pixels[: height * factor_y, : width * factor_x], (width, height))
        return pixels

    def _resize_area(self, image: RawImage) -> cv2.typing.MatLike:
        box, output_size = self._get_geometry(image.width, image.height)
        pixels = image.pixels
        if self.mode == "crop":
            reduction = image.reduction
            pixels = pixels[
                round(box.top / reduction) : round((box.top + box.height) / reduction),
                round(box.left / reduction) : round((box.left + box.width) / reduction),
            ]
        return cv2.resize(pixels, output_size, interpolation=cv2.INTER_AREA)

    def _resize_linear(self, image: RawImage) -> cv2.typing.MatLike:
        if self.mode == "stretch":
            return cv2.resize(image.pixels, (self.width, self.height))
        factor = float(np.float32(max(self.width / image.width, self.height / image.height)))
        if image.width * image.height * factor**2 > MAX_SCALED_PIXELS:
            raise PictureError(
                f"too long and thin to scale before cropping: {image.width}x{image.height}"
            )
        scaled = cv2.resize(image.pixels, None, fx=factor, fy=factor)
        left = (scaled.shape[1] - self.width) // 2
        top = (scaled.shape[0] - self.height) // 2
        return scaled[top : top + self.height, left : left + self.width]

    def _resize_antialiased(
        self, image: RawImage, frame_width: int, frame_height: int
    ) -> cv2.typing.MatLike:
        """Smooth, scale to the frame and crop its center, working only on what the crop needs."""
        scale_x = image.width / frame_width / image.reduction
        scale_y = image.height / frame_height / image.reduction
        scaled_width, scaled_height = frame_width, frame_height
        if self.mode == "crop":
            scale_x = scale_y = min(scale_x, scale_y)
            scaled_width = max(frame_width, image.width * frame_height // image.height)
            scaled_height = max(frame_height, image.height * frame_width // image.width)
        columns = _compute_sampling(image.width / image.reduction, scaled_width, self.width)
        rows = _compute_sampling(image.height / image.reduction, scaled_height, self.height)
        smoothed = cv2.sepFilter2D(
            image.pixels[rows.source_range, columns.source_range],
            -1,
            self._create_kernel(scale_x),
            self._create_kernel(scale_y),
        )
        is_linear = self.filter == "bilinear" and max(scale_x, scale_y) <= 1
        interpolation = cv2.INTER_LINEAR if is_linear else cv2.INTER_CUBIC
        return cv2.warpAffine(
            smoothed,
            np.array([[columns.step, 0, columns.offset], [0, rows.step, rows.offset]]),
            (self.width, self.height),
            flags=interpolation | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )

    def _create_kernel(self, scale: float) -> NDArray[np.float64]:
        """The antialiasing that Pillow's resize has and OpenCV's lacks."""
        scale = max(scale, 1)
        radius = int(_KERNEL_RADIUS * scale)
        positions = np.arange(-radius, radius + 1) / scale
        if self.filter == "bicubic":
            taps = np.sinc(positions) * np.sinc(positions / _KERNEL_RADIUS)
        else:
            taps = (1 - abs(positions)).clip(0)
        kernel: NDArray[np.float64] = taps / taps.sum()
        return kernel

    def _pad_letterbox(self, pixels: ImageArray) -> ImageArray:
        height, width = pixels.shape[:2]
        left = (self.width - width) // 2
        top = (self.height - height) // 2
        padded = np.full((self.height, self.width, *pixels.shape[2:]), LETTERBOX_GRAY, np.uint8)
        padded[top : top + height, left : left + width] = pixels
        return padded


def parse_size(size: object, parameter: str = "size") -> tuple[int, int]:
    """The width and height that `N`, `WxH` or a tuple stands for."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if match := re.fullmatch(r"([0-9]{1,9})(?:[xX\u00d7]([0-9]{1,9}))?", text.replace(" ", "")):
        width = int(match[1])
        height = int(match[2] or match[1])
        if 1 <= width <= MAX_SIDE and 1 <= height <= MAX_SIDE:
            return width, height
    raise InvalidArgumentError(
        parameter, f"expected `{parameter}` to be N or WxH, from 1 to {MAX_SIDE} pixels, got {text}"
    )


def format_size(width: int, height: int) -> str:
    return f"{width}x{height}"


def stack_images(images: Sequence[ImageArray], shape: tuple[int, int, int]) -> ImageArray:
    """Joined as bytes: NumPy would release the GIL for each, which costs a small one far more."""
    buffer = bytearray().join(map(np.ascontiguousarray, images))
    return np.frombuffer(buffer, np.uint8).reshape(len(images), *shape)


def to_blob(images: ImageArray) -> NDArray[np.float32]:
    """N x H x W x C images as the model's input: what `cv2.dnn.blobFromImages` gives."""
    return images.transpose(0, 3, 1, 2).astype(np.float32, order="C")


class _Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class _Sampling(NamedTuple):
    """Where the output's pixels lie in the source, along one axis."""

    source_range: slice
    step: float
    offset: float
    """Of the first output pixel, from the start of `source_range`."""


def _compute_sampling(source_length: float, scaled_length: int, crop_length: int) -> _Sampling:
    step = source_length / scaled_length
    first_position = (round((scaled_length - crop_length) / 2) + 0.5) * step - 0.5
    margin = _KERNEL_RADIUS * max(step, 1) + _INTERPOLATION_MARGIN
    start = max(0, math.floor(first_position - margin))
    stop = math.ceil(first_position + crop_length * step + margin)
    return _Sampling(slice(start, stop), step, first_position - start)


def _fit_box(proportions: tuple[int, int], inside: tuple[int, int]) -> tuple[int, int]:
    """The width and height of the largest box with these proportions that fits `inside`."""
    ratio_x, ratio_y = proportions
    max_width, max_height = inside
    width = min(max_width, max_height * ratio_x // ratio_y)
    height = min(max_height, max_width * ratio_y // ratio_x)
    return max(width, 1), max(height, 1)


def _convert_to_gray(pixels: ImageArray) -> ImageArray:
    if pixels.ndim == 2:
        return pixels
    return cast(ImageArray, cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY))

"""The image corruptions of `eval --robustness`. docs/evaluate.md lists their parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.models.camera_effects import add_noise, blur_image, compress_image, round_pixels

# Lengths are in pixels of an image with the area of a square of this side.
_REFERENCE_SIDE = 224
# On a smaller image they would be too short to change any pixel.
_MIN_LENGTH_SCALE = 1 / 3
_LINE_SAMPLES_PER_PIXEL = 8

_CorruptionFunction = Callable[[ImageArray, float, Generator], ImageArray]


class Corruption(NamedTuple):
    """One kind of corruption, at one severity."""

    name: str
    severity: int
    function: _CorruptionFunction
    parameter: float

    def apply(self, image: ImageArray, generator: Generator) -> ImageArray:
        """A corrupted copy of an H x W x C image."""
        return self.function(image, self.parameter, generator).reshape(image.shape)


def _scale_length(image: ImageArray, length: float) -> float:
    side = math.sqrt(image.shape[0] * image.shape[1])
    return length * max(side / _REFERENCE_SIDE, _MIN_LENGTH_SCALE)


def _change_exposure(image: ImageArray, gain: float, generator: Generator) -> ImageArray:
    return round_pixels(image * np.float32(gain))


def _change_contrast(image: ImageArray, gain: float, generator: Generator) -> ImageArray:
    return round_pixels(image * np.float32(gain) + np.float32((1 - gain) * image.mean()))


def _add_color_cast(image: ImageArray, amount: float, generator: Generator) -> ImageArray:
    """Toward red or toward blue, as under a wrong white balance. A gray image stays as it is."""
    if image.shape[2] == 1:
        return image.copy()
    change = amount * generator.choice([-1, 1])
    return round_pixels(image * np.array([1 - change, 1, 1 + change], np.float32))


def _add_defocus(image: ImageArray, sigma: float, generator: Generator) -> ImageArray:
    return blur_image(image, _scale_length(image, sigma))


def _add_motion_blur(image: ImageArray, length: float, generator: Generator) -> ImageArray:
    half_length = _scale_length(image, length) / 2
    radius = math.ceil(half_length)
    angle = generator.uniform(0, math.pi)
    offsets = np.linspace(-half_length, half_length, 2 * radius * _LINE_SAMPLES_PER_PIXEL)
    edges = np.arange(-radius, radius + 2) - 0.5
    kernel = np.histogram2d(offsets * math.sin(angle), offsets * math.cos(angle), edges)[0]
    return np.asarray(cv2.filter2D(image, -1, kernel / kernel.sum()), np.uint8)


def _pixelate_image(image: ImageArray, added_width: float, generator: Generator) -> ImageArray:
    height, width = image.shape[:2]
    block_width = 1 + _scale_length(image, added_width)
    size = math.ceil(width / block_width), math.ceil(height / block_width)
    blocks = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    enlarged = cv2.resize(blocks, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return np.asarray(enlarged, np.uint8)


def _add_sensor_noise(image: ImageArray, sigma: float, generator: Generator) -> ImageArray:
    return add_noise(image, generator, sigma)


def _compress_jpeg(image: ImageArray, quality: float, generator: Generator) -> ImageArray:
    return compress_image(image, int(quality))


_PARAMETERS_BY_NAME: dict[str, tuple[_CorruptionFunction, tuple[float, ...]]] = {
    "overexposure": (_change_exposure, (1.25, 1.5, 2)),
    "underexposure": (_change_exposure, (0.7, 0.5, 0.3)),
    "low contrast": (_change_contrast, (0.7, 0.5, 0.3)),
    "color cast": (_add_color_cast, (0.1, 0.2, 0.3)),
    "defocus": (_add_defocus, (1, 2, 3)),
    "motion blur": (_add_motion_blur, (5, 9, 15)),
    "pixelation": (_pixelate_image, (1, 2, 4)),
    "noise": (_add_sensor_noise, (5, 12, 25)),
    "jpeg": (_compress_jpeg, (40, 20, 10)),
}

CORRUPTIONS = tuple(
    Corruption(name, severity, function, parameter)
    for name, (function, parameters) in _PARAMETERS_BY_NAME.items()
    for severity, parameter in enumerate(parameters, 1)
)

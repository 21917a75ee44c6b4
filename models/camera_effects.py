"""Simulated camera faults, and the mild augmentation that a detector must tolerate."""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray

_SHARPENING_SIGMA = 0.8
_MAX_SHARPENING = 1
_AUGMENTATION_GAIN_RANGE = (0.75, 1.15)
_MAX_AUGMENTATION_NOISE_SIGMA = 4
_JPEG_PROBABILITY = 0.5
_JPEG_QUALITY_RANGE = (50, 95)

_DEFOCUS_SIGMA_PER_SIDE = 1 / 64
_MIN_DEFOCUS_SIGMA = 0.7
_OVEREXPOSURE_GAIN = 2.5
_BLANK_GAIN_RANGE = (0.5, 1.25)
_GLARE_OFFSET = 90
_FAULTY_NOISE_SIGMA = 25


def augment_image(image: ImageArray, generator: Generator) -> ImageArray:
    """An H x W x C image with another sharpness, exposure, sensor noise and JPEG compression."""
    details = image.astype(np.float32) - blur_image(image, _SHARPENING_SIGMA)
    sharpened = image + np.float32(generator.uniform(0, _MAX_SHARPENING)) * details
    exposed = sharpened * np.float32(generator.uniform(*_AUGMENTATION_GAIN_RANGE))
    noisy = add_noise(exposed, generator, generator.uniform(0, _MAX_AUGMENTATION_NOISE_SIGMA))
    if generator.random() >= _JPEG_PROBABILITY:
        return noisy
    return compress_image(noisy, int(generator.integers(*_JPEG_QUALITY_RANGE)))


def compress_image(image: ImageArray, jpeg_quality: int) -> ImageArray:
    jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_UNCHANGED), np.uint8).reshape(image.shape)


def defocus_image(image: ImageArray, generator: Generator) -> ImageArray:
    sigma = max(max(image.shape[:2]) * _DEFOCUS_SIGMA_PER_SIDE, _MIN_DEFOCUS_SIGMA)
    return blur_image(image, sigma)


def blur_image(image: ImageArray, sigma: float) -> ImageArray:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), np.uint8).reshape(image.shape)


def overexpose_image(image: ImageArray, generator: Generator) -> ImageArray:
    return round_pixels(image * _OVEREXPOSURE_GAIN)


def blank_image(image: ImageArray, generator: Generator) -> ImageArray:
    """A flat frame of about the image's mean color."""
    color = image.mean((0, 1)) * generator.uniform(*_BLANK_GAIN_RANGE)
    return round_pixels(np.broadcast_to(color, image.shape))


def add_glare(image: ImageArray, generator: Generator) -> ImageArray:
    return round_pixels(image.astype(np.float32) + _GLARE_OFFSET)


def add_noise(
    image: NDArray[Any], generator: Generator, sigma: float = _FAULTY_NOISE_SIGMA
) -> ImageArray:
    return round_pixels(image + sigma * generator.standard_normal(image.shape, np.float32))


def round_pixels(values: NDArray[Any]) -> ImageArray:
    return values.round().clip(0, 255).astype(np.uint8)

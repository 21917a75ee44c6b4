"""Finding blank, dark and blurred images.

Dark and blurred are relative to the image's class, so that a dataset of night scenes, or a class
called `blurred`, is not flagged as a whole.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from dnnpipe.data.image.decode import ImageArray

_HIGHLIGHT_PERCENTILE = 99
_COARSE_SIGMA = 2
# In levels of 0 to 255, after smoothing away sensor noise.
_MAX_BLANK_CONTRAST = 1.5
# As fractions of the class's median.
_MAX_DARK_RATIO = 0.35
_MAX_BLURRED_RATIO = 0.4
# In a smaller class, the bad images could be the median.
_MIN_CLASS_SIZE = 5
_EPSILON = 1e-3

Defect = Literal["blank", "dark", "blurred"]


class ImageQuality(NamedTuple):
    contrast: float
    brightness: float
    """Of the highlights, so that a bright object on black is not dark."""
    sharpness: float
    """The ratio of fine to coarse detail, which depends little on content and exposure."""


def measure_quality(pixels: ImageArray) -> ImageQuality:
    gray = pixels.max(2).astype(np.float32)
    coarse = cv2.GaussianBlur(gray, (0, 0), _COARSE_SIGMA)
    fine_detail, coarse_detail = (float(cv2.Laplacian(each, -1).std()) for each in (gray, coarse))
    return ImageQuality(
        contrast=float(coarse.std()),
        brightness=float(np.percentile(gray[::2, ::2], _HIGHLIGHT_PERCENTILE)),
        sharpness=fine_detail / (coarse_detail + _EPSILON),
    )


def find_defects(
    qualities: Sequence[ImageQuality], labels: Sequence[str]
) -> Iterator[tuple[int, Defect, float]]:
    """The index, the defect and its severity from 0 to 1, for each image that has one."""
    values = np.array(qualities)
    medians = np.tile(np.median(values, 0), (len(values), 1))
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    for members in np.split(classes.argsort(), class_sizes.cumsum()[:-1]):
        if len(members) >= _MIN_CLASS_SIZE:
            medians[members] = np.median(values[members], 0)
    for index, (quality, row) in enumerate(zip(qualities, medians.tolist(), strict=True)):
        median = ImageQuality(*row)
        if quality.contrast < min(_MAX_BLANK_CONTRAST, _MAX_DARK_RATIO * median.contrast):
            yield index, "blank", 1 - quality.contrast / median.contrast
        elif quality.brightness < _MAX_DARK_RATIO * median.brightness:
            yield index, "dark", 1 - quality.brightness / median.brightness
        elif quality.sharpness < _MAX_BLURRED_RATIO * median.sharpness:
            yield index, "blurred", 1 - quality.sharpness / median.sharpness

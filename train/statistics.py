"""Measuring a dataset's images: their size, their color and their bit depth."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from dnnpipe.data.image.decode import ImageArray, decode_image
from dnnpipe.data.image.depth import BitDepth, BitDepthError, find_min_depth
from dnnpipe.data.sample import Sample
from dnnpipe.errors import DatasetError, PictureError
from dnnpipe.utils.parallel import get_core_count, map_in_order
from dnnpipe.utils.progress import track_progress

# Images up to this size may train a CNN from scratch, whose input has this area for larger ones.
SMALL_IMAGE_SIDE = 64
# A smaller image has no shapes or textures for a pretrained network to recognize.
_MIN_PHOTO_SIDE = 24
_THUMBNAIL_SIDE = 4
_MIN_SEPARABLE_ACCURACY = 0.9
_SAMPLE_COUNT = 100
_MIN_SAMPLES_PER_CLASS = 2
# Stretched by more than this factor, an image loses its shapes.
_MAX_DISTORTION = 2
_MAX_DISTORTED_FRACTION = 0.1
# Read at 16 bits, images of this depth or less are nearly black.
_MAX_BLACK_DEPTH = 12
_MAX_BLACK_FRACTION = 0.25


class DatasetStatistics(NamedTuple):
    """`width` and `height` are the medians over the images."""

    width: int
    height: int
    is_gray: bool = False
    has_varied_aspect_ratios: bool = False
    has_16_bit_images: bool = False
    """Whether the pixels of any image depend on the model's bit depth."""
    is_separable_by_thumbnails: bool = False
    """Whether color and coarse layout alone tell the classes apart."""

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def has_small_images(self) -> bool:
        return self.width * self.height <= SMALL_IMAGE_SIDE**2

    @property
    def has_small_photos(self) -> bool:
        """Whether the images are small, but gain from a pretrained network."""
        has_detail = self.width * self.height >= _MIN_PHOTO_SIDE**2
        is_simple = self.is_gray or self.is_separable_by_thumbnails
        return self.has_small_images and has_detail and not is_simple


def measure_dataset(samples: list[Sample]) -> DatasetStatistics:
    sizes = []
    thumbnails_by_class = defaultdict(list)
    is_gray = True
    has_16_bit_images = False
    last_error = ""
    for sample in _select_stratified_samples(samples):
        depth = _find_min_depth(sample)
        try:
            pixels, width, height, _ = decode_image(sample.source, _get_max_reduction, depth)
        except PictureError as error:
            last_error = f"{sample.display_name}: {error}"
            continue
        sizes.append((width, height))
        thumbnails_by_class[sample.label].append(_create_thumbnail(pixels))
        is_gray &= pixels.ndim == 2 or not np.ptp(pixels, axis=2).any()
        has_16_bit_images |= depth is not None
    if not sizes:
        raise DatasetError(f"cannot read the training images. {last_error}")
    median_width, median_height = map(statistics.median_low, zip(*sizes, strict=True))
    aspect_ratios = np.array([width / height for width, height in sizes])
    distortions = np.abs(np.log(aspect_ratios / (median_width / median_height)))
    distorted_fraction = (distortions > math.log(_MAX_DISTORTION)).mean()
    return DatasetStatistics(
        width=median_width,
        height=median_height,
        is_gray=is_gray,
        has_varied_aspect_ratios=bool(distorted_fraction > _MAX_DISTORTED_FRACTION),
        has_16_bit_images=has_16_bit_images,
        is_separable_by_thumbnails=_is_separable(list(thumbnails_by_class.values())),
    )


def _create_thumbnail(pixels: ImageArray) -> ImageArray:
    size = _THUMBNAIL_SIDE, _THUMBNAIL_SIDE
    thumbnail = np.atleast_3d(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
    return np.asarray(np.broadcast_to(thumbnail, (*size, 3)), np.uint8).ravel()


def _is_separable(classes: list[list[ImageArray]]) -> bool:
    """Whether a nearest-centroid classifier is accurate, in leave-one-out cross-validation."""
    centroids = np.array([np.mean(thumbnails, axis=0) for thumbnails in classes])
    hits = []
    for class_index, thumbnails in enumerate(classes):
        for thumbnail in thumbnails if len(thumbnails) > 1 else []:
            distances = np.linalg.norm(centroids - thumbnail, axis=1)
            distances[class_index] *= len(thumbnails) / (len(thumbnails) - 1)
            hits.append(distances.argmin() == class_index)
    return sum(hits) >= _MIN_SEPARABLE_ACCURACY * len(hits)


def _select_stratified_samples(samples: list[Sample]) -> Iterator[Sample]:
    """About _SAMPLE_COUNT samples, evenly spaced within each class."""
    samples_by_class: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        samples_by_class[sample.label].append(sample)
    count_per_class = max(_MIN_SAMPLES_PER_CLASS, _SAMPLE_COUNT // len(samples_by_class))
    for class_samples in samples_by_class.values():
        yield from class_samples[:: max(1, len(class_samples) // count_per_class)]


def resolve_bit_depth(samples: list[Sample]) -> BitDepth | None:
    """The smallest depth that holds every pixel value of every image that declares none."""
    results = track_progress(
        map_in_order(_find_min_depth, samples, get_core_count()), len(samples), "bit depth"
    )
    depths = [(depth, sample) for depth, sample in zip(results, samples, strict=True) if depth]
    if not depths:
        return None
    max_depth, brightest = max(depths, key=lambda pair: pair[0])
    black_samples = [sample for depth, sample in depths if depth <= _MAX_BLACK_DEPTH]
    if max_depth == 16 and len(black_samples) > _MAX_BLACK_FRACTION * len(depths):
        raise DatasetError(
            f"cannot tell the images' bit depth: {brightest.display_name} uses 16 bits, but "
            f"{len(black_samples)} of {len(depths)} use {_MAX_BLACK_DEPTH} or fewer, such as "
            f"{black_samples[0].display_name}. Scale them alike, or set bit-depth in a `recipe`"
        )
    return max_depth


def _find_min_depth(sample: Sample) -> BitDepth | None:
    """None for an image that is unreadable, has 8-bit values, or declares its depth."""
    try:
        # Only black fits a depth of 1, so the error reports the largest value.
        decode_image(sample.source, _get_max_reduction, bit_depth=1)
    except BitDepthError as error:
        return find_min_depth(error.max_value)
    except PictureError:
        pass
    return None


def _get_max_reduction(width: int, height: int) -> float:
    return math.inf

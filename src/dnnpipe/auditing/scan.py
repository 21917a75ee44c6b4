"""Reading each image once, and keeping only what the checks need of it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dnnpipe.auditing.extractor import FeatureExtractor, Features
from dnnpipe.auditing.quality import ImageQuality, measure_quality
from dnnpipe.data.duplicates import create_thumbnails, group_near_duplicates
from dnnpipe.data.failure import Failure
from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.sample import Sample, Split
from dnnpipe.errors import DatasetError, PictureError
from dnnpipe.utils.logging import logger
from dnnpipe.utils.parallel import get_core_count, map_in_order
from dnnpipe.utils.progress import track_progress

_BATCH_SIZE = 16
_DIGEST_BYTES = 16


class ListedSample(NamedTuple):
    sample: Sample
    split: Split


@dataclass(frozen=True)
class ScannedDataset:
    """All but `failures` have an entry for each image that could be read.

    Attributes:
        pixel_digests: A digest that exact copies share.
        duplicate_groups: A number that near-duplicates share.
    """

    samples: list[Sample]
    splits: list[Split]
    features: Features
    qualities: list[ImageQuality]
    pixel_digests: list[bytes]
    duplicate_groups: list[int]
    failures: list[Failure]


class _DecodedImage(NamedTuple):
    entry: ListedSample
    pixels: ImageArray
    digest: bytes
    quality: ImageQuality


def scan_dataset(entries: Sequence[ListedSample], extractor: FeatureExtractor) -> ScannedDataset:
    def decode_entry(entry: ListedSample) -> _DecodedImage | Failure:
        try:
            pixels = extractor.resize_config.preprocess(entry.sample.source)
        except PictureError as error:
            return Failure(entry.sample.display_name, str(error))
        digest = hashlib.sha256(pixels.tobytes()).digest()[:_DIGEST_BYTES]
        return _DecodedImage(entry, pixels, digest, measure_quality(pixels))

    def decode_batch(start: int) -> list[_DecodedImage | Failure]:
        return list(map(decode_entry, entries[start : start + _BATCH_SIZE]))

    read_entries: list[ListedSample] = []
    qualities: list[ImageQuality] = []
    digests: list[bytes] = []
    thumbnails = []
    failures = []
    features = None
    starts = range(0, len(entries), _BATCH_SIZE)
    batches = map_in_order(decode_batch, starts, get_core_count())
    for batch in track_progress(batches, len(starts), "extracting features"):
        failures += [result for result in batch if isinstance(result, Failure)]
        if not (images := [result for result in batch if not isinstance(result, Failure)]):
            continue
        batch_entries, pixels, batch_digests, batch_qualities = zip(*images, strict=True)
        batch_features = extractor.extract_features(pixels, batch_digests)
        if features is None:
            features = np.empty((len(entries), batch_features.shape[1]), np.float16)
        features[len(digests) : len(digests) + len(images)] = batch_features
        thumbnails.append(create_thumbnails(pixels))
        read_entries += batch_entries
        qualities += batch_qualities
        digests += batch_digests

    if features is None:
        raise DatasetError(f"no image can be read; {failures[0].source}: {failures[0].error}")
    for failure in failures:
        logger.warning(f"cannot read {failure.source}: {failure.error}")
    return ScannedDataset(
        samples=[entry.sample for entry in read_entries],
        splits=[entry.split for entry in read_entries],
        features=features[: len(digests)],
        qualities=qualities,
        pixel_digests=digests,
        duplicate_groups=group_near_duplicates(np.concatenate(thumbnails)).tolist(),
        failures=failures,
    )

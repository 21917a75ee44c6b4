"""Ranking the images that `serve --collect` stored, by how much a label would teach the model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dnnpipe.auditing.result import AuditIssue
from dnnpipe.data.collection import CollectedImage, CollectedPrediction, list_collected_images
from dnnpipe.data.duplicates import create_thumbnails, group_near_duplicates
from dnnpipe.data.failure import Failure
from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.data.sample import Sample, compute_content_digest
from dnnpipe.errors import DatasetError, PictureError
from dnnpipe.utils.logging import logger
from dnnpipe.utils.parallel import get_core_count, map_in_order
from dnnpipe.utils.progress import track_progress

_THUMBNAIL_SIDE = 48
# An unknown image may be of a new class, however confident its guess is.
_MIN_UNKNOWN_INFORMATION = 0.5
_SCORE_DIGITS = 6


class RankedCollection(NamedTuple):
    samples: list[Sample]
    """They have no labels."""
    issues: list[AuditIssue]
    class_names: list[str]
    failures: list[Failure]
    predicted_labels: Mapping[str, tuple[str, ...]] = {}
    """By the issue's `source`, for each image that a multi-label model collected."""


def rank_collection(directory: Path, labeled_samples: Sequence[Sample]) -> RankedCollection:
    """Copies of `labeled_samples` are left out: one of a test image would leak into training."""
    images = list_collected_images(directory)
    if not images:
        raise DatasetError(f"{directory} has no images that the serve command collected")
    if labeled_digests := set(
        map_in_order(compute_content_digest, labeled_samples, get_core_count())
    ):
        digests = (compute_content_digest(_create_sample(image)) for image in images)
        images = list(compress(images, [digest not in labeled_digests for digest in digests]))

    readable_images = []
    thumbnails = []
    failures = []
    results = map_in_order(_create_thumbnail, images, get_core_count())
    for result, image in zip(track_progress(results, len(images), "reading"), images, strict=True):
        if isinstance(result, Failure):
            logger.warning(f"cannot read {result.source}: {result.error}")
            failures.append(result)
        else:
            readable_images.append(image)
            thumbnails.append(result)
    return RankedCollection(
        list(map(_create_sample, readable_images)),
        _rank_images(readable_images, np.array(thumbnails)) if readable_images else [],
        list(dict.fromkeys(name for image in images for name in image.prediction.classes)),
        failures,
        {
            str(image.path): image.prediction.labels
            for image in readable_images
            if image.prediction.labels is not None
        },
    )


def _create_sample(image: CollectedImage) -> Sample:
    return Sample(image.path.name, "", image.path)


def _create_thumbnail(image: CollectedImage) -> ImageArray | Failure:
    resize_config = ResizeConfig(
        width=_THUMBNAIL_SIDE,
        height=_THUMBNAIL_SIDE,
        mode="stretch",
        bit_depth=image.prediction.bit_depth,
    )
    try:
        thumbnail: ImageArray = create_thumbnails([resize_config.preprocess(image.path)])[0]
    except PictureError as error:
        return Failure(str(image.path), str(error))
    return thumbnail


def _rank_images(images: list[CollectedImage], thumbnails: ImageArray) -> list[AuditIssue]:
    """A camera repeats its scene, so each further near-duplicate counts for less."""
    groups = group_near_duplicates(thumbnails).tolist()
    scores = [_estimate_information(image.prediction) for image in images]
    group_sizes: Counter[int] = Counter()
    issues = []
    for index in sorted(range(len(images)), key=lambda index: -scores[index]):
        group_sizes[groups[index]] += 1
        score = round(scores[index] / group_sizes[groups[index]], _SCORE_DIGITS)
        suggested_label = _suggest_label(images[index].prediction)
        issues.append(
            AuditIssue(str(images[index].path), "collected", score, None, suggested_label)
        )
    return sorted(issues, key=lambda issue: -issue.score)


def _suggest_label(prediction: CollectedPrediction) -> str:
    if prediction.labels is None:
        return next(iter(prediction.scores))
    return "; ".join(prediction.labels)


def _estimate_information(prediction: CollectedPrediction) -> float:
    """Margin sampling: 1 where the two likeliest classes tie, or a multi-label score is 0.5."""
    if prediction.labels is None:
        best, second, *_ = [*prediction.scores.values(), 0]
        margin = best - second
    else:
        margin = min(abs(2 * score - 1) for score in prediction.scores.values())
    uncertainty = 1 - margin
    return max(uncertainty, _MIN_UNKNOWN_INFORMATION) if prediction.ood else uncertainty

"""How well a model's out-of-distribution score tells a dataset's own images from outliers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dnnpipe.data.sample import Sample
from dnnpipe.metrics.statistics import Interval, compute_auroc, compute_wilson_interval
from dnnpipe.models.outputs import FloatArray


class ScoredSample(NamedTuple):
    sample: Sample
    ood_score: float


class OodRecords(NamedTuple):
    """The scores of the images of known classes, of which there must be one, and of outliers."""

    threshold: float
    inliers: Sequence[ScoredSample]
    outliers: Sequence[ScoredSample] = ()

    def count_rejected(self, scored_samples: Sequence[ScoredSample]) -> int:
        return sum(ood_score > self.threshold for _, ood_score in scored_samples)


@dataclass(frozen=True)
class OodMetrics:
    """How many images a model rejects as "unknown". Every fraction is from 0 to 1.

    Attributes:
        threshold: The out-of-distribution score above which an image is rejected.
        rejection_rate: The fraction that is rejected of the images whose classes the model knows.
        rejection_interval: The 95% Wilson confidence interval of `rejection_rate`.
        outlier_count: The number of images in `outliers` that could be read.
        detection_rate: The fraction of those that is rejected. None without outliers.
        detection_interval: The 95% Wilson confidence interval of `detection_rate`.
        auroc: The probability that an outlier scores higher than an image of a known class. None
            without outliers.
    """

    threshold: float
    rejection_rate: float
    rejection_interval: Interval
    outlier_count: int = 0
    detection_rate: float | None = None
    detection_interval: Interval | None = None
    auroc: float | None = None


def compute_ood_metrics(records: OodRecords) -> OodMetrics:
    threshold, inliers, outliers = records
    rejected_count = records.count_rejected(inliers)
    rejection_rate = rejected_count / len(inliers)
    rejection_interval = compute_wilson_interval(rejected_count, len(inliers))
    if not outliers:
        return OodMetrics(threshold, rejection_rate, rejection_interval)
    detected_count = records.count_rejected(outliers)
    return OodMetrics(
        threshold,
        rejection_rate,
        rejection_interval,
        outlier_count=len(outliers),
        detection_rate=detected_count / len(outliers),
        detection_interval=compute_wilson_interval(detected_count, len(outliers)),
        auroc=compute_auroc(get_ood_scores(inliers), get_ood_scores(outliers)),
    )


def get_ood_scores(scored_samples: Sequence[ScoredSample]) -> FloatArray:
    return np.array([ood_score for _, ood_score in scored_samples], np.float32)

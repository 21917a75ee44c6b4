"""Statistics of confidence scores and their correctness. The base install has only NumPy."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnpipe.models.outputs import FloatArray

BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.int_]
Float64Array = NDArray[np.float64]
Interval = tuple[float, float]

_CALIBRATION_BIN_COUNT = 15
_CONFIDENCE_THRESHOLDS = np.append(np.arange(1000) / 1000, [0.9995, 0.9999])
_Z_SCORE_95 = 1.96


def compute_wilson_interval(success_count: int, trial_count: int) -> Interval:
    """The 95% confidence interval of a proportion.

    Unlike the normal approximation, it has a width at 0% and at 100%.
    """
    z_squared = _Z_SCORE_95**2
    variance = success_count * (trial_count - success_count) / trial_count
    center = (success_count + z_squared / 2) / (trial_count + z_squared)
    half_width = _Z_SCORE_95 * math.sqrt(variance + z_squared / 4) / (trial_count + z_squared)
    lower = 0 if success_count == 0 else center - half_width
    upper = 1 if success_count == trial_count else center + half_width
    return lower, upper


def format_interval(interval: Interval) -> str:
    """Rounded outward, so that it never looks narrower than it is."""
    return f"{math.floor(100 * interval[0])} to {math.ceil(100 * interval[1])}%"


def compute_paired_interval(gain_count: int, loss_count: int, pair_count: int) -> Interval:
    """The 95% confidence interval of a difference of proportions on the same samples.

    It is Bonett and Price's adjusted Wald interval, which has a width even if no sample changed.
    """
    gain, loss = ((count + 1) / (pair_count + 2) for count in (gain_count, loss_count))
    half_width = _Z_SCORE_95 * math.sqrt((gain + loss - (gain - loss) ** 2) / (pair_count + 2))
    return max(gain - loss - half_width, -1), min(gain - loss + half_width, 1)


def compute_average_precision(scores: FloatArray, is_positive: BoolArray) -> float:
    """The mean, over the positive samples, of the precision at that sample's score."""
    positive_scores = np.sort(scores[is_positive])
    true_positive_counts = _count_at_least(positive_scores, positive_scores)
    return float(np.mean(true_positive_counts / _count_at_least(scores, positive_scores)))


def compute_auroc(negative_scores: FloatArray, positive_scores: FloatArray) -> float:
    """The probability that a positive sample scores above a negative one. A tie counts as half."""
    sorted_scores = np.sort(negative_scores)
    lower_counts = np.searchsorted(sorted_scores, positive_scores, "left")
    lower_or_equal_counts = np.searchsorted(sorted_scores, positive_scores, "right")
    return float(np.mean(lower_counts + lower_or_equal_counts) / (2 * len(negative_scores)))


class ReliabilityBins(NamedTuple):
    """The points of a reliability diagram: one for each equal-width score bin that is not empty."""

    counts: IntArray
    mean_scores: Float64Array
    accuracies: Float64Array

    @classmethod
    def from_scores(cls, scores: FloatArray, is_correct: BoolArray) -> "ReliabilityBins":
        bin_count = _CALIBRATION_BIN_COUNT
        bin_indices = (scores * bin_count).astype(np.uint8).clip(0, bin_count - 1)
        counts = np.bincount(bin_indices, minlength=bin_count)
        score_sums = np.bincount(bin_indices, weights=scores, minlength=bin_count)
        correct_counts = np.bincount(bin_indices, weights=is_correct, minlength=bin_count)
        is_used = counts > 0
        counts = counts[is_used]
        return cls(counts, score_sums[is_used] / counts, correct_counts[is_used] / counts)

    @property
    def calibration_error(self) -> float:
        """The expected calibration error (ECE): the mean gap between score and accuracy."""
        return float(np.average(abs(self.mean_scores - self.accuracies), weights=self.counts))


class ThresholdCounts(NamedTuple):
    """How many scores each confidence threshold accepts, and how many of those are correct.

    The thresholds ascend from 0, and those that accept nothing are left out.
    """

    thresholds: Float64Array
    accepted_counts: IntArray
    correct_counts: IntArray

    @classmethod
    def from_scores(cls, scores: FloatArray, is_correct: BoolArray) -> "ThresholdCounts":
        accepted_counts = _count_at_least(scores, _CONFIDENCE_THRESHOLDS)
        correct_counts = _count_at_least(scores[is_correct], _CONFIDENCE_THRESHOLDS)
        is_used = accepted_counts > 0
        return cls(
            _CONFIDENCE_THRESHOLDS[is_used], accepted_counts[is_used], correct_counts[is_used]
        )

    @property
    def precisions(self) -> Float64Array:
        return self.correct_counts / self.accepted_counts


class CoverageCurve(NamedTuple):
    """The trade-off between coverage and precision as the confidence threshold rises.

    Coverage is the fraction of the images that are accepted or, for a multi-label model, the
    fraction of the true labels that are predicted (the micro-averaged recall).
    """

    thresholds: Float64Array
    coverages: Float64Array
    precisions: Float64Array


def _count_at_least(scores: FloatArray, thresholds: FloatArray | Float64Array) -> IntArray:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)

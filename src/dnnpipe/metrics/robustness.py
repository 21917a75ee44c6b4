"""A model's accuracy on corrupted copies of the evaluated images."""

from dataclasses import dataclass

from dnnpipe.metrics.corruptions import Corruption
from dnnpipe.metrics.ood import compute_ood_metrics
from dnnpipe.metrics.records import PredictionRecords
from dnnpipe.metrics.statistics import Interval, compute_wilson_interval


@dataclass(frozen=True)
class CorruptionMetrics:
    """The metrics under one kind of corruption, at one severity.

    Attributes:
        corruption: Its name, such as "defocus".
        severity: 1 (mild), 2 or 3 (severe).
        accuracy: As `EvaluationResult.accuracy`, which ignores rejection.
        accuracy_interval: The 95% Wilson confidence interval of `accuracy`.
        rejection_rate: The fraction of the images that are rejected as "unknown". None for a model
            without an out-of-distribution score.
    """

    corruption: str
    severity: int
    accuracy: float
    accuracy_interval: Interval
    rejection_rate: float | None


def compute_corruption_metrics(
    corruption: Corruption, records: PredictionRecords
) -> CorruptionMetrics:
    sample_count = len(records.samples)
    correct_count = records.count_correct_samples()
    return CorruptionMetrics(
        corruption=corruption.name,
        severity=corruption.severity,
        accuracy=correct_count / sample_count,
        accuracy_interval=compute_wilson_interval(correct_count, sample_count),
        rejection_rate=compute_ood_metrics(records.ood).rejection_rate if records.ood else None,
    )

"""`EvaluationResult`, and computing its metrics from `PredictionRecords`."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from dnnpipe.data.discovery import get_natural_sort_key
from dnnpipe.data.failure import Failure
from dnnpipe.metrics.ood import OodMetrics, compute_ood_metrics
from dnnpipe.metrics.predictions import ImageResult, list_image_results
from dnnpipe.metrics.records import (
    ClassCounts,
    MultiLabelRecords,
    PredictionRecords,
    SingleLabelRecords,
)
from dnnpipe.metrics.robustness import CorruptionMetrics
from dnnpipe.metrics.statistics import (
    Interval,
    compute_average_precision,
    compute_wilson_interval,
    format_interval,
)
from dnnpipe.models.runtime import Runtime
from dnnpipe.utils.display import create_dataframe, format_html_table

DEFAULT_MIN_PRECISION = 0.95
# A precision of exactly `min_precision` must pass, however the product of two floats rounds.
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ClassMetrics:
    """The metrics of one class that has images in the evaluated split.

    Attributes:
        label: The class name.
        count: The number of images that have this class.
        accuracy: The same as `recall`.
        recall: The fraction of those images for which the class was predicted.
        precision: The fraction of the predictions of this class that were correct. None if it was
            never predicted.
        average_precision: The area under the precision-recall curve. None for a single-label model.
        threshold: The score from which the class is predicted. None for a single-label model, and
            for a class that the model lacks.
        recall_interval: The 95% Wilson confidence interval of `recall`.
        precision_interval: The same, of `precision`. None if the class was never predicted.
    """

    label: str
    count: int
    accuracy: float
    recall: float
    precision: float | None
    average_precision: float | None = None
    threshold: float | None = None
    recall_interval: Interval = (0, 1)
    precision_interval: Interval | None = None


@dataclass(frozen=True)
class ConfusionCell:
    """One cell of the confusion matrix.

    Attributes:
        label: The true class.
        answer: The predicted class. For a multi-label model, "found" (a true positive), "missed"
            (a false negative) or "wrongly given" (a false positive).
        count: The number of images in the cell.
    """

    label: str
    answer: str
    count: int


@dataclass(frozen=True)
class ThresholdSuggestion:
    """The lowest confidence threshold at which the accepted predictions reach `min_precision`.

    Attributes:
        min_score: The threshold, to pass as `min_score` when classifying.
        coverage: The fraction of the images whose top score reaches it.
        precision: The fraction of those images that were classified correctly.
        precision_interval: The 95% Wilson confidence interval of `precision`.
    """

    min_score: float
    coverage: float
    precision: float
    precision_interval: Interval


@dataclass(frozen=True)
class EvaluationResult:
    """The metrics of a model on one split of a dataset. Every fraction is from 0 to 1.

    Attributes:
        accuracy: The top-1 accuracy. For a multi-label model, the fraction of the images for which
            every label is correct (the exact match ratio).
        accuracy_interval: The 95% Wilson confidence interval of `accuracy`.
        top5_accuracy: The fraction of the images whose class is among the five with the highest
            scores. None for a multi-label model.
        top5_interval: The 95% Wilson confidence interval of `top5_accuracy`.
        balanced_accuracy: The mean of the classes' recalls. For a multi-label model, each recall
            is first averaged with the class's specificity.
        mean_average_precision: The mean of the classes' average precisions (mAP). None for a
            single-label model.
        calibration_error: The expected calibration error (ECE), over 15 bins of equal width.
        count: The number of images that could be read.
        split: The evaluated split: "test", "validation", "train" or "all".
        backend: The backend that ran the network.
        target: The device that it ran on.
        precision: The numeric precision that it computed in, such as "fp32".
        library: The library that ran it, with its version.
        pictures_per_second: The throughput from files to labels.
        min_precision: The precision that `suggestion` aims for.
        suggestion: A confidence threshold that reaches `min_precision`. None if there is none, and
            for a multi-label model.
        classes: The metrics of each class that has images, in natural order of the names.
        confusion: The cells of the confusion matrix that are not empty.
        unknown_classes: The dataset's classes that the model lacks. Their images count as errors.
        failures: The images that could not be read. They are left out of every metric.
        ood: How many images are rejected as "unknown". None for a model without an
            out-of-distribution score. The other metrics ignore that rejection.
        robustness: The metrics under each corruption and severity. None unless it was requested.
        predictions: The result for each image that could be read. It is not in the JSON.
    """

    accuracy: float
    accuracy_interval: Interval
    top5_accuracy: float | None
    top5_interval: Interval | None
    balanced_accuracy: float
    mean_average_precision: float | None
    calibration_error: float
    count: int
    split: str
    backend: str
    target: str
    precision: str
    library: str
    pictures_per_second: float | None
    min_precision: float
    suggestion: ThresholdSuggestion | None
    classes: list[ClassMetrics]
    confusion: list[ConfusionCell]
    unknown_classes: list[str]
    failures: list[Failure]
    ood: OodMetrics | None = None
    robustness: list[CorruptionMetrics] | None = None
    predictions: list[ImageResult] = field(default_factory=list, repr=False)

    @classmethod
    def from_records(
        cls,
        records: PredictionRecords,
        split: str,
        runtime: Runtime,
        failures: list[Failure],
        images_per_second: float | None = None,
        min_precision: float = DEFAULT_MIN_PRECISION,
    ) -> "EvaluationResult":
        """Compute every metric from a model's predictions.

        Args:
            records: The predictions that an `Evaluator` collected.
            split: The name of the evaluated split.
            runtime: Where the network ran.
            failures: The images that could not be read.
            images_per_second: The throughput, if it was measured.
            min_precision: The precision that the suggested confidence threshold must reach.

        Returns:
            The metrics.
        """
        if isinstance(records, MultiLabelRecords):
            task_metrics = _compute_multi_label_metrics(records)
        else:
            assert isinstance(records, SingleLabelRecords)
            task_metrics = _compute_single_label_metrics(records, min_precision)
        sample_count = len(records.samples)
        correct_count = records.count_correct_samples()
        return cls(
            accuracy=correct_count / sample_count,
            accuracy_interval=compute_wilson_interval(correct_count, sample_count),
            calibration_error=records.compute_reliability().calibration_error,
            count=sample_count,
            split=split,
            pictures_per_second=images_per_second,
            min_precision=min_precision,
            confusion=_list_confusion_cells(records),
            unknown_classes=records.unknown_classes,
            failures=failures,
            ood=compute_ood_metrics(records.ood) if records.ood else None,
            predictions=list_image_results(records),
            **task_metrics._asdict(),
            **runtime._asdict(),
        )

    @property
    def runtime(self) -> Runtime:
        """The backend, target, precision and library, as one value."""
        return Runtime(self.backend, self.target, self.precision, self.library)

    @property
    def multi_label(self) -> bool:
        """Whether the model predicts any number of labels for an image."""
        return self.top5_accuracy is None

    def to_json(self) -> str:
        """The document that `dnnpipe eval --format json` prints."""
        document = asdict(replace(self, predictions=[]))
        del document["predictions"]
        return json.dumps(document, indent=1)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame of `predictions`, with a row for each image."""
        columns = [each.name for each in fields(ImageResult)]
        return create_dataframe(map(asdict, self.predictions), columns)

    def _repr_html_(self) -> str:
        caption = (
            f"Accuracy {self.accuracy:.1%} ({format_interval(self.accuracy_interval)}) on "
            f"{self.count} images (split: {self.split}), on {self.runtime}"
        )
        rows = [
            (c.label, c.count, c.recall, format_interval(c.recall_interval), c.precision)
            for c in sorted(self.classes, key=lambda metrics: metrics.recall)
        ]
        headers = ["class", "images", "recall", "95% interval", "precision"]
        return format_html_table(caption, headers, rows)


class _TaskMetrics(NamedTuple):
    """The fields of `EvaluationResult` that depend on the task."""

    classes: list[ClassMetrics]
    balanced_accuracy: float
    top5_accuracy: float | None = None
    top5_interval: Interval | None = None
    mean_average_precision: float | None = None
    suggestion: ThresholdSuggestion | None = None


def _compute_single_label_metrics(
    records: SingleLabelRecords, min_precision: float
) -> _TaskMetrics:
    classes = [
        _compute_class_metrics(records.class_names[index], counts)
        for index, counts in _list_supported_classes(records)
    ]
    sample_count = len(records.samples)
    top5_count = int(records.is_in_top5.sum())
    return _TaskMetrics(
        classes,
        balanced_accuracy=float(np.mean([metrics.recall for metrics in classes])),
        top5_accuracy=top5_count / sample_count,
        top5_interval=compute_wilson_interval(top5_count, sample_count),
        suggestion=_suggest_threshold(records, min_precision),
    )


def _compute_multi_label_metrics(records: MultiLabelRecords) -> _TaskMetrics:
    classes = []
    average_precisions = []
    balanced_accuracies = []
    for index, counts in _list_supported_classes(records):
        average_precision = 0.0
        threshold = None
        if index < records.model_class_count:
            scores = records.score_matrix[:, index]
            average_precision = compute_average_precision(scores, records.target_matrix[:, index])
            threshold = records.thresholds[index]
        metrics = _compute_class_metrics(records.class_names[index], counts)
        classes.append(replace(metrics, average_precision=average_precision, threshold=threshold))
        average_precisions.append(average_precision)
        balanced_accuracies.append(_compute_balanced_accuracy(counts, len(records.samples)))
    if not classes:  # No image that could be read has a label.
        return _TaskMetrics(classes, balanced_accuracy=0)
    return _TaskMetrics(
        classes,
        balanced_accuracy=float(np.mean(balanced_accuracies)),
        mean_average_precision=float(np.mean(average_precisions)),
    )


def _list_supported_classes(records: PredictionRecords) -> list[tuple[int, ClassCounts]]:
    """The index and counts of each class that has samples, in natural order of the names."""
    all_counts = records.count_per_class()
    indices = [index for index, counts in enumerate(all_counts) if counts.support]
    indices.sort(key=lambda index: get_natural_sort_key(records.class_names[index]))
    return [(index, all_counts[index]) for index in indices]


def _compute_class_metrics(label: str, counts: ClassCounts) -> ClassMetrics:
    recall = counts.true_positives / counts.support
    precision = counts.true_positives / counts.predicted if counts.predicted else None
    return ClassMetrics(
        label,
        counts.support,
        accuracy=recall,
        recall=recall,
        precision=precision,
        recall_interval=compute_wilson_interval(counts.true_positives, counts.support),
        precision_interval=(
            compute_wilson_interval(counts.true_positives, counts.predicted)
            if counts.predicted
            else None
        ),
    )


def _compute_balanced_accuracy(counts: ClassCounts, sample_count: int) -> float:
    """The mean of one class's recall and specificity, or its recall if every sample has it."""
    recall = counts.true_positives / counts.support
    negative_count = sample_count - counts.support
    if not negative_count:
        return recall
    false_positive_rate = (counts.predicted - counts.true_positives) / negative_count
    return (recall + 1 - false_positive_rate) / 2


def _suggest_threshold(
    records: SingleLabelRecords, min_precision: float
) -> ThresholdSuggestion | None:
    counts = records.count_per_threshold()
    min_correct_counts = min_precision * counts.accepted_counts - _ROUNDING_TOLERANCE
    passing_indices = np.flatnonzero(counts.correct_counts >= min_correct_counts)
    if not len(passing_indices):
        return None
    index = passing_indices[0]
    accepted_count = int(counts.accepted_counts[index])
    correct_count = int(counts.correct_counts[index])
    return ThresholdSuggestion(
        min_score=float(counts.thresholds[index]),
        coverage=accepted_count / len(records.samples),
        precision=correct_count / accepted_count,
        precision_interval=compute_wilson_interval(correct_count, accepted_count),
    )


def _list_confusion_cells(records: PredictionRecords) -> list[ConfusionCell]:
    column_names = records.column_names
    return [
        ConfusionCell(records.class_names[row], column_names[column], count)
        for (row, column), count in sorted(records.count_per_cell().items())
    ]

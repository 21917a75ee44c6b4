"""Accumulating a model's scores, one labeled sample at a time, into `PredictionRecords`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dnnpipe.data.discovery import get_natural_sort_key
from dnnpipe.data.sample import Sample
from dnnpipe.metrics.ood import OodRecords, ScoredSample
from dnnpipe.metrics.records import (
    MultiLabelRecords,
    PredictionRecords,
    SingleLabelRecords,
    Verdict,
)
from dnnpipe.models.outputs import FloatArray

_TOP_K = 5


class Evaluator:
    """Collects the scores of a single-label or a multi-label model.

    Args:
        labels: The model's class names, in the order of its outputs.
        thresholds: The decision threshold of each class, or None for a single-label model.
        samples: Every sample that may be added. Their classes are matched to `labels` by name.
        ood_threshold: For a model with an out-of-distribution score, its threshold.

    Attributes:
        unknown_classes: The classes of `samples` that the model lacks.
    """

    def __init__(
        self,
        labels: Sequence[str],
        thresholds: Sequence[float] | None,
        samples: Sequence[Sample],
        ood_threshold: float | None = None,
    ):
        self._known_classes = frozenset(labels)
        self._ood_threshold = ood_threshold
        self._inliers: list[ScoredSample] = []
        self._ood_scores: list[float] = []
        dataset_classes = {name for sample in samples for name in sample.classes}
        self.unknown_classes = sorted(dataset_classes - set(labels), key=get_natural_sort_key)
        class_names = [*labels, *self.unknown_classes]
        self._accumulator: _SingleLabelAccumulator | _MultiLabelAccumulator
        if thresholds:
            self._accumulator = _MultiLabelAccumulator(class_names, thresholds)
        else:
            self._accumulator = _SingleLabelAccumulator(class_names, len(labels))

    def add(self, sample: Sample, scores: FloatArray, ood_score: float | None = None) -> None:
        """`scores` has one probability for each of `labels`."""
        self._accumulator.add(sample, scores)
        is_outlier = bool(sample.classes) and self._known_classes.isdisjoint(sample.classes)
        if ood_score is None:
            return
        self._ood_scores.append(ood_score)
        if not is_outlier:
            self._inliers.append(ScoredSample(sample, ood_score))

    def create_records(self, outliers: Sequence[ScoredSample] = ()) -> PredictionRecords:
        """The records of the samples added so far. There must be at least one."""
        records = self._accumulator.create_records()
        if (threshold := self._ood_threshold) is None:
            return records
        ood = OodRecords(threshold, self._inliers, outliers) if self._inliers else None
        return replace(records, ood=ood, ood_scores=self._ood_scores, ood_threshold=threshold)


def index_class_names(class_names: Sequence[str]) -> dict[str, int]:
    """The first index of each name. Two outputs may share a name, as ImageNet's "crane" does."""
    class_to_index: dict[str, int] = {}
    for index, name in enumerate(class_names):
        class_to_index.setdefault(name, index)
    return class_to_index


class _SingleLabelAccumulator:
    """It keeps only the top score: 100,000 rows of 1,000 scores would take 400 MB."""

    def __init__(self, class_names: list[str], model_class_count: int):
        self._class_names = class_names
        self._class_to_index = index_class_names(class_names)
        self._output_classes = np.array(
            [self._class_to_index[name] for name in class_names[:model_class_count]]
        )
        self._samples: list[Sample] = []
        self._true_classes: list[int] = []
        self._predicted_classes: list[int] = []
        self._top_scores: list[float] = []
        self._is_in_top5: list[bool] = []

    def add(self, sample: Sample, scores: FloatArray) -> None:
        true_class = self._class_to_index[sample.label]
        top_output = int(scores.argmax())
        predicted_class = int(self._output_classes[top_output])
        self._samples.append(sample)
        self._true_classes.append(true_class)
        self._predicted_classes.append(predicted_class)
        self._top_scores.append(float(scores[top_output]))
        self._is_in_top5.append(
            predicted_class == true_class or self._is_in_top_k(true_class, scores)
        )

    def create_records(self) -> SingleLabelRecords:
        return SingleLabelRecords(
            class_names=self._class_names,
            model_class_count=len(self._output_classes),
            samples=self._samples,
            sample_indices=np.arange(len(self._samples)),
            rows=np.array(self._true_classes),
            columns=np.array(self._predicted_classes),
            scores=np.array(self._top_scores, np.float32),
            is_in_top5=np.array(self._is_in_top5),
        )

    def _is_in_top_k(self, class_index: int, scores: FloatArray) -> bool:
        """Ties count against the class. One that the model lacks has no score."""
        class_scores = scores[self._output_classes == class_index]
        return len(class_scores) > 0 and int((scores >= class_scores.max()).sum()) <= _TOP_K


class _MultiLabelAccumulator:
    def __init__(self, class_names: list[str], thresholds: Sequence[float]):
        self._class_names = class_names
        self._thresholds = thresholds
        self._samples: list[Sample] = []
        self._score_rows: list[FloatArray] = []

    def add(self, sample: Sample, scores: FloatArray) -> None:
        self._samples.append(sample)
        self._score_rows.append(scores)

    def create_records(self) -> MultiLabelRecords:
        model_class_count = len(self._thresholds)
        model_scores = np.array(self._score_rows)
        # A class that the model lacks has a score of 0, and is never predicted.
        padding = [(0, 0), (0, len(self._class_names) - model_class_count)]
        scores = np.pad(model_scores, padding)
        is_predicted = np.pad(model_scores >= np.array(self._thresholds, np.float32), padding)

        class_to_index = index_class_names(self._class_names)
        is_target = np.zeros(scores.shape, bool)
        for sample_index, sample in enumerate(self._samples):
            is_target[sample_index, [class_to_index[name] for name in sample.classes]] = True

        sample_indices, rows = np.nonzero(is_target | is_predicted)
        verdicts = np.full(len(rows), Verdict.TRUE_POSITIVE.value)
        verdicts[~is_predicted[sample_indices, rows]] = Verdict.FALSE_NEGATIVE
        verdicts[~is_target[sample_indices, rows]] = Verdict.FALSE_POSITIVE
        return MultiLabelRecords(
            class_names=self._class_names,
            model_class_count=model_class_count,
            samples=self._samples,
            sample_indices=sample_indices,
            rows=rows,
            columns=verdicts,
            scores=scores[sample_indices, rows],
            thresholds=self._thresholds,
            score_matrix=model_scores,
            target_matrix=is_target[:, :model_class_count],
        )

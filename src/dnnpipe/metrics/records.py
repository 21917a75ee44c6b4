"""A model's predictions on labeled samples, in the compact form that metrics and reports need."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from dnnpipe.data.sample import Sample
from dnnpipe.metrics.ood import OodRecords
from dnnpipe.metrics.statistics import (
    BoolArray,
    CoverageCurve,
    IntArray,
    ReliabilityBins,
    ThresholdCounts,
)
from dnnpipe.models.outputs import FloatArray

Cell = tuple[int, int]
"""A row and a column of the confusion matrix."""


class Verdict(IntEnum):
    """The columns of a multi-label confusion matrix. True negatives are not recorded."""

    TRUE_POSITIVE = 0
    FALSE_NEGATIVE = 1
    FALSE_POSITIVE = 2


# As the JSON of an evaluation spells them.
_VERDICT_NAMES = {
    Verdict.TRUE_POSITIVE: "found",
    Verdict.FALSE_NEGATIVE: "missed",
    Verdict.FALSE_POSITIVE: "wrongly given",
}


class ClassCounts(NamedTuple):
    """How many samples have a class, are predicted to have it, and both."""

    support: int
    predicted: int
    true_positives: int


@dataclass(frozen=True)
class PredictionRecords(ABC):
    """Parallel arrays in which each record assigns a sample to a cell of the confusion matrix.

    Attributes:
        class_names: The model's classes, then those that only the dataset has.
        model_class_count: How many of `class_names` are the model's.
        samples: The samples that were classified.
        sample_indices: For each record, an index into `samples`.
        rows: For each record, an index into `class_names`.
        columns: For each record, an index into `column_names`.
        scores: For each record, the model's score.
        ood: The out-of-distribution scores of the samples of known classes, and of outliers.
        ood_scores: The out-of-distribution score of each sample. Empty if the model has none.
        ood_threshold: The score above which a sample is rejected.
    """

    class_names: list[str]
    model_class_count: int
    samples: list[Sample]
    sample_indices: IntArray
    rows: IntArray
    columns: IntArray
    scores: FloatArray
    ood: OodRecords | None = field(default=None, kw_only=True)
    ood_scores: Sequence[float] = field(default=(), kw_only=True)
    ood_threshold: float = field(default=math.inf, kw_only=True)

    @property
    @abstractmethod
    def column_names(self) -> list[str]: ...

    @property
    @abstractmethod
    def is_correct(self) -> BoolArray:
        """For each record, whether the model was right."""

    @property
    @abstractmethod
    def confidences(self) -> FloatArray:
        """For each record, the probability that the model gave to its own decision."""

    @abstractmethod
    def count_per_class(self) -> list[ClassCounts]:
        """One entry for each of `class_names`."""

    @abstractmethod
    def compute_reliability(self) -> ReliabilityBins: ...

    @abstractmethod
    def compute_coverage_curve(self) -> CoverageCurve: ...

    @property
    def unknown_classes(self) -> list[str]:
        return self.class_names[self.model_class_count :]

    def list_cells(self) -> list[Cell]:
        """The cell of each record."""
        return list(zip(self.rows.tolist(), self.columns.tolist(), strict=True))

    def count_per_cell(self) -> Counter[Cell]:
        """The confusion matrix, without its empty cells."""
        return Counter(self.list_cells())

    def count_errors_per_cell(self) -> Counter[Cell]:
        is_error = ~self.is_correct
        rows = self.rows[is_error].tolist()
        return Counter(zip(rows, self.columns[is_error].tolist(), strict=True))

    def count_correct_samples(self) -> int:
        """How many samples have no incorrect record."""
        return len(self.samples) - len(set(self.sample_indices[~self.is_correct].tolist()))

    def _tabulate_classes(
        self, true_classes: IntArray, predicted_classes: IntArray
    ) -> list[ClassCounts]:
        counts = (
            np.bincount(classes, minlength=len(self.class_names)).tolist()
            for classes in (true_classes, predicted_classes, self.rows[self.is_correct])
        )
        return [ClassCounts(*class_counts) for class_counts in zip(*counts, strict=True)]


@dataclass(frozen=True)
class SingleLabelRecords(PredictionRecords):
    """One record per sample: the row is its true class, and the column the predicted class.

    Attributes:
        is_in_top5: For each sample, whether its class is among the five with the highest scores.
    """

    is_in_top5: BoolArray

    @property
    def column_names(self) -> list[str]:
        return self.class_names

    @property
    def is_correct(self) -> BoolArray:
        return np.equal(self.rows, self.columns)

    @property
    def confidences(self) -> FloatArray:
        return self.scores

    def count_per_class(self) -> list[ClassCounts]:
        return self._tabulate_classes(true_classes=self.rows, predicted_classes=self.columns)

    def count_per_threshold(self) -> ThresholdCounts:
        return ThresholdCounts.from_scores(self.scores, self.is_correct)

    def compute_reliability(self) -> ReliabilityBins:
        return ReliabilityBins.from_scores(self.scores, self.is_correct)

    def compute_coverage_curve(self) -> CoverageCurve:
        counts = self.count_per_threshold()
        coverages = counts.accepted_counts / len(self.samples)
        return CoverageCurve(counts.thresholds, coverages, counts.precisions)


@dataclass(frozen=True)
class MultiLabelRecords(PredictionRecords):
    """One record for each class that a sample has or is predicted to have.

    The row is that class, and the column is a `Verdict`.

    Attributes:
        thresholds: The decision threshold of each of the model's classes.
        score_matrix: The score of each sample for each of the model's classes.
        target_matrix: Whether each sample has each of the model's classes.
    """

    thresholds: Sequence[float]
    score_matrix: FloatArray
    target_matrix: BoolArray

    @property
    def column_names(self) -> list[str]:
        return [_VERDICT_NAMES[verdict] for verdict in Verdict]

    @property
    def is_correct(self) -> BoolArray:
        return np.equal(self.columns, Verdict.TRUE_POSITIVE)

    @property
    def confidences(self) -> FloatArray:
        return np.where(self.columns == Verdict.FALSE_NEGATIVE, 1 - self.scores, self.scores)

    def count_per_class(self) -> list[ClassCounts]:
        return self._tabulate_classes(
            true_classes=self.rows[self.columns != Verdict.FALSE_POSITIVE],
            predicted_classes=self.rows[self.columns != Verdict.FALSE_NEGATIVE],
        )

    def compute_reliability(self) -> ReliabilityBins:
        return ReliabilityBins.from_scores(self.score_matrix.ravel(), self.target_matrix.ravel())

    def compute_coverage_curve(self) -> CoverageCurve:
        counts = ThresholdCounts.from_scores(self.score_matrix.ravel(), self.target_matrix.ravel())
        recalls = counts.correct_counts / max(int(self.target_matrix.sum()), 1)
        return CoverageCurve(counts.thresholds, recalls, counts.precisions)

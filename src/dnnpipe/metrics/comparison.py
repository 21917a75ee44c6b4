"""`ComparisonResult`: two models on the same images."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from dnnpipe.data.failure import Failure
from dnnpipe.metrics.evaluation import EvaluationResult
from dnnpipe.metrics.statistics import Interval, compute_paired_interval
from dnnpipe.utils.display import create_dataframe, format_html_table


@dataclass(frozen=True)
class ComparedModel:
    """One side of a comparison.

    Attributes:
        model: The path of its file.
        accuracy: As `EvaluationResult.accuracy`, which ignores rejection.
        accuracy_interval: The 95% Wilson confidence interval of `accuracy`.
        rejection_rate: The fraction of its own classes' images that it labels "unknown". None for
            a model without an out-of-distribution score.
        images_per_second: The throughput of the network alone, on every core.
        size_bytes: The size of its file.
    """

    model: str
    accuracy: float
    accuracy_interval: Interval
    rejection_rate: float | None
    images_per_second: float
    size_bytes: int


@dataclass(frozen=True)
class ClassChange:
    """The recall of one class under each model. It is 0 under a model that lacks the class.

    Attributes:
        label: The class name.
        count: The number of images that have this class.
        old_recall: The old model's recall.
        new_recall: The new model's recall.
    """

    label: str
    count: int
    old_recall: float
    new_recall: float


@dataclass(frozen=True)
class ChangedImage:
    """An image that only one of the models classifies correctly.

    Attributes:
        source: The image's path, or its name within the dataset.
        true_label: Its class in the dataset.
        old_label: The old model's prediction.
        old_score: The old model's confidence.
        label: The new model's prediction.
        score: The new model's confidence.
    """

    source: str
    true_label: str
    old_label: str
    old_score: float
    label: str
    score: float


@dataclass(frozen=True)
class ComparisonResult:
    """Two models on the same images. Every fraction is from 0 to 1.

    Attributes:
        old: The old model's accuracy, speed and size.
        new: The same, for the new model.
        difference: The new accuracy minus the old.
        difference_interval: The 95% confidence interval of `difference`, from the paired results.
        count: The number of images that both models were scored on.
        split: The evaluated split.
        excluded_count: The number of images that were left out, because a model trained on them.
        classes: The classes that have images, from the largest loss of recall.
        added_classes: The classes that only the new model has.
        removed_classes: The classes that only the old model has.
        fixed: The images that only the new model gets right, most confident first.
        broken: The images that only the old model gets right, likewise.
        failures: The images that either model could not read. They are left out.
    """

    old: ComparedModel
    new: ComparedModel
    difference: float
    difference_interval: Interval
    count: int
    split: str
    excluded_count: int
    classes: list[ClassChange]
    added_classes: list[str]
    removed_classes: list[str]
    fixed: list[ChangedImage]
    broken: list[ChangedImage]
    failures: list[Failure]

    @property
    def summary(self) -> str:
        """The difference in points, and whether it could be chance, as one sentence."""
        low, high = (100 * bound for bound in self.difference_interval)
        verdict = "more accurate" if low > 0 else "less accurate" if high < 0 else ""
        verdict = f"The new model is {verdict}" if verdict else "No clear difference"
        return (
            f"{verdict}: {100 * self.difference:+.1f} points (95% interval {low:+.1f} to "
            f"{high:+.1f}) on {self.count} images (split: {self.split}); {len(self.fixed)} "
            f"fixed, {len(self.broken)} broken"
        )

    def to_json(self) -> str:
        """The document that `dnnpipe compare --format json` prints."""
        return json.dumps(asdict(self), indent=1)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame of `broken` and `fixed`, which its column `change` tells apart."""
        rows = (
            asdict(image) | {"change": change}
            for change, images in (("broken", self.broken), ("fixed", self.fixed))
            for image in images
        )
        return create_dataframe(rows, ["change", *(each.name for each in fields(ChangedImage))])

    def _repr_html_(self) -> str:
        rows = [(each.label, each.count, each.old_recall, each.new_recall) for each in self.classes]
        total = ("all", self.count, self.old.accuracy, self.new.accuracy)
        return format_html_table(self.summary, ["class", "images", "old", "new"], [total, *rows])


@dataclass(frozen=True)
class EvaluatedModel:
    path: str
    labels: Sequence[str]
    evaluation: EvaluationResult
    images_per_second: float
    size_bytes: int

    def summarize(self) -> ComparedModel:
        evaluation = self.evaluation
        return ComparedModel(
            self.path,
            evaluation.accuracy,
            evaluation.accuracy_interval,
            evaluation.ood.rejection_rate if evaluation.ood else None,
            self.images_per_second,
            self.size_bytes,
        )


def compare_evaluations(
    old: EvaluatedModel, new: EvaluatedModel, excluded_count: int, failures: list[Failure]
) -> ComparisonResult:
    """Both must have been evaluated on the same images, in the same order."""
    changes: dict[bool, list[ChangedImage]] = {True: [], False: []}
    for before, after in zip(old.evaluation.predictions, new.evaluation.predictions, strict=True):
        if before.correct != after.correct:
            changes[after.correct].append(
                ChangedImage(
                    after.source,
                    after.true_label,
                    before.label,
                    before.score,
                    after.label,
                    after.score,
                )
            )
    fixed, broken = (sorted(changes[key], key=lambda each: -each.score) for key in (True, False))
    classes = [
        ClassChange(after.label, after.count, before.recall, after.recall)
        for before, after in zip(old.evaluation.classes, new.evaluation.classes, strict=True)
    ]
    count = new.evaluation.count
    return ComparisonResult(
        old=old.summarize(),
        new=new.summarize(),
        difference=(len(fixed) - len(broken)) / count,
        difference_interval=compute_paired_interval(len(fixed), len(broken), count),
        count=count,
        split=new.evaluation.split,
        excluded_count=excluded_count,
        classes=sorted(classes, key=lambda change: change.new_recall - change.old_recall),
        added_classes=sorted(set(new.labels) - set(old.labels)),
        removed_classes=sorted(set(old.labels) - set(new.labels)),
        fixed=fixed,
        broken=broken,
        failures=failures,
    )

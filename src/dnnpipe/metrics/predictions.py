"""What a model predicted for each labeled image."""

from collections import defaultdict
from dataclasses import dataclass

from dnnpipe.metrics.records import MultiLabelRecords, PredictionRecords, Verdict

_LABEL_SEPARATOR = "; "


@dataclass(frozen=True, slots=True)
class ImageResult:
    """A model's prediction for one labeled image.

    Attributes:
        source: The image's path, or its name within the dataset.
        true_label: Its class in the dataset. Several are separated by semicolons.
        label: The likeliest class, even if `ood` is true. For a multi-label model, the classes
            that reach their thresholds.
        score: The probability of the likeliest class.
        correct: Whether `label` is `true_label`.
        ood: Whether `classify` would answer "unknown". None for a model without that score.
        ood_score: The out-of-distribution score, if the model has one.
    """

    source: str
    true_label: str
    label: str
    score: float
    correct: bool
    ood: bool | None
    ood_score: float | None


def list_image_results(records: PredictionRecords) -> list[ImageResult]:
    """In the order of `records.samples`."""
    predicted_classes = defaultdict(list)
    if isinstance(records, MultiLabelRecords):
        is_predicted = records.columns != Verdict.FALSE_NEGATIVE
        pairs = zip(records.sample_indices[is_predicted], records.rows[is_predicted], strict=True)
        scores = records.score_matrix.max(1).tolist()
    else:
        pairs = zip(records.sample_indices, records.columns, strict=True)
        scores = records.scores.tolist()
    for sample_index, class_index in pairs:
        predicted_classes[int(sample_index)].append(records.class_names[class_index])
    incorrect_indices = set(records.sample_indices[~records.is_correct].tolist())

    results = []
    for index, (sample, score) in enumerate(zip(records.samples, scores, strict=True)):
        ood_score = records.ood_scores[index] if records.ood_scores else None
        results.append(
            ImageResult(
                source=sample.display_name,
                true_label=_LABEL_SEPARATOR.join(sample.classes),
                label=_LABEL_SEPARATOR.join(predicted_classes[index]),
                score=score,
                correct=index not in incorrect_indices,
                ood=None if ood_score is None else ood_score > records.ood_threshold,
                ood_score=ood_score,
            )
        )
    return results

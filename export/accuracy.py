"""The accuracy that a smaller model loses against the FP32 one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dnnpipe.models.metadata import BaseMetadata
from dnnpipe.models.outputs import FloatArray

_ONE_SIDED_95_PERCENT_Z = 1.645
# Added to the count of changed predictions. With none, the bound is then about the rule of three.
_PSEUDOCOUNT = 3
# Without labels, an unseen change costs at least this much of an image, however small the errors.
_MIN_UNSEEN_LOSS = 0.25
_MIN_PROBABILITY = 1e-37
_MAX_PROBABILITY = 1 - 1e-7


@dataclass(frozen=True)
class AccuracyDrop:
    """A smaller file against FP32, through cv2.dnn, on images that did not calibrate it.

    Attributes:
        count: The number of images.
        agreement: The fraction of the images that keep their FP32 label.
        accuracy: The smaller file's accuracy, or None if the images have no labels.
        fp32_accuracy: The FP32 file's accuracy, or None if the images have no labels.
        points: The percentage points of accuracy lost. Without labels, an estimate from how
            clearly FP32 preferred each label that changed.
        upper_bound: The 95% upper confidence bound on `points`, for other images like these.
        shift: The mean fraction of an image's probability that moves to other classes.
        float_layers: The names of the layers that stay in float, because INT8 harms them too much.
    """

    count: int
    agreement: float
    accuracy: float | None
    fp32_accuracy: float | None
    points: float
    upper_bound: float
    shift: float
    float_layers: tuple[str, ...] = ()

    def __str__(self) -> str:
        agreement = f"{self.agreement:.1%} of {self.count} images keep FP32's label"
        if self.accuracy is None:
            return f"{agreement}, for an estimated loss of {self.points:.1f} points"
        accuracies = f"accuracy is {self.accuracy:.1%} against FP32's {self.fp32_accuracy:.1%}"
        return f"{accuracies}; {agreement}"


def measure_accuracy_drop(
    fp32_probabilities: FloatArray,
    probabilities: FloatArray,
    fp32_metadata: BaseMetadata,
    true_labels: Sequence[tuple[str, ...]] | None,
    metadata: BaseMetadata | None = None,
) -> AccuracyDrop:
    """Compare two models' outputs. A multi-label prediction is correct only if all its labels are.

    Args:
        fp32_probabilities: The baseline's outputs, with a row for each image.
        probabilities: The smaller model's outputs.
        fp32_metadata: The baseline's labels and thresholds.
        true_labels: Each image's labels. Without them, the loss is estimated.
        metadata: The smaller model's, if it is another network with thresholds of its own.
    """
    labels = fp32_metadata.labels
    fp32_predictions = _predict_label_sets(fp32_probabilities, labels, fp32_metadata.thresholds)
    predictions = _predict_label_sets(probabilities, labels, (metadata or fp32_metadata).thresholds)
    accuracy = fp32_accuracy = None
    if true_labels:
        truth = np.array([set(names) for names in true_labels])
        was_correct = fp32_predictions == truth
        is_correct = predictions == truth
        accuracy, fp32_accuracy = float(is_correct.mean()), float(was_correct.mean())
        losses, max_loss = was_correct.astype(np.float64) - is_correct, 1.0
    else:
        losses, max_loss = _estimate_losses(
            fp32_probabilities, probabilities, fp32_metadata.thresholds
        )

    image_count = len(losses)
    # Only the images whose prediction changed contribute variance.
    margin = _ONE_SIDED_95_PERCENT_Z * math.sqrt((losses**2).sum() + _PSEUDOCOUNT * max_loss**2)
    shift = abs(probabilities - fp32_probabilities).sum(1).mean()
    if not fp32_metadata.thresholds:
        shift /= 2  # With a softmax, what one class loses another gains.
    return AccuracyDrop(
        count=image_count,
        agreement=float((fp32_predictions == predictions).mean()),
        accuracy=accuracy,
        fp32_accuracy=fp32_accuracy,
        points=float(100 * losses.sum() / image_count),
        upper_bound=float(min(100 * (losses.sum() + margin) / image_count, 100)),
        shift=float(shift),
    )


def _estimate_losses(
    fp32_probabilities: FloatArray, probabilities: FloatArray, thresholds: Sequence[float] | None
) -> tuple[NDArray[np.float64], float]:
    """Each image's expected loss of accuracy, and the most that errors of this size could cost.

    Where a prediction changes, one of the two is taken to be correct, at FP32's odds. A margin of
    m in the log odds then loses (e^m - 1) / (e^m + 1): nothing at a tie, and 1 if FP32 was sure.
    It errs high, because both may be wrong.
    """
    old, new = (
        np.clip(each, _MIN_PROBABILITY, _MAX_PROBABILITY, dtype=np.float64)
        for each in (fp32_probabilities, probabilities)
    )
    if thresholds:
        limits = np.clip(thresholds, _MIN_PROBABILITY, _MAX_PROBABILITY)
        old, new, limits = (np.log(each / (1 - each)) for each in (old, new, limits))
        is_changed = (fp32_probabilities >= thresholds) != (probabilities >= thresholds)
        margins = (abs(old - limits) * is_changed).sum(1)
        errors = new - old
    else:
        old, new = np.log(old), np.log(new)
        margins = old.max(1) - old[np.arange(len(old)), probabilities.argmax(1)]
        errors = new - old - np.take_along_axis(new - old, old.argmax(1)[:, None], 1)
    return np.tanh(margins / 2), max(math.tanh(abs(errors).max() / 2), _MIN_UNSEEN_LOSS)


def _predict_label_sets(
    probabilities: FloatArray, labels: Sequence[str], thresholds: Sequence[float] | None
) -> NDArray[np.object_]:
    label_array = np.array(labels)
    if thresholds:
        return np.array([set(label_array[row >= thresholds]) for row in probabilities])
    return np.array([{label_array[row.argmax()]} for row in probabilities])

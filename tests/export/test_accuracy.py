import numpy as np
import pytest

from dnnpipe.export.accuracy import measure_accuracy_drop
from dnnpipe.models.metadata import BaseMetadata
from dnnpipe.models.outputs import compute_probabilities

METADATA = BaseMetadata(architecture="", labels=("a", "b"), input={"width": 1, "height": 1})
ONE_HOT_ROWS = np.eye(2, dtype=np.float32)
FP32_PROBABILITIES = ONE_HOT_ROWS[[0] * 1000]
QUANTIZED_PROBABILITIES = ONE_HOT_ROWS[[1] * 30 + [0] * 970]


def test_drop_with_labels_is_in_accuracy():
    labels = [("b",)] * 10 + [("a",)] * 990
    drop = measure_accuracy_drop(FP32_PROBABILITIES, QUANTIZED_PROBABILITIES, METADATA, labels)
    assert (drop.points, drop.accuracy, drop.fp32_accuracy) == (1, 0.98, 0.99)
    assert 1.5 < drop.upper_bound < 2.5


def test_without_labels_a_change_of_a_sure_prediction_is_a_whole_loss():
    drop = measure_accuracy_drop(FP32_PROBABILITIES, QUANTIZED_PROBABILITIES, METADATA, None)
    assert (drop.points, drop.agreement, drop.accuracy) == (pytest.approx(3), 0.97, None)


def test_identical_outputs_have_a_small_upper_bound():
    assert (
        measure_accuracy_drop(FP32_PROBABILITIES, FP32_PROBABILITIES, METADATA, None).upper_bound
        < 1
    )


@pytest.mark.parametrize("noise", [0.1, 0.5, 2])
@pytest.mark.parametrize(("head", "class_count"), [("softmax", 2), ("softmax", 20), ("sigmoid", 3)])
def test_the_estimate_without_labels_covers_the_true_loss(head, class_count, noise):
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 2, (5000, class_count)).astype(np.float32)
    fp32 = compute_probabilities(logits, head)
    noisy = compute_probabilities(logits + generator.normal(0, noise, logits.shape), head)
    thresholds = (0.5,) * class_count if head == "sigmoid" else None
    labels = tuple(map(str, range(class_count)))
    metadata = METADATA.model_copy(update={"labels": labels, "thresholds": thresholds})

    def compute_expected_accuracy(scores):
        if thresholds:
            return np.where(scores >= 0.5, fp32, 1 - fp32).prod(1).mean()
        return fp32[np.arange(len(fp32)), scores.argmax(1)].mean()

    true_points = 100 * (compute_expected_accuracy(fp32) - compute_expected_accuracy(noisy))
    drop = measure_accuracy_drop(fp32, noisy, metadata, None)
    assert 0.99 * true_points <= drop.points <= 2.5 * true_points
    assert drop.points < drop.upper_bound < 100 * (1 - drop.agreement)


@pytest.mark.parametrize(
    ("fp32_logits", "logits", "count"),
    [([10, 0, -0.1], [10, 0, 9.9], 200), ([25, 0, 0], [17, 0, 0], 200), ([1, 0, 0], [1, 0, 0], 50)],
)
def test_large_errors_or_few_images_confirm_no_budget_without_labels(fp32_logits, logits, count):
    metadata = METADATA.model_copy(update={"labels": ("a", "b", "c")})
    fp32, scores = (
        compute_probabilities(np.float32([row] * count), "softmax") for row in (fp32_logits, logits)
    )
    drop = measure_accuracy_drop(fp32, scores, metadata, None)
    assert (drop.points, drop.upper_bound > 1) == (0, True)

"""Detecting overfitting, and exploding or vanishing gradients, in an epoch's metrics."""

import math

from dnnpipe.runs.history import EpochMetrics

_MAX_ACCURACY_GAP = 0.05
# On few images, a gap of this many standard errors is chance.
_CHANCE_STANDARD_ERRORS = 2
_MAX_GRADIENT_NORM = 1e3
_MIN_GRADIENT_NORM = 1e-7
# Between the first and the last layer, in either direction.
_MAX_NORM_RATIO = 100
_MIN_EXPLODING_FIRST_NORM = 10
_CONVERGED_ACCURACY = 0.99


def diagnose_epoch(
    metrics: EpochMetrics, validation_count: int, *, is_pretrained: bool
) -> dict[str, str]:
    """Advice for each problem that is found, by the problem's name."""
    notes: dict[str, str] = {}
    if not metrics.gradient_norms:  # The advice is all about gradient descent.
        return notes
    train_accuracy = metrics.train_accuracy
    validation_accuracy = metrics.validation_accuracy
    standard_error = math.sqrt(validation_accuracy * (1 - validation_accuracy) / validation_count)
    max_gap = _MAX_ACCURACY_GAP + _CHANCE_STANDARD_ERRORS * standard_error
    if train_accuracy - validation_accuracy > max_gap:
        notes["overfitting"] = (
            f"accuracy is {train_accuracy:.1%} on the training images but "
            f"{validation_accuracy:.1%} on the validation images. Add images, or try `dropout`, "
            f"`weight_decay` or fewer `epochs`"
        )

    norms = metrics.gradient_norms
    first_layer = next(iter(norms))
    last_layer = next(reversed(norms))
    max_layer = max(norms, key=norms.__getitem__)
    max_first_norm = max(_MAX_NORM_RATIO * norms[last_layer], _MIN_EXPLODING_FIRST_NORM)
    min_first_norm = max(norms[last_layer] / _MAX_NORM_RATIO, _MIN_GRADIENT_NORM)
    # A backbone's gradients start small on purpose, behind a classifier that is near zero.
    expects_small_gradients = is_pretrained or train_accuracy >= _CONVERGED_ACCURACY
    if norms[max_layer] > _MAX_GRADIENT_NORM or norms[first_layer] > max_first_norm:
        notes["exploding gradient"] = (
            f"its norm is {norms[max_layer]:.2g} in {max_layer}. "
            f"Lower `lr`, or start from smaller weights"
        )
    elif norms[first_layer] < min_first_norm and not expects_small_gradients:
        notes["vanishing gradient"] = (
            f"its norm is {norms[first_layer]:.2g} in {first_layer} and {norms[last_layer]:.2g} in "
            f"{last_layer}, so the first layers hardly learn. Try fewer layers, "
            f'`activation="leaky-relu"`, or, if units have died or saturated, a lower `lr`'
        )
    return notes

"""A linear classifier by ridge regression, with its out-of-fold predictions."""

from typing import NamedTuple

import numpy as np

from dnnpipe.data.splits import NO_FOLD
from dnnpipe.metrics.statistics import Float64Array, IntArray

# As a multiple of the features' total variance. Accuracy is flat from half of this to twice, with
# 3 to 20 images of each class, so a search on so few images would only add noise.
_PENALTY = 1
# The regression's target for an image's class. It keeps the fitted temperature near 1.
_TARGET_LOGIT = 10
_MIN_VARIANCE = 1e-12


class RidgeClassifier(NamedTuple):
    """`out_of_fold_logits` has a row for each sample that is in a fold."""

    weight: Float64Array
    bias: Float64Array
    out_of_fold_logits: Float64Array


def fit_ridge_classifier(
    features: Float64Array, targets: IntArray, folds: IntArray, *, balance: bool
) -> RidgeClassifier:
    """Fit to all samples, and again without each fold.

    Args:
        features: N x D.
        targets: Each sample's class index. Every class has a sample outside each fold.
        folds: As `assign_folds` returns them.
        balance: Make the classes equally likely, whatever their numbers of samples.
    """
    weight, bias = _solve_regression(features, targets, balance=balance)
    logits = np.zeros((len(targets), len(bias)))
    is_held_out = folds != NO_FOLD
    for fold in np.unique(folds[is_held_out]):
        is_in_fold = folds == fold
        fold_weight, fold_bias = _solve_regression(
            features[~is_in_fold], targets[~is_in_fold], balance=balance
        )
        logits[is_in_fold] = features[is_in_fold] @ fold_weight.T + fold_bias
    logits = logits[is_held_out]

    if balance and len(np.unique(targets[is_held_out])) > 1:
        # In many dimensions, new images get lower logits for a class with fewer samples, even with
        # sample weights. With 3 samples against 20, removing that offset nearly doubles its recall.
        offset = np.average(logits, 0, _compute_balanced_weights(targets[is_held_out]))
        return RidgeClassifier(weight, bias - offset, logits - offset)
    return RidgeClassifier(weight, bias, logits)


def _solve_regression(
    features: Float64Array, targets: IntArray, *, balance: bool
) -> tuple[Float64Array, Float64Array]:
    """The weight and the bias."""
    from sklearn.linear_model import Ridge  # It takes a second to import.

    target_logits = _TARGET_LOGIT * (targets[:, None] == np.arange(targets.max() + 1))
    ridge = Ridge(_PENALTY * max(features.var(0).sum(), _MIN_VARIANCE))
    ridge.fit(features, target_logits, _compute_balanced_weights(targets) if balance else None)
    return ridge.coef_, ridge.intercept_


def _compute_balanced_weights(targets: IntArray) -> Float64Array:
    """Sample weights with a mean of 1, whose sum is the same for each class."""
    sample_weights: Float64Array = 1 / np.bincount(targets)[targets]
    return sample_weights / float(sample_weights.mean())

"""How likely each label is to be wrong, from predictions that never saw that label.

Kernel ridge regression gives every leave-one-out prediction from one fit. Wrong labels spoil that
fit, so it is repeated with each image weighted by how plausible its label has turned out.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.special import expit, softmax

from dnnpipe.auditing.extractor import Features
from dnnpipe.auditing.kernel import iterate_chunks
from dnnpipe.metrics.statistics import IntArray
from dnnpipe.models.outputs import FloatArray

_PENALTY = 0.1
_FIT_COUNT = 3
_MIN_WEIGHT = 0.02
_MAX_CALIBRATION_VALUES = 2**20
# The bounds of the fit's parameters: the logarithm of the scores' scale, and the logit of the
# fraction of wrong labels.
_LOG_SCALE_BOUNDS = (0, 3.5)
_NOISE_LOGIT_BOUNDS = (-5.3, 0)


class LabelScores(NamedTuple):
    probabilities: FloatArray
    """N x classes: from the image alone."""
    error_probabilities: FloatArray
    """That each label is wrong, given the image and the dataset's estimated rate of errors."""


def score_labels(points: Features, targets: IntArray, class_count: int) -> LabelScores:
    """`points` are from `embed_features`. No two with one label may be near-duplicates."""
    weights = np.ones(len(targets), np.float32)
    for _ in range(_FIT_COUNT):
        predictions = _predict_leave_one_out(points, targets, class_count, weights)
        scores = _calibrate_predictions(predictions, targets)
        weights = (1 - scores.error_probabilities).clip(_MIN_WEIGHT)
    return scores


def _predict_leave_one_out(
    points: Features, targets: IntArray, class_count: int, weights: FloatArray
) -> FloatArray:
    def encode_targets(rows: slice) -> FloatArray:
        return np.asarray(targets[rows, None] == np.arange(class_count), np.float32)

    gram = _PENALTY * np.eye(points.shape[1])
    moments = np.zeros((points.shape[1], class_count), np.float32)
    for rows in iterate_chunks(len(points)):
        root_weights = np.sqrt(weights[rows, None])
        weighted_points = points[rows] * root_weights
        gram += weighted_points.T @ weighted_points
        moments += weighted_points.T @ (encode_targets(rows) * root_weights)
    factor = cholesky(gram, lower=True).astype(np.float32)
    coefficients = solve_triangular(factor, moments, lower=True)

    predictions = np.empty((len(points), class_count), np.float32)
    for rows in iterate_chunks(len(points)):
        whitened = solve_triangular(factor, points[rows].T.astype(np.float32), lower=True).T
        leverages = (weights[rows] * np.square(whitened).sum(1))[:, None]
        fitted = whitened @ coefficients
        predictions[rows] = (fitted - leverages * encode_targets(rows)) / (1 - leverages)
    return predictions


def _calibrate_predictions(predictions: FloatArray, targets: IntArray) -> LabelScores:
    """Fit a softmax whose true class is replaced by a random other one, at an unknown rate."""
    other_count = predictions.shape[1] - 1

    def compute_likelihoods(
        probabilities: FloatArray, labels: IntArray, noise_logit: float
    ) -> tuple[FloatArray, FloatArray]:
        """Of each label being given and right, and of its being given and wrong."""
        noise_rate = float(expit(noise_logit))
        label_probabilities = probabilities[np.arange(len(labels)), labels]
        wrong = noise_rate / other_count * (1 - label_probabilities)
        return (1 - noise_rate) * label_probabilities, wrong

    step = max(predictions.size // _MAX_CALIBRATION_VALUES, 1)
    sample = predictions[::step].astype(np.float64)

    def compute_loss(parameters: FloatArray) -> float:
        probabilities = softmax(np.exp(parameters[0]) * sample, axis=1)
        right, wrong = compute_likelihoods(probabilities, targets[::step], parameters[1])
        return -float(np.log(right + wrong).mean())

    bounds = [_LOG_SCALE_BOUNDS, _NOISE_LOGIT_BOUNDS]
    log_scale, noise_logit = minimize(compute_loss, np.mean(bounds, 1), bounds=bounds).x
    for rows in iterate_chunks(len(predictions)):  # In place, since there may be 1,000 classes.
        predictions[rows] = softmax(np.exp(log_scale) * predictions[rows], axis=1)
    right, wrong = compute_likelihoods(predictions, targets, noise_logit)
    return LabelScores(predictions, wrong / (right + wrong))

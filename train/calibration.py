"""Confidence calibration on the validation split: temperature scaling, and class thresholds."""

import math

import torch
from scipy.optimize import brentq
from torch import Tensor

from dnnpipe.models.config import ModelConfig
from dnnpipe.models.outputs import Head
from dnnpipe.train.targets import DEFAULT_THRESHOLD

_MIN_TEMPERATURE = 0.05
_MAX_TEMPERATURE = 20.0
_MIN_POSITIVES_TO_FIT_THRESHOLD = 5
# The candidate thresholds, with those nearest to 50% first so that they win ties.
_THRESHOLD_PERCENTS = sorted(range(5, 96), key=lambda percent: abs(percent - 50))


def calibrate_model_config(config: ModelConfig, logits: Tensor, indicators: Tensor) -> ModelConfig:
    """Fit the temperature and any thresholds. `indicators` is whether each image has each class."""
    logits = logits.cpu().double()
    indicators = indicators.cpu().double()
    temperature = _fit_temperature(logits, indicators, config.head)
    update: dict[str, object] = {"temperature": temperature}
    if config.thresholds:
        scores = (logits / temperature).sigmoid()
        update["thresholds"] = tuple(map(_fit_threshold, scores.T, indicators.T))
    return config.model_copy(update=update)


def _fit_temperature(logits: Tensor, indicators: Tensor, head: Head) -> float:
    """The temperature that minimizes the cross-entropy, to four significant digits.

    As in Platt scaling, the targets allow for one error in n + 2 images. Without that, a small
    split with no errors would drive every score to 1.
    """
    image_count, class_count = logits.shape
    error_rate = 1 / (image_count + 2)
    other_class_count = max(class_count - 1, 1)
    targets = indicators * (1 - error_rate) + (1 - indicators) * error_rate / other_class_count

    def compute_overconfidence(log_temperature: float) -> float:
        """The derivative of the cross-entropy with respect to the inverse temperature."""
        scaled_logits = logits / math.exp(log_temperature)
        scores = scaled_logits.softmax(1) if head == "softmax" else scaled_logits.sigmoid()
        return float(((scores - targets) * logits).sum())

    lower_bound = math.log(_MIN_TEMPERATURE)
    upper_bound = math.log(_MAX_TEMPERATURE)
    if not compute_overconfidence(lower_bound) > 0:
        return _MIN_TEMPERATURE
    if compute_overconfidence(upper_bound) > 0:
        return _MAX_TEMPERATURE
    log_temperature = brentq(compute_overconfidence, lower_bound, upper_bound)
    return float(f"{math.exp(log_temperature):.4g}")


def _fit_threshold(scores: Tensor, indicators: Tensor) -> float:
    """The threshold with the highest F1 score for one class."""
    positive_count = indicators.sum()
    if positive_count < _MIN_POSITIVES_TO_FIT_THRESHOLD:
        return DEFAULT_THRESHOLD
    percents = torch.tensor(_THRESHOLD_PERCENTS)
    predictions = (scores >= percents[:, None] / 100).double()
    half_f1_scores = predictions @ indicators / (predictions.sum(1) + positive_count)
    return int(percents[half_f1_scores.argmax()]) / 100

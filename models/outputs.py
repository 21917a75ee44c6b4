"""The output tensors of a model file, and comparing two sets of them."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
Head = Literal["softmax", "sigmoid"]

PROBABILITIES = "probabilities"
LOGITS = "logits"
FEATURES = "features"
FEATURE_MAP = "feature_map"
OOD_SCORE = "ood_score"
REQUIRED_OUTPUTS = (PROBABILITIES, LOGITS, FEATURES)

# Lower bounds on an output's range, so that near-zero outputs do not magnify rounding errors.
_MIN_LOGIT_RANGE = 1
_MIN_FEATURE_RANGE = 1e-3
_MIN_OOD_SCORE_RANGE = 1


class NetworkOutputs(NamedTuple):
    """The outputs that a self-check covers, by their names, with one row for each image."""

    probabilities: FloatArray
    logits: FloatArray
    features: FloatArray
    ood_score: FloatArray | None = None

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, FloatArray]) -> "NetworkOutputs":
        return cls(**{name: tensor.reshape(len(tensor), -1) for name, tensor in tensors.items()})

    @classmethod
    def concatenate(cls, batches: Iterable["NetworkOutputs"]) -> "NetworkOutputs":
        columns = zip(*(batch.list_tensors() for batch in batches), strict=True)
        return cls(*map(np.concatenate, columns))

    def list_tensors(self) -> list[FloatArray]:
        return [tensor for tensor in self if tensor is not None]

    def select_rows(self, rows: NDArray[np.int_] | slice) -> "NetworkOutputs":
        return NetworkOutputs(*(output[rows] for output in self.list_tensors()))

    def measure_error(self, expected: "NetworkOutputs", head: Head = "softmax") -> float:
        """The largest difference in any output, as a fraction of that output's range.

        Probabilities alone would hide a wrong layer wherever softmax saturates.
        """
        tensors = self.list_tensors()
        if list(map(np.shape, tensors)) != list(map(np.shape, expected.list_tensors())):
            return math.inf
        if not all(np.isfinite(tensor).all() for tensor in tensors):
            return math.inf
        centered_logits = expected.logits - expected.logits.mean(1, keepdims=True)
        logit_range = abs(centered_logits).max(initial=_MIN_LOGIT_RANGE)
        feature_range = abs(expected.features).max(initial=_MIN_FEATURE_RANGE)
        errors = [
            abs(self.probabilities - compute_probabilities(self.logits, head)).max(),
            abs(self.logits - expected.logits).max() / logit_range,
            abs(self.features - expected.features).max() / feature_range,
        ]
        if self.ood_score is not None and expected.ood_score is not None:
            score_ranges = np.maximum(abs(expected.ood_score), _MIN_OOD_SCORE_RANGE)
            errors.append((abs(self.ood_score - expected.ood_score) / score_ranges).max())
        return float(np.nan_to_num(np.max(errors), nan=math.inf, posinf=math.inf))


def compute_probabilities(logits: FloatArray, head: Head) -> FloatArray:
    if head == "softmax":
        return softmax(logits)
    # The sigmoid, in a form that cannot overflow.
    probabilities: FloatArray = (1 + np.tanh(logits / 2)) / 2
    return probabilities


def softmax(logits: FloatArray) -> FloatArray:
    exponentials: FloatArray = np.exp(logits - logits.max(1, keepdims=True))
    exponentials /= exponentials.sum(1, keepdims=True)
    return exponentials

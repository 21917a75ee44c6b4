"""Recomputing in FP32 the predictions that BF16's rounding could change."""

import math
from collections.abc import Sequence

import numpy as np

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.infer.postprocess import resolve_thresholds
from dnnpipe.infer.session import BatchOutput, InferenceSession
from dnnpipe.models.outputs import OOD_SCORE

# Rounding could swap the two highest scores if their ratio is above this.
_MAX_SCORE_RATIO = 0.8
# It could move a score across a threshold if their logits differ by less than about this.
_MIN_LOGIT_MARGIN = 0.25
# How far it could lower and raise an out-of-distribution score. Noise makes an image less typical.
_MAX_OOD_DECREASE = 0.15
_MAX_OOD_INCREASE = 0.5


class Fp32Recheck:
    """Wraps a session, with the same `run`. It changes nothing unless the session uses BF16."""

    def __init__(
        self, session: InferenceSession, min_score: float = 0, ood_threshold: float = math.inf
    ):
        self._session = session
        self._min_score = min_score
        self._ood_threshold = ood_threshold

    def run(
        self, batch: ImageArray, outputs: Sequence[str] = (), *, latency_mode: bool = False
    ) -> BatchOutput:
        output = self._session.run(batch, outputs, latency_mode=latency_mode)
        fp32_session = self._session.fp32_session
        if fp32_session is not None:
            # One by one, so that no FP32 engine of a second batch size is compiled.
            for index in self._find_borderline_rows(output):
                image = batch[index : index + 1]
                fp32_output = fp32_session.run(image, outputs, latency_mode=latency_mode)
                output.replace_row(index, fp32_output)
        return output

    def _find_borderline_rows(self, output: BatchOutput) -> list[int]:
        scores = output.probabilities
        thresholds = resolve_thresholds(self._session.metadata, self._min_score)
        margins = _MIN_LOGIT_MARGIN * thresholds * (1 - thresholds)
        is_borderline = (abs(scores - thresholds) < margins).any(1)
        if not self._session.metadata.thresholds:
            second_scores, best_scores = np.partition(scores, -2, axis=1)[:, -2:].T
            is_borderline |= second_scores > _MAX_SCORE_RATIO * best_scores
        if OOD_SCORE in output.tensors:
            excesses = output.tensors[OOD_SCORE].ravel() - self._ood_threshold
            is_borderline |= (excesses > -_MAX_OOD_DECREASE) & (excesses < _MAX_OOD_INCREASE)
        return np.flatnonzero(is_borderline).tolist()

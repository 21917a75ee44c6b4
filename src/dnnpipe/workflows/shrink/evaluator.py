"""Timing and evaluating candidate models on the backend that they are to run on."""

from dataclasses import replace

import numpy as np

from dnnpipe.data.failure import Failure
from dnnpipe.data.image.resize import format_size
from dnnpipe.data.sample import Sample
from dnnpipe.errors import DatasetError
from dnnpipe.export.accuracy import AccuracyDrop, measure_accuracy_drop
from dnnpipe.export.shrink_result import CandidateResult
from dnnpipe.export.throughput import measure_best_throughputs
from dnnpipe.infer.loader import create_session
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.session import InferenceSession
from dnnpipe.infer.sources import NamedImage
from dnnpipe.infer.throughput import measure_preprocessing_seconds
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.outputs import FloatArray

_TIMING_SECONDS = 0.15
_DECODED_SAMPLE_COUNT = 16
# On a few hundred images a worse network often ties by chance, and a search would select it. The
# Brier score has less variance, and moves by about this many points for each point of accuracy.
_BRIER_POINTS_PER_ACCURACY_POINT = 1.5


class CandidateEvaluator:
    """Compares candidates with `baseline`, the run's own model, on the validation samples."""

    def __init__(self, baseline: InferenceSession, samples: list[Sample], max_drop: float):
        self.baseline = baseline
        self.target = baseline.backend.target
        self._max_drop = max_drop
        self._samples, self._baseline_scores = _predict_readable_samples(baseline, samples)
        [self.baseline_per_second] = self._measure_throughputs([baseline])

    def load_candidate(self, model_file: ModelFile) -> InferenceSession:
        return create_session(model_file, self.target)

    def measure_speedup(self, session: InferenceSession) -> float:
        """The baseline is timed again, because a shared machine's speed drifts during a search."""
        rate, baseline_rate = self._measure_throughputs([session, self.baseline])
        return rate / baseline_rate

    def evaluate_baseline(self) -> CandidateResult:
        result = self._create_result(self.baseline, self._baseline_scores, speedup=1)
        return replace(result, verdict="the run")

    def evaluate_candidate(self, session: InferenceSession, speedup: float) -> CandidateResult:
        return self._create_result(session, _predict_all_samples(session, self._samples), speedup)

    def evaluate_on_test_split(self, model_file: ModelFile, samples: list[Sample]) -> AccuracyDrop:
        samples, baseline_scores = _predict_readable_samples(self.baseline, samples)
        scores = _predict_all_samples(self.load_candidate(model_file), samples)
        labels = [sample.classes for sample in samples]
        return measure_accuracy_drop(
            baseline_scores, scores, self.baseline.metadata, labels, model_file.metadata
        )

    def _measure_throughputs(self, sessions: list[InferenceSession]) -> list[float]:
        """Images per second from files to labels: what decoding and the network together allow."""
        sources = [sample.source for sample in self._samples[:_DECODED_SAMPLE_COUNT]]
        rates = []
        network_rates = measure_best_throughputs(sessions, _TIMING_SECONDS)
        for session, network_rate in zip(sessions, network_rates, strict=True):
            decoding_seconds = measure_preprocessing_seconds(session.metadata.input, sources)
            seconds = decoding_seconds / session.backend.thread_count, 1 / network_rate
            # An accelerator computes while the cores decode.
            rates.append(1 / (sum(seconds) if self.target.is_cpu else max(seconds)))
        return rates

    def _create_result(
        self, session: InferenceSession, scores: FloatArray, speedup: float
    ) -> CandidateResult:
        metadata = session.metadata
        labels = [sample.classes for sample in self._samples]
        drop = measure_accuracy_drop(
            self._baseline_scores, scores, self.baseline.metadata, labels, metadata
        )
        assert drop.accuracy is not None
        targets = np.array([np.isin(metadata.labels, classes) for classes in labels], np.float32)
        brier_increase = _compute_brier_points(scores, targets)
        brier_increase -= _compute_brier_points(self._baseline_scores, targets)

        rejection = None
        if drop.points > self._max_drop:
            rejection = "less accurate"
        elif brier_increase > _BRIER_POINTS_PER_ACCURACY_POINT * self._max_drop:
            rejection = "worse Brier score"
        return CandidateResult(
            architecture=metadata.architecture,
            size=format_size(metadata.input.width, metadata.input.height),
            precision=session.runtime.precision,
            speed_up=speedup,
            accuracy=drop.accuracy,
            is_within_budget=rejection is None,
            verdict=rejection or "within the budget",
        )


def _compute_brier_points(scores: FloatArray, targets: FloatArray) -> float:
    return 100 * float(((scores - targets) ** 2).sum(1).mean())


def _predict_readable_samples(
    session: InferenceSession, samples: list[Sample]
) -> tuple[list[Sample], FloatArray]:
    """The samples that can be read, and their scores."""
    images = (NamedImage(sample.display_name, sample.source) for sample in samples)
    readable_samples = []
    scores = []
    for sample, result in zip(samples, Predictor(session).predict_stream(images), strict=True):
        if not isinstance(result, Failure):
            readable_samples.append(sample)
            scores.append(result.probabilities)
    if not readable_samples:
        raise DatasetError(f"cannot read the run's images, such as {samples[0].display_name}")
    return readable_samples, np.array(scores)


def _predict_all_samples(session: InferenceSession, samples: list[Sample]) -> FloatArray:
    readable_samples, scores = _predict_readable_samples(session, samples)
    if len(readable_samples) < len(samples):
        raise DatasetError("some of the run's images have become unreadable; try again")
    return scores

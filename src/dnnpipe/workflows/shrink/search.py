"""The search for a faster model: distilled students first, then INT8."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dnnpipe.data.sample import Splits
from dnnpipe.errors import DnnpipeError
from dnnpipe.export.exported_graph import ExportedGraph
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.export.quantization.mixed_precision import generate_int8_candidates
from dnnpipe.export.quantization.selection import build_quantized_file, refit_ood_threshold
from dnnpipe.export.result import MIN_SIGNIFICANT_SPEEDUP
from dnnpipe.export.samples import load_export_images
from dnnpipe.export.shrink_result import CandidateResult
from dnnpipe.export.targets import get_target_constraints
from dnnpipe.infer.session import InferenceSession
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.model_file import ModelFile
from dnnpipe.utils.logging import logger, suppress_logs
from dnnpipe.workflows.shrink.deadline import Deadline, DeadlineExceededError
from dnnpipe.workflows.shrink.evaluator import CandidateEvaluator
from dnnpipe.workflows.shrink.student_trainer import StudentTrainer
from dnnpipe.workflows.shrink.students import Family, Student

# No backend has been seen to gain more from INT8.
MAX_INT8_SPEEDUP = 3
# The part of quantizing a network that does not get faster with it, in `baseline_seconds`.
_INT8_FIXED_COST = 1


@dataclass(frozen=True)
class Candidate:
    model_file: ModelFile
    result: CandidateResult


class _AcceptedGraph(NamedTuple):
    graph: ExportedGraph
    speedup: float
    pruned_fraction: float = 0


class Search:
    """Collects candidates, starting with the run's own model.

    Attributes:
        candidates: Those that were evaluated, in order.
        timed_out: Whether the deadline left any untried.
    """

    def __init__(
        self,
        baseline_graph: ExportedGraph,
        evaluator: CandidateEvaluator,
        splits: Splits,
        deadline: Deadline,
    ):
        self.candidates = [Candidate(evaluator.baseline.model, evaluator.evaluate_baseline())]
        self.timed_out = False
        self.evaluator = evaluator
        self.splits = splits
        self._deadline = deadline
        self._accepted_graphs = [_AcceptedGraph(baseline_graph, speedup=1)]
        # Those whose fastest model gained too little from INT8. A slower one would not win either.
        self._architectures_without_int8_gain: set[str] = set()

    @property
    def best_candidate(self) -> Candidate:
        accepted = (c for c in self.candidates if c.result.is_within_budget)
        return max(accepted, key=lambda candidate: candidate.result.speed_up)

    def bisect_family(self, family: Family, trainer: StudentTrainer) -> None:
        """Find the fastest student that is within the budget, training as few as possible."""
        while family:
            middle = (len(family) - 1) // 2
            student = family[middle]
            try:
                self._deadline.validate_remaining_time()
                should_try_faster = self._try_student(student, trainer)
            except DeadlineExceededError:
                logger.info(f"too little time is left for {student.name}")
                self.timed_out = True
                should_try_faster = True
            except DnnpipeError as error:
                logger.warning(f"skipping {student.options.model}: {error}")
                return
            family = family[middle + 1 :] if should_try_faster else family[:middle]

    def quantize_accepted_models(self, baseline_seconds: float) -> None:
        """Try INT8 for each model within the budget, while that could beat the best.

        `baseline_seconds` is how long it took to export, time and evaluate the run's own model.
        """
        if not self.evaluator.target.supports_int8:
            return
        for graph, speedup, pruned_fraction in sorted(
            self._accepted_graphs, key=lambda entry: -entry.speedup
        ):
            if graph.metadata.architecture in self._architectures_without_int8_gain:
                continue
            if graph.metadata.needs_fp32 or not self._beats_best(speedup * MAX_INT8_SPEEDUP):
                continue
            try:
                estimated_seconds = baseline_seconds * (_INT8_FIXED_COST + 1 / speedup)
                self._deadline.validate_remaining_time(estimated_seconds)
                self._try_int8(graph, pruned_fraction)
            except DeadlineExceededError:
                self.timed_out = True
            except DnnpipeError as error:
                logger.warning(f"skipping {graph.name} in INT8: {error}")

    def _try_student(self, student: Student, trainer: StudentTrainer) -> bool:
        """Returns whether to continue with the faster students of its family."""
        untrained_graph = self._export_for_target(trainer.create_untrained_model(student))
        untrained_session = self.evaluator.load_candidate(untrained_graph.build_model_file())
        speedup = self.evaluator.measure_speedup(untrained_session)
        if not self._beats_best(speedup):
            self._log_no_gain(student.name, speedup)
            return True

        logger.info(f"training {student.name}, which is {speedup:.1f} times as fast as the run")
        model = trainer.train_student(student)
        with suppress_logs():
            graph = self._export_for_target(model)
            images = load_export_images(self.splits, graph.metadata, "fp32")
        session = self.evaluator.load_candidate(graph.validate(images.comparison).model_file)
        speedup = self.evaluator.measure_speedup(session)  # The untrained model had no detector.
        is_within_budget = self._add_candidate(session, speedup, student.pruned_fraction)
        if is_within_budget:
            self._accepted_graphs.append(_AcceptedGraph(graph, speedup, student.pruned_fraction))
        return is_within_budget

    def _try_int8(self, graph: ExportedGraph, pruned_fraction: float) -> None:
        resize_config = graph.metadata.input
        name = f"{graph.name} at {resize_config.width}x{resize_config.height} in INT8"
        logger.info(f"calibrating {name}")
        with suppress_logs():
            images = load_export_images(self.splits, graph.metadata, "int8")
        for model, float_layers in generate_int8_candidates(
            graph.model, np.array(images.calibration), self._deadline.validate_remaining_time
        ):
            try:
                model_file = build_quantized_file(graph, model, "int8", images.comparison)
                session = self.evaluator.load_candidate(model_file)
                speedup = self.evaluator.measure_speedup(session)
                if self._beats_best(speedup):
                    fp32_file = graph.build_model_file()
                    model_file = refit_ood_threshold(graph, fp32_file, model, model_file, images)
                    session = self.evaluator.load_candidate(model_file)
            except DnnpipeError as error:  # The next has more of its sensitive layers in float.
                logger.info(f"{name}, with {len(float_layers)} layer(s) in float, fails its check")
                logger.debug(error)
                continue
            if not self._beats_best(speedup):
                self._log_no_gain(name, speedup)
                if not float_layers:
                    self._architectures_without_int8_gain.add(graph.metadata.architecture)
                return
            if self._add_candidate(session, speedup, pruned_fraction, len(float_layers)):
                return

    def _beats_best(self, speedup: float) -> bool:
        return speedup >= self.best_candidate.result.speed_up * MIN_SIGNIFICANT_SPEEDUP

    def _log_no_gain(self, name: str, speedup: float) -> None:
        best_speedup = self.best_candidate.result.speed_up
        logger.info(
            f"{name} is no gain: its speedup is {speedup:.1f}, and the best is {best_speedup:.1f}"
        )

    def _add_candidate(
        self,
        session: InferenceSession,
        speedup: float,
        pruned_fraction: float,
        float_layer_count: int = 0,
    ) -> bool:
        """Returns whether it is within the budget."""
        result = self.evaluator.evaluate_candidate(session, speedup)
        result = replace(
            result, float_layer_count=float_layer_count, pruned_fraction=pruned_fraction
        )
        self.candidates.append(Candidate(session.model, result))
        logger.info(f"{result.name}: validation {result.accuracy:.1%}, {result.verdict}")
        return result.is_within_budget

    def _export_for_target(self, model: ImageClassifier) -> ExportedGraph:
        constraints = get_target_constraints(self.evaluator.target)
        return import_image_classifier(model).apply_constraints(constraints)

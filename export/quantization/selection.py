"""Selecting an FP16 or INT8 model file that loses no more accuracy than was allowed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import DnnpipeError, ExportError
from dnnpipe.export.accuracy import AccuracyDrop, measure_accuracy_drop
from dnnpipe.export.exported_graph import ExportedGraph
from dnnpipe.export.ood import create_threshold_refit
from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.fp16 import ConvertWeightsToFp16Pass
from dnnpipe.export.passes.stem import STEM_PASSES
from dnnpipe.export.quantization.mixed_precision import (
    QuantizationCandidate,
    generate_int8_candidates,
)
from dnnpipe.export.reference_runtime import REFERENCE_RUNTIME_NAME, compute_outputs
from dnnpipe.export.samples import ExportImages
from dnnpipe.infer.loader import create_session
from dnnpipe.infer.predictor import Predictor
from dnnpipe.models.metadata import BaseMetadata, FilePrecision
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.outputs import FloatArray
from dnnpipe.models.self_check import TOLERANCE
from dnnpipe.utils.logging import logger

# The labels are trusted only if the FP32 model reaches this accuracy, and beats chance by this.
_MIN_TRUSTED_ACCURACY = 0.5
_MIN_MARGIN_OVER_CHANCE = 0.1
# On few images the measured drop is mostly noise, and the probability shift is not: it is about
# the fraction of predictions that change, of which about half are losses. So the shift may be this
# multiple of `max_drop`, or the larger one if the drop's confidence bound is within `max_drop`.
_MAX_SHIFT_RATIO = 2
_MAX_CONFIDENT_SHIFT_RATIO = 5


def quantize_within_budget(
    graph: ExportedGraph,
    fp32_file: ModelFile,
    images: ExportImages,
    precision: FilePrecision,
    max_drop: float,
) -> tuple[ModelFile, AccuracyDrop | None]:
    """Return the quantized file and its accuracy drop, which is None without evaluation images.

    Raises:
        ExportError: No candidate is both correct in `cv2.dnn` and within `max_drop`.
    """
    if not images.evaluation:
        model_file = build_quantized_file(graph, graph.model, precision, images.comparison)
        _validate_on_synthetic_images(model_file, fp32_file)
        return model_file, None

    fp32_probabilities = _predict_probabilities(fp32_file, images.evaluation)
    true_labels = _get_trusted_labels(fp32_probabilities, graph.metadata, images)
    best_candidate = None
    best_drop = None
    for candidate in _generate_candidates(graph, images, precision):
        try:
            model_file = build_quantized_file(graph, candidate.model, precision, images.comparison)
            probabilities = _predict_probabilities(model_file, images.evaluation)
        except DnnpipeError as error:
            # A sensitive layer also amplifies the differences in the runtimes' rounding, so a
            # later candidate may pass.
            validation_error = error
            continue
        drop = measure_accuracy_drop(fp32_probabilities, probabilities, graph.metadata, true_labels)
        drop = replace(drop, float_layers=candidate.float_layers)
        if drop.points <= max_drop and _is_shift_acceptable(drop, max_drop):
            best_candidate = candidate.model, model_file
            best_drop = drop
            break
        if precision == "int8":
            cause = "loses too much accuracy" if drop.points > max_drop else "moves scores too far"
            logger.info(
                f"with {len(drop.float_layers)} layer(s) in float, INT8 {cause}: the mean score "
                f"shift is {drop.shift:.1%}; {drop}"
            )
        if best_drop is None or _rank_drop(drop, max_drop) < _rank_drop(best_drop, max_drop):
            best_candidate = candidate.model, model_file
            best_drop = drop

    if best_candidate is None or best_drop is None:
        raise validation_error
    if best_drop.points > max_drop:
        raise _create_budget_error(best_drop, precision, max_drop)
    return refit_ood_threshold(graph, fp32_file, *best_candidate, images), best_drop


def build_quantized_file(
    graph: ExportedGraph,
    model: ir.Model,
    precision: FilePrecision,
    real_images: Sequence[ImageArray],
) -> ModelFile:
    """Store the float weights of `model`, which was derived from `graph`, in FP16; and validate it.

    Its self-check records its own outputs: rounding can move them further than a defect would.
    """
    model = run_passes(model.clone(), [*STEM_PASSES, ConvertWeightsToFp16Pass()])
    quantized_graph = replace(
        graph,
        metadata=graph.metadata.model_copy(update={"precision": precision}),
        model=model,
        compute_reference=partial(compute_outputs, model),
        reference_name=REFERENCE_RUNTIME_NAME,
    )
    return quantized_graph.validate(real_images).model_file


def refit_ood_threshold(
    graph: ExportedGraph,
    fp32_file: ModelFile,
    model: ir.Model,
    model_file: ModelFile,
    images: ExportImages,
) -> ModelFile:
    """`model_file`, which was built from `model`, with the rejection rate of `fp32_file`."""
    if graph.metadata.ood_threshold is None or not images.evaluation:
        return model_file
    refit = create_threshold_refit(fp32_file, model_file, images.evaluation)
    refitted_model = refit(model.clone()).model
    return build_quantized_file(
        graph, refitted_model, model_file.metadata.precision, images.comparison
    )


def count_matching_labels(
    graph: ExportedGraph, model_file: ModelFile, images: list[ImageArray]
) -> int:
    """For a source that is INT8 already, where rounding alone can change a label."""
    expected_classes = graph.compute_reference(np.array(images)).probabilities.argmax(1)
    return int((_predict_probabilities(model_file, images).argmax(1) == expected_classes).sum())


def _generate_candidates(
    graph: ExportedGraph, images: ExportImages, precision: FilePrecision
) -> Iterable[QuantizationCandidate]:
    if precision == "int8":
        return generate_int8_candidates(graph.model, np.array(images.calibration))
    return [QuantizationCandidate(graph.model, float_layers=())]


def _get_trusted_labels(
    fp32_probabilities: FloatArray, metadata: BaseMetadata, images: ExportImages
) -> list[tuple[str, ...]] | None:
    """With class names in the wrong order, every changed prediction could pass for a gain."""
    labels = images.evaluation_labels
    baseline = measure_accuracy_drop(fp32_probabilities, fp32_probabilities, metadata, labels)
    min_accuracy = max(_MIN_TRUSTED_ACCURACY, 1 / len(metadata.labels) + _MIN_MARGIN_OVER_CHANCE)
    if baseline.accuracy is not None and baseline.accuracy < min_accuracy:
        logger.warning(
            f"the FP32 model gets only {baseline.accuracy:.0%} of these images right, so their "
            f"labels are not used, and the loss is estimated from the scores. Check the class names"
        )
        return None
    return labels


def _is_shift_acceptable(drop: AccuracyDrop, max_drop: float) -> bool:
    if drop.accuracy is None and drop.upper_bound <= max_drop:
        return True  # That bound already follows from how far the scores move.
    max_ratio = _MAX_CONFIDENT_SHIFT_RATIO if drop.upper_bound <= max_drop else _MAX_SHIFT_RATIO
    return 100 * drop.shift <= max_ratio * max_drop


def _rank_drop(drop: AccuracyDrop, max_drop: float) -> tuple[float, float]:
    """Lower is better. Among the drops within the budget, the shift decides."""
    return max(drop.points, max_drop), drop.shift


def _create_budget_error(
    drop: AccuracyDrop, precision: FilePrecision, max_drop: float
) -> ExportError:
    closest = "At the closest"
    wider_precision = "fp32"
    if precision == "int8":
        closest += f", with {len(drop.float_layers)} layer(s) in float"
        wider_precision = "fp16"
    sufficient_drop = math.ceil(drop.points * 10) / 10
    return ExportError(
        f"wrote nothing: no {precision} file stays within `max_drop={max_drop:g}`. {closest}, "
        f'{drop}. Use `precision="{wider_precision}"`, or accept that with '
        f"`max_drop={sufficient_drop:g}`"
    )


def _validate_on_synthetic_images(model_file: ModelFile, fp32_file: ModelFile) -> None:
    head = model_file.metadata.head
    outputs = model_file.metadata.self_check.get_outputs(head)
    error = fp32_file.metadata.self_check.measure_error(outputs, head)
    if error > TOLERANCE["fp16"]:
        raise ExportError(
            f"FP16 changes the outputs of {model_file.name} by {error:.0%} on synthetic images. "
            f'Give `data` to measure it on real ones, or use `precision="fp32"`'
        )


def _predict_probabilities(model_file: ModelFile, images: list[ImageArray]) -> FloatArray:
    """Through cv2.dnn, as `classify` runs it."""
    return Predictor(create_session(model_file)).predict_probabilities(images)

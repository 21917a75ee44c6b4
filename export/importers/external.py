"""Importing an external graph: one that has neither dnnpipe's preprocessing nor its outputs."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import ExportError, InvalidArgumentError
from dnnpipe.export.exported_graph import ExportedGraph
from dnnpipe.export.importers.canonical import validate_graph_input
from dnnpipe.export.importers.head import add_model_outputs
from dnnpipe.export.importers.options import Preprocessing
from dnnpipe.export.ir_utils import get_shape
from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.batch import (
    MakeBatchDynamicPass,
    RepeatSingleImagePass,
    SetBatchSizePass,
)
from dnnpipe.export.passes.interface import AdaptInputPass
from dnnpipe.export.passes.preprocessing import AddPreprocessingPass
from dnnpipe.export.passes.simplify import SIMPLIFY_PASSES
from dnnpipe.export.reference_runtime import (
    REFERENCE_RUNTIME_NAME,
    ReferenceSession,
    compute_outputs,
    concatenate_outputs,
)
from dnnpipe.models.metadata import BaseMetadata, FilePrecision
from dnnpipe.models.outputs import REQUIRED_OUTPUTS, Head, NetworkOutputs
from dnnpipe.models.self_check import TOLERANCE, create_synthetic_images
from dnnpipe.utils.logging import logger

_TRIAL_SEED = 0
_TRIAL_IMAGE_COUNT = 3
_TRIAL_BATCH_SIZES = (1, _TRIAL_IMAGE_COUNT)
_DEFAULT_THRESHOLD = 0.5


def import_external_model(
    model: ir.Model,
    *,
    name: str,
    architecture: str,
    preprocessing: Preprocessing,
    labels: list[str] | None,
    head: Head | None,
) -> ExportedGraph:
    """Import a canonical graph. That graph, with only outputs added, is the reference.

    Args:
        model: The result of `canonicalize_model`. It is modified.
        name: The source, for messages.
        architecture: The name to record in the metadata.
        preprocessing: What the graph expects of its input.
        labels: The class names, if they are known.
        head: The function to apply to logits, if it is known.
    """
    resize_config = preprocessing.resize_config
    validate_graph_input(model.graph, preprocessing, name)
    AdaptInputPass(resize_config)(model)
    batch_size = get_shape(model.graph.inputs[0])[0] or 1
    trial_images = create_synthetic_images(_TRIAL_SEED, resize_config.shape, _TRIAL_IMAGE_COUNT)
    trial_batch = np.resize(trial_images, (batch_size, *resize_config.shape))

    actual_head, class_count = add_model_outputs(
        model,
        preprocessing.create_network_input(trial_batch),
        name,
        label_count=len(labels) if labels else None,
        default_head=head or "softmax",
    )
    if head not in (None, actual_head) and class_count > 2:
        raise InvalidArgumentError(
            "head", f"{name} ends in a {actual_head} of its own, not a {head}"
        )
    labels = _resolve_labels(labels, class_count, name)
    compute_reference = _create_reference(model, preprocessing, batch_size)
    precision = _detect_precision(model.graph)

    final_passes = [
        *SIMPLIFY_PASSES,
        AddPreprocessingPass(preprocessing.mean, preprocessing.std, rgb=preprocessing.rgb),
    ]
    expected = compute_reference(trial_images)
    has_dynamic_batch = False
    # A batch size can be built into a graph, even one that declares it dynamic.
    with suppress(ExportError, ValueError):
        final_model = run_passes(model.clone(), [MakeBatchDynamicPass(), *final_passes])
        outputs = (compute_outputs(final_model, trial_images, size) for size in _TRIAL_BATCH_SIZES)
        errors = (output.measure_error(expected, actual_head) for output in outputs)
        has_dynamic_batch = all(error <= TOLERANCE[precision] for error in errors)
    if not has_dynamic_batch:
        if batch_size > 1:
            logger.warning(
                f"the network takes only batches of {batch_size}, so it computes each image "
                f"{batch_size} times"
            )
        batch_passes = [RepeatSingleImagePass(), SetBatchSizePass(1)]
        final_model = run_passes(model.clone(), [*batch_passes, *final_passes])

    metadata = BaseMetadata(
        architecture=architecture,
        head=actual_head,
        labels=tuple(labels),
        input=resize_config,
        thresholds=(_DEFAULT_THRESHOLD,) * class_count if actual_head == "sigmoid" else None,
        batch=None if has_dynamic_batch else 1,
        precision=precision,
    )
    return ExportedGraph(name, metadata, final_model, compute_reference, REFERENCE_RUNTIME_NAME)


def _resolve_labels(labels: list[str] | None, class_count: int, name: str) -> list[str]:
    if labels is None:
        logger.warning(f"{name} names no classes, so they are numbered; name them with `labels`")
        return [str(index) for index in range(class_count)]
    if len(labels) != class_count:
        message = (
            f"{name} has {class_count} classes, but there are {len(labels)} labels; give `labels` "
            f"a file with one name on each line, in the order of the outputs"
        )
        if len(labels) == 1:
            message += ". A single output is the second of two classes"
        raise InvalidArgumentError("labels", message)
    return labels


def _create_reference(
    model: ir.Model, preprocessing: Preprocessing, batch_size: int
) -> Callable[[ImageArray], NetworkOutputs]:
    """A function that runs `model` at its own batch size, with the preprocessing in NumPy."""
    session = ReferenceSession(model, REQUIRED_OUTPUTS)

    def compute_reference(images: ImageArray) -> NetworkOutputs:
        batch_count = math.ceil(len(images) / batch_size)
        # np.resize fills the last batch by repeating images.
        batches = np.resize(images, (batch_count, batch_size, *preprocessing.resize_config.shape))
        outputs = concatenate_outputs(
            session.run(preprocessing.create_network_input(batch)) for batch in batches
        )
        return outputs.select_rows(slice(len(images)))

    return compute_reference


def _detect_precision(graph: ir.Graph) -> FilePrecision:
    is_quantized = any("Quantize" in node.op_type or "QLinear" in node.op_type for node in graph)
    return "int8" if is_quantized else "fp32"

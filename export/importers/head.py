"""Finding the logits and the features of an external graph, by running it on a trial batch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dnnpipe.errors import InvalidArgumentError, ModelFileError
from dnnpipe.export.ir_utils import (
    WEIGHTED_OPERATORS,
    find_runtime_nodes,
    get_input,
    get_name,
    get_value,
)
from dnnpipe.export.passes.interface import (
    RECOVERED_LOGITS_NAME,
    AddOutputsPass,
    RecoverLogitsPass,
    ValueSpec,
)
from dnnpipe.export.passes.naming import EXTERNAL_PREFIX
from dnnpipe.export.reference_runtime import ReferenceSession
from dnnpipe.models.outputs import FloatArray, Head, compute_probabilities
from dnnpipe.utils.logging import logger

_VALUE_PRESERVING_OPERATORS = (
    "Cast",
    "DequantizeLinear",
    "Dropout",
    "Flatten",
    "Identity",
    "QuantizeLinear",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
)
# What may lie between the classifier layer and the logits.
_LOGIT_ADJUSTING_OPERATORS = (*_VALUE_PRESERVING_OPERATORS, "Add", "Div", "Mul", "LogSoftmax")
_POOLING_OPERATORS = ("GlobalAveragePool", "ReduceMean")
_RANKING_OPERATORS = frozenset({"TopK", "ArgMax"})
_NORMALIZING_OPERATORS = frozenset({"Softmax", "Sigmoid", "LogSoftmax"})
_HEAD_BY_OPERATOR: dict[str, Head] = {"Softmax": "softmax", "Sigmoid": "sigmoid"}

# INT8 outputs have steps of 1/255.
_PROBABILITY_TOLERANCE = 0.01
_PROBABILITY_SUM_TOLERANCE = 1e-4
_LOG_PROBABILITY_SUM_TOLERANCE = 1e-3


class ClassifierHead(NamedTuple):
    head: Head
    class_count: int


class _LogitSource(NamedTuple):
    name: str
    head: Head | None
    """The function that makes the graph's own scores of the logits, if it applies one."""
    is_probabilities: bool = False
    """Whether the value holds that function's result, from which logits must be recovered."""


def add_model_outputs(
    model: ir.Model, blob: FloatArray, model_name: str, label_count: int | None, default_head: Head
) -> ClassifierHead:
    """Replace the outputs of `model` with those of a model file.

    Args:
        model: A canonical graph.
        blob: A batch to run it on.
        model_name: The source, for messages.
        label_count: The number of class names, if any were given.
        default_head: The head for a graph that outputs logits.
    """
    output_name, scores = _find_scores(model, blob, model_name, label_count)
    source = _find_logits(model, blob, model_name, output_name, scores)
    head = source.head or default_head
    logits_name = source.name
    if source.is_probabilities:
        RecoverLogitsPass(source.name, head)(model)
        logits_name = RECOVERED_LOGITS_NAME

    score_count = scores.shape[1]
    if score_count == 1:
        if head != "sigmoid" and label_count != 2:
            raise InvalidArgumentError(
                "labels",
                f"{model_name} outputs one number for an image. If that is the logit of the second "
                f"of two classes, name both with `labels`",
            )
        head = "softmax"
    features, feature_map = _find_features(model, blob, logits_name)
    AddOutputsPass(ValueSpec(logits_name, (score_count,)), head, features, feature_map)(model)
    return ClassifierHead(head, class_count=2 if score_count == 1 else score_count)


def _find_scores(
    model: ir.Model, blob: FloatArray, model_name: str, label_count: int | None
) -> tuple[str, FloatArray]:
    """The name and the rows of the one output that has a score for each class."""
    names = [get_name(output) for output in model.graph.outputs]
    arrays = map(np.asarray, ReferenceSession(model, names).run(blob))
    outputs = dict(zip(names, arrays, strict=True))
    candidates = {
        name: output.reshape(len(blob), -1)
        for name, output in outputs.items()
        if _is_vector_per_image(output, len(blob))
        and (len(names) == 1 or "aux" not in name.lower())
    }
    # The first criterion that selects exactly one output decides.
    selections = [
        list(candidates),
        [name for name, rows in candidates.items() if rows.shape[1] == label_count],
        [name for name in candidates if "prob" in name.lower()],
        [name for name in candidates if "logit" in name.lower()],
    ]
    for selection in selections:
        if len(selection) == 1:
            name = selection[0]
            if len(names) > 1:
                original_name = name.removeprefix(EXTERNAL_PREFIX)
                logger.info(f"taking the scores from the output '{original_name}'")
            return name, candidates[name]
    descriptions = ", ".join(
        f"{name.removeprefix(EXTERNAL_PREFIX)} {list(output.shape)}"
        for name, output in outputs.items()
    )
    raise ModelFileError(
        f"expected {model_name} to be a classifier, with one output of a score for each class; "
        f"it outputs {descriptions}"
    )


def _is_vector_per_image(output: FloatArray, batch_size: int) -> bool:
    shape = output.shape
    if batch_size > 1:  # A single image may have lost its batch axis.
        if shape[:1] != (batch_size,):
            return False
        shape = shape[1:]
    return output.dtype == np.float32 and sum(size > 1 for size in shape) <= 1


def _find_logits(
    model: ir.Model, blob: FloatArray, model_name: str, output_name: str, scores: FloatArray
) -> _LogitSource:
    output = get_value(model.graph, output_name)
    producers = _walk_upstream(model.graph, output)
    last_node = next(
        (node for node in producers if node.op_type not in _VALUE_PRESERVING_OPERATORS), None
    )
    if last_node and (head := _HEAD_BY_OPERATOR.get(last_node.op_type)):
        logits_name = get_name(get_input(last_node))
        logits = ReferenceSession(model, [logits_name]).run(blob)[0].reshape(scores.shape)
        if np.allclose(compute_probabilities(logits, head), scores, atol=_PROBABILITY_TOLERANCE):
            return _LogitSource(logits_name, head)

    final_operators = _find_final_operators(model.graph, output)
    if final_operators.isdisjoint(_RANKING_OPERATORS):
        if scores.max() <= 0 and _sums_to_one(np.exp(scores), _LOG_PROBABILITY_SUM_TOLERANCE):
            return _LogitSource(output_name, "softmax")
        is_unit_range = scores.min() >= 0 and scores.max() <= 1
        is_multiclass = scores.shape[1] > 1
        # Probabilities that were computed another way, such as the mean of an ensemble.
        if is_unit_range and is_multiclass and _sums_to_one(scores, _PROBABILITY_SUM_TOLERANCE):
            return _LogitSource(output_name, "softmax", is_probabilities=True)
        if final_operators.isdisjoint(_NORMALIZING_OPERATORS):
            return _LogitSource(output_name, head=None)
        if is_unit_range:
            return _LogitSource(output_name, "sigmoid", is_probabilities=True)
    operator_names = ", ".join(sorted(final_operators.difference(_VALUE_PRESERVING_OPERATORS)))
    raise ModelFileError(
        f"{model_name} outputs neither logits nor a probability for each class: it ends in "
        f"{operator_names}. Export it again without those steps"
    )


def _sums_to_one(rows: FloatArray, tolerance: float) -> bool:
    return np.allclose(rows.sum(1), 1, atol=tolerance)


def _find_final_operators(graph: ir.Graph, output: ir.Value) -> set[str]:
    """The operators between the last weighted layers and `output`."""
    reached_values: set[ir.Value | None] = {output}
    operators = set()
    for node in reversed(find_runtime_nodes(graph)):
        # By substring, to include QLinearConv, QGemm and the like.
        is_weighted = any(operator in node.op_type for operator in WEIGHTED_OPERATORS)
        if is_weighted or reached_values.isdisjoint(node.outputs):
            continue
        # x * Sigmoid(x) is an activation, and gives no probability.
        if not (node.op_type == "Sigmoid" and node.inputs[0] in reached_values):
            operators.add(node.op_type)
        reached_values.update(node.inputs)
    return operators


def _find_features(
    model: ir.Model, blob: FloatArray, logits_name: str
) -> tuple[ValueSpec, ValueSpec | None]:
    """The features, and the feature map that is pooled before them, if there is one."""
    graph = model.graph
    features = _find_classifier_input(graph, get_value(graph, logits_name))
    producers = _walk_upstream(graph, features)
    pooling = next((node for node in producers if node.op_type in _POOLING_OPERATORS), None)
    values = [features]
    if pooling and not get_input(pooling).is_graph_input():
        values += [get_input(pooling), pooling.outputs[0]]
    arrays = ReferenceSession(model, [get_name(value) for value in values]).run(blob)

    features_spec = ValueSpec(get_name(features), (arrays[0].size // len(blob),))
    if len(values) > 1:
        _, feature_map, pooled = arrays
        if feature_map.ndim == 4 and pooled.size == len(blob) * feature_map.shape[1]:
            return features_spec, ValueSpec(get_name(values[1]), feature_map.shape[1:])
    return features_spec, None


def _find_classifier_input(graph: ir.Graph, logits: ir.Value) -> ir.Value:
    """The input of the classifier layer. Where there is no such layer, `logits` itself."""
    for node in _walk_upstream(graph, logits):
        if node.op_type in WEIGHTED_OPERATORS:
            return get_input(node)
        if node.op_type not in _LOGIT_ADJUSTING_OPERATORS:
            break
    return logits


def _walk_upstream(graph: ir.Graph, value: ir.Value) -> Iterator[ir.Node]:
    """The runtime nodes before `value`, latest first, back to the node where branches merge."""
    producers: dict[ir.Value | None, ir.Node] = {
        output: node for node in find_runtime_nodes(graph) for output in node.outputs
    }
    node = producers.get(value)
    while node is not None:
        yield node
        predecessors = [producers[operand] for operand in node.inputs if operand in producers]
        node = predecessors[0] if len(predecessors) == 1 else None

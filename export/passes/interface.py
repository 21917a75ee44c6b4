"""Passes that give an external graph the input and the outputs of a model file."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.export.ir_utils import get_name, get_shape, get_value
from dnnpipe.export.passes.base import (
    GraphPass,
    add_initializer,
    append_node,
    create_node,
    replace_graph_input,
)
from dnnpipe.export.passes.batch import DYNAMIC_BATCH
from dnnpipe.models.outputs import FEATURE_MAP, FEATURES, LOGITS, PROBABILITIES, Head

RECOVERED_LOGITS_NAME = "head/Log"

# How far probabilities are clipped from 0 and 1, so that their logits are finite.
_CLIP_MARGINS: dict[Head, float] = {"softmax": 1e-30, "sigmoid": 1e-4}
_HEAD_OPERATORS: dict[Head, str] = {"softmax": "Softmax", "sigmoid": "Sigmoid"}


class AdaptInputPass(GraphPass):
    """Make the graph input float32 N x C x H x W, and prepend nodes that restore its old form.

    The old input may be of another type, and flattened, N x H x W or N x H x W x C.
    """

    def __init__(self, resize_config: ResizeConfig):
        self.resize_config = resize_config

    def rewrite(self, graph: ir.Graph) -> bool:
        height, width, channels = self.resize_config.shape
        old_input = graph.inputs[0]
        old_shape = get_shape(old_input)
        assert old_input.dtype is not None
        if old_input.dtype != ir.DataType.FLOAT:
            _prepend_adapter(graph, "Cast", to=old_input.dtype.value)
        if len(old_shape) == 2:
            _prepend_adapter(graph, "Flatten")
        elif len(old_shape) == 3:
            gray_shape = np.array([-1, height, width], np.int64)
            shape_name = f"{graph.inputs[0].name}/shape"
            _prepend_adapter(graph, "Reshape", add_initializer(graph, shape_name, gray_shape))
        elif is_channels_last(old_shape):
            _prepend_adapter(graph, "Transpose", perm=[0, 2, 3, 1])
        _declare_float_tensor(graph.inputs[0], old_shape[0], (channels, height, width))
        return True


def is_channels_last(shape: list[int | None]) -> bool:
    return shape[3] in (1, 3) and shape[1] not in (1, 3)


def _prepend_adapter(graph: ir.Graph, op_type: str, *operands: ir.Value, **attributes: Any) -> None:
    old_name = get_name(graph.inputs[0])
    new_input = ir.val(f"{old_name}/{op_type}")
    adapter = create_node(op_type, [new_input, *operands], old_name, **attributes)
    replace_graph_input(graph, new_input, adapter)


class RecoverLogitsPass(GraphPass):
    """Append nodes that invert `head` on a value of probabilities, as `RECOVERED_LOGITS_NAME`."""

    def __init__(self, probabilities_name: str, head: Head):
        self.probabilities_name = probabilities_name
        self.head = head

    def rewrite(self, graph: ir.Graph) -> bool:
        margin = _CLIP_MARGINS[self.head]
        minimum = add_initializer(graph, "head/least", np.float32(margin))
        maximum = add_initializer(graph, "head/most", np.float32(1 - margin))
        probabilities = get_value(graph, self.probabilities_name)
        odds = _append_head_node(graph, "Clip", probabilities, minimum, maximum)
        if self.head == "sigmoid":
            one = add_initializer(graph, "head/one", np.float32(1))
            complement = _append_head_node(graph, "Sub", one, odds)
            odds = _append_head_node(graph, "Div", odds, complement)
        graph.append(create_node("Log", [odds], RECOVERED_LOGITS_NAME))
        return True


class ValueSpec(NamedTuple):
    """A value of the graph, and its shape for one image."""

    name: str
    shape: tuple[int, ...]


class AddOutputsPass(GraphPass):
    """Replace the graph outputs with `probabilities`, `logits`, `features` and `feature_map`.

    Args:
        logits: The value to reshape to `logits`. A single logit z becomes the pair (0, z).
        head: The function that makes `probabilities` of `logits`.
        features: The value to reshape to `features`.
        feature_map: The value to rename to `feature_map`, if the network has one.
    """

    def __init__(
        self, logits: ValueSpec, head: Head, features: ValueSpec, feature_map: ValueSpec | None
    ):
        self.logits = logits
        self.head = head
        self.features = features
        self.feature_map = feature_map

    def rewrite(self, graph: ir.Graph) -> bool:
        score_shape = self.logits.shape
        rows = _append_reshape(graph, self.logits, "head/rows")
        if score_shape == (1,):
            second_class = add_initializer(graph, "head/second", np.array([[0, 1]], np.float32))
            rows = _append_head_node(graph, "MatMul", rows, second_class)
            score_shape = (2,)
        logits = append_node(graph, create_node("Flatten", [rows], LOGITS))
        activation = create_node(_HEAD_OPERATORS[self.head], [logits], PROBABILITIES)
        probabilities = append_node(graph, activation)
        features = _append_reshape(graph, self.features, FEATURES)

        shapes = {probabilities: score_shape, logits: score_shape, features: self.features.shape}
        if self.feature_map:
            feature_map = get_value(graph, self.feature_map.name)
            feature_map.name = FEATURE_MAP
            shapes[feature_map] = self.feature_map.shape
        batch_size = get_shape(graph.inputs[0])[0]
        for output, shape in shapes.items():
            _declare_float_tensor(output, batch_size, shape)
        graph.outputs[:] = list(shapes)
        return True


def _append_head_node(graph: ir.Graph, op_type: str, *inputs: ir.Value) -> ir.Value:
    return append_node(graph, create_node(op_type, inputs, f"head/{op_type}"))


def _append_reshape(graph: ir.Graph, source: ValueSpec, output_name: str) -> ir.Value:
    """Not a Flatten: after a `squeeze()`, a single image has no batch axis."""
    shape = add_initializer(graph, f"{output_name}/shape", np.array([-1, *source.shape], np.int64))
    reshape = create_node("Reshape", [get_value(graph, source.name), shape], output_name)
    return append_node(graph, reshape)


def _declare_float_tensor(value: ir.Value, batch_size: int | None, shape: tuple[int, ...]) -> None:
    value.type = ir.TensorType(ir.DataType.FLOAT)
    value.shape = ir.Shape([batch_size or DYNAMIC_BATCH, *shape])

"""The pass that moves the mean, the scale and the channel order into the graph."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from dnnpipe.export.ir_utils import get_array, get_attribute, get_input, is_initializer
from dnnpipe.export.passes.base import (
    GraphPass,
    add_initializer,
    create_node,
    replace_graph_input,
)
from dnnpipe.export.passes.cleanup import RemoveDeadCodePass
from dnnpipe.models.metadata import INPUT_NAME

# The image less its mean. Released model files have this name, and `SpaceToDepthStemPass` uses it.
CENTERED_INPUT_NAME = "centred"


class AddPreprocessingPass(GraphPass):
    """Make a graph that takes `(pixel - mean) / std` take BGR from 0 to 255, as `image`.

    `std` and the channel order are folded into the weights of the input's consumers, where they
    cost nothing. If a consumer is not a convolution or a linear layer, a 1 x 1 Conv is added for
    them. The mean stays a Sub: folded, it would also be subtracted from a Conv's zero padding.

    Args:
        mean: One value for each channel, in the graph's own channel order.
        std: Likewise.
        rgb: Whether the graph's own channel order is RGB.
    """

    def __init__(self, mean: Sequence[float], std: Sequence[float], *, rgb: bool):
        self.mean = mean
        self.std = std
        self.channel_order = slice(None, None, -1 if rgb else 1)

    def rewrite(self, graph: ir.Graph) -> bool:
        for node in _find_foldable_consumers(graph) or [self._prepend_identity_conv(graph)]:
            self._scale_weights(graph, node)

        mean = np.array(self.mean, np.float32)[self.channel_order].reshape(1, -1, 1, 1)
        image = _create_input_like(graph.inputs[0], INPUT_NAME)
        operands = [image, add_initializer(graph, "mean", mean)]
        replace_graph_input(graph, image, create_node("Sub", operands, CENTERED_INPUT_NAME))
        RemoveDeadCodePass().rewrite(graph)
        return True

    def _prepend_identity_conv(self, graph: ir.Graph) -> ir.Node:
        identity = np.eye(len(self.mean), dtype=np.float32)[..., None, None]
        new_input = _create_input_like(graph.inputs[0], CENTERED_INPUT_NAME)
        operands = [new_input, add_initializer(graph, "mix", identity)]
        convolution = create_node("Conv", operands, "mixed", kernel_shape=[1, 1])
        replace_graph_input(graph, new_input, convolution)
        return convolution

    def _scale_weights(self, graph: ir.Graph, node: ir.Node) -> None:
        weights = get_array(get_input(node, 1))
        by_channel = weights.reshape(len(weights), len(self.std), -1)
        scaled = (by_channel / np.reshape(self.std, (1, -1, 1)))[:, self.channel_order]
        scaled = scaled.reshape(weights.shape).astype(np.float32)
        node.replace_input_with(1, add_initializer(graph, f"{node.outputs[0].name}/scaled", scaled))


def _create_input_like(value: ir.Value, name: str) -> ir.Value:
    return ir.val(name, type=value.type, shape=value.shape)


def _find_foldable_consumers(graph: ir.Graph) -> list[ir.Node]:
    """The input's consumers, if each has weights of outputs x channels x anything; else none."""
    value = graph.inputs[0]
    consumers = [node for node in value.consumers() if node.op_type != "Shape"]
    is_foldable = _is_ungrouped_conv
    if len(consumers) == 1 and _is_batch_flatten(consumers[0]):
        value = consumers[0].outputs[0]
        if value.is_graph_output():
            return []
        consumers = list(value.consumers())
        is_foldable = _is_linear_layer
    for node in consumers:
        if node.graph is not graph or not is_foldable(node):
            return []
        if value in node.inputs[1:] or not is_initializer(node.inputs[1]):
            return []
    return consumers


def _is_batch_flatten(node: ir.Node) -> bool:
    return node.op_type == "Flatten" and get_attribute(node, "axis", 1) == 1


def _is_ungrouped_conv(node: ir.Node) -> bool:
    return node.op_type == "Conv" and get_attribute(node, "group", 1) == 1


def _is_linear_layer(node: ir.Node) -> bool:
    transpositions = (get_attribute(node, "transA", 0), get_attribute(node, "transB", 0))
    return node.op_type == "Gemm" and transpositions == (0, 1)

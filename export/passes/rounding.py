"""The pass that rounds quantized weights so that their errors cancel on real inputs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from dnnpipe.export.ir_utils import get_array, get_attribute, get_input, get_name
from dnnpipe.export.passes.base import NodePass, add_initializer, set_inputs

DoubleArray = NDArray[np.float64]

# Added to each input's mean square, as a fraction of the average one, against overfitting.
_DAMPING = 0.003


class InputMoments(NamedTuple):
    """Of the inputs that one output of a layer is a weighted sum of.

    The inputs of each of the layer's groups are divided into blocks, which are rounded separately.
    """

    means: DoubleArray
    """Groups x blocks x inputs."""
    products: DoubleArray
    """Groups x blocks x inputs x inputs: the mean product of each pair."""


class CorrectWeightRoundingPass(NodePass):
    """Round each quantized Conv and linear layer with error feedback, and correct its bias.

    The bias correction cancels the mean error that the rounded weights still cause.

    Args:
        float_nodes: For each quantized node's name, that node before quantization.
        input_moments: By node name, for those that `can_correct_rounding`.
    """

    def __init__(
        self, float_nodes: Mapping[str, ir.Node], input_moments: Mapping[str, InputMoments]
    ):
        self.float_nodes = float_nodes
        self.input_moments = input_moments
        # A layer is rounded alike in every graph of a mixed-precision search.
        self._results: dict[str, tuple[NDArray[np.int8], NDArray[np.float32]]] = {}

    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        name = get_name(node)
        dequantizer = get_input(node, 1).producer() if name in self.input_moments else None
        if dequantizer is None:
            return False
        if name not in self._results:
            self._results[name] = self._round_layer(name, dequantizer)
        levels, bias = self._results[name]
        get_input(dequantizer, 0).const_value = ir.Tensor(levels)
        set_inputs(node, [*node.inputs[:2], add_initializer(graph, f"{name}/corrected", bias)])
        return True

    def _round_layer(
        self, name: str, dequantizer: ir.Node
    ) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        float_node = self.float_nodes[name]
        means, products = self.input_moments[name]
        old_levels = get_array(get_input(dequantizer, 0))
        scales = get_array(get_input(dequantizer, 1)).astype(np.float64)
        float_weights = get_array(get_input(float_node, 1)).reshape(len(old_levels), -1)
        # Groups x outputs x blocks x inputs, and then with the outputs last.
        exact_levels = (float_weights / scales[:, None]).reshape(len(means), -1, *means.shape[1:])
        exact_levels = np.moveaxis(exact_levels, 1, -1)

        max_level = int(abs(old_levels.astype(int)).max())
        levels = round_with_error_feedback(exact_levels, products, max_level)
        bias = np.einsum("gbio,gbi->go", exact_levels - levels, means).ravel() * scales
        if len(float_node.inputs) > 2:
            bias = bias + get_array(get_input(float_node, 2))
        levels = np.moveaxis(levels, -1, 1).reshape(old_levels.shape)
        return levels.astype(np.int8, "C"), bias.astype(np.float32)


def can_correct_rounding(node: ir.Node) -> bool:
    """Whether it is a 2D Conv, or a linear layer with a row of weights for each output."""
    if node.op_type == "Conv":
        return get_array(get_input(node, 1)).ndim == 4
    multipliers = (get_attribute(node, "alpha", 1), get_attribute(node, "beta", 1))
    transpositions = (get_attribute(node, "transA", 0), get_attribute(node, "transB", 0))
    return node.op_type == "Gemm" and multipliers == (1, 1) and transpositions == (0, 1)


def round_with_error_feedback(
    exact_levels: DoubleArray, products: DoubleArray, max_level: int
) -> DoubleArray:
    """Round ... x inputs x outputs, one input at a time. This is the method of GPTQ.

    The weights that are not rounded yet make up for each error, as far as their inputs correlate
    with that one's. No magnitude exceeds `max_level`.
    """
    input_count = products.shape[-1]
    mean_squares = np.trace(products, axis1=-2, axis2=-1)[..., None, None] / input_count
    normalized = products / np.maximum(mean_squares, np.finfo(np.float64).tiny)
    factors = np.linalg.cholesky(np.linalg.inv(normalized + _DAMPING * np.eye(input_count)))
    levels = np.zeros(exact_levels.shape)
    errors = np.zeros(exact_levels.shape)
    for index in range(input_count):
        row = slice(index, index + 1)
        targets = exact_levels[..., row, :] - factors[..., row, :index] @ errors[..., :index, :]
        levels[..., row, :] = np.round(targets).clip(-max_level, max_level)
        errors[..., row, :] = (targets - levels[..., row, :]) / factors[..., row, row]
    return levels

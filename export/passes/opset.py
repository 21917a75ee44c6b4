"""Passes that convert a graph to another opset."""

import math
from itertools import count

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir

from dnnpipe.errors import ExportError, summarize_error
from dnnpipe.export.ir_utils import get_attribute, get_input, get_name, serialize_model
from dnnpipe.export.passes.base import (
    GraphPass,
    NodePass,
    add_initializer,
    create_node,
    insert_node_before,
    replace_node,
    run_passes,
)
from dnnpipe.export.passes.cleanup import RemoveDeadCodePass

_GELU_TANH_CUBIC_COEFFICIENT = 0.044715
_GELU_CONSTANTS = {
    "half": 0.5,
    "one": 1,
    "sqrt_2": math.sqrt(2),
    "linear_coefficient": math.sqrt(8 / math.pi),
    "cubic_coefficient": math.sqrt(8 / math.pi) * _GELU_TANH_CUBIC_COEFFICIENT,
}


class UpgradeOpsetPass(ir.passes.FunctionalPass):
    """Convert a graph of an opset below `min_opset` to `min_opset`, with ONNX's converter."""

    def __init__(self, min_opset: int):
        self.min_opset = min_opset

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if get_opset(model) >= self.min_opset:
            return ir.passes.PassResult(model.clone(), modified=False)
        # With the file's own value_info, which the converter reads.
        proto = ir.serde.serialize_model(model)
        proto = onnx.version_converter.convert_version(proto, self.min_opset)
        return ir.passes.PassResult(ir.serde.deserialize_model(proto), modified=True)


class DowngradeOpsetPass(ir.passes.FunctionalPass):
    """Convert a graph of an opset above `max_opset` to `max_opset`, with ONNX's converter.

    It raises `ExportError` if an operator has no form in `max_opset`.
    """

    def __init__(self, max_opset: int):
        self.max_opset = max_opset

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model = model.clone()
        opset = get_opset(model)
        if opset <= self.max_opset:
            return ir.passes.PassResult(model, modified=False)
        run_passes(model, [DecomposeGeluPass(), RemoveDefaultNoopAttributePass()])
        try:
            proto = onnx.version_converter.convert_version(serialize_model(model), self.max_opset)
            onnx.checker.check_model(proto)
        except Exception as error:  # The converter raises whatever its C++ code threw.
            cause = summarize_error(str(error).rpartition("failed: ")[2])
            raise ExportError(
                f"cannot convert the graph from opset {opset} to {self.max_opset}: {cause}. Export "
                f"it again with opset_version={self.max_opset}; in PyTorch, also with dynamo=False"
            ) from error
        return ir.passes.PassResult(ir.serde.deserialize_model(proto), modified=True)


def get_opset(model: ir.Model) -> int:
    opsets = model.opset_imports
    return opsets[""] if "" in opsets else opsets["ai.onnx"]


class RemoveDefaultNoopAttributePass(NodePass):
    """Remove the attribute `noop_with_empty_axes` where it has its default value.

    The reductions of older opsets lack it, and before onnx 1.24 the converter keeps it.
    """

    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        if get_attribute(node, "noop_with_empty_axes") != 0:
            return False
        del node.attributes["noop_with_empty_axes"]
        return True


class DecomposeGeluPass(GraphPass):
    """Replace each Gelu with elementwise nodes.

    Gelu is new in opset 20, and ONNX's converter has no older form for it.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        matches = [node for node in graph if node.op_type == "Gelu"]
        if not matches:
            return False
        constants = {
            name: add_initializer(graph, f"gelu/{name}", np.float32(value))
            for name, value in _GELU_CONSTANTS.items()
        }
        for node in matches:
            self._decompose_node(graph, node, constants)
        RemoveDeadCodePass().rewrite(graph)
        return True

    @staticmethod
    def _decompose_node(graph: ir.Graph, node: ir.Node, constants: dict[str, ir.Value]) -> None:
        operand = get_input(node)
        output_name = get_name(node.outputs[0])
        indices = count()

        def add_node(op_type: str, *inputs: ir.Value) -> ir.Value:
            new_node = create_node(op_type, inputs, f"{output_name}/{next(indices)}")
            return insert_node_before(node, new_node)

        if get_attribute(node, "approximate") == "tanh":
            # With (1 + tanh(z)) / 2 as sigmoid(2z): OpenCV 5.1 can crash on fusing the tanh form.
            square = add_node("Mul", operand, operand)
            scaled_square = add_node("Mul", square, constants["cubic_coefficient"])
            slope = add_node("Add", scaled_square, constants["linear_coefficient"])
            gate = add_node("Sigmoid", add_node("Mul", operand, slope))
            factors = [operand, gate]
        else:
            gate = add_node("Erf", add_node("Div", operand, constants["sqrt_2"]))
            product = add_node("Mul", operand, add_node("Add", gate, constants["one"]))
            factors = [product, constants["half"]]
        replace_node(graph, node, create_node("Mul", factors, output_name))

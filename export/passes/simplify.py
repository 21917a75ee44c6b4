"""Passes that precompute whatever does not depend on the image.

OpenCV's importers are weakest at arithmetic on shapes and weights, such as the padding of a
TensorFlow port or the weight standardization of an NFNet.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from dnnpipe.export.ir_utils import (
    WEIGHTED_OPERATORS,
    find_runtime_nodes,
    get_array,
    get_attribute,
    get_input,
    get_name,
    get_shape,
    get_tensor,
    is_initializer,
)
from dnnpipe.export.passes.base import (
    GraphPass,
    NodePass,
    add_initializer,
    create_node,
    remove_node,
    replace_value,
    set_inputs,
)
from dnnpipe.export.passes.cleanup import RemoveDeadCodePass
from dnnpipe.export.reference_runtime import ReferenceSession

_PROBE_BATCH_SIZES = (2, 3)


class LiftConstantsPass(NodePass):
    """Replace each Constant node that holds a tensor with an initializer.

    Unlike onnx-ir's `LiftConstantsToInitializersPass`, it leaves subgraphs as they are.
    """

    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        if node.op_type != "Constant" or "value" not in node.attributes:
            return False
        output = node.outputs[0]
        initializer = ir.val(output.name, const_value=node.attributes["value"].as_tensor())
        graph.register_initializer(initializer)
        replace_value(output, initializer)
        remove_node(graph, node)
        return True


class RemoveNoOpsPass(NodePass):
    """Remove each Identity, Dropout and LeakyRelu(alpha=1) that produces no graph output."""

    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        is_linear_relu = node.op_type == "LeakyRelu" and get_attribute(node, "alpha") == 1
        if not (is_linear_relu or node.op_type in ("Identity", "Dropout")):
            return False
        is_mask_used = any(mask.uses() for mask in node.outputs[1:])
        if is_mask_used or any(output.is_graph_output() for output in node.outputs):
            return False
        replace_value(node.outputs[0], get_input(node))
        remove_node(graph, node)
        return True


class FoldConstantsPass(ir.passes.InPlacePass):
    """Replace with an initializer each input that depends only on initializers and shapes.

    The graph is evaluated at two batch sizes, and a value is folded if it is the same at both.
    A Reshape whose output varies in only one dimension gets a constant shape, with -1 there.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        runtime_nodes = find_runtime_nodes(graph)
        foldable_values = _find_foldable_values(runtime_nodes)
        if not foldable_values:
            return ir.passes.PassResult(model, modified=False)
        reshapes = {
            f"{node.outputs[0].name}/shape": node
            for node in runtime_nodes
            if node.op_type == "Reshape" and node.inputs[1] in foldable_values
        }
        values_by_name = {get_name(value): value for value in foldable_values}
        names = sorted(values_by_name)
        first_results, last_results = _evaluate_values(model, names, reshapes)

        for name, reshape in reshapes.items():
            is_static = first_results[name] == last_results[name]
            if np.count_nonzero(~is_static) <= 1:
                shape = np.where(is_static, first_results[name], -1)
                reshape.replace_input_with(1, add_initializer(graph, name, shape))

        initializers: dict[ir.Value | None, ir.Value] = {
            values_by_name[name]: add_initializer(graph, f"{name}/fixed", first_results[name])
            for name in names
            if np.array_equal(first_results[name], last_results[name])
        }
        for node in runtime_nodes:
            set_inputs(node, [initializers.get(value, value) for value in node.inputs])
        return ir.passes.PassResult(model, modified=bool(initializers or reshapes))


def _find_foldable_values(runtime_nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """The inputs of `runtime_nodes` that other nodes compute."""
    runtime_node_set = set(runtime_nodes)
    foldable_values = set()
    for node in runtime_nodes:
        for value in filter(None, node.inputs):
            producer = value.producer()
            if producer is None or producer in runtime_node_set:
                continue
            # Quantized weights must stay quantized. Biases need not.
            if producer.op_type != "DequantizeLinear" or _is_quantized_bias(get_input(producer)):
                foldable_values.add(value)
    return foldable_values


def _is_quantized_bias(value: ir.Value) -> bool:
    return value.is_initializer() and get_tensor(value).dtype == ir.DataType.INT32


def _evaluate_values(
    model: ir.Model, value_names: Sequence[str], reshapes: dict[str, ir.Node]
) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[Any]]]:
    """Those values and the output shapes of `reshapes`, by name, at two batch sizes."""
    probe = model.clone()
    probe_values = ir.convenience.create_value_mapping(probe.graph, include_subgraphs=False)
    for name, reshape in reshapes.items():
        reshaped = probe_values[get_name(reshape.outputs[0])]
        probe.graph.append(create_node("Shape", [reshaped], name))
    output_names = [*value_names, *reshapes]
    session = ReferenceSession(probe, output_names)

    fixed_batch_size, *image_shape = get_shape(model.graph.inputs[0])
    results = []
    for batch_size in [fixed_batch_size] if fixed_batch_size else _PROBE_BATCH_SIZES:
        blob = np.zeros([batch_size, *filter(None, image_shape)], np.float32)
        results.append(dict(zip(output_names, session.run(blob), strict=True)))
    return results[0], results[-1]


class FoldScalarMultipliersPass(GraphPass):
    """Fold a Mul by a scalar initializer into the Conv, Gemm or MatMul that it alone consumes.

    The calibration temperature is such a scalar.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        matches = [(node, producer) for node in graph if (producer := self._match_node(node))]
        for multiplication, producer in matches:
            multiplier = get_array(get_input(multiplication, 1))
            product = multiplication.outputs[0]
            for index in range(1, len(producer.inputs)):
                scaled = get_array(get_input(producer, index)) * multiplier
                initializer = add_initializer(graph, f"{product.name}/{index}", scaled)
                producer.replace_input_with(index, initializer)
            producer.outputs[0].name = product.name
            replace_value(product, producer.outputs[0])
            remove_node(graph, multiplication)
        return bool(matches)

    @staticmethod
    def _match_node(node: ir.Node) -> ir.Node | None:
        """The node that `node` can be folded into, if there is one."""
        if node.op_type != "Mul":
            return None
        operand = get_input(node, 0)
        multiplier = get_input(node, 1)
        producer = operand.producer()
        if producer is None or producer.op_type not in WEIGHTED_OPERATORS:
            return None
        if not all(map(is_initializer, [*producer.inputs[1:], multiplier])):
            return None
        is_scalar = get_tensor(multiplier).shape.numpy() in ((), (1,))
        is_only_consumer = len(operand.uses()) == 1 and not operand.is_graph_output()
        return producer if is_scalar and is_only_consumer else None


SIMPLIFY_PASSES = (
    LiftConstantsPass(),
    RemoveNoOpsPass(),
    FoldConstantsPass(),
    FoldScalarMultipliersPass(),
    RemoveDeadCodePass(),
)

"""Passes that keep what a graph computes, and each avoid one defect of OpenCV."""

import numpy as np
import onnx_ir as ir

from dnnpipe.export.ir_utils import get_attribute, get_input, get_name, get_tensor
from dnnpipe.export.passes.base import (
    GraphPass,
    NodePass,
    add_initializer,
    append_node,
    create_node,
    insert_node_before,
    replace_node,
    replace_value,
)
from dnnpipe.export.passes.stem import STEM_PASSES

DUPLICATE_OUTPUT_NAME = "probabilities_again"

_DEFAULT_HARD_SIGMOID_BETA = 0.5
_PYTORCH_HARD_SIGMOID_ALPHA = 1 / 6
_ATTRIBUTE_DECIMALS = 6
_FLOAT_ONLY_OPERATORS = (
    "Add",
    "Div",
    "LeakyRelu",
    "Max",
    "Mean",
    "Min",
    "Mul",
    "Pow",
    "Sub",
    "Sum",
)


class RemoveDefaultHardSigmoidBetaPass(NodePass):
    """Remove the attribute `beta` from each HardSigmoid where it has its default value.

    OpenCV fuses `x * HardSigmoid(y)` into HardSwish without checking that y is x, but only if
    `beta` is explicit. That miscomputes the squeeze-and-excitation gates of a stock MobileNetV3.
    """

    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        if node.op_type != "HardSigmoid":
            return False
        if get_attribute(node, "beta") != _DEFAULT_HARD_SIGMOID_BETA:
            return False
        del node.attributes["beta"]
        return True


class DecomposeHardSigmoidPass(GraphPass):
    """Replace each HardSigmoid that has PyTorch's attributes with `Clip(x + 3, 0, 6) * (1 / 6)`.

    The MYRIAD plugin has no HardSigmoid. OpenCV 5.1 fuses one into the preceding Conv, finds no
    CUDA kernel for the pair, and runs the whole graph on the CPU. It fuses the decomposed form
    too, at no cost, and has a kernel for that.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        matches = [node for node in graph if self._is_match(node)]
        if not matches:
            return False
        three = add_initializer(graph, "three", np.float32(3))
        zero = add_initializer(graph, "zero", np.float32(0))
        six = add_initializer(graph, "six", np.float32(6))
        sixth = add_initializer(graph, "sixth", np.float32(1 / 6))
        for node in matches:
            output_name = get_name(node.outputs[0])
            shifted_name = f"{output_name}/shifted"
            clipped_name = f"{output_name}/clipped"
            shift = create_node("Add", [node.inputs[0], three], shifted_name, shifted_name)
            clip = create_node("Clip", [shift.outputs[0], zero, six], clipped_name, clipped_name)
            scale = create_node("Mul", [clip.outputs[0], sixth], output_name, get_name(node))
            node.prepend([shift, clip])
            replace_node(graph, node, scale)
        return True

    @staticmethod
    def _is_match(node: ir.Node) -> bool:
        if node.op_type != "HardSigmoid" or list(node.attributes) != ["alpha"]:
            return False
        alpha = round(node.attributes["alpha"].as_float(), _ATTRIBUTE_DECIMALS)
        return alpha == round(_PYTORCH_HARD_SIGMOID_ALPHA, _ATTRIBUTE_DECIMALS)


class PreventActivationFusionPass(NodePass):
    """Insert LeakyRelu(alpha=1) after each Conv that HardSwish or GELU consumes.

    OpenCV 5.1 has no CUDA kernel for a Conv fused with either, and would run the whole graph on
    the CPU. A Conv absorbs only one activation, so it is given one that changes nothing.
    """

    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        if node.op_type != "Conv":
            return False
        output = node.outputs[0]
        if not any(index == 0 and self._is_unsupported(user) for user, index in output.uses()):
            return False
        output_name = get_name(output)
        output.name = f"{output_name}/same"
        activation = create_node("LeakyRelu", [None], output_name, output.name, alpha=1.0)
        node.append(activation)
        replace_value(output, activation.outputs[0])
        activation.replace_input_with(0, output)
        return True

    @staticmethod
    def _is_unsupported(consumer: ir.Node) -> bool:
        if consumer.op_type == "Div":
            # GELU is traced as x * (1 + Erf(x / sqrt 2)) / 2.
            return any(successor.op_type == "Erf" for successor in consumer.successors())
        return consumer.op_type == "HardSwish"


class AddKernelShapePass(NodePass):
    """Give the attribute `kernel_shape` to each Conv whose weights are an initializer.

    OpenCV 4.12 requires it, and PyTorch's torch.export-based exporter omits it.
    """

    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        if node.op_type != "Conv" or "kernel_shape" in node.attributes:
            return False
        weights = get_input(node, 1)
        if not weights.is_initializer():
            return False
        node.attributes.add(ir.AttrInt64s("kernel_shape", get_tensor(weights).shape.numpy()[2:]))
        return True


class DecomposeFp16GemmPass(GraphPass):
    """Replace each Gemm whose weights are cast from FP16 with a MatMul and an Add.

    OpenCV 5.1 runs a Gemm on CUDA only if its weights are an initializer, but a MatMul also if they
    become constant by folding. An INT8 graph, which never runs on CUDA, is left as it is.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        if any(node.op_type == "QuantizeLinear" for node in graph):
            return False
        matches = [node for node in graph if self._is_match(node)]
        for node in matches:
            name = get_name(node.outputs[0])
            rows, weights, *bias = filter(None, node.inputs)
            if get_attribute(node, "transB"):
                transpose = create_node("Transpose", [weights], f"{name}/weights", perm=[1, 0])
                weights = insert_node_before(node, transpose)
            result = create_node("MatMul", [rows, weights], f"{name}/product" if bias else name)
            if bias:
                result = create_node("Add", [insert_node_before(node, result), *bias], name)
            replace_node(graph, node, result)
        return bool(matches)

    @staticmethod
    def _is_match(node: ir.Node) -> bool:
        if node.op_type != "Gemm" or get_attribute(node, "transA"):
            return False
        producer = get_input(node, 1).producer()
        is_unscaled = get_attribute(node, "alpha", 1) == get_attribute(node, "beta", 1) == 1
        return is_unscaled and producer is not None and producer.op_type == "Cast"


class PreventInt8FusionPass(GraphPass):
    """Insert a Mul by 1 between a float elementwise node and a QuantizeLinear that consumes it.

    OpenCV 5.1 would fuse the two into an INT8 layer. That layer computes LeakyRelu as Relu, and
    Sub or Div as Add; and its Add and Mul are four times slower than the float ones.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        matches = [node for node in graph if self._is_match(node)]
        if not matches:
            return False
        one = add_initializer(graph, "one", np.float32(1))
        for node in matches:
            barrier = create_node("Mul", [node.inputs[0], one], f"{node.outputs[0].name}/same")
            node.replace_input_with(0, insert_node_before(node, barrier))
        return True

    @staticmethod
    def _is_match(node: ir.Node) -> bool:
        if node.op_type != "QuantizeLinear":
            return False
        producer = get_input(node).producer()
        return producer is not None and producer.op_type in _FLOAT_ONLY_OPERATORS


class DuplicateFirstOutputPass(GraphPass):
    """Repeat the first graph output as the last, so that a plain `forward()` returns it.

    OpenCV 5 returns the first output, and OpenCV 4 the last. The copy is a Flatten because
    Identity has no CUDA kernel in OpenCV 5.1.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        if graph.outputs[-1].name == DUPLICATE_OUTPUT_NAME:
            return False
        first_output = graph.outputs[0]
        flatten = create_node("Flatten", [first_output], DUPLICATE_OUTPUT_NAME, "again")
        duplicate = append_node(graph, flatten)
        duplicate.type = first_output.type
        duplicate.shape = first_output.shape
        graph.outputs.append(duplicate)
        return True


class RemoveDuplicateOutputPass(GraphPass):
    """Remove the graph output that `DuplicateFirstOutputPass` added, to export a file again."""

    def rewrite(self, graph: ir.Graph) -> bool:
        if graph.outputs[-1].name != DUPLICATE_OUTPUT_NAME:
            return False
        graph.outputs.pop()
        return True


# The order matters: DecomposeHardSigmoidPass matches only once `beta` has been removed, and
# PreventInt8FusionPass must see the Mul and LeakyRelu nodes that the passes before it add.
OPENCV_WORKAROUNDS = (
    *STEM_PASSES,
    RemoveDefaultHardSigmoidBetaPass(),
    DecomposeHardSigmoidPass(),
    PreventActivationFusionPass(),
    AddKernelShapePass(),
    DecomposeFp16GemmPass(),
    PreventInt8FusionPass(),
    DuplicateFirstOutputPass(),
)

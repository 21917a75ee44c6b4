"""Passes for the operators of external graphs that OpenCV cannot run, or runs far too slowly."""

import numpy as np
import onnx_ir as ir

from dnnpipe.export.ir_utils import get_array, get_attribute, get_input, get_name, is_initializer
from dnnpipe.export.passes.base import (
    GraphPass,
    NodePass,
    add_initializer,
    append_node,
    create_node,
    insert_node_before,
    replace_node,
    set_inputs,
)
from dnnpipe.export.passes.cleanup import RemoveDeadCodePass

_ML_DOMAIN = "ai.onnx.ml"
_FLOAT_OPERATORS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
_ROUNDING_OPERATORS = ("Clip", "Floor", "Mul", "Round")
_VIEW_OPERATORS = ("Flatten", "Identity", "Reshape", "Squeeze")
_BYTE_TYPES = (ir.DataType.UINT8, ir.DataType.INT8)
# A QLinear node's inputs end with its output's scale and zero point. Only QLinearConv has a ninth
# input after them, its bias.
_MAX_QLINEAR_INPUTS_WITHOUT_BIAS = 8


class RemoveZipMapPass(GraphPass):
    """Make the scores that a ZipMap consumes the only graph output.

    Custom Vision's and Core ML's exports end in a ZipMap.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        zip_map = next((node for node in graph if node.op_type == "ZipMap"), None)
        if zip_map is None:
            return False
        scores = get_input(zip_map)
        scores.type = ir.TensorType(ir.DataType.FLOAT)
        graph.outputs[:] = [scores]
        RemoveDeadCodePass().rewrite(graph)
        if all(node.domain != _ML_DOMAIN for node in graph):
            graph.opset_imports.pop(_ML_DOMAIN, None)
        return True


class DecomposeImageScalerPass(NodePass):
    """Replace ImageScaler, an experimental operator that ONNX dropped, with `x * scale + bias`."""

    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        if node.op_type != "ImageScaler":
            return False
        output_name = get_name(node.outputs[0])
        scale_value = np.float32(get_attribute(node, "scale", 1))
        bias_values = np.array(get_attribute(node, "bias", [0]), np.float32).reshape(1, -1, 1, 1)
        scale = add_initializer(graph, f"{output_name}/scale", scale_value)
        bias = add_initializer(graph, f"{output_name}/bias", bias_values)
        multiplication = create_node("Mul", [node.inputs[0], scale], f"{output_name}/scaled")
        scaled = insert_node_before(node, multiplication)
        replace_node(graph, node, create_node("Add", [scaled, bias], output_name))
        return True


class DequantizeOutputsPass(GraphPass):
    """Replace each 8-bit graph output with its real values.

    The users of a TensorFlow Lite model do that in their own code.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        modified = False
        for index, output in enumerate(list(graph.outputs)):
            producer = output.producer()
            if output.dtype not in _BYTE_TYPES or producer is None:
                continue
            if producer.op_type == "Cast":
                float_output = self._find_probabilities(producer)
            else:
                float_output = self._append_dequantizer(graph, output)
            if float_output is not None:
                float_output.type = ir.TensorType(ir.DataType.FLOAT)
                graph.outputs[index] = float_output
                modified = True
        return modified

    @staticmethod
    def _find_probabilities(cast: ir.Node) -> ir.Value | None:
        """The probabilities that were multiplied by 255 and rounded, before `cast`."""
        producer = _find_producer(get_input(cast), skipped_operators=_ROUNDING_OPERATORS)
        if producer is None or producer.op_type not in ("Softmax", "Sigmoid"):
            return None
        return producer.outputs[0]

    @staticmethod
    def _append_dequantizer(graph: ir.Graph, output: ir.Value) -> ir.Value | None:
        producer = _find_producer(output, skipped_operators=_VIEW_OPERATORS)
        if producer is None:
            return None
        if producer.op_type == "QuantizeLinear":
            parameters = producer.inputs[1:]
        elif "QLinear" in producer.op_type:
            parameters = producer.inputs[:_MAX_QLINEAR_INPUTS_WITHOUT_BIAS][-2:]
        else:
            return None
        dequantizer = create_node("DequantizeLinear", [output, *parameters], f"{output.name}/float")
        return append_node(graph, dequantizer)


def _find_producer(value: ir.Value, skipped_operators: tuple[str, ...]) -> ir.Node | None:
    """The nearest node before `value`, along first inputs, that is not of `skipped_operators`."""
    producer = value.producer()
    while producer is not None and producer.op_type in skipped_operators:
        producer = get_input(producer).producer()
    return producer


class RemoveDynamicQuantizationPass(GraphPass):
    """Replace each ConvInteger and MatMulInteger after a DynamicQuantizeLinear with a float node.

    OpenCV has only reference kernels for them. The weights keep their quantized values. The
    activations are not rounded, which can only bring them nearer to the trained network's.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        quantizers = [
            node
            for node in graph
            if node.op_type == "DynamicQuantizeLinear"
            and all(map(self._is_convertible, node.outputs[0].consumers()))
        ]
        for quantizer in quantizers:
            quantized_input, input_scale, _ = quantizer.outputs
            # With an input scale of 1, the Mul after each layer applies only the weights' scale.
            unit_scale = add_initializer(graph, f"{input_scale.name}/unit", np.float32(1))
            input_scale.replace_all_uses_with(unit_scale)
            for consumer in quantized_input.consumers():
                self._convert_to_float(graph, consumer, get_input(quantizer))
        return bool(quantizers)

    @staticmethod
    def _is_convertible(node: ir.Node) -> bool:
        weights_and_zero_point = [*node.inputs[1:2], *node.inputs[3:4]]
        return node.op_type in _FLOAT_OPERATORS and all(map(is_initializer, weights_and_zero_point))

    @staticmethod
    def _convert_to_float(graph: ir.Graph, node: ir.Node, float_input: ir.Value) -> None:
        weights = get_array(get_input(node, 1)).astype(np.float32)
        if len(node.inputs) > 3:
            zero_points = get_array(get_input(node, 3))
            if node.op_type == "ConvInteger":  # Its output channels are on the first axis.
                zero_points = np.expand_dims(zero_points.ravel(), tuple(range(1, weights.ndim)))
            weights -= zero_points
        output = node.outputs[0]
        node.op_type = _FLOAT_OPERATORS[node.op_type]
        set_inputs(node, [float_input, add_initializer(graph, f"{output.name}/weight", weights)])
        for consumer in output.consumers():
            if consumer.op_type == "Cast":
                consumer.op_type = "Identity"
                consumer.attributes.clear()

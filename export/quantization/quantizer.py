"""ONNX Runtime's INT8 quantizer, restricted to the forms that OpenCV and OpenVINO also run."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import ExportError
from dnnpipe.export.ir_utils import (
    WEIGHTED_OPERATORS,
    find_ancestors,
    find_runtime_nodes,
    get_attribute,
    get_input,
    get_name,
    get_tensor,
    get_value,
    is_initializer,
    serialize_model,
)
from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.cleanup import RemoveDeadCodePass
from dnnpipe.export.passes.naming import MakeNodeNamesUniquePass
from dnnpipe.export.passes.stem import STEM_PASSES, is_space_to_depth
from dnnpipe.export.quantization.calibration import Calibration, calibrate_activations
from dnnpipe.models.outputs import PROBABILITIES

_PREPARATION_PASSES = (*STEM_PASSES, MakeNodeNamesUniquePass())
# These are quantized wherever their inputs are.
_PROPAGATING_OPERATORS = ("Add", "Clip", "Relu")
# A layer gets 7-bit weights if more than this fraction of its input is high in its range.
_MAX_HIGH_FRACTION = 0.02


class Int8Quantizer:
    """Builds graphs with any subset of the layers in INT8. Call `calibrate`, then `quantize`.

    Attributes:
        float_model: The graph that is quantized. It computes the same as the argument.
        layer_names: The convolution and linear nodes that can be quantized, in graph order.
    """

    def __init__(self, model: ir.Model):
        self.float_model = run_passes(model.clone(), _PREPARATION_PASSES)
        graph = self.float_model.graph
        # Not those of the out-of-distribution detector, which measures small differences.
        network_values = find_ancestors(graph, [get_value(graph, PROBABILITIES)])
        layers = [
            node
            for node in find_runtime_nodes(graph)
            if node.outputs[0] in network_values and _is_weighted_layer(node)
        ]
        if not layers:
            raise ExportError("this network has no convolution or linear layer to quantize to INT8")
        # The classifier is little of the work, and would leave the logits only 256 values.
        self.layer_names = [get_name(node) for node in layers[:-1] or layers]

    def calibrate(self, images: ImageArray) -> Calibration:
        """Measure the activations. The result serves for every subset of `layer_names`."""
        value_names = {
            get_name(value)
            for node in self._select_nodes(self.layer_names)
            for value in [*node.inputs, node.outputs[0]]
            if value is not None and not value.is_initializer()
        }
        layers = [node for node in self.float_model.graph if node.name in self.layer_names]
        return calibrate_activations(self.float_model, sorted(value_names), layers, images)

    def quantize(self, layer_names: Collection[str], calibration: Calibration) -> ir.Model:
        """Return the graph with those layers in the QDQ format, which all three runtimes read.

        Weights are signed and per-channel, and activations are unsigned.
        """
        model = self._deserialize_result(self._run_onnx_runtime(layer_names, calibration))
        return run_passes(model, [calibration.rounding_pass, RemoveDeadCodePass()])

    def _run_onnx_runtime(
        self, layer_names: Collection[str], calibration: Calibration
    ) -> onnx.ModelProto:
        from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
        from onnxruntime.quantization.calibrate import TensorsData
        from onnxruntime.quantization.quant_utils import add_infer_metadata

        # Without these types and the marker, it infers the types through a file on disk.
        proto = serialize_model(self.float_model)
        output_names = {output.name for output in proto.graph.output}
        proto.graph.value_info.extend(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            for name in calibration.ranges
            if name not in output_names
        )
        add_infer_metadata(proto)

        ranges = {name: tuple(map(np.float32, ends)) for name, ends in calibration.ranges.items()}
        nodes = self._select_nodes(layer_names)
        quantizer = QDQQuantizer(
            proto,
            per_channel=True,
            reduce_range=False,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
            nodes_to_quantize=[node.name for node in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=[node.op_type for node in nodes],
            extra_options={
                # OpenCV 5 fails an assertion on a quantized bias, and quantizes a float one itself.
                "QuantizeBias": False,
                "ForceQuantizeNoInputCheck": True,
                "TensorQuantOverrides": self._create_7_bit_overrides(layer_names, calibration),
            },
        )
        quantizer.quantize_model()
        quantizer.model.topological_sort()
        quantized_proto: onnx.ModelProto = quantizer.model.model
        return quantized_proto

    def _deserialize_result(self, proto: onnx.ModelProto) -> ir.Model:
        """With the float graph's producer and properties, which ONNX Runtime replaces."""
        model = ir.serde.deserialize_model(proto)
        model.producer_name = self.float_model.producer_name
        model.producer_version = self.float_model.producer_version
        model.metadata_props.clear()
        model.metadata_props.update(self.float_model.metadata_props)

        # One tensor that refers to `proto` keeps all of it in memory. A graph has reference cycles
        # and so is freed late, and the mixed-precision search builds one for every layer.
        float_initializers = self.float_model.graph.initializers
        for name, initializer in model.graph.initializers.items():
            if name in float_initializers:
                initializer.const_value = float_initializers[name].const_value
            else:
                tensor_copy = ir.serde.serialize_tensor(get_tensor(initializer))
                initializer.const_value = ir.TensorProtoTensor(tensor_copy)
        return model

    def _create_7_bit_overrides(
        self, layer_names: Collection[str], calibration: Calibration
    ) -> dict[str, list[dict[str, object]]]:
        """On an x86 without VNNI, OpenVINO and ONNX Runtime add pairs of products in 16 bits.

        Where a layer's input is often high in its range, 8-bit weights make those sums overflow.
        """
        overrides: dict[str, list[dict[str, object]]] = {}
        for node in self.float_model.graph:
            if node.name not in layer_names:
                continue
            if calibration.high_fractions[get_name(get_input(node, 0))] <= _MAX_HIGH_FRACTION:
                continue
            weights = get_input(node, 1)
            shape = get_tensor(weights).shape.numpy()
            if node.op_type == "Conv" and shape[1] == 1:
                continue  # A depthwise convolution has wider sums.
            has_outputs_first = node.op_type == "Conv" or get_attribute(node, "transB")
            channel_axis = 0 if has_outputs_first else len(shape) - 1
            overrides[get_name(weights)] = [{"axis": channel_axis, "reduce_range": True}]
        return overrides

    def _select_nodes(self, layer_names: Collection[str]) -> list[ir.Node]:
        """Those layers, and the nodes that are quantized with them."""
        selected_nodes = []
        quantized_values: set[ir.Value | None] = set()
        downstream_values: set[ir.Value | None] = set()
        for node in self.float_model.graph:
            is_layer = node.name in layer_names
            is_downstream = not downstream_values.isdisjoint(node.inputs)
            operands = node.inputs if node.op_type == "Add" else node.inputs[:1]
            if (
                is_layer
                or (node.op_type in _PROPAGATING_OPERATORS and quantized_values >= set(operands))
                # OpenCV 5.1 takes any MaxPool after a quantized layer for a quantized one.
                or (node.op_type == "MaxPool" and is_downstream)
            ):
                selected_nodes.append(node)
                quantized_values.update(node.outputs)
            if is_layer or is_downstream:
                downstream_values.update(node.outputs)
        return selected_nodes


def _is_weighted_layer(node: ir.Node) -> bool:
    return (
        node.op_type in WEIGHTED_OPERATORS
        and not is_space_to_depth(node)
        and all(map(is_initializer, node.inputs[1:]))
        and len(get_tensor(get_input(node, 1)).shape) >= 2
    )

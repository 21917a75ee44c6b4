"""Passes that convert between FP32 and FP16."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from dnnpipe.export.ir_utils import get_name, get_tensor
from dnnpipe.export.passes.base import (
    GraphPass,
    add_initializer,
    create_node,
    prepend_node,
    replace_value,
)

_MIN_ELEMENT_COUNT = 256
# As a fraction of the tensor's largest magnitude.
_MAX_ROUNDING_ERROR = 2.0**-10


class ConvertWeightsToFp16Pass(GraphPass):
    """Store each large FP32 initializer in FP16, followed by a Cast to FP32.

    Each runtime folds the Cast as it loads, so sums stay in FP32 and cannot overflow. Biases and
    other small tensors cost little and stay in FP32, as does any that FP16 cannot represent.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        initializers = list(graph.initializers.values())
        graph.initializers.clear()  # Each is registered again, to keep their order.
        casts = []
        for initializer in initializers:
            fp16_values = _round_to_fp16(get_tensor(initializer))
            if fp16_values is None:
                graph.register_initializer(initializer)
                continue
            name = get_name(initializer)
            fp16_initializer = add_initializer(graph, f"{name}/fp16", fp16_values)
            cast = create_node("Cast", [fp16_initializer], name, to=ir.DataType.FLOAT.value)
            replace_value(initializer, cast.outputs[0])
            casts.append(cast)
        for cast in reversed(casts):
            prepend_node(graph, cast)
        return bool(casts)


def _round_to_fp16(tensor: ir.TensorProtocol) -> NDArray[np.float16] | None:
    """None if the tensor should keep its type."""
    if tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) < 2:
        return None
    if tensor.size < _MIN_ELEMENT_COUNT:
        return None
    values = tensor.numpy()
    with np.errstate(over="ignore", invalid="ignore"):
        fp16_values = values.astype(np.float16)
        error = abs(fp16_values - values).max()
    return fp16_values if error <= _MAX_ROUNDING_ERROR * abs(values).max() else None


class ConvertToFp32Pass(GraphPass):
    """Convert every FP16 initializer, tensor attribute, Cast, input and output to FP32.

    OpenCV's CPU backend computes in FP32 anyway.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        modified = False
        for value in [*graph.initializers.values(), *graph.inputs, *graph.outputs]:
            if value.dtype == ir.DataType.FLOAT16:
                value.type = ir.TensorType(ir.DataType.FLOAT)
                if value.const_value is not None:
                    value.const_value = _widen_tensor(value.const_value)
                modified = True
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                is_tensor = attribute.type == ir.AttributeType.TENSOR
                if is_tensor and attribute.as_tensor().dtype == ir.DataType.FLOAT16:
                    node.attributes.add(ir.AttrTensor(name, _widen_tensor(attribute.as_tensor())))
                    modified = True
                elif name == "to" and attribute.value == ir.DataType.FLOAT16:
                    node.attributes.add(ir.AttrInt64(name, ir.DataType.FLOAT.value))
                    modified = True
        return modified


def _widen_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)

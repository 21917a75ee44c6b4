"""Read-only queries on an onnx-ir model, and its serialization. The edits are in `passes`."""

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul")


def serialize_model(model: ir.Model) -> onnx.ModelProto:
    """Convert `model` to protobuf, without `value_info`.

    onnx-ir writes an entry for every value whose type or shape it has seen. The passes do not
    keep those up to date, and no runtime needs them.
    """
    proto = ir.serde.serialize_model(model)
    _clear_value_info(proto.graph)
    for opset in proto.opset_import:
        if not opset.domain:
            opset.ClearField("domain")  # As PyTorch writes the default domain.
    return proto


def _clear_value_info(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _clear_value_info(attribute.g)


def deserialize_model(data: bytes) -> ir.Model:
    return ir.serde.deserialize_model(onnx.load_from_string(data))


def get_name(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def get_shape(value: ir.Value) -> list[int | None]:
    """The dimensions of `value`, with None for each dynamic one."""
    return [size if isinstance(size, int) and size > 0 else None for size in value.shape or ()]


def get_value(graph: ir.Graph, name: str) -> ir.Value:
    return ir.convenience.create_value_mapping(graph, include_subgraphs=False)[name]


def get_input(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the node's operator requires."""
    value = node.inputs[index]
    if value is None:
        raise ValueError(f"input {index} of the node {node.name} is missing")
    return value


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    attribute = node.attributes.get(name)
    return default if attribute is None else attribute.value


def get_tensor(initializer: ir.Value) -> ir.TensorProtocol:
    assert initializer.const_value is not None
    return initializer.const_value


def get_array(initializer: ir.Value) -> NDArray[Any]:
    return get_tensor(initializer).numpy()


def is_initializer(value: ir.Value | None) -> bool:
    return value is not None and value.is_initializer()


def list_nested_nodes(node: ir.Node) -> list[ir.Node]:
    """`node`, and the nodes of its subgraphs, such as the branches of an If."""
    nodes = [node]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            nodes.extend(attribute.as_graph().all_nodes())
    return nodes


def list_consumed_values(node: ir.Node) -> list[ir.Value]:
    """The inputs of `node` and of the nodes in its subgraphs."""
    return [value for nested in list_nested_nodes(node) for value in nested.inputs if value]


def find_runtime_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that depend on the input's pixels, and not only on initializers and shapes."""
    runtime_values = {graph.inputs[0]}
    runtime_nodes = []
    for node in graph:
        if node.op_type in ("Shape", "Size"):
            continue
        if runtime_values.intersection(list_consumed_values(node)):
            runtime_values.update(node.outputs)
            runtime_nodes.append(node)
    return runtime_nodes


def find_ancestors(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """`values`, and every value that they are computed from."""
    ancestors = set(values)
    for node in reversed(graph):
        if ancestors.intersection(node.outputs):
            ancestors.update(list_consumed_values(node))
    return ancestors

"""The base classes of the passes, and the graph-building functions that they share."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from dnnpipe.export.ir_utils import list_nested_nodes


class GraphPass(ir.passes.InPlacePass):
    """A pass that edits the main graph in place."""

    @abstractmethod
    def rewrite(self, graph: ir.Graph) -> bool:
        """Apply the rule, and return whether the graph changed."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        return ir.passes.PassResult(model, modified=self.rewrite(model.graph))


class NodePass(GraphPass):
    """A pass that visits each node of the main graph once, in topological order."""

    @abstractmethod
    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        """Apply the rule if `node` matches it, and return whether the graph changed."""

    def rewrite(self, graph: ir.Graph) -> bool:
        modified = False
        for node in list(graph):
            modified |= self.rewrite_node(graph, node)
        return modified


def run_passes(model: ir.Model, passes: Iterable[ir.passes.PassBase]) -> ir.Model:
    """Run `passes` in order. The result is `model` itself if they all work in place.

    `ir.passes.Sequential` would wrap an `ExportError`, which is for the user, in a `PassError`.
    """
    for graph_pass in passes:
        model = graph_pass(model).model
    return model


def add_initializer(graph: ir.Graph, name: str, values: ArrayLike) -> ir.Value:
    """Register `values` under `name`, with a suffix if another initializer has that name."""
    while name in graph.initializers:
        name += "_"
    initializer = ir.val(name, const_value=ir.Tensor(np.asarray(values)))
    graph.register_initializer(initializer)
    return initializer


def create_node(
    op_type: str,
    inputs: Sequence[ir.Value | None],
    output_name: str,
    node_name: str | None = None,
    **attributes: Any,
) -> ir.Node:
    """A node with one output. By default it is named `OUTPUT_NAME/OP_TYPE`."""
    return ir.node(
        op_type,
        inputs,
        dict(sorted(attributes.items())),
        outputs=[ir.val(output_name)],
        name=f"{output_name}/{op_type}" if node_name is None else node_name,
    )


def append_node(graph: ir.Graph, node: ir.Node) -> ir.Value:
    """Add `node` at the end of the graph, and return its output."""
    graph.append(node)
    return node.outputs[0]


def prepend_node(graph: ir.Graph, node: ir.Node) -> ir.Value:
    """Add `node` at the start of the graph, and return its output."""
    if len(graph) == 0:
        return append_node(graph, node)
    return insert_node_before(graph[0], node)


def insert_node_before(successor: ir.Node, node: ir.Node) -> ir.Value:
    """Add `node` just before `successor`, and return its output."""
    successor.prepend(node)
    return node.outputs[0]


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def replace_value(old_value: ir.Value, new_value: ir.Value) -> None:
    """Redirect the consumers of `old_value`, and any graph output that it is, to `new_value`."""
    if old_value.is_graph_output():
        new_value.type = old_value.type
        new_value.shape = old_value.shape
    old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)


def replace_node(graph: ir.Graph, old_node: ir.Node, new_node: ir.Node) -> None:
    replace_value(old_node.outputs[0], insert_node_before(old_node, new_node))
    remove_node(graph, old_node)


def replace_graph_input(graph: ir.Graph, new_input: ir.Value, adapter: ir.Node) -> None:
    """Make `new_input` the graph input. `adapter` computes the old input from it."""
    replace_value(graph.inputs[0], prepend_node(graph, adapter))
    graph.inputs[0] = new_input


def remove_node(graph: ir.Graph, node: ir.Node) -> None:
    """Remove `node`, so that neither it nor a node of its subgraphs counts as a consumer."""
    for nested_node in list_nested_nodes(node):
        set_inputs(nested_node, [])
    graph.remove(node)

"""Passes that remove what a graph's outputs do not need."""

from collections.abc import Sequence

import onnx_ir as ir

from dnnpipe.export.ir_utils import find_ancestors
from dnnpipe.export.passes.base import GraphPass, remove_node


class RemoveDeadCodePass(GraphPass):
    """Remove the nodes and initializers that no graph output depends on.

    onnx-ir's `RemoveUnusedNodesPass` also edits the nodes that it keeps: it adds `training_mode`
    to BatchNormalization, and drops optional inputs and outputs. The OpenCV and OpenVINO releases
    that dnnpipe supports were tested on nodes as their exporters wrote them.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        live_values = find_ancestors(graph, graph.outputs) | set(graph.inputs)
        dead_nodes = [node for node in graph if live_values.isdisjoint(node.outputs)]
        dead_names = [
            name for name, value in graph.initializers.items() if value not in live_values
        ]
        for node in dead_nodes:
            remove_node(graph, node)
        for name in dead_names:
            del graph.initializers[name]
        return bool(dead_nodes or dead_names)


class SelectOutputsPass(GraphPass):
    """Make the values named `output_names` the only graph outputs, and remove the dead code.

    The outputs that nodes compute get no declared type or shape, so a runtime infers them.
    """

    def __init__(self, output_names: Sequence[str]):
        self.output_names = output_names

    def rewrite(self, graph: ir.Graph) -> bool:
        values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        graph.outputs[:] = [values[name] for name in self.output_names]
        for output in graph.outputs:
            if output.producer() is not None:
                output.type = None
                output.shape = None
        RemoveDeadCodePass().rewrite(graph)
        return True

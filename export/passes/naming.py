"""Passes that rename values and nodes."""

import onnx_ir as ir

from dnnpipe.export.passes.base import GraphPass

EXTERNAL_PREFIX = "their/"


class PrefixNamesPass(GraphPass):
    """Prefix the name of every value, so that none collides with a name that dnnpipe adds.

    A node name without a slash gets the prefix too: OpenCV 4 names an output's layer after it.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        initializers = list(graph.initializers.values())
        graph.initializers.clear()  # Or a new name could collide with one that is yet to change.
        node_outputs = [output for node in graph for output in node.outputs]
        for value in [*graph.inputs, *initializers, *node_outputs]:
            if value.name:
                value.name = EXTERNAL_PREFIX + value.name
        for initializer in initializers:
            graph.register_initializer(initializer)
        for node in graph:
            if node.name and "/" not in node.name:
                node.name = EXTERNAL_PREFIX + node.name
        return True


class MakeNodeNamesUniquePass(GraphPass):
    """Name each node that has no name, or an earlier node's, after its output.

    ONNX Runtime's quantizer selects nodes by name.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        modified = False
        used_names = set()
        for node in graph:
            if not node.name or node.name in used_names:
                node.name = f"{node.outputs[0].name}/{node.op_type}"
                modified = True
            used_names.add(node.name)
        return modified

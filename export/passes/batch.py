"""Passes that change the batch dimension of a graph."""

from typing import Literal

import numpy as np
import onnx_ir as ir

from dnnpipe.export.ir_utils import find_runtime_nodes, get_input, get_name, get_shape
from dnnpipe.export.passes.base import (
    GraphPass,
    add_initializer,
    append_node,
    create_node,
    replace_graph_input,
)

DYNAMIC_BATCH: Literal["N"] = "N"


class SetBatchSizePass(GraphPass):
    """Declare `batch_size` as the first dimension of every graph input and output."""

    def __init__(self, batch_size: int | Literal["N"]):
        self.batch_size = batch_size

    def rewrite(self, graph: ir.Graph) -> bool:
        for value in [*graph.inputs, *graph.outputs]:
            assert value.shape is not None
            shape = value.shape.copy()
            shape[0] = self.batch_size
            value.shape = shape
        return True


class MakeBatchDynamicPass(GraphPass):
    """Make the batch dimension dynamic, also in each constant Reshape shape that starts with it.

    Other nodes may still assume the old batch size, so the caller must check the outputs.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        old_batch_size = get_shape(graph.inputs[0])[0] or 1
        SetBatchSizePass(DYNAMIC_BATCH).rewrite(graph)
        for node in find_runtime_nodes(graph):
            if node.op_type != "Reshape":
                continue
            constant = ir.convenience.get_const_tensor(get_input(node, 1))
            if constant is None:
                continue
            shape = constant.numpy().copy()
            if shape[:1].tolist() == [old_batch_size]:
                # 0 copies the input's dimension, unless the attribute `allowzero` is set.
                shape[0] = 0 if -1 in shape else -1
                node.attributes.clear()
                initializer = add_initializer(graph, f"{node.outputs[0].name}/free", shape)
                node.replace_input_with(1, initializer)
        return True


class RepeatSingleImagePass(GraphPass):
    """Run one image through a graph of a fixed batch size: repeat it, and keep each first row.

    The declared shapes stay as they are, so follow it with `SetBatchSizePass(1)`.
    """

    def rewrite(self, graph: ir.Graph) -> bool:
        old_input = graph.inputs[0]
        batch_size = get_shape(old_input)[0] or 1
        if batch_size == 1:
            return False
        image = ir.val("single", type=old_input.type, shape=old_input.shape)
        concatenation = create_node("Concat", [image] * batch_size, get_name(old_input), axis=0)
        replace_graph_input(graph, image, concatenation)

        zero = add_initializer(graph, "row/0", np.array([0], np.int64))
        one = add_initializer(graph, "row/1", np.array([1], np.int64))
        for index, all_rows in enumerate(list(graph.outputs)):
            output_name = get_name(all_rows)
            all_rows.name = f"{output_name}/all"
            # The inputs after the data are `starts`, `ends` and `axes`.
            row_slice = create_node("Slice", [all_rows, zero, one, zero], output_name)
            first_row = append_node(graph, row_slice)
            first_row.type = all_rows.type
            first_row.shape = all_rows.shape
            graph.outputs[index] = first_row
        return True

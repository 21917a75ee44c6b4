"""The pass that reshapes the first convolution for OpenCV's kernels."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dnnpipe.export.ir_utils import (
    get_array,
    get_attribute,
    get_input,
    get_name,
    get_shape,
    get_tensor,
    is_initializer,
)
from dnnpipe.export.passes.base import (
    NodePass,
    add_initializer,
    create_node,
    insert_node_before,
    replace_node,
)
from dnnpipe.export.passes.cleanup import RemoveDeadCodePass
from dnnpipe.export.passes.preprocessing import CENTERED_INPUT_NAME

_OPENCV_CHANNEL_BLOCK_SIZE = 8
_MIN_KERNEL_SIZE = 5
_SELECTORS_SUFFIX = "/selectors"
# From N x C x H/2 x 2 x W/2 x 2 to N x 2 x 2 x C x H/2 x W/2.
_SPACE_TO_DEPTH_AXES = (0, 3, 5, 1, 2, 4)


class _AxisPlan(NamedTuple):
    """One spatial axis of the convolution on 2 x 2 blocks."""

    kernel_padding: tuple[int, int]
    """The zero taps before and after the kernel that align it with the blocks."""
    start_padding: int
    end_padding: int


class SpaceToDepthStemPass(NodePass):
    """Replace a large stride-2 Conv on the image with the same Conv on 2 x 2 blocks of pixels.

    OpenCV's kernels cost time for each tap and for 8 channels, however few there are. As 4 x 4 on
    12 channels, a ResNet's 7 x 7 stem saves ResNet-18 about 8% of its time, and more in INT8.
    """

    def rewrite_node(self, graph: ir.Graph, node: ir.Node) -> bool:
        if not _is_large_strided_stem(node):
            return False
        kernel = get_array(get_input(node, 1))
        output_count, channel_count, kernel_height, kernel_width = kernel.shape
        image_height, image_width = get_shape(graph.inputs[0])[2:]
        top, left, bottom, right = get_attribute(node, "pads", (0, 0, 0, 0))
        rows = _plan_axis(image_height, kernel_height, top, bottom)
        columns = _plan_axis(image_width, kernel_width, left, right)
        if rows is None or columns is None:
            return False

        kernel = np.pad(kernel, [(0, 0), (0, 0), rows.kernel_padding, columns.kernel_padding])
        height = kernel.shape[2] // 2
        width = kernel.shape[3] // 2
        kernel = kernel.reshape(output_count, channel_count, height, 2, width, 2)
        kernel = kernel.transpose(_SPACE_TO_DEPTH_AXES).reshape(output_count, -1, height, width)

        output_name = get_name(node.outputs[0])
        blocks_name = f"{output_name}/blocks"
        weights = add_initializer(graph, f"{blocks_name}/kernel", kernel)
        blocks = _insert_space_to_depth(graph, node, blocks_name, channel_count)
        convolution = create_node(
            "Conv",
            [blocks, weights, *node.inputs[2:]],
            output_name,
            get_name(node),
            kernel_shape=[height, width],
            pads=[rows.start_padding, columns.start_padding, rows.end_padding, columns.end_padding],
        )
        replace_node(graph, node, convolution)
        return True


STEM_PASSES = (SpaceToDepthStemPass(), RemoveDeadCodePass())


def is_space_to_depth(node: ir.Node) -> bool:
    """Whether it is the Conv that only rearranges the pixels for the stem."""
    return node.op_type == "Conv" and get_name(get_input(node, 1)).endswith(_SELECTORS_SUFFIX)


def _is_large_strided_stem(node: ir.Node) -> bool:
    if node.op_type != "Conv" or get_input(node).name != CENTERED_INPUT_NAME:
        return False
    if not is_initializer(node.inputs[1]):
        return False
    _, channel_count, *kernel_shape = get_tensor(get_input(node, 1)).shape.numpy()
    return (
        tuple(get_attribute(node, "strides", ())) == (2, 2)
        and tuple(get_attribute(node, "dilations", (1, 1))) == (1, 1)
        and get_attribute(node, "auto_pad", "NOTSET") == "NOTSET"
        and min(kernel_shape) >= _MIN_KERNEL_SIZE
        and 2 * channel_count <= _OPENCV_CHANNEL_BLOCK_SIZE
    )


def _plan_axis(
    image_size: int | None, kernel_size: int, start_padding: int, end_padding: int
) -> _AxisPlan | None:
    """None if the axis does not divide into blocks, or would need negative padding."""
    if not image_size or image_size % 2:
        return None
    block_count = image_size // 2
    kernel_padding = (start_padding % 2, (start_padding + kernel_size) % 2)
    block_kernel_size = (kernel_size + sum(kernel_padding)) // 2
    block_start_padding = (start_padding + 1) // 2
    stride_count = (image_size + start_padding + end_padding - kernel_size) // 2
    block_end_padding = stride_count + block_kernel_size - block_start_padding - block_count
    if block_end_padding < 0:
        return None
    return _AxisPlan(kernel_padding, block_start_padding, block_end_padding)


def _insert_space_to_depth(
    graph: ir.Graph, stem: ir.Node, name: str, channel_count: int
) -> ir.Value:
    """A SpaceToDepth of the stem's input, as a Conv: not every backend has that operator."""
    selectors = np.eye(4 * channel_count, dtype=np.float32).reshape(-1, 2, 2, channel_count)
    weights = add_initializer(
        graph, name + _SELECTORS_SUFFIX, selectors.transpose(0, 3, 1, 2).copy()
    )
    selection = create_node(
        "Conv", [stem.inputs[0], weights], name, kernel_shape=[2, 2], strides=[2, 2]
    )
    return insert_node_before(stem, selection)

"""The passes that add the output `ood_score` to a graph, and that move its threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from dnnpipe.export.ir_utils import get_array, get_input, get_value
from dnnpipe.export.passes.base import GraphPass, add_initializer, append_node, create_node
from dnnpipe.export.passes.cleanup import RemoveDeadCodePass
from dnnpipe.models.ood import DISTANCE_FLOOR, Gaussian, OodDetector, get_contrast_stage_index
from dnnpipe.models.outputs import FEATURES, OOD_SCORE

_NAME_PREFIX = "ood/"


class AddOodHeadPass(GraphPass):
    """Add the output `ood_score`, which is `OodDetector.compute_scores`.

    The operators are those that OpenCV's CUDA backend and the MYRIAD plugin both have, and the
    values stay within the range of FP16.

    Args:
        detector: The parameters.
        stage_names: The graph values that are its stages.
    """

    def __init__(self, detector: OodDetector, stage_names: Sequence[str]):
        self.detector = detector
        self.stage_names = stage_names

    def rewrite(self, graph: ir.Graph) -> bool:
        builder = HeadBuilder(graph)
        embedding, stages, fault_directions = self.detector.signal_model
        whitened_embedding = builder.whiten(get_value(graph, FEATURES), embedding)
        whitened_stages = builder.whiten(builder.pool_stages(self.stage_names), stages)
        signals = [
            builder.compute_log_distance(whitened_embedding),
            builder.compute_log_distance(whitened_stages),
            builder.add_linear(whitened_stages, fault_directions),
        ]
        combiner = self.detector.combiner
        hidden = builder.add_linear(
            builder.add_node("Concat", *signals, axis=1),
            combiner.hidden_weights,
            combiner.hidden_bias,
        )
        score = builder.add_linear(
            builder.add_node("Relu", hidden), combiner.output_weights, combiner.output_bias
        )
        builder.add_output(score, OOD_SCORE, width=1)
        return True


class ScaleOodScorePass(GraphPass):
    """Replace `ood_score` with `scale * ood_score + offset`, in the weights of its last layer."""

    def __init__(self, scale: float, offset: float):
        self.scale = scale
        self.offset = offset

    def rewrite(self, graph: ir.Graph) -> bool:
        node = get_value(graph, OOD_SCORE).producer()
        assert node is not None
        for index, offset in [(1, 0), (2, self.offset)]:
            values = np.float32(self.scale * get_array(get_input(node, index)) + offset)
            node.replace_input_with(index, add_initializer(graph, f"{_NAME_PREFIX}refit", values))
        RemoveDeadCodePass().rewrite(graph)
        return True


class HeadBuilder:
    """Appends the detector's nodes to a graph."""

    def __init__(self, graph: ir.Graph):
        self._graph = graph

    def add_node(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name = f"{_NAME_PREFIX}{len(self._graph)}"
        return append_node(self._graph, create_node(op_type, inputs, name, **attributes))

    def add_output(self, rows: ir.Value, name: str, width: int | None) -> None:
        image = self._graph.inputs[0]
        assert image.shape is not None
        rows.name = name
        rows.type = ir.TensorType(ir.DataType.FLOAT)
        rows.shape = ir.Shape([image.shape[0], width])
        self._graph.outputs.append(rows)

    def add_linear(self, rows: ir.Value, *weights_and_bias: ArrayLike) -> ir.Value:
        return self.add_node("Gemm", rows, *map(self._add_constant, weights_and_bias), transB=1)

    def pool_stages(self, stage_names: Sequence[str]) -> ir.Value:
        """`OodFeatures.stages`, side by side. Without stages, the image is the only one."""
        stages = [get_value(self._graph, name) for name in stage_names] or [self._graph.inputs[0]]
        means = [self.add_node("GlobalAveragePool", stage) for stage in stages]
        index = get_contrast_stage_index(len(stages))
        deviations = self.add_node("Abs", self.add_node("Sub", stages[index], means[index]))
        contrast = self.add_node("GlobalAveragePool", deviations)
        return self.add_node("Flatten", self.add_node("Concat", contrast, *means, axis=1))

    def whiten(self, blocks: ir.Value, gaussian: Gaussian) -> ir.Value:
        """`Gaussian.whiten`, for blocks that are side by side."""
        widths = gaussian.widths.astype(int)
        scaled = self.add_node("Mul", blocks, self._add_constant(gaussian.scales.repeat(widths)))
        membership = np.eye(len(widths)).repeat(widths, axis=1)
        squares = self.add_node("Mul", scaled, scaled)
        squared_norms = self.add_linear(squares, membership, gaussian.norm_offsets)
        # OpenCV 5.1 would fuse a Sqrt into the Gemm before it, and has no CUDA kernel for the pair.
        norms = self.add_node("Sqrt", self.add_node("Flatten", squared_norms))
        divisors = self.add_linear(norms, membership.T / gaussian.weights)
        normalized = self.add_node("Div", scaled, divisors)
        centered = self.add_node("Sub", normalized, self._add_constant(gaussian.mean))
        components = self._add_constant(gaussian.components.T)
        coordinates = self.add_node("Gemm", centered, components, transB=1)
        return self.add_node("Sub", centered, self.add_node("Gemm", coordinates, components))

    def compute_log_distance(self, whitened: ir.Value) -> ir.Value:
        axes = add_initializer(self._graph, f"{_NAME_PREFIX}axes", np.array([1], np.int64))
        distance = self.add_node("ReduceSum", self.add_node("Mul", whitened, whitened), axes)
        floor = self._add_constant([DISTANCE_FLOOR])
        return self.add_node("Log", self.add_node("Add", distance, floor))

    def _add_constant(self, values: ArrayLike) -> ir.Value:
        name = f"{_NAME_PREFIX}constant_{len(self._graph.initializers)}"
        return add_initializer(self._graph, name, np.ascontiguousarray(values, np.float32))

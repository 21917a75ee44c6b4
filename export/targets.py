"""The constraints that a target device puts on a graph."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import to_blob
from dnnpipe.errors import ExportError
from dnnpipe.export.ir_utils import find_runtime_nodes, get_array, get_name
from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.batch import SetBatchSizePass
from dnnpipe.export.passes.opset import DowngradeOpsetPass
from dnnpipe.export.passes.simplify import SIMPLIFY_PASSES
from dnnpipe.export.reference_runtime import ReferenceSession
from dnnpipe.infer.backends.targets import BackendTarget

_FP16_MAX = 65504
# Other images may give larger values than the ones that are tried.
_OVERFLOW_MARGIN = 2
# The ONNX operators that OpenVINO 2022.3 turns into layers for which its MYRIAD plugin has a
# parser (intel_myriad/graph_transformer/src/frontend/frontend.cpp). HardSigmoid is not one.
_MYRIAD_OPERATORS = """
    Abs Add AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Div
    Elu Erf Exp Expand Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool HardSwish Identity
    LayerNormalization LeakyRelu Log LRN MatMul Max MaxPool Min Mul Neg Pad Pow PRelu ReduceMax
    ReduceMean ReduceMin ReduceSum Relu Reshape Resize Sigmoid Slice Softmax Softplus Split Sqrt
    Squeeze Sub Tanh Tile Transpose Unsqueeze Where
"""


@dataclass(frozen=True)
class TargetConstraints:
    """What a device requires of a graph. Each limit is None where the device has none.

    Attributes:
        device_name: The device, for error messages.
        batch_size: The static batch size.
        max_opset: The latest opset that its runtime reads correctly.
        operators: The operators that it supports.
        max_magnitude: For a device that computes in FP16, the largest safe weight or activation.
    """

    device_name: str = "the target"
    batch_size: Literal[1] | None = None
    max_opset: int | None = None
    operators: frozenset[str] | None = None
    max_magnitude: float | None = None

    def convert_model(self, model: ir.Model) -> ir.Model:
        """`model` at the batch size and the opset of the device. The argument is not modified."""
        passes: list[ir.passes.PassBase] = []
        if self.batch_size is not None:
            passes += [SetBatchSizePass(self.batch_size), *SIMPLIFY_PASSES]
        if self.max_opset is not None:
            passes += [DowngradeOpsetPass(self.max_opset), *SIMPLIFY_PASSES]
        return run_passes(model.clone(), passes) if passes else model

    def validate_model(self, model: ir.Model, images: ImageArray) -> None:
        """Raise `ExportError`, naming the node, unless the device can run `model` on `images`."""
        nodes = find_runtime_nodes(model.graph)
        for node in nodes:
            if self.operators is not None and node.op_type not in self.operators:
                raise self._create_error(node, f"is a {node.op_type}, which it does not support")
            if self.max_magnitude is not None and _find_max_weight(node) > self.max_magnitude:
                raise self._create_error(node, "has weights that are too large for FP16")
        if self.max_magnitude is None:
            return
        for node, peak in zip(nodes, _measure_peaks(model, nodes, images), strict=True):
            if not peak <= self.max_magnitude:
                raise self._create_error(node, f"reaches {peak:.3g}, which is too large for FP16")

    def _create_error(self, node: ir.Node, problem: str) -> ExportError:
        return ExportError(
            f"{self.device_name} cannot run this network: the layer {node.name} {problem}. "
            f"Train another architecture, such as resnet18 or mobilenetv3_large_100"
        )


NO_CONSTRAINTS = TargetConstraints()
MYRIAD_CONSTRAINTS = TargetConstraints(
    device_name="a Neural Compute Stick",
    batch_size=1,
    # OpenVINO 2022.3 misreads later opsets, in which ReduceMean takes its axes as an input.
    max_opset=17,
    operators=frozenset(_MYRIAD_OPERATORS.split()),
    max_magnitude=_FP16_MAX / _OVERFLOW_MARGIN,
)


def get_target_constraints(target: BackendTarget) -> TargetConstraints:
    return MYRIAD_CONSTRAINTS if target.is_myriad else NO_CONSTRAINTS


def _find_max_weight(node: ir.Node) -> float:
    """The largest magnitude in the node's floating-point initializers."""
    arrays = [get_array(value) for value in node.inputs if value and value.is_initializer()]
    magnitudes = [abs(array).max(initial=0) for array in arrays if array.dtype.kind == "f"]
    return float(max(magnitudes, default=0))


def _measure_peaks(model: ir.Model, nodes: list[ir.Node], images: ImageArray) -> list[float]:
    """The largest magnitude that each node outputs for any of `images`."""
    session = ReferenceSession(model, [get_name(node.outputs[0]) for node in nodes])
    peaks_by_image = [
        [float(abs(output).max()) for output in session.run(blob[None])] for blob in to_blob(images)
    ]
    return list(np.max(peaks_by_image, axis=0))

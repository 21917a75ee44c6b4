"""Finding the first node that OpenCV miscomputes."""

from collections.abc import Sequence

import cv2
import numpy as np
import onnx_ir as ir

from dnnpipe.export.ir_utils import find_ancestors, find_runtime_nodes, get_name, serialize_model
from dnnpipe.export.passes.batch import DYNAMIC_BATCH
from dnnpipe.export.passes.cleanup import SelectOutputsPass
from dnnpipe.export.reference_runtime import ReferenceSession
from dnnpipe.models.outputs import FloatArray

# A lower bound on a value's range, so that near-zero values do not magnify rounding errors.
_MIN_VALUE_RANGE = 1e-3


def find_first_wrong_node(
    model: ir.Model, blobs: Sequence[FloatArray], tolerance: float
) -> ir.Node | None:
    """A node whose output is wrong in OpenCV although its inputs are right, if there is one.

    It bisects, truncating the graph after a node. Requesting every node's output at once would
    stop OpenCV from fusing nodes, which is where its defects are.

    Args:
        model: The graph of the model file.
        blobs: The inputs to run in turn. Only the output for the last is compared.
        tolerance: The largest correct error, as a fraction of a value's range.
    """
    values = [node.outputs[0] for node in find_runtime_nodes(model.graph)]
    session = ReferenceSession(model, [get_name(value) for value in values])
    expected = dict(zip(values, session.run(blobs[-1]), strict=True))

    candidates = [value for value in values if expected[value].dtype == np.float32]
    wrong_node = None
    while candidates:
        middle = candidates[len(candidates) // 2]
        ancestors = find_ancestors(model.graph, [middle])
        if _is_correct_in_opencv(model, get_name(middle), blobs, expected[middle], tolerance):
            candidates = [value for value in candidates if value not in ancestors]
        else:
            wrong_node = middle.producer()
            ancestors.remove(middle)
            candidates = [value for value in candidates if value in ancestors]
    return wrong_node


def _is_correct_in_opencv(
    model: ir.Model,
    value_name: str,
    blobs: Sequence[FloatArray],
    expected: FloatArray,
    tolerance: float,
) -> bool:
    submodel = SelectOutputsPass([value_name])(model.clone()).model
    output = submodel.graph.outputs[0]
    output.type = ir.TensorType(ir.DataType.FLOAT)
    output.shape = ir.Shape([DYNAMIC_BATCH, *expected.shape[1:]] if expected.ndim else [])
    data = serialize_model(submodel).SerializeToString()
    try:
        net = cv2.dnn.readNetFromONNX(np.frombuffer(data, np.uint8))
        for blob in blobs:
            net.setInput(blob)
            actual = net.forward()
    except cv2.error:
        return False
    if actual.size != expected.size:
        return False
    error = abs(actual.reshape(expected.shape) - expected).max(initial=0)
    return bool(error <= tolerance * abs(expected).max(initial=_MIN_VALUE_RANGE))

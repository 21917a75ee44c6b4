"""Running a graph in the reference runtime, which is independent of OpenCV.

That is ONNX Runtime. Without it, as in the base install and on Python 3.15, it is the evaluator
in the onnx package.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import to_blob
from dnnpipe.errors import ExportError, summarize_error
from dnnpipe.export.ir_utils import get_name, get_shape, serialize_model
from dnnpipe.export.passes.cleanup import SelectOutputsPass
from dnnpipe.models.outputs import NetworkOutputs

# ONNX Runtime reports usage unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

HAS_ONNX_RUNTIME = find_spec("onnxruntime") is not None
REFERENCE_RUNTIME_NAME = "ONNX Runtime" if HAS_ONNX_RUNTIME else "ONNX's reference evaluator"

_MAX_BATCH_PIXELS = 4 * 224 * 224
_FATAL_LOG_SEVERITY = 4


class ReferenceSession:
    """Computes the values named `output_names` from the graph input.

    Later edits of `model` do not affect it. It raises `ExportError` if the runtime cannot load or
    run the graph.
    """

    def __init__(self, model: ir.Model, output_names: Sequence[str]):
        self._input_name = get_name(model.graph.inputs[0])
        self._output_names = list(output_names)
        with _translate_runtime_errors():
            submodel = SelectOutputsPass(output_names)(model.clone()).model
            self._session = _create_runtime_session(serialize_model(submodel))

    def run(self, blob: NDArray[Any]) -> list[NDArray[Any]]:
        with _translate_runtime_errors():
            return list(self._session.run(self._output_names, {self._input_name: blob}))


def split_batches(
    model: ir.Model, images: ImageArray, batch_size: int | None = None
) -> list[ImageArray]:
    """By default, batches of the graph's fixed size, or of one that keeps its tensors small."""
    batch_size = batch_size or get_shape(model.graph.inputs[0])[0]
    if batch_size is None:
        _, height, width, _ = images.shape
        batch_size = max(_MAX_BATCH_PIXELS // (height * width), 1)
    return [images[start : start + batch_size] for start in range(0, len(images), batch_size)]


def compute_outputs(
    model: ir.Model, images: ImageArray, batch_size: int | None = None
) -> NetworkOutputs:
    """Run a graph that has the input and the outputs of a model file."""
    graph_outputs = set(map(get_name, model.graph.outputs))
    session = ReferenceSession(model, [n for n in NetworkOutputs._fields if n in graph_outputs])
    batches = split_batches(model, images, batch_size)
    return concatenate_outputs(session.run(to_blob(batch)) for batch in batches)


def concatenate_outputs(batch_outputs: Iterable[Sequence[NDArray[Any]]]) -> NetworkOutputs:
    return NetworkOutputs.concatenate(NetworkOutputs(*outputs) for outputs in batch_outputs)


@contextmanager
def _translate_runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The runtimes' errors share no base class.
        raise ExportError(
            f"{REFERENCE_RUNTIME_NAME} cannot run this network: {summarize_error(error)}"
        ) from error


def _create_runtime_session(proto: onnx.ModelProto) -> Any:
    if not HAS_ONNX_RUNTIME:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(proto)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_SEVERITY  # It also raises whatever it would log.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Without VNNI, its fast INT8 kernels saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )

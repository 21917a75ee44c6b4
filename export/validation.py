"""Comparing a model file, in cv2.dnn, with the network that it was exported from."""

import cv2
import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import to_blob
from dnnpipe.errors import DnnpipeError, ExportError
from dnnpipe.export.bisection import find_first_wrong_node
from dnnpipe.export.ir_utils import deserialize_model
from dnnpipe.export.reference_runtime import REFERENCE_RUNTIME_NAME, compute_outputs
from dnnpipe.infer.backends.opencv import read_net, wrap_net
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.outputs import NetworkOutputs
from dnnpipe.models.self_check import TOLERANCE

# In this order on one net, as an application might: OpenCV can go wrong when the size changes.
# The last size is repeated until every image has been run.
_BATCH_SIZES = (1, 3, 1, 8)
_OPENCV_ADVICE = "Try another version of OpenCV, or another model"


def validate_in_opencv(
    model_file: ModelFile, images: ImageArray, expected: NetworkOutputs, reference_name: str
) -> float:
    """Return the largest error over every image and batch size.

    Args:
        model_file: The file to run.
        images: The self-check's images, and then any others.
        expected: The reference outputs for `images`.
        reference_name: The library that computed `expected`.

    Raises:
        ExportError: An error is larger than rounding explains. The message names the first
            miscomputed layer, unless the graph itself is wrong.
    """
    head = model_file.metadata.head
    batches = _plan_batches(len(images), has_dynamic_batch=model_file.metadata.batch is None)
    tolerance = TOLERANCE[model_file.metadata.compute_precision]
    max_error = 0.0
    started_count = 1
    try:
        net = read_net(model_file)
        engine = wrap_net(net, model_file.name)
        for index, rows in enumerate(batches):
            started_count = index + 1
            actual = NetworkOutputs.from_tensors(
                engine(to_blob(images[rows]), model_file.metadata.checked_outputs)
            )
            tolerance = _get_tolerance(model_file, rows)
            batch_error = actual.measure_error(expected.select_rows(rows), head)
            max_error = max(max_error, batch_error)
            if batch_error > tolerance:
                raise ExportError(
                    f"OpenCV {cv2.__version__} miscomputes {model_file.name}: at batch {len(rows)} "
                    f"it is off from {reference_name} by {batch_error:.1%}, and rounding explains "
                    f"{tolerance:.1%}"
                )
    except DnnpipeError as error:
        started_batches = batches[:started_count]
        message = _diagnose_failure(
            error, model_file, images, expected, reference_name, started_batches, tolerance
        )
        raise ExportError(message) from error

    default_output = np.asarray(net.forward(), np.float32)
    if actual._replace(probabilities=default_output).measure_error(actual, head) > tolerance:
        raise ExportError(
            f"in OpenCV {cv2.__version__}, a plain forward() on {model_file.name} does not return "
            f"the probabilities. {_OPENCV_ADVICE}"
        )
    return max_error


def _plan_batches(image_count: int, *, has_dynamic_batch: bool) -> list[NDArray[np.int_]]:
    """The image indices of each batch. They wrap around to fill the batches."""
    batch_sizes = list(_BATCH_SIZES) if has_dynamic_batch else [1]
    while sum(batch_sizes) < image_count:
        batch_sizes.append(batch_sizes[-1])
    indices = np.arange(sum(batch_sizes)) % image_count
    return np.split(indices, np.cumsum(batch_sizes)[:-1])


def _get_tolerance(model_file: ModelFile, rows: NDArray[np.int_]) -> float:
    """An INT8 file has a stricter tolerance of its own for the self-check's images."""
    self_check = model_file.metadata.self_check
    if self_check.tolerance and rows.max() < len(self_check.logits):
        return self_check.tolerance
    return TOLERANCE[model_file.metadata.compute_precision]


def _diagnose_failure(
    error: DnnpipeError,
    model_file: ModelFile,
    images: ImageArray,
    expected: NetworkOutputs,
    reference_name: str,
    batches: list[NDArray[np.int_]],
    tolerance: float,
) -> str:
    """A message that blames the graph or OpenCV for `error`, in the last of `batches`."""
    model = deserialize_model(model_file.data)
    failed_rows = batches[-1]
    outputs = compute_outputs(model, images[failed_rows])
    graph_error = outputs.measure_error(expected.select_rows(failed_rows), model_file.metadata.head)
    if graph_error > tolerance:
        return (
            f"the ONNX graph of {model_file.name} differs from {reference_name} at batch "
            f"{len(failed_rows)}, in {REFERENCE_RUNTIME_NAME} as well as in OpenCV. A network that "
            f"branches on its input, or mixes the images of a batch, cannot be exported"
        )
    blobs = [to_blob(images[rows]) for rows in batches[-len(_BATCH_SIZES) :]]
    sentences = [str(error).rstrip(".")]
    if node := find_first_wrong_node(model, blobs, tolerance):
        node_name = node.name or node.outputs[0].name
        sentences.append(f"The first layer that differs is {node_name} ({node.op_type})")
    return ". ".join([*sentences, _OPENCV_ADVICE])

"""Tracing a PyTorch module to an ONNX graph."""

import io
import warnings
from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import nn

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.errors import ExportError, summarize_error
from dnnpipe.export.ir_utils import deserialize_model
from dnnpipe.export.passes.batch import DYNAMIC_BATCH

_OPSET = 17
_INPUT_NAME = "normalised"
# At batch 1, a trace cannot tell the batch axis from an axis to broadcast over.
_EXAMPLE_BATCH_SIZE = 2


def trace_module(
    module: nn.Module, model_name: str, resize_config: ResizeConfig, output_names: Sequence[str]
) -> ir.Model:
    """Trace a module that returns a tuple. Its items take the first of `output_names`.

    This uses the TorchScript-based exporter. The torch.export-based one cannot be held to
    opset 17, and writes graphs that OpenCV 4 and OpenVINO 2022.3 misread. The producer's name must
    stay "pytorch": OpenCV 4 decides by it whether padding counts in an average.
    """
    height, width, channels = resize_config.shape
    example = torch.zeros(_EXAMPLE_BATCH_SIZE, channels, height, width)
    buffer = io.BytesIO()
    try:
        with torch.no_grad(), warnings.catch_warnings():
            # They say that the trace may not hold for other inputs, which validation tests.
            warnings.simplefilter("ignore")
            output_names = output_names[: len(module(example))]
            torch.onnx.export(
                module,
                (example,),
                buffer,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=_OPSET,
                input_names=[_INPUT_NAME],
                output_names=list(output_names),
                dynamic_axes={name: {0: DYNAMIC_BATCH} for name in [_INPUT_NAME, *output_names]},
            )
    except Exception as error:  # Whatever the architecture or the exporter raises.
        raise ExportError(
            f"PyTorch cannot export {model_name} at {width}x{height}: {summarize_error(error)} "
            f"Try another model or size"
        ) from error
    return deserialize_model(buffer.getvalue())

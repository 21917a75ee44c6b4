"""The canonical form of an external graph: sorted, FP32, with one input and prefixed names."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveInitializersFromInputsPass, TopologicalSortPass

from dnnpipe.errors import ExportError, InvalidArgumentError, ModelFileError, summarize_error
from dnnpipe.export.importers.options import Preprocessing
from dnnpipe.export.ir_utils import get_input, get_name, get_shape, get_tensor, is_initializer
from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.cleanup import RemoveDeadCodePass
from dnnpipe.export.passes.external_operators import (
    DecomposeImageScalerPass,
    DequantizeOutputsPass,
    RemoveDynamicQuantizationPass,
    RemoveZipMapPass,
)
from dnnpipe.export.passes.fp16 import ConvertToFp32Pass
from dnnpipe.export.passes.interface import is_channels_last
from dnnpipe.export.passes.naming import PrefixNamesPass
from dnnpipe.export.passes.opset import UpgradeOpsetPass
from dnnpipe.export.passes.provenance import RemoveProvenancePass
from dnnpipe.utils.logging import logger

# The first opset with per-channel quantization.
_MIN_OPSET = 13
# Up to IR version 3, every initializer must also be a graph input.
_MIN_IR_VERSION = 7

_UPGRADE_PASSES = (
    TopologicalSortPass(),  # ONNX requires that order, and some converters ignore it.
    RemoveZipMapPass(),
    DecomposeImageScalerPass(),
    InlinePass(),
    UpgradeOpsetPass(_MIN_OPSET),
    RemoveInitializersFromInputsPass(),
    DequantizeOutputsPass(),
)
_CLEANUP_PASSES = (
    RemoveDeadCodePass(),
    ConvertToFp32Pass(),
    RemoveProvenancePass(),
    PrefixNamesPass(),
)


class ImageShape(NamedTuple):
    """The dimensions that a graph fixes. Each is None where it does not."""

    channels: int | None
    height: int | None
    width: int | None


def canonicalize_model(model: ir.Model, name: str) -> ir.Model:
    """Return the canonical form. `model` is modified too, and must not be used again."""
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    try:
        model = run_passes(model, _UPGRADE_PASSES)
    except Exception as error:  # ONNX's converter raises whatever its C++ code threw.
        raise ExportError(
            f"cannot convert {name} to opset {_MIN_OPSET} or later: {summarize_error(error)}"
        ) from error
    if RemoveDynamicQuantizationPass()(model).modified:
        logger.info(
            f"{name} is dynamically quantized, which OpenCV runs slowly; computing it in FP32"
        )
    if len(model.graph.inputs) != 1:
        input_names = ", ".join(map(get_name, model.graph.inputs))
        raise ModelFileError(f"expected {name} to have one input, an image; it has: {input_names}")
    return run_passes(model, _CLEANUP_PASSES)


def get_image_shape(graph: ir.Graph, name: str) -> ImageShape:
    shape = get_shape(graph.inputs[0])
    if len(shape) == 2:  # A flattened image.
        return ImageShape(channels=None, height=None, width=None)
    if len(shape) == 3:
        return ImageShape(channels=1, height=shape[1], width=shape[2])
    if len(shape) == 4 and is_channels_last(shape):
        return ImageShape(channels=shape[3], height=shape[1], width=shape[2])
    if len(shape) == 4 and shape[1] in (1, 3, None):
        channels = shape[1] or _get_first_conv_channels(graph)
        return ImageShape(channels=channels, height=shape[2], width=shape[3])
    raise ModelFileError(
        f"expected {name} to take N x C x H x W, N x H x W x C or N x H x W, with 1 or 3 channels; "
        f"it takes {_format_shape(shape) or 'no stated shape'}"
    )


def validate_graph_input(graph: ir.Graph, preprocessing: Preprocessing, name: str) -> None:
    """Raise unless the images that `preprocessing` gives fit the graph input's shape and type."""
    _validate_input_shape(graph, preprocessing, name)
    dtype = graph.inputs[0].dtype
    if dtype is None:
        raise ModelFileError(f"the input of {name} has no stated type")
    if dtype.numpy().kind not in "iu":
        return
    limits = np.iinfo(dtype.numpy())
    pixel_values = (np.arange(256)[:, None] - preprocessing.mean) / preprocessing.std
    if (pixel_values != pixel_values.round().clip(limits.min, limits.max)).any():
        raise InvalidArgumentError(
            "scale",
            f"{name} takes {dtype.numpy()} pixels, which the preprocessing {preprocessing} does "
            f"not give. It probably scales them itself: give only `rgb=True` or `rgb=False`",
        )


def _validate_input_shape(graph: ir.Graph, preprocessing: Preprocessing, name: str) -> None:
    config = preprocessing.resize_config
    shape = get_shape(graph.inputs[0])
    actual_sizes = ImageShape(config.channels, config.height, config.width)
    size_pairs = zip(get_image_shape(graph, name), actual_sizes, strict=True)
    fits = all(fixed_size in (None, size) for fixed_size, size in size_pairs)
    if not fits or (len(shape) == 2 and shape[1] != math.prod(config.shape)):
        raise ModelFileError(
            f"{name} takes {_format_shape(shape)}, which does not fit images of {config}"
        )


def _get_first_conv_channels(graph: ir.Graph) -> int | None:
    convolution = next((node for node in graph if node.op_type == "Conv"), None)
    if convolution is None or not is_initializer(convolution.inputs[1]):
        return None
    return get_tensor(get_input(convolution, 1)).shape.numpy()[1]


def _format_shape(shape: list[int | None]) -> str:
    return " x ".join(str(size or "?") for size in shape)

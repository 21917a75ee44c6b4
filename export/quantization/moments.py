"""Measuring how a layer's inputs correlate, which decides how its weights are best rounded."""

import math

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from dnnpipe.export.ir_utils import get_attribute, get_input, get_tensor
from dnnpipe.export.passes.rounding import InputMoments
from dnnpipe.models.outputs import FloatArray

# Time and memory grow with the number of inputs that are rounded together.
_MAX_BLOCK_SIZE = 192
_MAX_PATCHES_PER_IMAGE = 64


class MomentAccumulator:
    """Accumulates the moments of one Conv's or Gemm's input, on a sample of its patches."""

    def __init__(self, node: ir.Node):
        _, channel_count, *kernel_shape = get_tensor(get_input(node, 1)).shape.numpy()
        self._kernel_shape = kernel_shape or [1, 1]
        self._dilations = get_attribute(node, "dilations", (1, 1))
        self._strides = get_attribute(node, "strides", (1, 1))
        self._pads = get_attribute(node, "pads", (0, 0, 0, 0))
        tap_count = math.prod(kernel_shape)
        divisors = range(max(_MAX_BLOCK_SIZE // tap_count, 1), 0, -1)
        block_channels = next(count for count in divisors if channel_count % count == 0)
        group_count = get_attribute(node, "group", 1)
        shape = group_count, channel_count // block_channels, block_channels * tap_count
        self._sums = np.zeros(shape)
        self._product_sums = np.zeros((*shape, shape[-1]))
        self._patch_count = 0
        self._generator = np.random.default_rng(0)

    def add_batch(self, activations: FloatArray) -> None:
        if activations.ndim == 2:
            activations = activations[..., None, None]
        patches = self._sample_patches(activations)
        patches = np.moveaxis(patches.reshape(len(patches), *self._sums.shape), 0, -1).copy()
        self._sums += patches.sum(-1)
        self._product_sums += patches @ patches.swapaxes(-1, -2)
        self._patch_count += patches.shape[-1]

    def get_moments(self) -> InputMoments:
        return InputMoments(self._sums / self._patch_count, self._product_sums / self._patch_count)

    def _sample_patches(self, activations: FloatArray) -> FloatArray:
        """Patches x channels x kernel height x kernel width, with zeros beyond the edges."""
        image_count, _, height, width = activations.shape
        images = np.arange(image_count).repeat(min(height * width, _MAX_PATCHES_PER_IMAGE))
        rows = self._sample_taps(0, height, len(images))[:, :, None]
        columns = self._sample_taps(1, width, len(images))[:, None, :]
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        patches = activations[images[:, None, None], :, rows % height, columns % width]
        return np.asarray(np.moveaxis(patches * is_inside[..., None], -1, 1))

    def _sample_taps(self, axis: int, length: int, patch_count: int) -> NDArray[np.int_]:
        """For random outputs, the index along one spatial axis at which each tap reads."""
        offsets = np.arange(self._kernel_shape[axis]) * self._dilations[axis]
        start_padding, end_padding = self._pads[axis::2]
        last_start = max(length + start_padding + end_padding - 1 - offsets[-1], 0)
        starts = np.arange(0, last_start + 1, self._strides[axis]) - start_padding
        return np.asarray(self._generator.choice(starts, (patch_count, 1)) + offsets)

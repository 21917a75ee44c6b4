"""Reducing 16-bit samples to 8 bits. Cameras often use only the low 10, 12 or 14 of them."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dnnpipe.errors import PictureError

BitDepth = Literal[8, 10, 12, 14, 16]
BIT_DEPTHS: tuple[BitDepth, ...] = (8, 10, 12, 14, 16)
_CONTAINER_DEPTH = 16
_EXPANSION_FACTOR = 257  # From 8 bits to 16.


class BitDepthError(PictureError):
    """An image's 16-bit samples do not fit `bit_depth`; or that is None, and they need one."""

    def __init__(self, max_value: int, bit_depth: int | None):
        super().__init__(max_value, bit_depth)
        self.max_value = max_value
        self.bit_depth = bit_depth

    def __str__(self) -> str:
        if self.bit_depth:
            return (
                f"it has samples up to {self.max_value}, but the model's bit depth is "
                f"{self.bit_depth}, for samples up to {2**self.bit_depth - 1}"
            )
        return (
            f"its bit depth is unknown: it has 16-bit samples, but none above {self.max_value}, "
            f"like {find_min_depth(self.max_value)}-bit camera data. Use a model that was trained "
            f"on such images, or scale them to 8 or 16 bits"
        )


def find_min_depth(max_value: int) -> BitDepth:
    return next(depth for depth in BIT_DEPTHS if max_value < 2**depth)


def reduce_depth(samples: NDArray[np.uint16], bit_depth: int | None) -> NDArray[np.uint8]:
    """The high 8 of each sample's `bit_depth` bits. No image is stretched to its own range."""
    max_value = int(samples.max())
    if bit_depth is None:
        is_dark = find_min_depth(max_value) < _CONTAINER_DEPTH
        if is_dark and (samples % _EXPANSION_FACTOR).any():
            raise BitDepthError(max_value, None)
        bit_depth = _CONTAINER_DEPTH
    if max_value >= 2**bit_depth:
        raise BitDepthError(max_value, bit_depth)
    return (samples >> max(bit_depth - 8, 0)).astype(np.uint8)


def resolve_declared_depth(samples: NDArray[np.uint16], significant_bits: int) -> int:
    """The depth of a PNG's samples, given its sBIT chunk.

    The standard has them scaled up to 16 bits. Some cameras store them unscaled all the same.
    """
    shift = _CONTAINER_DEPTH - significant_bits
    if not 0 < shift <= 8 or samples.max() >= 2**significant_bits:
        return _CONTAINER_DEPTH
    # Scaling fills the low bits with zeros, or with a copy of the high ones.
    low_bits = (samples & (2**shift - 1)).astype(np.int32)
    is_scaled = not low_bits.any() or np.abs(low_bits - (samples >> significant_bits)).max() <= 1
    return _CONTAINER_DEPTH if is_scaled else significant_bits

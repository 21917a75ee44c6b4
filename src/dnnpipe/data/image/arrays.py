"""Converting an array of samples to opaque 8-bit pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.image.alpha import composite_alpha
from dnnpipe.data.image.depth import reduce_depth
from dnnpipe.errors import PictureError

CHANNEL_SHAPES = ((), (1,), (3,), (4,))
"""What may follow an image's height and width in its shape."""


def validate_array(array: NDArray[Any]) -> None:
    if array.dtype not in (np.uint8, np.uint16):
        raise PictureError(f"expected an array of uint8 or uint16, got {array.dtype}")
    if array.size == 0 or array.ndim < 2 or array.shape[2:] not in CHANNEL_SHAPES:
        raise PictureError(
            f"expected an array of H x W (gray), H x W x 3 (BGR) or H x W x 4 (BGRA), "
            f"got shape {array.shape}"
        )


def convert_array(array: NDArray[Any], bit_depth: int | None) -> NDArray[np.uint8]:
    """Gray, BGR or BGRA samples of 8 or 16 bits, as gray (H x W) or BGR (H x W x 3)."""
    validate_array(array)
    channel_shape = array.shape[2:]
    has_alpha = channel_shape == (4,)
    if array.dtype == np.uint16:
        array = (
            _reduce_bgra_depth(array, bit_depth) if has_alpha else reduce_depth(array, bit_depth)
        )
    if has_alpha:
        return composite_alpha(array)
    return array[..., 0] if channel_shape == (1,) else array


def _reduce_bgra_depth(bgra: NDArray[np.uint16], bit_depth: int | None) -> NDArray[np.uint8]:
    """Alpha may fill all 16 bits where the colors do not."""
    alpha = bgra[..., 3]
    alpha_depth = max(int(alpha.max()).bit_length(), bit_depth or 16)
    reduced_alpha = (alpha >> (alpha_depth - 8)).astype(np.uint8)
    return np.dstack([reduce_depth(bgra[..., :3], bit_depth), reduced_alpha])

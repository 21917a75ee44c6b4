"""The images that Python programs hold: PIL images, open files, tensors and RGB arrays.

Neither torch nor any plugin is imported: an object of a library exists only if it is loaded.
"""

import io
import sys
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dnnpipe.data.image.decode import MAX_FILE_BYTES, ImageSource
from dnnpipe.data.image.pillow import convert_pillow_image
from dnnpipe.errors import InvalidArgumentError, PictureError, summarize_error

ChannelOrder = Literal["bgr", "rgb"]
ImageLike = Any
"""An `ImageSource`, a PIL image, a binary file object or a torch tensor."""

_CHANNEL_COUNTS = (1, 3, 4)
# Resampling leaves values slightly outside of 0 to 1. Normalization leaves them far outside.
_MAX_OVERSHOOT = 0.01


def validate_channel_order(color: object) -> None:
    if color is not None and color not in get_args(ChannelOrder):
        raise InvalidArgumentError("color", f'expected `color` to be "bgr" or "rgb", got {color!r}')


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_image_object(value: object) -> bool:
    """Whether it is one image that only `convert_image` can turn into an `ImageSource`."""
    return isinstance(value, Image.Image) or hasattr(value, "read") or is_tensor(value)


def convert_image(
    image: ImageLike, color: ChannelOrder | None, bit_depth: int | None
) -> ImageSource:
    """A path, a file's bytes or a BGR array. Anything unknown is left for the decoder to refuse.

    Args:
        image: The image.
        color: The channel order of an array, by default BGR, or of a tensor, by default RGB.
        bit_depth: How many bits of a 16-bit sample are significant.
    """
    if isinstance(image, np.ndarray):
        return _swap_red_and_blue(image) if color == "rgb" else image
    if isinstance(image, Image.Image):
        return convert_pillow_image(image, bit_depth)
    if is_tensor(image):
        pixels = _convert_tensor(image, has_declared_order=color is not None)
        return pixels if color == "bgr" else _swap_red_and_blue(pixels)
    if hasattr(image, "read"):
        return _read_file_object(image)
    source: ImageSource = image
    return source


def _swap_red_and_blue(pixels: NDArray[Any]) -> NDArray[Any]:
    if pixels.ndim < 3 or pixels.shape[-1] not in (3, 4):
        return pixels
    return pixels[..., ::-1] if pixels.shape[-1] == 3 else pixels[..., [2, 1, 0, 3]]


def _convert_tensor(tensor: Any, *, has_declared_order: bool) -> NDArray[Any]:
    """As H x W or H x W x C."""
    if tensor.ndim == 4 and len(tensor) == 1:
        tensor = tensor[0]
    is_planar = tensor.ndim == 3 and len(tensor) in _CHANNEL_COUNTS
    # With its channels last, it may as well come from OpenCV.
    if not (is_planar or tensor.ndim == 2 or (tensor.ndim == 3 and has_declared_order)):
        raise PictureError(
            f"expected a tensor of C x H x W, got shape {tuple(tensor.shape)}. For H x W x C, "
            f'give `color="rgb"` or `color="bgr"`'
        )
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.numel():
        low, high = float(tensor.min()), float(tensor.max())
        if not -_MAX_OVERSHOOT <= low <= high <= 1 + _MAX_OVERSHOOT:
            raise PictureError(
                f"expected a tensor of uint8, or of floats from 0 to 1; got {low:.3g} to "
                f"{high:.3g}. Leave out Normalize: the model does that itself"
            )
        tensor = (tensor.float() * 255).round().clamp(0, 255).byte()
    # A copy, because its owner may overwrite it.
    return np.array((tensor.permute(1, 2, 0) if is_planar else tensor).numpy(), order="C")


def _read_file_object(file: Any) -> bytes:
    if isinstance(file, io.TextIOBase):
        raise PictureError('the file is open as text; open it with the mode "rb"')
    try:
        # A buffer that was just written to is at its end.
        data = file.getvalue() if isinstance(file, io.BytesIO) else file.read(MAX_FILE_BYTES + 1)
    except (OSError, TypeError, ValueError) as error:
        raise PictureError(f"cannot read the file object: {summarize_error(error)}") from error
    if not isinstance(data, bytes):
        raise PictureError(f"expected read() to return bytes, got {type(data).__name__}")
    return data

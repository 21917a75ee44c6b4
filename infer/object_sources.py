"""Converting the PIL images, files, tensors and RGB arrays among a stream's sources."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.failure import Failure
from dnnpipe.data.image.objects import ChannelOrder, convert_image, is_image_object, is_tensor
from dnnpipe.errors import InvalidArgumentError, PictureError
from dnnpipe.infer.sources import Sources, validate_image_stack


def convert_sources(sources: Any, color: ChannelOrder | None, bit_depth: int | None) -> Sources:
    """What `expand_sources` takes. Where nothing needs converting, that is `sources` itself."""
    if isinstance(sources, np.ndarray) and sources.dtype.kind in "OU":  # Of paths.
        sources = sources.tolist()
    if isinstance(sources, np.ndarray):
        validate_image_stack(sources, "sources")
        return convert_image_stack(sources, color)
    if hasattr(sources, "columns"):  # Iterating would give the names of the columns.
        raise InvalidArgumentError("sources", "expected one column of the DataFrame, got all")
    # A text file gives a path on each line, and a tensor with a batch dimension an image on each.
    is_collection = isinstance(sources, io.TextIOBase) or (is_tensor(sources) and sources.ndim > 3)
    if is_image_object(sources) and not is_collection:
        if is_tensor(sources) and sources.ndim == 3 and len(sources) > 1:
            raise InvalidArgumentError(
                "sources",
                f"expected several images, got one tensor of shape {tuple(sources.shape)}; "
                f"use classify(), or N x C x H x W",
            )
        sources = [sources]
    is_one_source = isinstance(sources, (str, os.PathLike, bytes, bytearray, memoryview))
    if is_one_source or not isinstance(sources, Iterable):
        return sources  # type: ignore[no-any-return]
    if isinstance(sources, (list, tuple)) and not needs_conversion(sources, color):
        return sources
    return _convert_lazily(sources, color, bit_depth)


def needs_conversion(sources: Sequence[object], color: ChannelOrder | None) -> bool:
    """It runs no Python for each source, which matters for many tiny arrays."""
    if not isinstance(sources, (list, tuple)):  # Another sequence may load lazily.
        return color == "rgb" or (len(sources) > 0 and is_image_object(sources[0]))
    examples = dict(zip(map(type, sources), sources, strict=True)).values()
    return color == "rgb" or any(map(is_image_object, examples))


def convert_image_stack(images: NDArray[Any], color: ChannelOrder | None) -> NDArray[Any]:
    return images if images.ndim < 4 else np.asarray(convert_image(images, color, None))


def _convert_lazily(
    sources: Iterable[Any], color: ChannelOrder | None, bit_depth: int | None
) -> Iterator[Any]:
    """On the caller's thread, because a generator may close a file once it has yielded it."""
    # A DataLoader yields batches.
    images = chain.from_iterable(
        source if is_tensor(source) and source.ndim == 4 else [source] for source in sources
    )
    for index, source in enumerate(images):
        try:
            yield convert_image(source, color, bit_depth)
        except PictureError as error:
            yield Failure(f"#{index}", str(error))

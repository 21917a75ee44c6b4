"""Expanding the paths, globs, videos, cameras and arrays that a user names into one stream."""

import enum
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.discovery import find_images
from dnnpipe.data.failure import Failure
from dnnpipe.data.formats import IMAGE_SUFFIX, VIDEO_SUFFIX, is_video
from dnnpipe.data.image.decode import ImageSource, read_file
from dnnpipe.data.video import Frame, parse_camera_index, read_frames
from dnnpipe.errors import InvalidArgumentError, PictureError
from dnnpipe.infer.regions import Region
from dnnpipe.infer.stdin import STDIN, StandardInput
from dnnpipe.utils.files import PathLike
from dnnpipe.utils.urls import is_url, redact_url, resembles_url

_MAX_CHANNELS = 4


class NamedImage(NamedTuple):
    """An image that is not decoded yet, and the name that its result gets."""

    name: str
    source: ImageSource
    frame: Frame | None = None
    mtime_ns: int | None = None
    """Set by `read_content`, where `source` is the content of the file called `name`."""
    region: Region | None = None


class StreamEvent(enum.Enum):
    FLUSH = enum.auto()
    """The next item may take long to arrive, so no earlier one should wait for it."""


FLUSH: Final = StreamEvent.FLUSH
StreamItem = NamedImage | Failure | StreamEvent
Sources = Iterable[ImageSource | int | StandardInput | Failure] | ImageSource | int
ExcludeFile = Callable[[str, str], bool]
"""From a directory or glob, and a file that it led to, to whether to leave that file out."""


def expand_sources(
    sources: Sources,
    every: int = 1,
    exclude: ExcludeFile | None = None,
    copy_array: Callable[[NDArray[Any]], NDArray[Any]] = np.ndarray.copy,
) -> Iterator[StreamItem]:
    """Expand directories, globs and videos, of which it takes every `every`th frame.

    `copy_array` is applied to each array that its owner may overwrite before a worker reads it.
    """
    if isinstance(sources, np.ndarray):
        validate_image_stack(sources, "sources")
    if isinstance(sources, (str, os.PathLike, bytes, bytearray, memoryview, int)):
        sources = [sources]
    if isinstance(sources, io.BufferedIOBase) or not isinstance(sources, Iterable):
        raise InvalidArgumentError(
            "sources", f"expected paths or images, got {type(sources).__name__}"
        )

    # A worker reads an item after the next is requested, and a camera loop may reuse its buffer.
    may_reuse_buffers = not isinstance(sources, (list, tuple, np.ndarray))
    for index, source in enumerate(sources):
        if isinstance(source, np.ndarray):
            yield NamedImage(f"#{index}", copy_array(source) if may_reuse_buffers else source)
        elif isinstance(source, (bytearray, memoryview)):
            yield NamedImage(f"#{index}", bytes(source))
        elif isinstance(source, Failure):
            yield source
        elif isinstance(source, StandardInput):
            yield from _expand_stdin(source, every, exclude)
        elif (camera_index := _get_camera_index(source)) is not None:
            yield from _expand_video(f"camera {camera_index}", camera_index, every)
        elif isinstance(source, str) and is_url(source):
            yield from _expand_video(get_source_name(source, index), source, every)
        elif isinstance(source, (str, os.PathLike)):
            yield from _expand_path(source, every, exclude)
        else:
            yield NamedImage(f"#{index}", source)  # type: ignore[arg-type]  # Decoding checks it.


def get_source_name(source: object, index: int) -> str:
    """A URL is redacted, so its index tells it from other streams of the same host."""
    if not isinstance(source, (str, os.PathLike)):
        return f"#{index}"
    name = os.fspath(source)
    return f"{redact_url(name)}#{index}" if resembles_url(name) else name


def read_content(image: NamedImage) -> NamedImage:
    """Replace a path with the file's content."""
    if not isinstance(image.source, (str, os.PathLike)):
        return image
    content = read_file(image.source)
    mtime_ns = time.time_ns()
    with suppress(OSError):  # It may be deleted already.
        mtime_ns = Path(image.source).stat().st_mtime_ns
    return image._replace(source=content, mtime_ns=mtime_ns)


def may_have_frames(name: str) -> bool:
    if name == STDIN or is_url(name) or parse_camera_index(name) is not None:
        return True
    return bool(VIDEO_SUFFIX.search(name)) or is_video(name)


def is_single_image_file(sources: Sources) -> bool:
    if not (isinstance(sources, list) and len(sources) == 1 and isinstance(sources[0], str)):
        return False
    return bool(IMAGE_SUFFIX.search(sources[0])) and os.path.isfile(sources[0])  # noqa: PTH113


def is_image_stack(array: NDArray[Any]) -> bool:
    """False if `array` has the shape of one image, whose rows would pass for images."""
    return array.ndim > 3 or (array.ndim == 3 and array.shape[2] > _MAX_CHANNELS)


def validate_image_stack(array: NDArray[Any], parameter: str) -> None:
    if not is_image_stack(array):
        raise InvalidArgumentError(
            parameter,
            f"expected several images, got one array of shape {array.shape}; use classify()",
        )


def _get_camera_index(source: object) -> int | None:
    if type(source) is int:
        return source
    return parse_camera_index(source) if isinstance(source, str) else None


def _expand_path(path: PathLike, every: int, exclude: ExcludeFile | None) -> Iterator[StreamItem]:
    name = os.fspath(path)
    if resembles_url(name):
        cause = "expected a path, got a URL; give it whole, as an argument or a str"
        yield Failure(redact_url(name), cause)
        return
    try:
        for file_path in find_images(path):
            if exclude and file_path != name and exclude(name, file_path):
                continue
            if is_video(file_path):
                yield from _expand_video(file_path, Path(file_path), every)
            else:
                yield NamedImage(file_path, file_path)
    except PictureError as error:
        yield Failure(name, str(error))


def _expand_video(name: str, source: Path | str | int, every: int) -> Iterator[StreamItem]:
    if not isinstance(source, Path):
        yield FLUSH
    try:
        with closing(read_frames(source, every, name)) as frames:
            for frame in frames:
                yield NamedImage(name, frame.pixels, frame)
    except PictureError as error:
        yield Failure(name, str(error))


def _expand_stdin(
    stdin: StandardInput, every: int, exclude: ExcludeFile | None
) -> Iterator[StreamItem]:
    yield FLUSH
    try:
        for entries in stdin.read_entries():
            for entry in entries:
                if isinstance(entry, bytes):
                    yield NamedImage(STDIN, entry)
                else:
                    yield from _expand_path(entry, every, exclude)
            yield FLUSH
    except PictureError as error:
        yield Failure(STDIN, str(error))

"""Listing and reading images, on a disk or in object storage."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
from pyarrow import fs

from dnnpipe.data.discovery import find_images, get_natural_sort_key, is_ignored_name
from dnnpipe.data.failure import Failure
from dnnpipe.data.formats import IMAGE_SUFFIX
from dnnpipe.data.image.decode import MAX_FILE_BYTES, read_file
from dnnpipe.errors import InvalidArgumentError, PictureError, summarize_error
from dnnpipe.infer.sources import NamedImage
from dnnpipe.utils.files import PathLike, get_file_signature
from dnnpipe.utils.logging import escape_unprintable
from dnnpipe.utils.urls import is_url, redact_urls


class InputFile(NamedTuple):
    source: str
    """Its name in the results: an absolute path, or a URI with no secrets."""
    signature: str
    """Its size and time, which change when it does."""
    path: str
    uri: str = ""
    """What the user named, if it is in object storage."""


def list_input_files(source_path: PathLike) -> Iterator[InputFile]:
    name = os.fspath(source_path)
    try:
        if is_url(name):
            yield from _list_objects(name)
            return
        for image_path in find_images(source_path):
            path = str(Path(image_path).absolute())
            if ".." in Path(path).parts:  # After a link, it does not lead where it seems to.
                path = str(Path(path).parent.resolve() / Path(path).name)
            # Parquet holds only UTF-8.
            source = escape_unprintable(path) if re.search("[\ud800-\udfff]", path) else path
            yield InputFile(source, get_file_signature(path), path)
    except (OSError, PictureError, pyarrow.ArrowException) as error:
        cause = summarize_error(redact_urls(str(error), [name]))
        # Without the original error, whose text a traceback would show.
        raise InvalidArgumentError(
            "inputs", f"cannot list {redact_urls(name, [name])}: {cause}"
        ) from None


def read_input_file(file: InputFile) -> NamedImage | Failure:
    try:
        return NamedImage(file.source, _read_bytes(file))
    except PictureError as error:
        return Failure(file.source, str(error))


def _read_bytes(file: InputFile) -> bytes:
    if not file.uri:
        return read_file(file.path)
    try:
        with _open_file_system(file.uri)[0].open_input_file(file.path) as stream:
            if stream.size() > MAX_FILE_BYTES:
                raise PictureError(f"too large: the limit is {MAX_FILE_BYTES >> 20} MiB a file")
            return bytes(stream.read())
    except OSError as error:
        raise PictureError(summarize_error(error)) from error


@lru_cache(64)
def _open_file_system(uri: str) -> tuple[Any, str]:
    file_system, path = fs.FileSystem.from_uri(uri)
    return file_system, path


def _list_objects(uri: str) -> Iterator[InputFile]:
    file_system, root = _open_file_system(uri)
    entries = [file_system.get_file_info(root)]
    if not entries[0].is_file:
        entries = [
            entry
            for entry in file_system.get_file_info(fs.FileSelector(root, recursive=True))
            if entry.is_file
            and IMAGE_SUFFIX.search(entry.path)
            and not any(map(is_ignored_name, entry.path[len(root) :].split("/")))
        ]
    if not entries:
        raise PictureError("it holds no images")
    scheme = uri.partition("://")[0].lower()
    for entry in sorted(entries, key=lambda entry: get_natural_sort_key(entry.path)):
        yield InputFile(
            f"{scheme}://{entry.path}", f"{entry.size}:{entry.mtime_ns}", entry.path, uri
        )

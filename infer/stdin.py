"""Standard input as a source: it holds one image, or a list of paths."""

import codecs
import io
import os
import re
from collections.abc import Iterator, Sequence

from dnnpipe.data.formats import detect_image_format, has_video_signature
from dnnpipe.data.image.decode import MAX_FILE_BYTES
from dnnpipe.errors import PictureError

STDIN = "-"
_BINARY_BYTE = re.compile(rb"[\0-\x08]")
_BLOCK_BYTES = 2**16
_MAX_LINE_BYTES = 2**15
_MIN_HEADER_BYTES = 32


class LiteralPath(os.PathLike[str]):
    """A path as it was written, which is never a glob, a camera or a URL.

    `Path` would normalize `./a.jpg`, and with it the result's name.
    """

    def __init__(self, name: str):
        self._name = name

    def __fspath__(self) -> str:
        return self._name


class StandardInput:
    def __init__(self, stream: io.BufferedIOBase):
        self._stream = stream

    def read_entries(self) -> Iterator[Sequence[bytes | LiteralPath]]:
        """Yield the image's bytes, or the paths as they arrive. Raises `PictureError`."""
        header = self._read_header()
        if detect_image_format(header):
            yield [header + self._stream.read(MAX_FILE_BYTES)]
            return
        if content := _describe_unsupported_content(header):
            raise PictureError(f"expected one image, or a list of paths in UTF-8; got {content}")

        delimiter = b"\0" if b"\0" in header else b"\n"
        block = header.removeprefix(codecs.BOM_UTF8)
        partial_line = b""
        while block or partial_line:
            *lines, partial_line = (partial_line + (block or delimiter)).split(delimiter)
            if len(partial_line) > _MAX_LINE_BYTES or any(map(_BINARY_BYTE.search, lines)):
                raise PictureError("expected one image, or a list of paths; got other data")
            if delimiter == b"\n":
                lines = [line.removesuffix(b"\r") for line in lines]
            yield [LiteralPath(os.fsdecode(line)) for line in lines if line]
            if block:
                block = self._stream.read1(_BLOCK_BYTES)

    def _read_header(self) -> bytes:
        """Enough bytes to detect a format, without waiting for more than the first path."""
        header = b""
        while len(header) < _MIN_HEADER_BYTES and not header.endswith((b"\n", b"\0")):
            block = self._stream.read1(_BLOCK_BYTES)
            if not block:
                break
            header += block
        return header


def _describe_unsupported_content(header: bytes) -> str | None:
    if not header:
        return "nothing"
    if header.startswith(codecs.BOM_UTF16_LE):
        return "UTF-16 text"
    if has_video_signature(header) and _BINARY_BYTE.search(header):  # Text can start like one.
        return "a video"
    return None

"""Reading request bodies into memory, within the limits on their size and their time."""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from dnnpipe.serve.limits import Limits
from dnnpipe.serve.responses import CONTENT_TOO_LARGE, HttpError

HAS_READ_BODY = "dnnpipe.has_read_body"
"""A key in the ASGI scope."""

_COMPRESSED_ENCODINGS = ("gzip", "deflate")
_ZLIB_OR_GZIP_HEADER = 32 + zlib.MAX_WBITS

T = TypeVar("T")


class BodyReader:
    """Only the event loop's thread uses it."""

    def __init__(self, limits: Limits):
        self._limits = limits
        self._buffered_byte_count = 0
        # One thread, which also bounds the memory that parsing takes.
        self._parser_thread = ThreadPoolExecutor(1, "dnnpipe-parser")

    @asynccontextmanager
    async def read_body(
        self, request: Request, parse: Callable[[bytes], T], *, is_slow: bool = True
    ) -> AsyncIterator[T]:
        """The parsed body, which counts toward `max_buffered_bytes` until the context exits.

        If `parse` is slow, it runs off the event loop.
        """
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", *_COMPRESSED_ENCODINGS):
            raise HttpError(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
                f"expected Content-Encoding gzip, deflate or none, got {encoding}",
            )
        self._validate_size(int(request.headers.get("content-length", 0)))
        reserved_count = 0

        def reserve_bytes(count: int) -> None:
            nonlocal reserved_count
            if self._buffered_byte_count + count > self._limits.max_buffered_bytes:
                raise HttpError(
                    HTTPStatus.SERVICE_UNAVAILABLE,
                    f"the server holds {self._limits.max_buffered_bytes / 2**20:g} MiB of "
                    f"requests, which is its limit; try again",
                )
            self._buffered_byte_count += count
            reserved_count += count

        try:
            body = await self._receive_body(request, reserve_bytes)
            if encoding in _COMPRESSED_ENCODINGS:
                body = await self._run_parser(self._decompress, body)
                reserve_bytes(len(body))
            content = await self._run_parser(parse, body) if is_slow else parse(body)
            del body  # `content` may be a copy of it.
            yield content
        finally:
            self._buffered_byte_count -= reserved_count

    async def _run_parser(self, parse: Callable[[bytes], T], body: bytes) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._parser_thread, parse, body)

    async def _receive_body(self, request: Request, reserve_bytes: Callable[[int], None]) -> bytes:
        limits = self._limits
        deadline = time.monotonic() + limits.body_timeout_seconds
        body = bytearray()
        while not request.scope.get(HAS_READ_BODY):
            timeout = min(limits.idle_timeout_seconds, deadline - time.monotonic())
            try:
                message = await asyncio.wait_for(request.receive(), timeout)
            except asyncio.TimeoutError:
                raise HttpError(
                    HTTPStatus.REQUEST_TIMEOUT,
                    f"the body must arrive within {limits.body_timeout_seconds:g} s, with no "
                    f"pause of {limits.idle_timeout_seconds:g} s",
                ) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            request.scope[HAS_READ_BODY] = not message.get("more_body")
            chunk = message.get("body", b"")
            self._validate_size(len(body) + len(chunk))
            reserve_bytes(len(chunk))
            body += chunk
        return bytes(body)

    def _decompress(self, body: bytes) -> bytes:
        decompressor = zlib.decompressobj(_ZLIB_OR_GZIP_HEADER)
        try:
            body = decompressor.decompress(body, self._limits.max_body_bytes + 1)
        except zlib.error as error:
            raise HttpError(
                HTTPStatus.BAD_REQUEST, f"cannot decompress the body: {error}"
            ) from None
        self._validate_size(len(body))
        if not decompressor.eof:
            raise HttpError(HTTPStatus.BAD_REQUEST, "the compressed body is truncated")
        return body

    def _validate_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_body_bytes:
            raise HttpError(
                CONTENT_TOO_LARGE,
                f"the body is too large; the limit is {self._limits.max_body_bytes / 2**20:g} MiB",
            )

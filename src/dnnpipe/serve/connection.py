"""The limits that ASGI cannot apply: on connections, on headers and on clients that do not read."""

import asyncio
import re
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dnnpipe.serve.limits import Limits
from dnnpipe.serve.responses import HttpError

_UPGRADE_HEADER = re.compile(rb"(?<=\n)upgrade: *h2c\r\n", re.IGNORECASE)


class LimitedProtocol(HttpToolsProtocol):
    """Uvicorn's own protocol waits for headers without end, and buffers any amount of them."""

    def __init__(self, limits: Limits, **arguments: Any):
        super().__init__(**arguments)
        self._limits = limits
        self._header_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._is_reading_headers = False
        self._is_reading_body = False
        self._header_byte_count = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()
        if len(self.connections) > self._limits.max_connections:
            self._close_with_error(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"too many connections; the limit is {self._limits.max_connections}",
            )

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel_timer(self._header_timer)
        _cancel_timer(self._write_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if not self._is_reading_body:
            data = _remove_upgrade_header(bytes(data))
        super().data_received(data)
        if self._is_reading_headers:  # The parser buffers a header until it is complete.
            self._header_byte_count += len(data)
            self._check_header_size(self._header_byte_count)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_reading_headers = True
        self._header_byte_count = 0

    def on_headers_complete(self) -> None:
        self._is_reading_headers = False
        self._is_reading_body = True
        _cancel_timer(self._header_timer)
        self._check_header_size(len(self.url) + sum(len(k) + len(v) for k, v in self.headers))
        if self.transport.is_closing():
            raise ConnectionAbortedError  # It stops the parser.
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_reading_body = False
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        self._close_with_error(HTTPStatus.BAD_REQUEST, "the request is not valid HTTP/1.1")

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._start_header_timer()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        timeout = self._limits.idle_timeout_seconds
        self._write_timer = self.loop.call_later(timeout, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel_timer(self._write_timer)
        super().resume_writing()

    def _check_header_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_header_bytes:
            self._close_with_error(
                HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
                f"the headers are larger than {self._limits.max_header_bytes} bytes",
            )

    def _start_header_timer(self) -> None:
        _cancel_timer(self._header_timer)
        timeout = self._limits.idle_timeout_seconds
        self._header_timer = self.loop.call_later(timeout, self._time_out)

    def _time_out(self) -> None:
        if self._is_reading_headers:
            self._close_with_error(
                HTTPStatus.REQUEST_TIMEOUT,
                f"the headers did not arrive within {self._limits.idle_timeout_seconds:g} s",
            )
        self.transport.abort()

    def _close_with_error(self, status: HTTPStatus, message: str) -> None:
        if self.transport.is_closing():
            return
        response = HttpError(status, message).create_response()
        response.headers["connection"] = "close"
        status_line = f"HTTP/1.1 {status.value} {status.phrase}".encode()
        header_lines = map(b": ".join, response.raw_headers)
        self.transport.write(b"\r\n".join([status_line, *header_lines, b"", response.body]))
        self.transport.close()


def _remove_upgrade_header(data: bytes) -> bytes:
    """Java's client offers HTTP/2 by default, and httptools would then drop the request's body."""
    end = data.find(b"\r\n\r\n")
    match = _UPGRADE_HEADER.search(data, 0, len(data) if end < 0 else end + 2)
    return data[: match.start()] + data[match.end() :] if match else data


def _cancel_timer(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()

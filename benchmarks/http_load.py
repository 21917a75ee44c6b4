"""A light HTTP load generator, so that on a small machine it takes little from the server."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

HOST = "127.0.0.1"
STARTUP_TIMEOUT_SECONDS = 90


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class LoadResult(NamedTuple):
    requests_per_second: float
    median_ms: float
    p99_ms: float
    generator_cpu_fraction: float
    """Of all cores."""


def format_request(body: bytes, content_type: str = "application/octet-stream") -> bytes:
    head = f"POST /classify HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def format_form_request(image: bytes) -> bytes:
    boundary = "7f3c9a1e5b2d4c68a0e1f2b3c4d5e6f7"
    head = 'Content-Disposition: form-data; name="image"; filename="a.jpg"\r\n'
    head += "Content-Type: image/jpeg\r\n"
    body = f"--{boundary}\r\n{head}\r\n".encode() + image + f"\r\n--{boundary}--\r\n".encode()
    return format_request(body, f"multipart/form-data; boundary={boundary}")


async def read_response(reader: asyncio.StreamReader) -> Response:
    status_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = dict(line.lower().split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers["content-length"]))
    return Response(int(status_line.split()[1]), headers, body)


async def send_request(port: int, request: bytes) -> Response:
    """On a connection of its own."""
    reader, writer = await asyncio.open_connection(HOST, port)
    with contextlib.closing(writer):
        writer.write(request)
        return await read_response(reader)


async def measure_load(
    port: int, requests: Sequence[bytes], client_count: int, seconds: float
) -> LoadResult:
    """Each client keeps its connection, and sends a request as soon as it has a response."""
    latencies = []
    remaining_requests = cycle(requests)
    start, cpu_start = time.perf_counter(), time.process_time()

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection(HOST, port)
        with contextlib.closing(writer):
            while (request_start := time.perf_counter()) < start + seconds:
                writer.write(next(remaining_requests))
                response = await read_response(reader)
                assert response.status == 200, response
                latencies.append(time.perf_counter() - request_start)

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    elapsed = time.perf_counter() - start
    cpu_fraction = (time.process_time() - cpu_start) / elapsed / len(os.sched_getaffinity(0))
    median, p99 = np.percentile(latencies, [50, 99]) * 1000
    return LoadResult(len(latencies) / elapsed, median, p99, cpu_fraction)


@contextlib.contextmanager
def start_server(
    command: Sequence, port: int, request: bytes, **variables: str
) -> Iterator[subprocess.Popen]:
    """Wait until it answers `request`. Afterwards, end it and its workers."""
    process = subprocess.Popen(
        list(map(str, command)),
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while True:
            with contextlib.suppress(OSError, EOFError):
                if asyncio.run(send_request(port, request)).status == 200:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command} did not start")
            time.sleep(0.2)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

"""A real server on a thread or in a process, and a client from the standard library."""

import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

from dnnpipe.serve.server import ServerOptions, open_server
from tests.helpers import create_color_image, edit_model, encode_image

TIMEOUT_SECONDS = 60
RED_PNG = encode_image(create_color_image("red", 200))


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def document(self):
        return json.loads(self.body)


class Client:
    def __init__(self, url):
        self.url = url
        self.port = int(url.rpartition(":")[2])

    def send(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        with closing(connection):
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    def open_socket(self, first_bytes=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)
        connection.sendall(first_bytes)
        return connection

    def read_metric(self, series):
        match = re.search(f"^{re.escape(series)} (.*)", self.send("/metrics").body.decode(), re.M)
        return float(match[1]) if match else 0


@contextmanager
def run_server(*model_paths, **options):
    with open_server(model_paths, ServerOptions(port=0, **options)) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield Client(server.url)
        finally:
            server.stop()
            thread.join()


@contextmanager
def start_server_process(*arguments, python=sys.executable, **options):
    """Yields the process, whose stderr is a pipe, and a client."""
    command = [python, "-m", "dnnpipe", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            lines = []
            while not (lines and lines[-1].startswith("serving at")):
                lines.append(process.stderr.readline())
                assert lines[-1], lines
            yield process, Client(lines[-1].split()[-1])
        finally:
            process.kill()


def format_request_head(content_length):
    lines = ["POST /classify HTTP/1.1", "Host: localhost", f"Content-Length: {content_length}"]
    return "\r\n".join([*lines, "", ""]).encode()


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Response(response.status, response.headers, response.read())


def encode_form(*parts):
    """Each part is the end of a Content-Disposition, and the content. Returns body and headers."""
    body = b"".join(
        f"--boundary\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode()
        + content
        + b"\r\n"
        for disposition, content in parts
    )
    return body + b"--boundary--\r\n", {"Content-Type": "multipart/form-data; boundary=boundary"}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def relabel_model(model_path, output_path, labels):
    return edit_model(model_path, output_path, lambda _, metadata: metadata.update(labels=labels))

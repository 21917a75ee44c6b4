"""Who may send requests, and how much."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.infer.loader import SessionOptions
from dnnpipe.serve.access import AccessPolicy
from dnnpipe.serve.limits import Limits
from tests.helpers import create_scene, encode_image
from tests.serve.helpers import RED_PNG, format_request_head, read_response, run_server, wait_until

API_KEY = "0123456789abcdef"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LocalHost:80"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, 200),
        ({"Host": "example.com"}, 403),
        ({"Host": "127.0.0.1.example.com", "Origin": "http://127.0.0.1.example.com"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_page_from_elsewhere_is_refused(headers, status, client):
    assert client.send("/classify", RED_PNG, headers).status == status


def test_another_address_needs_a_long_key():
    AccessPolicy().validate_address("::1")
    AccessPolicy(API_KEY).validate_address("0.0.0.0")
    with pytest.raises(InvalidArgumentError, match="needs an API key"):
        AccessPolicy().validate_address("0.0.0.0")
    with pytest.raises(InvalidArgumentError, match="16 or more") as raised:
        AccessPolicy("secret")
    assert "secret" not in str(raised.value)
    assert API_KEY not in repr(AccessPolicy(API_KEY))


def test_with_a_key_only_the_page_and_the_health_checks_are_public(color_model):
    with run_server(color_model, access_policy=AccessPolicy(API_KEY)) as client:
        for path in ("/", "/page.js", "/v2/health/ready"):
            assert client.send(path).status == 200
        for path in ("/models", "/metrics", "/openapi.json", "/v2/models/model/ready", "/other"):
            assert client.send(path).status == 401
        for key, status in [(API_KEY, 200), (API_KEY[:-1], 401), ("é", 401)]:
            headers = {"Authorization": f"Bearer {key}", "Host": "edge-box:8000"}
            assert client.send("/classify", RED_PNG, headers).status == status


def test_sizes_are_limited(color_model):
    limits = Limits(max_body_bytes=2**20, max_pixels=5000, max_json_bytes=100)
    with run_server(color_model, limits=limits) as client:
        # The client is still sending when the error is written.
        assert (
            "1 MiB" in client.send("/classify", bytes(2**24), {"Connection": "close"}).body.decode()
        )
        assert client.send("/classify", iter([bytes(2**19)] * 3)).status == 413
        bomb = gzip.compress(bytes(2**24))
        assert client.send("/classify", bomb, {"Content-Encoding": "gzip"}).status == 413
        for image_format in ("JPEG", "PNG", "WEBP"):
            response = client.send("/classify", encode_image(create_scene(100, 60), image_format))
            assert (response.status, b"megapixels" in response.body) == (413, True)
        assert client.send("/v2/models/model/infer", bytes(101)).status == 413
        assert client.send("/", headers={"Name": "a" * 2**16}).status == 431
        with client.open_socket(b"GET / HTTP/1.1\r\nName: " + b"a" * 2**16) as connection:
            assert read_response(connection).status == 431
        assert client.send("/classify", RED_PNG).status == 200


@pytest.mark.parametrize("first_bytes", [b"POST /clas", format_request_head(9) + b"a"])
def test_a_stalled_client_times_out(first_bytes, color_model):
    with (
        run_server(color_model, limits=Limits(idle_timeout_seconds=0.2)) as client,
        client.open_socket(first_bytes) as connection,
        client.open_socket() as idle_connection,
    ):
        assert read_response(connection).status == 408
        assert connection.recv(1) == idle_connection.recv(1) == b""


def test_buffered_bodies_and_connections_are_limited(color_model):
    limits = Limits(max_buffered_bytes=len(RED_PNG) + 50, max_connections=4)
    with run_server(color_model, limits=limits) as client:
        with client.open_socket(format_request_head(999) + bytes(99)):
            wait_until(lambda: client.send("/classify", RED_PNG).status == 503)
        wait_until(lambda: client.send("/classify", RED_PNG).status == 200)
        connections = [client.open_socket() for _ in range(5)]
        assert b"too many connections" in read_response(connections[-1]).body
        for connection in connections:
            connection.close()


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_entry(color_model, worker_gate):
    options = {"limits": Limits(max_queue_length=1), "session_options": SessionOptions(threads=1)}
    with run_server(color_model, **options) as client, ThreadPoolExecutor() as pool:
        running = pool.submit(client.send, "/classify", RED_PNG)
        wait_until(lambda: worker_gate.batch_sizes)
        with client.open_socket(format_request_head(len(RED_PNG)) + RED_PNG):
            wait_until(lambda: client.read_metric("dnnpipe_queue_depth") == 1)
            response = client.send("/classify", RED_PNG)
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
        wait_until(lambda: client.read_metric("dnnpipe_queue_depth") == 0)
        worker_gate.is_open.set()
        assert running.result().document["label"] == "red"
    assert worker_gate.batch_sizes == [1]

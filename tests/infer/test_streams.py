"""Streams over HTTP on loopback. tests/matrix/test_streams.py has a real RTSP server."""

import os
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import dnnpipe
from dnnpipe import DnnpipeError, PictureError
from dnnpipe.data import video
from tests.helpers import COLORS, create_color_image, encode_image, run_cli, write_video

LABELS = [*COLORS] * 10
SECRET_URL = "http://SECRET:SE@CRET@{}/user=admin&password=SECRET.mjpg?key=SECRET"


@pytest.fixture(autouse=True)
def short_reconnect_timeout(monkeypatch):
    monkeypatch.setattr(video, "RECONNECT_TIMEOUT_SECONDS", 1)


@contextmanager
def serve(*responders):
    """Each request gets the next responder. One that is None, or past the last, gets a 503."""
    remaining_responders = list(responders)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if remaining_responders and (respond := remaining_responders.pop(0)):
                self.send_response(200)
                with suppress(ConnectionError):
                    respond(self)
            else:
                self.send_error(503)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def send_motion_jpeg(*steps):
    """A responder. A step is a color and a frame count, or an event to wait for."""

    def respond(request):
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=b")
        request.end_headers()
        for step in steps:
            if isinstance(step, threading.Event):
                assert step.wait(30)
                continue
            jpeg = encode_image(create_color_image(step[0]), "JPEG")
            header = f"--b\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            request.wfile.write((header.encode() + jpeg + b"\r\n") * step[1])

    return respond


def send_file(data):
    def respond(request):
        request.send_header("Content-Length", len(data))
        request.end_headers()
        request.wfile.write(data)

    return respond


def join_capture_thread():
    for thread in threading.enumerate():
        if thread.name == "dnnpipe-capture":
            thread.join(30)


def test_a_slow_consumer_gets_the_newest_frame_and_the_end_is_a_failure(classifier):
    first_taken = threading.Event()
    with serve(send_motion_jpeg(("blue", 500), first_taken, ("red", 100))) as host:
        results = classifier.classify_many(SECRET_URL.format(host))
        first = next(results)
        first_taken.set()
        join_capture_thread()
        last, failure = results
    assert (first.source, first.label) == (f"http://{host}#0", "blue")
    assert (last.frame, last.label) == (599, "red")
    assert "did not come back within 1 s" in failure.error


def test_a_dropped_stream_is_reconnected_and_its_gap_reported(classifier, logs, monkeypatch):
    monkeypatch.setattr(video, "RECONNECT_TIMEOUT_SECONDS", 30)
    first_taken = threading.Event()
    first_connection = send_motion_jpeg(("blue", 500), first_taken)
    with serve(first_connection, None, None, send_motion_jpeg(("red", 500))) as host:
        results = classifier.classify_many(f"http://{host}/live")
        assert next(results).label == "blue"
        first_taken.set()
        resumed = next(result for result in results if result.label == "red")
        results.close()
    # At FFmpeg's 25 frames a second, for a backoff of 0.25, 0.5 and 1 s.
    assert resumed.frame >= 500 + 25 * 1.75 - 1
    assert "dropped after frame 499" in logs.text
    assert "is back after a gap of" in logs.text
    join_capture_thread()
    assert "dnnpipe-capture" not in [thread.name for thread in threading.enumerate()]


def test_a_stream_that_stalls_is_an_error(classifier, monkeypatch):
    monkeypatch.setattr(video, "TIMEOUT_SECONDS", 2)
    ended = threading.Event()
    with serve(send_motion_jpeg(("red", 500), ended)) as host:
        *_, last = classifier.classify_many(f"http://{host}/live")
        ended.set()
    assert "stopped sending" in last.error


def test_a_file_at_a_url_loses_no_frame(classifier, tmp_path):
    def classify_file(data, name):
        with serve(*[send_file(data)] * 9) as host:
            return list(classifier.classify_many(f"http://{host}/{name}"))

    data = write_video(tmp_path / "v.avi", LABELS).read_bytes()
    assert [result.label for result in classify_file(data, "v.avi")] == LABELS
    [page] = classify_file(b"<html>", "v.avi")
    [still_image] = classify_file(encode_image(create_color_image("red"), "JPEG"), "a.jpg")
    assert "no stream there" in page.error
    assert "got one image" in still_image.error


def test_recordings_are_named_by_host_and_position(classifier, tmp_path, logs, capfd):
    with serve(send_motion_jpeg(("red", 300)), None, None, None) as host:
        url = SECRET_URL.format(host)
        options = {"save": tmp_path / "saved", "sort_into": tmp_path / "sorted"}
        results = list(classifier.classify_many([url, f"{url}2"], **options))
    assert {result.source for result in results} == {f"http://{host}#0", f"http://{host}#1"}
    assert [path.name for path in tmp_path.glob("saved/*")] == [f"{host.replace(':', '_')}#0.mp4"]
    assert "CRET" not in f"{results} {list(tmp_path.rglob('*'))} {logs.text} {capfd.readouterr()}"


@pytest.mark.parametrize(
    "arguments",
    [
        "classify MODEL URL --format jsonl",
        "classify URL MODEL",
        "classify MODEL -",
        "classify MODEL URL --ray --out OUT",
        "classify MODEL --url=URL",
        "eval MODEL URL",
        "inspect MODEL URL",
        "bench MODEL URL",
        "URL",
    ],
)
def test_no_command_shows_a_secret(model, tmp_path, arguments):
    with serve() as host:
        url, paths = SECRET_URL.format(host), {"MODEL": model, "OUT": tmp_path}
        resolved_arguments = [
            paths.get(word, word.replace("URL", url)) for word in arguments.split()
        ]
        result = run_cli(*resolved_arguments, input=f"{url}\n")
    assert result.returncode in (1, 2)
    assert "CRET" not in result.stdout + result.stderr
    assert "http://" in result.stdout + result.stderr or "--url" in result.stderr


def test_a_traceback_shows_no_secret(classifier):
    url = SECRET_URL.format("camera")
    with pytest.raises(PictureError, match="got a URL") as raised:
        classifier.classify(url)
    assert "CRET" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("misspell", [" {}".format, Path, lambda url: url.replace("//", "/", 1)])
def test_a_url_that_is_taken_for_a_path_shows_no_secret(classifier, model, misspell):
    url = SECRET_URL.format("camera")
    assert "CRET" not in str(list(classifier.classify_many([misspell(url)])))
    with pytest.raises(DnnpipeError) as raised:
        dnnpipe.evaluate(model, misspell(url))
    assert "CRET" not in str(raised.value)


def test_ffmpeg_logs_no_secret_from_python(model):
    script = (
        "import sys, dnnpipe; print(*dnnpipe.Classifier(sys.argv[1]).classify_many(sys.argv[2]))"
    )
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n0.ts\n#EXT-X-ENDLIST\n"
    environment = {key: value for key, value in os.environ.items() if "FFMPEG" not in key}
    with serve(send_file(playlist)) as host:
        command = [sys.executable, "-c", script, model, f"http://me:SECRET@{host}/SECRET/a.m3u8"]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, env=environment)
    assert b"no stream there" in output
    assert b"SECRET" not in output

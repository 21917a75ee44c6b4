"""Real streams: RTSP from MediaMTX, in a loopback-only namespace, and HTTP from FFmpeg."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from dnnpipe import Classifier
from tests.infer.test_streams import serve
from tests.matrix.environment import Environment
from tests.matrix.namespace import run_in_namespace

pytestmark = pytest.mark.matrix

RTSP_SCENARIO_SCRIPT = Path(__file__).with_name("rtsp_scenario.py")
RTSP_TIMEOUT_SECONDS = 240
FRAME_RATE = 10
DURATION_SECONDS = 6
FRAME_COUNT = FRAME_RATE * DURATION_SECONDS


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """A directory with the `mediamtx` and `ffmpeg` executables."""
    prefix = tmp_path_factory.mktemp("programs") / "env"
    yield Environment(prefix, ["mediamtx", "ffmpeg"]).bin_directory
    shutil.rmtree(prefix)


def create_ffmpeg_responder(bin_directory, container, *, is_live):
    """A responder that sends red H.264 frames with no Content-Length, and then disconnects."""
    command = [bin_directory / "ffmpeg", "-v", "quiet"]
    if is_live:
        command.append("-re")
    source = f"color=red:size=64x48:rate={FRAME_RATE}:duration={DURATION_SECONDS}"
    command += ["-f", "lavfi", "-i", source]
    command += ["-tune", "zerolatency", "-c:v", "libx264", "-g", "5"]
    command += ["-movflags", "frag_keyframe+empty_moov", "-f", container, "-"]

    def send_video(request):
        request.end_headers()
        subprocess.run(command, stdout=request.connection.fileno(), stdin=subprocess.DEVNULL)

    return send_video


def test_rtsp_stream_is_reconnected_until_the_timeout(bin_directory, color_model, tmp_path):
    command = [sys.executable, RTSP_SCENARIO_SCRIPT, bin_directory, color_model, tmp_path]
    result = run_in_namespace(command, timeout=RTSP_TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("container", ["mp4", "mpegts"])
def test_live_http_stream_of_a_static_scene_is_reconnected(bin_directory, model, container):
    responder = create_ffmpeg_responder(bin_directory, container, is_live=True)
    with (
        serve(responder, responder) as host,
        closing(Classifier(model).classify_many(f"http://{host}/")) as results,
    ):
        assert any(result.frame > FRAME_COUNT for result in results)


def test_recording_of_unknown_length_is_read_once(bin_directory, model):
    def classify_recording(container):
        responder = create_ffmpeg_responder(bin_directory, container, is_live=False)
        with serve(*[responder] * 9) as host:
            return list(Classifier(model).classify_many(f"http://{host}/"))

    assert [result.frame for result in classify_recording("mp4")] == list(range(FRAME_COUNT))
    assert "recording" in classify_recording("mpegts")[-1].error

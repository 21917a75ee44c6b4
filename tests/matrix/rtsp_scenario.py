"""A camera that restarts once and then stays off. test_streams.py runs this as a program.

Usage: rtsp_scenario.py BIN_DIRECTORY MODEL.onnx WORK_DIRECTORY
"""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import cv2

HOST = "127.0.0.1:8554"
STREAM_PATH = "user_admin/password_SECRET"
FRAME_RATE = 10
OUTAGE_SECONDS = 2
RED = "0xc82828"
BLUE = "0x2828c8"
SERVER_CONFIG = f"""
rtspAddress: {HOST}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
authInternalUsers:
  - user: admin
    pass: SECRET
    permissions: [{{action: publish}}, {{action: read}}]
paths:
  all_others:
"""
URL = f"rtsp://admin:SECRET@{HOST}/{STREAM_PATH}?token=SECRET"


def wait_for_output(process, text):
    next(line for line in process.stdout if text in line)


@contextmanager
def run_camera(bin_directory, config_path, color):
    """An RTSP server, and FFmpeg publishing H.264 to it. Both get SIGKILL on exit."""
    server = subprocess.Popen([bin_directory / "mediamtx", config_path], stdout=subprocess.PIPE)
    wait_for_output(server, b"[RTSP]")
    command = [bin_directory / "ffmpeg", "-v", "quiet"]
    command += ["-re", "-f", "lavfi", "-i", f"color={color}:size=160x120:rate={FRAME_RATE}"]
    command += ["-c:v", "libx264", "-tune", "zerolatency", "-g", "5", "-pix_fmt", "yuv420p"]
    command += ["-f", "rtsp", "-rtsp_transport", "tcp", URL]
    publisher = subprocess.Popen(command)
    wait_for_output(server, b"is publishing")
    try:
        yield
    finally:
        for process in (server, publisher):
            process.kill()
            process.wait()


def read_rows_with_label(client, label):
    """Read JSON rows until one second's worth of them have `label`, and return them all."""
    rows = []
    while sum(row.get("label") == label for row in rows) < FRAME_RATE:
        rows.append(json.loads(client.stdout.readline()))
    return rows


def main(bin_directory, model, work_directory):
    config_path = work_directory / "mediamtx.yml"
    config_path.write_text(SERVER_CONFIG)
    save_directory = work_directory / "saved"
    command = [sys.executable, "-m", "dnnpipe", "classify", model, URL, "--format", "jsonl"]
    command += ["--save", save_directory]

    with run_camera(bin_directory, config_path, RED):
        client = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        rows = read_rows_with_label(client, "red")
    time.sleep(OUTAGE_SECONDS)
    with run_camera(bin_directory, config_path, BLUE):
        rows += read_rows_with_label(client, "blue")
    rows += map(json.loads, client.stdout)
    stderr = client.stderr.read()

    *predictions, failure = rows
    assert client.wait() == 1, stderr
    assert "30 s" in failure["error"], "the error must name the reconnection timeout"
    assert stderr.count("reconnecting") == 2, stderr
    assert stderr.count(" gap ") == 1, stderr
    last_red_frame = max(row["frame"] for row in predictions if row["label"] == "red")
    first_blue_frame = min(row["frame"] for row in predictions if row["label"] == "blue")
    assert first_blue_frame - last_red_frame >= OUTAGE_SECONDS * FRAME_RATE
    assert {row["source"] for row in rows} == {f"rtsp://{HOST}#0"}
    [recording_path] = save_directory.iterdir()
    frame_count = cv2.VideoCapture(str(recording_path)).get(cv2.CAP_PROP_FRAME_COUNT)
    assert frame_count == predictions[-1]["frame"] - predictions[0]["frame"] + 1
    assert "SECRET" not in f"{rows} {stderr} {recording_path}"


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

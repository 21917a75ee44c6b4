"""End-to-end scenarios with a real Ray. test_ray.py runs each as a program, with only loopback.

Usage: ray_scenarios.py SCENARIO MODEL.onnx IMAGE_DIRECTORY WORK_DIRECTORY
"""

import logging
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from pyarrow import parquet

import dnnpipe

CLASSIFY_TIMEOUT_SECONDS = 240
POLL_INTERVAL_SECONDS = 0.01
# The number of images in IMAGE_DIRECTORY, and how many of their names start with 1.
IMAGE_COUNT = 60
S3_IMAGE_COUNT = 33
LARGE_IMAGE_COUNT = 40_000
# More Parquet files than a worker can have had in progress when it was killed.
PART_COUNT_AFTER_KILL = 6
# Unix sockets and loopback.
LOCAL_ADDRESS_PREFIXES = ("/", "127.0.0.1", "localhost", "::1")
LOOPBACK_HOST = "127.0.0.1"
S3_PORT = 9000
S3_BUCKET = "images"
RAY_PORT = 6399
RAY_ADDRESS = f"{LOOPBACK_HOST}:{RAY_PORT}"

# Every Python process that Ray starts loads a hook as its sitecustomize module.
LOG_ADDRESSES_HOOK = """
import os
import sys


def log_address(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        address = arguments[0] if event == "socket.getaddrinfo" else arguments[1]
        with open(os.environ["ADDRESS_LOG_PATH"], "a") as file:
            print(address[0] if isinstance(address, tuple) else address, file=file)


sys.addaudithook(log_address)
"""
CRASH_ONCE_HOOK = """
import os
import signal
import sys


def crash_once(event, arguments):
    if event == "open" and str(arguments[0]).endswith("green/7.png"):
        marker_path = os.environ["CRASH_MARKER_PATH"]
        if not os.path.exists(marker_path):
            os.mkdir(marker_path)
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(crash_once)
"""
# `dnnpipe classify`, writing small Parquet files so that its progress can be followed.
CLASSIFY_IN_SMALL_PARTS_SCRIPT = """
from dnnpipe.cli import main
from dnnpipe.infer.ray import results

assert results._MAX_PART_ROWS > 1000
results._MAX_PART_ROWS = 1000
main("classify")
"""


def install_hook(source, directory, **paths):
    """Return environment variables under which Python runs `source` at start-up."""
    (directory / "sitecustomize.py").write_text(source)
    variables = {name: str(path) for name, path in paths.items()}
    return os.environ | variables | {"PYTHONPATH": str(directory)}


def run_classify(*arguments, expected_exit_code=0, env=None):
    """Run `dnnpipe classify`, and return its standard error."""
    command = [sys.executable, "-m", "dnnpipe", "classify", *map(str, arguments)]
    result = subprocess.run(
        command, stderr=subprocess.PIPE, text=True, env=env, timeout=CLASSIFY_TIMEOUT_SECONDS
    )
    assert result.returncode == expected_exit_code, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr


def read_rows_by_source(output_directory):
    rows = parquet.read_table(output_directory).to_pylist()
    rows_by_source = {row["source"]: row for row in rows}
    assert len(rows_by_source) == len(rows), "a row is repeated"
    return rows_by_source


def assert_labels_match_directories(rows_by_source, expected_count):
    assert len(rows_by_source) == expected_count
    for source, row in rows_by_source.items():
        assert row["label"] == source.split("/")[-2]


def link_images(image_directory, input_directory, link_count):
    paths = sorted(image_directory.glob("*/*.png"))
    for index in range(link_count):
        path = paths[index % len(paths)]
        class_directory = input_directory / path.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / f"{index}.png").symlink_to(path)


def count_parts(output_directory):
    return len(list(output_directory.glob("part-*")))


def wait_for_parts(driver, output_directory, part_count):
    while count_parts(output_directory) < part_count:
        assert driver.poll() is None, f"the driver exited before writing {part_count} part(s)"
        time.sleep(POLL_INTERVAL_SECONDS)


def assert_only_loopback_listens():
    connections = psutil.net_connections()
    addresses = [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]
    assert addresses
    assert all(address.endswith(("127.0.0.1", "::1")) for address in addresses), addresses


def find_worker_process(driver):
    [worker] = [
        process
        for process in psutil.Process(driver.pid).children(recursive=True)
        if process.is_running() and "MapWorker" in " ".join(process.cmdline())
    ]
    return worker


def check_resume_after_kill(model, image_directory, work_directory):
    """A worker is killed in the middle of a shard, and later the driver. A rerun finishes."""
    input_directory = work_directory / "input"
    output_directory = work_directory / "output"
    address_log_path = work_directory / "addresses.txt"
    link_images(image_directory, input_directory, LARGE_IMAGE_COUNT)
    variables = install_hook(LOG_ADDRESSES_HOOK, work_directory, ADDRESS_LOG_PATH=address_log_path)
    arguments = [model, input_directory, "--ray", "--out", output_directory]

    command = [sys.executable, "-c", CLASSIFY_IN_SMALL_PARTS_SCRIPT, *arguments]
    driver = subprocess.Popen(command, env=variables)
    wait_for_parts(driver, output_directory, 1)
    assert_only_loopback_listens()
    find_worker_process(driver).kill()
    wait_for_parts(driver, output_directory, count_parts(output_directory) + PART_COUNT_AFTER_KILL)
    driver.send_signal(signal.SIGKILL)
    driver.wait()
    finished_count = len(read_rows_by_source(output_directory))
    assert 0 < finished_count < LARGE_IMAGE_COUNT

    stderr = run_classify(*arguments, env=variables)
    remaining_count = LARGE_IMAGE_COUNT - finished_count
    assert re.search(rf"classified {remaining_count}\D+{finished_count}\b", stderr), stderr
    assert_labels_match_directories(read_rows_by_source(output_directory), LARGE_IMAGE_COUNT)
    addresses = set(address_log_path.read_text().split()) if address_log_path.exists() else set()
    assert all(address.startswith(LOCAL_ADDRESS_PREFIXES) for address in addresses), addresses


def check_worker_crash(model, image_directory, work_directory):
    """One run loses no row, although its worker crashes once on reading a certain file."""
    input_directory = shutil.copytree(image_directory, work_directory / "input")
    output_directory = work_directory / "output"
    corrupt_path = input_directory / "corrupt.png"
    corrupt_path.write_bytes(b"no")
    marker_path = work_directory / "crashed"
    variables = install_hook(CRASH_ONCE_HOOK, work_directory, CRASH_MARKER_PATH=marker_path)

    arguments = [model, "--ray", input_directory, "--out", output_directory, "--top-k", 2]
    run_classify(*arguments, expected_exit_code=1, env=variables)
    assert marker_path.exists()
    rows_by_source = read_rows_by_source(output_directory)
    assert "not an image" in rows_by_source.pop(str(corrupt_path))["error"]
    assert_labels_match_directories(rows_by_source, IMAGE_COUNT)
    for prediction in dnnpipe.Classifier(model).classify_many(list(rows_by_source), top_k=2):
        top = rows_by_source[prediction.source]["top"]
        for actual, expected in zip(top, prediction.top, strict=True):
            assert actual["index"] == expected.index
            assert abs(actual["score"] - expected.score) < 1e-5


def start_mock_s3(image_directory):
    """Serve some of the images from a mock S3 server, and return their URI."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    ThreadedMotoServer(LOOPBACK_HOST, S3_PORT, verbose=False).start()
    endpoint = f"{LOOPBACK_HOST}:{S3_PORT}"
    client = boto3.client("s3", endpoint_url=f"http://{endpoint}")
    client.create_bucket(Bucket=S3_BUCKET)
    for path in image_directory.glob("*/1*.png"):
        client.upload_file(str(path), S3_BUCKET, f"all/{path.parent.name}/{path.name}")
    client.put_object(Bucket=S3_BUCKET, Key="all/red/._1.png", Body=b"")  # Hidden, so skipped.
    query = f"endpoint_override={endpoint}&scheme=http&region=us-east-1"
    return f"s3://a:secret@{S3_BUCKET}/all?{query}"


def start_two_node_cluster(hidden_directory):
    """Start a head node with no CPUs, and a worker node on which `hidden_directory` is empty."""
    start_node = [Path(sys.executable).with_name("ray"), "start"]
    start_node += ["--node-ip-address", LOOPBACK_HOST, "--object-store-memory", "200000000"]
    head_flags = ["--head", "--port", str(RAY_PORT), "--num-cpus", "0"]
    subprocess.run([*start_node, *head_flags, "--include-dashboard", "false"], check=True)

    mount_and_run = 'mount -t tmpfs none "$0" && "$@"'
    hide_directory = ["unshare", "--mount", "sh", "-c", mount_and_run, hidden_directory]
    worker_flags = ["--address", RAY_ADDRESS, "--num-cpus", "2", "--num-gpus", "1"]
    # Ray requires one visible device index per declared GPU. No machine has index 99.
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "99"}
    subprocess.run([*hide_directory, *start_node, *worker_flags], check=True, env=variables)


def check_two_nodes(model, image_directory, work_directory):
    """The only node with CPUs cannot read the driver's files, and other images are in S3."""
    os.environ.update(
        AWS_ACCESS_KEY_ID="a",
        AWS_SECRET_ACCESS_KEY="b",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        HOME=str(work_directory),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(),
        RAY_USAGE_STATS_ENABLED="0",
    )
    # Without this file in HOME, the head node tries to detect a cloud provider.
    (work_directory / "ray_bootstrap_config.yaml").write_text("{}")
    s3_uri = start_mock_s3(image_directory)
    input_directory = shutil.copytree(image_directory, work_directory / "input")
    start_two_node_cluster(hidden_directory=input_directory)

    arguments = [model, input_directory, s3_uri, "--ray", RAY_ADDRESS]
    run_classify(*arguments, "--out", work_directory / "output")
    rows_by_source = read_rows_by_source(work_directory / "output")
    assert_labels_match_directories(rows_by_source, IMAGE_COUNT + S3_IMAGE_COUNT)
    assert f"s3://{S3_BUCKET}/all/red/1.png" in rows_by_source

    # The worker node declares a GPU, so cuda too is scheduled, and fails in the worker's OpenCV.
    for backend in ("vkcom", "cuda"):
        flags = ["--out", work_directory / "unused", "--backend", backend]
        stderr = run_classify(*arguments, *flags, expected_exit_code=2)
        assert re.search(rf"Ray worker.* {backend}/", stderr), stderr


SCENARIOS = {
    "worker_crash": check_worker_crash,
    "resume_after_kill": check_resume_after_kill,
    "two_nodes": check_two_nodes,
}

if __name__ == "__main__":
    SCENARIOS[sys.argv[1]](*map(Path, sys.argv[2:]))

"""Swapping models, collecting images, starting and stopping."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.serve.server import ServerOptions, open_server
from tests.helpers import create_scene, edit_model, encode_image, read_tree, run_cli
from tests.serve.helpers import (
    RED_PNG,
    format_request_head,
    read_response,
    relabel_model,
    run_server,
    start_server_process,
    wait_until,
)


def test_a_replaced_model_is_swapped_in_and_a_bad_one_is_refused(color_model, tmp_path, logs):
    path = tmp_path / "live.onnx"
    shutil.copy(color_model, path)
    is_finished = threading.Event()

    def send_requests():
        labels = []
        while not is_finished.is_set():
            labels.append(client.send("/classify", RED_PNG).document["label"])
        return list(dict.fromkeys(labels))

    def damage_weights(graph, metadata):
        tensor = graph.initializer[0]
        tensor.raw_data = bytes(len(tensor.raw_data))

    def wait_for_swaps(result, count):
        series = f'dnnpipe_model_swaps_total{{model="live",result="{result}"}}'
        wait_until(lambda: client.read_metric(series) == count)

    with run_server(path) as client, ThreadPoolExecutor() as pool:
        labels = pool.submit(send_requests)
        try:
            path.write_bytes(color_model.read_bytes()[:100])
            wait_for_swaps("refused", 1)
            edit_model(color_model, path, damage_weights)
            wait_for_swaps("refused", 2)
            path.unlink()
            wait_for_swaps("refused", 3)
            relabel_model(color_model, path, ["a", "b", "c"])
            wait_for_swaps("loaded", 1)
            assert client.send("/classify", RED_PNG).document["label"] == "c"
        finally:
            is_finished.set()
        assert labels.result() in (["red", "c"], ["red"])
    assert "failed its self-check" in logs.text


def test_only_uncertain_images_are_collected_each_once(ood_model, tmp_path):
    scene = create_scene(40, 32)
    jpeg = encode_image(scene, "JPEG")
    with run_server(ood_model, collect_directory=tmp_path) as client:
        for image in (RED_PNG, jpeg, jpeg):
            client.send("/classify", image)
        client.send("/classify?roi=4,2,30,20", encode_image(scene))
    files = read_tree(tmp_path)
    assert len(files) == 4
    [jpeg_path] = tmp_path.glob("ood/*.jpg")
    assert jpeg_path.read_bytes() == jpeg
    prediction = json.loads(jpeg_path.with_suffix(".prediction.json").read_text())
    assert (prediction["ood"], prediction["classes"]) == (True, ["blue", "green", "red"])
    [crop_path] = tmp_path.glob("ood/*.png")
    assert (cv2.imread(crop_path) == scene[2:22, 4:34]).all()


def test_collecting_stops_at_its_limit_across_restarts(ood_model, tmp_path, logs):
    for seeds in (range(4), range(4, 6)):
        with run_server(ood_model, collect_directory=tmp_path, collect_max_bytes=20_000) as client:
            for seed in seeds:
                image = encode_image(create_scene(40, 32, seed), "JPEG")
                assert client.send("/classify", image).status == 200
        assert len(list(tmp_path.glob("ood/*.jpg"))) == 2
    assert logs.text.count("has reached its limit") == 2


def test_sigterm_drains_and_nothing_is_stored_or_logged(color_model, tmp_path):
    key = "0123456789abcdef"
    variables = os.environ | {"DNNPIPE_API_KEY": key}
    head = format_request_head(len(RED_PNG))[:-2]
    head += f"Authorization: Bearer {key}\r\nExpect: 100-continue\r\n\r\n".encode()
    with (
        start_server_process(color_model, env=variables, cwd=tmp_path) as (process, client),
        client.open_socket(head) as connection,
    ):
        assert connection.recv(99).startswith(b"HTTP/1.1 100")
        assert client.send(f"/models?key={key}").status == 401
        with client.open_socket() as idle_connection:
            process.send_signal(signal.SIGTERM)
            assert idle_connection.recv(1) == b""
        connection.sendall(RED_PNG)
        assert read_response(connection).document["label"] == "red"
        assert process.stderr.read() == "stopped\n"
        assert process.wait() == 0
    assert not read_tree(tmp_path)


def test_a_port_in_use_and_a_repeated_name_are_refused(client, color_model, tmp_path):
    result = run_cli("serve", color_model, "--port", client.port)
    assert result.returncode == 2
    assert f"--port {client.port}: Address already in use" in result.stderr
    paths = [color_model, tmp_path / color_model.name]
    with (
        pytest.raises(InvalidArgumentError, match="rename one"),
        open_server(paths, ServerOptions(port=0)),
    ):
        pass

"""POST /classify gives what the `classify` command gives."""

import base64
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnpipe
from dnnpipe.infer.loader import SessionOptions
from dnnpipe.serve.classify_api import ClassifyParameters
from dnnpipe.serve.openapi import Row
from tests.helpers import create_scene, encode_image, run_cli, write_file
from tests.serve.helpers import RED_PNG, encode_form, relabel_model, run_server, wait_until

SCENE_JPEG = encode_image(create_scene(120, 90), "JPEG")


@pytest.mark.parametrize(
    "parameters",
    [
        [],
        [("top-k", "2"), ("min-score", "0.99"), ("ood-threshold", "off")],
        [("roi", "0,0,50,40"), ("roi", "60,40,60,50"), ("tile", "40")],
    ],
)
def test_the_rows_are_those_of_the_command(parameters, client, ood_model, tmp_path):
    write_file(tmp_path / "猫.jpg", SCENE_JPEG)
    flags = [f"--{name}={value}" for name, value in parameters]
    result = run_cli("classify", ood_model, "猫.jpg", "--format=jsonl", *flags, cwd=tmp_path)
    expected_rows = [json.loads(line) for line in result.stdout.splitlines()]
    fields = [(f'name="{name}"', value.encode()) for name, value in parameters]
    form = encode_form(('name="any"; filename="猫.jpg"', SCENE_JPEG), *fields)

    for response, source in [
        (client.send("/classify", *form), "猫.jpg"),
        (client.send(f"/classify?{urlencode(parameters)}", SCENE_JPEG), "-"),
    ]:
        rows = response.document if "roi" in dict(parameters) else [response.document]
        assert rows == [row | {"source": source} for row in expected_rows]
        Row.model_validate(rows[0])


def test_an_unfamiliar_image_is_unknown_and_is_counted(client):
    series = 'dnnpipe_predictions_total{model="ood",outcome="unknown"}'
    count = client.read_metric(series)
    assert client.send("/classify", SCENE_JPEG).document["label"] == "unknown"
    assert client.send("/classify", RED_PNG).document["label"] == "red"
    assert client.read_metric(series) == count + 1
    assert client.read_metric('dnnpipe_labels_total{label="red",model="ood"}')
    assert client.read_metric(
        'dnnpipe_request_duration_seconds_count{route="/classify",status="200"}'
    )


@pytest.mark.parametrize("backend", ["opencv", "openvino"])
def test_64_concurrent_clients_share_batches_and_get_their_own_scores(
    backend, ood_model, worker_gate
):
    images = [encode_image(create_scene(50 + index, 40, index)) for index in range(64)]
    images[5] = images[5][:100]
    classifier = dnnpipe.Classifier(ood_model, backend, precision="fp32")
    options = SessionOptions(backend, precision="fp32", threads=2)
    with run_server(ood_model, session_options=options) as client, ThreadPoolExecutor(64) as pool:
        futures = [pool.submit(client.send, "/classify?top_k=3", image) for image in images]
        wait_until(
            lambda: client.read_metric("dnnpipe_queue_depth") + sum(worker_gate.batch_sizes) == 64
        )
        worker_gate.is_open.set()
        responses = [future.result() for future in futures]

    assert max(worker_gate.batch_sizes) > 8
    assert "truncated" in responses.pop(5).document["error"]
    del images[5]
    for image, response in zip(images, responses, strict=True):
        prediction = classifier.classify(image, 3)
        assert response.document["label"] == prediction.label
        scores = {entry["label"]: entry["score"] for entry in response.document["top"]}
        assert scores == pytest.approx({e.label: e.score for e in prediction.top}, abs=2e-6)


def test_the_heat_map_has_the_shape_of_the_image(client):
    data_url = client.send("/classify?explain=true", SCENE_JPEG).document["heatmap"]
    jpeg = base64.b64decode(data_url.removeprefix("data:image/jpeg;base64,"))
    assert cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).shape == (480, 640, 3)


def test_compressed_and_chunked_bodies_and_offers_of_http2_are_read(client):
    expected_row = client.send("/classify", RED_PNG).document
    compressed = client.send("/classify", gzip.compress(RED_PNG), {"Content-Encoding": "gzip"})
    assert compressed.document == expected_row
    upgrade = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}
    assert client.send("/classify", RED_PNG, upgrade).document == expected_row
    assert client.send("/classify", iter([RED_PNG[:9], RED_PNG[9:]])).document == expected_row


@pytest.mark.parametrize(
    ("query", "request_parts", "status", "expected_text"),
    [
        ("", [b""], 400, "empty"),
        ("", [__file__.encode()], 415, "opens no path or URL"),
        ("", [SCENE_JPEG[:-300]], 400, "truncated"),
        ("", [RED_PNG, {"Content-Encoding": "br"}], 415, "Content-Encoding"),
        ("", [RED_PNG, {"Content-Encoding": "gzip"}], 400, "decompress"),
        ("", [RED_PNG, {"Content-Type": "multipart/form-data"}], 400, "boundary"),
        ("", encode_form(('name="image"', b"a.png")), 400, "no file"),
        ("", encode_form(*[('name="a"; filename="a"', RED_PNG)] * 2), 400, "one image"),
        ("topk=2", [RED_PNG], 400, "unknown parameter 'topk'"),
        ("top_k=0", [RED_PNG], 400, "top_k"),
        ("top_k=1&top-k=2", [RED_PNG], 400, "twice"),
        ("min_score=nan", [RED_PNG], 400, "min_score"),
        ("roi=0,0,900,9", [RED_PNG], 400, "beyond the 40x32 image"),
        ("tile=1", [RED_PNG], 400, "more than 1,024 regions"),
        ("tile=9&explain=1", [RED_PNG], 400, "whole images"),
        ("model=other", [RED_PNG], 404, "expected: ood"),
    ],
)
def test_a_bad_request_gets_its_cause(query, request_parts, status, expected_text, client):
    response = client.send(f"/classify?{query}", *request_parts)
    assert response.status == status
    assert expected_text in response.document["error"]


@given(
    st.dictionaries(st.sampled_from(list(ClassifyParameters.model_fields)), st.text(max_size=9)),
    st.integers(0, len(SCENE_JPEG)),
    st.binary(max_size=4),
)
def test_no_parameter_or_damage_fails_the_server(client, parameters, offset, damage):
    image = SCENE_JPEG[:offset] + damage + SCENE_JPEG[offset + len(damage) :]
    assert client.send(f"/classify?{urlencode(parameters)}", image).status < 500
    assert client.send("/classify", image).status in (200, 400, 413, 415)


def test_with_multiple_models_a_request_names_one(color_model, tmp_path):
    other_model = relabel_model(color_model, tmp_path / "größe 2.onnx", ["a", "b", "c"])
    with run_server(color_model, other_model) as client:
        assert "model, größe 2" in client.send("/classify", RED_PNG).document["error"]
        for name, label in [("model", "red"), ("größe 2", "c")]:
            response = client.send(f"/classify?{urlencode({'model': name})}", RED_PNG)
            assert response.document["label"] == label
        assert [model["name"] for model in client.send("/models").document] == ["model", "größe 2"]


def test_the_description_lists_the_parameters_and_other_paths_are_refused(client):
    operation = client.send("/openapi.json").document["paths"]["/classify"]["post"]
    assert {"top_k", "min_score", "roi"} <= {each["name"] for each in operation["parameters"]}
    assert client.send("/classify").status == 405
    assert client.send("/../pyproject.toml").status == 404

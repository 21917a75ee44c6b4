"""The Open Inference Protocol. tests/matrix/test_serve.py runs NVIDIA's client against it."""

import base64
import json
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnpipe
from tests.helpers import create_color_image, create_scene, encode_image

INFER_PATH = "/v2/models/ood/infer"
PIXELS = np.array([create_color_image("red", 200), create_scene(40, 32)])
FILES = [encode_image(image) for image in PIXELS]
PLANES = PIXELS.transpose(0, 3, 1, 2)
PACKED_FILES = b"".join(struct.pack("<I", len(file)) + file for file in FILES)


def send_tensor(client, datatype, shape, data, name="image", **fields):
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    if not isinstance(data, bytes):
        return client.send(INFER_PATH, json.dumps({"inputs": [tensor | {"data": data}], **fields}))
    tensor["parameters"] = {"binary_data_size": len(data)}
    text = json.dumps({"inputs": [tensor], **fields}).encode()
    return client.send(INFER_PATH, text + data, {"Inference-Header-Content-Length": len(text)})


def test_health_and_metadata(client):
    for path in ("health/live", "health/ready", "models/ood/ready", "models/ood/versions/1/config"):
        assert client.send(f"/v2/{path}").status == 200
    for path in ("models/other", "models/other/ready", "models/ood/versions/2"):
        assert client.send(f"/v2/{path}").status == 404
    assert "classification" in client.send("/v2").document["extensions"]
    outputs = client.send("/v2/models/ood").document["outputs"]
    assert outputs[0] == {"name": "probabilities", "datatype": "FP32", "shape": [-1, 3]}


@pytest.mark.parametrize(
    ("datatype", "shape", "data"),
    [
        ("BYTES", [2], PACKED_FILES),
        ("BYTES", [2, 1], [base64.b64encode(file).decode() for file in FILES]),
        ("UINT8", PIXELS.shape, PIXELS.tobytes()),
        ("UINT8", PIXELS.shape, PIXELS.tolist()),
        ("FP32", PLANES.shape, PLANES.astype("<f4").tobytes()),
        ("FP32", PLANES.shape, PLANES.ravel().tolist()),
    ],
    ids=range(6),
)
def test_every_kind_of_input_gives_the_same_outputs(datatype, shape, data, client, ood_model):
    document = send_tensor(client, datatype, shape, data, id="7").document
    outputs = {output["name"]: output["data"] for output in document["outputs"]}
    expected_scores = dnnpipe.Classifier(ood_model).probabilities(FILES)
    assert outputs["probabilities"] == pytest.approx(expected_scores.ravel(), abs=1e-6)
    assert outputs["label"] == ["red", "unknown"]
    assert outputs["ood_score"][0] < 1 < outputs["ood_score"][1]
    assert document["id"] == "7"


def test_classification_as_a_binary_output(client):
    outputs = [{"name": "probabilities", "parameters": {"classification": 9, "binary_data": True}}]
    response = send_tensor(client, "BYTES", [2], PACKED_FILES, outputs=outputs)
    json_length = int(response.headers["Inference-Header-Content-Length"])
    assert json.loads(response.body[:json_length])["outputs"][0]["shape"] == [2, 3]
    [length] = struct.unpack_from("<I", response.body, json_length)
    score, index, label = response.body[json_length + 4 :][:length].split(b":")
    assert (float(score) > 0.8, index, label) == (True, b"2", b"red")


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        (("FP32", PLANES.shape, (PLANES / 255).astype("<f4").tobytes()), 400, "Do not scale"),
        (("UINT8", [1, 1, 1, 3], [0, 0, 256]), 400, "0 to 255"),
        (("UINT8", [1, 3, 9, 9], bytes(243)), 400, "[N, 3, 32, 40]"),
        (("UINT8", [1, 2**30, 2**30, 3], b"1"), 400, "UINT8 values"),
        (("INT64", [1], [1]), 400, "datatype"),
        (("BYTES", [2], PACKED_FILES, "input"), 400, "expected the input 'image'"),
        (("BYTES", [1], PACKED_FILES), 400, "1 BYTES element"),
        (("BYTES", [2], PACKED_FILES[:-1]), 400, "2 BYTES element"),
        (("BYTES", [1], ["/etc/passwd0"]), 415, "opens no path"),
        (("BYTES", [257], PACKED_FILES), 413, "128"),
        (("BYTES", [2], [base64.b64encode(FILES[0][:n]).decode() for n in (None, 99)]), 400, "#1"),
    ],
    ids=range(11),
)
def test_a_bad_tensor_gets_its_cause(arguments, status, expected_text, client):
    response = send_tensor(client, *arguments)
    assert response.status == status
    assert expected_text in response.document["error"]


@given(
    st.sampled_from(["BYTES", "UINT8", "FP32"]),
    st.sampled_from([[1], [2, 1], [1, 1, 1, 1], [1, 1, 1, 3], [1, 1, 2, 1]]),
    st.binary(max_size=12)
    | st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=4), st.lists),
)
def test_no_tensor_fails_the_server(client, datatype, shape, data):
    assert send_tensor(client, datatype, shape, data).status in (200, 400, 415)

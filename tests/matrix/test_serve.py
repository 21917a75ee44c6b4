"""The server from an installed wheel, with NVIDIA's client, a fuzzer and a browser."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

import dnnpipe
from tests.helpers import create_scene, encode_image, write_file
from tests.matrix.conftest import MARKUP_LABELS, PHONE_VIEWPORT
from tests.matrix.environment import UV_PATH, Environment
from tests.serve.helpers import RED_PNG, relabel_model, start_server_process

pytestmark = pytest.mark.matrix

API_KEY = "0123456789abcdef"
TRITON_SCRIPT = """
import json, pathlib, sys
import numpy as np
import tritonclient.http as triton

client = triton.InferenceServerClient(sys.argv[1].removeprefix("http://"))
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ood", "1")
assert not client.is_model_ready("other")
assert client.get_server_metadata()["name"] == "dnnpipe"
assert client.get_model_config("ood")["input"][0]["data_type"] == "TYPE_STRING"
[description] = client.get_model_metadata("ood")["inputs"]
files = triton.InferInput(description["name"], [2], description["datatype"])
files.set_data_from_numpy(np.array([pathlib.Path(p).read_bytes() for p in sys.argv[2:]], object))
result = client.infer("ood", [files], request_compression_algorithm="gzip")
top = client.infer("ood", [files], outputs=[triton.InferRequestedOutput("probabilities", True, 2)])

pixels = triton.InferInput("image", [1, 8, 8, 3], "UINT8")
pixels.set_data_from_numpy(np.full((1, 8, 8, 3), [200, 40, 40], np.uint8), binary_data=False)
label = triton.InferRequestedOutput("label", binary_data=False)
blue = client.infer("ood", [pixels], outputs=[label], parameters={"ood_threshold": "off"})
print(json.dumps({
    "probabilities": result.as_numpy("probabilities").ravel().tolist(),
    "labels": [label.decode() for label in result.as_numpy("label")],
    "top": top.as_numpy("probabilities")[0, 0].decode(),
    "blue": blue.as_numpy("label").tolist(),
}))
"""
DISPATCH_FILE_SCRIPT = """([type, bytes]) => {
    const files = new DataTransfer();
    files.items.add(new File([new Uint8Array(bytes)], `${type}.png`));
    document.dispatchEvent(type === "drop"
        ? new DragEvent(type, { dataTransfer: files })
        : new ClipboardEvent(type, { clipboardData: files }));
}"""


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """Apart from the main one, because tritonclient holds some libraries back."""
    environment = Environment(tmp_path_factory.mktemp("serve") / "env")
    command = [UV_PATH, "pip", "install", "--quiet", "--python", environment.python]
    subprocess.run([*command, f"{wheel}[serve]", "tritonclient[http]", "schemathesis"], check=True)
    return environment


@pytest.fixture(scope="module")
def client(environment, ood_model):
    options = {"python": environment.python, "cwd": environment.prefix}
    with start_server_process(ood_model, **options) as (_, client):
        yield client


def test_tritonclient(environment, client, ood_model, tmp_path):
    paths = [write_file(tmp_path / "a", RED_PNG), write_file(tmp_path / "b", create_scene(40, 32))]
    output = json.loads(environment.run_script(TRITON_SCRIPT, client.url, *paths))
    expected_scores = dnnpipe.Classifier(ood_model).probabilities(paths)
    assert output["probabilities"] == pytest.approx(expected_scores.ravel(), abs=1e-6)
    assert (output["labels"], output["blue"]) == (["red", "unknown"], ["blue"])
    assert output["top"].endswith(":2:red")


def test_schemathesis_finds_no_server_error(environment, client, tmp_path):
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = [environment.bin_directory / "schemathesis", "run", f"{client.url}/openapi.json"]
    command += ["--checks", checks, "--max-examples", "20", "--seed", "0"]
    subprocess.run([*command, "--phases", "coverage,fuzzing"], cwd=tmp_path, check=True)


def test_the_page_by_keyboard_on_a_phone(environment, ood_model, tmp_path):
    model = relabel_model(ood_model, tmp_path / "model.onnx", MARKUP_LABELS[::-1])
    options = {"python": environment.python, "env": os.environ | {"DNNPIPE_API_KEY": API_KEY}}
    with (
        start_server_process(model, cwd=tmp_path, **options) as (_, client),
        sync_playwright() as p,
    ):
        browser = p.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser"),
            args=["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"],
        )
        page = browser.new_page(viewport=PHONE_VIEWPORT)
        errors = []
        urls = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        # The first listener enables interception asynchronously, which a key press could outrun.
        page.on("filechooser", lambda _: None)
        page.goto(client.url)
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.type(f"{API_KEY}\n")
        expect(page.locator("#choose")).to_be_focused()
        with page.expect_file_chooser() as chooser:
            page.keyboard.press("Enter")
        chooser.value.set_files(write_file(tmp_path / "<img src=x>.png", RED_PNG))
        card = page.locator("#results article").first
        expect(card.locator("h2")).to_have_text(MARKUP_LABELS[0])
        expect(card.locator(".source")).to_have_text("<img src=x>.png")
        expect(card.locator(".runtime")).to_contain_text("opencv/cpu")
        expect(card.locator(".heatmap")).to_have_js_property("naturalWidth", 640)

        page.evaluate(DISPATCH_FILE_SCRIPT, ["drop", list(encode_image(create_scene(40, 32)))])
        expect(card.locator("h2")).to_have_text("unknown")
        page.evaluate(DISPATCH_FILE_SCRIPT, ["paste", list(b"text")])
        expect(card.locator(".note")).to_contain_text("not an image")

        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#live li")).to_have_count(3)
        page.keyboard.press("Enter")
        expect(page.locator("#live article")).to_have_count(0)

        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
        assert page.evaluate("window.injected") is None
        browser.close()
    assert not errors
    assert all(url.startswith((client.url, "blob:", "data:")) for url in urls)

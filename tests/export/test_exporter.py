import os
import shutil

import cv2
import numpy as np
import onnx
import pytest
import torch

import dnnpipe
from dnnpipe.errors import ExportError, OutputExistsError, RunDirectoryError
from dnnpipe.export.importers.image_classifier import import_image_classifier
from tests.export.helpers import (
    SIZED_OPTIONS,
    ExternalNet,
    list_operators,
    raises_invalid_argument,
)
from tests.helpers import ROOT, create_scene, read_documented_script, write_classes, write_file
from tests.torch_helpers import create_random_classifier


@pytest.mark.parametrize(
    ("architecture", "width", "height", "channels", "has_feature_map"),
    [
        ("mlp:48-9-7-5", 8, 6, 1, False),
        ("mlp:144-5", 8, 6, 3, False),
        ("cnn", 28, 28, 1, True),
        ("cnn", 45, 3, 3, True),
        ("test_resnet", 96, 64, 3, True),
        ("mobilenetv3_small_050", 64, 64, 3, True),
        ("test_efficientnet", 64, 64, 3, True),
        ("test_convnext", 64, 64, 3, True),
        ("test_vit", 64, 96, 3, False),
    ],
)
def test_model_file_needs_only_opencv(architecture, width, height, channels, has_feature_map):
    network = create_random_classifier(architecture, width, height, channels)
    data = import_image_classifier(network).validate().model_file.data
    onnx.checker.check_model(data, full_check=True)
    assert not onnx.load_from_string(data).graph.value_info
    images = [create_scene(width, height, seed)[..., :channels].copy() for seed in range(5)]
    blob = cv2.dnn.blobFromImages(images)
    with torch.no_grad():
        logits = network(torch.from_numpy(blob))

    net = cv2.dnn.readNetFromONNX(np.frombuffer(data, np.uint8))
    net.setInput(blob, "image")
    np.testing.assert_allclose(net.forward(), logits.softmax(1), atol=1e-4)
    np.testing.assert_allclose(net.forward("logits"), logits, atol=1e-3)
    assert net.forward("features").shape[0] == len(images)
    assert ("feature_map" in net.getUnconnectedOutLayersNames()) == has_feature_map


def test_head_is_in_the_graph_once_and_scaling_adds_no_node():
    network = create_random_classifier("test_resnet")
    convolution_count = sum(isinstance(layer, torch.nn.Conv2d) for layer in network.modules())
    operators = list_operators(import_image_classifier(network).model)
    assert operators[:2] == ["Sub", "Conv"]
    assert operators.count("Conv") == convolution_count
    assert operators.count("GlobalAveragePool") == 1


@pytest.mark.parametrize(("fixture", "filter"), [("model", "area"), ("photo_model", "halving")])
def test_documented_script_matches_the_classifier(fixture, filter, request, tmp_path, monkeypatch):
    model = request.getfixturevalue(fixture)
    classifier = dnnpipe.Classifier(model)
    assert classifier.metadata.input.filter == filter
    script = read_documented_script("A trained model")
    for path in model.parent.glob("model.*"):
        shutil.copy(path, tmp_path)
    path = write_file(tmp_path / "photo.jpg", create_scene(333, 200))
    expected = classifier.classify(cv2.imread(str(path)))
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(script, namespace)
    np.testing.assert_allclose(namespace["scores"], expected.probabilities, atol=1e-6)
    assert namespace["outputs"]["ood_score"].item() == pytest.approx(expected.ood_score, rel=1e-4)


def test_opencv_reads_the_side_files(model):
    assert model.with_suffix(".labels.txt").read_bytes() == b"blue\ngreen\nred\n"
    storage = cv2.FileStorage(str(model.with_suffix(".resize.json")), cv2.FILE_STORAGE_READ)
    assert (storage.getNode("width").real(), storage.getNode("height").real()) == (40, 32)
    assert storage.getNode("mode").string() == "stretch"


def test_model_file_contains_no_path(model, colors):
    for private_text in (colors.parent, ROOT, "site-packages"):
        assert os.fsencode(private_text) not in model.read_bytes()


def test_failed_validation_keeps_the_existing_file(tmp_path):
    network = ExternalNet(before=lambda images: images if images.abs().max() > 0 else -images)
    existing_path = write_file(tmp_path / "m.onnx", b"old")
    with pytest.raises(ExportError, match="differs from PyTorch"):
        dnnpipe.export_model(network, existing_path, force=True, **SIZED_OPTIONS)
    assert list(tmp_path.iterdir()) == [existing_path]
    assert existing_path.read_bytes() == b"old"


def test_real_images_come_from_the_run_or_from_data(tmp_path, logs):
    data = write_classes(tmp_path / "data", 10)
    run_path = dnnpipe.train_model(data, tmp_path / "run", model="mlp:48-3", epochs=1).path
    assert dnnpipe.export_model(run_path, tmp_path / "a.onnx").real_pictures == 3
    red_images = data.rename(tmp_path / "moved") / "red"
    assert dnnpipe.export_model(run_path, tmp_path / "b.onnx", data=red_images).real_pictures == 10
    assert dnnpipe.export_model(run_path, tmp_path / "c.onnx").real_pictures == 0
    assert "synthetic" in logs.text


def test_existing_output_needs_force(run, model):
    with pytest.raises(OutputExistsError):
        dnnpipe.export_model(run.path, model)


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ({"out": "model.bin"}, "out"),
        ({"source": "resnet18"}, "source"),
        ({"weights": "weights.safetensors"}, "weights"),
        ({"precision": "int4"}, "precision"),
        ({"precision": "int8", "target": "ncs2_vpu"}, "precision"),
        ({"precision": "int8", "target": "cuda"}, "precision"),
        ({"max_drop": -1}, "max_drop"),
        ({"max_drop": float("nan")}, "max_drop"),
        ({"rgb": True}, "rgb"),
    ],
)
def test_invalid_argument_is_named(arguments, parameter, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with raises_invalid_argument(parameter):
        dnnpipe.export_model(**{"source": run.path, "out": "m.onnx"} | arguments)


def test_directory_without_intact_weights_is_rejected(tmp_path):
    run_path = tmp_path / "run"
    run_path.mkdir()
    with pytest.raises(RunDirectoryError, match=r"weights\.safetensors"):
        dnnpipe.export_model(run_path, tmp_path / "m.onnx")
    write_file(run_path / "weights.safetensors", b"\x10\0\0\0\0\0\0\0{")
    with pytest.raises(RunDirectoryError, match="damaged"):
        dnnpipe.export_model(run_path, tmp_path / "m.onnx")

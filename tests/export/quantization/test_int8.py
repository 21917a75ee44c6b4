import json
import os
import shutil
from functools import cache

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import dnnpipe
from dnnpipe.data.image.resize import to_blob
from dnnpipe.errors import (
    BackendError,
    DatasetError,
    DnnpipeError,
    ExportError,
    ModelFileError,
)
from dnnpipe.export.importers.image_classifier import (
    import_image_classifier,
    load_pretrained_classifier,
)
from dnnpipe.export.quantization.mixed_precision import generate_int8_candidates
from dnnpipe.export.quantization.selection import build_quantized_file, quantize_within_budget
from dnnpipe.export.reference_runtime import compute_outputs
from dnnpipe.export.samples import find_samples, load_export_images
from dnnpipe.infer.backends.opencv import read_net
from dnnpipe.reporting.export import format_export_lines
from tests.export.helpers import raises_invalid_argument, save_model_file
from tests.helpers import (
    SHARED,
    create_color_image,
    create_scene,
    edit_model,
    needs_shared,
    run_cli,
    write_file,
)
from tests.torch_helpers import create_random_classifier

SCENE_COUNT = 80
SIZE = 64
NETWORK_OPTIONS = {
    "resnet18": {},
    "regnety_002": {},
    "test_convnext": {},
    "test_vit": {},
    "cnn": {"activation": "leaky-relu", "bias": False},
    "mlp:12288-32-5": {"activation": "tanh"},
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    for seed in range(SCENE_COUNT):
        write_file(directory / f"{seed}.png", create_scene(SIZE, SIZE, seed))
    return directory


@pytest.fixture(scope="module")
def int8_export(run):
    return dnnpipe.export_model(run.path, run.path.with_name("int8.onnx"), precision="int8")


def quantize_network(network, data, max_drop):
    """The FP32 file, the INT8 file and the drop, without the timing that `export_model` adds."""
    graph = import_image_classifier(network)
    images = load_export_images(find_samples(data, None), graph.metadata, "int8")
    fp32_file = graph.build_model_file()
    return fp32_file, *quantize_within_budget(graph, fp32_file, images, "int8", max_drop)


@pytest.fixture(scope="module")
def quantize_architecture(scenes):
    @cache
    def quantize_once(architecture):
        options = NETWORK_OPTIONS[architecture]
        network = create_random_classifier(architecture, SIZE, SIZE, **options)
        return quantize_network(network, scenes, max_drop=50)

    return quantize_once


def test_one_file_runs_in_all_three_runtimes(int8_export, model):
    assert (int8_export.metadata.precision, int8_export.metadata.format_version) == ("int8", 3)
    assert int8_export.size == int8_export.path.stat().st_size < 0.33 * int8_export.fp32_size
    onnx.checker.check_model(int8_export.path, full_check=True)
    images = [create_color_image(name, 7) for name in ("red", "green", "blue")]
    expected = [row.probabilities for row in dnnpipe.Classifier(model).classify_many(images)]
    for backend in ("opencv", "openvino"):
        predictions = list(dnnpipe.Classifier(int8_export.path, backend).classify_many(images))
        assert {prediction.runtime.precision for prediction in predictions} == {"int8"}
        np.testing.assert_allclose([row.probabilities for row in predictions], expected, atol=0.03)
    outputs = compute_outputs(ir.load(int8_export.path), np.array(images))
    np.testing.assert_allclose(outputs.probabilities, expected, atol=0.03)


def test_drop_is_measured_on_the_validation_split(int8_export):
    drop = int8_export.drop
    assert (drop.count, drop.accuracy, drop.fp32_accuracy) == (6, 1, 1)
    assert "6 images are too few" in "\n".join(format_export_lines(int8_export))
    assert [speed.backend for speed in int8_export.speeds] == ["opencv", "openvino"]


@pytest.mark.parametrize("architecture", NETWORK_OPTIONS)
def test_each_architecture_quantizes(architecture, quantize_architecture, tmp_path):
    fp32_file, int8_file, drop = quantize_architecture(architecture)
    assert (drop.count, drop.accuracy, drop.float_layers) == (40, None, ())
    assert drop.shift < 0.02
    assert len(int8_file.data) < 0.45 * len(fp32_file.data)
    # Loading it runs the self-check.
    classifier = dnnpipe.Classifier(write_file(tmp_path / "m.onnx", int8_file.data), "openvino")
    assert classifier.backend == "openvino"


@pytest.mark.skipif(not cv2.__version__.startswith("5.1"), reason="OpenCV 5.1 has these kernels")
def test_opencv_runs_a_resnet_in_its_int8_kernels(quantize_architecture):
    _, int8_file, _ = quantize_architecture("resnet18")
    net = read_net(int8_file)
    net.finalizeNet()
    layer_types = [net.getLayer(name).type for name in net.getLayerNames()]
    assert (layer_types.count("Conv2Int8"), layer_types.count("Eltwise2Int8")) == (20, 0)


def test_self_check_is_stricter_than_the_default_int8_tolerance(quantize_architecture, tmp_path):
    def turn_last_leaky_relu_into_relu(graph, metadata):
        last_node = [node for node in graph.node if node.op_type == "LeakyRelu"][-1]
        last_node.attribute[0].f = 0

    _, int8_file, _ = quantize_architecture("cnn")
    path = write_file(tmp_path / "m.onnx", int8_file.data)
    faulty_path = edit_model(path, tmp_path / "faulty.onnx", turn_last_leaky_relu_into_relu)
    with pytest.raises((BackendError, ModelFileError), match=r"off by [0-4]?[0-9]\.[0-9]%"):
        dnnpipe.Classifier(faulty_path)


def test_sensitive_layers_stay_in_float(scenes, logs):
    # One channel of the second convolution is so large that the others are under one level.
    network = create_random_classifier("cnn", SIZE, SIZE)
    with torch.no_grad():
        network.body.layers[5].bias[0] = 5000
        network.body.layers[7].weight[:, 0] = 0
        network.body.classifier.weight *= 10
    _, _, drop = quantize_network(network, scenes, max_drop=3)
    assert "with 0 layer(s) in float" in logs.text
    assert drop.float_layers == ("/layers/layers.4/Conv", "/layers/layers.7/Conv")
    assert drop.points <= 3


def test_nothing_is_written_if_no_candidate_meets_the_budget(scenes, tmp_path):
    network = create_random_classifier("mlp:12288-32-5", SIZE, SIZE)
    blob = to_blob(np.array([create_scene(SIZE, SIZE, seed) for seed in range(SCENE_COUNT)]))
    with torch.no_grad():
        network.body.layers[1].bias[0] = 5000
        network.body.classifier.weight[:, 0] = 0
        network.body.classifier.bias -= network(torch.from_numpy(blob)).mean(0)
    source = save_model_file(network, tmp_path / "fp32.onnx")
    existing_path = write_file(tmp_path / "out/m.onnx", b"old")
    with pytest.raises(ExportError, match=r"max_drop=1.*of 40 images"):
        dnnpipe.export_model(source, existing_path, precision="int8", data=scenes, force=True)
    assert [path.read_bytes() for path in existing_path.parent.iterdir()] == [b"old"]


def test_permuted_labels_are_not_used_to_measure_the_drop(model, colors, tmp_path, logs):
    data = tmp_path / "data"
    for label, wrong_label in (("red", "green"), ("green", "blue"), ("blue", "red")):
        shutil.copytree(colors / "train" / label, data / wrong_label)
    result = dnnpipe.export_model(model, tmp_path / "m.onnx", precision="int8", data=data)
    assert result.drop.accuracy is None
    assert "only 0%" in logs.text


def test_int8_needs_distinct_calibration_and_evaluation_images(model, tmp_path):
    with raises_invalid_argument("data"):
        dnnpipe.export_model(model, tmp_path / "m.onnx", precision="int8")
    for name in ("original.png", "copy.png"):
        write_file(tmp_path / "data" / name, create_color_image("red"))
    with pytest.raises(DatasetError, match="calibrate"):
        dnnpipe.export_model(model, tmp_path / "m.onnx", precision="int8", data=tmp_path / "data")


def test_int8_file_is_not_quantized_again(int8_export, scenes, tmp_path):
    with pytest.raises(ModelFileError, match="INT8"):
        dnnpipe.export_model(int8_export.path, tmp_path / "m.onnx", precision="int8", data=scenes)


def test_step_network_is_not_quantized(scenes, tmp_path):
    network = create_random_classifier("cnn", activation="step")
    source = save_model_file(network, tmp_path / "step.onnx")
    with raises_invalid_argument("precision", match="step"):
        dnnpipe.export_model(source, tmp_path / "m.onnx", precision="int8", data=scenes)


@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"backend": "cuda"}])
def test_int8_file_is_rejected_where_it_cannot_run_in_int8(int8_export, options):
    with pytest.raises(DnnpipeError, match="INT8"):
        dnnpipe.Classifier(int8_export.path, **options)


@needs_shared
def test_processor_without_vnni_gets_the_same_scores(tmp_path):
    """There, 8-bit weights in the first layer overflow OpenVINO's sums on bright photos."""
    photos = sorted((SHARED / "trashnet" / "trash").iterdir())[::8]
    graph = import_image_classifier(load_pretrained_classifier("resnet18.a1_in1k", None))
    images = np.array([graph.metadata.input.preprocess(photo) for photo in photos])
    candidate = next(generate_int8_candidates(graph.model, images))
    model_file = build_quantized_file(graph, candidate.model, "int8", real_images=[])
    path = write_file(tmp_path / "m.onnx", model_file.data)
    arguments = ["classify", path, *photos, "--backend", "openvino", "--format", "jsonl"]
    scores = []
    for instruction_set in ("ALL", "AVX2"):
        environment = os.environ | {
            "ONEDNN_MAX_CPU_ISA": instruction_set,
            "XDG_CACHE_HOME": str(tmp_path / instruction_set),
        }
        rows = run_cli(*arguments, env=environment, check=True).stdout.splitlines()
        scores.append([json.loads(row)["score"] for row in rows])
    assert np.abs(np.subtract(*scores)).mean() < 0.01

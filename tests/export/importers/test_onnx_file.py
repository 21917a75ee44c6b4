import os
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import dnnpipe
from dnnpipe.data.image.resize import to_blob
from dnnpipe.errors import ExportError, ModelFileError
from tests.export.helpers import (
    PIXEL_OPTIONS,
    SIZED_OPTIONS,
    ExternalNet,
    compute_softmax,
    create_sample_blob,
    raises_invalid_argument,
    run_model,
    save_external_onnx,
)
from tests.helpers import ROOT, create_scene, write_file
from tests.torch_helpers import create_random_classifier

IMAGES = [create_scene(50, 40, seed) for seed in range(40)]
OUTPUT_NAME = "exported.onnx"


def assert_imported_scores(path, expected, options=SIZED_OPTIONS, atol=1e-4):
    """Both when it is classified directly, and in the file that `export_model` makes of it."""
    result = dnnpipe.export_model(path, path.with_name(OUTPUT_NAME), **options)
    onnx.checker.check_model(result.path, full_check=True)
    for classifier in (dnnpipe.Classifier(path, **options), dnnpipe.Classifier(result.path)):
        actual = [prediction.probabilities for prediction in classifier.classify_many(IMAGES)]
        np.testing.assert_allclose(actual, expected, atol=atol)
    return result


@torch.no_grad()
def run_network(network, options=PIXEL_OPTIONS):
    return network(torch.cat([create_sample_blob(image, **options) for image in IMAGES]))


def compute_expected_scores(network=None, options=PIXEL_OPTIONS):
    return run_network(network or ExternalNet(), options).softmax(1).numpy()


def add_complement_to_single_score(scores):
    return np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores


@pytest.mark.parametrize(
    "after",
    [
        None,
        lambda logits: logits.softmax(1),
        lambda logits: logits.log_softmax(1),
        lambda logits: logits.softmax(1)[..., None, None],
        lambda logits: (logits.argmax(1), logits.softmax(1)),
        lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True),
        torch.squeeze,
    ],
    ids=["logits", "softmax", "log", "1x1", "with-argmax", "decomposed", "squeezed"],
)
def test_softmax_is_applied_once(after, tmp_path):
    path = save_external_onnx(ExternalNet(after=after), tmp_path / "net.onnx")
    assert_imported_scores(path, compute_expected_scores())


@pytest.mark.parametrize("class_count", [1, 4])
def test_sigmoid_is_kept(class_count, tmp_path):
    network = ExternalNet(class_count, after=torch.sigmoid)
    expected = add_complement_to_single_score(run_network(network).numpy())
    assert_imported_scores(save_external_onnx(network, tmp_path / "net.onnx"), expected)


@pytest.mark.parametrize(
    ("class_count", "after"),
    [
        (1, lambda logits: logits.sigmoid().clamp(1e-7, 1 - 1e-7)),
        (2, lambda logits: logits.softmax(1)[:, 1:]),
        (4, lambda logits: logits.softmax(1)[:, 1:]),
        (4, lambda logits: (logits.sigmoid() + (2 * logits).sigmoid()) / 2),
        (4, lambda logits: logits.view(-1, 2, 2).softmax(2).flatten(1)),
    ],
)
def test_postprocessed_probabilities_are_kept(class_count, after, tmp_path):
    network = ExternalNet(class_count, after=after)
    expected = add_complement_to_single_score(run_network(network).numpy())
    assert_imported_scores(save_external_onnx(network, tmp_path / "net.onnx"), expected, atol=2e-4)


def test_logits_take_a_sigmoid_head(tmp_path):
    path = save_external_onnx(ExternalNet(), tmp_path / "net.onnx")
    expected = run_network(ExternalNet()).sigmoid()
    assert_imported_scores(path, expected, SIZED_OPTIONS | {"head": "sigmoid"})


def test_auxiliary_output_is_ignored(tmp_path):
    network = ExternalNet(after=lambda logits: (logits, -logits))
    path = save_external_onnx(network, tmp_path / "net.onnx", output_names=["output", "aux_logits"])
    assert_imported_scores(path, compute_expected_scores())


def require_batch_size(batch_size):
    """An identity function that works only at `batch_size`."""
    return lambda logits: torch.cat([logits, torch.ones(batch_size, 1)], 1)[:, :4]


@pytest.mark.parametrize(
    ("batch_size", "dynamic_axes", "after", "expected_batch_size"),
    [
        (1, (), lambda logits: logits.view(1, -1), None),
        (4, (), lambda logits: logits.view(4, 4), None),
        (2, (0, 2, 3), None, None),
        (1, (0,), require_batch_size(1), 1),
        (3, (), require_batch_size(3), 1),
    ],
)
def test_batch_is_dynamic_where_possible(
    batch_size, dynamic_axes, after, expected_batch_size, tmp_path
):
    shape = (batch_size, 3, 24, 32)
    path = save_external_onnx(ExternalNet(after=after), tmp_path / "net.onnx", shape, dynamic_axes)
    result = assert_imported_scores(path, compute_expected_scores())
    assert result.metadata.batch == expected_batch_size


@pytest.mark.parametrize("opset", [7, 11, 20])
def test_old_and_new_opsets(opset, tmp_path):
    options = {"opset_version": opset, "keep_initializers_as_inputs": opset < 12}
    path = save_external_onnx(ExternalNet(), tmp_path / "net.onnx", **options)
    result = assert_imported_scores(path, compute_expected_scores())
    outputs = dnnpipe.inspect_model(result.path).outputs
    assert (outputs["features"], outputs["feature_map"]) == ([None, 8], [None, 8, 12, 16])


def test_unused_initializer_among_the_inputs_is_not_an_input(tmp_path):
    path = save_external_onnx(ExternalNet(), tmp_path / "net.onnx")
    proto = onnx.load(path)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, np.float32), "unused"))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("unused", ir.DataType.FLOAT, [1]))
    onnx.save(proto, path)
    assert_imported_scores(path, compute_expected_scores())


def test_pooled_input_is_not_a_feature_map(tmp_path):
    torch.manual_seed(0)
    layers = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 4)]
    network = torch.nn.Sequential(*layers)
    path = save_external_onnx(network, tmp_path / "net.onnx")
    result = assert_imported_scores(path, compute_expected_scores(network))
    output_names = list(dnnpipe.inspect_model(result.path).outputs)
    assert output_names == ["probabilities", "logits", "features", "probabilities_again"]


def test_channels_last_uint8_input(tmp_path):
    network = ExternalNet(before=lambda images: images.float().permute(0, 3, 1, 2) / 100)
    path = save_external_onnx(network, tmp_path / "net.onnx", (1, 24, 32, 3), dtype=torch.uint8)
    expected = compute_expected_scores(options={"scale": 0.01, "rgb": True})
    assert_imported_scores(path, expected, {"rgb": True})
    with raises_invalid_argument("scale", match="uint8"):
        dnnpipe.Classifier(path, scale=1 / 255)


def test_fp16_graph(tmp_path):
    path = save_external_onnx(ExternalNet().half(), tmp_path / "net.onnx", dtype=torch.float16)
    assert_imported_scores(path, compute_expected_scores(), atol=5e-3)


@pytest.mark.parametrize("shape", [(1, 1, 24, 32), (1, 24 * 32)])
def test_gray_input(shape, tmp_path):
    network = ExternalNet(channels=1, before=lambda images: images.reshape(-1, 1, 24, 32))
    options = {"mean": 99, "scale": 0.02}
    gray_images = [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in IMAGES]
    blobs = [create_sample_blob(image, **options) for image in gray_images]
    expected = [compute_softmax(network, blob) for blob in blobs]
    path = save_external_onnx(network, tmp_path / "net.onnx", shape)
    assert_imported_scores(path, expected, options | {"width": 32, "height": 24})


def test_stock_mobilenetv3_is_computed_correctly_and_loses_its_paths(tmp_path):
    """PyTorch's default exporter writes external data, and a graph that OpenCV miscomputes."""
    network = create_random_classifier("mobilenetv3_small_050", 32, 24).body
    path = save_external_onnx(network, tmp_path / "net.onnx", dynamo=True)
    assert b"site-packages" in path.read_bytes()
    result = assert_imported_scores(path, compute_expected_scores(network), atol=1e-3)
    assert "feature_map" in dnnpipe.inspect_model(result.path).outputs
    for private_text in (ROOT, tmp_path, "site-packages"):
        assert os.fsencode(private_text) not in result.path.read_bytes()
    path.with_name("net.onnx.data").unlink()
    with pytest.raises(ModelFileError, match="weights"):
        dnnpipe.Classifier(path, **PIXEL_OPTIONS)


def test_annotations_of_values_and_tensors_are_removed(tmp_path):
    path = save_external_onnx(ExternalNet(), tmp_path / "net.onnx")
    proto = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph = proto.graph
    for message in [proto, graph, *graph.node, *graph.input, *graph.initializer, *graph.value_info]:
        message.doc_string = "/home/author"
        message.metadata_props.add(key="origin", value="/home/author")
    onnx.save(proto, path)
    result = dnnpipe.export_model(path, tmp_path / "m.onnx", scale=1)
    assert b"/home/author" not in result.path.read_bytes()


def quantize_in_onnx_runtime(directory, **options):
    from onnxruntime import quantization

    feeds = ({"image": create_sample_blob(image, **PIXEL_OPTIONS).numpy()} for image in IMAGES)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    fp32_path = save_external_onnx(ExternalNet(), directory / "net.onnx")
    int8_path = directory / "int8.onnx"
    quantization.quantize_static(fp32_path, int8_path, Reader(), **options)
    return int8_path


def test_qdq_file_stays_in_int8(tmp_path):
    path = quantize_in_onnx_runtime(tmp_path)
    result = assert_imported_scores(path, compute_expected_scores(), atol=0.03)
    assert result.metadata.precision == "int8"


def test_int8_file_that_opencv_miscomputes_is_not_written(tmp_path):
    """OpenCV 5.1 miscomputes ONNX Runtime's QGemm, by less than INT8's widest tolerance."""
    from onnxruntime.quantization import QuantFormat, QuantType

    options = {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
    path = quantize_in_onnx_runtime(tmp_path, **options)
    try:
        assert_imported_scores(path, compute_expected_scores(), atol=0.03)
    except ExportError as error:
        assert "first layer that differs" in str(error)
        assert not path.with_name(OUTPUT_NAME).exists()


@pytest.mark.parametrize(
    ("blocked_modules", "precision"), [(["torch"], "int8"), (["torch", "onnxruntime"], "fp16")]
)
def test_export_works_without_optional_packages(blocked_modules, precision, tmp_path):
    for index, image in enumerate(IMAGES):
        write_file(tmp_path / "images" / f"{index}.png", image)
    save_external_onnx(ExternalNet(), tmp_path / "net.onnx")
    script = f"""
import sys
sys.modules.update(dict.fromkeys({blocked_modules}))
import dnnpipe
dnnpipe.export_model(
    "net.onnx", "m.onnx", precision="{precision}", data="images", max_drop=20, scale=0.01
)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    blob = to_blob(np.array([cv2.resize(IMAGES[0], (32, 24))]))
    actual = run_model(ir.load(tmp_path / "m.onnx"), blob)[0]
    expected = compute_expected_scores(options={"scale": 0.01})[0]
    np.testing.assert_allclose(actual, expected, atol=0.03)


class TwoOutputs(torch.nn.Module):
    def forward(self, images):
        return images.mean((2, 3)), images.amax((2, 3))


@pytest.mark.parametrize(
    ("network", "channels", "detail"),
    [
        (torch.nn.Conv2d(3, 5, 1), 3, "1, 5, 8, 8"),
        (TwoOutputs(), 3, "one output"),
        (ExternalNet(after=lambda logits: logits.softmax(1).topk(3)), 3, "Softmax, TopK"),
        (ExternalNet(after=lambda logits: logits.softmax(1) * 100), 3, "Mul, Softmax"),
        (ExternalNet(channels=5), 5, "1 x 5 x 8 x 8"),
    ],
)
def test_graph_that_is_not_a_classifier_is_rejected(network, channels, detail, tmp_path):
    path = save_external_onnx(network, tmp_path / "net.onnx", (1, channels, 8, 8))
    with pytest.raises(ModelFileError, match=detail):
        dnnpipe.Classifier(path, scale=1)


@pytest.mark.parametrize(
    ("network", "shape", "parameter"),
    [(ExternalNet(1), (1, 3, 8, 8), "labels"), (torch.nn.Linear(12, 3), (1, 12), "width")],
)
def test_ambiguous_graph_names_the_missing_option(network, shape, parameter, tmp_path):
    path = save_external_onnx(network, tmp_path / "net.onnx", shape)
    with raises_invalid_argument(parameter):
        dnnpipe.Classifier(path, scale=1)


def test_graph_with_a_duplicate_value_name_is_rejected(tmp_path):
    path = save_external_onnx(ExternalNet(), tmp_path / "net.onnx")
    proto = onnx.load(path)
    proto.graph.node[1].output[0] = proto.graph.node[0].output[0]
    onnx.save(proto, path)
    with pytest.raises(ModelFileError, match="invalid graph"):
        dnnpipe.Classifier(path, scale=1)


def test_graph_with_an_undefined_value_is_rejected(tmp_path):
    path = save_external_onnx(ExternalNet(), tmp_path / "net.onnx")
    proto = onnx.load(path)
    proto.graph.node[1].input[0] = "undefined"
    onnx.save(proto, path)
    with pytest.raises(ModelFileError, match="'undefined'"):
        dnnpipe.Classifier(path, scale=1)


def test_source_is_never_replaced(tmp_path):
    path = save_external_onnx(ExternalNet(), tmp_path / "net.onnx")
    with raises_invalid_argument("out"):
        dnnpipe.export_model(path, path, force=True, scale=1)

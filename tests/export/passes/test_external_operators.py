"""Graphs from other converters, which agree with ONNX Runtime once they are rewritten."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

import dnnpipe
from dnnpipe.models.outputs import softmax
from tests.export.helpers import ExternalNet, run_model, save_external_onnx
from tests.helpers import create_scene, write_file

IMAGE = create_scene(8, 8)
BLOB = IMAGE.transpose(2, 0, 1)[None].astype(np.float32) / 255
LABELS = ["bird", "cat", "dog"]
FLOAT_OUTPUT = helper.make_tensor_value_info("output", TensorProto.FLOAT, ["N", 3])
SOFTMAX = ("Softmax", {})
INITIALIZER_INPUTS = {"MatMul": ["weights"], "Mul": ["levels"], "QuantizeLinear": ["step", "zero"]}


def create_classifier(before=(), after=(), shape=("N", 3, 8, 8), output=FLOAT_OUTPUT, opset=13):
    """A linear layer, between chains of nodes that are given as (op_type, attributes)."""
    weights = np.random.default_rng(0).normal(size=(np.prod(shape[1:]), 3)).astype(np.float32) / 8
    initializers = [
        numpy_helper.from_array(weights, "weights"),
        numpy_helper.from_array(np.array(1 / 256, np.float32), "step"),
        numpy_helper.from_array(np.array(0, np.uint8), "zero"),
        numpy_helper.from_array(np.array(256, np.float32), "levels"),
    ]
    steps = [*before, ("Flatten", {}), ("MatMul", {}), *after]
    value_names = ["input", *map(str, range(len(steps) - 1)), "output"]
    nodes = []
    for index, (op_type, attributes) in enumerate(steps):
        inputs = [value_names[index], *INITIALIZER_INPUTS.get(op_type, [])]
        nodes.append(helper.make_node(op_type, inputs, [value_names[index + 1]], **attributes))
    graph_input = helper.make_tensor_value_info("input", TensorProto.FLOAT, shape)
    graph = helper.make_graph(nodes, "graph", [graph_input], [output], initializers)
    domains = {node.domain for node in nodes}
    opsets = [helper.make_opsetid(domain, 1 if domain else opset) for domain in domains]
    return helper.make_model(graph, opset_imports=opsets, ir_version=7)


def run_in_onnx_runtime(proto, blob=BLOB):
    return run_model(ir.from_proto(proto), blob)


def export_proto(proto, directory):
    path = write_file(directory / "source.onnx", proto.SerializeToString())
    return dnnpipe.export_model(path, directory / "m.onnx", scale=1 / 255)


def assert_scores(result, expected, image=IMAGE, atol=1e-5):
    actual = dnnpipe.Classifier(result.path).classify(image).probabilities
    np.testing.assert_allclose(actual, expected[0], atol=atol)


def test_gray_input_without_a_channel_axis(tmp_path):
    proto = create_classifier(shape=("N", 8, 8))
    expected = softmax(run_in_onnx_runtime(proto, BLOB[:, 0]))
    assert_scores(export_proto(proto, tmp_path), expected, IMAGE[..., 0])


def test_unsorted_nodes(tmp_path):
    proto = create_classifier(after=[SOFTMAX], opset=10)
    expected = run_in_onnx_runtime(proto)
    proto.graph.node.reverse()
    assert_scores(export_proto(proto, tmp_path), expected)


def test_local_function_is_inlined(tmp_path):
    proto = create_classifier(after=[("Normalize", {"domain": "local"})])
    body = [helper.make_node("Softmax", ["logits"], ["scores"])]
    opsets = [helper.make_opsetid("", 13)]
    proto.functions.append(
        helper.make_function("local", "Normalize", ["logits"], ["scores"], body, opsets)
    )
    proto.ir_version = 8
    result = export_proto(proto, tmp_path)
    assert_scores(result, softmax(run_in_onnx_runtime(create_classifier())))
    assert not onnx.load(result.path).functions


def test_image_scaler(tmp_path):
    proto = create_classifier([("ImageScaler", {"scale": 2.0, "bias": [-1.0, 0.0, 0.5]})], opset=7)
    assert_scores(export_proto(proto, tmp_path), softmax(run_in_onnx_runtime(proto)))


def test_zip_map_gives_the_labels(tmp_path):
    score_type = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    map_type = helper.make_map_type_proto(TensorProto.STRING, score_type)
    output = helper.make_value_info("output", helper.make_sequence_type_proto(map_type))
    zip_map = ("ZipMap", {"domain": "ai.onnx.ml", "classlabels_strings": LABELS})
    proto = create_classifier(after=[SOFTMAX, zip_map], shape=(1, 3, 8, 8), output=output, opset=9)
    result = export_proto(proto, tmp_path)
    assert list(result.metadata.labels) == LABELS
    assert_scores(result, softmax(run_in_onnx_runtime(create_classifier())))


@pytest.mark.parametrize(
    "steps", [[("QuantizeLinear", {})], [("Mul", {}), ("Cast", {"to": TensorProto.UINT8})]]
)
def test_uint8_output_is_dequantized(steps, tmp_path):
    output = helper.make_tensor_value_info("output", TensorProto.UINT8, ["N", 3])
    proto = create_classifier(after=[SOFTMAX, *steps], output=output)
    assert_scores(export_proto(proto, tmp_path), run_in_onnx_runtime(proto) / 256, atol=1 / 256)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization_becomes_float(per_channel, tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    fp32_path = save_external_onnx(ExternalNet(), tmp_path / "float.onnx", (1, 3, 8, 8))
    path = tmp_path / "dynamic.onnx"
    quantize_dynamic(fp32_path, path, weight_type=QuantType.QUInt8, per_channel=per_channel)
    integer_operators = {"ConvInteger", "MatMulInteger"}
    assert integer_operators <= set(dnnpipe.inspect_model(path).operators)
    result = export_proto(onnx.load(path), tmp_path)
    assert_scores(result, softmax(run_in_onnx_runtime(onnx.load(path))), atol=0.01)
    assert result.metadata.precision == "fp32"
    assert integer_operators.isdisjoint(dnnpipe.inspect_model(result.path).operators)

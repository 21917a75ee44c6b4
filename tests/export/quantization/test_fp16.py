from dataclasses import replace

import numpy as np
import onnx
import pytest

import dnnpipe
from dnnpipe.export.result import Throughput
from dnnpipe.reporting.export import format_export_lines
from tests.export.helpers import save_model_file
from tests.helpers import create_color_image
from tests.torch_helpers import create_random_classifier


@pytest.fixture(scope="module")
def fp16_export(run):
    return dnnpipe.export_model(run.path, run.path.with_name("fp16.onnx"), precision="fp16")


@pytest.mark.parametrize("backend", ["opencv", "openvino"])
def test_file_has_half_the_size_and_the_same_scores(fp16_export, model, backend):
    assert (fp16_export.metadata.precision, fp16_export.drop.agreement) == ("fp16", 1)
    assert fp16_export.path.stat().st_size < 0.52 * model.stat().st_size
    onnx.checker.check_model(fp16_export.path, full_check=True)
    image = create_color_image("red")
    actual = dnnpipe.Classifier(fp16_export.path, backend, precision="fp32").classify(image)
    expected = dnnpipe.Classifier(model, backend, precision="fp32").classify(image)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-3)


def test_program_of_the_fp32_file_accepts_the_fp16_file(fp16_export, model):
    assert dnnpipe.inspect_model(model).signature.encode() in fp16_export.path.read_bytes()


def test_weights_outside_the_range_of_fp16_stay_in_fp32(tmp_path):
    network = create_random_classifier("mlp:3072-64-64-5")
    network.body.layers[1].weight.data *= 1e9
    network.body.layers[3].weight.data *= 1e-9
    source = save_model_file(network, tmp_path / "fp32.onnx")
    result = dnnpipe.export_model(source, tmp_path / "m.onnx", precision="fp16")
    tensors = onnx.load(result.path).graph.initializer
    fp16_shapes = [tensor.dims for tensor in tensors if tensor.data_type == tensor.FLOAT16]
    assert fp16_shapes == [[5, 64]]
    assert result.drop is None
    assert "synthetic images only" in "\n".join(format_export_lines(result))


def test_summary_reports_only_a_significant_speedup(fp16_export):
    speeds = [Throughput("opencv", 104, 100, "fp32"), Throughput("openvino", 200, 100, "bf16")]
    *_, opencv_line, openvino_line = format_export_lines(replace(fp16_export, speeds=speeds))
    assert opencv_line.endswith("and FP32 100: FP16 is smaller, but not faster")
    assert openvino_line.endswith("and FP32 (run in BF16) 100: FP16 is 2.0 times as fast")

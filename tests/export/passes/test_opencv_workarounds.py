import cv2
import numpy as np
import pytest

from dnnpipe.export.ir_utils import serialize_model
from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.opencv_workarounds import (
    OPENCV_WORKAROUNDS,
    AddKernelShapePass,
    DecomposeFp16GemmPass,
    PreventActivationFusionPass,
    PreventInt8FusionPass,
    RemoveDefaultHardSigmoidBetaPass,
)
from tests.export.helpers import list_operators, parse_model, run_model

GENERATOR = np.random.default_rng(0)
KERNEL = GENERATOR.normal(size=(4, 4, 1, 1)).astype(np.float32)
BLOB = GENERATOR.normal(size=(1, 4, 8, 8)).astype(np.float32)


def parse_block(body, **initializers):
    signature = "block (float[1, 4, 8, 8] input) => (float[1, 4, 8, 8] output)"
    return parse_model(f"{signature} {{ {body} }}", **initializers)


def create_squeeze_and_excitation():
    """As PyTorch's default exporter writes it."""
    body = """
        pooled = GlobalAveragePool(input)
        excited = Conv <kernel_shape = [1, 1]> (pooled, kernel)
        gate = HardSigmoid <alpha = 0.16666667, beta = 0.5> (excited)
        output = Mul(input, gate)
    """
    return parse_block(body, kernel=KERNEL)


def measure_opencv_error(model):
    data = serialize_model(model).SerializeToString()
    net = cv2.dnn.readNetFromONNX(np.frombuffer(data, np.uint8))
    net.setInput(BLOB)
    actual = net.forward()
    expected = run_model(model, BLOB)
    return np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf


def test_gate_is_miscomputed_until_its_default_beta_is_removed():
    model = create_squeeze_and_excitation()
    original_error = measure_opencv_error(model)
    RemoveDefaultHardSigmoidBetaPass()(model)
    assert measure_opencv_error(model) < 1e-3
    if original_error < 1e-3:
        pytest.skip(f"OpenCV {cv2.__version__} does not have the defect")


def test_workarounds_keep_the_output_and_are_idempotent():
    model = create_squeeze_and_excitation()
    expected = run_model(model, BLOB)
    run_passes(model, OPENCV_WORKAROUNDS)
    assert list_operators(model)[2:] == ["Add", "Clip", "Mul", "Mul", "Flatten"]
    np.testing.assert_allclose(run_model(model, BLOB), expected, atol=1e-6)
    assert not any(workaround(model).modified for workaround in OPENCV_WORKAROUNDS)


def test_convolution_is_separated_from_hard_swish():
    model = parse_block(
        "convolved = Conv(input, kernel) output = HardSwish(convolved)", kernel=KERNEL
    )
    expected = run_model(model, BLOB)
    PreventActivationFusionPass()(model)
    assert list_operators(model) == ["Conv", "LeakyRelu", "HardSwish"]
    np.testing.assert_allclose(run_model(model, BLOB), expected, atol=1e-6)


def test_kernel_shape_is_added():
    model = parse_block("output = Conv(input, kernel)", kernel=KERNEL)
    AddKernelShapePass()(model)
    assert tuple(model.graph[0].attributes["kernel_shape"].as_ints()) == (1, 1)


def test_float_node_is_separated_from_its_quantizer():
    body = """
        activated = LeakyRelu(input)
        quantized = QuantizeLinear(activated, scale)
        output = DequantizeLinear(quantized, scale)
    """
    model = parse_block(body, scale=np.array(0.1, np.float32))
    PreventInt8FusionPass()(model)
    assert list_operators(model)[:3] == ["LeakyRelu", "Mul", "QuantizeLinear"]


@pytest.mark.parametrize(
    ("gemm", "operators"),
    [
        ("Gemm <transB = 1> (rows, weights, bias)", ["Transpose", "MatMul", "Add"]),
        ("Gemm (rows, weights)", ["MatMul"]),
        ("Gemm <alpha = 2.0> (rows, weights)", ["Gemm"]),
    ],
)
def test_gemm_with_fp16_weights_is_decomposed(gemm, operators):
    body = f"rows = Flatten(input) weights = Cast <to = 1> (stored) output = {gemm}"
    model = parse_model(
        f"layer (float[1, 4, 8, 8] input) => (float[1, 256] output) {{ {body} }}",
        stored=GENERATOR.normal(size=(256, 256)).astype(np.float16),
        **({"bias": np.arange(256, dtype=np.float32)} if "bias" in gemm else {}),
    )
    expected = run_model(model, BLOB)
    DecomposeFp16GemmPass()(model)
    assert list_operators(model)[2:] == operators
    np.testing.assert_allclose(run_model(model, BLOB), expected, atol=1e-4)

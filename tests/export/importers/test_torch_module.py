import numpy as np
import pytest
import torch
import torchvision

import dnnpipe
from dnnpipe.errors import ExportError
from tests.export.helpers import (
    PIXEL_OPTIONS,
    SIZED_OPTIONS,
    ExternalNet,
    compute_softmax,
    create_sample_blob,
    raises_invalid_argument,
)
from tests.helpers import create_scene

IMAGE = create_scene(70, 50)


def create_weight_normalized_net():
    network = ExternalNet()
    torch.nn.utils.weight_norm(network.classifier)
    return network


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "create_module",
    [
        lambda: ExternalNet(after=lambda logits: {"hidden": logits * 2, "logits": logits}),
        lambda: ExternalNet(after=lambda logits: (logits.log_softmax(1), logits)),
        lambda: ExternalNet().double(),
        lambda: ExternalNet(after=lambda logits: {"aux": -logits, "out": logits}),
        lambda: torch.compile(ExternalNet()),
        pytest.param(
            lambda: torch.jit.trace(ExternalNet(), torch.zeros(2, 3, 24, 32)),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch removed it"),
        ),
        create_weight_normalized_net,
    ],
    ids=["dict", "tuple", "float64", "auxiliary", "compiled", "torchscript", "weight-norm"],
)
def test_module_is_exported_and_not_modified(create_module, tmp_path):
    module = create_module().train()
    original_state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    result = dnnpipe.export_model(module, tmp_path / "m.onnx", labels=list("abcd"), **SIZED_OPTIONS)
    assert (result.reference_name, result.metadata.architecture) == ("PyTorch", "ExternalNet")
    assert module.training
    torch.testing.assert_close(module.state_dict(), original_state, rtol=0, atol=0)
    actual = dnnpipe.Classifier(result.path).classify(IMAGE).probabilities
    expected = compute_softmax(ExternalNet(), create_sample_blob(IMAGE, **PIXEL_OPTIONS))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "squeezenet1_1", "mobilenet_v3_small"])
def test_torchvision_model_is_exported(name, tmp_path):
    module = torchvision.models.get_model(name, num_classes=4)
    result = dnnpipe.export_model(module, tmp_path / "m.onnx", scale=0.01, width=64, height=64)
    assert result.metadata.batch is None
    assert result.error < 1e-3


def test_gray_input_is_detected(tmp_path):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    result = dnnpipe.export_model(module, tmp_path / "m.onnx", scale=0.01, width=8, height=8)
    assert result.metadata.input.shape == (8, 8, 1)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (ExternalNet(before=lambda images: images if images.any() else -images), "branches"),
        (ExternalNet(after=lambda logits: torch.special.zeta(logits, logits)), "cannot export"),
    ],
)
def test_untraceable_module_is_rejected(module, cause, tmp_path):
    with pytest.raises(ExportError, match=cause):
        dnnpipe.export_model(module, tmp_path / "m.onnx", **SIZED_OPTIONS)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "options", "parameter"),
    [
        (ExternalNet(), {"width": 32, "height": 24}, "scale"),
        (ExternalNet(), PIXEL_OPTIONS, "width"),
        (ExternalNet().state_dict(), SIZED_OPTIONS, "source"),
    ],
)
def test_invalid_argument_is_named(source, options, parameter, tmp_path):
    with raises_invalid_argument(parameter):
        dnnpipe.export_model(source, tmp_path / "m.onnx", **options)
    assert not any(tmp_path.iterdir())

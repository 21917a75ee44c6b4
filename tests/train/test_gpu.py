"""Training on a real GPU. `make check-cuda` runs it; CI has none."""

import pytest
import torch

import dnnpipe
from tests.train.helpers import train_until_interrupted

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU"),
]


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "step"}, {"model": "mlp:192-8-3"}, {"turn": 9, "light": 0.1, "flip": True}],
    ids=str,
)
def test_a_run_on_the_gpu_resumes_and_deploys(colors, tmp_path, logs, options):
    train_until_interrupted(5, colors, tmp_path, epochs=20, **options)
    run = dnnpipe.train_model(colors, tmp_path, resume=True)
    assert torch.cuda.get_device_name() in logs.text
    model = dnnpipe.export_model(tmp_path, tmp_path / "m.onnx").path
    assert dnnpipe.evaluate(model, colors).accuracy == run.test_accuracy == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_a_backbone_on_the_gpu(colors, backbone, tmp_path, freeze):
    run = dnnpipe.train_model(colors, tmp_path, device="cuda", freeze=freeze, **backbone)
    model = dnnpipe.export_model(tmp_path, tmp_path / "m.onnx").path
    assert dnnpipe.evaluate(model, colors).accuracy == run.test_accuracy

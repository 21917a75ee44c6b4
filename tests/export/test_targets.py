import onnx
import pytest
import torch

import dnnpipe
from dnnpipe.errors import ExportError
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.export.ir_utils import deserialize_model
from dnnpipe.export.targets import MYRIAD_CONSTRAINTS
from tests.export.helpers import ExternalNet, list_operators, save_external_onnx
from tests.helpers import create_color_image, write_file
from tests.torch_helpers import create_random_classifier


class Sine(torch.nn.Module):
    def forward(self, values):
        return values.sin()


def build_for_myriad(network):
    graph = import_image_classifier(network).apply_constraints(MYRIAD_CONSTRAINTS)
    return graph.validate().model_file


def test_myriad_file_has_static_batch_size_1(model, tmp_path):
    result = dnnpipe.export_model(model, tmp_path / "m.onnx", target="myriad")
    inspection = dnnpipe.inspect_model(result.path)
    assert {shape[0] for shape in (inspection.inputs | inspection.outputs).values()} == {1}
    predictions = dnnpipe.Classifier(result.path).classify_many([create_color_image("red")] * 70)
    assert {prediction.label for prediction in predictions} == {"red"}


@pytest.mark.parametrize("architecture", ["mobilenetv3_small_050", "test_efficientnet", "test_vit"])
def test_backbone_has_only_myriad_operators(architecture):
    model_file = build_for_myriad(create_random_classifier(architecture, 64, 64))
    assert "HardSigmoid" not in list_operators(deserialize_model(model_file.data))


def test_unsupported_operator_is_named():
    network = create_random_classifier("cnn")
    network.body.layers[3] = Sine()
    with pytest.raises(ExportError, match=r"layers\.3/Sin is a Sin"):
        build_for_myriad(network)


@pytest.mark.parametrize(("factor", "cause"), [(2e5, "reaches"), (1e9, "has weights")])
def test_layer_that_overflows_fp16_is_named(factor, cause):
    network = create_random_classifier("mlp:48-9-5", 4, 4)
    network.body.layers[1].weight.data *= factor
    with pytest.raises(ExportError, match=rf"layers\.1/Gemm {cause} .* FP16"):
        build_for_myriad(network)


@pytest.mark.parametrize("approximation", ["none", "tanh"])
def test_later_opset_is_downgraded(approximation, tmp_path):
    network = ExternalNet()
    network.body[2] = torch.nn.GELU(approximation)
    source = save_external_onnx(network, tmp_path / "source.onnx", opset_version=20)
    assert "Gelu" in dnnpipe.inspect_model(source).operators
    result = dnnpipe.export_model(source, tmp_path / "m.onnx", target="ncs2_vpu", scale=0.01)
    assert dnnpipe.inspect_model(result.path).opset == 17
    onnx.checker.check_model(result.path, full_check=True)


def test_operator_that_cannot_be_downgraded_is_named(tmp_path):
    proto = onnx.load(save_external_onnx(ExternalNet(), tmp_path / "source.onnx", opset_version=18))
    next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "Mish"
    source = write_file(tmp_path / "source.onnx", proto.SerializeToString())
    with pytest.raises(ExportError, match=r"18 to 17: .*Mish.* opset_version=17"):
        dnnpipe.export_model(source, tmp_path / "m.onnx", target="ncs2_vpu", scale=0.01)
    assert list(tmp_path.iterdir()) == [source]

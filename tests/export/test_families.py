import cv2
import pytest

from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.infer.backends.opencv import read_net
from dnnpipe.models.self_check import TOLERANCE
from tests.families import FAMILIES
from tests.helpers import create_scene
from tests.torch_helpers import create_random_classifier

# OpenCV 5.1 has no CUDA kernel for these activations if it fuses them into a convolution.
UNFUSED_ACTIVATIONS = {"MobileNetV3": ("HardSwish", 21), "ConvNeXt": ("Gelu", 12)}


@pytest.mark.parametrize("family", FAMILIES)
def test_opencv_agrees_with_pytorch(family):
    architecture, size = FAMILIES[family]
    graph = import_image_classifier(create_random_classifier(architecture, size, size))
    model_file, error = graph.validate([create_scene(size, size)])
    assert error < TOLERANCE["fp32"]
    if family in UNFUSED_ACTIVATIONS and cv2.__version__.startswith("5.1"):
        assert_cuda_can_run(model_file, *UNFUSED_ACTIVATIONS[family])


def assert_cuda_can_run(model_file, activation, activation_count):
    net = read_net(model_file)
    net.finalizeNet()
    layer_types = [net.getLayer(name).type for name in net.getLayerNames()]
    assert layer_types.count(activation) == activation_count
    assert not {"HardSigmoid", "Identity", "ReLU"} & set(layer_types)

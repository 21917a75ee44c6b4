"""Networks, graphs and assertions that the export tests share."""

import warnings
from contextlib import contextmanager

import cv2
import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.export.reference_runtime import ReferenceSession
from tests.helpers import write_file

PIXEL_OPTIONS = {"mean": (120, 110, 90), "std": (0.2, 0.25, 0.3), "scale": 1 / 255, "rgb": True}
SIZED_OPTIONS = PIXEL_OPTIONS | {"width": 32, "height": 24}


class ExternalNet(nn.Module):
    """A small classifier, with the functions `before` and `after` around it."""

    def __init__(self, class_count=4, channels=3, before=None, after=None):
        super().__init__()
        torch.manual_seed(0)
        self.before = before or nn.Identity()
        self.after = after or nn.Identity()
        self.body = nn.Sequential(
            nn.Conv2d(channels, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        )
        self.classifier = nn.Linear(8, class_count)
        self.classifier.weight.data *= 8
        self.eval()

    def forward(self, images):
        return self.after(self.classifier(self.body(self.before(images)).flatten(1)))


def save_external_onnx(
    network, path, shape=(1, 3, 24, 32), dynamic_axes=(), dtype=torch.float32, **options
):
    """Export with PyTorch alone, as the network's authors would."""
    path.parent.mkdir(exist_ok=True)
    options = {"dynamo": False, "input_names": ["image"], "verbose": False} | options
    if dynamic_axes:
        options["dynamic_axes"] = {"image": {axis: f"size{axis}" for axis in dynamic_axes}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (torch.zeros(shape, dtype=dtype),), path, **options)
    return path


def save_model_file(network, path):
    """Write the FP32 model file of an `ImageClassifier`, without validating it."""
    return write_file(path, import_image_classifier(network).build_model_file().data)


def create_sample_blob(image, size=(32, 24), mean=0, std=1, scale=1, rgb=False, crop=False):
    """Preprocess as OpenCV's classification sample does."""
    blob = cv2.dnn.blobFromImage(image, scale, size, mean, rgb, crop)
    return torch.from_numpy(blob / np.float32(std).reshape(-1, 1, 1))


@torch.no_grad()
def compute_softmax(network, blob):
    return network(blob).softmax(1)[0].numpy()


def parse_model(graph_text, opset=17, **initializers):
    """A model from a graph in ONNX's text syntax."""
    tensors = [ir.tensor(values, name=name) for name, values in initializers.items()]
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    return ir.from_onnx_text(f"{header} {graph_text}", initializers=tensors)


def run_model(model, blob):
    """The first output, from the reference runtime."""
    return np.asarray(ReferenceSession(model, [model.graph.outputs[0].name]).run(blob)[0])


def list_operators(model):
    return [node.op_type for node in model.graph]


@contextmanager
def raises_invalid_argument(parameter, match=None):
    with pytest.raises(InvalidArgumentError, match=match) as raised:
        yield
    assert raised.value.parameter == parameter

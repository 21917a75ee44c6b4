from dataclasses import replace

import onnx_ir as ir
import pytest

from dnnpipe.errors import ExportError
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.export.ir_utils import serialize_model
from dnnpipe.export.passes.opencv_workarounds import DuplicateFirstOutputPass
from dnnpipe.export.validation import validate_in_opencv
from tests.torch_helpers import create_random_classifier


@pytest.fixture(scope="module")
def shared_graph():
    return import_image_classifier(create_random_classifier("test_resnet"))


@pytest.fixture
def graph(shared_graph):
    return replace(shared_graph, model=shared_graph.model.clone())


def find_nodes(graph, op_type):
    return [node for node in graph.model.graph if node.op_type == op_type]


def test_wrong_graph_is_not_blamed_on_opencv(graph):
    find_nodes(graph, "Relu")[0].op_type = "Abs"
    with pytest.raises(ExportError, match="differs from PyTorch at batch 1"):
        graph.validate()


def test_graph_that_is_correct_only_at_batch_1_is_rejected(graph):
    find_nodes(graph, "Flatten")[0].attributes.add(ir.AttrInt64("axis", 0))
    with pytest.raises(ExportError, match=r"at batch 3|cannot run"):
        graph.validate()


def test_node_that_opencv_miscomputes_is_named():
    """Without the workarounds, and with an explicit beta, OpenCV miscomputes the first gate."""
    graph = import_image_classifier(create_random_classifier("mobilenetv3_small_050", 64, 64))
    model_file = graph.build_model_file()
    for node in find_nodes(graph, "HardSigmoid"):
        node.attributes.add(ir.AttrFloat32("beta", 0.5))
    DuplicateFirstOutputPass()(graph.model)
    faulty_file = replace(model_file, data=serialize_model(graph.model).SerializeToString())
    images = model_file.metadata.self_check.create_images(graph.metadata.input.shape, 2)
    with pytest.raises(ExportError, match=r"miscomputes.* /blocks/blocks.0/blocks.0.0/se/Mul \("):
        validate_in_opencv(faulty_file, images, graph.compute_reference(images), "PyTorch")


@pytest.mark.parametrize("index", [0, 5, -1])
def test_node_that_opencv_cannot_run_is_named(graph, index):
    # An operator that only ONNX Runtime has. With this alpha it is Relu, within any tolerance.
    node = find_nodes(graph, "Relu")[index]
    node.name = "unsupported"
    node.domain = "com.microsoft"
    node.op_type = "QuickGelu"
    node.attributes.add(ir.AttrFloat32("alpha", 1e5))
    with pytest.raises(ExportError, match=r"cannot (load|run).* unsupported \(QuickGelu\)"):
        graph.validate()

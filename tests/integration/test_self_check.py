"""The self-check against a real fault of OpenCV's ONNX importer."""

import numpy as np
import onnx_ir as ir
import pytest

from dnnpipe import BackendError, Classifier
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.export.ir_utils import serialize_model
from dnnpipe.export.passes.opencv_workarounds import DuplicateFirstOutputPass
from dnnpipe.infer.engine_pool import SelfCheckError
from dnnpipe.models.metadata import METADATA_KEY
from tests.helpers import create_scene, write_file
from tests.torch_helpers import create_random_classifier


def test_a_model_that_opencv_miscomputes_raises_at_load(tmp_path):
    graph = import_image_classifier(create_random_classifier("mobilenetv3_small_050", 64, 64))
    model_file = graph.build_model_file()
    working_path = write_file(tmp_path / "working.onnx", model_file.data)
    # Without the workarounds, and with an explicit beta, OpenCV miscomputes the first gate.
    for node in graph.model.graph:
        if node.op_type == "HardSigmoid":
            node.attributes.add(ir.AttrFloat32("beta", 0.5))
    DuplicateFirstOutputPass()(graph.model)
    graph.model.metadata_props[METADATA_KEY] = model_file.metadata.to_json()
    faulty_data = serialize_model(graph.model).SerializeToString()
    faulty_path = write_file(tmp_path / "faulty.onnx", faulty_data)
    with pytest.raises(BackendError) as raised:
        Classifier(faulty_path)
    assert isinstance(raised.value.__cause__, SelfCheckError)

    # The file itself is valid, so `auto` finds a backend for it.
    classifier = Classifier(faulty_path, "auto", "cpu", precision="fp32")
    assert classifier.backend == "openvino"
    image = create_scene(64, 64)
    expected = Classifier(working_path).classify(image).probabilities
    np.testing.assert_allclose(classifier.classify(image).probabilities, expected, atol=1e-4)

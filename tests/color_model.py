"""A model file that tells blue, green and red apart. It is built by hand, with no training."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dnnpipe.data.image.resize import ResizeConfig, to_blob
from dnnpipe.models.metadata import ModelMetadata
from dnnpipe.models.outputs import NetworkOutputs, softmax
from dnnpipe.models.self_check import SelfCheck, create_synthetic_images

WIDTH = 40
HEIGHT = 32
POOL_SIZE = 4
WEIGHTS = {
    # Each channel's excess over the mean of the three, and its shortfall.
    "contrast": np.vstack([np.eye(3) - 1 / 3, 1 / 3 - np.eye(3)]) / 100,
    "mix": np.eye(6) + 0.05,
    "classifier": 3 * np.hstack([np.eye(3), -np.eye(3)]),
}


def compute_outputs(images):
    contrast = np.einsum("nchw,fc->nfhw", to_blob(images), WEIGHTS["contrast"]).clip(0)
    features = contrast.mean((2, 3)) @ WEIGHTS["mix"].T
    logits = features @ WEIGHTS["classifier"].T
    return NetworkOutputs(softmax(logits), logits, features)


def write_color_model(path):
    pool = {"kernel_shape": [POOL_SIZE] * 2, "strides": [POOL_SIZE] * 2}
    nodes = [
        helper.make_node("Conv", ["image", "contrast"], ["a"], kernel_shape=[1, 1]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("AveragePool", ["b"], ["c"], **pool),
        helper.make_node("Conv", ["c", "mix"], ["d"], kernel_shape=[1, 1]),
        helper.make_node("Relu", ["d"], ["feature_map"]),
        helper.make_node("GlobalAveragePool", ["feature_map"], ["e"]),
        helper.make_node("Flatten", ["e"], ["features"]),
        helper.make_node("Gemm", ["features", "classifier"], ["logits"], transB=1),
        helper.make_node("Softmax", ["logits"], ["probabilities"], axis=1),
    ]
    shapes = {
        "image": [3, HEIGHT, WIDTH],
        "probabilities": [3],
        "logits": [3],
        "features": [6],
        "feature_map": [6, HEIGHT // POOL_SIZE, WIDTH // POOL_SIZE],
    }
    image, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *shape])
        for name, shape in shapes.items()
    )
    initializers = [
        numpy_helper.from_array(
            np.float32(array if name == "classifier" else array[..., None, None]), name
        )
        for name, array in WEIGHTS.items()
    ]
    graph = helper.make_graph(nodes, "colors", [image], outputs, initializers)
    proto = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])

    resize_config = ResizeConfig(width=WIDTH, height=HEIGHT, mode="stretch")
    expected = compute_outputs(create_synthetic_images(0, resize_config.shape, 2))
    metadata = ModelMetadata(
        architecture="cnn",
        labels=("blue", "green", "red"),
        input=resize_config,
        self_check=SelfCheck.from_outputs(0, expected),
    )
    helper.set_model_props(proto, {"dnnpipe": metadata.to_json()})
    path.write_bytes(proto.SerializeToString())
    return path

"""Finding out which backends and targets work, by running a tiny network on each."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dnnpipe.data.image.resize import ResizeConfig, to_blob
from dnnpipe.infer.backends.targets import BACKEND_TARGETS
from dnnpipe.infer.loader import UnavailableTargetError, create_session
from dnnpipe.models.metadata import INPUT_NAME, ModelMetadata
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.outputs import FEATURES, LOGITS, PROBABILITIES, NetworkOutputs, softmax
from dnnpipe.models.self_check import SelfCheck, create_synthetic_images

_SIDE = 16
_FEATURE_COUNT = 32
_CLASS_COUNT = 4
_SEED = 0


@dataclass(frozen=True)
class BackendStatus:
    """Whether one backend and target works on this machine.

    Attributes:
        backend: The backend's name.
        target: The target's name.
        works: Whether a test network ran there and gave the right outputs.
        precision: What it computed in, if it works.
        library: The library that ran it, with its version, if it works.
        reason: Why it does not work, and what it needs.
    """

    backend: str
    target: str
    works: bool
    precision: str | None = None
    library: str | None = None
    reason: str | None = None


def list_backends() -> list[BackendStatus]:
    """Try every backend and target on this machine.

    Returns:
        One status for each, whether or not it works.
    """
    model = create_probe_model()
    statuses = []
    for target in BACKEND_TARGETS:
        try:
            runtime = create_session(model, target).runtime
        except UnavailableTargetError as error:
            status = BackendStatus(target.backend, target.target, works=False, reason=error.reason)
        else:
            status = BackendStatus(**runtime._asdict(), works=True)
        statuses.append(status)
    return statuses


def create_probe_model() -> ModelFile:
    """A convolution and a classifier layer, with a self-check that NumPy computed."""
    generator = np.random.default_rng(_SEED)
    kernels = generator.normal(0, 0.001, (_FEATURE_COUNT, 3, _SIDE, _SIDE)).astype(np.float32)
    weights = generator.normal(0, 0.3, (_CLASS_COUNT, _FEATURE_COUNT)).astype(np.float32)
    bias = generator.normal(0, 1, _CLASS_COUNT).astype(np.float32)

    resize_config = ResizeConfig(width=_SIDE, height=_SIDE)
    blob = to_blob(create_synthetic_images(_SEED, resize_config.shape, count=2))
    features = np.einsum("nchw,fchw->nf", blob, kernels).clip(0)
    logits = features @ weights.T + bias
    metadata = ModelMetadata(
        architecture="probe",
        labels=tuple(map(str, range(_CLASS_COUNT))),
        input=resize_config,
        self_check=SelfCheck.from_outputs(_SEED, NetworkOutputs(softmax(logits), logits, features)),
    )

    shapes = {
        INPUT_NAME: [3, _SIDE, _SIDE],
        PROBABILITIES: [_CLASS_COUNT],
        LOGITS: [_CLASS_COUNT],
        FEATURES: [_FEATURE_COUNT],
    }
    image, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *shape])
        for name, shape in shapes.items()
    )
    nodes = [
        helper.make_node("Conv", [INPUT_NAME, "kernels"], ["a"], "conv", kernel_shape=[_SIDE] * 2),
        helper.make_node("Relu", ["a"], ["z"], "relu"),
        helper.make_node("Flatten", ["z"], [FEATURES], "flatten"),
        helper.make_node("Gemm", [FEATURES, "weights", "bias"], [LOGITS], "gemm", transB=1),
        helper.make_node("Softmax", [LOGITS], [PROBABILITIES], "softmax", axis=1),
    ]
    arrays = {"kernels": kernels, "weights": weights, "bias": bias}
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "probe", [image], outputs, initializers)
    proto = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return ModelFile("the probe network", metadata, proto.SerializeToString())

"""Running a model in cv2.dnn, and proving that OpenCV did not fall back to the CPU."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import BackendError, summarize_error
from dnnpipe.infer.backends.base import Backend, Engine, EngineError, copy_outputs
from dnnpipe.infer.backends.targets import BackendTarget
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.outputs import FloatArray

# A cv2.dnn net shares no weights with another, so their number and total memory are limited.
_MIN_NET_COUNT = 2
_MAX_NET_COUNT = 16
_MAX_TOTAL_NET_BYTES = 2 * 2**30
_NET_BYTES_PER_FILE_BYTE = 3

# From 5.1, `setInput` converts any type as it copies, and `forward` returns any subset of outputs.
_IS_OPENCV_5_1_OR_LATER = tuple(map(int, cv2.__version__.split(".")[:2])) >= (5, 1)

_OPENCL_REQUIREMENT = "It needs OpenCV 4.10 to 5.0, and an Intel GPU with its OpenCL driver"
_CUDA_REQUIREMENT = "It needs an NVIDIA GPU, and the OpenCV that `dnnpipe build-cuda` installs"
_REQUIREMENTS = {
    "cpu_fp16": "It needs OpenCV 4.10 to 5.0 on a 64-bit Arm processor",
    "opencl": _OPENCL_REQUIREMENT,
    "opencl_fp16": f"{_OPENCL_REQUIREMENT} and FP16",
    "cuda": _CUDA_REQUIREMENT,
    "cuda_fp16": _CUDA_REQUIREMENT,
    "vulkan": "It needs OpenCV 4.10 to 5.0 built WITH_VULKAN, and a Vulkan driver",
}
# How the classic engine's dump() labels a layer that runs on each target.
_DUMP_LABELS = {
    "cpu_fp16": "OCV/CPU_FP16",
    "opencl": "OCV/OCL",
    "opencl_fp16": "OCV/OCL_FP16",
    "cuda": "CUDA/CUDA",
    "cuda_fp16": "CUDA/CUDA_FP16",
    "vulkan": "VULKAN/VULKAN",
}
_DUMPED_LAYER = re.compile(r'\[label="\{?([^\\]+)\\n.*\\[ln]([A-Z]+/[A-Z0-9_]+)\\n')


class OpenCvBackend(Backend):
    """The opencv, cuda and vkcom backends."""

    # OpenCV 4 reads some graphs, such as a ViT's, as if their batch size were 1.
    may_reject_batches = True

    def __init__(
        self, model: ModelFile, target: BackendTarget, *, force_fp32: bool, thread_count: int
    ):
        super().__init__(model, target, force_fp32=force_fp32, thread_count=thread_count)
        self.library = f"cv2.dnn {cv2.__version__}"
        self._backend_id = getattr(cv2.dnn, f"DNN_BACKEND_{target.backend.upper()}")
        self._target_id = getattr(cv2.dnn, f"DNN_TARGET_{target.opencv_target}")
        # OpenCV 4 has the classic engine, 5.1 the new one, and 5.0 both. The new one runs on the
        # CPU and, from 5.1, on CUDA.
        self._uses_classic_engine = cv2.__version__.startswith("4.") or (
            hasattr(cv2.dnn, "ENGINE_CLASSIC") and target.target != "cpu"
        )
        if target.target != "cpu":
            self._validate_build()
        self.downloads_every_output = target.backend == "cuda" and not self._uses_classic_engine

        if target.is_cpu:
            self.max_concurrency = compute_max_net_count(len(model.data), thread_count)
            # OpenCV's pool serves one net at a time, and the others run on their own threads.
            self.opencv_thread_count = thread_count - self.max_concurrency + 1
        if target.target == "cuda" and not force_fp32:
            self.precisions = ("fp32", "tf32")
        elif target.precision == "fp16":
            self.precisions = ("fp32", "fp16")
        else:
            self.precisions = ("fp32",)

    @classmethod
    def supports_target(cls, target: BackendTarget) -> bool:
        return target.backend in ("opencv", "cuda", "vkcom")

    def create_engine(self, batch_size: int, *, latency_mode: bool) -> Engine:
        net = read_net(self.model, use_classic_engine=self._uses_classic_engine)
        net.setPreferableBackend(self._backend_id)
        engine = wrap_net(net, self.model.name)
        if self.target.target == "cpu":
            return engine

        net.setPreferableTarget(self._target_id)
        if self.force_fp32 and self.target.target == "cuda":
            if not hasattr(net, "enableTF32"):
                raise BackendError("TF32 can be turned off only in OpenCV 5.1 or later")
            net.enableTF32(False)
        # OpenCV assigns the layers to devices during the first pass.
        engine(self.convert_batch(self.create_blank_batch(batch_size)), ())
        self._validate_placement(net)
        return engine

    def convert_batch(self, batch: ImageArray) -> NDArray[Any]:
        if _IS_OPENCV_5_1_OR_LATER:  # A quarter of the bytes to write, and to read again.
            return np.ascontiguousarray(batch.transpose(0, 3, 1, 2))
        return super().convert_batch(batch)

    def _validate_build(self) -> None:
        is_cuda = self.target.backend == "cuda"
        if not (self._uses_classic_engine or is_cuda):
            cause = "runs networks only on the CPU in FP32, and on CUDA"
        elif has_target(self._backend_id, self._target_id):
            return
        elif is_cuda and re.search(r"cuDNN: +YES", cv2.getBuildInformation()):
            raise BackendError(
                "OpenCV has CUDA, but finds no GPU that it was built for. Check nvidia-smi, "
                "the driver's version and CUDA_VISIBLE_DEVICES"
            )
        else:
            cause = f"was built without {self.target.target} support, or finds no such device"
        raise BackendError(f"OpenCV {cv2.__version__} {cause}. {_REQUIREMENTS[self.target.target]}")

    def _validate_placement(self, net: cv2.dnn.Net) -> None:
        if self._uses_classic_engine:
            if fallback := describe_fallback(net.dump(), _DUMP_LABELS[self.target.target]):
                raise BackendError(f"OpenCV runs {fallback}. {_REQUIREMENTS[self.target.target]}")
            return
        # The new engine moves the whole graph or nothing, and marks some layers if it does.
        layer_targets = {net.getLayer(name).preferableTarget for name in net.getLayerNames()}
        if self._target_id not in layer_targets:
            raise BackendError(
                "OpenCV runs the whole network on the CPU, because one layer has no CUDA kernel. "
                "Set OPENCV_LOG_LEVEL=INFO to see which; try the target cuda, or another model"
            )


def compute_max_net_count(file_bytes: int, thread_count: int) -> int:
    count_in_memory = _MAX_TOTAL_NET_BYTES // (_NET_BYTES_PER_FILE_BYTE * file_bytes)
    return min(thread_count, _MAX_NET_COUNT, max(count_in_memory, _MIN_NET_COUNT))


def describe_fallback(dump: str, expected_label: str) -> str | None:
    """The first layer in a classic net's dump that runs on another target, if there is one."""
    layers = _DUMPED_LAYER.findall(dump)
    if not layers:
        return "its layers on a target that it does not report"
    for name, label in layers:
        if label != expected_label:
            return f"the layer {name} as {label}"
    return None


def has_target(backend_id: int, target_id: int) -> bool:
    """Whether the build lists a target. That is necessary, but no proof that a net runs there."""
    return target_id in cv2.dnn.getAvailableTargets(backend_id)


def read_net(model: ModelFile, *, use_classic_engine: bool = False) -> cv2.dnn.Net:
    # Only OpenCV 5.0 has a choice. Its new engine gets the last pixels of an INT8 1x1 Conv wrong.
    engine_arguments = []
    if "ENGINE_CLASSIC" in vars(cv2.dnn) and (
        use_classic_engine or model.metadata.precision == "int8"
    ):
        engine_arguments.append(vars(cv2.dnn)["ENGINE_CLASSIC"])

    def parse_net(source: str | bytes) -> cv2.dnn.Net:
        if isinstance(source, str):
            return cv2.dnn.readNetFromONNX(source, *engine_arguments)
        return cv2.dnn.readNetFromONNX(np.frombuffer(source, np.uint8), *engine_arguments)

    with translate_opencv_errors("load", model.name):
        return model.parse_with(parse_net, cv2.error)


def wrap_net(net: cv2.dnn.Net, model_name: str) -> Engine:
    all_names = net.getUnconnectedOutLayersNames()

    def run_net(blob: NDArray[Any], output_names: Sequence[str]) -> dict[str, FloatArray]:
        # OpenCV 5.0 gives one output or all, and 4 replans when they change.
        names = all_names
        if _IS_OPENCV_5_1_OR_LATER and output_names:
            names = [name for name in all_names if name in output_names]
        with translate_opencv_errors("run", model_name):
            net.setInput(blob)
            tensors = dict(zip(names, net.forward(names), strict=True))
        return copy_outputs(tensors.__getitem__, output_names)

    return run_net


@contextmanager
def translate_opencv_errors(action: str, model_name: str) -> Iterator[None]:
    try:
        yield
    except cv2.error as error:
        cause = summarize_error(str(error).rpartition("error: ")[2])
        raise EngineError(
            f"OpenCV {cv2.__version__} cannot {action} {model_name}: {cause}"
        ) from error

"""OpenVINO through a cv2.dnn that was built with it."""

import platform
import tempfile
from pathlib import Path

import cv2

from dnnpipe.errors import BackendError
from dnnpipe.infer.backends.base import Backend, Engine
from dnnpipe.infer.backends.opencv import has_target, translate_opencv_errors, wrap_net
from dnnpipe.infer.backends.targets import BackendTarget
from dnnpipe.models.model_file import ModelFile
from dnnpipe.utils.parallel import limit_opencv_threads


class OpenCvOpenVinoBackend(Backend):
    """Passes the whole file to OpenVINO.

    `readNetFromONNX` with this backend would split the graph at each layer that OpenCV cannot
    translate, and run those layers itself.
    """

    may_reject_batches = True

    def __init__(
        self, model: ModelFile, target: BackendTarget, *, force_fp32: bool, thread_count: int
    ):
        super().__init__(model, target, force_fp32=force_fp32, thread_count=thread_count)
        self.library = f"cv2.dnn {cv2.__version__}"
        # One engine with every thread: each is a whole model in the device's memory, and OpenVINO
        # pins single-threaded engines all to the same core.
        self.max_concurrency = 1
        self.is_asynchronous = True
        self._target_id = getattr(cv2.dnn, f"DNN_TARGET_{target.opencv_target}")
        if not has_target(cv2.dnn.DNN_BACKEND_INFERENCE_ENGINE, self._target_id):
            raise BackendError(
                f"the OpenVINO in OpenCV {cv2.__version__} finds no {target.openvino_device} device"
            )
        # OpenCV passes OpenVINO no precision, so the device chooses its own.
        is_x86_cpu = target.is_cpu and platform.machine().lower() in ("x86_64", "amd64")
        self.precisions = ("fp32", "bf16" if is_x86_cpu else "fp16")

    @classmethod
    def supports_target(cls, target: BackendTarget) -> bool:
        if target.backend != "openvino":
            return False
        return len(cv2.dnn.getAvailableTargets(cv2.dnn.DNN_BACKEND_INFERENCE_ENGINE)) > 0

    def create_engine(self, batch_size: int, *, latency_mode: bool) -> Engine:
        import onnx  # Slow to import, and only this backend needs it.

        proto = onnx.load_from_string(self.model.data)
        for value in [*proto.graph.input, *proto.graph.output]:  # It takes only static shapes.
            value.type.tensor_type.shape.dim[0].dim_value = batch_size
        with (
            tempfile.TemporaryDirectory() as directory,
            translate_opencv_errors("load", self.model.name),
        ):
            path = Path(directory, "model.onnx")
            onnx.save(proto, path)
            net = cv2.dnn.readNetFromModelOptimizer(str(path), "")
        net.setPreferableTarget(self._target_id)
        engine = wrap_net(net, self.model.name)
        # The first pass compiles it, for this device and OpenCV's thread count.
        with limit_opencv_threads(self.thread_count):
            engine(self.convert_batch(self.create_blank_batch(batch_size)), ())
        return engine

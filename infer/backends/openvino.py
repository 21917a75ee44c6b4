"""OpenVINO through its own Python package, from 2022.3 on."""

import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from dnnpipe.errors import BackendError, explain_missing_extra, summarize_error
from dnnpipe.infer.backends.base import Backend, Engine, EngineError, copy_outputs
from dnnpipe.infer.backends.fork import leak_in_forked_children
from dnnpipe.infer.backends.targets import BackendTarget
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.outputs import FloatArray
from dnnpipe.utils.cache import evict_least_recently_used, get_cache_directory

MAX_CACHE_BYTES = 2**30
_PRECISION_HINT = "INFERENCE_PRECISION_HINT"
_PRECISION_NAMES = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}
_DEVICES_WITH_PRECISION_HINT = ("CPU", "GPU")


class OpenVinoBackend(Backend):
    """Compiles for one named device, never AUTO or HETERO, so nothing can fall back to the CPU."""

    def __init__(
        self, model: ModelFile, target: BackendTarget, *, force_fp32: bool, thread_count: int
    ):
        super().__init__(model, target, force_fp32=force_fp32, thread_count=thread_count)
        self._core, version = _create_core()
        self._device = target.openvino_device
        self._compile_lock = threading.Lock()
        self._compiled_models: dict[tuple[int, bool], Any] = {}
        self.library = f"openvino {version}"
        self.has_latency_mode = target.is_cpu
        self.is_asynchronous = True

        devices = self._core.available_devices
        if self._device not in (device.partition(".")[0] for device in devices):
            raise BackendError(
                f"{self.library} finds no {self._device} device, only {', '.join(devices)}; "
                f"check that it is connected and has its driver"
            )
        self.precisions = ("fp16",)
        if self._device in _DEVICES_WITH_PRECISION_HINT:
            compiled_model = self._compile_model(1, latency_mode=False)
            type_name = compiled_model.get_property(_PRECISION_HINT).get_type_name()
            self.precisions = (_PRECISION_NAMES[type_name],)
            self.needs_fp32_recheck = type_name == "bf16"

    @classmethod
    def supports_target(cls, target: BackendTarget) -> bool:
        return target.backend == "openvino"

    def create_engine(self, batch_size: int, *, latency_mode: bool) -> Engine:
        compiled_model = self._compile_model(batch_size, latency_mode=latency_mode)
        request = compiled_model.create_infer_request()
        ports = {name: port for port in compiled_model.outputs for name in port.get_names()}

        def run_request(blob: FloatArray, output_names: Sequence[str]) -> dict[str, FloatArray]:
            try:
                request.start_async([blob])
                request.wait()
            except RuntimeError as error:
                raise self._translate_error("run", error) from error
            return copy_outputs(lambda name: request.get_tensor(ports[name]).data, output_names)

        return run_request

    def clear_cache(self) -> bool:
        evict_least_recently_used(get_cache_directory("openvino").glob("*"), max_bytes=0)
        return True

    def _compile_model(self, batch_size: int, *, latency_mode: bool) -> Any:
        """Engines of one kind are requests to one compiled model, so they share its weights."""
        key = batch_size, latency_mode
        height, width, channels = self.model.metadata.input.shape
        with self._compile_lock:
            if key not in self._compiled_models:
                try:
                    model = self.model.parse_with(self._core.read_model, RuntimeError)
                    model.reshape([batch_size, channels, height, width])
                    config = self._create_config(latency_mode=latency_mode)
                    compiled_model = self._core.compile_model(model, self._device, config)
                except RuntimeError as error:
                    raise self._translate_error("compile", error) from error
                self._compiled_models[key] = compiled_model
            return self._compiled_models[key]

    def _create_config(self, *, latency_mode: bool) -> dict[str, str]:
        config = {"PERFORMANCE_HINT": "LATENCY" if latency_mode else "THROUGHPUT"}
        if self._device == "CPU":
            config["INFERENCE_NUM_THREADS"] = str(self.thread_count)
            config["NUM_STREAMS"] = str(1 if latency_mode else self.thread_count)
            # A pinned thread would wait behind a decoder while another core is idle.
            if "ENABLE_CPU_PINNING" in self._core.get_property("CPU", "SUPPORTED_PROPERTIES"):
                config["ENABLE_CPU_PINNING"] = "NO"
        if self._device == "GPU":
            config["ALLOW_AUTO_BATCHING"] = "NO"
        has_fixed_precision = self.force_fp32 or self.target.precision
        if self._device in _DEVICES_WITH_PRECISION_HINT and has_fixed_precision:
            config[_PRECISION_HINT] = "f16" if self.target.precision == "fp16" else "f32"
        return config

    def _translate_error(self, action: str, error: RuntimeError) -> EngineError:
        cause = summarize_error(str(error).strip().rpartition("\n")[2])
        advice = '. Export it with `target="ncs2_vpu"`' if self.target.is_myriad else ""
        return EngineError(f"{self.library} cannot {action} {self.model.name}: {cause}{advice}")


@cache
def _create_core() -> tuple[Any, str]:
    """A private Core, whose settings affect no other user of OpenVINO, and OpenVINO's version."""
    package = _import_openvino()
    core = package.Core()
    leak_in_forked_children(core)
    with suppress(OSError, RuntimeError):  # Without a cache, loading only takes longer.
        directory = get_cache_directory("openvino")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        evict_least_recently_used(directory.iterdir(), MAX_CACHE_BYTES)
        core.set_property({"CACHE_DIR": str(directory)})
    return core, package.get_version().partition("-")[0]


def _import_openvino() -> Any:
    """Importing openvino reports usage unless its telemetry package is missing.

    The official opt-out does not serve: it rewrites the user's own settings file.
    """
    hides_telemetry = "openvino_telemetry" not in sys.modules
    if hides_telemetry:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        with explain_missing_extra():
            package = import_module("openvino")
            # OpenVINO 2022.3 has Core in a subpackage.
            return package if hasattr(package, "Core") else import_module("openvino.runtime")
    finally:
        if hides_telemetry:
            del sys.modules["openvino_telemetry"]

"""The table of backends and targets, and resolving the names that users give them."""

from typing import NamedTuple

from dnnpipe.errors import InvalidArgumentError

BackendName = str | int | None
"""A backend's or a target's name, an alias, or its number in OpenCV 4's enums."""


class BackendTarget(NamedTuple):
    backend: str
    target: str
    precision: str | None
    """What it computes in; None where the backend chooses."""
    opencv_target: str = ""
    """The name of cv2.dnn's constant, after DNN_TARGET_."""
    openvino_device: str = ""

    def __str__(self) -> str:
        return f"{self.backend}/{self.target}"

    @property
    def is_cpu(self) -> bool:
        return self.target.startswith("cpu")

    @property
    def is_myriad(self) -> bool:
        """Whether it is a Myriad X chip, which needs OpenVINO 2022.3."""
        return self.target.endswith("_vpu")

    @property
    def supports_int8(self) -> bool:
        return self.target == "cpu" or (self.backend == "openvino" and not self.is_myriad)

    @property
    def supports_batches(self) -> bool:
        return not (self.is_myriad or self.target == "npu")


INT8_REQUIREMENT = "INT8 runs only on opencv/cpu, and on OpenVINO's CPU, GPU and NPU"
MYRIAD_REQUIREMENT = (
    "A Neural Compute Stick 2 needs OpenVINO 2022.3.1 or 2022.3.2 from Intel's archive (PyPI's "
    "wheel has no MYRIAD plugin), Python 3.10, and the device plugged in; see docs/ncs2.md"
)

DEFAULT_TARGET = BackendTarget("opencv", "cpu", "fp32", "CPU")
# A backend or a target that is named alone means the first row that has it.
BACKEND_TARGETS = [
    DEFAULT_TARGET,
    BackendTarget("opencv", "cpu_fp16", "fp16", "CPU_FP16"),
    BackendTarget("opencv", "opencl", "fp32", "OPENCL"),
    BackendTarget("opencv", "opencl_fp16", "fp16", "OPENCL_FP16"),
    BackendTarget("cuda", "cuda", None, "CUDA"),
    BackendTarget("cuda", "cuda_fp16", "fp16", "CUDA_FP16"),
    BackendTarget("openvino", "cpu", None, "CPU", "CPU"),
    BackendTarget("openvino", "opencl", "fp32", "OPENCL", "GPU"),
    BackendTarget("openvino", "opencl_fp16", "fp16", "OPENCL_FP16", "GPU"),
    BackendTarget("openvino", "npu", "fp16", "NPU", "NPU"),
    BackendTarget("openvino", "ncs2_vpu", "fp16", "MYRIAD", "MYRIAD"),
    BackendTarget("openvino", "hddl_vpu", "fp16", "HDDL", "HDDL"),
    BackendTarget("vkcom", "vulkan", "fp32", "VULKAN"),
]
# What the target `gpu` may mean, in order of preference.
_GPU_TARGETS = ("cuda/cuda", "openvino/opencl", "opencv/opencl", "vkcom/vulkan")

# The numbers are those of OpenCV 4's enums, which its samples take.
_BACKEND_ALIASES = {
    "opencv": "default ocv 0 3",
    "openvino": "inference_engine ie ov 2",
    "vkcom": "4",
    "cuda": "nvidia 5",
}
_TARGET_ALIASES = {
    "cpu": "0",
    "cpu_fp16": "10",
    "opencl": "1",
    "opencl_fp16": "2",
    "cuda": "6",
    "cuda_fp16": "7",
    "npu": "9",
    "ncs2_vpu": "myriad ncs ncs2 vpu 3",
    "hddl_vpu": "hddl 8",
    "vulkan": "4",
}


def resolve_backend_targets(backend: BackendName, target: BackendName) -> list[BackendTarget]:
    """The one row that was named or, for `auto` or `gpu`, every row that it could mean."""
    backend_names = {row.backend: _BACKEND_ALIASES.get(row.backend, "") for row in BACKEND_TARGETS}
    backend_names["auto"] = ""
    target_names = {row.target: _TARGET_ALIASES.get(row.target, "") for row in BACKEND_TARGETS}
    target_names["gpu"] = ""

    if target is None and backend is not None and not _find_name(backend, backend_names):
        # People also give a device as the backend. A number would belong to another enum.
        device = _find_name(backend, target_names)
        if device and not str(backend).strip().isdigit():
            backend, target = None, device
    backend = _resolve_name(backend, backend_names, "backend")
    target = _resolve_name(target, target_names, "target")

    rows = [row for row in BACKEND_TARGETS if backend in (None, "auto", row.backend)]
    if target == "gpu":
        matches = [row for name in _GPU_TARGETS for row in rows if str(row) == name]
    else:
        matches = [row for row in rows if target in (None, row.target)]
    if not matches:
        available_targets = ", ".join(row.target for row in rows)
        raise InvalidArgumentError(
            "target", f"the backend {backend} has no target {target}; it has {available_targets}"
        )
    return matches if backend == "auto" or target == "gpu" else matches[:1]


def _find_name(value: BackendName, aliases: dict[str, str]) -> str | None:
    word = str(value).strip().lower().replace("-", "_")
    word = word.removeprefix("dnn_backend_").removeprefix("dnn_target_")
    return next((name for name in aliases if word in (name, *aliases[name].split())), None)


def _resolve_name(value: BackendName, aliases: dict[str, str], parameter: str) -> str | None:
    if value is None:
        return None
    if name := _find_name(value, aliases):
        return name
    raise InvalidArgumentError(
        parameter, f"expected `{parameter}` to be one of {', '.join(aliases)}; got {value}"
    )

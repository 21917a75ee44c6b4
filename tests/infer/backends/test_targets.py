import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe import InvalidArgumentError
from dnnpipe.infer.backends.targets import BACKEND_TARGETS, resolve_backend_targets


@pytest.mark.parametrize(
    ("backend", "target", "expected"),
    [
        (None, None, "opencv/cpu"),
        ("default", "CPU", "opencv/cpu"),
        ("OpenVINO", None, "openvino/cpu"),
        ("cuda", None, "cuda/cuda"),
        ("vkcom", None, "vkcom/vulkan"),
        (None, "cuda-fp16", "cuda/cuda_fp16"),
        (None, "opencl", "opencv/opencl"),
        (None, "NPU", "openvino/npu"),
        (None, "myriad", "openvino/ncs2_vpu"),
        ("NCS2", None, "openvino/ncs2_vpu"),
        ("openvino", "gpu", "openvino/opencl"),
        ("cuda", "gpu", "cuda/cuda"),
        ("2", "3", "openvino/ncs2_vpu"),
        (5, 7, "cuda/cuda_fp16"),
        (0, 0, "opencv/cpu"),
        ("DNN_BACKEND_INFERENCE_ENGINE", "DNN_TARGET_MYRIAD", "openvino/ncs2_vpu"),
        (None, "gpu", "cuda/cuda openvino/opencl opencv/opencl vkcom/vulkan"),
        ("auto", "cpu", "opencv/cpu openvino/cpu"),
    ],
)
def test_names_and_aliases_are_resolved(backend, target, expected):
    assert " ".join(map(str, resolve_backend_targets(backend, target))) == expected


@given(st.sampled_from(BACKEND_TARGETS), st.sampled_from([str.lower, str.upper, str.title]))
def test_every_row_resolves_from_its_own_name(backend_target, case):
    assert resolve_backend_targets(case(backend_target.backend), case(backend_target.target)) == [
        backend_target
    ]


@pytest.mark.parametrize(
    ("backend", "target", "parameter"),
    [
        ("opencv", "cuda", "target"),
        ("tensorrt", None, "backend"),
        ("1", None, "backend"),
        (None, "tpu", "target"),
        ("", None, "backend"),
    ],
)
def test_other_names_are_invalid(backend, target, parameter):
    with pytest.raises(InvalidArgumentError) as raised:
        resolve_backend_targets(backend, target)
    assert raised.value.parameter == parameter

import gc
import weakref

import cv2
import pytest

import dnnpipe
from dnnpipe import Classifier
from dnnpipe.infer import loader
from dnnpipe.infer.loader import UnavailableTargetError
from tests.helpers import create_color_image


@pytest.fixture(scope="module")
def statuses():
    return dnnpipe.list_backends()


def test_each_target_runs_where_it_was_requested_or_raises(model, statuses):
    working_targets = {(status.backend, status.target) for status in statuses if status.works}
    assert {("opencv", "cpu"), ("openvino", "cpu")} <= working_targets
    for status in statuses:
        names = status.backend, status.target
        if status.works:
            prediction = Classifier(model, *names).classify(create_color_image("red"))
            assert (prediction.label, *prediction.runtime[:2]) == ("red", *names)
        else:
            with pytest.raises(UnavailableTargetError) as raised:
                Classifier(model, *names)
            assert (raised.value.target[:2], raised.value.reason) == (names, status.reason)


def test_without_a_myriad_device_the_error_names_the_versions(model):
    with pytest.raises(UnavailableTargetError, match=r"MYRIAD.*2022\.3\.1.*Python 3\.10"):
        Classifier(model, target="ncs2")


@pytest.mark.skipif(cv2.cuda.getCudaEnabledDeviceCount() > 0, reason="there is a GPU")
@pytest.mark.parametrize("target", ["cuda", "cuda_fp16"])
def test_a_silent_fallback_to_the_cpu_raises(model, monkeypatch, target):
    # As in a build that lists the target, and then falls back.
    cuda_targets = [cv2.dnn.DNN_TARGET_CUDA, cv2.dnn.DNN_TARGET_CUDA_FP16]
    monkeypatch.setattr(cv2.dnn, "getAvailableTargets", lambda backend_id: cuda_targets)
    with pytest.raises(UnavailableTargetError, match=r"OpenCV (runs|.* cannot run)"):
        Classifier(model, target=target)


@pytest.mark.parametrize("fastest", ["opencv", "openvino"])
def test_auto_selects_the_fastest_backend_and_logs_it(model, monkeypatch, logs, fastest):
    def measure_throughput(session, seconds):
        return float(session.runtime.backend == fastest)

    monkeypatch.setattr(loader, "measure_throughput", measure_throughput)
    assert Classifier(model, "auto", "cpu").backend == fastest
    assert f"{fastest}/cpu" in logs.text


def test_auto_frees_the_sessions_that_it_rejects(model, monkeypatch):
    sessions = weakref.WeakSet()
    monkeypatch.setattr(loader, "measure_throughput", lambda session, _: sessions.add(session) or 1)
    gc.disable()  # The command line never collects the objects of its start-up.
    try:
        classifier = Classifier(model, "auto")
        assert [session.runtime for session in sessions] == [classifier.runtime]
    finally:
        gc.enable()


def test_fp32_is_unavailable_on_an_fp16_target(model):
    with pytest.raises(UnavailableTargetError, match=r"fp16.*fp32"):
        Classifier(model, target="cuda_fp16", precision="fp32")


def test_bench_times_every_working_target(model, statuses, colors, logs):
    results = dnnpipe.bench(model, [colors / "test", "missing.png"], seconds=0.02)
    rows = {(result.backend, result.target, result.precision) for result in results}
    assert rows >= {(s.backend, s.target, s.precision) for s in statuses if s.works}
    assert ("openvino", "cpu", "fp32") in rows
    assert all(min(r.decode_ms, r.network_ms, r.pictures_per_second) > 0 for r in results)
    assert "missing.png" in logs.text

"""The inference core, on backends that wrap the real OpenCV one."""

import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe import BackendError, Classifier
from dnnpipe.infer.backends.base import EngineError
from dnnpipe.infer.backends.opencv import OpenCvBackend, compute_max_net_count
from dnnpipe.infer.backends.targets import DEFAULT_TARGET
from dnnpipe.infer.engine_pool import SelfCheckError
from dnnpipe.infer.postprocess import PredictOptions
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.session import InferenceSession
from dnnpipe.infer.sources import expand_sources
from dnnpipe.models.model_file import read_model_file
from tests.color_model import compute_outputs
from tests.helpers import create_color_image, create_scene
from tests.torch_helpers import add_ood_detector, build_model, create_random_classifier

RED_IMAGE = create_color_image("red")


def open_session(model_file, backend_type=OpenCvBackend, thread_count=2):
    backend = backend_type(model_file, DEFAULT_TARGET, force_fp32=False, thread_count=thread_count)
    return InferenceSession(backend)


def predict_all(session, images, **options):
    return list(
        Predictor(session, PredictOptions(**options)).predict_stream(expand_sources(images))
    )


@pytest.fixture(scope="module")
def session(model_file):
    return open_session(model_file)


@given(st.integers(1, 150))
def test_a_batch_of_any_size_gives_the_outputs_of_the_network(session, image_count):
    batch = np.random.default_rng(image_count).integers(0, 256, (image_count, 32, 40, 3), np.uint8)
    output = session.run(batch, ["features"])
    expected = compute_outputs(batch)
    assert set(output.tensors) == {"probabilities", "features"}
    assert output.runtimes == [session.runtime] * image_count
    np.testing.assert_allclose(output.probabilities, expected.probabilities, atol=1e-5)
    np.testing.assert_allclose(output.tensors["features"], expected.features, atol=1e-5)


def test_each_engine_is_checked_at_the_one_batch_size_that_it_runs(model_file):
    class RowSwappingBackend(OpenCvBackend):
        def create_engine(self, batch_size, *, latency_mode):
            engine = super().create_engine(batch_size, latency_mode=latency_mode)

            def run_swapped(batch, output_names):
                assert len(batch) == batch_size
                return engine(np.roll(batch, 1, axis=0), output_names)

            return run_swapped

    session = open_session(model_file, RowSwappingBackend)
    assert Predictor(session).predict_image(RED_IMAGE).label == "red"
    with pytest.raises(SelfCheckError, match="batch 64"):
        predict_all(session, [RED_IMAGE] * 500)


def test_a_graph_that_loads_only_at_batch_1_runs_at_batch_1(model_file):
    class SingleImageBackend(OpenCvBackend):
        def create_engine(self, batch_size, *, latency_mode):
            if batch_size > 1:
                raise EngineError("cannot reshape")
            return super().create_engine(batch_size, latency_mode=latency_mode)

    session = open_session(model_file, SingleImageBackend)
    assert [p.label for p in predict_all(session, [RED_IMAGE] * 200)] == ["red"] * 200
    assert session.batch_policy.batch_size == 1


def test_an_error_at_a_larger_batch_size_is_raised_by_other_backends(model_file):
    class OutOfMemoryBackend(OpenCvBackend):
        may_reject_batches = False

        def create_engine(self, batch_size, *, latency_mode):
            if batch_size > 1:
                raise EngineError("out of memory")
            return super().create_engine(batch_size, latency_mode=latency_mode)

    with pytest.raises(EngineError):
        open_session(model_file, OutOfMemoryBackend).run(np.array([RED_IMAGE] * 64))


def test_scores_that_are_not_finite_are_an_error(model_file):
    class OverflowingBackend(OpenCvBackend):
        def create_engine(self, batch_size, *, latency_mode):
            engine = super().create_engine(batch_size, latency_mode=latency_mode)

            def run_with_overflow(batch, output_names):
                outputs = engine(batch, output_names)
                if batch.min() == 255:
                    outputs["probabilities"][:] = np.nan
                return outputs

            return run_with_overflow

    with pytest.raises(BackendError, match="not finite"):
        open_session(model_file, OverflowingBackend).run(np.full((1, 32, 40, 3), 255, np.uint8))


def test_many_cores_share_few_engines(model_file):
    batch_sizes = []

    class CountingBackend(OpenCvBackend):
        def create_engine(self, batch_size, *, latency_mode):
            batch_sizes.append(batch_size)
            return super().create_engine(batch_size, latency_mode=latency_mode)

    session = open_session(model_file, CountingBackend, thread_count=64)
    assert {p.label for p in predict_all(session, [RED_IMAGE] * 12_000)} == {"red"}
    assert 0 < sum(batch_size > 1 for batch_size in batch_sizes) <= 16
    assert [compute_max_net_count(mb * 10**6, 64) for mb in (17, 102, 1200)] == [16, 7, 2]


class Bf16Backend(OpenCvBackend):
    """Not every processor has BF16, so an error of 3% stands in for its rounding."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        if not self.force_fp32:
            self.precisions = ("bf16",)
            self.needs_fp32_recheck = True

    def create_engine(self, batch_size, *, latency_mode):
        engine = super().create_engine(batch_size, latency_mode=latency_mode)

        def run_with_error(batch, output_names):
            outputs = engine(batch, output_names)
            outputs["probabilities"] *= np.float32([1.03, 1, 0.97])
            return outputs

        return engine if self.force_fp32 else run_with_error


@pytest.mark.parametrize("min_score", [0, 0.7])
def test_fp32_decides_the_borderline_predictions(model_file, session, min_score):
    blue_image = create_color_image("blue")
    blends = [np.uint8(RED_IMAGE * w + blue_image * (1 - w)) for w in np.linspace(0, 1, 999)]
    bf16_session = open_session(model_file, Bf16Backend)
    predictions = predict_all(bf16_session, blends, min_score=min_score)
    expected = predict_all(session, blends, min_score=min_score)

    assert [p.label for p in predictions] == [p.label for p in expected]
    assert predictions[0].runtime.precision == "bf16"
    assert 0 < sum(p.runtime.precision == "fp32" for p in predictions) < 300
    scores = Predictor(bf16_session).predict_probabilities(blends)
    assert scores.argmax(1).tolist() == [p.top[0].index for p in expected]


def test_fp32_decides_whether_a_borderline_image_is_unknown(ood_model):
    session = open_session(read_model_file(ood_model), Bf16Backend)
    [score] = [each.ood_score for each in predict_all(session, [RED_IMAGE])]
    for offset, precision in [(-1, "bf16"), (-0.3, "fp32"), (0.1, "fp32"), (1, "bf16")]:
        [prediction] = predict_all(session, [RED_IMAGE], ood_threshold=score + offset)
        assert prediction.runtime.precision == precision


class RecordingBackend(OpenCvBackend):
    """Stands in for CUDA, and records each engine's batch size and graph outputs."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.downloads_every_output = True

    def create_engine(self, batch_size, *, latency_mode):
        graph = onnx.load_from_string(self.model.data).graph
        optional_outputs = {value.name for value in graph.output} & {"feature_map", "ood_score"}
        self.engines.append((batch_size, optional_outputs, len(graph.node)))
        return super().create_engine(batch_size, latency_mode=latency_mode)


def test_costly_outputs_are_in_the_graph_only_when_requested(monkeypatch):
    monkeypatch.setattr(RecordingBackend, "engines", [], raising=False)
    model_file, _ = build_model(add_ood_detector(create_random_classifier("cnn", 32, 32)))
    images = np.array([create_scene(32, 32, seed) for seed in range(64)])
    expected = open_session(model_file).run(images, ["ood_score", "feature_map"]).tensors

    session = open_session(model_file, RecordingBackend)
    for names in (["ood_score"], [], ["feature_map"]):
        for name, tensor in session.run(images, names).tensors.items():
            np.testing.assert_allclose(tensor, expected[name], rtol=1e-4, atol=1e-5)
    batch_sizes, outputs, node_counts = zip(*RecordingBackend.engines, strict=True)
    assert batch_sizes == (1, 64, 64, 64)
    assert outputs == ({"ood_score"}, {"ood_score"}, set(), {"feature_map"})
    assert node_counts[2] < node_counts[1] - 10


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize("options", [{}, {"top_k": 3, "min_score": 0.4, "features": True}])
def test_a_list_of_input_sized_arrays_gives_what_their_stream_gives(container, options):
    model_file, _ = build_model(add_ood_detector(create_random_classifier("cnn", 32, 32)))
    predictor = Predictor(open_session(model_file), PredictOptions(**options))
    images = [create_scene(32, 32, seed) for seed in range(150)]
    predictions = list(predictor.predict_sources(container(images)))
    for actual, expected in zip(predictions, predictor.predict_sources(iter(images)), strict=True):
        assert (actual.source, actual.label, actual.frame) == (
            expected.source,
            expected.label,
            None,
        )
        assert [entry.index for entry in actual.top] == [entry.index for entry in expected.top]
        assert actual.ood_score == pytest.approx(expected.ood_score, rel=1e-3, abs=1e-3)
        assert (actual.features is None) == (not options)
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-5)
    assert pickle.loads(pickle.dumps(predictions[-1])) == replace(predictions[-1])


@pytest.mark.parametrize("size", [(40, 30), (1280, 720)])
def test_a_camera_loop_may_reuse_its_buffer(photo_model, size):
    classifier = Classifier(photo_model)
    frames = [create_color_image(name, 5, size) for name in ("red", "green", "blue") * 9]
    buffer = np.empty_like(frames[0])

    def read_frames():
        for frame in frames:
            buffer[:] = frame
            yield buffer
        yield buffer.astype(np.float32)

    *predictions, failure = classifier.classify_many(read_frames())
    scores = [prediction.probabilities for prediction in predictions]
    np.testing.assert_allclose(scores, classifier.probabilities(frames), atol=1e-5)
    assert "float32" in failure.error

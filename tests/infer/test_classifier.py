import io
import itertools
import tracemalloc
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from dnnpipe import BackendError, Classifier, Failure, InvalidArgumentError, PictureError
from dnnpipe.infer.engine_pool import SelfCheckError
from tests.color_model import WEIGHTS, compute_outputs
from tests.helpers import COLORS, create_color_image, edit_model, encode_image, write_file

RED_IMAGE = create_color_image("red")
BACKENDS = ["opencv", "openvino"]


def test_a_path_its_bytes_and_its_array_agree(classifier, tmp_path):
    array = create_color_image("red", size=(70, 50))
    path = write_file(tmp_path / "a.png", array)
    results = [classifier.classify(s) for s in (path, str(path), path.read_bytes(), array)]
    assert [result.source for result in results] == [str(path), str(path), "#0", "#0"]
    assert {(result.label, result.score) for result in results} == {("red", results[0].score)}


def test_top_k_lists_the_classes_by_score(classifier):
    prediction = classifier.classify(create_color_image("green"), top_k=99)
    assert prediction.top[0] == ("green", 1, prediction.score)
    assert [e.score for e in prediction.top] == sorted(prediction.probabilities, reverse=True)
    assert prediction.probabilities.sum() == pytest.approx(1)


def test_features_are_the_input_of_the_classifier_layer(classifier):
    [expected] = compute_outputs(RED_IMAGE[None]).features
    [prediction] = classifier.classify_many([RED_IMAGE], features=True)
    np.testing.assert_allclose(classifier.features(RED_IMAGE), expected, atol=1e-5)
    np.testing.assert_allclose(prediction.features, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("top_k", 0), ("min_score", 80), ("every", 0), ("top_k", 2.0), ("explain", True)],
)
def test_an_invalid_option_raises_before_the_first_result(classifier, parameter, value):
    with pytest.raises(InvalidArgumentError) as raised:
        classifier.classify_many([], **{parameter: value})
    assert raised.value.parameter == parameter


@pytest.mark.parametrize(
    ("parameter", "value"), [("threads", 0), ("threads", "2"), ("precision", "int8")]
)
def test_an_invalid_session_option_is_named(model, parameter, value):
    with pytest.raises(InvalidArgumentError) as raised:
        Classifier(model, **{parameter: value})
    assert raised.value.parameter == parameter


@given(st.integers(0, 120), st.integers(0, 99))
def test_a_stream_gives_in_order_what_single_calls_give(classifier, image_count, seed):
    labels = np.random.default_rng(seed).choice([*COLORS, ""], image_count)
    sources = [create_color_image(name, i) if name else b"junk" for i, name in enumerate(labels)]
    results = list(classifier.classify_many(iter(sources)))
    assert [result.source for result in results] == [f"#{i}" for i in range(image_count)]
    assert ["" if isinstance(r, Failure) else r.label for r in results] == list(labels)
    for result, source in list(zip(results, sources, strict=True))[::10]:
        if not isinstance(result, Failure):
            assert result.score == pytest.approx(classifier.classify(source).score, abs=1e-5)


def test_an_endless_stream_is_read_lazily(classifier):
    counter = itertools.count()
    results = classifier.classify_many(create_color_image("red", seed) for seed in counter)
    assert next(counter) == 0
    assert next(results).label == "red"
    results.close()


def test_memory_does_not_grow_with_the_stream(classifier):
    def measure_peak_bytes(image_count):
        tracemalloc.start()
        results = classifier.classify_many(itertools.repeat(RED_IMAGE, image_count))
        assert sum(1 for _ in results) == image_count
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(8000) < measure_peak_bytes(1000) + 2000 * RED_IMAGE.nbytes


def test_a_reused_buffer_gives_each_frame_its_own_label(classifier):
    labels = [*COLORS] * 30

    def read_camera():
        frame = RED_IMAGE.copy()
        for label in labels:
            frame[:] = create_color_image(label)
            yield frame

    assert [result.label for result in classifier.classify_many(read_camera())] == labels


def test_a_source_that_raises_loses_no_earlier_result(classifier):
    def read_camera():
        yield from [RED_IMAGE] * 6
        raise OSError("unplugged")

    labels = []
    with pytest.raises(OSError, match="unplugged"):
        labels.extend(result.label for result in classifier.classify_many(read_camera()))
    assert labels == ["red"] * 6


def test_threads_can_share_a_classifier(classifier):
    labels = [*COLORS] * 30
    with ThreadPoolExecutor(4) as executor:
        predictions = executor.map(classifier.classify, map(create_color_image, labels))
        assert [prediction.label for prediction in predictions] == labels


def test_directories_and_globs_are_expanded(classifier, colors):
    assert len(list(classifier.classify_many(colors / "test"))) == 15
    *predictions, failure = classifier.classify_many([f"{colors}/test/r*/*", f"{colors}/*.gif"])
    assert [prediction.label for prediction in predictions] == ["red"] * 5
    assert (type(failure), failure.source) == (Failure, f"{colors}/*.gif")


def test_one_image_is_not_iterated_as_many(classifier):
    [failure] = classifier.classify_many(io.BytesIO(b"two\nlines"))
    assert "not an image" in failure.error
    with pytest.raises(InvalidArgumentError) as raised:
        list(classifier.classify_many(RED_IMAGE))
    assert raised.value.parameter == "sources"


def test_a_stack_of_images_is_iterated(classifier):
    assert len(list(classifier.classify_many(np.array([RED_IMAGE] * 2)))) == 2


def test_an_unreadable_image_raises_with_its_name(classifier):
    with pytest.raises(PictureError, match=r"^missing\.png: No such file"):
        classifier.classify("missing.png")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", WEIGHTS)
def test_one_slightly_wrong_layer_fails_the_self_check(model, tmp_path, name, backend):
    def scale_weights(graph, metadata):
        tensor = next(tensor for tensor in graph.initializer if tensor.name == name)
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 1.03, name))

    with pytest.raises(BackendError) as raised:
        Classifier(edit_model(model, tmp_path / "m.onnx", scale_weights), backend)
    assert isinstance(raised.value.__cause__, SelfCheckError)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("image_count", [0, 1, 3, 300])
def test_probabilities_are_those_of_classify(model, backend, image_count):
    classifier = Classifier(model, backend, precision="fp32")
    stack = np.random.default_rng(0).integers(0, 256, (image_count, 32, 40, 3), np.uint8)
    expected = np.array([classifier.classify(image).probabilities for image in stack])
    for images in (
        stack,
        list(stack),
        [np.asfortranarray(image) for image in stack],
        deque(stack[:, ::-1].copy()[:, ::-1]),
        [encode_image(image) for image in stack],
    ):
        actual = classifier.probabilities(images)
        np.testing.assert_allclose(actual, expected.reshape(image_count, 3), atol=1e-4)


@pytest.mark.parametrize("images", [RED_IMAGE, "photo.jpg"])
def test_probabilities_rejects_one_image(classifier, images):
    with pytest.raises(InvalidArgumentError) as raised:
        classifier.probabilities(images)
    assert raised.value.parameter == "pictures"


@pytest.mark.parametrize(
    ("images", "source_name"),
    [
        ([RED_IMAGE, RED_IMAGE / 255], "#1"),
        ([RED_IMAGE] * 99 + [RED_IMAGE > 9], "#99"),
        ([RED_IMAGE, "gone.png"], "gone.png"),
        (np.zeros((2, 3, 32, 40), np.uint8), "#0"),
    ],
)
def test_probabilities_names_the_invalid_image(classifier, images, source_name):
    with pytest.raises(PictureError, match=f"^{source_name}: "):
        classifier.probabilities(images)


def test_probabilities_resizes_the_arrays_after_one_of_the_input_size(classifier):
    images = [RED_IMAGE, create_color_image("green")[:16]] * 2
    images += [np.tile(create_color_image("blue"), (2, 1, 1))] * 7
    expected = [classifier.classify(image).probabilities for image in images]
    np.testing.assert_allclose(classifier.probabilities(images), expected, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("file_name", ["m.onnx", "m.pdmodel"])
def test_replacing_the_file_does_not_affect_a_loaded_model(model, tmp_path, backend, file_name):
    path = write_file(tmp_path / file_name, model.read_bytes())
    classifier = Classifier(path, backend)
    path.write_bytes(b"another")
    assert {result.label for result in classifier.classify_many([RED_IMAGE] * 200)} == {"red"}

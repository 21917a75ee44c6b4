import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnpipe
from dnnpipe.data.image.resize import ResizeConfig, to_blob
from dnnpipe.errors import DatasetError, ModelFileError
from tests.export.helpers import (
    PIXEL_OPTIONS,
    ExternalNet,
    compute_softmax,
    create_sample_blob,
    raises_invalid_argument,
    save_external_onnx,
)
from tests.helpers import ROOT, create_scene, run_cli, write_file

NETWORK = ExternalNet()
IMAGE = create_scene(90, 41)
IMAGE_SIZES = st.integers(1, 300)
INPUT_SIZES = st.integers(1, 64)


@pytest.fixture(scope="module")
def external_path(tmp_path_factory):
    return save_external_onnx(NETWORK, tmp_path_factory.mktemp("external") / "net.onnx")


@pytest.mark.parametrize(
    "options",
    [
        PIXEL_OPTIONS,
        PIXEL_OPTIONS | {"rgb": False, "crop": True},
        {"scale": 0.01},
        {"mean": (104, 117, 123)},
    ],
)
def test_options_match_the_opencv_sample(external_path, options):
    actual = dnnpipe.Classifier(external_path, **options).classify(IMAGE).probabilities
    expected = compute_softmax(NETWORK, create_sample_blob(IMAGE, **options))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@given(IMAGE_SIZES, IMAGE_SIZES, INPUT_SIZES, INPUT_SIZES, st.booleans())
def test_linear_resize_matches_blob_from_image(image_width, image_height, width, height, crop):
    image = create_scene(image_width, image_height)
    mode = "crop" if crop else "stretch"
    resize_config = ResizeConfig(width=width, height=height, filter="linear", mode=mode)
    expected = cv2.dnn.blobFromImage(image, size=(width, height), crop=crop)
    np.testing.assert_array_equal(to_blob(resize_config.preprocess(image)[None]), expected)


@pytest.mark.parametrize(
    "flags",
    [
        "--mean 120 110 90 --std .2 .25 .3 --scale 0.00392157 --rgb --crop",
        "--mean=120,110,90 --std 0.2, 0.25, 0.3 --scale 1/255 --rgb=true --crop True --width 32",
    ],
)
def test_command_line_accepts_the_sample_syntax(external_path, tmp_path, flags):
    image_path = write_file(tmp_path / "7", IMAGE)
    labels = write_file(tmp_path / "l.txt", "\ufeffa\r\nb, c\r\n\r\n猫 \r\nd\r\n\r\n".encode())
    arguments = [*flags.split(), image_path, "--labels", labels, "--format", "jsonl"]
    row = json.loads(run_cli("classify", external_path, *arguments).stdout)
    expected = compute_softmax(NETWORK, create_sample_blob(IMAGE, crop=True, **PIXEL_OPTIONS))
    assert row["label"] == ["a", "b, c", "猫", "d"][expected.argmax()]
    assert row["score"] == pytest.approx(expected.max(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "parameter", "detail"),
    [
        ({"mean": 127.5}, "mean", "127.5 127.5 127.5"),
        ({"mean": "1 2"}, "mean", "expected 3"),
        ({"mean": "a b c"}, "mean", "a b c"),
        ({"std": (1, 0, 1)}, "std", None),
        ({"scale": "1/0"}, "scale", None),
        ({"scale": float("nan")}, "scale", None),
        ({"scale": 1, "labels": ["a", "b"]}, "labels", "4 classes"),
        ({"swap": True}, "swap", None),
    ],
)
def test_invalid_option_is_named(external_path, options, parameter, detail):
    with raises_invalid_argument(parameter, match=detail):
        dnnpipe.Classifier(external_path, **options)


@pytest.mark.parametrize(
    ("options", "detail"),
    [
        ({}, "preprocess"),
        ({"width": 32, "height": 24, "crop": True, "labels": list("abcd")}, "preprocess"),
        ({"scale": 1, "width": 64}, "1 x 3 x 24 x 32"),
    ],
)
def test_preprocessing_is_never_guessed(external_path, options, detail):
    with pytest.raises(ModelFileError, match=detail):
        dnnpipe.Classifier(external_path, **options)


@pytest.mark.parametrize(
    ("labels", "detail"),
    [(["a\nb", "c", "d", "e"], "control character"), ("absent.txt", "absent.txt")],
)
def test_invalid_labels_are_rejected(external_path, labels, detail):
    with pytest.raises(DatasetError, match=detail):
        dnnpipe.Classifier(external_path, scale=1, labels=labels)


def test_unnamed_classes_are_numbered(external_path, logs):
    assert dnnpipe.Classifier(external_path, scale=1).labels == ("0", "1", "2", "3")
    assert "`labels`" in logs.text


@pytest.mark.parametrize("scale", [None, 1 / 255])
def test_unit_std_without_a_scale_warns(scale, external_path, logs):
    dnnpipe.Classifier(external_path, std=(0.229, 0.224, 0.225), scale=scale)
    assert ("`scale=1/255`" in logs.text) == (scale is None)


def test_model_file_takes_no_options():
    with raises_invalid_argument("scale"):
        dnnpipe.Classifier(ROOT / "tests/formats/1/mlp.onnx", scale=0.5)

import json

import numpy as np
import onnx
import pytest
from PIL import Image
from torchvision.transforms import (
    CenterCrop,
    Compose,
    InterpolationMode,
    Normalize,
    Resize,
    ToTensor,
)

import dnnpipe
from dnnpipe.errors import ModelFileError
from tests.export.helpers import (
    ExternalNet,
    compute_softmax,
    raises_invalid_argument,
    save_external_onnx,
)
from tests.helpers import create_scene, write_file

IMAGE = create_scene(150, 100)
INPUT_SHAPE = (1, 3, 32, 32)
LABELS = ("ant", "bee", "cow", "doe")
MEAN = [0.5, 0.4, 0.3]
STD = [0.2, 0.25, 0.3]
BICUBIC = InterpolationMode.BICUBIC
TIMM_CONFIG = {
    "input_size": [3, 32, 32],
    "crop_pct": 0.8,
    "interpolation": "bicubic",
    "mean": MEAN,
    "std": STD,
}
PROCESSOR_CONFIG = {"image_mean": MEAN, "image_std": STD, "resample": 3}
MODEL_CONFIG = {"id2label": {"2": "cow", "0": "ant", "1": "bee", "3": "doe"}}


def save_with_configs(directory, name="net.onnx", **documents):
    for stem, document in documents.items():
        write_file(directory / f"{stem}.json", json.dumps(document).encode())
    return save_external_onnx(ExternalNet(), directory / name, INPUT_SHAPE)


def save_ultralytics_model(directory, task):
    network = ExternalNet(after=lambda logits: logits.softmax(1))
    path = save_external_onnx(network, directory / "net.onnx", INPUT_SHAPE)
    proto = onnx.load(path)
    properties = {
        "task": task,
        "imgsz": "[32, 32]",
        "names": str(dict(enumerate(LABELS))),
        "license": "AGPL",
        "description": "/home/me",
    }
    onnx.helper.set_model_props(proto, properties)
    onnx.save(proto, path)
    return path


def assert_matches_torchvision(path, transforms, mean=MEAN, std=STD):
    classifier = dnnpipe.Classifier(path)
    assert classifier.labels == LABELS
    expected_image = Compose(transforms)(Image.fromarray(IMAGE[..., ::-1]))
    actual_image = classifier.metadata.input.preprocess(IMAGE)[..., ::-1]
    assert np.abs(actual_image - np.array(expected_image, int)).mean() < 1.5
    blob = Normalize(mean, std)(ToTensor()(expected_image))[None]
    expected = compute_softmax(ExternalNet(), blob)
    np.testing.assert_allclose(classifier.classify(IMAGE).probabilities, expected, atol=5e-3)


def test_ultralytics_metadata(tmp_path):
    path = save_ultralytics_model(tmp_path, "classify")
    assert_matches_torchvision(path, [Resize(32), CenterCrop(32)], mean=0, std=1)
    properties = onnx.load(dnnpipe.export_model(path, tmp_path / "m.onnx").path).metadata_props
    assert [entry.key for entry in properties] == ["license", "dnnpipe", "dnnpipe_interface"]


def test_ultralytics_detector_is_rejected(tmp_path):
    with pytest.raises(ModelFileError, match="'detect'"):
        dnnpipe.Classifier(save_ultralytics_model(tmp_path, "detect"))


def test_timm_config(tmp_path):
    config = {"pretrained_cfg": TIMM_CONFIG, "label_names": LABELS, "num_classes": 4}
    path = save_with_configs(tmp_path, config=config)
    assert_matches_torchvision(path, [Resize(40, BICUBIC), CenterCrop(32)])
    with raises_invalid_argument("width"):
        dnnpipe.Classifier(path, width=64)


def test_timm_label_descriptions(tmp_path):
    ids = ["n3", "n1", "n4", "n2"]
    descriptions = dict(sorted(zip(ids, LABELS, strict=True)))
    config = {"pretrained_cfg": TIMM_CONFIG, "label_names": ids, "label_descriptions": descriptions}
    assert dnnpipe.Classifier(save_with_configs(tmp_path, config=config)).labels == LABELS


@pytest.mark.parametrize(
    ("processor", "transforms"),
    [
        ({"size": 32, "resample": None}, [Resize((32, 32))]),
        (
            {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, "crop_pct": 0.8},
            [Resize(40, BICUBIC), CenterCrop(32)],
        ),
        (
            {"image_processor_type": "BitImageProcessorFast", "size": {"shortest_edge": 48}}
            | {"do_center_crop": True, "crop_size": {"height": 32, "width": 32}},
            [Resize(48, BICUBIC), CenterCrop(32)],
        ),
        (
            {"image_processor_type": "DeiTImageProcessor", "size": 40}
            | {"do_center_crop": True, "crop_size": 32},
            [Resize((40, 40), BICUBIC), CenterCrop(32)],
        ),
    ],
)
def test_hugging_face_processor(processor, transforms, tmp_path):
    path = save_with_configs(
        tmp_path,
        "onnx/model.onnx",
        config=MODEL_CONFIG | {"model_type": "vit"},
        preprocessor_config=PROCESSOR_CONFIG | processor,
    )
    assert_matches_torchvision(path, transforms)


def test_options_keep_the_labels_and_head_of_the_config(tmp_path):
    config = MODEL_CONFIG | {"problem_type": "multi_label_classification"}
    path = save_with_configs(tmp_path, config=config, preprocessor_config={})
    metadata = dnnpipe.Classifier(path, scale=1).metadata
    assert (metadata.labels, metadata.head) == (LABELS, "sigmoid")


@pytest.mark.parametrize(
    ("documents", "detail"),
    [
        ({"config": {"pretrained_cfg": TIMM_CONFIG, "num_classes": 1000}}, "1000 classes"),
        ({"config": {"pretrained_cfg": TIMM_CONFIG | {"input_size": [3, 64, 64]}}}, "64x64"),
        ({"config": {"pretrained_cfg": TIMM_CONFIG | {"std": [1, 0, 1]}}}, "not a usable number"),
        ({"config": {"pretrained_cfg": {"input_size": [3, 32, 32]}}}, "'crop_pct'"),
        ({"config": {"pretrained_cfg": []}}, r"cannot use .*config\.json"),
        ({"config": {"learning_rate": 3}}, "how to preprocess"),
        ({"preprocessor_config": PROCESSOR_CONFIG | {"size": 32}}, "no stated kind"),
        ({"preprocessor_config": {"image_processor_type": "MobileViTImageProcessor"}}, "MobileViT"),
    ],
)
def test_unusable_config_is_rejected_unless_options_replace_it(documents, detail, tmp_path):
    path = save_with_configs(tmp_path, **documents)
    with pytest.raises(ModelFileError, match=detail):
        dnnpipe.Classifier(path)
    assert dnnpipe.Classifier(path, scale=1).metadata.input.filter == "linear"

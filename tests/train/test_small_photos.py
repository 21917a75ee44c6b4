"""Small color images get a pretrained network, unless their classes are simple."""

import pytest

from dnnpipe.train import pretrained_weights
from dnnpipe.train.architectures import DEFAULT_BACKBONE
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.model_plan import resolve_model_plan
from tests.helpers import create_scene, write_file
from tests.train.helpers import CPU_CONTEXT


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    for index in range(80):
        write_file(root / "ab"[index % 2] / f"{index}.png", create_scene(32, 32, index))
    return root


def describe_plan(data, tmp_path, **options):
    plan = resolve_model_plan(TrainOptions(**options), TrainingInputs(data, tmp_path, CPU_CONTEXT))
    return plan.architecture.name, plan.options.size, plan.resize_config.filter


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (DEFAULT_BACKBONE, "128x128", "halving")),
        ({"size": "64x64", "epochs": 2}, (DEFAULT_BACKBONE, "64x64", "halving")),
        ({"activation": "relu"}, ("cnn", "32x32", "area")),
        ({"size": "32x32"}, ("cnn", "32x32", "area")),
        ({"model": "resnet18"}, ("resnet18.a1_in1k", "128x128", "halving")),
        ({"model": "cnn"}, ("cnn", "32x32", "area")),
    ],
)
def test_the_network_for_small_photos(options, expected, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained_weights, "try_loading_weights", lambda name: True)
    assert describe_plan(scenes, tmp_path, **options) == expected


def test_offline_they_train_from_scratch(scenes, tmp_path, monkeypatch, logs):
    monkeypatch.setattr(pretrained_weights, "try_loading_weights", lambda name: False)
    assert describe_plan(scenes, tmp_path)[0] == "cnn"
    assert "trained from scratch instead" in logs.text
    assert describe_plan(scenes, tmp_path, weights="file")[0] == DEFAULT_BACKBONE


def test_classes_that_differ_in_color_need_no_pretrained_network(colors, tmp_path):
    assert describe_plan(colors, tmp_path) == ("cnn", "40x32", "area")

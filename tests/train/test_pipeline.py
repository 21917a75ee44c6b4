import json
import shutil

import cv2
import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import dnnpipe
from dnnpipe import DnnpipeError
from dnnpipe.errors import (
    DatasetError,
    ExportError,
    InvalidArgumentError,
    ModelFileError,
    OutputError,
    OutputExistsError,
)
from dnnpipe.export import exported_graph
from dnnpipe.export.passes.base import NodePass
from dnnpipe.runs.split_record import open_splits
from dnnpipe.train import image_cache, memory
from dnnpipe.train.checkpoint import load_classifier
from dnnpipe.utils.locking import lock_output_directory
from tests.helpers import (
    create_color_image,
    create_scene,
    encode_image,
    read_weights,
    write_classes,
    write_file,
)
from tests.train.helpers import run_train

MLP = {"model": "mlp:192-8-3", "epochs": 2}


def write_images(root, names):
    for seed, name in enumerate(names):
        write_file(root / f"{name}.png", create_color_image("red", seed))
    return root


def test_a_run_learns_and_records_itself(run):
    assert run.test_accuracy == 1
    history = json.loads((run.path / "history.json").read_text())
    assert [epoch["epoch"] for epoch in history["epochs"]] == list(range(1, 13))
    assert history["best_epoch"] == run.best.epoch
    settings = json.loads((run.path / "settings.json").read_text())
    assert settings["network"]["architecture"] == "cnn"
    assert settings["network"]["labels"] == ["blue", "green", "red"]
    assert list(run.epochs[0].gradient_norms)[::6] == ["layers.0", "classifier"]
    assert run.epochs[1].learning_rate > 5 * run.epochs[-1].learning_rate
    assert cv2.imread(str(run.path / "curves.png")).std() > 10
    assert run.notes == {}


def test_the_resolved_recipe_trains_the_same_model(run, colors, tmp_path):
    repeated = run_train(colors, tmp_path, recipe=run.path / "resolved.toml")
    assert read_weights(repeated) == read_weights(run)


@pytest.mark.parametrize("resize", ["crop", "stretch", "letterbox"])
def test_the_deployed_model_is_the_best_epoch_with_its_validation_loss(tmp_path, resize):
    # Random labels on large JPEGs: the epochs differ, and so would any other decode or resize.
    for i in range(60):
        write_file(
            tmp_path / "data" / "ab"[i % 2] / f"{i}.jpg",
            encode_image(create_scene(210, 130, i), "JPEG"),
        )
    options = {"model": "cnn", "size": "24x20", "resize": resize, "epochs": 20}
    run = run_train(tmp_path / "data", tmp_path / "run", **options)
    assert run.best.validation_loss == min(e.validation_loss for e in run.epochs)
    assert run.best.epoch < 20
    classifier = dnnpipe.Classifier(dnnpipe.export_model(run.path, tmp_path / "m.onnx").path)
    temperature, scores = load_classifier(run.path).config.temperature, []
    for sample in open_splits(run.path)["validation"]:
        raw = classifier.classify(sample.source).probabilities.astype(float) ** temperature
        scores.append(raw["ab".index(sample.label)] / raw.sum())
    assert -np.log(scores).mean() == pytest.approx(run.best.validation_loss, abs=1e-4)


def test_the_seed_decides_the_model_in_memory_or_on_disk(colors, tmp_path, monkeypatch):
    first = run_train(colors, tmp_path / "a", **MLP)
    assert read_weights(run_train(colors, tmp_path / "b", seed=1, **MLP)) != read_weights(first)
    monkeypatch.setattr(image_cache, "_IMAGES_PER_READ", 7)
    assert read_weights(run_train(colors, tmp_path / "c", **MLP)) == read_weights(first)
    monkeypatch.setattr(memory, "MAX_IN_MEMORY_BYTES", 0)
    assert read_weights(run_train(colors, tmp_path / "d", **MLP)) == read_weights(first)


def test_a_gpu_holds_images_in_a_quarter_of_its_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 * 2**30, 80 * 2**30))
    assert memory.get_pixel_memory_limit(torch.device("cuda", 0)) == 15 * 2**30
    assert memory.get_pixel_memory_limit(torch.device("cpu")) == 2**30


def test_an_mlp_on_idx_files(stripes, tmp_path):
    run = run_train(stripes, tmp_path / "run", model="mlp:36-16-3", epochs=10)
    model = dnnpipe.export_model(run.path, tmp_path / "m.onnx").path
    assert dnnpipe.evaluate(model, run.path).accuracy == 1


def test_a_backbone_starts_from_a_weights_file(colors, tmp_path):
    pretrained = timm.create_model("test_resnet").state_dict()
    safetensors.torch.save_file(pretrained, file := tmp_path / "w.safetensors")
    run = run_train(
        colors, tmp_path / "run", model="test_resnet", weights=file, size="64x48", epochs=1
    )
    learned = load_classifier(run.path).body.state_dict()
    max_changes = {
        name: (learned[name] - pretrained[name]).abs().max() for name in learned if "fc" not in name
    }
    assert max_changes["conv1.0.weight"] == max_changes["bn1.running_mean"] == 0
    assert 0 < max_changes["layer4.0.bn2.bias"] < 0.03
    safetensors.torch.save_file({f"model.{k}": v for k, v in pretrained.items()}, file)
    with pytest.raises(ModelFileError, match="resnet18"):
        run_train(colors, tmp_path / "other", model="resnet18", weights=file)


def test_unreadable_files_are_skipped_and_copies_stay_together(tmp_path, logs):
    data = write_classes(tmp_path / "data", 20)
    shutil.copytree(data / "red", data / "red" / "copy")
    broken = write_file(
        data / "red" / "broken.jpg", encode_image(create_color_image("red"), "JPEG")[:-50]
    )
    run = run_train(data, tmp_path / "run", **MLP)
    assert [failure.source for failure in run.skipped] == [str(broken)]
    assert f"skipped {broken}: truncated" in logs.text
    for samples in open_splits(run.path).values():
        names = {sample.name for sample in samples if sample.label == "red"}
        assert len(names) == 2 * len({name.replace("copy/", "") for name in names}) > 0


def test_a_class_absent_from_a_split_shifts_no_label(tmp_path, logs):
    write_classes(tmp_path / "data" / "train", 20)
    write_file(tmp_path / "data" / "val" / "red" / "1.png", create_color_image("red", 1))
    run = run_train(tmp_path / "data", tmp_path / "run", **MLP | {"epochs": 20})
    assert run.epochs[-1].validation_accuracy == 1
    assert "1 image(s) are in more than one split" in logs.text


@pytest.mark.parametrize(
    ("names", "expected_text"),
    [
        (["a/1", "a/2"], "class 'a'"),
        (["a/1", "b/1"], "validation"),
        (["test/a/1", "test/b/1"], "train split"),
        (["train/a/1", "train/b/1", "test/B/1"], "class 'B'"),
    ],
)
def test_an_unsuitable_dataset_raises(tmp_path, names, expected_text):
    with pytest.raises(DatasetError, match=expected_text):
        run_train(write_images(tmp_path / "data", names), tmp_path / "run")
    assert not list(tmp_path.glob("run/*"))


@pytest.mark.parametrize(
    ("options", "parameter", "expected_text"),
    [
        ({"model": "mlp:48-5-10"}, "model", "mlp:48-5-2"),
        ({"epochs": 0}, "epochs", "got 0"),
        ({"model": "cnn", "freeze": True}, "freeze", "cnn"),
        ({"model": "resnet18", "activation": "tanh"}, "activation", "resnet18"),
        ({"model": ["cnn", "mlp:48-9"]}, "model", "mlp:48-2"),
        ({"device": "cuda:9"}, "device", "cuda:9"),
        ({"device": "tpu"}, "device", "tpu"),
        ({"model": "cnn", "weights": "w.pt"}, "weights", "cnn"),
    ],
)
def test_an_invalid_option_raises(tmp_path, options, parameter, expected_text):
    data = write_images(tmp_path / "data", ["a/1", "a/2", "b/1"])
    with pytest.raises(InvalidArgumentError) as raised:
        run_train(data, tmp_path / "run", **options)
    assert raised.value.parameter == parameter
    assert expected_text in str(raised.value)
    assert not list(tmp_path.glob("run/*"))


def test_force_replaces_only_the_runs_own_files(colors, tmp_path):
    user_file = write_file(tmp_path / "notes.txt", b"mine")
    old = read_weights(run_train(colors, tmp_path, **MLP))
    with pytest.raises(OutputExistsError):
        run_train(colors, tmp_path, **MLP)
    assert read_weights(run_train(colors, tmp_path, seed=1, force=True, **MLP)) != old
    assert user_file.read_bytes() == b"mine"


def test_a_network_that_will_not_export_is_detected_before_training(colors, tmp_path, monkeypatch):
    class CorruptReluPass(NodePass):
        def rewrite_node(self, graph, node):
            if node.op_type == "Relu":
                node.op_type = "Abs"
            return True

    workarounds = (CorruptReluPass(), *exported_graph.OPENCV_WORKAROUNDS)
    monkeypatch.setattr(exported_graph, "OPENCV_WORKAROUNDS", workarounds)
    with pytest.raises(ExportError, match="not training"):
        dnnpipe.train_model(colors, tmp_path / "run", **MLP)
    assert not list(tmp_path.glob("run/*"))


def test_a_class_that_cannot_be_read_is_not_dropped(tmp_path):
    write_file(write_classes(tmp_path / "data", 3) / "pink" / "1.heic", b"")
    with pytest.raises(DatasetError, match="'pink'"):
        run_train(tmp_path / "data", tmp_path / "run")


def test_a_run_shares_its_directory_with_neither_the_data_nor_another_run(colors, tmp_path):
    with pytest.raises(InvalidArgumentError, match="`out`"):
        run_train(colors, colors)
    with lock_output_directory(tmp_path), pytest.raises(OutputError, match="another command"):
        run_train(colors, tmp_path, force=True)


def test_a_model_is_not_scored_on_the_split_of_another_run(model, tmp_path):
    other = run_train(write_classes(tmp_path / "data", 20), tmp_path / "run", **MLP)
    with pytest.raises(DnnpipeError, match="was trained on 5 of the 6"):
        dnnpipe.evaluate(model, other.path)


def test_a_run_inside_its_dataset_does_not_become_a_class(tmp_path):
    first = dnnpipe.train_model(write_classes(tmp_path, 20), tmp_path / "run", **MLP)
    assert read_weights(dnnpipe.train_model(tmp_path, tmp_path / "other", **MLP)) == read_weights(
        first
    )

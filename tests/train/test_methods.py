"""Each method by name, through export and cv2.dnn."""

import re
from typing import get_args

import numpy as np
import pytest
import torch

import dnnpipe
from dnnpipe.data.dataset import open_dataset
from dnnpipe.export.importers.image_classifier import compute_reference_outputs
from dnnpipe.models.config import Activation
from dnnpipe.models.layers import Step
from dnnpipe.models.self_check import create_synthetic_images
from dnnpipe.train.checkpoint import load_classifier
from dnnpipe.train.config import OptimizerName
from dnnpipe.train.runner import DivergenceError
from tests.helpers import read_weights, write_file, write_idx
from tests.torch_helpers import build_model, create_random_classifier
from tests.train.helpers import run_train

MLP = {"model": "mlp:36-16-3"}


def measure_deployed_accuracy(run):
    model = dnnpipe.export_model(run.path, run.path / "m.onnx").path
    return dnnpipe.evaluate(model, run.path).accuracy


@pytest.mark.parametrize("model", ["mlp:36-16-3", "cnn"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
@pytest.mark.parametrize("activation", get_args(Activation))
def test_every_combination_learns_and_runs_in_opencv(
    stripes, tmp_path, model, activation, loss, bias
):
    options = {"model": model, "activation": activation, "loss": loss, "bias": bias}
    run = run_train(stripes, tmp_path, epochs=15, lr=0.02, augment=False, **options)
    assert measure_deployed_accuracy(run) == run.best.validation_accuracy > 0.9
    assert any("bias" in name for name in load_classifier(tmp_path).state_dict()) == bias


@pytest.mark.parametrize(
    "options",
    [
        *({"optimizer": name} for name in get_args(OptimizerName)),
        {"batch_size": 1, "epochs": 3},
        {"batch_size": 1, "epochs": 3, "model": "cnn"},
        {"batch_size": "full"},
        {"dropout": 0.3},
    ],
    ids=str,
)
def test_each_method_learns_with_its_default_learning_rate(stripes, tmp_path, options):
    assert measure_deployed_accuracy(run_train(stripes, tmp_path, **MLP | options)) > 0.9


@pytest.mark.parametrize("model", ["mlp:192-8-3", "cnn", "backbone"])
def test_dropout_changes_the_training(colors, backbone, tmp_path, model):
    options = (backbone if model == "backbone" else {"model": model}) | {"epochs": 1}
    runs = [run_train(colors, tmp_path / str(p), dropout=p, **options) for p in (0, 0.5)]
    assert read_weights(runs[0]) != read_weights(runs[1])


def test_a_sigmoid_head_is_deployed_as_one(stripes, tmp_path):
    run = run_train(stripes, tmp_path, head="sigmoid", epochs=1, **MLP)
    classifier = dnnpipe.Classifier(dnnpipe.export_model(tmp_path, tmp_path / "m.onnx").path)
    image = open_dataset(stripes)["train"][0].source
    [logits] = compute_reference_outputs(load_classifier(run.path), image[None, ..., None]).logits
    assert classifier.metadata.head == "sigmoid"
    scores = classifier.classify(image).probabilities
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), atol=1e-5)


def test_the_step_is_exact_and_has_a_sigmoids_gradient():
    z = torch.tensor([-1, -1e-9, 0, 1e-9, 1], requires_grad=True)
    output = Step()(z)
    output.sum().backward()
    assert output.tolist() == [0, 0, 0, 1, 1]
    assert z.grad.tolist() == pytest.approx([0.07065, 1, 1, 1, 0.07065], 1e-3)


def test_a_large_step_network_gives_the_same_output_in_every_backend(tmp_path):
    model = create_random_classifier("cnn", 128, 128, activation="step")
    images = create_synthetic_images(5, (128, 128, 3), 48)
    model_file, error = build_model(model, list(images))
    assert error < 1e-4
    classifier = dnnpipe.Classifier(
        write_file(tmp_path / "m.onnx", model_file.data), backend="openvino"
    )
    scores = [result.probabilities for result in classifier.classify_many(images)]
    np.testing.assert_allclose(
        scores, compute_reference_outputs(model, images).probabilities, atol=1e-4
    )


def test_the_three_stop_reasons(stripes, tmp_path):
    def train_named_run(name, **options):
        return run_train(stripes, tmp_path / name, **MLP | {"epochs": 40} | options)

    assert (len((run := train_named_run("a", epochs=3)).epochs), run.stopped_by) == (3, "epochs")
    run = train_named_run("b", target_loss=0.03, lr=0.02)
    assert run.stopped_by == "target-loss"
    assert run.epochs[-1].train_loss <= 0.03 < run.epochs[-2].train_loss
    run = train_named_run("c", patience=2, lr=0.1, schedule="constant")
    assert run.stopped_by == "patience"
    assert len(run.epochs) == run.best.epoch + 2 < 40


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"model": "mlp:36-9-9-9-9-9-3", "activation": "sigmoid"}, "vanishing gradient"),
        ({"model": "mlp:36-30-30-30-3", "weight_std": 4}, "exploding gradient"),
    ],
)
def test_gradient_problems_are_diagnosed(stripes, tmp_path, logs, options, problem):
    assert list(run_train(stripes, tmp_path, epochs=2, **options).notes) == [problem]
    assert logs.text.count(f"{problem}: its norm is") == 1


def test_overfitting_is_diagnosed(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 6, 6))
    data = write_idx(tmp_path / "data", noise, np.arange(300) % 3)
    run = run_train(data, tmp_path / "run", model="mlp:36-200-3", epochs=40)
    assert list(run.notes) == ["overfitting"]


def test_divergence_stops_the_run_and_keeps_the_last_checkpoint(stripes, tmp_path):
    options = {"optimizer": "sgd", "batch_size": "full", "schedule": "constant", "lr": 1000}
    with pytest.raises(DivergenceError, match=r"`lr=100`.*keeps its checkpoint"):
        run_train(stripes, tmp_path / "a", weight_decay=1, **MLP, **options)
    assert all(p.isfinite().all() for p in load_classifier(tmp_path / "a").parameters())
    assert (tmp_path / "a" / "curves.png").is_file()
    with pytest.raises(DivergenceError, match=r"epoch 1.*Nothing was saved"):
        run_train(stripes, tmp_path / "b", optimizer="sgd", lr=1e9, batch_size=2, **MLP)
    assert not (tmp_path / "b").exists()


def test_a_rare_class_is_reported_and_predicted(tmp_path, logs):
    def create_noisy_images(labels):
        noise = np.random.default_rng(len(labels)).normal(100, 30, (len(labels), 6, 6))
        return (noise + 10 * labels[:, None, None]).clip(0, 255), labels

    write_idx(tmp_path / "data", *create_noisy_images((np.arange(3000) % 50 == 0).astype(int)))
    write_idx(tmp_path / "data", *create_noisy_images(np.arange(400) % 2), split="test")
    balanced, unbalanced = (
        run_train(
            tmp_path / "data", tmp_path / str(index), model="mlp:36-2", epochs=8, **extra_options
        )
        for index, extra_options in enumerate([{}, {"balance": False}])
    )
    assert balanced.test_accuracy > 0.7 > 0.6 > unbalanced.test_accuracy
    assert re.search(r"'0' has 2646 .*'1' has 54", logs.text)


def test_freezing_trains_the_classifier_alone(colors, backbone, tmp_path):
    first = run_train(colors, tmp_path / "a", epochs=3, **backbone)
    run = run_train(colors, tmp_path / "b", init=first.path, freeze=True)
    before, after = (load_classifier(r.path).body.state_dict() for r in (first, run))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == ["classifier.weight", "classifier.bias"]
    assert run.best.validation_loss < first.best.validation_loss
    assert measure_deployed_accuracy(run) == run.test_accuracy

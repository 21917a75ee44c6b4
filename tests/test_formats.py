"""Files that a release wrote open, and give the same scores, in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import dnnpipe
from tests.helpers import write_classes

FORMATS = Path(__file__).parent / "formats"
MODELS = sorted(FORMATS.glob("[0-9]*/*.onnx"))
IMAGE = np.arange(900).reshape(15, 20, 3).astype(np.uint8)


@pytest.mark.parametrize("model", MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_the_model_file_and_its_run_directory(model, tmp_path):
    expected = json.loads(model.with_name("scores.json").read_text())[model.stem]
    again = dnnpipe.export_model(model.with_suffix(""), tmp_path / "again.onnx").path
    for path in (model, again):
        classifier = dnnpipe.Classifier(path)
        assert classifier.labels == ("blue", "green", "red")
        np.testing.assert_allclose(classifier.classify(IMAGE).probabilities, expected, atol=1e-4)


@pytest.mark.parametrize("model", MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_fine_tuning_starts_from_the_run_directory(model, colors, tmp_path):
    old = model.with_suffix("")
    new = dnnpipe.train_model(colors, tmp_path, init=old, epochs=1, lr=1e-9)
    before, after = (
        safetensors.numpy.load_file(path / "weights.safetensors")["classifier.weight"]
        for path in (old, new.path)
    )
    np.testing.assert_allclose(before, after, rtol=1.3e-6, atol=1e-5)


@pytest.mark.parametrize("name", ["fp16", "int8", "linear"])
def test_model_files_of_release_0_3(name):
    expected = json.loads((FORMATS / "models-0.3" / "scores.json").read_text())[name]
    prediction = dnnpipe.Classifier(FORMATS / "models-0.3" / f"{name}.onnx").classify(IMAGE)
    tolerance = 0.02 if name == "int8" else 1e-4
    np.testing.assert_allclose(prediction.probabilities, expected, atol=tolerance)


def test_a_stopped_run_resumes(tmp_path):
    data = write_classes(tmp_path / "data", 10, size=(5, 4))
    old = shutil.copytree(FORMATS / "2" / "stopped", tmp_path / "run")
    earlier = json.loads((old / "history.json").read_text())["epochs"]
    dnnpipe.train_model(data, old, resume=True)
    epochs = json.loads((old / "history.json").read_text())["epochs"]
    migrated = [epoch | {"supersedes_earlier": False} for epoch in earlier]
    assert (len(earlier), len(epochs), epochs[:2]) == (2, 4, migrated)
    assert epochs[-1]["train_loss"] < earlier[-1]["train_loss"]
    first = shutil.copytree(FORMATS / "1" / "mlp", tmp_path / "first")
    with pytest.raises(dnnpipe.DnnpipeError, match="no state to resume from"):
        dnnpipe.train_model(data, first, resume=True)


def test_the_out_of_distribution_score(tmp_path):
    again = dnnpipe.export_model(FORMATS / "4" / "ood", tmp_path / "again.onnx").path
    for path in (FORMATS / "4" / "ood.onnx", again):
        prediction = dnnpipe.Classifier(path).classify(IMAGE)
        assert (prediction.label, prediction.ood_score) == (
            "unknown",
            pytest.approx(7.702, abs=0.01),
        )

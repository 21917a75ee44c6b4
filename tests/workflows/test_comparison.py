"""`compare`, and evaluating a model on the images of another run."""

import csv
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import dnnpipe
from dnnpipe.cli import app
from dnnpipe.errors import DatasetError, InvalidArgumentError
from dnnpipe.metrics.statistics import compute_paired_interval
from dnnpipe.utils.cache import get_cache_directory
from tests.helpers import create_color_image, write_classes, write_file
from tests.serve.helpers import relabel_model

TRAINING_OPTIONS = {"model": "mlp:48-3", "size": 4, "epochs": 1}


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def broken_model(color_model):
    """It calls green images `<b>`."""
    return relabel_model(color_model, color_model.with_name("broken.onnx"), ["blue", "<b>", "red"])


def test_a_regression_is_listed_and_fails(color_model, broken_model, colors, tmp_path):
    report = tmp_path / "page.html"
    arguments = ["compare", color_model, broken_model, colors]
    result = run_command(*arguments, "--format", "json", "--max-drop", 33, "--report", report)
    document = json.loads(result.stdout)
    assert result.exit_code == 1
    assert (document["old"]["accuracy"], document["difference"]) == (1, pytest.approx(-1 / 3))
    assert document["difference_interval"][0] < -1 / 3 < document["difference_interval"][1] < 0
    assert document["classes"][0] == {
        "label": "green",
        "count": 5,
        "old_recall": 1,
        "new_recall": 0,
    }
    assert (document["added_classes"], document["removed_classes"]) == (["<b>"], ["green"])
    assert (len(document["broken"]), document["fixed"]) == (5, [])
    assert document["new"]["size_bytes"] == broken_model.stat().st_size
    page = report.read_text()
    assert (page.count("<figure>"), "<b>" in page, str(colors) in page) == (5, False, False)

    result = run_command(*arguments, "--max-drop", 34)
    assert result.exit_code == 0
    assert result.stdout.splitlines()[-1].startswith("The new model is less accurate: -33.3")


def test_an_improvement_as_a_dataframe(color_model, broken_model, colors):
    result = dnnpipe.compare(broken_model, color_model, colors)
    frame = result.to_dataframe()
    assert (
        frame[["change", "old_label", "label"]].values.tolist() == [["fixed", "<b>", "green"]] * 5
    )
    assert "more accurate" in result._repr_html_()


@given(st.floats(0, 0.2), st.floats(0, 0.2), st.integers(20, 500))
def test_the_paired_interval_covers_the_true_difference(gain_rate, loss_rate, count):
    rates = [gain_rate, loss_rate, 1 - gain_rate - loss_rate]
    draws = np.random.default_rng(0).multinomial(count, rates, 300).tolist()
    intervals = [compute_paired_interval(gains, losses, count) for gains, losses, _ in draws]
    assert np.mean([low <= gain_rate - loss_rate <= high for low, high in intervals]) > 0.9


def test_only_a_real_overlap_with_another_run_is_refused(tmp_path):
    def train_and_export(data, name, **options):
        run = dnnpipe.train_model(data, tmp_path / name, **TRAINING_OPTIONS, **options).path
        return run, dnnpipe.export_model(run, tmp_path / f"{name}.onnx").path

    data = write_classes(tmp_path / "data", 10)
    first_run, first_model = train_and_export(data, "first")
    assert dnnpipe.compare(first_model, first_model, data).excluded_count == 24
    write_classes(data, 10, first=10)
    second_run, second_model = train_and_export(data, "second", init=first_run)
    assert dnnpipe.evaluate(first_model, second_run).count == 6

    leaky_data = write_classes(tmp_path / "leaky" / "train", 3, first=50).parent
    shutil.copytree(data, leaky_data / "test")
    leaky_run, _ = train_and_export(leaky_data, "leaky-run")
    with pytest.raises(DatasetError, match="trained on 24 of the 60 images"):
        dnnpipe.evaluate(first_model, leaky_run)
    assert dnnpipe.evaluate(second_model, leaky_run, split="validation").count == 3
    assert dnnpipe.compare(first_model, second_model, leaky_run).count == 12

    # As on another machine.
    shutil.rmtree(get_cache_directory("splits"))
    assert dnnpipe.compare(first_model, second_model, second_run).count == 6
    with pytest.raises(DatasetError, match="no record of its training images"):
        dnnpipe.evaluate(first_model, leaky_run)


def test_eval_writes_a_row_for_each_image_of_a_split(ood_model, tmp_path):
    data = tmp_path / "data"
    write_classes(data / "test", 1)
    write_file(data / "val" / "red" / "a.png", create_color_image("red"))
    write_file(data / "val" / "=1+1" / "b.png", create_color_image("blue"))
    table = tmp_path / "rows.csv"
    result = run_command("eval", ood_model, data, "--split", "val", "--predictions", table)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["true_label"], row["label"], row["correct"], row["ood"]) for row in rows] == [
        ("'=1+1", "blue", "false", "false"),
        ("red", "red", "true", "false"),
    ]
    assert "100.0%    20 to 100%" in result.stdout

    with pytest.raises(InvalidArgumentError, match=r"has \((test|validation)"):
        dnnpipe.evaluate(ood_model, data, split="train")
    with pytest.raises(InvalidArgumentError, match="a part of the dataset"):
        dnnpipe.evaluate(ood_model, data, predictions=data / "labels.csv", force=True)


def test_a_classifier_stands_for_its_model_file(color_model, broken_model, colors):
    classifier = dnnpipe.Classifier(color_model)
    result = dnnpipe.compare(classifier, broken_model, colors)
    assert (result.old.accuracy, len(result.broken)) == (1, 5)
    with pytest.raises(InvalidArgumentError, match="a Classifier has its own"):
        dnnpipe.compare(classifier, broken_model, colors, threads=1)


def test_eval_leaves_the_training_images_out_of_a_directory(tmp_path):
    data = write_classes(tmp_path / "data", 10)
    run = dnnpipe.train_model(data, tmp_path / "run", **TRAINING_OPTIONS)
    model_path = dnnpipe.export_model(run, tmp_path / "model.onnx").path
    assert dnnpipe.evaluate(model_path, run).count == 3
    assert dnnpipe.evaluate(model_path, data).count == 6
    assert dnnpipe.evaluate(model_path, data, split="all").count == 30

    items = [(Image.open(path), path.parent.name) for path in sorted(data.glob("*/*"))]
    assert dnnpipe.evaluate(model_path, items).count == 6
    for image, _ in items:
        image.thumbnail((3, 3))
    assert dnnpipe.evaluate(model_path, items).count == 30

"""A multi-label model, from its label table to its report, through the public API."""

import json
import subprocess
import sys
from itertools import compress, product

import numpy as np
import pytest
from typer.testing import CliRunner

import dnnpipe
from dnnpipe import DatasetError
from dnnpipe.cli import app
from tests.helpers import COLORS, write_file

LABEL_SETS = [tuple(compress(COLORS, mask)) for mask in product([0, 1], repeat=len(COLORS))]
IMAGES_PER_LABEL_SET = 30
STRIPE_HEIGHT = 4
IMAGE_SIDE = STRIPE_HEIGHT * len(COLORS)


def run_command(*arguments):
    """Run the command line in this process, and return its stdout."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def create_striped_image(labels, seed):
    """A gray image with a stripe of each label's color, at a random position."""
    generator = np.random.default_rng(seed)
    image = generator.integers(100, 140, (IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)
    for label, position in zip(labels, generator.permutation(len(COLORS)), strict=False):
        image[STRIPE_HEIGHT * position : STRIPE_HEIGHT * (position + 1)] = COLORS[label]
    return image


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    root = tmp_path_factory.mktemp("multi-label")
    rows = ["path,label"]
    for index, labels in enumerate(LABEL_SETS * IMAGES_PER_LABEL_SET):
        write_file(root / f"{index}.png", create_striped_image(labels, seed=index))
        rows.append(f"{index}.png,{'; '.join(labels)}")
    return write_file(root / "labels.csv", "\n".join(rows).encode())


@pytest.fixture(scope="module")
def training_run(table):
    return dnnpipe.train_model(table, table.with_name("run"), epochs=12)


@pytest.fixture(scope="module")
def export_result(training_run):
    return dnnpipe.export_model(training_run.path, training_run.path.with_name("model.onnx"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A directory with an unseen image of each label set."""
    directory = tmp_path_factory.mktemp("multi-label-inputs")
    for index, labels in enumerate(LABEL_SETS):
        write_file(directory / f"{index}.png", create_striped_image(labels, seed=999))
    return directory


def test_model_file_has_a_sigmoid_head_and_thresholds(export_result):
    metadata = export_result.metadata
    assert (metadata.head, metadata.format_version) == ("sigmoid", 3)
    thresholds = export_result.path.with_suffix(".thresholds.txt").read_text().split()
    assert tuple(map(float, thresholds)) == metadata.thresholds


@pytest.mark.parametrize(("row_count", "image_count"), [(None, 8), (3, 3)])
def test_evaluate_reads_one_row_per_label(table, export_result, row_count, image_count):
    rows = [
        f"{index}.png,{label}"
        for index, labels in enumerate(LABEL_SETS)
        for label in labels or [""]
    ]
    table_text = "\n".join(["path,label", *rows[:row_count]])
    long_table = write_file(table.with_name("long.txt"), table_text.encode())
    result = dnnpipe.evaluate(export_result.path, long_table, split="all")
    assert (result.count, result.accuracy) == (image_count, 1)


def test_classify_gives_each_image_its_labels(export_result, inputs, tmp_path):
    out = tmp_path / "sorted"
    options = ["--format", "jsonl", "--sort-into", out, "--explain", tmp_path / "heatmaps"]
    lines = run_command("classify", export_result.path, inputs, *options).splitlines()
    assert [tuple(sorted(json.loads(line)["labels"])) for line in lines] == LABEL_SETS
    file_counts = {directory.name: len(list(directory.iterdir())) for directory in out.iterdir()}
    assert file_counts == {"none": 1, "blue": 4, "green": 4, "red": 4}


def test_csv_and_table_show_every_label(export_result, inputs):
    arguments = ["classify", export_result.path, inputs]
    assert run_command(*arguments, "--format", "csv").splitlines()[-1].count("; ") == 2
    assert "(none)" in run_command(*arguments)


def test_generated_program_prints_every_label(export_result, inputs):
    program = dnnpipe.inspect_model(export_result.path).program("python")
    output = subprocess.check_output([sys.executable, "-c", program, inputs / "3.png"], text=True)
    assert tuple(line.split("\t")[1] for line in output.splitlines()) == LABEL_SETS[3]


def test_evaluation_and_reports_have_multi_label_metrics(training_run, export_result, tmp_path):
    report = tmp_path / "report.html"
    result = dnnpipe.evaluate(export_result.path, training_run.path, report=report)
    assert (result.mean_average_precision, result.accuracy) == (1, training_run.test_accuracy)
    assert "mean average precision" in run_command("eval", export_result.path, training_run.path)
    for path in (report, training_run.path / "report.html"):
        assert "wrongly given" in path.read_text()


def test_single_label_model_cannot_be_evaluated_on_the_table(color_model, table):
    with pytest.raises(DatasetError, match="multi-label"):
        dnnpipe.evaluate(color_model, table)


def test_int8_model_keeps_its_thresholds_and_accuracy(training_run, export_result, tmp_path):
    quantized = dnnpipe.export_model(training_run.path, tmp_path / "int8.onnx", precision="int8")
    assert quantized.metadata.thresholds == export_result.metadata.thresholds
    assert quantized.drop.accuracy == 1

import re

import pytest
from typer.testing import CliRunner

from dnnpipe import evaluate
from dnnpipe.cli import app
from dnnpipe.errors import DatasetError, InvalidArgumentError, OutputExistsError
from tests.helpers import create_color_image, write_file
from tests.reporting.test_html_report import parse_script_data


def test_test_split_is_preferred(color_model, colors):
    result = evaluate(color_model, colors)
    assert (result.accuracy, result.count, result.split) == (1, 15, "test")


def test_classes_are_matched_by_name(color_model, tmp_path, logs):
    write_file(tmp_path / "red" / "correct.png", create_color_image("red"))
    write_file(tmp_path / "red" / "mislabeled.png", create_color_image("blue"))
    empty_file = write_file(tmp_path / "red" / "empty.png", b"")
    write_file(tmp_path / "green" / "correct.png", create_color_image("green"))
    write_file(tmp_path / "pink" / "unknown.png", create_color_image("red"))
    result = evaluate(color_model, tmp_path)
    assert (result.accuracy, result.count, result.unknown_classes) == (0.5, 4, ["pink"])
    accuracies = {metrics.label: metrics.accuracy for metrics in result.classes}
    assert accuracies == {"green": 1, "pink": 0, "red": 0.5}
    [failure] = result.failures
    assert failure.source == str(empty_file)
    assert "empty" in failure.error
    assert "no splits" in logs.text


@pytest.mark.parametrize(("class_name", "cause"), [("cat", "include cat"), ("red", "be read")])
def test_dataset_with_nothing_to_measure_is_an_error(color_model, tmp_path, class_name, cause):
    write_file(tmp_path / class_name / "1.png", b"")
    with pytest.raises(DatasetError, match=cause):
        evaluate(color_model, tmp_path)


@pytest.mark.parametrize(
    ("parameter", "value"), [("min_precision", 0), ("min_precision", 95), ("report", "a.onnx")]
)
def test_invalid_argument_is_reported_before_the_model_is_read(parameter, value):
    with pytest.raises(InvalidArgumentError) as raised:
        evaluate("missing.onnx", "missing", **{parameter: value})
    assert raised.value.parameter == parameter


def test_report_is_self_contained_and_reveals_no_path(color_model, colors, tmp_path):
    report = tmp_path / "report.html"
    arguments = ["eval", str(color_model), str(colors), "--report", str(report)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    html = report.read_text()
    assert "100.0%" in html
    assert len(parse_script_data(html)["thumbnails"]) == 15
    assert str(colors.parent) not in html
    assert set(re.findall(r'(?:src|href)="(.{5})', html)) == {"data:"}


def test_report_is_replaced_only_with_force(color_model, colors, tmp_path):
    report = write_file(tmp_path / "report.html", b"old")
    with pytest.raises(OutputExistsError) as raised:
        evaluate(color_model, colors, report=report)
    assert (raised.value.path, report.read_bytes()) == (report, b"old")
    evaluate(color_model, colors, report=report, force=True)
    assert report.read_text().startswith("<!doctype html>")

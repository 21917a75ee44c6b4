import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnpipe
from dnnpipe.metrics.corruptions import CORRUPTIONS
from tests.helpers import create_scene, run_cli, write_classes, write_file


def apply_corruption(corruption, image):
    return corruption.apply(image, np.random.default_rng(0))


@given(
    st.sampled_from(CORRUPTIONS), st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 3])
)
def test_a_corruption_keeps_the_shape_and_the_original(corruption, height, width, channels):
    image = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    original = image.copy()
    corrupted = apply_corruption(corruption, image)
    assert (corrupted.shape, corrupted.dtype) == (image.shape, np.uint8)
    np.testing.assert_array_equal(image, original)


@pytest.mark.parametrize("side", [28, 224])
def test_each_severity_changes_an_image_more(side):
    image = create_scene(side, side)
    errors = [
        np.mean((apply_corruption(each, image) - image.astype(float)) ** 2) for each in CORRUPTIONS
    ]
    assert (np.diff(np.reshape(errors, (-1, 3)), prepend=0) > 0).all()


def test_robustness_finds_the_corruption_that_a_model_depends_on(color_model, tmp_path):
    """The model takes the strongest channel, and these images are only slightly green."""
    for index in range(4):
        image = np.full((64, 80, 3), (100, 115, 100), np.uint8) + index
        write_file(tmp_path / "green" / f"{index}.png", image)
    write_file(tmp_path / "red" / "damaged.png", b"not an image")
    result = dnnpipe.evaluate(color_model, tmp_path, robustness=True)
    accuracies = {(each.corruption, each.severity): each.accuracy for each in result.robustness}
    failing_cells = [cell for cell, accuracy in accuracies.items() if accuracy < 1]
    assert (result.accuracy, len(result.failures), len(accuracies)) == (1, 1, 27)
    assert failing_cells == [("color cast", 2), ("color cast", 3)]
    assert result.robustness[0].rejection_rate is None
    assert dnnpipe.evaluate(color_model, tmp_path).robustness is None


def test_the_result_does_not_depend_on_the_backend_or_threads(ood_model, tmp_path):
    data = write_classes(tmp_path, 23)
    expected = dnnpipe.evaluate(ood_model, data, threads=1, robustness=True)
    actual = dnnpipe.evaluate(ood_model, data, "openvino", precision="fp32", robustness=True)
    assert actual.robustness == expected.robustness
    assert max(each.rejection_rate for each in actual.robustness) > actual.ood.rejection_rate


def test_the_table_and_the_report_show_every_row(ood_model, colors, tmp_path):
    arguments = "eval", ood_model, colors, "--robustness"
    rows = json.loads(run_cli(*arguments, "--format", "json").stdout)["robustness"]
    table = run_cli(*arguments, "--report", tmp_path / "report.html").stdout
    cells = [row for row in rows if row["corruption"] == "underexposure"]
    expected = [f"{row[key]:.1%}" for key in ("accuracy", "rejection_rate") for row in cells]
    assert [*expected, "underexposure"] in [line.split() for line in table.splitlines()]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.split('id="robustness"')[1].split("</section")[0].count("<td") == 27

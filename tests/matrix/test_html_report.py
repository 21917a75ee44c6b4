"""The HTML report in a real browser."""

import re

import pytest

import dnnpipe
from tests.helpers import create_color_image, edit_model, write_file
from tests.matrix.conftest import MARKUP_LABELS, PHONE_VIEWPORT
from tests.reporting.test_html_report import render_large_report

pytestmark = pytest.mark.matrix


def write_markup_dataset(directory):
    """Four images with markup in their names and labels. The last two are mislabeled."""
    rows = ["path\tlabel"]
    for index, (color, class_index) in enumerate([("blue", 0), ("red", 2), ("red", 1), ("red", 1)]):
        file_name = f"<i>{index}.png"
        write_file(directory / file_name, create_color_image(color, index))
        escaped_label = MARKUP_LABELS[class_index].replace('"', '""')
        rows.append(f'{file_name}\t"{escaped_label}"')
    return write_file(directory / "labels.tsv", "\n".join(rows).encode())


def test_matrix_cells_show_their_images_and_markup_is_escaped(open_page, model, tmp_path):
    markup_model = edit_model(
        model, tmp_path / "<b>.onnx", lambda graph, metadata: metadata.update(labels=MARKUP_LABELS)
    )
    report_path = tmp_path / "report.html"
    dnnpipe.evaluate(markup_model, write_markup_dataset(tmp_path), report=report_path)

    page = open_page(report_path)
    assert page.inner_text("h1") == "<b>.onnx"
    assert page.locator(".matrix th[scope=row]").all_inner_texts() == MARKUP_LABELS
    assert page.locator("#mistakes figure").count() == 2

    page.click('.matrix [data-cell="1,2"]')
    heading = page.inner_text("#cell h2")
    assert heading.index(MARKUP_LABELS[1]) < heading.index(MARKUP_LABELS[2])
    assert sorted(page.locator("dialog .name").all_inner_texts()) == ["<i>2.png", "<i>3.png"]
    page.wait_for_function("() => document.querySelector('#cell img').naturalWidth == 40")
    page.locator("#cell figure img").first.press("Enter")
    assert page.locator("#zoom img").bounding_box()["width"] > 800
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")

    page.fill("#threshold", "0")
    coverage, accuracy, *_ = re.findall(r"[\d.]+%", page.inner_text("#reading"))
    assert coverage == "100.0%"
    assert accuracy == "50.0%"
    assert page.evaluate("window.injected") is None


def test_report_with_a_thousand_classes_is_usable(open_page, tmp_path):
    page = open_page(write_file(tmp_path / "report.html", render_large_report()))
    assert page.locator(".matrix tr").count() == 25

    page.fill("#filter", "number 777")
    page.locator("#classes tbody tr:visible button").first.click()
    true_label, _predicted_label = re.findall(r"class number \d+", page.inner_text("#cell h2"))
    assert true_label == "class number 777"
    assert page.locator("dialog figure").count() >= 1

    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]

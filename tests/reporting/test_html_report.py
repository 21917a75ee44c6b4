import json
import re

import numpy as np

from dnnpipe.errors import PictureError
from dnnpipe.reporting.html_report import render_report
from tests.helpers import create_scene
from tests.metrics.helpers import create_records, evaluate_records


def parse_script_data(html):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])


def render_large_report():
    """The report of 1,000 classes and 100,000 images, a third of them misclassified."""
    generator = np.random.default_rng(0)
    labels = [f"class number {number}" for number in range(1000)]
    targets = generator.integers(0, len(labels), 100_000)
    is_error = generator.random(len(targets)) < 0.33
    predictions = np.where(is_error, generator.permutation(targets), targets)
    one_hot_rows = np.eye(len(labels), dtype=np.float32)
    scores = (one_hot_rows[prediction] * generator.random() for prediction in predictions.tolist())
    records = create_records(labels, [labels[target] for target in targets.tolist()], scores)
    photo = create_scene(300, 200)
    return render_report("large", evaluate_records(records), records, lambda _: photo)


def test_report_of_a_large_dataset_stays_under_5_megabytes():
    page = render_large_report()
    assert len(page) < 5_000_000
    html = page.decode()
    data = parse_script_data(html)
    assert set(re.findall(r'data-cell="(.*?)"', html)) == set(data["cells"])
    assert all(data["cells"].values())
    assert all(str(sample_index) in data["thumbnails"] for sample_index, *_ in data["topErrors"])


def test_removed_image_is_listed_by_name_without_its_absolute_path():
    def load_removed_image(sample_index):
        raise PictureError("no such file")

    records = create_records("ab", "a", [[0.25, 0.75]], name_format="/home/user/a/{}.png")
    html = render_report("title", evaluate_records(records), records, load_removed_image).decode()
    data = parse_script_data(html)
    assert (data["topErrors"], data["thumbnails"]) == ([[0, "a/0.png", 0, 1, 0.75]], {"0": ""})


def test_report_of_a_training_run_has_its_curves(run):
    html = (run.path / "report.html").read_text()
    assert f"epoch {run.best.epoch} of {len(run.epochs)}," in html
    assert html.count("data:image/png") == 4
    assert len(parse_script_data(html)["thumbnails"]) == 15

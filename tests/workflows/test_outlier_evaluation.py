import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import dnnpipe
from tests.helpers import create_color_image, create_scene, run_cli, write_file


@pytest.fixture
def outliers(tmp_path):
    """Three real outliers, and one image of a known class."""
    for seed in range(3):
        write_file(tmp_path / "outliers" / "nested" / f"<b>{seed}.png", create_scene(40, 32, seed))
    return write_file(tmp_path / "outliers" / "red.png", create_color_image("red")).parent


def test_outlier_metrics_and_report(ood_model, colors, outliers, tmp_path):
    arguments = "eval", ood_model, colors, "--outliers", outliers
    result = run_cli(*arguments, "--format", "json", "--report", tmp_path / "report.html")
    metrics = json.loads(result.stdout)["ood"]
    sources = [colors / "test", outliers]
    scores = [each.ood_score for each in dnnpipe.Classifier(ood_model).classify_many(sources)]
    assert metrics["auroc"] == pytest.approx(roc_auc_score([0] * 15 + [1] * 4, scores))
    assert (metrics["outlier_count"], metrics["detection_rate"]) == (4, 0.75)
    assert metrics["rejection_rate"] == np.mean(np.array(scores[:15]) > 1)
    assert "75.0%  outliers rejected" in run_cli(*arguments).stdout

    section = (
        (tmp_path / "report.html").read_text("utf-8").split('id="ood"')[1].split("</section")[0]
    )
    assert section.count("image/jpeg") == 8 + 4
    assert "&lt;b&gt;0.png" in section
    assert str(tmp_path) not in section


def test_rejection_does_not_change_the_accuracy(ood_model, colors):
    result = dnnpipe.evaluate(ood_model, colors, ood_threshold=-99)
    assert (result.accuracy, result.ood.rejection_rate, result.ood.auroc) == (1, 1, None)


def test_the_threshold_must_be_a_number(ood_model, colors):
    result = run_cli("eval", ood_model, colors, "--ood-threshold", "off")
    assert result.returncode == 2
    assert "--ood-threshold" in result.stderr


def test_classes_that_the_model_lacks_are_not_in_the_rejection_rate(ood_model, colors, outliers):
    shutil.copytree(colors / "test", outliers.parent / "data")
    shutil.copytree(outliers / "nested", outliers.parent / "data" / "other")
    rate = dnnpipe.evaluate(ood_model, outliers.parent / "data").ood.rejection_rate
    assert rate == dnnpipe.evaluate(ood_model, colors).ood.rejection_rate


def test_outliers_need_a_score_and_readable_images(color_model, ood_model, colors, tmp_path):
    assert dnnpipe.evaluate(color_model, colors).ood is None
    with pytest.raises(dnnpipe.InvalidArgumentError, match="--data"):
        dnnpipe.evaluate(color_model, colors, outliers=colors)
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(dnnpipe.DatasetError, match="outliers"):
            dnnpipe.evaluate(ood_model, colors, outliers=path)

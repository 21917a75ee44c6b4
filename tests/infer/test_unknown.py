import csv
import json

import numpy as np
import pytest

from dnnpipe import BackendError, Classifier, InvalidArgumentError
from dnnpipe.models.outputs import OOD_SCORE
from tests.helpers import create_color_image, edit_model, read_tree, run_cli, write_file

RED_IMAGE = create_color_image("red", 200)
BLANK_IMAGE = np.full_like(RED_IMAGE, (40, 40, 200))


@pytest.fixture(scope="module")
def ood_classifier(ood_model):
    return Classifier(ood_model)


@pytest.fixture
def paths(tmp_path):
    return write_file(tmp_path / "a.png", RED_IMAGE), write_file(tmp_path / "b.png", BLANK_IMAGE)


def test_a_blank_frame_is_unknown_however_confident_the_softmax(ood_classifier):
    known, unknown = map(ood_classifier.classify, (RED_IMAGE, BLANK_IMAGE))
    assert (known.label, known.labels, known.ood) == ("red", ("red",), False)
    assert (unknown.label, unknown.labels, unknown.ood) == ("unknown", (), True)
    assert unknown.top[0].label == "red"
    assert unknown.score > 0.95
    assert known.ood_score < 1 < unknown.ood_score


def test_the_threshold_can_be_moved_or_turned_off(ood_classifier):
    score = ood_classifier.classify(BLANK_IMAGE).ood_score
    for threshold, label in [("off", "red"), (score + 0.1, "red"), (score - 0.1, "unknown")]:
        [prediction] = ood_classifier.classify_many([BLANK_IMAGE], ood_threshold=threshold)
        assert (prediction.label, prediction.ood_score) == (label, pytest.approx(score, rel=1e-4))
    assert ood_classifier.classify(RED_IMAGE, ood_threshold=-99).ood


@pytest.mark.parametrize("threshold", [float("nan"), "on", "1.5", False])
def test_an_invalid_threshold_is_refused_before_any_result(ood_classifier, threshold):
    with pytest.raises(InvalidArgumentError) as raised:
        ood_classifier.classify_many([RED_IMAGE], ood_threshold=threshold)
    assert raised.value.parameter == "ood_threshold"


def test_a_model_without_the_score_never_predicts_unknown(classifier, model, paths):
    prediction = classifier.classify(BLANK_IMAGE, ood_threshold="off")
    assert (prediction.label, prediction.ood, prediction.ood_score) == ("red", False, None)
    assert "ood" not in json.loads(run_cli("classify", model, paths[1], "--format", "jsonl").stdout)
    result = run_cli("classify", model, paths[1], "--ood-threshold", 2)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--ood-threshold" in result.stderr


def test_a_class_called_unknown_stays_distinguishable_in_every_format(ood_model, paths, tmp_path):
    def rename_red(graph, metadata):
        metadata["labels"] = ["blue", "green", "unknown"]

    arguments = "classify", edit_model(ood_model, tmp_path / "m.onnx", rename_red), *paths
    result = run_cli(*arguments, "--format", "jsonl", "--sort-into", tmp_path / "out")
    rows = list(map(json.loads, result.stdout.splitlines()))
    assert [(row["label"], row["ood"]) for row in rows] == [("unknown", False), ("unknown", True)]
    assert rows[1]["top"][0]["index"] == 2
    assert set(read_tree(tmp_path / "out")) == {"unknown/a.png", "unknown_/b.png"}
    assert "; 1 unknown" in result.stderr
    rows = csv.DictReader(run_cli(*arguments, "--format", "csv").stdout.splitlines())
    assert [(row["ood"], float(row["ood_score"]) > 1) for row in rows] == [
        ("false", False),
        ("true", True),
    ]
    _, known_line, unknown_line = run_cli(*arguments).stdout.splitlines()
    assert "?" not in known_line
    assert "unknown (unknown?)" in unknown_line
    assert "?" not in run_cli(*arguments, "--ood-threshold", "OFF").stdout


def test_the_self_check_covers_the_score(ood_model, tmp_path):
    def halve_the_score(graph, metadata):
        [node] = [node for node in graph.node if OOD_SCORE in node.output]
        node.attribute.add(name="alpha", f=0.5, type=1)

    with pytest.raises(BackendError, match="self-check"):
        Classifier(edit_model(ood_model, tmp_path / "m.onnx", halve_the_score))


@pytest.mark.parametrize(
    ("images", "options", "warning_count"),
    [
        ([RED_IMAGE] * 60 + [BLANK_IMAGE, RED_IMAGE] * 100, {}, 1),
        (([RED_IMAGE] * 19 + [BLANK_IMAGE]) * 10, {}, 0),
        ([BLANK_IMAGE] * 20, {}, 0),
        ([BLANK_IMAGE] * 60, {"ood_threshold": 0.5}, 0),
        ([BLANK_IMAGE] * 60, {"tile": 20}, 0),
    ],
)
def test_one_warning_for_a_stream_that_has_drifted(
    ood_classifier, logs, images, options, warning_count
):
    list(ood_classifier.classify_many(images, **options))
    assert logs.text.count("drifted") == warning_count


def test_one_warning_for_a_loop_of_single_calls(ood_model, logs):
    classifier = Classifier(ood_model)
    for _ in range(120):
        classifier.classify(BLANK_IMAGE)
    assert logs.text.count("drifted") == 1

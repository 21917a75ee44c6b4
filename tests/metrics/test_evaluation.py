"""Every expected value here is worked out from the metric's definition."""

import json

import numpy as np
import pytest

from tests.metrics.helpers import (
    create_multi_label_records,
    create_records,
    create_single_label_records,
    evaluate_records,
)


def test_single_label_metrics():
    result = evaluate_records(create_single_label_records())
    assert (result.accuracy, result.top5_accuracy, result.unknown_classes) == (4 / 7, 6 / 7, ["c"])
    assert result.balanced_accuracy == pytest.approx((3 / 4 + 1 / 2 + 0) / 3)
    class_rows = [(metrics.label, metrics.recall, metrics.precision) for metrics in result.classes]
    assert class_rows == [("a", 3 / 4, 3 / 4), ("b", 1 / 2, 1 / 3), ("c", 0, None)]
    cell_counts = {cell.label + cell.answer: cell.count for cell in result.confusion}
    assert cell_counts == {"aa": 3, "ab": 1, "ba": 1, "bb": 1, "cb": 1}
    assert result.calibration_error == pytest.approx((2 * 0.1 + 0.2 + 2 * 0.2 + 2 * 0.6) / 7)
    assert not result.multi_label
    assert json.loads(result.to_json())["mean_average_precision"] is None


def test_suggestion_is_the_lowest_threshold_that_reaches_min_precision():
    suggestion = evaluate_records(create_single_label_records(), min_precision=0.99).suggestion
    assert round(suggestion.min_score, 2) == 0.7
    assert (suggestion.coverage, suggestion.precision) == (3 / 7, 1)


def test_top5_accuracy_and_an_unreachable_min_precision():
    result = evaluate_records(create_records("abcdefg", "ef", [np.arange(7, 0, -1) / 28] * 2))
    assert (result.accuracy, result.top5_accuracy, result.suggestion) == (0, 0.5, None)


def test_outputs_with_the_same_name_are_one_class():
    records = create_records(["crane", "dog", "crane"], ["crane"] * 2, np.eye(3)[[0, 2]])
    result = evaluate_records(records)
    assert (result.accuracy, [metrics.count for metrics in result.classes]) == (1, [2])


def test_multi_label_metrics():
    result = evaluate_records(create_multi_label_records())
    class_rows = [(each.recall, each.precision, each.threshold) for each in result.classes]
    assert class_rows == [(0.5, 0.5, 0.5), (1, 1, 0.3)]
    assert result.mean_average_precision == pytest.approx(((1 + 2 / 3) / 2 + 1) / 2)
    assert (result.accuracy, result.balanced_accuracy, result.top5_accuracy) == (0.5, 0.75, None)
    assert {(cell.label, cell.answer): cell.count for cell in result.confusion} == {
        ("a", "found"): 1,
        ("a", "missed"): 1,
        ("a", "wrongly given"): 1,
        ("b", "found"): 2,
    }
    assert result.multi_label


def test_multi_label_class_that_the_model_lacks_is_a_false_negative():
    result = evaluate_records(create_records("a", [("a", "z"), ()], [[0.9], [0.1]], (0.5,)))
    metrics = result.classes[-1]
    assert (metrics.label, metrics.recall, metrics.threshold) == ("z", 0, None)
    assert (result.accuracy, result.mean_average_precision) == (0.5, 0.5)

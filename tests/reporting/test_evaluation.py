from dataclasses import replace

import numpy as np

from dnnpipe.reporting.evaluation import format_evaluation
from tests.metrics.helpers import (
    create_multi_label_records,
    create_records,
    create_single_label_records,
    evaluate_records,
)


def format_rows(records, **options):
    text = format_evaluation(evaluate_records(records, **options))
    return [line.split() for line in text.splitlines()]


def test_single_label_result_has_a_class_table_a_matrix_and_a_threshold():
    rows = format_rows(create_single_label_records(), min_precision=0.99)
    assert ["50.0%", "9", "to", "91%", "33.3%", "2", "b"] in rows
    assert ["3", "1", ".", "1", "a"] in rows
    assert "Too few images" in " ".join(rows[-2])
    assert rows[-1][:4] == ["accuracy", "57.14%", "on", "7"]


def test_a_threshold_is_advised_if_enough_images_reach_it():
    result = evaluate_records(create_single_label_records(), min_precision=0.99)
    assert "--min-score 0.7" in format_evaluation(replace(result, count=700))


def test_many_classes_get_a_list_of_confusions_instead_of_a_matrix():
    labels = "abcdefghijklm"
    scores = np.eye(len(labels))[[*range(len(labels)), 1, 1]]
    rows = format_rows(create_records(labels, [*labels, "a", "a"], scores))
    assert ["2", "a", "b"] in rows
    assert not any("." in row for row in rows)


def test_multi_label_result_has_average_precision_and_thresholds():
    rows = format_rows(create_multi_label_records())
    assert ["50.0%", "9", "to", "91%", "50.0%", "0.833", "0.5", "2", "a"] in rows


def test_false_positives_of_a_class_without_images_are_listed_and_escaped():
    records = create_records(["a", "b\x1b"], [("a",)], [[0.9, 0.9]], thresholds=(0.5, 0.5))
    assert "\nb\\x1b has no images" in format_evaluation(evaluate_records(records))

import numpy as np
import pytest

from dnnpipe.metrics.records import Verdict
from tests.metrics.helpers import create_multi_label_records, create_single_label_records


def get_curve_point(curve, threshold):
    index = np.searchsorted(curve.thresholds, threshold)
    return curve.coverages[index], curve.precisions[index]


def test_single_label_coverage_is_the_fraction_of_images_accepted():
    curve = create_single_label_records().compute_coverage_curve()
    assert get_curve_point(curve, 0) == (1, 4 / 7)
    assert get_curve_point(curve, 0.65) == (5 / 7, 4 / 5)
    assert curve.thresholds[-1] < 0.9


def test_multi_label_coverage_is_the_fraction_of_labels_predicted():
    curve = create_multi_label_records().compute_coverage_curve()
    assert get_curve_point(curve, 0) == (1, 4 / 8)
    assert get_curve_point(curve, 0.5) == (2 / 4, 2 / 3)


def test_false_negative_with_a_low_score_has_a_high_confidence():
    records = create_multi_label_records()
    is_error = ~records.is_correct
    confidences = dict(zip(records.columns[is_error], records.confidences[is_error], strict=True))
    assert confidences == pytest.approx({Verdict.FALSE_POSITIVE: 0.6, Verdict.FALSE_NEGATIVE: 0.7})

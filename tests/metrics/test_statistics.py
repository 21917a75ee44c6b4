import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.metrics.statistics import compute_average_precision, compute_wilson_interval

SCORED_TARGETS = st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1).filter(
    lambda rows: any(is_positive for _, is_positive in rows)
)


def test_wilson_interval():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(20, 20) == pytest.approx((0.8389, 1), abs=1e-4)


@given(SCORED_TARGETS)
def test_average_precision_with_ties_matches_its_definition(rows):
    scores, is_positive = map(np.array, zip(*rows, strict=True))
    expected = np.mean([is_positive[scores >= score].mean() for score in scores[is_positive]])
    assert compute_average_precision(scores, is_positive) == pytest.approx(expected)

import numpy as np
import pytest

from dnnpipe.export.quantization.calibration import find_optimal_range


@pytest.mark.parametrize(
    ("outlier_count", "lower_bound", "upper_bound"), [(1, 2, 4), (10**6, 8, 8)]
)
def test_range_clips_only_a_rare_outlier(outlier_count, lower_bound, upper_bound):
    values = np.append(np.linspace(-1, 2, 100), 8)
    minimum, maximum = find_optimal_range(values, np.append(np.full(100, 10**6), outlier_count))
    assert minimum == -1
    assert lower_bound <= maximum <= upper_bound

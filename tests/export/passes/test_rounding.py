import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.export.passes.rounding import round_with_error_feedback


@given(st.integers(0, 999), st.integers(9, 49))
def test_rounding_errors_cancel_on_correlated_inputs(seed, input_count):
    generator = np.random.default_rng(seed)
    exact_levels = generator.uniform(-63, 63, (2, input_count, 40))
    inputs = generator.normal(size=(2, 500, input_count)).cumsum(2)
    levels = round_with_error_feedback(exact_levels, inputs.swapaxes(1, 2) @ inputs, max_level=63)
    assert (levels == levels.round()).all()
    assert abs(levels).max() <= 63
    error, nearest_error = (
        (inputs @ (each - exact_levels)).std() for each in (levels, exact_levels.round())
    )
    assert error < 0.75 * nearest_error


def test_a_layer_whose_inputs_were_always_zero_is_rounded_to_the_nearest_level():
    exact_levels = np.random.default_rng(0).uniform(-63, 63, (9, 4))
    levels = round_with_error_feedback(exact_levels, np.zeros((9, 9)), max_level=63)
    assert (levels == exact_levels.round()).all()

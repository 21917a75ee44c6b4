import numpy as np
import onnx_ir as ir
import pytest

from dnnpipe.export.quantization.moments import MomentAccumulator


@pytest.mark.parametrize(
    ("attributes", "expected_tap_means"),
    [({}, [1, 1, 1]), ({"pads": [1, 1, 1, 1], "strides": [2, 2]}, [0.5, 1, 1])],
)
def test_a_tap_reads_padding_as_often_as_in_the_layer(attributes, expected_tap_means):
    weights = ir.val("weights", const_value=ir.Tensor(np.zeros((4, 1, 3, 3), np.float32)))
    node = ir.node("Conv", [ir.val("input"), weights], attributes | {"group": 2})
    accumulator = MomentAccumulator(node)
    accumulator.add_batch(np.ones((200, 2, 4, 4), np.float32) * [[[1]], [[3]]])
    expected = np.outer(expected_tap_means, expected_tap_means).ravel()
    np.testing.assert_allclose(accumulator.get_moments().means[:, 0], [expected, 3 * expected], 0.1)

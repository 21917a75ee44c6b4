"""Calibration: each activation's distribution on real images, and the range for its 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import to_blob
from dnnpipe.export.ir_utils import get_input, get_name
from dnnpipe.export.passes.rounding import CorrectWeightRoundingPass, can_correct_rounding
from dnnpipe.export.quantization.moments import MomentAccumulator
from dnnpipe.export.reference_runtime import ReferenceSession, split_batches
from dnnpipe.models.outputs import FloatArray

Range = tuple[float, float]

# A value's histogram bin is the upper half of its float32, so no range is needed beforehand.
_BIN_SHIFT = 16
_BIN_VALUES = (np.arange(2**_BIN_SHIFT, dtype=np.uint32) << _BIN_SHIFT).view(np.float32)
_MAX_SAMPLE_SIZE = 100_000
# The fractions of an observed minimum or maximum that are tried as an end of the range.
_CLIPPING_FRACTIONS = np.geomspace(1, 1 / 16, 33)
_QUANTIZATION_STEP_COUNT = 255
# A value counts as high from this far up its range.
_HIGH_VALUE_POSITION = 0.6
_UNBOUNDED = (-np.inf, np.inf)
# Outside these bounds an activation's output no longer changes, so its input needs no levels there.
_SATURATION_BOUNDS = {
    "HardSwish": (-3, np.inf),
    "Relu": (0, np.inf),
    "Sigmoid": (-8, 8),
    "Tanh": (-4, 4),
}


@dataclass(frozen=True)
class Calibration:
    """What follows from the statistics of the activations. The mappings are by value name.

    Attributes:
        ranges: The minimum and the maximum that the 8 bits cover.
        rounding_pass: Rounds the layers' weights to suit their inputs.
        high_fractions: The fraction of the elements that lie in the top two fifths of the range.
    """

    ranges: dict[str, Range]
    rounding_pass: CorrectWeightRoundingPass
    high_fractions: dict[str, float]


def calibrate_activations(
    model: ir.Model, value_names: Sequence[str], layers: Sequence[ir.Node], images: ImageArray
) -> Calibration:
    """`value_names` must include the input of each of `layers`."""
    histograms = {name: np.zeros(len(_BIN_VALUES), np.uint32) for name in value_names}
    accumulators = {node: MomentAccumulator(node) for node in layers if can_correct_rounding(node)}
    session = ReferenceSession(model, value_names)
    for batch in split_batches(model, images):
        tensors = dict(zip(value_names, session.run(to_blob(batch)), strict=True))
        for name, activations in tensors.items():
            histograms[name] += _compute_histogram(activations)
        for node, accumulator in accumulators.items():
            accumulator.add_batch(tensors[get_name(get_input(node, 0))])

    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    ranges = {}
    high_fractions = {}
    for name, histogram in histograms.items():
        occupied_bins = np.flatnonzero(histogram * np.isfinite(_BIN_VALUES))
        counts = histogram[occupied_bins]
        bin_values = _BIN_VALUES[occupied_bins].astype(np.float64)
        bin_values = bin_values.clip(*_get_saturation_bounds(values[name]))
        ranges[name] = find_optimal_range(bin_values, counts)
        minimum, maximum = ranges[name]
        high_threshold = (1 - _HIGH_VALUE_POSITION) * minimum + _HIGH_VALUE_POSITION * maximum
        high_fractions[name] = float(counts[bin_values > high_threshold].sum() / histogram.sum())
    moments = {get_name(node): each.get_moments() for node, each in accumulators.items()}
    rounding_pass = CorrectWeightRoundingPass({get_name(node): node for node in layers}, moments)
    return Calibration(ranges, rounding_pass, high_fractions)


def find_optimal_range(values: NDArray[np.float64], counts: NDArray[np.uint32]) -> Range:
    """The range whose rounding and clipping together give a histogram the least squared error."""
    minimums = values.min(initial=0) * _CLIPPING_FRACTIONS
    maximums = values.max(initial=0) * _CLIPPING_FRACTIONS
    underflow_errors = (minimums[:, None] - values).clip(0) ** 2 @ counts
    overflow_errors = (values - maximums[:, None]).clip(0) ** 2 @ counts
    # Rounding to a step s has a variance of s^2 / 12. Zero is represented exactly.
    steps = (maximums - minimums[:, None]) / _QUANTIZATION_STEP_COUNT
    rounding_errors = steps**2 / 12 * counts[values != 0].sum()
    errors = underflow_errors[:, None] + overflow_errors + rounding_errors
    minimum_index, maximum_index = np.unravel_index(errors.argmin(), errors.shape)
    return float(minimums[minimum_index]), float(maximums[maximum_index])


def _compute_histogram(activations: FloatArray) -> NDArray[np.uint32]:
    # An odd stride keeps a large tensor's sample from lining up with its rows.
    stride = activations.size // _MAX_SAMPLE_SIZE * 2 + 1
    bins = activations.ravel()[::stride].view(np.uint32) >> _BIN_SHIFT
    return np.bincount(bins, minlength=len(_BIN_VALUES)).astype(np.uint32)


def _get_saturation_bounds(value: ir.Value) -> Range:
    """The range outside which no consumer of `value` tells its elements apart."""
    if value.is_graph_output():
        return _UNBOUNDED
    bounds = [_SATURATION_BOUNDS.get(node.op_type, _UNBOUNDED) for node in value.consumers()]
    return min(lower for lower, _ in bounds), max(upper for _, upper in bounds)

"""Label propagation on a nearest-neighbor graph."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import normalize

from dnnpipe.models.neighbors import build_neighbor_graph, reduce_dimensions, split_into_blocks
from dnnpipe.models.outputs import FloatArray

# The fraction of a node's score that flows to its neighbors in each iteration.
_PROPAGATION_FACTOR = 0.95
_ITERATION_COUNT = 40
_SHARPENING_EXPONENT = 3
_MAX_SEED_COUNT = 8192
_MIN_SEEDS_PER_CLASS = 4
# Weights are margins divided by their mean, or by this if most margins are small.
_MIN_MEAN_MARGIN = 0.25


class PseudoLabels(NamedTuple):
    probabilities: FloatArray
    weights: FloatArray
    """Proportional to the margin between each image's two most probable classes."""


def propagate_labels(
    features: FloatArray, targets: NDArray[np.int_], class_count: int
) -> PseudoLabels:
    """Predict the unlabeled rows of `features`, which follow the rows that have `targets`."""
    points = reduce_dimensions(features)
    labeled_count = len(targets)
    class_frequencies = np.bincount(targets, minlength=class_count) / labeled_count
    seed_indices = _select_seeds(targets, class_count)
    probabilities = np.empty((len(points) - labeled_count, class_count), np.float32)
    for block in split_into_blocks(len(probabilities)):
        block_points = points[np.append(seed_indices, block + labeled_count)]
        scores = _diffuse_scores(block_points, targets[seed_indices], class_count).astype(float)
        # Each class's total score follows its frequency, however well its seeds are connected.
        scores = normalize(normalize(scores, "l1", axis=0) * class_frequencies, "l1")
        probabilities[block] = normalize(scores**_SHARPENING_EXPONENT, "l1")
    second_highest, highest = np.partition(probabilities, -2, axis=1)[:, -2:].T
    margins = highest - second_highest
    return PseudoLabels(probabilities, margins / max(margins.mean(), _MIN_MEAN_MARGIN))


def _select_seeds(targets: NDArray[np.int_], class_count: int) -> NDArray[np.int_]:
    """The indices of a random sample of the labeled rows of each class."""
    order = np.random.default_rng(0).permutation(len(targets))
    max_per_class = max(_MAX_SEED_COUNT // class_count, _MIN_SEEDS_PER_CLASS)
    return np.concatenate(
        [order[targets[order] == class_index][:max_per_class] for class_index in range(class_count)]
    )


def _diffuse_scores(points: FloatArray, targets: NDArray[np.int_], class_count: int) -> FloatArray:
    """Each class's score at each unlabeled point. A point that no seed reaches has only zeros."""
    graph = build_neighbor_graph(points)
    degree_scale = np.asarray(graph.sum(1)) ** -0.5
    seed_scores = np.zeros((len(points), class_count), np.float32)
    seed_scores[np.arange(len(targets)), targets] = 1
    scores = seed_scores
    for _ in range(_ITERATION_COUNT):
        neighbor_scores = graph @ (degree_scale * scores)
        scores = seed_scores + _PROPAGATION_FACTOR * degree_scale * neighbor_scores
    return scores[len(targets) :]

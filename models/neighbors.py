"""The nearest-neighbor graph of feature vectors, for clustering and for label propagation."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from dnnpipe.models.outputs import FloatArray

MAX_BLOCK_SIZE = 8192
_SEED = 0
_COMPONENT_COUNT = 128
_SVD_ITERATIONS = 3
# Whitening amplifies the noise in any component that is this much weaker than the first.
_MAX_SINGULAR_VALUE_RATIO = 100
_MAX_NEIGHBOR_COUNT = 10
# A small set gets one neighbor for this many points, so that a neighborhood stays local.
_POINTS_PER_NEIGHBOR = 8
# This floor leaves no point without an edge.
_MIN_SIMILARITY = 0.01
_SIMILARITY_EXPONENT = 3


def split_into_blocks(count: int) -> list[NDArray[np.int_]]:
    """A random partition of `count` row indices. Neighbor search is quadratic in a block's size."""
    indices = np.random.default_rng(_SEED).permutation(count)
    return np.array_split(indices, math.ceil(count / MAX_BLOCK_SIZE))


def reduce_dimensions(features: FloatArray) -> FloatArray:
    """Unit vectors after PCA, half whitened so that no single component dominates a distance."""
    blocks = split_into_blocks(len(features))
    sample = normalize(features[blocks[0]])
    mean = sample.mean(0)
    _, singular_values, components = randomized_svd(
        sample - mean, _COMPONENT_COUNT, n_iter=_SVD_ITERATIONS, random_state=_SEED
    )
    # Identical features have only singular values of 0.
    min_singular_value = singular_values[0] / _MAX_SINGULAR_VALUE_RATIO or 1
    components /= np.sqrt(np.maximum(singular_values, min_singular_value))[:, None]
    points = np.empty((len(features), len(components)), np.float32)
    for block in blocks:
        points[block] = normalize((normalize(features[block]) - mean) @ components.T)
    return points


def build_neighbor_graph(points: FloatArray) -> sparse.csr_matrix:
    """The symmetric k-nearest-neighbor graph of unit vectors, weighted by cosine similarity."""
    neighbor_count = min(_MAX_NEIGHBOR_COUNT, max(len(points) // _POINTS_PER_NEIGHBOR, 1))
    graph = kneighbors_graph(points, neighbor_count, mode="distance")
    cosine_similarities = 1 - graph.data**2 / 2
    graph.data = cosine_similarities.clip(_MIN_SIMILARITY) ** _SIMILARITY_EXPONENT
    return (graph + graph.T).astype(np.float32)

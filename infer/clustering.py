"""Clustering feature vectors: PCA, smoothing over the nearest-neighbor graph, then k-means."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import normalize

from dnnpipe.metrics.statistics import IntArray
from dnnpipe.models.neighbors import build_neighbor_graph, reduce_dimensions, split_into_blocks
from dnnpipe.models.outputs import FloatArray

MIN_CLUSTER_COUNT = 2
_SEED = 0

_SMOOTHING_STEPS = 4
# Smoothing would merge clusters that are smaller than a neighborhood.
_MIN_POINTS_PER_CLUSTER_TO_SMOOTH = 20

# k-means is fitted to one block of points, or to this many for each cluster if that is more.
_MIN_FIT_POINTS_PER_CLUSTER = 20
# Its initializations converge to very different results, and with few clusters they are cheap.
# Their number is this budget divided by the number of clusters, within the two limits.
_INITIALIZATION_BUDGET = 600
_MIN_INITIALIZATIONS = 2
_MAX_INITIALIZATIONS = 100

# For selecting the number of clusters.
_MAX_SELECTED_CLUSTER_COUNT = 24
_SELECTION_SAMPLE_SIZE = 2000
_SELECTION_INITIALIZATIONS = 3
_WORST_SILHOUETTE = -1


def cluster_features(features: FloatArray, cluster_count: int | None) -> list[IntArray]:
    """Partition the rows of `features`.

    Args:
        features: One feature vector for each image.
        cluster_count: None selects the number that gives the best silhouette score.

    Returns:
        The row indices of each cluster, the most typical first, and the largest cluster first.
        There are fewer than `cluster_count` clusters if there are fewer distinct vectors.
    """
    points = reduce_dimensions(features)
    blocks = split_into_blocks(len(points))
    smoothed_points = points
    if len(points) >= _MIN_POINTS_PER_CLUSTER_TO_SMOOTH * (cluster_count or MIN_CLUSTER_COUNT):
        smoothed_points = _smooth_points(points, blocks)
    if not cluster_count:
        cluster_count = _select_cluster_count(smoothed_points[blocks[0][:_SELECTION_SAMPLE_SIZE]])

    assignments = _assign_clusters(smoothed_points, blocks, cluster_count)
    clusters = [
        _sort_by_typicality(points, np.flatnonzero(assignments == cluster_index))
        for cluster_index in np.unique(assignments)
    ]
    return sorted(clusters, key=len, reverse=True)


def _smooth_points(points: FloatArray, blocks: list[IntArray]) -> FloatArray:
    """Repeatedly replace each point with the weighted mean of its neighbors.

    A class is often a chain of similar images, which k-means alone would cut.
    """
    smoothed_points = points.copy()
    for block in blocks:
        neighbor_weights = normalize(build_neighbor_graph(points[block]), "l1")
        for _ in range(_SMOOTHING_STEPS):
            smoothed_points[block] = normalize(neighbor_weights @ smoothed_points[block])
    return smoothed_points


def _select_cluster_count(points: FloatArray) -> int:
    def compute_silhouette(cluster_count: int) -> float:
        assignments = _fit_k_means(points, cluster_count, _SELECTION_INITIALIZATIONS).labels_
        if len(set(assignments)) == 1:
            return _WORST_SILHOUETTE
        return float(silhouette_score(points, assignments))

    max_count = min(round(len(points) ** 0.5), _MAX_SELECTED_CLUSTER_COUNT)
    candidates = range(MIN_CLUSTER_COUNT, max_count + 1)
    return max(candidates, key=compute_silhouette, default=MIN_CLUSTER_COUNT)


def _assign_clusters(points: FloatArray, blocks: list[IntArray], cluster_count: int) -> IntArray:
    """The cluster index of each point, from k-means fitted to a random sample."""
    sample_size = max(len(blocks[0]), _MIN_FIT_POINTS_PER_CLUSTER * cluster_count)
    sample = points[np.concatenate(blocks)[:sample_size]]
    initialization_count = min(
        max(_INITIALIZATION_BUDGET // cluster_count, _MIN_INITIALIZATIONS), _MAX_INITIALIZATIONS
    )
    return np.asarray(_fit_k_means(sample, cluster_count, initialization_count).predict(points))


def _fit_k_means(points: FloatArray, cluster_count: int, initialization_count: int) -> KMeans:
    with warnings.catch_warnings():
        # It warns of duplicate points, which the caller sees as a lower number of clusters.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return KMeans(cluster_count, n_init=initialization_count, random_state=_SEED).fit(points)


def _sort_by_typicality(points: FloatArray, indices: IntArray) -> IntArray:
    """`indices`, by descending similarity to the mean of their points."""
    members = points[indices]
    return indices[np.argsort(-members @ members.mean(0), kind="stable")]

"""The algorithm of `cluster_pictures`, on feature vectors."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dnnpipe.infer.clustering import cluster_features
from dnnpipe.models import neighbors

BLOB_DIMENSIONS = 20


def create_blobs(sizes):
    """Well-separated Gaussian blobs of these sizes, and the blob index of each row."""
    generator = np.random.default_rng(len(sizes))
    targets = np.repeat(np.arange(len(sizes)), sizes)
    centers = generator.normal(size=(len(sizes), BLOB_DIMENSIONS))
    noise = generator.normal(0, 0.05, (len(targets), BLOB_DIMENSIONS))
    return (centers[targets] + noise).astype(np.float32), targets


@settings(max_examples=6)
@given(sizes=st.lists(st.integers(15, 60), min_size=2, max_size=5), is_count_known=st.booleans())
def test_separated_blobs_are_recovered(sizes, is_count_known):
    features, targets = create_blobs(sizes)
    clusters = cluster_features(features, len(sizes) if is_count_known else None)
    assert [len(indices) for indices in clusters] == sorted(sizes, reverse=True)
    assert all(len(set(targets[indices])) == 1 for indices in clusters)


@settings(max_examples=8)
@example(row_count=2, dimensions=1, value_count=1, cluster_count=None)
@example(row_count=60, dimensions=4, value_count=1, cluster_count=3)
@given(
    row_count=st.integers(2, 60),
    dimensions=st.integers(1, 4),
    value_count=st.integers(1, 3),
    cluster_count=st.none() | st.integers(2, 9),
)
def test_every_row_is_in_exactly_one_cluster(row_count, dimensions, value_count, cluster_count):
    features = np.random.default_rng(row_count).integers(0, value_count, (row_count, dimensions))
    cluster_count = cluster_count and min(cluster_count, row_count)
    clusters = cluster_features(features.astype(np.float32), cluster_count)
    assert sorted(np.concatenate(clusters)) == list(range(row_count))


def test_large_input_is_clustered_in_blocks(monkeypatch):
    monkeypatch.setattr(neighbors, "MAX_BLOCK_SIZE", 150)
    features, targets = create_blobs([300, 200, 100])
    clusters = cluster_features(features, None)
    assert [set(targets[indices]) for indices in clusters] == [{0}, {1}, {2}]

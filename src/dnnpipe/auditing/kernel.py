"""A radial basis kernel on the features, in time and memory that are linear in the image count."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from dnnpipe.auditing.extractor import Features
from dnnpipe.models.outputs import FloatArray

# With up to this many images the kernel is exact. Beyond, it is the Nyström approximation.
_MAX_LANDMARK_COUNT = 3072
_CHUNK_ROWS = 2048
# The features are scaled so that two random images are at a squared distance of about 2.
_KERNEL_GAMMA = 0.5
_JITTER = 1e-3
_MIN_STD = 1e-3
_NEIGHBOR_COUNT = 5
_SEED = 0


class KernelEmbedding(NamedTuple):
    points: Features
    """A row for each image. The dot product of two rows is their similarity, from 0 to 1."""
    neighbor_distances: FloatArray
    """Each image's mean distance to the nearest other landmarks."""


def iterate_chunks(row_count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK_ROWS) for start in range(0, row_count, _CHUNK_ROWS))


def embed_features(features: Features) -> KernelEmbedding:
    """It needs at least two rows."""
    landmark_indices = np.random.default_rng(_SEED).permutation(len(features))[:_MAX_LANDMARK_COUNT]
    landmarks = features[landmark_indices].astype(np.float32)
    mean = landmarks.mean(0)
    scale = landmarks.std(0).clip(_MIN_STD) * math.sqrt(features.shape[1])
    landmarks = (landmarks - mean) / scale

    def compute_squared_distances(rows: FloatArray) -> FloatArray:
        norms = np.square(rows).sum(1)[:, None] + np.square(landmarks).sum(1)
        distances: FloatArray = (norms - 2 * rows @ landmarks.T).clip(0)
        return distances

    gram = np.exp(-_KERNEL_GAMMA * compute_squared_distances(landmarks), dtype=np.float64)
    factor = cholesky(gram + _JITTER * np.eye(len(gram)), lower=True).astype(np.float32)

    points = np.empty((len(features), len(landmarks)), np.float16)
    neighbor_distances = np.empty(len(features), np.float32)
    neighbor_count = min(_NEIGHBOR_COUNT, len(landmarks) - 1)
    for rows in iterate_chunks(len(features)):
        distances = compute_squared_distances((features[rows] - mean) / scale)
        points[rows] = solve_triangular(factor, np.exp(-_KERNEL_GAMMA * distances).T, lower=True).T
        distances[np.arange(len(features))[rows, None] == landmark_indices] = np.inf
        nearest = np.partition(distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
        neighbor_distances[rows] = np.sqrt(nearest).mean(1)
    return KernelEmbedding(points, neighbor_distances)

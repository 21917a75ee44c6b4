"""Finding near-duplicate images: copies that were resized, recompressed or saved in another format.

Two images are near-duplicates if their thumbnails are close, and also far closer to each other
than to their other neighbors. The second test is for datasets whose images all look alike.

SciPy is imported where it is used, because the base install lacks it.
"""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray

Indices = NDArray[np.int_]

_THUMBNAIL_SIDE = 12
# Distances are the root mean square of the thumbnails' differences, in levels of 0 to 255.
_MAX_DISTANCE = 6
_MAX_DISTANCE_RATIO = 1 / 3
_MAX_NEIGHBOR_COUNT = 16
# The search runs on principal components, in which no distance is larger than the true one.
_COMPONENT_COUNT = 12
_PCA_SAMPLE_COUNT = 2048
_CHUNK_ROWS = 1024


def create_thumbnails(images: Iterable[ImageArray]) -> ImageArray:
    """One flat row for each image."""
    return np.array(list(map(_create_thumbnail, images)))


def group_near_duplicates(thumbnails: ImageArray) -> Indices:
    """A group number for each row, which near-duplicates share, directly or through others."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    distinct_thumbnails, inverse = np.unique(_view_rows(thumbnails), return_inverse=True)
    rows = distinct_thumbnails.view(np.uint8).reshape(len(distinct_thumbnails), -1)
    sources, targets = find_near_duplicates(rows, rows, is_self_join=True)
    weights = np.ones(len(sources))
    adjacency = sparse.coo_array((weights, (sources, targets)), shape=(len(rows), len(rows)))
    groups: Indices = connected_components(adjacency, directed=False)[1]
    return groups[inverse]


def find_near_duplicates(
    queries: ImageArray, references: ImageArray, *, is_self_join: bool = False
) -> tuple[Indices, Indices]:
    """The pairs of near-duplicates, as indices of `queries` and of `references`."""
    from scipy.spatial import KDTree

    axes = _compute_principal_axes(references)
    reference_points = _project_thumbnails(references, axes)
    query_points = reference_points if is_self_join else _project_thumbnails(queries, axes)
    tree = KDTree(reference_points)

    # Most images have no neighbor within the limit, which a bounded search finds out quickly.
    rank = 2 if is_self_join else 1
    nearest = tree.query(query_points, [rank], distance_upper_bound=_MAX_DISTANCE, workers=-1)[0]
    candidates = np.flatnonzero(np.isfinite(nearest[:, 0]))
    neighbor_count = min(len(references) // 2 + 2, _MAX_NEIGHBOR_COUNT, len(references))
    pairs = [np.empty((2, 0), int)]
    for start in range(0, len(candidates), _CHUNK_ROWS):
        rows = candidates[start : start + _CHUNK_ROWS]
        neighbors = tree.query(query_points[rows], range(1, neighbor_count + 1), workers=-1)[1]
        differences = references[neighbors].astype(np.float32) - queries[rows, None]
        distances = np.sqrt(np.square(differences).mean(2))
        typical_distances = np.quantile(distances, 0.5, axis=1, method="higher", keepdims=True)
        limits = np.minimum(_MAX_DISTANCE_RATIO * typical_distances, _MAX_DISTANCE)
        row_indices, neighbor_indices = np.nonzero(distances <= limits)
        pairs.append(np.stack([rows[row_indices], neighbors[row_indices, neighbor_indices]]))
    query_indices, reference_indices = np.concatenate(pairs, axis=1)
    return query_indices, reference_indices


def _create_thumbnail(image: ImageArray) -> ImageArray:
    """Color at half the resolution of brightness, since JPEG keeps little more of it."""
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    thumbnail = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    if thumbnail.ndim == 3:
        planes = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2YCrCb)
        chroma = cv2.resize(planes[..., 1:], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        thumbnail = np.concatenate([planes[..., 0].ravel(), chroma.ravel()])
    return np.asarray(thumbnail, np.uint8).ravel()


def _compute_principal_axes(thumbnails: ImageArray) -> NDArray[np.float32]:
    """Scaled so that a Euclidean distance along them is a root mean square."""
    step = max(len(thumbnails) // _PCA_SAMPLE_COUNT, 1)
    sample = thumbnails[::step].astype(np.float32)
    sample -= sample.mean(0)
    _, eigenvectors = np.linalg.eigh(sample.T @ sample)
    axes: NDArray[np.float32] = eigenvectors[:, -_COMPONENT_COUNT:]
    axes /= np.sqrt(thumbnails.shape[1])
    return axes


def _project_thumbnails(thumbnails: ImageArray, axes: NDArray[np.float32]) -> NDArray[np.float32]:
    chunks = range(0, len(thumbnails), _CHUNK_ROWS)
    return np.concatenate([thumbnails[start : start + _CHUNK_ROWS] @ axes for start in chunks])


def _view_rows(thumbnails: ImageArray) -> NDArray[np.void]:
    """Each row as one value, which sorts far faster than `np.unique(axis=0)`."""
    return np.ascontiguousarray(thumbnails).view(f"V{thumbnails.shape[1]}").ravel()

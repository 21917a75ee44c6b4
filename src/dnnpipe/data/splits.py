"""Creating stratified splits and folds that keep duplicates and groups together."""

import hashlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from itertools import cycle

from dnnpipe.data.sample import Sample, Split
from dnnpipe.utils.logging import logger, suppress_logs

DEFAULT_VALIDATION_FRACTION = 0.1
NO_FOLD = -1
_TEST_FRACTION = 0.1
# In a multi-label dataset, labels with fewer images share one stratum: to hold out one image of
# each would take a large fraction of the dataset.
_MIN_STRATUM_SIZE = 10
_SHARED_STRATUM = ""
# A class of more near-duplicates than this shows a scene, and is not just a copied image.
_MAX_COPY_COUNT = 2

_Cluster = list[int]
"""The indices of samples that must be in one split, in ascending order."""


def create_validation_split(
    samples: Sequence[Sample],
    duplicate_keys: Sequence[Hashable],
    with_test: bool,
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
    trained_names: Container[str] = (),
    near_duplicate_keys: Sequence[Hashable] = (),
) -> dict[Split, list[int]]:
    """The indices of each split that has any.

    The choice follows from the samples' names, so runs with other seeds, sizes or models are
    measured on the same images.

    Args:
        samples: Those of one `group` stay in one split.
        duplicate_keys: A key for each sample, which exact duplicates share. They stay in one split.
        with_test: Whether to hold out a tenth of each class as a test split.
        validation_fraction: The fraction of each class to hold out for validation.
        trained_names: The samples that the network was trained on, which are never held out.
        near_duplicate_keys: Likewise, for near-duplicates.
    """
    class_sizes = Counter(sample.label for sample in samples)
    near_duplicate_keys = _ungroup_single_scene_classes(samples, near_duplicate_keys)
    clusters = _find_holdout_clusters(samples, duplicate_keys, near_duplicate_keys)

    splits: dict[Split, list[int]] = {"train": [], "validation": [], "test": []}
    train_sizes = class_sizes.copy()
    for stratum in _stratify_clusters(clusters, samples, class_sizes):
        stratum.sort(key=lambda cluster: _hash_name(samples[cluster[0]].name))
        candidates = [
            cluster
            for cluster in stratum
            if not any(samples[index].name in trained_names for index in cluster)
        ]
        validation_count = min(max(round(len(stratum) * validation_fraction), 1), len(stratum) - 1)
        test_count = round(len(stratum) * _TEST_FRACTION) if with_test else 0
        holdout_count = validation_count + test_count
        if len(candidates) < holdout_count:
            validation_count = math.ceil(len(candidates) * validation_count / holdout_count)
        for rank, cluster in enumerate(candidates[: validation_count + test_count]):
            if _try_holding_out(cluster, samples, train_sizes):
                splits["validation" if rank < validation_count else "test"] += cluster

    holdout_indices = {*splits["validation"], *splits["test"]}
    splits["train"] = [index for index in range(len(samples)) if index not in holdout_indices]
    return {split: sorted(indices) for split, indices in splits.items() if indices}


def assign_folds(
    samples: Sequence[Sample],
    duplicate_keys: Sequence[Hashable],
    near_duplicate_keys: Sequence[Hashable],
    fold_count: int,
) -> list[int]:
    """Each sample's fold for cross-validation, or `NO_FOLD` if it cannot be held out.

    The folds are stratified and grouped as `create_validation_split` does it.
    """
    with suppress_logs():  # Creating the splits has logged the warning.
        near_duplicate_keys = _ungroup_single_scene_classes(samples, near_duplicate_keys)
    class_sizes = Counter(sample.label for sample in samples)
    clusters = _find_holdout_clusters(samples, duplicate_keys, near_duplicate_keys)
    folds = [NO_FOLD] * len(samples)
    train_sizes = [class_sizes.copy() for _ in range(fold_count)]
    for stratum in _stratify_clusters(clusters, samples, class_sizes):
        # Every stratum starts at fold 0. A fold that had only some classes would have the others
        # overrepresented in its training samples, and would be misclassified as those.
        for cluster, fold in zip(stratum, cycle(range(fold_count))):
            if _try_holding_out(cluster, samples, train_sizes[fold]):
                for index in cluster:
                    folds[index] = fold
    return folds


def _try_holding_out(
    cluster: _Cluster, samples: Sequence[Sample], train_sizes: Counter[str]
) -> bool:
    """Subtract the cluster from `train_sizes`, unless a class would have no training image left."""
    label_counts = Counter(samples[index].label for index in cluster)
    if any(train_sizes[label] <= count for label, count in label_counts.items()):
        return False
    train_sizes.subtract(label_counts)
    return True


def _find_holdout_clusters(
    samples: Sequence[Sample],
    duplicate_keys: Sequence[Hashable],
    near_duplicate_keys: Sequence[Hashable],
) -> list[_Cluster]:
    """An image whose copies have different labels could measure nothing, so it is left out."""
    clusters = _find_clusters(samples, duplicate_keys, near_duplicate_keys)
    return [cluster for cluster in clusters if not _has_conflict(cluster, samples, duplicate_keys)]


def _ungroup_single_scene_classes(
    samples: Sequence[Sample], near_duplicate_keys: Sequence[Hashable]
) -> list[Hashable]:
    """Separate the frames of a video that is a whole class, which could not be held out at all."""
    labels = [sample.label for sample in samples]
    class_sizes = Counter(labels)
    scene_keys = set()
    for (key, label), count in Counter(zip(near_duplicate_keys, labels, strict=False)).items():
        if count == class_sizes[label] and count > _MAX_COPY_COUNT:
            scene_keys.add(key)
            logger.warning(
                f"all {count} images of '{label}' show one scene, so those held out resemble "
                f"the rest, which inflates the accuracy. Add images from other recordings"
            )
    return [
        (key, index if key in scene_keys else None) for index, key in enumerate(near_duplicate_keys)
    ]


def _find_clusters(
    samples: Sequence[Sample],
    duplicate_keys: Sequence[Hashable],
    near_duplicate_keys: Sequence[Hashable],
) -> list[_Cluster]:
    """The connected components of the samples that share a key or a group."""
    from scipy.cluster.hierarchy import DisjointSet  # The base install has no SciPy.

    clusters = DisjointSet(range(len(samples)))
    group_keys = [sample.group or index for index, sample in enumerate(samples)]
    for keys in (duplicate_keys, near_duplicate_keys, group_keys):
        first_indices: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            first_index = first_indices.setdefault(key, index)
            if first_index != index:
                clusters.merge(index, first_index)
    return sorted(map(sorted, clusters.subsets()))


def _has_conflict(
    cluster: _Cluster, samples: Sequence[Sample], duplicate_keys: Sequence[Hashable]
) -> bool:
    labeled_keys = {(duplicate_keys[index], samples[index].classes) for index in cluster}
    return len(labeled_keys) > len({key for key, _ in labeled_keys})


def _stratify_clusters(
    clusters: Sequence[_Cluster], samples: Sequence[Sample], class_sizes: Counter[str]
) -> list[list[_Cluster]]:
    """Group the clusters by their rarest label."""
    strata: dict[str, list[_Cluster]] = defaultdict(list)
    for cluster in clusters:
        labels = (samples[index].label for index in cluster)
        class_size, rarest_label = min((class_sizes[label], label) for label in labels)
        is_multi_label = samples[cluster[0]].labels is not None
        is_shared = is_multi_label and class_size < _MIN_STRATUM_SIZE
        strata[_SHARED_STRATUM if is_shared else rarest_label].append(cluster)
    return list(strata.values())


def _hash_name(name: str) -> bytes:
    return hashlib.sha256(os.fsencode(name)).digest()

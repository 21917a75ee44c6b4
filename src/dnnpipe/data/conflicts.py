"""Finding leakage between splits, and copies whose labels differ. `train` and `audit` use it."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from dnnpipe.data.sample import Sample, Split


class Conflicts(NamedTuple):
    """Each case is the indices of the samples that are involved."""

    leaked_images: list[list[int]]
    """Near-duplicates that are in several splits."""
    conflicting_labels: list[list[int]]
    """Exact copies that have several labels."""
    leaked_groups: list[list[int]]
    """The samples of a group that is in several splits."""


def find_conflicts(
    samples: Sequence[Sample],
    duplicate_keys: Sequence[Hashable],
    duplicate_groups: Sequence[int],
    split_by_index: Mapping[int, Split],
) -> Conflicts:
    """Among the samples in `split_by_index`.

    Args:
        samples: The samples of every split.
        duplicate_keys: A key for each sample, which exact duplicates share.
        duplicate_groups: A number for each sample, which near-duplicates share.
        split_by_index: The split of each sample.
    """
    classes_by_index = {index: samples[index].classes for index in split_by_index}
    group_cases = _find_mixed_keys([sample.group for sample in samples], split_by_index)
    return Conflicts(
        leaked_images=_find_mixed_keys(duplicate_groups, split_by_index),
        conflicting_labels=_find_mixed_keys(duplicate_keys, classes_by_index),
        leaked_groups=[indices for indices in group_cases if samples[indices[0]].group],
    )


def _find_mixed_keys(
    keys: Sequence[Hashable], value_by_index: Mapping[int, Hashable]
) -> list[list[int]]:
    """The indices of each key whose samples do not all have the same value."""
    indices_by_key = defaultdict(list)
    for index in value_by_index:
        indices_by_key[keys[index]].append(index)
    return [
        indices
        for indices in indices_by_key.values()
        if len(indices) > 1 and len({value_by_index[index] for index in indices}) > 1
    ]

"""Logging a dataset's class counts, data leakage and label conflicts before training."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from dnnpipe.data.conflicts import find_conflicts
from dnnpipe.data.sample import Sample, Split
from dnnpipe.utils.logging import logger

_MAX_LISTED_CLASSES = 100
_MAX_LISTED_CASES = 50
_MAX_SAMPLES_PER_CASE = 4
_MAX_BALANCED_RATIO = 2
_COLUMN_WIDTH = 12

SplitIndices = Mapping[Split, Sequence[int]]


def log_dataset_summary(
    samples: Sequence[Sample],
    duplicate_keys: Sequence[Hashable],
    duplicate_groups: Sequence[int],
    split_indices: SplitIndices,
    labels: Sequence[str],
) -> None:
    """Log the size of each class, and warn of leakage between splits and of conflicting labels.

    Args:
        samples: The samples of every split.
        duplicate_keys: A key for each sample, which exact duplicates share.
        duplicate_groups: A number for each sample, which near-duplicates share.
        split_indices: The indices of each split's samples.
        labels: The class names.
    """
    _log_class_counts(samples, split_indices, labels)
    split_by_index = {index: split for split, indices in split_indices.items() for index in indices}
    label_by_index = {index: "; ".join(samples[index].classes) for index in split_by_index}

    conflicts = find_conflicts(samples, duplicate_keys, duplicate_groups, split_by_index)
    _log_cases(
        "image(s) are in more than one split, which inflates the accuracy",
        [_format_case(indices, samples, split_by_index) for indices in conflicts.leaked_images],
    )
    _log_cases(
        "image(s) have conflicting labels",
        [
            _format_case(indices, samples, label_by_index)
            for indices in conflicts.conflicting_labels
        ],
    )
    _log_cases(
        "group(s) are in more than one split, which inflates the accuracy",
        [
            f"{samples[indices[0]].group}: {_format_case(indices, samples, split_by_index)}"
            for indices in conflicts.leaked_groups
        ],
    )


def _log_class_counts(
    samples: Sequence[Sample], split_indices: SplitIndices, labels: Sequence[str]
) -> None:
    counts_by_split = {
        split: Counter(label for index in indices for label in samples[index].classes)
        for split, indices in split_indices.items()
    }
    totals = ", ".join(f"{len(indices)} {split}" for split, indices in split_indices.items())
    logger.info(f"data: {len(labels)} classes; {totals}")

    ranking = counts_by_split["train"].most_common()
    listed_labels = labels
    if len(labels) > _MAX_LISTED_CLASSES:
        listed_labels = [label for label, _ in ranking[-_MAX_LISTED_CLASSES:]]
    _log_row(counts_by_split, "class")
    for label in listed_labels:
        _log_row((counts[label] for counts in counts_by_split.values()), label)
    if len(listed_labels) < len(labels):
        logger.info(f"those are the {len(listed_labels)} rarest of the {len(labels)} classes")

    largest_class, max_count = ranking[0]
    smallest_class, min_count = ranking[-1]
    if max_count > _MAX_BALANCED_RATIO * min_count:
        logger.info(
            f"the classes are uneven: '{largest_class}' has {max_count} training images, "
            f"and '{smallest_class}' has {min_count}"
        )


def _log_row(cells: Iterable[object], label: str) -> None:
    logger.info("".join(f"{cell:>{_COLUMN_WIDTH}}" for cell in cells) + f"  {label}")


def _format_case(
    indices: list[int], samples: Sequence[Sample], value_by_index: Mapping[int, str]
) -> str:
    """The first sample with each value, so that the length limit never hides the conflict."""
    first_indices: dict[str, int] = {}
    for index in indices:
        first_indices.setdefault(value_by_index[index], index)
    examples = [f"{samples[index].name} ({value})" for value, index in first_indices.items()]
    return ", ".join(examples[:_MAX_SAMPLES_PER_CASE])


def _log_cases(problem: str, cases: list[str]) -> None:
    if cases:
        logger.warning(f"{len(cases)} {problem}:")
    for case in cases[:_MAX_LISTED_CASES]:
        logger.warning(f"  {case}")
    if len(cases) > _MAX_LISTED_CASES:
        logger.warning(f"  and {len(cases) - _MAX_LISTED_CASES} more")

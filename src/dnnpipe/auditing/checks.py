"""From a scanned dataset to its issues."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dnnpipe.auditing.kernel import KernelEmbedding, embed_features
from dnnpipe.auditing.labels import score_labels
from dnnpipe.auditing.quality import find_defects
from dnnpipe.auditing.result import DESCRIPTIONS, AuditIssue, IssueKind
from dnnpipe.auditing.scan import ScannedDataset
from dnnpipe.data.conflicts import find_conflicts
from dnnpipe.metrics.statistics import IntArray
from dnnpipe.utils.logging import logger

_MIN_ERROR_PROBABILITY = 0.05
# Without the image in question, a smaller class has too few to be recognized.
_MIN_CLASS_SIZE = 3
# In robust standard deviations of the distances to the nearest neighbors.
_MIN_OUTLIER_Z_SCORE = 4
_MIN_OUTLIER_RATIO = 1.25
_MAD_TO_STD = 1.4826
_NEAR_DUPLICATE_SCORE = 0.9
_SAME_GROUP_SCORE = 0.5
_SCORE_DIGITS = 6


class _Finding(NamedTuple):
    sample_index: int
    kind: IssueKind
    score: float
    suggested_label: str | None = None
    other_index: int | None = None


def find_issues(dataset: ScannedDataset) -> list[AuditIssue]:
    samples = dataset.samples
    defects = find_defects(dataset.qualities, [sample.label for sample in samples])
    findings = [_Finding(*defect) for defect in defects]
    defective_indices = {finding.sample_index for finding in findings}

    # Copies would vouch for each other, so one stands for all that have its label.
    keys = list(zip(dataset.duplicate_groups, (each.classes for each in samples), strict=True))
    representatives, positions = np.unique(_find_first_indices(keys), return_inverse=True)
    suggestions: dict[int, str] = {}
    if len(representatives) > 1:
        embedding = embed_features(dataset.features[representatives])
        outliers = _find_outliers(embedding, positions)
        findings += [each for each in outliers if each.sample_index not in defective_indices]
        if samples[0].labels is not None:
            logger.warning("the labels of a multi-label dataset are not checked, only its images")
        else:
            labels = [samples[index].label for index in representatives]
            label_findings, suggestions = _check_labels(embedding, labels, positions)
            findings += label_findings
    findings += _find_copies(dataset, suggestions)

    kinds = list(DESCRIPTIONS)
    findings.sort(key=lambda finding: (kinds.index(finding.kind), -finding.score))
    return [
        AuditIssue(
            samples[index].display_name,
            kind,
            round(score, _SCORE_DIGITS),
            "; ".join(samples[index].classes),
            suggested_label,
            dataset.splits[index],
            None if other_index is None else samples[other_index].display_name,
        )
        for index, kind, score, suggested_label, other_index in findings
    ]


def _find_first_indices(keys: Sequence[Hashable]) -> list[int]:
    first_indices: dict[Hashable, int] = {}
    return [first_indices.setdefault(key, index) for index, key in enumerate(keys)]


def _find_outliers(embedding: KernelEmbedding, positions: IntArray) -> Iterator[_Finding]:
    distances = embedding.neighbor_distances
    median = float(np.median(distances))
    spread = _MAD_TO_STD * float(np.median(abs(distances - median)))
    limit = max(median + _MIN_OUTLIER_Z_SCORE * spread, _MIN_OUTLIER_RATIO * median)
    for index, distance in enumerate(distances[positions].tolist()):
        if distance > limit:
            yield _Finding(index, "outlier", 1 - median / distance)


def _check_labels(
    embedding: KernelEmbedding, labels: list[str], positions: IntArray
) -> tuple[list[_Finding], dict[int, str]]:
    """The doubtful labels, and the likeliest class of every sample."""
    class_sizes = Counter(labels)
    if len(class_sizes) < 2:
        logger.warning("there is only one class, so no label can be checked")
        return [], {}
    if small_count := sum(size < _MIN_CLASS_SIZE for size in class_sizes.values()):
        logger.warning(
            f"the labels of {small_count} class(es) are not checked, as they have fewer than "
            f"{_MIN_CLASS_SIZE} different images"
        )
    class_names = list(class_sizes)
    index_by_name = {name: index for index, name in enumerate(class_names)}
    targets = np.array([index_by_name[label] for label in labels])
    probabilities, error_probabilities = score_labels(embedding.points, targets, len(class_names))
    best_classes = probabilities.argmax(1)
    probabilities[np.arange(len(targets)), targets] = -1
    best_other_classes = probabilities.argmax(1)
    findings = [
        _Finding(
            index, "label", float(error_probabilities[row]), class_names[best_other_classes[row]]
        )
        for index, row in enumerate(positions.tolist())
        if error_probabilities[row] >= _MIN_ERROR_PROBABILITY
        and class_sizes[labels[row]] >= _MIN_CLASS_SIZE
    ]
    return findings, {index: class_names[best_classes[row]] for index, row in enumerate(positions)}


def _find_copies(dataset: ScannedDataset, suggestions: dict[int, str]) -> Iterator[_Finding]:
    samples, splits, digests = dataset.samples, dataset.splits, dataset.pixel_digests
    conflicts = find_conflicts(samples, digests, dataset.duplicate_groups, dict(enumerate(splits)))

    def get_similarity(first: int, second: int) -> float:
        return 1.0 if digests[first] == digests[second] else _NEAR_DUPLICATE_SCORE

    reported_indices = set()
    for case in conflicts.conflicting_labels:
        for index, other in _pair_differing(case, [samples[index].classes for index in case]):
            reported_indices.add(index)
            yield _Finding(index, "conflict", 1.0, suggestions.get(index), other)

    leaks: dict[int, _Finding] = {}
    for cases, is_group in ((conflicts.leaked_images, False), (conflicts.leaked_groups, True)):
        for case in cases:
            for index, other in _pair_differing(case, [splits[index] for index in case]):
                if splits[index] != "train":  # It is the held-out image whose score is inflated.
                    score = _SAME_GROUP_SCORE if is_group else get_similarity(index, other)
                    leaks.setdefault(index, _Finding(index, "leak", score, other_index=other))
    yield from leaks.values()

    keys = list(zip(dataset.duplicate_groups, splits, strict=True))
    for index, first in enumerate(_find_first_indices(keys)):
        if index != first and index not in reported_indices:
            yield _Finding(index, "duplicate", get_similarity(index, first), other_index=first)


def _pair_differing(indices: list[int], values: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Each of `indices`, with one whose value differs from its own."""
    other_position = next(position for position, value in enumerate(values) if value != values[0])
    for index, value in zip(indices, values, strict=True):
        yield index, indices[other_position if value == values[0] else 0]

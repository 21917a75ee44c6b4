"""The offline page on which a user keeps, relabels or drops the images that an audit lists."""

import os
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from dnnpipe.auditing.collected import RankedCollection
from dnnpipe.auditing.result import DESCRIPTIONS, AuditIssue, AuditResult
from dnnpipe.data.discovery import get_natural_sort_key
from dnnpipe.data.sample import Sample, Splits
from dnnpipe.reporting.rendering import render_html
from dnnpipe.reporting.thumbnails import LARGE_SIDE, encode_source
from dnnpipe.utils.cache import get_cache_directory
from dnnpipe.utils.logging import escape_unprintable
from dnnpipe.utils.parallel import get_core_count, map_in_order

_MAX_ITEM_COUNT = 2000


class _Row(NamedTuple):
    """A row of the label table, as review.js receives it."""

    path: str
    labels: tuple[str, ...] | None
    """None for a collected image."""
    split: str
    group: str


class _RowFinder:
    """One file may be on several rows, with other labels or in other splits."""

    def __init__(self, samples: list[Sample], rows: list[_Row]):
        self._rows = rows
        self._indices_by_source = defaultdict(list)
        for index, sample in enumerate(samples):
            self._indices_by_source[sample.display_name].append(index)

    def find_rows(self, issue: AuditIssue) -> tuple[int, int | None]:
        """The indices of the issue's image, and of its other image."""

        def count_matches(index: int) -> int:
            row = self._rows[index]
            return ("; ".join(row.labels or ()) == issue.label) + (row.split == issue.split)

        index = max(self._indices_by_source[issue.source], key=count_matches)
        other_indices = self._indices_by_source[issue.other_source or ""]
        return index, next((other for other in other_indices if other != index), None)


def render_review_page(
    dataset_path: Path,
    result: AuditResult,
    splits: Splits,
    collection: RankedCollection,
    bit_depth: int | None,
) -> bytes:
    samples = [sample for split in splits for sample in splits[split]] + collection.samples
    rows = _create_rows(splits, collection)
    row_finder = _RowFinder(samples, rows)
    issues_by_row: dict[int, list[dict[str, Any]]] = defaultdict(list)
    rows_by_kind = defaultdict(list)
    for issue in result.issues:
        row_index, other_index = row_finder.find_rows(issue)
        rows_by_kind[issue.kind].append(row_index)
        issues_by_row[row_index].append(
            {
                "kind": issue.kind,
                "score": issue.score,
                "suggestion": _get_suggested_labels(issue, collection),
                "otherRow": other_index,
            }
        )
    # If there are too many, each kind gets its turn.
    ranked_rows = (row for turn in zip_longest(*rows_by_kind.values()) for row in turn)
    selected_rows = set(
        [row for row in dict.fromkeys(ranked_rows) if row is not None][:_MAX_ITEM_COUNT]
    )
    items = [
        {"row": index, "name": escape_unprintable(samples[index].name), "issues": issues}
        for index, issues in issues_by_row.items()
        if index in selected_rows
    ]

    other_rows = {issue["otherRow"] for index in selected_rows for issue in issues_by_row[index]}
    image_rows = sorted(selected_rows | other_rows - {None})
    jpegs = map_in_order(
        lambda index: encode_source(samples[index].source, bit_depth, LARGE_SIDE),
        image_rows,
        get_core_count(),
    )
    class_names = {name for row in rows for name in row.labels or ()} | set(collection.class_names)
    is_multi_label = bool(collection.predicted_labels) or any(
        sample.labels is not None for sample in samples
    )
    return render_html(
        "review.html",
        title=escape_unprintable(f"Review of {dataset_path.name}"),
        summary=result.summary,
        unlisted_count=len(issues_by_row) - len(items),
        table_problem=_describe_table_problem(samples),
        script_data={
            "classNames": sorted(class_names, key=get_natural_sort_key),
            "isMultiLabel": is_multi_label,
            # A run may depend on the labels.csv of an earlier review.
            "tableName": "more-labels.csv" if collection.samples else "labels.csv",
            "descriptions": DESCRIPTIONS,
            "rows": rows,
            "items": items,
            "images": dict(zip(image_rows, jpegs, strict=True)),
        },
    )


def _get_suggested_labels(
    issue: AuditIssue, collection: RankedCollection
) -> tuple[str, ...] | None:
    if issue.suggested_label is None:
        return None
    return collection.predicted_labels.get(issue.source, (issue.suggested_label,))


def _create_rows(splits: Splits, collection: RankedCollection) -> list[_Row]:
    """Paths are absolute, because a browser saves the table in a directory of its own choice."""
    # A group's name could be a spreadsheet formula, and only its identity matters.
    group_numbers: dict[str, int] = {}

    def create_row(sample: Sample, labels: tuple[str, ...] | None, split: str) -> _Row:
        path = str(sample.source.absolute()) if isinstance(sample.source, Path) else sample.name
        group = sample.group and f"g{group_numbers.setdefault(sample.group, len(group_numbers))}"
        return _Row(path, labels, "" if split == "all" else split, group)

    collection_split = "train" if splits and "all" not in splits else "all"
    return [
        *(
            create_row(sample, sample.classes, split)
            for split in splits
            for sample in splits[split]
        ),
        *(create_row(sample, None, collection_split) for sample in collection.samples),
    ]


def _describe_table_problem(samples: list[Sample]) -> str:
    """Why no label table can name these images, or else empty."""
    cache_directory = get_cache_directory("datasets")
    for sample in samples:
        path = sample.source
        if sample.archive or not isinstance(path, Path) or path.is_relative_to(cache_directory):
            return "the images are inside an archive, an array or a Python object"
        if os.fsencode(path).decode(errors="ignore") != str(path):
            return f"the name of {escape_unprintable(str(path))} is not UTF-8"
    return ""

"""Selecting the cells and images that a report shows, so that its size has a fixed limit."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.metrics.records import Cell, MultiLabelRecords, PredictionRecords, Verdict
from dnnpipe.reporting.thumbnails import LARGE_SIDE, SMALL_SIDE, load_thumbnail
from dnnpipe.utils.parallel import get_core_count, map_in_order

_MAX_MATRIX_CLASSES = 24
_MAX_ERROR_COLUMNS_PER_CLASS = 3
_MAX_TOP_ERRORS = 32
_MAX_RECORDS_PER_CELL = 60
_MAX_LISTED_RECORDS = 10_000
_MAX_THUMBNAIL_COUNT = 1500
_MAX_THUMBNAIL_BYTES = 2_400_000
# Each cell of the matrix gets this many thumbnails before a cell outside it gets any.
_PRIORITY_THUMBNAILS_PER_CELL = 6


@dataclass(frozen=True)
class Gallery:
    """A selection from `PredictionRecords`. Records are given by index, most confident first.

    Attributes:
        rows: The rows of the confusion matrix that are shown.
        columns: The columns that are shown.
        cell_counts: The number of records in each cell, shown or not.
        error_counts: The same, for only the cells that are errors.
        error_columns: For each row that has errors, the columns of its most frequent ones.
        top_errors: The most confident incorrect records.
        cell_records: The records that are listed when a cell is clicked.
    """

    rows: list[int]
    columns: list[int]
    cell_counts: Counter[Cell]
    error_counts: Counter[Cell]
    error_columns: dict[int, list[int]]
    top_errors: list[int]
    cell_records: dict[Cell, list[int]]

    @classmethod
    def from_records(cls, records: PredictionRecords) -> "Gallery":
        cell_counts = records.count_per_cell()
        error_counts = records.count_errors_per_cell()
        error_cells = [cell for cell, _ in error_counts.most_common()]
        rows, columns = _select_matrix(records, [*error_cells, *cell_counts])
        error_columns = _select_error_columns(error_cells)

        # In order of priority: the matrix's cells, largest error first, then the class table's.
        clickable_cells = [
            (row, column) for row in rows for column in columns if (row, column) in cell_counts
        ]
        clickable_cells.sort(key=lambda cell: -error_counts[cell])
        clickable_cells += [(row, column) for row in error_columns for column in error_columns[row]]

        ranked_records = np.argsort(-records.confidences, kind="stable")
        ranked_errors = ranked_records[~records.is_correct[ranked_records]]
        return cls(
            rows=rows,
            columns=columns,
            cell_counts=cell_counts,
            error_counts=error_counts,
            error_columns=error_columns,
            top_errors=ranked_errors[:_MAX_TOP_ERRORS].tolist(),
            cell_records=_select_cell_records(records, ranked_records.tolist(), clickable_cells),
        )

    def encode_thumbnails(
        self, records: PredictionRecords, load_image: Callable[[int], ImageArray]
    ) -> dict[int, str]:
        """Base64 JPEGs by sample index, in order of priority, until the size limit is reached."""

        large_indices = set(records.sample_indices[self.top_errors].tolist())

        def encode_sample(sample_index: int) -> str:
            side = LARGE_SIDE if sample_index in large_indices else SMALL_SIDE
            return load_thumbnail(partial(load_image, sample_index), side)

        ranked_samples = records.sample_indices[self._rank_for_thumbnails()].tolist()
        sample_indices = list(dict.fromkeys(ranked_samples))[:_MAX_THUMBNAIL_COUNT]
        jpegs = map_in_order(encode_sample, sample_indices, get_core_count())
        thumbnails = {}
        byte_count = 0
        for sample_index, jpeg in zip(sample_indices, jpegs, strict=True):
            thumbnails[sample_index] = jpeg
            byte_count += 0 if sample_index in large_indices else len(jpeg)
            if byte_count > _MAX_THUMBNAIL_BYTES:
                break
        return thumbnails

    def _rank_for_thumbnails(self) -> list[int]:
        """The top errors, then one record from each cell in turn. A record may occur twice."""
        inside_matrix = []
        outside_matrix = []
        for (row, column), indices in self.cell_records.items():
            if row in self.rows and column in self.columns:
                inside_matrix.append(indices)
            else:
                outside_matrix.append(indices)
        return [
            *self.top_errors,
            *_interleave_lists(each[:_PRIORITY_THUMBNAILS_PER_CELL] for each in inside_matrix),
            *_interleave_lists([*inside_matrix, *outside_matrix]),
        ]


def _select_matrix(
    records: PredictionRecords, ranked_cells: list[Cell]
) -> tuple[list[int], list[int]]:
    """The rows and columns of the classes that occur first in `ranked_cells`."""

    def select_classes(ranked_classes: Iterable[int]) -> list[int]:
        return sorted(list(dict.fromkeys(ranked_classes))[:_MAX_MATRIX_CLASSES])

    if isinstance(records, MultiLabelRecords):
        rows = select_classes(row for row, _ in ranked_cells)
        return rows, [verdict.value for verdict in Verdict]
    rows = select_classes(class_index for cell in ranked_cells for class_index in cell)
    return rows, [row for row in rows if row < records.model_class_count]


def _select_error_columns(ranked_error_cells: list[Cell]) -> dict[int, list[int]]:
    error_columns: dict[int, list[int]] = {}
    for row, column in ranked_error_cells:
        columns = error_columns.setdefault(row, [])
        if len(columns) < _MAX_ERROR_COLUMNS_PER_CLASS:
            columns.append(column)
    return error_columns


def _select_cell_records(
    records: PredictionRecords, ranked_records: list[int], cells: list[Cell]
) -> dict[Cell, list[int]]:
    """The first records of each of `cells`. The limit on their total is shared equally."""
    record_cells = records.list_cells()
    cell_records: dict[Cell, list[int]] = {cell: [] for cell in cells}
    for index in ranked_records:
        indices = cell_records.get(record_cells[index])
        if indices is not None and len(indices) < _MAX_RECORDS_PER_CELL:
            indices.append(index)
    listed_records = set(_interleave_lists(cell_records.values())[:_MAX_LISTED_RECORDS])
    return {
        cell: [index for index in indices if index in listed_records]
        for cell, indices in cell_records.items()
    }


def _interleave_lists(lists: Iterable[list[int]]) -> list[int]:
    """The first item of each list, then the second of each, and so on."""
    return [item for items in zip_longest(*lists) for item in items if item is not None]

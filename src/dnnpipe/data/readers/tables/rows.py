"""Reading the rows of one label table, as a tool exports it or a person types it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dnnpipe.data.formats import IMAGE_SUFFIX
from dnnpipe.data.readers.arrays import CLASS_NAMES_FILE, resolve_class_names
from dnnpipe.data.readers.roles import ColumnNames
from dnnpipe.data.readers.tables.columns import (
    BOOLEAN_VALUES,
    Column,
    find_group_column,
    find_split_columns,
    normalize_column_name,
)
from dnnpipe.data.readers.tables.discovery import read_header_keys
from dnnpipe.data.readers.tables.formats.registry import read_grids
from dnnpipe.data.readers.tables.grid import Grid, Record, format_cell, get_cell
from dnnpipe.data.readers.tables.labels import parse_json_labels
from dnnpipe.data.readers.tables.layout import Layout, create_no_header_error, find_layout
from dnnpipe.errors import DatasetError
from dnnpipe.utils.logging import logger

_LABEL_FILE_NAME = re.compile(
    r"(.*[-_])?(labels?|class(es)?|synsets?)(_?(list|names|map|words))?\.txt", re.I
)
# PaddleClas writes several labels as a 0 or 1 for each class.
_MULTI_HOT = re.compile(r"[01](,[01])+")
_COMMENT_START = re.compile(r"#(\s|$)")
# In more rows than this, a column whose values never repeat is of numbers or captions.
_MAX_ROWS_WITHOUT_REPEATS = 5


class Row(NamedTuple):
    line: int
    path: str
    labels: tuple[str, ...]
    """Its label cells that are not empty."""
    split: str = ""
    group: str = ""


class Table(NamedTuple):
    rows: list[Row]
    layout: Layout
    grid: Grid
    has_splits: bool
    role_summary: str
    """The role that each column got, for the log."""


def read_table(path: Path, column_names: ColumnNames) -> Table:
    grids = read_grids(path)
    grid, layout = find_layout(grids, path, column_names)
    records = _read_records(grid, layout, path)

    labels = [_get_label_cells(record, layout, path) for record in records]
    is_inferred = "label" not in column_names and not layout.has_named_labels
    if path.suffix.lower() == ".txt" and not layout.names:
        labels = _resolve_class_indices(labels, path)
    elif is_inferred and len(set(labels)) == len(labels) > _MAX_ROWS_WITHOUT_REPEATS:
        raise create_no_header_error(path, grids, column_names)

    other_columns = _get_other_columns(records, layout)
    split_columns, splits = find_split_columns(other_columns, column_names.get("split"), path)
    other_columns = [column for column in other_columns if column not in split_columns]
    group_column = find_group_column(other_columns, labels, column_names.get("group"), path)
    rows = [
        Row(
            line=record.line,
            path=get_cell(record.cells, layout.path_index),
            labels=labels[index],
            split=splits[index] if splits else "",
            group=group_column.values[index] if group_column else "",
        )
        for index, record in enumerate(records)
    ]
    if "annotator" in layout.keys:
        rows = _resolve_votes(rows, path)
    role_summary = _summarize_roles(layout, split_columns, group_column, other_columns)
    return Table(rows, layout, grid, has_splits=bool(split_columns), role_summary=role_summary)


def _read_records(grid: Grid, layout: Layout, path: Path) -> list[Record]:
    """Those below the header, without comments and repeats of the header."""
    last_index = max(layout.path_index, layout.split_index or 0, *layout.label_indices)
    width = len(layout.names) or last_index + 1
    header_keys = layout.keys
    records = []
    for record in grid.iterate_records():
        cells = record.cells
        if record.line <= layout.header_line or _is_comment(cells):
            continue
        if len(cells) == width and list(map(normalize_column_name, cells)) == header_keys:
            continue
        if len(cells) > width:
            advice = "Put ';' between several labels"
            if grid.delimiter.strip(" "):
                advice = (
                    f"Put quotes around a value with '{grid.delimiter}' in it, "
                    f"and ';' between several labels"
                )
            raise DatasetError(
                f"{path}, line {record.line}: expected {width} cells, got {len(cells)}. {advice}"
            )
        records.append(record)
    return records


def _is_comment(cells: list[str]) -> bool:
    """A label may start with `#` too, as in `#1`."""
    has_marker = _COMMENT_START.match(cells[0]) or (len(cells) == 1 and cells[0].startswith("#"))
    return bool(has_marker) and not any(map(IMAGE_SUFFIX.search, cells))


def _get_label_cells(record: Record, layout: Layout, path: Path) -> tuple[str, ...]:
    values = [get_cell(record.cells, index) for index in layout.label_indices]
    if not layout.is_one_hot:
        return tuple(filter(None, values))
    labels = []
    for index, value in zip(layout.label_indices, values, strict=True):
        is_set = BOOLEAN_VALUES.get(value.casefold())
        if is_set is None:
            raise DatasetError(
                f"{path}, line {record.line}: expected 1 or 0 under each class, got '{value}'"
            )
        if is_set:
            labels.append(layout.names[index])
    return tuple(labels)


def _get_other_columns(records: Sequence[Record], layout: Layout) -> list[Column]:
    """Those that hold neither the paths nor the labels."""
    used_indices = {layout.path_index, *layout.label_indices}
    names = {index: name for index, name in enumerate(layout.names) if index not in used_indices}
    if layout.split_index is not None:
        names[layout.split_index] = "split"
    return [
        Column(name, [get_cell(record.cells, index) for record in records])
        for index, name in names.items()
    ]


def _summarize_roles(
    layout: Layout,
    split_columns: Sequence[Column],
    group_column: Column | None,
    other_columns: Sequence[Column],
) -> str:
    def get_name(index: int) -> str:
        return layout.names[index] if layout.names else f"column {index + 1}"

    unused_columns = [column for column in other_columns if column is not group_column]
    names_by_role = {
        "path": [get_name(layout.path_index)],
        "label": list(map(get_name, layout.label_indices)),
        "split": [column.name for column in split_columns],
        "group": [group_column.name] if group_column else [],
        "not used": [column.name for column in unused_columns if column.name],
    }
    return "; ".join(
        f"{role}: {', '.join(names)}" for role, names in names_by_role.items() if names
    )


def _resolve_class_indices(labels: list[tuple[str, ...]], path: Path) -> list[tuple[str, ...]]:
    """Replace class indices with the names that a label file beside the list gives them."""
    label_files = [
        file
        for file in sorted(path.parent.iterdir())
        if _LABEL_FILE_NAME.fullmatch(file.name) and read_header_keys(file, {}) is None
    ]
    cells = {cell for row in labels for cell in row}
    if all(map(_MULTI_HOT.fullmatch, cells)):
        indices_by_cell = {cell: _parse_multi_hot(cell) for cell in cells}
    elif label_files and all(cell.isdecimal() for cell in cells):
        indices_by_cell = {cell: [int(cell)] for cell in cells}
    else:
        return labels
    if len(label_files) > 1:
        first, second, *_ = (file.name for file in label_files)
        raise DatasetError(f"cannot tell whether {first} or {second} names the classes of {path}")

    used_indices = sorted({index for indices in indices_by_cell.values() for index in indices})
    names_path = label_files[0] if label_files else path.with_name(CLASS_NAMES_FILE)
    names = dict(zip(used_indices, resolve_class_names(used_indices, names_path), strict=True))
    # As lists, so that no name is split into several.
    named_cells = {
        cell: format_cell([names[index] for index in indices])
        for cell, indices in indices_by_cell.items()
    }
    return [tuple(named_cells[cell] for cell in row) for row in labels]


def _parse_multi_hot(cell: str) -> list[int]:
    return [index for index, bit in enumerate(cell.split(",")) if bit == "1"]


def _resolve_votes(rows: Sequence[Row], path: Path) -> list[Row]:
    """One row for each image, with what most of its annotators chose."""
    rows_by_path = defaultdict(list)
    for row in rows:
        rows_by_path[row.path].append(row)
    resolved_rows = []
    tied_paths = []
    for image_path, image_rows in rows_by_path.items():
        votes = list(map(_get_vote, image_rows))
        vote_counts = Counter(filter(None, votes))
        max_count = max(vote_counts.values(), default=0)
        winners = [vote for vote, count in vote_counts.items() if count == max_count]
        if len(winners) > 1:
            tied_paths.append(image_path)
        else:
            resolved_rows.append(image_rows[votes.index(winners[0]) if winners else 0])
    if tied_paths:
        logger.warning(
            f"skipped {len(tied_paths)} image(s) of {path} on which its annotators are evenly "
            f"split, such as {tied_paths[0]}"
        )
    return resolved_rows


def _get_vote(row: Row) -> frozenset[str]:
    return frozenset(name for cell in row.labels for name in parse_json_labels(cell) or [cell])

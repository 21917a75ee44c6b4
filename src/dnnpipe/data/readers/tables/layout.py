"""Finding a label table's header, and its columns of paths and labels."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dnnpipe.data.formats import IMAGE_SUFFIX
from dnnpipe.data.readers.roles import ColumnNames
from dnnpipe.data.readers.tables.columns import (
    Column,
    count_booleans,
    is_flag_column,
    is_group_name,
    is_split_column,
    normalize_column_name,
)
from dnnpipe.data.readers.tables.grid import Grid, NoHeaderError, Record
from dnnpipe.data.split_names import parse_split
from dnnpipe.errors import DatasetError

# Each role's column names in order of precedence, in lower case and without punctuation.
_NAMES_BY_ROLE = {
    "path": (
        *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile"),
        *("imagename", "imagefilename", "fname", "image", "img", "picture", "photo", "source"),
        *("paths", "filepaths", "filenames", "files", "images"),
        *("imageid", "imgid", "idcode", "id", "name"),
    ),
    "label": (
        *("label", "labels", "tags", "class", "classname", "labelname", "category", "target"),
        *("classes", "classid", "labelid", "categoryid"),
        *("species", "breed", "diagnosis", "dx", "choice"),
    ),
}
_DEFINITE_LABEL_NAMES = ("label", "labels", "tags")
_NON_LABEL_NAMES = (
    *("id", "index", "idx", "n", "no", "number", "width", "height", "size"),
    *("text", "caption", "prompt", "url"),
    *("annotator", "annotationid", "createdat", "updatedat", "leadtime", "agreement"),
)
_NUMBERED_LABEL_NAME = re.compile(r"(label|tag)\d+")
_MAX_QUOTED_LENGTH = 80


class Layout(NamedTuple):
    header_line: int
    """The line after which the rows begin."""
    names: list[str]
    """The header's cells; empty if it has none that is understood."""
    path_index: int
    label_indices: list[int]
    is_one_hot: bool = False
    """Whether each label column is for one class, and holds 1 or 0."""
    split_index: int | None = None
    """Only where there is no header; otherwise `find_split_columns` finds it."""

    @property
    def keys(self) -> list[str]:
        return list(map(normalize_column_name, self.names))

    @property
    def label_key(self) -> str:
        return self.keys[self.label_indices[0]] if self.names else ""

    @property
    def has_named_labels(self) -> bool:
        """Whether the header says where the labels are, so that they were not just inferred."""
        return (
            self.is_one_hot
            or self.label_key in _NAMES_BY_ROLE["label"]
            or "label" in self.label_key
            or bool(_NUMBERED_LABEL_NAME.fullmatch(self.label_key))
        )


class _Header(NamedTuple):
    """A row that may be the header, with the first values below each of its cells."""

    line: int
    columns: list[Column]
    path_indices: list[int]
    """The columns that may hold the paths, the likeliest first."""
    next_row_width: int

    @property
    def keys(self) -> list[str]:
        return [column.key for column in self.columns]

    def create_layout(self, label_indices: list[int], *, is_one_hot: bool = False) -> Layout:
        names = [column.name for column in self.columns]
        return Layout(self.line, names, self.path_indices[0], label_indices, is_one_hot)

    def find_unassigned_columns(self, column_names: ColumnNames) -> dict[int, Column]:
        """The columns that could hold labels, as they have no other role."""
        assigned_keys = {"", *map(normalize_column_name, column_names.values())}
        return {
            index: column
            for index, column in enumerate(self.columns)
            if index != self.path_indices[0]
            and column.key not in assigned_keys
            and not (is_split_column(column) or is_group_name(column.name))
            # A class may be called `train`.
            and not (is_flag_column(column) and not parse_split(column.key))
        }


_Strategy = Callable[[Sequence[Record], Path, ColumnNames], Layout | None]


def find_layout(
    grids: Sequence[Grid], table: Path, column_names: ColumnNames
) -> tuple[Grid, Layout]:
    """The layout of a table, and the one of its possible `grids` that has it.

    The first strategy that fits any grid decides. The earliest, widest header then wins.
    """
    strategies: list[_Strategy] = [_find_named_labels]
    if "label" not in column_names:
        strategies += [_find_one_hot_labels, _find_labels_by_elimination]
        if "path" not in column_names:
            strategies.append(_find_headerless_layout)
    for strategy in strategies:
        matches = [
            (grid, layout)
            for grid in grids
            if (layout := strategy(grid.preview, table, column_names))
        ]
        if matches:
            return min(matches, key=lambda match: (match[1].header_line, -len(match[1].names)))
    raise create_no_header_error(table, grids, column_names)


def create_no_header_error(
    table: Path, grids: Sequence[Grid], column_names: ColumnNames
) -> NoHeaderError:
    first_cells = next((grid.preview[0].cells for grid in grids if grid.preview), [])
    first_lines = ",".join(first_cells)[:_MAX_QUOTED_LENGTH].splitlines() or [""]
    start = f"it starts '{first_lines[0]}'"
    if names := [f"'{column_names[role]}'" for role in ("path", "label") if role in column_names]:
        return NoHeaderError(f"{table} has no header with {' and '.join(names)} in it: {start}")
    return NoHeaderError(
        f"{table} has no header that says which columns have the paths and the labels: {start}. "
        f"Call them path and label, or set `columns` to label=NAME"
    )


def _find_named_labels(
    preview: Sequence[Record], table: Path, column_names: ColumnNames
) -> Layout | None:
    """A column with a name such as `label`, and any with names such as `label2`."""
    for header in _iterate_headers(preview, column_names):
        keys = header.keys
        named_indices = _find_named_columns(keys, "label", column_names)
        label_indices = [index for index in named_indices if index != header.path_indices[0]]
        numbered_indices = []
        if "label" not in column_names:
            numbered_indices = [
                index for index, key in enumerate(keys) if _NUMBERED_LABEL_NAME.fullmatch(key)
            ]
            if "annotator" in keys and "choice" in keys:
                # In Label Studio, any other came with the task.
                label_indices = [keys.index("choice")]
        if not label_indices and not numbered_indices:
            continue

        _validate_unambiguous("path", header.path_indices, header, table)
        if not label_indices:
            return header.create_layout(numbered_indices)
        _validate_unambiguous("label", label_indices, header, table)
        extra_indices = [index for index in numbered_indices if keys[index].startswith("label")]
        return header.create_layout([label_indices[0], *extra_indices])
    return None


def _find_one_hot_labels(
    preview: Sequence[Record], table: Path, column_names: ColumnNames
) -> Layout | None:
    """A column for each class, with 1 where the image has it."""
    for header in _iterate_headers(preview, column_names):
        candidates = _drop_non_label_columns(header.find_unassigned_columns(column_names))
        columns = [column for column in candidates.values() if column.values]
        # With any other column, such as one of names, these could be mere flags.
        are_boolean = all(count_booleans(column) >= len(column.values) / 2 for column in columns)
        if len(columns) > 1 and are_boolean:
            return header.create_layout(list(candidates), is_one_hot=True)
    return None


def _find_labels_by_elimination(
    preview: Sequence[Record], table: Path, column_names: ColumnNames
) -> Layout | None:
    """The only column that has no other role, whatever its name."""
    for header in _iterate_headers(preview, column_names):
        unassigned_columns = header.find_unassigned_columns(column_names)
        columns = {index: column for index, column in unassigned_columns.items() if column.values}
        candidates = _drop_non_label_columns(columns)
        named_indices = [index for index, column in candidates.items() if "label" in column.key]
        if len(named_indices) > 1:
            raise _create_ambiguity_error("label", named_indices, header, table)
        # As in `Image,Id`, where each individual is a class.
        id_indices = [index for index, column in columns.items() if _is_repeated_id(column)]
        label_indices = named_indices or list(candidates) or id_indices
        # A title may be narrower than the rows under it.
        if len(label_indices) == 1 and header.next_row_width <= len(header.columns):
            return header.create_layout(label_indices)
    return None


def _find_headerless_layout(
    preview: Sequence[Record], table: Path, column_names: ColumnNames
) -> Layout | None:
    """A column of images, one of labels, and perhaps one of splits, told by their values."""
    records = [record for record in preview if _has_image_path(record.cells)]
    width = max((len(record.cells) for record in records), default=0)
    values_by_index = {
        index: values for index in range(width) if (values := _get_values(records, index))
    }

    def find_columns(predicate: Callable[[str], object]) -> list[int]:
        return [index for index, values in values_by_index.items() if all(map(predicate, values))]

    path_indices = find_columns(IMAGE_SUFFIX.search)
    split_index = next(iter(find_columns(parse_split)), None)
    label_indices = sorted(values_by_index.keys() - {*path_indices, split_index})
    if len(path_indices) != 1 or len(label_indices) != 1:
        return None
    [path_index] = path_indices
    [label_index] = label_indices

    # A header that is there, but was not understood, may still say that these are not labels.
    first_line = records[0].line
    rows_above = [record.cells for record in preview if record.line < first_line]
    if rows_above and len(rows_above[-1]) > max(path_index, label_index):
        column = Column(rows_above[-1][label_index], values_by_index[label_index])
        has_other_role = is_group_name(column.name) or is_flag_column(column)
        if not column.key or column.key in _NON_LABEL_NAMES or has_other_role:
            return None
    return Layout(first_line - 1, [], path_index, label_indices, split_index=split_index)


def _iterate_headers(preview: Sequence[Record], column_names: ColumnNames) -> Iterator[_Header]:
    """The rows above the first image's path that have a column of paths below them."""
    for record_index, (line, cells) in enumerate(preview):
        if _has_image_path(cells):
            return
        records_below = preview[record_index + 1 :]
        columns = [
            Column(name, _get_values(records_below, index)) for index, name in enumerate(cells)
        ]
        if path_indices := _find_path_columns(columns, records_below, column_names):
            widths = (len(record.cells) for record in preview if record.line > line)
            yield _Header(line, columns, path_indices, next(widths, 0))


def _find_path_columns(
    columns: Sequence[Column], records_below: Sequence[Record], column_names: ColumnNames
) -> list[int]:
    keys = [column.key for column in columns]
    named_indices = _find_named_columns(keys, "path", column_names)
    if "path" in column_names or "path" in keys:
        return named_indices
    image_indices = [
        index for index, column in enumerate(columns) if _has_image_path(column.values)
    ]
    if named_image_indices := [index for index in named_indices if index in image_indices]:
        return named_image_indices
    # A title may say "Labels" too, but it has no image right under it.
    first_row_indices = [
        index for index in image_indices if _has_image_path(_get_values(records_below[:1], index))
    ]
    return first_row_indices or named_indices


def _find_named_columns(keys: Sequence[str], role: str, column_names: ColumnNames) -> list[int]:
    """The columns that are named for a role, in the order of their names' precedence."""
    names = _NAMES_BY_ROLE[role]
    if role in column_names:
        names = (normalize_column_name(column_names[role]),)
    return [index for name in names for index, key in enumerate(keys) if key == name]


def _drop_non_label_columns(columns: dict[int, Column]) -> dict[int, Column]:
    return {
        index: column for index, column in columns.items() if column.key not in _NON_LABEL_NAMES
    }


def _validate_unambiguous(role: str, indices: list[int], header: _Header, table: Path) -> None:
    """The first column must have a name of its own. Among labels, it must be a definite one."""
    first_key, *other_keys = (header.columns[index].key for index in indices)
    is_indefinite = role == "label" and first_key not in _DEFINITE_LABEL_NAMES
    if first_key in other_keys or (other_keys and is_indefinite):
        raise _create_ambiguity_error(role, indices, header, table)


def _create_ambiguity_error(
    role: str, indices: list[int], header: _Header, table: Path
) -> DatasetError:
    first, second = (f"{index + 1} ({header.columns[index].name})" for index in indices[:2])
    return DatasetError(
        f"{table}, line {max(header.line, 1)}: cannot tell whether the {role}s are in column "
        f"{first} or {second}. Set `columns` to {role}=NAME, or rename one of them"
    )


def _is_repeated_id(column: Column) -> bool:
    return column.key == "id" and len(set(column.values)) < len(column.values)


def _has_image_path(cells: Iterable[str]) -> bool:
    return any(map(IMAGE_SUFFIX.search, cells))


def _get_values(records: Sequence[Record], index: int) -> list[str]:
    """A column's cells that are not empty."""
    return [cells[index] for _, cells in records if index < len(cells) and cells[index]]

"""Creating a dataset's samples from its label tables."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from dnnpipe.data.formats import IMAGE_SUFFIX
from dnnpipe.data.readers.options import ReadOptions
from dnnpipe.data.readers.roles import NO_COLUMN
from dnnpipe.data.readers.tables.discovery import TableSplits
from dnnpipe.data.readers.tables.labels import (
    ClassNameResolver,
    LabelsByCell,
    is_missing_value,
    normalize_value,
    parse_json_labels,
    split_label_cells,
)
from dnnpipe.data.readers.tables.locator import ImageLocator
from dnnpipe.data.readers.tables.rows import Row, Table, read_table
from dnnpipe.data.sample import Sample, Split, Splits
from dnnpipe.data.split_names import find_split_in_file_name, parse_split, split_by_directory
from dnnpipe.errors import DatasetError
from dnnpipe.utils.logging import COLUMNS_TOPIC, logger

_PLURAL_LABEL_KEYS = ("labels", "tags", "classes")
# The labels of a row whose cells say `N/A`. No labels at all would say that it is of no class.
_UNKNOWN_LABELS = ("",)
# Up to this many images with other labels on other rows are mistakes. With more, the table has a
# row for each label.
_MAX_CONFLICT_FRACTION = 0.1
_MAX_CONFLICT_COUNT = 2
_MAX_LISTED_LINES = 10


class _LocatedRow(NamedTuple):
    row: Row
    split: Split
    file: Path
    container: Path | None = None
    """The table, if it holds the image."""


def read_tables(root: Path, table_splits: TableSplits, options: ReadOptions) -> Splits:
    """The samples that the tables list, named by their paths from `root`."""
    _validate_table_splits(root, table_splits)
    tables = {path: read_table(path, options.columns) for path in table_splits}
    tables = _drop_test_tables_without_label_column(tables, table_splits)
    _log_column_roles(tables)
    tables = _drop_test_tables_without_labels(_resolve_labels(tables), table_splits)
    if all(table_splits[path] == "train" for path in tables):
        # It is all that has labels, as a competition's train.csv is.
        table_splits = dict.fromkeys(tables)

    rows = [row for table in tables.values() for row in table.rows]
    class_sizes = Counter(label for row in rows for label in row.labels)
    is_multi_label = _detect_multi_label(rows) or options.multi_label
    located_rows = chain.from_iterable(
        _locate_images(path, table, table_splits[path], is_multi_label=is_multi_label)
        for path, table in tables.items()
    )
    splits = _create_samples(root, located_rows, class_sizes, is_multi_label=is_multi_label)
    return split_by_directory(splits["all"]) if list(splits) == ["all"] else splits


def _validate_table_splits(root: Path, table_splits: TableSplits) -> None:
    """There must be one table, one for each split, or the Parquet shards of one dataset."""
    splits = set(table_splits.values())
    are_shards = all(path.suffix.lower() == ".parquet" for path in table_splits)
    has_unknown_split = None in splits and len(splits) > 1
    has_repeated_split = len(splits) < len(table_splits) and not are_shards
    if has_unknown_split or has_repeated_split:
        names = ", ".join(str(path.relative_to(root)) for path in table_splits)
        raise DatasetError(
            f"cannot tell which table in {root} has the labels: {names}. Name one of them"
        )


def _drop_test_tables_without_label_column(
    tables: Mapping[Path, Table], table_splits: TableSplits
) -> dict[Path, Table]:
    """A competition's test table may have one feature, which elimination takes for the labels."""
    train_label_keys = {
        table.layout.label_key for path, table in tables.items() if table_splits[path] == "train"
    }
    labeled_tables = {}
    for path, table in tables.items():
        is_inferred = table.layout.names and not table.layout.has_named_labels
        differs_from_train = train_label_keys - {table.layout.label_key}
        if table_splits[path] == "test" and is_inferred and differs_from_train:
            logger.warning(f"left out {path}: it has no labels")
        else:
            labeled_tables[path] = table
    return labeled_tables


def _drop_test_tables_without_labels(
    tables: Mapping[Path, Table], table_splits: TableSplits
) -> dict[Path, Table]:
    """The last table stays, for its own error."""
    labeled_tables = dict(tables)
    for path, table in tables.items():
        has_labels = any(any(row.labels) for row in table.rows)
        if table_splits[path] == "test" and not has_labels and len(labeled_tables) > 1:
            logger.warning(f"left out {path}: it has no labels")
            del labeled_tables[path]
    return labeled_tables


def _log_column_roles(tables: Mapping[Path, Table]) -> None:
    """Once for all the tables that have the same columns."""
    first_paths: dict[str, Path] = {}
    for path, table in tables.items():
        first_paths.setdefault(table.role_summary, path)
    for role_summary, path in first_paths.items():
        logger.info(f"the columns of {path} are {role_summary}", extra={"topic": COLUMNS_TOPIC})


def _resolve_labels(tables: Mapping[Path, Table]) -> dict[Path, Table]:
    """Replace each row's label cells with its sorted class names."""
    labels_by_cell = _parse_label_cells(tables.values())
    resolver = ClassNameResolver()
    resolved_tables = {}
    for path, table in tables.items():
        rows = []
        for row in table.rows:
            location = f"{path}, line {row.line}"
            cells = [cell for cell in row.labels if cell in labels_by_cell]
            labels = chain.from_iterable(labels_by_cell[cell] for cell in cells)
            classes = {resolver.resolve_label(label, location) for label in labels}
            is_unknown = row.labels and not cells
            rows.append(
                row._replace(labels=_UNKNOWN_LABELS if is_unknown else tuple(sorted(classes)))
            )
        resolved_tables[path] = table._replace(rows=_merge_long_format_labels(rows))
    return resolved_tables


def _parse_label_cells(tables: Collection[Table]) -> LabelsByCell:
    """The labels in each distinct cell of the tables, except those that say `N/A`."""
    cells = {cell for table in tables for row in table.rows for cell in row.labels}
    label_keys = {table.layout.label_key for table in tables}
    is_one_hot = any(table.layout.is_one_hot for table in tables)
    if not is_one_hot:
        cells = {cell for cell in cells if not is_missing_value(cell)}
    if is_one_hot or "class" in label_keys:  # No separator applies to these.
        json_labels = {cell: parse_json_labels(cell) for cell in cells}
        return {cell: (cell,) if labels is None else labels for cell, labels in json_labels.items()}
    return split_label_cells(cells, has_plural_name=not label_keys.isdisjoint(_PLURAL_LABEL_KEYS))


def _merge_long_format_labels(rows: list[Row]) -> list[Row]:
    """If the table has a row for each label, give each of an image's rows all its labels."""
    labels_by_image: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        labels_by_image[row.path, row.split].update(filter(None, row.labels))
    merged_labels = {}
    for row in rows:
        labels = labels_by_image[row.path, row.split]
        if len(labels) > len(row.labels):
            merged_labels[row.path, row.split] = tuple(sorted(labels))
    max_conflict_count = max(_MAX_CONFLICT_FRACTION * len(labels_by_image), _MAX_CONFLICT_COUNT)
    if len(merged_labels) <= max_conflict_count:
        return rows
    return [
        row._replace(labels=merged_labels.get((row.path, row.split), row.labels)) for row in rows
    ]


def _detect_multi_label(rows: list[Row]) -> bool:
    example = next((row for row in rows if len(row.labels) > 1), None)
    if example:
        logger.info(
            f"images may have several labels or none, as {example.path}: {list(example.labels)}. "
            f"If each cell is one label, call that column 'class'"
        )
    return example is not None


def _locate_images(
    path: Path, table: Table, table_split: Split | None, *, is_multi_label: bool
) -> Iterator[_LocatedRow]:
    """The split and the file of each row that has a label. A split column takes precedence."""
    rows = _select_labeled_rows(path, table.rows, is_multi_label=is_multi_label)
    split_rows = (
        (row, _parse_row_split(row, path) if table.has_splits else table_split or "all")
        for row in rows
    )
    if table.grid.extract_images:
        files = table.grid.extract_images()
        return (_LocatedRow(row, split, files[row.path], path) for row, split in split_rows)
    has_suffixes = any(IMAGE_SUFFIX.search(row.path) for row in rows)
    return _locate_files(path, split_rows, has_suffixes=has_suffixes)


def _select_labeled_rows(path: Path, rows: list[Row], *, is_multi_label: bool) -> list[Row]:
    """In a multi-label dataset, an empty cell says that an image has none of the labels."""
    skipped_lines = [
        row.line
        for row in rows
        if row.labels == _UNKNOWN_LABELS or (not row.labels and not is_multi_label)
    ]
    if skipped_lines:
        lines = ", ".join(map(str, skipped_lines[:_MAX_LISTED_LINES]))
        if len(skipped_lines) > _MAX_LISTED_LINES:
            lines += ", ..."
        logger.warning(
            f"skipped {len(skipped_lines)} row(s) of {path} with no label, on line {lines}"
        )
    if len(skipped_lines) == len(rows):
        raise DatasetError(f"{path} has no row with a path and a label")
    skipped_line_set = set(skipped_lines)
    return [row for row in rows if row.line not in skipped_line_set]


def _parse_row_split(row: Row, path: Path) -> Split:
    split = parse_split(row.split)
    if split is None:
        raise DatasetError(
            f"{path}, line {row.line}: expected the split train, validation or test, got "
            f"'{row.split}'. If that column is not the split, set `columns` to split={NO_COLUMN}"
        )
    return split


def _locate_files(
    path: Path, split_rows: Iterable[tuple[Row, Split]], *, has_suffixes: bool
) -> Iterator[_LocatedRow]:
    """`has_suffixes` is whether any row's path ends in an image's suffix."""
    locator = ImageLocator(path.parent)
    file_name_split = find_split_in_file_name(path)
    located_labels = set()
    missing_rows = []
    for row, split in split_rows:
        split_hint = file_name_split if split == "all" else split
        files = locator.find_candidates(row.path, split_hint, row.labels[0] if row.labels else "")
        if len(files) > 1:
            raise DatasetError(
                f"{path}, line {row.line}: cannot tell whether {row.path} is {files[0]} or "
                f"{files[1]}. Write each path from the table's directory"
            )
        if files:
            located_labels.add(row.labels)
            yield _LocatedRow(row, split, files[0])
            continue
        if not row.path or (has_suffixes and not IMAGE_SUFFIX.search(row.path)):
            raise DatasetError(
                f"{path}, line {row.line}: expected an image's path, got '{row.path}'"
            )
        missing_rows.append(row)
        # A missing file is reported with the other unreadable ones.
        yield _LocatedRow(row, split, path.parent / row.path)

    if not located_labels:
        raise DatasetError(
            f"none of the images in {path} exists, such as {missing_rows[0].path} on line "
            f"{missing_rows[0].line}. Paths start at the table's own directory"
        )
    for row in missing_rows:
        if row.labels not in located_labels and not has_suffixes:  # Such as a row of totals.
            raise DatasetError(f"{path}, line {row.line}: there is no image '{row.path}'")


def _create_samples(
    root: Path,
    located_rows: Iterable[_LocatedRow],
    class_sizes: Counter[str],
    *,
    is_multi_label: bool,
) -> Splits:
    """Repeats of a row are dropped. An image on rows that differ gets a number after its name."""
    splits: Splits = {}
    seen_rows = set()
    name_counts = Counter[str]()
    for row, split, file, container in located_rows:
        name = _get_sample_name(container.with_name(row.path) if container else file, root)
        if (name, split, row.labels) in seen_rows:
            continue
        seen_rows.add((name, split, row.labels))
        name_counts[name] += 1
        sample = Sample(
            name=name if name_counts[name] == 1 else f"{name} ({name_counts[name]})",
            label=min(row.labels, key=class_sizes.__getitem__, default=""),
            source=file,
            group="" if is_missing_value(row.group) else normalize_value(row.group),
            archive=container,
            labels=row.labels if is_multi_label else None,
        )
        splits.setdefault(split, []).append(sample)
    return splits


def _get_sample_name(file: Path, root: Path) -> str:
    if root in file.parents:
        file = Path(os.path.relpath(file, root))
    return file.as_posix()

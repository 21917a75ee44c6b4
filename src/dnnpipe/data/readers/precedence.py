"""Choosing between the class directories and the label tables of a directory that has both."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path

from dnnpipe.data.readers.directories import read_class_directories
from dnnpipe.data.readers.options import ReadOptions
from dnnpipe.data.readers.roles import NO_COLUMN, ColumnNames
from dnnpipe.data.readers.tables.discovery import TableSplits
from dnnpipe.data.readers.tables.formats.registry import TOOL_EXPORT_SUFFIXES
from dnnpipe.data.readers.tables.locator import ImageLocator
from dnnpipe.data.readers.tables.reader import read_tables
from dnnpipe.data.readers.tables.rows import Table, read_table
from dnnpipe.data.sample import Sample, Split, Splits
from dnnpipe.errors import DatasetError, MissingExtraError
from dnnpipe.utils.logging import logger, suppress_logs

# A table that lists a smaller fraction of the images is not about this dataset.
_MIN_LISTED_FRACTION = 0.5


def read_tables_or_classes(
    root: Path, tables: TableSplits, csv_files: list[Path], options: ReadOptions
) -> Splits:
    """Class directories take precedence over tables, unless a tool exported those.

    Args:
        root: The dataset's directory.
        tables: Its files that look like label tables.
        csv_files: All its CSV and TSV files, also those in which no header was found.
        options: The options for reading the tables.
    """
    splits: Splits = {}
    with suppress_logs(), suppress(DatasetError):
        splits = read_class_directories(root)
    samples = chain.from_iterable(splits.values())
    label_by_path = {Path(str(sample.source)): sample.label for sample in samples}
    if not label_by_path or (tables and not _has_class_directories(label_by_path)):
        return read_tables(root, tables or {csv_files[0]: None}, options)

    exports = {table: split for table, split in tables.items() if _is_tool_export(table)}
    exported_paths = {path for table in exports for path in _find_labeled_paths(table, options)}
    if len(exported_paths & label_by_path.keys()) > _MIN_LISTED_FRACTION * len(label_by_path):
        return read_tables(root, exports, options)

    user_tables = {
        table: split
        for table, split in tables.items()
        if table.suffix.lower() not in TOOL_EXPORT_SUFFIXES
    }
    for table in user_tables:
        if _contradicts_directories(table, label_by_path, options):
            raise DatasetError(
                f"cannot tell whether the classes are the directories in {root} or the labels in "
                f"{table.name}. Name {table} as the dataset, or move it away"
            )
    can_merge = user_tables and list(splits) == ["all"]
    if can_merge and (merged_splits := _apply_table_splits(root, user_tables, splits["all"])):
        return merged_splits
    if unused_tables := [*user_tables, *csv_files]:
        logger.warning(
            f"the classes are the directories in {root}; "
            f"to use {unused_tables[0].name} instead, name it"
        )
    return read_class_directories(root)  # Again, with its warnings.


def _has_class_directories(label_by_path: Mapping[Path, str]) -> bool:
    """Whether there are two or more classes, named by directories and not by file names."""
    is_named_by_directory = all(label in path.parts for path, label in label_by_path.items())
    return is_named_by_directory and len(set(label_by_path.values())) > 1


def _is_tool_export(table: Path) -> bool:
    return table.suffix.lower() in TOOL_EXPORT_SUFFIXES or table.stem.lower() == "metadata"


def _try_read_labels(path: Path, options: ReadOptions) -> Table | None:
    """The table without its splits and groups; None if it cannot be read."""
    columns: ColumnNames = {**options.columns, "split": NO_COLUMN, "group": NO_COLUMN}
    try:
        return read_table(path, columns)
    except (DatasetError, MissingExtraError):
        return None


def _find_labeled_paths(path: Path, options: ReadOptions) -> set[Path]:
    """The images that a table labels, in a column whose name says that it holds labels."""
    table = _try_read_labels(path, options)
    if table is None or not table.layout.has_named_labels:
        return set()
    locator = ImageLocator(path.parent)
    labeled_files = [
        (file, row.labels)
        for row in table.rows
        if row.labels
        for file in locator.find_candidates(row.path)
    ]
    # Numbers that only repeat the directories would lose the classes' names.
    pairs = {(file.parent, labels) for file, labels in labeled_files}
    directories = {directory for directory, _ in pairs}
    label_sets = {labels for _, labels in pairs}
    is_numeric = all(label.isdecimal() for labels in label_sets for label in labels)
    if is_numeric and len(pairs) == len(directories) == len(label_sets):
        return set()
    return {file for file, _ in labeled_files}


def _contradicts_directories(
    path: Path, label_by_path: Mapping[Path, str], options: ReadOptions
) -> bool:
    """Whether a table puts one directory's images in several classes, none named like one."""
    table = _try_read_labels(path, options)
    if table is None:
        return False
    locator = ImageLocator(path.parent)
    pairs = set()
    for row in table.rows:
        files = locator.find_candidates(row.path)
        if files and files[0] in label_by_path:
            pairs.add((label_by_path[files[0]], row.labels))
    directory_names = {name for name, _ in pairs}
    table_labels = {label.casefold() for row in table.rows for label in row.labels}
    has_mixed_directory = len(pairs) > len(directory_names)
    return has_mixed_directory and table_labels.isdisjoint(map(str.casefold, directory_names))


def _apply_table_splits(root: Path, tables: TableSplits, samples: list[Sample]) -> Splits:
    """`samples` with the splits and groups that the tables give; empty if they give none."""
    table_splits: Splits = {}
    with suppress_logs(), suppress(DatasetError, MissingExtraError):
        table_splits = read_tables(root, tables, ReadOptions())
    split_by_source: dict[object, Split] = {}
    group_by_source: dict[object, str] = {}
    for split, table_samples in table_splits.items():
        for sample in table_samples:
            split_by_source[sample.source] = split
            group_by_source[sample.source] = sample.group

    has_splits = len(set(split_by_source.values())) > 1
    has_groups = any(group_by_source.values())
    listed_count = sum(sample.source in split_by_source for sample in samples)
    if not (has_splits or has_groups) or listed_count < _MIN_LISTED_FRACTION * len(samples):
        return {}
    logger.info(
        f"the classes are the directories in {root}, and the splits and groups are those of "
        f"{', '.join(table.name for table in tables)}"
    )
    splits: Splits = {}
    for sample in samples:
        split = split_by_source.get(sample.source, "train") if has_splits else "all"
        group = group_by_source.get(sample.source, "")
        splits.setdefault(split, []).append(sample._replace(group=group))
    return splits

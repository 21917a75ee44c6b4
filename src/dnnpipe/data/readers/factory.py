"""Detecting a dataset's format, and calling its reader.

To add a format, write its reader in this package, and list it in `FILE_FORMATS` or
`DIRECTORY_FORMATS`. A new format of label table belongs in `tables.formats.registry`.
"""

from collections.abc import Callable
from itertools import chain
from os.path import normpath
from pathlib import Path
from typing import NamedTuple

from dnnpipe.data.archive import extract_archive, is_archive
from dnnpipe.data.discovery import list_entries, list_subdirectories
from dnnpipe.data.readers.cifar import is_cifar_directory, read_cifar_directory
from dnnpipe.data.readers.directories import read_class_directories
from dnnpipe.data.readers.idx import is_idx_directory, read_idx_directory
from dnnpipe.data.readers.npz import is_npz, read_npz
from dnnpipe.data.readers.options import ReadOptions
from dnnpipe.data.readers.pixel_table import (
    has_pixel_tables,
    is_pixel_table,
    read_pixel_table,
    read_pixel_table_directory,
)
from dnnpipe.data.readers.precedence import read_tables_or_classes
from dnnpipe.data.readers.roles import NO_COLUMN
from dnnpipe.data.readers.tables.discovery import find_label_tables, list_csv_files
from dnnpipe.data.readers.tables.formats.registry import TABLE_PARSERS, is_table
from dnnpipe.data.readers.tables.reader import read_tables
from dnnpipe.data.sample import Splits
from dnnpipe.data.split_names import parse_split
from dnnpipe.errors import DatasetError, InvalidArgumentError


class DatasetFormat(NamedTuple):
    matches: Callable[[Path], bool]
    read: Callable[[Path, ReadOptions], Splits]
    description: str = ""
    """How the error for an unknown file names a file format."""


def _read_table_file(table: Path, options: ReadOptions) -> Splits:
    if is_pixel_table(table):
        return {"all": read_pixel_table(table)}
    return read_tables(table.parent, {table: None}, options)


def _read_archive(archive: Path, options: ReadOptions) -> Splits:
    directory = extract_archive(archive)
    try:
        splits = _read_directory(_find_root(directory, options, is_extracted=True), options)
    except (DatasetError, InvalidArgumentError) as error:
        # The user knows the archive, and not its copy in the cache.
        error.args = (str(error).replace(str(directory), str(archive)),)
        raise
    for sample in chain.from_iterable(splits.values()):
        path = sample.archive or sample.source
        if isinstance(path, Path) and directory not in Path(normpath(path)).parents:
            raise DatasetError(
                f"a table in {archive} names {sample.name}, which is outside the archive"
            )
    return {
        split: [sample._replace(archive=archive) for sample in samples]
        for split, samples in splits.items()
    }


# The first format that matches reads the dataset.
FILE_FORMATS = (
    DatasetFormat(is_archive, _read_archive, "a zip or tar archive"),
    DatasetFormat(is_table, _read_table_file, f"a table ({', '.join(TABLE_PARSERS)})"),
    DatasetFormat(is_npz, read_npz, "an .npz file"),
)
# A directory that matches none of these is read by its label tables or its class directories.
DIRECTORY_FORMATS = (
    DatasetFormat(is_idx_directory, read_idx_directory),
    DatasetFormat(has_pixel_tables, read_pixel_table_directory),
    DatasetFormat(is_cifar_directory, read_cifar_directory),
)


def is_dataset_file(path: Path) -> bool:
    return path.is_file() and any(file_format.matches(path) for file_format in FILE_FORMATS)


def read_dataset(path: Path, options: ReadOptions) -> Splits:
    if path.is_dir():
        return _read_directory(_find_root(path, options, is_extracted=False), options)
    for file_format in FILE_FORMATS:
        if path.is_file() and file_format.matches(path):
            return file_format.read(path, options)
    problem = "is of no known format" if path.exists() else "does not exist"
    descriptions = " or ".join(file_format.description for file_format in FILE_FORMATS)
    raise DatasetError(f"the dataset {path} {problem}; expected a directory, {descriptions}")


def _read_directory(root: Path, options: ReadOptions) -> Splits:
    """In order of precedence: `DIRECTORY_FORMATS`, label tables, class directories, one .npz."""
    for directory_format in DIRECTORY_FORMATS:
        if directory_format.matches(root):
            return directory_format.read(root, options)

    tables = find_label_tables(root, options.columns)
    csv_files = list_csv_files(root)
    if any(name != NO_COLUMN for name in options.columns.values()):
        if not tables and not csv_files:
            raise InvalidArgumentError(
                "columns", f"`columns` is for a label table, and {root} holds none"
            )
        return read_tables(root, tables or {csv_files[0]: None}, options)
    if tables or csv_files:
        return read_tables_or_classes(root, tables, csv_files, options)

    npz_files = [root / entry.name for entry in list_entries(root) if is_npz(Path(entry.name))]
    if not npz_files or list_subdirectories(root):
        return read_class_directories(root)
    if len(npz_files) > 1:
        raise DatasetError(f"{root} holds {len(npz_files)} .npz files; name one of them")
    return read_npz(npz_files[0], options)


def _find_root(directory: Path, options: ReadOptions, *, is_extracted: bool) -> Path:
    """Descend into a single subdirectory that wraps the dataset, as an archive's top one does.

    Outside an archive it could also be one class, with its images in directories of their own.
    """
    children = list_subdirectories(directory)
    if len(children) != 1 or parse_split(children[0].name) or children[0].is_symlink():
        return directory
    if _has_label_files(directory, options):
        return directory
    root = _find_root(children[0], options, is_extracted=is_extracted)
    subdirectories = list_subdirectories(root)
    split_count = sum(1 for subdirectory in subdirectories if parse_split(subdirectory.name))
    is_dataset = split_count > 1 or _has_label_files(root, options)
    is_archive_wrapper = is_extracted and bool(subdirectories)
    return root if is_dataset or is_archive_wrapper else directory


def _has_label_files(directory: Path, options: ReadOptions) -> bool:
    if any(directory_format.matches(directory) for directory_format in DIRECTORY_FORMATS):
        return True
    return bool(find_label_tables(directory, options.columns))

"""CSV tables with a column for each pixel, as Kaggle publishes MNIST and its relatives."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dnnpipe.data.discovery import get_natural_sort_key
from dnnpipe.data.readers.arrays import (
    CLASS_NAMES_FILE,
    create_samples,
    reshape_to_squares,
    resolve_class_names,
)
from dnnpipe.data.readers.options import ReadOptions
from dnnpipe.data.readers.tables.columns import normalize_column_name
from dnnpipe.data.readers.tables.discovery import list_table_files
from dnnpipe.data.readers.tables.formats.delimited import DELIMITERS
from dnnpipe.data.readers.tables.grid import read_leading_text, read_text
from dnnpipe.data.sample import Sample, Splits
from dnnpipe.data.split_names import find_split_in_file_name
from dnnpipe.errors import DatasetError, summarize_error

_PIXEL_NAME = re.compile(r"pixel\d+|\d+x\d+")
_MIN_PIXEL_COUNT = 4


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    column_count: int
    column_indices: list[int]
    """Of the label's column, and then of the pixels' in order."""


def is_pixel_table(table: Path) -> bool:
    if table.suffix.lower() != ".csv":
        return False
    return _find_header(read_leading_text(table).splitlines()) is not None


def has_pixel_tables(root: Path) -> bool:
    return any(map(is_pixel_table, list_table_files(root)))


def read_pixel_table_directory(root: Path, options: ReadOptions) -> Splits:
    tables = list(filter(is_pixel_table, list_table_files(root)))
    if len(tables) == 1:
        return {"all": read_pixel_table(tables[0])}
    table_by_split = {split: table for table in tables if (split := find_split_in_file_name(table))}
    if len(table_by_split) < len(tables):
        raise DatasetError(f"cannot tell the splits of the tables in {root}; name one of them")
    return {split: read_pixel_table(table) for split, table in table_by_split.items()}


def read_pixel_table(table: Path) -> list[Sample]:
    lines = read_text(table).splitlines()
    header = _find_header(lines)
    assert header
    rows = []
    first_index = header.line_index + 1
    for line_number, line in enumerate(lines[first_index:], first_index + 1):
        if line.strip(f' "{header.delimiter}') and line != lines[header.line_index]:
            rows.append(_parse_row(line, header, f"{table}, line {line_number}"))
    values = np.frombuffer(b"".join(rows), np.uint8).reshape(-1, len(header.column_indices))
    labels = resolve_class_names(values[:, 0].tolist(), table.with_name(CLASS_NAMES_FILE))
    return create_samples(table.stem, reshape_to_squares(values[:, 1:], table), labels)


def _find_header(lines: list[str]) -> _Header | None:
    for line_index, line in enumerate(lines):
        if "label" not in line.casefold():
            continue
        for delimiter in DELIMITERS:
            keys = list(map(normalize_column_name, line.split(delimiter)))
            pixel_indices = [index for index, key in enumerate(keys) if _PIXEL_NAME.fullmatch(key)]
            if "label" in keys and len(pixel_indices) >= _MIN_PIXEL_COUNT:
                pixel_indices.sort(key=lambda index: get_natural_sort_key(keys[index]))
                return _Header(
                    line_index, delimiter, len(keys), [keys.index("label"), *pixel_indices]
                )
    return None


def _parse_row(line: str, header: _Header, location: str) -> bytes:
    try:
        [cells] = csv.reader([line], delimiter=header.delimiter, skipinitialspace=True)
        if any(cells[header.column_count :]):
            raise ValueError(f"it has more than {header.column_count} cells")
        values = np.array([cells[index] for index in header.column_indices], np.float32)
        if not ((values >= 0) & (values <= 255) & (values == values.round())).all():
            raise ValueError("a value is fractional or out of range")
    except (csv.Error, IndexError, ValueError) as error:
        raise DatasetError(
            f"{location}: expected a whole number from 0 to 255 for the label and for each "
            f"pixel: {summarize_error(error)}"
        ) from error
    return values.astype(np.uint8).tobytes()

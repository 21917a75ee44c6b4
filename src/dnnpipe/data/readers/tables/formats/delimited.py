"""CSV and TSV files, and lists of `path label` lines."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from dnnpipe.data.formats import IMAGE_SUFFIX
from dnnpipe.data.readers.tables.grid import (
    PREVIEW_RECORD_COUNT,
    Grid,
    Record,
    read_leading_text,
    read_text,
    trim_cells,
)
from dnnpipe.errors import DatasetError

SPACE = " "
DELIMITERS = ",;\t|"
# The path may have spaces in it, so its suffix marks its end.
_PATH_THEN_LABEL = re.compile(rf"(.+?{IMAGE_SUFFIX.pattern[:-1]})\s+(?P<label>[^\s,;|].*)", re.I)


def read_delimited(table: Path, *, preview_only: bool) -> list[Grid]:
    """A grid for each delimiter that the file may have."""
    text = read_leading_text(table) if preview_only else read_text(table)
    grids = [
        Grid(
            list(islice(_parse_csv(text, delimiter, None), PREVIEW_RECORD_COUNT)),
            partial(_parse_csv, text, delimiter, table),
            delimiter,
        )
        for delimiter in DELIMITERS
    ]
    preview = list(islice(_parse_list(text), PREVIEW_RECORD_COUNT))
    return [*grids, Grid(preview, partial(_parse_list, text), SPACE)]


def _parse_csv(text: str, delimiter: str, table: Path | None) -> Iterator[Record]:
    """The rows that are not blank, each with its first line. Damage raises if `table` is set."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = trim_cells([cell.strip() for cell in row])
            if any(_has_unclosed_quote(cell, delimiter) for cell in cells if "\n" in cell):
                raise csv.Error("a quote is not closed")
            if cells:
                yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if table:
            raise DatasetError(f"{table}, line {line}: {error}") from error


def _has_unclosed_quote(cell: str, delimiter: str) -> bool:
    """Whether the cell's later lines hold image paths, and so are the table's next rows."""
    values = (value for line in cell.splitlines()[1:] for value in line.split(delimiter))
    return any(IMAGE_SUFFIX.search(value.strip(' "')) for value in values)


def _parse_list(text: str) -> Iterator[Record]:
    for line_number, line in enumerate(map(str.strip, io.StringIO(text, newline=None)), 1):
        if match := _PATH_THEN_LABEL.fullmatch(line):
            words = match["label"].split()
            # After a class index, further words are other columns; a name may have spaces.
            other_cells = words if words[0].isdecimal() else [match["label"]]
            yield Record(line_number, [match[1], *other_cells])
        elif line:
            yield Record(line_number, [line])

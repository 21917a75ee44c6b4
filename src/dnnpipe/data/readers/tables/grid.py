"""What every table format is read into: records of text cells."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dnnpipe.errors import DatasetError

MAX_TABLE_BYTES = 256 * 2**20
PREVIEW_RECORD_COUNT = 50
_LEADING_CHARACTER_COUNT = 2**16


class Record(NamedTuple):
    line: int
    """The number of its line or row, for messages."""
    cells: list[str]
    """Up to the last that is not empty."""


class Grid(NamedTuple):
    preview: list[Record]
    """The first records, in which the header is looked for."""
    iterate_records: Callable[[], Iterator[Record]]
    delimiter: str = ""
    extract_images: Callable[[], Mapping[str, Path]] | None = None
    """For a file that holds its images: the cached copy for each value of the path column."""

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> "Grid":
        return cls(list(islice(records, PREVIEW_RECORD_COUNT)), lambda: iter(records))

    @classmethod
    def from_objects(cls, objects: Sequence[tuple[int, Mapping[str, object]]]) -> "Grid":
        """A column for each key. Each object comes with its line or row number."""
        names = list(dict.fromkeys(name for _, values in objects for name in values))
        records = [
            Record(line, trim_cells([format_cell(values.get(name)) for name in names]))
            for line, values in objects
        ]
        return cls.from_records([Record(0, names), *(record for record in records if record.cells)])


class NoHeaderError(DatasetError):
    """The file does not look like a label table at all."""


def format_cell(value: object) -> str:
    """A typed value as a CSV file would hold it."""
    if isinstance(value, (list, dict)):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def get_cell(cells: Sequence[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def trim_cells(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def validate_table_size(table: Path) -> None:
    if table.stat().st_size > MAX_TABLE_BYTES:
        raise DatasetError(f"{table} is too large: the limit is {MAX_TABLE_BYTES >> 20} MiB")


def read_text(table: Path) -> str:
    validate_table_size(table)
    data = table.read_bytes()
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        encoding = "'CSV UTF-8'" if table.suffix.lower() == ".csv" else "UTF-8"
        raise DatasetError(f"{table}, line {line}: not UTF-8; save it as {encoding}") from error


def read_leading_text(table: Path) -> str:
    """Its first whole lines, to tell what it is without reading it all."""
    with table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        text = file.read(_LEADING_CHARACTER_COUNT)
        is_whole_file = not file.read(1)
    if is_whole_file:
        return text
    return text.rpartition("\n")[0] or text

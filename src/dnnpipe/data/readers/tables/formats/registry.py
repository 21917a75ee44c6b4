"""The table formats. To add one, write its parser in this package and list its suffix here."""

from pathlib import Path
from typing import Protocol

from dnnpipe.data.readers.tables.formats.cvat import read_cvat
from dnnpipe.data.readers.tables.formats.delimited import read_delimited
from dnnpipe.data.readers.tables.formats.excel import read_excel
from dnnpipe.data.readers.tables.formats.json_lines import read_json_lines
from dnnpipe.data.readers.tables.formats.label_studio import read_label_studio
from dnnpipe.data.readers.tables.formats.parquet import read_parquet
from dnnpipe.data.readers.tables.grid import Grid


class TableParser(Protocol):
    def __call__(self, table: Path, *, preview_only: bool) -> list[Grid]:
        """Each way in which the file can be read as cells, which for most formats is one.

        With `preview_only`, it need not read past the grids' `preview`.

        Raises:
            NoHeaderError: The file is not a label table.
            DatasetError: It is one, but is damaged.
        """


TABLE_PARSERS: dict[str, TableParser] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".xlsx": read_excel,
    ".jsonl": read_json_lines,
    ".json": read_label_studio,
    ".xml": read_cvat,
    ".parquet": read_parquet,
}
# The formats that annotation tools write. Where one labels most images, it takes precedence over
# their directories, which are then only storage.
TOOL_EXPORT_SUFFIXES = (".jsonl", ".json", ".xml", ".parquet")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_PARSERS


def read_grids(table: Path, *, preview_only: bool = False) -> list[Grid]:
    return TABLE_PARSERS[table.suffix.lower()](table, preview_only=preview_only)

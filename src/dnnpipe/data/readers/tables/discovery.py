"""Finding the label tables in a dataset's directory."""

import re
from collections.abc import Mapping
from pathlib import Path

from dnnpipe.data.discovery import list_entries, list_subdirectories
from dnnpipe.data.readers.roles import ColumnNames
from dnnpipe.data.readers.tables.formats.registry import is_table, read_grids
from dnnpipe.data.readers.tables.grid import NoHeaderError
from dnnpipe.data.readers.tables.layout import find_layout
from dnnpipe.data.sample import Split
from dnnpipe.data.split_names import find_split_in_file_name, parse_split
from dnnpipe.errors import DatasetError, MissingExtraError

TableSplits = Mapping[Path, Split | None]
"""Each table, and the split that its name or its directory's stands for."""

# Other text files may number in the thousands, one for each image.
_LIST_NAME = re.compile(r"train|val|test|list|label|annotation", re.IGNORECASE)
_EXCEL_LOCK_PREFIX = "~$"
# With one of these beside each label, a table holds a model's predictions.
_SCORE_KEYS = {"score", "confidence"}


def find_label_tables(root: Path, column_names: ColumnNames) -> TableSplits:
    """Those in a directory, and in its splits' directories, that look like label tables."""
    tables: dict[Path, Split | None] = {}
    # A Hugging Face repository keeps its shards there, perhaps beside a directory of figures.
    for shard in sorted(root.glob("data/*.parquet")):
        if read_header_keys(shard, column_names) is not None:
            tables[shard] = find_split_in_file_name(shard)
    for table in list_table_files(root):
        if _is_label_table(table, column_names):
            tables[table] = find_split_in_file_name(table)
    for directory in list_subdirectories(root):
        if split := parse_split(directory.name):
            for table in list_table_files(directory):
                if _is_label_table(table, column_names):
                    tables[table] = split
    return tables


def list_table_files(directory: Path) -> list[Path]:
    """The files there whose names allow them to be label tables."""
    paths = (Path(entry.path) for entry in list_entries(directory))
    return [
        path
        for path in paths
        if is_table(path)
        and not path.name.startswith(_EXCEL_LOCK_PREFIX)
        and (path.suffix.lower() != ".txt" or _LIST_NAME.search(path.stem))
    ]


def list_csv_files(directory: Path) -> list[Path]:
    """The CSV and TSV files there."""
    return [path for path in list_table_files(directory) if path.suffix.lower() in (".csv", ".tsv")]


def read_header_keys(path: Path, column_names: ColumnNames) -> list[str] | None:
    """Its normalized column names; None if its first rows do not look like a label table's.

    A damaged or ambiguous table counts as one, so that reading it reports the cause.
    """
    try:
        _, layout = find_layout(read_grids(path, preview_only=True), path, column_names)
    except (NoHeaderError, OSError):
        return None
    except (DatasetError, MissingExtraError):
        return []
    return layout.keys


def _is_label_table(path: Path, column_names: ColumnNames) -> bool:
    if "submission" in path.name.lower():
        return False
    keys = read_header_keys(path, column_names)
    return keys is not None and _SCORE_KEYS.isdisjoint(keys)

"""Excel workbooks."""

import warnings
import zipfile
from contextlib import closing, suppress
from pathlib import Path

from dnnpipe.data.readers.tables.grid import (
    MAX_TABLE_BYTES,
    Grid,
    NoHeaderError,
    Record,
    format_cell,
    trim_cells,
)
from dnnpipe.data.readers.tables.layout import Layout, find_layout
from dnnpipe.data.split_names import parse_split
from dnnpipe.errors import DatasetError, explain_missing_extra, summarize_error


def read_excel(table: Path, *, preview_only: bool) -> list[Grid]:
    """The one sheet that is a label table; or one for each split, joined."""
    grids = {name: Grid.from_records(records) for name, records in _read_sheets(table).items()}
    label_sheets = {}
    for name, grid in grids.items():
        with suppress(NoHeaderError):
            _, label_sheets[name] = find_layout([grid], table, {})
    if len(label_sheets) <= 1:
        return [grids[name] for name in label_sheets or grids]
    if not all(map(parse_split, label_sheets)):
        raise DatasetError(
            f"cannot tell which sheet of {table} has the labels: {', '.join(label_sheets)}. "
            f"Keep one, or name them train, validation and test"
        )
    objects = []
    for name, layout in label_sheets.items():
        header = layout.names or _create_header(layout)
        for line, cells in grids[name].iterate_records():
            if line > layout.header_line:
                objects.append((line, dict(zip(header, cells, strict=False)) | {"split": name}))
    return [Grid.from_objects(objects)]


def _create_header(layout: Layout) -> list[str]:
    is_path_first = layout.path_index < layout.label_indices[0]
    return ["path", "label"] if is_path_first else ["label", "path"]


def _read_sheets(table: Path) -> dict[str, list[Record]]:
    with explain_missing_extra():
        import openpyxl

    sheets: dict[str, list[Record]] = {}
    try:
        with zipfile.ZipFile(table) as archive:
            members = archive.infolist()
        xml_bytes = sum(member.file_size for member in members if member.filename.endswith(".xml"))
        if xml_bytes > MAX_TABLE_BYTES:
            raise DatasetError(f"{table} is too large: the limit is {MAX_TABLE_BYTES >> 20} MiB")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions that it would not save.
            with closing(openpyxl.load_workbook(table, read_only=True, data_only=True)) as workbook:
                for sheet in workbook.worksheets:
                    sheet.reset_dimensions()  # Some programs declare too few rows.
                    rows = (trim_cells([*map(format_cell, row)]) for row in sheet.values)
                    sheets[sheet.title] = [
                        Record(line, cells) for line, cells in enumerate(rows, 1) if cells
                    ]
    except DatasetError:
        raise
    except Exception as error:  # Whatever its zip and XML parsers raise.
        raise DatasetError(
            f"{table} is damaged, has a password, or is not an .xlsx file: {summarize_error(error)}"
        ) from error
    return sheets

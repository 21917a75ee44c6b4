"""Parquet files: of paths and labels, or with their images inside, as Hugging Face writes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dnnpipe.data.archive import get_max_extracted_bytes
from dnnpipe.data.archive_cache import extract_to_cache
from dnnpipe.data.readers.tables.grid import MAX_TABLE_BYTES, Grid
from dnnpipe.errors import DatasetError, explain_missing_extra, summarize_error

_BATCH_ROWS = 64
_TYPICAL_ROW_BYTES = 64
_MAX_ROW_COUNT = MAX_TABLE_BYTES // _TYPICAL_ROW_BYTES


def read_parquet(table: Path, *, preview_only: bool) -> list[Grid]:
    with _open_parquet(table) as file:
        if file.metadata.num_rows > _MAX_ROW_COUNT:
            raise DatasetError(f"{table} is too large: the limit is {_MAX_ROW_COUNT:,} rows")
        schema = file.schema_arrow
        image_columns = [field.name for field in schema if _is_image_type(field.type)]
        if len(image_columns) > 1:
            raise DatasetError(
                f"expected one column of images in {table}, got {', '.join(image_columns)}"
            )
        rows = file.read([name for name in schema.names if name not in image_columns]).to_pylist()
        class_names = _get_class_names(schema)
    for row in rows:
        for column in class_names.keys() & row.keys():
            row[column] = _resolve_class_indices(row[column], class_names[column], table)
    if not image_columns:
        return [Grid.from_objects(list(enumerate(rows, 1)))]
    # It replaces any column of the images' original paths.
    objects = [
        (index + 1, row | {"path": _create_row_name(table, index)})
        for index, row in enumerate(rows)
    ]
    extract_images = partial(_extract_images, table, image_columns[0], len(rows))
    return [Grid.from_objects(objects)._replace(extract_images=extract_images)]


@contextmanager
def _open_parquet(table: Path) -> Iterator[Any]:
    with explain_missing_extra():
        import pyarrow
        from pyarrow import parquet

    try:
        with parquet.ParquetFile(table) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > get_max_extracted_bytes(table):
                raise DatasetError(f"{table} unpacks to more than 100 times its size, and 1 GiB")
            yield file
    except pyarrow.ArrowException as error:
        raise DatasetError(
            f"{table} is damaged, or is not Parquet: {summarize_error(error)}"
        ) from error


def _is_image_type(column_type: Any) -> bool:
    return str(column_type).startswith(("binary", "large_binary")) or "bytes: " in str(column_type)


def _get_class_names(schema: Any) -> dict[str, list[str]]:
    """Those of each `ClassLabel` column, or list of them."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        item_feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item_feature, dict) and item_feature.get("_type") == "ClassLabel":
            class_names[column] = item_feature["names"]
    return class_names


def _resolve_class_indices(
    value: int | list[int] | None, names: list[str], table: Path
) -> list[str]:
    """A list, so that no name is taken for several. An index of -1 means no label."""
    values = value if isinstance(value, list) else [value]
    indices = [index for index in values if index is not None]
    if max(indices, default=0) >= len(names):
        raise DatasetError(f"{table} has the label {max(indices)}, but {len(names)} class names")
    return [names[index] for index in indices if index >= 0]


def _create_row_name(table: Path, index: int) -> str:
    return f"{table.name}#{index}"


def _extract_images(table: Path, column: str, row_count: int) -> dict[str, Path]:
    def write_images(directory: Path) -> int:
        byte_count = index = 0
        with _open_parquet(table) as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=[column]):
                for value in batch[0].to_pylist():
                    data = value["bytes"] if isinstance(value, dict) else value
                    if isinstance(value, dict) and data is None:
                        raise DatasetError(
                            f"{table}, row {index + 1}: expected an image's bytes, got only the "
                            f"path {value.get('path')}. Save the dataset with its images embedded"
                        )
                    byte_count += (directory / str(index)).write_bytes(data or b"")
                    index += 1
        return byte_count

    directory = extract_to_cache(table, write_images)
    return {_create_row_name(table, index): directory / str(index) for index in range(row_count)}

"""Copying a Python object to the cache.

A run refers to its dataset by path, so that it can be resumed, evaluated and quantized later.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dnnpipe.data.python_datasets.frames import list_frame_rows
from dnnpipe.data.python_datasets.items import list_item_rows
from dnnpipe.data.python_datasets.writer import TABLE_FILE, DatasetWriter
from dnnpipe.data.readers.roles import ColumnNames, validate_column_names
from dnnpipe.errors import DatasetError, InvalidArgumentError
from dnnpipe.utils.cache import get_cache_directory
from dnnpipe.utils.files import create_staging_directory, report_write_errors
from dnnpipe.utils.locking import lock_name

DatasetLike = Any
"""A path, a pandas DataFrame, or a dataset of (image, label) items with a length."""

_NAME_LENGTH = 16


def resolve_dataset_path(data: DatasetLike, columns: ColumnNames | None = None) -> Path:
    """`data` if it is a path, or else that of its copy, which is the same for the same content."""
    if isinstance(data, (str, os.PathLike)):
        return Path(data)
    validate_column_names(columns or {})
    is_frame = "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)
    is_dataset = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    is_other_container = isinstance(data, (bytes, Mapping, np.ndarray)) or hasattr(data, "iloc")
    if not is_frame and (not is_dataset or is_other_container):
        raise InvalidArgumentError(
            "data",
            f"expected `data` to be a path, a DataFrame, or a Dataset of (image, label) items "
            f"with a length; got {type(data).__name__}",
        )
    if not len(data):
        raise DatasetError(f"the {type(data).__name__} is empty")

    cache_directory = get_cache_directory("datasets")
    with report_write_errors(cache_directory):
        cache_directory.mkdir(0o700, parents=True, exist_ok=True)
    with create_staging_directory(cache_directory) as staging_directory:
        writer = DatasetWriter(staging_directory / "dataset")
        if is_frame:
            rows = list_frame_rows(data, writer, (columns or {}).get("path"))
        else:
            rows = list_item_rows(data, writer)
        directory = cache_directory / writer.write_table(rows)[:_NAME_LENGTH]
        with lock_name(directory):
            if not directory.exists():
                writer.directory.rename(directory)
    return directory / TABLE_FILE

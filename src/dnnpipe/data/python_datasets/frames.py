"""A DataFrame as the rows of a label table. The table reader finds its other columns' roles."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dnnpipe.data.formats import IMAGE_SUFFIX
from dnnpipe.data.image.objects import is_image_object
from dnnpipe.data.python_datasets.writer import DatasetWriter, format_names
from dnnpipe.errors import DatasetError
from dnnpipe.utils.logging import logger
from dnnpipe.utils.progress import track_progress

_SAMPLED_CELL_COUNT = 100
_PREFERRED_NAMES = ("image", "img", "path", "image_path", "filepath", "file")


def list_frame_rows(
    frame: Any, writer: DatasetWriter, path_name: str | None
) -> Iterator[Sequence[object]]:
    """`path_name` is the column that the user has named for the images."""
    names = list(map(str, frame.columns))
    columns = [frame.iloc[:, index] for index in range(len(names))]
    sampled_cells = [list(islice(column.dropna(), _SAMPLED_CELL_COUNT)) for column in columns]
    image_index = _select_image_column(names, sampled_cells, path_name)
    # The reader could take another column of images or of file names for the paths.
    other_indices = [
        index
        for index, cells in enumerate(sampled_cells)
        if index != image_index and not any(_is_image(c) or _is_file_name(c) for c in cells)
    ]
    yield [path_name or "path", *(names[index] for index in other_indices)]

    if missing_count := int(columns[image_index].isna().sum()):
        logger.warning(f"skipped {missing_count} row(s) with no image in '{names[image_index]}'")
    values = (columns[index].astype(object) for index in (image_index, *other_indices))
    rows = zip(*(column.where(column.notna(), None) for column in values), strict=True)
    for row_index, (image, *cells) in enumerate(track_progress(rows, len(frame), "copying")):
        if image is not None:
            yield [writer.store_image(image, row_index), *map(_format_cell, cells)]


def _select_image_column(
    names: list[str], sampled_cells: list[list[object]], path_name: str | None
) -> int:
    candidates = [index for index, cells in enumerate(sampled_cells) if any(map(_is_image, cells))]
    for name in [path_name] if path_name else _PREFERRED_NAMES:
        for index in candidates:
            if names[index].casefold() == name.casefold():
                return index
    if path_name or not candidates:
        subject = f"called '{path_name}'" if path_name else f"of {', '.join(names)}"
        raise DatasetError(
            f"no column {subject} has images, or paths of files that exist from {Path.cwd()}"
        )
    if len(candidates) > 1:
        raise DatasetError(
            f"cannot tell which column has the images: {', '.join(names[i] for i in candidates)}. "
            f'Name it in `columns`, as {{"path": NAME}}'
        )
    return candidates[0]


def _is_image(cell: object) -> bool:
    if isinstance(cell, (str, os.PathLike)):
        return os.path.isfile(os.path.expanduser(cell))  # noqa: PTH111, PTH113 (never raises)
    if isinstance(cell, np.ndarray):
        return cell.ndim >= 2
    if isinstance(cell, Mapping):
        return "bytes" in cell
    return isinstance(cell, bytes) or is_image_object(cell)


def _is_file_name(cell: object) -> bool:
    return isinstance(cell, (str, os.PathLike)) and bool(IMAGE_SUFFIX.search(str(cell)))


def _format_cell(cell: object) -> object:
    """A list of numbers is written as pandas would, so the reader can refuse a one-hot vector."""
    if isinstance(cell, (list, tuple, set, np.ndarray)):
        values = cell.tolist() if isinstance(cell, np.ndarray) else list(cell)
        is_text = all(isinstance(value, str) for value in values)
        return format_names(values) if is_text else f"[{', '.join(map(str, values))}]"
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

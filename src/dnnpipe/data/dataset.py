"""Opening a dataset of any format."""

from pathlib import Path

from dnnpipe.data.readers.factory import read_dataset
from dnnpipe.data.readers.options import ReadOptions
from dnnpipe.data.readers.roles import ColumnNames, validate_column_names
from dnnpipe.data.sample import Splits
from dnnpipe.errors import DatasetError


def open_dataset(
    data: Path, *, multi_label: bool = False, columns: ColumnNames | None = None
) -> Splits:
    """List the samples of a dataset, in any format of docs/data.md. No image is decoded.

    Args:
        data: A directory, an archive, a label table or a file of arrays.
        multi_label: Whether a table's empty cell is an image that has none of the labels.
        columns: The name of a table's column for any of the roles path, label, split and group.

    Returns:
        The samples of each split that has any.

    Raises:
        DatasetError: The dataset is missing, damaged, ambiguous or empty.
        InvalidArgumentError: `columns` has an unknown role, or the dataset has no table.
    """
    options = ReadOptions(multi_label=multi_label, columns=columns or {})
    validate_column_names(options.columns)
    try:
        splits = read_dataset(data, options)
    except OSError as error:
        raise DatasetError(f"cannot read {error.filename or data}: {error.strerror}") from error
    splits = {split: samples for split, samples in splits.items() if samples}
    if not splits:
        raise DatasetError(
            f"found no labeled images in {data}; expected {data / 'CLASS' / 'image.jpg'}, "
            f"a table of paths and labels, or another layout of docs/data.md"
        )
    return splits

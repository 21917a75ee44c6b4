"""A torch or Hugging Face dataset, or a list of items, as the rows of a label table."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.python_datasets.writer import DatasetWriter, format_names
from dnnpipe.errors import DatasetError
from dnnpipe.utils.progress import track_progress

_IMAGE_KEYS = ("image", "img")
_LABEL_KEYS = ("label", "labels", "target")


class _Item(NamedTuple):
    cell: str
    label: NDArray[Any]
    """Flat: names, class indices, or a 0 or 1 for each class."""
    class_names: Sequence[str] | None
    split: object


def list_item_rows(dataset: Any, writer: DatasetWriter) -> Iterator[Sequence[object]]:
    indices = track_progress(range(len(dataset)), len(dataset), "copying")
    items = [_read_item(dataset, index, writer) for index in indices]
    # Only all labels together tell [0, 1] as two class indices from [0, 1] as a one-hot vector.
    length = len(items[0].label)
    is_multi_hot = length > 1 and all(
        len(item.label) == length and set(item.label.tolist()) <= {0, 1} for item in items
    )
    has_splits = any(item.split for item in items)
    yield ["path", "class", "split"][: 2 + has_splits]
    for item in items:
        values = np.flatnonzero(item.label) if is_multi_hot else item.label
        names = format_names(_name_classes(values, item.class_names))
        yield [item.cell, names, item.split][: 2 + has_splits]


def _read_item(dataset: Any, row_index: int, writer: DatasetWriter) -> _Item:
    dataset, index = _unwrap_dataset(dataset, row_index)
    has_own_labels = getattr(dataset, "target_transform", None) is None
    # Its files are used as they are, because training does its own resizing and augmentation.
    has_files = type(dataset).__name__ == "ImageFolder" and has_own_labels
    item = dataset.samples[index] if has_files else dataset[index]
    split = None
    if isinstance(item, Mapping):
        split = item.get("split")
        item = [item[key] for keys in (_IMAGE_KEYS, _LABEL_KEYS) for key in keys if key in item]
    if not isinstance(item, (tuple, list)) or len(item) != 2:
        raise DatasetError(
            f"expected item {row_index} to be (image, label), or a dict with those keys; "
            f"got {type(item).__name__}"
        )
    image, label = item
    return _Item(
        writer.store_image(image, row_index),
        np.array(label.tolist() if hasattr(label, "tolist") else label).ravel(),
        _find_class_names(dataset) if has_own_labels else None,
        split,
    )


def _unwrap_dataset(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset inside torch's wrappers, which is what knows the class names."""
    match type(dataset).__name__:
        case "Subset":
            return _unwrap_dataset(dataset.dataset, int(dataset.indices[index]))
        case "ConcatDataset":
            part = bisect_right(dataset.cumulative_sizes, index)
            start = dataset.cumulative_sizes[part - 1] if part else 0
            return _unwrap_dataset(dataset.datasets[part], index - start)
    return dataset, index


def _find_class_names(dataset: Any) -> Sequence[str] | None:
    names = getattr(dataset, "classes", None)
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # Hugging Face.
        for key in features.keys() & _LABEL_KEYS:
            names = getattr(getattr(features[key], "feature", features[key]), "names", None)
    return names if isinstance(names, (list, tuple, np.ndarray)) else None  # type: ignore[return-value]


def _name_classes(values: NDArray[Any], class_names: Sequence[str] | None) -> list[object]:
    if values.dtype.kind == "U" or not values.size:
        return list(values)
    if not (values.dtype.kind in "biuf" and (values % 1 == 0).all() and values.min() >= 0):
        raise DatasetError(
            f"expected a label to be a name, a class index, a list of either, or a 0 or 1 for "
            f"each class; got {values.tolist()}"
        )
    indices = values.astype(int).tolist()
    if class_names is not None and max(indices) >= len(class_names):
        raise DatasetError(f"the label {max(indices)} is not an index of the dataset's classes")
    return [index if class_names is None else class_names[index] for index in indices]

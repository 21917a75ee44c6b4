"""The binary versions of CIFAR-10 and CIFAR-100."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dnnpipe.data.discovery import list_entries
from dnnpipe.data.readers.arrays import MAX_ARRAY_BYTES, create_samples, resolve_class_names
from dnnpipe.data.readers.options import ReadOptions
from dnnpipe.data.sample import Split, Splits
from dnnpipe.errors import DatasetError


class _Variant(NamedTuple):
    batch_name: re.Pattern[str]
    names_file: str
    label_bytes: int


_CIFAR_10 = _Variant(re.compile(r"(data_batch_\d+|test_batch)\.bin"), "batches.meta.txt", 1)
_CIFAR_100 = _Variant(re.compile(r"(train|test)\.bin"), "fine_label_names.txt", 2)
_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE
_PICKLED_FILES = ({"data_batch_1", "batches.meta"}, {"train", "test", "meta"})


def is_cifar_directory(root: Path) -> bool:
    file_names = {entry.name for entry in list_entries(root) if entry.is_file()}
    return (
        _CIFAR_100.names_file in file_names
        or any(map(_CIFAR_10.batch_name.fullmatch, file_names))
        or any(names <= file_names for names in _PICKLED_FILES)
    )


def read_cifar_directory(root: Path, options: ReadOptions) -> Splits:
    """Each record is a label (after a coarse one, in CIFAR-100), then planes of R, G and B."""
    variant = _CIFAR_100 if (root / _CIFAR_100.names_file).exists() else _CIFAR_10
    paths = [
        Path(entry.path) for entry in list_entries(root) if variant.batch_name.fullmatch(entry.name)
    ]
    if not paths:
        raise DatasetError(
            f"{root} has no binary CIFAR batches. The Python version is made of pickles, which "
            f"are never loaded; download the binary version"
        )
    if sum(path.stat().st_size for path in paths) > MAX_ARRAY_BYTES:
        raise DatasetError(f"{root} is too large: the limit is {MAX_ARRAY_BYTES >> 30} GiB")
    record_bytes = variant.label_bytes + _IMAGE_BYTES
    splits: Splits = {}
    for path in paths:
        data = np.fromfile(path, np.uint8)
        if not data.size or data.size % record_bytes:
            raise DatasetError(f"{path} is truncated: expected records of {record_bytes} bytes")
        records = data.reshape(-1, record_bytes)
        planes = records[:, variant.label_bytes :].reshape(-1, 3, _SIDE, _SIDE)
        images = np.ascontiguousarray(planes[:, ::-1].transpose(0, 2, 3, 1))
        class_indices = records[:, variant.label_bytes - 1].tolist()
        labels = resolve_class_names(class_indices, root / variant.names_file)
        split: Split = "test" if path.name.startswith("test") else "train"
        splits.setdefault(split, []).extend(create_samples(path.stem, images, labels))
    return splits

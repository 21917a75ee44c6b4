"""Datasets in MNIST's IDX format."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from dnnpipe.data.discovery import list_entries
from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.readers.arrays import (
    CLASS_NAMES_FILE,
    MAX_ARRAY_BYTES,
    create_samples,
    resolve_class_names,
)
from dnnpipe.data.readers.options import ReadOptions
from dnnpipe.data.sample import Sample, Splits
from dnnpipe.data.split_names import parse_split
from dnnpipe.errors import DatasetError

_FILE_NAME = re.compile(r"(.*?)[-_.]?(images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
_GZIP_SIGNATURE = b"\x1f\x8b"
_UNSIGNED_BYTE_TYPE = 8


def is_idx_directory(root: Path) -> bool:
    return bool(_find_files(root))


def read_idx_directory(root: Path, options: ReadOptions) -> Splits:
    files_by_prefix = _find_files(root)
    splits: Splits = {}
    for prefix, files in files_by_prefix.items():
        if "labels" not in files:
            raise DatasetError(f"{files['images']} has no labels file beside it")
        if "images" not in files:
            raise DatasetError(f"{files['labels']} has no images file beside it")
        split = parse_split(prefix) or "all"
        if split in splits or (split == "all" and len(files_by_prefix) > 1):
            raise DatasetError(
                f"cannot tell which split {files['images']} is; expected one pair of files for "
                f"each of train, val and test (or t10k)"
            )
        splits[split] = _read_samples(prefix, files["images"], files["labels"])
    return splits


def _find_files(root: Path) -> dict[str, dict[str, Path]]:
    """For each prefix such as `train`, the paths of its "images" and "labels" files."""
    files_by_prefix: dict[str, dict[str, Path]] = {}
    for entry in list_entries(root):
        if (match := _FILE_NAME.fullmatch(entry.name)) and entry.is_file():
            files = files_by_prefix.setdefault(match[1], {})
            # A file may be there both compressed and not; one is enough.
            files.setdefault(match[2].lower(), Path(entry.path))
    return files_by_prefix


def _read_samples(prefix: str, images_path: Path, labels_path: Path) -> list[Sample]:
    images = read_idx(images_path, dimension_count=3)
    labels = read_idx(labels_path, dimension_count=1)
    if len(images) != len(labels):
        raise DatasetError(
            f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels"
        )
    names = resolve_class_names(labels.tolist(), images_path.with_name(CLASS_NAMES_FILE))
    return create_samples(prefix, images, names)


def read_idx(path: Path, dimension_count: int) -> ImageArray:
    """The unsigned bytes of one IDX file, gzipped or not."""
    with path.open("rb") as raw_file:
        # By content, not name: browsers decompress these downloads and keep the ".gz".
        is_compressed = raw_file.peek(len(_GZIP_SIGNATURE)).startswith(_GZIP_SIGNATURE)
        file = gzip.GzipFile(fileobj=raw_file) if is_compressed else raw_file
        try:
            if file.read(4) != bytes([0, 0, _UNSIGNED_BYTE_TYPE, dimension_count]):
                raise DatasetError(
                    f"{path} is not an IDX file of {dimension_count}-dimensional bytes"
                )
            shape = struct.unpack(f">{dimension_count}I", file.read(4 * dimension_count))
            byte_count = math.prod(shape)
            if not 0 < byte_count <= MAX_ARRAY_BYTES:
                raise DatasetError(
                    f"{path} declares {byte_count} bytes; "
                    f"expected 1 byte to {MAX_ARRAY_BYTES >> 30} GiB"
                )
            data = file.read(byte_count + 1)
        except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
            raise DatasetError(f"{path} is damaged or truncated: {error}") from error
    if len(data) != byte_count:
        raise DatasetError(
            f"{path} is {'truncated' if len(data) < byte_count else 'too long'}: "
            f"its header declares {byte_count} bytes of data"
        )
    return np.frombuffer(data, np.uint8).reshape(shape)

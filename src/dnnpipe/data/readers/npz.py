"""NumPy `.npz` archives, as Keras and MedMNIST publish them. Nothing is unpickled."""

import re
import zipfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from dnnpipe.data.class_names import validate_class_names
from dnnpipe.data.image.arrays import CHANNEL_SHAPES
from dnnpipe.data.readers.arrays import (
    CLASS_NAMES_FILE,
    MAX_ARRAY_BYTES,
    create_samples,
    reshape_to_squares,
    resolve_class_names,
)
from dnnpipe.data.readers.options import ReadOptions
from dnnpipe.data.sample import Sample, Split, Splits
from dnnpipe.data.split_names import parse_split
from dnnpipe.errors import DatasetError, summarize_error
from dnnpipe.utils.logging import logger

Array = NDArray[Any]

_ROLE_WORDS = {
    "images": "x|images?|imgs?|data|features|arr_0",
    "labels": "y|labels?|targets?|arr_1",
}
_NAMES_KEYS = ("classes", "class_names", "label_names", "target_names")
# Fractional pixels with a maximum above 1 and up to this were standardized.
_MAX_STANDARDIZED_VALUE = 16
_RGBA_TO_BGRA = [2, 1, 0, 3]


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_npz(path: Path, options: ReadOptions) -> Splits:
    """Color images are taken to be RGB, as NumPy's users store them."""
    arrays = _load_arrays(path)
    names = next((arrays.pop(key) for key in _NAMES_KEYS if key in arrays), None)
    pairs = _pair_arrays(arrays, path)
    # One scale for every split: a dark split must not be scaled up by itself.
    max_value = max(float(pair["images"].max(initial=0)) for pair in pairs.values())
    splits: Splits = {}
    for split, pair in pairs.items():
        images = _convert_images(pair["images"], max_value, path)
        splits[split] = _create_split(split, images, pair["labels"], names, path)
    return splits


def _load_arrays(path: Path) -> dict[str, Array]:
    """Those whose keys name images, labels or class names."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise DatasetError(f"{path} is too large: the limit is {MAX_ARRAY_BYTES >> 30} GiB")
            arrays = {}
            for member_name in archive.namelist():
                key = member_name.removesuffix(".npy")
                if key in _NAMES_KEYS or _parse_key(key):
                    arrays[key] = _read_array(archive, member_name, path)
            return arrays
    except (EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DatasetError(
            f"{path} is damaged, or is not an .npz: {summarize_error(error)}"
        ) from error


def _read_array(archive: zipfile.ZipFile, member_name: str, path: Path) -> Array:
    """NumPy raises ValueError for objects as for damage, so the header tells them apart."""
    with archive.open(member_name) as file:
        if npy_format.read_magic(file) == (1, 0):
            _, _, dtype = npy_format.read_array_header_1_0(file)
        else:
            _, _, dtype = npy_format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise DatasetError(
            f"{path} holds Python objects, which are never unpickled; save numbers or strings"
        )
    with archive.open(member_name) as file:
        return npy_format.read_array(file, allow_pickle=False)


def _pair_arrays(arrays: dict[str, Array], path: Path) -> dict[Split, dict[str, Array]]:
    """The "images" and "labels" of each split that has both."""
    pairs: dict[Split, dict[str, Array]] = defaultdict(dict)
    for key, array in arrays.items():
        if parsed_key := _parse_key(key):
            split, role = parsed_key
            if role in pairs[split]:
                raise DatasetError(
                    f"{path} has two arrays of {role}, one of them '{key}'; keep one"
                )
            pairs[split][role] = array
    complete_pairs = {split: pair for split, pair in pairs.items() if len(pair) == 2}
    if not complete_pairs or ("all" in pairs and len(pairs) > 1):
        raise DatasetError(
            f"expected {path} to have the arrays x and y, or x_train, y_train, x_test and y_test"
        )
    for split, pair in pairs.items():
        if split not in complete_pairs:
            [role] = pair
            logger.warning(f"left out the {split} {role} of {path}: they have no match")
        elif pair["images"].dtype.kind not in "buif":
            raise DatasetError(f"expected pixels in {path}, got values of {pair['images'].dtype}")
    return complete_pairs


def _parse_key(key: str) -> tuple[Split, str] | None:
    """As in `x_train`, `trainX`, `val_labels` and `images`."""
    for role, words in _ROLE_WORDS.items():
        for pattern in (rf"(?:{words})[-_]?(.*)", rf"(.*?)[-_]?(?:{words})"):
            match = re.fullmatch(pattern, key, re.IGNORECASE)
            if not match:
                continue
            split = parse_split(match[1]) if match[1] else "all"
            if split:
                return split, role
    return None


def _convert_images(array: Array, max_value: float, path: Path) -> Array:
    """N x H x W, or N x H x W x C in OpenCV's order, of uint8 or uint16."""
    if array.ndim == 2:
        array = reshape_to_squares(array, path)
    if array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[3] not in (1, 3, 4):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim not in (3, 4) or array.shape[3:] not in CHANNEL_SHAPES:
        raise DatasetError(
            f"expected the images of {path} as N x H x W, N x H x W x C or N x C x H x W, with 1 "
            f"or 3 channels; got shape {array.shape}"
        )
    if array.dtype not in (np.uint8, np.uint16):
        array = _convert_to_uint8(array, max_value, path)
    if array.shape[3:] in ((3,), (4,)):
        array = array[..., _RGBA_TO_BGRA[: array.shape[3]]]
    return np.ascontiguousarray(array)


def _convert_to_uint8(array: Array, max_value: float, path: Path) -> Array:
    is_unit_range = max_value <= 1
    is_integral = array.dtype.kind in "biu" or bool((array == array.round()).all())
    is_in_range = array.min(initial=0) >= 0 and max_value <= 255
    if not is_in_range or not (is_unit_range or is_integral or max_value > _MAX_STANDARDIZED_VALUE):
        raise DatasetError(
            f"expected the pixels of {path} from 0 to 1 or from 0 to 255, got {array.min():g} "
            f"to {max_value:g}. Save them before they are normalized"
        )
    scale = 255 if is_unit_range else 1
    pixels: Array = np.rint(array * scale).astype(np.uint8)
    return pixels


def _create_split(
    prefix: str, images: Array, labels: Array, names: Array | None, path: Path
) -> list[Sample]:
    if labels.shape[:1] != images.shape[:1] or labels.ndim > 2:
        raise DatasetError(f"{path} has {len(images)} images, but labels of shape {labels.shape}")
    if labels.shape[1:] in ((), (1,)):
        return create_samples(prefix, images, _resolve_labels(labels.ravel(), names, path))
    if not np.isin(labels, (0, 1)).all():
        raise DatasetError(f"expected one label for each image in {path}, or rows of 0 and 1")
    class_names = _resolve_labels(np.arange(labels.shape[1]), names, path)
    is_one_hot = (labels.sum(1) == 1).all()
    if is_one_hot:
        return create_samples(prefix, images, [class_names[index] for index in labels.argmax(1)])

    rarest_first = np.argsort(labels.sum(0), kind="stable")
    label_lists = [[class_names[index] for index in rarest_first if row[index]] for row in labels]
    rarest_labels = [label_list[0] if label_list else "" for label_list in label_lists]
    samples = create_samples(prefix, images, rarest_labels)
    return [
        sample._replace(labels=tuple(sorted(label_list)))
        for sample, label_list in zip(samples, label_lists, strict=True)
    ]


def _resolve_labels(labels: Array, names: Array | None, path: Path) -> list[str]:
    if labels.dtype.kind in "US":
        return _decode_names(labels, path)
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise DatasetError(f"expected whole numbers or names as the labels of {path}")
    indices = labels.astype(int).tolist()
    if names is None:
        return resolve_class_names(indices, path.with_name(CLASS_NAMES_FILE))
    class_names = _decode_names(names.ravel(), path)
    if not set(indices) <= set(range(len(class_names))):
        raise DatasetError(f"{path} has {len(class_names)} class names, and labels outside them")
    return [class_names[index] for index in indices]


def _decode_names(names: Array, path: Path) -> list[str]:
    texts = [
        name.decode(errors="replace") if isinstance(name, bytes) else str(name)
        for name in names.tolist()
    ]
    return validate_class_names(texts, str(path))

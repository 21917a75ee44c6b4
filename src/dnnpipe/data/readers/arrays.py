"""What the formats that hold their images as arrays have in common."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dnnpipe.data.class_names import read_label_map
from dnnpipe.data.sample import Sample
from dnnpipe.errors import DatasetError

MAX_ARRAY_BYTES = 4 * 2**30
CLASS_NAMES_FILE = "classes.txt"


def create_samples(prefix: str, images: NDArray[Any], labels: Sequence[str]) -> list[Sample]:
    pairs = enumerate(zip(images, labels, strict=True))
    return [Sample(f"{prefix}#{index}", label, image) for index, (image, label) in pairs]


def resolve_class_names(indices: Sequence[int], names_path: Path) -> list[str]:
    """The name of each class index, from a label file; without that file, the index itself."""
    if not names_path.exists():
        return list(map(str, indices))
    names = read_label_map(names_path)
    if missing_indices := set(indices) - names.keys():
        raise DatasetError(
            f"{names_path} names {len(names)} classes, but the labels go up to {max(indices)} "
            f"and it has no name for {min(missing_indices)}"
        )
    indices_by_name: dict[str, int] = {}
    for index, name in names.items():
        if indices_by_name.setdefault(name, index) != index:
            raise DatasetError(f"{names_path} names the class '{name}' twice")
    return [names[index] for index in indices]


def reshape_to_squares(rows: NDArray[Any], source: Path) -> NDArray[Any]:
    """Flat rows as gray images. Color has no standard order as a row."""
    side = math.isqrt(rows.shape[1])
    if side * side != rows.shape[1]:
        raise DatasetError(
            f"{source} has {rows.shape[1]} values for each image, which is not a square number; "
            f"save them as an .npz of N x H x W or N x H x W x 3"
        )
    return rows.reshape(-1, side, side)

"""Datasets whose labels are in the file names, as in `cat.17.jpg` and `great_pyrenees_3.jpg`."""

import re
from collections import Counter
from pathlib import Path

from dnnpipe.data.class_names import validate_class_names
from dnnpipe.data.discovery import list_images
from dnnpipe.data.sample import Sample
from dnnpipe.data.split_names import parse_split
from dnnpipe.errors import DatasetError
from dnnpipe.utils.logging import logger

_LABEL = r"(?P<label>[^\W\d_](?:\D*[^\W\d_])?)"
_LABEL_THEN_NUMBER = re.compile(rf"{_LABEL}[-_. (]*\d[-_. ()\d]*")
_NUMBER_THEN_LABEL = re.compile(rf"\d[-_. \d]*{_LABEL}")
# What cameras and programs put before a number.
_GENERIC_PREFIX = re.compile(
    r"im(g|age)?|dsc[nf]?|pxl|dji|gopr|p|pic(ture)?|photo|frame|screen ?shot|scan|capture|mvimg",
    re.IGNORECASE,
)
_MIN_MEAN_CLASS_SIZE = 2
_MIN_LABELED_FRACTION = 0.5


def read_labels_from_file_names(directory: Path, root: Path) -> list[Sample]:
    """The images directly in `directory`; none, unless their names give two or more classes."""
    paths = list_images(directory)
    labels = max(
        [_parse_label(_LABEL_THEN_NUMBER, path) for path in paths],
        [_parse_label(_NUMBER_THEN_LABEL, path) for path in paths],
        key=_count_labeled,
    )
    class_sizes = Counter(filter(None, labels))
    min_labeled_count = max(
        _MIN_MEAN_CLASS_SIZE * len(class_sizes), _MIN_LABELED_FRACTION * len(paths)
    )
    if len(class_sizes) < 2 or class_sizes.total() < min_labeled_count:
        return []
    if unlabeled_paths := [path for path, label in zip(paths, labels, strict=True) if not label]:
        raise DatasetError(
            f"the file names in {directory} give labels, such as '{next(iter(class_sizes))}', but "
            f"{unlabeled_paths[0].name} gives none; rename or move it"
        )
    validate_class_names(list(class_sizes), str(directory))
    logger.info(
        f"the labels in {directory} are in the file names: {paths[0].name} is '{labels[0]}'"
    )
    return [
        Sample(path.relative_to(root).as_posix(), label, path)
        for path, label in zip(paths, labels, strict=True)
    ]


def _parse_label(pattern: re.Pattern[str], path: Path) -> str:
    match = pattern.fullmatch(path.stem)
    label = match["label"] if match else ""
    is_other_split = parse_split(label) not in (None, "train")
    return "" if _GENERIC_PREFIX.fullmatch(label) or is_other_split else label


def _count_labeled(labels: list[str]) -> int:
    return sum(map(bool, labels))

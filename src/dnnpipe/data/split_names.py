"""Recognizing the names of splits in directory names, file names and table cells."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from dnnpipe.data.sample import Sample, Split, Splits

_SPLIT_WORDS: dict[Split, str] = {
    "train": "train|training",
    "validation": "val|valid|validation|validate|dev|eval",
    "test": "test|testing|t10k",
}
_CAMEL_CASE_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")
_CACHED_NAME_COUNT = 1024


@lru_cache(_CACHED_NAME_COUNT)
def parse_split(name: str) -> Split | None:
    """The split that a name such as `Train`, `valid` or `seg_test` stands for."""
    for split, words in _SPLIT_WORDS.items():
        if re.fullmatch(rf"(.*[-_ ])?({words})([-_ ]?(set|data|images))?", name, re.IGNORECASE):
            return split
    return None


def find_split_in_file_name(path: Path) -> Split | None:
    """As in `train_labels.csv` and `trainLabels.csv`."""
    return _find_first_split(_CAMEL_CASE_WORD.findall(path.stem))


def split_by_directory(samples: list[Sample], depths: slice = slice(None)) -> Splits:
    """Split by the directories at these depths, if every sample is in one such as `train`."""
    # Absolute paths share directories above the dataset, which may be called `dev` or `test`.
    paths = [sample.name.split("/")[:-1] for sample in samples]
    is_absolute = bool(samples) and Path(samples[0].name).is_absolute()
    # On lists it compares whole names.
    shared_count = len(os.path.commonprefix(paths)) if is_absolute else 0  # noqa: RUF071
    splits: Splits = {}
    for sample, path in zip(samples, paths, strict=True):
        directory_names = path[shared_count:]
        split = _find_first_split(directory_names[depths])
        if split is None:
            return {"all": samples}
        splits.setdefault(split, []).append(sample)
    return splits if "train" in splits and len(splits) > 1 else {"all": samples}


def _find_first_split(names: Iterable[str]) -> Split | None:
    return next(filter(None, map(parse_split, names)), None)

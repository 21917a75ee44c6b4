"""Datasets laid out as a directory per class, with or without a directory per split above them."""

import re
from pathlib import Path

from dnnpipe.data.discovery import (
    is_directory,
    list_entries,
    list_images,
    list_subdirectories,
    walk_images,
)
from dnnpipe.data.readers.file_names import read_labels_from_file_names
from dnnpipe.data.sample import Sample, Split, Splits
from dnnpipe.data.split_names import parse_split, split_by_directory
from dnnpipe.errors import DatasetError
from dnnpipe.utils.logging import escape_unprintable, logger

_UNLABELED_NAME = re.compile(r"(un|no|not|to)[-_ ]?label(l?ed|s)?([-_ ].*)?", re.I)
# Beside the splits, these hold images to predict or a tool's results.
_PREDICTION_NAME = re.compile(
    r"(.*[-_ ])?(pred|predict|predictions?|inference|runs?|results?|outputs?|samples?|test\d+)",
    re.I,
)
_COMPANION_NAME = re.compile(r"test\d+|annotations", re.I)
# The single directory that people put in a test split so that ImageFolder accepts it.
_PLACEHOLDER_NAME = re.compile(r"unknown|none|dummy|all|data|im(g|age)s?|test.*|0", re.I)
_DEPTH_BELOW_CLASS = slice(1, 2)

_SplitDirectories = dict[Path, Split]
"""The directories that are named like a split."""


def read_class_directories(root: Path) -> Splits:
    """Read SPLIT/CLASS/, CLASS/ or CLASS/SPLIT/, or else labels that are in the file names."""
    directories = [
        directory
        for directory in list_subdirectories(root)
        if not _is_unlabeled(directory) and _has_images(directory)
    ]
    split_directories = {
        directory: split for directory in directories if (split := parse_split(directory.name))
    }
    other_directories = [path for path in directories if path not in split_directories]

    # A directory of images called "train" beside "bus" and "car" is a class, not a split.
    class_parents = [
        path for path in split_directories if any(map(_has_images, _list_classes(path)))
    ]
    if class_parents:
        _skip_other_directories(root, other_directories, class_parents)
        return _read_split_directories(root, split_directories)
    if splits := _read_flat_directories(root, split_directories, other_directories):
        return splits
    if directories and len(set(split_directories.values())) == len(directories):
        raise DatasetError(
            f"{directories[0]} holds images but no class directories; "
            f"expected {directories[0] / 'CLASS' / 'image.jpg'}"
        )
    return split_by_directory(_read_classes(root, root), _DEPTH_BELOW_CLASS)


def _read_classes(parent: Path, root: Path) -> list[Sample]:
    """The images in each subdirectory of `parent`, named by their paths from `root`."""
    samples: list[Sample] = []
    for directory in list_subdirectories(parent):
        if _is_unlabeled(directory):
            _warn_unlabeled(directory)
            continue
        label = directory.name
        if escape_unprintable(label) != label:
            raise DatasetError(
                f"the class directory {directory} has a control character in its name, or a name "
                f"that is not UTF-8; rename it"
            )
        paths = list(map(Path, walk_images(directory)))
        if not paths:
            logger.warning(f"skipped {directory}: it holds no images")
        samples += [Sample(path.relative_to(root).as_posix(), label, path) for path in paths]
    unsorted_count = len(list_images(parent))
    if unsorted_count and (samples or parent != root):
        logger.warning(
            f"skipped {unsorted_count} image(s) directly in {parent}: "
            f"they are in no class directory"
        )
    return samples


def _read_split_directories(root: Path, split_directories: _SplitDirectories) -> Splits:
    directory_by_split = {split: directory for directory, split in split_directories.items()}
    for directory, split in split_directories.items():
        if directory_by_split[split] != directory:
            raise DatasetError(
                f"cannot tell whether {directory} and {directory_by_split[split]} are classes: "
                f"both are named like a {split} split. Rename or merge them"
            )
    train_directory = directory_by_split.get("train")
    splits: Splits = {}
    for split, directory in directory_by_split.items():
        classes = _list_classes(directory)
        if train_directory and len(classes) == 1 and _is_placeholder(classes[0], train_directory):
            _warn_unlabeled(classes[0])
        else:
            splits[split] = _read_classes(_unwrap_split(directory), root)
    return splits


def _skip_other_directories(
    root: Path, other_directories: list[Path], class_parents: list[Path]
) -> None:
    """Warn of each directory beside the splits. Raise if one could make the splits classes."""
    for directory in filter(_is_unlabeled, list_subdirectories(root)):
        _warn_unlabeled(directory)
    class_names = {path.name for parent in class_parents for path in _list_classes(parent)}
    for directory in other_directories:
        has_classes = any(path.name in class_names for path in list_subdirectories(directory))
        could_be_class = len(class_parents) == 1 and not _PREDICTION_NAME.fullmatch(directory.name)
        if has_classes or could_be_class:
            raise DatasetError(
                f"cannot tell whether {root} holds splits or classes: {class_parents[0].name} "
                f"looks like a split and {directory.name} does not. Move or rename one of them"
            )
        _warn_unlabeled(directory)


def _read_flat_directories(
    root: Path, split_directories: _SplitDirectories, other_directories: list[Path]
) -> Splits:
    """Splits, or one directory, whose labels are in the file names. Empty if there are classes."""
    image_directories = _select_flat_directories(root, split_directories, other_directories)
    splits = {
        split: samples
        for directory, split in image_directories.items()
        if (samples := read_labels_from_file_names(_unwrap_split(directory), root))
    }
    if not splits:
        return {}
    for directory in list_subdirectories(root):
        if image_directories.get(directory) not in splits:
            _warn_unlabeled(directory)
    return {"all": splits["train"]} if list(splits) == ["train"] else splits


def _select_flat_directories(
    root: Path, split_directories: _SplitDirectories, other_directories: list[Path]
) -> _SplitDirectories:
    if split_directories:
        has_distinct_splits = len(set(split_directories.values())) == len(split_directories)
        has_classes = not all(_PREDICTION_NAME.fullmatch(path.name) for path in other_directories)
        return split_directories if has_distinct_splits and not has_classes else {}
    # Without a split, `run` and `sample` may be classes.
    candidates = [path for path in other_directories if not _COMPANION_NAME.fullmatch(path.name)]
    if len(candidates) > 1:
        return {}
    return {candidates[0] if candidates else root: "all"}


def _is_unlabeled(directory: Path) -> bool:
    name = directory.name.lower()
    if name == "runs":  # A class may be called so, but a tool's results are in subdirectories.
        return all(map(is_directory, list_entries(directory)))
    if name in ("test1", "seg_pred"):  # Unless the classes are tests 1, 2 and so on.
        siblings = list_subdirectories(directory.parent)
        return not any(sibling.name.lower() in ("test0", "test2") for sibling in siblings)
    if not _UNLABELED_NAME.fullmatch(directory.name):
        return False
    # Beside `torn_label`, `no_label` is a class too.
    return not any(
        "label" in sibling.name.lower() and not _UNLABELED_NAME.fullmatch(sibling.name)
        for sibling in list_subdirectories(directory.parent)
    )


def _is_placeholder(class_directory: Path, train_directory: Path) -> bool:
    if not _PLACEHOLDER_NAME.fullmatch(class_directory.name):
        return False
    return class_directory.name not in {path.name for path in _list_classes(train_directory)}


def _warn_unlabeled(directory: Path) -> None:
    if image_count := sum(1 for _ in walk_images(directory)):
        logger.warning(
            f"left out {directory}: its {image_count} image(s) are unlabeled. "
            f"To learn from them, pass it as `unlabeled`"
        )


def _has_images(directory: Path) -> bool:
    return any(walk_images(directory))


def _list_classes(split_directory: Path) -> list[Path]:
    return list_subdirectories(_unwrap_split(split_directory))


def _unwrap_split(split_directory: Path) -> Path:
    """Extracting `seg_train.zip` leaves the classes in `seg_train/seg_train`."""
    children = list_subdirectories(split_directory)
    if len(children) == 1 and children[0].name == split_directory.name:
        return children[0]
    return split_directory

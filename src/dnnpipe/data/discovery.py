"""Finding the images in the files, directories and glob patterns that a user names."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from dnnpipe.data.formats import VIDEO_SUFFIX, is_image
from dnnpipe.errors import PictureError
from dnnpipe.utils.files import PathLike

FileFilter = Callable[[str], bool]

# A run directory may lie inside its dataset, where its plots must not become a class.
RUN_HISTORY_FILE = "history.json"
RUN_PLOT_FILES = ("curves.png", "sweep.png")

_DIGITS = re.compile("[0-9]+")
_GLOB_CHARACTER = re.compile(r"[*?[]")
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


def find_images(source: PathLike) -> Iterator[str]:
    """The images that a file, a directory or a glob stands for. Only a `str` can be a glob.

    A file that is named, and whatever `*.mp4` matches, is yielded without a check of its format.
    """
    name = os.fspath(source)
    if os.path.isdir(name):  # noqa: PTH112 (Path("") is the working directory, and it can raise)
        paths = walk_images(name)
        empty_message = "this directory holds no images (a video is read only by file name or glob)"
    elif isinstance(source, str) and _GLOB_CHARACTER.search(name) and not os.path.lexists(name):
        paths = _expand_glob(name)
        empty_message = "no such file, and no image matches it as a pattern"
    else:
        yield name
        return
    first_path = next(paths, None)
    if first_path is None:
        raise PictureError(empty_message)
    yield first_path
    yield from paths


def walk_images(directory: PathLike) -> Iterator[str]:
    """Every image below a directory, in natural order, and any directory that cannot be listed."""
    return _walk_files(directory, is_image, frozenset())


def list_entries(directory: PathLike) -> list[os.DirEntry[str]]:
    """A directory's entries in natural order, without hidden files and system directories."""
    with os.scandir(directory) as all_entries:
        entries = [entry for entry in all_entries if not is_ignored_name(entry.name)]
    if any(entry.name == RUN_HISTORY_FILE for entry in entries):
        entries = [entry for entry in entries if entry.name not in RUN_PLOT_FILES]
    return sorted(entries, key=lambda entry: get_natural_sort_key(entry.name))


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in list_entries(directory) if is_directory(entry)]


def list_images(directory: Path) -> list[Path]:
    """The images that are directly in `directory`."""
    files = (entry for entry in list_entries(directory) if not is_directory(entry))
    return [Path(file.path) for file in files if is_image(file.path)]


def is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symlink that points at itself.
        return False


def get_natural_sort_key(name: str) -> str:
    """A sort key that puts 2 before 10. One string keeps a large directory's keys small."""
    return f"{_DIGITS.sub(_prefix_with_length, name.casefold())}\0\0{name}"


def _prefix_with_length(number: re.Match[str]) -> str:
    digits = number[0].lstrip("0")
    return f"\0{chr(len(digits) + 1)}{digits}"


def _walk_files(
    directory: PathLike, file_filter: FileFilter, ancestors: frozenset[Path]
) -> Iterator[str]:
    real_path = Path(directory).resolve()
    if real_path in ancestors:  # A symlink loop.
        return
    try:
        entries = list_entries(directory)
    except OSError:
        yield os.fspath(directory)
        return
    for entry in entries:
        if is_directory(entry):
            yield from _walk_files(entry.path, file_filter, ancestors | {real_path})
        elif file_filter(entry.path):
            yield entry.path


def _expand_glob(pattern: str) -> Iterator[str]:
    # Directories that exist are taken literally: "photos [2024]/*.jpg".
    root = next(filter(os.path.lexists, Path(pattern).parents), Path())
    relative_pattern = str(Path(pattern).relative_to(root))
    file_filter: FileFilter = os.path.isfile if VIDEO_SUFFIX.search(relative_pattern) else is_image

    prefix, stars, suffix = relative_pattern.partition("**")
    is_recursive = stars and prefix[-1:] in ("", os.sep) and suffix[:1] in ("", os.sep)
    if is_recursive:  # `glob` would follow a symlink loop.
        pattern_parts = Path(stars + suffix).parts
        for match in _list_matches(prefix, root) if prefix else [""]:
            directory = root / match
            for path in map(Path, _walk_files(directory, file_filter, frozenset())):
                if _matches_pattern(path.relative_to(directory).parts, pattern_parts):
                    yield str(path)
        return

    for match in _list_matches(relative_pattern, root):
        path = root / match
        if not _SYSTEM_DIRECTORIES.isdisjoint(Path(match).parts):
            continue
        if path.is_dir():
            yield from walk_images(path)
        elif file_filter(str(path)):
            yield str(path)


def _list_matches(pattern: str, root: Path) -> list[str]:
    return sorted(glob.glob(pattern, root_dir=root), key=get_natural_sort_key)  # noqa: PTH207


def _matches_pattern(parts: Sequence[str], pattern_parts: Sequence[str]) -> bool:
    if not parts or not pattern_parts:
        return not parts and not pattern_parts
    if pattern_parts[0] == "**":
        starts = range(len(parts) + 1)
        return any(_matches_pattern(parts[start:], pattern_parts[1:]) for start in starts)
    return fnmatch(parts[0], pattern_parts[0]) and _matches_pattern(parts[1:], pattern_parts[1:])

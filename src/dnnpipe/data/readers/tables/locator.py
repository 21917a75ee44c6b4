"""Finding the file that a label table's row means."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from dnnpipe.data.discovery import walk_images
from dnnpipe.data.formats import IMAGE_SUFFIX
from dnnpipe.data.sample import Split
from dnnpipe.data.split_names import parse_split

_ABSOLUTE_PATH = re.compile(r"[A-Za-z]:/|/|~/")
# As Label Studio writes a local file, an upload, or one in cloud storage. Nothing is downloaded.
_TOOL_PATH = re.compile(
    r".*/data/local-files/\?d=(.+)"
    r"|.*/data/upload/(?P<upload>.+)"
    r"|[a-z][a-z0-9-]+://[^/]*(/[^?#]+).*"
)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class _IndexedImage(NamedTuple):
    path: Path
    relative_parts: list[str]
    """Its normalized path from the table's directory."""
    absolute_parts: list[str]


class ImageLocator:
    """Paths start at the table's directory. One that does not exist is searched for below it."""

    def __init__(self, directory: Path):
        self._directory = directory

    def find_candidates(self, cell: str, split: Split | None = None, label: str = "") -> list[Path]:
        """The files that a path cell may mean: none if it is missing, several if it is ambiguous.

        The row's `split` and `label` decide between files of one name in directories called so.
        """
        tool_match = _TOOL_PATH.fullmatch(cell)
        if not tool_match:
            return self._find_files(cell, split, label)
        # Taken as another machine's path, of which only the end need match.
        path = "/" + unquote(next(filter(None, tool_match.groups()))).lstrip("/")
        if not tool_match["upload"]:
            return self._find_files(path, split, label)
        # An upload keeps only its file name, so that may be in any directory here.
        file_name = path.rpartition("/")[2]
        files = self._find_files(file_name, split, label)
        return files or self._find_files(_UPLOAD_PREFIX.sub("", file_name), split, label)

    def _find_files(self, path: str, split: Split | None, label: str) -> list[Path]:
        posix_path = path.replace("\\", "/")
        for spelling in (path, posix_path):
            if os.path.isfile(self._directory / spelling):  # noqa: PTH113 (it never raises)
                return [self._directory / spelling]

        parts = _split_path(posix_path)
        is_absolute = bool(_ABSOLUTE_PATH.match(posix_path))
        key = _create_key(parts)
        if is_absolute and key not in self._images_by_key:
            # A file right beside a table from another machine has only its name in common.
            key = _create_key(parts[-1:])
        images = [
            image
            for image in self._images_by_key.get(key, [])
            if _matches_path(image, parts, is_absolute=is_absolute)
        ]
        if split and len(parts) == 1 and self._has_split_directories:
            # Splits often number their files alike.
            images = [image for image in images if _get_splits(image) <= {split}]
        label_parts = _split_path(label)[:1]
        images_in_class = [image for image in images if image.relative_parts[-2:-1] == label_parts]
        if len(images_in_class) == 1:
            images = images_in_class
        return [image.path for image in images]

    @cached_property
    def _images_by_key(self) -> dict[str, list[_IndexedImage]]:
        """Each image, under its name alone and under its name with its directory's."""
        directory_parts = _split_path(self._directory.absolute().as_posix())
        images_by_key = defaultdict(list)
        for path in map(Path, walk_images(self._directory)):
            relative_parts = _split_path(path.relative_to(self._directory).as_posix()) or [""]
            image = _IndexedImage(path, relative_parts, directory_parts + relative_parts)
            images_by_key[_create_key(image.absolute_parts[-1:])].append(image)
            images_by_key[_create_key(image.absolute_parts)].append(image)
        return images_by_key

    @cached_property
    def _has_split_directories(self) -> bool:
        """Whether the images lie in a directory for each split, not all in one called train."""
        images = chain.from_iterable(self._images_by_key.values())
        return len({split for image in images for split in _get_splits(image)}) > 1


def _matches_path(image: _IndexedImage, parts: list[str], *, is_absolute: bool) -> bool:
    """Whether the image's path ends in `parts`, or an absolute path ends in the image's."""
    relative_parts = image.relative_parts
    absolute_parts = image.absolute_parts
    if not IMAGE_SUFFIX.search(parts[-1]):
        stem = _remove_suffix(relative_parts[-1])
        relative_parts = [*relative_parts[:-1], stem]
        absolute_parts = [*absolute_parts[:-1], stem]
    if absolute_parts[-len(parts) :] == parts:
        return True
    return is_absolute and parts[-len(relative_parts) :] == relative_parts


def _get_splits(image: _IndexedImage) -> set[Split]:
    """Those that its directories are named like."""
    return set(filter(None, map(parse_split, image.relative_parts[:-1])))


def _split_path(path: str) -> list[str]:
    """Its parts, normalized as Windows and macOS compare them."""
    normalized_path = unicodedata.normalize("NFC", path).casefold()
    return [part for part in normalized_path.split("/") if part not in ("", ".")]


def _create_key(parts: list[str]) -> str:
    return _remove_suffix("/".join(parts[-2:]))


def _remove_suffix(name: str) -> str:
    return IMAGE_SUFFIX.sub("", name)

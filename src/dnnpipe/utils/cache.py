"""Locating, measuring, clearing and evicting dnnpipe's caches."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dnnpipe.utils.files import create_staging_directory
from dnnpipe.utils.locking import is_temporary_name, remove_unheld_lock

CacheName = Literal["pictures", "archives", "openvino", "features", "datasets", "splits"]
_CONTENTS: dict[CacheName, str] = {
    "pictures": "resized copies of training images",
    "archives": "unpacked copies of zip, tar and Parquet datasets",
    "openvino": "compiled copies of models",
    "features": "embeddings of audited images",
    "datasets": "copies of DataFrames and Datasets",
    "splits": "digests of the images that each model was trained on",
}


@dataclass(frozen=True)
class CacheUsage:
    name: CacheName
    path: str
    content: str
    file_count: int
    byte_count: int


def get_cache_directory(name: CacheName) -> Path:
    import platformdirs  # A plain `classify` uses no cache.

    # platformdirs ignores this variable on Windows, and where it is a relative path.
    if cache_home := os.environ.get("XDG_CACHE_HOME"):
        return Path(cache_home, "dnnpipe", name)
    return platformdirs.user_cache_path("dnnpipe", appauthor=False) / name


def measure_caches() -> list[CacheUsage]:
    usages = []
    for name, content in _CONTENTS.items():
        directory = get_cache_directory(name)
        sizes = []
        for parent, _, file_names in os.walk(directory):
            for file_name in file_names:
                with suppress(FileNotFoundError):  # A running command may evict it.
                    sizes.append(Path(parent, file_name).lstat().st_size)
        usages.append(CacheUsage(name, str(directory), content, len(sizes), sum(sizes)))
    return usages


def clear_caches() -> None:
    """Empty every cache, except for the files that a running command is still writing."""
    for directory in filter(Path.is_dir, map(get_cache_directory, _CONTENTS)):
        # Entries move here first, so that a partly removed one is never read as complete.
        with create_staging_directory(directory) as staging_directory:
            for entry in list(directory.iterdir()):
                if is_temporary_name(entry.name):
                    continue
                with suppress(FileNotFoundError):  # A running command may evict it.
                    if entry.suffix == ".lock":
                        remove_unheld_lock(entry)
                    else:
                        entry.rename(staging_directory / entry.name)
            shutil.rmtree(staging_directory)


def evict_least_recently_used(
    entries: Iterable[Path],
    max_bytes: int,
    remove_entry: Callable[[Path], object] = Path.unlink,
    get_size: Callable[[Path], int] = lambda path: path.stat().st_size,
) -> None:
    """Keep the most recently modified `entries` that fit `max_bytes`, and remove the others.

    An `OSError` is ignored: the entry is in use, or another process is evicting it too.
    """
    total_bytes = 0
    with suppress(OSError):
        for entry in sorted(entries, key=lambda path: path.stat().st_mtime, reverse=True):
            total_bytes += get_size(entry)
            if total_bytes > max_bytes:
                with suppress(OSError):
                    remove_entry(entry)

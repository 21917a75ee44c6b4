"""The cache of extracted archives and Parquet files.

An entry is a directory named PATH-VERSION-SIZE: a hash of the archive's path, a hash of its file
status, and the number of bytes extracted. Its modification time is that of its last use.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dnnpipe.errors import DatasetError, summarize_error
from dnnpipe.utils.cache import evict_least_recently_used, get_cache_directory
from dnnpipe.utils.files import create_staging_directory
from dnnpipe.utils.locking import is_temporary_name, reserve_temporary_path
from dnnpipe.utils.manifest import hash_bytes

MAX_CACHE_BYTES = 8 * 2**30
"""For the entries of archives other than the one that is being extracted."""

# An entry that was opened more recently may still be in use.
_MIN_IDLE_SECONDS = 24 * 3600
_KEY_LENGTH = 16


def extract_to_cache(archive: Path, extract: Callable[[Path], int]) -> Path:
    """The directory that `extract` fills, once for each version of `archive`.

    `extract` returns the number of bytes that it wrote.
    """
    cache_directory = get_cache_directory("archives").absolute()
    status = archive.stat()
    path_key = _hash_values(archive.resolve())
    version_key = _hash_values(
        status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )
    entry_prefix = f"{path_key}-{version_key}-"
    if entry := next(cache_directory.glob(f"{entry_prefix}*"), None):
        with suppress(OSError):
            entry.touch()
        return entry

    try:
        cache_directory.mkdir(0o700, parents=True, exist_ok=True)
        _evict_entries(cache_directory, path_key)
        return _create_entry(cache_directory, entry_prefix, extract)
    except OSError as error:
        if error.errno is None:  # That is how gzip and bz2 report damage.
            raise
        raise DatasetError(
            f"cannot unpack {archive} into {cache_directory}: {summarize_error(error)}. "
            f"Unpack it yourself, or set XDG_CACHE_HOME to another disk"
        ) from error


def _create_entry(cache_directory: Path, prefix: str, extract: Callable[[Path], int]) -> Path:
    with create_staging_directory(cache_directory) as staging_directory:
        staged_entry = staging_directory / "files"
        staged_entry.mkdir()
        byte_count = extract(staged_entry)
        entry = cache_directory / f"{prefix}{byte_count}"
        try:
            staged_entry.rename(entry)
        except OSError:
            if not entry.is_dir():  # Otherwise another process created it first.
                raise
    return entry


def _evict_entries(cache_directory: Path, path_key: str) -> None:
    """Remove one archive's older versions, and the least recently used entries of the others."""
    other_entries = []
    for entry in list(cache_directory.iterdir()):
        if is_temporary_name(entry.name):
            continue
        with suppress(OSError):  # Another process may be evicting it too.
            if entry.name.startswith(path_key):
                _remove_entry(entry)
            elif entry.suffix:  # An interrupted command of release 0.3.1 left it.
                _remove_entry_if_idle(entry)
            else:
                other_entries.append(entry)
    evict_least_recently_used(
        other_entries, MAX_CACHE_BYTES, _remove_entry_if_idle, _parse_entry_size
    )


def _remove_entry_if_idle(entry: Path) -> None:
    if time.time() - entry.stat().st_mtime > _MIN_IDLE_SECONDS:
        _remove_entry(entry)


def _remove_entry(entry: Path) -> None:
    """It is moved first, so that a partly removed entry is never read as complete."""
    with reserve_temporary_path(entry.parent) as temporary_path:
        entry.rename(temporary_path)


def _parse_entry_size(entry: Path) -> int:
    size = entry.name.rpartition("-")[2]
    return int(size) if size.isdecimal() else 0


def _hash_values(*values: object) -> str:
    return hash_bytes(ascii(values).encode())[:_KEY_LENGTH]

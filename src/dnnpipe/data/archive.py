"""Extracting zip and tar archives, within limits and never outside their directory."""

import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from dnnpipe.data.archive_cache import extract_to_cache
from dnnpipe.errors import DatasetError, summarize_error
from dnnpipe.utils.cache import get_cache_directory
from dnnpipe.utils.logging import logger

MAX_FILE_COUNT = 2_000_000
MAX_EXPANSION_RATIO = 100
ALWAYS_ALLOWED_BYTES = 2**30

_FILE_OVERHEAD_BYTES = 4096
_MAX_TAR_TRAILER_BYTES = 2**24
_ZIP_SIGNATURE = b"PK"
_ZIP_UTF8_FLAG = 0x800
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.I)
_ABSOLUTE_PATH = re.compile(r"([A-Za-z]:)?[/\\]")
_CORRUPTION_ERRORS = (
    EOFError,
    OSError,
    ValueError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None
    """None for a link or a device."""


def is_archive(path: Path) -> bool:
    return bool(_ARCHIVE_SUFFIX.search(path.name))


def get_max_extracted_bytes(archive: Path) -> int:
    return max(MAX_EXPANSION_RATIO * archive.stat().st_size, ALWAYS_ALLOWED_BYTES)


def extract_archive(archive: Path) -> Path:
    """A cached directory of its files. Only regular files are written, so no link can escape it."""
    try:
        return extract_to_cache(archive, partial(_extract_files, archive))
    except _CORRUPTION_ERRORS as error:
        # tarfile goes on to list every compression method that it tried.
        cause = summarize_error(error).partition(": - ")[0]
        raise DatasetError(
            f"{archive} is not a zip or tar archive, or is damaged or truncated: {cause}"
        ) from error
    except (NotImplementedError, RuntimeError) as error:
        raise DatasetError(
            f"cannot unpack {archive}: it has a password, or a compression that Python lacks. "
            f"Unpack it yourself"
        ) from error


def _extract_files(archive: Path, directory: Path) -> int:
    """Returns the number of bytes written, as do the functions that it calls."""
    with archive.open("rb") as file:
        if file.peek(len(_ZIP_SIGNATURE)).startswith(_ZIP_SIGNATURE):
            with zipfile.ZipFile(file) as zip_file:
                return _extract_zip(zip_file, archive, directory)
        with tarfile.open(fileobj=file) as tar_file:
            return _extract_tar(tar_file, archive, directory)


def _extract_zip(zip_file: zipfile.ZipFile, archive: Path, directory: Path) -> int:
    members = [_create_zip_member(zip_file, info) for info in zip_file.infolist()]
    members = [member for member in members if not member.name.endswith(("/", "\\"))]
    for name, count in Counter(member.name for member in members).most_common(1):
        if count > 1:
            raise DatasetError(f"{archive} has {count} files called {name}; rename them")
    # A zip file has an index, so every member is validated before the first is written.
    return _write_members(list(_resolve_members(members, archive, directory)), archive)


def _extract_tar(tar_file: tarfile.TarFile, archive: Path, directory: Path) -> int:
    members = (_create_tar_member(tar_file, info) for info in tar_file if not info.isdir())
    byte_count = _write_members(_resolve_members(members, archive, directory), archive)
    # tarfile takes a truncation between two files for the end, and skips gzip's checksum.
    assert tar_file.fileobj
    tar_file.fileobj.seek(tar_file.offset)
    trailer = tar_file.fileobj.read(_MAX_TAR_TRAILER_BYTES)
    if not trailer.startswith(bytes(tarfile.BLOCKSIZE)):
        raise EOFError("it has no end marker")
    return byte_count


def _create_zip_member(zip_file: zipfile.ZipFile, info: zipfile.ZipInfo) -> _Member:
    name = info.filename
    if not info.flag_bits & _ZIP_UTF8_FLAG:  # macOS and Linux write UTF-8 names without the flag.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    is_link = stat.S_ISLNK(info.external_attr >> 16)
    return _Member(name, info.file_size, None if is_link else partial(zip_file.open, info))


def _create_tar_member(tar_file: tarfile.TarFile, info: tarfile.TarInfo) -> _Member:
    name = info.name
    if info.islnk():  # A hard link to an earlier file in the archive.
        with suppress(KeyError):
            info = tar_file.getmember(info.linkname)
    return _Member(name, info.size, partial(tar_file.extractfile, info) if info.isfile() else None)


def _resolve_members(
    members: Iterable[_Member], archive: Path, directory: Path
) -> Iterator[tuple[_Member, Path]]:
    """Each member and its destination. Raises at the first whose header exceeds a limit."""
    max_bytes = get_max_extracted_bytes(archive)
    free_bytes = shutil.disk_usage(directory).free
    total_bytes = 0
    for file_count, member in enumerate(members, 1):
        destination = directory.joinpath(*_split_member_name(member.name, archive))
        total_bytes += member.size + _FILE_OVERHEAD_BYTES
        if total_bytes > max_bytes or file_count > MAX_FILE_COUNT:
            raise DatasetError(
                f"{archive} unpacks to too much: the limit is {MAX_EXPANSION_RATIO} times its size "
                f"or 1 GiB, and {MAX_FILE_COUNT:,} files. If you trust it, unpack it yourself"
            )
        if total_bytes > free_bytes:
            raise DatasetError(
                f"there is not enough disk space to unpack {archive} in "
                f"{get_cache_directory('archives')}. Free some, or set XDG_CACHE_HOME to a larger "
                f"disk"
            )
        yield member, destination


def _split_member_name(name: str, archive: Path) -> list[str]:
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    has_drive = os.name == "nt" and ":" in name
    if not parts or ".." in parts or has_drive or _ABSOLUTE_PATH.match(name):
        raise DatasetError(f"{archive} has a file that would land outside its directory: {name}")
    return parts


def _write_members(destinations: Iterable[tuple[_Member, Path]], archive: Path) -> int:
    logger.info(f"unpacking {archive}")
    byte_count = 0
    skipped_names = []
    for member, destination in destinations:
        source = member.open() if member.open else None
        if source is None:
            skipped_names.append(member.name)
            continue
        destination.parent.mkdir(parents=True, exist_ok=True)
        with source, destination.open("wb") as file:
            shutil.copyfileobj(source, file)
        byte_count += member.size
    if skipped_names:
        logger.warning(
            f"skipped {len(skipped_names)} link(s) or device(s) in {archive}, "
            f"such as {skipped_names[0]}"
        )
    return byte_count

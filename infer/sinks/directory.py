"""Adding files to a directory, without ever replacing one."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.infer.sinks.file_names import DIGEST_LENGTH
from dnnpipe.utils.files import report_write_errors
from dnnpipe.utils.locking import lock_name, remove_abandoned_files
from dnnpipe.utils.logging import logger
from dnnpipe.utils.manifest import hash_file


class OutputDirectory:
    """Any number of processes may add to one at once."""

    def __init__(self, root: Path, parameter: str):
        if root.exists() and not root.is_dir():
            raise InvalidArgumentError(
                parameter, f"{root} is a file; expected `{parameter}` to name a directory"
            )
        self.root = root
        self._resolved_root = root.resolve()
        self._added_path_hashes: set[int] = set()
        self._cleaned_directories: set[Path] = set()
        self._has_warned = False

    def is_own_output(self, source: str, path: str) -> bool:
        """Whether `path`, which the directory or glob `source` led to, is an output."""
        resolved_path = Path(path).parent.resolve() / Path(path).name
        is_source_inside = Path(source).resolve().is_relative_to(self._resolved_root)
        if is_source_inside or not resolved_path.is_relative_to(self._resolved_root):
            return hash(resolved_path) in self._added_path_hashes
        if not self._has_warned:
            self._has_warned = True
            logger.warning(f"not reading the images in {self.root}, where the results go")
        return True

    def add_file(self, name: Path, content: bytes | Path, mtime_ns: int | None = None) -> Path:
        """Store bytes, or move a staged file, under `name`. Returns where the content now is.

        If other content has that name, a digest is appended to it. If the same content is already
        there, nothing is added, so a second run changes nothing.
        """
        path = self.root / name
        with report_write_errors(path), lock_name(path) as staged_path:
            if path.parent not in self._cleaned_directories:
                self._cleaned_directories.add(path.parent)
                remove_abandoned_files(path.parent)
            if isinstance(content, bytes):
                staged_path.write_bytes(content)
            else:
                content.replace(staged_path)
            if mtime_ns is not None:
                with suppress(OSError):  # Some file systems keep no times.
                    os.utime(staged_path, ns=(mtime_ns, mtime_ns))
            for candidate in _iterate_candidate_paths(path, staged_path):
                if _is_path_available(candidate):
                    staged_path.replace(candidate)
                    self._added_path_hashes.add(hash(candidate.resolve()))
                    break
                if candidate.is_file() and hash_file(candidate) == hash_file(staged_path):
                    break
        return candidate


def _is_path_available(path: Path) -> bool:
    """An empty file holds nothing to lose, and is what a power cut can leave of a copy."""
    return not os.path.lexists(path) or (path.is_file() and path.lstat().st_size == 0)


def _iterate_candidate_paths(path: Path, staged_path: Path) -> Iterator[Path]:
    yield path
    stem = f"{path.stem}-{hash_file(staged_path)[:DIGEST_LENGTH]}"
    for attempt in count():
        yield path.with_stem(f"{stem}-{attempt}" if attempt else stem)

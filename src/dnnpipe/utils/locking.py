"""Locks on outputs, and temporary files that a killed process cannot leave behind permanently.

A temporary `.dnnpipe-TOKEN.part` is in use for as long as `.dnnpipe-TOKEN.lock` beside it is
locked. The operating system releases the lock when its process dies, and the next writer to that
directory then removes both.
"""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from dnnpipe.errors import InvalidArgumentError, OutputError

_PREFIX = ".dnnpipe-"
_TOKEN_BYTES = 6
_TEMPORARY_NAME = re.compile(r"\.dnnpipe-([0-9a-f]{12})(\..*)?")
_NO_TIMEOUT = -1
_POLL_SECONDS = 0.005
# Longer than `remove_abandoned_files` holds a lock that it only tests.
_OUTPUT_TIMEOUT_SECONDS = 0.2


def reserve_temporary_path(directory: Path) -> AbstractContextManager[Path]:
    """A new hidden path in `directory`, for a file or a directory that is removed on exit."""
    return _lock_token(directory, secrets.token_hex(_TOKEN_BYTES), _NO_TIMEOUT)


def lock_name(path: Path, timeout: float = _NO_TIMEOUT) -> AbstractContextManager[Path]:
    """Wait for any other writer of `path`. Yields a temporary path beside it."""
    # Many file systems ignore letter case.
    digest = hashlib.sha256(os.fsencode(path.name.casefold())).digest()
    return _lock_token(path.parent, digest[:_TOKEN_BYTES].hex(), timeout)


def lock_output_file(path: Path) -> AbstractContextManager[None]:
    """Lock out any other command that would write `path`."""
    return _lock_output(path, path)


def lock_output_directory(directory: Path) -> AbstractContextManager[None]:
    """Lock out any other command that would write `directory`."""
    if directory.exists() and not directory.is_dir():
        raise InvalidArgumentError(
            "out", f"{directory} is a file; expected `out` to name a directory"
        )
    return _lock_output(directory, directory / _PREFIX)


def remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files and directories in `directory` whose process has died."""
    for path in list(directory.glob(f"{_PREFIX}*")):
        if match := _TEMPORARY_NAME.fullmatch(path.name):
            # filelock.Timeout is an OSError: the path is in use.
            with suppress(OSError), _lock_token(directory, match[1], timeout=0):
                if path.suffix != ".lock":
                    _remove_path(path)


def remove_unheld_lock(lock_path: Path) -> None:
    with suppress(TimeoutError), _lock_file(lock_path, timeout=0):
        pass


def is_temporary_name(name: str) -> bool:
    return bool(_TEMPORARY_NAME.fullmatch(name))


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _lock_output(output: Path, lock_target: Path) -> Iterator[None]:
    """Directories that were created for the lock are removed again if they stay empty."""
    created_directories = [parent for parent in lock_target.parents if not parent.exists()]
    try:
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_name(lock_target, _OUTPUT_TIMEOUT_SECONDS))
            except TimeoutError as error:
                raise OutputError(
                    f"another command is writing {output}; wait for it, or choose another name"
                ) from error
            except OSError as error:
                raise OutputError(f"cannot write {output}: {error.strerror}") from error
            remove_abandoned_files(lock_target.parent)
            yield
    finally:
        for directory in created_directories:
            with suppress(OSError):
                directory.rmdir()


@contextmanager
def _lock_token(directory: Path, token: str, timeout: float) -> Iterator[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / f"{_PREFIX}{token}.part"
    with _lock_file(temporary_path.with_suffix(".lock"), timeout):
        try:
            yield temporary_path
        finally:
            with suppress(OSError):
                _remove_path(temporary_path)


@contextmanager
def _lock_file(lock_path: Path, timeout: float) -> Iterator[None]:
    import filelock  # Slow to import, and a plain `classify` writes no file.

    with filelock.FileLock(lock_path, timeout=timeout, poll_interval=_POLL_SECONDS):
        try:
            yield
        finally:
            # Removed while it is held, so that a waiting process sees it gone and creates another.
            # Windows does not allow that, and filelock removes it there.
            with suppress(OSError):
                lock_path.unlink()

"""Writing files so that a failure leaves the old ones as they were."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dnnpipe.errors import InvalidArgumentError, OutputError, OutputExistsError
from dnnpipe.utils.locking import remove_abandoned_files, reserve_temporary_path

PathLike = str | os.PathLike[str]


def get_file_signature(path: PathLike) -> str:
    """A file's size and modification time; empty if it does not exist."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"


def validate_overwrite(paths: Iterable[Path], force: bool, parameter: str = "out") -> None:
    """Raise if a path is a directory, or exists and `force` is false."""
    for path in paths:
        if path.is_dir():
            raise InvalidArgumentError(
                parameter, f"{path} is a directory; expected the name of a file to write"
            )
        if path.exists() and not force:
            raise OutputExistsError(
                path,
                f"{path} exists. Choose another `{parameter}`, or replace it with `force=True`",
            )


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """A hidden subdirectory in which to complete files before they move into `directory`."""
    with reserve_temporary_path(directory) as staging_directory:
        remove_abandoned_files(directory)
        staging_directory.mkdir()
        yield staging_directory


def write_synced_file(path: Path, data: bytes) -> None:
    """On the disk when this returns, so that a rename cannot expose a part of it after a crash."""
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def stage_files(contents: Mapping[Path, bytes]) -> Iterator[dict[Path, Path]]:
    """Write every file in full under a hidden path, and yield that path for each destination."""
    staging_directories: dict[Path, Path] = {}
    staged_paths: dict[Path, Path] = {}
    with ExitStack() as stack:
        for path, data in contents.items():
            with report_write_errors(path):
                if path.parent not in staging_directories:
                    staging = stack.enter_context(create_staging_directory(path.parent))
                    staging_directories[path.parent] = staging
                staged_paths[path] = staging_directories[path.parent] / path.name
                write_synced_file(staged_paths[path], data)
        yield staged_paths


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Stage every file, then move each to its destination, in order."""
    with stage_files(contents) as staged_paths:
        for path, staged_path in staged_paths.items():
            with report_write_errors(path):
                staged_path.replace(path)


def move_files(moves: Iterable[tuple[Path, Path]]) -> None:
    """Rename each source to its destination, in order. On any exception, rename them back."""
    started_moves: list[tuple[Path, Path]] = []
    try:
        for source, destination in moves:
            started_moves.append((source, destination))
            source.replace(destination)
    except BaseException:
        for source, destination in reversed(started_moves):
            if not os.path.lexists(source):
                destination.replace(source)
        raise

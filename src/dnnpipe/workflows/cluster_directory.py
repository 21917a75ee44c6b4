"""The output directory of `cluster`, which is replaced as a whole, and only if it is unmodified."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dnnpipe.errors import OutputError, OutputExistsError
from dnnpipe.infer.cluster_result import Cluster
from dnnpipe.utils.files import create_staging_directory, move_files, report_write_errors
from dnnpipe.utils.locking import is_temporary_name, lock_output_directory
from dnnpipe.utils.manifest import Manifest, UserFileError, hash_file, serialize_manifest

PAGE_FILE = "index.html"
GROUPS_FILE = "groups.json"
MANIFEST_FILE = ".written-by-dnnpipe-cluster.json"
_FILE_MANAGER_FILES = (".DS_Store", "Thumbs.db")


class RemovedFileError(OutputError):
    """The user moved or deleted a file of the earlier result. Replacing it would undo that work."""

    def __init__(self, root: Path, name: str):
        super().__init__(
            f"{root} has a change that dnnpipe did not write: {name} was moved or deleted. "
            f"Choose another `out`"
        )
        self.path = root / name


class RollbackError(OutputError):
    """A replacement failed, and the earlier result could not be moved back."""

    def __init__(self, root: Path, backup_directory: Path, cause: OSError):
        super().__init__(
            f"cannot write {root}: {cause.strerror}. Until the next run, the earlier groups are "
            f"in {backup_directory}"
        )
        self.backup_directory = backup_directory


@contextmanager
def replace_clusters(root: Path, *, force: bool) -> Iterator[Path]:
    """Yield a staging directory, whose content replaces that of `root` once it is complete.

    `root` itself stays, because it may be a mount point or the working directory.
    """
    with lock_output_directory(root):
        _validate_replaceable(root, force=force)
        with report_write_errors(root), create_staging_directory(root) as staging_directory:
            yield staging_directory
            _write_manifest(staging_directory)
            _validate_replaceable(root, force=force)
            _swap_contents(root, staging_directory)


def write_index_files(directory: Path, clusters: list[Cluster], page: bytes) -> None:
    """Write the page, then the list of originals. `_find_unlisted_files` relies on that order."""
    (directory / PAGE_FILE).write_bytes(page)
    sources = {
        cluster.name: {member.file: member.source for member in cluster.members}
        for cluster in clusters
    }
    (directory / GROUPS_FILE).write_text(json.dumps(sources, indent=1))


def _validate_replaceable(root: Path, *, force: bool) -> None:
    """Even `force` leaves a result in which the user has renamed, edited or removed anything."""
    entries = list(_walk_entries(root))
    if not entries:
        return
    manifest = Manifest(root, MANIFEST_FILE, _find_unlisted_files)
    cluster_directories = {(root / name).parent for name in manifest.names}
    for path in entries:
        if path in cluster_directories:
            continue
        if not manifest.is_owned(_get_relative_name(path, root)):
            raise UserFileError(path)
    # Without the page, files are missing because the process was killed in `_swap_contents`.
    if (root / PAGE_FILE).exists():
        for name in manifest.names:
            if not (root / name).exists():
                raise RemovedFileError(root, name)
    if not force:
        raise OutputExistsError(
            root, f"{root} exists. Choose another `out`, or replace it with `force=True`"
        )


def _find_unlisted_files(root: Path) -> list[str]:
    """Without a manifest, a copy is verified only by an original that still has its content."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        sources = {
            f"{cluster_name}/{file_name}": source
            for cluster_name, members in json.loads((root / GROUPS_FILE).read_bytes()).items()
            for file_name, source in members.items()
        }
        is_page_intact = (root / PAGE_FILE).stat().st_mtime <= (root / GROUPS_FILE).stat().st_mtime
        if is_page_intact and all(
            hash_file(root / name) == hash_file(Path(source)) for name, source in sources.items()
        ):
            return [*sources, PAGE_FILE, GROUPS_FILE]
    return []


def _write_manifest(directory: Path) -> None:
    files = filter(Path.is_file, _walk_entries(directory))
    digests = {_get_relative_name(path, directory): [hash_file(path)] for path in files}
    (directory / MANIFEST_FILE).write_bytes(serialize_manifest(digests))


def _swap_contents(root: Path, staging_directory: Path) -> None:
    """At every step, the manifest in `root` covers all that is there."""
    # It shares the staging directory's lock, but outlasts a failure to move its content back.
    backup_directory = staging_directory.with_suffix(".old")
    backup_directory.mkdir()
    old_paths = reversed(_list_in_commit_order(root))
    moves = [(path, backup_directory / path.name) for path in old_paths]
    moves += [(path, root / path.name) for path in _list_in_commit_order(staging_directory)]
    try:
        move_files(moves)
    except OSError as error:
        if any(backup_directory.iterdir()):
            raise RollbackError(root, backup_directory, error) from error
        raise
    finally:
        with suppress(OSError):  # This removes it only if it is empty.
            backup_directory.rmdir()
    shutil.rmtree(backup_directory, ignore_errors=True)


def _list_in_commit_order(directory: Path) -> list[Path]:
    """The manifest first, and the page, which marks a result as complete, last."""
    ranks = {MANIFEST_FILE: -1, PAGE_FILE: 1}
    return sorted(_list_entries(directory), key=lambda path: ranks.get(path.name, 0))


def _list_entries(directory: Path) -> list[Path]:
    return [
        path
        for path in sorted(directory.iterdir())
        if not (is_temporary_name(path.name) or path.name in _FILE_MANAGER_FILES)
    ]


def _walk_entries(root: Path) -> Iterator[Path]:
    """The entries of `root` and of its direct subdirectories, except the manifest."""
    for path in _list_entries(root):
        if path.name != MANIFEST_FILE:
            yield path
        if path.is_dir():
            yield from _list_entries(path)


def _get_relative_name(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix()

"""Replacing the output directory of `cluster`. No model is needed for that."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from dnnpipe.errors import OutputError
from dnnpipe.infer.cluster_result import Cluster, ClusterMember
from dnnpipe.utils.manifest import UserFileError
from dnnpipe.workflows.cluster_directory import (
    MANIFEST_FILE,
    RemovedFileError,
    RollbackError,
    replace_clusters,
    write_index_files,
)
from tests.helpers import read_tree, write_file

# Two directories and three files move out, then three directories and three files move in.
RENAME_COUNT = 11


def write_result(root, cluster_count):
    with replace_clusters(root, force=True) as staging_directory:
        clusters = []
        for number in range(1, cluster_count + 1):
            name = f"group-{number}"
            members = [ClusterMember(f"{index}.png", f"originals/{index}.png") for index in (0, 1)]
            for member in members:
                write_file(staging_directory / name / member.file, f"{name} {member}".encode())
            clusters.append(Cluster(name, members))
        write_index_files(staging_directory, clusters, b"<!doctype html>")
    return root


def read_files_with_mtimes(directory):
    return {
        name: (content, (directory / name).stat().st_mtime_ns)
        for name, content in read_tree(directory).items()
    }


def edit_keeping_size_and_mtime(path):
    status = path.stat()
    write_file(path, path.read_bytes()[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def append_space(path):
    write_file(path, path.read_bytes() + b" ")


@pytest.fixture
def root(tmp_path):
    """An earlier result, of two clusters."""
    return write_result(tmp_path / "out", 2)


@pytest.mark.parametrize(
    ("modify", "error_type"),
    [
        (lambda root: (root / "group-1").rename(root / "cats"), UserFileError),
        (lambda root: (root / "dogs").mkdir(), UserFileError),
        (lambda root: edit_keeping_size_and_mtime(root / "group-1/0.png"), UserFileError),
        (lambda root: edit_keeping_size_and_mtime(root / "index.html"), UserFileError),
        (lambda root: append_space(root / "groups.json"), UserFileError),
        (lambda root: write_file(root / "group-1/keep/a.png", b"image"), UserFileError),
        (lambda root: shutil.rmtree(root / "group-2"), RemovedFileError),
        (lambda root: (root / "group-1/0.png").unlink(), RemovedFileError),
        (lambda root: (root / "groups.json").unlink(), RemovedFileError),
    ],
)
def test_force_keeps_a_result_that_the_user_modified(root, modify, error_type):
    modify(root)
    expected = read_files_with_mtimes(root)
    with pytest.raises(error_type):
        write_result(root, 3)
    assert read_files_with_mtimes(root) == expected


def test_root_may_be_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_result(Path(), 2)
    expected_names = {"group-1", "group-2", "groups.json", "index.html", MANIFEST_FILE}
    assert {path.name for path in Path().iterdir()} == expected_names


@pytest.mark.parametrize("failing_index", range(RENAME_COUNT))
def test_failed_rename_restores_the_earlier_result(root, monkeypatch, failing_index):
    expected = read_files_with_mtimes(root)
    rename_indices = itertools.count()

    def replace_or_fail(source, target, original=Path.replace):
        if root in (source.parent, target.parent) and next(rename_indices) == failing_index:
            raise OSError(errno.EACCES, "Permission denied")
        return original(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(OutputError, match="Permission denied"):
        write_result(root, 3)
    assert read_files_with_mtimes(root) == expected


def test_earlier_result_is_kept_if_it_cannot_be_restored(root, monkeypatch):
    expected = read_tree(root)

    def replace_or_fail(source, target, original=Path.replace):
        if target.parent == root:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(RollbackError) as raised:
        write_result(root, 3)
    assert str(raised.value.backup_directory) in str(raised.value)
    assert read_tree(raised.value.backup_directory) == expected


def test_rerun_after_a_kill_at_any_rename_leaves_no_hidden_copies(root, tmp_path, monkeypatch):
    snapshots = []

    def snapshot_and_replace(source, target, original=Path.replace):
        if root in (source.parent, target.parent):
            snapshots.append(shutil.copytree(root, tmp_path / str(len(snapshots))))
        return original(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", snapshot_and_replace)
        write_result(root, 3)
    assert len(snapshots) == RENAME_COUNT
    for snapshot in snapshots:
        assert read_tree(write_result(snapshot, 3)) == read_tree(root)

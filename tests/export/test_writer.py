"""The model file and its side files always belong together."""

import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import count, product
from pathlib import Path

import pytest

import dnnpipe
from dnnpipe.errors import OutputError
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.export.writer import get_side_paths, reserve_model_path, write_model
from dnnpipe.models.model_file import read_model_file
from dnnpipe.utils.manifest import UserFileError
from tests.helpers import read_tree, run_cli, write_file
from tests.torch_helpers import create_random_classifier


def create_model_file(**changes):
    graph = import_image_classifier(
        create_random_classifier("mlp:48-2", 4, 4, 3, 2, head="sigmoid")
    )
    return replace(graph, metadata=graph.metadata.model_copy(update=changes)).build_model_file()


@pytest.fixture(scope="module")
def old_model():
    return create_model_file(labels=("cat", "dog"), thresholds=(0.3, 0.4))


@pytest.fixture(scope="module")
def new_model():
    return create_model_file(labels=("dog", "fox"))


@pytest.fixture(scope="module")
def source_path(new_model, tmp_path_factory):
    return write_file(tmp_path_factory.mktemp("source") / "source.onnx", new_model.data)


def test_kill_at_any_step_leaves_no_mismatch(old_model, new_model, tmp_path, monkeypatch):
    path = tmp_path / "out" / "m.onnx"
    snapshots = []
    write_model(path, old_model)

    def replace_and_snapshot(source, destination, original=Path.replace):
        original(source, destination)
        snapshots.append(shutil.copytree(path.parent, tmp_path / str(len(snapshots))) / path.name)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_snapshot)
        write_model(path, new_model)
    assert len(snapshots) == 6
    for snapshot in snapshots:
        metadata = read_model_file(snapshot).metadata
        side_paths = get_side_paths(snapshot)
        if side_paths.labels.exists():
            assert tuple(side_paths.labels.read_text().split()) == metadata.labels
            assert side_paths.resize.exists()
            assert side_paths.thresholds.exists() == bool(metadata.thresholds)
        with reserve_model_path(snapshot, None, force=True):
            write_model(snapshot, new_model)
        assert read_tree(snapshot.parent) == read_tree(path.parent)


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, PermissionError])
@pytest.mark.parametrize(
    ("has_old_model", "step"), [*product([True], range(6)), *product([False], range(3))]
)
def test_error_at_any_step_keeps_the_old_files(
    old_model, new_model, tmp_path, monkeypatch, error_type, has_old_model, step
):
    if has_old_model:
        write_model(tmp_path / "m.onnx", old_model)
    original_files = read_tree(tmp_path)
    steps = count()

    def replace_or_fail(source, destination, original=Path.replace):
        if next(steps) == step:
            raise error_type
        return original(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises((KeyboardInterrupt, OutputError)):
        write_model(tmp_path / "m.onnx", new_model)
    assert read_tree(tmp_path) == original_files


@pytest.mark.parametrize("suffix", [".labels.txt", ".resize.json", ".thresholds.txt"])
def test_force_keeps_a_side_file_that_the_user_edited(old_model, source_path, tmp_path, suffix):
    write_model(tmp_path / "m.onnx", old_model)
    write_file(tmp_path / f"m{suffix}", b"Katze\nHund\n")
    original_files = read_tree(tmp_path)
    with pytest.raises(UserFileError, match=suffix):
        dnnpipe.export_model(source_path, tmp_path / "m.onnx", force=True)
    assert read_tree(tmp_path) == original_files


def test_force_replaces_a_damaged_model_that_has_the_same_side_files(old_model, tmp_path):
    write_model(tmp_path / "m.onnx", old_model)
    write_file(tmp_path / "m.onnx", old_model.data[:100])
    write_model(tmp_path / "m.onnx", old_model)
    assert (tmp_path / "m.onnx").read_bytes() == old_model.data


def test_only_one_of_two_concurrent_exports_succeeds(old_model, new_model, tmp_path):
    output_path = tmp_path / "out" / "m.onnx"
    processes = {}
    for index, model in enumerate([old_model, new_model]):
        source = write_file(tmp_path / f"{index}.onnx", model.data)
        command = [sys.executable, "-m", "dnnpipe", "export", source, "--out", output_path]
        processes[model.metadata.labels] = subprocess.Popen(command)
    labels_by_exit_code = {process.wait(): labels for labels, process in processes.items()}
    assert set(labels_by_exit_code) == {0, 2}
    assert read_model_file(output_path).metadata.labels == labels_by_exit_code[0]


def test_force_does_not_override_a_running_export(source_path, tmp_path):
    with reserve_model_path(tmp_path / "m.onnx", None, force=False):
        result = run_cli("export", source_path, "--out", tmp_path / "m.onnx", "--force")
    assert result.returncode == 2
    assert "another command" in result.stderr
    assert not list(tmp_path.iterdir())

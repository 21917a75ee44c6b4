"""`force=True` replaces only the files that dnnpipe provably wrote."""

import json
import os
import shutil

import pytest

import dnnpipe
from dnnpipe.runs.layout import MANIFEST_FILE
from dnnpipe.train.trainer import Callback
from dnnpipe.utils.manifest import UserFileError
from tests.helpers import (
    ROOT,
    create_color_image,
    encode_image,
    read_tree,
    read_weights,
    write_classes,
    write_file,
)
from tests.train.helpers import run_train, train_until_interrupted

MLP = {"model": "mlp:192-8-3", "epochs": 2}
USER_FILES = {
    "settings.json": b'{"format_version": 1, "theme": "dark"}',
    "history.json": b'{"loss": [1, 2]}',
    "split.json": b"{}",
    "resolved.toml": b'model = "cnn"',
    "report.html": b"<!doctype html><p>mine",
    "curves.png": encode_image(create_color_image("red")),
    "sweep.png": encode_image(create_color_image("blue")),
    "weights.safetensors": b"mine",
}


@pytest.fixture(scope="module")
def sweep_directory(colors, tmp_path_factory):
    return dnnpipe.train_model(colors, tmp_path_factory.mktemp("sweep"), seed=[0, 1], **MLP).path


def assert_raises_user_file_error(data, output_directory, name, **options):
    before = read_tree(output_directory)
    with pytest.raises(UserFileError) as raised:
        run_train(data, output_directory, **MLP | options)
    assert str(output_directory / name) in str(raised.value)
    assert read_tree(output_directory) == before


@pytest.mark.parametrize("name", USER_FILES)
@pytest.mark.parametrize("options", [{"force": True}, {"force": True, "seed": [0, 1]}], ids=str)
def test_a_user_file_with_a_reserved_name_is_kept(colors, tmp_path, name, options):
    write_file(tmp_path / name, USER_FILES[name])
    assert_raises_user_file_error(colors, tmp_path, name, **options)


def test_without_force_the_message_does_not_suggest_it(colors, tmp_path):
    write_file(tmp_path / "settings.json", b"{}")
    assert_raises_user_file_error(colors, tmp_path, "settings.json")


@pytest.mark.parametrize("name", [*USER_FILES, "trials/2/history.json"])
def test_an_edited_file_is_kept(colors, sweep_directory, tmp_path, name):
    directory = shutil.copytree(sweep_directory, tmp_path / "run")
    write_file(directory / name, (directory / name).read_bytes() + b"\n")
    assert_raises_user_file_error(colors, directory, name, force=True, seed=[2, 3])


def test_a_file_that_appears_during_training_is_kept(colors, tmp_path):
    class UserFileWriter(Callback):
        def on_fit_end(self, trainer):
            write_file(tmp_path / "report.html", b"mine")
            write_file(tmp_path / "sweep.png", b"mine")

    with pytest.raises(UserFileError):
        run_train(colors, tmp_path, callbacks=[UserFileWriter()], **MLP)
    (tmp_path / "report.html").rename(tmp_path / "mine.html")
    assert run_train(colors, tmp_path, resume=True).stopped_by == "epochs"
    assert {(tmp_path / name).read_bytes() for name in ("mine.html", "sweep.png")} == {b"mine"}


def test_a_run_resumes_after_the_documented_edit_of_its_data_path(tmp_path):
    data, directory = write_classes(tmp_path / "data", 20), tmp_path / "run"
    train_until_interrupted(3, data, directory, **MLP)
    moved_data = data.rename(tmp_path / "moved")
    split = json.loads((directory / "split.json").read_bytes()) | {"data": str(moved_data)}
    write_file(directory / "split.json", json.dumps(split).encode())
    assert run_train(moved_data, directory, resume=True).stopped_by == "epochs"


@pytest.mark.parametrize("released_run", ["1/mlp", "2/stopped", "3/mlp"])
def test_a_released_run_is_replaced_but_not_a_user_file_in_it(colors, tmp_path, released_run):
    directory = tmp_path / "run"
    shutil.copytree(ROOT / "tests/formats" / released_run, directory, copy_function=shutil.copy)
    user_file = write_file(directory / "report.html", USER_FILES["report.html"])
    assert_raises_user_file_error(colors, directory, user_file.name, force=True)
    user_file.unlink()
    assert run_train(colors, directory, force=True, **MLP).stopped_by == "epochs"


def test_without_a_manifest_a_later_edit_shows_in_its_time(colors, sweep_directory, tmp_path):
    ignore = shutil.ignore_patterns(MANIFEST_FILE)
    directory = shutil.copytree(sweep_directory, tmp_path / "run", ignore=ignore)
    recipe_path = directory / "resolved.toml"
    mtime = recipe_path.stat().st_mtime
    os.utime(recipe_path, (mtime, mtime + 3600))
    assert_raises_user_file_error(colors, directory, recipe_path.name, force=True)
    os.utime(recipe_path, (mtime, mtime))
    assert read_weights(run_train(colors, directory, force=True, **MLP))
    assert not [*directory.glob("trials"), *directory.glob("sweep.png")]

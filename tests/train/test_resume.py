import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import dnnpipe
from dnnpipe.cli import app
from dnnpipe.errors import OutputExistsError
from dnnpipe.runs.directory import RunDirectory
from dnnpipe.runs.split_record import open_splits
from dnnpipe.train import callbacks
from dnnpipe.train.resume import ResumeMismatchError
from dnnpipe.train.runner import DivergenceError
from tests.helpers import create_color_image, read_weights, write_classes, write_file
from tests.train.helpers import run_train, summarize_run, train_until_interrupted

MLP = {"model": "mlp:192-8-3", "epochs": 3, "dropout": 0.2}


@pytest.mark.parametrize(
    "options",
    [
        *({"optimizer": name} for name in ("momentum", "adagrad", "rmsprop", "adam", "muon")),
        {"activation": "step"},
        {"batch_size": 7},
        {"model": "backbone", "size": 160},
        {"model": "backbone", "freeze": True, "batch_size": 32},
    ],
    ids=str,
)
def test_a_resumed_run_ends_as_an_uninterrupted_one(colors, backbone, tmp_path, logs, options):
    options = {"epochs": 6, "dropout": 0.2} | options
    if "model" in options:
        options = backbone | options | {"model": backbone["model"]}
    else:
        options["size"] = 12
    uninterrupted = run_train(colors, tmp_path / "a", **options)
    train_until_interrupted(9, colors, tmp_path / "b", **options)
    resumed = run_train(colors, tmp_path / "b", resume=True)
    assert summarize_run(resumed) == summarize_run(uninterrupted)
    assert "resuming" in logs.text
    assert sorted(os.listdir(tmp_path / "b")) == sorted(os.listdir(tmp_path / "a"))  # noqa: PTH208


@pytest.mark.parametrize(
    "options", [MLP, MLP | {"lr": [0.001, 0.01], "epochs": 2}], ids=["run", "sweep"]
)
def test_a_kill_between_any_two_changes_to_the_directory(colors, tmp_path, monkeypatch, options):
    """The directory is copied at each such moment, while a run replaces an older sweep."""
    monkeypatch.setattr(callbacks, "TRAINING_TO_SAVE_TIME_RATIO", 0)
    output_directory, snapshots = tmp_path / "run", []
    run_train(colors, output_directory, **options | {"seed": [1, 2, 3], "lr": 0.1, "epochs": 1})

    def wrap_with_snapshot(original):
        def snapshot_and_call(path, *arguments, **keywords):
            if output_directory in path.parents and path.exists() and path.suffix != ".lock":
                snapshots.append(shutil.copytree(output_directory, tmp_path / str(len(snapshots))))
            return original(path, *arguments, **keywords)

        return snapshot_and_call

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", wrap_with_snapshot(Path.replace))
        patch.setattr(Path, "unlink", wrap_with_snapshot(Path.unlink))
        expected = summarize_run(run_train(colors, output_directory, force=True, **options))
    assert len(snapshots) > 25
    for snapshot in snapshots:
        resumed = run_train(colors, snapshot, force=True, resume=True, **options)
        assert summarize_run(resumed) == expected, snapshot
        assert not [*snapshot.rglob("resume.*"), *snapshot.rglob(".dnnpipe*")], snapshot


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_resumes_after_a_real_signal(colors, tmp_path, logs, signal_number):
    options = {"model": "mlp:192-8-3", "epochs": 200, "device": "cpu"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "dnnpipe", "train", colors, "--out", tmp_path / "b", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 3/"))
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    arguments = ["train", str(colors), "--out", str(tmp_path / "b"), "--device=cpu", "--resume"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert "resuming" in logs.text
    resumed = RunDirectory(tmp_path / "b").read_history()
    assert read_weights(resumed) == read_weights(run_train(colors, tmp_path / "a", **options))


def test_a_run_stopped_in_its_first_epoch_remembers_its_options(colors, tmp_path):
    train_until_interrupted(1, colors, tmp_path / "b", **MLP)
    resumed = run_train(colors, tmp_path / "b", resume=True)
    assert summarize_run(resumed) == summarize_run(run_train(colors, tmp_path / "a", **MLP))


def test_a_stopped_run_exports_and_is_safe_from_other_commands(tmp_path, logs):
    data, output_directory = write_classes(tmp_path / "data", 20), tmp_path / "run"
    train_until_interrupted(3, data, output_directory, **MLP)
    before = {file.name: file.read_bytes() for file in output_directory.iterdir()}
    assert dnnpipe.export_model(output_directory, tmp_path / "m.onnx").path.exists()
    assert "did not finish; using its best epoch so far, 1" in logs.text
    for options, error_type, expected_text in [
        ({}, OutputExistsError, "`resume=True`"),
        ({"resume": True, "epochs": 9}, ResumeMismatchError, "`epochs` 3, not 9"),
        (
            {"force": True, "optimizer": "sgd", "lr": 1e9, "batch_size": 1} | MLP,
            DivergenceError,
            "epoch 1",
        ),
    ]:
        with pytest.raises(error_type, match=expected_text):
            run_train(data, output_directory, **options)
    write_file(data / "red" / "3.png", create_color_image("red", 999))
    with pytest.raises(ResumeMismatchError, match="other images"):
        run_train(data, output_directory, resume=True)
    assert {file.name: file.read_bytes() for file in output_directory.iterdir()} == before

    write_file(data / "red" / "3.png", create_color_image("red", 3))
    moved = data.rename(tmp_path / "moved")
    assert len(run_train(moved, output_directory, resume=True, epochs=3).epochs) == 3
    assert open_splits(output_directory)["train"][0].source.is_relative_to(moved)


def test_resuming_a_finished_run_changes_nothing(run, colors):
    before = read_weights(run)
    assert run_train(colors, run.path, resume=True) == run
    assert run_train(colors, run.path, resume=True, force=True) == run
    assert read_weights(run) == before


def test_a_replacement_that_was_stopped_early_is_not_mistaken(colors, stripes, tmp_path, logs):
    old = read_weights(first := run_train(colors, tmp_path, **MLP))
    train_until_interrupted(1, stripes, tmp_path, force=True)
    with pytest.raises(ResumeMismatchError, match="stripes"):
        run_train(colors, tmp_path, resume=True)
    assert read_weights(first) == old
    dnnpipe.export_model(tmp_path, tmp_path / "m.onnx")
    assert "a later, unfinished one is to replace" in logs.text


def test_a_run_of_format_version_3_resumes_without_its_init_run(colors, tmp_path):
    init_run = run_train(colors, tmp_path / "init", **MLP)
    train_until_interrupted(3, colors, tmp_path / "run", init=init_run.path, **MLP)
    settings_path = tmp_path / "run" / "settings.json"
    settings = json.loads(settings_path.read_bytes()) | {"format_version": 3}
    settings_path.write_text(json.dumps(settings))
    shutil.rmtree(init_run.path)
    assert run_train(colors, tmp_path / "run", resume=True).stopped_by == "epochs"

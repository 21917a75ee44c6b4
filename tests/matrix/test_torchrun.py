"""Real processes under torchrun, in a network namespace that has only loopback."""

import signal
import sys

import pytest
import torch
from safetensors.torch import load_file

import dnnpipe
from dnnpipe.runs.directory import RunDirectory
from tests.helpers import write_classes
from tests.matrix.namespace import run_in_namespace, start_in_namespace

pytestmark = pytest.mark.matrix

TORCHRUN_COMMAND = (sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1")
TWO_PROCESS_FLAGS = ("--nproc-per-node", 2)
TIMEOUT_SECONDS = 300
WEIGHTS_FILE = "weights.safetensors"
TRAIN_AND_LIST_THREADS_SCRIPT = """
import sys
from pathlib import Path

import dnnpipe

dnnpipe.train_model(*sys.argv[1:], epochs=1, device="cpu")
print([path.read_text() for path in Path("/proc/self/task").glob("*/comm")])
"""


def create_train_command(data, run_directory, *flags, torchrun_flags=TWO_PROCESS_FLAGS):
    arguments = ["train", data, "--out", run_directory, "--device", "cpu", *flags]
    return [*TORCHRUN_COMMAND, *torchrun_flags, "-m", "dnnpipe", *arguments]


def convert_to_flags(options):
    """The command-line form of keyword arguments of `train_model`."""
    flags = []
    for name, value in options.items():
        flags += [f"--{name.replace('_', '-')}", value]
    return flags


def run_successfully(*commands):
    result = run_in_namespace(*commands, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr
    return result


def load_weights(run_directory):
    return load_file(run_directory / WEIGHTS_FILE)


@pytest.mark.parametrize("batch_size", [37, "full"])
def test_two_processes_match_one_process(stripes, tmp_path, batch_size):
    options = {
        "model": "mlp:36-16-3",
        "optimizer": "momentum",
        "lr": 0.1,
        "epochs": 4,
        "batch_size": batch_size,
    }
    expected_run = dnnpipe.train_model(stripes, tmp_path / "single", **options)
    run_directory = tmp_path / "distributed"
    result = run_successfully(
        create_train_command(stripes, run_directory, *convert_to_flags(options))
    )

    assert "2 processes" in result.stderr
    # Only the primary process prints the progress and the summary.
    assert result.stderr.count("epoch 4/4") == 1
    assert result.stdout.count(" holds epoch") == 1
    torch.testing.assert_close(load_weights(expected_run.path), load_weights(run_directory))
    epochs = RunDirectory(run_directory).read_history().epochs
    for expected, actual in zip(expected_run.epochs, epochs, strict=True):
        assert expected.train_loss == pytest.approx(actual.train_loss, rel=1e-4)
        assert expected.validation_loss == pytest.approx(actual.validation_loss, rel=1e-4)


@pytest.mark.parametrize("has_teacher", [False, True])
def test_two_processes_shard_the_unlabeled_images(run, colors, tmp_path, has_teacher):
    options = {
        "model": "mlp:48-8-3",
        "size": 4,
        "optimizer": "momentum",
        "epochs": 3,
        "lr": 0.01,
        "batch_size": 32,
        "unlabeled": write_classes(tmp_path / "unlabeled", 7, first=500),
    }
    if has_teacher:
        options["teacher"] = run.path
    expected_run = dnnpipe.train_model(colors, tmp_path / "single", **options)
    run_directory = tmp_path / "distributed"
    run_successfully(create_train_command(colors, run_directory, *convert_to_flags(options)))
    torch.testing.assert_close(
        load_weights(expected_run.path), load_weights(run_directory), atol=0.01, rtol=0
    )


def test_killed_run_resumes_to_identical_weights(colors, tmp_path):
    expected_directory = tmp_path / "uninterrupted"
    run_successfully(create_train_command(colors, expected_directory, "--epochs", 30))

    run_directory = tmp_path / "killed"
    with start_in_namespace(create_train_command(colors, run_directory, "--epochs", 30)) as process:
        next(line for line in process.stderr if line.startswith("epoch 2/"))
        process.send_signal(signal.SIGKILL)
        process.stderr.read()
    result = run_successfully(create_train_command(colors, run_directory, "--resume"))

    assert "resuming" in result.stderr
    expected_weights = (expected_directory / WEIGHTS_FILE).read_bytes()
    assert (run_directory / WEIGHTS_FILE).read_bytes() == expected_weights
    model_path = dnnpipe.export_model(run_directory, tmp_path / "model.onnx").path
    assert dnnpipe.evaluate(model_path, colors).accuracy == 1


def test_sweep_on_two_nodes_without_a_shared_run_directory(colors, backbone, tmp_path):
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text("freeze = [false, true]\nepochs = 2")
    flags = ["--recipe", recipe_path, *convert_to_flags(backbone)]
    commands = [
        create_train_command(
            colors,
            tmp_path / f"node-{rank}",
            *flags,
            torchrun_flags=("--nnodes", 2, "--node-rank", rank),
        )
        for rank in (0, 1)
    ]
    run_successfully(*commands)
    trials = RunDirectory(tmp_path / "node-0").read_history().trials
    assert [len(trial.epochs) for trial in trials] == [2, 2]
    assert not (tmp_path / "node-1").exists()


def test_error_in_the_primary_process_reaches_every_process(run, colors):
    result = run_in_namespace(create_train_command(colors, run.path), timeout=TIMEOUT_SECONDS)
    assert result.returncode != 0
    assert "already holds a run" in result.stderr
    assert "unexpected" not in result.stderr


def test_train_model_leaves_no_thread_to_abort_the_exit(stripes, tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(TRAIN_AND_LIST_THREADS_SCRIPT)
    command = [*TORCHRUN_COMMAND, *TWO_PROCESS_FLAGS, script_path, stripes, tmp_path / "run"]
    thread_names = run_successfully(command).stdout
    assert "python" in thread_names
    assert "gloo" not in thread_names

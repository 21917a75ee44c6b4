import json

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import dnnpipe
from dnnpipe.cli import app
from dnnpipe.errors import ModelFileError
from tests.helpers import create_scene, read_weights, write_file
from tests.train.helpers import StubRenderer, run_train

MLP = {"model": "mlp:192-8-3", "epochs": 4, "optimizer": "sgd", "batch_size": 4}


def test_trials_are_ranked_on_validation_and_only_the_winner_is_tested(colors, tmp_path):
    renderer = StubRenderer()
    run = run_train(colors, tmp_path / "sweep", lr=[1e9, 1e-7, 0.1], renderer=renderer, **MLP)
    assert [trial.settings for trial in run.trials] == [{"lr": 0.1}, {"lr": 1e-7}, {"lr": 1e9}]
    assert "diverged" in run.trials[-1].error
    assert (renderer.reported_paths, run.test_accuracy) == ([run.path], 1)
    assert json.loads((run.path / "trials/3/history.json").read_text())["test_accuracy"] is None
    assert read_weights(run) == read_weights(run_train(colors, tmp_path / "one", lr=0.1, **MLP))
    model = dnnpipe.export_model(run.path, tmp_path / "m.onnx").path
    assert dnnpipe.evaluate(model, run.path).accuracy == 1


def test_a_run_that_replaces_a_sweep_leaves_only_the_users_files(colors, tmp_path):
    run_train(colors, tmp_path, seed=[0, 1], **MLP)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(ModelFileError):
        run_train(colors, tmp_path, model="resnet18", weights="no", lr=[1, 2], force=True)
    assert set(tmp_path.rglob("*")) == before
    user_file = write_file(tmp_path / "trials" / "2" / "notes.txt", b"mine")
    run_train(colors, tmp_path, force=True, **MLP)
    assert set(tmp_path.glob("trials/**/*")) == {user_file, user_file.parent}
    assert not (tmp_path / "sweep.png").exists()


def test_a_sweep_from_the_command_line_with_a_recipe_file(colors, tmp_path):
    recipe = write_file(tmp_path / "r.toml", b'epochs = 2\nbias = false\nsize = ["8x8", "12x8"]')
    arguments = ["train", colors, "--out", tmp_path / "run", "--recipe", recipe]
    result = CliRunner().invoke(app, [*map(str, arguments), "--loss", "mse,cross-entropy"])
    header, *rows, summary = result.stdout.splitlines()
    assert header.split()[:2] == ["trial", "validation"]
    assert len({row.split(maxsplit=5)[5] for row in rows}) == 4
    assert f"trial {rows[0].split()[0]}, " in summary
    assert "bias = false" in (tmp_path / "run" / "resolved.toml").read_text()
    assert cv2.imread(str(tmp_path / "run" / "sweep.png")).std() > 10


def test_trials_of_other_resize_modes_share_one_split(tmp_path):
    for i in range(60):  # Cropped, they are copies in pairs.
        sides = create_scene(8, 8, 100 + i)
        write_file(
            tmp_path / "data" / "abc"[i // 20] / f"{i}.png",
            np.hstack([sides, create_scene(8, 8, i // 2), sides]),
        )
    run = run_train(tmp_path / "data", tmp_path / "run", resize=["crop", "stretch"], **MLP)
    assert len({file.read_bytes() for file in run.path.rglob("split.json")}) == 1

import shutil

import pytest
import torch

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.runs.split_record import open_splits
from dnnpipe.train.checkpoint import load_classifier
from tests.helpers import write_classes
from tests.train.helpers import run_train


def read_split_names(run, *splits):
    return {sample.name for split in splits for sample in open_splits(run.path)[split]}


@pytest.mark.parametrize("model", ["mlp:192-8-2", "cnn"])
def test_classes_keep_their_weights_by_name(tmp_path, logs, model):
    data = write_classes(tmp_path / "data", 20)
    (data / "blue").rename(tmp_path / "blue")
    first = run_train(data, tmp_path / "a", model=model, epochs=2)
    (tmp_path / "blue").rename(data / "blue")
    second = run_train(data, tmp_path / "b", init=first.path, lr=1e-9, epochs=1)
    old, new = load_classifier(first.path), load_classifier(second.path)
    assert new.config.labels == ("blue", "green", "red")
    assert new.config.mean == old.config.mean
    torch.testing.assert_close(new.body.classifier.weight[1:], old.body.classifier.weight)
    torch.testing.assert_close(next(new.parameters()), next(old.parameters()))
    assert "classes: 2 kept, 1 new, 0 dropped" in logs.text


def test_no_image_that_the_init_run_trained_on_is_held_out(tmp_path):
    data, options = write_classes(tmp_path / "data", 60), {"model": "mlp:192-8-3", "epochs": 1}
    first = run_train(data, tmp_path / "a", **options)
    learned = read_split_names(first, "train")
    for name in sorted(read_split_names(first, "validation"))[::2]:
        (data / name).unlink()
    fresh = run_train(data, tmp_path / "b", **options)
    second = run_train(data, tmp_path / "c", init=first.path, **options)
    assert learned & read_split_names(fresh, "validation", "test")
    assert not learned & read_split_names(second, "validation", "test")
    shutil.rmtree(first.path)
    assert run_train(data, second.path, resume=True) == second


def test_training_images_are_tracked_by_content_through_a_chain_of_runs(tmp_path, logs):
    options = {"model": "mlp:192-8-3", "epochs": 1}
    first = run_train(write_classes(tmp_path / "x", 40), tmp_path / "a", **options)
    other = write_classes(tmp_path / "y", 40, first=100)
    second = run_train(other, tmp_path / "b", init=first.path, **options)
    moved = shutil.copytree(tmp_path / "x", tmp_path / "z" / "train").parent
    third = run_train(moved, tmp_path / "c", init=second.path, **options)
    assert not {f"train/{name}" for name in read_split_names(first, "train")} & read_split_names(
        third, "validation"
    )
    shutil.copytree(other, moved / "test")
    run_train(moved, tmp_path / "d", init=second.path, **options)
    assert "96 test image(s)" in logs.text


def test_a_run_can_stand_for_its_own_data(run, tmp_path):
    repeated = run_train(run.path, tmp_path, init=run.path, epochs=1)
    assert read_split_names(repeated, "test") == read_split_names(run, "test")


@pytest.mark.parametrize(
    "options",
    [{"model": "mlp:192-3"}, {"activation": "tanh"}, {"size": 8}, {"weights": "w.pt"}],
    ids=str,
)
def test_an_option_that_conflicts_with_init_raises(run, colors, tmp_path, options):
    [parameter] = options
    with pytest.raises(InvalidArgumentError) as raised:
        run_train(colors, tmp_path, init=run.path, **options)
    assert raised.value.parameter == parameter


def test_a_run_does_not_replace_its_init_run(run, colors):
    with pytest.raises(InvalidArgumentError) as raised:
        run_train(colors, run.path, init=run.path, force=True)
    assert raised.value.parameter == "out"

"""`minutes`. The speeds are fixed, so that no result depends on the machine's."""

import pytest
import tomllib

import dnnpipe
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.train import time_budget
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.runner import Runner
from dnnpipe.train.speed import NetworkCost
from tests.helpers import read_weights
from tests.train.helpers import CPU_CONTEXT


@pytest.fixture
def prepare_run(colors, backbone, tmp_path, monkeypatch):
    """An epoch takes 54 minutes at 160x160."""

    def get_cost(model, *arguments, **options):
        return NetworkCost(60 * model.config.input.width * model.config.input.height / 160**2, 0)

    def prepare(**values):
        options = TrainOptions(model=backbone["model"], weights=str(backbone["weights"]), **values)
        inputs = TrainingInputs(colors, tmp_path, CPU_CONTEXT)
        return Runner(inputs).prepare(options)

    monkeypatch.setattr(time_budget, "measure_network_cost", get_cost)
    return prepare


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"minutes": 10**6}, ("160x128", 120)),
        ({"minutes": 300}, ("160x128", 6)),
        ({"minutes": 100}, ("96x64", 7)),
        ({"minutes": 12}, ("64x64", 1)),
        ({"minutes": 120, "size": "160x160"}, ("160x160", 2)),
    ],
)
def test_the_input_shrinks_before_the_epochs_become_few(options, expected, prepare_run):
    run = prepare_run(**options)
    assert (run.config.size, run.config.epochs) == expected
    assert str(run.model.config.input).startswith(expected[0])


def test_too_little_time_is_refused_with_an_estimate(prepare_run):
    with pytest.raises(InvalidArgumentError, match=r"at 64x64 takes about \d+\.?\d* minutes"):
        prepare_run(minutes=5)
    with pytest.raises(InvalidArgumentError, match="not both"):
        prepare_run(minutes=5, epochs=2)


def test_the_resolved_recipe_trains_the_same_model_with_no_budget(stripes, tmp_path, monkeypatch):
    monkeypatch.setattr(time_budget, "_MAX_EPOCH_MULTIPLIER", 1)
    run = dnnpipe.train_model(stripes, tmp_path / "run", minutes=1000, batch_size="full")
    recipe = run.path / "resolved.toml"
    assert "minutes" not in tomllib.loads(recipe.read_text())
    copy = dnnpipe.train_model(stripes, tmp_path / "copy", recipe=recipe)
    assert read_weights(copy) == read_weights(run)
    resumed = dnnpipe.train_model(stripes, run.path, minutes=1000, resume=True)
    assert resumed.epochs == run.epochs

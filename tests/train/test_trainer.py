"""The callback interface, and training several students on shared inputs."""

import pytest

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.runs.directory import RunDirectory
from dnnpipe.train.checkpoint import load_classifier
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.runner import Runner
from dnnpipe.train.trainer import Callback
from tests.train.helpers import CPU_CONTEXT, run_train

MLP = {"model": "mlp:48-3", "epochs": 2, "batch_size": 27}


class EventRecorder(Callback):
    def __init__(self):
        self.events = []

    def on_fit_start(self, trainer):
        self.events.append("start")

    def on_step_start(self, trainer):
        self.events.append(trainer.progress)

    def on_epoch_end(self, trainer):
        self.events.append(f"epoch {trainer.epochs[-1].epoch}")

    def on_fit_end(self, trainer):
        self.events.append(trainer.stop_reason)


def test_hooks_are_called_in_order(colors, tmp_path):
    recorder = EventRecorder()
    run_train(colors, tmp_path, callbacks=[recorder], **MLP)
    assert recorder.events == ["start", 0, 0.25, "epoch 1", 0.5, 0.75, "epoch 2", "epochs"]


def test_a_callback_aborts_training_by_raising(colors, tmp_path):
    class Deadline(Callback):
        def on_step_start(self, trainer):
            raise TimeoutError

    with pytest.raises(TimeoutError):
        run_train(colors, tmp_path, callbacks=[Deadline()], **MLP)
    assert not (tmp_path / "weights.safetensors").exists()


def test_students_share_the_inputs_and_are_neither_tested_nor_rendered(run, tmp_path, logs):
    runner = Runner(TrainingInputs(run.path, tmp_path, CPU_CONTEXT))
    for side in (4, 8):
        options = TrainOptions(teacher=str(run.path), size=f"{side}x{side}", epochs=1)
        result = runner.start(options, RunDirectory(tmp_path / str(side)), evaluate=False)
        assert result.test_accuracy is None
        assert load_classifier(result.path).config.input.width == side
    assert not [*tmp_path.rglob("*.png"), *tmp_path.rglob("*.html")]
    assert logs.text.count("predictions of the teacher") == 1


def test_loading_the_dataset_validates_unlabeled(run, tmp_path):
    inputs = TrainingInputs(run.path, tmp_path, CPU_CONTEXT)
    options = TrainOptions(unlabeled=str(tmp_path / "missing"))
    with pytest.raises(InvalidArgumentError) as raised:
        inputs.load_dataset(load_classifier(run.path).config.input, options)
    assert raised.value.parameter == "unlabeled"

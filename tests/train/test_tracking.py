"""`train_model`'s callbacks and TensorBoard event files."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dnnpipe
from dnnpipe.train.tracking import TensorBoardCallback
from tests.train.helpers import InterruptCallback, run_train

MLP = {"model": "mlp:48-3", "epochs": 3, "batch_size": 27}


class StopAfterEpochs(dnnpipe.Callback):
    def __init__(self, epoch_count):
        self._epoch_count = epoch_count

    def on_fit_start(self, trainer):
        self.on_epoch_end(trainer)

    def on_epoch_end(self, trainer):
        if len(trainer.epochs) == self._epoch_count:
            trainer.request_stop()


def assert_events_match(directory, epochs):
    events = EventAccumulator(str(directory)).Reload().Scalars("loss/validation")
    assert [event.step for event in events] == [metrics.epoch for metrics in epochs]
    expected_losses = [metrics.validation_loss for metrics in epochs]
    assert [event.value for event in events] == pytest.approx(expected_losses)


def test_a_stopped_run_is_finished_and_tracked(colors, tmp_path):
    run = dnnpipe.train_model(
        colors,
        tmp_path / "run",
        callbacks=[StopAfterEpochs(2)],
        tensorboard=tmp_path / "log",
        **MLP,
    )
    assert (len(run.epochs), run.stopped_by) == (2, "callback")
    assert dnnpipe.train_model(colors, run.path, resume=True) == run
    assert_events_match(tmp_path / "log/run", run.epochs)


def test_a_run_that_is_stopped_at_once_has_one_epoch(colors, tmp_path):
    assert len(run_train(colors, tmp_path, callbacks=[StopAfterEpochs(0)], **MLP).epochs) == 1


def test_a_resumed_or_replaced_run_is_one_curve(colors, tmp_path):
    out = tmp_path / "run"
    tracker = TensorBoardCallback(tmp_path / "log", out)
    with pytest.raises(KeyboardInterrupt):
        run_train(colors, out, callbacks=[tracker, InterruptCallback(5)], **MLP)
    run = run_train(colors, out, callbacks=[tracker], resume=True)
    assert_events_match(tmp_path / "log/run", run.epochs)
    run = run_train(colors, out, callbacks=[tracker], force=True, **MLP | {"epochs": 1})
    assert_events_match(tmp_path / "log/run", run.epochs)


def test_each_trial_has_its_own_events(colors, tmp_path):
    tracker = TensorBoardCallback(tmp_path / "log", tmp_path / "run")
    run = run_train(colors, tmp_path / "run", callbacks=[tracker], lr=[0.1, 0.01], **MLP)
    for trial in run.trials:
        assert_events_match(tmp_path / f"log/run/trials/{trial.number}", trial.epochs)


@pytest.mark.parametrize("callbacks", [[StopAfterEpochs], print, "stop"])
def test_a_callback_of_another_type_is_refused(colors, tmp_path, callbacks):
    with pytest.raises(dnnpipe.InvalidArgumentError, match=r"dnnpipe\.Callback"):
        dnnpipe.train_model(colors, tmp_path, callbacks=callbacks)


def test_an_unwritable_log_directory_is_named(colors, tmp_path):
    (tmp_path / "log").touch()
    tracker = TensorBoardCallback(tmp_path / "log", tmp_path / "run")
    with pytest.raises(dnnpipe.OutputError, match="`tensorboard`"):
        run_train(colors, tmp_path / "run", callbacks=[tracker], **MLP)

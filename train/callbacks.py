"""The callbacks of every run: progress, diagnostics, checkpointing, logging and early stopping."""

import math
import time
from collections import deque
from collections.abc import Iterator

from dnnpipe.data.failure import Failure
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.runs.directory import RunDirectory, RunSetup
from dnnpipe.runs.history import TrainingResult, get_best_epoch
from dnnpipe.train.checkpoint import Checkpoint, copy_state_dict
from dnnpipe.train.diagnostics import diagnose_epoch
from dnnpipe.train.prediction import get_deployed_model
from dnnpipe.train.trainer import Callback, Trainer
from dnnpipe.utils.logging import logger
from dnnpipe.utils.progress import track_progress

# Not every short epoch is saved: training goes on for this many times as long as a save took.
TRAINING_TO_SAVE_TIME_RATIO = 30


class ProgressCallback(Callback):
    """Shows a progress bar for each epoch."""

    def __init__(self) -> None:
        self._ticks: Iterator[int] = iter(())

    def on_step_start(self, trainer: Trainer) -> None:
        step_count = trainer.steps_per_epoch
        if trainer.step % step_count == 0:
            description = f"epoch {len(trainer.epochs) + 1}"
            self._ticks = iter(track_progress(range(step_count), step_count, description))
        next(self._ticks)

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._close_bar()

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self._close_bar()

    def _close_bar(self) -> None:
        deque(self._ticks, maxlen=0)  # The bar is removed when its iterator is exhausted.


class DiagnosticsCallback(Callback):
    """Adds the first occurrence of each problem to `trainer.notes`."""

    def __init__(self, *, is_pretrained: bool):
        self._is_pretrained = is_pretrained

    def on_epoch_end(self, trainer: Trainer) -> None:
        validation_count = len(trainer.task.dataset.split_indices["validation"])
        notes = diagnose_epoch(
            trainer.epochs[-1], validation_count, is_pretrained=self._is_pretrained
        )
        for problem, advice in notes.items():
            trainer.notes.setdefault(problem, advice)


class EarlyStoppingCallback(Callback):
    """Stops training at the config's `target_loss`, or after `patience` epochs without progress."""

    def on_fit_start(self, trainer: Trainer) -> None:
        if trainer.epochs:  # The run may have been interrupted after its last epoch.
            self.on_epoch_end(trainer)

    def on_epoch_end(self, trainer: Trainer) -> None:
        config = trainer.config
        epochs_since_best = len(trainer.epochs) - get_best_epoch(trainer.epochs).epoch
        if config.target_loss and trainer.epochs[-1].train_loss <= config.target_loss:
            trainer.stop_reason = "target-loss"
        elif config.patience and epochs_since_best >= config.patience:
            trainer.stop_reason = "patience"


class LoggingCallback(Callback):
    """Logs the main options, each epoch's metrics, each new note, and an early stop."""

    def __init__(self) -> None:
        self._logged_problems: set[str] = set()

    def on_fit_start(self, trainer: Trainer) -> None:
        self._logged_problems = set(trainer.notes)
        logger.info(trainer.describe_training())

    def on_epoch_end(self, trainer: Trainer) -> None:
        metrics = trainer.epochs[-1]
        logger.info(
            f"epoch {metrics.epoch}/{trainer.config.epochs}: loss {metrics.train_loss:.3f}, "
            f"train {metrics.train_accuracy:.1%}, validation {metrics.validation_accuracy:.1%} "
            f"(loss {metrics.validation_loss:.3f}), {metrics.seconds:.1f} s"
        )
        for problem, advice in trainer.notes.items():
            if problem not in self._logged_problems:
                self._logged_problems.add(problem)
                logger.warning(f"{problem}: {advice}")

    def on_fit_end(self, trainer: Trainer) -> None:
        if trainer.stop_reason == "target-loss":
            logger.info("stopped early by `target_loss`")
        elif trainer.stop_reason == "patience":
            logger.info("stopped early by `patience`")
        elif trainer.stop_reason == "callback":
            logger.info("stopped early by a callback")
        elif trainer.config.target_loss:
            logger.warning(
                f"the loss did not reach {trainer.config.target_loss}; allow more `epochs`"
            )


class CheckpointCallback(Callback):
    """Copies a checkpoint after each epoch in the primary process, and saves it when one is due.

    Args:
        directory: Where to save.
        model_config: The config of the model, before calibration.
        skipped: The images that could not be read.
        setup: The files to write with the first save.
        checkpoint: The checkpoint that the run resumes from.
    """

    def __init__(
        self,
        directory: RunDirectory,
        model_config: ModelConfig,
        skipped: list[Failure],
        setup: RunSetup,
        checkpoint: Checkpoint | None = None,
    ):
        self.directory = directory
        self.checkpoint = checkpoint
        self._model_config = model_config
        self._skipped = skipped
        self._unsaved_setup: RunSetup | None = setup
        self._saved_epoch_count = 0
        self._next_save_time = -math.inf

    def on_epoch_end(self, trainer: Trainer) -> None:
        if not trainer.context.is_primary:
            return
        model = trainer.task.model
        if self.checkpoint and get_best_epoch(trainer.epochs) is not trainer.epochs[-1]:
            best_model_state = self.checkpoint.best_model_state
        else:
            best_model_state = copy_state_dict(get_deployed_model(model).body.state_dict())
        self.checkpoint = Checkpoint(
            epochs=list(trainer.epochs),
            notes=dict(trainer.notes),
            model_state=copy_state_dict(model.body.state_dict()),
            optimizer_state=copy_state_dict(trainer.optimizer.state_dict()),
            best_model_state=best_model_state,
        )
        if time.monotonic() >= self._next_save_time:
            self.save_checkpoint()

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) and trainer.context.is_primary and self.checkpoint:
            self.save_checkpoint()
            epoch_count = len(self.checkpoint.epochs)
            logger.info(f"stopped after epoch {epoch_count}; continue with `resume=True`")

    def create_result(self) -> TrainingResult:
        """The result of an unfinished run, up to the checkpoint's last epoch."""
        assert self.checkpoint
        return TrainingResult(
            path=self.directory.path,
            epochs=self.checkpoint.epochs,
            notes=self.checkpoint.notes,
            skipped=self._skipped,
        )

    def save_checkpoint(self, curves: bytes | None = None) -> None:
        """Save the last finished epoch so that the run can resume, unless it is saved already."""
        checkpoint = self.checkpoint
        assert checkpoint
        if len(checkpoint.epochs) == self._saved_epoch_count and curves is None:
            return
        start_time = time.monotonic()
        self.directory.save(
            self.create_result(),
            checkpoint.serialize_best_weights(self._model_config, is_finished=False),
            setup=self._unsaved_setup,
            curves=curves,
            state=checkpoint.serialize_state(),
        )
        self._unsaved_setup = None
        self._saved_epoch_count = len(checkpoint.epochs)
        end_time = time.monotonic()
        self._next_save_time = end_time + (end_time - start_time) * TRAINING_TO_SAVE_TIME_RATIO

    def save_finished_run(
        self,
        result: TrainingResult,
        calibrated_model: ImageClassifier,
        curves: bytes | None,
        report: bytes | None,
    ) -> None:
        assert self.checkpoint
        weights = self.checkpoint.serialize_best_weights(
            calibrated_model.config, calibrated_model.ood_detector, is_finished=True
        )
        self.directory.save(
            result, weights, setup=self._unsaved_setup, curves=curves, report=report
        )

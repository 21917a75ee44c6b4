"""Writing each epoch's metrics as TensorBoard event files."""

from pathlib import Path

from dnnpipe.errors import OutputError, explain_missing_extra
from dnnpipe.runs.history import EpochMetrics
from dnnpipe.train.trainer import Callback, Trainer


class TensorBoardCallback(Callback):
    """Writes the events of each run, in the primary process.

    Args:
        log_directory: What TensorBoard's `--logdir` names. Several commands may share it.
        output_directory: The command's `out`. Its name, and that of a sweep's trial, make the path
            of the events below `log_directory`.
    """

    def __init__(self, log_directory: Path, output_directory: Path):
        with explain_missing_extra():
            from torch.utils.tensorboard import SummaryWriter
        self._writer_type = SummaryWriter
        self._writer: SummaryWriter | None = None
        self._output_directory = output_directory
        self._event_directory = log_directory.absolute() / output_directory.resolve().name

    def on_fit_start(self, trainer: Trainer) -> None:
        if not trainer.context.is_primary:
            return
        directory = self._event_directory / trainer.run_path.relative_to(self._output_directory)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # TensorBoard then discards what a replaced or interrupted run has written.
            self._writer = self._writer_type(str(directory), purge_step=0)
        except OSError as error:
            raise OutputError(f"cannot write `tensorboard` {directory}: {error}") from error
        for metrics in trainer.epochs:
            self._write_metrics(metrics)

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._write_metrics(trainer.epochs[-1])

    def on_fit_end(self, trainer: Trainer) -> None:
        self._close_writer()

    def on_exception(self, trainer: Trainer, error: BaseException) -> None:
        self._close_writer()

    def _write_metrics(self, metrics: EpochMetrics) -> None:
        if self._writer is None:
            return
        scalars = {
            "loss/train": metrics.train_loss,
            "loss/validation": metrics.validation_loss,
            "accuracy/train": metrics.train_accuracy,
            "accuracy/validation": metrics.validation_accuracy,
            "learning_rate": metrics.learning_rate,
            "seconds": metrics.seconds,
            **{f"gradient_norm/{name}": norm for name, norm in metrics.gradient_norms.items()},
        }
        for tag, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(tag, value, metrics.epoch)
        self._writer.flush()

    def _close_writer(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

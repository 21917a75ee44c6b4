"""The result of training: the metrics of each epoch, and the trials of a sweep."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from dnnpipe.data.failure import Failure
from dnnpipe.utils.display import create_dataframe, format_html_table

StopReason = Literal["epochs", "target-loss", "patience", "callback"]


@dataclass(frozen=True)
class EpochMetrics:
    """The metrics of one epoch.

    Attributes:
        epoch: Its number, from 1.
        train_loss: The mean loss on the labeled training images, without label smoothing.
        train_accuracy: The accuracy on those images as they were augmented, from 0 to 1.
        validation_loss: The mean loss on the validation split.
        validation_accuracy: The accuracy on the validation split, from 0 to 1.
        seconds: The duration of training and validation.
        learning_rate: The mean over its steps. None with `few_shot`, and in a run of format
            version 1.
        gradient_norms: The mean gradient norm of each trained layer, from input to output. Empty
            with `few_shot`, and in a run of format version 1.
        supersedes_earlier: Whether its weights replace those of every earlier epoch, whatever
            its validation loss, because the validation split is too small to rank them.
    """

    epoch: int
    train_loss: float
    train_accuracy: float
    validation_loss: float
    validation_accuracy: float
    seconds: float
    learning_rate: float | None = None
    gradient_norms: dict[str, float] = field(default_factory=dict)
    supersedes_earlier: bool = False


def get_best_epoch(epochs: list[EpochMetrics]) -> EpochMetrics:
    """The epoch whose weights a run keeps: the one with the lowest validation loss.

    On a hundred images, the highest accuracy often belongs to an early epoch by chance.
    """
    if epochs[-1].supersedes_earlier:
        return epochs[-1]
    return min(epochs, key=lambda epoch: epoch.validation_loss)


def to_recipe_key(option_name: str) -> str:
    return option_name.replace("_", "-")


class Trial(BaseModel):
    """One run of a hyperparameter sweep.

    Attributes:
        number: Its number, from 1, which is also its directory's name under `trials/`.
        settings: Its values of the options that differ between the trials.
        epochs: The metrics of each epoch. Empty if it diverged.
        error: The error message, if it diverged.
        name: `settings` as text, such as `lr=0.1, batch-size=8`.
    """

    number: int
    settings: dict[str, Any]
    epochs: list[EpochMetrics] = []
    error: str | None = None

    @property
    def name(self) -> str:
        return ", ".join(f"{to_recipe_key(name)}={value}" for name, value in self.settings.items())


class TrainingResult(BaseModel):
    """The result of `train_model`. A run's history.json holds the same fields, except `path`.

    It stands for its run directory wherever a path is expected, as in `export_model(run, ...)`.

    Attributes:
        path: The run directory.
        epochs: The metrics of each epoch.
        best: The metrics of the epoch whose weights were kept.
        stopped_by: The option that ended training, or "callback". None if the run has not finished.
        is_cross_validated: Whether the validation metrics are from cross-validation on the train
            and validation splits together, as with few labels.
        test_accuracy: The accuracy on the test split, from 0 to 1. None if there is no such split.
        notes: Advice by diagnostic: overfitting, exploding gradient or vanishing gradient.
        skipped: The images that could not be read.
        trials: The trials of a sweep, best first. The other fields are then the best trial's.
    """

    path: Path
    epochs: list[EpochMetrics] = []
    stopped_by: StopReason | None = None
    is_cross_validated: bool = False
    test_accuracy: float | None = None
    notes: dict[str, str] = {}
    skipped: list[Failure] = []
    trials: list[Trial] = []

    @property
    def best(self) -> EpochMetrics:
        return get_best_epoch(self.epochs)

    def __fspath__(self) -> str:
        return str(self.path)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame of `epochs`, with each field that is one number."""
        excluded = {"gradient_norms", "supersedes_earlier"}
        columns = [each.name for each in fields(EpochMetrics) if each.name not in excluded]
        return create_dataframe(map(vars, self.epochs), columns)

    def _repr_html_(self) -> str:
        caption = f"{self.path}: validation accuracy {self.best.validation_accuracy:.1%}"
        if self.test_accuracy is not None:
            caption += f", test accuracy {self.test_accuracy:.1%}"
        rows = [
            (each.epoch, each.train_accuracy, each.validation_accuracy, f"{each.seconds:.1f}")
            for each in self.epochs
        ]
        return format_html_table(caption, ["epoch", "train", "validation", "seconds"], rows)

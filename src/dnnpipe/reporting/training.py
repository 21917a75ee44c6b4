"""The result of training as text, for the terminal."""

from dnnpipe.reporting.tables import Column, format_table
from dnnpipe.runs.history import TrainingResult, Trial, get_best_epoch

_TRIAL_COLUMNS = (
    Column("trial", "right"),
    Column("validation", "right"),
    Column("loss", "right"),
    Column("epoch", "right"),
    Column("seconds", "right"),
    Column("settings"),
)


def format_trial_table(trials: list[Trial]) -> str:
    """A table with the best epoch of each trial of a sweep."""
    return format_table(_TRIAL_COLUMNS, map(_format_trial_row, trials))


def format_training_summary(result: TrainingResult) -> str:
    trial = f"trial {result.trials[0].number}, " if result.trials else ""
    if result.is_cross_validated:
        description = "a few-shot model: cross-validation"
    else:
        description = f"epoch {result.best.epoch}, its best by validation loss: validation"
    summary = f"{result.path} holds {trial}{description} {result.best.validation_accuracy:.1%}"
    if result.test_accuracy is not None:
        summary += f", test {result.test_accuracy:.1%}"
    if result.skipped:
        summary += f"; skipped {len(result.skipped)} unreadable file(s)"
    return summary


def _format_trial_row(trial: Trial) -> list[object]:
    if trial.error:
        return [trial.number, "diverged", "", "", "", trial.name]
    best = get_best_epoch(trial.epochs)
    total_seconds = sum(epoch.seconds for epoch in trial.epochs)
    return [
        trial.number,
        f"{best.validation_accuracy:.2%}",
        f"{best.validation_loss:.3f}",
        best.epoch,
        f"{total_seconds:.1f}",
        trial.name,
    ]

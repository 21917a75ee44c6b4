"""A hyperparameter sweep: one trial for each combination of values, ranked on validation."""

from contextlib import suppress

from dnnpipe.errors import DatasetError
from dnnpipe.runs.directory import RunDirectory
from dnnpipe.runs.history import TrainingResult, Trial, get_best_epoch
from dnnpipe.runs.schema import OptionGrid
from dnnpipe.train.checkpoint import load_classifier
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.config_io import TrainSettings, create_option_grid, expand_option_grid
from dnnpipe.train.evaluation import evaluate_final_model
from dnnpipe.train.resume import ResumeMismatchError, request_run
from dnnpipe.train.runner import DivergenceError, Runner, RunRenderer
from dnnpipe.utils.locking import remove_abandoned_files
from dnnpipe.utils.logging import logger


def run_sweep(
    runner: Runner,
    renderer: RunRenderer,
    option_grid: OptionGrid,
    directory: RunDirectory,
    *,
    is_resumed: bool,
) -> TrainingResult:
    """Train each trial in a directory of its own, then test the best and copy it to `directory`."""
    context = runner.context
    data = runner.inputs.source.data
    trial_options = expand_option_grid(option_grid)
    if not is_resumed:
        with request_run(directory, data, option_grid, context):
            # An earlier sweep stays until this one is known to start.
            runner.prepare(min(trial_options, key=lambda options: options.minutes or 0))
            for number in range(1, len(trial_options) + 1):
                context.run_on_primary(directory.get_trial(number).validate_replaceable)
        context.run_on_primary(directory.remove_trials)

    swept_names = [name for name, values in option_grid.items() if len(values) > 1]
    trials = []
    for number, options in enumerate(trial_options, 1):
        swept_values = {name: getattr(options, name) for name in swept_names}
        trial = Trial(number=number, settings=swept_values)
        logger.info(f"trial {number}/{len(trial_options)}: {trial.name}")
        try:
            trial.epochs = _run_trial(runner, options, directory.get_trial(number)).epochs
        except DivergenceError as error:
            trial.error = str(error)
            logger.warning(trial.error)
        trials.append(trial)
    trials.sort(key=_get_rank_key)
    if trials[0].error:
        raise DivergenceError("every trial diverged; try a lower `lr`")

    best_directory = directory.get_trial(trials[0].number)
    try:
        best_run = runner.reopen(best_directory)
    except ResumeMismatchError as error:
        raise DatasetError(
            f"the images in {data} changed during the sweep; continue it with `resume=True`"
        ) from error

    def promote_best_trial() -> TrainingResult:
        evaluation = evaluate_final_model(load_classifier(best_directory.path), best_run.dataset)
        result = best_directory.read_history()
        result.path = directory.path
        result.trials = trials
        result.test_accuracy = evaluation.test_accuracy
        directory.save_sweep(
            result,
            best_run.settings.model_copy(update={"asked": option_grid}),
            report=renderer.render_report(result, evaluation, best_directory.read_curves()),
            plot=renderer.render_sweep(trials),
        )
        return result

    return context.run_on_primary(promote_best_trial)


def _run_trial(runner: Runner, options: TrainOptions, directory: RunDirectory) -> TrainingResult:
    def has_saved_epoch() -> bool:
        remove_abandoned_files(directory.path)
        settings = None if directory.is_pending else directory.read_settings(TrainSettings)
        return settings is not None and settings.asked == create_option_grid(options)

    if runner.context.run_on_primary(has_saved_epoch):
        # A trial that used other images starts again, so that all are ranked on the same ones.
        with suppress(ResumeMismatchError):
            return runner.resume(directory, evaluate=False)
    return runner.start(options, directory, evaluate=False)


def _get_rank_key(trial: Trial) -> tuple[float, float]:
    """The highest validation accuracy sorts first, then the lowest loss. Diverged trials last."""
    if trial.error:
        return 1, 0
    best = get_best_epoch(trial.epochs)
    return -best.validation_accuracy, best.validation_loss

"""One run from start to finish: setting it up or reopening it, fitting it, and finalizing it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from dnnpipe.errors import RunDirectoryError, TrainingError
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.runs.directory import RunDirectory, RunSetup
from dnnpipe.runs.history import EpochMetrics, TrainingResult, Trial
from dnnpipe.runs.layout import SETTINGS_FILE, STATE_FILE
from dnnpipe.runs.split_record import SplitRecord
from dnnpipe.train.architectures import Architecture, create_architecture
from dnnpipe.train.calibration import calibrate_model_config
from dnnpipe.train.callbacks import (
    CheckpointCallback,
    DiagnosticsCallback,
    EarlyStoppingCallback,
    LoggingCallback,
    ProgressCallback,
)
from dnnpipe.train.checkpoint import Checkpoint
from dnnpipe.train.config import TrainConfig, TrainOptions
from dnnpipe.train.config_io import TrainSettings, create_option_grid
from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.defaults import resolve_config
from dnnpipe.train.evaluation import FinalEvaluation, evaluate_final_model
from dnnpipe.train.few_shot import FewShotTask, FewShotTrainer
from dnnpipe.train.few_shot_options import remove_few_shot_init
from dnnpipe.train.flip_probe import find_orientation_dependent_class
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.losses import NonFiniteError
from dnnpipe.train.model_factory import create_model, find_pretrained_weights
from dnnpipe.train.model_plan import resolve_model_plan
from dnnpipe.train.prediction import get_deployed_model
from dnnpipe.train.resume import ResumeMismatchError, request_run
from dnnpipe.train.tasks import TrainingTask, create_task
from dnnpipe.train.time_budget import TimeBudget
from dnnpipe.train.trainer import Callback, Trainer
from dnnpipe.utils.logging import logger

# Before this format version, color profiles and bit depths gave some files other pixels.
_FIRST_VERSION_WITH_CURRENT_DECODER = 4
_SUGGESTED_LR_DIVISOR = 10

ModelValidator = Callable[[ImageClassifier], None]


class DivergenceError(TrainingError):
    """Training stopped because the loss or a gradient became NaN or infinite."""


class RunRenderer(Protocol):
    """Renders the files of a run that are for people. The reporting layer implements them."""

    def render_curves(self, epochs: list[EpochMetrics]) -> bytes: ...

    def render_sweep(self, trials: list[Trial]) -> bytes: ...

    def render_report(
        self, result: TrainingResult, evaluation: FinalEvaluation, curves: bytes
    ) -> bytes: ...


@dataclass(frozen=True)
class PreparedRun:
    model: ImageClassifier
    architecture: Architecture
    dataset: TrainingDataset
    config: TrainConfig
    budget: TimeBudget | None = None


@dataclass(frozen=True)
class ReopenedRun:
    settings: TrainSettings
    split_record: SplitRecord
    dataset: TrainingDataset


class Runner:
    """Trains any number of runs on the same inputs.

    Args:
        inputs: The dataset and the earlier runs.
        renderer: Without one, a run has no curves.png or report.html.
        validate_model: Called with each new network before its first epoch. It may raise.
        callbacks: Called after the built-in callbacks, in every run.
    """

    def __init__(
        self,
        inputs: TrainingInputs,
        *,
        renderer: RunRenderer | None = None,
        validate_model: ModelValidator | None = None,
        callbacks: Sequence[Callback] = (),
    ):
        self.inputs = inputs
        self.context = inputs.context
        self._renderer = renderer
        self._validate_model = validate_model
        self._callbacks = callbacks
        self._validated_configs: set[ModelConfig] = set()

    def start(
        self,
        options: TrainOptions,
        directory: RunDirectory,
        *,
        evaluate: bool,
        edit_run: Callable[[PreparedRun], None] | None = None,
    ) -> TrainingResult:
        """Train a new run in `directory`. With `evaluate`, it is also tested and gets a report.

        `edit_run` may change the network, which is then trained and finalized in place.
        """
        option_grid = create_option_grid(options)
        with request_run(directory, self.inputs.source.data, option_grid, self.context):
            run = self.prepare(options)
            if edit_run:
                edit_run(run)
            task = self._create_task(run, is_resumed=False)
            if run.budget and not run.config.freeze:
                task.config = run.config.model_copy(
                    update={"epochs": run.budget.fit_epochs(run.dataset)}
                )
                run = replace(run, config=task.config)
            settings = TrainSettings(
                network=run.model.config,
                recipe=run.config,
                asked=option_grid,
                precision=task.precision,
                device=self.context.describe_device(),
                pictures=run.dataset.digest,
                teacher=self.inputs.get_teacher_digest(run.config),
            )
            setup = RunSetup(self.inputs.create_split_record(run.dataset, run.config), settings)
            return self._train(run, task, directory, setup, evaluate=evaluate)

    def prepare(self, options: TrainOptions) -> PreparedRun:
        """Load the dataset, create the model and resolve the config. Nothing is written."""
        options = remove_few_shot_init(options, self.inputs.get_init_run(options))
        budget = TimeBudget(options.minutes, self.inputs) if options.minutes else None
        plan = resolve_model_plan(options, self.inputs)
        if budget:
            plan = budget.fit_plan(
                plan, has_fixed_size=options.is_set("size") or bool(options.init)
            )
        statistics = self.inputs.source.statistics
        reason = ""
        if not (options.init or options.is_set("model") or plan.options.few_shot):
            reason = f", chosen for images of about {statistics.width}x{statistics.height}"
        logger.info(f"model: {plan.architecture.name}{reason}; input {plan.resize_config}")

        pretrained_weights = find_pretrained_weights(plan)
        dataset = self.inputs.load_dataset(plan.resize_config, plan.options)
        model = create_model(plan, dataset, pretrained_weights, self.inputs.get_init_run(options))
        self._validate_model_once(model)
        epoch_size = len(dataset.epoch_indices)
        config = resolve_config(
            plan.options, plan.architecture, model, epoch_size, statistics, self.context
        )
        if config.flip and not options.is_set("flip") and not self._can_flip(model, dataset):
            config = config.model_copy(update={"flip": False})
        return PreparedRun(model, plan.architecture, dataset, config, budget)

    def resume(self, directory: RunDirectory, *, evaluate: bool) -> TrainingResult:
        """Finish a run that has saved an epoch, or return the result of a finished one.

        Raises:
            ResumeMismatchError: If its images or its teacher have changed.
        """
        run_on_primary = self.context.run_on_primary
        reopened = self.reopen(directory)
        if not run_on_primary(lambda: directory.has_state):
            return run_on_primary(lambda: _read_finished_result(directory))
        config = reopened.settings.recipe
        if self.inputs.get_teacher_digest(config) != reopened.settings.teacher:
            raise ResumeMismatchError(directory.path, "its `teacher` has changed")

        model = ImageClassifier(reopened.settings.network, dropout=config.dropout)
        checkpoint = run_on_primary(lambda: Checkpoint.read(directory.path))
        logger.info(f"resuming {directory.path} after epoch {len(checkpoint.epochs)}")
        model.body.load_state_dict(checkpoint.model_state)
        run = PreparedRun(model, create_architecture(config.model), reopened.dataset, config)
        task = self._create_task(run, is_resumed=True)
        # The dataset may have moved. Any other edit that the user made to the record is kept.
        reopened.split_record.data = self.inputs.source.dataset_path
        run_on_primary(directory.adopt_split_file)
        setup = RunSetup(reopened.split_record)
        return self._train(run, task, directory, setup, checkpoint, evaluate=evaluate)

    def reopen(self, directory: RunDirectory) -> ReopenedRun:
        """Read a run's settings, and load the dataset with the run's splits.

        Raises:
            ResumeMismatchError: If its images have changed.
        """
        settings = self.context.run_on_primary(lambda: directory.read_settings(TrainSettings))
        if settings is None:
            raise RunDirectoryError(f"{directory.path} has no {SETTINGS_FILE} to resume from")
        record = self.context.run_on_primary(lambda: SplitRecord.read(directory.path))
        dataset = self.inputs.load_dataset(settings.network.input, settings.recipe, record.splits)
        run = ReopenedRun(settings, record, dataset)
        if not self._has_same_images(run):
            self.inputs.unload_dataset()
            cause = f"it was started on other images than {self.inputs.source.data} has"
            if settings.recipe.unlabeled:
                cause += ", or its `unlabeled` images have changed"
            raise ResumeMismatchError(directory.path, cause)
        return run

    def _has_same_images(self, run: ReopenedRun) -> bool:
        if run.dataset.digest == run.settings.pictures:
            return True
        if run.settings.format_version >= _FIRST_VERSION_WITH_CURRENT_DECODER:
            return False
        record = self.inputs.create_split_record(run.dataset, run.settings.recipe)
        ignored = {"data", "earlier_splits"}
        return record.model_dump(exclude=ignored) == run.split_record.model_dump(exclude=ignored)

    def _validate_model_once(self, model: ImageClassifier) -> None:
        validate_model = self._validate_model
        if validate_model and model.config not in self._validated_configs:
            self.context.run_on_primary(lambda: validate_model(get_deployed_model(model)))
            self._validated_configs.add(model.config)

    def _can_flip(self, model: ImageClassifier, dataset: TrainingDataset) -> bool:
        name = self.context.run_on_primary(lambda: find_orientation_dependent_class(model, dataset))
        if name is not None:
            logger.info(
                f"not flipping: mirror images of '{name}' may look like another class. If they "
                f"do not, give `flip=True`"
            )
        return name is None

    def _create_task(self, run: PreparedRun, *, is_resumed: bool) -> TrainingTask:
        if run.config.few_shot:
            return FewShotTask(
                run.model,
                run.dataset,
                run.config,
                cross_validates=self.inputs.cross_validates(run.config),
                trains_on_validation=self.inputs.trains_on_validation(run.dataset, run.config),
            )
        return create_task(
            run.model,
            run.architecture,
            run.dataset,
            run.config,
            self.context,
            teacher=self.inputs.get_teacher(run.config),
            is_resumed=is_resumed,
        )

    def _train(
        self,
        run: PreparedRun,
        task: TrainingTask,
        directory: RunDirectory,
        setup: RunSetup,
        checkpoint: Checkpoint | None = None,
        *,
        evaluate: bool,
    ) -> TrainingResult:
        saver = CheckpointCallback(
            directory, run.model.config, run.dataset.skipped, setup, checkpoint
        )
        callbacks = [
            ProgressCallback(),
            DiagnosticsCallback(is_pretrained=run.architecture.is_pretrained),
            saver,
            LoggingCallback(),
            EarlyStoppingCallback(),
            *self._callbacks,
        ]
        trainer_type = FewShotTrainer if isinstance(task, FewShotTask) else Trainer
        trainer = trainer_type(task, self.context, directory.path, callbacks)
        if checkpoint:
            trainer.restore(checkpoint)
        try:
            trainer.fit()
        except NonFiniteError:
            self.context.run_on_primary(lambda: self._save_diverged_run(saver))
            raise DivergenceError(_describe_divergence(trainer)) from None
        try:
            return self.context.run_on_primary(
                lambda: self._finalize(trainer, saver, evaluate=evaluate)
            )
        except BaseException:
            if self.context.is_primary:
                saver.save_checkpoint()  # So that resuming has only `_finalize` left to do.
            raise

    def _finalize(
        self, trainer: Trainer, saver: CheckpointCallback, *, evaluate: bool
    ) -> TrainingResult:
        """Restore the best epoch, calibrate it, test it, and save the finished run."""
        model = trainer.task.model
        dataset = trainer.task.dataset
        assert saver.checkpoint
        model.body.load_state_dict(saver.checkpoint.best_model_state)
        _calibrate_model(trainer.task)
        model.ood_detector = trainer.task.fit_ood_detector(len(trainer.epochs))

        result = saver.create_result()
        result.stopped_by = trainer.stop_reason
        result.is_cross_validated = trainer.task.cross_validates
        evaluation = evaluate_final_model(model, dataset) if evaluate else None
        result.test_accuracy = evaluation.test_accuracy if evaluation else None

        curves = None
        report = None
        if self._renderer:
            curves = self._renderer.render_curves(result.epochs)
            if evaluation:
                report = self._renderer.render_report(result, evaluation, curves)
        saver.save_finished_run(result, model, curves, report)
        return result

    def _save_diverged_run(self, saver: CheckpointCallback) -> None:
        if saver.checkpoint:
            epochs = saver.checkpoint.epochs
            saver.save_checkpoint(self._renderer.render_curves(epochs) if self._renderer else None)


def _calibrate_model(task: TrainingTask) -> None:
    """Fit what the model's config holds besides the weights."""
    logits, targets = task.compute_validation_logits()
    indicators = task.dataset.encoding.to_indicators(targets)
    task.model.config = calibrate_model_config(task.model.config, logits, indicators)


def _read_finished_result(directory: RunDirectory) -> TrainingResult:
    result = directory.read_history()
    if result.stopped_by is None:
        raise RunDirectoryError(
            f"{directory.path} has lost its {STATE_FILE}; continue from it with `init`"
        )
    logger.info(f"{directory.path} has already finished")
    return result


def _describe_divergence(trainer: Trainer) -> str:
    epoch_count = len(trainer.epochs)
    outcome = "Nothing was saved"
    if epoch_count:
        outcome = (
            f"The run keeps its checkpoint of epoch {epoch_count}; to continue from its best "
            f"epoch, give it as `init` with another `out`"
        )
    suggested_lr = trainer.config.lr / _SUGGESTED_LR_DIVISOR
    return (
        f"training diverged in epoch {epoch_count + 1}: the loss is NaN or infinite. The usual "
        f"cause is too high a learning rate; try `lr={suggested_lr:g}` or less. {outcome}"
    )

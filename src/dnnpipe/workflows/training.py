"""`train_model`: training, with a check that the network will export, and with reports."""

from collections.abc import Iterable, Mapping

from dnnpipe.data.python_datasets.resolve import DatasetLike, resolve_dataset_path
from dnnpipe.errors import DnnpipeError, ExportError, InvalidArgumentError
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.runs.history import EpochMetrics, TrainingResult, Trial
from dnnpipe.runs.training_images import record_training_images
from dnnpipe.train.config_io import parse_option_grid
from dnnpipe.train.evaluation import FinalEvaluation
from dnnpipe.train.pipeline import run_training
from dnnpipe.train.tracking import TensorBoardCallback
from dnnpipe.train.trainer import Callback
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike


def train_model(
    data: DatasetLike,
    out: PathLike,
    *,
    recipe: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    device: str | None = None,
    callbacks: Iterable[Callback] = (),
    tensorboard: PathLike | None = None,
    resume: bool = False,
    force: bool = False,
    **settings: object,
) -> TrainingResult:
    """Train an image classifier, and keep the checkpoint of its best epoch in a run directory.

    Args:
        data: A dataset in any supported format, a DataFrame, a torch `Dataset`, or a run directory
            to reuse its splits.
        out: The run directory to write.
        recipe: A TOML file of settings, or the name of a built-in recipe.
        columns: A label table's column for each role, as in `{"label": "breed", "group": "none"}`.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. The default is the fastest one available.
        callbacks: Instances of subclasses of `Callback`, to observe or stop training.
        tensorboard: A directory in which to write TensorBoard event files, below the run's name. It
            needs the `tensorboard` extra.
        resume: Continue the run in `out` from its last checkpoint.
        force: Replace the run in `out`. A file that dnnpipe did not write is never replaced.
        **settings: Hyperparameters by their recipe keys, such as `model="resnet18"`, `lr=0.001` or
            `batch_size=64`. They override the recipe. One that is absent or None gets a default
            that suits the data. Lists make a sweep: every combination is trained, and the one with
            the best validation accuracy is kept.

    Returns:
        The run's path, the metrics of each epoch, and the test accuracy.

    Raises:
        InvalidArgumentError: If a setting is unknown or invalid, or conflicts with another.
        DatasetError: If the dataset cannot be read, or has too few classes or images.
        ModelFileError: If pretrained weights cannot be downloaded or loaded.
        RunDirectoryError: If the run in `out` cannot be resumed, or a run to read is damaged.
        OutputExistsError: If `out` holds a run, and neither `resume` nor `force` is true.
        OutputError: If `out` cannot be written, or a file of the user's would be replaced.
        ExportError: If the network would not export. This is checked before the first epoch.
        MissingExtraError: If `tensorboard` is given, and its extra is not installed.
        TrainingError: If the loss diverges.
    """
    run_path = parse_path(out, "out")
    option_grid = parse_option_grid(
        settings, None if recipe is None else parse_path(recipe, "recipe")
    )
    all_callbacks = _parse_callbacks(callbacks)
    if tensorboard is not None:
        log_directory = parse_path(tensorboard, "tensorboard")
        all_callbacks.insert(0, TensorBoardCallback(log_directory, run_path))
    result = run_training(
        resolve_dataset_path(data, columns),
        run_path,
        option_grid,
        renderer=_ReportRenderer(),
        validate_model=_validate_exportable,
        callbacks=all_callbacks,
        columns=columns,
        device=device,
        resume=resume,
        force=force,
    )
    record_training_images(run_path)
    return result


def _parse_callbacks(callbacks: object) -> list[Callback]:
    parsed_callbacks = []
    for item in callbacks if isinstance(callbacks, Iterable) else [callbacks]:
        if not isinstance(item, Callback):
            raise InvalidArgumentError(
                "callbacks",
                f"expected `callbacks` to be instances of subclasses of dnnpipe.Callback, "
                f"got {item!r}",
            )
        parsed_callbacks.append(item)
    return parsed_callbacks


class _ReportRenderer:
    """The `RunRenderer` of `train_model`. Matplotlib is slow to import, so each import is lazy."""

    def render_curves(self, epochs: list[EpochMetrics]) -> bytes:
        from dnnpipe.reporting.plots import plot_training_curves

        return plot_training_curves(epochs)

    def render_sweep(self, trials: list[Trial]) -> bytes:
        from dnnpipe.reporting.plots import plot_sweep_curves

        return plot_sweep_curves(trials)

    def render_report(
        self, result: TrainingResult, evaluation: FinalEvaluation, curves: bytes
    ) -> bytes:
        from dnnpipe.reporting.html_report import render_report

        title = f"{evaluation.config.architecture}, in {result.path.resolve().name}"
        return render_report(
            title,
            evaluation.result,
            evaluation.records,
            evaluation.load_image,
            (result, curves),
            evaluation.config.input.bit_depth,
        )


def _validate_exportable(model: ImageClassifier) -> None:
    try:
        import_image_classifier(model).validate([])
    except DnnpipeError as error:
        raise ExportError(f"not training, because the result would not export: {error}") from error

"""`shrink_model`: from a run directory to a faster model file."""

import tempfile
import time
from pathlib import Path

from dnnpipe.data.sample import Splits
from dnnpipe.errors import DatasetError, InvalidArgumentError, MissingExtraError
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.export.reference_runtime import HAS_ONNX_RUNTIME
from dnnpipe.export.samples import load_export_images
from dnnpipe.export.shrink_result import NothingFasterError, ShrinkResult
from dnnpipe.export.targets import get_target_constraints
from dnnpipe.export.writer import reserve_model_path, validate_side_files, write_model
from dnnpipe.infer.backends.targets import BackendName
from dnnpipe.infer.loader import SessionOptions, load_session
from dnnpipe.models.config import ModelConfig
from dnnpipe.reporting.plots import is_own_plot, plot_shrink_candidates
from dnnpipe.runs.directory import RunDirectory
from dnnpipe.runs.split_record import open_splits
from dnnpipe.train.checkpoint import load_classifier
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.config_io import TrainSettings, expand_option_grid, parse_option_grid
from dnnpipe.train.distributed import init_distributed
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.memory import retain_freed_memory
from dnnpipe.train.pruning import list_prunable_blocks
from dnnpipe.train.runner import Runner
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike, validate_overwrite, write_files
from dnnpipe.utils.logging import logger
from dnnpipe.utils.manifest import UserFileError
from dnnpipe.workflows.shrink.deadline import Deadline
from dnnpipe.workflows.shrink.evaluator import CandidateEvaluator
from dnnpipe.workflows.shrink.search import Search
from dnnpipe.workflows.shrink.student_trainer import StudentTrainer
from dnnpipe.workflows.shrink.students import create_common_options, list_student_families

# Time that the students may not use, as multiples of the time to export and evaluate the run.
_FINAL_EVALUATION_RESERVE = 1
_INT8_RESERVE = 2.5


def shrink_model(
    run: PathLike,
    out: PathLike,
    *,
    max_drop: float = 1,
    minutes: float = 15,
    backend: BackendName = None,
    target: BackendName = None,
    unlabeled: PathLike | None = None,
    seed: int = 0,
    force: bool = False,
) -> ShrinkResult:
    """Search for the fastest model that is about as accurate as a run, and export it.

    It tries lower input sizes, pruning, knowledge distillation into smaller networks, and INT8.

    Args:
        run: The run directory. Its dataset must still be available.
        out: The model file to write. A plot of accuracy against speed is written beside it.
        max_drop: The percentage points of validation accuracy that the model may lose.
        minutes: The time limit of the search.
        backend: The backend on which the candidates are timed, as for `Classifier`.
        target: The target on which the candidates are timed, as for `Classifier`.
        unlabeled: A directory of more images for knowledge distillation.
        seed: The random seed for training the smaller networks.
        force: Replace an existing model file and plot.

    Returns:
        The chosen model, its test accuracy, and every candidate.

    Raises:
        NothingFasterError: No candidate is both faster and accurate enough. Only the plot is
            written.
        InvalidArgumentError: An argument is invalid.
        RunDirectoryError: `run` is missing or damaged.
        DatasetError: The run's images are missing, or it was cross-validated.
        OutputExistsError: `out` exists, and `force` is false.
    """
    if not 0 <= max_drop <= 100:
        raise InvalidArgumentError(
            "max_drop", f"expected `max_drop` of 0 to 100 points, got {max_drop}"
        )
    if not minutes > 0:
        raise InvalidArgumentError("minutes", f"expected `minutes` above 0, got {minutes}")
    start_time = time.monotonic()
    session_options = SessionOptions(backend, target)
    [overrides] = expand_option_grid(
        parse_option_grid({"seed": seed, "unlabeled": unlabeled}, None)
    )
    model_path = parse_path(out, "out")
    plot_path = model_path.with_suffix(".shrink.png")

    with reserve_model_path(model_path, None, force=force):
        validate_overwrite([plot_path], force)
        if plot_path.exists() and not is_own_plot(plot_path.read_bytes()):
            raise UserFileError(plot_path)
        deadline = Deadline(start_time + 60 * minutes)
        search = _run_search(
            parse_path(run, "run"), model_path, session_options, overrides, max_drop, deadline
        )

        evaluator = search.evaluator
        best = search.best_candidate
        tried = [candidate.result for candidate in search.candidates]
        rate = evaluator.baseline_per_second
        plot = plot_shrink_candidates(tried, best.result, rate, max_drop, str(evaluator.target))
        if best is search.candidates[0]:
            write_files({plot_path: plot})
            advice = "more `minutes` or a larger drop" if search.timed_out else "a larger drop"
            raise NothingFasterError(
                f"wrote no model, only {plot_path}: nothing faster than the run stayed within "
                f"`max_drop={max_drop:g}`. Export the run as it is, or allow {advice}, with "
                f"`force=True` to replace the plot",
                tried,
                rate,
            )
        test_drop = None
        if "test" in search.splits:
            test_drop = evaluator.evaluate_on_test_split(best.model_file, search.splits["test"])
        write_model(model_path, best.model_file, {plot_path: plot})

    return ShrinkResult(
        path=model_path,
        plot=plot_path,
        runtime=evaluator.baseline.runtime,
        baseline_per_second=rate,
        tried=tried,
        chosen=best.result,
        validation_count=len(search.splits["validation"]),
        test=test_drop,
        max_drop=max_drop,
        timed_out=search.timed_out,
        seconds=time.monotonic() - start_time,
    )


def _run_search(
    run_path: Path,
    model_path: Path,
    session_options: SessionOptions,
    overrides: TrainOptions,
    max_drop: float,
    deadline: Deadline,
) -> Search:
    teacher = load_classifier(run_path)
    directory = RunDirectory(run_path)
    settings = directory.read_settings(TrainSettings)
    if settings and settings.recipe.few_shot and directory.read_history().is_cross_validated:
        raise DatasetError(
            f"{run_path} is a few-shot run whose dataset has no validation split, so no candidate "
            f"could be shown to be as accurate. Add one, or train a "
            f"fast network: dnnpipe train DATA --unlabeled DIR --out RUN"
        )
    splits = _open_run_splits(run_path, teacher.config)
    teacher_path = str(run_path.resolve())
    common_options = create_common_options(teacher.config, settings, teacher_path).merge(overrides)
    if not HAS_ONNX_RUNTIME:
        logger.warning(f"skipping the INT8 stage: {MissingExtraError('onnxruntime')}")

    with (
        init_distributed(None) as context,
        retain_freed_memory(),
        tempfile.TemporaryDirectory() as scratch_directory,
    ):
        inputs = TrainingInputs(run_path, Path(scratch_directory), context)
        if common_options.unlabeled:  # A mistake in it shows now, and not as a student's failure.
            inputs.load_dataset(teacher.config.input, common_options)

        baseline_start_time = time.monotonic()
        graph = import_image_classifier(teacher)
        validate_side_files(model_path, graph.metadata)
        graph = graph.apply_constraints(get_target_constraints(session_options.candidates[0]))
        images = load_export_images(splits, graph.metadata, "fp32")
        baseline = load_session(graph.validate(images.comparison).model_file, session_options)
        evaluator = CandidateEvaluator(baseline, splits["validation"], max_drop)
        search = Search(graph, evaluator, splits, deadline)
        baseline_seconds = time.monotonic() - baseline_start_time
        _log_baseline(search, max_drop)

        # The test split runs through both the baseline and the chosen model.
        test_seconds = 2 * len(splits.get("test", [])) / evaluator.baseline_per_second
        deadline.end_time -= _FINAL_EVALUATION_RESERVE * baseline_seconds + test_seconds
        int8_seconds = _INT8_RESERVE * baseline_seconds if HAS_ONNX_RUNTIME else 0
        deadline.end_time -= int8_seconds
        runner = Runner(inputs, callbacks=[deadline])
        trainer = StudentTrainer(teacher.config, common_options, runner, Path(scratch_directory))
        is_prunable = bool(list_prunable_blocks(teacher))
        for family in list_student_families(teacher.config, teacher_path, is_prunable=is_prunable):
            search.bisect_family(family, trainer)

        deadline.end_time += int8_seconds
        if HAS_ONNX_RUNTIME:
            search.quantize_accepted_models(baseline_seconds)
    return search


def _open_run_splits(run_path: Path, model_config: ModelConfig) -> Splits:
    splits = open_splits(run_path)
    if "validation" not in splits or "train" not in splits:
        raise DatasetError(f"the training and validation images of {run_path} are missing")
    classes = {name for sample in splits["train"] for name in sample.classes}
    if missing_classes := set(model_config.labels) - classes:
        raise DatasetError(
            f"the dataset of {run_path} no longer has its images of '{min(missing_classes)}'"
        )
    return splits


def _log_baseline(search: Search, max_drop: float) -> None:
    evaluator = search.evaluator
    logger.info(
        f"the run: validation {search.candidates[0].result.accuracy:.1%}, "
        f"{evaluator.baseline_per_second:,.0f} images per second on {evaluator.baseline.runtime}"
    )
    points_per_image = 100 / len(search.splits["validation"])
    if 0 < max_drop < points_per_image:
        logger.warning(
            f"one validation image is {points_per_image:.1f} points, so `max_drop={max_drop:g}` "
            f"allows no more errors than the run makes"
        )

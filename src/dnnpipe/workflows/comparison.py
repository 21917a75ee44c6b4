"""`compare`: deciding whether a new model may replace an old one."""

from collections.abc import Mapping, Sequence

from dnnpipe.data.failure import Failure
from dnnpipe.data.python_datasets.resolve import DatasetLike, resolve_dataset_path
from dnnpipe.errors import DatasetError, InvalidArgumentError
from dnnpipe.infer.backends.targets import BackendName
from dnnpipe.infer.evaluate import (
    EvaluationOutput,
    EvaluationSet,
    find_overlap,
    predict_evaluation_set,
    select_evaluation_set,
    warn_of_biased_split,
)
from dnnpipe.infer.loader import Precision, SessionOptions, resolve_session
from dnnpipe.infer.session import InferenceSession, SessionOwner
from dnnpipe.infer.throughput import measure_throughput
from dnnpipe.metrics.comparison import ComparisonResult, EvaluatedModel, compare_evaluations
from dnnpipe.metrics.evaluation import EvaluationResult
from dnnpipe.reporting.comparison import render_comparison_page
from dnnpipe.utils.files import PathLike
from dnnpipe.workflows.outputs import HTML_SUFFIXES, OutputFile

_TIMING_SECONDS = 0.5


def compare(
    old: PathLike | SessionOwner,
    new: PathLike | SessionOwner,
    data: DatasetLike,
    backend: BackendName = None,
    target: BackendName = None,
    *,
    precision: Precision = "auto",
    threads: int | None = None,
    split: str | None = None,
    report: PathLike | None = None,
    force: bool = False,
    columns: Mapping[str, str] | None = None,
) -> ComparisonResult:
    """Measure two models on the same labeled images, and list what has changed.

    Classes are matched by name. Images that either model is known to have been trained on are left
    out, unless `split` is "train".

    Args:
        old: The model file that is in use, or a `Classifier`.
        new: The model file that may replace it, or a `Classifier`.
        data: The labeled images, as for `evaluate`.
        backend: "opencv" (the default), "openvino", "cuda", "vkcom", or "auto" for the fastest.
        target: The device, such as "cpu" or "gpu". `list_backends` shows them all.
        precision: "fp32" keeps OpenVINO from choosing BF16, and CUDA from choosing TF32.
        threads: The maximum number of CPU cores to use. The default is all of them.
        split: "test", "validation" or "train". The default is the first of these that there is.
        report: An .html file to write, with the images that were fixed and broken.
        force: Replace `report` if it exists.
        columns: For a label table, the column name for each role, such as `{"label": "breed"}`.

    Returns:
        The comparison. Its attributes are the keys of `dnnpipe compare --format json`.

    Raises:
        InvalidArgumentError: An argument is invalid, or only one of the models is multi-label.
        ModelFileError: A model file is missing, damaged or from a later release.
        BackendError: The backend is unavailable, or fails a model's self-check.
        DatasetError: `data` cannot be read, or has no image that both models can be scored on.
        OutputError: `report` exists and `force` is false, or it cannot be written.
    """
    report_file = OutputFile(report, "report", HTML_SUFFIXES, force=force) if report else None
    options = SessionOptions(backend, target, precision, threads)
    sessions = [resolve_session(old, "old", options), resolve_session(new, "new", options)]
    files = [session.model for session in sessions]
    if bool(files[0].metadata.thresholds) != bool(files[1].metadata.thresholds):
        raise InvalidArgumentError(
            "new", "only one of the models is multi-label, so their accuracies differ in meaning"
        )
    full_set = select_evaluation_set(resolve_dataset_path(data, columns), files, columns, split)
    evaluation_set = full_set
    if split != "train":
        overlaps = [find_overlap(file, full_set) for file in files]
        if split is None and (not all(overlaps) or full_set.split == "validation"):
            warn_of_biased_split(full_set)
        trained_names = {sample.name for overlap in overlaps for sample in overlap or ()}
        evaluation_set = _exclude_trained_samples(full_set, trained_names)

    outputs, failures = _predict_common_samples(sessions, evaluation_set)
    old_model, new_model = (
        EvaluatedModel(
            session.model.name,
            session.metadata.labels,
            EvaluationResult.from_records(output.records, full_set.split, session.runtime, []),
            measure_throughput(session, _TIMING_SECONDS),
            len(session.model.data),
        )
        for session, output in zip(sessions, outputs, strict=True)
    )
    excluded_count = len(full_set.samples) - len(evaluation_set.samples)
    result = compare_evaluations(old_model, new_model, excluded_count, failures)
    if report_file:
        bit_depth = files[1].metadata.input.bit_depth
        report_file.write(lambda: render_comparison_page(result, full_set.samples, bit_depth))
    return result


def _exclude_trained_samples(full_set: EvaluationSet, trained_names: set[str]) -> EvaluationSet:
    unseen_set = full_set.exclude_names(trained_names)
    if not unseen_set.samples:
        raise DatasetError(
            f"the models were trained on all {len(trained_names)} image(s) of the "
            f"{full_set.split} split of {full_set.path}; give images that neither has seen"
        )
    return unseen_set


def _predict_common_samples(
    sessions: Sequence[InferenceSession], evaluation_set: EvaluationSet
) -> tuple[list[EvaluationOutput], list[Failure]]:
    """An image that only one model can read, as with another bit depth, counts for neither."""
    outputs: list[EvaluationOutput] = []
    failures = []
    for session in sessions:
        outputs.append(predict_evaluation_set(session, evaluation_set))
        failures += outputs[-1].failures
        evaluation_set = evaluation_set._replace(samples=outputs[-1].records.samples)
    if outputs[1].failures:
        outputs[0] = predict_evaluation_set(sessions[0], evaluation_set)
    return outputs, failures

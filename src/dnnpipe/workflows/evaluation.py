"""`evaluate`: measuring a model file on labeled images, with an optional HTML report."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.python_datasets.resolve import DatasetLike, resolve_dataset_path
from dnnpipe.errors import InvalidArgumentError, explain_missing_extra
from dnnpipe.infer.backends.targets import BackendName
from dnnpipe.infer.evaluate import (
    list_outliers,
    predict_evaluation_set,
    select_evaluation_set,
    select_unseen_samples,
    validate_held_out,
)
from dnnpipe.infer.loader import Precision, SessionOptions, resolve_session
from dnnpipe.infer.robustness import measure_robustness
from dnnpipe.infer.session import SessionOwner
from dnnpipe.metrics.evaluation import DEFAULT_MIN_PRECISION, EvaluationResult
from dnnpipe.reporting.evaluation import render_prediction_table
from dnnpipe.reporting.thumbnails import LARGE_SIDE, decode_preview
from dnnpipe.runs.split_record import get_dataset_path
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike
from dnnpipe.workflows.outputs import HTML_SUFFIXES, OutputFile


def evaluate(
    model: PathLike | SessionOwner,
    data: DatasetLike,
    backend: BackendName = None,
    target: BackendName = None,
    *,
    precision: Precision = "auto",
    threads: int | None = None,
    split: str | None = None,
    predictions: PathLike | None = None,
    min_precision: float = DEFAULT_MIN_PRECISION,
    outliers: PathLike | None = None,
    ood_threshold: float | None = None,
    robustness: bool = False,
    report: PathLike | None = None,
    force: bool = False,
    columns: Mapping[str, str] | None = None,
) -> EvaluationResult:
    """Measure a model's accuracy, per-class metrics and calibration on labeled images.

    Classes are matched by name. An image that cannot be read is listed in the result's `failures`.

    Args:
        model: A model file that dnnpipe exported, or a `Classifier`.
        data: A dataset, whose test split is used, or a run directory, whose held-out images are
            used. Without a test split, the validation split is used, or else every image that the
            model is not known to have been trained on. It may also be a DataFrame or a torch
            `Dataset`.
        backend: "opencv" (the default), "openvino", "cuda", "vkcom", or "auto" for the fastest.
        target: The device, such as "cpu" or "gpu". `list_backends` shows them all.
        precision: "fp32" keeps OpenVINO from choosing BF16, and CUDA from choosing TF32.
        threads: The maximum number of CPU cores to use. The default is all of them.
        split: The split to use instead: "test", "validation" or "train".
        predictions: A .csv file to write, with a row for each image.
        min_precision: The result suggests the lowest confidence threshold at which this fraction
            of the accepted predictions is correct.
        outliers: A directory of images that the model should reject as "unknown". The result
            then has the fraction that it does reject, and the AUROC.
        ood_threshold: The out-of-distribution score above which an image counts as rejected. The
            default is the model's own, which is 1.
        robustness: Also measure the accuracy under nine kinds of corruption, such as defocus, at
            three severities each. The network then runs 28 times on each image.
        report: An .html file to write, with the confusion matrix, the misclassified images and
            calibration plots. It needs the `tools` extra.
        force: Replace `report` and `predictions` if they exist.
        columns: For a label table, the column name for each role, such as `{"label": "breed"}`.

    Returns:
        The metrics. Its attributes are the keys of `dnnpipe eval --format json`.

    Raises:
        InvalidArgumentError: An argument is out of range, or `report` is not an .html file.
        ModelFileError: The model file is missing, damaged or from a later release.
        BackendError: The backend is unavailable, or fails the model's self-check.
        DatasetError: `data` cannot be read, shares no class with the model, is multi-label while
            the model is not, or is a run that holds out images that the model was trained on.
        OutputError: `report` exists and `force` is false, or it cannot be written.
        MissingExtraError: `report` is given, and the `tools` extra is not installed.
    """
    if not 0 < min_precision <= 1:
        raise InvalidArgumentError(
            "min_precision",
            f"expected `min_precision` above 0 and at most 1, such as 0.99; got {min_precision:g}",
        )
    if isinstance(ood_threshold, str):
        raise InvalidArgumentError(
            "ood_threshold",
            f"expected `ood_threshold` to be a number, got {ood_threshold}; the accuracy ignores "
            f"rejection at any threshold",
        )
    report_file = OutputFile(report, "report", HTML_SUFFIXES, force=force) if report else None
    if report_file:
        with explain_missing_extra():
            from dnnpipe.reporting.html_report import render_report
    data_path = resolve_dataset_path(data, columns)
    table_file = None
    if predictions:
        table_file = OutputFile(predictions, "predictions", (".csv",), force=force)
        _validate_outside_dataset(table_file.path, data_path)

    session = resolve_session(model, "model", SessionOptions(backend, target, precision, threads))
    evaluation_set = select_evaluation_set(data_path, [session.model], columns, split)
    validate_held_out(session.model, evaluation_set)
    if split is None:
        evaluation_set = select_unseen_samples(session.model, evaluation_set)
    outlier_samples = []
    if outliers is not None:
        outlier_samples = list_outliers(parse_path(outliers, "outliers"), session.metadata)
    output = predict_evaluation_set(session, evaluation_set, outlier_samples, ood_threshold)
    records = output.records
    result = EvaluationResult.from_records(
        records,
        evaluation_set.split,
        session.runtime,
        output.failures,
        output.images_per_second,
        min_precision,
    )
    if robustness:
        result = replace(
            result, robustness=measure_robustness(session, records.samples, ood_threshold)
        )

    bit_depth = session.metadata.input.bit_depth

    def load_image(sample_index: int) -> ImageArray:
        return decode_preview(records.samples[sample_index].source, bit_depth, LARGE_SIDE)

    if table_file:
        table_file.write(lambda: render_prediction_table(result))
    if report_file:
        title = Path(session.model.name).name
        report_file.write(
            lambda: render_report(title, result, records, load_image, bit_depth=bit_depth)
        )
    return result


def _validate_outside_dataset(path: Path, data: Path) -> None:
    """There it could replace the label table, or be read as one from then on."""
    if get_dataset_path(data) in (path.resolve(), path.resolve().parent):
        raise InvalidArgumentError(
            "predictions",
            f"`predictions` {path} would become a part of the dataset; choose another",
        )
